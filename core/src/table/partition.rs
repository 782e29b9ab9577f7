//! The mapping from ids to servers.

use super::spec::{Keys, Split};
use crate::hash::mix;
use crate::{Result, ensure};

/// The partition of a table's ids over a number of servers.
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    keys: Keys,
    servers: u64,
}

impl Partition {
    /// The partition of `keys` over `servers` servers. A count of 0 is treated as 1.
    pub const fn new(keys: Keys, servers: usize) -> Self {
        Self { keys, servers: if servers == 0 { 1 } else { servers as u64 } }
    }

    /// The server that holds `id`, which must be in the key space.
    #[inline(always)]
    pub fn find_server(&self, id: u64) -> usize {
        self.locate_id(id).0
    }

    /// The server that holds `id` and, in a ranged table, the id's local index among that server's rows.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub fn locate_id(&self, id: u64) -> (usize, u64) {
        let servers = self.servers;
        let (server, local_index) = match self.keys {
            _ if servers == 1 => (0, id),
            Keys::Hashed => (((mix(id) >> 32) * servers) >> 32, 0),
            Keys::Ranged { split: Split::Interleaved, .. } if !USES_LONG_DIVISION && servers.is_power_of_two() => {
                (id & (servers - 1), id >> servers.trailing_zeros())
            }
            Keys::Ranged { split: Split::Interleaved, .. } => {
                let (local_index, server) = div_rem(id, servers);
                (server, local_index)
            }
            Keys::Ranged { split: Split::Contiguous, rows } => {
                let (base_len, long_range_count) = div_rem(rows, servers);
                match id.checked_sub(long_range_count * (base_len + 1)) {
                    None => div_rem(id, base_len + 1),
                    Some(remainder) => {
                        let (short_range_index, local_index) = div_rem(remainder, base_len.max(1));
                        (long_range_count.saturating_add(short_range_index), local_index)
                    }
                }
            }
        };
        (server.min(servers) as usize, local_index)
    }

    /// The local index of `id` in a ranged table. Fails unless it is among the `row_count` rows of `server`.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn compute_local_index(&self, server: usize, row_count: usize, id: u64) -> Result<u64> {
        let (id_server, local_index) = self.locate_id(id);
        ensure!(
            id_server == server && local_index < row_count as u64,
            OutOfRange("an id is on another server"),
            "id {id} is not on server {server}"
        );
        Ok(local_index)
    }

    /// Sets each element of `output` to `map` of the corresponding id's [`Self::locate_id`].
    #[inline(always)]
    pub(crate) fn map_locations(self, ids: &[u64], output: &mut [u32], mut map: impl FnMut(usize, u64) -> u32) {
        macro_rules! for_each_id {
            () => {
                for (&id, output) in ids.iter().zip(output) {
                    let (server, local_index) = self.locate_id(id);
                    *output = map(server, local_index);
                }
            };
        }
        // A loop for one case of `locate_id` has no branch, so it is vectorised.
        match self.keys {
            _ if cfg!(not(target_pointer_width = "64")) => for_each_id!(),
            _ if self.servers == 1 => for_each_id!(),
            Keys::Hashed => for_each_id!(),
            Keys::Ranged { split: Split::Interleaved, .. } if self.servers.is_power_of_two() => for_each_id!(),
            Keys::Ranged { .. } => for_each_id!(),
        }
    }

    /// The id at `local_index` among the rows that `server` holds of a ranged table.
    pub fn compute_id(&self, server: usize, local_index: u64) -> u64 {
        let server = server as u64;
        match self.keys {
            Keys::Ranged { split: Split::Contiguous, rows } => {
                let (base_len, long_range_count) = div_rem(rows, self.servers);
                server * base_len + server.min(long_range_count) + local_index
            }
            _ => local_index * self.servers + server,
        }
    }

    /// The number of rows that `server` holds of a ranged table; `None` for a hashed one.
    pub const fn count_rows(&self, server: usize) -> Option<u64> {
        match self.keys {
            Keys::Ranged { rows, .. } => {
                let (base_len, long_range_count) = div_rem(rows, self.servers);
                Some(base_len + ((server as u64) < long_range_count) as u64)
            }
            Keys::Hashed => None,
        }
    }
}

/// Which part of a table a shard holds.
#[derive(Clone, Copy)]
pub(crate) struct ShardPlacement {
    pub(crate) shard_index: usize,
    pub(crate) shard_count: usize,
    pub(crate) max_rows: usize,
}

impl ShardPlacement {
    /// The placement of shard `shard_index` of `shard_count`. `max_hashed_rows` applies only if `keys` is hashed.
    pub(crate) const fn new(keys: Keys, shard_index: usize, shard_count: usize, max_hashed_rows: usize) -> Self {
        let max_rows = match Partition::new(keys, shard_count).count_rows(shard_index) {
            Some(row_count) if row_count > usize::MAX as u64 => usize::MAX,
            Some(row_count) => row_count as usize,
            None if max_hashed_rows > Self::MAX_ROWS => Self::MAX_ROWS,
            None => max_hashed_rows,
        };
        Self { shard_index, shard_count, max_rows }
    }

    /// The maximum number of rows in a shard: slots are `u32`, and one value means "absent".
    pub(crate) const MAX_ROWS: usize = u32::MAX as usize - 1;
}

/// On these targets the compiler's 64-bit division routine takes a kilobyte of flash.
const USES_LONG_DIVISION: bool = cfg!(any(target_arch = "arm", target_arch = "riscv32"));

/// The quotient and the remainder.
#[inline(always)]
const fn div_rem(dividend: u64, divisor: u64) -> (u64, u64) {
    if USES_LONG_DIVISION { div_rem_bitwise(dividend, divisor) } else { (dividend / divisor, dividend % divisor) }
}

const fn div_rem_bitwise(mut remainder: u64, divisor: u64) -> (u64, u64) {
    let (mut quotient, mut bit) = (0, remainder.bit_width());
    while bit > 0 {
        (bit, quotient) = (bit - 1, quotient << 1);
        if remainder >> bit >= divisor {
            (remainder, quotient) = (remainder - (divisor << bit), quotient | 1);
        }
    }
    (quotient, remainder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bitwise_division_matches_the_operators() {
        let list_numbers = || (0..64).flat_map(|bits| [1 << bits, u64::MAX >> bits, mix(bits) >> bits | 1]);
        for (dividend, divisor) in
            list_numbers().chain([0]).flat_map(|dividend| list_numbers().map(move |divisor| (dividend, divisor)))
        {
            assert_eq!(div_rem_bitwise(dividend, divisor), (dividend / divisor, dividend % divisor));
        }
    }

    #[test]
    fn every_id_has_a_unique_location() {
        for split in [Split::Interleaved, Split::Contiguous] {
            for (rows, servers) in [(10, 3), (2, 5), (12, 4), (7, 1)] {
                let partition = Partition::new(Keys::Ranged { rows, split }, servers);
                assert_eq!((0..servers).filter_map(|server| partition.count_rows(server)).sum::<u64>(), rows);
                for id in 0..rows {
                    let (server, local_index) = partition.locate_id(id);
                    assert!(Some(local_index) < partition.count_rows(server));
                    assert_eq!(partition.compute_id(server, local_index), id);
                }
            }
        }
    }

    #[test]
    fn partitions_match_the_recorded_values() {
        let list_servers = |keys| [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(|id| Partition::new(keys, 3).find_server(id));
        assert_eq!(list_servers(Keys::Ranged { rows: 10, split: Split::Contiguous }), [0, 0, 0, 0, 1, 1, 1, 2, 2, 2]);
        assert_eq!(list_servers(Keys::Ranged { rows: 10, split: Split::Interleaved }), [0, 1, 2, 0, 1, 2, 0, 1, 2, 0]);
        assert_eq!(list_servers(Keys::Hashed), [0, 1, 2, 0, 2, 2, 2, 0, 2, 1]);
    }
}
