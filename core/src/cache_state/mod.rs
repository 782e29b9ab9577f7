//! The settings, metrics and state of a cache, which its server half and its mover share.

mod activities;
mod cache_store;
mod directory;
mod pin_request;
#[cfg(test)]
mod tests;

pub(crate) use cache_store::{CacheStore, TransferQueue};

use crate::config::{Limits, Mode, ServerConfig};
use crate::memory::{Buffer, Memory};
use crate::optim::History;
use crate::table::{Keys, Partition, TableSpec};
use crate::{Error, Name, Result, ensure};

/// The maximum steps that a cache applies while a fetch is pending, or before it sends them to the servers.
pub(crate) const MAX_LAG_STEPS: u64 = History::EXTRA_STEPS / 2;

/// The capacity of one cache owner, and its rank in the job.
#[derive(Clone, Copy)]
pub struct CacheConfig<'m> {
    /// The rows of each table in the fast tier: at least the distinct ids that one step has for this owner.
    pub rows: usize,
    /// The rows of each table in the host tier, which receives those evicted from the fast tier.
    pub host_rows: usize,
    /// The maximum batches that each worker can have announced and not retired. Further batches are ignored.
    pub batches: usize,
    /// The owner's configuration as the workers' server: `server` is its rank, and `servers` the number of workers.
    pub server: ServerConfig<'m>,
}

impl CacheConfig<'_> {
    /// The maximum slots of one table, summed over both tiers of all workers.
    pub const MAX_SLOTS: usize = 1 << 30;

    /// Configures the cache of a job's only worker, with `rows` in the fast tier, no host tier, and up to four batches.
    pub const fn new(limits: Limits, rows: usize) -> Self {
        Self { rows, host_rows: 0, batches: 4, server: ServerConfig::new(Limits { readers: 0, ..limits }) }
    }

    /// Returns an `Invalid` error if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        let ServerConfig { servers, workers, mode, .. } = self.server;
        ensure!(self.rows > 0, Invalid, "a cache's rows must be >= 1, got 0");
        let slots = self.rows.saturating_add(self.host_rows).saturating_mul(workers);
        ensure!(
            slots <= Self::MAX_SLOTS,
            Invalid("the caches have too many rows"),
            "(rows + host_rows) * workers must be at most 2^30 rows of a table, got {slots}"
        );
        ensure!(
            servers == workers,
            Invalid("servers must equal workers in a cache"),
            "a cache's servers ({servers}) must equal workers ({workers})"
        );
        ensure!(mode == Mode::Synchronous || workers == 1, Invalid, "a cache needs a synchronous job, or one worker");
        Ok(())
    }

    /// The slot counts of the fast tier and the host tier for a table with `keys`. Their sum does not exceed the rows
    /// of the owner's partition.
    pub const fn slots(&self, keys: Keys) -> [usize; 2] {
        let max_rows = match Partition::new(keys, self.server.workers).count_rows(0) {
            Some(rows) if rows <= usize::MAX as u64 => rows as usize,
            _ => usize::MAX,
        };
        let fast_slots = if self.rows == 0 || max_rows == 0 { 1 } else { min(self.rows, max_rows) };
        [fast_slots, min(self.host_rows, max_rows.saturating_sub(fast_slots))]
    }
}

impl core::fmt::Debug for CacheConfig<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let Self { rows, host_rows, batches, .. } = self;
        f.debug_struct("CacheConfig")
            .field("rows", rows)
            .field("host_rows", host_rows)
            .field("batches", batches)
            .finish_non_exhaustive()
    }
}

pub(crate) const fn min(left: usize, right: usize) -> usize {
    if left < right { left } else { right }
}

/// An owner's cumulative metrics. Each distinct id of a pull counts as one hit or one miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// Rows that were in the fast tier.
    pub fast_hits: u64,
    /// Rows that were promoted from the host tier.
    pub host_hits: u64,
    /// Rows that were fetched from a server, whether or not the pull waited for them.
    pub misses: u64,
    /// Rows that were evicted from both tiers.
    pub evictions: u64,
    /// Bytes of the ids and records that were fetched.
    pub bytes_fetched: u64,
    /// Bytes of the ids and records that were written back.
    pub bytes_written: u64,
    /// Slots that are pinned now.
    pub pinned_slots: u64,
}

impl CacheStats {
    /// The fraction of pulled rows that were hits in either tier; 0 before the first pull.
    pub fn hit_rate(&self) -> f64 {
        let hits = self.fast_hits + self.host_hits;
        hits as f64 / (hits + self.misses).max(1) as f64
    }
}

impl core::ops::Add for CacheStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            fast_hits: self.fast_hits + other.fast_hits,
            host_hits: self.host_hits + other.host_hits,
            misses: self.misses + other.misses,
            evictions: self.evictions + other.evictions,
            bytes_fetched: self.bytes_fetched + other.bytes_fetched,
            bytes_written: self.bytes_written + other.bytes_written,
            pinned_slots: self.pinned_slots + other.pinned_slots,
        }
    }
}

/// The state that a cache's server half shares with its mover.
pub(crate) struct CacheState<'m> {
    pub(crate) config: CacheConfig<'m>,
    pub(crate) fast_memory: Option<Memory<'m>>,
    /// The table index and learning rate of each applied step that has not been sent to the servers.
    pub(crate) steps: Buffer<'m, (u32, f32)>,
    /// No step is applied once the job's step count reaches this.
    pub(crate) step_limit: u64,
    pub(crate) declaration: Option<Declaration>,
    /// The rows of the held assignment that are already stored.
    pub(crate) assigned_row_count: usize,
    pub(crate) traffic: CacheStats,
    /// Whether all leases are released.
    pub(crate) is_closed: bool,
    /// Set once write-backs have exceeded a server's memory budget.
    pub(crate) upstream_error: Option<Error>,
}

/// A worker's held `Declare` request for a table that is not cached yet.
pub(crate) struct Declaration {
    pub(crate) rank: usize,
    pub(crate) name: Name,
    pub(crate) spec: Option<TableSpec>,
    pub(crate) rejection: Option<Error>,
}

impl<'m> CacheState<'m> {
    pub(crate) fn new(
        config: CacheConfig<'m>,
        memory: &mut Memory<'m>,
        fast_memory: Option<Memory<'m>>,
    ) -> Result<Self> {
        let tables = config.server.limits.tables;
        Ok(Self {
            config,
            fast_memory,
            steps: memory.buffer(tables.saturating_mul(MAX_LAG_STEPS as usize))?,
            step_limit: MAX_LAG_STEPS,
            declaration: None,
            assigned_row_count: 0,
            traffic: CacheStats::default(),
            is_closed: false,
            upstream_error: None,
        })
    }

    /// Returns the `Full` error of a server that has no memory for more rows from this cache.
    pub(crate) fn check_upstream_budget(&self) -> Result<()> {
        self.upstream_error.clone().map_or(Ok(()), Err)
    }
}
