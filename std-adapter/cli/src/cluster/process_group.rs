//! Child processes that cannot outlive this one.

use std::io;
use std::process::{Child, Command, Stdio};

/// A shell script that kills its process group when its standard input closes, as it does when this process exits.
#[cfg(unix)]
const GUARD_SCRIPT: &str = "trap '' HUP INT TERM TSTP; read -r _; kill -KILL 0";

/// A process group. Its members and their descendants are killed when it is dropped or this process exits.
pub(super) struct ProcessGroup {
    #[cfg(unix)]
    guard: Child,
    pub(super) children: Vec<Child>,
}

#[cfg(unix)]
impl ProcessGroup {
    pub(super) fn new() -> io::Result<Self> {
        use std::os::unix::process::CommandExt;

        let mut guard = Command::new("/bin/sh");
        guard
            .args(["-c", GUARD_SCRIPT])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        Ok(Self { guard: guard.spawn()?, children: Vec::new() })
    }

    /// Sends `signal` to every process of the group.
    pub(super) fn send_signal(&self, signal: i32) {
        use rustix::process::{Pid, Signal, kill_process_group};

        if let Some(signal) = Signal::from_named_raw(signal) {
            // The guard has not been reaped, so its process id is still this group's id.
            let _ = kill_process_group(Pid::from_child(&self.guard), signal);
        }
    }
}

/// Without process groups, only the children themselves are killed, and only on drop.
#[cfg(not(unix))]
impl ProcessGroup {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { children: Vec::new() })
    }

    /// The console has already sent the signal to all its processes.
    pub(super) fn send_signal(&self, _signal: i32) {}
}

impl ProcessGroup {
    /// Starts `command` with no standard input, because a background process group cannot read a terminal.
    pub(super) fn spawn(&mut self, command: &mut Command) -> io::Result<()> {
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(command, self.guard.id() as i32);
        self.children.push(command.stdin(Stdio::null()).spawn()?);
        Ok(())
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // `wait` closes the guard's standard input.
        #[cfg(unix)]
        let _ = self.guard.wait();
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
