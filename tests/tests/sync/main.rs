//! Tests of data channels and collective groups.

mod channel;
mod channel_threads;
mod integer_mean;
mod jobs;
mod links;
mod reference;
mod threads;

/// The timeout of a wait that is expected to succeed.
const LONG_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
/// The timeout of a wait that is expected to expire, and the unit of the sleeps that order threads.
const SHORT_DELAY: std::time::Duration = std::time::Duration::from_millis(20);
