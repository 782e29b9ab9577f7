//! Python's signal handlers, run while a call waits.
//!
//! The adapter fails the job when a wait is interrupted, because the call is then incomplete. So an exception from a
//! handler is deferred until the call returns, and the program can still save afterwards.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use embersync::{Result, error};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// How long a call continues after the first exception before it may be aborted.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// When an exception from a signal handler aborts the current call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AbortPolicy {
    /// Immediately: there is no training state to preserve.
    Immediate,
    /// After the grace period: the call may wait for a worker that never arrives.
    AfterGracePeriod,
    /// After the grace period and a second exception: the call waits only for servers.
    OnSecondSignal,
}

/// The state of the current thread.
#[derive(Clone, Copy, PartialEq)]
enum ThreadState {
    Idle,
    InCall,
    InSignalHandler,
}

/// The first exception that a signal handler raised during the current call.
struct DeferredException {
    exception: PyErr,
    raised_at: Instant,
    is_repeated: bool,
    has_warned: bool,
}

thread_local! {
    static THREAD_STATE: Cell<ThreadState> = const { Cell::new(ThreadState::Idle) };
    static IS_MAIN_THREAD: Cell<Option<bool>> = const { Cell::new(None) };
    static DEFERRED: RefCell<Option<DeferredException>> = const { RefCell::new(None) };
}

/// Runs `call` without the GIL, and raises the exception that a signal handler raised meanwhile, if any.
///
/// # Errors
/// Also `RuntimeError` inside a signal handler that interrupted another call, which holds the job's lock.
pub(crate) fn run_interruptible<T: Send>(py: Python<'_>, call: impl FnOnce() -> T + Send) -> PyResult<T> {
    // Only the main thread runs handlers. A daemon thread must not take the GIL while it holds the job's lock,
    // because interpreter shutdown would stop it there.
    if !is_main_thread(py)? {
        return Ok(py.detach(call));
    }
    if THREAD_STATE.get() == ThreadState::InSignalHandler {
        return Err(PyRuntimeError::new_err("a signal handler cannot use embersync during a wait: set a flag there"));
    }
    THREAD_STATE.set(ThreadState::InCall);
    let output = py.detach(call);
    THREAD_STATE.set(ThreadState::Idle);
    DEFERRED.take().map_or(Ok(output), |deferred| Err(deferred.exception))
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    if let Some(is_main) = IS_MAIN_THREAD.get() {
        return Ok(is_main);
    }
    let threading = py.import("threading")?;
    let is_main = threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)?;
    IS_MAIN_THREAD.set(Some(is_main));
    Ok(is_main)
}

/// Runs pending signal handlers. This is the interrupt hook of the adapter's waits.
///
/// # Errors
/// `Interrupted` once a handler has raised and `policy` aborts the call.
pub(crate) fn handle_signals(policy: AbortPolicy) -> Result<()> {
    if THREAD_STATE.get() != ThreadState::InCall {
        return Ok(());
    }
    THREAD_STATE.set(ThreadState::InSignalHandler);
    let exception = Python::try_attach(|py| py.check_signals().err()).flatten();
    THREAD_STATE.set(ThreadState::InCall);
    DEFERRED.with_borrow_mut(|deferred| {
        match (&mut *deferred, exception) {
            (Some(deferred), Some(_)) => deferred.is_repeated = true,
            (None, Some(exception)) => {
                let raised_at = Instant::now();
                *deferred = Some(DeferredException { exception, raised_at, is_repeated: false, has_warned: false });
            }
            (_, None) => {}
        }
        match deferred.as_mut().is_some_and(|deferred| deferred.should_abort(policy)) {
            true => Err(error!(Interrupted, "a signal interrupted a worker while it waited")),
            false => Ok(()),
        }
    })
}

impl DeferredException {
    fn should_abort(&mut self, policy: AbortPolicy) -> bool {
        let has_expired = self.raised_at.elapsed() >= GRACE_PERIOD;
        match policy {
            AbortPolicy::Immediate => true,
            AbortPolicy::AfterGracePeriod => has_expired,
            AbortPolicy::OnSecondSignal => {
                if has_expired && !self.is_repeated && !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!("completing the current call; a second interrupt aborts it and fails the job");
                }
                has_expired && self.is_repeated
            }
        }
    }
}
