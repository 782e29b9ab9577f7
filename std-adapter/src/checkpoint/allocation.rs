//! Allocation that returns an error instead of aborting, so that a job survives a save or a load without memory.

use bytemuck::Pod;
use embersync_core::memory::Memory;

use crate::{Result, error, huge_pages};

/// Covers a thread's stack and the small allocations that cannot report failure, such as paths and messages.
const HEADROOM_BYTES: usize = 4 << 20;

/// Checks that `byte_count` bytes and the headroom can be allocated. It maps the memory without touching it.
pub(super) fn check_available_memory(byte_count: usize) -> Result<()> {
    let probe_size = byte_count.saturating_add(HEADROOM_BYTES);
    let mut memory = Memory::growable(huge_pages::create_inheritable_heap());
    memory.buffer::<u8>(probe_size).and_then(|mut probe| probe.reserve(probe_size))
}

/// Allocates an empty vector with space for `capacity` values.
pub(crate) fn allocate_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let (mut values, size) = (Vec::new(), capacity.saturating_mul(size_of::<T>()));
    check_available_memory(size)?;
    values.try_reserve_exact(capacity).map_err(|_| error!(Full, "out of memory: cannot allocate {size} bytes"))?;
    Ok(values)
}

/// Allocates a vector of `len` zeros.
pub(crate) fn allocate_zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    let mut values = allocate_vec(len)?;
    values.resize(len, T::zeroed());
    Ok(values)
}

/// Appends `new_values` to `values`.
pub(crate) fn extend_vec<T: Copy>(values: &mut Vec<T>, new_values: &[T]) -> Result<()> {
    let required_bytes = size_of_val(&values[..]) + size_of_val(new_values);
    values
        .try_reserve(new_values.len())
        .map_err(|_| error!(Full, "out of memory: cannot allocate {required_bytes} bytes"))?;
    values.extend_from_slice(new_values);
    Ok(())
}

/// Concatenates `slices` into a new vector.
pub(crate) fn concat_bytes(slices: &[&[u8]]) -> Result<Vec<u8>> {
    let mut bytes = allocate_vec(slices.iter().map(|slice| slice.len()).sum())?;
    slices.iter().for_each(|slice| bytes.extend_from_slice(slice));
    Ok(bytes)
}
