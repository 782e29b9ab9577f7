//! The background I/O thread of a network, which runs the drivers of its links and listeners.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use embersync_core::time::Now;

use super::poller::{Poller, SocketInterest};
use super::wake_socket::WakeSocket;
use crate::Result;
use crate::threads::{lock_mutex, spawn_thread};

/// The timeout of [`Reactor::wait_for_woken_tasks`].
const TASK_SYNC_TIMEOUT: Duration = Duration::from_secs(5);

/// A task of the reactor. It must not own its `Network`, because dropping that joins the reactor's thread.
pub(super) trait ReactorTask: Send {
    /// Runs the task at time `now`. Returns the deadline for the next call, or `None` if the task has finished.
    fn drive(&mut self, now: Now) -> Option<Now>;

    /// Appends to `interests` the sockets whose events also cause a call of [`drive`](Self::drive).
    fn poll_interests(&self, interests: &mut Vec<SocketInterest>);
}

/// Wakes the reactor to run one task before its `deadline`.
pub(super) struct TaskWaker {
    is_woken: AtomicBool,
    wake_socket: Arc<WakeSocket>,
}

impl TaskWaker {
    pub(super) fn wake_task(&self) {
        self.is_woken.store(true, SeqCst);
        self.wake_socket.wake();
    }
}

impl std::task::Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_task();
    }
}

struct TaskEntry {
    task: Box<dyn ReactorTask>,
    waker: Arc<TaskWaker>,
    deadline: Now,
    interests: Vec<SocketInterest>,
}

/// The requests from other threads that the reactor has not processed yet.
#[derive(Default)]
struct CommandQueue {
    new_tasks: Vec<TaskEntry>,
    /// Each is dropped after the tasks that were woken before it was queued have run.
    completions: Vec<mpsc::Sender<()>>,
    should_stop: bool,
}

/// The state that the reactor's thread shares with other threads.
pub(super) struct Reactor {
    wake_socket: Arc<WakeSocket>,
    commands: Mutex<CommandQueue>,
    /// The waiters that are sleeping on this network's links. They are interrupted after each iteration, because a task
    /// may have read their data, replaced their sockets or closed their links.
    sleeping_waiters: Mutex<Vec<Arc<WakeSocket>>>,
}

impl Reactor {
    /// Adds the task that `create_task` builds from the task's waker, and returns that waker.
    pub(super) fn add_task<T: ReactorTask + 'static>(
        &self,
        create_task: impl FnOnce(&Arc<TaskWaker>) -> T,
    ) -> Arc<TaskWaker> {
        let waker = Arc::new(TaskWaker { is_woken: AtomicBool::new(false), wake_socket: self.wake_socket.clone() });
        let task = Box::new(create_task(&waker));
        let entry = TaskEntry { task, waker: waker.clone(), deadline: Now::ZERO, interests: Vec::new() };
        lock_mutex(&self.commands).new_tasks.push(entry);
        self.wake_socket.wake();
        waker
    }

    /// Blocks until every task that has been woken so far has run.
    pub(super) fn wait_for_woken_tasks(&self) {
        let (sender, receiver) = mpsc::channel();
        lock_mutex(&self.commands).completions.push(sender);
        self.wake_socket.wake();
        let _ = receiver.recv_timeout(TASK_SYNC_TIMEOUT);
    }

    pub(super) fn register_waiter(&self, wake_socket: &Arc<WakeSocket>) {
        lock_mutex(&self.sleeping_waiters).push(wake_socket.clone());
    }

    pub(super) fn unregister_waiter(&self, wake_socket: &Arc<WakeSocket>) {
        lock_mutex(&self.sleeping_waiters).retain(|waiter| !Arc::ptr_eq(waiter, wake_socket));
    }

    fn run_event_loop(&self) {
        let (start, mut poller, mut tasks, mut should_stop) = (Instant::now(), Poller::default(), Vec::new(), false);
        // With the wall clock as the origin, the heartbeats of all processes coincide and wake a server only once.
        let origin = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let read_clock = || origin + start.elapsed();
        let mut waiters = Vec::new();
        loop {
            let mut commands = std::mem::take(&mut *lock_mutex(&self.commands));
            tasks.append(&mut commands.new_tasks);
            should_stop |= commands.should_stop;
            let now = read_clock();
            tasks.retain_mut(|entry| entry.drive_if_ready(now));
            // Copied, so that the mutex is not held during the socket writes.
            waiters.extend_from_slice(&lock_mutex(&self.sleeping_waiters));
            waiters.drain(..).for_each(|waiter| waiter.interrupt_poll());
            drop(commands);

            let wake_interest = self.wake_socket.begin_sleep();
            if self.wake_socket.take_wakeup() {
                self.wake_socket.end_sleep(false);
                // The sockets are still polled, so that frequent wakeups cannot starve their tasks.
                Self::poll_tasks(&mut poller, &mut tasks, wake_interest, Duration::ZERO);
            } else if should_stop && tasks.is_empty() {
                return;
            } else {
                let deadline = tasks.iter().map(|entry| entry.deadline).min().unwrap_or(Now::MAX);
                let timeout = deadline.saturating_sub(read_clock());
                self.wake_socket.end_sleep(Self::poll_tasks(&mut poller, &mut tasks, wake_interest, timeout));
                self.wake_socket.take_wakeup();
            }
        }
    }

    /// Polls for at most `timeout`, and expires the deadline of each task that has a socket event. Returns whether
    /// `wake_interest` has an event.
    fn poll_tasks(
        poller: &mut Poller,
        tasks: &mut [TaskEntry],
        wake_interest: &SocketInterest,
        timeout: Duration,
    ) -> bool {
        let interests = tasks.iter().flat_map(|entry| &entry.interests).chain([wake_interest]);
        let mut has_event = poller.poll_sockets(interests, timeout);
        for entry in tasks {
            if has_event.split_off(..entry.interests.len()).is_some_and(|task_events| task_events.contains(&true)) {
                entry.deadline = Now::ZERO;
            }
        }
        has_event == [true]
    }
}

impl TaskEntry {
    /// Runs the task if it was woken or its deadline has passed. Returns `false` if it has finished.
    fn drive_if_ready(&mut self, now: Now) -> bool {
        if !self.waker.is_woken.swap(false, SeqCst) && now < self.deadline {
            return true;
        }
        let Some(deadline) = self.task.drive(now) else { return false };
        self.deadline = deadline;
        self.interests.clear();
        self.task.poll_interests(&mut self.interests);
        true
    }
}

/// Owns the reactor's thread. Dropping it blocks until all tasks have finished.
pub(super) struct ReactorThread {
    reactor: Arc<Reactor>,
    join_handle: Option<JoinHandle<()>>,
}

impl ReactorThread {
    pub(super) fn spawn() -> Result<Self> {
        let (commands, sleeping_waiters) = Default::default();
        let reactor = Arc::new(Reactor { wake_socket: WakeSocket::new()?, commands, sleeping_waiters });
        let shared = reactor.clone();
        Ok(Self { reactor, join_handle: Some(spawn_thread("embersync-links", move || shared.run_event_loop())?) })
    }
}

impl std::ops::Deref for ReactorThread {
    type Target = Arc<Reactor>;

    fn deref(&self) -> &Arc<Reactor> {
        &self.reactor
    }
}

impl Drop for ReactorThread {
    fn drop(&mut self) {
        lock_mutex(&self.reactor.commands).should_stop = true;
        self.reactor.wake_socket.wake();
        let _ = self.join_handle.take().map(JoinHandle::join);
    }
}
