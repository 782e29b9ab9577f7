//! The lock that channels and groups take as a type parameter, and their synchronization primitives.

use core::cell::RefCell;
use core::task::Waker;

use atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use atomic::{AtomicBool, fence};

use crate::{Error, Result};

// Only loads, stores and fences are used, because a Cortex-M0 has no other atomic operations.
#[cfg(not(loom))]
pub(crate) use core::{hint::spin_loop, sync::atomic};
#[cfg(loom)]
pub(crate) use loom::{hint::spin_loop, sync::atomic};

/// A lock implementation. A lock is held for a few instructions, and never while a batch or an array is borrowed, so a
/// critical section is suitable on targets without compare-and-swap.
pub trait Lock {
    /// A `T` that this lock protects.
    type Of<T>;

    /// Creates a lock that protects `value`.
    fn new<T>(value: T) -> Self::Of<T>;

    /// Runs `action` on the protected value with `lock` held. `action` may take another lock.
    fn with<T, R>(lock: &Self::Of<T>, action: impl FnOnce(&mut T) -> R) -> R;
}

/// A spin lock, for targets without an operating system. Do not use it from interrupt handlers.
#[cfg(target_has_atomic = "8")]
#[derive(Debug)]
pub enum Spin {}

#[cfg(target_has_atomic = "8")]
impl Lock for Spin {
    type Of<T> = spin::mutex::SpinMutex<T>;

    fn new<T>(value: T) -> Self::Of<T> {
        spin::mutex::SpinMutex::new(value)
    }

    #[inline]
    fn with<T, R>(lock: &Self::Of<T>, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut lock.lock())
    }
}

/// A `RefCell` instead of a lock, for tasks that share one thread. Types that use it are not `Sync`.
#[derive(Debug)]
pub enum SingleThread {}

impl Lock for SingleThread {
    type Of<T> = RefCell<T>;

    fn new<T>(value: T) -> Self::Of<T> {
        RefCell::new(value)
    }

    #[inline]
    fn with<T, R>(lock: &Self::Of<T>, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut lock.borrow_mut())
    }
}

/// `Spin` where the processor has compare-and-swap, and [`SingleThread`] elsewhere.
#[cfg(target_has_atomic = "8")]
pub type DefaultLock = Spin;
/// `Spin` where the processor has compare-and-swap, and [`SingleThread`] elsewhere.
#[cfg(not(target_has_atomic = "8"))]
pub type DefaultLock = SingleThread;

/// A value that is aligned and padded to a cache line.
#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
pub(crate) struct Padded<T>(pub(crate) T);

/// The tasks that wait for a change of some shared state.
pub(crate) struct Waiters<L: Lock> {
    /// Whether `wakers` is not empty. It is written only with the lock held.
    has_wakers: AtomicBool,
    wakers: L::Of<heapless::Vec<Waker, 4>>,
}

impl<L: Lock> Waiters<L> {
    pub(crate) fn new() -> Self {
        Self { has_wakers: AtomicBool::new(false), wakers: L::new(heapless::Vec::new()) }
    }

    /// Registers `waker` for the next change. The caller must check the state again afterwards, before blocking.
    pub(crate) fn register(&self, waker: &Waker) {
        let overflow = L::with(&self.wakers, |wakers| {
            self.has_wakers.store(true, Relaxed);
            let is_registered = wakers.iter().any(|other| other.will_wake(waker));
            if is_registered { None } else { wakers.push(waker.clone()).err() }
        });
        // Pairs with the fence in `wake`: either it sees the flag or the caller sees the change.
        fence(SeqCst);
        // If the list is full, the task is woken at once and polls again.
        overflow.into_iter().for_each(Waker::wake);
    }

    /// Wakes all registered tasks. Call it after every change of the state.
    #[inline]
    pub(crate) fn wake(&self) {
        fence(SeqCst);
        self.wake_after_lock();
    }

    /// [`wake`](Self::wake), for a change made under a lock that each waiter takes after it registers.
    #[inline]
    pub(crate) fn wake_after_lock(&self) {
        if self.has_wakers.load(Relaxed) {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&self) {
        let wakers = L::with(&self.wakers, |wakers| {
            self.has_wakers.store(false, Relaxed);
            core::mem::take(wakers)
        });
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// The first error that was recorded, with an atomic flag that is cheap to poll.
pub(crate) struct FirstError<L: Lock> {
    is_set: AtomicBool,
    cause: L::Of<Option<Error>>,
}

impl<L: Lock> FirstError<L> {
    pub(crate) fn new() -> Self {
        Self { is_set: AtomicBool::new(false), cause: L::new(None) }
    }

    /// Records `cause` unless there is an earlier one, and returns the first.
    pub(crate) fn set(&self, cause: Error) -> Error {
        L::with(&self.cause, |first| {
            self.is_set.store(true, Release);
            first.get_or_insert(cause).clone()
        })
    }

    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(Acquire)
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_set() { L::with(&self.cause, |cause| cause.clone()).map_or(Ok(()), Err) } else { Ok(()) }
    }
}
