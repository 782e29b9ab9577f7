//! A running cache: a second worker, whose servers are the cache owners, executes the calls on cached tables.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use embersync_core::cache::{CacheStats, Mover};
use embersync_core::memory::Memory;
use embersync_core::message::ExclusiveOp;
use embersync_core::server::{Server, append_incomplete_tables};
use embersync_core::worker::{Ports, Pull, Session, SessionVisitor, TableId, Worker, WorkerConfig};

use super::cache_plan::CachePlan;
use crate::route::driver::{CacheConnections, Driver, Route};
use crate::route::owner::Owner;
use crate::threads::{lock_mutex, spawn_thread};
use crate::{Error, Mode, Result, error, huge_pages};

/// The worker, the local owner and the mover thread of a running cache.
pub(crate) struct CacheClient {
    pub(crate) worker: Worker<'static>,
    pub(crate) driver: Driver,
    /// The id in `worker` of each table of `plan`.
    pub(super) table_ids: Vec<TableId>,
    pub(super) plan: Arc<CachePlan>,
    /// The job's rejected steps from before this cache started, which `worker` does not count.
    pub(super) earlier_rejected_steps: u32,
    owner: Arc<Owner>,
    mover_thread: Option<JoinHandle<()>>,
}

impl CacheClient {
    /// Starts the cache of `plan` together with the other workers. Its tables are not open yet.
    pub(super) fn start(plan: &Arc<CachePlan>, job_worker: &mut Worker<'_>, job_driver: &mut Driver) -> Result<Self> {
        let (config, create_memory) = (*job_worker.config(), || Memory::growable(huge_pages::create_heap(usize::MAX)));
        let fast_memory = plan.settings.fast_memory.clone().map(Memory::growable);
        let (mover, mut server) = Mover::new(plan.config, config.servers, create_memory(), fast_memory)?;
        server.add_custom_optimizers(&plan.owned_optimizers)?;
        let worker_config = WorkerConfig { servers: config.workers, mode: Mode::Synchronous, ..config };
        let worker = Worker::new(worker_config, create_memory())?;
        let CacheConnections { owner, route, mut mover_io } = job_driver.route.connect_cache(server)?;
        synchronize_workers(job_worker, job_driver)?;

        let thread_owner = Arc::clone(&owner);
        let mover_thread =
            Some(spawn_thread("embersync-cache", move || thread_owner.run_mover(mover, &mut *mover_io))?);
        let driver = job_driver.with_route(Box::new(TimedRoute { route, plan: Arc::clone(plan) }));
        let earlier_rejected_steps = job_worker.known_rejected_steps();
        Ok(Self {
            worker,
            driver,
            table_ids: Vec::new(),
            plan: Arc::clone(plan),
            earlier_rejected_steps,
            owner,
            mover_thread,
        })
    }

    /// Maps the job worker's id `table` to the cache worker's. Returns `None` if the table is not cached.
    pub(crate) fn find_table(&self, table: TableId) -> Option<TableId> {
        self.table_ids.get(self.plan.tables.binary_search_by_key(&table, |(id, _)| *id).ok()?).copied()
    }

    /// Notifies the owners of the batches whose guards were dropped.
    pub(super) fn retire_batches(&mut self) -> Result<&mut Self> {
        loop {
            let Some(batch) = lock_mutex(&self.plan.retired_batches).pop() else { break };
            self.driver.run(self.worker.retire(batch))?;
        }
        Ok(self)
    }

    /// Moves the pulls of cached tables to the front of `pulls` and executes them. Returns the other pulls.
    pub(super) fn pull_cached<'a, 'p>(&mut self, pulls: &'a mut [Pull<'p>]) -> Result<&'a mut [Pull<'p>]> {
        let mut cached_count = 0;
        for index in 0..pulls.len() {
            if let Some(table) = self.find_table(*pulls[index].table_mut()) {
                *pulls[index].table_mut() = table;
                pulls.swap(index, cached_count);
                cached_count += 1;
            }
        }
        let (cached, uncached) = pulls.split_at_mut(cached_count);
        let result = self.retire_batches().and_then(|cache| match cached.is_empty() {
            true => Ok(()),
            false => cache.driver.run(cache.worker.pull(cached)),
        });
        for table in cached.iter_mut().map(Pull::table_mut) {
            *table = self.table_ids.binary_search(table).map_or(*table, |index| self.plan.tables[index].0);
        }
        result.map(|()| uncached)
    }

    /// Writes the modified rows of all cached tables back to the servers.
    pub(crate) fn flush_all(&mut self) -> Result<()> {
        self.table_ids.iter().try_for_each(|&table| self.driver.run(self.worker.flush(table)))
    }

    /// Runs `read` while the local owner's server is locked.
    pub(crate) fn with_server<T>(&self, read: impl FnOnce(&Server<'static>) -> T) -> T {
        read(&self.owner.server.lock())
    }

    pub(crate) fn read_stats(&self) -> CacheStats {
        self.with_server(Server::cache_stats)
    }

    /// Returns the failure that the mover has detected, or the interrupt check's error.
    pub(crate) fn check_failure(&mut self) -> Result<()> {
        let failure = self.with_server(|server| server.failure().cloned());
        let result = failure.map_or_else(|| self.driver.check_interrupt(), Err);
        result.map_err(|cause| self.worker.fail(cause, &mut self.driver))
    }

    /// Appends to `cause` that the cached tables are incomplete.
    pub(super) fn add_error_context(&self, cause: Error) -> Error {
        append_incomplete_tables(cause, self.plan.tables.iter().map(|(_, name)| name.as_str()))
    }

    /// Blocks until every worker has called it and all tables are returned to the servers.
    pub(super) fn finish(&mut self) -> Result<()> {
        // The job's worker reports the same rejected step.
        finish_worker(&mut self.worker, &mut self.driver)?;
        let _ = self.mover_thread.take().map(JoinHandle::join);
        self.driver.route.finish(&mut || Ok(()))
    }
}

/// Finishes `worker`, and returns the cause of a rejected step that it had not reported, which does not fail the job.
pub(super) fn finish_worker(worker: &mut Worker<'_>, driver: &mut Driver) -> Result<Option<Error>> {
    let reported_count = worker.rejected_steps();
    match driver.run(worker.finish()) {
        Err(cause) if worker.rejected_steps() > reported_count => Ok(Some(cause)),
        result => result.map(|()| None),
    }
}

impl Drop for CacheClient {
    fn drop(&mut self) {
        let cause = self.owner.server.lock().fail(error!(PeerLost, "a worker dropped its cache"));
        self.worker.fail(cause, &mut self.driver);
        (self.owner.wake_mover)();
        let _ = self.mover_thread.take().map(JoinHandle::join);
        let stopped_stats = &mut *lock_mutex(&self.plan.stopped_stats);
        *stopped_stats = CacheStats { pinned_slots: 0, ..*stopped_stats + self.read_stats() };
    }
}

/// Blocks until every worker has called it and all committed steps are applied.
pub(super) fn synchronize_workers(worker: &mut Worker<'_>, driver: &mut Driver) -> Result<()> {
    driver.run(worker.enter_exclusive_op(ExclusiveOp::Cache))?;
    driver.run(worker.exit_exclusive_op())
}

/// A route that adds the duration of its waits to `plan.wait_nanos`.
struct TimedRoute {
    route: Box<dyn Route>,
    plan: Arc<CachePlan>,
}

impl Ports for TimedRoute {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], float_count: usize, visit: &SessionVisitor<'_>) {
        self.route.visit_sessions(sessions, float_count, visit);
    }
}

impl Route for TimedRoute {
    fn wait(&mut self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        let result = self.route.wait(timeout);
        self.plan.wait_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    fn finish(&mut self, interrupt: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.route.finish(interrupt)
    }
}
