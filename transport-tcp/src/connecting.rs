//! The client side of opening a link.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use embersync_core::Result;
use embersync_core::link::{Hello, Interest};

use crate::credentials::{Credentials, generate_random_bytes};
use crate::driver::ReconnectTarget;
use crate::handshake::{AuthHandshake, AuthStatus, LinkRequest};
use crate::link::TcpLink;
use crate::stream::SocketHandle;

/// The state of a link that is not open yet.
pub(crate) enum PendingLink {
    /// The TCP connect, the authentication or the TLS handshake is in progress.
    Authenticating(Box<AuthHandshake>),
    /// The hello records are being exchanged.
    ExchangingHellos(TcpLink),
}

impl PendingLink {
    pub(crate) fn poll_interest(&self) -> Option<(SocketHandle, Interest)> {
        match self {
            Self::Authenticating(handshake) => Some(handshake.poll_interest()),
            Self::ExchangingHellos(link) => link.poll_interest(),
        }
    }
}

/// One attempt to open a link to a [`TcpListener`](crate::TcpListener). An error of kind `PeerLost` is retryable.
pub struct Connecting {
    state: Option<PendingLink>,
    address: SocketAddr,
    link_parameters: Hello,
    credentials: Arc<Credentials>,
}

impl Connecting {
    /// Starts a non-blocking connect to `address`. The link proposes `link_parameters` and authenticates with
    /// `credentials`.
    ///
    /// # Errors
    /// `Io` if no socket can be created, and `PeerLost` if the connect fails immediately.
    pub fn new(address: SocketAddr, link_parameters: Hello, credentials: Arc<Credentials>) -> Result<Self> {
        let request = LinkRequest { link_id: u64::from_le_bytes(generate_random_bytes()?), is_resume: false };
        let handshake = AuthHandshake::new_client(address, request, &credentials)?;
        Ok(Self {
            state: Some(PendingLink::Authenticating(Box::new(handshake))),
            address,
            link_parameters,
            credentials,
        })
    }

    /// Advances the handshake until the socket would block, and returns the link once it is open.
    ///
    /// # Errors
    /// `PeerLost` if the connection fails, `Denied` if the secrets differ, `Full` if the listener is at its link
    /// limit, and `Incompatible` if the peer's protocol version or TLS support differs.
    pub fn poll_link(&mut self) -> Result<Option<TcpLink>> {
        let mut link = match self.state.take() {
            Some(PendingLink::Authenticating(mut handshake)) => {
                if !handshake.poll_complete(&self.credentials, &mut |_| AuthStatus::NotListening)? {
                    self.state = Some(PendingLink::Authenticating(handshake));
                    return Ok(None);
                }
                let (link_id, credentials) = (handshake.request().link_id, self.credentials.clone());
                let target = ReconnectTarget { address: self.address, link_id, credentials };
                TcpLink::new(handshake.into_stream(), self.address, self.link_parameters, Some(target))?
            }
            Some(PendingLink::ExchangingHellos(link)) => link,
            None => return Ok(None),
        };
        if link.poll_open()? {
            return Ok(Some(link));
        }
        self.state = Some(PendingLink::ExchangingHellos(link));
        Ok(None)
    }

    /// The socket to poll before the next [`poll_link`](Self::poll_link), and its events.
    pub fn poll_interest(&self) -> Option<(SocketHandle, Interest)> {
        self.state.as_ref().and_then(PendingLink::poll_interest)
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").field("address", &self.address).finish_non_exhaustive()
    }
}
