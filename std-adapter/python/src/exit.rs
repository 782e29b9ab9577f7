//! Ending a job with the process's exit status, which Python hides from `atexit` handlers.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) use glibc::register_exit_handler;

/// Returns false: only glibc passes the status to exit handlers.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn register_exit_handler(_job: crate::handle::JobHandle) -> bool {
    false
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::{c_int, c_void};
    use std::io::{self, Write};
    use std::sync::mpsc;
    use std::time::Duration;
    use std::{ptr, thread};

    use embersync::{Result, error};

    use crate::handle::{JobHandle, fail_job};

    /// How long a failing process tries to report its status. A daemon thread may hold the job's lock.
    const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

    unsafe extern "C" {
        fn on_exit(handler: unsafe extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    /// Keeps `job` alive until the process exits. Status 0 then finishes it, and any other status fails it.
    ///
    /// Returns whether the handler was registered.
    pub(crate) fn register_exit_handler(job: JobHandle) -> bool {
        // SAFETY: `handle_exit` takes this box once, and CPython never unloads an extension module.
        unsafe { on_exit(handle_exit, Box::into_raw(Box::new(job)).cast()) == 0 }
    }

    /// Runs after the interpreter is finalized, so it uses no Python object.
    unsafe extern "C" fn handle_exit(status: c_int, argument: *mut c_void) {
        // SAFETY: `argument` is the box from `register_exit_handler`.
        let job = *unsafe { Box::from_raw(argument.cast::<JobHandle>()) };
        if let (Err(cause), 0) = (end_job(job, status), status) {
            let _ = writeln!(io::stderr(), "embersync: the job failed: {cause}");
            // SAFETY: a null stream flushes all streams, and `_exit` may be called from an exit handler, where it
            // is the only way to change the status.
            unsafe {
                libc::fflush(ptr::null_mut());
                libc::_exit(1);
            }
        }
    }

    fn end_job(handle: JobHandle, status: c_int) -> Result<()> {
        if handle.get_if_owner().is_none() {
            return Ok(());
        }
        // `exit` has already destroyed the calling thread's thread-local values, which logging needs.
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name("embersync-exit".into()).spawn(move || {
            let result = match (handle.get_if_owner(), status) {
                (None, _) => Ok(()),
                (Some(job), 0) => job.finish(),
                (Some(job), _) => {
                    fail_job(job, &format!("its process exited with status {status}"));
                    Ok(())
                }
            };
            // The destructors release shared memory and rendezvous files.
            drop(handle);
            let _ = sender.send(result);
        });
        thread.map_err(|cause| error!(Io, "cannot start the thread that ends the job: {cause}"))?;
        let timeout = if status == 0 { Duration::MAX } else { REPORT_TIMEOUT };
        receiver.recv_timeout(timeout).map_err(|cause| error!(PeerLost, "cannot end the job: {cause}"))?
    }
}
