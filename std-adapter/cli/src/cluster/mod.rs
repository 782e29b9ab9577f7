//! The commands that run and monitor a job of several processes.

mod bridge;
mod deploy;
mod launch;
mod metrics;
mod process_group;
mod roles;
mod status;

use std::io::{self, Write};

pub(crate) use bridge::Bridge;
pub(crate) use deploy::{DeployFlags, Deployment, run_as_member};
use embersync::cluster::Cluster;
use embersync::net::{Encryption, Secret, Transport};
use embersync::{Error, Result, error};
pub(crate) use launch::{CommandFailure, Launch};
pub(crate) use roles::{Schedule, Serve};
pub(crate) use status::Status;

/// The transport of the links.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LinkTransport {
    /// Shared memory.
    Shm,
    /// TCP, also on one host.
    Tcp,
}

impl LinkTransport {
    fn name(self) -> &'static str {
        if self == Self::Shm { "shm" } else { "tcp" }
    }
}

/// The flags for the authentication and encryption of a command's links.
#[derive(clap::Args, Clone, Debug)]
pub(crate) struct SecurityFlags {
    /// A file that holds the job's secret, instead of EMBERSYNC_SECRET
    #[arg(long, value_name = "FILE")]
    secret_file: Option<std::path::PathBuf>,
    /// Do not encrypt links between hosts; both ends must pass this flag
    #[arg(long)]
    plaintext: bool,
}

impl SecurityFlags {
    /// Returns the environment's settings, overridden by these flags and `transport`.
    fn build_cluster(&self, transport: Option<LinkTransport>) -> Result<Cluster> {
        let mut cluster = Cluster::from_env()?;
        if let Some(file) = &self.secret_file {
            cluster.secret = Some(Secret::from_file(file)?);
        }
        if self.plaintext {
            cluster.links.encryption = Encryption::Never;
        }
        match transport {
            Some(LinkTransport::Shm) => cluster.links.transport = Transport::Shm,
            Some(LinkTransport::Tcp) => cluster.links.transport = Transport::Tcp,
            None => {}
        }
        Ok(cluster)
    }
}

/// The flags of a command that has links.
#[derive(clap::Args)]
pub(crate) struct LinkFlags {
    /// The transport of the links [default: shm on one host, else tcp]
    #[arg(long)]
    transport: Option<LinkTransport>,
    #[command(flatten)]
    security: SecurityFlags,
}

impl LinkFlags {
    /// Returns the environment's settings, overridden by these flags.
    pub(crate) fn build_cluster(&self) -> Result<Cluster> {
        self.security.build_cluster(self.transport)
    }
}

/// Raises the soft limit on open files, often 1,024, to the hard limit, because each link uses a descriptor.
pub(crate) fn raise_open_file_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

        let limit = getrlimit(Resource::Nofile);
        // If this fails, smaller jobs still run.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

/// Prints `line` to standard output. Write errors are ignored, so that a closed pipe does not fail the job.
fn print_line(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{}", line.to_string().trim_end());
}

/// Systemd and Slurm signal every process of a job. A server of `embersync launch` ignores the signal, so that the
/// workers can save, and exits with the job.
fn ignore_signals_under_launcher() -> Result<()> {
    if std::env::var_os(launch::RESTARTS_VARIABLE).is_some() {
        for signal in crate::signals::list_stop_signals() {
            signal_hook::flag::register(signal, std::sync::Arc::default())
                .map_err(|cause| error!(Io, "cannot install a handler for signal {signal}: {cause}"))?;
        }
    }
    Ok(())
}

/// Marks `cause` as reported in a child of `embersync launch`, which prints the job's error itself.
fn mark_reported_under_launcher(cause: Error) -> Error {
    if std::env::var_os(launch::RESTARTS_VARIABLE).is_some() {
        cause.with_tag(embersync::ErrorTag::Reported)
    } else {
        cause
    }
}
