//! The mapping from id to slot, for the rows of a host store.

use fearless_simd::Level;

#[cfg(feature = "alloc")]
use super::growable_index::GrowableIndex;
use super::row_store::ABSENT;
use super::slab::allocate_zeroed;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::probe::{ProbeTable, RowScheme};
use crate::simd::{CAN_PREFETCH, dispatch, prefetch_line};
use crate::table::{Keys, Partition, PositionMask, ShardPlacement, TableContext};
use crate::{Result, ensure};

pub(super) struct Index<'m> {
    kind: IndexKind<'m>,
    len: usize,
    /// One more than the highest slot that has been in use.
    slot_count: usize,
    capacity: usize,
}

enum IndexKind<'m> {
    /// An id's slot is computed from its local index, and one bit records whether its row was written.
    Ranged { partition: Partition, server: usize, written_bits: Buffer<'m, u32> },
    /// A hash table of fixed capacity, and the id of each slot.
    Fixed { slot_ids: Buffer<'m, u64>, table: ProbeTable<Buffer<'m, u32>, RowScheme> },
    #[cfg(feature = "alloc")]
    Growable(GrowableIndex),
}

impl<'m> Index<'m> {
    pub(super) fn new(table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<Self> {
        let (partition, server, capacity) = (table.partition(), table.shard_index(), table.max_rows());
        let (kind, slot_count) = match table.spec.keys {
            Keys::Ranged { .. } => {
                let max_rows = ShardPlacement::MAX_ROWS;
                ensure!(
                    capacity <= max_rows,
                    Full("a shard has too many rows"),
                    "a shard holds at most {max_rows} rows, not {capacity}: add servers"
                );
                let written_bits = allocate_zeroed(capacity.div_ceil(32), memory)?;
                (IndexKind::Ranged { partition, server, written_bits }, capacity)
            }
            #[cfg(feature = "alloc")]
            Keys::Hashed if let Some(heap) = memory.heap() => (IndexKind::Growable(GrowableIndex::new(heap)), 0),
            Keys::Hashed => {
                let table = ProbeTable::new(allocate_zeroed(count_buckets(capacity), memory)?);
                (IndexKind::Fixed { slot_ids: allocate_zeroed(capacity, memory)?, table }, 0)
            }
        };
        Ok(Self { kind, len: 0, slot_count, capacity })
    }

    pub(super) const fn storage_bytes(keys: Keys, capacity: usize) -> usize {
        match keys {
            Keys::Ranged { .. } => bytes_for::<u32>(capacity.div_ceil(32)),
            Keys::Hashed => sum_sizes([bytes_for::<u32>(count_buckets(capacity)), bytes_for::<u64>(capacity)]),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn slot_count(&self) -> usize {
        self.slot_count
    }

    /// The maximum number of rows.
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The number of slots to allocate at once; `None` if the index grows.
    pub(super) fn fixed_capacity(&self) -> Option<usize> {
        match self.kind {
            #[cfg(feature = "alloc")]
            IndexKind::Growable(_) => None,
            _ => Some(self.capacity),
        }
    }

    /// Fails if `additional` more rows exceed the capacity.
    pub(super) fn check_capacity(&self, additional: usize) -> Result<()> {
        check_row_count(self.len.saturating_add(additional), self.capacity)
    }

    /// Sets `slots` to the slot of each of `ids`, or to [`ABSENT`].
    pub(super) fn find_slots(&self, level: Level, ids: &[u64], slots: &mut [u32]) -> Result<()> {
        match &self.kind {
            IndexKind::Ranged { partition, server, written_bits } => {
                let (partition, server, row_count) = (*partition, *server, self.capacity);
                let are_local = dispatch!(level, _ => {
                    // Local copies cannot alias `slots`, which lets the loop be vectorised.
                    let (server, row_count, mut are_local) = (server, row_count, true);
                    partition.map_locations(ids, slots, |id_server, local_index| {
                        are_local &= (id_server == server) & (local_index < row_count as u64);
                        permute_index(local_index as u32, row_count)
                    });
                    are_local
                });
                if !are_local {
                    return ids
                        .iter()
                        .try_for_each(|&id| compute_ranged_slot(&partition, server, row_count, id).map(drop));
                }
                for slot in if self.len < row_count { slots } else { &mut [] } {
                    *slot = if is_bit_set(written_bits, *slot) { *slot } else { ABSENT };
                }
            }
            IndexKind::Fixed { slot_ids, table } => {
                for (&id, slot) in ids.iter().zip(slots) {
                    *slot = find_fixed_entry(table, slot_ids, id).1;
                }
            }
            #[cfg(feature = "alloc")]
            IndexKind::Growable(index) => index.find_slots(ids, slots),
        }
        Ok(())
    }

    /// Prefetches what inserting the elements of `ids` at `positions` will access.
    #[inline(always)]
    pub(super) fn prefetch_ids(&self, ids: &[u64], positions: PositionMask) {
        match &self.kind {
            IndexKind::Ranged { partition, written_bits, .. } if CAN_PREFETCH => positions.for_each(|position| {
                prefetch_line(written_bits.as_ptr().wrapping_add(partition.locate_id(ids[position]).1 as usize / 32));
            }),
            #[cfg(feature = "alloc")]
            IndexKind::Growable(index) => positions.for_each(|position| index.prefetch_id(ids[position])),
            _ => {}
        }
    }

    /// The slot of `id`, and whether its row is new. A new row of a hashed table gets `free_slot`, or the lowest slot
    /// that was never used if that is [`ABSENT`].
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn insert(&mut self, id: u64, free_slot: u32) -> Result<(u32, bool)> {
        let (len, capacity, new_slot) = (self.len, self.capacity, free_slot.min(self.slot_count as u32));
        let check_capacity = || check_row_count(len + 1, capacity);
        let (slot, is_new) = match &mut self.kind {
            IndexKind::Ranged { partition, server, written_bits } => {
                let slot = compute_ranged_slot(partition, *server, capacity, id)?;
                let is_new = !is_bit_set(written_bits, slot);
                written_bits[slot as usize / 32] |= 1 << (slot % 32);
                (slot, is_new)
            }
            IndexKind::Fixed { slot_ids, table } => match find_fixed_entry(table, slot_ids, id) {
                (bucket, ABSENT) => {
                    check_capacity()?;
                    slot_ids[new_slot as usize] = id;
                    table.set_index(bucket, new_slot);
                    (new_slot, true)
                }
                (_, slot) => (slot, false),
            },
            #[cfg(feature = "alloc")]
            IndexKind::Growable(index) => {
                index.insert(id, new_slot, check_capacity).map(|slot| (slot, slot == new_slot))?
            }
        };
        self.len += usize::from(is_new);
        self.slot_count = self.slot_count.max(slot as usize + 1);
        Ok((slot, is_new))
    }

    /// Removes `id` and returns its slot, or [`ABSENT`] if it had none.
    pub(super) fn remove(&mut self, id: u64) -> Result<u32> {
        let slot = match &mut self.kind {
            IndexKind::Ranged { partition, server, written_bits } => {
                let slot = compute_ranged_slot(partition, *server, self.capacity, id)?;
                let was_written = is_bit_set(written_bits, slot);
                written_bits[slot as usize / 32] &= !(1 << (slot % 32));
                if was_written { slot } else { ABSENT }
            }
            IndexKind::Fixed { slot_ids, table } => table.remove(id, |slot| slot_ids[slot as usize]),
            #[cfg(feature = "alloc")]
            IndexKind::Growable(index) => index.remove(id),
        };
        self.len -= usize::from(slot != ABSENT);
        Ok(slot)
    }

    /// Sizes a growable index for `_row_count` rows, as far as the memory budget allows.
    pub(super) fn presize(&mut self, _row_count: usize) {
        #[cfg(feature = "alloc")]
        if let IndexKind::Growable(index) = &mut self.kind {
            index.presize(_row_count.min(self.capacity));
        }
    }

    /// Removes all ids.
    pub(super) fn clear(&mut self) {
        match &mut self.kind {
            IndexKind::Ranged { .. } | IndexKind::Fixed { .. } if self.len == 0 => {}
            IndexKind::Ranged { written_bits, .. } => written_bits.fill(0),
            IndexKind::Fixed { table, .. } => table.clear(),
            #[cfg(feature = "alloc")]
            IndexKind::Growable(index) => index.clear(),
        }
        self.len = 0;
        if !matches!(self.kind, IndexKind::Ranged { .. }) {
            self.slot_count = 0;
        }
    }

    /// Calls `visit` with the slot of every row.
    pub(super) fn for_each_slot(&self, visit: &mut dyn FnMut(u32)) {
        if self.len > 0 {
            self.scan(0, usize::MAX, &mut |_, slot| {
                visit(slot);
                true
            });
        }
    }

    /// Calls `visit` with the id and slot of each row from `cursor`, until it has returned true `max_count` times.
    /// Returns the next cursor, or `None` at the end.
    pub(super) fn scan(&self, cursor: u64, max_count: usize, visit: &mut dyn FnMut(u64, u32) -> bool) -> Option<u64> {
        let mut remaining = max_count;
        for position in cursor.min(self.slot_count as u64) as u32..self.slot_count as u32 {
            let (id, slot) = match &self.kind {
                IndexKind::Ranged { partition, server, written_bits } => {
                    let slot = permute_index(position, self.capacity);
                    if !is_bit_set(written_bits, slot) {
                        continue;
                    }
                    (partition.compute_id(*server, position.into()), slot)
                }
                IndexKind::Fixed { slot_ids, table } => {
                    // A freed slot keeps its last id, which no longer maps to it.
                    let id = slot_ids[position as usize];
                    if self.len < self.slot_count && find_fixed_entry(table, slot_ids, id).1 != position {
                        continue;
                    }
                    (id, position)
                }
                #[cfg(feature = "alloc")]
                IndexKind::Growable(_) => break,
            };
            if remaining == 0 {
                return Some(position.into());
            }
            remaining -= usize::from(visit(id, slot));
        }
        #[cfg(feature = "alloc")]
        if let IndexKind::Growable(index) = &self.kind {
            return index.scan(cursor, max_count, visit);
        }
        None
    }
}

const fn count_buckets(capacity: usize) -> usize {
    capacity.saturating_add(capacity / 2 + 1)
}

#[inline]
fn check_row_count(row_count: usize, capacity: usize) -> Result<()> {
    ensure!(row_count <= capacity, Full("the shard is full"), "the shard is full at {capacity} rows");
    Ok(())
}

#[inline]
fn find_fixed_entry(table: &ProbeTable<Buffer<'_, u32>, RowScheme>, slot_ids: &[u64], id: u64) -> (usize, u32) {
    table.find_entry(id, |slot| slot_ids[slot as usize])
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn compute_ranged_slot(partition: &Partition, server: usize, row_count: usize, id: u64) -> Result<u32> {
    Ok(permute_index(partition.compute_local_index(server, row_count, id)? as u32, row_count))
}

/// The slot of `local_index`. Rows that are a large power of two apart would evict each other from the CPU's caches, so
/// each complete block of indices is rotated by a different amount.
#[inline(always)]
fn permute_index(local_index: u32, row_count: usize) -> u32 {
    const BLOCK_BITS: u32 = 7;
    let block = local_index >> BLOCK_BITS;
    let is_complete = CAN_PREFETCH && (block as usize) < row_count >> BLOCK_BITS;
    let rotation = if is_complete { block.wrapping_mul(0x9e37_79b9) >> (32 - BLOCK_BITS) } else { 0 };
    block << BLOCK_BITS | (local_index.wrapping_add(rotation) % (1 << BLOCK_BITS))
}

#[inline(always)]
pub(super) fn is_bit_set(bits: &[u32], slot: u32) -> bool {
    bits[slot as usize / 32] >> (slot % 32) & 1 != 0
}
