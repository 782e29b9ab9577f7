//! Keyed groups: barriers and collectives between threads, or between the workers of a job.

pub(crate) mod collective_state;
pub(crate) mod handle;
#[cfg(any(feature = "tcp", feature = "shm"))]
pub(crate) mod links;
pub(crate) mod threads;
pub(crate) mod watchdog;
