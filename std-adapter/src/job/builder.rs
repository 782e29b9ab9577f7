//! Configuring a job, and starting one within this process.

use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use embersync_core::memory::Memory;
use embersync_core::server::Server;

use super::handle::Job;
use crate::config::JobConfig;
use crate::group::collective_state::GroupBackend;
use crate::group::threads::Groups;
use crate::local_server::LocalServer;
use crate::memory_budget::compute_default_budget;
use crate::route::local::LocalRoute;
use crate::thread_pool::ThreadPool;
use crate::threads::{lock_mutex, make_spawn_error};
use crate::wait::Signal;
use crate::{CustomOptimizer, Error, Level, Limits, Mode, Result, Timeouts, ensure, error, huge_pages};

/// The maximum number of workers, servers or threads in one process.
const MAX_LOCAL_COUNT: usize = 1024;

/// The settings of a job, created by [`Job::builder`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct JobBuilder {
    pub(super) config: JobConfig,
    #[cfg(any(feature = "tcp", feature = "shm"))]
    pub(super) cluster: Option<crate::cluster::Cluster>,
}

impl Job {
    /// Starts a job of one worker and one shard in this process.
    pub fn local() -> Result<Self> {
        Self::builder().local()
    }

    /// Joins the job that a launcher started this process for, or starts one in this process if there is no launcher.
    pub fn connect() -> Result<Self> {
        Self::builder().connect()
    }

    /// Returns a builder with the default settings.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }
}

impl JobBuilder {
    /// Sets the number of workers. The default is 1.
    pub fn workers(mut self, workers: usize) -> Self {
        self.config.workers = workers;
        self
    }

    /// Sets the number of shards of each table. The default is the number of [`threads`](Self::threads).
    pub fn servers(mut self, servers: usize) -> Self {
        self.config.servers = Some(servers);
        self
    }

    /// Sets the number of shards that this process hosts as a server, and updates in parallel. It does not affect
    /// results. The default is `EMBERSYNC_SHARDS`, or 1. A job within one process has `shards` shards for each of
    /// [`servers`](Self::servers), and at least `shards` threads.
    pub fn shards(mut self, shards: usize) -> Self {
        self.config.shards = Some(shards);
        self
    }

    /// Sets the number of threads that process the shards of a large call in parallel. All workers of this process
    /// share them. The default is 1.
    pub fn threads(mut self, threads: usize) -> Self {
        self.config.threads = threads;
        self
    }

    /// Sets the consistency mode. The default is [`Mode::Synchronous`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.config.mode = mode;
        self
    }

    /// Sets the capacity limits of workers and servers.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.config.limits = limits;
        self
    }

    /// Sets the durations after which a blocked call logs a warning and fails.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.config.timeouts = timeouts;
        self
    }

    /// Limits the memory of this process's shards to `bytes`. The default is three quarters of the host's or the
    /// control group's memory.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.config.max_memory = Some(bytes);
        self
    }

    /// Sets the SIMD instruction set, which changes no result. The default is the widest that the processor supports.
    pub fn level(mut self, level: Level) -> Self {
        self.config.level = level;
        self
    }

    /// Registers the optimizers that tables can select with [`Optimizer::Custom`](crate::Optimizer::Custom).
    pub fn custom_optimizers(mut self, custom_optimizers: &'static [&'static dyn CustomOptimizer]) -> Self {
        self.config.custom_optimizers = custom_optimizers;
        self
    }

    /// Registers an owned `optimizer`, such as one whose parameters are known only at run time, in addition to those
    /// of [`custom_optimizers`](Self::custom_optimizers). Starting a server fails if two have the same code.
    pub fn custom_optimizer(mut self, optimizer: impl CustomOptimizer + Send + 'static) -> Self {
        self.config.owned_optimizers.push(Arc::new(optimizer));
        self
    }

    /// Makes every blocked call run `check` several times a second. An error from `check` fails the job.
    pub fn interrupt(mut self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        self.config.interrupt = Some(Arc::new(check));
        self
    }

    /// Starts a job of one worker in this process. Fails if [`workers`](Self::workers) is not 1.
    pub fn local(self) -> Result<Job> {
        let workers = self.config.workers;
        ensure!(workers == 1, Invalid, "`local` requires workers = 1, got {workers}: use `run` or `local_workers`");
        Ok(self.local_workers()?.remove(0))
    }

    /// Starts a job in this process and returns the workers' handles in rank order, for use on the caller's threads.
    /// Fails if the number of workers, servers or threads is not in `1..=1024`.
    #[cfg_attr(not(feature = "cuda"), allow(unused_mut))]
    pub fn local_workers(mut self) -> Result<Vec<Job>> {
        #[cfg(feature = "cuda")]
        drop(std::mem::take(&mut self.config.placement));
        let config = &self.config;
        let shards = config.shards.unwrap_or(1);
        let threads = config.threads.max(shards);
        let (workers, servers) =
            (config.workers, config.servers.map_or(threads, |server_count| server_count.saturating_mul(shards)));
        for (value, parameter) in
            [(config.threads, "threads"), (shards, "shards"), (workers, "workers"), (servers, "servers")]
        {
            let is_in_range = (1..=MAX_LOCAL_COUNT).contains(&value);
            ensure!(is_in_range, Invalid, "{parameter} must be 1 to {MAX_LOCAL_COUNT} in one process, got {value}");
        }
        let heap = huge_pages::create_heap(config.max_memory.unwrap_or_else(compute_default_budget));
        let change_signal = Arc::<Signal>::default();
        let create_server = |index| {
            let mut server =
                Server::new(config.build_server_config(index, servers, workers), Memory::growable(heap.clone()))?;
            server.add_custom_optimizers(&config.owned_optimizers)?;
            #[cfg(feature = "cuda")]
            server.set_store_factory(config.placement.create_store_factory());
            let change_signal = (workers > 1).then(|| Arc::clone(&change_signal));
            Ok(LocalServer::new(server, move || change_signal.iter().for_each(|change_signal| change_signal.notify())))
        };
        let local_servers = (0..servers).map(create_server).collect::<Result<Vec<_>>>()?;
        let group_backend = GroupBackend::Threads(Groups::new());
        let cache_owners = Arc::default();
        let pool = ThreadPool::new(threads.min(servers))?;
        let create_job = |rank| {
            let route = LocalRoute::new(rank, &local_servers, &change_signal, &cache_owners, &pool);
            let worker_config = config.build_worker_config(Some(rank), servers, workers);
            let mut job = Job::new(config, worker_config, Box::new(route), group_backend.clone())?;
            #[cfg(feature = "cuda")]
            (job.devices.server = Arc::downgrade(&local_servers[0]));
            Ok(job)
        };
        (0..workers).map(create_job).collect()
    }

    /// Runs `work` as each worker of a job in this process, on one thread per worker, and finishes the job.
    /// Returns the results in rank order, or the error that failed the job.
    pub fn run<T: Send, E>(self, work: impl Fn(&Job) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
    where
        E: From<Error> + Display + Send,
    {
        let first_error = Mutex::new(None);
        // An error is recorded before the job fails, and therefore before the errors that the failure causes.
        let record_error = |error: E| _ = lock_mutex(&first_error).get_or_insert(error);
        let run_worker = |job: Job| match work(&job).and_then(|value| Ok(job.finish().map(|()| value)?)) {
            Ok(value) => Some(value),
            Err(cause) => {
                let job_error = error!(PeerLost, "worker {} failed: {cause}", job.rank());
                record_error(cause);
                job.fail(job_error);
                None
            }
        };
        let mut jobs = self.local_workers()?.into_iter();
        let first_job = jobs.next();
        let values: Vec<_> = thread::scope(|scope| {
            let spawn_worker = |job: Job| {
                let thread = thread::Builder::new().name(format!("worker-{}", job.rank()));
                thread
                    .spawn_scoped(scope, || run_worker(job))
                    .map_err(|cause| record_error(make_spawn_error(cause).into()))
            };
            let threads: Vec<_> = jobs.map(spawn_worker).collect();
            let join_worker = |thread: thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            let first_value = first_job.and_then(run_worker);
            first_value.into_iter().chain(threads.into_iter().flatten().filter_map(join_worker)).collect()
        });
        first_error.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(values), Err)
    }
}
