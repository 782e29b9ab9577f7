//! A worker's shard of the cache, and the loop of the thread that moves its rows.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use embersync_core::cache::Mover;
use embersync_core::message::{Request, Responder};
use embersync_core::worker::{Port, Session, SessionVisitor};

use crate::interrupt::INTERRUPT_INTERVAL;
use crate::local_server::{LocalServer, LocalServerPort};
use crate::{Error, Result};

/// The maximum number of times that the mover yields to workers before it contends for the server's lock.
const MAX_YIELDS: usize = 100;

/// The I/O of the mover thread.
pub(crate) trait MoverIo: Send {
    /// Polls `mover` and serves the workers of other processes. Returns whether there was progress. It locks
    /// `server` only while it does no socket I/O.
    fn exchange_messages(&mut self, mover: &mut Mover<'static>, server: &LocalServer) -> Result<bool>;

    /// Wakes the threads that may be waiting for that progress.
    fn wake_waiters(&self);

    /// Blocks until [`Owner::wake_mover`] is called or a link may have changed, or for at most `timeout`.
    fn wait(&mut self, timeout: Duration) -> Result<()>;

    /// Fails the job with `cause`, and returns the job's first error.
    fn fail(&mut self, cause: Error) -> Error;
}

/// The server that holds one worker's shard of the cached tables.
pub(crate) struct Owner {
    pub(crate) server: Arc<LocalServer>,
    pub(crate) wake_mover: Box<dyn Fn() + Send + Sync>,
    /// The number of workers in a call. The server's lock is unfair, so the mover would otherwise starve them.
    active_worker_count: AtomicUsize,
}

impl Owner {
    pub(super) fn new(server: Arc<LocalServer>, wake_mover: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { server, wake_mover: Box::new(wake_mover), active_worker_count: AtomicUsize::new(0) })
    }

    /// Runs `visit` on the `session` of the worker with `rank`, which is a thread of this process.
    pub(super) fn visit_session(&self, rank: usize, session: &mut Session<'_>, visit: &SessionVisitor<'_>) {
        let port = LocalServerPort { server: Arc::clone(&self.server), peer: rank };
        visit(session, &mut PriorityPort { owner: self, port, is_active: false });
    }

    /// The body of the mover thread. It returns when every worker has left or the job has failed.
    pub(crate) fn run_mover(&self, mut mover: Mover<'static>, io: &mut dyn MoverIo) {
        if let Err(cause) = self.poll_until_finished(&mut mover, io) {
            let cause = io.fail(cause);
            self.server.lock().fail(cause);
            io.wake_waiters();
        }
    }

    fn poll_until_finished(&self, mover: &mut Mover<'static>, io: &mut dyn MoverIo) -> Result<()> {
        let mut last_timeout_check = Instant::now();
        loop {
            (0..MAX_YIELDS)
                .take_while(|_| self.active_worker_count.load(Relaxed) > 0)
                .for_each(|_| thread::yield_now());
            let has_progress = io.exchange_messages(mover, &self.server)?;
            if self.server.lock().is_finished() {
                return Ok(());
            }
            if last_timeout_check.elapsed() >= INTERRUPT_INTERVAL {
                last_timeout_check = Instant::now();
                self.server.check_timeouts()?;
            }
            if has_progress { io.wake_waiters() } else { io.wait(INTERRUPT_INTERVAL)? }
        }
    }
}

/// A port that makes the mover yield from its first use until it is dropped, and then wakes the mover.
struct PriorityPort<'a> {
    owner: &'a Owner,
    port: LocalServerPort,
    is_active: bool,
}

impl PriorityPort<'_> {
    fn activate_port(&mut self) -> &mut LocalServerPort {
        if !std::mem::replace(&mut self.is_active, true) {
            self.owner.active_worker_count.fetch_add(1, Relaxed);
        }
        &mut self.port
    }
}

impl Drop for PriorityPort<'_> {
    fn drop(&mut self) {
        if self.is_active {
            self.owner.active_worker_count.fetch_sub(1, Relaxed);
            (self.owner.wake_mover)();
        }
    }
}

impl Port for PriorityPort<'_> {
    fn max_payload(&self) -> Option<usize> {
        None
    }

    fn send(&mut self, request: &Request<'_>) -> Result<bool> {
        self.activate_port().send(request)
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn receive(&mut self, responder: &mut dyn Responder) -> Result<bool> {
        self.activate_port().receive(responder)
    }
}
