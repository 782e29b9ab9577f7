//! Joining a job: from a process's settings to a [`Node`].

use std::sync::Arc;

use embersync_core::scheduler::{Address, Event, Identity, JoinRequest, JoinResponse, Member, Role, Size};

use super::addresses::{LOOPBACK, resolve_member_address};
use super::discovery::{RENDEZVOUS_HINT, ResolvedScheduler};
use super::node::{Node, NodeResources, Roster, connect_with_retry};
use super::settings::{Cluster, Discovery};
use crate::deadline::RetryDeadline;
use crate::interrupt::{INTERRUPT_INTERVAL, Interrupt};
use crate::transport::{Connection, Secret, Waiter};
use crate::{ErrorKind, Mode, Result, Timeouts, ensure, error};

/// A process that has not yet joined its job. It already listens, unless its role has no listener.
pub(crate) struct PendingNode {
    resources: NodeResources,
    secret: Secret,
    /// The job's scheduler, if it has one.
    scheduler: Option<Identity>,
    uses_rendezvous_file: bool,
}

impl PendingNode {
    /// Locates the job of `cluster` and starts the listener of a process with `role`.
    pub(crate) fn new(cluster: &Cluster, role: Role, interrupt: Option<&Interrupt>) -> Result<Self> {
        let mut cluster = cluster.clone();
        cluster.hosts_shard &= role == Role::Worker;
        let (shards, limit) = (cluster.shards, Size::MAX.servers as usize);
        ensure!((1..=limit).contains(&shards), Invalid, "shards must be 1 to {limit}, got {shards}");
        let resolved = cluster.resolve_scheduler(role, interrupt)?;
        let (secret, network, listening, rendezvous_file) = match (&resolved, &cluster.discovery, role) {
            (Some(ResolvedScheduler { identity: Identity { address, .. }, .. }), ..) => {
                let secret = cluster.find_secret(address.as_str())?;
                let network = cluster.create_network(&secret)?;
                let listening = (role != Role::Reader)
                    .then(|| cluster.bind_member_listener(&network, address.as_str()))
                    .transpose()?;
                (secret, network, listening, None)
            }
            (None, discovery, Role::Server) => {
                let default_address = if let Discovery::Server(address) = discovery { address } else { LOOPBACK };
                let bootstrap = cluster.bind_bootstrap(cluster.bind.as_deref().unwrap_or(default_address), None)?;
                let listening = Some((bootstrap.listener, bootstrap.address));
                (bootstrap.secret, bootstrap.network, listening, bootstrap.rendezvous_file)
            }
            (None, Discovery::Server(address), _) => {
                cluster.wait_for_name(address, interrupt)?;
                let secret = cluster.find_secret(address)?;
                (secret.clone(), cluster.create_network(&secret)?, None, None)
            }
            _ => return Err(error!(Invalid, "a {role} needs the address of a scheduler or of a server")),
        };
        let (listener, address) = listening.unzip();
        let scheduler = resolved.as_ref().map(|resolved| resolved.identity.clone());
        let uses_rendezvous_file = resolved.as_ref().is_some_and(|resolved| resolved.uses_rendezvous_file);
        let resources = NodeResources {
            cluster,
            role,
            address: address.unwrap_or_default(),
            network,
            listener,
            local_scheduler: resolved.and_then(|resolved| resolved.local_scheduler),
            rendezvous_file,
            interrupt: interrupt.cloned(),
        };
        Ok(Self { resources, secret, scheduler, uses_rendezvous_file })
    }

    /// The advertised address of the listener.
    pub(super) fn address(&self) -> &str {
        self.resources.address.as_str()
    }

    pub(super) fn secret(&self) -> &Secret {
        &self.secret
    }

    /// Joins the job, and waits until all members have joined. `mode` is used only for a worker.
    pub(crate) fn join(self, mode: Mode) -> Result<Arc<Node>> {
        let Self { mut resources, scheduler, uses_rendezvous_file, .. } = self;
        let Some(scheduler) = scheduler else {
            let roster = create_standalone_roster(&resources, mode)?;
            return Node::start(resources, roster, None);
        };
        let Cluster { rank, hosts_shard, mut size, timeouts, ref launch, .. } = resources.cluster;
        // A scheduler outside the launch has its own number of servers.
        if launch.as_ref().is_some_and(|launch| launch.size == size.servers) {
            size.servers = 0;
        }
        let (role, address, launch) =
            (resources.role, resources.address.clone(), launch.as_ref().map_or(0, |launch| launch.key));
        let shard_count = resources.cluster.shards as u16;
        let mut member = Member::new(
            scheduler.clone(),
            JoinRequest { role, rank, hosts_shard, shard_count, size, mode, address, launch },
        );
        let mut link = connect_with_retry(&resources.network, &scheduler, timeouts, resources.interrupt.as_ref())?;
        // The scheduler must time out first, because its error lists the missing ranks.
        let timeouts = Timeouts { fail: timeouts.fail.saturating_add(timeouts.heartbeat), ..timeouts };
        let deadline = RetryDeadline::new(timeouts, resources.interrupt.as_ref());
        let (roster, _) = receive_roster(&mut member, &mut link, scheduler.address.as_str(), deadline).map_err(
            |cause| match cause.kind() {
                ErrorKind::TimedOut if uses_rendezvous_file => error!(TimedOut, "{cause}: {RENDEZVOUS_HINT}"),
                _ => cause,
            },
        )?;
        resources.address = resolve_member_address(&resources.address, scheduler.address.as_str())?;
        Node::start(resources, roster, Some((member, link)))
    }
}

/// Returns the roster of a job with one worker, one server and no scheduler.
fn create_standalone_roster(resources: &NodeResources, mode: Mode) -> Result<Roster> {
    let server_address = match (&resources.cluster.discovery, resources.role) {
        (Discovery::Server(address), Role::Worker | Role::Reader) => Address::new(address)?,
        _ => resources.address.clone(),
    };
    Ok(Roster {
        join_response: JoinResponse { job: 0, rank: 0, size: Size { workers: 1, servers: 1 }, mode },
        workers: vec![Identity { role: Role::Worker, rank: 0, address: Address::default() }],
        servers: vec![Identity { role: Role::Server, rank: 0, address: server_address }],
        shard_counts: vec![resources.cluster.shards as u16],
    })
}

/// Receives the members from the scheduler at `scheduler_address`. Also returns whether each worker has finished.
pub(super) fn receive_roster(
    member: &mut Member,
    link: &mut Connection,
    scheduler_address: &str,
    mut deadline: RetryDeadline,
) -> Result<(Roster, Vec<bool>)> {
    let mut waiter = Waiter::new()?;
    let (mut workers, mut servers, mut finished_flags) = (Vec::new(), Vec::new(), Vec::new());
    let mut shard_counts = Vec::new();
    loop {
        match member.poll(link) {
            Some(Event::Entry { member: mut identity, finished, shard_count }) => {
                identity.address = resolve_member_address(&identity.address, scheduler_address)?;
                if identity.role == Role::Server {
                    servers.push(identity);
                    shard_counts.push(shard_count);
                } else {
                    workers.push(identity);
                    finished_flags.push(finished);
                }
            }
            Some(Event::JoinResponse(join_response)) => {
                return Ok((Roster { join_response, workers, servers, shard_counts }, finished_flags));
            }
            Some(Event::Ended(outcome)) => {
                return Err(outcome.err().unwrap_or_else(|| error!(Closed, "the job has finished")));
            }
            None => {
                deadline.check("the other members to join")?;
                waiter.wait([&*link], INTERRUPT_INTERVAL);
            }
        }
        let max_members = (Size::MAX.workers + Size::MAX.servers) as usize;
        ensure!(
            workers.len() + servers.len() <= max_members,
            Corrupt,
            "the scheduler lists more than {max_members} members"
        );
    }
}
