//! Partitioning a call's ids by server, and finding duplicates.

use bytemuck::Pod;
use fearless_simd::Level;

use crate::dedup::IdMap;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::simd::dispatch;
use crate::table::{Keys, Partition};
use crate::{Result, ensure};

/// The ids of a table's last pull or push, and their positions by server.
pub(super) struct Routes<'m> {
    pub(super) ids: Buffer<'m, u64>,
    /// Whether every session's [`Grouping`] was computed from `ids`.
    pub(super) is_grouped: bool,
    /// Used only with several servers: each position's server, the positions sorted by server, and the end offset of
    /// each server's positions.
    servers: Buffer<'m, u32>,
    positions: Buffer<'m, u32>,
    end_offsets: Buffer<'m, u32>,
}

impl<'m> Routes<'m> {
    pub(super) fn new(max_ids: usize, servers: usize, memory: &mut Memory<'m>) -> Result<Self> {
        let routed_size = if servers > 1 { max_ids } else { 0 };
        Ok(Self {
            ids: memory.buffer(max_ids)?,
            is_grouped: false,
            servers: memory.buffer(routed_size)?,
            positions: memory.buffer(routed_size)?,
            end_offsets: memory.filled(servers, 0)?,
        })
    }

    pub(super) const fn storage_bytes(max_ids: usize, servers: usize) -> usize {
        let routed_size = bytes_for::<u32>(if servers > 1 { max_ids } else { 0 });
        sum_sizes([bytes_for::<u64>(max_ids), routed_size, routed_size, bytes_for::<u32>(servers)])
    }

    /// Whether the sessions' groupings were computed from `ids`.
    pub(super) fn is_grouped_for(&self, ids: &[u64]) -> bool {
        self.is_grouped && *self.ids == *ids
    }

    /// Copies the ids of `other`, whose table has the same partition.
    pub(super) fn copy_from(&mut self, other: &Self) -> Result<()> {
        self.is_grouped = false;
        self.end_offsets.copy_from_slice(&other.end_offsets);
        replace_contents(&mut self.positions, &other.positions)?;
        replace_contents(&mut self.ids, &other.ids)
    }

    /// Stores and partitions new `ids`, which the sessions must then group.
    pub(super) fn replace_ids(&mut self, level: Level, keys: Keys, ids: &[u64]) -> Result<()> {
        let (id_count, max_ids) = (ids.len(), self.ids.limit());
        ensure!(
            id_count <= max_ids,
            Full("a call has too many ids"),
            "a call has {id_count} ids, and the limit is {max_ids}"
        );
        self.is_grouped = false;
        replace_contents(&mut self.ids, ids)?;
        let end_offsets = &mut *self.end_offsets;
        if end_offsets.len() == 1 {
            return Ok(());
        }
        self.servers.resize_for_overwrite(id_count)?;
        self.positions.resize_for_overwrite(id_count)?;
        let (partition, servers) = (Partition::new(keys, end_offsets.len()), &mut *self.servers);
        dispatch!(level, _ => partition.map_locations(ids, servers, |server, _| server as u32));
        sort_positions(servers, &mut self.positions, end_offsets);
        Ok(())
    }
}

fn replace_contents<T: Pod>(buffer: &mut Buffer<'_, T>, values: &[T]) -> Result<()> {
    buffer.clear();
    buffer.extend_from_slice(values)
}

/// Fills `positions` with the indexes of `servers`, stably sorted by server, and `end_offsets` with the end of each
/// server's range.
fn sort_positions(servers: &[u32], positions: &mut [u32], end_offsets: &mut [u32]) {
    // With few servers, each increment of a counting sort would depend on the previous one and stall.
    if cfg!(target_pointer_width = "64") && end_offsets.len() <= 4 {
        let mut next = 0;
        for (expected_server, end) in (0..).zip(end_offsets) {
            for (position, &server) in (0..).zip(servers) {
                positions.get_mut(next).into_iter().for_each(|entry| *entry = position);
                next += usize::from(server == expected_server);
            }
            *end = next as u32;
        }
        return;
    }
    end_offsets.fill(0);
    servers.iter().for_each(|&server| end_offsets[server as usize] += 1);
    end_offsets.iter_mut().fold(0, |start, end| start + core::mem::replace(end, start));
    for (position, &server) in (0..).zip(servers) {
        positions[end_offsets[server as usize] as usize] = position;
        end_offsets[server as usize] += 1;
    }
}

/// One server's ids of a call. Each position of the call occurs once, in exactly one server's grouping.
pub(super) struct Grouping<'m> {
    /// The distinct ids, in order of first appearance, and the position of that appearance.
    pub(super) ids: Buffer<'m, u64>,
    pub(super) first_positions: Buffer<'m, u32>,
    /// Each other position, in order, with the index of its id.
    pub(super) repeats: Buffer<'m, [u32; 2]>,
}

impl<'m> Grouping<'m> {
    pub(super) fn new(max_ids: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            ids: memory.buffer(max_ids)?,
            first_positions: memory.buffer(max_ids)?,
            repeats: memory.buffer(max_ids)?,
        })
    }

    pub(super) const fn storage_bytes(max_ids: usize) -> usize {
        sum_sizes([bytes_for::<u64>(max_ids), bytes_for::<u32>(max_ids), bytes_for::<[u32; 2]>(max_ids)])
    }

    pub(super) fn copy_from(&mut self, other: &Self) -> Result<()> {
        replace_contents(&mut self.ids, &other.ids)?;
        replace_contents(&mut self.first_positions, &other.first_positions)?;
        replace_contents(&mut self.repeats, &other.repeats)
    }

    pub(super) fn group_ids(&mut self, routes: &Routes<'_>, server: usize, map: &mut IdMap<'_>) -> Result<()> {
        let ids = &*routes.ids;
        if routes.end_offsets.len() == 1 {
            return self.group_positions((0..).zip(ids.iter().copied()), ids.len(), map);
        }
        let start = server.checked_sub(1).map_or(0, |previous| routes.end_offsets[previous]);
        let positions = &routes.positions[start as usize..routes.end_offsets[server] as usize];
        self.group_positions(positions.iter().map(|&position| (position, ids[position as usize])), positions.len(), map)
    }

    fn group_positions(
        &mut self,
        ids: impl Iterator<Item = (u32, u64)>,
        len: usize,
        map: &mut IdMap<'_>,
    ) -> Result<()> {
        map.reset(len)?;
        self.ids.resize_for_overwrite(len)?;
        self.first_positions.resize_for_overwrite(len)?;
        self.repeats.resize_for_overwrite(len)?;
        let (distinct_ids, first_positions, repeats) =
            (&mut self.ids[..len], &mut self.first_positions[..len], &mut self.repeats[..len]);
        let (mut index_id, mut distinct_count) = (map.create_indexer(), 0);
        for (input_index, (position, id)) in ids.enumerate() {
            let index = index_id(distinct_ids, distinct_count, id);
            // Writing both entries and advancing one avoids an unpredictable branch.
            first_positions[distinct_count as usize] = position;
            repeats[input_index - distinct_count as usize] = [position, index];
            distinct_count += u32::from(index == distinct_count);
        }
        self.ids.truncate(distinct_count as usize);
        self.first_positions.truncate(distinct_count as usize);
        self.repeats.truncate(len - distinct_count as usize);
        Ok(())
    }
}
