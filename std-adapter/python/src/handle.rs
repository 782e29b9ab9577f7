//! The shared reference to a job, and the record of which jobs each thread has used.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use embersync::{Job, Result, error};
use pyo3::prelude::*;

use crate::calls::ForkGuard;

thread_local! {
    /// The jobs that an uncaught exception in this thread fails.
    static USED_JOBS: RefCell<Vec<Weak<ForkGuard<Job>>>> = const { RefCell::new(Vec::new()) };
}

/// A reference to a job, which its tables and its cache share.
#[derive(Clone)]
pub(crate) struct JobHandle {
    job: Arc<ForkGuard<Job>>,
    is_reader: bool,
}

impl JobHandle {
    pub(crate) fn new(job: Job, is_reader: bool) -> Self {
        Self { job: Arc::new(ForkGuard::new(job)), is_reader }
    }

    /// Returns the job, and records that the current thread has used it.
    ///
    /// # Errors
    /// `ClosedError` in a forked child.
    pub(crate) fn get(&self, py: Python<'_>) -> PyResult<&Job> {
        let job = self.job.get(py)?;
        let is_recorded = USED_JOBS.with_borrow(|jobs| jobs.iter().any(|job| job.as_ptr() == Arc::as_ptr(&self.job)));
        // No result depends on a reader, so its other threads may continue.
        if !is_recorded && !self.is_reader {
            py.import("embersync._exit")?.call_method0("install_thread_hook")?;
            USED_JOBS.with_borrow_mut(|jobs| {
                jobs.retain(|job| job.strong_count() > 0);
                jobs.push(Arc::downgrade(&self.job));
            });
        }
        Ok(job)
    }

    /// Returns the job without the GIL, or `None` in a forked child.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    pub(crate) fn get_if_owner(&self) -> Option<&Job> {
        self.job.get_if_owner()
    }

    /// Runs `operation` on the job without the GIL.
    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        operation: impl FnOnce(&Job) -> Result<T> + Send,
    ) -> PyResult<T> {
        let job = self.get(py)?;
        crate::calls::call(py, || operation(job))
    }
}

/// Fails `job` for every worker with `cause`, unless this worker has finished.
pub(crate) fn fail_job(job: &Job, cause: &str) {
    job.fail(error!(PeerLost, "worker {} failed: {cause}", job.rank()));
}

/// Fails every job that the current thread has used, with `cause`.
#[pyfunction]
pub(crate) fn fail_thread_jobs(py: Python<'_>, cause: &str) {
    let jobs = USED_JOBS.take();
    py.detach(|| {
        for job in jobs.iter().filter_map(Weak::upgrade) {
            job.get_if_owner().into_iter().for_each(|job| fail_job(job, cause));
        }
    });
}
