//! Rows in host memory, addressed by slot, and the batch kernels that read and write them.

use core::ops::Range;

use fearless_simd::Simd;

use super::row_store::ABSENT;
use super::slab::Slab;
use crate::Result;
use crate::memory::{Memory, bytes_for, sum_sizes};
use crate::optim::{RowBlock, Update, write_stamp};
use crate::simd::{PREFETCH_DISTANCE, copy_row, dispatch, for_width, iter_prefetch_blocks};
use crate::table::{Content, Init, PositionMask, Row, RowLayout, RowMut, RowsMut, TableContext};

/// Weights, state and stamps are in separate slabs, so that each keeps its alignment, a pull touches only the pages of
/// the weights, and attaching an optimizer moves nothing.
pub(crate) struct RowSlabs<'m> {
    pub(super) weights: Slab<'m, f32>,
    pub(super) state: Slab<'m, f32>,
    pub(super) stamps: Slab<'m, u64>,
}

impl<'m> RowSlabs<'m> {
    pub(crate) const fn storage_bytes(RowLayout { dim, state, stamp }: RowLayout, slot_count: usize) -> usize {
        sum_sizes([
            bytes_for::<f32>(slot_count.saturating_mul(dim)),
            bytes_for::<f32>(slot_count.saturating_mul(state)),
            bytes_for::<u64>(slot_count.saturating_mul(stamp)),
        ])
    }

    /// Grows all slabs to at least `slot_count` slots.
    #[inline]
    pub(super) fn reserve(&mut self, slot_count: usize, memory: &mut Memory<'m>) -> Result<()> {
        self.weights.reserve(slot_count, memory)?;
        self.state.reserve(slot_count, memory)?;
        self.stamps.reserve(slot_count, memory)
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn get_row(&self, slot: u32) -> Row<'_> {
        Row { weights: self.weights.get_row(slot), state: self.state.get_row(slot), stamp: self.stamps.get_row(slot) }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_row_mut(&mut self, slot: u32) -> RowMut<'_> {
        let Self { weights, state, stamps } = self;
        RowMut { weights: weights.get_row_mut(slot), state: state.get_row_mut(slot), stamp: stamps.get_row_mut(slot) }
    }

    /// Prefetches the parts of the rows at `slots` whose length in `layout` is not 0.
    #[inline(always)]
    pub(crate) fn prefetch_rows(&self, slots: &[u32], layout: RowLayout) {
        self.weights.prefetch_rows(slots, layout.dim);
        self.state.prefetch_rows(slots, layout.state);
        self.stamps.prefetch_rows(slots, layout.stamp);
    }

    /// Implements `RowStore::gather`.
    pub(crate) fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        output: &mut RowsMut<'_>,
    ) {
        let layout = table.layout;
        if let Content::Weights | Content::WeightsOrZero | Content::Pretrained = content {
            return dispatch!(table.level, simd => match table.history {
                None if cfg!(target_pointer_width = "64") => for_width!(layout.dim, |dim| {
                    self.gather_weights::<_, false>(simd, (table, dim), content, ids, slots, output)
                }),
                _ => for_width!(layout.dim, |dim| {
                    self.gather_weights::<_, true>(simd, (table, dim), content, ids, slots, output)
                }),
            });
        }
        let width = layout.width(content);
        for (block, prefetched) in iter_prefetch_blocks(slots.len()) {
            self.prefetch_rows(&slots[prefetched], layout);
            for index in block {
                let row = (slots[index] != ABSENT).then(|| self.get_row(slots[index]));
                table.read_row(content, ids[index], row, output.get_row(index, width));
            }
        }
    }

    #[inline(always)]
    fn gather_weights<S: Simd, const MAY_LAG: bool>(
        &self,
        simd: S,
        (table, dim): (&TableContext<'_>, usize),
        content: Content,
        ids: &[u64],
        slots: &[u32],
        output: &mut RowsMut<'_>,
    ) {
        let unwritten_value = match (content, table.spec.init) {
            (Content::WeightsOrZero, _) => Some(0.0),
            (_, Init::Constant(value)) if !MAY_LAG => Some(value),
            _ => None,
        };
        let (layout, history) = match MAY_LAG {
            true => (RowLayout { dim, ..table.layout }, table.history()),
            false => (RowLayout { dim, state: 0, stamp: 0 }, None),
        };
        // A local copy stays in registers, whereas the stores of the rows could alias `*output`.
        let (mut has_unwritten_rows, mut local_output) = (false, output.reborrow());
        for (block, prefetched) in iter_prefetch_blocks(slots.len()) {
            self.prefetch_rows(&slots[prefetched], layout);
            for (&slot, index) in slots[block.clone()].iter().zip(block) {
                let row = local_output.get_row(index, dim);
                if slot == ABSENT {
                    match unwritten_value {
                        Some(value) => row.fill(value),
                        None => has_unwritten_rows = true,
                    }
                    continue;
                }
                copy_row(simd, row, self.weights.get_sized_row(slot, dim));
                if let (true, Some(history)) = (MAY_LAG, history) {
                    history.catch_up_weights_inline(simd, self.stamps.get_row(slot), row, self.state.get_row(slot));
                }
            }
        }
        if has_unwritten_rows {
            gather_unwritten_weights(table, ids, slots, output);
        }
    }

    /// Implements `RowStore::update`.
    pub(crate) fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Option<usize> {
        // Passing `update` by value lets the kernels keep its coefficients in registers.
        dispatch!(table.level, simd => for_width!(table.layout.dim, |dim| {
            self.update_rows(simd, (table, dim), *update, slots, gradients)
        }))
    }

    #[inline(always)]
    fn update_rows<S: Simd>(
        &mut self,
        simd: S,
        (table, dim): (&TableContext<'_>, usize),
        update: Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Option<usize> {
        let (mut non_finite_index, layout, history) = (None, RowLayout { dim, ..table.layout }, table.history());
        for (block, prefetched) in iter_prefetch_blocks(slots.len()) {
            self.prefetch_rows(&slots[prefetched], layout);
            let (start, slots, gradients) = (block.start, &slots[block.clone()], &gradients[block.start * dim..]);
            if let Some(history) = history {
                for &slot in slots {
                    let (weights, stamp) = (self.weights.get_sized_row_mut(slot, dim), self.stamps.get_row_mut(slot));
                    history.catch_up_inline(simd, stamp, weights, self.state.get_row_mut(slot));
                    write_stamp(stamp, update.step());
                }
            }
            let mut rows = SlabBlock { weights: &mut self.weights, state: &mut self.state, slots, gradients, dim };
            if let Some(index) = update.apply_to_block(simd, &mut rows) {
                non_finite_index = non_finite_index.or(Some(start + index));
            }
        }
        non_finite_index
    }

    /// Overwrites the `content` of the rows at `slots` with `rows`, in order.
    pub(crate) fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        slots: &[u32],
        rows: &[f32],
    ) -> Result<()> {
        let layout = table.layout;
        self.prefetch_rows(&slots[..slots.len().min(PREFETCH_DISTANCE)], layout);
        for (index, (&slot, values)) in slots.iter().zip(rows.chunks_exact(layout.width(content))).enumerate() {
            self.prefetch_rows(
                slots.get(index + PREFETCH_DISTANCE..=index + PREFETCH_DISTANCE).unwrap_or_default(),
                layout,
            );
            table.assign_row(content, self.get_row_mut(slot), values)?;
        }
        Ok(())
    }

    /// Implements `RowStore::finalize_drift`. The stamp of an unused slot is never due.
    pub(crate) fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) {
        let Some(history) = table.history() else { return };
        for slot in slots {
            if history.is_finalization_due(self.stamps.get_row(slot)) {
                table.finalize_drift(self.get_row_mut(slot));
            }
        }
    }
}

#[cfg(feature = "cache")]
impl<'m> RowSlabs<'m> {
    /// Slabs with `tier_lens[0]` slots in `fast_memory`, if there is one, followed by `tier_lens[1]` in `memory`.
    pub(crate) fn new_tiered(
        layout: RowLayout,
        tier_lens: [usize; 2],
        memory: &mut Memory<'m>,
        mut fast_memory: Option<&mut Memory<'m>>,
    ) -> Result<Self> {
        Ok(Self {
            weights: Slab::new_tiered(layout.dim, tier_lens, memory, fast_memory.as_deref_mut())?,
            state: Slab::new_tiered(layout.state, tier_lens, memory, fast_memory.as_deref_mut())?,
            stamps: Slab::new_tiered(layout.stamp, tier_lens, memory, fast_memory)?,
        })
    }

    pub(crate) const fn compute_tiered_storage_bytes(layout: RowLayout, [fast_len, host_len]: [usize; 2]) -> usize {
        let chunk_lists = 3 * bytes_for::<crate::memory::Buffer<'_, f32>>(1);
        sum_sizes([Self::storage_bytes(layout, fast_len), Self::storage_bytes(layout, host_len), chunk_lists])
    }

    /// Sets the row at `slot` to that of `id` before its first write.
    pub(crate) fn initialize_row(&mut self, table: &TableContext<'_>, id: u64, slot: u32) {
        table.initialize_row(id, self.get_row_mut(slot));
    }

    /// The stored weights of the fast tier, by slot.
    pub(crate) fn fast_weights(&self) -> &[f32] {
        self.weights.fast_tier()
    }

    /// Swaps the row at `fast_slot` with the one at `host_slot`.
    pub(crate) fn swap_rows(&mut self, table: &TableContext<'_>, fast_slot: u32, host_slot: u32) {
        self.weights.swap_rows(fast_slot, host_slot);
        self.state.swap_rows(fast_slot, host_slot);
        self.stamps.swap_rows(fast_slot, host_slot);
        // The sweep would skip a row that moves to a slot that it has passed.
        for slot in [fast_slot, host_slot] {
            self.finalize_drift(table, slot..slot + 1);
        }
    }
}

/// Writes the weights of those of `ids` whose slot is [`ABSENT`] to `output`.
#[inline(never)]
fn gather_unwritten_weights(table: &TableContext<'_>, ids: &[u64], slots: &[u32], output: &mut RowsMut<'_>) {
    let dim = table.layout.dim;
    let blocks = ids.chunks(PositionMask::MAX_LEN).zip(slots.chunks(PositionMask::MAX_LEN));
    for (block_index, (ids, slots)) in blocks.enumerate() {
        let (start, absent) = (block_index * PositionMask::MAX_LEN, PositionMask::find_equal(slots, ABSENT));
        table.initialize_weights(ids, absent, output, |output, position| output.get_row(start + position, dim));
        // Only weight decay, which needs a second stamp word, changes a row that was never written.
        if let (Some(history), 2) = (table.history(), table.layout.stamp) {
            let decay = history.compute_total_decay();
            absent.for_each(|position| {
                output.get_row(start + position, dim).iter_mut().for_each(|weight| *weight *= decay)
            });
        }
    }
}

/// A block of a step's rows.
struct SlabBlock<'a, 'm> {
    weights: &'a mut Slab<'m, f32>,
    state: &'a mut Slab<'m, f32>,
    slots: &'a [u32],
    gradients: &'a [f32],
    dim: usize,
}

impl RowBlock for SlabBlock<'_, '_> {
    #[inline(always)]
    fn row_count(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    fn dim(&self) -> usize {
        self.dim
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn get_row(&mut self, index: usize, state_len: usize) -> (&mut [f32], &mut [f32], &[f32]) {
        let (slot, dim) = (self.slots[index], self.dim);
        let gradient = &self.gradients[index * dim..][..dim];
        (self.weights.get_sized_row_mut(slot, dim), self.state.get_sized_row_mut(slot, state_len), gradient)
    }
}
