//! Row storage.
//!
//! A table defines what its rows' values are, and a [`RowStore`] decides where they are and runs the kernels on them.
//! [`HostStore`] keeps rows in host memory, and a cache's store keeps a subset of them. [`conformance`] tests an
//! implementation against the trait's contract.

mod change_log;
mod changes;
pub mod conformance;
#[cfg(feature = "alloc")]
mod growable_index;
mod host;
mod index;
mod lifecycle;
mod row_slabs;
mod row_store;
mod shard;
mod shard_lifecycle;
mod slab;
#[cfg(feature = "alloc")]
mod undo;

pub use changes::ListFilter;
pub use host::HostStore;
#[cfg(feature = "cache")]
pub(crate) use row_slabs::RowSlabs;
pub(crate) use row_store::ID_BLOCK_LEN;
pub use row_store::{ABSENT, PinReason, RowStore, ScanFilter, ScanPage, UNSTABLE_CURSOR};
pub(crate) use shard::Shard;
#[cfg(feature = "alloc")]
pub use undo::StepUndo;
