//! Storage that the host and the devices share. The parent module defines who may access it when.

use core::cell::{Cell, UnsafeCell};
use core::ops::Range;

use crate::Result;
use crate::memory::{Buffer, Memory};

/// An `UnsafeCell` that threads can share. Its users synchronize access themselves.
pub(super) struct SyncUnsafeCell<T>(UnsafeCell<T>);

// SAFETY: the value is accessed only through `unsafe` methods, whose callers exclude data races.
unsafe impl<T: Send> Sync for SyncUnsafeCell<T> {}

impl<T> SyncUnsafeCell<T> {
    pub(super) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    /// No other access to the value occurs during the lifetime of the result.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn get(&self) -> &mut T {
        // SAFETY: the caller guarantees exclusive access.
        unsafe { &mut *self.0.get() }
    }
}

/// An array whose disjoint ranges different threads may access concurrently.
pub(super) struct Tensor<'m>(SyncUnsafeCell<Buffer<'m, Cell<f32>>>);

impl<'m> Tensor<'m> {
    pub(super) fn new(memory: &mut Memory<'m>, limit: usize) -> Result<Self> {
        Ok(Self(SyncUnsafeCell::new(memory.buffer(limit)?)))
    }

    /// Extends the tensor with `fill` to at least `len` values. A tensor whose limit is 0 stays empty.
    ///
    /// # Safety
    /// No range of the tensor is borrowed.
    pub(super) unsafe fn grow(&self, len: usize, fill: f32) -> Result<()> {
        // SAFETY: the caller guarantees exclusive access.
        let cells = unsafe { self.0.get() };
        if cells.limit() == 0 || len <= cells.len() { Ok(()) } else { cells.resize(len, Cell::new(fill)) }
    }

    fn get_range_ptr(&self, range: Range<usize>) -> *mut [f32] {
        // SAFETY: only `grow` changes the buffer itself, and it never runs concurrently with another access.
        let cells = &unsafe { &*self.0.0.get() }[range];
        core::ptr::from_ref(cells) as *mut [f32]
    }

    /// # Safety
    /// Nothing writes to `range` during the lifetime of the result.
    pub(super) unsafe fn read(&self, range: Range<usize>) -> &[f32] {
        // SAFETY: a `Cell<f32>` has the layout of an `f32`, and the caller excludes writes.
        unsafe { &*self.get_range_ptr(range) }
    }

    /// # Safety
    /// Nothing else reads or writes `range` during the lifetime of the result.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn write(&self, range: Range<usize>) -> &mut [f32] {
        // SAFETY: cells may be written through a shared reference, and the caller excludes other accesses.
        unsafe { &mut *self.get_range_ptr(range) }
    }
}
