//! A single-producer, single-consumer ring buffer of frames. Either side may sleep.
//!
//! Positions count bytes and never wrap. A record is a length word followed by the frame, padded to whole cache
//! lines. A record is always contiguous: [`SKIP_MARKER`] in a length word makes the reader continue at offset 0.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU64, fence};

use embersync_core::{Result, ensure};
#[cfg(loom)]
use loom::sync::atomic::{AtomicU64, fence};

const SKIP_MARKER: u64 = u64::MAX;
const WORD_BYTES: usize = 8;
const CACHE_LINE_BYTES: usize = 64;

const fn compute_record_size(len: usize) -> usize {
    (WORD_BYTES + len).next_multiple_of(CACHE_LINE_BYTES)
}

/// Computes a ring's size in bytes. It holds at least two records of `max_frame`, so one always fits in an empty ring.
pub(crate) fn compute_capacity(max_frame: usize, window: usize) -> usize {
    window.next_multiple_of(CACHE_LINE_BYTES).max(2 * compute_record_size(max_frame))
}

/// An atomic word padded to two cache lines against false sharing, because CPUs prefetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct CachePadded(pub(crate) AtomicU64);

/// The state that the reader or the writer publishes to the other side.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursor {
    position: CachePadded,
    is_sleeping: CachePadded,
}

impl Cursor {
    /// Stores `position`, and returns whether the `other` side must be woken.
    #[inline]
    fn publish_position(&self, position: u64, other: &Self) -> bool {
        // Acquired by `Writer::has_capacity` or `Reader::has_frame`.
        self.position.0.store(position, Release);
        // Pairs with the fence in `set_sleeping`: either the other side loads this position, or this side
        // loads its flag.
        fence(SeqCst);
        other.is_sleeping.0.load(Relaxed) != 0 && other.is_sleeping.0.swap(0, Relaxed) != 0
    }

    /// Sets or clears the wakeup request. After setting it, check the ring again before sleeping.
    pub(crate) fn set_sleeping(&self, is_sleeping: bool) {
        self.is_sleeping.0.store(is_sleeping.into(), Relaxed);
        fence(SeqCst);
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct RingHeader {
    pub(crate) writer: Cursor,
    pub(crate) reader: Cursor,
}

/// The memory of one ring.
pub(crate) trait RingMemory {
    fn header(&self) -> &RingHeader;
    fn capacity(&self) -> usize;
    fn read_word(&self, offset: usize) -> u64;
    fn write_word(&self, offset: usize, word: u64);

    #[inline]
    fn to_offset(&self, position: u64) -> usize {
        (position % self.capacity() as u64) as usize
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    position: u64,
    /// The last loaded position of the reader, which avoids most loads from the reader's cache line.
    cached_read_position: u64,
    /// The position of the reserved record, and the length of its frame.
    reserved: Option<(u64, usize)>,
}

impl Writer {
    #[inline]
    fn find_record_start(&self, memory: &impl RingMemory, len: usize) -> u64 {
        let remaining = memory.capacity() - memory.to_offset(self.position);
        self.position + if compute_record_size(len) <= remaining { 0 } else { remaining as u64 }
    }

    #[inline]
    fn record_fits(memory: &impl RingMemory, start: u64, len: usize, read_position: u64) -> bool {
        (start + compute_record_size(len) as u64).wrapping_sub(read_position) <= memory.capacity() as u64
    }

    pub(crate) fn has_capacity(&self, memory: &impl RingMemory, len: usize) -> bool {
        Self::record_fits(
            memory,
            self.find_record_start(memory, len),
            len,
            memory.header().reader.position.0.load(Acquire),
        )
    }

    /// Returns the offset at which to write a frame of `len` bytes, or `None` if the ring is full.
    #[inline]
    pub(crate) fn reserve(&mut self, memory: &impl RingMemory, len: usize) -> Option<usize> {
        let start = self.find_record_start(memory, len);
        if !Self::record_fits(memory, start, len, self.cached_read_position) {
            // Released by `Reader::release`, after the last use of the bytes.
            self.cached_read_position = memory.header().reader.position.0.load(Acquire);
        }
        self.reserved = Self::record_fits(memory, start, len, self.cached_read_position).then_some((start, len));
        self.reserved.map(|_| memory.to_offset(start) + WORD_BYTES)
    }

    /// Publishes the first `len` reserved bytes as a frame, and returns whether the reader must be woken.
    #[inline]
    pub(crate) fn commit(&mut self, memory: &impl RingMemory, len: usize) -> bool {
        let Some((start, reserved)) = self.reserved.take() else { return false };
        let len = len.min(reserved);
        if start != self.position {
            memory.write_word(memory.to_offset(self.position), SKIP_MARKER);
        }
        memory.write_word(memory.to_offset(start), len as u64);
        self.position = start + compute_record_size(len) as u64;
        memory.header().writer.publish_position(self.position, &memory.header().reader)
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    position: u64,
    /// The position of the peeked record, and the length of its frame.
    peeked: Option<(u64, usize)>,
}

impl Reader {
    #[inline]
    pub(crate) fn has_frame(&self, memory: &impl RingMemory) -> bool {
        // Released by `Writer::commit`, after the frame and its length were written.
        memory.header().writer.position.0.load(Acquire) != self.position
    }

    /// Returns the offset and length of the oldest frame. The range is in bounds even if `memory` is corrupt.
    #[inline]
    pub(crate) fn peek(&mut self, memory: &impl RingMemory, max_frame: usize) -> Result<Option<(usize, usize)>> {
        if self.peeked.is_none() && self.has_frame(memory) {
            let (mut start, mut offset) = (self.position, memory.to_offset(self.position));
            let mut len = memory.read_word(offset);
            if len == SKIP_MARKER {
                (start, offset, len) = (start + (memory.capacity() - offset) as u64, 0, memory.read_word(0));
            }
            let is_valid = len <= max_frame as u64 && offset + compute_record_size(len as usize) <= memory.capacity();
            ensure!(is_valid, Corrupt, "corrupt frame in shared memory: invalid length {len} at offset {offset}");
            self.peeked = Some((start, len as usize));
        }
        Ok(self.peeked.map(|(start, len)| (memory.to_offset(start) + WORD_BYTES, len)))
    }

    /// Frees the peeked frame, and returns whether the writer must be woken.
    #[inline]
    pub(crate) fn release(&mut self, memory: &impl RingMemory) -> bool {
        let Some((start, len)) = self.peeked.take() else { return false };
        self.position = start + compute_record_size(len) as u64;
        memory.header().reader.publish_position(self.position, &memory.header().writer)
    }
}

/// Run with `RUSTFLAGS="--cfg loom" cargo test -p embersync-shm --lib`.
#[cfg(all(test, loom))]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::{Arc, mpsc};

    use super::*;

    /// Ring memory in which loom detects a data race on any word.
    struct LoomMemory {
        header: RingHeader,
        words: Vec<UnsafeCell<u64>>,
    }

    #[allow(unsafe_code)]
    impl RingMemory for LoomMemory {
        fn header(&self) -> &RingHeader {
            &self.header
        }

        fn capacity(&self) -> usize {
            self.words.len() * WORD_BYTES
        }

        fn read_word(&self, offset: usize) -> u64 {
            // SAFETY: loom runs one thread at a time, and fails the test on a race.
            self.words[offset / WORD_BYTES].with(|word| unsafe { *word })
        }

        fn write_word(&self, offset: usize, word: u64) {
            // SAFETY: as above.
            self.words[offset / WORD_BYTES].with_mut(|cell| unsafe { *cell = word });
        }
    }

    /// Sleeps with the same protocol as a link. A lost wakeup is a deadlock, which loom reports.
    fn wait_for_wakeup(cursor: &Cursor, wakeups: &mpsc::Receiver<()>, is_ready: impl Fn() -> bool) {
        cursor.set_sleeping(true);
        if !is_ready() {
            wakeups.recv().unwrap();
        }
        cursor.set_sleeping(false);
    }

    #[test]
    fn frames_arrive_intact_and_no_wakeup_is_lost() {
        // These lengths fill the ring, wrap around with a skip marker, and reuse bytes.
        const FRAME_LENS: [usize; 4] = [200, 8, 200, 120];
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let words = (0..compute_capacity(200, 0) / WORD_BYTES).map(|_| UnsafeCell::new(0)).collect();
            let memory = Arc::new(LoomMemory { header: RingHeader::default(), words });
            let ((wake_reader, reader_wakeups), (wake_writer, writer_wakeups)) = (mpsc::channel(), mpsc::channel());
            let list_frames = || FRAME_LENS.into_iter().zip(1..);

            let writer_memory = memory.clone();
            let writer_thread = loom::thread::spawn(move || {
                let (memory, mut writer) = (&*writer_memory, Writer::default());
                for (len, sequence_number) in list_frames() {
                    let offset = loop {
                        match writer.reserve(memory, len) {
                            Some(offset) => break offset,
                            None => wait_for_wakeup(&memory.header.writer, &writer_wakeups, || {
                                writer.has_capacity(memory, len)
                            }),
                        }
                    };
                    (0..len)
                        .step_by(WORD_BYTES)
                        .for_each(|word_offset| memory.write_word(offset + word_offset, sequence_number));
                    if writer.commit(memory, len) {
                        wake_reader.send(()).unwrap();
                    }
                }
                writer_wakeups
            });

            let (memory, mut reader) = (&*memory, Reader::default());
            for (expected_len, sequence_number) in list_frames() {
                let (offset, len) = loop {
                    match reader.peek(memory, 200).unwrap() {
                        Some(frame) => break frame,
                        None => wait_for_wakeup(&memory.header.reader, &reader_wakeups, || reader.has_frame(memory)),
                    }
                };
                assert_eq!(len, expected_len);
                assert!(
                    (0..len)
                        .step_by(WORD_BYTES)
                        .all(|word_offset| memory.read_word(offset + word_offset) == sequence_number)
                );
                if reader.release(memory) {
                    wake_writer.send(()).unwrap();
                }
            }
            drop(writer_thread.join().unwrap());
        });
    }
}
