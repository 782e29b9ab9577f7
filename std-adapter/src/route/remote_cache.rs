//! The cache connections of a job of several processes. Each worker has a link to every other worker's owner, and each
//! mover has a link to every shard, so that no fetch is queued behind a held step.

use std::sync::Arc;
use std::time::Duration;

use embersync_core::cache::Mover;
use embersync_core::link::Link;
use embersync_core::scheduler::{Greeting, NamedLink};
use embersync_core::server::Server;
use embersync_core::wire::LinkPort;
use embersync_core::worker::{Ports, Session, SessionVisitor};

use super::buffered_link::BufferedLink;
use super::driver::{CacheConnections, Route};
use super::owner::{MoverIo, Owner};
use crate::cluster::node::{Node, Subscription};
use crate::cluster::shard_map::ShardMap;
use crate::cluster::staged_link::serve_link;
use crate::local_server::LocalServer;
use crate::transport::{Connection, TransportKind, Waiter, Waker};
use crate::{Error, Result};

/// The greeting purpose of a link from a worker to another worker's owner.
const OWNER_LINK_PURPOSE: u64 = u64::from_le_bytes(*b"to owner");

type RemotePort = LinkPort<NamedLink<Connection>>;

/// Connects the cache owner `server` to the servers and the other workers of the job of `node`.
pub(super) fn connect_owner(
    server: Server<'static>,
    node: &Arc<Node>,
    shard_map: &ShardMap,
) -> Result<CacheConnections> {
    let (worker_waiter, mover_waiter) = (Waiter::new()?, Waiter::new()?);
    let (worker_waker, mover_waker) = (worker_waiter.waker(), mover_waiter.waker());
    let owner = Owner::new(LocalServer::new(server, || {}), move || mover_waker.wake());
    let open_link = |peer, purpose| node.connect(peer, purpose).map(|link| NamedLink { link, peer: peer.clone() });
    let upstreams = (0..shard_map.shard_count())
        .map(|shard| shard_map.locate_shard(shard, Greeting::LEASES))
        .map(|(rank, purpose)| {
            let link = open_link(node.server(rank), purpose)?;
            let is_direct = link.link.transport_kind() == TransportKind::Shm;
            Ok(LinkPort(BufferedLink::new(link, is_direct)))
        })
        .collect::<Result<_>>()?;
    let remote_owners = (0..node.size().workers)
        .filter(|&rank| rank != node.rank())
        .map(|rank| Ok((rank as usize, LinkPort(open_link(node.worker(rank), OWNER_LINK_PURPOSE)?), false)))
        .collect::<Result<Vec<_>>>()?;
    let mover_io = Box::new(RemoteMoverIo {
        upstreams,
        clients: Vec::new(),
        pending_client_count: remote_owners.len(),
        _subscription: node.subscribe(mover_waiter.waker()),
        waiter: mover_waiter,
        worker_waker: worker_waker.clone(),
        node: Arc::clone(node),
    });
    let route = Box::new(OwnerRoute {
        local_owner: Arc::clone(&owner),
        remote_owners,
        waiter: worker_waiter,
        _subscription: node.subscribe(worker_waker),
        node: Arc::clone(node),
    });
    Ok(CacheConnections { owner, route, mover_io })
}

/// The route from this process's worker to all cache owners.
struct OwnerRoute {
    local_owner: Arc<Owner>,
    /// The rank and port of each other owner, and whether the current call waits for it.
    remote_owners: Vec<(usize, RemotePort, bool)>,
    waiter: Waiter,
    _subscription: Subscription,
    node: Arc<Node>,
}

impl Ports for OwnerRoute {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        for (rank, port, is_awaited) in &mut self.remote_owners {
            visit(&mut sessions[*rank], port);
            *is_awaited = sessions[*rank].is_pending();
        }
        let rank = self.node.rank() as usize;
        self.local_owner.visit_session(rank, &mut sessions[rank], visit);
    }
}

impl Route for OwnerRoute {
    fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.node.check_failure()?;
        let awaited = self.remote_owners.iter().filter(|(.., is_awaited)| *is_awaited);
        self.waiter.wait(awaited.map(|(_, port, _)| &port.0.link), timeout);
        Ok(())
    }
}

struct RemoteMoverIo {
    upstreams: Vec<LinkPort<BufferedLink<NamedLink<Connection>>>>,
    /// The rank and link of each other worker that has connected.
    clients: Vec<(usize, NamedLink<Connection>)>,
    /// The number of workers that have not connected yet.
    pending_client_count: usize,
    waiter: Waiter,
    worker_waker: Waker,
    _subscription: Subscription,
    node: Arc<Node>,
}

impl MoverIo for RemoteMoverIo {
    fn exchange_messages(&mut self, mover: &mut Mover<'static>, server: &LocalServer) -> Result<bool> {
        while self.pending_client_count > 0
            && let Some((rank, link)) = self.node.accept(OWNER_LINK_PURPOSE)
        {
            self.clients.push((rank as usize, NamedLink { link, peer: self.node.worker(rank).clone() }));
            self.pending_client_count -= 1;
        }
        let mut has_progress = false;
        for index in (0..self.clients.len()).rev() {
            let (rank, link) = &mut self.clients[index];
            let progress = serve_link(server, *rank, link)?;
            has_progress |= progress.has_progress;
            if progress.has_peer_left {
                self.clients.swap_remove(index);
            }
        }
        if mover.has_left() {
            self.upstreams.clear();
            return Ok(has_progress);
        }
        self.upstreams.iter_mut().for_each(|port| port.0.receive_frame());
        has_progress |= mover.poll(&mut server.lock(), &mut self.upstreams)?;
        Ok(self.upstreams.iter_mut().fold(has_progress, |has_progress, port| port.0.transmit_frames() || has_progress))
    }

    fn wake_waiters(&self) {
        self.worker_waker.wake();
    }

    fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.node.check_failure()?;
        let links = self.upstreams.iter().map(|port| &port.0.inner).chain(self.clients.iter().map(|(_, link)| link));
        self.waiter.wait(links.map(|named| &named.link), timeout);
        Ok(())
    }

    fn fail(&mut self, cause: Error) -> Error {
        let cause = self.node.fail(cause);
        let upstream_links = self.upstreams.iter_mut().map(|port| &mut port.0.inner);
        upstream_links.chain(self.clients.iter_mut().map(|(_, link)| link)).for_each(|link| link.close(&cause));
        cause
    }
}
