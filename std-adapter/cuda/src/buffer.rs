//! Owned and borrowed device memory.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use embersync_core::{Result, ensure, error};

use crate::backend::MemoryKind;
use crate::device::{Device, Queue};
use crate::kernels::array::Array;

/// An owned array. Dropping it waits for the device.
pub(crate) struct Allocation<T: Copy> {
    pub(crate) array: Array<T>,
    /// `None` if the array is empty.
    owner: Option<(Device, MemoryKind)>,
}

impl<T: Copy> Default for Allocation<T> {
    fn default() -> Self {
        Self { array: Array::EMPTY, owner: None }
    }
}

impl<T: Copy> Allocation<T> {
    /// Allocates `len` uninitialized elements on `device`.
    pub(crate) fn new(device: &Device, len: usize) -> Result<Self> {
        Self::with_kind(device, MemoryKind::Device, len)
    }

    pub(crate) fn with_kind(device: &Device, kind: MemoryKind, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        let byte_count = len.checked_mul(size_of::<T>());
        let byte_count = byte_count.ok_or_else(|| error!(Full, "out of device memory: {len} elements needed"))?;
        let array = Array::new(device.backend.allocate(kind, byte_count)?, len);
        Ok(Self { array, owner: Some((device.clone(), kind)) })
    }

    /// Makes the array at least `len` long, keeping its elements. An error changes nothing.
    pub(crate) fn grow(&mut self, queue: &Queue, len: usize) -> Result<()> {
        if len > self.array.len() {
            let grown = Self::new(&queue.device, len)?;
            queue.copy(grown.array, self.array)?;
            *self = grown;
        }
        Ok(())
    }

    /// Reads an element of pinned memory, which a kernel that has finished wrote.
    pub(crate) fn read_pinned(&self, index: usize) -> T {
        assert!(matches!(self.owner, Some((_, MemoryKind::Pinned))));
        let pointer = std::ptr::with_exposed_provenance::<T>(self.array.slice(index, 1).address() as usize);
        // SAFETY: the element is in host memory that this value owns.
        unsafe { pointer.read_volatile() }
    }
}

impl<T: Copy> Drop for Allocation<T> {
    fn drop(&mut self) {
        if let Some((device, kind)) = &self.owner {
            // SAFETY: this value owns the allocation.
            unsafe { device.backend.free(*kind, self.array.address(), self.array.len() * size_of::<T>()) }
        }
    }
}

/// An array in device memory, for programs that have no other CUDA library. Its methods wait for the whole device.
pub struct DeviceBuffer<T: Pod> {
    allocation: Allocation<T>,
    queue: Queue,
    /// Calls write the elements through shared slices.
    interior_mutability: PhantomData<Cell<T>>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// Copies `values` to `device`. Fails with `Full` if its memory is exhausted.
    pub fn new(device: &Device, values: &[T]) -> Result<Self> {
        let (allocation, queue) = (Allocation::new(device, values.len())?, device.create_private_queue());
        queue.upload(allocation.array, values)?;
        queue.synchronize().map(|()| Self { allocation, queue, interior_mutability: PhantomData })
    }

    /// Copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.allocation.array.len()];
        self.queue.device.synchronize()?;
        self.queue.download(&mut values, self.allocation.array).map(|()| values)
    }

    /// All elements.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        DeviceSlice { array: self.allocation.array, device: Some(&self.queue.device), borrow: PhantomData }
    }
}

impl<T: Pod> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceBuffer").field(&self.as_slice()).finish()
    }
}

/// Borrowed elements in device memory, which a call may read or write.
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    pub(crate) array: Array<T>,
    /// `None` if the creator of the slice guarantees the device.
    device: Option<&'a Device>,
    borrow: PhantomData<&'a [Cell<T>]>,
}

impl<T: Pod> DeviceSlice<'_, T> {
    /// The `len` elements at the device address `address`.
    ///
    /// # Safety
    /// The elements must be aligned, and in memory of the device that they are used with. They must stay allocated,
    /// and other streams must not write them, until the stream of each call that they are passed to has run that call.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self { array: Array::new(address, len), device: None, borrow: PhantomData }
    }

    /// Fails if the slice is known to be in the memory of another device than `expected`.
    pub(crate) fn check_device(&self, expected: &Device) -> Result<()> {
        let actual = self.device.unwrap_or(expected);
        ensure!(expected.is_same(actual), Invalid, "an argument is on {actual:?}, and its table on {expected:?}");
        Ok(())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.array.len()
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.array.is_empty()
    }

    /// The elements in `range`. Fails with `Invalid` if it is out of bounds.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        let len = self.len();
        ensure!(range.start <= range.end && range.end <= len, Invalid, "range {range:?} exceeds a slice of {len}");
        Ok(Self { array: self.array.slice(range.start, range.len()), ..self })
    }
}

impl<T: Copy> fmt::Debug for DeviceSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements at {:#x}", self.array.len(), self.array.address())
    }
}
