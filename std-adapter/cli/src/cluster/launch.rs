//! `embersync launch`: starts and supervises the processes of a job on this host.

use std::ffi::OsString;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use embersync::cluster::{Cluster, Role, Scheduler, Size, parse_bytes};
use embersync::{Error, ErrorKind, ErrorTag, Result, error};
use signal_hook::consts::signal::*;

use super::LinkTransport;
use super::process_group::ProcessGroup;
use crate::program;

/// The environment variable that holds the number of restarts of a child's job.
pub(super) const RESTARTS_VARIABLE: &str = "EMBERSYNC_RESTARTS";

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The time that the processes of a failed job have to exit before they are killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
/// The exit codes of an uncaught error and of a Rust panic. The peers of a failed process usually exit with these.
const GENERIC_EXIT_CODES: [u8; 2] = [1, 101];

#[derive(clap::Args)]
pub(crate) struct Launch {
    /// The number of worker processes.
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) workers: u32,
    /// The number of server processes.
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) servers: u32,
    /// The number of shards in each server process, updated in parallel [default: EMBERSYNC_SHARDS, else 1].
    #[arg(long, value_name = "N")]
    pub(super) shards: Option<usize>,
    /// The transport of the links [default: shm].
    #[arg(long)]
    pub(super) transport: Option<LinkTransport>,
    /// Restart a failed job up to N times.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) max_restarts: u32,
    /// The memory limit of each server, such as 512M or 16G [default: an equal share of 3/4 of the host's memory].
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub(super) max_memory: Option<usize>,
    /// Start COMMAND for the servers too. It must dispatch on its role, as `JobBuilder::run_role` does.
    #[arg(long)]
    pub(super) all_roles: bool,
    /// The worker program and its arguments.
    #[arg(last = true, required = true)]
    pub(super) command: Vec<OsString>,
}

/// The error of a command, with the exit code for this process.
pub(crate) struct CommandFailure {
    pub(crate) cause: Error,
    pub(crate) exit_code: u8,
}

impl From<Error> for CommandFailure {
    fn from(cause: Error) -> Self {
        Self { cause, exit_code: 1 }
    }
}

impl Launch {
    /// Runs the job to its end, with restarts.
    pub(crate) fn run(&self) -> Result<()> {
        self.run_with_exit_code().map_err(|failure| failure.cause)
    }

    /// Like [`run`](Self::run), but a failure includes the exit code of the process that caused it.
    pub(crate) fn run_with_exit_code(&self) -> Result<(), CommandFailure> {
        let pending_signal = Arc::new(AtomicUsize::new(0));
        for signal in crate::signals::list_stop_signals().into_iter().chain([
            #[cfg(unix)]
            SIGTSTP,
        ]) {
            signal_hook::flag::register_usize(signal, pending_signal.clone(), signal as usize)
                .map_err(|cause| error!(Io, "cannot install a handler for signal {signal}: {cause}"))?;
        }
        let mut restart_count = 0;
        loop {
            let mut attempt = self.start_attempt(restart_count)?;
            let Err(mut cause) = attempt.supervise_children(&pending_signal) else { return Ok(()) };
            if attempt.is_interrupted || restart_count == self.max_restarts {
                if attempt.is_interrupted && cause.kind() == ErrorKind::PeerLost {
                    cause = cause.context("interrupted");
                }
                return Err(CommandFailure { cause, exit_code: attempt.exit_code.unwrap_or(1) });
            }
            restart_count += 1;
            eprintln!("embersync: {cause}; restart {restart_count} of {}", self.max_restarts);
        }
    }

    /// Each attempt has a new port and secret, so that no process of an earlier attempt can join it.
    fn start_attempt(&self, restart_count: u32) -> Result<Attempt> {
        let size = Size { workers: self.workers, servers: self.servers };
        let mut cluster = Cluster::for_new_job()?;
        cluster.size = size;
        let scheduler = Scheduler::bind(&cluster)?;
        let serve_command = program::build_command_line(["serve".into()])?;
        let spawn_role = |role: Role, command_line: &[OsString]| {
            let mut group =
                ProcessGroup::new().map_err(|cause| error!(Io, "cannot create a process group: {cause}"))?;
            for rank in 0..size.get_count(role) {
                let mut command = Command::new(&command_line[0]);
                command.args(&command_line[1..]).envs([
                    ("EMBERSYNC_SCHEDULER", scheduler.address()),
                    ("EMBERSYNC_SECRET", scheduler.secret().expose()),
                    ("EMBERSYNC_ROLE", role.name()),
                    ("EMBERSYNC_RANK", &rank.to_string()),
                    ("EMBERSYNC_WORKERS", &size.workers.to_string()),
                    ("EMBERSYNC_SERVERS", &size.servers.to_string()),
                    (RESTARTS_VARIABLE, &restart_count.to_string()),
                ]);
                command.envs(self.transport.map(|transport| ("EMBERSYNC_TRANSPORT", transport.name())));
                command.envs(self.shards.map(|shard_count| ("EMBERSYNC_SHARDS", shard_count.to_string())));
                command.envs(self.max_memory.map(|bytes| ("EMBERSYNC_MAX_MEMORY", bytes.to_string())));
                for inherited in ["EMBERSYNC_SERVER", "EMBERSYNC_BIND", "EMBERSYNC_ADVERTISE"] {
                    command.env_remove(inherited);
                }
                group
                    .spawn(&mut command)
                    .map_err(|cause| error!(Io, "cannot start {}: {cause}", command_line[0].display()))?;
            }
            Ok::<_, Error>(group)
        };
        let workers = spawn_role(Role::Worker, &self.command)?;
        let servers = spawn_role(Role::Server, if self.all_roles { &self.command } else { &serve_command })?;
        Ok(Attempt { workers, servers, scheduler, is_interrupted: false, exit_error: None, exit_code: None })
    }
}

/// One run of the job's processes.
struct Attempt {
    workers: ProcessGroup,
    servers: ProcessGroup,
    scheduler: Scheduler,
    is_interrupted: bool,
    /// The error for the first non-zero exit status.
    exit_error: Option<Error>,
    /// The first non-zero exit code that is not in [`GENERIC_EXIT_CODES`], or else the first non-zero exit code.
    exit_code: Option<u8>,
}

impl Attempt {
    /// Terminal signals reach only the launcher, because its children are in other process groups.
    fn forward_signal(&mut self, signal: i32) -> Result<()> {
        match signal {
            0 => {}
            #[cfg(unix)]
            SIGTSTP => {
                let signal_all = |signal| [&self.workers, &self.servers].map(|group| group.send_signal(signal));
                signal_all(SIGTSTP);
                let _ = signal_hook::low_level::emulate_default_handler(SIGTSTP);
                signal_all(SIGCONT);
            }
            // Closing the terminal delivers `SIGHUP` twice: from the shell, and from the kernel.
            #[cfg(unix)]
            SIGHUP if self.is_interrupted => {}
            _ if self.is_interrupted => return Err(error!(Interrupted, "stopped by a second signal")),
            // The servers keep running, so that the workers can save.
            _ => {
                self.is_interrupted = true;
                self.workers.send_signal(signal);
            }
        }
        Ok(())
    }

    /// Waits until all processes have exited, or for [`KILL_TIMEOUT`] after the job has failed.
    fn supervise_children(&mut self, pending_signal: &AtomicUsize) -> Result<()> {
        let mut failure_time = None;
        loop {
            self.forward_signal(pending_signal.swap(0, Relaxed) as i32)?;
            let is_running = self.poll_children()?;
            let mut exit_error = self.exit_error.clone();
            if self.is_interrupted {
                // A worker that has finished reports the signal itself, and may exit while another still saves.
                exit_error = exit_error.filter(|_| !is_running).map(|cause| cause.with_tag(ErrorTag::Reported));
            } else if let Some(cause) = &exit_error {
                self.scheduler.fail(cause.clone());
            }
            let failure = self.scheduler.outcome().and_then(Result::err).or(exit_error);
            if !is_running
                || (failure.is_some() && failure_time.get_or_insert_with(Instant::now).elapsed() > KILL_TIMEOUT)
            {
                return failure.map_or(Ok(()), Err);
            }
            thread::sleep(if failure.is_some() { POLL_INTERVAL } else { 4 * POLL_INTERVAL });
        }
    }

    /// Reports the children that have exited to the scheduler, and returns whether any child is running.
    fn poll_children(&mut self) -> Result<bool> {
        let mut is_running = false;
        for (role, group) in [(Role::Server, &mut self.servers), (Role::Worker, &mut self.workers)] {
            for (rank, child) in (0..).zip(&mut group.children) {
                match child.try_wait().map_err(|cause| error!(Io, "cannot wait for {role} {rank}: {cause}"))? {
                    None => is_running = true,
                    Some(status) if status.success() => {
                        self.scheduler.report_exit(
                            role,
                            rank,
                            &error!(PeerLost, "it exited without finishing the job"),
                        );
                    }
                    Some(status) => {
                        self.scheduler.report_exit(role, rank, &error!(PeerLost, "it ended with {status}"));
                        self.exit_error.get_or_insert_with(|| error!(PeerLost, "{role} {rank} ended with {status}"));
                        let exit_codes = self.exit_code.into_iter().chain([to_exit_code(status)]);
                        self.exit_code = exit_codes.min_by_key(|code| GENERIC_EXIT_CODES.contains(code));
                    }
                }
            }
        }
        Ok(is_running)
    }
}

/// Converts a failed `status` as a shell does: termination by a signal becomes 128 plus the signal's number.
fn to_exit_code(status: ExitStatus) -> u8 {
    let code = status.code();
    #[cfg(unix)]
    let code = code.or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(1)
}
