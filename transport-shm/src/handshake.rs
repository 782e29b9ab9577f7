//! The handshake in which two processes verify that they belong to one user and job, and share a segment.
//!
//! The kernel reports the peer's user id, and a Unix socket cannot be intercepted. Each endpoint therefore sends its
//! half of a key in plaintext. The key is derived from the job's secret and the listener's name.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use embersync_core::link::{Hello, Interest, MAX_CAUSE, Side, decode_cause, encode_cause};
use embersync_core::time::Now;
use embersync_core::{Error, Result, ensure, error};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

use crate::link::{ShmLink, SocketHandle};
use crate::os;
use crate::segment::Segment;

const TOKEN_LEN: usize = 16;
/// The limit on accepted connections whose hello has not arrived.
const MAX_INCOMING: usize = 128;
/// The timeout from `accept` until the client's hello arrives.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The backoff after a failed `accept`, and while [`MAX_INCOMING`] is reached.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(250);

/// Encodes the handshake message of `side`: its half of `key`, then `link_parameters`.
fn encode_message(key: &[u8; 32], side: Side, link_parameters: &Hello) -> Vec<u8> {
    [get_token(key, side), &link_parameters.encode()].concat()
}

fn get_token(key: &[u8; 32], side: Side) -> &[u8] {
    if side == Side::Calling { &key[..TOKEN_LEN] } else { &key[TOKEN_LEN..] }
}

/// Verifies the token in the handshake message `bytes` from `side`, and returns its link parameters.
fn decode_message(bytes: &[u8], key: &[u8; 32], side: Side) -> Result<Hello> {
    let hello = bytes.strip_prefix(get_token(key, side));
    Hello::decode(hello.ok_or_else(|| error!(Denied, "wrong secret: the client's and the server's secrets differ"))?)
}

/// Checks that the peer of `socket` has this process's effective user id, and returns its process id if known.
fn check_peer_user(socket: &UnixStream) -> io::Result<Option<u32>> {
    let peer = os::get_peer_credentials(socket)?;
    match peer.uid == rustix::process::geteuid().as_raw() {
        true => Ok(peer.pid),
        false => Err(io::Error::new(
            ErrorKind::PermissionDenied,
            format!("the peer runs as another user (uid {})", peer.uid),
        )),
    }
}

/// Sends `bytes` and the file descriptor `memory`. An idle Unix socket delivers such a short message unfragmented.
fn send_message(socket: &UnixStream, bytes: &[u8], memory: Option<&OwnedFd>) -> io::Result<()> {
    let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut control_buffer);
    let memory = memory.map(AsFd::as_fd);
    if memory.is_some() {
        control.push(SendAncillaryMessage::ScmRights(memory.as_slice()));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, os::SEND_FLAGS).map(drop)?)
}

fn make_allocation_error(link_parameters: &Hello, cause: &io::Error) -> Error {
    error!(
        Full,
        "cannot allocate {} bytes of shared memory for a link: {cause}",
        Segment::compute_size(link_parameters)
    )
}

/// One attempt to open a link to a [`ShmListener`]. An error of kind `PeerLost` is retryable.
pub struct Connecting {
    socket: Arc<UnixStream>,
    peer_pid: Option<u32>,
    key: [u8; 32],
    link_parameters: Hello,
}

impl Connecting {
    /// Connects to the listener `name`, authenticates with `key`, and proposes `link_parameters`.
    ///
    /// # Errors
    /// The operating system's error if the connect fails, and `PermissionDenied` if another user owns the listener.
    pub fn new(name: &str, key: [u8; 32], link_parameters: Hello) -> io::Result<Self> {
        let socket = os::connect(name)?;
        let peer_pid = check_peer_user(&socket)?;
        send_message(&socket, &encode_message(&key, Side::Calling, &link_parameters), None)?;
        Ok(Self { socket: Arc::new(socket), peer_pid, key, link_parameters })
    }

    /// Returns the link once the listener's reply and the segment have arrived.
    ///
    /// # Errors
    /// The listener's rejection, `PeerLost` if it disconnects, and `Full` or `Io` if the segment cannot be mapped.
    pub fn poll_link(&mut self) -> Result<Option<ShmLink>> {
        let (mut bytes, mut control_buffer) =
            ([0; MAX_CAUSE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
        let len = match rustix::net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            os::RECEIVE_FLAGS,
        ) {
            Ok(message) if message.bytes > 0 => {
                let is_truncated = message.flags.contains(rustix::net::ReturnFlags::CTRUNC);
                ensure!(!is_truncated, Io, "cannot receive a link's shared memory: too many open files");
                message.bytes
            }
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => return Ok(None),
            _ => return Err(error!(PeerLost, "the peer disconnected during the handshake")),
        };
        let memory = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let memory = memory.ok_or_else(|| decode_cause(&bytes[..len]))?;
        let link_parameters =
            self.link_parameters.negotiate(&decode_message(&bytes[..len], &self.key, Side::Answering)?);
        let segment = Segment::map_memory(&memory, &link_parameters, Side::Calling)
            .map_err(|cause| make_allocation_error(&link_parameters, &cause))?;
        Ok(Some(ShmLink::new(
            segment,
            self.socket.clone(),
            self.peer_pid,
            link_parameters,
            self.link_parameters.heartbeat,
        )))
    }

    /// The socket to poll before the next [`poll_link`](Self::poll_link), and its events.
    pub fn poll_interest(&self) -> Option<(SocketHandle, Interest)> {
        Some((self.socket.clone(), Interest::READ))
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").field("peer_pid", &self.peer_pid).finish_non_exhaustive()
    }
}

/// Accepts links on a Unix socket whose name is unique on this host.
pub struct ShmListener {
    socket: Arc<UnixListener>,
    name: String,
    key: [u8; 32],
    link_parameters: Hello,
    incoming: Vec<Incoming>,
    paused_until: Option<Now>,
}

/// An accepted connection whose hello has not arrived.
struct Incoming {
    socket: Arc<UnixStream>,
    peer_pid: Option<u32>,
    accepted_at: Now,
}

impl ShmListener {
    /// Listens on the socket `name`. Each link authenticates with `key` and proposes `link_parameters`.
    ///
    /// # Errors
    /// The operating system's error, if the socket cannot be created or bound.
    pub fn bind(name: &str, key: [u8; 32], link_parameters: Hello) -> io::Result<Self> {
        let socket = Arc::new(os::listen(name)?);
        socket.set_nonblocking(true)?;
        Ok(Self { socket, name: name.into(), key, link_parameters, incoming: Vec::new(), paused_until: None })
    }

    /// Accepts connections, and passes at most `capacity` new links to `on_open`. Returns the deadline for the next
    /// call, which applies even without a socket event.
    pub fn poll_links(&mut self, now: Now, mut capacity: usize, on_open: &mut dyn FnMut(ShmLink)) -> Option<Now> {
        self.accept_connections(now);
        for client in std::mem::take(&mut self.incoming) {
            let mut bytes = [0; 256];
            match (&*client.socket).read(&mut bytes).map(|len| self.open_link(&client, &bytes[..len], capacity)) {
                Ok(Ok(link)) => {
                    capacity -= 1;
                    on_open(link);
                }
                Ok(Err(cause)) => {
                    tracing::debug!(peer_pid = client.peer_pid, %cause, "rejected a connection");
                    let len = encode_cause(&cause, &mut bytes);
                    let _ = send_message(&client.socket, &bytes[..len], None);
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock && now - client.accepted_at < HANDSHAKE_TIMEOUT => {
                    self.incoming.push(client);
                }
                Err(_) => {}
            }
        }
        self.paused_until
            .into_iter()
            .chain(self.incoming.first().map(|client| client.accepted_at + HANDSHAKE_TIMEOUT))
            .min()
    }

    /// Appends the sockets to poll, and their events, to `interests`.
    pub fn poll_interests(&self, interests: &mut Vec<(SocketHandle, Interest)>) {
        interests.extend(self.paused_until.is_none().then(|| (self.socket.clone() as SocketHandle, Interest::READ)));
        interests.extend(self.incoming.iter().map(|client| (client.socket.clone() as SocketHandle, Interest::READ)));
    }

    fn accept_connections(&mut self, now: Now) {
        self.paused_until = Some(now + ACCEPT_BACKOFF);
        for _ in self.incoming.len()..MAX_INCOMING {
            match self.socket.accept() {
                Ok((socket, _)) => {
                    let peer_pid = socket.set_nonblocking(true).and_then(|()| check_peer_user(&socket));
                    self.incoming.extend(peer_pid.map(|peer_pid| Incoming {
                        socket: Arc::new(socket),
                        peer_pid,
                        accepted_at: now,
                    }));
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return self.paused_until = None,
                Err(cause) => return tracing::warn!(%cause, "cannot accept a connection on {}", self.name),
            }
        }
    }

    fn open_link(&self, client: &Incoming, request: &[u8], capacity: usize) -> Result<ShmLink> {
        let link_parameters = self.link_parameters.negotiate(&decode_message(request, &self.key, Side::Calling)?);
        ensure!(capacity > 0, Full, "the peer has reached its link limit (`max_links`)");
        let memory = os::allocate_memory(Segment::compute_size(&link_parameters))
            .map_err(|cause| make_allocation_error(&link_parameters, &cause))?;
        let segment = Segment::map_memory(&memory, &link_parameters, Side::Answering)
            .map_err(|cause| make_allocation_error(&link_parameters, &cause))?;
        send_message(&client.socket, &encode_message(&self.key, Side::Answering, &self.link_parameters), Some(&memory))
            .map_err(|cause| error!(PeerLost, "{cause}"))?;
        Ok(ShmLink::new(
            segment,
            client.socket.clone(),
            client.peer_pid,
            link_parameters,
            self.link_parameters.heartbeat,
        ))
    }
}

impl fmt::Debug for ShmListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShmListener").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Drop for ShmListener {
    fn drop(&mut self) {
        os::remove_socket_file(&self.name);
    }
}
