//! `embersync train`.
//!
//! [`Options`] holds the command-line arguments. A [`Plan`] adds the scanned files and all defaults, and is identical
//! in every process that has the same options. [`run_worker`] is one worker's training loop.

mod cache;
mod evaluation;
mod loader;
mod options;
mod penalty;
mod plan;
mod worker;

use std::ffi::OsString;

use embersync::{Error, ErrorTag, Result};

pub(crate) use options::Options;
use plan::Plan;
use worker::{WorkerOutcome, run_worker};

use crate::checkpoint::ResumedRun;
use crate::cluster::{Deployment, run_as_member};

/// Trains, and prints the report if this process has rank 0. `options` was parsed from `arguments`.
pub(crate) fn run(options: &Options, arguments: &[OsString]) -> Result<()> {
    let outcomes = match options.deploy.select_deployment(options.workers, options.servers.unwrap_or(1), arguments)? {
        Deployment::Launcher(launch) => return launch.run(),
        Deployment::Threads(builder) => {
            let plan = Plan::new(options, options.workers.into(), options.checkpoints.read_resumed_run())?;
            // Table calls never overlap the network's passes, so they can use as many threads as there are devices.
            let builder =
                builder.threads(plan.device_count).servers(options.servers.map_or(plan.device_count, usize::from));
            builder.run(|job| Ok::<_, Error>((job.rank(), run_worker(job, &plan)?)))?
        }
        Deployment::Member(cluster) => run_as_member(cluster, |job| {
            // Only rank 0 can read the checkpoint directory.
            let resumed = if job.rank() == 0 { options.checkpoints.read_resumed_run() } else { ResumedRun::default() };
            let plan = Plan::new(options, job.workers(), resumed.broadcast(job)?)?;
            plan.check_same_on_all_ranks(job)?;
            Ok((job.rank(), run_worker(job, &plan)?))
        })?,
    };
    outcomes.into_iter().try_for_each(|outcome| match outcome {
        (_, WorkerOutcome::Finished(report)) => report.map_or(Ok(()), |report| report.write_to_stdout(options.json)),
        (0, WorkerOutcome::Interrupted(cause)) => Err(cause),
        (_, WorkerOutcome::Interrupted(cause)) => Err(cause.with_tag(ErrorTag::Reported)),
    })
}
