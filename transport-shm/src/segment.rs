//! The shared memory of one link: a page of counters, and a ring for each direction.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use embersync_core::link::{Hello, MAX_CAUSE, Side, decode_cause, encode_cause};
use embersync_core::{Error, Result};
use memmap2::{MmapOptions, MmapRaw};

use crate::os;
use crate::ring::{self, Reader, RingHeader, RingMemory, Writer};

const PAGE_BYTES: usize = 4096;

/// One endpoint's shared state, including the header of the ring that it writes. The initial state is all zeros.
#[repr(C)]
pub(crate) struct EndpointState {
    ring: RingHeader,
    pub(crate) heartbeat_count: AtomicU64,
    cause: [AtomicU8; MAX_CAUSE],
    /// The length of `cause`, or 0 while this endpoint has not closed the link.
    cause_len: AtomicU64,
}

impl EndpointState {
    pub(crate) fn close(&self, cause: &Error) {
        let mut bytes = [0; MAX_CAUSE];
        let len = encode_cause(cause, &mut bytes);
        self.cause.iter().zip(&bytes[..len]).for_each(|(cell, byte)| cell.store(*byte, Relaxed));
        // Acquired by `is_closed`, which makes `cause` and every earlier frame visible.
        self.cause_len.store(len as u64, Release);
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.cause_len.load(Acquire) != 0
    }

    pub(crate) fn load_close_cause(&self) -> Error {
        let len = self.cause_len.load(Acquire) as usize;
        decode_cause(&self.cause.iter().take(len).map(|byte| byte.load(Relaxed)).collect::<Vec<_>>())
    }
}

/// One endpoint's view of the mapping.
pub(crate) struct Segment {
    map: MmapRaw,
    capacity: usize,
    /// The index of this endpoint's state and outgoing ring.
    local_index: usize,
}

impl Segment {
    /// Computes the segment's size in bytes for `link_parameters`.
    pub(crate) fn compute_size(link_parameters: &Hello) -> usize {
        const STATE_BYTES: usize = size_of::<EndpointState>();
        const { assert!(cfg!(loom) || (STATE_BYTES == 1664 && 2 * STATE_BYTES <= PAGE_BYTES)) };
        PAGE_BYTES + 2 * ring::compute_capacity(link_parameters.max_frame, link_parameters.window)
    }

    pub(crate) fn map_memory(memory: &OwnedFd, link_parameters: &Hello, side: Side) -> io::Result<Self> {
        let len = Self::compute_size(link_parameters);
        os::check_memory(memory, len)?;
        let map = MmapOptions::new().len(len).populate().map_raw(memory)?;
        Ok(Self { map, capacity: (len - PAGE_BYTES) / 2, local_index: (side == Side::Answering).into() })
    }

    #[inline]
    fn get_endpoint(&self, endpoint_index: usize) -> &EndpointState {
        // SAFETY: the first page holds two `EndpointState`s, which are aligned and contain only atomics.
        unsafe { &*self.map.as_ptr().cast::<EndpointState>().add(endpoint_index) }
    }

    #[inline]
    pub(crate) fn local(&self) -> &EndpointState {
        self.get_endpoint(self.local_index)
    }

    #[inline]
    pub(crate) fn peer(&self) -> &EndpointState {
        self.get_endpoint(1 - self.local_index)
    }

    #[inline]
    fn outgoing_ring(&self) -> MappedRing<'_> {
        MappedRing { segment: self, endpoint_index: self.local_index }
    }

    #[inline]
    fn incoming_ring(&self) -> MappedRing<'_> {
        MappedRing { segment: self, endpoint_index: 1 - self.local_index }
    }
}

struct MappedRing<'s> {
    segment: &'s Segment,
    endpoint_index: usize,
}

impl MappedRing<'_> {
    #[inline]
    fn get_slice_ptr(&self, offset: usize, len: usize) -> *mut [u8] {
        let Segment { map, capacity, .. } = self.segment;
        assert!(offset.is_multiple_of(8) && offset + len <= *capacity);
        std::ptr::slice_from_raw_parts_mut(
            map.as_mut_ptr().wrapping_add(PAGE_BYTES + self.endpoint_index * capacity + offset),
            len,
        )
    }

    #[inline]
    fn get_word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned and within the mapping, and no borrowed frame overlaps it.
        unsafe { AtomicU64::from_ptr(self.get_slice_ptr(offset, 8).cast()) }
    }
}

impl RingMemory for MappedRing<'_> {
    #[inline]
    fn header(&self) -> &RingHeader {
        &self.segment.get_endpoint(self.endpoint_index).ring
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.segment.capacity
    }

    #[inline]
    fn read_word(&self, offset: usize) -> u64 {
        self.get_word(offset).load(Relaxed)
    }

    #[inline]
    fn write_word(&self, offset: usize, word: u64) {
        self.get_word(offset).store(word, Relaxed);
    }
}

/// This endpoint's unique handle to a segment's rings. The peer, a process of the same user and job, is trusted not
/// to modify borrowed frames. No value that it writes can cause an access outside the mapping.
pub(crate) struct Rings {
    segment: Arc<Segment>,
    writer: Writer,
    reader: Reader,
}

impl Rings {
    pub(crate) fn new(segment: Segment) -> (Self, Arc<Segment>) {
        let segment = Arc::new(segment);
        (Self { segment: segment.clone(), writer: Writer::default(), reader: Reader::default() }, segment)
    }

    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        let ring = self.segment.outgoing_ring();
        // SAFETY: the reader has released these bytes, and does not access them before `commit`.
        self.writer.reserve(&ring, len).map(|offset| unsafe { &mut *ring.get_slice_ptr(offset, len) })
    }

    /// Returns whether the peer must be woken.
    #[inline]
    pub(crate) fn commit(&mut self, len: usize) -> bool {
        self.writer.commit(&self.segment.outgoing_ring(), len)
    }

    #[inline]
    pub(crate) fn peek(&mut self, max_frame: usize) -> Result<Option<&[u8]>> {
        let ring = self.segment.incoming_ring();
        // SAFETY: the writer has committed these bytes, and will not reuse them before `release`.
        Ok(self.reader.peek(&ring, max_frame)?.map(|(offset, len)| unsafe { &*ring.get_slice_ptr(offset, len) }))
    }

    /// Returns whether the peer must be woken.
    #[inline]
    pub(crate) fn release(&mut self) -> bool {
        self.reader.release(&self.segment.incoming_ring())
    }

    #[inline]
    pub(crate) fn has_frame(&self) -> bool {
        self.reader.has_frame(&self.segment.incoming_ring())
    }

    pub(crate) fn has_capacity(&self, len: usize) -> bool {
        self.writer.has_capacity(&self.segment.outgoing_ring(), len)
    }

    /// Sets whether this endpoint requests a wakeup when a frame arrives, and when capacity is freed.
    pub(crate) fn set_sleeping(&self, wake_on_frame: bool, wake_on_capacity: bool) {
        self.segment.peer().ring.reader.set_sleeping(wake_on_frame);
        self.segment.local().ring.writer.set_sleeping(wake_on_capacity);
    }
}
