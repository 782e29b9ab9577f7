//! The settings of a process in a multi-process job, and their environment variables.

use std::time::Duration;

use embersync_core::scheduler::{Role, Size};
use embersync_core::time::Timeouts;
use embersync_core::{Error, Result, ensure, error};

use super::bytes::parse_bytes;
use crate::launcher::{Launch, Variables};
use crate::transport::{Options, Secret, Transport};

/// How this process finds the other members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Discovery {
    /// A worker runs a single-process job, and a server waits for one worker.
    Standalone,
    /// Through the scheduler at this address.
    Scheduler(String),
    /// The job has no scheduler, and its only server is at this address.
    Server(String),
    /// Through a scheduler in one of the launcher's ranks.
    Launcher,
    /// The launcher's variables are invalid or incomplete. Connecting fails with this error unless an address is set.
    Failed(Error),
}

/// The settings of one process in a multi-process job.
///
/// Create it with [`from_env`](Self::from_env) or [`at`](Self::at), and pass it to
/// [`JobBuilder::cluster`](crate::JobBuilder::cluster) or [`Scheduler::bind`](crate::cluster::Scheduler::bind).
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The role of this process; [`Role::Worker`] by default.
    pub role: Role,
    /// The rank to request. With `None`, the scheduler assigns the lowest free rank.
    pub rank: Option<u32>,
    /// The job's size. A scheduler requires it; for other roles a count of 0 accepts any size.
    pub size: Size,
    /// Whether a worker is also the server of its rank. If a launcher's rank runs the scheduler, every worker is.
    pub hosts_shard: bool,
    /// The number of shards that this process hosts if it is a server. They are updated in parallel. The default is 1.
    pub shards: usize,
    /// The secret that all members authenticate with. It is optional on a single host: the scheduler, or a standalone
    /// server, then generates one and shares it through a file that only this user can read.
    pub secret: Option<Secret>,
    /// The `HOST` or `HOST:PORT` to listen at. The default is a free port on the interface that routes to
    /// the scheduler.
    pub bind: Option<String>,
    /// The `HOST` or `HOST:PORT` that other members connect to, if it differs from the bound address.
    pub advertise: Option<String>,
    /// The transport, encryption and limits of the links. Their heartbeat timeout is taken from `timeouts`.
    pub links: Options,
    /// The timeouts for silent peers and for waits on live peers.
    pub timeouts: Timeouts,
    /// The memory limit of a server's shards, in bytes. The default is three quarters of the memory of the control
    /// group or host, divided among the servers on this host.
    pub max_memory: Option<usize>,
    pub(super) discovery: Discovery,
    /// The launch of several workers that this process belongs to.
    pub(super) launch: Option<Launch>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            role: Role::Worker,
            rank: None,
            size: Size::default(),
            hosts_shard: false,
            shards: 1,
            secret: None,
            bind: None,
            advertise: None,
            // Enough links for the largest job and as many readers.
            links: Options { max_links: 2 * Size::MAX.workers as usize, ..Options::default() },
            timeouts: Timeouts::DEFAULT,
            max_memory: None,
            discovery: Discovery::Standalone,
            launch: None,
        }
    }
}

impl Cluster {
    /// Reads the settings from the `EMBERSYNC_` variables and from the variables of the launcher.
    ///
    /// # Errors
    ///
    /// Fails if an `EMBERSYNC_` variable is invalid. A missing secret or address is reported on connecting, so that
    /// the caller can set it first.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(Variables::PROCESS, Secret::from_env()?)
    }

    /// Returns the default settings with the timeouts of the environment, for starting a new job.
    ///
    /// # Errors
    ///
    /// Fails if a timeout variable is invalid.
    pub fn for_new_job() -> Result<Self> {
        Ok(Self { timeouts: parse_timeouts(Variables::PROCESS)?, ..Self::default() })
    }

    /// Selects the job of the scheduler at `address`. Under a launcher, rank 0 starts that scheduler if `address` is a
    /// free port of its host.
    #[must_use]
    pub fn with_scheduler(self, address: &str) -> Self {
        Self { discovery: Discovery::Scheduler(address.into()), ..self }
    }

    /// Selects a job that has no scheduler, one worker, and one server at `address`.
    #[must_use]
    pub fn with_server(self, address: &str) -> Self {
        Self { discovery: Discovery::Server(address.into()), launch: None, hosts_shard: false, ..self }
    }

    /// Returns the default settings for the job of the scheduler at `address`.
    pub fn at(address: &str) -> Self {
        Self::default().with_scheduler(address)
    }

    /// The address of the scheduler or of the standalone server, if one is set.
    pub fn address(&self) -> Option<&str> {
        match &self.discovery {
            Discovery::Scheduler(address) | Discovery::Server(address) => Some(address),
            Discovery::Standalone | Discovery::Launcher | Discovery::Failed(_) => None,
        }
    }

    /// Whether no address and no launcher refers to another process, so that a worker runs a single-process job.
    pub fn is_standalone(&self) -> bool {
        self.discovery == Discovery::Standalone
    }

    fn from_variables(variables: Variables<'_>, secret: Option<Secret>) -> Result<Self> {
        let role = variables.get("EMBERSYNC_ROLE").map(|name| {
            let role = Role::ALL.into_iter().find(|role| role.name() == name);
            role.ok_or_else(|| error!(Invalid, "EMBERSYNC_ROLE is {name:?}, not worker, server, reader or scheduler"))
        });
        let role = role.transpose()?;
        let max_memory = variables.get("EMBERSYNC_MAX_MEMORY").map(|text| parse_bytes(&text)).transpose();
        let mut cluster = Self {
            role: role.unwrap_or(Role::Worker),
            rank: variables.parse("EMBERSYNC_RANK")?,
            size: Size {
                workers: variables.parse("EMBERSYNC_WORKERS")?.unwrap_or(0),
                servers: variables.parse("EMBERSYNC_SERVERS")?.unwrap_or(0),
            },
            shards: variables.parse("EMBERSYNC_SHARDS")?.unwrap_or(1),
            secret,
            bind: variables.get("EMBERSYNC_BIND"),
            advertise: variables.get("EMBERSYNC_ADVERTISE"),
            timeouts: parse_timeouts(variables)?,
            max_memory: max_memory.map_err(|cause| cause.context("EMBERSYNC_MAX_MEMORY"))?,
            ..Self::default()
        };
        cluster.links.transport = match variables.get("EMBERSYNC_TRANSPORT").as_deref() {
            None => Transport::Auto,
            Some("shm") => Transport::Shm,
            Some("tcp") => Transport::Tcp,
            Some(other) => return Err(error!(Invalid, "EMBERSYNC_TRANSPORT is {other:?}, not shm or tcp")),
        };
        cluster.discovery = match (variables.get("EMBERSYNC_SCHEDULER"), variables.get("EMBERSYNC_SERVER")) {
            (Some(_), Some(_)) => return Err(error!(Invalid, "set EMBERSYNC_SCHEDULER or EMBERSYNC_SERVER, not both")),
            (Some(address), None) => Discovery::Scheduler(address),
            (None, Some(address)) => Discovery::Server(address),
            (None, None) => Discovery::Standalone,
        };
        match (Launch::detect(variables), role) {
            // With an explicit role, other processes run the scheduler and the remaining roles.
            (launch, Some(role)) => {
                cluster.rank = cluster.rank.or(launch.ok().flatten().map(|launch| launch.rank));
                let lacks_address = cluster.is_standalone() && matches!(role, Role::Worker | Role::Reader);
                ensure!(!lacks_address, Invalid, "EMBERSYNC_ROLE is {role}: also set EMBERSYNC_SCHEDULER=HOST:PORT");
            }
            (Ok(Some(launch)), None) if launch.size > 1 => cluster.apply_launch(launch)?,
            (Err(cause), None) if cluster.is_standalone() => cluster.discovery = Discovery::Failed(cause),
            (_, None) => {}
        }
        Ok(cluster)
    }

    /// Makes this process a worker of `launch`.
    fn apply_launch(&mut self, launch: Launch) -> Result<()> {
        let Launch { launcher, rank, size, .. } = launch;
        match self.discovery {
            Discovery::Server(_) => {
                return Err(error!(Invalid, "EMBERSYNC_SERVER is for one worker, but {launcher} started {size}"));
            }
            Discovery::Standalone => self.discovery = Discovery::Launcher,
            _ => {}
        }
        (self.rank, self.size, self.launch) = (Some(rank), Size { workers: size, servers: size }, Some(launch));
        Ok(())
    }

    /// Overrides each of this cluster's timeouts for which `overrides` differs from the default.
    pub(crate) fn merge_timeouts(&mut self, overrides: Timeouts) {
        let select_timeout = |get: fn(Timeouts) -> Duration| {
            if get(overrides) == get(Timeouts::DEFAULT) { get(self.timeouts) } else { get(overrides) }
        };
        self.timeouts = Timeouts {
            heartbeat: select_timeout(|timeouts| timeouts.heartbeat),
            warn: select_timeout(|timeouts| timeouts.warn),
            fail: select_timeout(|timeouts| timeouts.fail),
        };
    }
}

fn parse_timeouts(variables: Variables<'_>) -> Result<Timeouts> {
    let parse_seconds = |name, default| match variables.parse::<f64>(name)? {
        None => Ok(default),
        Some(seconds @ 0.05..=1e8) => Ok(Duration::from_secs_f64(seconds)),
        Some(seconds) => Err(error!(Invalid, "{name} is {seconds}, and must be 0.05 to 1e8 seconds")),
    };
    Ok(Timeouts {
        heartbeat: parse_seconds("EMBERSYNC_HEARTBEAT_TIMEOUT", Timeouts::DEFAULT.heartbeat)?,
        fail: parse_seconds("EMBERSYNC_WAIT_TIMEOUT", Timeouts::DEFAULT.fail)?,
        ..Timeouts::DEFAULT
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::tests::{OPEN_MPI, TORCHRUN, with_variables};

    fn parse_cluster(assignments: &str) -> Result<Cluster> {
        with_variables(assignments, |variables| Cluster::from_variables(variables, None))
    }

    #[test]
    fn a_launch_sets_the_rank_and_size() {
        assert!(parse_cluster("").unwrap().is_standalone());
        let cluster = parse_cluster(&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=3")).unwrap();
        assert_eq!(cluster.discovery, Discovery::Launcher);
        assert_eq!((cluster.rank, cluster.size), (Some(0), Size { workers: 3, servers: 3 }));
    }

    #[test]
    fn the_address_and_secret_can_be_set_after_reading_the_environment() {
        for assignments in [&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1"), "WORLD_SIZE=2", "LOCAL_RANK=1"] {
            let cluster = parse_cluster(assignments).unwrap();
            assert!(!cluster.is_standalone(), "{assignments}");
            assert_eq!(cluster.with_scheduler("head:1").discovery, Discovery::Scheduler("head:1".into()));
        }
    }

    #[test]
    fn an_explicit_role_takes_only_its_rank_from_the_launcher() {
        let assignments = format!("{TORCHRUN} RANK=1 LOCAL_WORLD_SIZE=4 EMBERSYNC_ROLE=worker");
        assert!(parse_cluster(&assignments).unwrap_err().message().contains("EMBERSYNC_SCHEDULER"));
        let cluster = parse_cluster(&format!("{assignments} EMBERSYNC_SCHEDULER=head:1")).unwrap();
        assert_eq!((cluster.rank, cluster.hosts_shard, cluster.launch), (Some(1), false, None));
    }
}
