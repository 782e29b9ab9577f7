//! A record, the unit on a byte stream: a header, a payload, and padding to a multiple of 8 bytes.

use crc::{CRC_32_ISO_HDLC, Crc, NoTable};

use crate::link::HEADER_BYTES;
use crate::{Error, Result, ensure, error};

/// Serial ports, which need checksums, are slow, and a microcontroller has no flash for a lookup table.
const CRC: Crc<u32, NoTable> = Crc::<u32, NoTable>::new(&CRC_32_ISO_HDLC);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Frame = 1,
    Heartbeat = 2,
    Hello = 3,
    Close = 4,
}

impl Kind {
    /// A hello or a close may precede the negotiation of checksums, so it always has them.
    fn has_checksums(self, checksum: bool) -> bool {
        checksum || matches!(self, Self::Hello | Self::Close)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) len: usize,
    /// The number of frames that the sender sent before this record or, in a hello, has received.
    pub(super) sequence_number: u16,
    /// The number of frames that the sender has released.
    pub(super) released_count: u16,
}

impl Header {
    /// Writes the header, padding and checksums of `record`, whose payload is already written.
    #[inline]
    pub(super) fn encode(self, record: &mut [u8], checksum: bool) {
        let (header, body) = record.split_at_mut(HEADER_BYTES);
        body[self.len..].fill(0);
        let compute_checksum = |bytes: &[u8]| if self.kind.has_checksums(checksum) { compute_crc(bytes) } else { 0 };
        header[..4].copy_from_slice(&(self.len as u32 | (self.kind as u32) << 24).to_le_bytes());
        header[4..8]
            .copy_from_slice(&(u32::from(self.sequence_number) | u32::from(self.released_count) << 16).to_le_bytes());
        header[8..12].copy_from_slice(&compute_checksum(body).to_le_bytes());
        let header_checksum = compute_checksum(&header[..12]);
        header[12..].copy_from_slice(&header_checksum.to_le_bytes());
    }

    /// Decodes the header at the start of `record`. It has its own checksum, so that a corrupt length is detected
    /// immediately instead of by a timeout.
    #[inline]
    pub(super) fn decode(record: &[u8], checksum: bool) -> Option<Self> {
        let kind =
            *[Kind::Frame, Kind::Heartbeat, Kind::Hello, Kind::Close].get(usize::from(record[3]).wrapping_sub(1))?;
        let is_intact = match kind.has_checksums(checksum) {
            true => read_word(record, 3) == compute_crc(&record[..12]),
            false => read_word(record, 2) | read_word(record, 3) == 0,
        };
        let counts = read_word(record, 1);
        is_intact.then_some(Self {
            kind,
            len: payload_len(record),
            sequence_number: counts as u16,
            released_count: (counts >> 16) as u16,
        })
    }

    /// Verifies the payload checksum of the complete `record`.
    #[inline]
    pub(super) fn verify(self, record: &[u8], checksum: bool) -> Result<()> {
        let is_intact =
            !self.kind.has_checksums(checksum) || read_word(record, 2) == compute_crc(&record[HEADER_BYTES..]);
        ensure!(is_intact, Corrupt, "a frame was damaged on the link: its checksum is wrong");
        Ok(())
    }
}

pub(super) fn build_lost_frame_error() -> Error {
    error!(Corrupt, "a frame was lost or repeated on the link")
}

pub(super) fn build_corrupt_header_error() -> Error {
    error!(Corrupt, "a frame was damaged on the link: its header is malformed")
}

/// The payload length in a header that was already validated.
#[inline]
pub(super) fn payload_len(header: &[u8]) -> usize {
    (read_word(header, 0) & 0xff_ffff) as usize
}

#[inline]
fn read_word(header: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(header.as_chunks().0[index])
}

#[inline(never)]
fn compute_crc(bytes: &[u8]) -> u32 {
    CRC.checksum(bytes)
}
