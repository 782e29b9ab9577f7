//! Socket readiness through `poll(2)`, or `WSAPoll` on Windows.
//!
//! Each socket is polled by two threads: by its link's owner for data, and by the reactor only for a disconnect. The
//! event loop crates are slower in this pattern. `mio` reports a disconnect only together with readability, so every
//! frame would wake the reactor, and on Windows it allows one poller per socket. `polling` makes five
//! system calls per wait.

use std::sync::Arc;
use std::time::Duration;

use embersync_core::link::Interest;
use rustix::event::{PollFd, PollFlags, Timespec};

/// A shared reference to a socket, which stays open while the handle exists.
pub(super) type SocketHandle = Arc<dyn rustix::fd::AsFd + Send + Sync>;

/// A socket to poll, and the events to poll it for. A disconnect is always an event.
pub(super) type SocketInterest = (SocketHandle, Interest);

/// Only Linux can report a TCP peer's disconnect without also reporting incoming data. Other systems detect the
/// disconnect at the next heartbeat.
#[cfg(target_os = "linux")]
const DISCONNECT_FLAGS: PollFlags = PollFlags::RDHUP;
#[cfg(not(target_os = "linux"))]
const DISCONNECT_FLAGS: PollFlags = PollFlags::empty();

/// Some systems reject a longer timeout.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// Polls sockets with one system call. It keeps no registrations, so several threads can poll one socket, and a link
/// can replace its socket at any time.
#[derive(Default)]
pub(super) struct Poller {
    /// Always empty. It keeps its capacity between calls.
    poll_fd_buffer: Vec<PollFd<'static>>,
    has_event: Vec<bool>,
}

impl Poller {
    /// Blocks until one of `interests` has an event, or for at most `timeout`. Returns whether each has one.
    pub(super) fn poll_sockets<'s>(
        &mut self,
        interests: impl Iterator<Item = &'s SocketInterest>,
        timeout: Duration,
    ) -> &[bool] {
        let mut poll_fds: Vec<PollFd<'s>> = std::mem::take(&mut self.poll_fd_buffer);
        poll_fds.extend(interests.map(|(socket, interest)| {
            let mut flags = DISCONNECT_FLAGS;
            flags.set(PollFlags::IN, interest.read);
            flags.set(PollFlags::OUT, interest.write);
            PollFd::from_borrowed_fd(socket.as_fd(), flags)
        }));
        // An error, such as `EINTR` or `ENOMEM`, is a spurious wakeup, after which callers poll again.
        let _ = rustix::event::poll(&mut poll_fds, Timespec::try_from(timeout.min(MAX_TIMEOUT)).ok().as_ref());
        self.has_event.clear();
        self.has_event.extend(poll_fds.iter().map(|poll_fd| !poll_fd.revents().is_empty()));
        // The in-place `collect` reuses the allocation and ends the borrows.
        self.poll_fd_buffer = poll_fds.into_iter().map_while(|_| None).collect();
        &self.has_event
    }
}
