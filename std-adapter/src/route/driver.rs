//! Blocking execution of core's calls over a route to the servers.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embersync_core::checkpoint::Runner;
use embersync_core::server::Server;
use embersync_core::worker::{Call, Ports, Session, SessionVisitor};

use super::owner::{MoverIo, Owner};
use crate::group::collective_state::CollectiveState;
use crate::interrupt::{INTERRUPT_INTERVAL, Interrupt};
use crate::{Error, Result, error};

/// A worker's ports to all servers, with blocking waits on them.
pub(crate) trait Route: Ports + Send {
    /// Blocks until a port may have changed since the previous wait, or for at most `timeout`.
    fn wait(&mut self, timeout: Duration) -> Result<()>;

    /// The shards that this worker hosts for other processes.
    fn hosted_shards(&self) -> Range<usize> {
        0..0
    }

    /// Reports `cause`, which the servers have already received, to the rest of the job. Returns the job's first error.
    fn fail(&mut self, cause: Error) -> Error {
        cause
    }

    /// Connects this worker's cache `owner` to the servers and to the other workers.
    fn connect_cache(&mut self, _owner: Server<'static>) -> Result<CacheConnections> {
        Err(error!(Invalid, "cache owners cannot lease tables to another cache"))
    }

    /// Leaves the job, after the servers have acknowledged this worker's finish.
    fn finish(&mut self, _interrupt: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        Ok(())
    }
}

/// The connections of one worker's cache.
pub(crate) struct CacheConnections {
    pub(crate) owner: Arc<Owner>,
    /// The route from the worker to all owners. It is usable once every worker has connected its cache.
    pub(crate) route: Box<dyn Route>,
    pub(crate) mover_io: Box<dyn MoverIo>,
}

/// Polls core's calls to completion.
pub(crate) struct Driver {
    pub(crate) route: Box<dyn Route>,
    pub(crate) interrupt: Option<Interrupt>,
    last_interrupt_check: Instant,
    pub(crate) collectives: Arc<CollectiveState>,
}

impl Ports for Driver {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], float_count: usize, visit: &SessionVisitor<'_>) {
        self.route.visit_sessions(sessions, float_count, visit);
    }

    fn collectives_entered(&self) -> u64 {
        self.collectives.entered_count()
    }
}

impl Runner for Driver {
    fn run<T>(&mut self, call: Result<impl Call<Output = T>>) -> Result<T> {
        Driver::run(self, call)
    }
}

impl Driver {
    pub(crate) fn new(route: Box<dyn Route>, interrupt: Option<Interrupt>, collectives: &Arc<CollectiveState>) -> Self {
        Self { route, interrupt, last_interrupt_check: Instant::now(), collectives: Arc::clone(collectives) }
    }

    /// Returns a driver for the same worker over another `route`.
    pub(crate) fn with_route(&self, route: Box<dyn Route>) -> Self {
        Self::new(route, self.interrupt.clone(), &self.collectives)
    }

    /// Blocks until `call` completes, and returns its output.
    pub(crate) fn run<T>(&mut self, call: Result<impl Call<Output = T>>) -> Result<T> {
        call?.wait(self, |driver| {
            driver.route.wait(INTERRUPT_INTERVAL)?;
            driver.check_interrupt()
        })
    }

    /// Runs the interrupt check, at most once per [`INTERRUPT_INTERVAL`].
    pub(crate) fn check_interrupt(&mut self) -> Result<()> {
        match &self.interrupt {
            Some(check) if self.last_interrupt_check.elapsed() >= INTERRUPT_INTERVAL => {
                self.last_interrupt_check = Instant::now();
                check()
            }
            _ => Ok(()),
        }
    }
}
