//! The job handle and its builder. Each module adds one group of methods to them.

pub(crate) mod builder;
mod checkpoint_call;
mod checkpoint_state;
mod checkpoints;
mod collectives;
#[cfg(feature = "cuda")]
mod device_access;
#[cfg(feature = "cuda")]
mod devices;
mod exclusive;
pub(crate) mod handle;
mod load;
#[cfg(any(feature = "tcp", feature = "shm"))]
mod roles;
mod save;
mod save_table;
#[cfg(not(any(feature = "tcp", feature = "shm")))]
mod without_transport;
