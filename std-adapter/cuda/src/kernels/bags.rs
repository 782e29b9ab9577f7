//! The division of a call's ids into bags.

use super::array::Array;
use super::block::Block;
use super::fault::{FaultFlag, FaultKind};

/// Bags in device memory. Offsets are validated on the device, so no value of them may cause an invalid access.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct BagArrays {
    /// One more than there are bags; empty in a call without bags.
    pub(crate) offsets: Array<u64>,
    /// A factor for each id, or empty.
    pub(crate) weights: Array<f32>,
    pub(crate) is_mean: bool,
    /// An id that is excluded from its bag and gets no gradient. The latter applies without bags too.
    pub(crate) padding_id: u64,
    pub(crate) has_padding_id: bool,
}

impl BagArrays {
    pub(crate) const NONE: Self =
        Self { offsets: Array::EMPTY, weights: Array::EMPTY, is_mean: false, padding_id: 0, has_padding_id: false };

    /// Raises `flag` unless the offsets ascend from 0 to `id_count`.
    #[inline(always)]
    pub(super) fn check_offsets(&self, block: &Block, id_count: usize, flag: &FaultFlag) {
        block.for_each_item(self.offsets.len(), |index| {
            let offset = self.offsets.read(index);
            let is_in_order = if index == 0 { offset == 0 } else { offset >= self.offsets.read(index - 1) };
            if !is_in_order || (index + 1 == self.offsets.len() && offset != id_count as u64) {
                flag.raise(FaultKind::InvalidOffset, index as u64);
            }
        });
    }

    /// The range of positions in `bag`, limited to `id_count`.
    #[inline(always)]
    pub(super) fn get_bounds(&self, bag: usize, id_count: usize) -> (usize, usize) {
        let end = (self.offsets.read(bag + 1) as usize).min(id_count);
        ((self.offsets.read(bag) as usize).min(end), end)
    }

    /// The bag that contains `position`. There must be at least one bag.
    #[inline(always)]
    pub(super) fn find_bag(&self, position: usize) -> usize {
        let (mut low, mut high) = (0, self.offsets.len() - 1);
        while high - low > 1 {
            let middle = (low + high) / 2;
            if self.offsets.read(middle) <= position as u64 { low = middle } else { high = middle }
        }
        low
    }

    #[inline(always)]
    pub(super) fn is_padding(&self, id: u64) -> bool {
        self.has_padding_id && id == self.padding_id
    }

    /// The number of `ids` in `bag` that are not padding.
    #[inline(always)]
    pub(super) fn count_members(&self, bag: usize, ids: Array<u64>) -> usize {
        let (start, end) = self.get_bounds(bag, ids.len());
        if !self.has_padding_id {
            return end - start;
        }
        (start..end).filter(|&position| ids.read(position) != self.padding_id).count()
    }

    #[inline(always)]
    pub(super) fn get_weight(&self, position: usize) -> f32 {
        if self.weights.is_empty() { 1.0 } else { self.weights.read(position) }
    }
}
