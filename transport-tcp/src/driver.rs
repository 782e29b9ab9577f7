//! The background half of a link: heartbeats, pending writes and reconnects.

use std::fmt;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use embersync_core::link::Interest;
use embersync_core::time::Now;
use embersync_core::{ErrorKind, ErrorTag, Result, error};

use crate::credentials::Credentials;
use crate::frame_access::{FramedStream, SharedLink};
use crate::handshake::{AuthHandshake, AuthStatus, LinkRequest};
use crate::notifier::{DriverNotifier, PendingWork};
use crate::stream::{MaybeTlsStream, SocketHandle};

/// The timeout for delivering the close record of a failed link to its peer.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Sends a link's heartbeats, detects the failure of its peer, completes its pending writes, and reconnects it.
pub struct TcpLinkDriver {
    shared: Arc<SharedLink<DriverNotifier>>,
    /// `Some` on the client side.
    reconnector: Option<Reconnector>,
    disconnected_at: Option<Now>,
    ended_at: Option<Now>,
}

/// The parameters with which a client resumes its link on a new connection.
#[derive(Clone)]
pub(crate) struct ReconnectTarget {
    pub(crate) address: SocketAddr,
    pub(crate) link_id: u64,
    pub(crate) credentials: Arc<Credentials>,
}

/// The state of a client's reconnect attempts.
struct Reconnector {
    target: ReconnectTarget,
    handshake: Option<Box<AuthHandshake>>,
    attempt_started_at: Option<Now>,
    /// After a successful attempt, the next one starts without a backoff.
    last_attempt_succeeded: bool,
}

impl TcpLinkDriver {
    pub(crate) fn new(shared: Arc<SharedLink<DriverNotifier>>, reconnect_target: Option<ReconnectTarget>) -> Self {
        Self { shared, reconnector: reconnect_target.map(Reconnector::new), disconnected_at: None, ended_at: None }
    }

    /// The smaller of the two endpoints' heartbeat timeouts.
    pub fn heartbeat_timeout(&self) -> Duration {
        self.shared.lock().0.link_parameters().heartbeat
    }

    /// Runs the link's background work at time `now`, and returns `false` once the link is finished. Call it twenty
    /// times per [`heartbeat_timeout`](Self::heartbeat_timeout), on a socket event, and when the link's waker is woken.
    pub fn drive(&mut self, now: Now) -> bool {
        let (link, notifier) = &mut *self.shared.lock();
        let timeout = link.link_parameters().heartbeat;
        pump_link(link);
        // The link stores its error, and the caller of `drive` computes its own deadline.
        let _ = link.poll(now);

        self.disconnected_at = link.is_broken().then(|| self.disconnected_at.unwrap_or(now));
        match &mut self.reconnector {
            Some(reconnector) => reconnector.drive(link, now).unwrap_or_else(|cause| link.abort(cause)),
            None if self.disconnected_at.is_some_and(|disconnected_at| now - disconnected_at >= timeout / 2) => {
                link.abort(error!(PeerLost, "connection lost, and no reconnect within {:?}", timeout / 2));
            }
            None => {}
        }

        if let Err(cause) = link.check() {
            let close_timeout = if cause.kind() == ErrorKind::Closed { timeout } else { CLOSE_TIMEOUT.min(timeout) };
            if now - *self.ended_at.get_or_insert(now) >= close_timeout {
                link.abort(cause);
            } else if let Some(stream) =
                link.stream().filter(|_| link.has_peer_hello() && !PendingWork::from_link(link).needs_write)
            {
                // The close record is sent. The half-close wakes the peer's driver immediately.
                let _ = stream.socket.shutdown(Shutdown::Write);
            }
        }
        if link.is_finished() {
            link.disconnect();
        }
        notifier.notified = PendingWork::from_link(link);
        !link.is_finished()
    }

    /// Appends the sockets to poll, and their events, to `interests`. Incoming frames and heartbeats cause no event.
    pub fn poll_interests(&self, interests: &mut Vec<(SocketHandle, Interest)>) {
        let link = &self.shared.lock().0;
        let read = !link.has_peer_hello() || link.has_ended();
        let interest = Interest { read, write: PendingWork::from_link(link).needs_write };
        interests.extend(link.stream().map(|stream| (stream.socket.clone() as SocketHandle, interest)));
        let handshake = self.reconnector.as_ref().and_then(|reconnector| reconnector.handshake.as_deref());
        interests.extend(handshake.map(AuthHandshake::poll_interest));
    }
}

impl fmt::Debug for TcpLinkDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpLinkDriver")
            .field("disconnected_at", &self.disconnected_at)
            .field("ended_at", &self.ended_at)
            .finish_non_exhaustive()
    }
}

/// Writes buffered TLS records to the socket. The next read reports any error.
pub(crate) fn flush_tls_output(link: &mut FramedStream) {
    let _ = link.stream_mut().map(MaybeTlsStream::flush_tls_output);
}

/// Reads and writes until the socket would block.
pub(crate) fn pump_link(link: &mut FramedStream) {
    flush_tls_output(link);
    link.pump();
}

impl Reconnector {
    fn new(target: ReconnectTarget) -> Self {
        Self { target, handshake: None, attempt_started_at: None, last_attempt_succeeded: true }
    }

    /// Reconnects `link` if it is disconnected or idle for too long. Fails if a retry cannot succeed.
    fn drive(&mut self, link: &mut FramedStream, now: Now) -> Result<()> {
        let timeout = link.link_parameters().heartbeat;
        let attempt_age = self.attempt_started_at.map_or(Duration::MAX, |started_at| now - started_at);

        // A firewall can drop a connection without notifying either endpoint.
        if link.idle_time() >= timeout / 3 && attempt_age >= timeout / 4 {
            self.handshake = None;
            link.disconnect();
        }
        if !link.is_broken() {
            return Ok(());
        }
        match self.advance_attempt(link, now, self.last_attempt_succeeded || attempt_age >= timeout / 20) {
            Err(cause) if cause.has_tag(ErrorTag::ConnectionRefused) => {
                Err(error!(PeerLost, "connection lost, and the reconnect was refused"))
            }
            Err(cause) if !matches!(cause.kind(), ErrorKind::PeerLost | ErrorKind::Io) => {
                Err(error!(PeerLost, "connection lost, and the reconnect failed: {cause}"))
            }
            _ => Ok(()),
        }
    }

    /// Advances the current attempt. Without one, it starts an attempt if `may_start`.
    fn advance_attempt(&mut self, link: &mut FramedStream, now: Now, may_start: bool) -> Result<()> {
        let ReconnectTarget { address, link_id, ref credentials } = self.target;
        let mut handshake = match self.handshake.take() {
            Some(handshake) => handshake,
            None if may_start => {
                (self.attempt_started_at, self.last_attempt_succeeded) = (Some(now), false);
                Box::new(AuthHandshake::new_client(address, LinkRequest { link_id, is_resume: true }, credentials)?)
            }
            None => return Ok(()),
        };
        if handshake.poll_complete(credentials, &mut |_| AuthStatus::NotListening)? {
            tracing::debug!(%address, "reconnected a link");
            self.last_attempt_succeeded = true;
            link.resume(handshake.into_stream());
            link.pump();
        } else {
            self.handshake = Some(handshake);
        }
        Ok(())
    }
}
