//! Runs core's scheduler on a background thread.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use embersync_core::link::Link;
use embersync_core::memory::{Heap, Memory};
use embersync_core::scheduler::{Address, Role, Scheduler as CoreScheduler, Session, Size};
use embersync_core::time::Timeouts;
use embersync_core::{Error, Result, error};

use super::addresses::{LOOPBACK, add_default_port, generate_id, resolve_first};
use super::bootstrap::BootstrapListener;
use super::settings::{Cluster, Discovery};
use crate::interrupt::Interrupt;
use crate::launcher::Launch;
use crate::threads::{lock_mutex, spawn_thread};
use crate::transport::{Connection, Secret, Waiter, Waker};

/// Assigns ranks, distributes addresses and decides the outcome of one job, on a background thread.
///
/// Dropping it before the job has ended fails the job.
pub struct Scheduler {
    state: Arc<Mutex<CoreScheduler<'static>>>,
    waker: Waker,
    address: Address,
    secret: Secret,
    member_cluster: Cluster,
    thread: Option<JoinHandle<()>>,
}

impl Scheduler {
    /// Starts the scheduler of a job of `cluster.size`.
    ///
    /// It listens at `cluster.bind`, or else at the scheduler address of `cluster`, or else at a free loopback port.
    /// It waits up to `cluster.timeouts.fail` for a host name to resolve.
    ///
    /// # Errors
    ///
    /// Fails if the size is out of range, if the address cannot be bound, or if other hosts can reach it and
    /// `cluster.secret` is `None`.
    pub fn bind(cluster: &Cluster) -> Result<Self> {
        Self::bind_with_interrupt(cluster, || Ok(()))
    }

    /// Like [`bind`](Self::bind), but calls `check` while it waits for the host name, and returns its error.
    pub fn bind_with_interrupt(
        cluster: &Cluster,
        check: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let state = create_state(cluster.size, cluster.timeouts)?;
        let interrupt: Interrupt = Arc::new(check);
        let bind_address = match (&cluster.bind, &cluster.discovery) {
            (Some(address), _) => {
                cluster.wait_for_name(&add_default_port(address, 0), Some(&interrupt))?;
                address.clone()
            }
            (None, Discovery::Scheduler(address)) => {
                cluster.wait_for_name(address, Some(&interrupt))?;
                resolve_first(address)?.to_string()
            }
            (None, _) => LOOPBACK.into(),
        };
        Self::start(cluster, state, cluster.bind_bootstrap(&bind_address, None)?)
    }

    /// Starts the scheduler of `launch`, in which every worker hosts a shard.
    pub(super) fn bind_for_launch(
        cluster: &Cluster,
        launch: &Launch,
        bind_address: &str,
        rendezvous_key: Option<u64>,
    ) -> Result<Self> {
        let mut state = create_state(Size { workers: launch.size, servers: launch.size }, cluster.timeouts)?;
        state.set_launch_id(launch.key);
        state.assign_shards_to_workers();
        // `advertise` describes this rank's member listener.
        let cluster = Cluster { advertise: None, ..cluster.clone() };
        Self::start(&cluster, state, cluster.bind_bootstrap(bind_address, rendezvous_key)?)
    }

    fn start(cluster: &Cluster, state: CoreScheduler<'static>, bootstrap: BootstrapListener) -> Result<Self> {
        let Cluster { links, timeouts, .. } = *cluster;
        let (state, waiter) = (Arc::new(Mutex::new(state)), Waiter::new()?);
        let (waker, address, secret) = (waiter.waker(), bootstrap.address.clone(), bootstrap.secret.clone());
        let thread_state = state.clone();
        let thread = Some(spawn_thread("embersync-scheduler", move || {
            run_event_loop(&thread_state, bootstrap, waiter, timeouts)
        })?);
        let member_cluster = Cluster { secret: Some(secret.clone()), links, timeouts, ..Cluster::at(address.as_str()) };
        Ok(Self { state, waker, address, secret, member_cluster, thread })
    }

    /// The `HOST:PORT` that members connect to, with the bound port.
    pub fn address(&self) -> &str {
        self.address.as_str()
    }

    /// The secret that members authenticate with: `cluster.secret`, or else a generated one.
    pub fn secret(&self) -> &Secret {
        &self.secret
    }

    /// The settings of a member in this process: the scheduler's address, secret, link options and timeouts.
    pub fn cluster(&self) -> Cluster {
        self.member_cluster.clone()
    }

    /// The job's result, or `None` while it is running.
    pub fn outcome(&self) -> Option<Result<()>> {
        lock_mutex(&self.state).outcome().cloned()
    }

    /// Reports that the process of `role` and `rank` has exited. That fails the job with `cause`, unless the process
    /// had finished.
    pub fn report_exit(&self, role: Role, rank: u32, cause: &Error) {
        lock_mutex(&self.state).handle_process_exit(role, rank, cause);
        self.waker.wake();
    }

    /// Fails the job with `cause`, unless it has ended.
    pub fn fail(&self, cause: Error) {
        lock_mutex(&self.state).fail(cause);
        self.waker.wake();
    }

    /// Waits until the job has ended and the members have received its result, and returns that result.
    pub fn wait(mut self) -> Result<()> {
        self.join_thread();
        self.outcome().unwrap_or_else(|| Err(error!(PeerLost, "the scheduler's thread panicked")))
    }

    fn join_thread(&mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.fail(error!(PeerLost, "the scheduler at {} was stopped", self.address));
        self.join_thread();
    }
}

fn create_state(size: Size, timeouts: Timeouts) -> Result<CoreScheduler<'static>> {
    CoreScheduler::new(generate_id(), size, timeouts, &mut Memory::growable(Heap::new(usize::MAX)))
}

fn run_event_loop(
    state: &Mutex<CoreScheduler<'_>>,
    mut bootstrap: BootstrapListener,
    mut waiter: Waiter,
    timeouts: Timeouts,
) {
    let start = Instant::now();
    let mut peers: Vec<(Session, Connection)> = Vec::new();
    let mut shutdown_deadline = None;
    bootstrap.listener.wake_on_accept(waiter.waker());
    loop {
        peers.extend(std::iter::from_fn(|| bootstrap.listener.accept()).map(|link| (Session::default(), link)));
        let (now, mut state) = (start.elapsed(), lock_mutex(state));
        if let Some(warning) = state.tick(now) {
            tracing::warn!("{warning} at {}", bootstrap.address);
        }
        serve_peers(&mut state, &mut peers, |state, session, link| state.receive(session, link));
        if state.outcome().is_some() {
            // A member that starts its next job immediately must not find this one.
            bootstrap.rendezvous_file = None;
            let _ = shutdown_deadline.get_or_insert(now + timeouts.heartbeat);
        }
        let has_lost_peer = serve_peers(&mut state, &mut peers, |state, session, link| state.send(session, link));
        if shutdown_deadline
            .is_some_and(|deadline| now >= deadline || !peers.iter().any(|(session, _)| session.is_outcome_pending()))
        {
            return;
        }
        let timeout =
            shutdown_deadline.or(state.deadline()).map_or(timeouts.fail, |deadline| deadline.saturating_sub(now));
        drop(state);
        if !has_lost_peer {
            waiter.wait(peers.iter().map(|(_, link)| link), timeout);
        }
    }
}

/// Calls `serve` for every peer, and removes the peers for which it fails. Returns whether it removed any.
fn serve_peers<'m>(
    state: &mut CoreScheduler<'m>,
    peers: &mut Vec<(Session, Connection)>,
    serve: impl Fn(&mut CoreScheduler<'m>, &mut Session, &mut Connection) -> Result<()>,
) -> bool {
    let initial_count = peers.len();
    peers.retain_mut(|(session, link)| {
        let Err(cause) = serve(state, session, link) else { return true };
        state.handle_link_loss(session, &cause);
        link.close(&cause);
        false
    });
    peers.len() < initial_count
}
