//! The receive buffer, which parses bytes into records. Frames stay in it until they are released.

use super::record::{Header, Kind, build_corrupt_header_error, build_lost_frame_error, payload_len};
use super::{Storage, compute_max_control_len};
use crate::link::{HEADER_BYTES, Hello, compute_record_size};
use crate::{Result, ensure};

/// The minimum size of a read. A longer frame is read by itself, to the same offset as the previous one, which stays in
/// the CPU cache; short frames are read many at a time.
const READ_AHEAD_BYTES: usize = 16 << 10;

/// A ring buffer in which every record is contiguous. Its capacity exceeds the window by two records: one for the
/// unused bytes before the wrap, and one so that a heartbeat or a close can be read when the window is full.
pub(super) struct Inbox<B> {
    storage: B,
    capacity: usize,
    /// Frames occupy `head..tail`, or `head..wrap_offset` and `0..tail` if the ring has wrapped.
    head: usize,
    tail: usize,
    wrap_offset: Option<usize>,
    /// The total size of those frames' records.
    used_bytes: usize,
    /// The bytes `cursor..filled_end` are not parsed yet. They start a record of at least `required_bytes`.
    cursor: usize,
    filled_end: usize,
    required_bytes: usize,
    /// Wrapping frame counts.
    pub(super) received_count: u16,
    pub(super) released_count: u16,
}

pub(super) const fn compute_capacity(max_frame: usize, window: usize) -> usize {
    window.next_multiple_of(8) + 2 * compute_record_size(max_frame)
}

impl<B: Storage> Inbox<B> {
    pub(super) fn new(storage: B, capacity: usize) -> Self {
        let (head, tail, used_bytes, cursor, filled_end) = (0, 0, 0, 0, 0);
        Self {
            storage,
            capacity,
            head,
            tail,
            wrap_offset: None,
            used_bytes,
            cursor,
            filled_end,
            required_bytes: HEADER_BYTES,
            received_count: 0,
            released_count: 0,
        }
    }

    /// Reduces the capacity to what the negotiated `link_parameters` need, so that the ring stays in the CPU cache. No
    /// frame has arrived yet.
    pub(super) fn shrink_capacity(&mut self, link_parameters: &Hello) {
        self.capacity = self.capacity.min(
            compute_capacity(link_parameters.max_frame, link_parameters.window)
                .max(self.filled_end.next_multiple_of(8)),
        );
    }

    pub(super) fn is_empty(&self) -> bool {
        self.used_bytes == 0
    }

    pub(super) fn oldest_frame(&self) -> Option<&[u8]> {
        let start = self.head + HEADER_BYTES;
        (!self.is_empty()).then(|| self.storage.bytes(start..start + self.oldest_len()))
    }

    fn oldest_len(&self) -> usize {
        payload_len(self.storage.bytes(self.head..self.head + HEADER_BYTES))
    }

    /// Drops the oldest frame, and returns the bytes of the window that this frees.
    pub(super) fn release(&mut self) -> usize {
        let record_size = compute_record_size(self.oldest_len());
        self.head += record_size;
        self.used_bytes -= record_size;
        self.released_count = self.released_count.wrapping_add(1);
        if self.wrap_offset == Some(self.head) {
            (self.head, self.wrap_offset) = (0, None);
        }
        record_size
    }

    /// Returns the buffer for the next read, which is never empty. All complete records must have been parsed.
    pub(super) fn read_buffer(&mut self) -> &mut [u8] {
        let partial_len = self.filled_end - self.cursor;
        let exceeds_capacity = self.tail + self.required_bytes > self.capacity;
        if self.is_empty() && (exceeds_capacity || partial_len <= READ_AHEAD_BYTES) {
            (self.head, self.tail) = (0, 0);
        } else if exceeds_capacity {
            (self.wrap_offset, self.tail) = (Some(self.tail), 0);
        }
        if self.cursor != self.tail {
            self.storage.copy(self.cursor..self.filled_end, self.tail);
            (self.cursor, self.filled_end) = (self.tail, self.tail + partial_len);
        }
        let limit = if self.wrap_offset.is_some() { self.head } else { self.capacity };
        let read_end = self.tail + (self.required_bytes + HEADER_BYTES).max(READ_AHEAD_BYTES);
        self.storage.bytes_mut(self.filled_end..read_end.min(limit))
    }

    pub(super) fn mark_filled(&mut self, byte_count: usize) {
        self.filled_end += byte_count;
    }

    /// Discards an incomplete record after its stream disconnected.
    pub(super) fn drop_partial(&mut self) {
        (self.cursor, self.filled_end, self.required_bytes) = (self.tail, self.tail, HEADER_BYTES);
    }

    /// Parses the next complete record. A frame is appended to the ring; any other record is returned with its payload.
    /// Until `has_peer_hello`, noise that precedes a hello is skipped.
    pub(super) fn parse_record(
        &mut self,
        link_parameters: &Hello,
        has_peer_hello: bool,
    ) -> Result<Option<(Header, &[u8])>> {
        while self.filled_end - self.cursor >= self.required_bytes {
            let header =
                Header::decode(self.storage.bytes(self.cursor..self.cursor + HEADER_BYTES), link_parameters.checksum);
            let Some(header) =
                header.filter(|header| has_peer_hello || matches!(header.kind, Kind::Hello | Kind::Close))
            else {
                if has_peer_hello || !link_parameters.checksum {
                    return Err(build_corrupt_header_error());
                }
                self.cursor += 1;
                continue;
            };
            self.validate_header(header, link_parameters)?;
            self.required_bytes = compute_record_size(header.len);
            let record = self.cursor..self.cursor + self.required_bytes;
            if record.end > self.filled_end {
                break;
            }
            header.verify(self.storage.bytes(record.clone()), link_parameters.checksum)?;
            (self.cursor, self.required_bytes) = (record.end, HEADER_BYTES);
            if header.kind != Kind::Frame {
                let start = record.start + HEADER_BYTES;
                return Ok(Some((header, self.storage.bytes(start..start + header.len))));
            }
            if record.start != self.tail {
                self.storage.copy(record.clone(), self.tail);
            }
            self.tail += record.len();
            self.used_bytes += record.len();
            self.received_count = self.received_count.wrapping_add(1);
            return Ok(Some((header, &[])));
        }
        Ok(None)
    }

    fn validate_header(&self, header: Header, link_parameters: &Hello) -> Result<()> {
        let Header { kind, len, sequence_number, .. } = header;
        let limit = match kind {
            Kind::Frame => link_parameters.max_frame,
            Kind::Heartbeat => 0,
            Kind::Hello | Kind::Close => compute_max_control_len(link_parameters.max_frame),
        };
        ensure!(
            len <= limit,
            Corrupt("a frame is too long"),
            "received a frame of {len} bytes on a link whose limit is {limit}"
        );
        if sequence_number != self.received_count && matches!(kind, Kind::Frame | Kind::Heartbeat) {
            return Err(build_lost_frame_error());
        }
        let fits_window = kind != Kind::Frame || self.used_bytes + compute_record_size(len) <= link_parameters.window;
        ensure!(fits_window, Corrupt, "received frames exceed the link's window");
        Ok(())
    }
}
