//! Time for the state machines, which receive it as an argument and never read a clock.

use core::time::Duration;

/// The time since an origin that the caller chooses. It must never decrease.
pub type Now = Duration;

/// The timeouts of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// A peer from which nothing arrives for this long is considered dead.
    pub heartbeat: Duration,
    /// A wait for live peers is logged after this long.
    pub warn: Duration,
    /// A wait for live peers fails after this long.
    pub fail: Duration,
}

impl Timeouts {
    /// A `heartbeat` of 10 s, a `warn` of 30 s and a `fail` of 10 minutes.
    pub const DEFAULT: Self =
        Self { heartbeat: Duration::from_secs(10), warn: Duration::from_secs(30), fail: Duration::from_secs(600) };
}

impl Default for Timeouts {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// The state of a wait after [`WaitTimer::poll`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStatus {
    /// The wait continues.
    Waiting,
    /// The wait continues and has reached [`Timeouts::warn`]. This is returned once.
    Warning,
    /// The wait has reached [`Timeouts::fail`].
    Expired,
}

/// Times one wait for live peers: it warns once, then expires.
///
/// The caller polls it at least every [`poll_interval`](Self::poll_interval). A much longer gap between two polls means
/// that this process was suspended, and its peers probably too, so only a bounded part of the gap counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitTimer {
    last_poll: Option<Now>,
    elapsed: Duration,
    has_warned: bool,
}

impl WaitTimer {
    /// The lower bound of `compute_max_gap`, so that scheduling delays do not prolong short waits.
    const MIN_GAP: Duration = Duration::from_millis(250);

    /// Creates a timer that counts from `start`. A default timer counts from its first poll.
    pub const fn started_at(start: Now) -> Self {
        Self { last_poll: Some(start), elapsed: Duration::ZERO, has_warned: false }
    }

    /// Advances the timer to `now`, and compares the elapsed time with `timeouts`.
    pub fn poll(&mut self, now: Now, timeouts: &Timeouts) -> WaitStatus {
        self.poll_after_blocking(now, timeouts, Duration::ZERO)
    }

    /// Like [`poll`](Self::poll), for a caller that has blocked for `blocked_time` since the last poll. That time
    /// counts in full.
    pub fn poll_after_blocking(&mut self, now: Now, timeouts: &Timeouts, blocked_time: Duration) -> WaitStatus {
        let gap = now.saturating_sub(self.last_poll.replace(now).unwrap_or(now));
        self.elapsed =
            self.elapsed.saturating_add(gap.min(Self::compute_max_gap(timeouts).saturating_add(blocked_time)));
        if self.elapsed >= timeouts.fail {
            WaitStatus::Expired
        } else if self.elapsed >= timeouts.warn && !core::mem::replace(&mut self.has_warned, true) {
            WaitStatus::Warning
        } else {
            WaitStatus::Waiting
        }
    }

    /// The duration of the wait at the last poll, without suspensions.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The longest time from the last poll to the next.
    pub fn poll_interval(&self, timeouts: &Timeouts) -> Duration {
        let next_timeout = if self.has_warned { timeouts.fail } else { timeouts.warn.min(timeouts.fail) };
        next_timeout.saturating_sub(self.elapsed).min(Self::compute_max_gap(timeouts) / 2)
    }

    /// The time by which to poll again.
    pub fn deadline(&self, timeouts: &Timeouts) -> Now {
        self.last_poll.map_or(Now::ZERO, |last_poll| last_poll.saturating_add(self.poll_interval(timeouts)))
    }

    /// The maximum that a gap between two polls adds to `elapsed`.
    fn compute_max_gap(timeouts: &Timeouts) -> Duration {
        (timeouts.fail / 4).min(timeouts.heartbeat).max(Self::MIN_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUTS: Timeouts = Timeouts::DEFAULT;

    /// Polls `timer` at each of its deadlines, and returns the first status other than `Waiting` with its time.
    fn poll_until_event(timer: &mut WaitTimer) -> (WaitStatus, Now) {
        loop {
            let now = timer.deadline(&TIMEOUTS);
            match timer.poll(now, &TIMEOUTS) {
                WaitStatus::Waiting => {}
                status => return (status, now),
            }
        }
    }

    #[test]
    fn a_timer_warns_once_and_then_expires() {
        let start = Duration::from_millis(1234);
        let mut timer = WaitTimer::started_at(start);
        assert_eq!(poll_until_event(&mut timer), (WaitStatus::Warning, start + TIMEOUTS.warn));
        assert_eq!(poll_until_event(&mut timer), (WaitStatus::Expired, start + TIMEOUTS.fail));
    }

    #[test]
    fn a_suspension_counts_as_one_heartbeat_timeout() {
        let (mut timer, resume_time) = (WaitTimer::started_at(Now::ZERO), 100 * TIMEOUTS.fail);
        assert_eq!(timer.poll(resume_time, &TIMEOUTS), WaitStatus::Waiting);
        assert_eq!(poll_until_event(&mut timer).0, WaitStatus::Warning);
        assert_eq!(
            poll_until_event(&mut timer),
            (WaitStatus::Expired, resume_time + TIMEOUTS.fail - TIMEOUTS.heartbeat)
        );
    }

    #[test]
    fn blocked_time_counts_in_full() {
        let mut timer = WaitTimer::started_at(Now::ZERO);
        assert_eq!(timer.poll_after_blocking(TIMEOUTS.fail, &TIMEOUTS, TIMEOUTS.fail), WaitStatus::Expired);
    }
}
