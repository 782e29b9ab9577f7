//! A shard in this process, which workers call directly.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use embersync_core::message::{Request, Responder};
use embersync_core::server::Server;
use embersync_core::worker::{Direct, Port};

use crate::Result;

/// Core's server state machine for one shard, behind a mutex.
pub(crate) struct LocalServer {
    server: Mutex<Server<'static>>,
    /// Wakes the threads whose requests the server may be holding.
    on_change: Box<dyn Fn() + Send + Sync>,
    started_at: Instant,
    /// Created by the first call on a device. It is locked after `server`.
    #[cfg(feature = "cuda")]
    pipeline: std::sync::OnceLock<Mutex<embersync_cuda::Pipeline>>,
}

impl LocalServer {
    pub(crate) fn new(server: Server<'static>, on_change: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            server: Mutex::new(server),
            on_change: Box::new(on_change),
            started_at: Instant::now(),
            #[cfg(feature = "cuda")]
            pipeline: std::sync::OnceLock::new(),
        })
    }

    /// Locks the server, after any work that is queued on a device has finished.
    #[cfg_attr(not(feature = "cuda"), allow(unused_mut, clippy::let_and_return))]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Server<'static>> {
        let mut server = self.lock_without_waiting();
        #[cfg(feature = "cuda")]
        if let Some(pipeline) = self.pipeline.get() {
            crate::threads::lock_mutex(pipeline).pause(&mut server);
        }
        server
    }

    /// Runs `call` with the server and the pipeline of its tables on a device, which `placement` has created.
    #[cfg(feature = "cuda")]
    pub(crate) fn run_pipeline(
        &self,
        placement: &embersync_cuda::Placement,
        call: impl FnOnce(&mut embersync_cuda::Pipeline, &mut Server<'static>) -> Result<()>,
    ) -> Result<()> {
        let mut server = self.lock_without_waiting();
        let pipeline = self.pipeline.get_or_init(|| embersync_cuda::Pipeline::new(placement.clone()).into());
        call(&mut crate::threads::lock_mutex(pipeline), &mut server)
    }

    fn lock_without_waiting(&self) -> MutexGuard<'_, Server<'static>> {
        // Only a custom optimizer can panic while the mutex is held, which leaves a step partially applied.
        self.server.lock().unwrap_or_else(|poisoned| {
            let mut server = poisoned.into_inner();
            server.fail(crate::error!(PeerLost, "an optimizer panicked"));
            server
        })
    }

    #[cfg(all(test, any(feature = "tcp", feature = "shm")))]
    pub(crate) fn is_locked(&self) -> bool {
        self.server.try_lock().is_err()
    }

    /// Logs a warning for a long wait between workers, and fails the job at the wait timeout. Returns the time until
    /// the next check is needed.
    pub(crate) fn check_timeouts(&self) -> Result<Duration> {
        let now = self.started_at.elapsed();
        let result = self.lock().watch(now);
        let status = result.inspect_err(|_| (self.on_change)())?;
        if let Some(warning) = status.warning {
            tracing::warn!("{warning}");
        }
        Ok(status.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_sub(now)))
    }
}

/// The port of the peer with index `peer` to a [`LocalServer`].
pub(crate) struct LocalServerPort {
    pub(crate) server: Arc<LocalServer>,
    pub(crate) peer: usize,
}

impl Port for LocalServerPort {
    fn max_payload(&self) -> Option<usize> {
        None
    }

    fn send(&mut self, request: &Request<'_>) -> Result<bool> {
        let result = Direct { server: &mut self.server.lock(), peer: self.peer }.send(request);
        if result.as_ref().map_or(true, |&is_handled| is_handled && request.can_unblock_others()) {
            (self.server.on_change)();
        }
        result
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn receive(&mut self, responder: &mut dyn Responder) -> Result<bool> {
        Direct { server: &mut self.server.lock(), peer: self.peer }.receive(responder)
    }
}
