//! Mutual authentication of a new connection with the job's secret and fresh nonces, followed by TLS if either endpoint
//! requires it. The client authenticates first, so an unauthenticated client learns nothing about the secret.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::ops::Range;

use embersync_core::link::{Interest, PROTOCOL_VERSION, Side};
use embersync_core::{Error, ErrorTag, Result, ensure, error};
use hmac::Mac;

use crate::credentials::{Credentials, generate_random_bytes};
use crate::stream::{MaybeTlsStream, SocketHandle, create_socket, make_tls_unavailable_error};

const MAGIC: &[u8; 8] = b"EMBERTCP";
const FLAG_REQUIRES_TLS: u8 = 1;
const FLAG_RESUME: u8 = 2;

// The byte ranges of the four messages in the transcript. The client sends the first and the third.
const REQUEST: Range<usize> = 0..56;
const CHALLENGE: Range<usize> = 56..112;
const RESPONSE: Range<usize> = 112..144;
const STATUS: Range<usize> = 144..184;

/// A client's request to open or resume the link `link_id`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkRequest {
    pub(crate) link_id: u64,
    pub(crate) is_resume: bool,
}

/// The server's status code in the last message. The values are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AuthStatus {
    Accepted = 0,
    WrongSecret = 1,
    UnknownLink = 2,
    Full = 3,
    NotListening = 4,
    TlsUnavailable = 5,
}

impl AuthStatus {
    /// Converts a status `code` other than `Accepted` to an error.
    fn check_code(code: u8) -> Result<()> {
        Err(match code {
            0 => return Ok(()),
            1 => make_wrong_secret_error(),
            2 => error!(Mismatch, "unknown link id: the peer was restarted, or its link timed out"),
            3 => error!(Full, "the peer has reached its link limit (`max_links`)"),
            4 => error!(PeerLost, "the peer accepts no new links"),
            5 => make_tls_unavailable_error(),
            _ => error!(Corrupt, "unknown handshake status {code}"),
        })
    }
}

fn make_wrong_secret_error() -> Error {
    error!(Denied, "wrong secret: the client's and the server's secrets differ")
}

fn make_connection_error(cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::ConnectionRefused => error!(PeerLost, "connection refused").with_tag(ErrorTag::ConnectionRefused),
        _ => error!(PeerLost, "{cause}"),
    }
}

/// One endpoint's state machine for the handshake. An error of kind `PeerLost` is retryable.
pub(crate) struct AuthHandshake {
    stream: MaybeTlsStream,
    side: Side,
    peer_ip: IpAddr,
    transcript: [u8; STATUS.end],
    /// The number of bytes of `transcript` that have been sent or received.
    transferred_len: usize,
    /// The end offset of the current message, and whether this endpoint sends it.
    current_message: (usize, bool),
    status: Option<AuthStatus>,
}

impl AuthHandshake {
    /// Starts a non-blocking connect to `address`, and prepares `request` as the first message.
    pub(crate) fn new_client(address: SocketAddr, request: LinkRequest, credentials: &Credentials) -> Result<Self> {
        let socket = create_socket(address).map_err(|cause| error!(Io, "cannot create a socket: {cause}"))?;

        match socket.connect(&address.into()) {
            Err(cause) if !is_pending(&cause) => return Err(make_connection_error(cause)),
            _ => {}
        }
        let mut handshake = Self::new(socket.into(), Side::Calling, address.ip()).map_err(make_connection_error)?;
        handshake.write_first_message(REQUEST, request, credentials)?;
        Ok(handshake)
    }

    pub(crate) fn new_server(socket: TcpStream, peer_ip: IpAddr) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Self::new(socket, Side::Answering, peer_ip)
    }

    fn new(socket: TcpStream, side: Side, peer_ip: IpAddr) -> io::Result<Self> {
        Ok(Self {
            stream: MaybeTlsStream::new(socket)?,
            side,
            peer_ip,
            transcript: [0; STATUS.end],
            transferred_len: 0,
            current_message: (REQUEST.end, false),
            status: None,
        })
    }

    /// Advances until the socket would block, and returns whether the handshake is complete. The server side calls
    /// `authorize` once the client is authenticated.
    pub(crate) fn poll_complete(
        &mut self,
        credentials: &Credentials,
        authorize: &mut dyn FnMut(LinkRequest) -> AuthStatus,
    ) -> Result<bool> {
        while self.transferred_len < STATUS.end {
            let (end, is_sender) = self.current_message;
            let (mut socket, bytes) = (&*self.stream.socket, &mut self.transcript[self.transferred_len..end]);
            match if is_sender { socket.write(bytes) } else { socket.read(bytes) } {
                Ok(0) => return Err(error!(PeerLost, "the peer disconnected during the handshake")),
                Ok(len) => self.transferred_len += len,
                Err(cause) if is_pending(&cause) => return Ok(false),
                Err(cause) => return Err(make_connection_error(cause)),
            }
            if self.transferred_len == end {
                self.handle_message_end(credentials, authorize)?;
            }
        }
        match self.stream.finish_tls_handshake() {
            Ok(()) => Ok(true),
            Err(cause) if is_pending(&cause) => Ok(false),
            Err(cause) if cause.kind() == ErrorKind::Other => Err(error!(Denied, "TLS handshake failed: {cause}")),
            Err(cause) => Err(make_connection_error(cause)),
        }
    }

    /// Validates the message that has just been transferred, and prepares the next one.
    fn handle_message_end(
        &mut self,
        credentials: &Credentials,
        authorize: &mut dyn FnMut(LinkRequest) -> AuthStatus,
    ) -> Result<()> {
        match (self.side, self.transferred_len) {
            (Side::Calling, end) if end == REQUEST.end => self.current_message = (CHALLENGE.end, false),
            (Side::Answering, end) if end == REQUEST.end => {
                self.check_magic(REQUEST)?;
                self.write_first_message(CHALLENGE, LinkRequest { link_id: 0, is_resume: false }, credentials)?;
            }
            (Side::Calling, end) if end == CHALLENGE.end => {
                self.check_magic(CHALLENGE)?;
                self.check_version(CHALLENGE)?;
                ensure!(cfg!(feature = "tls") || !self.needs_tls(), Incompatible, "{}", make_tls_unavailable_error());
                let mac = self.compute_mac(credentials, Side::Calling).finalize().into_bytes();
                self.transcript[RESPONSE].copy_from_slice(&mac);
                self.current_message = (RESPONSE.end, true);
            }
            (Side::Answering, end) if end == CHALLENGE.end => {
                // Checked after the challenge is sent, so that the client's error can name the server's version too.
                self.check_version(REQUEST)?;
                self.current_message = (RESPONSE.end, false);
            }
            (Side::Calling, end) if end == RESPONSE.end => self.current_message = (STATUS.end, false),
            (Side::Answering, end) if end == RESPONSE.end => self.write_status(credentials, authorize),
            _ => {
                let mac = &self.transcript[STATUS][8..];
                self.compute_mac(credentials, Side::Answering)
                    .verify_slice(mac)
                    .map_err(|_| make_wrong_secret_error())?;
                AuthStatus::check_code(self.transcript[STATUS.start])?;
                if self.needs_tls() {
                    self.stream.start_tls(credentials, self.side)?;
                }
            }
        }
        Ok(())
    }

    /// Writes this endpoint's first message to `range` of the transcript. Both first messages have the same layout.
    fn write_first_message(
        &mut self,
        range: Range<usize>,
        request: LinkRequest,
        credentials: &Credentials,
    ) -> Result<()> {
        self.current_message = (range.end, true);
        let message = &mut self.transcript[range];
        message[..8].copy_from_slice(MAGIC);
        message[8..12].copy_from_slice(&PROTOCOL_VERSION.to_le_bytes());
        message[12] = FLAG_REQUIRES_TLS * u8::from((credentials.requires_tls)(self.peer_ip))
            + FLAG_RESUME * u8::from(request.is_resume);
        message[16..24].copy_from_slice(&request.link_id.to_le_bytes());
        message[24..].copy_from_slice(&generate_random_bytes::<32>()?);
        Ok(())
    }

    fn write_status(&mut self, credentials: &Credentials, authorize: &mut dyn FnMut(LinkRequest) -> AuthStatus) {
        let status = match self.compute_mac(credentials, Side::Calling).verify_slice(&self.transcript[RESPONSE]) {
            Err(_) => AuthStatus::WrongSecret,
            Ok(()) if self.needs_tls() && !cfg!(feature = "tls") => AuthStatus::TlsUnavailable,
            Ok(()) => authorize(self.request()),
        };
        self.transcript[STATUS.start] = status as u8;
        // An unauthenticated client gets no MAC, which would allow an offline search for the secret.
        if status != AuthStatus::WrongSecret {
            let mac = self.compute_mac(credentials, Side::Answering).finalize().into_bytes();
            self.transcript[STATUS][8..].copy_from_slice(&mac);
        }
        (self.status, self.current_message) = (Some(status), (STATUS.end, true));
    }

    /// Computes the MAC that `side` sends, over the part of the transcript that precedes it.
    fn compute_mac(&self, credentials: &Credentials, side: Side) -> impl Mac + use<> {
        match side {
            Side::Calling => credentials.compute_mac(&[b"caller", &self.transcript[..RESPONSE.start]]),
            Side::Answering => credentials.compute_mac(&[b"answerer", &self.transcript[..STATUS.start + 8]]),
        }
    }

    fn check_magic(&self, range: Range<usize>) -> Result<()> {
        ensure!(
            self.transcript[range].starts_with(MAGIC),
            Incompatible,
            "the peer does not use the embersync protocol"
        );
        Ok(())
    }

    fn check_version(&self, range: Range<usize>) -> Result<()> {
        let version = u32::from_le_bytes(self.transcript[range].as_chunks().0[2]);
        ensure!(
            version == PROTOCOL_VERSION,
            Incompatible,
            "the peer uses protocol version {version}, expected {PROTOCOL_VERSION}"
        );
        Ok(())
    }

    fn needs_tls(&self) -> bool {
        (self.transcript[REQUEST][12] | self.transcript[CHALLENGE][12]) & FLAG_REQUIRES_TLS != 0
    }

    pub(crate) fn request(&self) -> LinkRequest {
        let message = &self.transcript[REQUEST];
        LinkRequest { link_id: u64::from_le_bytes(message.as_chunks().0[2]), is_resume: message[12] & FLAG_RESUME != 0 }
    }

    /// Whether this endpoint is a server that has accepted the client's request.
    pub(crate) fn is_accepted(&self) -> bool {
        self.status == Some(AuthStatus::Accepted)
    }

    pub(crate) fn poll_interest(&self) -> (SocketHandle, Interest) {
        let write =
            if self.transferred_len < STATUS.end { self.current_message.1 } else { self.stream.has_buffered_output() };
        (self.stream.socket.clone(), Interest { read: !write, write })
    }

    pub(crate) fn into_stream(self) -> MaybeTlsStream {
        self.stream
    }
}

/// Whether `cause` only means that the socket would block, or that its connect is still in progress.
fn is_pending(cause: &io::Error) -> bool {
    // Outside Linux, a write to a socket that is still connecting fails with `NotConnected`.
    let is_connecting = cause.raw_os_error() == Some(rustix::io::Errno::INPROGRESS.raw_os_error())
        || (cfg!(not(target_os = "linux")) && cause.kind() == ErrorKind::NotConnected);
    is_connecting || matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
