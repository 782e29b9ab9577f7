//! The two halves of a link: the one that its owning thread uses, and the background driver for heartbeats.

use std::fmt;
use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use embersync_core::link::{HeartbeatTimer, Hello, Interest, Link, LinkInterest, check_frame_len};
use embersync_core::time::Now;
use embersync_core::{Error, ErrorKind, Result, error};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::os;
use crate::segment::{Rings, Segment};

/// A shared reference to a socket to poll. The socket stays open while the handle exists.
pub type SocketHandle = Arc<dyn std::os::fd::AsFd + Send + Sync>;

/// A link over shared memory. It makes no system call unless the peer is sleeping.
pub struct ShmLink {
    rings: Rings,
    shared: Arc<SharedState>,
    peer_pid: Option<u32>,
    link_parameters: Hello,
    /// This endpoint's heartbeat timeout; `link_parameters` has the negotiated one.
    local_timeout: Duration,
}

struct SharedState {
    segment: Arc<Segment>,
    socket: Arc<UnixStream>,
    /// The first close cause, and whether it is a graceful close by the peer, whose earlier frames remain readable.
    close_state: OnceLock<(Error, bool)>,
}

impl SharedState {
    #[inline]
    fn get_close_state(&self) -> Option<&(Error, bool)> {
        self.close_state.get().or_else(|| self.segment.peer().is_closed().then(|| self.record_peer_close()))
    }

    #[cold]
    fn record_peer_close(&self) -> &(Error, bool) {
        let cause = self.segment.peer().load_close_cause();
        self.close_state.get_or_init(|| (cause.clone(), cause.kind() == ErrorKind::Closed))
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        self.get_close_state().map_or(Ok(()), |(cause, _)| Err(cause.clone()))
    }

    /// Closes the link with `cause`, unless it is closed. The socket shutdown wakes every waiter at both endpoints.
    fn close(&self, cause: &Error) {
        if self.get_close_state().is_none() && self.close_state.set((cause.clone(), false)).is_ok() {
            self.segment.local().close(cause);
        }
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn handle_disconnect(&self) {
        self.close(&error!(PeerLost, "the peer process exited"));
    }

    #[cold]
    fn wake_peer(&self) {
        // A full socket buffer has already woken the peer, and a closed socket is detected as a disconnect.
        let _ = rustix::net::send(&self.socket, &[0], os::SEND_FLAGS);
    }
}

impl ShmLink {
    pub(crate) fn new(
        segment: Segment,
        socket: Arc<UnixStream>,
        peer_pid: Option<u32>,
        link_parameters: Hello,
        local_timeout: Duration,
    ) -> Self {
        let (rings, segment) = Rings::new(segment);
        Self {
            rings,
            shared: Arc::new(SharedState { segment, socket, close_state: OnceLock::new() }),
            peer_pid,
            link_parameters,
            local_timeout,
        }
    }

    /// Creates the link's background half.
    pub fn create_driver(&self) -> ShmLinkDriver {
        let heartbeat_timeout = self.link_parameters.heartbeat;
        ShmLinkDriver {
            shared: self.shared.clone(),
            heartbeat_timer: HeartbeatTimer::new(self.local_timeout, heartbeat_timeout),
            heartbeat_timeout,
            peer_heartbeat_count: 0,
        }
    }

    /// The peer's process id, if the operating system reports it.
    pub fn peer_pid(&self) -> Option<u32> {
        self.peer_pid
    }

    /// Checks that the link is open.
    ///
    /// # Errors
    /// The cause with which the link was closed or failed.
    pub fn check_open(&self) -> Result<()> {
        self.shared.check_open()
    }

    /// Whether a condition in `interest` holds, or the link has ended. If `has_socket_event`, it reads the
    /// socket first.
    #[inline]
    pub fn is_ready(&self, interest: LinkInterest, has_socket_event: bool) -> bool {
        if has_socket_event && matches!((&*self.shared.socket).read(&mut [0; 64]), Ok(0)) {
            self.shared.handle_disconnect();
        }
        (interest.frame && self.rings.has_frame())
            || interest.reserve_len.is_some_and(|len| self.rings.has_capacity(len))
            || interest.flushed
            || self.shared.get_close_state().is_some()
    }

    /// Requests that the peer write to the socket when a condition in `interest` becomes true, replacing any earlier
    /// request. Call [`is_ready`](Self::is_ready) again before sleeping.
    pub fn request_wakeup(&self, interest: LinkInterest) {
        self.rings.set_sleeping(interest.frame, interest.reserve_len.is_some());
    }

    /// The socket to poll, and its events.
    pub fn poll_interest(&self) -> Option<(SocketHandle, Interest)> {
        Some((self.shared.socket.clone(), Interest::READ))
    }
}

impl Link for ShmLink {
    #[inline]
    fn max_frame(&self) -> usize {
        self.link_parameters.max_frame
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        check_frame_len(len, self.link_parameters.max_frame)?;
        self.shared.check_open().map(|()| self.rings.reserve(len))
    }

    #[inline]
    fn commit(&mut self, len: usize) {
        if self.shared.close_state.get().is_none() && self.rings.commit(len) {
            self.shared.wake_peer();
        }
    }

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        match self.shared.get_close_state() {
            Some((cause, false)) => Err(cause.clone()),
            _ => Ok(true),
        }
    }

    #[inline]
    fn peek(&mut self) -> Result<Option<&[u8]>> {
        // The close state is loaded first, so that every frame committed before the close is visible.
        match self.shared.get_close_state() {
            Some((cause, is_graceful)) if !(*is_graceful && self.rings.has_frame()) => Err(cause.clone()),
            _ => self.rings.peek(self.link_parameters.max_frame).inspect_err(|cause| self.shared.close(cause)),
        }
    }

    #[inline]
    fn release(&mut self) {
        if self.rings.release() {
            self.shared.wake_peer();
        }
    }

    fn close(&mut self, cause: &Error) {
        self.shared.close(cause);
    }
}

impl fmt::Debug for ShmLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShmLink").field("peer_pid", &self.peer_pid).finish_non_exhaustive()
    }
}

/// Sends a link's heartbeats, and detects the failure of its peer.
pub struct ShmLinkDriver {
    shared: Arc<SharedState>,
    heartbeat_timer: HeartbeatTimer,
    heartbeat_timeout: Duration,
    peer_heartbeat_count: u64,
}

impl ShmLinkDriver {
    /// The smaller of the two endpoints' heartbeat timeouts.
    pub fn heartbeat_timeout(&self) -> Duration {
        self.heartbeat_timeout
    }

    /// Runs the link's background work at time `now`, and returns `false` once the link has ended. Call it twenty
    /// times per [`heartbeat_timeout`](Self::heartbeat_timeout), and on a socket event.
    pub fn drive(&mut self, now: Now) -> bool {
        let SharedState { segment, socket, .. } = &*self.shared;
        segment.local().heartbeat_count.fetch_add(1, Relaxed);
        let heartbeat_count = segment.peer().heartbeat_count.load(Relaxed);
        if let Err(cause) = self
            .heartbeat_timer
            .advance(now, std::mem::replace(&mut self.peer_heartbeat_count, heartbeat_count) != heartbeat_count)
        {
            self.shared.close(&cause);
        }
        let mut poll_fds = [PollFd::new(socket, PollFlags::IN)];
        if rustix::event::poll(&mut poll_fds, Some(&Timespec::default())).is_ok()
            && poll_fds[0].revents().contains(PollFlags::HUP)
        {
            self.shared.handle_disconnect();
        }
        self.shared.get_close_state().is_none()
    }

    /// Appends the socket to poll to `interests`. Only a disconnect causes an event.
    pub fn poll_interests(&self, interests: &mut Vec<(SocketHandle, Interest)>) {
        interests.push((self.shared.socket.clone(), Interest::default()));
    }
}

impl fmt::Debug for ShmLinkDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShmLinkDriver").field("heartbeat_timeout", &self.heartbeat_timeout).finish_non_exhaustive()
    }
}
