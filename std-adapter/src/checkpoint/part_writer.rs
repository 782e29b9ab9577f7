//! Writing a part in format version 2.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender};

use bytemuck::cast_slice;

use super::allocation::allocate_vec;
use super::files::{generate_random_u64, map_io_error};
use super::manifest::PartEntry;
use super::part_layout::{BlockHasher, PartLayout};
use super::pipeline::{BlockChannel, make_closed_error};
use super::tensors::encode_header;
use super::validation::RowValidator;
use crate::{Result, ensure, error};

/// A file is synced in the background after this many bytes, so that the disk works during the whole save.
const SYNC_INTERVAL_BYTES: usize = 64 << 20;

/// A file with data that has not been synced.
pub(crate) struct UnsyncedFile {
    path: PathBuf,
    file: File,
}

/// Syncs each file that arrives on `files`.
pub(crate) fn sync_files(files: Receiver<UnsyncedFile>) -> Result<()> {
    files.into_iter().try_for_each(|UnsyncedFile { path, file }| file.sync_all().map_err(map_io_error("write", &path)))
}

/// The contents of a new part, except its records.
pub(crate) struct NewPart<'a> {
    pub(crate) file_name: String,
    /// The distinct ids of the rows, followed by the tombstones.
    pub(crate) ids: &'a [u64],
    pub(crate) row_count: usize,
}

impl NewPart<'_> {
    /// Writes the part into `directory`, with the records that arrive on `blocks` in the order of `ids`. The file is
    /// durable once `sync_queue` has processed it. It fails if `validator` rejects a record. The caller sets the
    /// result's `max_magnitude`, because this thread is the busier one.
    pub(crate) fn write(
        self,
        directory: &Path,
        validator: &RowValidator<'_>,
        blocks: &BlockChannel,
        sync_queue: &SyncSender<UnsyncedFile>,
    ) -> Result<PartEntry> {
        let (header, path) = (validator.header(), directory.join(&self.file_name));
        let (rows, tombstones) = (self.row_count as u64, (self.ids.len() - self.row_count) as u64);
        let layout = PartLayout::new(rows, tombstones, header.width())
            .ok_or_else(|| error!(Full, "a part holds at most {} ids, not {}", u32::MAX, self.ids.len()))?;
        let (salt, map_error) = (generate_random_u64()? as u32, map_io_error("write", &path));
        let mut output = BlockWriter {
            checksums: allocate_vec(layout.block_count() as usize)?,
            file: File::create_new(&path).map_err(map_error)?,
            path: &path,
            hasher: BlockHasher::new(salt),
            unsynced_bytes: 0,
            sync_queue,
        };
        let (file_header, _) =
            encode_header(layout.list_tensors(), None, layout.ids_offset as usize).map_err(map_error)?;
        output.append_bytes(&file_header)?;
        output.append_bytes(cast_slice(self.ids))?;
        output.append_bytes(cast_slice(&layout.build_index(self.ids)?))?;
        let mut written_rows = 0;
        while let Some(mut block) = blocks.receive_block() {
            let (ids, records) = block.rows_mut();
            output.append_bytes(cast_slice(records))?;
            written_rows += ids.len();
            validator.check_records(ids, records)?;
            blocks.send_block(block);
        }
        ensure!(written_rows == self.row_count, Closed, "{} has {written_rows} of {rows} rows", path.display());
        output.finish()?;
        Ok(PartEntry { file: self.file_name, rows, tombstones, step: header.timeline.step, salt, max_magnitude: 0.0 })
    }
}

/// Writes a file sequentially, and appends the checksums of its blocks.
struct BlockWriter<'a> {
    path: &'a Path,
    file: File,
    hasher: BlockHasher,
    checksums: Vec<u32>,
    unsynced_bytes: usize,
    sync_queue: &'a SyncSender<UnsyncedFile>,
}

impl BlockWriter<'_> {
    fn append_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let map_error = map_io_error("write", self.path);
        self.hasher.add_bytes(bytes, |checksum| self.checksums.push(checksum));
        self.file.write_all(bytes).map_err(map_error)?;
        self.unsynced_bytes += bytes.len();
        if self.unsynced_bytes >= SYNC_INTERVAL_BYTES {
            self.unsynced_bytes = 0;
            let file = UnsyncedFile { path: self.path.into(), file: self.file.try_clone().map_err(map_error)? };
            self.sync_queue.send(file).map_err(|_| make_closed_error())?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.checksums.extend(self.hasher.finish());
        self.file.write_all(cast_slice(&self.checksums)).map_err(map_io_error("write", self.path))?;
        self.sync_queue.send(UnsyncedFile { path: self.path.into(), file: self.file }).map_err(|_| make_closed_error())
    }
}
