//! A worker's handle to its job's cache.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embersync_core::cache::CacheStats;
use embersync_core::table::Content;
use embersync_core::worker::TableId;

use crate::job::handle::Job;
use crate::table::Table;
use crate::threads::lock_mutex;
use crate::worker_state::cache_client::CacheClient;
use crate::worker_state::cache_plan::{CachePlan, CacheSettings};
use crate::worker_state::shared::SharedState;
use crate::{Result, error};

impl Job {
    /// Leases `tables` to the workers' caches until [`Cache::finish`] or [`Job::finish`]. Every worker must call it.
    ///
    /// Fails if `tables` is empty, if `settings` is out of range, or if the job already has a cache.
    pub fn cache(&self, tables: &[&Table], settings: CacheSettings) -> Result<Cache> {
        self.shared.check_is_worker()?;
        let tables = tables.iter().map(|table| (table.id, table.name().to_owned())).collect();
        let plan =
            Arc::new(CachePlan::new(self.shared.owner_config, self.shared.owned_optimizers.clone(), tables, settings)?);
        self.shared.with_state(|state| state.start_cache(&plan))?;
        Ok(Cache { job: Arc::clone(&self.shared), plan })
    }
}

/// One worker's handle to its job's cache. Dropping it does not stop the cache.
#[derive(Clone)]
pub struct Cache {
    job: Arc<SharedState>,
    plan: Arc<CachePlan>,
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("settings", &self.plan.settings).finish_non_exhaustive()
    }
}

/// Pins the rows of an announced batch. Dropping it unpins them, and never blocks.
#[must_use = "dropping the guard retires its batch"]
pub struct PrefetchGuard {
    plan: Arc<CachePlan>,
    batch: u64,
}

impl fmt::Debug for PrefetchGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrefetchGuard").field("batch", &self.batch).finish_non_exhaustive()
    }
}

impl Drop for PrefetchGuard {
    fn drop(&mut self) {
        lock_mutex(&self.plan.retired_batches).push(self.batch);
    }
}

impl Cache {
    pub(super) fn with_client<T>(&self, call: impl FnOnce(&mut CacheClient) -> Result<T>) -> Result<T> {
        self.job.with_state(|state| call(state.get_cache(&self.plan)?))
    }

    /// Returns the guard of a new batch, which has no ids yet.
    pub(super) fn begin_batch(&self) -> PrefetchGuard {
        PrefetchGuard { plan: Arc::clone(&self.plan), batch: self.plan.batch_count.fetch_add(1, Relaxed) }
    }

    /// Adds `ids` of `table` to the batch of `guard`.
    pub(super) fn add_ids(&self, guard: &PrefetchGuard, table: &Table, ids: &[u64]) -> Result<()> {
        self.with_client(|client| {
            let table_id = get_cached_table(client, table)?;
            client.driver.run(client.worker.announce(table_id, guard.batch, ids))
        })
    }

    /// Announces the ids that a future `batch` uses in each table. Their rows are fetched in the background, in batch
    /// order and as capacity allows, and stay pinned until the returned guard is dropped.
    ///
    /// Nothing is prefetched while `2 * (lookahead + 2)` guards exist. Fails if a table is not in this cache.
    pub fn announce(&self, batch: &[(&Table, &[u64])]) -> Result<PrefetchGuard> {
        let guard = self.begin_batch();
        batch.iter().try_for_each(|(table, ids)| self.add_ids(&guard, table, ids)).map(|()| guard)
    }

    /// Returns the number of batches to announce after the current one.
    pub fn lookahead(&self) -> usize {
        self.plan.settings.lookahead
    }

    /// Writes the modified rows of every worker's cache back to the servers. It is not collective.
    pub fn flush(&self) -> Result<()> {
        self.with_client(CacheClient::flush_all)
    }

    /// Writes all modified rows back and returns the tables to the servers. Every worker must call it. A second call
    /// does nothing.
    pub fn finish(&self) -> Result<()> {
        self.job.with_state(|state| state.finish_cache(&self.plan))
    }

    /// Returns the cumulative counters of the rows that this worker owns, summed over all tables.
    pub fn stats(&self) -> CacheStats {
        let running_stats = self.with_client(|client| Ok(client.read_stats()));
        *lock_mutex(&self.plan.stopped_stats) + running_stats.unwrap_or_default()
    }

    /// Returns the total time for which this worker's calls were blocked on rows or on other workers' steps.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.plan.wait_nanos.load(Relaxed))
    }

    /// Returns the slots of `table` that are in this worker's fast tier. Rank `r` has the `r`-th range of this length.
    pub fn window(&self, table: &Table) -> Result<Range<u32>> {
        self.with_client(|client| get_cached_table(client, table))?;
        let (config, keys) = (&self.plan.config, table.spec()?.keys);
        let (rank, slot_count) = (config.server.server as u32, config.slots(keys)[0] as u32);
        Ok(rank * slot_count..(rank + 1) * slot_count)
    }

    /// Blocks until the rows of `ids` are in their owners' fast tiers, and writes their slots to `slots`. The slots
    /// are valid until this worker next steps, assigns or drops a [`PrefetchGuard`].
    pub fn slots(&self, table: &Table, ids: &[u64], slots: &mut [u32]) -> Result<()> {
        self.with_client(|client| get_cached_table(client, table))?;
        table.execute_pull(table.rows(ids, bytemuck::cast_slice_mut(slots)).content(Content::Slot))
    }

    /// Calls `gather` with the weights of this worker's [`window`](Self::window) of `table`, one row per slot. The
    /// rows of the slots that [`slots`](Self::slots) returned are current. The cache is locked during the call, so
    /// `gather` must not call the job.
    pub fn with_window<T>(&self, table: &Table, gather: impl FnOnce(&[f32]) -> T) -> Result<T> {
        self.with_client(|client| client.with_server(|server| server.fast_weights(table.name()).map(gather)))
    }
}

/// Returns the id of `table` in the worker of `client`, or an error if `table` is not cached.
fn get_cached_table(client: &CacheClient, table: &Table) -> Result<TableId> {
    client.find_table(table.id).ok_or_else(|| error!(Invalid, "table {} is not in this cache", table.name()))
}
