//! Locates the scheduler of a job, and starts it in one rank of a launch.

use embersync_core::scheduler::{Address, Identity, Role};

use super::addresses::{LOOPBACK, has_host_name, is_local, resolve_first, to_all_interfaces};
use super::rendezvous::RendezvousDirectory;
use super::scheduler::Scheduler;
use super::settings::{Cluster, Discovery};
use crate::deadline::RetryDeadline;
use crate::interrupt::Interrupt;
use crate::launcher::{Launch, Topology};
use crate::transport::find_local_ip;
use crate::{Result, ensure, error};

/// The error hint for ranks on one host whose rendezvous fails.
pub(super) const RENDEZVOUS_HINT: &str = "the ranks on one host need the same TMPDIR, or else \
    EMBERSYNC_SCHEDULER=HOST:PORT and EMBERSYNC_SECRET; ranks on several hosts need EMBERSYNC_SECRET";
const START_FAILURE: &str =
    "this rank cannot start the scheduler (EMBERSYNC_SCHEDULER=HOST:PORT selects another address)";

/// The result of [`Cluster::resolve_scheduler`].
pub(super) struct ResolvedScheduler {
    /// How errors name the scheduler's process.
    pub(super) identity: Identity,
    /// The scheduler, if it runs in this process.
    pub(super) local_scheduler: Option<Scheduler>,
    pub(super) uses_rendezvous_file: bool,
}

impl ResolvedScheduler {
    /// `process_role` is `Worker` if rank 0 is known to run the scheduler.
    fn new(process_role: Role, address: &str, local_scheduler: Option<Scheduler>) -> Result<Self> {
        let identity = Identity { role: process_role, rank: 0, address: Address::new(address)? };
        Ok(Self { identity, local_scheduler, uses_rendezvous_file: false })
    }
}

impl Cluster {
    /// Returns the scheduler of a process with `role`, or `None` if the job has no scheduler.
    ///
    /// Afterwards the scheduler's host name resolves, and the topology of `self.launch` is not `Unknown`.
    pub(super) fn resolve_scheduler(
        &mut self,
        role: Role,
        interrupt: Option<&Interrupt>,
    ) -> Result<Option<ResolvedScheduler>> {
        if let (Some(Launch { launcher, .. }), Role::Server) = (&self.launch, role) {
            return Err(error!(Invalid, "{launcher} starts workers unless EMBERSYNC_ROLE=server"));
        }
        match (self.discovery.clone(), self.launch.clone()) {
            (Discovery::Scheduler(address), Some(launch)) if role == Role::Worker => {
                self.resolve_explicit_address(&address, &launch, interrupt).map(Some)
            }
            (Discovery::Scheduler(address), _) => {
                self.launch = None;
                self.wait_for_name(&address, interrupt)?;
                ResolvedScheduler::new(Role::Scheduler, &address, None).map(Some)
            }
            (Discovery::Launcher, Some(launch)) => self.resolve_launch(role, &launch, interrupt).map(Some),
            (Discovery::Failed(cause), _) if role != Role::Server => Err(cause),
            _ => Ok(None),
        }
    }

    /// Rank 0 starts the scheduler at `address` if that is a free port of its host. Otherwise another process runs it.
    fn resolve_explicit_address(
        &mut self,
        address: &str,
        launch: &Launch,
        interrupt: Option<&Interrupt>,
    ) -> Result<ResolvedScheduler> {
        let is_multi_host = match launch.topology {
            Topology::Unknown => self.secret.is_some() && has_host_name(address),
            topology => topology == Topology::MultiHost,
        };
        self.set_topology(launch, is_multi_host)?;
        self.wait_for_name(address, interrupt)?;
        let mut local_scheduler = None;
        if launch.rank == 0 && is_local(address)? {
            // Many systems resolve their own name to loopback, which the other hosts cannot reach.
            let is_unreachable = is_multi_host && find_local_ip(address)?.is_loopback();
            let bind_address = if is_unreachable { to_all_interfaces(address)? } else { resolve_first(address)? };
            match Scheduler::bind_for_launch(self, launch, &bind_address.to_string(), None) {
                Ok(scheduler) => local_scheduler = Some(scheduler),
                Err(bind_error) => self.probe_listener(address).map_err(|probe_error| {
                    error!(Io, "{START_FAILURE}: {bind_error}, and cannot join one there: {probe_error}")
                })?,
            }
        }
        // Rank 0 may start much later than this rank.
        self.secret = Some(self.wait_for_secret(address, self.timeouts.fail, interrupt)?);
        ResolvedScheduler::new(Role::Scheduler, address, local_scheduler)
    }

    /// Checks that a listener at `address` has the job's secret.
    fn probe_listener(&self, address: &str) -> Result<()> {
        self.create_network(&self.find_secret(address)?)?.try_connect(address, self.timeouts.heartbeat).map(drop)
    }

    fn resolve_launch(
        &mut self,
        role: Role,
        launch: &Launch,
        interrupt: Option<&Interrupt>,
    ) -> Result<ResolvedScheduler> {
        if launch.topology == Topology::SingleHost {
            return self.resolve_rendezvous_file(role, launch, interrupt);
        }
        let Some(address) = launch.derive_scheduler_address() else {
            let (launcher, export_hint) = (launch.launcher, get_export_hint(launch));
            return Err(error!(
                Invalid,
                "{launcher} started {} ranks, but MASTER_ADDR is not set: set it to the host of rank 0, or export \
                 EMBERSYNC_SCHEDULER=HOST:PORT with that host and a free port{export_hint}",
                launch.size
            ));
        };
        // Without a secret only a single-host job can form. A rank on another host reports the missing secret.
        if launch.topology == Topology::Unknown && self.secret.is_none() {
            self.wait_for_name(&address, interrupt)?;
            if is_local(&address)? {
                return self.resolve_rendezvous_file(role, launch, interrupt);
            }
        }
        self.set_topology(launch, true)?;
        self.wait_for_name(&address, interrupt)?;
        let mut local_scheduler = None;
        if role == Role::Worker && launch.is_first_on_master_host.unwrap_or(launch.rank == 0) {
            // Other hosts may know this host by another name or interface.
            let scheduler = Scheduler::bind_for_launch(self, launch, &to_all_interfaces(&address)?.to_string(), None);
            local_scheduler = Some(scheduler.map_err(|cause| cause.context(START_FAILURE))?);
        }
        let process_role = if launch.is_first_on_master_host.is_none() { Role::Worker } else { Role::Scheduler };
        ResolvedScheduler::new(process_role, &address, local_scheduler)
    }

    /// Rank 0 starts the scheduler on loopback, and all ranks read its address and secret from the rendezvous file.
    fn resolve_rendezvous_file(
        &mut self,
        role: Role,
        launch: &Launch,
        interrupt: Option<&Interrupt>,
    ) -> Result<ResolvedScheduler> {
        self.set_topology(launch, false)?;
        let local_scheduler = (role == Role::Worker && launch.rank == 0)
            .then(|| Scheduler::bind_for_launch(self, launch, LOOPBACK, Some(launch.key)))
            .transpose()
            .map_err(|cause| cause.context(START_FAILURE))?;
        let directory = RendezvousDirectory::open()?;
        let awaited = format!("worker 0 to write its address to {}: {RENDEZVOUS_HINT}", directory.path().display());
        let record = RetryDeadline::new(self.timeouts, interrupt)
            .retry_until_some(awaited, || directory.find_record(launch.key))?;
        self.secret = self.select_secret(&record)?;
        ensure!(self.secret.is_some(), Denied, "worker 0 was given a secret: set EMBERSYNC_SECRET in every rank");
        let resolved = ResolvedScheduler::new(Role::Worker, &record.address, local_scheduler)?;
        Ok(ResolvedScheduler { uses_rendezvous_file: true, ..resolved })
    }

    /// Fails if `is_multi_host` is true and no secret is configured.
    fn set_topology(&mut self, launch: &Launch, is_multi_host: bool) -> Result<()> {
        ensure!(
            !is_multi_host || self.secret.is_some(),
            Invalid,
            "this job spans hosts and needs a secret: export EMBERSYNC_SECRET=$(openssl rand -hex 32) once{}",
            get_export_hint(launch)
        );
        let launch = self.launch.insert(launch.clone());
        launch.topology = if is_multi_host { Topology::MultiHost } else { Topology::SingleHost };
        Ok(())
    }
}

fn get_export_hint(launch: &Launch) -> &'static str {
    if launch.launcher == "Open MPI" { ", and pass it with mpirun -x" } else { ", for every rank" }
}
