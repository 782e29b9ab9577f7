//! The destination of a read: a frame, or scattered rows of the caller's array.

use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

use fearless_simd::Level;

use crate::simd::{copy_row, dispatch, for_width};

/// A caller's array that several shards fill concurrently, each at different rows.
pub(crate) struct SharedRows<'a> {
    floats: NonNull<[f32]>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: this is a `&mut [f32]`.
unsafe impl Send for SharedRows<'_> {}
// SAFETY: a shared reference allows writes only through `get_row`, whose callers use disjoint rows.
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub(crate) fn new(floats: &'a mut [f32]) -> Self {
        Self { floats: floats.into(), borrow: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.floats.len()
    }

    pub(crate) fn as_mut_slice(&mut self) -> &mut [f32] {
        // SAFETY: `self` is borrowed exclusively, so no row is borrowed.
        unsafe { self.floats.as_mut() }
    }

    /// # Safety
    /// Nothing else accesses the row at `position` while the result is alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn get_row(&self, position: usize, width: usize) -> &mut [f32] {
        assert!((position as u64).saturating_add(1).saturating_mul(width as u64) <= self.len() as u64);
        // SAFETY: the row is inside the array, and the caller has exclusive access to it.
        unsafe { core::slice::from_raw_parts_mut(self.floats.cast::<f32>().add(position * width).as_ptr(), width) }
    }

    /// # Safety
    /// Nothing else accesses the rows of `width` floats at `positions` while the result is alive.
    pub(crate) unsafe fn select_rows<'b>(&'b self, positions: &'b [u32], width: usize) -> RowsMut<'b> {
        RowsMut { floats: SharedRows { floats: self.floats, borrow: PhantomData }, selection: Some((positions, width)) }
    }
}

/// The output rows of a read, which need not be contiguous.
pub struct RowsMut<'a> {
    floats: SharedRows<'a>,
    /// The positions that this value owns in a shared array, and the row width that they refer to.
    selection: Option<(&'a [u32], usize)>,
}

impl<'a> RowsMut<'a> {
    /// Consecutive rows in `floats`.
    pub fn packed(floats: &'a mut [f32]) -> Self {
        Self { floats: SharedRows::new(floats), selection: None }
    }

    /// The same rows, for a shorter lifetime.
    pub(crate) fn reborrow(&mut self) -> RowsMut<'_> {
        RowsMut { floats: SharedRows { floats: self.floats.floats, borrow: PhantomData }, selection: self.selection }
    }

    /// Fills the output from consecutive `rows` of `width` floats.
    pub(crate) fn copy_from(mut self, level: Level, width: usize, rows: &[f32]) {
        dispatch!(level, simd => for_width!(width, |width| {
            for (index, row) in rows.chunks_exact(width).enumerate() {
                copy_row(simd, self.get_row(index, width), row);
            }
        }));
    }

    /// The output row at `index`.
    ///
    /// # Panics
    /// If `index` is out of bounds, or `width` is not the width of the content that is being read.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub fn get_row(&mut self, index: usize, width: usize) -> &mut [f32] {
        let position = self.selection.map_or(index, |(positions, selected_width)| {
            // Safe code can pass any width, and rows of another width would overlap those of other shards.
            assert!(width == selected_width);
            positions[index] as usize
        });
        // SAFETY: this value owns the whole array or the selected rows, and `&mut self` allows one borrow at a time.
        unsafe { self.floats.get_row(position, width) }
    }
}

impl fmt::Debug for RowsMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RowsMut").finish_non_exhaustive()
    }
}
