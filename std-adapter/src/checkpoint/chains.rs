//! The rows of a table in format version 2: for each range of shards, a chain of parts in which the newest record or
//! tombstone of an id counts.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use embersync_core::checkpoint::{RecordDecoder, TableHeader};
use embersync_core::memory::Memory;

use super::compaction::MAX_CHAIN_LEN;
use super::counts::{CountVisitor, read_counts};
use super::files::{MANIFEST_FILE, make_corrupt_error};
use super::manifest::{FileEntry, HistoryEntry, StorageEntry};
use super::mapped::{ChainPart, MappedChain, MappedRows};
use super::part_reader::{PartFile, RecordAccess};
use super::parts::{PageCachePolicy, RowVisitor};
use crate::{Level, Result, ensure, huge_pages};

/// The files of a table, which exist with the expected sizes.
pub(super) struct ChainFiles {
    /// The end of each chain's range of shards, and its parts from the oldest.
    chains: Vec<(usize, Vec<PartFile>)>,
    history: Vec<HistoryEntry>,
    counts: Vec<FileEntry>,
    directory: PathBuf,
}

impl ChainFiles {
    /// Validates `storage`, which describes the table with `header`, and locates its files in `directory`.
    pub(super) fn locate(storage: &StorageEntry, header: &TableHeader, directory: &Path) -> Result<Self> {
        check_storage(storage, header).map_err(|cause| make_corrupt_error(&directory.join(MANIFEST_FILE), cause))?;
        let mut chains = Vec::new();
        for chain in &storage.chains {
            let parts = chain.parts.iter().map(|part| PartFile::locate(part, directory, header.width()));
            chains.push((chain.shards.end, parts.collect::<Result<_>>()?));
        }
        storage.counts.iter().try_for_each(|file| file.locate_file(directory).map(drop))?;
        Ok(Self {
            chains,
            history: storage.history.clone(),
            counts: storage.counts.clone(),
            directory: directory.into(),
        })
    }

    /// Maps the files of the table with `header`, without reading them.
    pub(super) fn map(&self, header: &TableHeader, access: RecordAccess) -> Result<MappedRows> {
        let (mut memory, level) = (Memory::growable(huge_pages::create_inheritable_heap()), Level::new());
        let mut decoders = BTreeMap::new();
        let mut map_part = |file: &PartFile| {
            let decoder = match decoders.entry(file.step) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let save = self.history.iter().find(|save| save.step == file.step).map(HistoryEntry::as_history);
                    entry.insert(Arc::new(RecordDecoder::new(header, save, level, &mut memory)?))
                }
            };
            Ok(ChainPart { file: file.map(access)?, decoder: Arc::clone(decoder) })
        };
        let mut chains = Vec::new();
        for (end_shard, files) in &self.chains {
            let parts = files.iter().rev().map(&mut map_part).collect::<Result<_>>()?;
            chains.push(MappedChain { end_shard: *end_shard, parts });
        }
        Ok(MappedRows::new(header.clone(), chains))
    }

    pub(super) fn read_counts(&self, visit_counts: &mut CountVisitor<'_>) -> Result<()> {
        self.counts.iter().try_for_each(|file| visit_counts(&read_counts(&self.directory, file)?))
    }

    /// Verifies all files of the table with `header`, passes its rows to `visit_rows`, and fails unless there are
    /// `expected_count`.
    pub(super) fn read_records(
        &self,
        header: &TableHeader,
        expected_count: u64,
        cache_policy: PageCachePolicy,
        visit_rows: &mut RowVisitor<'_>,
    ) -> Result<()> {
        self.read_counts(&mut |_| Ok(()))?;
        let mut row_count = 0;
        self.map(header, RecordAccess::Sequential)?.read_records(cache_policy, &mut |ids, records| {
            row_count += ids.len() as u64;
            visit_rows(ids, records)
        })?;
        if row_count != expected_count {
            let cause = format_args!("table {} has {row_count} rows, expected {expected_count}", header.name);
            return Err(make_corrupt_error(&self.directory.join(MANIFEST_FILE), cause));
        }
        Ok(())
    }
}

fn check_storage(storage: &StorageEntry, header: &TableHeader) -> Result<()> {
    let (name, mut next_shard, mut stored_rows) = (&header.name, 0, 0u64);
    for chain in &storage.chains {
        let (Range { start, end }, part_count) = (chain.shards.clone(), chain.parts.len());
        ensure!(
            start == next_shard && start < end && u32::try_from(end).is_ok() && part_count <= MAX_CHAIN_LEN,
            Corrupt,
            "table {name} has a chain of {part_count} parts for shards {start}..{end}, after shard {next_shard}"
        );
        next_shard = end;
        for part in &chain.parts {
            let has_history = header.layout.stamp == 0 || storage.history.iter().any(|save| save.step == part.step);
            ensure!(has_history, Corrupt, "table {name} has no history for its save at step {}", part.step);
            stored_rows = stored_rows.saturating_add(part.rows);
        }
    }
    let live_rows = storage.rows;
    ensure!(next_shard > 0, Corrupt, "table {name} has no chain");
    ensure!(live_rows <= stored_rows, Corrupt, "table {name} has {live_rows} rows, and its parts have {stored_rows}");
    storage.history.iter().try_for_each(|save| save.as_history().check(header))
}
