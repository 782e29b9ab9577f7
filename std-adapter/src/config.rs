//! The values that a `JobBuilder` collects, and the core configurations derived from them.

use std::fmt;
use std::sync::Arc;

use embersync_core::server::ServerConfig;
use embersync_core::worker::WorkerConfig;

use crate::interrupt::Interrupt;
use crate::{CustomOptimizer, Level, Limits, Mode, Timeouts};

/// The optimizers of `JobBuilder::custom_optimizer`, which every server and cache in the process registers.
pub(crate) type OwnedOptimizers = Vec<Arc<dyn CustomOptimizer + Send>>;

/// The settings of a job. The `JobBuilder` method of the same name documents each field.
#[derive(Clone)]
pub(crate) struct JobConfig {
    pub(crate) workers: usize,
    pub(crate) servers: Option<usize>,
    pub(crate) shards: Option<usize>,
    pub(crate) threads: usize,
    pub(crate) mode: Mode,
    pub(crate) limits: Limits,
    pub(crate) timeouts: Timeouts,
    pub(crate) max_memory: Option<usize>,
    pub(crate) level: Level,
    pub(crate) custom_optimizers: &'static [&'static dyn CustomOptimizer],
    pub(crate) owned_optimizers: OwnedOptimizers,
    pub(crate) interrupt: Option<Interrupt>,
    /// The tables of `Job::set_table_device`. Starting a job replaces it, since clones of a builder would share it.
    #[cfg(feature = "cuda")]
    pub(crate) placement: embersync_cuda::Placement,
}

impl Default for JobConfig {
    fn default() -> Self {
        Self {
            workers: 1,
            servers: None,
            shards: None,
            threads: 1,
            mode: Mode::Synchronous,
            limits: Limits::DEFAULT,
            timeouts: Timeouts::DEFAULT,
            max_memory: None,
            level: Level::new(),
            custom_optimizers: &[],
            owned_optimizers: Vec::new(),
            interrupt: None,
            #[cfg(feature = "cuda")]
            placement: embersync_cuda::Placement::default(),
        }
    }
}

impl fmt::Debug for JobConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobConfig")
            .field("workers", &self.workers)
            .field("servers", &self.servers)
            .field("shards", &self.shards)
            .field("threads", &self.threads)
            .field("mode", &self.mode)
            .field("limits", &self.limits)
            .field("timeouts", &self.timeouts)
            .field("max_memory", &self.max_memory)
            .finish_non_exhaustive()
    }
}

impl JobConfig {
    /// Returns the configuration of shard `server` in a job of `servers` shards and `workers` workers.
    pub(crate) fn build_server_config(&self, server: usize, servers: usize, workers: usize) -> ServerConfig<'static> {
        let Self { mode, limits, timeouts, level, custom_optimizers, .. } = *self;
        ServerConfig { server, servers, workers, mode, limits, timeouts, level, custom_optimizers, lends: true }
    }

    /// Returns the configuration of the worker with `rank`, or of a reader if `rank` is `None`.
    pub(crate) fn build_worker_config(&self, rank: Option<usize>, servers: usize, workers: usize) -> WorkerConfig {
        WorkerConfig { rank, workers, servers, mode: self.mode, limits: self.limits, level: self.level }
    }
}
