//! Adaptive waits between threads: a wait spins briefly, then yields, then sleeps.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{hint, thread};

use embersync_core::lock::Lock;
use spin::mutex::SpinMutex;

use crate::deadline::Deadline;
use crate::threads::lock_mutex;

/// The number of checks of the condition before the first yield. They take a few microseconds.
const SPIN_COUNT: u32 = 128;
/// Spinning is disabled after this many consecutive waits in which it did not succeed.
const MAX_SPIN_MISSES: u32 = 2;
/// While spinning is disabled, it is retried once in this many waits.
const SPIN_RETRY_INTERVAL: u32 = 64;
/// The time for which a thread yields before it sleeps: a few times the wakeup latency.
const MAX_YIELD_TIME: Duration = Duration::from_micros(100);
/// A yield that takes this long lost a whole time slice to busy threads, which a woken thread would have preempted.
/// The next waits then skip yielding, with exponential backoff from `MIN_YIELD_BACKOFF` to `MAX_YIELD_BACKOFF` waits.
const SLOW_YIELD_THRESHOLD: Duration = Duration::from_micros(500);
const MIN_YIELD_BACKOFF: u32 = 8;
const MAX_YIELD_BACKOFF: u32 = 4096;

/// An event count: it notifies waiting threads that shared state has changed.
///
/// A waiter reads the [`epoch`](Self::epoch), checks the shared state, and passes the epoch to
/// [`wait`](Self::wait), so no [`notify`](Self::notify) in between is lost. Where the state is
/// itself cheap to poll, [`wait_until`](Self::wait_until) and [`wake`](Self::wake) need no epoch.
#[derive(Default)]
pub(crate) struct Signal {
    epoch: AtomicU64,
    /// Written only while `mutex` is held.
    has_sleepers: AtomicBool,
    // The next three fields are heuristics, so a lost update is harmless.
    spin_misses: AtomicU32,
    /// The number of upcoming waits that skip yielding.
    skipped_yield_count: AtomicU32,
    /// The last backoff, decremented by each later wait whose first yield was fast.
    yield_backoff: AtomicU32,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Signal {
    /// The number of calls of [`notify`](Self::notify) so far.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    /// Increments the epoch, which ends every wait. It makes a system call only if a thread is sleeping.
    pub(crate) fn notify(&self) {
        self.epoch.fetch_add(1, SeqCst);
        self.wake();
    }

    /// Waits for a [`notify`](Self::notify) after `last_epoch`. Returns `false` if `timeout` elapsed first.
    pub(crate) fn wait(&self, last_epoch: u64, timeout: Duration) -> bool {
        self.wait_until(timeout, || self.epoch() != last_epoch)
    }

    /// Makes the threads in [`wait_until`](Self::wait_until) check their condition again.
    #[inline]
    pub(crate) fn wake(&self) {
        // Pairs with the fence in `sleep_until`: either that thread sees the caller's change, or this one
        // sees its flag.
        fence(SeqCst);
        if self.has_sleepers.load(Relaxed) {
            self.wake_sleepers();
        }
    }

    #[cold]
    fn wake_sleepers(&self) {
        let guard = lock_mutex(&self.mutex);
        self.has_sleepers.store(false, Relaxed);
        drop(guard);
        self.condvar.notify_all();
    }

    /// Waits until `is_ready`, which must not use this signal, returns `true`. Returns `false` if
    /// `timeout` elapsed first.
    #[inline]
    pub(crate) fn wait_until(&self, timeout: Duration, mut is_ready: impl FnMut() -> bool) -> bool {
        if is_ready() {
            return true;
        }
        self.spin_then_yield(timeout, &mut is_ready)
            .is_none_or(|start| self.sleep_until(&mut Deadline::new(start, timeout), &mut is_ready))
    }

    /// Spins, then yields. Returns `None` once `is_ready` returns `true`, and otherwise the start time for `timeout`.
    #[inline]
    pub(crate) fn spin_then_yield(&self, timeout: Duration, is_ready: &mut impl FnMut() -> bool) -> Option<Instant> {
        if !timeout.is_zero() && self.spin_until(is_ready) {
            return None;
        }
        let start = Instant::now();
        match self.skipped_yield_count.load(Relaxed) {
            0 if self.yield_until(start, timeout.min(MAX_YIELD_TIME), is_ready) => return None,
            0 => {}
            remaining => self.skipped_yield_count.store(remaining - 1, Relaxed),
        }
        Some(start)
    }

    #[inline]
    fn spin_until(&self, is_ready: &mut impl FnMut() -> bool) -> bool {
        let misses = self.spin_misses.load(Relaxed);
        let has_succeeded = (misses < MAX_SPIN_MISSES || misses.is_multiple_of(SPIN_RETRY_INTERVAL))
            && (0..SPIN_COUNT).any(|_| {
                hint::spin_loop();
                is_ready()
            });
        if !has_succeeded || misses > 0 {
            self.spin_misses.store(if has_succeeded { 0 } else { misses.wrapping_add(1) }, Relaxed);
        }
        has_succeeded
    }

    fn yield_until(&self, start: Instant, limit: Duration, is_ready: &mut dyn FnMut() -> bool) -> bool {
        let mut elapsed = Duration::ZERO;
        while elapsed < limit {
            thread::yield_now();
            let previous_elapsed = std::mem::replace(&mut elapsed, start.elapsed());
            let yield_backoff = self.yield_backoff.load(Relaxed);
            if elapsed - previous_elapsed >= SLOW_YIELD_THRESHOLD {
                let next_backoff = (4 * yield_backoff).clamp(MIN_YIELD_BACKOFF, MAX_YIELD_BACKOFF);
                self.yield_backoff.store(next_backoff, Relaxed);
                self.skipped_yield_count.store(next_backoff, Relaxed);
            } else if yield_backoff > 0 && previous_elapsed.is_zero() {
                self.yield_backoff.store(yield_backoff - 1, Relaxed);
            }
            if is_ready() {
                return true;
            }
        }
        false
    }

    fn sleep_until(&self, deadline: &mut Deadline, is_ready: &mut dyn FnMut() -> bool) -> bool {
        let mut guard = lock_mutex(&self.mutex);
        while !is_ready() {
            let Some(remaining) = deadline.poll_timeout() else { return false };
            self.has_sleepers.store(true, Relaxed);
            fence(SeqCst);
            if is_ready() {
                break;
            }
            guard = self.condvar.wait_timeout(guard, remaining).unwrap_or_else(PoisonError::into_inner).0;
        }
        true
    }
}

// A separate type: if `Signal` implemented `Wake`, that trait's `wake` would shadow `Signal::wake` on an `Arc`.
#[derive(Default)]
struct Notifier(Signal);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// Blocks threads on one of core's state machines, which report their changes through a [`Waker`].
pub(crate) struct Parker {
    notifier: Arc<Notifier>,
    waker: Waker,
}

impl Default for Parker {
    fn default() -> Self {
        let notifier = Arc::<Notifier>::default();
        Self { waker: Arc::clone(&notifier).into(), notifier }
    }
}

impl Parker {
    /// Calls `attempt` until it returns `Some` or `timeout` elapses. The waker is passed to `register` only before
    /// sleeping, so a short wait costs the notifying thread nothing.
    #[inline]
    pub(crate) fn block_on<R>(
        &self,
        timeout: Duration,
        register: impl Fn(&Waker),
        mut attempt: impl FnMut() -> Option<R>,
    ) -> Option<R> {
        let mut result = attempt();
        if result.is_some() {
            return result;
        }
        let signal = &self.notifier.0;
        let mut is_ready = || {
            result = attempt();
            result.is_some()
        };
        if let Some(start) = signal.spin_then_yield(timeout, &mut is_ready) {
            let mut deadline = Deadline::new(start, timeout);
            while deadline.poll_timeout().is_some() {
                let last_epoch = signal.epoch();
                register(&self.waker);
                if is_ready() {
                    break;
                }
                signal.sleep_until(&mut deadline, &mut || signal.epoch() != last_epoch);
                if is_ready() {
                    break;
                }
            }
        }
        result
    }
}

/// The operating system's mutex, for core's groups.
pub(crate) enum OsLock {}

impl Lock for OsLock {
    type Of<T> = Mutex<T>;

    fn new<T>(value: T) -> Mutex<T> {
        Mutex::new(value)
    }

    #[inline]
    fn with<T, R>(lock: &Mutex<T>, operation: impl FnOnce(&mut T) -> R) -> R {
        operation(&mut lock_mutex(lock))
    }
}

/// A spin lock that yields, for a channel's rarely contended endpoints. Unlocking it is a plain store.
#[derive(Debug)]
pub enum YieldLock {}

impl Lock for YieldLock {
    type Of<T> = SpinMutex<T, spin::Yield>;

    fn new<T>(value: T) -> Self::Of<T> {
        SpinMutex::new(value)
    }

    #[inline]
    fn with<T, R>(lock: &Self::Of<T>, operation: impl FnOnce(&mut T) -> R) -> R {
        operation(&mut lock.lock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wait_returns_on_its_timeout_or_on_an_earlier_notify() {
        let signal = Signal::default();
        let last_epoch = signal.epoch();
        let start = Instant::now();
        assert!(!signal.wait(last_epoch, Duration::from_millis(5)));
        assert!(start.elapsed() >= Duration::from_millis(5));
        signal.notify();
        assert!(signal.wait(last_epoch, Duration::ZERO));
    }

    #[test]
    fn no_notification_is_lost_with_more_threads_than_cores() {
        const THREAD_COUNT: u64 = 8;
        let signal = &Signal::default();
        thread::scope(|scope| {
            for first_epoch in 0..THREAD_COUNT {
                scope.spawn(move || {
                    for epoch in (first_epoch..8000).step_by(THREAD_COUNT as usize) {
                        assert!(signal.wait_until(Duration::from_secs(30), || signal.epoch() == epoch));
                        signal.notify();
                    }
                });
            }
        });
        assert_eq!(signal.epoch(), 8000);
    }
}
