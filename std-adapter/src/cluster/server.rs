//! The public API for running a server.

use std::fmt;
use std::thread::JoinHandle;

use super::joining::PendingNode;
use super::serving::ServerLoop;
use super::shard_map::ShardMap;
use super::status::Monitor;
use crate::config::JobConfig;
use crate::thread_pool::ThreadPool;
use crate::threads::spawn_thread;
use crate::transport::Secret;
use crate::{Result, error};

/// A server that is listening but has not joined its job. [`JobBuilder::server`](crate::JobBuilder::server) creates it.
pub struct Server {
    job_config: JobConfig,
    pending_node: PendingNode,
    monitor: Monitor,
}

impl Server {
    pub(crate) fn new(job_config: JobConfig, pending_node: PendingNode) -> Self {
        Self { job_config, pending_node, monitor: Monitor::new() }
    }

    /// The `HOST:PORT` that workers connect to, with the port that the operating system assigned.
    pub fn address(&self) -> &str {
        self.pending_node.address()
    }

    /// The secret with which peers authenticate: the configured one, or else a generated one.
    pub fn secret(&self) -> &Secret {
        self.pending_node.secret()
    }

    /// Returns a handle through which any thread can read the server's metrics.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Joins the job, and serves until all workers have finished. Each shard runs on a separate thread; the first
    /// uses the calling thread.
    ///
    /// # Errors
    /// The reason why the server could not join, or the job's first error.
    pub fn run(self) -> Result<()> {
        let node = self.pending_node.join(self.job_config.mode)?;
        let server_loop = ShardMap::new(&node.roster.shard_counts).and_then(|shard_map| {
            let pool = ThreadPool::new(shard_map.get_shards(node.rank()).len())?;
            ServerLoop::new(&self.job_config, &node, &shard_map, pool, None)
        });
        let server_loop = server_loop.map_err(|cause| node.fail(cause.context(node.identity())))?;
        let metric_sources = server_loop.metric_sources.clone();
        self.monitor.set_source(move || metric_sources.read());
        server_loop.run()
    }

    /// Calls [`run`](Self::run) on a new thread.
    ///
    /// # Errors
    /// `Io` if the thread cannot be started.
    pub fn spawn(self) -> Result<RunningServer> {
        spawn_thread("embersync-server", || self.run()).map(RunningServer)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address()).finish_non_exhaustive()
    }
}

/// A server on a background thread. Dropping this handle detaches the thread, which exits when the job ends.
#[derive(Debug)]
pub struct RunningServer(JoinHandle<Result<()>>);

impl RunningServer {
    /// Blocks until the job has ended.
    ///
    /// # Errors
    /// Those of [`Server::run`].
    pub fn wait(self) -> Result<()> {
        self.0.join().unwrap_or_else(|_| Err(error!(PeerLost, "the server's thread panicked")))
    }
}
