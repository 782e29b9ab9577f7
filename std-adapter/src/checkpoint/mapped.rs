//! Lookups and scans in the memory-mapped chains of a table.

use std::sync::Arc;

use embersync_core::checkpoint::{RecordDecoder, TableHeader, prefetch};
use embersync_core::table::Partition;

use super::part_layout::hash_id;
use super::part_reader::{MappedPart, RecordReader};
use super::parts::{PageCachePolicy, RowVisitor, add_error_context, read_in_background};
use super::pipeline::{BlockChannel, make_closed_error};
use crate::Result;

/// The ids whose cache misses overlap. Their intermediate results are on the stack.
const BATCH_LEN: usize = 256;

pub(super) struct ChainPart {
    pub(super) file: MappedPart,
    pub(super) decoder: Arc<RecordDecoder<'static>>,
}

pub(super) struct MappedChain {
    /// The chain has the ids of the shards from the previous chain's `end_shard` to this one.
    pub(super) end_shard: usize,
    /// The newest first.
    pub(super) parts: Vec<ChainPart>,
}

/// The part with the newest record or tombstone of an id, and the id's position there.
type Location<'a> = Option<(&'a ChainPart, u32)>;

/// The newest record of a live id, and its decoder.
type Record<'a> = Option<(&'a RecordDecoder<'static>, &'a [f32])>;

/// The stored rows of a table. Any number of threads can read them concurrently.
pub(crate) struct MappedRows {
    header: TableHeader,
    partition: Partition,
    chains: Vec<MappedChain>,
}

impl MappedRows {
    pub(super) fn new(header: TableHeader, chains: Vec<MappedChain>) -> Self {
        let partition = Partition::new(header.spec.keys, chains.last().map_or(1, |chain| chain.end_shard));
        Self { header, partition, chains }
    }

    /// Sets `is_present` to whether each of `ids` has a row, and writes the current weights of those that do to their
    /// rows of `weights`. The other rows are unchanged. The lengths must match.
    pub(crate) fn gather_weights(&self, ids: &[u64], weights: &mut [f32], is_present: &mut [bool]) -> Result<()> {
        let batches = ids.chunks(BATCH_LEN).zip(is_present.chunks_mut(BATCH_LEN));
        for ((ids, is_present), weights) in batches.zip(weights.chunks_mut(BATCH_LEN * self.header.spec.dim)) {
            let records = &mut [None; BATCH_LEN][..ids.len()];
            self.find_records(ids, records)?;
            is_present.iter_mut().zip(&*records).for_each(|(is_present, record)| *is_present = record.is_some());
            RecordDecoder::gather_weights(records, weights)?;
        }
        Ok(())
    }

    /// Sets `is_present` to whether each of `ids` has a row.
    pub(crate) fn find_ids(&self, ids: &[u64], is_present: &mut [bool]) -> Result<()> {
        for (ids, is_present) in ids.chunks(BATCH_LEN).zip(is_present.chunks_mut(BATCH_LEN)) {
            let locations = &mut [None; BATCH_LEN][..ids.len()];
            locate_ids(|id| self.select_parts(id), ids, locations)?;
            for ((&id, location), is_present) in ids.iter().zip(locations).zip(is_present) {
                *is_present = location.map_or(Ok(false), |(part, position)| self.has_row(id, part, position))?;
            }
        }
        Ok(())
    }

    /// Passes the id of every row to `visit_ids` once, in batches.
    pub(crate) fn scan_ids(&self, visit_ids: &mut dyn FnMut(&[u64]) -> Result<()>) -> Result<()> {
        let mut live_ids = Vec::with_capacity(BATCH_LEN);
        for (part, newer_parts) in self.iter_parts() {
            let row_ids = &part.file.get_ids()?[..part.file.layout.row_count as usize];
            for (ids, first_position) in row_ids.chunks(BATCH_LEN).zip((0..).step_by(BATCH_LEN)) {
                let newer_locations = &mut [None; BATCH_LEN][..ids.len()];
                locate_ids(|_| newer_parts, ids, newer_locations)?;
                live_ids.clear();
                for (index, &id) in ids.iter().enumerate().filter(|&(index, _)| newer_locations[index].is_none()) {
                    if self.has_row(id, part, (first_position + index) as u32)? {
                        live_ids.push(id);
                    }
                }
                visit_ids(&live_ids)?;
            }
        }
        Ok(())
    }

    /// Whether the newest entry of `id`, which is at `position` in `part`, is a live row.
    fn has_row(&self, id: u64, part: &ChainPart, position: u32) -> Result<bool> {
        if self.header.lifecycle.is_none() {
            return Ok(position < part.file.layout.row_count);
        }
        Ok(part.file.get_record(position)?.is_some_and(|record| self.header.is_live(id, record)))
    }

    /// Returns the parts that may have `id`, newest first.
    #[inline(always)]
    fn select_parts(&self, id: u64) -> &[ChainPart] {
        if let [chain] = &self.chains[..] {
            return &chain.parts;
        }
        let shard = self.partition.find_server(id);
        self.chains.get(self.chains.partition_point(|chain| chain.end_shard <= shard)).map_or(&[], |chain| &chain.parts)
    }

    fn find_records<'a>(&'a self, ids: &[u64], records: &mut [Record<'a>]) -> Result<()> {
        let locations = &mut [None; BATCH_LEN][..ids.len()];
        locate_ids(|id| self.select_parts(id), ids, locations)?;
        for (location, record) in locations.iter().zip(&mut *records) {
            if let Some((part, position)) = *location {
                *record = part.file.get_record(position)?.map(|floats| (&*part.decoder, floats));
            }
        }
        if self.header.lifecycle.is_some() {
            // A record ends with its last-update step.
            records.iter().flatten().for_each(|(_, floats)| prefetch(&floats[floats.len() - 1..]));
            for (&id, record) in ids.iter().zip(records) {
                *record = record.filter(|(_, floats)| self.header.is_live(id, floats));
            }
        }
        Ok(())
    }

    /// Returns each part with the newer parts of its chain.
    fn iter_parts(&self) -> impl Iterator<Item = (&ChainPart, &[ChainPart])> {
        self.chains
            .iter()
            .flat_map(|chain| chain.parts.iter().enumerate().map(|(index, part)| (part, &chain.parts[..index])))
    }

    /// Passes every row to `visit_rows` once, with the record that a full save would have stored. It verifies all
    /// bytes of all parts.
    pub(super) fn read_records(&self, cache_policy: PageCachePolicy, visit_rows: &mut RowVisitor<'_>) -> Result<()> {
        let paths = Vec::from_iter(self.iter_parts().map(|(part, _)| &*part.file.path));
        let max_part_rows = self.iter_parts().map(|(part, _)| part.file.layout.row_count).max().unwrap_or(0);
        let fill_blocks = |blocks: &BlockChannel| {
            self.iter_parts().enumerate().try_for_each(|(part_index, (part, newer_parts))| {
                self.read_part((part_index, part), newer_parts, cache_policy, blocks)
            })
        };
        read_in_background(&paths, (max_part_rows.into(), self.header.width()), fill_blocks, visit_rows)
    }

    fn read_part(
        &self,
        (part_index, part): (usize, &ChainPart),
        newer_parts: &[ChainPart],
        cache_policy: PageCachePolicy,
        blocks: &BlockChannel,
    ) -> Result<()> {
        let mut reader = RecordReader::open(&part.file, cache_policy)?;
        let mut unread_ids = &part.file.get_ids()?[..part.file.layout.row_count as usize];
        while !unread_ids.is_empty() {
            let mut block = blocks.receive_block().ok_or_else(make_closed_error)?;
            (block.row_count, block.part_index) = (unread_ids.len().min(block.capacity()), part_index);
            let (ids, records) = block.rows_mut();
            ids.copy_from_slice(&unread_ids[..ids.len()]);
            unread_ids = &unread_ids[ids.len()..];
            reader.read_records(records)?;
            block.row_count = self.retain_live_rows(newer_parts, ids, records)?;
            let (_, records) = block.rows_mut();
            part.decoder.update_records(records).map_err(|cause| add_error_context(&part.file.path, cause))?;
            blocks.send_block(block);
        }
        reader.finish()
    }

    /// Moves the live rows that `newer_parts` do not supersede to the start of `ids` and `records`, and counts them.
    fn retain_live_rows(&self, newer_parts: &[ChainPart], ids: &mut [u64], records: &mut [f32]) -> Result<usize> {
        let (width, mut live_count) = (self.header.width(), 0);
        for start in (0..ids.len()).step_by(BATCH_LEN) {
            let newer_locations = &mut [None; BATCH_LEN][..BATCH_LEN.min(ids.len() - start)];
            if !newer_parts.is_empty() {
                locate_ids(|_| newer_parts, &ids[start..][..newer_locations.len()], newer_locations)?;
            }
            for (index, newer_location) in (start..).zip(newer_locations) {
                let record_range = index * width..(index + 1) * width;
                if newer_location.is_some() || !self.header.is_live(ids[index], &records[record_range.clone()]) {
                    continue;
                }
                if live_count < index {
                    ids[live_count] = ids[index];
                    records.copy_within(record_range, live_count * width);
                }
                live_count += 1;
            }
        }
        Ok(live_count)
    }
}

/// Sets `locations` for up to [`BATCH_LEN`] `ids`, each of which may be in the parts that `select_parts` returns. Each
/// pass over the batch prefetches what the next one reads.
#[inline(always)]
fn locate_ids<'a>(
    select_parts: impl Fn(u64) -> &'a [ChainPart],
    ids: &[u64],
    locations: &mut [Location<'a>],
) -> Result<()> {
    let searches = &mut [(0, &[][..]); BATCH_LEN][..ids.len()];
    for (&id, search) in ids.iter().zip(&mut *searches) {
        let (hash, parts) = (hash_id(id), select_parts(id));
        parts.iter().for_each(|part| part.file.prefetch_bucket(hash));
        *search = (hash, parts);
    }
    for (&(hash, parts), location) in searches.iter().zip(&mut *locations) {
        for part in parts {
            if let Some(position) = part.file.find_candidate(hash)? {
                part.file.prefetch_id(position);
                *location = Some((part, position));
                break;
            }
        }
    }
    for ((&id, &(hash, parts)), location) in ids.iter().zip(&*searches).zip(locations) {
        if let Some((part, position)) = *location
            && part.file.get_id(position)? != id
        {
            *location = locate_id(parts, id, hash)?;
        }
    }
    Ok(())
}

/// Searches `parts` for `id`, which has `hash`, after another id had the same tag.
#[cold]
fn locate_id(parts: &[ChainPart], id: u64, hash: u64) -> Result<Location<'_>> {
    for part in parts {
        if let Some(position) = part.file.find_id(id, hash)? {
            return Ok(Some((part, position)));
        }
    }
    Ok(None)
}
