//! Memory for tables. Large blocks are mapped directly from the kernel, on huge pages.

use embersync_core::memory::Heap;

/// Returns a heap of `budget` bytes for a job's rows and buffers. A forked child does not inherit its large blocks,
/// because copy-on-write would duplicate every row that is updated and split its huge page.
///
/// The owner of this memory must check a [`ForkDetector`] before it accesses it.
pub(crate) fn create_heap(budget: usize) -> Heap {
    create_heap_with(budget, ForkDetector::new())
}

/// Returns an unlimited heap for read-only tables, which forked children share with their parent.
pub(crate) fn create_inheritable_heap() -> Heap {
    create_heap_with(usize::MAX, ForkDetector::default())
}

#[cfg(target_os = "linux")]
pub(crate) use linux::ForkDetector;

#[cfg(target_os = "linux")]
fn create_heap_with(budget: usize, fork_detector: ForkDetector) -> Heap {
    Heap::with_allocator(budget, linux::HugePageAllocator { fork_detector })
}

#[cfg(not(target_os = "linux"))]
fn create_heap_with(budget: usize, _: ForkDetector) -> Heap {
    Heap::new(budget)
}

/// Detects nothing: on this system a forked child inherits all memory.
#[cfg(not(target_os = "linux"))]
#[derive(Default)]
pub(crate) struct ForkDetector(());

#[cfg(not(target_os = "linux"))]
impl ForkDetector {
    pub(crate) fn new() -> Self {
        Self(())
    }

    pub(crate) fn is_in_child(&self) -> bool {
        false
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::alloc::{GlobalAlloc, Layout, alloc_zeroed, dealloc};
    use std::ptr;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

    const HUGE_PAGE_SIZE: usize = 2 << 20;
    /// A multiple of every base page size, so that a mapping can be split at any multiple of it.
    const MAX_BASE_PAGE_SIZE: usize = 64 << 10;
    const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    /// Distinguishes a forked child from the process that created this value, without a system call.
    ///
    /// The default value is disabled and detects nothing.
    #[derive(Default)]
    pub(crate) struct ForkDetector {
        /// A byte that is 1, in a page that the kernel zeroes in a child. It is unmapped on drop.
        flag: Option<&'static AtomicU8>,
    }

    impl ForkDetector {
        /// Returns a detector, which is disabled if the kernel lacks `MADV_WIPEONFORK`.
        pub(crate) fn new() -> Self {
            // SAFETY: the mapping is new, zeroed and writable, and only `drop` unmaps it.
            unsafe {
                let Ok(page) = mmap_anonymous(ptr::null_mut(), 1, READ_WRITE, MapFlags::PRIVATE) else {
                    return Self::default();
                };
                page.cast::<u8>().write(1);
                let detector = Self { flag: Some(AtomicU8::from_ptr(page.cast())) };
                if madvise(page, 1, Advice::LinuxWipeOnFork).is_ok() { detector } else { Self::default() }
            }
        }

        /// Whether this process was forked after the detector was created.
        #[inline]
        pub(crate) fn is_in_child(&self) -> bool {
            self.flag.is_some_and(|flag| flag.load(Relaxed) == 0)
        }
    }

    impl Drop for ForkDetector {
        fn drop(&mut self) {
            if let Some(flag) = self.flag.take() {
                // SAFETY: `new` mapped this page, and no other reference to it exists.
                let _ = unsafe { munmap(flag.as_ptr().cast(), 1) };
            }
        }
    }

    pub(super) struct HugePageAllocator {
        /// If it is enabled, large blocks are excluded from forks.
        pub(super) fork_detector: ForkDetector,
    }

    fn is_large(layout: Layout) -> bool {
        layout.size() >= HUGE_PAGE_SIZE && layout.align() <= HUGE_PAGE_SIZE
    }

    impl HugePageAllocator {
        /// Maps `byte_count` zeroed bytes at a huge page boundary.
        fn map_block(&self, byte_count: usize) -> Option<*mut u8> {
            let len = byte_count.checked_next_multiple_of(MAX_BASE_PAGE_SIZE)?;
            let padded_len = len.checked_add(HUGE_PAGE_SIZE)?;
            // SAFETY: a new mapping overlaps nothing, and only its unused ends are unmapped.
            unsafe {
                let mapping = mmap_anonymous(ptr::null_mut(), padded_len, READ_WRITE, MapFlags::PRIVATE).ok()?;
                let padding = mapping.addr().next_multiple_of(HUGE_PAGE_SIZE) - mapping.addr();
                let start = mapping.byte_add(padding);
                // These calls only save memory and time, so the block is valid whether or not they succeed.
                let _ = munmap(mapping, padding);
                let _ = munmap(start.byte_add(len), HUGE_PAGE_SIZE - padding);
                let _ = madvise(start, len, Advice::LinuxHugepage);
                if self.fork_detector.flag.is_some() {
                    let _ = madvise(start, len, Advice::LinuxDontFork);
                }
                Some(start.cast())
            }
        }
    }

    // SAFETY: a block is either a zeroed mapping of at least its size and alignment or the global allocator's, and
    // its layout determines which.
    unsafe impl GlobalAlloc for HugePageAllocator {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: the preconditions are the same.
            unsafe { self.alloc_zeroed(layout) }
        }

        unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
            match is_large(layout) {
                true => self.map_block(layout.size()).unwrap_or(ptr::null_mut()),
                // SAFETY: the preconditions are the same.
                false => unsafe { alloc_zeroed(layout) },
            }
        }

        unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
            // SAFETY: the block came from the same branch of `alloc_zeroed` with this layout.
            unsafe {
                match is_large(layout) {
                    // A child does not have the block, and may have mapped something else at its address.
                    true if self.fork_detector.is_in_child() => {}
                    true => _ = munmap(start.cast(), layout.size().next_multiple_of(MAX_BASE_PAGE_SIZE)),
                    false => dealloc(start, layout),
                }
            }
        }
    }
}
