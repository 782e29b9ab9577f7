//! One shard of a server process, and the links of its peers.

use std::sync::Arc;
use std::time::Duration;

use embersync_core::link::Link;
use embersync_core::scheduler::{Address, Greeting, Identity, NamedLink, Role};
use embersync_core::server::Server;

use super::node::Node;
use super::shard_map::ShardMap;
use super::staged_link::serve_link;
use crate::local_server::LocalServer;
use crate::transport::{Connection, Waiter, Waker};
use crate::{Error, Result, ensure};

/// Serves one shard over links. Its state is independent of the other shards', so any thread can poll it.
pub(super) struct ShardService {
    pub(super) server: Arc<LocalServer>,
    /// The greeting purposes of this shard's links from workers and readers, and from cache owners.
    row_purpose: u64,
    lease_purpose: u64,
    /// Each link, with the server's index for its peer.
    peers: Vec<(usize, NamedLink<Connection>)>,
    /// Whether each worker has connected, by rank.
    pub(super) has_connected: Vec<bool>,
    /// Wakes the worker of this process, which calls the shard directly.
    local_worker: Option<Waker>,
    /// Waits for this shard's links alone. It is `Some` if the process has several shards.
    waiter: Option<Waiter>,
}

impl ShardService {
    /// Creates the service for `server`. A direct call that may unblock a peer wakes `process_waker`.
    pub(super) fn new(
        server: Server<'static>,
        node: &Node,
        shard_map: &ShardMap,
        process_waker: Waker,
        local_worker: Option<Waker>,
    ) -> Result<Self> {
        let shard = server.config().server;
        let waiter = (shard_map.get_shards(node.rank()).len() > 1).then(Waiter::new).transpose()?;
        let wakers = [Some(process_waker), waiter.as_ref().map(Waiter::waker)];
        Ok(Self {
            server: LocalServer::new(server, move || wakers.iter().flatten().for_each(Waker::wake)),
            row_purpose: shard_map.locate_shard(shard, Greeting::ROWS).1,
            lease_purpose: shard_map.locate_shard(shard, Greeting::LEASES).1,
            peers: Vec::new(),
            has_connected: (0..node.size().workers).map(|rank| rank == node.rank() && local_worker.is_some()).collect(),
            local_worker,
            waiter,
        })
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &Connection> + Clone {
        self.peers.iter().map(|(_, named)| &named.link)
    }

    /// The waker that interrupts [`wait_for_links`](Self::wait_for_links).
    pub(super) fn waker(&self) -> Option<Waker> {
        self.waiter.as_ref().map(Waiter::waker)
    }

    /// Blocks until a link is ready or the shard is woken, or for at most `timeout`.
    pub(super) fn wait_for_links(&mut self, timeout: Duration) {
        if let Some(waiter) = &mut self.waiter {
            waiter.wait(self.peers.iter().map(|(_, named)| &named.link), timeout);
        }
    }

    /// Serves each link once, and applies a step that is complete. Returns whether there was progress.
    pub(super) fn poll_links(&mut self) -> Result<bool> {
        let mut has_progress = false;
        self.peers.retain_mut(|(peer, link)| {
            match serve_link(&self.server, *peer, link) {
                Ok(progress) => {
                    has_progress |= progress.has_progress;
                    if !progress.has_peer_left {
                        return true;
                    }
                }
                // Links stay open until the scheduler has determined the job's first error.
                Err(_) if self.server.lock().failure().is_some() => return true,
                Err(cause) => link.close(&cause),
            }
            self.server.lock().close_reader(*peer);
            false
        });
        self.server.lock().advance()?;
        if let (true, Some(worker)) = (has_progress, &self.local_worker) {
            worker.wake();
        }
        Ok(has_progress)
    }

    /// Registers the links that `node` has accepted for this shard, or closes them with the reason for the rejection.
    pub(super) fn accept_links(&mut self, node: &Node) {
        for purpose in [self.row_purpose, self.lease_purpose] {
            while let Some((greeting, mut link)) = node.accept_with_greeting(purpose) {
                match self.register_peer(node, greeting, &link) {
                    Ok((index, peer)) => self.peers.push((index, NamedLink { link, peer })),
                    Err(rejection) => link.close(&rejection),
                }
            }
        }
    }

    /// Returns the server's index for the peer that sent `greeting`, and its identity for error messages.
    fn register_peer(&mut self, node: &Node, greeting: Greeting, link: &Connection) -> Result<(usize, Identity)> {
        let Greeting { purpose, role, rank, .. } = greeting;
        if purpose == self.lease_purpose {
            return Ok((self.server.lock().open_owner()?, node.worker(rank).clone()));
        }
        let client = Identity { role, rank, address: Address::new(link.peer())? };
        if role == Role::Reader {
            return Ok((self.server.lock().open_reader()?, client));
        }
        let was_connected = std::mem::replace(&mut self.has_connected[rank as usize], true);
        ensure!(!was_connected, Mismatch, "worker {rank} has joined already, and another process cannot replace it");
        let member = node.worker(rank);
        Ok((rank as usize, if member.address.as_str().is_empty() { client } else { member.clone() }))
    }

    /// Fails the shard with `cause`, and closes its links with it.
    pub(super) fn fail_shard(&mut self, cause: &Error) {
        self.server.lock().fail(cause.clone());
        self.peers.iter_mut().for_each(|(_, link)| link.close(cause));
    }
}
