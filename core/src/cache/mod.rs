//! The embedding cache: workers lease a table's rows while they train, and prefetch them.
//!
//! Each worker is the *owner* of a partition of the ids. An owner has two halves. One is a
//! [`Server`](crate::server::Server) whose shards hold only some rows, and which holds a request until its rows are
//! resident. The other is a [`Mover`], which fetches and writes back whole records. A
//! [`Worker`](crate::worker::Worker) calls the owners as it would call servers. The ids that it
//! [announces](crate::worker::Worker::announce) affect only latency, never a result.
//!
//! A job's only worker can use a [`Cache`], which contains both halves:
//!
//! ```
//! # use core::mem::MaybeUninit;
//! # use embersync_core::{cache::*, memory::Memory, optim::Sgd, server::*, table::TableSpec, worker::*};
//! let limits = Limits { tables: 1, ids: 8, rows: 100, quota: 1024, readers: 0 };
//! let mut bytes = [[MaybeUninit::uninit(); 16_384]; 3];
//! let [server_memory, cache_memory, worker_memory] = bytes.each_mut().map(|bytes| Memory::lent(bytes));
//! let server = &mut Server::new(ServerConfig::new(limits), server_memory)?;
//! let cache = &mut Cache::new(CacheConfig::new(limits, 16), cache_memory, [Direct { server, peer: 0 }])?;
//! let mut worker = Worker::new(WorkerConfig::new(limits), worker_memory)?;
//! let idle = |cache: &mut Cache<_>| cache.poll().map(drop);
//!
//! let table = worker.declare("items", &TableSpec::hashed(2).optimizer(Sgd::default(), 0.1))?.wait(cache, idle)?;
//! for batch in 0..50 {
//!     worker.announce(table, batch + 1, &[batch + 1, 77])?.wait(cache, idle)?;
//!     worker.pull(&mut [Pull::new(table, &[batch, 77], &mut [0.0; 4])])?.wait(cache, idle)?;
//!     worker.push(table, &[batch, 77], None, &[1.0; 4], cache)?;
//!     worker.step()?.wait(cache, idle)?;
//!     worker.retire(batch)?.wait(cache, idle)?;
//! }
//! worker.finish()?.wait(cache, idle)?;
//! assert_eq!(cache.ports()[0].server.tables().next().unwrap().2.rows, 51);
//! # Ok::<(), embersync_core::Error>(())
//! ```

mod control;
mod mover;
mod single_worker;
mod upstream;

pub use mover::Mover;
pub use single_worker::Cache;

use self::upstream::Upstreams;
pub use crate::cache_state::{CacheConfig, CacheStats};
use crate::cache_state::{CacheStore, MAX_LAG_STEPS};
use crate::memory::{bytes_for, sum_sizes, sum_sizes_over};
use crate::table::TableSpec;

impl CacheConfig<'_> {
    /// The bytes of caller-provided memory that this cache needs, for both tiers, to declare `tables` in this order on
    /// `servers` servers. Over links it needs a few rows less.
    ///
    /// Pulls of [`Content::Slot`](crate::table::Content::Slot) from a table whose optimizer updates idle rows need one
    /// more copy of the fast tier's weights.
    pub const fn storage_bytes(&self, servers: usize, tables: &[TableSpec]) -> usize {
        let limits = &self.server.limits;
        sum_sizes([
            Upstreams::storage_bytes(limits, servers, tables),
            self.server.compute_overhead_bytes(tables),
            bytes_for::<(u32, f32)>(limits.tables.saturating_mul(MAX_LAG_STEPS as usize)),
            sum_sizes_over!(tables, |spec| CacheStore::storage_bytes(self, spec)),
        ])
    }
}
