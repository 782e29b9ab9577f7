//! A worker's connections to its servers and cache owners, and the driver that blocks on them.

#[cfg(any(feature = "tcp", feature = "shm"))]
mod buffered_link;
pub(crate) mod driver;
pub(crate) mod local;
pub(crate) mod local_cache;
pub(crate) mod owner;
#[cfg(any(feature = "tcp", feature = "shm"))]
pub(crate) mod remote;
#[cfg(any(feature = "tcp", feature = "shm"))]
mod remote_cache;
