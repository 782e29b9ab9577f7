//! The data channel between threads: a wrapper of the core channel whose calls block, with a timeout.

use std::fmt::{self, Debug, Formatter};
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::task::Poll;
use std::thread;
use std::time::Duration;

use embersync_core::memory::{Heap, Memory};
use embersync_core::{channel, error};

use crate::wait::{Parker, YieldLock};
use crate::{Error, Result};

/// A batch that the loader has borrowed. It retains its previous contents; fill it and call `offer`.
pub type Reserved<'c, T> = channel::Reserved<'c, T, YieldLock>;
/// An offered batch that a prefetcher has borrowed. The trainer cannot begin the batch until this guard is dropped.
pub type Preview<'c, T> = channel::Preview<'c, T, YieldLock>;
/// A batch that the trainer has borrowed. Dropping this guard returns the buffer to the loader.
pub type Batch<'c, T> = channel::Batch<'c, T, YieldLock>;

/// A named, bounded queue that passes reusable batches from a [`Loader`] to a [`Trainer`].
///
/// Both ends dereference to this handle, and another thread, such as a prefetcher, can use a clone of it. A call whose
/// `timeout` expires returns `TimedOut` and can be retried.
///
/// ```
/// use std::{thread, time::Duration};
/// use embersync::channel::Channel;
///
/// let timeout = Duration::from_secs(60);
/// let (loader, trainer) = Channel::open("train", 4, 100, Vec::<u64>::new)?;
/// thread::spawn(move || {
///     loader.run(|loader| {
///         for step in 0..200 {
///             let mut ids = loader.reserve(timeout)?;
///             ids.clear();
///             ids.extend([step, step + 1]);
///             ids.offer();
///         }
///         Ok(())
///     })
/// });
/// for _epoch in 0..2 {
///     while let Some(ids) = trainer.begin(timeout)? {
///         assert_eq!(ids[0], ids.step());
///     }
/// }
/// assert_eq!(trainer.graph_step(), 200);
/// # Ok::<(), embersync::Error>(())
/// ```
pub struct Channel<T>(Arc<SharedQueue<T>>);

struct SharedQueue<T> {
    queue: channel::Channel<'static, T, YieldLock>,
    parker: Parker,
}

impl<T> Clone for Channel<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Debug for Channel<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("name", &self.name())
            .field("depth", &self.depth())
            .field("data_step", &self.data_step())
            .field("graph_step", &self.graph_step())
            .finish_non_exhaustive()
    }
}

impl<T> Channel<T> {
    /// Creates a channel that queues up to `depth` batches, and returns its two ends. `create_batch` is called
    /// `depth + 1` times. If the epoch length is unknown, pass `u64::MAX` as `steps_per_epoch` and call
    /// [`Loader::end_epoch`].
    ///
    /// # Errors
    /// `Invalid` if `name` is not a valid name, `depth` is outside `1..=65_536`, or `steps_per_epoch` is 0.
    pub fn open(
        name: &str,
        depth: usize,
        steps_per_epoch: u64,
        create_batch: impl FnMut() -> T,
    ) -> Result<(Loader<T>, Trainer<T>)> {
        let memory = &mut Memory::growable(Heap::new(usize::MAX));
        let queue = channel::Channel::new(memory, name, depth, steps_per_epoch, create_batch)?;
        let channel = Self(Arc::new(SharedQueue { queue, parker: Parker::default() }));
        Ok((Loader { channel: channel.clone(), is_finished: false }, Trainer(channel)))
    }

    /// Returns the name that error messages use for this channel.
    pub fn name(&self) -> &str {
        self.0.queue.name()
    }

    /// Returns the maximum number of batches that are offered and not yet begun.
    pub fn depth(&self) -> usize {
        self.0.queue.depth()
    }

    /// Returns the number of batches that the loader has offered.
    pub fn data_step(&self) -> u64 {
        self.0.queue.data_step()
    }

    /// Returns the number of batches that the trainer has begun or skipped, which is the data step of its next batch.
    pub fn graph_step(&self) -> u64 {
        self.0.queue.graph_step()
    }

    /// Returns the number of batches after which an epoch ends automatically.
    pub fn steps_per_epoch(&self) -> u64 {
        self.0.queue.steps_per_epoch()
    }

    /// Sets the epoch length to `steps`, also for the loader's current epoch.
    ///
    /// # Errors
    /// `Invalid` if `steps` is 0.
    pub fn set_steps_per_epoch(&self, steps: u64) -> Result<()> {
        self.0.queue.set_steps_per_epoch(steps)
    }

    /// Allows the loader to start one more epoch before the trainer calls [`Trainer::begin`].
    pub fn force_wake(&self) {
        self.0.queue.force_wake();
    }

    /// Closes the channel immediately and permanently. All current and future blocking calls return `Closed`.
    pub fn close(&self) {
        self.0.queue.close();
    }

    /// Like [`close`](Self::close), but blocking calls return `cause`. Only the first cause is stored.
    pub fn fail(&self, cause: Error) {
        self.0.queue.fail(cause);
    }

    /// Returns the data steps that are offered and not yet begun. It is empty before the first [`Trainer::begin`].
    pub fn upcoming(&self) -> Range<u64> {
        self.0.queue.upcoming()
    }

    /// Blocks until data step `step` is [`upcoming`](Self::upcoming), and borrows its batch. Returns `None` if the
    /// trainer has begun or skipped it. Only one preview can exist at a time.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, or the error with which the channel was closed.
    pub fn preview(&self, step: u64, timeout: Duration) -> Result<Option<Preview<'_, T>>> {
        self.wait_for(timeout, "the batch to preview", || self.0.queue.try_preview(step))
    }

    /// Retries `attempt` until it is ready or `timeout` expires. `awaited` names the event in the timeout error.
    #[inline]
    fn wait_for<R>(&self, timeout: Duration, awaited: &str, attempt: impl Fn() -> Result<Poll<R>>) -> Result<R> {
        let SharedQueue { queue, parker } = &*self.0;
        let poll_result = || match attempt() {
            Ok(Poll::Pending) => None,
            Ok(Poll::Ready(value)) => Some(Ok(value)),
            Err(cause) => Some(Err(cause)),
        };
        parker.block_on(timeout, |waker| queue.wake_on_change(waker), poll_result).unwrap_or_else(|| {
            Err(error!(TimedOut, "channel '{}': timed out after {timeout:?} waiting for {awaited}", self.name()))
        })
    }
}

/// The producer end of a [`Channel`]. Dropping it without [`finish`](Self::finish) fails the channel with `PeerLost`.
pub struct Loader<T> {
    channel: Channel<T>,
    is_finished: bool,
}

impl<T> Loader<T> {
    /// Blocks until a buffer is free, and borrows it. At the start of each epoch after the first, it also blocks until
    /// the trainer calls [`Trainer::begin`].
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, or the error with which the channel was closed.
    pub fn reserve(&self, timeout: Duration) -> Result<Reserved<'_, T>> {
        self.wait_for(timeout, "the trainer", || self.0.queue.try_reserve())
    }

    /// Ends the current epoch. It has no effect if the epoch of the last batch has just reached `steps_per_epoch` or
    /// was skipped, so it is safe to call after every pass over the data.
    pub fn end_epoch(&self) {
        self.0.queue.end_epoch();
    }

    /// Signals the end of the data. The trainer receives the offered batches, the end of their epoch, and then
    /// `Closed`.
    pub fn finish(mut self) {
        self.0.queue.finish();
        self.is_finished = true;
    }

    /// Calls `load`, and then [`finish`](Self::finish) if it succeeds, or [`fail`](Channel::fail) with its error.
    pub fn run(self, load: impl FnOnce(&Self) -> Result<()>) {
        match load(&self) {
            Ok(()) => self.finish(),
            Err(cause) => self.fail(cause),
        }
    }
}

impl<T> Debug for Loader<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loader").field(&self.channel).finish()
    }
}

impl<T> Drop for Loader<T> {
    fn drop(&mut self) {
        if !self.is_finished {
            let reason = if thread::panicking() { "panicked" } else { "was dropped before it finished" };
            self.fail(error!(PeerLost, "the loader of channel '{}' {reason}", self.name()));
        }
    }
}

impl<T> Deref for Loader<T> {
    type Target = Channel<T>;

    fn deref(&self) -> &Channel<T> {
        &self.channel
    }
}

/// The consumer end of a [`Channel`]. Dropping it closes the channel, which stops the loader.
pub struct Trainer<T>(Channel<T>);

impl<T> Trainer<T> {
    /// Blocks until the next batch is offered, and borrows it. Returns `None` once at the end of each epoch; the next
    /// call then allows the loader to start the next epoch.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, or the error with which the channel was closed.
    pub fn begin(&self, timeout: Duration) -> Result<Option<Batch<'_, T>>> {
        self.wait_for(timeout, "the loader", || self.0.0.queue.try_begin())
    }

    /// Ends the current epoch and discards its offered batches. The loader's next batch belongs to the next epoch.
    /// Between epochs it has no effect.
    pub fn skip_epoch(&self) {
        self.0.0.queue.skip_epoch();
    }
}

impl<T> Debug for Trainer<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trainer").field(&self.0).finish()
    }
}

impl<T> Drop for Trainer<T> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<T> Deref for Trainer<T> {
    type Target = Channel<T>;

    fn deref(&self) -> &Channel<T> {
        &self.0
    }
}
