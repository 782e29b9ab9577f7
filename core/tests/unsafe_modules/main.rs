//! Exercises every module of core that has unsafe code, from several threads where the module allows that.
//!
//! `tests/sanitize` runs these tests under AddressSanitizer. They use growable memory, in which each buffer is a
//! separate allocation whose bounds the sanitizer checks.

#![cfg(all(feature = "alloc", not(loom)))]

mod barrier;
mod channel;
mod memory;
mod network;
mod rows;

use std::time::{Duration, Instant};

use embersync_core::memory::{Heap, Memory};

fn new_memory() -> Memory<'static> {
    Memory::growable(Heap::new(usize::MAX))
}

/// Calls `attempt` until it returns a value, and panics after 60 seconds.
#[track_caller]
fn wait_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out");
        std::thread::yield_now();
    }
}
