//! Announcing the batches of a data channel to a cache.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use super::handle::{Cache, PrefetchGuard};
use crate::channel::{Batch, Trainer};
use crate::deadline::Deadline;
use crate::interrupt::INTERRUPT_INTERVAL;
use crate::table::Table;
use crate::{ErrorKind, Result, error};

/// The trainer end of a channel whose batches are announced to a cache, created by [`Cache::feed`].
pub struct Feed<'c, T, F> {
    cache: Cache,
    trainer: &'c Trainer<T>,
    list_ids: F,
    /// The data step and guard of each announced batch, oldest first.
    guards: VecDeque<(u64, PrefetchGuard)>,
}

impl<T, F> fmt::Debug for Feed<'_, T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed")
            .field("channel", &self.trainer.name())
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

/// Collects the ids of one batch.
#[derive(Debug)]
pub struct BatchIds<'a> {
    cache: &'a Cache,
    guard: PrefetchGuard,
}

impl BatchIds<'_> {
    /// Announces that the batch uses `ids` of `table`. Fails if `table` is not in the cache.
    pub fn add(&self, table: &Table, ids: &[u64]) -> Result<()> {
        self.cache.add_ids(&self.guard, table, ids)
    }
}

impl Cache {
    /// Reads `trainer` with look-ahead. `list_ids` is called once per batch to add its ids. The channel's depth should
    /// be the look-ahead plus one. Several channels can feed one cache.
    pub fn feed<'c, T, F>(&self, trainer: &'c Trainer<T>, list_ids: F) -> Feed<'c, T, F>
    where
        F: FnMut(&T, &BatchIds<'_>) -> Result<()>,
    {
        Feed { cache: self.clone(), trainer, list_ids, guards: VecDeque::new() }
    }
}

impl<T, F: FnMut(&T, &BatchIds<'_>) -> Result<()>> Feed<'_, T, F> {
    /// Like [`Trainer::begin`], and also retires the earlier batches and announces newly offered ones.
    ///
    /// Returns a `TimedOut` error after `timeout`, and the job's failure without waiting for the loader.
    pub fn begin(&mut self, timeout: Duration) -> Result<Option<Batch<'_, T>>> {
        let (trainer, next_step) = (self.trainer, self.trainer.graph_step());
        self.guards.retain(|(step, _)| *step >= next_step);
        let mut deadline = Deadline::new(Instant::now(), timeout);
        let batch = loop {
            let attempt_start = Instant::now();
            let attempt_timeout = deadline.poll_timeout().unwrap_or_default().min(INTERRUPT_INTERVAL);
            match trainer.begin(attempt_timeout) {
                Err(cause) if cause.kind() == ErrorKind::TimedOut && attempt_start.elapsed() >= attempt_timeout => {}
                result => break result?,
            }
            self.cache.with_client(|client| client.check_failure())?;
            if deadline.poll_timeout().is_none() {
                let name = trainer.name();
                return Err(error!(TimedOut, "channel '{name}': timed out after {timeout:?} waiting for the loader"));
            }
        };
        let Some(batch) = batch else { return Ok(None) };
        let current_step = batch.step();
        self.guards.retain(|(step, _)| *step >= current_step);
        if self.guards.is_empty() {
            self.announce_batch(current_step, &batch)?;
        }
        let first_step = self.guards.back().map_or(current_step, |(step, _)| *step) + 1;
        for step in first_step..trainer.upcoming().end.min(current_step + 1 + self.cache.lookahead() as u64) {
            // The next `begin` reports a failure of the channel.
            let Ok(Some(future_batch)) = trainer.preview(step, Duration::ZERO) else { break };
            self.announce_batch(step, &future_batch)?;
        }
        Ok(Some(batch))
    }

    fn announce_batch(&mut self, step: u64, batch: &T) -> Result<()> {
        let ids = BatchIds { cache: &self.cache, guard: self.cache.begin_batch() };
        (self.list_ids)(batch, &ids)?;
        self.guards.push_back((step, ids.guard));
        Ok(())
    }
}
