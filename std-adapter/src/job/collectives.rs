//! Groups and collectives of all workers of a job.

use std::sync::Arc;

use embersync_core::Name;

use super::handle::Job;
use crate::group::handle::Group;
use crate::group::watchdog::TimeoutSource;
use crate::threads::lock_mutex;
use crate::{Element, Reduce, Result};

/// The key of the group that [`Job::barrier`], [`Job::all_reduce`] and [`Job::broadcast`] use.
const ALL_WORKERS_KEY: &str = "all workers";

impl Job {
    /// Joins the group `key` of all workers, without waiting for the others. Different threads can use groups with
    /// different keys concurrently. A failure of the group fails the job.
    ///
    /// Fails if this worker has already joined `key`, or if the handle is a reader's.
    pub fn group(&self, key: &str) -> Result<Group> {
        let (key, rank, size) = (Name::new(key)?, self.rank(), self.workers());
        self.shared.check_is_worker()?;
        let transport = self.shared.collectives.register_member(&key, size, rank)?;
        let timeout_source = TimeoutSource::Job(Arc::clone(&self.shared) as _);
        Group::new(key, size, rank, transport, timeout_source, self.shared.config.level)
    }

    /// Blocks until all workers have called it.
    pub fn barrier(&self) -> Result<()> {
        self.with_all_workers(Group::barrier)
    }

    /// Replaces `values` with their reduction by `operation` over all workers, computed in rank order.
    pub fn all_reduce<T: Element>(&self, values: &mut [T], operation: Reduce) -> Result<()> {
        self.with_all_workers(|group| group.all_reduce(values, operation))
    }

    /// Replaces `values` with those of the worker with rank `root`.
    pub fn broadcast<T: bytemuck::Pod>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.with_all_workers(|group| group.broadcast(values, root))
    }

    fn with_all_workers(&self, call: impl FnOnce(&mut Group) -> Result<()>) -> Result<()> {
        match &mut *lock_mutex(&self.all_workers) {
            Some(group) => call(group),
            unregistered => call(unregistered.insert(self.group(ALL_WORKERS_KEY)?)),
        }
    }
}
