//! The settings of a cache, and the state that outlives its restarts.

use std::alloc::GlobalAlloc;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use embersync_core::cache::{CacheConfig, CacheStats};
use embersync_core::memory::Heap;
use embersync_core::server::ServerConfig;
use embersync_core::worker::TableId;

use crate::config::OwnedOptimizers;
use crate::{Result, ensure};

/// The capacity and look-ahead of a cache. All workers must use the same settings.
#[derive(Clone)]
#[must_use]
pub struct CacheSettings {
    rows: usize,
    host_rows: usize,
    pub(crate) lookahead: usize,
    pub(super) fast_memory: Option<Heap>,
}

impl CacheSettings {
    /// The maximum look-ahead, in batches.
    pub const MAX_LOOKAHEAD: usize = 1024;

    /// Creates settings for a fast tier of `rows` rows per table and worker. `rows` must be at least the number of
    /// distinct ids in one step that a worker owns.
    pub fn new(rows: usize) -> Self {
        Self { rows, host_rows: 0, lookahead: 4, fast_memory: None }
    }

    /// Adds a host tier of `host_rows` rows, which receives the rows evicted from the fast tier.
    pub fn host_rows(self, host_rows: usize) -> Self {
        Self { host_rows, ..self }
    }

    /// Sets the number of batches that are prefetched after the current one. The default is 4. The steps of
    /// `lookahead` batches should last longer than a round trip to the servers.
    pub fn lookahead(self, lookahead: usize) -> Self {
        Self { lookahead, ..self }
    }

    /// Allocates the fast tier from `allocator`, which may return pinned or shared pages.
    pub fn fast_memory(self, allocator: impl GlobalAlloc + Send + Sync + 'static) -> Self {
        Self { fast_memory: Some(Heap::with_allocator(usize::MAX, allocator)), ..self }
    }
}

impl fmt::Debug for CacheSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheSettings")
            .field("rows", &self.rows)
            .field("host_rows", &self.host_rows)
            .field("lookahead", &self.lookahead)
            .finish_non_exhaustive()
    }
}

/// The state of a cache from its start to its finish. It survives the restart of the cache during a load.
pub(crate) struct CachePlan {
    pub(crate) settings: CacheSettings,
    pub(crate) config: CacheConfig<'static>,
    pub(super) owned_optimizers: OwnedOptimizers,
    /// The id and name of each cached table, sorted by id.
    pub(super) tables: Vec<(TableId, String)>,
    /// The number of announced batches.
    pub(crate) batch_count: AtomicU64,
    /// The retired batches of which the owners have not been notified yet.
    pub(crate) retired_batches: Mutex<Vec<u64>>,
    /// The summed statistics of this worker's stopped owners.
    pub(crate) stopped_stats: Mutex<CacheStats>,
    /// The time for which calls were blocked.
    pub(crate) wait_nanos: AtomicU64,
}

impl CachePlan {
    /// Validates `settings` for the `tables`, given as id and name, and the owner's configuration `server`.
    pub(crate) fn new(
        server: ServerConfig<'static>,
        owned_optimizers: OwnedOptimizers,
        mut tables: Vec<(TableId, String)>,
        settings: CacheSettings,
    ) -> Result<Self> {
        let (lookahead, max_lookahead) = (settings.lookahead, CacheSettings::MAX_LOOKAHEAD);
        ensure!(lookahead <= max_lookahead, Invalid, "lookahead must be at most {max_lookahead}, got {lookahead}");
        ensure!(!tables.is_empty(), Invalid, "tables must contain at least one table to cache");
        // The factor 2 allows an evaluation loop nested in a training loop.
        let batches = 2 * (lookahead + 2);
        let config = CacheConfig { rows: settings.rows, host_rows: settings.host_rows, batches, server };
        config.check()?;
        tables.sort();
        tables.dedup();
        let (batch_count, retired_batches, stopped_stats, wait_nanos) = Default::default();
        Ok(Self { settings, config, owned_optimizers, tables, batch_count, retired_batches, stopped_stats, wait_nanos })
    }
}
