//! The route of a job whose workers and shards are all in this process.

use std::sync::Arc;
use std::time::Duration;

use embersync_core::server::Server;
use embersync_core::worker::{Ports, Session, SessionVisitor};

use super::driver::{CacheConnections, Route};
use super::local_cache::{self, OwnerRegistry};
use crate::local_server::{LocalServer, LocalServerPort};
use crate::thread_pool::ThreadPool;
use crate::wait::Signal;
use crate::{Error, Result};

/// A wait that ends within this time skips the timeout checks, which lock every shard.
const SHORT_WAIT: Duration = Duration::from_millis(5);

pub(crate) struct LocalRoute {
    ports: Vec<LocalServerPort>,
    /// The shard that this worker visits first. It differs by rank, which reduces lock contention.
    first_shard: usize,
    pool: Arc<ThreadPool>,
    change_signal: Arc<Signal>,
    /// The epoch of `change_signal` after the previous wait.
    last_epoch: u64,
    cache_owners: Arc<OwnerRegistry>,
}

impl LocalRoute {
    /// Creates the route from the worker with `rank` to `shards`, which notify `change_signal`.
    pub(crate) fn new(
        rank: usize,
        shards: &[Arc<LocalServer>],
        change_signal: &Arc<Signal>,
        cache_owners: &Arc<OwnerRegistry>,
        pool: &Arc<ThreadPool>,
    ) -> Self {
        Self {
            ports: shards.iter().map(|server| LocalServerPort { server: Arc::clone(server), peer: rank }).collect(),
            first_shard: rank % shards.len(),
            pool: Arc::clone(pool),
            change_signal: Arc::clone(change_signal),
            last_epoch: change_signal.epoch(),
            cache_owners: Arc::clone(cache_owners),
        }
    }
}

impl Ports for LocalRoute {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], float_count: usize, visit: &SessionVisitor<'_>) {
        self.pool.visit_pairs(sessions, &mut self.ports, self.first_shard, float_count, &|session, port| {
            visit(session, port)
        });
    }
}

impl Route for LocalRoute {
    fn wait(&mut self, mut timeout: Duration) -> Result<()> {
        if !self.change_signal.wait(self.last_epoch, timeout.min(SHORT_WAIT)) {
            for port in &self.ports {
                timeout = timeout.min(port.server.check_timeouts()?);
            }
            self.change_signal.wait(self.last_epoch, timeout);
        }
        self.last_epoch = self.change_signal.epoch();
        Ok(())
    }

    /// The shards are freed when the last worker has released them. A `Table` may keep the route itself alive.
    fn finish(&mut self, _: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.ports.clear();
        Ok(())
    }

    fn fail(&mut self, cause: Error) -> Error {
        self.ports.clear();
        cause
    }

    fn connect_cache(&mut self, owner: Server<'static>) -> Result<CacheConnections> {
        local_cache::connect_owner(
            owner,
            self.ports.iter().map(|port| &port.server),
            &self.cache_owners,
            &self.change_signal,
        )
    }
}
