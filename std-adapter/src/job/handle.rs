//! A worker's handle to its job.

use std::fmt;
use std::sync::{Arc, Mutex};

use embersync_core::worker::{Pull, WorkerConfig};

use super::checkpoint_state::CheckpointState;
use crate::config::JobConfig;
use crate::group::collective_state::GroupBackend;
use crate::group::handle::Group;
use crate::route::driver::Route;
use crate::table::Table;
use crate::worker_state::shared::SharedState;
use crate::worker_state::state::WorkerState;
use crate::{Error, Result, TableSpec, error};

/// One worker's handle to a job.
///
/// End it with [`finish`](Self::finish). Dropping it earlier fails the job, so that the other workers never continue
/// without this worker's data. Calls from several threads are serialized.
pub struct Job {
    pub(crate) shared: Arc<SharedState>,
    /// The group of [`barrier`](Self::barrier) and the other job-wide collectives, registered on first use.
    pub(super) all_workers: Mutex<Option<Group>>,
    pub(super) checkpoints: CheckpointState,
    #[cfg(feature = "cuda")]
    pub(super) devices: super::device_access::JobDevices,
}

impl Job {
    pub(super) fn new(
        job_config: &JobConfig,
        worker_config: WorkerConfig,
        route: Box<dyn Route>,
        group_backend: GroupBackend,
    ) -> Result<Self> {
        Ok(Self {
            shared: Arc::new(SharedState::new(job_config, worker_config, route, group_backend)?),
            all_workers: Mutex::new(None),
            #[cfg(feature = "cuda")]
            devices: super::device_access::JobDevices {
                placement: job_config.placement.clone(),
                server: Default::default(),
            },
            checkpoints: CheckpointState::default(),
        })
    }

    /// Returns this worker's rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.shared.config.rank.unwrap_or(0)
    }

    /// Returns the number of workers in the job.
    pub fn workers(&self) -> usize {
        self.shared.config.workers
    }

    /// Returns the number of shards of each table.
    pub fn servers(&self) -> usize {
        self.shared.config.servers
    }

    /// Creates the table `name`, or opens it if it exists. Fails if `spec` is invalid or differs from the existing
    /// table's, or if a shard lacks the memory.
    pub fn table(&self, name: &str, spec: TableSpec) -> Result<Table> {
        Table::new(&self.shared, self.shared.with_worker(|worker, driver| driver.run(worker.declare(name, &spec)))?)
    }

    /// Opens the table `name` with the settings that it has. Fails if it does not exist. Set a learning rate before
    /// pushing to it.
    pub fn open_table(&self, name: &str) -> Result<Table> {
        Table::new(&self.shared, self.shared.with_worker(|worker, driver| driver.run(worker.open(name)))?)
    }

    /// Returns the tables that this worker has declared, in declaration order.
    pub fn tables(&self) -> Result<Vec<Table>> {
        let mut table_ids = self.shared.with_worker(|worker, _| Ok(Vec::from_iter(worker.tables())))?;
        table_ids.sort_unstable();
        table_ids.into_iter().map(|id| Table::new(&self.shared, id)).collect()
    }

    /// Removes the table `name` from the job, with its staged gradients, and frees its memory. The name can then be
    /// declared again, with any settings. Calls on its old handles, including those of readers, return `Closed`. It
    /// does nothing if the job has no such table.
    ///
    /// In every mode, all workers must call it together, including those that have not declared the table.
    ///
    /// # Errors
    /// `Invalid` if the table is cached.
    pub fn drop_table(&self, name: &str) -> Result<()> {
        self.shared.with_state(|state| state.drop_table(name))?;
        #[cfg(feature = "cuda")]
        self.devices.placement.set_device(name, None);
        Ok(())
    }

    /// Executes `pulls` in one round trip. Each table may appear at most once.
    ///
    /// ```
    /// # use embersync::{Job, TableSpec};
    /// # let job = Job::local()?;
    /// # let (users, items) = (job.table("users", TableSpec::hashed(4))?, job.table("items", TableSpec::hashed(4))?);
    /// let (mut user_rows, mut item_rows) = ([0.0; 4], [0.0; 8]);
    /// job.pull(&mut [users.rows(&[7], &mut user_rows), items.rows(&[1, 2], &mut item_rows)])?;
    /// # job.finish()?;
    /// # Ok::<(), embersync::Error>(())
    /// ```
    pub fn pull(&self, pulls: &mut [Pull<'_>]) -> Result<()> {
        self.shared.with_state(|state| state.pull(pulls))
    }

    /// Commits the gradients pushed since the last step, with the current learning rates.
    ///
    /// It does not wait for the step to be applied, so errors of other members may be returned by the next call.
    ///
    /// # Errors
    /// `Full` if a shard has no memory for the step's new rows. No shard applies the step, and the job can still read
    /// and save. In a synchronous job of several workers, every worker gets that error from its next pull of
    /// weights, or else from a later `step` or from `finish`.
    pub fn step(&self) -> Result<()> {
        self.shared.with_state(WorkerState::step)
    }

    /// Waits until this worker's steps are applied, leaves the job, and returns any deferred error. Uncommitted
    /// gradients are discarded, and the tables' memory is freed. A second call does nothing.
    #[cfg_attr(not(feature = "cuda"), allow(clippy::let_and_return))]
    pub fn finish(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        let device_result = self.synchronize_device();
        let result = self.shared.finish().inspect(|()| self.checkpoints.release_locks());
        #[cfg(feature = "cuda")]
        let result = result.and(device_result);
        result
    }

    /// Like [`finish`](Self::finish), for a program that cannot determine whether it has succeeded: the job fails if
    /// another worker commits, or has committed, more steps than this one.
    pub fn finish_provisionally(&self) -> Result<()> {
        self.shared.limit_steps().and_then(|()| self.finish())
    }

    /// Fails the job for every worker with `cause`, unless this worker has finished. Returns the job's first error.
    pub fn fail(&self, cause: Error) -> Error {
        self.shared.fail(cause)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WorkerConfig { rank, workers, servers, .. } = &self.shared.config;
        f.debug_struct("Job")
            .field("rank", rank)
            .field("workers", workers)
            .field("servers", servers)
            .finish_non_exhaustive()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.shared.fork_detector.is_in_child() {
            // The destructors would access memory and threads that only the parent has.
            return std::mem::forget(Arc::clone(&self.shared));
        }
        let reason = if std::thread::panicking() { "panicked" } else { "dropped its job without finishing" };
        self.fail(error!(PeerLost, "worker {} {reason}", self.rank()));
    }
}
