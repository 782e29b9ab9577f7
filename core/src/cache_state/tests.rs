//! The cache's store, in front of a map of records, passes the conformance suite.

use core::ops::Range;
use core::task::Poll;
use std::collections::BTreeMap;
use std::vec;
use std::vec::Vec;

use super::CacheConfig;
use super::cache_store::{CacheStore, TransferQueue};
use crate::Result;
use crate::config::Limits;
use crate::memory::{Arena, Memory};
use crate::optim::Update;
use crate::store::conformance::{MAX_BATCH_LEN, MEMORY_BYTES, list_cases};
use crate::store::{PinReason, RowStore, ScanFilter, ScanPage};
use crate::table::{Content, RowMut, RowsMut, TableContext};

#[derive(Default)]
struct Upstream {
    records: BTreeMap<u64, Vec<f32>>,
    fetches: Vec<(u64, u32)>,
}

impl TransferQueue for Upstream {
    fn queue_write_back(&mut self, id: u64, width: usize) -> Result<&mut [f32]> {
        Ok(self.records.entry(id).or_insert_with(|| vec![0.0; width]))
    }

    fn queue_fetch(&mut self, id: u64, slot: u32) -> Result<()> {
        self.fetches.push((id, slot));
        Ok(())
    }
}

/// Each poll does a part of the mover's work, so a batch stays pending for several polls.
struct ConnectedCache<'m> {
    cache: CacheStore<'m>,
    upstream: Upstream,
}

impl<'m> RowStore<'m> for ConnectedCache<'m> {
    fn poll_pinned(&mut self, table: &TableContext<'_>, reason: PinReason) -> Poll<Result<()>> {
        if let Some((id, slot)) = self.upstream.fetches.pop() {
            let mut row = vec![1.0; table.layout.width(Content::FlaggedRecord)];
            match self.upstream.records.get(&id) {
                Some(record) => row[..record.len()].copy_from_slice(record),
                None => table.read_row(Content::FlaggedRecord, id, None, &mut row),
            }
            self.cache.receive_row(table, slot, &row)?;
        } else if let Some((_, request_index)) = self.cache.select_request() {
            self.cache.plan_request(table, request_index, &mut self.upstream, 3)?;
        }
        self.cache.poll_pinned(table, reason)
    }

    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        for record in self.upstream.records.values_mut() {
            let (weights, rest) = record.split_at_mut(table.layout.dim);
            let (state, stamp_floats) = rest.split_at_mut(table.layout.state);
            let stamp = &mut [0; 2][..table.layout.stamp];
            bytemuck::cast_slice_mut(stamp).copy_from_slice(stamp_floats);
            table.finalize_drift(RowMut { weights, state, stamp });
            stamp_floats.copy_from_slice(bytemuck::cast_slice(stamp));
        }
        self.cache.finalize_drift(table, slots)
    }

    fn configure(&mut self, table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<()> {
        self.cache.configure(table, memory)
    }

    fn row_count(&self) -> usize {
        self.cache.row_count()
    }

    fn slot_count(&self) -> usize {
        self.cache.slot_count()
    }

    fn reserve(&mut self, table: &TableContext<'_>, additional: usize, memory: &mut Memory<'m>) -> Result<()> {
        self.cache.reserve(table, additional, memory)
    }

    fn resolve(&self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        self.cache.resolve(table, ids, slots)
    }

    fn pin(&mut self, reason: PinReason, ids: &[u64]) -> Result<()> {
        self.cache.pin(reason, ids)
    }

    fn unpin(&mut self, reason: PinReason) {
        self.cache.unpin(reason);
    }

    fn insert(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &mut [u32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.cache.insert(table, ids, slots, memory)
    }

    fn remove(&mut self, table: &TableContext<'_>, ids: &[u64]) -> Result<()> {
        self.cache.remove(table, ids)
    }

    fn clear(&mut self) -> Result<()> {
        self.cache.clear()
    }

    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        output: RowsMut<'_>,
    ) -> Result<()> {
        self.cache.gather(table, content, ids, slots, output)
    }

    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        self.cache.update(table, update, slots, gradients)
    }

    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.cache.assign(table, content, ids, rows, memory)
    }

    fn scan(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        self.cache.scan(filter, cursor, ids)
    }

    fn clear_dirty(&mut self, memory: &mut Memory<'m>) -> Result<()> {
        self.cache.clear_dirty(memory)
    }
}

#[test]
fn the_cache_store_passes_the_conformance_suite() -> Result<()> {
    let mut arena = Arena::<MEMORY_BYTES>::EMPTY;
    for (case, host_rows) in list_cases().flat_map(|case| [(case, 0), (case, 12)]) {
        let limits = Limits { ids: MAX_BATCH_LEN, ..Limits::DEFAULT };
        let config = CacheConfig { host_rows, ..CacheConfig::new(limits, MAX_BATCH_LEN) };
        case.check_partial_store(arena.memory(), |table, memory| {
            Ok(ConnectedCache { cache: CacheStore::new(table, &config, memory, None)?, upstream: Upstream::default() })
        })?;
    }
    Ok(())
}
