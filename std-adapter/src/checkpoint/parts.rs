//! Files that are read sequentially: exports, the parts of format version 1, and the ranks' data.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;

use bytemuck::cast_slice_mut;
use crc32fast::Hasher;
use safetensors::{Dtype, SafeTensors};

use super::allocation::concat_bytes;
use super::files::{CHECKSUM_MISMATCH, make_corrupt_error, map_io_error};
use super::manifest::{FileEntry, Version1PartEntry};
use super::pipeline::{BlockChannel, IoThread, make_closed_error};
use super::tensors::TensorWriter;
use crate::{Error, ErrorKind, Result};

const RANK_FILE: &str = "ranks.safetensors";

/// A callback that receives ids and their stored rows. It may overwrite the rows.
pub(crate) type RowVisitor<'a> = dyn FnMut(&[u64], &mut [f32]) -> Result<()> + 'a;

/// Whether the data that is read stays in the operating system's page cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PageCachePolicy {
    Keep,
    /// Evicts the pages, which leaves the memory to the table that is being loaded.
    Evict,
}

/// The location of ids and rows in a file.
pub(super) struct Part {
    pub(super) path: PathBuf,
    pub(super) row_count: u64,
    pub(super) ids_offset: u64,
    pub(super) rows_offset: u64,
    /// The checksum of the whole file. If it is set, the file contains only its header, these ids and these rows.
    pub(super) crc32: Option<u32>,
}

/// Passes the rows of `parts` to `visit_rows`. Each file's checksum is verified after its last rows.
pub(super) fn read_parts(
    parts: &[Part],
    width: usize,
    cache_policy: PageCachePolicy,
    visit_rows: &mut RowVisitor<'_>,
) -> Result<()> {
    let max_part_rows = parts.iter().map(|part| part.row_count).max().unwrap_or(0);
    let paths = Vec::from_iter(parts.iter().map(|part| &*part.path));
    let fill_blocks = |blocks: &BlockChannel| {
        parts.iter().enumerate().try_for_each(|(index, part)| part.read_blocks(index, cache_policy, blocks))
    };
    read_in_background(&paths, (max_part_rows, width), fill_blocks, visit_rows)
}

/// Runs `fill_blocks` on another thread, and passes the rows that it reads to `visit_rows`. They come from the files at
/// `paths`, each of which has up to `max_part_rows` rows of `width` floats.
pub(super) fn read_in_background(
    paths: &[&Path],
    (max_part_rows, width): (u64, usize),
    fill_blocks: impl FnOnce(&BlockChannel) -> Result<()> + Send,
    visit_rows: &mut RowVisitor<'_>,
) -> Result<()> {
    let (producer, consumer) = BlockChannel::new_pair(max_part_rows, width)?;
    thread::scope(|scope| {
        let reader = IoThread::spawn(scope, move || fill_blocks(&producer))?;
        let mut visit_blocks = |blocks: BlockChannel| {
            while let Some(mut block) = blocks.receive_block() {
                let path = paths[block.part_index];
                let (ids, rows) = block.rows_mut();
                if !ids.is_empty() {
                    visit_rows(ids, rows).map_err(|cause| add_error_context(path, cause))?;
                }
                blocks.send_block(block);
            }
            Ok(())
        };
        visit_blocks(consumer).and(reader.join())
    })
}

/// Adds `path` to an error that invalid rows in that file caused.
pub(super) fn add_error_context(path: &Path, cause: Error) -> Error {
    use ErrorKind::{Corrupt, Invalid, NotFinite, OutOfRange};
    match cause.kind() {
        Corrupt | Invalid | NotFinite | OutOfRange => make_corrupt_error(path, cause),
        _ => cause,
    }
}

impl Part {
    /// Locates the file of `entry` in `directory`. Its rows have `width` floats.
    pub(super) fn from_entry(entry: &Version1PartEntry, directory: &Path, width: usize) -> Result<Self> {
        let Version1PartEntry { rows: row_count, ref file_entry } = *entry;
        let path = file_entry.locate_file(directory)?;
        let Some(ids_offset) = file_entry.bytes.checked_sub(row_count.saturating_mul(8 + 4 * width as u64)) else {
            return Err(make_corrupt_error(&path, format_args!("it is too short for {row_count} rows")));
        };
        Ok(Self { path, row_count, ids_offset, rows_offset: ids_offset + 8 * row_count, crc32: Some(file_entry.crc32) })
    }

    fn read_blocks(&self, part_index: usize, cache_policy: PageCachePolicy, blocks: &BlockChannel) -> Result<()> {
        let map_error = map_io_error("read", &self.path);
        // With one file handle per tensor, the operating system reads ahead in both.
        let mut id_reader = ChecksumReader::open(&self.path, 0).map_err(map_error)?;
        let mut row_reader = ChecksumReader::open(&self.path, self.rows_offset).map_err(map_error)?;
        match self.crc32 {
            Some(_) => (0..self.ids_offset).step_by(4096).try_for_each(|offset| {
                id_reader.read_exact(&mut [0; 4096][..(self.ids_offset - offset).min(4096) as usize])
            }),
            None => id_reader.file.seek(SeekFrom::Start(self.ids_offset)).map(drop),
        }
        .map_err(map_error)?;
        let mut rows_read = 0;
        while rows_read < self.row_count {
            let mut block = blocks.receive_block().ok_or_else(make_closed_error)?;
            block.row_count = (self.row_count - rows_read).min(block.capacity() as u64) as usize;
            block.part_index = part_index;
            rows_read += block.row_count as u64;
            let row_bytes = 4 * block.width() as u64;
            let (ids, rows) = block.rows_mut();
            id_reader.read_exact(cast_slice_mut(ids)).map_err(map_error)?;
            row_reader.read_exact(cast_slice_mut(rows)).map_err(map_error)?;
            blocks.send_block(block);
            if cache_policy == PageCachePolicy::Evict {
                evict_pages(&id_reader.file, self.ids_offset..self.ids_offset + 8 * rows_read);
                evict_pages(&row_reader.file, self.rows_offset..self.rows_offset + row_bytes * rows_read);
            }
        }
        id_reader.checksum.combine(&row_reader.checksum);
        match self.crc32.is_none_or(|expected| expected == id_reader.checksum.finalize()) {
            true => Ok(()),
            false => Err(make_corrupt_error(&self.path, CHECKSUM_MISMATCH)),
        }
    }
}

/// Reads a file sequentially, and computes the checksum of the bytes read.
struct ChecksumReader {
    file: File,
    checksum: Hasher,
}

impl ChecksumReader {
    fn open(path: &Path, offset: u64) -> io::Result<Self> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(offset)).map(|_| Self { file, checksum: Hasher::new() })
    }

    fn read_exact(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact(bytes).map(|()| self.checksum.update(bytes))
    }
}

/// Drops a byte range of a file from the page cache. The call is advisory, so errors are ignored.
pub(super) fn evict_pages(_file: &File, _range: Range<u64>) {
    #[cfg(target_os = "linux")]
    if let Ok(len) = (_range.end - _range.start).try_into() {
        let _ = rustix::fs::fadvise(_file, _range.start, Some(len), rustix::fs::Advice::DontNeed);
    }
}

/// Writes and syncs the file that holds `rank_data`, with one tensor per rank.
pub(super) fn write_rank_data(directory: &Path, rank_data: &[Vec<u8>]) -> Result<FileEntry> {
    let tensors = rank_data.iter().enumerate().map(|(rank, bytes)| (rank.to_string(), Dtype::U8, vec![bytes.len()]));
    let mut writer = TensorWriter::create(directory.join(RANK_FILE), tensors.collect(), None)?;
    rank_data.iter().enumerate().try_for_each(|(rank, bytes)| writer.append_bytes(rank, bytes))?;
    let (bytes, crc32) = writer.compute_size_and_checksum();
    writer.sync_file().map(|()| FileEntry { file: RANK_FILE.into(), bytes, crc32 })
}

/// Reads and verifies the file that [`write_rank_data`] wrote.
pub(super) fn read_rank_data(directory: &Path, entry: &FileEntry) -> Result<Vec<Vec<u8>>> {
    let (bytes, path) = (entry.read_file(directory)?, directory.join(&entry.file));
    let map_error = |cause| make_corrupt_error(&path, cause);
    let tensors = SafeTensors::deserialize(&bytes).map_err(map_error)?;
    (0..tensors.len())
        .map(|rank| concat_bytes(&[tensors.tensor(&rank.to_string()).map_err(map_error)?.data()]))
        .collect()
}
