//! Synchronized access to a worker's state.

use std::sync::{Arc, Mutex, MutexGuard};

use embersync_core::memory::Memory;
use embersync_core::server::ServerConfig;
use embersync_core::worker::{TableId, Worker, WorkerConfig};

use super::state::WorkerState;
use crate::config::{JobConfig, OwnedOptimizers};
use crate::group::collective_state::{CollectiveState, GroupBackend};
use crate::group::watchdog::CollectiveJob;
use crate::huge_pages::ForkDetector;
use crate::interrupt::Interrupt;
use crate::route::driver::{Driver, Route};
use crate::threads::lock_mutex;
use crate::{Error, Result, Timeouts, ensure, huge_pages};

/// The state that a job shares with its tables, caches and groups.
pub(crate) struct SharedState {
    pub(crate) config: WorkerConfig,
    pub(crate) collectives: Arc<CollectiveState>,
    /// The configuration of this worker's cache owner.
    pub(crate) owner_config: ServerConfig<'static>,
    pub(crate) owned_optimizers: OwnedOptimizers,
    pub(crate) fork_detector: ForkDetector,
    interrupt: Option<Interrupt>,
    state: Mutex<WorkerState>,
}

impl SharedState {
    pub(crate) fn new(
        job_config: &JobConfig,
        config: WorkerConfig,
        route: Box<dyn Route>,
        group_backend: GroupBackend,
    ) -> Result<Self> {
        let worker = Worker::new(config, Memory::growable(huge_pages::create_heap(usize::MAX)))?;
        let (interrupt, collectives) = (job_config.interrupt.clone(), Arc::new(CollectiveState::new(group_backend)));
        let state = Mutex::new(WorkerState::new(worker, Driver::new(route, interrupt.clone(), &collectives)));
        let mut owner_config = job_config.build_server_config(config.rank.unwrap_or(0), config.workers, config.workers);
        owner_config.mode = config.mode;
        Ok(Self {
            config,
            collectives,
            owner_config,
            owned_optimizers: job_config.owned_optimizers.clone(),
            fork_detector: ForkDetector::new(),
            interrupt,
            state,
        })
    }

    /// Returns a `Closed` error in a forked child, which has neither the tables' memory nor the job's threads.
    fn lock(&self) -> Result<MutexGuard<'_, WorkerState>> {
        ensure!(!self.fork_detector.is_in_child(), Closed, "a forked child cannot use its parent's job");
        // Poisoning is ignored: after a call has panicked, the worker rejects all further calls.
        Ok(lock_mutex(&self.state))
    }

    /// Returns a `Denied` error if this is a reader's state.
    pub(crate) fn check_is_worker(&self) -> Result<()> {
        ensure!(self.config.rank.is_some(), Denied, "a reader can only pull");
        Ok(())
    }

    /// Implements [`Job::finish`](crate::Job::finish).
    pub(crate) fn finish(&self) -> Result<()> {
        self.lock()?.finish()
    }

    /// Makes the job fail if another worker commits more steps than this one. A reader sets no limit.
    pub(crate) fn limit_steps(&self) -> Result<()> {
        self.with_state(|state| match self.config.rank.is_some() && state.check_usable().is_ok() {
            true => state.driver.run(state.worker.limit_steps()),
            false => Ok(()),
        })
    }

    /// Implements [`Job::fail`](crate::Job::fail).
    pub(crate) fn fail(&self, cause: Error) -> Error {
        let Ok(mut state) = self.lock() else { return cause };
        state.fail(cause)
    }

    /// Runs `call` with the job's worker.
    pub(crate) fn with_worker<T>(
        &self,
        call: impl FnOnce(&mut Worker<'static>, &mut Driver) -> Result<T>,
    ) -> Result<T> {
        self.with_state(|state| call(&mut state.worker, &mut state.driver))
    }

    /// Runs `call` with the worker that accesses the rows of `table`, which is the cache's if `table` is cached.
    pub(crate) fn with_table_worker<T>(
        &self,
        table: TableId,
        call: impl FnOnce(&mut Worker<'static>, &mut Driver, TableId) -> Result<T>,
    ) -> Result<T> {
        self.with_state(|state| {
            state.select_worker(table).and_then(|(worker, driver, table)| call(worker, driver, table))
        })
    }

    /// Writes the cached rows of `table` back to the servers, and runs `call` with the job's worker.
    pub(crate) fn with_flushed_table<T>(
        &self,
        table: TableId,
        call: impl FnOnce(&mut Worker<'static>, &mut Driver) -> Result<T>,
    ) -> Result<T> {
        self.with_state(|state| state.flush_table(table).and_then(|()| call(&mut state.worker, &mut state.driver)))
    }

    /// Runs `call`, and fails the job if it leaves the job's or the cache's worker in the failed state.
    pub(crate) fn with_state<T>(&self, call: impl FnOnce(&mut WorkerState) -> Result<T>) -> Result<T> {
        let state = &mut *self.lock()?;
        let result = call(state).inspect_err(|cause| state.propagate_rejection(cause));
        result.map_err(|cause| if state.check_usable().is_err() { state.fail(cause) } else { cause })
    }
}

impl CollectiveJob for SharedState {
    fn enter_collective(&self) -> Result<()> {
        self.collectives.enter_collective()
    }

    fn timeouts(&self) -> Timeouts {
        self.owner_config.timeouts
    }

    fn report_blocked(&self) -> Result<()> {
        // The servers are not notified while another thread is in a call.
        self.state.try_lock().map_or(Ok(()), |mut state| state.report_collective())?;
        self.interrupt.as_ref().map_or(Ok(()), |check| check())
    }

    fn fail_collective(&self, cause: Error) -> Error {
        self.fail(self.collectives.find_root_cause(cause))
    }
}
