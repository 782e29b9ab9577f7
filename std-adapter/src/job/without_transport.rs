//! `JobBuilder::connect` for a build with no transport.

use super::builder::JobBuilder;
use super::handle::Job;
use crate::launcher::{Launch, Variables};
use crate::{Result, ensure};

impl JobBuilder {
    /// Starts a job in this process. Under a launcher it fails, since this build cannot reach the other processes.
    pub fn connect(self) -> Result<Job> {
        let variables = Variables::PROCESS;
        let has_remote_address =
            ["EMBERSYNC_SCHEDULER", "EMBERSYNC_SERVER"].iter().any(|name| variables.contains(name));
        let is_single_process = !has_remote_address && Launch::detect(variables)?.is_none_or(|launch| launch.size == 1);
        ensure!(
            is_single_process,
            Invalid,
            "this job has several processes: build embersync with the feature `tcp` or `shm`"
        );
        self.local()
    }
}
