//! The settings that servers, workers, tables and the scheduler share.

use fearless_simd::Level;

use crate::debug::impl_debug;
use crate::optim::CustomOptimizer;
use crate::time::Timeouts;
use crate::{Result, ensure};

/// The consistency mode: when steps are applied, and which steps a pull observes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// A step is applied when all workers have committed it, and a pull sees exactly the steps that
    /// its worker committed. Results are bit-identical on any deployment.
    #[default]
    Synchronous,
    /// Steps are applied on arrival, and a pull waits until no other worker is more than this many
    /// steps behind the pulling worker.
    Stale(u64),
    /// Steps are applied on arrival, and a pull never waits for another worker.
    Asynchronous,
}

/// The capacity limits of a worker or server. Caller-provided memory is reserved for these sizes; on a heap they only
/// bound requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The maximum number of tables in the job.
    pub tables: usize,
    /// The maximum number of ids in one call, and of distinct ids that a worker stages for one shard in one step.
    pub ids: usize,
    /// The maximum number of rows in one shard of a hashed table.
    pub rows: usize,
    /// The maximum bytes of ids and gradients that a worker stages for one server in one step.
    pub quota: u64,
    /// The maximum number of concurrent readers of a server.
    pub readers: usize,
}

impl Limits {
    /// Limits for a heap, far above what jobs need.
    pub const DEFAULT: Self =
        Self { tables: 16_384, ids: 1 << 28, rows: u32::MAX as usize - 1, quota: 16 << 30, readers: 1024 };

    pub(crate) fn check(&self) -> Result<()> {
        let ids = self.ids;
        ensure!(
            (1..=Self::DEFAULT.ids).contains(&ids),
            Invalid("limits.ids is out of range"),
            "limits.ids must be from 1 to 2^28, got {ids}"
        );
        Ok(())
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// The settings of a server.
#[derive(Clone, Copy)]
pub struct ServerConfig<'m> {
    /// This server's index.
    pub server: usize,
    /// The number of servers in the job.
    pub servers: usize,
    /// The number of workers in the job.
    pub workers: usize,
    /// The job's consistency mode.
    pub mode: Mode,
    /// This server's capacity limits.
    pub limits: Limits,
    /// The timeouts of a worker's wait for the other workers.
    pub timeouts: Timeouts,
    /// The vector instructions to use.
    pub level: Level,
    /// The optimizers that tables can use in addition to the built-in ones.
    pub custom_optimizers: &'m [&'m dyn CustomOptimizer],
    /// Whether workers' caches may lease its tables. A constant `false` keeps that code out of an image.
    pub lends: bool,
}

impl_debug!([] ServerConfig<'_> { server, servers, workers, mode, limits, timeouts, level, lends });

impl ServerConfig<'_> {
    /// The settings of the only server of a synchronous job with one worker and `limits`.
    pub const fn new(limits: Limits) -> Self {
        Self {
            server: 0,
            servers: 1,
            workers: 1,
            mode: Mode::Synchronous,
            limits,
            timeouts: Timeouts::DEFAULT,
            level: Level::baseline(),
            custom_optimizers: &[],
            lends: true,
        }
    }
}
