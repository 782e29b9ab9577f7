//! The row store in device memory.

mod history;
mod host_calls;
mod row_store;
mod slabs;
mod state;

pub use row_store::CudaStore;
pub(crate) use state::{RecordedStep, SharedStore, StoreState};
