//! The state that all groups of one worker share.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use embersync_core::Name;

use super::handle::GroupTransport;
use super::threads::Groups;
use crate::deadline::RetryDeadline;
use crate::{Error, ErrorKind, Result, error};

/// The time to wait for the error of a worker that has left a group.
const ROOT_CAUSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The implementation of a job's groups.
#[derive(Clone)]
pub(crate) enum GroupBackend {
    /// The workers are threads of this process.
    Threads(Groups),
    /// The workers are processes.
    #[cfg(any(feature = "tcp", feature = "shm"))]
    Links(super::links::LinkGroups),
}

pub(crate) struct CollectiveState {
    backend: GroupBackend,
    /// The number of collectives that this worker has entered. Each needs every worker, so a worker with a higher
    /// count than another is waiting for it.
    entered_count: AtomicU64,
    /// The error with which further collectives are rejected.
    rejection: OnceLock<Error>,
}

impl CollectiveState {
    pub(crate) fn new(backend: GroupBackend) -> Self {
        Self { backend, entered_count: AtomicU64::new(0), rejection: OnceLock::new() }
    }

    pub(crate) fn entered_count(&self) -> u64 {
        self.entered_count.load(Relaxed)
    }

    /// Registers this worker as member `rank` of the group `key` of `size` members.
    pub(crate) fn register_member(&self, key: &Name, size: usize, rank: usize) -> Result<Box<dyn GroupTransport>> {
        self.check_open()?;
        match &self.backend {
            GroupBackend::Threads(groups) => groups.register_member(key, size, rank),
            #[cfg(any(feature = "tcp", feature = "shm"))]
            GroupBackend::Links(groups) => groups.register_member(key, size, rank),
        }
    }

    /// Rejects further collectives because this worker has finished.
    pub(crate) fn finish(&self) {
        self.rejection.get_or_init(|| error!(Closed, "this worker has finished the job"));
    }

    /// Fails running and further collectives with the job's error `cause`.
    pub(crate) fn fail(&self, cause: &Error) {
        self.rejection.get_or_init(|| cause.clone());
        match &self.backend {
            GroupBackend::Threads(groups) => groups.fail(cause.clone()),
            // The node wakes the blocked members.
            #[cfg(any(feature = "tcp", feature = "shm"))]
            GroupBackend::Links(_) => {}
        }
    }

    pub(crate) fn enter_collective(&self) -> Result<()> {
        self.check_open()?;
        self.entered_count.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Returns the job's failure if it follows the loss of a member within [`ROOT_CAUSE_TIMEOUT`], and otherwise
    /// `cause`. A worker that returns an error drops its groups before it reports that error.
    pub(crate) fn find_root_cause(&self, cause: Error) -> Error {
        let timeout = if cause.kind() == ErrorKind::PeerLost { ROOT_CAUSE_TIMEOUT } else { Duration::ZERO };
        let get_job_failure = || match &self.backend {
            GroupBackend::Threads(groups) => Ok(groups.check_failure().err()),
            #[cfg(any(feature = "tcp", feature = "shm"))]
            GroupBackend::Links(groups) => Ok(groups.node.check_failure().err()),
        };
        RetryDeadline::with_timeout(timeout).retry_until_some("the job's error", get_job_failure).unwrap_or(cause)
    }

    fn check_open(&self) -> Result<()> {
        self.rejection.get().cloned().map_or(Ok(()), Err)
    }
}
