//! A set of ids that must be in the fast tier, and the slots that are pinned for them so far.

use super::directory::{Directory, PinKind};
use crate::Result;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::store::PinReason;

pub(super) struct PinRequest<'m> {
    /// `None` while the request is unused.
    pub(super) reason: Option<PinReason>,
    pub(super) serial: u32,
    /// The first `lookup_count` ids were looked up. Those that were not in the fast tier were moved to the first
    /// `miss_count` positions, and the first `assigned_count` of these have been assigned a slot.
    ids: Buffer<'m, u64>,
    lookup_count: usize,
    miss_count: usize,
    assigned_count: usize,
    /// The pinned slots, of which the first `loaded_count` are known to hold their rows.
    slots: Buffer<'m, u32>,
    loaded_count: usize,
    /// Set to the number of slots that the request needs, if the fast tier has fewer.
    pub(super) required_capacity: Option<usize>,
}

impl<'m> PinRequest<'m> {
    pub(super) fn new(max_ids: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            reason: None,
            serial: 0,
            ids: memory.buffer(max_ids)?,
            lookup_count: 0,
            miss_count: 0,
            assigned_count: 0,
            slots: memory.buffer(max_ids)?,
            loaded_count: 0,
            required_capacity: None,
        })
    }

    pub(super) const fn storage_bytes(max_ids: usize) -> usize {
        sum_sizes([bytes_for::<u64>(max_ids), bytes_for::<u32>(max_ids)])
    }

    pub(super) fn pin_kind(&self) -> PinKind {
        match self.reason {
            Some(PinReason::Batch { .. } | PinReason::Retired { .. }) => PinKind::Prefetch,
            _ => PinKind::Required,
        }
    }

    /// Appends `ids`. A prefetch drops the ids that exceed its limit, which are then fetched when they are pulled.
    pub(super) fn append_ids(&mut self, ids: &[u64]) -> Result<()> {
        if self.is_planned() {
            self.clear_ids();
        }
        let max_len = match self.pin_kind() {
            PinKind::Prefetch => self.ids.limit().saturating_sub(self.slots.len() + self.ids.len()),
            PinKind::Required => usize::MAX,
        };
        self.ids.extend_from_slice(&ids[..ids.len().min(max_len)])
    }

    fn clear_ids(&mut self) {
        self.ids.clear();
        (self.lookup_count, self.miss_count, self.assigned_count) = (0, 0, 0);
    }

    /// Whether every id has a slot.
    pub(super) fn is_planned(&self) -> bool {
        self.lookup_count == self.ids.len() && self.assigned_count == self.miss_count
    }

    /// Returns whether every row is loaded in its slot.
    pub(super) fn poll_loaded(&mut self, directory: &Directory<'_>) -> bool {
        let unchecked_slots = self.slots[self.loaded_count..].iter();
        self.loaded_count += unchecked_slots.take_while(|&&slot| !directory.is_loading(slot)).count();
        self.is_planned() && self.loaded_count == self.slots.len()
    }

    /// Pins the rows that are in the fast tier among the next `max_ids` ids. Returns false if no id was left.
    ///
    /// All ids are looked up before any is assigned a slot, so that no row evicts another of the same request.
    pub(super) fn look_up_ids(&mut self, directory: &mut Directory<'_>, max_ids: usize) -> Result<bool> {
        let (start, end) = (self.lookup_count, self.ids.len().min(self.lookup_count + max_ids));
        while self.lookup_count < end {
            for _ in 0..directory.prefetch_ids(&self.ids[self.lookup_count..end]).len() {
                let id = self.ids[self.lookup_count];
                self.lookup_count += 1;
                match directory.find_slot(id) {
                    slot if directory.is_fast(slot) => self.pin_slot(directory, slot)?,
                    _ => (self.ids[self.miss_count], self.miss_count) = (id, self.miss_count + 1),
                }
            }
        }
        Ok(end > start)
    }

    /// The ids that still need a slot.
    pub(super) fn unassigned_ids(&self) -> &[u64] {
        &self.ids[self.assigned_count..self.miss_count]
    }

    /// Records that the first of [`Self::unassigned_ids`] now has the fast `slot`.
    pub(super) fn assign_slot(&mut self, directory: &mut Directory<'_>, slot: u32) -> Result<()> {
        self.assigned_count += 1;
        self.pin_slot(directory, slot)
    }

    #[inline(always)]
    fn pin_slot(&mut self, directory: &mut Directory<'_>, slot: u32) -> Result<()> {
        if directory.pin(self.serial, slot, self.pin_kind()) { self.slots.push(slot) } else { Ok(()) }
    }

    /// Fails the request because every fast slot has a required pin, and computes the capacity that it needs.
    pub(super) fn mark_too_large(&mut self, directory: &Directory<'_>) {
        let unassigned_ids = &mut self.ids[self.assigned_count..self.miss_count];
        unassigned_ids.sort_unstable();
        let distinct_ids = unassigned_ids.chunk_by(u64::eq).map(|equal_ids| equal_ids[0]);
        let missing_count = distinct_ids.filter(|&id| !directory.is_fast(directory.find_slot(id))).count();
        self.required_capacity = Some(directory.fast_len + missing_count);
        self.clear_ids();
    }

    /// Unpins the slots, and makes the request unused.
    pub(super) fn release(&mut self, directory: &mut Directory<'_>) {
        let kind = self.pin_kind();
        self.slots.iter().for_each(|&slot| directory.unpin(slot, kind));
        self.slots.clear();
        self.clear_ids();
        (self.reason, self.loaded_count, self.required_capacity) = (None, 0, None);
    }
}
