//! The extension module `embersync._native`. It converts arguments, releases the GIL and calls the adapter.
//!
//! `embersync/_native.pyi` has the type annotations of its exports.

mod arrays;
mod cache;
mod calls;
mod checkpoint;
mod connect;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod exit;
mod gradient;
mod handle;
mod id_hash;
mod jagged;
mod job;
mod lookup;
#[allow(unsafe_code)]
mod output_pool;
mod selection;
mod settings;
mod signals;
mod table;

use pyo3::prelude::*;

/// Behaves like the system allocator until `run_command` is called.
#[global_allocator]
static ALLOCATOR: embersync_cli::CommandAllocator = embersync_cli::CommandAllocator;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        cache::{Cache, PrefetchGuard},
        checkpoint::{Checkpoint, FrozenTable, list_checkpoints, open},
        connect::{Scheduler, connect, find_membership, local_jobs},
        cuda::{
            Device, DeviceSelection, pull_on_device, set_table_device, step_on_device, supports_device_calls,
            synchronize_device,
        },
        gradient::{Gradient, sum_gradients},
        handle::fail_thread_jobs,
        id_hash::{hash_integers, hash_objects, hash_padded_bytes, hash_padded_text, hash_slices},
        jagged::JaggedLookup,
        job::Job,
        lookup::{TableLookup, pull_lookups},
        settings::convert_seed,
        table::Table,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        embersync_cli::log_to_stderr();
        Ok(())
    }

    /// Runs the `embersync` command with `arguments`, and returns its exit code. `program` starts child processes.
    #[pyfunction]
    fn run_command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| embersync_cli::run_embedded(program, arguments))
    }
}
