//! Arrays in the memory of a device.

use core::ptr;

/// A pointer to `len` elements in device memory. The emulator checks every access against `len`, and a GPU checks none.
///
/// Only kernels access the elements. [`Backend::launch`](crate::backend::Backend::launch) requires that all arrays in
/// their arguments are valid, which makes the access methods safe.
#[repr(C)]
pub(crate) struct Array<T> {
    start: *mut T,
    len: usize,
}

// SAFETY: an array is an address and a length, and only kernels dereference it.
unsafe impl<T> Send for Array<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Array<T> {}

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Array<T> {}

impl<T: Copy> Array<T> {
    pub(crate) const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };

    #[inline(always)]
    pub(crate) fn new(address: u64, len: usize) -> Self {
        Self { start: ptr::with_exposed_provenance_mut(address as usize), len }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// The `len` elements from index `start`.
    #[inline(always)]
    pub(crate) fn slice(self, start: usize, len: usize) -> Self {
        #[cfg(not(target_arch = "nvptx64"))]
        assert!(start + len <= self.len, "{len} elements from index {start} exceed an array of {}", self.len);
        Self { start: self.start.wrapping_add(start), len }
    }

    /// The same bytes as elements of `U`.
    #[inline(always)]
    pub(crate) fn cast<U>(self) -> Array<U> {
        Array { start: self.start.cast(), len: self.len * size_of::<T>() / size_of::<U>() }
    }

    #[inline(always)]
    pub(super) fn read(self, index: usize) -> T {
        // SAFETY: see the type's documentation.
        unsafe { self.slice(index, 1).start.read() }
    }

    #[inline(always)]
    pub(super) fn write(self, index: usize, value: T) {
        // SAFETY: see the type's documentation.
        unsafe { self.slice(index, 1).start.write(value) }
    }

    /// # Safety
    /// No thread writes the elements while the result is alive.
    #[inline(always)]
    pub(super) unsafe fn as_slice<'a>(self) -> &'a [T] {
        // SAFETY: the array is valid, and the caller excludes writes.
        unsafe { core::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// Nothing else accesses the elements while the result is alive.
    #[inline(always)]
    pub(super) unsafe fn as_mut_slice<'a>(self) -> &'a mut [T] {
        // SAFETY: the array is valid, and the caller has exclusive access.
        unsafe { core::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// Four floats that one instruction loads or stores.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Vector([f32; 4]);

impl Array<f32> {
    /// Reads the `N` floats from `index`. If `N` is 4, their address must be a multiple of 16.
    #[inline(always)]
    pub(super) fn read_chunk<const N: usize>(self, index: usize) -> [f32; N] {
        if N != 4 {
            return core::array::from_fn(|offset| self.read(index + offset));
        }
        let Vector(values) = self.select_vector(index).read(0);
        core::array::from_fn(|offset| values[offset])
    }

    /// Writes `values` from `index`, with the alignment that [`Self::read_chunk`] requires.
    #[inline(always)]
    pub(super) fn write_chunk<const N: usize>(self, index: usize, values: [f32; N]) {
        if N != 4 {
            return (0..N).for_each(|offset| self.write(index + offset, values[offset]));
        }
        self.select_vector(index).write(0, Vector(core::array::from_fn(|offset| values[offset])));
    }

    #[inline(always)]
    fn select_vector(self, index: usize) -> Array<Vector> {
        let vector = self.slice(index, 4).cast::<Vector>();
        #[cfg(not(target_arch = "nvptx64"))]
        assert!(vector.start.is_aligned(), "the vector at index {index} is not aligned");
        vector
    }
}

/// Defines atomic operations on one element, which return its previous value. The emulator runs one thread at a time.
macro_rules! define_atomic_operations {
    ($($name:ident($($operand:ident),+): $instruction:literal, |$previous:ident| $result:expr;)+) => {$(
        #[inline(always)]
        pub(super) fn $name(self, index: usize, $($operand: u32),+) -> u32 {
            let $previous;
            #[cfg(target_arch = "nvptx64")]
            // SAFETY: see the type's documentation.
            unsafe {
                core::arch::asm!(
                    $instruction, out(reg32) $previous, in(reg64) self.slice(index, 1).start, $(in(reg32) $operand,)+
                    options(nostack),
                );
            }
            #[cfg(not(target_arch = "nvptx64"))]
            {
                $previous = self.read(index);
                self.write(index, $result);
            }
            $previous
        }
    )+};
}

impl Array<u32> {
    define_atomic_operations! {
        fetch_add(value): "atom.add.u32 {}, [{}], {};", |previous| previous + value;
        fetch_or(value): "atom.or.b32 {}, [{}], {};", |previous| previous | value;
        fetch_min(value): "atom.min.u32 {}, [{}], {};", |previous| previous.min(value);
        compare_and_swap(expected, value): "atom.cas.b32 {}, [{}], {}, {};", |previous| {
            if previous == expected { value } else { previous }
        };
    }
}

/// Rows of floats at a fixed distance.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Matrix {
    pub(crate) values: Array<f32>,
    /// The number of floats from the start of one row to the start of the next.
    pub(crate) stride: usize,
}

impl Matrix {
    /// The first `width` floats of the row at `index`.
    #[inline(always)]
    pub(super) fn get_row(self, index: usize, width: usize) -> Array<f32> {
        self.values.slice(index * self.stride, width)
    }
}
