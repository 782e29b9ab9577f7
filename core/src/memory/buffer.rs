//! A vector with a maximum length, on caller-provided memory or a heap.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use bytemuck::Pod;

#[cfg(feature = "alloc")]
use super::Heap;
use super::{ALIGN, bytes_for};
use crate::debug::impl_debug;
use crate::{Result, ensure};

/// A vector with fallible growth, which [`Memory`](super::Memory) creates.
///
/// A method that grows it returns `Full`, and changes nothing, if the new length exceeds [`limit`](Self::limit) or the
/// allocation fails.
pub struct Buffer<'m, T> {
    /// The allocation for `capacity` values, of which the first `len` are valid. If `T` is `Pod`, every byte of the
    /// allocation is initialised.
    start: NonNull<T>,
    len: usize,
    capacity: usize,
    limit: usize,
    #[cfg(feature = "alloc")]
    heap: Option<Heap>,
    marker: PhantomData<(&'m (), T)>,
}

impl_debug!([T] Buffer<'_, T> { len, capacity, limit });

// SAFETY: a buffer owns its values, as a `Vec` does, and a `Heap` is `Send`.
unsafe impl<T: Send> Send for Buffer<'_, T> {}
// SAFETY: a shared reference to a buffer exposes only `&[T]`.
unsafe impl<T: Sync> Sync for Buffer<'_, T> {}

impl<'m, T> Buffer<'m, T> {
    /// Creates a buffer whose limit is 0.
    pub const fn empty() -> Self {
        const { assert!(align_of::<T>() <= ALIGN && size_of::<T>() > 0) };
        Self {
            start: NonNull::dangling(),
            len: 0,
            capacity: 0,
            limit: 0,
            #[cfg(feature = "alloc")]
            heap: None,
            marker: PhantomData,
        }
    }

    pub(super) fn from_bytes(bytes: &'m mut [MaybeUninit<u8>], limit: usize) -> Self {
        let mut buffer = Self::empty();
        if limit > 0 {
            assert!(bytes.len() >= bytes_for::<T>(limit) && bytes.as_ptr().cast::<T>().is_aligned());
            bytes.fill(MaybeUninit::new(0));
            (buffer.start, buffer.capacity, buffer.limit) = (NonNull::from(bytes).cast(), limit, limit);
        }
        buffer
    }

    #[cfg(feature = "alloc")]
    pub(super) fn growable(heap: Heap, limit: usize) -> Self {
        let mut buffer = Self::empty();
        (buffer.heap, buffer.limit) = (Some(heap), limit);
        buffer
    }

    /// The maximum length of this buffer.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Ensures capacity for `required_len` values in total.
    #[inline]
    pub fn reserve(&mut self, required_len: usize) -> Result<()> {
        if required_len <= self.capacity { Ok(()) } else { self.grow(required_len) }
    }

    #[cold]
    fn grow(&mut self, required_len: usize) -> Result<()> {
        check_limit(required_len, self.limit)?;
        #[cfg(feature = "alloc")]
        if let Some(heap) = &self.heap {
            // The extra quarter avoids reallocation when the sizes of steps vary slightly.
            let capacity = required_len.saturating_add(required_len / 4).max(self.capacity * 2).min(self.limit);
            let start = heap.allocate(Self::compute_layout(capacity)?)?.cast();
            // SAFETY: the new allocation does not overlap the old one, and holds more than `len` values.
            unsafe { ptr::copy_nonoverlapping(self.start.as_ptr(), start.as_ptr(), self.len) };
            self.deallocate();
            (self.start, self.capacity) = (start, capacity);
        }
        Ok(())
    }

    #[cfg(feature = "alloc")]
    fn compute_layout(capacity: usize) -> Result<core::alloc::Layout> {
        core::alloc::Layout::from_size_align(bytes_for::<T>(capacity), ALIGN)
            .map_err(|_| crate::error!(Full, "out of memory: {capacity} values exceed the address space"))
    }

    /// Frees the allocation without dropping its values. The caller must not use `start` afterwards.
    #[cfg(feature = "alloc")]
    fn deallocate(&mut self) {
        if let (Some(heap), 1.., Ok(layout)) = (&self.heap, self.capacity, Self::compute_layout(self.capacity)) {
            // SAFETY: `grow` allocated this pointer from this heap with this layout.
            unsafe { heap.release(self.start.cast(), layout) };
        }
    }

    /// Appends `value`.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<()> {
        self.reserve(self.len + 1)?;
        // SAFETY: `len` is below the capacity, and no valid value is at that index.
        unsafe { self.start.add(self.len).write(value) };
        self.len += 1;
        Ok(())
    }

    /// Removes and returns the last value.
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the value is valid, and the reduced length prevents a second read or drop.
        Some(unsafe { self.start.add(self.len).read() })
    }

    /// Drops all values past the first `len`.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        if let Some(tail) = self.get_mut(len..).map(ptr::from_mut) {
            self.len = len;
            // SAFETY: the values are valid, and the reduced length prevents a second drop.
            unsafe { tail.drop_in_place() };
        }
    }

    /// Drops all values and keeps the capacity.
    #[inline]
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops all values and, on a heap, frees the allocation.
    pub(crate) fn release_memory(&mut self) {
        self.clear();
        #[cfg(feature = "alloc")]
        if self.heap.is_some() {
            self.deallocate();
            (self.start, self.capacity) = (NonNull::dangling(), 0);
        }
    }

    /// Truncates to `len`, or extends to it with copies of `value`.
    pub fn resize(&mut self, len: usize, value: T) -> Result<()>
    where
        T: Clone,
    {
        self.reserve(len)?;
        self.truncate(len);
        (self.len..len).try_for_each(|_| self.push(value.clone()))
    }
}

impl<T: Pod> Buffer<'_, T> {
    /// Sets the length to `len` without writing. The added values are unspecified.
    #[inline]
    pub fn resize_for_overwrite(&mut self, len: usize) -> Result<()> {
        self.reserve(len)?;
        self.len = len;
        Ok(())
    }

    /// Appends `values`.
    #[inline]
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        let old_len = self.len;
        self.resize_for_overwrite(old_len + values.len())?;
        self[old_len..].copy_from_slice(values);
        Ok(())
    }
}

fn check_limit(required_len: usize, limit: usize) -> Result<()> {
    ensure!(required_len <= limit, Full("a buffer is full"), "buffer length {required_len} exceeds limit {limit}");
    Ok(())
}

impl<T> Deref for Buffer<'_, T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` values are valid.
        unsafe { core::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Buffer<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` values are valid, and `self` is borrowed exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for Buffer<'_, T> {
    fn drop(&mut self) {
        self.clear();
        #[cfg(feature = "alloc")]
        self.deallocate();
    }
}
