//! A test suite for implementations of [`RowStore`](crate::store::RowStore). It needs no allocator.
//!
//! Each [`Case`] applies a seeded random sequence of operations to a store and to a plain array of rows, and requires
//! bit-identical results.
//!
//! ```
//! use embersync_core::memory::Arena;
//! use embersync_core::store::{HostStore, conformance};
//!
//! let mut arena = Arena::<{ conformance::MEMORY_BYTES }>::EMPTY;
//! for case in conformance::list_cases().take(2) {
//!     case.check_store(arena.memory(), HostStore::new)?;
//! }
//! # Ok::<(), embersync_core::Error>(())
//! ```

mod cases;
mod harness;
mod model;
mod row_set_checks;

pub use cases::{Case, MEMORY_BYTES, list_cases};
pub use model::{MAX_BATCH_LEN, MAX_DIM, MAX_ROWS};
