//! The cache of a job's only worker, which needs no thread.

use core::fmt;

use super::mover::Mover;
use crate::cache_state::{CacheConfig, CacheStats};
use crate::memory::Memory;
use crate::server::Server;
use crate::worker::client::send_failure;
use crate::worker::{Direct, Port, Ports, Session, SessionVisitor};
use crate::{Result, ensure};

/// A cache between a job's only worker and its `N` servers. The worker uses it as the [`Ports`] of one server, and it
/// caches every table that the worker declares.
///
/// Call [`poll`](Self::poll) whenever a port may have become ready, and while a call of the worker is pending.
pub struct Cache<'m, P, const N: usize = 1> {
    server: Server<'m>,
    mover: Mover<'m>,
    ports: [P; N],
    /// Whether the mover has made progress that `poll` has not reported yet.
    has_progressed: bool,
}

impl<'m, P: Port, const N: usize> Cache<'m, P, N> {
    /// Creates an empty cache in `memory`. It connects to the servers through `ports`, as worker 0.
    ///
    /// # Errors
    /// `Invalid` if `config` is out of range or has several workers; `Full` if `memory` is too small.
    pub fn new(config: CacheConfig<'m>, memory: Memory<'m>, ports: [P; N]) -> Result<Self> {
        Self::with_fast_memory(config, memory, None, ports)
    }

    /// Like [`new`](Self::new), but allocates the fast tier's rows from `fast_memory`, if it is `Some`.
    pub fn with_fast_memory(
        config: CacheConfig<'m>,
        memory: Memory<'m>,
        fast_memory: Option<Memory<'m>>,
        ports: [P; N],
    ) -> Result<Self> {
        let workers = config.server.workers;
        ensure!(
            workers == 1,
            Invalid("workers must be 1"),
            "workers must be 1, got {workers}: use one `Mover` for each worker"
        );
        let (mover, server) = Mover::new(config, N, memory, fast_memory)?;
        Ok(Self { server, mover, ports, has_progressed: false })
    }

    /// The ports to the servers.
    pub fn ports(&mut self) -> &mut [P; N] {
        &mut self.ports
    }

    /// Makes all progress that is possible without blocking, and returns whether there was any. If so, poll the
    /// worker's call before sleeping. An error has failed the job.
    pub fn poll(&mut self) -> Result<bool> {
        self.run_mover().map(|()| core::mem::take(&mut self.has_progressed))
    }

    fn run_mover(&mut self) -> Result<()> {
        loop {
            match self.mover.poll(&mut self.server, &mut self.ports) {
                Ok(true) => self.has_progressed = true,
                Ok(false) => return Ok(()),
                Err(cause) => {
                    self.ports.iter_mut().for_each(|port| send_failure(port, &cause));
                    return Err(cause);
                }
            }
        }
    }

    /// The cache's cumulative metrics.
    pub fn stats(&self) -> CacheStats {
        self.server.cache_stats()
    }

    /// The fast tier's weights for the table with the name `table`; see [`Server::fast_weights`].
    pub fn fast_weights(&self, table: &str) -> Result<&[f32]> {
        self.server.fast_weights(table)
    }
}

impl<P: Port, const N: usize> Ports for Cache<'_, P, N> {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], work: usize, visit: &SessionVisitor<'_>) {
        [Direct { server: &mut self.server, peer: 0 }].visit_sessions(sessions, work, visit);
        // The server stores the error, and returns it from the next request or poll.
        let _ = self.run_mover();
    }
}

impl<P, const N: usize> fmt::Debug for Cache<'_, P, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("stats", &self.server.cache_stats()).finish_non_exhaustive()
    }
}
