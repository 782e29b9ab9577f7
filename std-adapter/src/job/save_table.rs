//! One rank's share of saving a table: the parts of its shards, in full or as changes since the previous save.

use std::ops::Range;
use std::path::Path;
use std::sync::mpsc::SyncSender;
use std::thread;

use embersync_core::checkpoint::{TableHeader, TableTransfer};
use embersync_core::message::ListFilter;
use embersync_core::table::Content;
use embersync_core::worker::{ListCursor, Pull, TableId};

use super::exclusive::ExclusiveAccess;
use crate::checkpoint::allocation::{allocate_vec, allocate_zeroed, extend_vec};
use crate::checkpoint::base::BaseTable;
use crate::checkpoint::compaction::{
    count_kept_parts, is_partial_compaction_enough, is_replay_affordable, needs_compaction,
};
use crate::checkpoint::counts::{MAX_FILE_COUNTS, write_counts};
use crate::checkpoint::manifest::{ChainEntry, HistoryEntry, PartEntry, StorageEntry, TableEntry};
use crate::checkpoint::part_reader::{PartFile, RecordAccess};
use crate::checkpoint::part_writer::{NewPart, UnsyncedFile};
use crate::checkpoint::pipeline::{BlockChannel, IoThread, make_closed_error};
use crate::checkpoint::progress::Progress;
use crate::checkpoint::validation::RowValidator;
use crate::{ErrorKind, Result, ensure};

/// Shards share a chain up to this many rows. Writing a part takes 16 bytes of memory for each.
const MAX_SHARED_CHAIN_ROWS: u64 = 1 << 22;
/// The ids in one listing or one query for their presence.
const PAGE_LEN: usize = 1 << 14;

/// Where and what one rank writes.
pub(super) struct SaveTarget<'a> {
    /// The unpublished checkpoint, which already has the links to the previous one's parts.
    pub(super) directory: &'a Path,
    pub(super) checkpoint_number: u64,
    pub(super) shard_ranges: &'a [Range<usize>],
    pub(super) sync_queue: SyncSender<UnsyncedFile>,
    pub(super) progress: Progress,
}

impl ExclusiveAccess<'_> {
    /// Writes the shards of `target` in `table`, which is at `table_index` in the manifest, and returns the table's
    /// entry with only these shards. `base` is the table in the previous checkpoint, and `lr` is recorded.
    pub(super) fn write_table(
        &mut self,
        target: &mut SaveTarget<'_>,
        (table_index, table): (usize, TableId),
        lr: f32,
        base: Option<&BaseTable>,
    ) -> Result<TableEntry> {
        let mut header = self.create_transfer(table).read_header()?;
        header.spec.lr = lr;
        let mut learning_rates = allocate_zeroed(header.timeline.rates as usize)?;
        self.create_transfer(table).read_learning_rates(0, &mut learning_rates)?;
        let base_history = base.map(|base| self.extend_history(table, &header, base)).transpose()?.flatten();
        let base = base.filter(|_| base_history.is_some());
        let mut storage = StorageEntry { history: base_history.unwrap_or_default(), ..StorageEntry::default() };
        if header.layout.stamp > 0 && storage.history.iter().all(|save| save.step != header.timeline.step) {
            storage.history.push(HistoryEntry::new(header.timeline, learning_rates.clone()));
        }
        let (validator, shard_ranges) = (RowValidator::new(&header, &learning_rates)?, target.shard_ranges);
        let mut writer = TableWriter { access: self, target, table, table_index, validator, storage };
        for shards in shard_ranges {
            match base {
                Some(base) => {
                    let mut chains = base.storage.chains.iter().filter(|chain| shards.contains(&chain.shards.start));
                    chains.try_for_each(|chain| writer.extend_chain(chain))?;
                }
                None => writer.write_new_chains(shards.clone())?,
            }
            if header.has_counts() {
                writer.write_counts(shards)?;
            }
        }
        let storage = writer.storage;
        Ok(TableEntry::new(&header, learning_rates, storage))
    }

    /// Returns the history of the saves in `base` as of `header`, or `None` if the parts of `base` and the changes
    /// since do not make up `table`. The result is the same on every rank.
    fn extend_history(
        &mut self,
        table: TableId,
        header: &TableHeader,
        base: &BaseTable,
    ) -> Result<Option<Vec<HistoryEntry>>> {
        // Rows that are stored up to date change with every step if the optimizer moves idle rows.
        let has_raw_records = header.layout == self.worker.layout(table)?;
        if !has_raw_records || self.driver.run(self.worker.get_mark(table))? != Some(base.mark) {
            return Ok(None);
        }
        let Some(optimizer) = header.spec.optimizer.filter(|_| header.layout.stamp > 0) else {
            return Ok(Some(Vec::new()));
        };
        let horizon = optimizer.horizon() as usize;
        let mut new_rates =
            allocate_zeroed(header.timeline.step.saturating_sub(base.step).min(horizon as u64) as usize)?;
        let mut filled_len = 0;
        while filled_len < new_rates.len() {
            match self.driver.run(self.worker.get_rates_since_mark(table, filled_len, &mut new_rates[filled_len..]))? {
                0 => return Ok(None),
                rate_count => filled_len += rate_count,
            }
        }
        let mut history = base.storage.history.clone();
        for save in &mut history {
            save.later_rates.extend(new_rates.iter().take(horizon.saturating_sub(save.later_rates.len())));
            let parts = base.storage.iter_parts().filter(|part| part.step == save.step);
            let max_magnitude = parts.fold(0.0, |magnitude, part| part.max_magnitude.max(magnitude));
            // A row that overflows while it is idle is not among the changes, so only a full save would reject it.
            if save.as_history().check(header).is_err() || save.as_history().can_overflow(optimizer, max_magnitude) {
                return Ok(None);
            }
        }
        let replayed_steps = history.iter().map(|save| save.later_rates.len() as u64).sum();
        let float_count = base.storage.rows.saturating_mul(header.width() as u64);
        Ok(is_replay_affordable(replayed_steps, horizon as u64, float_count).then_some(history))
    }
}

struct TableWriter<'a, 'w, 't> {
    access: &'a mut ExclusiveAccess<'w>,
    target: &'a mut SaveTarget<'t>,
    table: TableId,
    table_index: usize,
    validator: RowValidator<'a>,
    /// The chains that are complete.
    storage: StorageEntry,
}

impl TableWriter<'_, '_, '_> {
    /// Writes all rows of `shards`, as one or more chains.
    fn write_new_chains(&mut self, shards: Range<usize>) -> Result<()> {
        let row_count = self.count_rows(&shards)?;
        if row_count > MAX_SHARED_CHAIN_ROWS && shards.len() > 1 {
            let middle = shards.start.midpoint(shards.end);
            return self
                .write_new_chains(shards.start..middle)
                .and_then(|()| self.write_new_chains(middle..shards.end));
        }
        let mut ids = allocate_vec(row_count as usize)?;
        self.list_ids(ListFilter::All, &shards, &mut ids)?;
        let (name, listed_count) = (&self.validator.header().name, ids.len());
        ensure!(
            listed_count as u64 == row_count,
            Corrupt,
            "table {name} has {row_count} rows, and lists {listed_count}"
        );
        let parts = Vec::from_iter(self.write_part(&shards, &ids, ids.len())?);
        self.add_chain(ChainEntry { shards, parts }, row_count);
        Ok(())
    }

    /// Adds the changes of its shards to `chain`, and compacts it if necessary.
    fn extend_chain(&mut self, ChainEntry { shards, parts }: &ChainEntry) -> Result<()> {
        let (live_count, mut ids) = (self.count_rows(shards)?, Vec::new());
        self.list_ids(ListFilter::Changed, shards, &mut ids)?;
        let changed_count = ids.len();
        self.list_ids(ListFilter::Removed, shards, &mut ids)?;
        let Some(kept_count) = self.merge_part_ids(parts, live_count, &mut ids, changed_count) else {
            drop(ids);
            return self.write_new_chains(shards.clone());
        };
        // Changed ids have rows. The others may have been removed, and may have returned.
        let row_count = if ids.len() == changed_count { changed_count } else { self.move_absent_ids_last(&mut ids)? };
        let parts = parts[..kept_count].iter().cloned().chain(self.write_part(shards, &ids, row_count)?).collect();
        self.add_chain(ChainEntry { shards: shards.clone(), parts }, live_count);
        Ok(())
    }

    fn add_chain(&mut self, chain: ChainEntry, live_count: u64) {
        self.storage.chains.push(chain);
        self.storage.rows += live_count;
    }

    /// Returns how many of `parts` stay in a chain of `live_count` rows. It adds the others' ids to `ids`, of which the
    /// first `changed_count` are distinct, and removes duplicates. Returns `None` if the chain must be replaced.
    fn merge_part_ids(
        &self,
        parts: &[PartEntry],
        live_count: u64,
        ids: &mut Vec<u64>,
        changed_count: usize,
    ) -> Option<usize> {
        let part_lens = Vec::from_iter(parts.iter().map(|part| part.rows + part.tombstones));
        if needs_compaction(part_lens.first()? + changed_count as u64, live_count) {
            return None;
        }
        let kept_count = count_kept_parts(&part_lens, ids.len() as u64);
        // Returns the chain's size if `merged_parts` are replaced as well. A part that is unreadable replaces the chain.
        let mut merge_parts = |merged_parts: Range<usize>| {
            for part in &parts[merged_parts.clone()] {
                let file = PartFile::locate(part, self.target.directory, self.validator.header().width()).ok()?;
                extend_vec(ids, file.map(RecordAccess::Sequential).ok()?.get_ids().ok()?).ok()?;
            }
            if ids.len() > changed_count {
                ids.sort_unstable();
                ids.dedup();
            }
            Some(part_lens[..merged_parts.start].iter().sum::<u64>() + ids.len() as u64)
        };
        if kept_count == 0 {
            None
        } else if !needs_compaction(merge_parts(kept_count..parts.len())?, live_count) {
            Some(kept_count)
        } else {
            is_partial_compaction_enough(merge_parts(1..kept_count)?, live_count).then_some(1)
        }
    }

    /// Writes the counts of the ids of `shards` that have no row yet.
    fn write_counts(&mut self, shards: &Range<usize>) -> Result<()> {
        let (mut cursor, mut counts) = (ListCursor::default().shards(shards.clone()), Vec::new());
        let mut page = allocate_zeroed(PAGE_LEN)?;
        loop {
            let id_count = self.access.create_transfer(self.table).read_counts(&mut cursor, &mut page)?;
            extend_vec(&mut counts, &page[..id_count])?;
            self.access.keep_alive()?;
            if !counts.is_empty() && (id_count == 0 || counts.len() + PAGE_LEN > MAX_FILE_COUNTS) {
                let (table_index, file_index) = (self.table_index, self.storage.counts.len());
                let file_name = format!("counts-{table_index:05}-{:05}-{file_index:05}.safetensors", shards.start);
                self.storage.counts.push(write_counts(self.target.directory, file_name, &counts)?);
                counts.clear();
            }
            if id_count == 0 {
                return Ok(());
            }
        }
    }

    fn count_rows(&mut self, shards: &Range<usize>) -> Result<u64> {
        Ok(self.access.driver.run(self.access.worker.get_shard_stats(self.table, shards.clone()))?.rows)
    }

    /// Appends the ids of `shards` that match `filter` to `ids`.
    fn list_ids(&mut self, filter: ListFilter, shards: &Range<usize>, ids: &mut Vec<u64>) -> Result<()> {
        let (mut cursor, mut page) = (ListCursor::new(filter).shards(shards.clone()), allocate_zeroed(PAGE_LEN)?);
        while !cursor.is_at_end() {
            let id_count = self.access.driver.run(self.access.worker.list_ids(self.table, &mut cursor, &mut page))?;
            extend_vec(ids, &page[..id_count])?;
            self.access.keep_alive()?;
        }
        Ok(())
    }

    /// Moves those of `ids` that have a row to the start, and returns their number.
    fn move_absent_ids_last(&mut self, ids: &mut [u64]) -> Result<usize> {
        let page_len = PAGE_LEN.min(self.access.worker.config().limits.ids);
        let (mut page, mut present_count) = (allocate_zeroed(page_len)?, 0);
        for start in (0..ids.len()).step_by(page_len) {
            let presences = &mut page[..page_len.min(ids.len() - start)];
            let pull = Pull::new(self.table, &ids[start..][..presences.len()], presences).content(Content::Presence);
            self.access.driver.run(self.access.worker.pull(&mut [pull]))?;
            self.access.keep_alive()?;
            for (index, _) in (start..).zip(&*presences).filter(|(_, presence)| **presence != 0.0) {
                ids.swap(present_count, index);
                present_count += 1;
            }
        }
        Ok(present_count)
    }

    /// Writes a part of `shards`, unless `ids` is empty. The first `row_count` ids have rows.
    fn write_part(&mut self, shards: &Range<usize>, ids: &[u64], row_count: usize) -> Result<Option<PartEntry>> {
        if ids.is_empty() {
            return Ok(None);
        }
        let (access, table, table_index, validator) =
            (&mut *self.access, self.table, self.table_index, &self.validator);
        let SaveTarget { directory, checkpoint_number, ref sync_queue, ref mut progress, .. } = *self.target;
        let file_name = format!("table-{table_index:05}-{:05}-{checkpoint_number:08}.safetensors", shards.start);
        let (part, header) = (NewPart { file_name, ids, row_count }, validator.header());
        let (producer, consumer) = BlockChannel::new_pair(row_count as u64, header.width())?;
        progress.start_table("saving", &header.name, row_count as u64);
        thread::scope(|scope| {
            let writer = IoThread::spawn(scope, move || part.write(directory, validator, &consumer, sync_queue))?;
            let mut fill_blocks = |blocks: BlockChannel| {
                let (mut unread_ids, mut max_magnitude) = (&ids[..row_count], 0f32);
                while !unread_ids.is_empty() {
                    let mut block = blocks.receive_block().ok_or_else(make_closed_error)?;
                    block.row_count = unread_ids.len().min(block.capacity()).min(access.worker.config().limits.ids);
                    let (block_ids, records) = block.rows_mut();
                    block_ids.copy_from_slice(&unread_ids[..block_ids.len()]);
                    unread_ids = &unread_ids[block_ids.len()..];
                    access.create_transfer(table).pull_stored_rows(header, block_ids, records)?;
                    max_magnitude = max_magnitude.max(validator.find_max_magnitude(records));
                    progress.add_rows(block.row_count);
                    blocks.send_block(block);
                    access.keep_alive()?;
                }
                Result::<f32>::Ok(max_magnitude)
            };
            match (fill_blocks(producer), writer.join()) {
                (Err(fill_error), Err(cause)) if fill_error.kind() == ErrorKind::Closed => Err(cause),
                (max_magnitude, entry) => Ok(Some(PartEntry { max_magnitude: max_magnitude?, ..entry? })),
            }
        })
    }
}
