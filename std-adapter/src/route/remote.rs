//! The route from a worker or reader to the shards in other processes, and to those that it hosts.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use embersync_core::link::Link;
use embersync_core::scheduler::{Greeting, NamedLink, Role};
use embersync_core::server::Server;
use embersync_core::wire::LinkPort;
use embersync_core::worker::{Ports, Session, SessionVisitor};

use super::driver::{CacheConnections, Route};
use super::remote_cache;
use crate::cluster::node::{Node, Subscription};
use crate::cluster::serving::ServerLoop;
use crate::cluster::shard_map::{SHARD_COUNT_PURPOSE, ShardMap};
use crate::config::JobConfig;
use crate::deadline::RetryDeadline;
use crate::interrupt::INTERRUPT_INTERVAL;
use crate::local_server::LocalServerPort;
use crate::thread_pool::ThreadPool;
use crate::threads::spawn_thread;
use crate::transport::{Connection, Waiter};
use crate::{Error, ErrorKind, Result, error};

pub(crate) struct RemoteRoute {
    /// One port for each shard of the job.
    ports: Vec<ServerPort>,
    /// The shard that this worker visits first. Hosted shards come last, so that the remote ones run concurrently.
    first_shard: usize,
    shard_map: ShardMap,
    pool: Arc<ThreadPool>,
    waiter: Waiter,
    /// The thread that serves the hosted shards to other processes.
    server_thread: Option<JoinHandle<Result<()>>>,
    _subscription: Subscription,
    node: Arc<Node>,
}

#[allow(clippy::large_enum_variant, reason = "boxing would add an indirection to every remote call")]
enum ServerPort {
    Local(LocalServerPort),
    Remote { port: LinkPort<NamedLink<Connection>>, is_awaited: bool },
}

impl RemoteRoute {
    /// Connects `node` to every shard of its job. If `is_server`, it also hosts the shards of the server of its rank.
    pub(crate) fn new(job_config: &JobConfig, node: &Arc<Node>, is_server: bool) -> Result<Self> {
        let (mut waiter, rank) = (Waiter::new()?, node.rank());
        let shard_map = match node.roster.join_response.job {
            0 => ShardMap::new(&[query_shard_count(job_config, node, &mut waiter)?])?,
            _ => ShardMap::new(&node.roster.shard_counts)?,
        };
        let hosted_shards = if is_server { shard_map.get_shards(rank) } else { 0..0 };
        let pool = ThreadPool::new(job_config.threads.min(shard_map.shard_count()).max(hosted_shards.len()))?;
        let create_server_loop = || ServerLoop::new(job_config, node, &shard_map, pool.clone(), Some(waiter.waker()));
        let server_loop = is_server.then(create_server_loop).transpose()?;
        let open_port = |shard| match &server_loop {
            Some(server_loop) if hosted_shards.contains(&shard) => {
                let server = server_loop.local_servers()[shard - hosted_shards.start].clone();
                Ok(ServerPort::Local(LocalServerPort { server, peer: rank as usize }))
            }
            _ => {
                let (server_rank, purpose) = shard_map.locate_shard(shard, Greeting::ROWS);
                let peer = node.server(server_rank).clone();
                let link = node.connect(&peer, purpose)?;
                Ok(ServerPort::Remote { port: LinkPort(NamedLink { link, peer }), is_awaited: false })
            }
        };
        Ok(Self {
            ports: (0..shard_map.shard_count()).map(open_port).collect::<Result<_>>()?,
            first_shard: shard_map.get_shards((rank + 1) % node.size().servers).start,
            shard_map,
            pool,
            _subscription: node.subscribe(waiter.waker()),
            waiter,
            server_thread: server_loop
                .map(|server_loop| spawn_thread("embersync-shard", || server_loop.run()))
                .transpose()?,
            node: node.clone(),
        })
    }

    pub(crate) fn shard_count(&self) -> usize {
        self.shard_map.shard_count()
    }

    /// Frees the hosted shards and the links after the job has ended. A `Table` may keep the route itself alive.
    fn close_ports(&mut self) {
        let _ = self.server_thread.take().map(JoinHandle::join);
        self.ports.clear();
    }
}

/// Queries the number of shards from the only server of a job without a scheduler.
fn query_shard_count(job_config: &JobConfig, node: &Node, waiter: &mut Waiter) -> Result<u16> {
    let server = node.server(0);
    let mut link = node.connect(server, SHARD_COUNT_PURPOSE)?;
    let mut deadline = RetryDeadline::new(node.timeouts(), job_config.interrupt.as_ref());
    loop {
        match link.peek() {
            Ok(Some(frame)) => {
                let shard_count = frame.try_into().map(u16::from_le_bytes).ok().filter(|&count| count > 0);
                return shard_count.ok_or_else(|| error!(Corrupt, "{server} sent an invalid shard count"));
            }
            Ok(None) => deadline.check(format_args!("the shard count of {server}"))?,
            // A server that supports only one shard, such as a bridge to a microcontroller, rejects the query.
            Err(cause) if cause.kind() == ErrorKind::Mismatch => return Ok(1),
            Err(cause) => return Err(server.to_lost_error(&cause)),
        }
        waiter.wait([&link], INTERRUPT_INTERVAL);
    }
}

impl Ports for RemoteRoute {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], float_count: usize, visit: &SessionVisitor<'_>) {
        self.pool.visit_pairs(sessions, &mut self.ports, self.first_shard, float_count, &|session, port| match port {
            ServerPort::Local(port) => visit(session, port),
            ServerPort::Remote { port, is_awaited } => {
                visit(session, port);
                *is_awaited = session.is_pending();
            }
        });
    }
}

impl Route for RemoteRoute {
    fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.node.check_failure()?;
        let awaited_links = self.ports.iter().filter_map(|port| match port {
            ServerPort::Remote { port, is_awaited: true } => Some(&port.0.link),
            _ => None,
        });
        self.waiter.wait(awaited_links, timeout);
        Ok(())
    }

    fn hosted_shards(&self) -> Range<usize> {
        if self.server_thread.is_some() { self.shard_map.get_shards(self.node.rank()) } else { 0..0 }
    }

    fn fail(&mut self, cause: Error) -> Error {
        let cause = self.node.fail(cause);
        let has_finished = self.node.outcome().is_some_and(|outcome| outcome.is_ok());
        self.close_ports();
        if has_finished { error!(Closed, "the job has finished") } else { cause }
    }

    fn connect_cache(&mut self, owner: Server<'static>) -> Result<CacheConnections> {
        remote_cache::connect_owner(owner, &self.node, &self.shard_map)
    }

    fn finish(&mut self, interrupt: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        match self.node.identity().role {
            Role::Reader => drop(self.node.fail(error!(Closed, "this reader has left"))),
            _ => self.node.finish(interrupt)?,
        }
        self.close_ports();
        Ok(())
    }
}

impl Drop for RemoteRoute {
    fn drop(&mut self) {
        self.node.fail_if_unfinished();
        self.close_ports();
    }
}
