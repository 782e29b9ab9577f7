//! The half of a link that its owning thread uses.

use std::fmt;
use std::net::SocketAddr;
use std::task::Waker;

use embersync_core::link::{Hello, Interest, Link, LinkInterest, Settings, Side};
use embersync_core::time::Timeouts;
use embersync_core::{Error, Result, error};

use crate::driver::{ReconnectTarget, TcpLinkDriver, flush_tls_output, pump_link};
use crate::frame_access::{FrameAccess, FramedStream, PostCallHook};
use crate::notifier::{DriverNotifier, PendingWork};
use crate::stream::{MaybeTlsStream, SocketHandle};

/// A link over TCP. Socket reads and writes run on the thread that calls its methods.
pub struct TcpLink {
    pub(crate) frames: FrameAccess<DriverNotifier>,
    peer_address: SocketAddr,
    is_encrypted: bool,
    reconnect_target: Option<ReconnectTarget>,
}

impl TcpLink {
    /// Creates a link on an authenticated `stream`. `reconnect_target` is `Some` on the client side.
    pub(crate) fn new(
        stream: MaybeTlsStream,
        peer_address: SocketAddr,
        link_parameters: Hello,
        reconnect_target: Option<ReconnectTarget>,
    ) -> Result<Self> {
        let Hello { incarnation, max_frame, window, heartbeat, checksum } = link_parameters;
        let side = if reconnect_target.is_some() { Side::Calling } else { Side::Answering };
        let timeouts = Timeouts { heartbeat, ..Timeouts::DEFAULT };
        let settings = Settings { side, incarnation, max_frame, window, checksum, resumable: true, timeouts };
        let is_encrypted = stream.is_encrypted();
        let notifier = DriverNotifier { waker: Waker::noop().clone(), notified: PendingWork::default() };
        Ok(Self { frames: FrameAccess::new(stream, settings, notifier)?, peer_address, is_encrypted, reconnect_target })
    }

    /// Advances the exchange of hello records, and returns whether it is complete.
    pub(crate) fn poll_open(&mut self) -> Result<bool> {
        self.frames.with_link(|link| {
            pump_link(link);
            if link.is_broken() && !link.is_open() {
                link.abort(error!(PeerLost, "the peer disconnected before its hello"));
            }
            if link.is_open() { Ok(true) } else { link.check().map(|()| false) }
        })
    }

    /// Creates the link's background half. `waker` is woken when the driver must run before its next tick.
    pub fn create_driver(&self, waker: Waker) -> TcpLinkDriver {
        let shared = self.frames.shared().clone();
        shared.lock().1.waker = waker;
        TcpLinkDriver::new(shared, self.reconnect_target.clone())
    }

    /// The peer's address on the link's first connection.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer_address
    }

    /// Whether the link uses TLS.
    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// Checks that the link is open.
    ///
    /// # Errors
    /// The cause with which the link was closed or failed.
    pub fn check_open(&self) -> Result<()> {
        self.frames.shared().lock().0.check()
    }

    /// Whether a condition in `interest` holds, or the link has ended. If `has_socket_event`, it reads and
    /// writes first.
    pub fn is_ready(&self, interest: LinkInterest, has_socket_event: bool) -> bool {
        let (link, notifier) = &mut *self.frames.shared().lock();
        if has_socket_event || link.stream().is_some_and(MaybeTlsStream::has_buffered_input) {
            flush_tls_output(link);
            // A frame that is read just before its use is still in the CPU cache.
            if interest.frame && !link.has_frame() {
                link.pump_until_frame()
            } else {
                link.pump()
            }
            notifier.inspect_link(link);
        }
        link.has_ended()
            || (interest.frame && link.has_frame())
            || interest.reserve_len.is_some_and(|len| link.can_reserve(len))
            || (interest.flushed && is_flushed(link))
    }

    /// The socket to poll and its events, or `None` while the link is disconnected.
    pub fn poll_interest(&self) -> Option<(SocketHandle, Interest)> {
        let link = &self.frames.shared().lock().0;
        link.stream().map(|stream| {
            let write = link.has_pending_writes() || stream.has_buffered_output();
            (stream.socket.clone() as SocketHandle, Interest { read: true, write })
        })
    }
}

fn is_flushed(link: &FramedStream) -> bool {
    link.is_flushed() && !link.stream().is_some_and(MaybeTlsStream::has_buffered_output)
}

impl Link for TcpLink {
    fn max_frame(&self) -> usize {
        self.frames.shared().lock().0.max_frame()
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.frames.reserve(len)
    }

    fn commit(&mut self, len: usize) {
        self.frames.with_link(|link| link.commit(len));
    }

    fn flush(&mut self) -> Result<bool> {
        self.frames.with_link(|link| {
            flush_tls_output(link);
            link.flush().map(|_| is_flushed(link) || link.has_ended())
        })
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        self.frames.peek()
    }

    fn release(&mut self) {
        self.frames.with_link(Link::release);
    }

    fn close(&mut self, cause: &Error) {
        self.frames.with_link(|link| link.close(cause));
    }
}

impl fmt::Debug for TcpLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpLink")
            .field("peer_address", &self.peer_address)
            .field("is_encrypted", &self.is_encrypted)
            .finish_non_exhaustive()
    }
}
