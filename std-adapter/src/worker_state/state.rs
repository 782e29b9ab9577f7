//! A worker's mutable state, which dispatches each call to the servers or to the cache.

use std::sync::Arc;

use embersync_core::message::ExclusiveOp;
use embersync_core::worker::{Pull, TableId, Worker, WorkerConfig};

use super::cache_client::{CacheClient, finish_worker, synchronize_workers};
use super::cache_plan::CachePlan;
use crate::route::driver::Driver;
use crate::{Error, ErrorKind, Mode, Result, ensure, error};

pub(crate) struct WorkerState {
    cache: Option<CacheClient>,
    pub(crate) worker: Worker<'static>,
    pub(crate) driver: Driver,
    has_finished: bool,
    /// The job's first error according to the route. `worker` may have recorded a consequence of it instead.
    failure: Option<Error>,
    /// The error of a step that this worker aborted and has not reported yet.
    deferred_rejection: Option<Error>,
}

impl WorkerState {
    pub(super) fn new(worker: Worker<'static>, driver: Driver) -> Self {
        Self { cache: None, worker, driver, has_finished: false, failure: None, deferred_rejection: None }
    }

    /// Returns the error with which the job's or the cache's worker rejects calls, if there is one.
    pub(super) fn check_usable(&self) -> Result<()> {
        let get_cache_failure = || self.cache.as_ref()?.worker.failure();
        self.worker.failure().or_else(get_cache_failure).cloned().map_or(Ok(()), Err)
    }

    /// Leaves the job, or fails it if that is impossible. A second call does nothing.
    pub(super) fn finish(&mut self) -> Result<()> {
        if self.has_finished {
            return Ok(());
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        let rejection = self.leave_job().map_err(|cause| self.fail(cause))?;
        self.has_finished = true;
        self.driver.collectives.finish();
        self.deferred_rejection.take().or(rejection).map_or(Ok(()), Err)
    }

    /// A server without a scheduler exits when its only worker finishes, so a single worker stops its cache first.
    /// One of several workers stops it last: the cache serves the others, whose steps must not wait for this worker.
    /// Returns the cause of a rejected step that no earlier call reported.
    fn leave_job(&mut self) -> Result<Option<Error>> {
        if self.worker.config().workers == 1 {
            self.stop_cache()?;
        }
        let rejection = finish_worker(&mut self.worker, &mut self.driver)?;
        self.stop_cache()?;
        let interrupt = self.driver.interrupt.clone();
        self.driver.route.finish(&mut || interrupt.as_ref().map_or(Ok(()), |check| check()))?;
        Ok(rejection)
    }

    /// Fails the job with `cause`, unless this worker has finished. Returns the job's first error.
    pub(super) fn fail(&mut self, cause: Error) -> Error {
        if self.has_finished {
            return cause;
        }
        let Self { worker, driver, failure, cache, .. } = self;
        let propagate_failure = || {
            let add_context = |cause| cache.iter().fold(cause, |cause, cache| cache.add_error_context(cause));
            let cause = add_context(cause);
            worker.fail(cause.clone(), driver);
            let first_error = add_context(driver.route.fail(cause));
            if let Some(mut cache) = cache.take() {
                cache.worker.fail(first_error.clone(), &mut cache.driver);
            }
            driver.collectives.fail(&first_error);
            first_error
        };
        failure.get_or_insert_with(propagate_failure).clone()
    }

    /// Notifies the servers and the cache owners that this worker is blocked in a collective.
    pub(super) fn report_collective(&mut self) -> Result<()> {
        let result = self.cache.as_mut().map_or(Ok(()), |cache| cache.worker.report_collective(&mut cache.driver));
        result.and_then(|()| self.worker.report_collective(&mut self.driver)).map_err(|cause| self.fail(cause))
    }

    /// Starts the cache of `plan`. Every worker must call it.
    pub(crate) fn start_cache(&mut self, plan: &Arc<CachePlan>) -> Result<()> {
        self.check_usable()?;
        ensure!(self.cache.is_none(), Invalid, "the job already has a cache: finish it first");
        for (table, name) in &plan.tables {
            let lifecycle = self.worker.spec(*table)?.lifecycle;
            lifecycle.check_can_cache().map_err(|cause| cause.context(format_args!("table {name}")))?;
        }
        self.connect_cache(plan).map_err(|cause| self.worker.fail(cause, &mut self.driver))
    }

    fn connect_cache(&mut self, plan: &Arc<CachePlan>) -> Result<()> {
        let cache = self.cache.insert(CacheClient::start(plan, &mut self.worker, &mut self.driver)?);
        for (table, name) in &plan.tables {
            let cached_table = cache.driver.run(cache.worker.open(name))?;
            cache.table_ids.push(cached_table);
            move_staged((&mut self.worker, *table), (&mut cache.worker, cached_table), &mut cache.driver)?;
        }
        Ok(())
    }

    /// Returns the running cache of `plan`, or a `Closed` error if it has finished.
    pub(crate) fn get_cache(&mut self, plan: &Arc<CachePlan>) -> Result<&mut CacheClient> {
        self.check_usable()?;
        let cache = self.cache.as_mut().filter(|cache| Arc::ptr_eq(&cache.plan, plan));
        cache.ok_or_else(|| error!(Closed, "the cache has finished"))?.retire_batches()
    }

    /// Finishes the cache of `plan`, if it is running. Every worker must call it.
    pub(crate) fn finish_cache(&mut self, plan: &Arc<CachePlan>) -> Result<()> {
        if !self.cache.as_ref().is_some_and(|cache| Arc::ptr_eq(&cache.plan, plan)) {
            return self.failure.clone().map_or(Ok(()), Err);
        }
        self.suspend_cache().map(drop)
    }

    /// Stops the cache together with the other workers, and returns the plan that restarts it.
    fn suspend_cache(&mut self) -> Result<Option<Arc<CachePlan>>> {
        let Some(CacheClient { worker, table_ids, plan, .. }) = &mut self.cache else { return Ok(None) };
        for (&cached_table, (table, _)) in table_ids.iter().zip(&plan.tables) {
            let result = move_staged((worker, cached_table), (&mut self.worker, *table), &mut self.driver);
            result.map_err(|cause| self.worker.fail(cause, &mut self.driver))?;
        }
        let plan = Arc::clone(plan);
        synchronize_workers(&mut self.worker, &mut self.driver).and_then(|()| self.stop_cache()).map(|()| Some(plan))
    }

    /// Serves this worker's cached rows until all workers have called it, and returns the tables to the servers.
    fn stop_cache(&mut self) -> Result<()> {
        self.cache.as_mut().map_or(Ok(()), CacheClient::finish).map(|()| self.cache = None)
    }

    /// Runs `work`, which executes the exclusive `operation` of all workers, with all cached rows written back.
    /// The cache is stopped during a load, and is empty afterwards.
    pub(crate) fn run_exclusive_op<T>(
        &mut self,
        operation: ExclusiveOp,
        work: impl FnOnce(&mut Worker<'static>, &mut Driver) -> Result<T>,
    ) -> Result<T> {
        let plan = match operation {
            ExclusiveOp::Load => self.suspend_cache()?,
            _ => self.cache.as_mut().map_or(Ok(()), CacheClient::flush_all).map(|()| None)?,
        };
        let output = work(&mut self.worker, &mut self.driver)?;
        plan.map_or(Ok(()), |plan| self.start_cache(&plan)).map(|()| output)
    }

    /// Removes the rows of `ids` from `table`. If `table` is cached, the cache is stopped meanwhile, and is empty
    /// afterwards.
    pub(crate) fn remove_rows(&mut self, table: TableId, ids: &[u64]) -> Result<()> {
        let plan = if self.is_cached(table) { self.suspend_cache()? } else { None };
        let result = self.driver.run(self.worker.remove(table, ids));
        plan.map_or(Ok(()), |plan| self.start_cache(&plan)).and(result)
    }

    /// Implements [`Job::drop_table`](crate::Job::drop_table).
    pub(crate) fn drop_table(&mut self, name: &str) -> Result<()> {
        let is_cached = self.cache.iter().flat_map(|cache| &cache.plan.tables).any(|(_, cached)| cached == name);
        ensure!(!is_cached, Invalid, "table {name} is cached: finish the cache before dropping it");
        self.driver.run(self.worker.drop_table(name))
    }

    fn is_cached(&self, table: TableId) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.find_table(table).is_some())
    }

    /// Returns the worker that accesses the rows of `table`, its driver, and the table's id in that worker.
    pub(super) fn select_worker(&mut self, table: TableId) -> Result<(&mut Worker<'static>, &mut Driver, TableId)> {
        match self.cache.as_mut().and_then(|cache| Some((cache.find_table(table)?, cache))) {
            Some((table, cache)) => cache.retire_batches().map(|cache| (&mut cache.worker, &mut cache.driver, table)),
            None => Ok((&mut self.worker, &mut self.driver, table)),
        }
    }

    /// Writes the modified rows of `table` back to the servers, if it is cached.
    pub(super) fn flush_table(&mut self, table: TableId) -> Result<()> {
        let Some(cache) = &mut self.cache else { return Ok(()) };
        cache.find_table(table).map_or(Ok(()), |table| cache.driver.run(cache.worker.flush(table)))
    }

    /// Discards the uncommitted gradients of all tables.
    pub(crate) fn discard_staged(&mut self) {
        self.worker.discard_staged();
        self.cache.iter_mut().for_each(|cache| cache.worker.discard_staged());
    }

    pub(crate) fn pull(&mut self, pulls: &mut [Pull<'_>]) -> Result<()> {
        if self.deferred_rejection.is_some() && pulls.iter().any(Pull::reports_rejection) {
            return self.report_deferred_rejection();
        }
        let Some(cache) = &mut self.cache else { return self.driver.run(self.worker.pull(pulls)) };
        let uncached = cache.pull_cached(pulls)?;
        if uncached.is_empty() { Ok(()) } else { self.driver.run(self.worker.pull(uncached)) }
    }

    /// Commits a step. The other workers of a synchronous job learn of a rejection at their next pull, so the worker
    /// that aborts reports it there too. All ranks then make the same collective calls, and reach a save together.
    pub(crate) fn step(&mut self) -> Result<()> {
        self.report_deferred_rejection()?;
        let Err(cause) = self.commit_step() else { return Ok(()) };
        let WorkerConfig { workers, mode, .. } = *self.worker.config();
        self.propagate_rejection(&cause);
        if workers == 1 || mode != Mode::Synchronous || cause.kind() != ErrorKind::Full || self.check_usable().is_err()
        {
            return Err(cause);
        }
        self.deferred_rejection = Some(cause);
        Ok(())
    }

    /// Returns the deferred rejection once, and discards the gradients that were staged since.
    fn report_deferred_rejection(&mut self) -> Result<()> {
        self.deferred_rejection.take().map_or(Ok(()), Err).inspect_err(|_| self.discard_staged())
    }

    fn commit_step(&mut self) -> Result<()> {
        if let Some(cache) = &mut self.cache {
            for (&cached_table, (table, _)) in cache.table_ids.iter().zip(&cache.plan.tables) {
                if cache.worker.is_pushed(cached_table)? {
                    cache.worker.set_lr(cached_table, self.worker.spec(*table)?.lr)?;
                }
            }
            // The step is atomic across cached and uncached tables: the servers reserve before the cache commits.
            self.driver.run(self.worker.prepare_step()).inspect_err(|_| cache.worker.discard_staged())?;
            cache.driver.run(cache.worker.step())?;
        }
        self.driver.run(self.worker.step())
    }

    /// If the job's or the cache's worker has reported a rejected step with `cause`, aborts that step on the other.
    pub(super) fn propagate_rejection(&mut self, cause: &Error) {
        let Some(cache) = &mut self.cache else { return };
        let (job_count, cache_count) = (self.worker.rejected_steps(), cache.worker.rejected_steps());
        // An abort returns `cause`. If it fails instead, it leaves its worker failed, which the caller checks.
        if job_count > cache.earlier_rejected_steps + cache_count {
            let _ = cache.driver.run(cache.worker.abort_step(cause.clone()));
        } else if cache_count > 0 && job_count < cache.earlier_rejected_steps + cache_count {
            let _ = self.driver.run(self.worker.abort_step(cause.clone()));
        }
    }
}

/// Moves a table's staged gradients from `source` to `target` as one push, which keeps the sums bit-identical.
fn move_staged(
    (source, source_table): (&mut Worker<'_>, TableId),
    (target, target_table): (&mut Worker<'_>, TableId),
    driver: &mut Driver,
) -> Result<()> {
    if !source.is_pushed(source_table)? {
        return Ok(());
    }
    let (mut ids, mut gradients) = (Vec::new(), Vec::new());
    source.take_staged(source_table, |staged_ids, staged_gradients| {
        ids.extend_from_slice(staged_ids);
        gradients.extend_from_slice(staged_gradients);
    })?;
    target.push(target_table, &ids, None, &gradients, driver)
}
