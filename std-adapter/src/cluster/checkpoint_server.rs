//! A server that answers readers from a checkpoint, with no job.

use std::fmt;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use embersync_core::link::Link;
use embersync_core::scheduler::{Greeting, Role};

use super::joining::PendingNode;
use super::node::Node;
use super::queries::Queries;
use super::reader_session::ReaderSession;
use super::served_save::ServedState;
use super::settings::{Cluster, Discovery};
use super::status::Monitor;
use crate::threads::spawn_thread;
use crate::transport::{Connection, Waiter, Waker};
use crate::{Checkpoint, Mode, Result, ensure, error};

/// The interval at which a following server lists its directory.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
/// The maximum time for which a thread waits for its links, after which it releases the saves of idle readers.
const MAX_WAIT: Duration = Duration::from_secs(1);
const MAX_THREADS: usize = 1024;

/// The settings of a [`CheckpointServer`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ServingSettings {
    follows: bool,
    thread_count: Option<usize>,
}

impl ServingSettings {
    /// Sets whether the server switches to each new checkpoint in its directory. By default it does not.
    #[must_use]
    pub fn follow(self, follows: bool) -> Self {
        Self { follows, ..self }
    }

    /// Sets the number of threads over which readers are distributed. The default is one for each core.
    #[must_use]
    pub fn threads(self, thread_count: usize) -> Self {
        Self { thread_count: Some(thread_count), ..self }
    }
}

/// Serves the tables of a checkpoint to [readers](crate::JobBuilder::connect_reader) from background threads, until it
/// is dropped. Each call of a reader sees exactly one save, in all of its tables.
pub struct CheckpointServer {
    node: Arc<Node>,
    state: Arc<ServedState>,
    reader_cluster: Cluster,
    threads: Vec<JoinHandle<()>>,
}

impl CheckpointServer {
    /// Opens the newest checkpoint in `directory`, and listens with the address, secret and link options of `cluster`.
    ///
    /// # Errors
    /// Those of [`Checkpoint::table`] for any table, `Invalid` if there is no checkpoint or the number of threads is not
    /// in `1..=1024`, and `Io` if the address cannot be bound.
    pub fn bind(directory: impl AsRef<Path>, cluster: &Cluster, settings: ServingSettings) -> Result<Self> {
        let core_count = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let thread_count = settings.thread_count.unwrap_or(core_count.min(MAX_THREADS));
        ensure!(
            (1..=MAX_THREADS).contains(&thread_count),
            Invalid,
            "threads must be 1 to {MAX_THREADS}, got {thread_count}"
        );
        let state = Arc::new(ServedState::new(&Checkpoint::open(directory)?)?);

        // The server belongs to no job, even if the environment describes one.
        let mut cluster = Cluster { shards: 1, launch: None, ..cluster.clone() };
        if !matches!(cluster.discovery, Discovery::Server(_)) {
            cluster.discovery = Discovery::Standalone;
        }
        let pending_node = PendingNode::new(&cluster, Role::Server, None)?;
        let reader_cluster = Cluster {
            role: Role::Reader,
            secret: Some(pending_node.secret().clone()),
            ..cluster.with_server(pending_node.address())
        };
        let mut server = Self { node: pending_node.join(Mode::default())?, state, reader_cluster, threads: Vec::new() };

        let mut queues = Vec::new();
        for _ in 0..thread_count {
            let (waiter, (sender, receiver)) = (Waiter::new()?, mpsc::channel());
            queues.push(ReaderQueue { sender, waker: waiter.waker(), link_counter: Arc::new(()) });
            server.spawn_task("embersync-serve", move |node, state| serve_readers(node, state, waiter, &receiver))?;
        }
        let waiter = Waiter::new()?;
        server.spawn_task("embersync-accept", move |node, state| accept_readers(node, state, waiter, &queues))?;
        if settings.follows {
            server.spawn_task("embersync-follow", follow_directory)?;
        }
        Ok(server)
    }

    /// Runs `task` on a new thread called `name`. A panic stops the server.
    fn spawn_task(&mut self, name: &str, task: impl FnOnce(&Node, &ServedState) + Send + 'static) -> Result<()> {
        let (node, state) = (Arc::clone(&self.node), Arc::clone(&self.state));
        self.threads.push(spawn_thread(name, move || {
            if catch_unwind(AssertUnwindSafe(|| task(&node, &state))).is_err() {
                node.fail(error!(PeerLost, "a thread of the checkpoint server panicked"));
            }
        })?);
        Ok(())
    }

    /// The `HOST:PORT` that readers connect to, with the port that the operating system assigned.
    pub fn address(&self) -> &str {
        self.node.identity().address.as_str()
    }

    /// Returns the settings with which a reader connects to this server, including its secret.
    pub fn cluster(&self) -> Cluster {
        self.reader_cluster.clone()
    }

    /// Returns a handle through which any thread can read the server's metrics.
    pub fn monitor(&self) -> Monitor {
        // The handle must not keep the checkpoint open after the server has stopped.
        let (monitor, state) = (Monitor::new(), Arc::downgrade(&self.state));
        monitor.set_source(move || state.upgrade().map_or_default(|state| state.read_status()));
        monitor
    }

    /// Blocks until the server fails, and returns the cause.
    pub fn wait(mut self) -> Result<()> {
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        self.node.check_failure()
    }
}

impl fmt::Debug for CheckpointServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckpointServer").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Drop for CheckpointServer {
    fn drop(&mut self) {
        self.node.fail(error!(Closed, "the checkpoint server has stopped"));
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// A reader's link, and its clone of its thread's `link_counter`.
type CountedLink = (Connection, Arc<()>);

/// Passes new readers to one serving thread.
struct ReaderQueue {
    sender: mpsc::Sender<CountedLink>,
    waker: Waker,
    /// Its reference count is one more than the number of the thread's readers.
    link_counter: Arc<()>,
}

/// Assigns each new reader to the thread that has the fewest, and answers queries.
fn accept_readers(node: &Node, state: &ServedState, mut waiter: Waiter, queues: &[ReaderQueue]) {
    let (_subscription, mut queries) = (node.subscribe(waiter.waker()), Queries::default());
    while node.check_failure().is_ok() {
        let accept_link =
            || node.accept_with_greeting(Greeting::ROWS).or_else(|| node.accept_with_greeting(Greeting::LEASES));
        while let Some((greeting, mut link)) = accept_link() {
            match queues.iter().min_by_key(|queue| Arc::strong_count(&queue.link_counter)) {
                Some(queue) if greeting.role == Role::Reader => {
                    // This fails only if the server is stopping.
                    let _ = queue.sender.send((link, Arc::clone(&queue.link_counter)));
                    queue.waker.wake();
                }
                _ => link.close(&error!(Denied, "this server serves a checkpoint: connect as a reader")),
            }
        }
        queries.accept_links(node, 1, || state.read_status());
        queries.send_replies();
        waiter.wait(queries.links(), MAX_WAIT);
    }
    queues.iter().for_each(|queue| queue.waker.wake());
}

/// Serves the readers that arrive through `new_links`, until the server stops.
fn serve_readers(node: &Node, state: &ServedState, mut waiter: Waiter, new_links: &mpsc::Receiver<CountedLink>) {
    let (mut readers, mut row_buffer) = (Vec::<(CountedLink, ReaderSession)>::new(), Vec::new());
    loop {
        if let Err(cause) = node.check_failure() {
            return readers.iter_mut().for_each(|((link, _), _)| link.close(&cause));
        }
        readers.extend(new_links.try_iter().map(|link| (link, ReaderSession::new())));
        let mut has_progress = false;
        readers.retain_mut(|((link, _), session)| {
            let result = session.poll_link(link, state, &mut row_buffer);
            result
                .map(|has_link_progress| has_progress |= has_link_progress)
                .inspect_err(|cause| link.close(cause))
                .is_ok()
        });
        // Even a wait of zero polls the sockets, without which a link that had no data is not read again.
        waiter.wait(readers.iter().map(|((link, _), _)| link), if has_progress { Duration::ZERO } else { MAX_WAIT });
    }
}

/// Switches to each new checkpoint. One that cannot be opened is logged once and tried again.
fn follow_directory(node: &Node, state: &ServedState) {
    let mut previous_error = None;
    while node.check_failure().is_ok() {
        let error = state.refresh().err();
        if let Some(cause) = error.as_ref().filter(|&cause| previous_error.as_ref() != Some(cause)) {
            tracing::warn!("still serving the previous checkpoint: {cause}");
        }
        thread::sleep(if error.is_some() { 5 * FOLLOW_INTERVAL } else { FOLLOW_INTERVAL });
        previous_error = error;
    }
}
