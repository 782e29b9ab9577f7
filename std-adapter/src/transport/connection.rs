//! A single link type over all transports.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use embersync_core::link::{Link, LinkInterest};
use embersync_core::time::Now;

use super::Network;
use super::poller::SocketInterest;
use super::reactor::{Reactor, ReactorTask};
use crate::{Error, Result, error};

/// The transport that a link uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransportKind {
    /// Shared memory.
    Shm,
    /// TCP without encryption.
    Tcp,
    /// TLS over TCP.
    Tls,
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Tls => "tls",
        })
    }
}

pub(super) enum AnyLink {
    #[cfg(feature = "tcp")]
    Tcp(embersync_tcp::TcpLink),
    #[cfg(feature = "shm")]
    Shm(embersync_shm::ShmLink),
}

enum AnyDriver {
    #[cfg(feature = "tcp")]
    Tcp(embersync_tcp::TcpLinkDriver),
    #[cfg(feature = "shm")]
    Shm(embersync_shm::ShmLinkDriver),
}

/// Evaluates `$call` with `$inner` bound to the payload of `$value`, which is of the enum `$any`.
macro_rules! dispatch_transport {
    ($any:ident, $value:expr, $inner:ident => $call:expr) => {
        match $value {
            #[cfg(feature = "tcp")]
            $any::Tcp($inner) => $call,
            #[cfg(feature = "shm")]
            $any::Shm($inner) => $call,
        }
    };
}
pub(super) use dispatch_transport;

/// The reactor task that runs a link's driver.
struct LinkTask {
    driver: AnyDriver,
    /// Held while the link counts against its listener's `max_links`.
    _permit: Option<Arc<dyn Send + Sync>>,
}

impl ReactorTask for LinkTask {
    fn drive(&mut self, now: Now) -> Option<Now> {
        // Ticks are aligned across links, so that an idle process rarely wakes up.
        let period = dispatch_transport!(AnyDriver, &self.driver, driver => driver.heartbeat_timeout()) / 20;
        let tick = now - Now::from_nanos((now.as_nanos() % period.as_nanos()) as u64);
        let is_active = dispatch_transport!(AnyDriver, &mut self.driver, driver => driver.drive(tick));
        is_active.then_some(tick + period)
    }

    fn poll_interests(&self, interests: &mut Vec<SocketInterest>) {
        dispatch_transport!(AnyDriver, &self.driver, driver => driver.poll_interests(interests));
    }
}

/// A link whose driver runs on the reactor. Dropping it closes the link.
pub(super) struct RegisteredLink {
    link: AnyLink,
}

impl RegisteredLink {
    pub(super) fn new(link: AnyLink, reactor: &Reactor, permit: Option<Arc<dyn Send + Sync>>) -> Self {
        reactor.add_task(|_task_waker| {
            let driver = match &link {
                #[cfg(feature = "tcp")]
                AnyLink::Tcp(link) => AnyDriver::Tcp(link.create_driver(_task_waker.clone().into())),
                #[cfg(feature = "shm")]
                AnyLink::Shm(link) => AnyDriver::Shm(link.create_driver()),
            };
            LinkTask { driver, _permit: permit }
        });
        Self { link }
    }
}

impl Drop for RegisteredLink {
    fn drop(&mut self) {
        let cause = match std::thread::panicking() {
            true => error!(PeerLost, "the peer panicked"),
            false => error!(Closed, "the link was closed"),
        };
        dispatch_transport!(AnyLink, &mut self.link, link => link.close(&cause));
    }
}

/// A [`Link`] to another process. A background thread keeps it open while its owner makes no calls.
///
/// Frames that [`flush`](Link::flush) could not send immediately are sent in the background. Dropping the connection
/// closes it gracefully or, during a panic, with an error. Its errors do not name the [peer](Self::peer).
///
/// A forked child shares it with its parent, and must neither use nor drop it, nor its [`Network`].
pub struct Connection {
    registered: RegisteredLink,
    peer: String,
    transport_kind: TransportKind,
    max_frame: usize,
    /// The conditions that a waiter waits for, as set by the last `peek` and `reserve`.
    interest: LinkInterest,
    /// Whether the last `flush` was incomplete. The wait that sees it complete clears this, as no `flush` need follow.
    is_flush_pending: AtomicBool,
    /// Set by a waiter that found the socket empty, so that the next `peek` skips its system call.
    is_socket_empty: AtomicBool,
    // Declared last: the link must be closed before dropping the network waits for its driver.
    network: Network,
}

impl Connection {
    pub(super) fn new(registered: RegisteredLink, network: Network) -> Self {
        let (peer, transport_kind) = match &registered.link {
            #[cfg(feature = "tcp")]
            AnyLink::Tcp(link) => (
                link.peer_address().to_string(),
                if link.is_encrypted() { TransportKind::Tls } else { TransportKind::Tcp },
            ),
            #[cfg(feature = "shm")]
            AnyLink::Shm(link) => (
                link.peer_pid().map_or("a process on this host".into(), |id| format!("process {id}")),
                TransportKind::Shm,
            ),
        };
        let max_frame = dispatch_transport!(AnyLink, &registered.link, link => link.max_frame());
        Self {
            registered,
            peer,
            transport_kind,
            max_frame,
            interest: LinkInterest { frame: true, ..LinkInterest::default() },
            is_flush_pending: AtomicBool::new(false),
            is_socket_empty: AtomicBool::new(false),
            network,
        }
    }

    /// A description of the peer for messages: its address, or its process id on this host.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// The transport that the link uses.
    pub fn transport_kind(&self) -> TransportKind {
        self.transport_kind
    }

    /// Checks that the link is open.
    ///
    /// # Errors
    /// The cause with which the link was closed or failed, even if it still has frames to peek.
    pub fn check_open(&self) -> Result<()> {
        dispatch_transport!(AnyLink, &self.registered.link, link => link.check_open())
    }

    pub(super) fn reactor(&self) -> &Arc<Reactor> {
        &self.network.0.reactor
    }

    /// Whether a wait on the link should end. If `has_socket_event`, it performs socket I/O first.
    #[inline]
    pub(super) fn is_ready(&self, has_socket_event: bool) -> bool {
        let interest = LinkInterest { flushed: self.is_flush_pending.load(Relaxed), ..self.interest };
        let is_ready =
            dispatch_transport!(AnyLink, &self.registered.link, link => link.is_ready(interest, has_socket_event));
        self.is_flush_pending.store(interest.flushed && !is_ready, Relaxed);
        is_ready
    }

    pub(super) fn set_socket_empty(&self, is_socket_empty: bool) {
        self.is_socket_empty
            .store(is_socket_empty && self.interest.frame && self.transport_kind != TransportKind::Shm, Relaxed);
    }

    pub(super) fn poll_interest(&self) -> Option<SocketInterest> {
        dispatch_transport!(AnyLink, &self.registered.link, link => link.poll_interest())
    }

    /// A shared-memory peer writes to the socket only while this is set.
    pub(super) fn set_sleeping(&self, _is_sleeping: bool) {
        match &self.registered.link {
            #[cfg(feature = "tcp")]
            AnyLink::Tcp(_) => {}
            #[cfg(feature = "shm")]
            AnyLink::Shm(link) => {
                link.request_wakeup(if _is_sleeping { self.interest } else { LinkInterest::default() })
            }
        }
    }
}

impl Link for Connection {
    #[inline]
    fn max_frame(&self) -> usize {
        self.max_frame
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        let buffer = dispatch_transport!(AnyLink, &mut self.registered.link, link => link.reserve(len))?;
        self.interest.reserve_len = buffer.is_none().then_some(len);
        Ok(buffer)
    }

    #[inline]
    fn commit(&mut self, len: usize) {
        dispatch_transport!(AnyLink, &mut self.registered.link, link => link.commit(len));
    }

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        dispatch_transport!(AnyLink, &mut self.registered.link, link => link.flush())
            .inspect(|flushed| *self.is_flush_pending.get_mut() = !flushed)
    }

    #[inline]
    fn peek(&mut self) -> Result<Option<&[u8]>> {
        if std::mem::take(self.is_socket_empty.get_mut()) {
            return Ok(None);
        }
        dispatch_transport!(AnyLink, &mut self.registered.link, link => link.peek())
            .inspect(|frame| self.interest.frame = frame.is_none())
    }

    #[inline]
    fn release(&mut self) {
        if !std::mem::replace(&mut self.interest.frame, true) {
            dispatch_transport!(AnyLink, &mut self.registered.link, link => link.release());
        }
    }

    fn close(&mut self, cause: &Error) {
        *self.is_socket_empty.get_mut() = false;
        dispatch_transport!(AnyLink, &mut self.registered.link, link => link.close(cause));
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.transport_kind, self.peer)
    }
}
