//! Accepts connections, and bounds the resources that unauthenticated clients can hold.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use embersync_core::link::{Hello, Interest};
use embersync_core::time::Now;
use embersync_core::{Result, error};

use crate::connecting::PendingLink;
use crate::credentials::Credentials;
use crate::frame_access::{PostCallHook, SharedLink};
use crate::handshake::{AuthHandshake, AuthStatus, LinkRequest};
use crate::link::TcpLink;
use crate::notifier::DriverNotifier;
use crate::stream::{SocketHandle, create_socket};

/// The limit on connections whose link is not open yet. An unauthenticated one holds a socket and 300 bytes.
const MAX_INCOMING: usize = 128;
/// The timeout from `accept` until the link is open.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The authentication timeout while [`MAX_INCOMING`] is reached. It is also the backoff after a failed `accept`.
const OVERLOAD_TIMEOUT: Duration = Duration::from_millis(250);

/// A listening socket. It must outlive its links, because their clients reconnect through it.
pub struct TcpListener {
    socket: Arc<std::net::TcpListener>,
    address: SocketAddr,
    link_parameters: Hello,
    credentials: Arc<Credentials>,
    incoming: VecDeque<Incoming>,
    links_by_id: HashMap<u64, Weak<SharedLink<DriverNotifier>>>,
    paused_until: Option<Now>,
}

/// An accepted connection whose link is not open yet.
struct Incoming {
    state: PendingLink,
    address: SocketAddr,
    accepted_at: Now,
}

impl Incoming {
    fn is_authenticated(&self) -> bool {
        !matches!(&self.state, PendingLink::Authenticating(handshake) if !handshake.is_accepted())
    }
}

impl TcpListener {
    /// Listens on `address`. Each link proposes `link_parameters` and authenticates with `credentials`.
    ///
    /// # Errors
    /// The operating system's error, if the socket cannot be created or bound.
    pub fn bind(address: SocketAddr, link_parameters: Hello, credentials: Arc<Credentials>) -> io::Result<Self> {
        let socket = create_socket(address)?;
        // On Unix, SO_REUSEADDR only ignores connections in TIME_WAIT. On Windows it would let processes
        // share the port.
        socket.set_reuse_address(cfg!(unix))?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(4096)?;

        let socket = Arc::new(std::net::TcpListener::from(socket));
        let address = socket.local_addr()?;
        let (incoming, links_by_id) = Default::default();
        Ok(Self { socket, address, link_parameters, credentials, incoming, links_by_id, paused_until: None })
    }

    /// The bound address, with the port that the operating system assigned.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether any link that this listener opened is unfinished.
    pub fn has_links(&self) -> bool {
        self.links_by_id.keys().any(|link_id| self.find_live_link(*link_id).is_some())
    }

    /// Accepts connections, advances their handshakes, and passes each new link to `on_open`. It opens at most
    /// `capacity` links; with `None` it only resumes existing links. Returns the deadline for the next call, which
    /// applies even without a socket event.
    pub fn poll_links(&mut self, now: Now, capacity: Option<usize>, on_open: &mut dyn FnMut(TcpLink)) -> Option<Now> {
        self.accept_connections(now);
        let reserved_count = self.incoming.iter().filter(|incoming| incoming.is_authenticated()).count();
        let mut capacity = capacity.map(|capacity| capacity.saturating_sub(reserved_count));
        for _ in 0..self.incoming.len() {
            let Some(Incoming { state, address, accepted_at }) = self.incoming.pop_front() else { break };
            match self.advance_handshake(state, address, &mut capacity, on_open) {
                Ok(Some(state)) if now - accepted_at < HANDSHAKE_TIMEOUT => {
                    self.incoming.push_back(Incoming { state, address, accepted_at })
                }
                Ok(Some(_)) => tracing::debug!(%address, "handshake timed out after {HANDSHAKE_TIMEOUT:?}"),
                Ok(None) => {}
                Err(cause) => tracing::debug!(%address, %cause, "rejected a connection"),
            }
        }
        let handshake_deadline = self.incoming.front().map(|incoming| incoming.accepted_at + HANDSHAKE_TIMEOUT);
        self.paused_until.into_iter().chain(handshake_deadline).min()
    }

    /// Appends the sockets to poll, and their events, to `interests`.
    pub fn poll_interests(&self, interests: &mut Vec<(SocketHandle, Interest)>) {
        interests.extend(self.paused_until.is_none().then(|| (self.socket.clone() as SocketHandle, Interest::READ)));
        interests.extend(self.incoming.iter().filter_map(|incoming| incoming.state.poll_interest()));
    }

    fn accept_connections(&mut self, now: Now) {
        if self.incoming.len() >= MAX_INCOMING {
            self.incoming
                .retain(|incoming| incoming.is_authenticated() || now - incoming.accepted_at < OVERLOAD_TIMEOUT);
        }
        self.paused_until = Some(now + OVERLOAD_TIMEOUT);
        for _ in self.incoming.len()..MAX_INCOMING {
            match self.socket.accept() {
                Ok((socket, address)) => {
                    let state = AuthHandshake::new_server(socket, address.ip())
                        .map(|handshake| PendingLink::Authenticating(Box::new(handshake)));
                    self.incoming.extend(state.map(|state| Incoming { state, address, accepted_at: now }));
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return self.paused_until = None,
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => return tracing::warn!(%cause, "cannot accept a connection on {}", self.address),
            }
        }
    }

    /// Advances one connection, and returns its next state, or `None` once it has opened or resumed a link.
    fn advance_handshake(
        &mut self,
        state: PendingLink,
        address: SocketAddr,
        capacity: &mut Option<usize>,
        on_open: &mut dyn FnMut(TcpLink),
    ) -> Result<Option<PendingLink>> {
        let mut link = match state {
            PendingLink::ExchangingHellos(link) => link,
            PendingLink::Authenticating(mut handshake) => {
                if !handshake
                    .poll_complete(&self.credentials, &mut |request| self.authorize_request(request, capacity))?
                {
                    return Ok(Some(PendingLink::Authenticating(handshake)));
                }
                let (LinkRequest { link_id, is_resume }, stream) = (handshake.request(), handshake.into_stream());
                if is_resume {
                    let shared = self.find_live_link(link_id);
                    let shared = shared.ok_or_else(|| error!(Closed, "link {link_id:#x} has ended"))?;
                    let (link, notifier) = &mut *shared.lock();
                    link.resume(stream);
                    notifier.inspect_link(link);
                    notifier.waker.wake_by_ref();
                    return Ok(None);
                }
                let link = TcpLink::new(stream, address, self.link_parameters, None)?;
                self.links_by_id.retain(|_, link| link.strong_count() > 0);
                self.links_by_id.insert(link_id, Arc::downgrade(link.frames.shared()));
                link
            }
        };
        if !link.poll_open()? {
            return Ok(Some(PendingLink::ExchangingHellos(link)));
        }
        on_open(link);
        Ok(None)
    }

    /// Decides on the `request` of an authenticated client. An accepted new link decrements `capacity`.
    fn authorize_request(&self, request: LinkRequest, capacity: &mut Option<usize>) -> AuthStatus {
        match capacity {
            _ if request.is_resume => {
                self.find_live_link(request.link_id).map_or(AuthStatus::UnknownLink, |_| AuthStatus::Accepted)
            }
            None => AuthStatus::NotListening,
            Some(0) => AuthStatus::Full,
            Some(capacity) => {
                *capacity -= 1;
                AuthStatus::Accepted
            }
        }
    }

    fn find_live_link(&self, link_id: u64) -> Option<Arc<SharedLink<DriverNotifier>>> {
        self.links_by_id.get(&link_id)?.upgrade().filter(|shared| !shared.lock().0.is_finished())
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpListener").field("address", &self.address).finish_non_exhaustive()
    }
}
