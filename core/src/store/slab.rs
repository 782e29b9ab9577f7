//! An array of fixed-length rows, indexed by slot, in chunks that never move.

use bytemuck::Pod;

use super::row_store::ABSENT;
use crate::Result;
use crate::memory::{Accounting, Buffer, Memory};
use crate::simd::{CAN_PREFETCH, prefetch};

/// The approximate size of a growable slab's first chunk. Each later chunk is twice as large.
const FIRST_CHUNK_BYTES: usize = 4 << 10;
/// The approximate maximum size of a chunk: large enough for huge pages, and small enough to leave partly unused.
const MAX_CHUNK_BYTES: usize = 8 << 20;

/// `stride` values for each slot, which are zero until written.
pub(super) struct Slab<'m, T> {
    /// All slots of a fixed-size slab, or the first tier of a tiered one.
    head: Buffer<'m, T>,
    chunks: Buffer<'m, Buffer<'m, T>>,
    stride: usize,
    capacity: usize,
    /// The base-2 logarithms of the slot counts of the first chunk and of the largest.
    first_chunk_bits: u32,
    max_chunk_bits: u32,
    /// Added to a slot, so that the first slot of a chunk maps to that chunk's slot count.
    slot_offset: usize,
}

impl<'m, T: Pod> Slab<'m, T> {
    /// A slab of exactly `capacity` slots, or a growable one if `capacity` is `None`.
    pub(super) fn new(stride: usize, capacity: Option<usize>, memory: &mut Memory<'m>) -> Result<Self> {
        let head = allocate_zeroed(capacity.unwrap_or(0).saturating_mul(stride), memory)?;
        let compute_bits = |bytes: usize| bytes.div_ceil((stride * size_of::<T>()).max(1)).next_power_of_two().ilog2();
        let (chunks, first_chunk_bits, max_chunk_bits) = match cfg!(feature = "alloc") && capacity.is_none() {
            true => (
                memory.with_accounting(Accounting::Overcommit, |memory| memory.buffer(usize::MAX))?,
                compute_bits(FIRST_CHUNK_BYTES),
                compute_bits(MAX_CHUNK_BYTES),
            ),
            false => (Buffer::empty(), 0, 0),
        };
        let capacity = if stride == 0 { usize::MAX } else { capacity.unwrap_or(0) };
        Ok(Self {
            head,
            chunks,
            stride,
            capacity,
            first_chunk_bits,
            max_chunk_bits,
            slot_offset: 1 << first_chunk_bits,
        })
    }

    /// A slab of `fast_len` slots in `fast_memory`, if there is one, followed by `host_len` slots in `memory`.
    #[cfg(feature = "cache")]
    pub(super) fn new_tiered(
        stride: usize,
        [fast_len, host_len]: [usize; 2],
        memory: &mut Memory<'m>,
        fast_memory: Option<&mut Memory<'m>>,
    ) -> Result<Self> {
        let fast_tier = Self::new(stride, Some(fast_len), fast_memory.unwrap_or(memory))?;
        let (mut chunks, bits) = (memory.buffer(1)?, host_len.next_power_of_two().ilog2());
        chunks.push(allocate_zeroed(host_len.saturating_mul(stride), memory)?)?;
        let (capacity, slot_offset) =
            (fast_tier.capacity.saturating_add(host_len), (1usize << bits).wrapping_sub(fast_len));
        Ok(Self { chunks, capacity, first_chunk_bits: bits, max_chunk_bits: bits, slot_offset, ..fast_tier })
    }

    #[cfg(feature = "cache")]
    pub(super) fn fast_tier(&self) -> &[T] {
        &self.head
    }

    /// Swaps the row at `fast_slot`, in the first tier, with the one at `host_slot`, in the second.
    #[cfg(feature = "cache")]
    pub(super) fn swap_rows(&mut self, fast_slot: u32, host_slot: u32) {
        let (chunk, start) = self.locate_slot(host_slot, self.stride);
        let host_row = &mut self.chunks[chunk][start..][..self.stride];
        self.head[fast_slot as usize * self.stride..][..self.stride].swap_with_slice(host_row);
    }

    #[inline]
    fn compute_chunk_len(&self, chunk_index: usize) -> usize {
        1 << (self.first_chunk_bits as usize + chunk_index).min(self.max_chunk_bits as usize)
    }

    /// The bytes that [`Self::reserve`] allocates for `slot_count`.
    pub(super) fn compute_growth_bytes(&self, slot_count: usize) -> usize {
        let (mut capacity, mut chunk_count) = (self.capacity, self.chunks.len());
        while cfg!(feature = "alloc") && capacity < slot_count {
            (capacity, chunk_count) = (capacity + self.compute_chunk_len(chunk_count), chunk_count + 1);
        }
        (capacity - self.capacity).saturating_mul(self.stride * size_of::<T>())
    }

    /// Grows the slab to at least `slot_count` slots.
    #[inline]
    pub(super) fn reserve(&mut self, slot_count: usize, memory: &mut Memory<'m>) -> Result<()> {
        // Only a slab on a heap is growable.
        while cfg!(feature = "alloc") && self.capacity < slot_count {
            let chunk_len = self.compute_chunk_len(self.chunks.len());
            self.chunks.push(allocate_zeroed(chunk_len * self.stride, memory)?)?;
            self.capacity += chunk_len;
        }
        Ok(())
    }

    /// The chunk of a `slot` that is not in `head`, and the offset of its values in that chunk.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn locate_slot(&self, slot: u32, stride: usize) -> (usize, usize) {
        let shifted = (slot as usize).wrapping_add(self.slot_offset);
        let bits = (shifted | 1).ilog2().min(self.max_chunk_bits);
        ((bits - self.first_chunk_bits) as usize + (shifted >> bits) - 1, (shifted & ((1 << bits) - 1)) * stride)
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_row(&self, slot: u32) -> &[T] {
        self.get_sized_row(slot, self.stride)
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_row_mut(&mut self, slot: u32) -> &mut [T] {
        self.get_sized_row_mut(slot, self.stride)
    }

    /// [`Self::get_row`], for a kernel that knows this slab's `stride` at compile time.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_sized_row(&self, slot: u32, stride: usize) -> &[T] {
        let start = slot as usize * stride;
        if start + stride <= self.head.len() {
            return &self.head[start..start + stride];
        }
        let (chunk, start) = self.locate_slot(slot, stride);
        &self.chunks[chunk][start..start + stride]
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_sized_row_mut(&mut self, slot: u32, stride: usize) -> &mut [T] {
        let start = slot as usize * stride;
        if start + stride <= self.head.len() {
            return &mut self.head[start..start + stride];
        }
        let (chunk, start) = self.locate_slot(slot, stride);
        &mut self.chunks[chunk][start..start + stride]
    }

    /// Prefetches the rows at those of `slots` that are not [`ABSENT`].
    #[inline(always)]
    pub(super) fn prefetch_rows(&self, slots: &[u32], stride: usize) {
        let head = &*self.head;
        for &slot in if stride == 0 || !CAN_PREFETCH { &[] } else { slots } {
            // `ABSENT` is never in `head`, so a row of `head` takes one comparison.
            let start = slot as usize * stride;
            match head.get(start..start + stride) {
                Some(row) => prefetch(row),
                None if slot != ABSENT => prefetch(self.get_sized_row(slot, stride)),
                None => {}
            }
        }
    }
}

/// A buffer of `len` zeros. New buffers are already zero, so this touches none of its pages.
pub(super) fn allocate_zeroed<'m, T: Pod>(len: usize, memory: &mut Memory<'m>) -> Result<Buffer<'m, T>> {
    let mut buffer = memory.buffer(len)?;
    buffer.resize_for_overwrite(len)?;
    Ok(buffer)
}
