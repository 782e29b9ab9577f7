//! The row store in host memory.

use core::fmt;
use core::ops::Range;
use core::task::Poll;

use super::index::{Index, is_bit_set};
use super::lifecycle::OptionalTracker;
use super::row_slabs::RowSlabs;
use super::row_store::{ABSENT, ID_BLOCK_LEN, RowStore, ScanFilter, ScanPage};
use super::slab::Slab;
use crate::Result;
use crate::memory::{Buffer, Memory, sum_sizes};
use crate::optim::{History, Update};
use crate::simd::CAN_PREFETCH;
use crate::table::{Content, PositionMask, RowMut, RowsMut, TableContext, TableSpec};

/// A [`RowStore`] that holds all rows of a shard in the table's [`Memory`].
///
/// In caller-provided memory it allocates [`TableContext::max_rows`] rows at once. On a heap, a hashed table grows in
/// chunks that never move. The first [`clear_dirty`](RowStore::clear_dirty) allocates one more bit for each row.
pub struct HostStore<'m> {
    index: Index<'m>,
    /// The state and stamp of every unused slot are zero.
    slabs: RowSlabs<'m>,
    /// The head of a hashed table's list of freed slots, or [`ABSENT`]. A freed slot's first weight holds the next.
    free_slot: u32,
    /// One bit for each slot, once changes are tracked. It covers all slots in use.
    dirty_bits: Option<Buffer<'m, u32>>,
}

impl<'m> HostStore<'m> {
    /// An empty store for `table`. Fails with `Full` if `memory` is insufficient.
    pub fn new(table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<Self> {
        let index = Index::new(table, memory)?;
        let slabs = RowSlabs {
            weights: Slab::new(table.layout.dim, index.fixed_capacity(), memory)?,
            state: Slab::new(0, Some(0), memory)?,
            stamps: Slab::new(0, Some(0), memory)?,
        };
        Ok(Self { index, slabs, free_slot: ABSENT, dirty_bits: None })
    }

    /// The caller-provided bytes that a shard of `spec` with `max_rows` rows uses, including the optimizer's history
    /// and the lifecycle's state.
    pub(crate) const fn storage_bytes(spec: &TableSpec, max_rows: usize) -> usize {
        sum_sizes([
            Index::storage_bytes(spec.keys, max_rows),
            RowSlabs::storage_bytes(spec.layout(), max_rows),
            History::storage_bytes(spec.optimizer, max_rows),
            OptionalTracker::storage_bytes(spec, max_rows),
        ])
    }

    /// Allocates the slots of `additional` more rows, up to the index's capacity.
    #[inline]
    fn reserve_slots(&mut self, additional: usize, memory: &mut Memory<'m>) -> Result<()> {
        let slot_count = self.index.len().saturating_add(additional).min(self.index.capacity());
        if let Some(bits) = self.dirty_bits.as_mut().filter(|bits| bits.len() < slot_count.div_ceil(32)) {
            bits.resize(slot_count.div_ceil(32), 0)?;
        }
        self.slabs.reserve(slot_count, memory)
    }

    /// [`RowStore::insert`]. Unless `initializes_weights`, the caller must write the weights of the new rows.
    fn insert_rows(
        &mut self,
        table: &TableContext<'_>,
        initializes_weights: bool,
        ids: &[u64],
        slots: &mut [u32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        // Working in blocks overlaps the page faults and cache misses of new rows with the indexing of the others.
        for (ids, slots) in ids.chunks(PositionMask::MAX_LEN).zip(slots.chunks_mut(PositionMask::MAX_LEN)) {
            let (absent, mut inserted) = (PositionMask::find_equal(slots, ABSENT), PositionMask(0));
            self.reserve_slots(absent.0.count_ones() as usize, memory)?;
            self.index.prefetch_ids(ids, absent);
            let result: Result<()> = absent.into_iter().try_for_each(|position| {
                let (slot, is_new) = self.index.insert(ids[position], self.free_slot)?;
                if slot == self.free_slot {
                    self.free_slot = self.slabs.weights.get_row(slot)[0].to_bits();
                }
                slots[position] = slot;
                inserted.0 |= usize::from(is_new) << position;
                Ok(())
            });
            inserted.for_each(|position| self.slabs.prefetch_rows(&slots[position..=position], table.layout));
            if initializes_weights {
                let weights = &mut self.slabs.weights;
                table.initialize_weights(ids, inserted, weights, |weights, position| {
                    weights.get_row_mut(slots[position])
                });
            }
            if table.layout.state > 0 {
                inserted
                    .for_each(|position| table.initialize_zeroed_state(self.slabs.state.get_row_mut(slots[position])));
            }
            self.mark_dirty(inserted.map(|position| slots[position]));
            result?;
        }
        Ok(())
    }

    #[inline]
    fn mark_dirty(&mut self, slots: impl Iterator<Item = u32>) {
        if let Some(bits) = &mut self.dirty_bits {
            slots.for_each(|slot| bits[slot as usize / 32] |= 1 << (slot % 32));
        }
    }
}

fn zero_state(row: RowMut<'_>) {
    row.state.fill(0.0);
    row.stamp.fill(0);
}

impl<'m> RowStore<'m> for HostStore<'m> {
    fn configure(&mut self, table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<()> {
        let mut state = Slab::new(table.layout.state, self.index.fixed_capacity(), memory)?;
        let mut stamps = Slab::new(table.layout.stamp, self.index.fixed_capacity(), memory)?;
        state.reserve(self.index.slot_count(), memory)?;
        stamps.reserve(self.index.slot_count(), memory)?;
        (self.slabs.state, self.slabs.stamps) = (state, stamps);
        self.index.for_each_slot(&mut |slot| table.reset_state(self.slabs.get_row_mut(slot)));
        Ok(())
    }

    fn row_count(&self) -> usize {
        self.index.len()
    }

    fn slot_count(&self) -> usize {
        self.index.slot_count()
    }

    fn reserve(&mut self, _table: &TableContext<'_>, additional: usize, memory: &mut Memory<'m>) -> Result<()> {
        self.index.check_capacity(additional)?;
        memory.check_budget(self.estimate_growth_bytes(additional))?;
        self.reserve_slots(additional, memory)
    }

    fn estimate_growth_bytes(&self, additional: usize) -> usize {
        // The index grows on insertion, by at most this many bytes per row on average.
        const INDEX_BYTES_PER_ROW: usize = 32;
        let slot_count = self.index.len().saturating_add(additional).min(self.index.capacity());
        sum_sizes([
            self.slabs.weights.compute_growth_bytes(slot_count),
            self.slabs.state.compute_growth_bytes(slot_count),
            self.slabs.stamps.compute_growth_bytes(slot_count),
            additional.saturating_mul(INDEX_BYTES_PER_ROW),
        ])
    }

    fn presize_index(&mut self, row_count: usize) {
        self.index.presize(row_count);
    }

    fn resolve(&self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        Poll::Ready(self.index.find_slots(table.level, ids, slots))
    }

    fn insert(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &mut [u32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.insert_rows(table, true, ids, slots, memory)
    }

    fn remove(&mut self, table: &TableContext<'_>, ids: &[u64]) -> Result<()> {
        for (index, &id) in ids.iter().enumerate() {
            if CAN_PREFETCH && ids.len() > 1 && index.is_multiple_of(PositionMask::MAX_LEN) {
                let slots = &mut [ABSENT; PositionMask::MAX_LEN][..PositionMask::MAX_LEN.min(ids.len() - index)];
                self.index.find_slots(table.level, &ids[index..index + slots.len()], slots)?;
                self.slabs.prefetch_rows(slots, table.layout);
            }
            let slot = self.index.remove(id)?;
            if slot == ABSENT {
                continue;
            }
            let row = self.slabs.get_row_mut(slot);
            if table.spec.keys.rows().is_none() {
                row.weights[0] = f32::from_bits(core::mem::replace(&mut self.free_slot, slot));
            }
            zero_state(row);
        }
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        self.index.for_each_slot(&mut |slot| zero_state(self.slabs.get_row_mut(slot)));
        self.index.clear();
        self.free_slot = ABSENT;
        Ok(())
    }

    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        mut output: RowsMut<'_>,
    ) -> Result<()> {
        self.slabs.gather(table, content, ids, slots, &mut output);
        Ok(())
    }

    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        self.mark_dirty(slots.iter().copied());
        Ok(self.slabs.update(table, update, slots, gradients))
    }

    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        for (ids, rows) in ids.chunks(ID_BLOCK_LEN).zip(rows.chunks(ID_BLOCK_LEN * table.layout.width(content))) {
            let slots = &mut [0; ID_BLOCK_LEN][..ids.len()];
            self.index.find_slots(table.level, ids, slots)?;
            let result =
                if slots.contains(&ABSENT) { self.insert_rows(table, false, ids, slots, memory) } else { Ok(()) };
            // The rows that were inserted before an error have no weights yet, so they are assigned as well.
            let valid_len =
                if result.is_ok() { slots.len() } else { slots.iter().take_while(|&&slot| slot != ABSENT).count() };
            self.mark_dirty(slots[..valid_len].iter().copied());
            self.slabs.assign(table, content, &slots[..valid_len], rows).and(result)?;
        }
        Ok(())
    }

    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        self.slabs.finalize_drift(table, slots);
        Ok(())
    }

    fn scan(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        let (dirty_bits, mut id_count) = (self.dirty_bits.as_deref().filter(|_| filter == ScanFilter::Dirty), 0);
        let next_cursor = self.index.scan(cursor, ids.len(), &mut |id, slot| {
            let is_match = dirty_bits.is_none_or(|bits| is_bit_set(bits, slot));
            ids[id_count] = id;
            id_count += usize::from(is_match);
            is_match
        });
        Ok(ScanPage { id_count, next_cursor })
    }

    fn clear_dirty(&mut self, memory: &mut Memory<'m>) -> Result<()> {
        if self.dirty_bits.is_none() {
            let mut bits = memory.buffer(self.index.capacity().div_ceil(32))?;
            bits.resize_for_overwrite(self.index.slot_count().div_ceil(32))?;
            self.dirty_bits = Some(bits);
        }
        self.dirty_bits.iter_mut().for_each(|bits| bits.fill(0));
        Ok(())
    }
}

impl fmt::Debug for HostStore<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostStore").field("row_count", &self.index.len()).finish_non_exhaustive()
    }
}
