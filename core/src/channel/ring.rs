//! The ring of a channel's batches, and the state of each.

use core::cell::UnsafeCell;

use crate::Result;
use crate::lock::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::lock::atomic::{AtomicU8, AtomicUsize};
use crate::memory::{Buffer, Memory};

/// Each state has one owner, which alone may access the batch and change the state.
#[derive(Clone, Copy)]
pub(super) enum State {
    /// Owned by the loader.
    Free,
    /// Owned by the trainer's state, which may grant a preview.
    Offered,
    /// Owned by the trainer's guard.
    Begun,
}

#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
#[repr(C)]
pub(super) struct RingEntry<T> {
    state: AtomicU8,
    epoch: AtomicUsize,
    pub(super) batch: UnsafeCell<T>,
}

impl<T> RingEntry<T> {
    /// An acquire load, which pairs with [`set_state`](Self::set_state).
    pub(super) fn has_state(&self, state: State) -> bool {
        self.state.load(Acquire) == state as u8
    }

    pub(super) fn set_state(&self, state: State) {
        self.state.store(state as u8, Release);
    }

    pub(super) fn offer(&self, epoch: u64) {
        self.epoch.store(epoch as usize, Relaxed);
        self.set_state(State::Offered);
    }

    /// If the batch is offered, returns its epoch minus `epoch`.
    pub(super) fn get_epoch_offset(&self, epoch: u64) -> Option<isize> {
        self.has_state(State::Offered).then(|| self.epoch.load(Relaxed).wrapping_sub(epoch as usize) as isize)
    }
}

/// A data step and its index in the ring, stored together to avoid a division.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub(super) step: u64,
    index: usize,
}

/// The ring has `depth + 1` entries, including one for the batch that the trainer holds.
pub(super) struct Ring<'m, T>(Buffer<'m, RingEntry<T>>);

impl<'m, T> Ring<'m, T> {
    pub(super) fn new(memory: &mut Memory<'m>, depth: usize, mut create_batch: impl FnMut() -> T) -> Result<Self> {
        let mut entries = memory.buffer(depth + 1)?;
        for _ in 0..=depth {
            let state = AtomicU8::new(State::Free as u8);
            entries.push(RingEntry { state, epoch: AtomicUsize::new(0), batch: UnsafeCell::new(create_batch()) })?;
        }
        Ok(Self(entries))
    }

    pub(super) fn depth(&self) -> usize {
        self.0.len() - 1
    }

    pub(super) fn entry(&self, cursor: Cursor) -> &RingEntry<T> {
        &self.0[cursor.index]
    }

    /// Returns `cursor` advanced by `steps`, which is at most the depth.
    pub(super) fn advance(&self, cursor: Cursor, steps: usize) -> Cursor {
        let index = cursor.index + steps;
        Cursor { step: cursor.step + steps as u64, index: index.checked_sub(self.0.len()).unwrap_or(index) }
    }
}
