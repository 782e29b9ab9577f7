//! The index of a hashed table on a heap.
//!
//! It consists of many small hash tables, called segments, so that no step rehashes many ids. Their shares of the ids
//! differ by up to a factor of two, so that they grow at different times and the average load factor stays constant.

use alloc::vec::Vec;

use hashbrown::HashTable;

use super::row_store::{ABSENT, UNSTABLE_CURSOR};
use crate::hash::{hash_for_index, select_segment};
use crate::memory::{Accounting, Heap};
use crate::simd::prefetch_line;
use crate::{Result, error};

const SEGMENT_COUNT: usize = 256;
/// The number of ids whose entries are prefetched together.
const PREFETCH_BLOCK_LEN: usize = 128;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Entry {
    id: u64,
    slot: u32,
}

pub(super) struct GrowableIndex {
    segments: Vec<HashTable<Entry>>,
    /// The address of each segment's control bytes, for prefetching.
    control_addresses: Vec<usize>,
    /// How often each segment was rehashed, wrapping. A change invalidates a scan's position in the segment.
    rehash_counts: Vec<u16>,
    /// Growth may exceed the budget, because the store checks the budget when it reserves rows.
    heap: Heap,
    charged_bytes: usize,
}

/// The segment of `id`, and its hash within that segment.
#[inline(always)]
fn locate_id(id: u64) -> (usize, u64) {
    let hash = hash_for_index(id);
    // hashbrown takes its control byte from the highest bits and its bucket from the lowest.
    (select_segment(hash, SEGMENT_COUNT), hash.rotate_right(24))
}

fn hash_entry(entry: &Entry) -> u64 {
    locate_id(entry.id).1
}

impl GrowableIndex {
    pub(super) fn new(heap: &Heap) -> Self {
        Self {
            segments: Vec::from_fn(SEGMENT_COUNT, |_| HashTable::new()),
            control_addresses: alloc::vec![0; SEGMENT_COUNT],
            rehash_counts: alloc::vec![0; SEGMENT_COUNT],
            heap: heap.with_accounting(Accounting::Overcommit),
            charged_bytes: 0,
        }
    }

    pub(super) fn find_slots(&self, ids: &[u64], slots: &mut [u32]) {
        let mut locations = [(0, 0); PREFETCH_BLOCK_LEN];
        for (ids, slots) in ids.chunks(PREFETCH_BLOCK_LEN).zip(slots.chunks_mut(PREFETCH_BLOCK_LEN)) {
            ids.iter().zip(&mut locations).for_each(|(&id, location)| *location = locate_id(id));
            locations[..ids.len()].iter().for_each(|&(segment, hash)| self.prefetch_bucket(segment, hash));
            for ((&id, slot), &(segment, hash)) in ids.iter().zip(slots).zip(&locations) {
                *slot =
                    self.segments[segment].find(hash, |entry| { entry.id } == id).map_or(ABSENT, |entry| entry.slot);
            }
        }
    }

    #[inline(always)]
    pub(super) fn prefetch_id(&self, id: u64) {
        let (segment, hash) = locate_id(id);
        self.prefetch_bucket(segment, hash);
    }

    /// hashbrown has no prefetch method, so this assumes its layout: control bytes above one address, and entries in
    /// reverse order below it. If that layout changes, lookups are only slower.
    #[inline(always)]
    fn prefetch_bucket(&self, segment: usize, hash: u64) {
        let (control, bucket) =
            (self.control_addresses[segment], hash as usize & (self.segments[segment].num_buckets() - 1));
        let entry_end = control.wrapping_sub(bucket * size_of::<Entry>() + 1);
        // A lookup reads 16 control bytes, and most entries are within a few buckets of the first.
        for address in
            [control + bucket, control + bucket + 15, entry_end, entry_end.wrapping_sub(4 * size_of::<Entry>())]
        {
            prefetch_line(core::ptr::without_provenance::<u8>(address));
        }
    }

    /// The slot of `id`. If it has none and `check_capacity` succeeds, it gets `new_slot`.
    #[inline(always)]
    pub(super) fn insert(&mut self, id: u64, new_slot: u32, check_capacity: impl Fn() -> Result<()>) -> Result<u32> {
        let (segment, hash) = locate_id(id);
        let table = &self.segments[segment];
        if let Some(entry) = table.find(hash, |entry| { entry.id } == id) {
            return Ok(entry.slot);
        }
        check_capacity()?;
        if table.len() == table.capacity() {
            self.rehash_segment(segment, 1)?;
        }
        let entry = self.segments[segment].insert_unique(hash, Entry { id, slot: new_slot }, hash_entry);
        self.control_addresses[segment] =
            core::ptr::from_ref(entry.get()).addr() + (entry.bucket_index() + 1) * size_of::<Entry>();
        Ok(new_slot)
    }

    /// Removes `id` and returns its slot, or [`ABSENT`] if it had none.
    pub(super) fn remove(&mut self, id: u64) -> u32 {
        let (segment, hash) = locate_id(id);
        self.segments[segment]
            .find_entry(hash, |entry| { entry.id } == id)
            .map_or(ABSENT, |entry| entry.remove().0.slot)
    }

    /// Reserves `additional` entries in a `segment` that lacks them, which grows it or reclaims its removed entries.
    #[cold]
    fn rehash_segment(&mut self, segment: usize, additional: usize) -> Result<()> {
        let table = &mut self.segments[segment];
        let old_bytes = table.allocation_size();
        let result = table.try_reserve(additional, hash_entry);
        result.map_err(|_| {
            error!(Full, "out of memory: allocating an index for {} ids failed", table.len() + additional)
        })?;
        self.rehash_counts[segment] = self.rehash_counts[segment].wrapping_add(1);
        let added_bytes = table.allocation_size().saturating_sub(old_bytes);
        self.heap.charge(added_bytes)?;
        self.charged_bytes += added_bytes;
        Ok(())
    }

    /// Sizes the segments for `row_count` ids, as far as the budget allows. Ids that are inserted in scan order would
    /// cluster at one end of a smaller segment.
    pub(super) fn presize(&mut self, row_count: usize) {
        // The inverse of the curve in `select_segment`.
        let compute_share_before = |segment: usize| 2.0 - libm::sqrt(4.0 - 3.0 * segment as f64 / SEGMENT_COUNT as f64);
        for segment in 0..SEGMENT_COUNT {
            let required_len =
                (row_count as f64 * (compute_share_before(segment + 1) - compute_share_before(segment))) as usize;
            // A segment's bucket count is a power of two, so this bounds its size.
            let max_bytes = required_len.saturating_add(16).saturating_mul(3 * size_of::<Entry>());
            let table = &self.segments[segment];
            if required_len > table.capacity() && self.heap.check_budget(max_bytes).is_ok() {
                // A later insertion reports a lack of memory.
                let _ = self.rehash_segment(segment, required_len - table.len());
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.segments.iter_mut().for_each(HashTable::clear);
    }

    /// Implements `Index::scan`.
    ///
    /// An id never changes its segment, but a rehash reorders a segment. So a page ends between segments where it can.
    /// A cursor inside a segment is unstable: if the segment was rehashed since, its scan restarts.
    pub(super) fn scan(&self, cursor: u64, max_count: usize, visit: &mut dyn FnMut(u64, u32) -> bool) -> Option<u64> {
        let mut remaining = max_count;
        for (segment, table) in self.segments.iter().enumerate().skip(usize::from((cursor >> 32) as u8)) {
            let start_cursor = (segment as u64) << 32;
            let unstable_cursor = UNSTABLE_CURSOR | u64::from(self.rehash_counts[segment]) << 40 | start_cursor;
            if remaining < max_count && remaining < table.len() {
                return Some(start_cursor);
            }
            let first_bucket = if cursor >> 32 == unstable_cursor >> 32 { cursor as u32 as usize } else { 0 };
            for bucket in first_bucket..table.num_buckets() {
                let Some(entry) = table.get_bucket(bucket) else { continue };
                if remaining == 0 {
                    return Some(unstable_cursor | bucket as u64);
                }
                remaining -= usize::from(visit(entry.id, entry.slot));
            }
        }
        None
    }
}

impl Drop for GrowableIndex {
    fn drop(&mut self) {
        self.heap.uncharge(self.charged_bytes);
    }
}
