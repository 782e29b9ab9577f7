//! The state that a job's calls on a device share.

use std::sync::Weak;

use embersync_cuda::{Pipeline, Placement};

use crate::local_server::LocalServer;
use crate::{Result, error};

/// A worker's access to the tables that its process stores on a device.
pub(super) struct JobDevices {
    pub(super) placement: Placement,
    /// The first shard of a job within one process.
    pub(super) server: Weak<LocalServer>,
}

impl JobDevices {
    pub(super) fn run_pipeline(
        &self,
        call: impl FnOnce(&mut Pipeline, &mut embersync_core::server::Server<'static>) -> Result<()>,
    ) -> Result<()> {
        let server = self.server.upgrade();
        let server =
            server.ok_or_else(|| error!(Invalid, "calls on the device need a running job within one process"))?;
        server.run_pipeline(&self.placement, call)
    }
}
