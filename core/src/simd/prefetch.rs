//! Software prefetching.

/// Whether the target has a prefetch instruction. Without one, computing the addresses would waste time and flash.
pub(crate) const CAN_PREFETCH: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

const CACHE_LINE_BYTES: usize = 64;
/// The hardware prefetcher covers the rest of a longer row.
const MAX_PREFETCH_BYTES: usize = 16 * CACHE_LINE_BYTES;

/// Starts loading `values` into the CPU's cache.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    let start = values.as_ptr().cast::<u8>();
    let bytes = size_of_val(values).min(MAX_PREFETCH_BYTES);
    let mut offset = 0;
    while offset < bytes {
        prefetch_line(start.wrapping_add(offset));
        offset += CACHE_LINE_BYTES;
    }
    // A row of such a size can start at any offset in a cache line, so its last byte may be in one more line.
    if !bytes.is_multiple_of(CACHE_LINE_BYTES) && !bytes.is_power_of_two() {
        prefetch_line(start.wrapping_add(bytes - 1));
    }
}

/// Starts loading the cache line at `_address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch_line<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no observable effect and never faults.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        core::arch::asm!("prfm pldl1keep, [{0}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
