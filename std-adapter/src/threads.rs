//! Helpers for spawning threads and locking mutexes.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::{Error, Result, error};

/// Locks `mutex`, ignoring poisoning. Use it only for state that a panic cannot leave inconsistent.
pub(crate) fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `body` on a new thread called `name`.
pub(crate) fn spawn_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(body).map_err(make_spawn_error)
}

pub(crate) fn make_spawn_error(cause: io::Error) -> Error {
    error!(Io, "cannot start a thread: {cause}")
}
