//! A checkpoint from its creation to its publication, as rank 0 sees it.

use std::collections::BTreeMap;
use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::allocation::check_available_memory;
use super::base::{BaseCheckpoint, BaseTable};
use super::directory::{format_checkpoint_path, to_partial_path};
use super::files::{generate_random_u64, map_io_error, sync_directory};
use super::manifest::{FileEntry, Manifest, TableEntry};
use super::parts::write_rank_data;
use super::probe::Probe;
use super::reader::Checkpoint;
use super::writer::DirectoryWriter;
use crate::Result;
use crate::threads::lock_mutex;

/// Removes the directory's unpublished checkpoints when it is dropped.
struct CleanupGuard(Arc<DirectoryWriter>);

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        self.0.remove_partial_checkpoints();
    }
}

/// A checkpoint that is being written. Dropping it before it is published removes its files.
pub(crate) struct Draft {
    pub(crate) path: PathBuf,
    pub(crate) probe: Probe,
    /// The mark that the tables get once their rows are written. No other save has it, even one that has failed.
    pub(crate) mark: NonZeroU64,
    rank_file: FileEntry,
    /// The checkpoint whose parts were linked.
    base: Option<Arc<BaseCheckpoint>>,
    writer: Arc<DirectoryWriter>,
    _cleanup: CleanupGuard,
}

impl Draft {
    /// Creates the next checkpoint in the locked directory of `writer`, with a probe and the file of `rank_data`.
    pub(crate) fn create(writer: Arc<DirectoryWriter>, rank_data: &[Vec<u8>]) -> Result<Self> {
        check_available_memory(0)?;
        writer.remove_partial_checkpoints();
        let (number, cleanup) = (writer.choose_next_number()?, CleanupGuard(Arc::clone(&writer)));
        let path = to_partial_path(&format_checkpoint_path(&writer.directory, number));
        fs::create_dir(&path).map_err(map_io_error("create", &path))?;
        Ok(Self {
            probe: Probe::create(&writer.directory, number)?,
            mark: NonZeroU64::MIN | generate_random_u64()?,
            rank_file: write_rank_data(&path, rank_data)?,
            path,
            base: None,
            writer,
            _cleanup: cleanup,
        })
    }

    /// Returns the rank that writes each of `shard_count` shards: the one that has them in `offers` if it has answered
    /// the probe, and otherwise 0. It removes the probe.
    pub(crate) fn assign_shards(&self, offers: &[Option<Range<usize>>], shard_count: usize) -> Result<Vec<usize>> {
        let (directory, mut shard_writers) = (&self.writer.directory, vec![0; shard_count]);
        for (rank, offer) in offers.iter().enumerate() {
            if let Some(writers) = offer.clone().and_then(|shards| shard_writers.get_mut(shards))
                && self.probe.has_answer(directory, rank)
            {
                writers.fill(rank);
            }
        }
        self.probe.remove(directory).map(|()| shard_writers)
    }

    /// Links the parts of the job's previous checkpoint in this directory, and returns the tables for which that
    /// succeeded. A chain must have one writer, so it links nothing unless that save had the same `shard_writers`.
    pub(crate) fn link_base(&mut self, shard_writers: &[usize]) -> BTreeMap<String, BaseTable> {
        self.base = lock_mutex(&self.writer.base).clone().filter(|base| base.shard_writers == shard_writers);
        self.base.as_ref().map_or_default(|base| base.link_tables(&self.path))
    }

    /// Writes the manifest of the tables that the ranks have written and synced, and publishes the checkpoint. Then
    /// prunes the checkpoints of `run_id` to the newest `max_count`.
    pub(crate) fn publish(
        self,
        run_id: String,
        tables_by_rank: Vec<Vec<TableEntry>>,
        shard_writers: Vec<usize>,
        max_count: NonZeroUsize,
    ) -> Result<()> {
        let Self { path, writer, .. } = &self;
        let manifest =
            Manifest { run_id, tables: TableEntry::merge_ranks(tables_by_rank), ranks: self.rank_file.clone() };
        self.base.iter().try_for_each(|base| base.remove_unused_links(path, &manifest))?;
        manifest.write(path)?;
        // This finds a part that is missing here, or a shard that no rank has written.
        Checkpoint::open(path)?;
        sync_directory(path)?;
        let published_path = format_checkpoint_path(&writer.directory, self.probe.checkpoint_number);
        fs::rename(path, &published_path).map_err(map_io_error("rename", path))?;
        sync_directory(&writer.directory)?;
        writer.prune_run(&manifest.run_id, max_count.get());
        let base = BaseCheckpoint::new(published_path, manifest, self.mark, shard_writers);
        *lock_mutex(&writer.base) = Some(Arc::new(base));
        Ok(())
    }
}
