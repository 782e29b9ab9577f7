//! A named, bounded queue of reusable batches, from a loader to a trainer.
//!
//! The batches are stored in a ring and reused. The loader reserves the next one, fills it and offers it; a prefetcher
//! may preview it; the trainer begins it, and returns it to the loader by dropping it. The loader and the trainer have
//! separate locks, and synchronize through each batch's atomic state.
//!
//! ```
//! use core::{mem::MaybeUninit, task::Poll};
//! use embersync_core::{channel::Channel, memory::Memory};
//!
//! let mut bytes = [MaybeUninit::uninit(); 512];
//! let channel: Channel<[u64; 2]> = Channel::new(&mut Memory::lent(&mut bytes), "train", 2, 100, || [0; 2])?;
//! if let Poll::Ready(mut batch) = channel.try_reserve()? {
//!     *batch = [7, 9];
//!     batch.offer();
//! }
//! assert!(matches!(channel.try_begin()?, Poll::Ready(Some(batch)) if *batch == [7, 9]));
//! # Ok::<(), embersync_core::Error>(())
//! ```

#[allow(unsafe_code)]
mod guards;
mod loader;
mod ring;
mod trainer;

pub use guards::{Batch, Preview, Reserved};

use core::task::{Context, Poll, Waker};

use crate::debug::impl_debug;
use crate::lock::atomic::{AtomicBool, AtomicUsize};
use crate::lock::{DefaultLock, FirstError, Lock, Padded, Waiters};
use crate::memory::{Memory, bytes_for};
use crate::{Error, Name, Result, ensure, error};

/// The maximum depth of a channel.
pub const MAX_DEPTH: usize = 1 << 16;

/// A queue of batches of type `T`. No call blocks: the `try_` methods return [`Poll::Pending`], and the `poll_` methods
/// also register the task's waker.
///
/// Batches are numbered from 0 by their data step, across epochs.
pub struct Channel<'m, T, L: Lock = DefaultLock> {
    name: Name,
    ring: ring::Ring<'m, T>,
    loader: Padded<L::Of<loader::LoaderState>>,
    trainer: Padded<L::Of<trainer::TrainerState>>,
    /// The number of epochs that the loader has ended.
    epochs_ended: AtomicUsize,
    /// The number of epochs that the trainer has requested.
    epochs_requested: AtomicUsize,
    is_finished: AtomicBool,
    failure: FirstError<L>,
    waiters: Waiters<L>,
}

impl_debug!([T, L: Lock] Channel<'_, T, L> { name });

impl<'m, T, L: Lock> Channel<'m, T, L> {
    /// Creates the channel `name` in `memory`, whose loader runs up to `depth` batches ahead. `create_batch` is called
    /// `depth + 1` times. If the length of an epoch is unknown, pass `u64::MAX` as `steps_per_epoch` and call
    /// [`end_epoch`](Self::end_epoch).
    ///
    /// # Errors
    /// `Invalid` if `name`, `depth` or `steps_per_epoch` is out of range, and `Full` if `memory` is too small.
    pub fn new(
        memory: &mut Memory<'m>,
        name: &str,
        depth: usize,
        steps_per_epoch: u64,
        create_batch: impl FnMut() -> T,
    ) -> Result<Self> {
        let name = Name::new(name)?;
        ensure!(
            (1..=MAX_DEPTH).contains(&depth),
            Invalid("depth is out of range"),
            "channel '{name}': depth {depth} is not in 1..={MAX_DEPTH}"
        );
        let channel = Self {
            name,
            ring: ring::Ring::new(memory, depth, create_batch)?,
            loader: Padded(L::new(loader::LoaderState::default())),
            trainer: Padded(L::new(trainer::TrainerState::default())),
            epochs_ended: AtomicUsize::new(0),
            epochs_requested: AtomicUsize::new(0),
            is_finished: AtomicBool::new(false),
            failure: FirstError::new(),
            waiters: Waiters::new(),
        };
        channel.set_steps_per_epoch(steps_per_epoch)?;
        Ok(channel)
    }

    /// The caller-provided bytes that [`new`](Self::new) needs for `depth`.
    pub const fn bytes_needed(depth: usize) -> usize {
        bytes_for::<ring::RingEntry<T>>(depth.saturating_add(1))
    }

    /// The channel's name, which its errors include.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The maximum number of batches that are offered and not yet begun.
    pub fn depth(&self) -> usize {
        self.ring.depth()
    }

    /// Closes the channel immediately and permanently. Every later `try_` and `poll_` call returns `Closed`.
    pub fn close(&self) {
        self.fail(error!(Closed("the channel was closed"), "channel '{}' was closed", self.name));
    }

    /// Like [`close`](Self::close), with `cause` as the error. Only the first cause is kept.
    pub fn fail(&self, cause: Error) {
        self.failure.set(cause);
        self.waiters.wake();
    }

    /// Returns the first cause as an error if the channel is closed or has failed.
    pub fn check(&self) -> Result<()> {
        self.failure.check()
    }

    /// Registers `waker` for the next change of the channel. Check the channel again afterwards, before blocking.
    pub fn wake_on_change(&self, waker: &Waker) {
        self.waiters.register(waker);
        // A change under either lock now happens before the caller's next check, or else observes its waker.
        L::with(&self.loader.0, |_| ());
        L::with(&self.trainer.0, |_| ());
    }

    fn poll_with_waker<R>(&self, context: &Context<'_>, attempt: impl Fn() -> Result<Poll<R>>) -> Poll<Result<R>> {
        if let Poll::Ready(value) = attempt()? {
            return Poll::Ready(Ok(value));
        }
        self.wake_on_change(context.waker());
        attempt()?.map(Ok)
    }

    fn build_exhausted_error(&self) -> Error {
        error!(
            Closed("the loader has finished"),
            "channel '{}' has no more batches: its loader has finished", self.name
        )
    }
}

/// Whether `epoch_count`, which wraps at the width of `usize`, is greater than `epoch`.
fn is_after_epoch(epoch_count: usize, epoch: u64) -> bool {
    epoch_count.wrapping_sub(epoch as usize) as isize > 0
}
