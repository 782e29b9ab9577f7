//! The timers for sending heartbeats and for detecting a dead peer.

use core::time::Duration;

use super::hello::to_millis;
use crate::time::Now;
use crate::{Result, ensure};

/// The heartbeat timers of one link. They count whole milliseconds, which needs a quarter of the flash that `Duration`
/// arithmetic does.
#[derive(Clone, Debug)]
pub struct HeartbeatTimer {
    /// The idle time at which the peer is considered dead.
    max_idle_ms: u32,
    interval_ms: u32,
    idle_ms: u32,
    next_heartbeat_ms: u32,
    last_poll: Option<Now>,
}

impl HeartbeatTimer {
    /// Creates timers that detect a dead peer within `timeout`, and send ten heartbeats per `min_timeout`, which is the
    /// smaller of the two ends' timeouts.
    pub fn new(timeout: Duration, min_timeout: Duration) -> Self {
        // Received data is timestamped at the next call of `advance`, up to a tenth of the timeout later.
        let max_idle_ms = to_millis(timeout) - to_millis(timeout) / 10;
        Self {
            max_idle_ms,
            interval_ms: to_millis(min_timeout) / 10,
            idle_ms: 0,
            next_heartbeat_ms: 0,
            last_poll: None,
        }
    }

    /// Advances the timers to `now`, and returns whether to send a heartbeat. `has_received` is whether data arrived
    /// from the peer since the last call.
    ///
    /// # Errors
    /// `PeerLost` if nothing was received within the timeout.
    pub fn advance(&mut self, now: Now, has_received: bool) -> Result<bool> {
        // Both times are rounded, instead of their difference, so that many short intervals accumulate.
        let to_wrapping_millis =
            |time: Now| (time.as_secs() as u32).wrapping_mul(1000).wrapping_add(time.subsec_millis());
        let last = self.last_poll.replace(now).unwrap_or(now);
        let elapsed_ms = (to_wrapping_millis(now).wrapping_sub(to_wrapping_millis(last)) as i32).max(0) as u32;
        // A long interval usually means that the whole job was suspended, so it counts as half the limit at most.
        self.idle_ms =
            if has_received { 0 } else { self.idle_ms.saturating_add(elapsed_ms.min(self.max_idle_ms.div_ceil(2))) };
        ensure!(self.idle_ms < self.max_idle_ms, PeerLost("no heartbeat"), "no heartbeat for {} ms", self.idle_ms);
        let is_heartbeat_due = elapsed_ms >= self.next_heartbeat_ms;
        self.next_heartbeat_ms = if is_heartbeat_due { self.interval_ms } else { self.next_heartbeat_ms - elapsed_ms };
        Ok(is_heartbeat_due)
    }

    /// The time by which to call [`advance`](Self::advance) again.
    pub fn deadline(&self) -> Now {
        let remaining_ms = self.next_heartbeat_ms.min(self.max_idle_ms.saturating_sub(self.idle_ms));
        self.last_poll.unwrap_or_default().saturating_add(Duration::from_millis(remaining_ms.into()))
    }

    /// The time since data last arrived from the peer.
    pub fn idle_time(&self) -> Duration {
        Duration::from_millis(self.idle_ms.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sub_millisecond_intervals_accumulate_across_counter_wraparound() {
        let (second, start) = (Duration::from_secs(1), Duration::from_millis(u64::from(u32::MAX) - 400));
        let mut timer = HeartbeatTimer::new(second, second);
        let results = (0..).map_while(|index| timer.advance(start + index * Duration::from_micros(250), false).ok());
        let results = std::vec::Vec::from_iter(results);
        assert_eq!((results.len(), results.iter().filter(|&&is_heartbeat_due| is_heartbeat_due).count()), (4 * 900, 9));
    }
}
