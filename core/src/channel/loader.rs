//! The loader's operations: reserving batches, ending epochs, and pausing between epochs.

use core::task::{Context, Poll};

use super::guards::{BatchGuard, Reserved};
use super::ring::{Cursor, State};
use super::{Channel, is_after_epoch};
use crate::lock::Lock;
use crate::lock::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{Result, ensure};

#[derive(Default)]
pub(super) struct LoaderState {
    next: Cursor,
    is_reserved: bool,
    epoch: u64,
    steps_in_epoch: u64,
    steps_per_epoch: u64,
    is_paused: bool,
    is_wake_forced: bool,
    /// Whether the last epoch reached `steps_per_epoch` or was skipped, and no batch was offered since.
    has_ended_implicitly: bool,
}

impl<T, L: Lock> Channel<'_, T, L> {
    /// The number of batches that were offered.
    pub fn data_step(&self) -> u64 {
        L::with(&self.loader.0, |state| state.next.step)
    }

    /// The number of batches after which an epoch ends automatically.
    pub fn steps_per_epoch(&self) -> u64 {
        L::with(&self.loader.0, |state| state.steps_per_epoch)
    }

    /// Sets the length of epochs to `steps`. The loader's current epoch ends now if it already has that many.
    ///
    /// # Errors
    /// `Invalid` if `steps` is 0.
    pub fn set_steps_per_epoch(&self, steps: u64) -> Result<()> {
        ensure!(
            steps > 0,
            Invalid("steps_per_epoch must be positive"),
            "channel '{}': steps_per_epoch is 0, but an epoch needs at least one step",
            self.name
        );
        self.update_loader(|state| {
            state.steps_per_epoch = steps;
            self.end_epoch_if_full(state);
        });
        Ok(())
    }

    /// Reserves the next batch for filling. It is pending while the channel is full, the trainer has not requested the
    /// epoch, or another batch is reserved.
    ///
    /// # Errors
    /// `Closed` after [`finish`](Self::finish), and the first cause if the channel is closed or has failed.
    pub fn try_reserve(&self) -> Result<Poll<Reserved<'_, T, L>>> {
        self.check()?;
        L::with(&self.loader.0, |state| {
            if self.is_finished.load(Relaxed) {
                return Err(self.build_exhausted_error());
            }
            if state.is_paused
                && (state.is_wake_forced || is_after_epoch(self.epochs_requested.load(Acquire), state.epoch))
            {
                (state.is_paused, state.is_wake_forced) = (false, false);
            }
            let entry = self.ring.entry(state.next);
            // The next entry holds the batch that was offered `depth` steps ago.
            let oldest = self.ring.entry(self.ring.advance(state.next, 1));
            if state.is_paused || state.is_reserved || oldest.has_state(State::Offered) || !entry.has_state(State::Free)
            {
                return Ok(Poll::Pending);
            }
            state.is_reserved = true;
            let guard = BatchGuard::new(entry, state.next.step, state.epoch);
            Ok(Poll::Ready(Reserved { channel: self, guard, is_filled: false }))
        })
    }

    /// Like [`try_reserve`](Self::try_reserve), and registers the waker of `context` if it is pending.
    pub fn poll_reserve(&self, context: &mut Context<'_>) -> Poll<Result<Reserved<'_, T, L>>> {
        self.poll_with_waker(context, || self.try_reserve())
    }

    /// Ends the loader's epoch. It does nothing if the epoch of the last batch has just reached `steps_per_epoch` or
    /// was skipped, so a loader may call it after every pass over its data.
    pub fn end_epoch(&self) {
        self.update_loader(|state| {
            if !core::mem::take(&mut state.has_ended_implicitly) {
                self.start_next_epoch(state);
            }
        });
    }

    /// Ends the input. The trainer receives the offered batches and the end of their epoch, and then `Closed`.
    pub fn finish(&self) {
        self.update_loader(|state| {
            if state.steps_in_epoch > 0 || state.epoch == 0 {
                self.start_next_epoch(state);
            }
            self.is_finished.store(true, Release);
        });
    }

    /// Lets the loader start one epoch that the trainer has not requested: now if it is paused, or else at its next
    /// pause.
    pub fn force_wake(&self) {
        self.update_loader(|state| state.is_wake_forced = true);
    }

    /// Offers the reserved batch if it was filled for the current epoch.
    pub(super) fn end_reservation(&self, filled_for_epoch: Option<u64>) {
        self.update_loader(|state| {
            state.is_reserved = false;
            if filled_for_epoch == Some(state.epoch) && !self.is_finished.load(Relaxed) {
                self.ring.entry(state.next).offer(state.epoch);
                state.next = self.ring.advance(state.next, 1);
                state.steps_in_epoch += 1;
                state.has_ended_implicitly = false;
                self.end_epoch_if_full(state);
            }
        });
    }

    /// Ends `epoch` for the loader, unless it has already ended.
    pub(super) fn stop_loading(&self, epoch: u64) {
        self.update_loader(|state| {
            while state.epoch <= epoch {
                self.start_next_epoch(state);
                state.has_ended_implicitly = true;
            }
        });
    }

    fn end_epoch_if_full(&self, state: &mut LoaderState) {
        if state.steps_in_epoch >= state.steps_per_epoch {
            self.start_next_epoch(state);
            state.has_ended_implicitly = true;
        }
    }

    fn start_next_epoch(&self, state: &mut LoaderState) {
        (state.epoch, state.steps_in_epoch, state.is_paused) = (state.epoch + 1, 0, true);
        self.epochs_ended.store(state.epoch as usize, Release);
    }

    fn update_loader(&self, update: impl FnOnce(&mut LoaderState)) {
        L::with(&self.loader.0, update);
        self.waiters.wake_after_lock();
    }
}
