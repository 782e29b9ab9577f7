//! The payloads that open and close a link.

use core::time::Duration;

use super::{MAX_FRAME, MIN_FRAME, compute_record_size};
use crate::{Error, ErrorRef, Result, ensure, error};

/// The version of the link protocol and of all messages.
pub const PROTOCOL_VERSION: u32 = 1;

const MAGIC: [u8; 4] = *b"EMBR";

/// The link parameters that one end proposes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// A number that differs after each restart of this end.
    pub incarnation: u64,
    /// The maximum length of a frame.
    pub max_frame: usize,
    /// The maximum unreleased bytes in one direction, as counted by [`compute_record_size`].
    pub window: usize,
    /// The time within which a dead peer must be detected. It is encoded in whole milliseconds.
    pub heartbeat: Duration,
    /// Whether this end requires a checksum on every frame.
    pub checksum: bool,
}

impl Hello {
    /// The length of an encoded hello.
    pub const BYTES: usize = 32;
    /// The maximum `window`.
    pub const MAX_WINDOW: usize = 1 << 28;

    /// Encodes the hello.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let words = [
            u32::from_le_bytes(MAGIC),
            PROTOCOL_VERSION,
            self.incarnation as u32,
            (self.incarnation >> 32) as u32,
            self.max_frame as u32,
            self.window as u32,
            to_millis(self.heartbeat),
            self.checksum.into(),
        ];
        bytemuck::cast(words.map(u32::to_le))
    }

    /// Decodes and validates a peer's hello.
    ///
    /// # Errors
    /// `Incompatible` if `bytes` has another protocol version, and `Corrupt` if it is malformed.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (words, _) = bytes.as_chunks::<4>();
        let read_word = |index: usize| words.get(index).map_or(0, |word| u32::from_le_bytes(*word));
        ensure!(bytes.starts_with(&MAGIC), Corrupt, "a hello is malformed");
        ensure!(
            read_word(1) == PROTOCOL_VERSION,
            Incompatible("protocol versions differ"),
            "protocol version is {PROTOCOL_VERSION} here and {} at the peer",
            read_word(1)
        );
        let hello = Self {
            incarnation: u64::from(read_word(2)) | u64::from(read_word(3)) << 32,
            max_frame: read_word(4) as usize,
            window: read_word(5) as usize,
            heartbeat: Duration::from_millis(read_word(6).into()),
            checksum: read_word(7) == 1,
        };
        ensure!(
            bytes.len() == Self::BYTES && read_word(7) <= 1 && hello.check().is_ok(),
            Corrupt,
            "a hello is malformed"
        );
        Ok(hello)
    }

    /// Validates the parameters.
    ///
    /// # Errors
    /// `Invalid` if `max_frame`, `window` or `heartbeat` is out of range.
    pub fn check(&self) -> Result<()> {
        let Self { max_frame, window, .. } = *self;
        let is_in_range = (MIN_FRAME..=MAX_FRAME).contains(&max_frame);
        ensure!(
            is_in_range,
            Invalid("max_frame is out of range"),
            "max_frame must be {MIN_FRAME} to {MAX_FRAME} bytes, got {max_frame}"
        );
        let (min_window, max_window) = (compute_record_size(max_frame), Self::MAX_WINDOW);
        ensure!(
            (min_window..=max_window).contains(&window),
            Invalid("window is out of range"),
            "window must be {min_window} to {max_window} bytes, got {window}"
        );
        let timeout_ms = to_millis(self.heartbeat);
        ensure!(
            timeout_ms >= 20,
            Invalid("heartbeat timeout is too short"),
            "the heartbeat timeout must be at least 20 ms, got {timeout_ms} ms"
        );
        Ok(())
    }

    /// Returns the parameters that satisfy both this end and `peer`, with the peer's incarnation.
    #[must_use]
    pub fn negotiate(&self, peer: &Self) -> Self {
        Self {
            incarnation: peer.incarnation,
            max_frame: self.max_frame.min(peer.max_frame),
            window: self.window.min(peer.window),
            heartbeat: self.heartbeat.min(peer.heartbeat),
            checksum: self.checksum || peer.checksum,
        }
    }
}

/// Converts `time` to milliseconds, saturating. The 128-bit arithmetic of `Duration::as_millis` would need more flash.
pub(super) fn to_millis(time: Duration) -> u32 {
    let seconds = u32::try_from(time.as_secs()).unwrap_or(u32::MAX);
    seconds.saturating_mul(1000).saturating_add(time.subsec_millis())
}

/// The maximum length of the encoded cause of a close.
pub const MAX_CAUSE: usize = 1024;

/// Encodes `cause` into `buffer`, which must not be empty, truncating its message to fit. Returns the encoded length.
pub fn encode_cause(cause: &Error, buffer: &mut [u8]) -> usize {
    let (code, message) = cause.to_ref().encode(buffer.len() - 1);
    buffer[0] = code;
    buffer[1..=message.len()].copy_from_slice(message);
    1 + message.len()
}

/// Reverses [`encode_cause`]. Malformed `bytes` result in an error of the kind `Corrupt`.
pub fn decode_cause(bytes: &[u8]) -> Error {
    let cause = bytes.split_first().and_then(|(&code, message)| ErrorRef::decode(code, message));
    cause.map_or_else(|| error!(Corrupt, "the cause of a close is malformed"), ErrorRef::to_error)
}
