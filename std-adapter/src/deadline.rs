//! Core's wait timer on the system clock, and the retry loop.

use std::fmt::{self, Display};
use std::ops::ControlFlow::{self, Break, Continue};
use std::thread;
use std::time::{Duration, Instant};

use embersync_core::time::{Timeouts, WaitStatus, WaitTimer};
use embersync_core::{ErrorKind, Result, error};

use crate::interrupt::Interrupt;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(2);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The timeout of one wait. The time for which the process is suspended does not count towards it.
pub(crate) struct Deadline {
    start: Instant,
    timer: WaitTimer,
    timeouts: Timeouts,
}

impl Deadline {
    /// Creates a deadline that expires `timeout` after `start`.
    pub(crate) fn new(start: Instant, timeout: Duration) -> Self {
        let timeouts = Timeouts { warn: Duration::MAX, fail: timeout, ..Timeouts::DEFAULT };
        Self { start, timer: WaitTimer::started_at(Duration::ZERO), timeouts }
    }

    /// Returns the longest time to block before the next call, or `None` if the deadline has expired.
    pub(crate) fn poll_timeout(&mut self) -> Option<Duration> {
        let status = self.timer.poll(self.start.elapsed(), &self.timeouts);
        (status != WaitStatus::Expired).then(|| self.timer.poll_interval(&self.timeouts))
    }
}

/// A wait that logs one warning after `timeouts.warn`, fails after `timeouts.fail`, and can be interrupted.
pub(crate) struct RetryDeadline {
    deadline: Deadline,
    interrupt: Option<Interrupt>,
}

#[cfg_attr(not(any(feature = "tcp", feature = "shm")), allow(dead_code, reason = "only transports connect"))]
impl RetryDeadline {
    pub(crate) fn new(timeouts: Timeouts, interrupt: Option<&Interrupt>) -> Self {
        let deadline = Deadline { timeouts, ..Deadline::new(Instant::now(), timeouts.fail) };
        Self { deadline, interrupt: interrupt.cloned() }
    }

    /// Creates a wait that fails after `timeout`, with no warning and no interrupt check.
    pub(crate) fn with_timeout(timeout: Duration) -> Self {
        Self::new(Timeouts { heartbeat: timeout, warn: Duration::MAX, fail: timeout }, None)
    }

    /// Fails with `TimedOut`, naming `awaited`, if the deadline has expired, or with the interrupt check's error.
    pub(crate) fn check(&mut self, awaited: impl Display) -> Result<()> {
        self.check_after_blocking(Duration::ZERO, awaited)
    }

    /// Repeats `attempt` until it returns a value or an error, or until [`check`](Self::check) fails.
    pub(crate) fn retry_until_some<T>(
        self,
        awaited: impl Display,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        self.retry_with_backoff(|_| attempt().transpose().map_or(Continue((Duration::ZERO, &awaited)), Break))
    }

    /// Repeats `attempt`, which takes its timeout, while it fails with `PeerLost` or `TimedOut`.
    pub(crate) fn retry_while_unreachable<T>(
        self,
        awaited: impl Display,
        mut attempt: impl FnMut(Duration) -> Result<T>,
    ) -> Result<T> {
        let awaited = &awaited;
        self.retry_with_backoff(|timeout| match attempt(timeout) {
            Err(cause) if matches!(cause.kind(), ErrorKind::PeerLost | ErrorKind::TimedOut) => {
                let blocked_time = if cause.kind() == ErrorKind::TimedOut { timeout } else { Duration::ZERO };
                Continue((blocked_time, fmt::from_fn(move |f| write!(f, "{awaited} ({cause})"))))
            }
            result => Break(result),
        })
    }

    /// Calls `attempt` with a timeout until it returns `Break`. `Continue` holds the time for which it blocked, and a
    /// description of the awaited event.
    fn retry_with_backoff<T, D: Display>(
        mut self,
        mut attempt: impl FnMut(Duration) -> ControlFlow<Result<T>, (Duration, D)>,
    ) -> Result<T> {
        loop {
            let Deadline { timer, timeouts, .. } = self.deadline;
            match attempt(timeouts.fail.saturating_sub(timer.elapsed()).min(timeouts.heartbeat)) {
                Break(result) => return result,
                Continue((blocked_time, awaited)) => self.check_after_blocking(blocked_time, awaited)?,
            }
            thread::sleep((self.deadline.timer.elapsed() / 4).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY));
        }
    }

    fn check_after_blocking(&mut self, blocked_time: Duration, awaited: impl Display) -> Result<()> {
        let Deadline { start, timer, timeouts } = &mut self.deadline;
        match timer.poll_after_blocking(start.elapsed(), timeouts, blocked_time) {
            WaitStatus::Expired => {
                let seconds = timer.elapsed().as_secs_f64();
                return Err(error!(TimedOut, "timed out after {seconds:.1} s waiting for {awaited}"));
            }
            WaitStatus::Warning => tracing::warn!("still waiting for {awaited}"),
            WaitStatus::Waiting => {}
        }
        self.interrupt.as_ref().map_or(Ok(()), |check| check())
    }
}
