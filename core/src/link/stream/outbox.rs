//! The send buffer, which keeps committed frames until the peer has released them.

use super::Storage;
use super::record::{Header, Kind, payload_len};
use crate::link::{HEADER_BYTES, compute_record_size};
use crate::{Result, ensure};

/// Frame counts have 16 bits, so far fewer than 2^16 frames may be in flight.
pub(super) const MAX_UNRELEASED: u16 = 1 << 14;

/// A ring buffer of contiguous records, with the size of the window. Capacity here therefore implies capacity at the
/// peer, and the stream itself is never blocked for long.
pub(super) struct Outbox<B> {
    storage: B,
    pub(super) window: usize,
    /// Records occupy `head..tail`, or `head..wrap_offset` and `0..tail` if the ring has wrapped.
    head: usize,
    tail: usize,
    wrap_offset: Option<usize>,
    used_bytes: usize,
    /// The last `unsent_bytes` of the used bytes start at `send_offset`, and are not yet written to the stream.
    send_offset: usize,
    pub(super) unsent_bytes: usize,
    /// The start of the reserved record and the length of its payload.
    reserved: Option<(usize, usize)>,
    /// Wrapping frame counts.
    pub(super) committed_count: u16,
    released_count: u16,
}

impl<B: Storage> Outbox<B> {
    /// Creates an outbox, which has no capacity until its window is set.
    pub(super) fn new(storage: B) -> Self {
        let (head, tail, used_bytes, send_offset, unsent_bytes) = (0, 0, 0, 0, 0);
        Self {
            storage,
            window: 0,
            head,
            tail,
            wrap_offset: None,
            used_bytes,
            send_offset,
            unsent_bytes,
            reserved: None,
            committed_count: 0,
            released_count: 0,
        }
    }

    /// Returns the offset for a frame of `len` bytes, if there is capacity for it.
    pub(super) fn find_free_offset(&self, len: usize) -> Option<usize> {
        let record_size = compute_record_size(len);
        match self.wrap_offset {
            _ if self.committed_count.wrapping_sub(self.released_count) >= MAX_UNRELEASED => None,
            // Restarting at offset 0 keeps a link with little traffic within a few cache lines and pages.
            _ if self.used_bytes == 0 => (record_size <= self.window).then_some(0),
            None if self.tail + record_size <= self.window => Some(self.tail),
            None => (record_size <= self.head).then_some(0),
            Some(_) => (self.tail + record_size <= self.head).then_some(self.tail),
        }
    }

    pub(super) fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.reserved = self.find_free_offset(len).map(|start| (start, len));
        self.reserved.map(|(start, _)| self.storage.bytes_mut(start + HEADER_BYTES..start + HEADER_BYTES + len))
    }

    /// Commits the reservation, and returns whether there was one. The header acknowledges `released_count` received
    /// frames.
    pub(super) fn commit(&mut self, len: usize, released_count: u16, checksum: bool) -> bool {
        let Some((start, reserved_len)) = self.reserved.take() else { return false };
        let len = len.min(reserved_len);
        let record_size = compute_record_size(len);
        let header = Header { kind: Kind::Frame, len, sequence_number: self.committed_count, released_count };
        header.encode(self.storage.bytes_mut(start..start + record_size), checksum);
        if self.used_bytes == 0 {
            self.head = start;
        } else if start != self.tail {
            self.wrap_offset = Some(self.tail);
        }
        if self.unsent_bytes == 0 {
            self.send_offset = start;
        }
        self.tail = start + record_size;
        self.used_bytes += record_size;
        self.unsent_bytes += record_size;
        self.committed_count = self.committed_count.wrapping_add(1);
        true
    }

    /// The next contiguous bytes to write to the stream.
    pub(super) fn unsent_slice(&self) -> &[u8] {
        self.storage
            .bytes(self.send_offset..(self.send_offset + self.unsent_bytes).min(self.wrap_offset.unwrap_or(usize::MAX)))
    }

    pub(super) fn mark_sent(&mut self, byte_count: usize) {
        self.send_offset = self.normalize_offset(self.send_offset + byte_count);
        self.unsent_bytes -= byte_count;
    }

    /// Drops the frames that the peer has released, whose wrapping total is now `released_count`.
    pub(super) fn acknowledge(&mut self, released_count: u16) -> Result<()> {
        while self.released_count != released_count {
            let record_size = self.get_acknowledged_size(self.head, self.used_bytes - self.unsent_bytes)?;
            self.head += record_size;
            self.used_bytes -= record_size;
            self.released_count = self.released_count.wrapping_add(1);
            if self.wrap_offset == Some(self.head) {
                (self.head, self.wrap_offset) = (0, None);
            }
        }
        Ok(())
    }

    /// Rewinds to the first frame that the peer lacks, according to its `hello` on a new stream.
    pub(super) fn rewind(&mut self, hello: Header, released_count: u16, checksum: bool) -> Result<()> {
        self.unsent_bytes = 0;
        self.acknowledge(hello.released_count)?;
        (self.send_offset, self.unsent_bytes) = (self.head, self.used_bytes);
        let mut sequence_number = self.released_count;
        while sequence_number != hello.sequence_number {
            self.mark_sent(self.get_acknowledged_size(self.send_offset, self.unsent_bytes)?);
            sequence_number = sequence_number.wrapping_add(1);
        }
        // The old headers would revoke acknowledgements that this end's hello has sent.
        let mut start = self.send_offset;
        while sequence_number != self.committed_count {
            let len = self.read_payload_len(start);
            let end = start + compute_record_size(len);
            Header { kind: Kind::Frame, len, sequence_number, released_count }
                .encode(self.storage.bytes_mut(start..end), checksum);
            (start, sequence_number) = (self.normalize_offset(end), sequence_number.wrapping_add(1));
        }
        Ok(())
    }

    /// Returns the size of the record at `start`, which the peer acknowledges. It must not exceed `max_bytes`.
    fn get_acknowledged_size(&self, start: usize, max_bytes: usize) -> Result<usize> {
        let record_size = if max_bytes == 0 { HEADER_BYTES } else { compute_record_size(self.read_payload_len(start)) };
        ensure!(record_size <= max_bytes, Corrupt, "a frame was acknowledged that had not been sent");
        Ok(record_size)
    }

    fn read_payload_len(&self, start: usize) -> usize {
        payload_len(self.storage.bytes(start..start + HEADER_BYTES))
    }

    fn normalize_offset(&self, offset: usize) -> usize {
        if self.wrap_offset == Some(offset) { 0 } else { offset }
    }
}
