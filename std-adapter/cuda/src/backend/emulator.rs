//! A back end that runs the kernels on the calling thread.
//!
//! It exposes code that relies on what a GPU does not guarantee: blocks and threads run in a pseudo-random order, new memory is
//! filled with a pattern, and every access is bounds-checked.

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use embersync_core::{Result, error};

use super::interface::{Backend, MemoryKind, Stream};
use crate::kernels::array::Array;
use crate::kernels::block::{Block, THREAD_COUNT};
use crate::kernels::entries::Entry;

/// Four of these bytes are a huge float, an index that is out of bounds, and no marker of an empty element.
const UNINITIALIZED_BYTE: u8 = 0x7e;
const ALIGNMENT: usize = 256;

pub(crate) struct Emulator {
    available_bytes: AtomicUsize,
    launch_count: AtomicU64,
}

impl Emulator {
    pub(crate) fn new(memory_bytes: usize) -> Self {
        Self { available_bytes: memory_bytes.into(), launch_count: 0.into() }
    }
}

fn convert_to_pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Backend for Emulator {
    fn private_stream(&self) -> Stream {
        Stream::DEFAULT
    }

    fn allocate(&self, _kind: MemoryKind, byte_count: usize) -> Result<u64> {
        let build_error = || error!(Full, "out of device memory: {byte_count} bytes needed");
        let layout = Layout::from_size_align(byte_count, ALIGNMENT).map_err(|_| build_error())?;
        let subtract_bytes = |available_bytes: usize| available_bytes.checked_sub(byte_count);
        self.available_bytes.try_update(Relaxed, Relaxed, subtract_bytes).map_err(|_| build_error())?;
        // SAFETY: the trait requires a size of at least 1.
        let start = unsafe { alloc::alloc(layout) };
        if start.is_null() {
            self.available_bytes.fetch_add(byte_count, Relaxed);
            return Err(build_error());
        }
        // SAFETY: these are the bytes that were just allocated.
        unsafe { start.write_bytes(UNINITIALIZED_BYTE, byte_count) };
        Ok(start.expose_provenance() as u64)
    }

    unsafe fn free(&self, _kind: MemoryKind, address: u64, byte_count: usize) {
        self.available_bytes.fetch_add(byte_count, Relaxed);
        // SAFETY: `allocate` returned the address for this layout.
        unsafe { alloc::dealloc(convert_to_pointer(address), Layout::from_size_align_unchecked(byte_count, ALIGNMENT)) }
    }

    unsafe fn upload(&self, _stream: Stream, target: u64, source: *const u8, byte_count: usize) -> Result<()> {
        // SAFETY: the caller guarantees both ranges.
        unsafe { ptr::copy(source, convert_to_pointer(target), byte_count) };
        Ok(())
    }

    unsafe fn download(&self, _stream: Stream, target: *mut u8, source: u64, byte_count: usize) -> Result<()> {
        // SAFETY: the caller guarantees both ranges.
        unsafe { ptr::copy(convert_to_pointer(source), target, byte_count) };
        Ok(())
    }

    unsafe fn copy(&self, stream: Stream, target: u64, source: u64, byte_count: usize) -> Result<()> {
        // SAFETY: the caller guarantees both ranges.
        unsafe { self.upload(stream, target, convert_to_pointer(source), byte_count) }
    }

    unsafe fn fill(&self, _stream: Stream, target: u64, byte: u8, byte_count: usize) -> Result<()> {
        // SAFETY: the caller guarantees the range.
        unsafe { convert_to_pointer(target).write_bytes(byte, byte_count) };
        Ok(())
    }

    unsafe fn launch(&self, _stream: Stream, entry: &Entry, arguments: u64, grid: [usize; 2]) -> Result<()> {
        let [argument_count, block_count] = grid;
        let mut state = self.launch_count.fetch_add(1, Relaxed);
        let mut sample_below = |end: usize| {
            state = state.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
            (state >> 8) as usize % end
        };
        let mut order = Vec::from_iter(0..argument_count * block_count);
        (1..order.len()).for_each(|index| order.swap(index, sample_below(index + 1)));
        // Elements of `u128` align the shared memory as a GPU does.
        let mut shared_memory = vec![0u128; entry.shared_words.div_ceil(4)];
        for number in order {
            bytemuck::cast_slice_mut(&mut shared_memory).fill(UNINITIALIZED_BYTE);
            let shared = Array::new(shared_memory.as_mut_ptr().expose_provenance() as u64, entry.shared_words);
            let thread_multiplier = sample_below(THREAD_COUNT) | 1;
            let block = Block { index: number / argument_count, block_count, shared, thread_multiplier };
            (entry.run_block)(&block, arguments, number % argument_count);
        }
        Ok(())
    }

    fn create_event(&self) -> Result<usize> {
        Ok(0)
    }

    unsafe fn destroy_event(&self, _event: usize) {}

    unsafe fn record_event(&self, _stream: Stream, _event: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_for_event(&self, _stream: Option<Stream>, _event: usize) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self, _stream: Option<Stream>) -> Result<()> {
        Ok(())
    }
}
