//! The trainer's operations: beginning batches, skipping epochs, and previewing batches.

use core::ops::Range;
use core::task::{Context, Poll};

use super::guards::{Batch, BatchGuard, Preview};
use super::ring::{Cursor, State};
use super::{Channel, is_after_epoch};
use crate::Result;
use crate::lock::Lock;
use crate::lock::atomic::Ordering::{Acquire, Release};

#[derive(Default)]
pub(super) struct TrainerState {
    next: Cursor,
    epoch: u64,
    epochs_requested: u64,
    previewed_step: Option<u64>,
}

impl<T, L: Lock> Channel<'_, T, L> {
    /// The number of batches that were begun or skipped, which is the data step of the next one.
    pub fn graph_step(&self) -> u64 {
        L::with(&self.trainer.0, |state| state.next.step)
    }

    /// Returns the next batch, or `None` once at the end of each epoch. The call after that requests the next epoch,
    /// which resumes the loader.
    ///
    /// # Errors
    /// `Closed` once the loader has finished and no batch is left, and the first cause if the channel is closed or has
    /// failed.
    pub fn try_begin(&self) -> Result<Poll<Option<Batch<'_, T, L>>>> {
        self.check()?;
        // Loaded before the batch's state, so that every batch offered before either store is visible.
        let is_finished = self.is_finished.load(Acquire);
        let epochs_ended = self.epochs_ended.load(Acquire);
        let (result, has_changed) = L::with(&self.trainer.0, |state| {
            let before = (state.next.step, state.epochs_requested);
            if state.epochs_requested <= state.epoch {
                state.epochs_requested = state.epoch + 1;
                self.epochs_requested.store(state.epochs_requested as usize, Release);
            }
            let result = match self.discard_skipped(state) {
                Some(..=0) if state.previewed_step == Some(state.next.step) => Ok(Poll::Pending),
                Some(0) => Ok(Poll::Ready(Some(self.begin_next_batch(state)))),
                None if !is_after_epoch(epochs_ended, state.epoch) => {
                    if is_finished {
                        Err(self.build_exhausted_error())
                    } else {
                        Ok(Poll::Pending)
                    }
                }
                _ => {
                    state.epoch += 1;
                    Ok(Poll::Ready(None))
                }
            };
            (result, before != (state.next.step, state.epochs_requested))
        });
        if has_changed {
            self.waiters.wake_after_lock();
        }
        result
    }

    /// Like [`try_begin`](Self::try_begin), and registers the waker of `context` if it is pending.
    pub fn poll_begin(&self, context: &mut Context<'_>) -> Poll<Result<Option<Batch<'_, T, L>>>> {
        self.poll_with_waker(context, || self.try_begin())
    }

    /// Ends the trainer's epoch early. Its offered batches are discarded, and the loader's next batch belongs to the
    /// next epoch. Between epochs it does nothing.
    pub fn skip_epoch(&self) {
        let skipped_epoch = L::with(&self.trainer.0, |state| {
            (state.epochs_requested > state.epoch).then(|| {
                state.epoch += 1;
                state.epoch - 1
            })
        });
        if let Some(epoch) = skipped_epoch {
            self.stop_loading(epoch);
            L::with(&self.trainer.0, |state| self.discard_skipped(state));
            self.waiters.wake_after_lock();
        }
    }

    /// The data steps that are offered and not yet begun. It is empty until the trainer's first request, so that an
    /// unread channel pins no slots of a cache.
    pub fn upcoming(&self) -> Range<u64> {
        let (first, has_requested) = L::with(&self.trainer.0, |state| (state.next.step, state.epochs_requested > 0));
        first..if has_requested { self.data_step() } else { first }
    }

    /// Returns the batch of data step `step` before the trainer begins it, or `None` if it was begun or skipped. It is
    /// pending until the step is [`upcoming`](Self::upcoming), and while another preview exists.
    ///
    /// # Errors
    /// As for [`try_begin`](Self::try_begin).
    pub fn try_preview(&self, step: u64) -> Result<Poll<Option<Preview<'_, T, L>>>> {
        self.check()?;
        let is_finished = self.is_finished.load(Acquire);
        L::with(&self.trainer.0, |state| {
            let Some(distance) = step.checked_sub(state.next.step) else { return Ok(Poll::Ready(None)) };
            let entry = (distance < self.depth() as u64)
                .then(|| self.ring.entry(self.ring.advance(state.next, distance as usize)));
            match entry.and_then(|entry| Some((entry, entry.get_epoch_offset(state.epoch)?))) {
                None if is_finished => Err(self.build_exhausted_error()),
                Some((_, ..0)) => Ok(Poll::Ready(None)),
                Some((entry, epoch_offset)) if state.previewed_step.is_none() && state.epochs_requested > 0 => {
                    state.previewed_step = Some(step);
                    let guard = BatchGuard::new(entry, step, state.epoch + epoch_offset as u64);
                    Ok(Poll::Ready(Some(Preview { channel: self, guard })))
                }
                _ => Ok(Poll::Pending),
            }
        })
    }

    /// Like [`try_preview`](Self::try_preview), and registers the waker of `context` if it is pending.
    pub fn poll_preview(&self, context: &mut Context<'_>, step: u64) -> Poll<Result<Option<Preview<'_, T, L>>>> {
        self.poll_with_waker(context, || self.try_preview(step))
    }

    pub(super) fn end_preview(&self) {
        L::with(&self.trainer.0, |state| state.previewed_step = None);
        self.waiters.wake_after_lock();
    }

    fn begin_next_batch(&self, state: &mut TrainerState) -> Batch<'_, T, L> {
        let entry = self.ring.entry(state.next);
        entry.set_state(State::Begun);
        let guard = BatchGuard::new(entry, state.next.step, state.epoch);
        state.next = self.ring.advance(state.next, 1);
        Batch { channel: self, guard }
    }

    /// Frees the batches of skipped epochs, stopping at one that is previewed. Returns the next batch's epoch minus the
    /// trainer's, if there is a next batch.
    fn discard_skipped(&self, state: &mut TrainerState) -> Option<isize> {
        loop {
            let entry = self.ring.entry(state.next);
            match entry.get_epoch_offset(state.epoch) {
                Some(..0) if state.previewed_step != Some(state.next.step) => entry.set_state(State::Free),
                epoch_offset => return epoch_offset,
            }
            state.next = self.ring.advance(state.next, 1);
        }
    }
}
