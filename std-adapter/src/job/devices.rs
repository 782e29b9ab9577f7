//! Tables in GPU memory, and the calls that use them without copies to the host.

use embersync_cuda::{Device, DevicePull, DevicePush, Pipeline, Stream};

use super::handle::Job;
use crate::table::Table;
use crate::{Result, ensure};

impl Job {
    /// Stores the table `name` on `device`, or with `None` in host memory, when it is declared or loaded. This applies to
    /// the shards that this process hosts, and changes no result. In a job of several workers, all must call it.
    ///
    /// # Errors
    /// `Invalid` if this worker has already declared the table.
    pub fn set_table_device(&self, name: &str, device: Option<&Device>) -> Result<()> {
        self.shared.check_is_worker()?;
        let is_declared = self.tables()?.iter().any(|table| table.name() == name);
        ensure!(!is_declared, Invalid, "table {name} already exists: set its device before declaring or loading it");
        self.devices.placement.set_device(name, device);
        // A declaration by any worker creates the table on all shards.
        if self.workers() > 1 { self.barrier() } else { Ok(()) }
    }

    /// Whether `table` can be passed to [`pull_on_device`](Self::pull_on_device) and
    /// [`step_on_device`](Self::step_on_device). It must be stored on a device, in a job of one process, one worker and
    /// one shard, and have neither a lifecycle nor a cache.
    pub fn supports_device_calls(&self, table: &Table) -> bool {
        let check_table = |pipeline: &mut Pipeline, server: &mut _| pipeline.check_table(server, table.name());
        self.shared
            .with_worker(|worker, _| worker.name(table.id).and_then(|_| self.devices.run_pipeline(check_table)))
            .is_ok()
    }

    /// Queues lookups on `stream`, with ids and outputs in device memory, and does not wait. An id that is out of range
    /// reads as NaN, and rejects the next step on the device.
    ///
    /// # Errors
    /// `Invalid` if a length is wrong or a table does not [support device calls](Self::supports_device_calls).
    pub fn pull_on_device(&self, stream: Stream, pulls: &[(&Table, DevicePull<'_>)]) -> Result<()> {
        self.shared.with_worker(|worker, _| {
            pulls.iter().try_for_each(|(table, _)| worker.name(table.id).map(drop))?;
            let pulls = pulls.iter().map(|&(table, pull)| (table.name(), pull));
            self.devices.run_pipeline(|pipeline, server| pipeline.pull(server, stream, pulls))
        })
    }

    /// Queues one step of the tables in `pushes` on `stream`, with their current learning rates. Its results are
    /// bit-identical to those of the same pushes followed by [`step`](Self::step). It waits only for the previous step.
    ///
    /// # Errors
    /// As [`pull_on_device`](Self::pull_on_device). If the device finds an invalid id, offset or gradient, or has no
    /// memory for new rows, it applies nothing of this step. The next call of this method then returns that error and
    /// applies nothing either, unless [`synchronize_device`](Self::synchronize_device) or [`finish`](Self::finish)
    /// returns it first. The job stays usable.
    pub fn step_on_device(&self, stream: Stream, pushes: &[(&Table, DevicePush<'_>)]) -> Result<()> {
        self.shared.with_worker(|worker, _| {
            pushes.iter().try_for_each(|(table, _)| worker.name(table.id).map(drop))?;
            let get_lr = |table: &Table| worker.spec(table.id).map_or(f32::NAN, |spec| spec.lr);
            let pushes = pushes.iter().map(|&(table, push)| (table.name(), get_lr(table), push));
            self.devices.run_pipeline(|pipeline, server| pipeline.step(server, stream, pushes))
        })
    }

    /// Waits for the lookups and steps that were queued on the device, and returns the error that it found in them.
    pub fn synchronize_device(&self) -> Result<()> {
        self.shared.with_worker(|_, _| match self.devices.server.upgrade() {
            Some(server) => server.run_pipeline(&self.devices.placement, Pipeline::synchronize),
            None => Ok(()),
        })
    }
}
