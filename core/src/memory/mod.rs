//! Storage: caller-provided bytes or, with the feature `alloc`, a heap with a budget.
//!
//! Every role takes a [`Memory`] and creates [`Buffer`]s from it, each with a limit. Caller-provided memory reserves a
//! buffer's whole limit at creation; on a heap the buffer grows on demand. Higher layers work the same on both.

#[allow(unsafe_code)]
mod buffer;
#[cfg(feature = "alloc")]
#[allow(unsafe_code)]
mod heap;

pub use buffer::Buffer;
#[cfg(feature = "alloc")]
pub use heap::Heap;

use core::mem::MaybeUninit;

use crate::debug::impl_debug;
use crate::{Result, ensure};

/// The alignment of every buffer: a cache line, or 8 bytes on 32-bit targets.
pub const ALIGN: usize = if cfg!(target_pointer_width = "64") { 64 } else { 8 };

/// The caller-provided bytes that a buffer of `element_count` values needs. A [`Memory`] needs the sum over its
/// buffers, and [`ALIGN`] more unless it starts aligned, as an [`Arena`] does.
pub const fn bytes_for<T>(element_count: usize) -> usize {
    size_of::<T>().saturating_mul(element_count).saturating_add(ALIGN - 1) / ALIGN * ALIGN
}

/// Returns the saturating sum of `sizes`.
pub(crate) const fn sum_sizes<const N: usize>(sizes: [usize; N]) -> usize {
    let (mut sum, mut index) = (0usize, 0);
    while index < N {
        (sum, index) = (sum.saturating_add(sizes[index]), index + 1);
    }
    sum
}

/// The saturating sum of `$bytes` over each `$table` of a slice, in a `const fn`, which cannot use iterators.
macro_rules! sum_sizes_over {
    ($tables:expr, |$table:ident| $bytes:expr) => {{
        let (mut sum, mut remaining) = (0usize, $tables);
        while let [$table, others @ ..] = remaining {
            (sum, remaining) = (sum.saturating_add($bytes), others);
        }
        sum
    }};
}
pub(crate) use sum_sizes_over;

/// An aligned array of `BYTES` bytes, for a `static` or the stack. It is uninitialised, so it needs no flash.
#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
#[cfg_attr(not(target_pointer_width = "64"), repr(align(8)))]
pub struct Arena<const BYTES: usize>([MaybeUninit<u8>; BYTES]);

impl_debug!([const BYTES: usize] Arena<BYTES> {});

impl<const BYTES: usize> Arena<BYTES> {
    /// An uninitialised arena.
    pub const EMPTY: Self = Self([MaybeUninit::uninit(); BYTES]);

    /// Returns a [`Memory`] over the whole arena. It can be called again once all its buffers are dropped.
    pub fn memory(&mut self) -> Memory<'_> {
        Memory::lent(&mut self.0)
    }
}

/// How allocations relate to a heap's budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "alloc"), allow(dead_code))]
pub(crate) enum Accounting {
    /// They are counted, and fail if they would exceed the budget.
    Budgeted,
    /// They are counted, and may exceed the budget.
    Overcommit,
    /// They are not counted.
    Uncounted,
}

/// A source of [`Buffer`]s.
pub struct Memory<'m>(Source<'m>);

impl_debug!([] Memory<'_> {});

enum Source<'m> {
    CallerProvided(&'m mut [MaybeUninit<u8>]),
    #[cfg(feature = "alloc")]
    Heap(Heap),
}

impl<'m> Memory<'m> {
    /// Creates a bump allocator over `bytes`, which need not be initialised. A dropped buffer's bytes are not reused.
    pub fn lent(bytes: &'m mut [MaybeUninit<u8>]) -> Self {
        let padding = bytes.as_ptr().align_offset(ALIGN).min(bytes.len());
        Self(Source::CallerProvided(&mut bytes[padding..]))
    }

    /// Creates storage whose buffers grow on `heap`.
    #[cfg(feature = "alloc")]
    pub fn growable(heap: Heap) -> Self {
        Self(Source::Heap(heap))
    }

    /// The heap, if this storage is growable.
    #[cfg(feature = "alloc")]
    pub fn heap(&self) -> Option<&Heap> {
        match &self.0 {
            Source::CallerProvided(_) => None,
            Source::Heap(heap) => Some(heap),
        }
    }

    /// Whether buffers grow on a heap.
    pub(crate) fn is_growable(&self) -> bool {
        !matches!(self.0, Source::CallerProvided(_))
    }

    /// Creates an empty buffer for up to `limit` values.
    ///
    /// # Errors
    /// `Full` if too few caller-provided bytes are left.
    pub fn buffer<T>(&mut self, limit: usize) -> Result<Buffer<'m, T>> {
        match &mut self.0 {
            Source::CallerProvided(remaining) => {
                split_off_bytes(remaining, bytes_for::<T>(limit)).map(|bytes| Buffer::from_bytes(bytes, limit))
            }
            #[cfg(feature = "alloc")]
            Source::Heap(heap) => Ok(Buffer::growable(heap.clone(), limit)),
        }
    }

    /// Calls `allocate` with a view of this memory whose buffers follow `accounting` for their whole lifetime.
    /// Caller-provided memory has no budget, and ignores `accounting`.
    #[inline(always)]
    pub(crate) fn with_accounting<T>(&mut self, _accounting: Accounting, allocate: impl FnOnce(&mut Self) -> T) -> T {
        #[cfg(feature = "alloc")]
        if let Some(heap) = self.heap() {
            return allocate(&mut Self::growable(heap.with_accounting(_accounting)));
        }
        allocate(self)
    }

    /// Returns a `Full` error if this is a heap, and `bytes` more would exceed its budget.
    pub(crate) fn check_budget(&self, _bytes: usize) -> Result<()> {
        match &self.0 {
            Source::CallerProvided(_) => Ok(()),
            #[cfg(feature = "alloc")]
            Source::Heap(heap) => heap.check_budget(_bytes),
        }
    }

    /// Returns `Full` if fewer than `bytes()` caller-provided bytes are left. They are never reclaimed, so check before
    /// creating the first of several buffers.
    pub(crate) fn check_capacity(&self, bytes: impl FnOnce() -> usize) -> Result<()> {
        match &self.0 {
            Source::CallerProvided(remaining) => check_remaining(bytes(), remaining.len()),
            #[cfg(feature = "alloc")]
            Source::Heap(_) => Ok(()),
        }
    }

    /// Creates a buffer of `element_count` copies of `value`, whose limit is `element_count`.
    ///
    /// # Errors
    /// `Full` if the memory is exhausted.
    pub fn filled<T: Clone>(&mut self, element_count: usize, value: T) -> Result<Buffer<'m, T>> {
        let mut buffer = self.buffer(element_count)?;
        buffer.resize(element_count, value)?;
        Ok(buffer)
    }
}

fn check_remaining(required_bytes: usize, remaining_bytes: usize) -> Result<()> {
    ensure!(
        required_bytes <= remaining_bytes,
        Full("out of memory"),
        "out of memory: {required_bytes} bytes needed, {remaining_bytes} left"
    );
    Ok(())
}

fn split_off_bytes<'m>(
    remaining: &mut &'m mut [MaybeUninit<u8>],
    required_bytes: usize,
) -> Result<&'m mut [MaybeUninit<u8>]> {
    check_remaining(required_bytes, remaining.len())?;
    let (bytes, tail) = core::mem::take(remaining).split_at_mut(required_bytes);
    *remaining = tail;
    Ok(bytes)
}
