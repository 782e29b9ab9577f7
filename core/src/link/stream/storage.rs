//! The memory in which a stream link stores its frames.

use core::ops::Range;

use crate::memory::Buffer;

/// A byte array that is aligned to 8 bytes and accessed by range.
///
/// Between `peek` and `release`, and between `reserve` and `commit`, no other method of a
/// [`StreamLink`](super::StreamLink) accesses or moves the frame's bytes. If the storage borrows only the requested
/// range, another thread can therefore send heartbeats while a frame is in use.
pub trait Storage {
    /// The bytes of `range`.
    fn bytes(&self, range: Range<usize>) -> &[u8];

    /// The bytes of `range`, for writing.
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8];

    /// Copies the range `from` to the offset `to`, which is at most `from.start`. The ranges may overlap.
    fn copy(&mut self, from: Range<usize>, to: usize);
}

impl Storage for Buffer<'_, u64> {
    #[inline]
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        &bytemuck::cast_slice(self)[range]
    }

    #[inline]
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(self)[range]
    }

    fn copy(&mut self, from: Range<usize>, to: usize) {
        let bytes = bytemuck::cast_slice_mut::<u64, u8>(self);
        if cfg!(target_pointer_width = "64") {
            return bytes.copy_within(from, to);
        }
        // On a microcontroller this would be the only use of `memmove`, which is large.
        from.zip(to..).for_each(|(from, to)| bytes[to] = bytes[from]);
    }
}
