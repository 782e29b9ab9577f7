//! The embedding cache: workers own the rows of cached tables during training, and prefetch them.
//!
//! A cached table accepts the same calls as any other, and returns bit-identical results.
//!
//! ```
//! use embersync::cache::CacheSettings;
//! use embersync::{Job, Sgd, TableSpec};
//!
//! let job = Job::connect()?;
//! let items = job.table("items", TableSpec::hashed(4).optimizer(Sgd::default(), 0.1))?;
//! let cache = job.cache(&[&items], CacheSettings::new(100_000))?;
//!
//! let batches = [[1, 2], [2, 3], [3, 1]];
//! let guards = batches.iter().map(|ids| cache.announce(&[(&items, ids)])).collect::<Result<Vec<_>, _>>()?;
//! for (ids, _guard) in batches.iter().zip(guards) {
//!     items.pull(ids, &mut [0.0; 8])?;
//!     items.push(ids, &[1.0; 8])?;
//!     job.step()?;
//! }
//! assert_eq!(cache.stats().hit_rate(), 0.5);
//! job.finish()?;
//! # Ok::<(), embersync::Error>(())
//! ```

mod feed;
mod handle;

pub use embersync_core::cache::CacheStats;
pub use feed::{BatchIds, Feed};
pub use handle::{Cache, PrefetchGuard};

pub use crate::worker_state::cache_plan::CacheSettings;
