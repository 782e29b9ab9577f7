//! A member of a running job: its roster, its links to other members, and the job's outcome.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use embersync_core::link::Link;
use embersync_core::scheduler::{Address, Event, Greeting, Identity, JoinResponse, Member, Role, Size};
use embersync_core::time::Timeouts;
use embersync_core::{Error, ErrorKind, Result, ensure, error};

use super::acceptor::PeerAcceptor;
use super::rendezvous::RendezvousFile;
use super::scheduler::Scheduler;
use super::settings::Cluster;
use super::shard_map::split_purpose;
use crate::deadline::RetryDeadline;
use crate::interrupt::{INTERRUPT_INTERVAL, Interrupt};
use crate::threads::{lock_mutex, spawn_thread};
use crate::transport::{Connection, Listener, Network, Waiter, Waker};

/// The members of a job, by rank.
pub(crate) struct Roster {
    pub(crate) join_response: JoinResponse,
    pub(super) workers: Vec<Identity>,
    pub(super) servers: Vec<Identity>,
    /// The number of shards of each server. Without a scheduler, the value is valid only in the server itself.
    pub(crate) shard_counts: Vec<u16>,
}

/// The settings and resources that a process acquires before it joins, and that its [`Node`] then owns.
pub(super) struct NodeResources {
    pub(super) cluster: Cluster,
    pub(super) role: Role,
    /// The advertised address of `listener`.
    pub(super) address: Address,
    pub(super) network: Network,
    pub(super) listener: Option<Listener>,
    /// The job's scheduler, if it runs in this process.
    pub(super) local_scheduler: Option<Scheduler>,
    /// The rendezvous file of a standalone server.
    pub(super) rendezvous_file: Option<RendezvousFile>,
    pub(super) interrupt: Option<Interrupt>,
}

/// This process's membership in a job. A background thread polls the scheduler's link and queues accepted links.
///
/// Dropping it before the job has ended fails the job.
pub(crate) struct Node {
    pub(crate) roster: Roster,
    identity: Identity,
    cluster: Cluster,
    interrupt: Option<Interrupt>,
    shared: Arc<SharedState>,
    thread: Option<JoinHandle<()>>,
    network: Network,
    /// The scheduler and the rendezvous file that this process provides until the job ends.
    services: Mutex<(Option<Scheduler>, Option<RendezvousFile>)>,
}

struct SharedState {
    state: Mutex<NodeState>,
    outcome_changed: Condvar,
    has_failed: AtomicBool,
    event_count: AtomicU64,
    /// Wakes the node's thread.
    waker: Waker,
}

#[derive(Default)]
struct NodeState {
    /// This member's result, until it is sent to the scheduler.
    report: Option<Result<()>>,
    outcome: Option<Result<()>>,
    accepted_links: VecDeque<(Greeting, Connection)>,
    subscribers: Vec<(u64, Waker)>,
    subscription_count: u64,
}

/// A waker registered with [`Node::subscribe`]. Dropping it unregisters the waker.
pub(crate) struct Subscription(Arc<SharedState>, u64);

impl Drop for Subscription {
    fn drop(&mut self) {
        lock_mutex(&self.0.state).subscribers.retain(|(id, _)| *id != self.1);
    }
}

impl Node {
    pub(super) fn start(
        resources: NodeResources,
        roster: Roster,
        scheduler: Option<(Member, Connection)>,
    ) -> Result<Arc<Self>> {
        let NodeResources { mut cluster, role, address, network, listener, .. } = resources;
        let JoinResponse { rank, size, .. } = roster.join_response;
        let is_complete =
            |members: &[Identity], member_count| members.iter().map(|member| member.rank).eq(0..member_count);
        let is_valid = is_complete(&roster.workers, size.workers) && is_complete(&roster.servers, size.servers);
        ensure!(is_valid && rank < size.get_count(role).max(1), Corrupt, "the scheduler's roster is incomplete");
        // The scheduler decides which workers host a shard.
        let shard_address = roster.servers.get(rank as usize).map(|server| &server.address);
        cluster.hosts_shard = role == Role::Worker && shard_address == Some(&address);

        let waiter = Waiter::new()?;
        let shared = Arc::new(SharedState {
            state: Mutex::default(),
            outcome_changed: Condvar::new(),
            has_failed: AtomicBool::new(false),
            event_count: AtomicU64::new(0),
            waker: waiter.waker(),
        });
        let identity = Identity { role, rank, address };
        let acceptor = PeerAcceptor {
            listener,
            pending_links: Vec::new(),
            identity: identity.clone(),
            join_response: roster.join_response,
            is_server: role == Role::Server || cluster.hosts_shard,
            shard_count: cluster.shards,
        };
        let thread = spawn_thread("embersync-member", {
            let shared = shared.clone();
            move || shared.run_event_loop(scheduler, acceptor, waiter)
        })?;
        Ok(Arc::new(Self {
            roster,
            identity,
            cluster,
            interrupt: resources.interrupt,
            shared,
            thread: Some(thread),
            network,
            services: Mutex::new((resources.local_scheduler, resources.rendezvous_file)),
        }))
    }

    pub(crate) fn rank(&self) -> u32 {
        self.identity.rank
    }

    pub(crate) fn size(&self) -> Size {
        self.roster.join_response.size
    }

    /// Whether this is a worker that is also the server of its rank.
    pub(crate) fn hosts_shard(&self) -> bool {
        self.cluster.hosts_shard
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        self.cluster.timeouts
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn worker(&self, rank: u32) -> &Identity {
        &self.roster.workers[rank as usize]
    }

    /// The identity of server `rank`, or of the worker that hosts that shard.
    pub(crate) fn server(&self, rank: u32) -> &Identity {
        let server = &self.roster.servers[rank as usize];
        self.roster.workers.get(rank as usize).filter(|worker| worker.address == server.address).unwrap_or(server)
    }

    /// Counts the servers that share this host's memory.
    pub(super) fn count_local_servers(&self) -> usize {
        let addresses = self.roster.servers.iter().map(|server| server.address.as_str());
        crate::memory_budget::count_local_addresses(self.identity.address.as_str(), addresses).max(1)
    }

    /// Connects to worker `rank`, which receives the link from [`accept`](Self::accept) with the same `purpose`.
    pub(crate) fn connect_to_worker(&self, rank: u32, purpose: u64) -> Result<Connection> {
        self.connect(self.worker(rank), purpose)
    }

    /// Connects to `peer` and sends a greeting with `purpose`. An unreachable peer fails the job.
    pub(crate) fn connect(&self, peer: &Identity, purpose: u64) -> Result<Connection> {
        let greeting = Greeting {
            purpose,
            job: self.roster.join_response.job,
            role: self.identity.role,
            rank: self.identity.rank,
        };
        // Members listen before they join a scheduler, but a standalone server may not have started yet.
        let is_lease = split_purpose(purpose).0 == Greeting::LEASES;
        let link = match greeting.job {
            0 if !is_lease => Ok(connect_with_retry(&self.network, peer, self.timeouts(), self.interrupt.as_ref())
                .map_err(|cause| self.fail(cause))?),
            _ => {
                let (start, timeout) = (Instant::now(), self.timeouts().heartbeat);
                let attempt_connect = || self.network.try_connect_with_window(peer.address.as_str(), timeout, is_lease);
                // A handshake also times out if the whole job is suspended during it.
                attempt_connect().or_else(|cause| {
                    if start.elapsed() >= timeout && self.check_failure().is_ok() {
                        attempt_connect()
                    } else {
                        Err(cause)
                    }
                })
            }
        };
        link.and_then(|link| send_greeting(link, greeting)).map_err(|cause| self.fail(peer.to_lost_error(&cause)))
    }

    /// Removes the oldest link that a worker has opened for `purpose`, and returns that worker's rank with it.
    pub(crate) fn accept(&self, purpose: u64) -> Option<(u32, Connection)> {
        self.accept_with_greeting(purpose).map(|(greeting, link)| (greeting.rank, link))
    }

    pub(super) fn accept_with_greeting(&self, purpose: u64) -> Option<(Greeting, Connection)> {
        let accepted_links = &mut lock_mutex(&self.shared.state).accepted_links;
        accepted_links.remove(accepted_links.iter().position(|(greeting, _)| greeting.purpose == purpose)?)
    }

    /// Wakes `waker` whenever a link is accepted, and when the job ends.
    pub(crate) fn subscribe(&self, waker: Waker) -> Subscription {
        let mut state = lock_mutex(&self.shared.state);
        state.subscription_count += 1;
        let id = state.subscription_count;
        state.subscribers.push((id, waker));
        Subscription(self.shared.clone(), id)
    }

    /// A counter that is incremented before the subscribers are woken.
    pub(super) fn event_count(&self) -> u64 {
        self.shared.event_count.load(Acquire)
    }

    /// Returns the job's first error, if it has failed.
    #[inline]
    pub(crate) fn check_failure(&self) -> Result<()> {
        if self.shared.has_failed.load(Acquire) { self.outcome().unwrap_or(Ok(())) } else { Ok(()) }
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        lock_mutex(&self.shared.state).outcome.clone()
    }

    /// Fails the job in every process with `cause`. Returns the job's first error, which may be a different one.
    pub(crate) fn fail(&self, cause: Error) -> Error {
        self.report_and_wait(Err(cause.clone()), &mut || Ok(())).err().unwrap_or(cause)
    }

    /// Leaves the job. A worker that hosts a shard blocks until all other workers have finished.
    pub(crate) fn finish(&self, interrupt: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.report_and_wait(Ok(()), interrupt)
    }

    /// Fails the job unless it has ended.
    pub(crate) fn fail_if_unfinished(&self) {
        self.fail(error!(PeerLost, "{} left without finishing", self.identity));
    }

    /// Sends `report` to the scheduler, and blocks until the scheduler replies or its link fails.
    fn report_and_wait(&self, report: Result<()>, interrupt: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let mut state = lock_mutex(&self.shared.state);
        if !matches!(state.report, Some(Err(_))) {
            state.report = Some(report);
        }
        drop(state);
        self.shared.waker.wake();
        loop {
            let wait_result = self.shared.outcome_changed.wait_timeout_while(
                lock_mutex(&self.shared.state),
                INTERRUPT_INTERVAL,
                |state| state.outcome.is_none(),
            );
            let outcome = wait_result.unwrap_or_else(PoisonError::into_inner).0.outcome.clone();
            if let Some(outcome) = outcome {
                // The caller may exit next, so a scheduler in this process must first send the outcome to all.
                *lock_mutex(&self.services) = (None, None);
                return outcome;
            }
            interrupt()?;
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.fail_if_unfinished();
        let _ = self.thread.take().map(JoinHandle::join);
        lock_mutex(&self.shared.state).accepted_links.clear();
    }
}

/// Connects to `peer`, whose process may not have started yet.
pub(super) fn connect_with_retry(
    network: &Network,
    peer: &Identity,
    timeouts: Timeouts,
    interrupt: Option<&Interrupt>,
) -> Result<Connection> {
    RetryDeadline::new(timeouts, interrupt).retry_while_unreachable(peer, |timeout| {
        network.try_connect(peer.address.as_str(), timeout).map_err(|cause| match cause.kind() {
            ErrorKind::PeerLost | ErrorKind::TimedOut => cause,
            _ => cause.context(format_args!("cannot join {peer}")),
        })
    })
}

pub(super) fn send_greeting<L: Link>(mut link: L, greeting: Greeting) -> Result<L> {
    ensure!(greeting.send(&mut link)?, Io, "a new link has no capacity for the greeting");
    link.flush()?;
    Ok(link)
}

impl SharedState {
    /// The event loop of the node's thread.
    fn run_event_loop(
        &self,
        mut scheduler: Option<(Member, Connection)>,
        mut acceptor: PeerAcceptor,
        mut waiter: Waiter,
    ) {
        if let Some(listener) = &acceptor.listener {
            listener.wake_on_accept(waiter.waker());
        }
        let outcome = loop {
            let accepted_links = acceptor.accept_links();
            let report = {
                let mut state = lock_mutex(&self.state);
                if !accepted_links.is_empty() {
                    state.accepted_links.extend(accepted_links);
                    self.wake_subscribers(&state);
                }
                state.report.take()
            };
            let outcome = match &mut scheduler {
                Some((member, link)) => poll_scheduler(member, link, report),
                None => report,
            };
            if let Some(outcome) = outcome {
                break outcome;
            }
            waiter.wait(
                acceptor.pending_links.iter().chain(scheduler.as_ref().map(|(_, link)| link)),
                Timeouts::DEFAULT.fail,
            );
        };
        let mut state = lock_mutex(&self.state);
        self.has_failed.store(outcome.is_err(), Release);
        state.outcome = Some(outcome);
        self.wake_subscribers(&state);
        self.outcome_changed.notify_all();
    }

    fn wake_subscribers(&self, state: &NodeState) {
        self.event_count.fetch_add(1, Release);
        state.subscribers.iter().for_each(|(_, waker)| waker.wake());
    }
}

/// Sends `report` to the scheduler, and returns the job's outcome if it has arrived.
fn poll_scheduler(member: &mut Member, link: &mut Connection, report: Option<Result<()>>) -> Option<Result<()>> {
    match report {
        Some(Ok(())) => member.finish(),
        Some(Err(cause)) => member.fail(cause),
        None => {}
    }
    std::iter::from_fn(|| member.poll(link)).find_map(|event| match event {
        Event::Ended(outcome) => Some(outcome),
        Event::Entry { .. } | Event::JoinResponse(_) => None,
    })
}
