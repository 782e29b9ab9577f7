//! The signals that request a clean stop.

use std::ffi::c_int;

use signal_hook::consts::signal::*;

/// Returns the signals that request a clean stop: SIGINT, SIGTERM and, unless `nohup` has disabled it, SIGHUP.
pub(crate) fn list_stop_signals() -> Vec<c_int> {
    #[cfg(unix)]
    if !is_ignored(SIGHUP) {
        return vec![SIGINT, SIGTERM, SIGHUP];
    }
    vec![SIGINT, SIGTERM]
}

#[cfg(unix)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zero is a valid value for every field of `sigaction`, and a null action only reads the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
