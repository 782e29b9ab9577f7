//! Timeout and interrupt checks for a blocked collective.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embersync_core::scheduler::Ranks;
use embersync_core::time::{WaitStatus, WaitTimer};

use crate::interrupt::INTERRUPT_INTERVAL;
use crate::{Error, Result, Timeouts, error};

/// The time for which a collective is blocked before the first check.
const FIRST_CHECK_DELAY: Duration = Duration::from_millis(5);

/// The job whose workers form a group.
pub(crate) trait CollectiveJob: Send + Sync {
    /// Counts the start of a collective. Fails if the worker has finished or the job has failed.
    fn enter_collective(&self) -> Result<()>;

    fn timeouts(&self) -> Timeouts;

    /// Notifies the servers that the worker is blocked in a collective, and runs the interrupt check.
    fn report_blocked(&self) -> Result<()>;

    /// Fails the job with the group's error `cause`, and returns the job's first error.
    fn fail_collective(&self, cause: Error) -> Error;
}

/// The origin of a member's timeouts.
pub(crate) enum TimeoutSource {
    Threads(Timeouts),
    Job(Arc<dyn CollectiveJob>),
}

/// Times one collective.
pub(crate) struct CollectiveWatchdog<'g> {
    source: &'g TimeoutSource,
    key: &'g str,
    rank: usize,
    /// The time at which the collective first blocked.
    blocked_since: Option<Instant>,
    /// The time of the next check, relative to `blocked_since`.
    next_check: Duration,
    timer: WaitTimer,
}

impl<'g> CollectiveWatchdog<'g> {
    /// Starts a collective of the member with `rank` in the group `key`.
    pub(super) fn start(source: &'g TimeoutSource, key: &'g str, rank: usize) -> Result<Self> {
        if let TimeoutSource::Job(job) = source {
            job.enter_collective()?;
        }
        Ok(Self {
            source,
            key,
            rank,
            blocked_since: None,
            next_check: FIRST_CHECK_DELAY,
            timer: WaitTimer::started_at(Duration::ZERO),
        })
    }

    /// Returns the time to block for `missing_ranks` before the next call, or the error that ends the collective.
    #[inline]
    pub(super) fn poll_timeout(&mut self, missing_ranks: impl Iterator<Item = usize>) -> Result<Duration> {
        let now = Instant::now();
        let elapsed = now - *self.blocked_since.get_or_insert(now);
        if elapsed >= self.next_check {
            self.check_timeouts(elapsed, &missing_ranks.collect::<Vec<_>>())?;
        }
        Ok(self.next_check - elapsed)
    }

    #[cold]
    fn check_timeouts(&mut self, elapsed: Duration, missing_ranks: &[usize]) -> Result<()> {
        self.next_check = elapsed + INTERRUPT_INTERVAL;
        let timeouts = match self.source {
            TimeoutSource::Threads(timeouts) => *timeouts,
            TimeoutSource::Job(job) => job.report_blocked().map(|()| job.timeouts())?,
        };
        let status = self.timer.poll(elapsed, &timeouts);
        let create_error = || {
            let (key, rank, missing) = (self.key, self.rank, Ranks("rank", missing_ranks.iter().copied()));
            error!(TimedOut, "group '{key}': rank {rank} has waited {} s for {missing}", self.timer.elapsed().as_secs())
        };
        match status {
            WaitStatus::Expired if !missing_ranks.is_empty() => return Err(create_error()),
            WaitStatus::Warning if !missing_ranks.is_empty() => tracing::warn!("{}", create_error()),
            _ => {}
        }
        Ok(())
    }

    /// Fails the group's job, if there is one, with `cause`. Returns the first error.
    pub(super) fn fail_job(&self, cause: Error) -> Error {
        match self.source {
            TimeoutSource::Threads(_) => cause,
            TimeoutSource::Job(job) => job.fail_collective(cause),
        }
    }
}
