//! The thread pool of a process. Its tasks borrow the caller's data, and the calling thread takes part in each.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::Result;
use crate::threads::{lock_mutex, spawn_thread};
use crate::wait::Signal;

/// The pool only waits for running threads of this process, so a wait that times out is repeated.
const WAIT_TIMEOUT: Duration = Duration::from_secs(3600);

/// A call that touches fewer floats finishes before another thread could start on it.
const MIN_PARALLEL_FLOATS: usize = 100_000;

/// A function of a thread's index and of the number of threads that run it.
type Task<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// A fixed set of threads that concurrent callers share. A call uses the threads that are idle when it starts, and
/// never waits for another call.
pub(crate) struct ThreadPool {
    shared: Arc<SharedState>,
    join_handles: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct SharedState {
    mailboxes: Vec<Mailbox>,
    /// Woken when a thread is assigned a task, and on shutdown.
    task_assigned: Signal,
    /// Woken when a thread finishes a task.
    task_finished: Signal,
    is_shutting_down: AtomicBool,
}

/// The state of one pool thread, aligned against false sharing.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    /// The address of the [`Batch`] that has acquired the thread, or 0 while the thread is idle.
    batch_address: AtomicUsize,
    has_assignment: AtomicBool,
    assignment: Mutex<Option<Assignment>>,
}

struct Assignment {
    batch: &'static Batch<'static>,
    thread_index: usize,
    thread_count: usize,
}

/// One call of [`ThreadPool::broadcast_task`], on its caller's stack.
struct Batch<'a> {
    task: &'a Task<'a>,
    /// The number of pool threads that have not finished `task`.
    pending_count: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl ThreadPool {
    /// Creates a pool that runs a task on up to `thread_count` threads, including the calling thread.
    pub(crate) fn new(thread_count: usize) -> Result<Arc<Self>> {
        let mailboxes = (1..thread_count).map(|_| Mailbox::default()).collect();
        let shared = Arc::new(SharedState { mailboxes, ..SharedState::default() });
        let mut pool = Self { shared, join_handles: Vec::new() };
        for index in 1..thread_count {
            let shared = Arc::clone(&pool.shared);
            let run_thread = move || shared.run_thread(&shared.mailboxes[index - 1]);
            pool.join_handles.push(spawn_thread(&format!("embersync-{index}"), run_thread)?);
        }
        Ok(Arc::new(pool))
    }

    /// Calls `visit` once for each index of `left` and `right`. The calls run in parallel if `float_count`, their total
    /// work, is large enough. Otherwise they run in order, starting at `first_index` and wrapping around.
    #[inline]
    pub(crate) fn visit_pairs<A: Send, B: Send>(
        &self,
        left: &mut [A],
        right: &mut [B],
        first_index: usize,
        float_count: usize,
        visit: &(impl Fn(&mut A, &mut B) + Sync),
    ) {
        let pair_count = left.len().min(right.len());
        if self.join_handles.is_empty() || float_count < MIN_PARALLEL_FLOATS {
            let indices = (first_index..pair_count).chain(0..first_index.min(pair_count));
            return indices.for_each(|index| visit(&mut left[index], &mut right[index]));
        }
        let (left, right) = (&SharedSlice(left.as_mut_ptr()), &SharedSlice(right.as_mut_ptr()));
        // SAFETY: `index` is in bounds of both slices, and is visited once.
        self.visit_indices(pair_count, &|index, _| unsafe { visit(&mut *left.0.add(index), &mut *right.0.add(index)) });
    }

    /// Calls `visit` once for each of `items`, in parallel. Its second argument is whether every item has a separate
    /// thread, in which case one call may wait for another.
    #[cfg(any(feature = "tcp", feature = "shm"))]
    pub(crate) fn visit_items<T: Send>(&self, items: &mut [T], visit: &(impl Fn(&mut T, bool) + Sync)) {
        let (item_count, items) = (items.len(), &SharedSlice(items.as_mut_ptr()));
        self.visit_indices(item_count, &|index, thread_count| {
            // SAFETY: `index` is in bounds, and is visited once.
            visit(unsafe { &mut *items.0.add(index) }, thread_count == item_count);
        });
    }

    /// Calls `visit` with each index below `index_count` and the number of threads. Unless callers contend for the
    /// pool, an index always runs on the same thread, whose CPU cache holds its data.
    fn visit_indices(&self, index_count: usize, visit: &(dyn Fn(usize, usize) + Sync)) {
        self.broadcast_task(index_count, &|thread_index, thread_count| {
            (thread_index..index_count).step_by(thread_count).for_each(|index| visit(index, thread_count));
        });
    }

    /// Runs `task` on the calling thread and on idle pool threads, at most `max_threads` in total. It returns when all
    /// have finished, and propagates a panic.
    fn broadcast_task(&self, max_threads: usize, task: &Task<'_>) {
        let shared = &*self.shared;
        let batch = Batch { task, pending_count: AtomicUsize::new(0), panic: Mutex::new(None) };
        let address = (&raw const batch).addr();
        let acquire_thread =
            |mailbox: &&Mailbox| mailbox.batch_address.compare_exchange(0, address, Acquire, Relaxed).is_ok();
        let thread_count =
            1 + shared.mailboxes.iter().filter(acquire_thread).take(max_threads.saturating_sub(1)).count();
        batch.pending_count.store(thread_count - 1, Relaxed);

        // SAFETY: a pool thread does not use `batch` after it decrements `pending_count`, and this function neither
        // returns nor unwinds before that count is 0.
        let static_batch = unsafe { std::mem::transmute::<&Batch<'_>, &'static Batch<'static>>(&batch) };
        let acquired = shared.mailboxes.iter().filter(|mailbox| mailbox.batch_address.load(Relaxed) == address);
        for (thread_index, mailbox) in (1..).zip(acquired) {
            *lock_mutex(&mailbox.assignment) = Some(Assignment { batch: static_batch, thread_index, thread_count });
            mailbox.has_assignment.store(true, Release);
        }
        shared.task_assigned.wake();
        batch.run_task(0, thread_count);
        while !shared.task_finished.wait_until(WAIT_TIMEOUT, || batch.pending_count.load(Acquire) == 0) {}
        if let Some(panic) = lock_mutex(&batch.panic).take() {
            resume_unwind(panic);
        }
    }
}

/// The start of a slice whose elements are borrowed by different threads.
struct SharedSlice<T>(*mut T);

// SAFETY: the elements are `Send`, and each is accessed by one thread.
unsafe impl<T: Send> Sync for SharedSlice<T> {}

impl Batch<'_> {
    fn run_task(&self, thread_index: usize, thread_count: usize) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.task)(thread_index, thread_count))) {
            *lock_mutex(&self.panic) = Some(panic);
        }
    }
}

impl SharedState {
    /// The body of the pool thread that owns `mailbox`.
    fn run_thread(&self, mailbox: &Mailbox) {
        while !self.is_shutting_down.load(Relaxed) {
            let is_ready = || mailbox.has_assignment.load(Acquire) || self.is_shutting_down.load(Relaxed);
            self.task_assigned.wait_until(WAIT_TIMEOUT, is_ready);
            if !mailbox.has_assignment.swap(false, Acquire) {
                continue;
            }
            let Some(Assignment { batch, thread_index, thread_count }) = lock_mutex(&mailbox.assignment).take() else {
                continue;
            };
            batch.run_task(thread_index, thread_count);
            // Released before the decrement, so that the caller's next call finds this thread idle.
            mailbox.batch_address.store(0, Release);
            batch.pending_count.fetch_sub(1, Release);
            self.task_finished.wake();
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_shutting_down.store(true, Relaxed);
        self.shared.task_assigned.wake();
        self.join_handles.drain(..).for_each(|handle| drop(handle.join()));
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn concurrent_callers_visit_every_pair_once_per_call() {
        const CALL_COUNT: usize = 100;
        let pool = ThreadPool::new(3).unwrap();
        thread::scope(|scope| {
            for pair_count in [1, 2, 7] {
                let pool = &pool;
                scope.spawn(move || {
                    let (mut sums, mut increments) = (vec![0; pair_count], Vec::from_iter(1..=pair_count));
                    for _ in 0..CALL_COUNT {
                        pool.visit_pairs(&mut sums, &mut increments, 0, usize::MAX, &|sum, increment| {
                            *sum += *increment
                        });
                    }
                    assert_eq!(sums, Vec::from_iter((1..=pair_count).map(|increment| increment * CALL_COUNT)));
                });
            }
        });
    }

    #[test]
    fn call_on_a_busy_pool_runs_on_the_calling_thread() {
        let (pool, barrier) = (ThreadPool::new(2).unwrap(), std::sync::Barrier::new(2));
        pool.broadcast_task(2, &|_, thread_count| {
            assert_eq!(thread_count, 2);
            pool.broadcast_task(2, &|thread_index, thread_count| assert_eq!((thread_index, thread_count), (0, 1)));
            barrier.wait();
        });
    }

    #[test]
    fn panic_on_a_pool_thread_reaches_the_caller_and_frees_the_thread() {
        let pool = ThreadPool::new(2).unwrap();
        let panic_on_pool_thread = |thread_index, _| {
            if thread_index == 1 {
                resume_unwind(Box::new("payload"));
            }
        };
        let panic = catch_unwind(AssertUnwindSafe(|| pool.broadcast_task(2, &panic_on_pool_thread))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"payload"));
        pool.broadcast_task(2, &|_, thread_count| assert_eq!(thread_count, 2));
    }
}
