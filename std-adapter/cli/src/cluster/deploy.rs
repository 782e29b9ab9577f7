//! Where a command's workers run: on threads, in processes that it starts, or as the ranks of a launcher.

use std::ffi::OsString;

use embersync::cluster::Cluster;
use embersync::{Job, JobBuilder, Result, ensure};

use super::{Launch, LinkTransport, SecurityFlags, mark_reported_under_launcher};
use crate::program;

/// How workers communicate with servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Transport {
    /// Threads of one process
    Local,
    /// Processes that share memory
    Shm,
    /// Processes that use TCP
    Tcp,
}

/// The flags of a command that runs a job.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Job")]
pub(crate) struct DeployFlags {
    /// How workers communicate with servers [default: local, unless a launcher started this]
    #[arg(long)]
    transport: Option<Transport>,
    #[command(flatten)]
    security: SecurityFlags,
}

/// This process's part in the job.
#[allow(clippy::large_enum_variant, reason = "a process creates one value")]
pub(crate) enum Deployment {
    /// Start the job's processes, as copies of this command.
    Launcher(Launch),
    /// Run all workers and servers as threads.
    Threads(JobBuilder),
    /// Join the job as one worker.
    Member(Cluster),
}

impl DeployFlags {
    /// Selects the deployment. `arguments` are those of this process, without the program name.
    pub(crate) fn select_deployment(&self, workers: u16, servers: u16, arguments: &[OsString]) -> Result<Deployment> {
        let transport = match self.transport {
            Some(Transport::Shm) => Some(LinkTransport::Shm),
            Some(Transport::Tcp) => Some(LinkTransport::Tcp),
            Some(Transport::Local) | None => None,
        };
        let mut cluster = self.security.build_cluster(transport)?;
        if !cluster.is_standalone() {
            ensure!(self.transport != Some(Transport::Local), Invalid, "--transport local cannot join other processes");
            // Counts other than the default must be the job's, which the scheduler checks.
            for (expected, requested) in [(&mut cluster.size.workers, workers), (&mut cluster.size.servers, servers)] {
                let is_consistent = requested == 1 || [0, requested.into()].contains(expected);
                ensure!(is_consistent, Invalid, "the launcher sets the job's size: omit --workers and --servers");
                *expected = if requested == 1 { *expected } else { requested.into() };
            }
            return Ok(Deployment::Member(cluster));
        }
        if transport.is_none() {
            return Ok(Deployment::Threads(Job::builder().workers(workers.into()).servers(servers.into())));
        }
        let (workers, servers, command) =
            (workers.into(), servers.into(), program::build_command_line(arguments.iter().cloned())?);
        let launch = Launch {
            workers,
            servers,
            shards: None,
            transport,
            max_restarts: 0,
            max_memory: None,
            all_roles: false,
            command,
        };
        Ok(Deployment::Launcher(launch))
    }
}

/// Runs `work` as one worker of `cluster`'s job, and finishes.
pub(crate) fn run_as_member<T: Send>(cluster: Cluster, work: impl Fn(&Job) -> Result<T> + Sync) -> Result<Vec<T>> {
    let has_joined = std::sync::OnceLock::new();
    let results = Job::builder().cluster(cluster).run_role(|job| {
        has_joined.get_or_init(|| ());
        work(job)
    });
    results.map_err(|cause| if has_joined.get().is_some() { mark_reported_under_launcher(cause) } else { cause })
}
