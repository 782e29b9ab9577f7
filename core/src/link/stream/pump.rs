//! Transfers bytes between a link's buffers and its stream.

use embedded_io::ErrorKind as IoKind;

use super::record::{Header, Kind, build_lost_frame_error};
use super::{HandshakeState, Side, Storage, Stream, StreamLink, compute_max_control_len};
use crate::link::{HEADER_BYTES, HeartbeatTimer, Hello, MIN_FRAME, compute_record_size, decode_cause, encode_cause};
use crate::log::log;
use crate::{ErrorKind, Result, ensure};

/// The maximum number of reads in one call, which bounds its time if the peer sends continuously.
const MAX_READS_PER_CALL: usize = 256;

/// The result of one read or write.
enum IoResult {
    Bytes(usize),
    WouldBlock,
    Disconnected,
}

impl IoResult {
    fn from_result<E: embedded_io::Error>(result: Result<Option<usize>, E>) -> Self {
        match result {
            Ok(Some(count @ 1..)) => Self::Bytes(count),
            Ok(None) => Self::WouldBlock,
            Err(error) if error.kind() == IoKind::Interrupted => Self::WouldBlock,
            Ok(Some(0)) | Err(_) => Self::Disconnected,
        }
    }
}

impl<S: Stream, B: Storage> StreamLink<S, B> {
    /// Reads the available bytes. With `stop_at_frame`, it stops once a frame is complete.
    pub(super) fn receive(&mut self, stop_at_frame: bool) {
        for _ in 0..MAX_READS_PER_CALL {
            if self.termination.as_ref().is_some_and(|termination| !termination.awaits_peer_close)
                || (stop_at_frame && self.has_frame())
            {
                return;
            }
            let Some(stream) = &mut self.stream else { return };
            let read =
                stream.read_ready().and_then(|ready| ready.then(|| stream.read(self.inbox.read_buffer())).transpose());
            match IoResult::from_result(read) {
                IoResult::Bytes(count) => self.inbox.mark_filled(count),
                IoResult::WouldBlock => return,
                IoResult::Disconnected => return self.disconnect(),
            }
            if let Err(violation) = self.process_records() {
                self.terminate(violation).awaits_peer_close = false;
            }
            // Part of a long frame also shows that the peer is alive, but noise and repeated hellos do not.
            self.has_received |= self.handshake_state == HandshakeState::Established;
        }
    }

    fn process_records(&mut self) -> Result<()> {
        while let Some((header, payload)) =
            self.inbox.parse_record(&self.link_parameters, self.handshake_state != HandshakeState::AwaitingHello)?
        {
            match header.kind {
                Kind::Frame | Kind::Heartbeat => {
                    self.handshake_state = HandshakeState::Established;
                    self.outbox.acknowledge(header.released_count)?;
                }
                Kind::Hello => {
                    let hello = Hello::decode(payload)?;
                    self.handle_hello(header, &hello)?;
                }
                Kind::Close => {
                    let cause = decode_cause(payload);
                    let has_all_frames =
                        header.sequence_number == self.inbox.received_count || cause.kind() != ErrorKind::Closed;
                    self.handle_peer_close(if has_all_frames { cause } else { build_lost_frame_error() });
                    break;
                }
            }
        }
        Ok(())
    }

    fn handle_hello(&mut self, header: Header, hello: &Hello) -> Result<()> {
        let link_parameters = self.settings.hello().negotiate(hello);
        let is_same_peer = !self.is_open
            || (link_parameters == self.link_parameters && self.handshake_state != HandshakeState::Established);
        ensure!(is_same_peer, PeerLost, "one end of the link was restarted");
        if self.handshake_state == HandshakeState::HelloReceived {
            return Ok(());
        }
        if !self.is_open {
            self.heartbeat_timer = HeartbeatTimer::new(self.settings.timeouts.heartbeat, link_parameters.heartbeat);
            (self.is_open, self.link_parameters, self.outbox.window) = (true, link_parameters, link_parameters.window);
            log!(info, "the link is open, with frames of {=usize} bytes", link_parameters.max_frame);
            self.inbox.shrink_capacity(&link_parameters);
        }
        (self.handshake_state, self.has_received, self.is_heartbeat_pending) =
            (HandshakeState::HelloReceived, true, true);
        // The reply is encoded now, so that it acknowledges no more than the frames that follow it.
        if self.settings.side == Side::Answering {
            self.encode_control(Kind::Hello);
        }
        self.outbox.rewind(header, self.inbox.released_count, link_parameters.checksum)
    }

    /// Writes as many bytes as the stream accepts. Control records follow the frames committed before them, so that
    /// acknowledgements arrive in order; until then those frames show that this end is alive.
    pub(super) fn transmit(&mut self) {
        while !self.is_finished() {
            let is_control = !self.control_unsent.is_empty() || self.encode_pending_control();
            let bytes = match is_control {
                true => self.control.bytes(self.control_unsent.clone()),
                false if !self.has_peer_hello() || self.is_flushed() => return,
                false => self.outbox.unsent_slice(),
            };
            let Some(stream) = &mut self.stream else { return };
            let written = stream.write_ready().and_then(|ready| ready.then(|| stream.write(bytes)).transpose());
            match IoResult::from_result(written) {
                IoResult::Bytes(count) if is_control => self.control_unsent.start += count,
                IoResult::Bytes(count) => self.outbox.mark_sent(count),
                IoResult::WouldBlock => return,
                IoResult::Disconnected => {
                    // The peer may have sent its cause before it disconnected.
                    self.receive(false);
                    return self.disconnect();
                }
            }
        }
    }

    /// Encodes the next control record if one is pending and may be sent now. Returns whether it did.
    fn encode_pending_control(&mut self) -> bool {
        let has_peer_hello = self.has_peer_hello();
        let kind = match &mut self.termination {
            _ if self.stream.is_none() || (has_peer_hello && self.outbox.unsent_bytes > 0) => return false,
            _ if self.is_hello_pending => Kind::Hello,
            // On a new stream, frames that the peer may lack precede a close, unless the peer no longer reads.
            Some(termination)
                if termination.is_close_pending
                    && (has_peer_hello || !self.is_open || !termination.awaits_peer_close) =>
            {
                termination.is_close_pending = false;
                Kind::Close
            }
            None if has_peer_hello && self.is_heartbeat_pending => Kind::Heartbeat,
            _ => return false,
        };
        self.encode_control(kind);
        true
    }

    fn encode_control(&mut self, kind: Kind) {
        let max_len = compute_max_control_len(if self.is_open { self.link_parameters.max_frame } else { MIN_FRAME });
        let payload = self.control.bytes_mut(HEADER_BYTES..HEADER_BYTES + max_len);
        let (len, sequence_number) = match (kind, &self.termination) {
            (Kind::Hello, _) => {
                self.is_hello_pending = false;
                payload[..Hello::BYTES].copy_from_slice(&self.settings.hello().encode());
                (Hello::BYTES, self.inbox.received_count)
            }
            (Kind::Close, Some(termination)) => {
                (encode_cause(&termination.cause, payload), self.outbox.committed_count)
            }
            _ => {
                (self.is_heartbeat_pending, self.unacknowledged) = (false, (0, 0));
                (0, self.outbox.committed_count)
            }
        };
        self.control_unsent = 0..compute_record_size(len);
        let header = Header { kind, len, sequence_number, released_count: self.inbox.released_count };
        header.encode(self.control.bytes_mut(self.control_unsent.clone()), self.link_parameters.checksum);
    }
}
