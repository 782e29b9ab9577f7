//! A link over any byte stream.
//!
//! The sender never has more bytes in flight than the receiver can buffer. The receiver can therefore always keep
//! reading, however long it holds a frame, and heartbeats on the same stream are never blocked.

mod inbox;
mod outbox;
mod pump;
mod record;
mod settings;
mod storage;

pub use settings::{Settings, Side};
pub use storage::Storage;

use core::ops::Range;
use core::time::Duration;

use embedded_io::{Read, ReadReady, Write, WriteReady};

use self::{inbox::Inbox, outbox::Outbox};
use super::{HeartbeatTimer, Hello, Link, MAX_CAUSE, check_frame_len, compute_record_size};
use crate::debug::impl_debug;
use crate::log::log;
use crate::memory::{Buffer, Memory};
use crate::time::Now;
use crate::{Error, ErrorKind, Result, error};

/// Once this many bytes are committed they are transmitted without a flush, so that the peer can start processing them.
const TRANSMIT_THRESHOLD_BYTES: usize = 32 << 10;

/// The maximum payload length of a hello or a close.
const fn compute_max_control_len(max_frame: usize) -> usize {
    if max_frame < MAX_CAUSE { max_frame } else { MAX_CAUSE }
}

/// A byte stream that a [`StreamLink`] can use.
///
/// A read or write may fail with [`Interrupted`](embedded_io::ErrorKind::Interrupted) if it would block. Any other
/// error, and a read of zero bytes, disconnects the stream. `flush` is never called, because it blocks.
pub trait Stream: Read + Write + ReadReady + WriteReady {}

impl<S: Read + Write + ReadReady + WriteReady> Stream for S {}

/// A [`Link`] over a byte stream. It needs no allocator.
///
/// Call [`poll`](Self::poll) immediately, and again by the deadline that it returns. The methods of [`Link`] also
/// transfer bytes, and may be called in any order between polls; `reserve` returns `None` until the link [is
/// open](Self::is_open). If the link [is broken](Self::is_broken), pass both ends a new stream with
/// [`resume`](Self::resume). After a close, poll until it [is finished](Self::is_finished).
pub struct StreamLink<S, B> {
    stream: Option<S>,
    settings: Settings,
    /// This end's proposal until the link is open, and then the negotiated parameters.
    link_parameters: Hello,
    is_open: bool,
    handshake_state: HandshakeState,
    inbox: Inbox<B>,
    outbox: Outbox<B>,
    /// The buffer for one control record, of which the range `control_unsent` is not written yet.
    control: B,
    control_unsent: Range<usize>,
    is_hello_pending: bool,
    is_heartbeat_pending: bool,
    /// The bytes and frames that are released but not yet acknowledged to the peer.
    unacknowledged: (usize, u16),
    heartbeat_timer: HeartbeatTimer,
    has_received: bool,
    termination: Option<Termination>,
}

impl_debug!([S, B] StreamLink<S, B> { link_parameters, is_open, handshake_state });

/// The state of the handshake on the current stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HandshakeState {
    AwaitingHello,
    /// The peer's hello has arrived. The peer repeats it until it receives the reply.
    HelloReceived,
    Established,
}

struct Termination {
    cause: Error,
    /// Whether the peer closed with the kind `Closed`, so that the frames that it sent before are still delivered.
    is_graceful: bool,
    is_close_pending: bool,
    /// Whether this end still waits for the peer's close, which confirms that the peer received everything.
    awaits_peer_close: bool,
}

impl<'m, S: Stream> StreamLink<S, Buffer<'m, u64>> {
    /// Creates a link over `stream`, which takes [`Settings::storage_bytes`] from `memory`.
    ///
    /// # Errors
    /// `Invalid` if `settings` are out of range, and `Full` if `memory` is too small.
    pub fn new(stream: S, settings: Settings, memory: &mut Memory<'m>) -> Result<Self> {
        Self::with_storage(stream, settings, |bytes| memory.filled(bytes / 8, 0))
    }
}

impl<S: Stream, B: Storage> StreamLink<S, B> {
    /// Like [`new`](Self::new), with buffers from `allocate`, which receives each size as a multiple of 8 bytes.
    pub fn with_storage(stream: S, settings: Settings, mut allocate: impl FnMut(usize) -> Result<B>) -> Result<Self> {
        let link_parameters = settings.hello();
        link_parameters.check()?;
        let [inbox, outbox, control] = settings.compute_buffer_sizes();
        Ok(Self {
            stream: Some(stream),
            settings,
            link_parameters,
            is_open: false,
            handshake_state: HandshakeState::AwaitingHello,
            inbox: Inbox::new(allocate(inbox)?, inbox),
            outbox: Outbox::new(allocate(outbox)?),
            control: allocate(control)?,
            control_unsent: 0..0,
            is_hello_pending: settings.side == Side::Calling,
            is_heartbeat_pending: false,
            unacknowledged: (0, 0),
            heartbeat_timer: HeartbeatTimer::new(settings.timeouts.fail, link_parameters.heartbeat),
            has_received: false,
            termination: None,
        })
    }

    /// Transfers bytes, advances the timers to `now`, and returns the deadline for the next call.
    ///
    /// # Errors
    /// The link's cause, once it has ended and `peek` has no frame left to return.
    pub fn poll(&mut self, now: Now) -> Result<Now> {
        self.receive(false);
        match self.heartbeat_timer.advance(now, core::mem::take(&mut self.has_received)) {
            Ok(false) => {}
            Ok(true) if self.is_open => self.is_heartbeat_pending = true,
            // A serial port drops the bytes that are sent before the other end starts to receive.
            Ok(true) => self.is_hello_pending |= self.settings.side == Side::Calling && self.settings.checksum,
            Err(timeout_error) => self.abort(timeout_error),
        }
        self.transmit();
        self.check_readable().map(|()| self.heartbeat_timer.deadline())
    }

    /// Transfers as many bytes as possible in both directions without blocking.
    pub fn pump(&mut self) {
        self.receive(false);
        self.transmit();
    }

    /// Like [`pump`](Self::pump), but stops reading once there is a frame to peek.
    pub fn pump_until_frame(&mut self) {
        self.receive(true);
        self.transmit();
    }

    /// Whether the peer's first hello has arrived, which makes [`max_frame`](Link::max_frame) final.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether the peer's hello has arrived on the current stream.
    pub fn has_peer_hello(&self) -> bool {
        self.handshake_state != HandshakeState::AwaitingHello
    }

    /// Whether the link is closed or has failed.
    pub fn has_ended(&self) -> bool {
        self.termination.is_some()
    }

    /// Whether the link has lost its stream and can be resumed.
    pub fn is_broken(&self) -> bool {
        self.stream.is_none() && !self.is_finished()
    }

    /// Whether the link has ended and has nothing left to exchange with its peer.
    pub fn is_finished(&self) -> bool {
        self.termination.as_ref().is_some_and(|termination| {
            !termination.awaits_peer_close && !termination.is_close_pending && self.control_unsent.is_empty()
        })
    }

    /// Continues the link over `stream`, which replaces the previous stream. The peer must resume with its other end.
    pub fn resume(&mut self, stream: S) {
        self.drop_stream();
        self.stream = Some(stream);
        self.is_hello_pending = self.settings.side == Side::Calling;
    }

    /// Drops the stream, as if it had disconnected.
    pub fn disconnect(&mut self) {
        self.drop_stream();
        if !self.settings.resumable
            || self.termination.as_ref().is_some_and(|termination| !termination.awaits_peer_close)
        {
            self.abort(error!(PeerLost, "the connection broke"));
        }
    }

    /// Ends the link with `cause`, unless it already has a cause, and sends nothing more to the peer.
    pub fn abort(&mut self, cause: Error) {
        let termination = self.terminate(cause);
        (termination.is_close_pending, termination.awaits_peer_close) = (false, false);
        self.control_unsent = 0..0;
    }

    /// Returns the link's cause as an error if it has ended.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.termination.as_ref().map_or(Ok(()), |termination| Err(termination.cause.clone()))
    }

    /// Whether a frame has arrived and is not released.
    pub fn has_frame(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Whether a frame of `len` bytes can be reserved without a further acknowledgement from the peer.
    pub fn can_reserve(&self, len: usize) -> bool {
        self.outbox.find_free_offset(len).is_some()
    }

    /// Whether every committed frame has been written to the stream.
    pub fn is_flushed(&self) -> bool {
        self.outbox.unsent_bytes == 0
    }

    /// Whether bytes can be written as soon as the stream is writable.
    pub fn has_pending_writes(&self) -> bool {
        let has_unsent_frames = self.has_peer_hello() && !self.is_flushed();
        self.stream.is_some() && !self.is_finished() && (has_unsent_frames || !self.control_unsent.is_empty())
    }

    /// The time since data last arrived from the peer, as of the last poll.
    pub fn idle_time(&self) -> Duration {
        self.heartbeat_timer.idle_time()
    }

    /// The link's parameters, which are final once it is open.
    pub fn link_parameters(&self) -> &Hello {
        &self.link_parameters
    }

    /// The stream, unless it is disconnected.
    pub fn stream(&self) -> Option<&S> {
        self.stream.as_ref()
    }

    /// The stream, unless it is disconnected. The caller must not read or write the link's bytes.
    pub fn stream_mut(&mut self) -> Option<&mut S> {
        self.stream.as_mut()
    }

    fn drop_stream(&mut self) {
        (self.stream, self.handshake_state, self.control_unsent, self.is_hello_pending) =
            (None, HandshakeState::AwaitingHello, 0..0, false);
        self.inbox.drop_partial();
        if let Some(termination) = &mut self.termination {
            termination.is_close_pending |= termination.awaits_peer_close;
        }
    }

    /// Records `cause`, unless the link already has one.
    fn terminate(&mut self, cause: Error) -> &mut Termination {
        self.termination.get_or_insert_with(|| {
            log!(info, "the link ended: {}", cause);
            Termination { cause, is_graceful: false, is_close_pending: true, awaits_peer_close: true }
        })
    }

    #[inline]
    fn check_failure(&self) -> Result<()> {
        if self.termination.as_ref().is_some_and(|termination| termination.is_graceful) { Ok(()) } else { self.check() }
    }

    #[inline]
    fn check_readable(&self) -> Result<()> {
        if self.has_frame() { self.check_failure() } else { self.check() }
    }

    fn handle_peer_close(&mut self, cause: Error) {
        let is_graceful = self.termination.is_none() && cause.kind() == ErrorKind::Closed;
        let termination = self.terminate(cause);
        (termination.is_graceful, termination.awaits_peer_close) = (is_graceful, false);
    }
}

impl<S: Stream, B: Storage> Link for StreamLink<S, B> {
    fn max_frame(&self) -> usize {
        self.link_parameters.max_frame
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        check_frame_len(len, self.max_frame())?;
        if !self.can_reserve(len) {
            self.pump();
        }
        self.check()?;
        Ok(self.outbox.reserve(len))
    }

    fn commit(&mut self, len: usize) {
        if self.termination.is_none()
            && self.outbox.commit(len, self.inbox.released_count, self.link_parameters.checksum)
        {
            self.unacknowledged = (0, 0);
        }
        if self.outbox.unsent_bytes >= TRANSMIT_THRESHOLD_BYTES {
            self.transmit();
        }
    }

    fn flush(&mut self) -> Result<bool> {
        if !self.has_peer_hello() {
            self.receive(false);
        }
        self.transmit();
        self.check_failure().map(|()| self.is_flushed() || self.termination.is_some())
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        if !self.has_frame() {
            self.pump_until_frame();
        }
        self.check_readable().map(|()| self.inbox.oldest_frame())
    }

    fn release(&mut self) {
        if !self.has_frame() {
            return;
        }
        self.unacknowledged = (self.unacknowledged.0 + self.inbox.release(), self.unacknowledged.1 + 1);
        // Outgoing frames carry the acknowledgement. Without them a heartbeat carries it, at the latest when the peer
        // could otherwise lack contiguous capacity for a frame.
        let Hello { window, max_frame, .. } = self.link_parameters;
        let threshold_bytes = (window / 4).min(window.saturating_sub(2 * compute_record_size(max_frame)));
        if self.unacknowledged.0 >= threshold_bytes || self.unacknowledged.1 >= outbox::MAX_UNRELEASED / 4 {
            (self.is_heartbeat_pending, self.unacknowledged) = (true, (0, 0));
            self.transmit();
        }
    }

    fn close(&mut self, cause: &Error) {
        self.terminate(cause.clone());
        self.transmit();
    }
}
