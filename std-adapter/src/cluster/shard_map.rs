//! The assignment of a job's shards to its servers, and the greeting purposes that select a shard within a server.

use std::ops::Range;

use embersync_core::scheduler::{Greeting, Size};

use crate::{Result, ensure};

/// The greeting purpose of a link that queries the shard count of a server without a scheduler.
pub(crate) const SHARD_COUNT_PURPOSE: u64 = u64::from_le_bytes(*b"shards  ");

/// The purposes that address a shard. For a server with several shards, the low half of a greeting's purpose is the
/// tag listed here, and its high half is the shard's index within the server.
const SHARD_PURPOSE_TAGS: [(u64, u32); 2] =
    [(Greeting::ROWS, u32::from_le_bytes(*b"rows")), (Greeting::LEASES, u32::from_le_bytes(*b"leas"))];

/// The shards of each server. Shards are numbered consecutively, in the order of the servers' ranks.
#[derive(Clone, Debug)]
pub(crate) struct ShardMap {
    /// The first shard of each server, followed by the total shard count.
    offsets: Vec<usize>,
}

impl ShardMap {
    /// Creates the map from each server's shard count. Fails if the total exceeds the limit of a job.
    pub(crate) fn new(shard_counts: &[u16]) -> Result<Self> {
        let mut offsets = vec![0];
        shard_counts.iter().for_each(|&count| offsets.push(offsets[offsets.len() - 1] + usize::from(count)));
        let map = Self { offsets };
        let (total, limit) = (map.shard_count(), Size::MAX.servers as usize);
        ensure!(
            total <= limit,
            Invalid,
            "the servers host {total} shards in total, which exceeds the limit of {limit}"
        );
        Ok(map)
    }

    pub(crate) fn shard_count(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    /// Returns the shards of the server with `rank`.
    pub(crate) fn get_shards(&self, rank: u32) -> Range<usize> {
        self.offsets[rank as usize]..self.offsets[rank as usize + 1]
    }

    /// Returns the rank of the server that hosts `shard`, and the greeting purpose that opens a link to that shard.
    /// `base_purpose` is [`Greeting::ROWS`] or [`Greeting::LEASES`].
    pub(crate) fn locate_shard(&self, shard: usize, base_purpose: u64) -> (u32, u64) {
        let rank = self.offsets.partition_point(|&offset| offset <= shard) as u32 - 1;
        let shards = self.get_shards(rank);
        match SHARD_PURPOSE_TAGS.into_iter().find(|&(purpose, _)| purpose == base_purpose) {
            Some((_, tag)) if shards.len() > 1 => (rank, u64::from(tag) | ((shard - shards.start) as u64) << 32),
            _ => (rank, base_purpose),
        }
    }
}

/// Splits `purpose` into its base purpose and, if it has one, the index of a shard within the server.
pub(super) fn split_purpose(purpose: u64) -> (u64, Option<usize>) {
    // The purposes of collectives have the top bit set, and any other bits.
    let is_tagged = |&(_, tag): &(u64, u32)| tag == purpose as u32 && purpose >> 63 == 0;
    let base = SHARD_PURPOSE_TAGS.into_iter().find(is_tagged);
    base.map_or((purpose, None), |(base_purpose, _)| (base_purpose, Some((purpose >> 32) as usize)))
}

/// Checks that `purpose`, if it addresses a shard, selects one of a server's `shard_count` shards.
pub(super) fn check_shard_index(purpose: u64, shard_count: usize) -> Result<()> {
    match split_purpose(purpose) {
        (_, Some(index)) => ensure!(
            shard_count > 1 && index < shard_count,
            Mismatch,
            "shard index {index} is invalid for a server with a shard count of {shard_count}"
        ),
        (Greeting::ROWS | Greeting::LEASES, None) => ensure!(
            shard_count == 1,
            Mismatch,
            "the server hosts {shard_count} shards, but the greeting has no shard index: this client needs `--shards 1`"
        ),
        _ => {}
    }
    Ok(())
}
