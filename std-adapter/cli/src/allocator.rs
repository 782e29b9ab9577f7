//! Reports an allocation failure as an ordinary error of the command. By default it aborts the process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Cursor, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static EXITS_ON_FAILURE: AtomicBool = AtomicBool::new(false);

/// The global allocator for a program that calls [`run`](crate::run).
///
/// It forwards to the system allocator. Once the command is running, a failed allocation prints an error and exits with
/// status 1. Before that it returns null, so a Python program that only uses the library can recover.
#[derive(Debug)]
pub struct CommandAllocator;

pub(crate) fn enable_exit_on_failure() {
    EXITS_ON_FAILURE.store(true, Relaxed);
}

#[inline]
fn check_allocation(pointer: *mut u8, byte_count: usize) -> *mut u8 {
    if pointer.is_null() && EXITS_ON_FAILURE.load(Relaxed) {
        exit_with_error(byte_count);
    }
    pointer
}

/// Neither allocates nor runs exit handlers.
#[cold]
fn exit_with_error(byte_count: usize) -> ! {
    let mut message = Cursor::new([0; 128]);
    let _ = writeln!(message, "error: out of memory: cannot allocate {byte_count} bytes");
    let _ = io::stderr().write_all(&message.get_ref()[..message.position() as usize]);
    signal_hook::low_level::exit(1)
}

// SAFETY: each method passes its arguments to `System` and returns its result, or exits without unwinding.
unsafe impl GlobalAlloc for CommandAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        check_allocation(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        check_allocation(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        check_allocation(unsafe { System.realloc(pointer, layout, new_size) }, new_size)
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
