//! The guards through which the loader, a prefetcher and the trainer access a batch.

use core::fmt;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use super::Channel;
use super::ring::{RingEntry, State};
use crate::lock::{DefaultLock, Lock};

// SAFETY: a batch is accessed only through a `BatchGuard`, and has at most one at a time, as in a mutex.
unsafe impl<T: Send> Sync for RingEntry<T> {}

/// Exclusive access to a batch. The loader or the trainer creates one under its lock, for an entry in a state that it
/// owns, and records that, so that it creates no second guard and keeps the entry until the guard is dropped.
pub(super) struct BatchGuard<'c, T> {
    entry: &'c RingEntry<T>,
    step: u64,
    epoch: u64,
    access: PhantomData<&'c mut T>,
}

impl<'c, T> BatchGuard<'c, T> {
    pub(super) fn new(entry: &'c RingEntry<T>, step: u64, epoch: u64) -> Self {
        Self { entry, step, epoch, access: PhantomData }
    }
}

macro_rules! define_batch_guard {
    ($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        pub struct $name<'c, T, L: Lock = DefaultLock> {
            pub(super) channel: &'c Channel<'c, T, L>,
            pub(super) guard: BatchGuard<'c, T>,
            $(pub(super) $field: $type),*
        }

        impl<T, L: Lock> $name<'_, T, L> {
            /// The batch's data step, from 0.
            pub fn step(&self) -> u64 {
                self.guard.step
            }

            /// The batch's epoch, from 0.
            pub fn epoch(&self) -> u64 {
                self.guard.epoch
            }
        }

        impl<T, L: Lock> fmt::Debug for $name<'_, T, L> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut output = f.debug_struct(stringify!($name));
                output.field("step", &self.step()).field("epoch", &self.epoch()).finish_non_exhaustive()
            }
        }

        impl<T, L: Lock> Deref for $name<'_, T, L> {
            type Target = T;

            fn deref(&self) -> &T {
                // SAFETY: the guard has exclusive access to the batch.
                unsafe { &*self.guard.entry.batch.get() }
            }
        }

        impl<T, L: Lock> DerefMut for $name<'_, T, L> {
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: the guard has exclusive access to the batch, and is mutably borrowed.
                unsafe { &mut *self.guard.entry.batch.get() }
            }
        }
    };
}

define_batch_guard! {
    /// The loader's access to a batch, which still has its previous contents. Dropping it cancels the reservation.
    #[must_use = "a batch reaches the trainer only through `offer`"]
    Reserved { is_filled: bool }
}

define_batch_guard! {
    /// A prefetcher's access to an offered batch. The trainer cannot begin the batch until this is dropped.
    Preview {}
}

define_batch_guard! {
    /// The trainer's access to a batch. Dropping it returns the batch to the loader.
    Batch {}
}

impl<T, L: Lock> Reserved<'_, T, L> {
    /// Queues the batch for the trainer. It is discarded if its epoch ended after it was reserved.
    pub fn offer(mut self) {
        self.is_filled = true;
    }
}

impl<T, L: Lock> Drop for Reserved<'_, T, L> {
    fn drop(&mut self) {
        self.channel.end_reservation(self.is_filled.then_some(self.guard.epoch));
    }
}

impl<T, L: Lock> Drop for Preview<'_, T, L> {
    fn drop(&mut self) {
        self.channel.end_preview();
    }
}

impl<T, L: Lock> Drop for Batch<'_, T, L> {
    fn drop(&mut self) {
        self.guard.entry.set_state(State::Free);
        self.channel.waiters.wake();
    }
}
