//! A cache's metadata: the id in each slot, the pins of each slot, and the eviction order.
//!
//! The fast tier has the first slots and the host tier the rest. Pins belong to a fast slot, and all other metadata
//! belongs to the row in it.

use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::probe::{ProbeTable, RowScheme};
use crate::simd::prefetch;
use crate::store::ABSENT;

/// The number of ids whose buckets and entries are prefetched together.
const PREFETCH_BLOCK_LEN: usize = 64;
/// The number of passes of the CLOCK hand that a frequently pulled row survives.
const MAX_USE_COUNT: u16 = 3;
const BUCKETS_PER_SLOT: usize = 3;

/// The slot has an id.
const OCCUPIED: u16 = 1;
/// The row was requested and has not arrived.
const LOADING: u16 = 2;
/// The row was written at least once, in this cache or on its server.
const WRITTEN: u16 = 4;
/// The server's copy is out of date.
const DIRTY: u16 = 8;
/// The row came from a server, and its first pull has not been counted.
const FROM_SERVER: u16 = 16;
/// The row came from the host tier, and its first pull has not been counted.
const FROM_HOST: u16 = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    id: u64,
    /// The serial number of the request that last pinned the row, so that a repeated id is pinned once.
    request_serial: u32,
    /// Indexed by [`PinKind`].
    pin_counts: [u32; 2],
    flags: u16,
    use_count: u16,
}

/// How strongly a pin protects a row from eviction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PinKind {
    /// An announced batch needs the row. A call that finds no unpinned slot may evict it.
    Prefetch = 0,
    /// A call needs the row, or the row is loading.
    Required = 1,
}

pub(super) struct Directory<'m> {
    entries: Buffer<'m, Entry>,
    table: ProbeTable<Buffer<'m, u32>, RowScheme>,
    pub(super) fast_len: usize,
    /// The CLOCK hand of each tier.
    clock_hands: [usize; 2],
    /// The number of slots with any pin.
    pub(super) pinned_count: usize,
    /// The number of slots with a [`PinKind::Required`] pin.
    required_count: usize,
    pub(super) loading_count: usize,
    pub(super) written_count: usize,
    pub(super) dirty_count: usize,
}

impl<'m> Directory<'m> {
    pub(super) fn new([fast_len, host_len]: [usize; 2], memory: &mut Memory<'m>) -> Result<Self> {
        let mut entries = memory.buffer(fast_len + host_len)?;
        let mut buckets = memory.buffer((fast_len + host_len).saturating_mul(BUCKETS_PER_SLOT))?;
        // New buffers are zero, which encodes an empty slot and an empty bucket.
        entries.resize_for_overwrite(entries.limit())?;
        buckets.resize_for_overwrite(buckets.limit())?;
        Ok(Self {
            entries,
            table: ProbeTable::new(buckets),
            fast_len,
            clock_hands: [0, fast_len],
            pinned_count: 0,
            required_count: 0,
            loading_count: 0,
            written_count: 0,
            dirty_count: 0,
        })
    }

    pub(super) const fn storage_bytes(slot_count: usize) -> usize {
        sum_sizes([bytes_for::<Entry>(slot_count), bytes_for::<u32>(slot_count.saturating_mul(BUCKETS_PER_SLOT))])
    }

    pub(super) fn slot_count(&self) -> usize {
        self.entries.len()
    }

    /// The bucket and slot of `id`.
    #[inline(always)]
    fn find_entry(&self, id: u64) -> (usize, u32) {
        self.table.find_entry(id, |slot| self.entries[slot as usize].id)
    }

    /// The slot of `id` in either tier, or [`ABSENT`].
    #[inline(always)]
    pub(super) fn find_slot(&self, id: u64) -> u32 {
        self.find_entry(id).1
    }

    /// Prefetches what [`Self::find_slot`] reads for a prefix of `ids`, and returns that prefix.
    #[inline(always)]
    pub(super) fn prefetch_ids<'a>(&self, ids: &'a [u64]) -> &'a [u64] {
        let ids = &ids[..ids.len().min(PREFETCH_BLOCK_LEN)];
        ids.iter().for_each(|&id| self.table.prefetch_bucket(id));
        for &id in ids {
            let first_slot = self.table.probe(id, |_| true).1;
            prefetch(core::slice::from_ref(&self.entries[if first_slot == ABSENT { 0 } else { first_slot as usize }]));
        }
        ids
    }

    #[inline(always)]
    pub(super) fn is_fast(&self, slot: u32) -> bool {
        (slot as usize) < self.fast_len
    }

    #[inline(always)]
    pub(super) fn is_loading(&self, slot: u32) -> bool {
        self.entries[slot as usize].flags & LOADING != 0
    }

    pub(super) fn get_id(&self, slot: u32) -> u64 {
        self.entries[slot as usize].id
    }

    pub(super) fn is_written(&self, slot: u32) -> bool {
        self.entries[slot as usize].flags & WRITTEN != 0
    }

    /// Sets `slots` to those of `ids`, skipping a prefix that is already correct. Returns false at the first row that
    /// is not loaded in the fast tier.
    pub(super) fn find_fast_slots(&self, ids: &[u64], slots: &mut [u32]) -> bool {
        let is_correct = |id: u64, slot: u32| {
            let entry = self.entries[..self.fast_len].get(slot as usize);
            entry.is_some_and(|entry| entry.id == id && entry.flags & (OCCUPIED | LOADING) == OCCUPIED)
        };
        let correct_len = ids.iter().zip(&*slots).take_while(|&(&id, &slot)| is_correct(id, slot)).count();
        let (ids, slots) = (&ids[correct_len..], &mut slots[correct_len..]);
        ids.chunks(PREFETCH_BLOCK_LEN).zip(slots.chunks_mut(PREFETCH_BLOCK_LEN)).all(|(ids, slots)| {
            self.prefetch_ids(ids).iter().zip(slots).all(|(&id, slot)| {
                *slot = self.find_slot(id);
                self.is_fast(*slot) && !self.is_loading(*slot)
            })
        })
    }

    /// Records a pull of `slots`. Returns how many of their rows came from the host tier, and how many from a server.
    pub(super) fn record_pull(&mut self, slots: &[u32]) -> (u64, u64) {
        let (mut host_hits, mut misses) = (0, 0);
        for &slot in slots {
            let entry = &mut self.entries[slot as usize];
            host_hits += u64::from(entry.flags & FROM_HOST != 0);
            misses += u64::from(entry.flags & FROM_SERVER != 0);
            entry.use_count = MAX_USE_COUNT.min(entry.use_count + u16::from(entry.flags & FROM_SERVER == 0));
            entry.flags &= !(FROM_HOST | FROM_SERVER);
        }
        (host_hits, misses)
    }

    pub(super) fn mark_dirty(&mut self, slots: &[u32]) {
        let (mut dirty_count, mut written_count) = (self.dirty_count, self.written_count);
        for &slot in slots {
            let flags = &mut self.entries[slot as usize].flags;
            dirty_count += usize::from(*flags & DIRTY == 0);
            written_count += usize::from(*flags & WRITTEN == 0);
            *flags |= DIRTY | WRITTEN;
        }
        (self.dirty_count, self.written_count) = (dirty_count, written_count);
    }

    /// If the row at `slot` is dirty, marks it as clean and returns its id. The caller must then write it back.
    pub(super) fn take_dirty_id(&mut self, slot: u32) -> Option<u64> {
        let entry = &mut self.entries[slot as usize];
        (entry.flags & DIRTY != 0).then(|| {
            entry.flags &= !DIRTY;
            self.dirty_count -= 1;
            entry.id
        })
    }

    /// Pins a fast `slot` for the request with `request_serial`. Returns false if that request was the last to pin it.
    #[inline(always)]
    pub(super) fn pin(&mut self, request_serial: u32, slot: u32, kind: PinKind) -> bool {
        let last_serial = core::mem::replace(&mut self.entries[slot as usize].request_serial, request_serial);
        self.add_pins(slot, kind, (last_serial != request_serial).into());
        last_serial != request_serial
    }

    #[inline(always)]
    pub(super) fn unpin(&mut self, slot: u32, kind: PinKind) {
        self.add_pins(slot, kind, -1);
    }

    #[inline(always)]
    fn add_pins(&mut self, slot: u32, kind: PinKind, delta: i32) {
        let counts = &mut self.entries[slot as usize].pin_counts;
        let old_counts = *counts;
        counts[kind as usize] = counts[kind as usize].wrapping_add_signed(delta);
        self.pinned_count = self.pinned_count + usize::from(*counts != [0, 0]) - usize::from(old_counts != [0, 0]);
        self.required_count = self.required_count + usize::from(counts[1] != 0) - usize::from(old_counts[1] != 0);
    }

    /// The fast slot to evict for a row that gets a pin of `kind`; `None` if pins protect all of them.
    pub(super) fn select_fast_victim(&mut self, kind: PinKind) -> Option<u32> {
        let has_unpinned_slot = self.pinned_count < self.fast_len;
        let has_victim = has_unpinned_slot || (kind == PinKind::Required && self.required_count < self.fast_len);
        has_victim.then(|| {
            self.advance_clock(0, |[prefetch, required]| required == 0 && (prefetch == 0 || !has_unpinned_slot))
        })
    }

    /// The host slot to evict for the row that leaves `fast_slot`; `None` if that slot is empty or there is no host
    /// tier.
    pub(super) fn select_host_victim(&mut self, fast_slot: u32) -> Option<u32> {
        let is_occupied = self.entries[fast_slot as usize].flags & OCCUPIED != 0;
        (self.slot_count() > self.fast_len && is_occupied).then(|| self.advance_clock(1, |_| true))
    }

    /// The next slot of `tier` whose use count is 0 and whose pin counts satisfy `is_evictable`, which some must do.
    fn advance_clock(&mut self, tier: usize, is_evictable: impl Fn([u32; 2]) -> bool) -> u32 {
        let (start, end) = if tier == 0 { (0, self.fast_len) } else { (self.fast_len, self.slot_count()) };
        loop {
            let slot = self.clock_hands[tier];
            self.clock_hands[tier] = if slot + 1 == end { start } else { slot + 1 };
            let entry = &mut self.entries[slot];
            if is_evictable(entry.pin_counts) {
                let Some(use_count) = entry.use_count.checked_sub(1) else { return slot as u32 };
                entry.use_count = use_count;
            }
        }
    }

    /// Empties `slot`, whose row must be clean. Returns whether it was occupied.
    pub(super) fn evict(&mut self, slot: u32) -> bool {
        let entry = &mut self.entries[slot as usize];
        let (id, flags) = (entry.id, core::mem::take(&mut entry.flags));
        if flags & OCCUPIED != 0 {
            self.table.remove(id, |slot| self.entries[slot as usize].id);
            self.written_count -= usize::from(flags & WRITTEN != 0);
        }
        flags & OCCUPIED != 0
    }

    /// Assigns the empty fast `slot` to `id`, whose row is being fetched.
    pub(super) fn begin_load(&mut self, slot: u32, id: u64) {
        self.table.set_index(self.find_entry(id).0, slot);
        let entry = &mut self.entries[slot as usize];
        *entry = Entry { id, request_serial: 0, flags: OCCUPIED | LOADING | FROM_SERVER, use_count: 0, ..*entry };
        self.add_pins(slot, PinKind::Required, 1);
        self.loading_count += 1;
    }

    pub(super) fn finish_load(&mut self, slot: u32, is_written: bool) {
        let flags = &mut self.entries[slot as usize].flags;
        *flags = *flags & !LOADING | if is_written { WRITTEN } else { 0 };
        self.unpin(slot, PinKind::Required);
        self.loading_count -= 1;
        self.written_count += usize::from(is_written);
    }

    /// Swaps the rows of `fast_slot` and `host_slot`.
    pub(super) fn swap_entries(&mut self, fast_slot: u32, host_slot: u32) {
        let (demoted, mut promoted) = (self.entries[fast_slot as usize], self.entries[host_slot as usize]);
        let buckets =
            [demoted, promoted].map(|entry| (entry.flags & OCCUPIED != 0).then(|| self.find_entry(entry.id).0));
        for (bucket, slot) in buckets.into_iter().zip([host_slot, fast_slot]) {
            bucket.into_iter().for_each(|bucket| self.table.set_index(bucket, slot));
        }
        if promoted.flags & (OCCUPIED | FROM_SERVER) == OCCUPIED {
            promoted.flags |= FROM_HOST;
        }
        self.entries[fast_slot as usize] = Entry { pin_counts: demoted.pin_counts, request_serial: 0, ..promoted };
        self.entries[host_slot as usize] = Entry { pin_counts: [0, 0], ..demoted };
    }
}
