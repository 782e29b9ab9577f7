//! An allocator with a budget.

use alloc::{boxed::Box, sync::Arc};
use core::alloc::{GlobalAlloc, Layout};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Accounting;
use crate::{Error, Result, error};

/// A shared handle to an allocator with a budget in bytes.
#[derive(Clone)]
pub struct Heap(Arc<Shared>, Accounting);

struct Shared {
    allocator: Option<Box<dyn GlobalAlloc + Send + Sync>>,
    budget: usize,
    used: AtomicUsize,
}

impl core::fmt::Debug for Heap {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Heap").field("budget", &self.0.budget).field("used", &self.used()).finish_non_exhaustive()
    }
}

impl Heap {
    /// Creates a heap that allocates up to `budget` bytes from the global allocator.
    pub fn new(budget: usize) -> Self {
        Self(Arc::new(Shared { allocator: None, budget, used: AtomicUsize::new(0) }), Accounting::Budgeted)
    }

    /// Creates a heap that allocates up to `budget` bytes from `allocator`, which may provide huge or pinned pages.
    pub fn with_allocator(budget: usize, allocator: impl GlobalAlloc + Send + Sync + 'static) -> Self {
        let shared = Shared { allocator: Some(Box::new(allocator)), budget, used: AtomicUsize::new(0) };
        Self(Arc::new(shared), Accounting::Budgeted)
    }

    /// The number of bytes that are currently allocated.
    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// Returns a handle to the same heap whose allocations follow `accounting`.
    pub(crate) fn with_accounting(&self, accounting: Accounting) -> Self {
        Self(Arc::clone(&self.0), accounting)
    }

    /// Returns a `Full` error if `bytes` more would exceed the budget.
    pub(crate) fn check_budget(&self, bytes: usize) -> Result<()> {
        let used_bytes = self.used();
        if used_bytes.saturating_add(bytes) <= self.0.budget {
            Ok(())
        } else {
            Err(self.build_budget_error(bytes, used_bytes))
        }
    }

    fn build_budget_error(&self, bytes: usize, used_bytes: usize) -> Error {
        error!(Full, "out of memory: {bytes} bytes needed, {used_bytes} of the limit of {} in use", self.0.budget)
    }

    /// Counts `bytes` against the budget.
    pub(crate) fn charge(&self, bytes: usize) -> Result<()> {
        let budget = match self.1 {
            Accounting::Budgeted => self.0.budget,
            Accounting::Overcommit => usize::MAX,
            Accounting::Uncounted => return Ok(()),
        };
        let add_within_budget = |used_bytes: usize| used_bytes.checked_add(bytes).filter(|&total| total <= budget);
        let charged = self.0.used.try_update(Relaxed, Relaxed, add_within_budget);
        charged.map(drop).map_err(|used_bytes| self.build_budget_error(bytes, used_bytes))
    }

    pub(crate) fn uncharge(&self, bytes: usize) {
        if self.1 != Accounting::Uncounted {
            self.0.used.fetch_sub(bytes, Relaxed);
        }
    }

    /// Allocates zeroed memory for `layout`, whose size must not be zero.
    pub(super) fn allocate(&self, layout: Layout) -> Result<NonNull<u8>> {
        assert_ne!(layout.size(), 0);
        self.charge(layout.size())?;
        // SAFETY: the size is not zero.
        let start = unsafe {
            match &self.0.allocator {
                Some(allocator) => allocator.alloc_zeroed(layout),
                None => alloc::alloc::alloc_zeroed(layout),
            }
        };
        NonNull::new(start).ok_or_else(|| {
            self.uncharge(layout.size());
            error!(Full, "out of memory: the allocation of {} bytes failed", layout.size())
        })
    }

    /// # Safety
    /// `start` came from `allocate` on this heap with this `layout`, and is not used again.
    pub(super) unsafe fn release(&self, start: NonNull<u8>, layout: Layout) {
        self.uncharge(layout.size());
        // SAFETY: the caller guarantees the preconditions of `dealloc`.
        unsafe {
            match &self.0.allocator {
                Some(allocator) => allocator.dealloc(start.as_ptr(), layout),
                None => alloc::alloc::dealloc(start.as_ptr(), layout),
            }
        }
    }
}
