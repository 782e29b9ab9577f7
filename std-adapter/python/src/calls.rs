//! Calls into the adapter: without the GIL, interruptible, and never from a forked child.

use std::sync::Arc;

use embersync::{Error, ErrorKind, Result, error};
use pyo3::prelude::*;

use crate::signals::run_interruptible;

/// Runs `operation` without the GIL, and converts its error to an exception.
///
/// Every call that takes a job's lock must use this, because the thread that holds the lock may need the GIL.
pub(crate) fn call<T: Send>(py: Python<'_>, operation: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    run_interruptible(py, operation)?.map_err(|cause| to_exception(py, &cause))
}

/// Returns an `InvalidError` with `message`.
pub(crate) fn create_invalid_error(py: Python<'_>, message: std::fmt::Arguments<'_>) -> PyErr {
    to_exception(py, &Error::new(ErrorKind::Invalid, message))
}

/// Returns the Python exception for `cause`.
pub(crate) fn to_exception(py: Python<'_>, cause: &Error) -> PyErr {
    let kind = format!("{:?}", cause.kind());
    let exception =
        py.import("embersync._errors").and_then(|errors| errors.call_method1("create_error", (kind, cause.message())));
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

/// A value that only the process that created it may use or drop.
///
/// A forked child has a copy of the parent's links and locks but none of its threads. Any use would corrupt the
/// parent's traffic or deadlock.
pub(crate) struct ForkGuard<T> {
    value: Arc<T>,
    owner_pid: u32,
}

impl<T: Send + Sync> ForkGuard<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Arc::new(value), owner_pid: std::process::id() }
    }

    /// Returns the value, or raises `ClosedError` in a forked child.
    pub(crate) fn get(&self, py: Python<'_>) -> PyResult<&T> {
        self.get_if_owner().ok_or_else(|| {
            to_exception(
                py,
                &error!(Closed, "the job belongs to process {}: a forked child cannot use it", self.owner_pid),
            )
        })
    }

    /// Returns the value, or `None` in a forked child.
    pub(crate) fn get_if_owner(&self) -> Option<&T> {
        (self.owner_pid == std::process::id()).then_some(&self.value)
    }

    /// Runs `operation` on the value, through [`call`].
    pub(crate) fn call<R: Send>(&self, py: Python<'_>, operation: impl FnOnce(&T) -> Result<R> + Send) -> PyResult<R> {
        let value = self.get(py)?;
        call(py, || operation(value))
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.owner_pid != std::process::id() {
            std::mem::forget(Arc::clone(&self.value));
        }
    }
}
