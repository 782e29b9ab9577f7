//! A block of threads, on a GPU or in the emulator.
//!
//! A kernel is a sequence of phases, each of which ends with a barrier. The code between phases runs on every thread of
//! a GPU and once in the emulator, so it must write no memory, and read none that the block's next phase writes.

use super::array::Array;

/// The number of threads in every block.
pub(crate) const THREAD_COUNT: usize = 256;

/// One of the blocks that run a kernel on one set of arguments.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) index: usize,
    pub(crate) block_count: usize,
    /// The block's shared memory, which is uninitialized when the block starts.
    pub(crate) shared: Array<u32>,
    /// The emulator runs the threads in the order of their indexes times this odd number.
    #[cfg(not(target_arch = "nvptx64"))]
    pub(crate) thread_multiplier: usize,
}

impl Block {
    /// Calls `body` on each thread with its index, and waits for all of them.
    #[inline(always)]
    pub(super) fn run_phase(&self, mut body: impl FnMut(usize)) {
        #[cfg(target_arch = "nvptx64")]
        // SAFETY: every thread of the block runs every phase.
        unsafe {
            let thread = core::arch::nvptx::_thread_idx_x() as usize;
            core::hint::assert_unchecked(thread < THREAD_COUNT);
            body(thread);
            // Unlike `bar.sync`, this instruction remains correct if the compiler duplicates it into branches.
            core::arch::asm!("barrier.sync 0;", options(nostack));
        }
        #[cfg(not(target_arch = "nvptx64"))]
        for turn in 1..THREAD_COUNT + 1 {
            body(turn * self.thread_multiplier % THREAD_COUNT);
        }
    }

    /// The tasks of this block, among `task_count` that each need a whole block.
    #[inline(always)]
    pub(super) fn iter_tasks(&self, task_count: usize) -> Strided {
        Strided { next: self.index, end: task_count, stride: self.block_count }
    }

    /// Calls `body` with each index below `item_count`, on one thread of one of the blocks.
    #[inline(always)]
    pub(super) fn for_each_item(&self, item_count: usize, mut body: impl FnMut(usize)) {
        let (first_item, stride) = (self.index * THREAD_COUNT, self.block_count * THREAD_COUNT);
        self.run_phase(|thread| Strided { next: first_item + thread, end: item_count, stride }.for_each(&mut body));
    }

    /// Calls `body` with each row index below `row_count` and each multiple of `N` below `width`, on one thread of one
    /// of the blocks. Consecutive threads get consecutive columns.
    #[inline(always)]
    pub(super) fn for_each_chunk<const N: usize>(
        &self,
        row_count: usize,
        width: usize,
        mut body: impl FnMut(usize, usize),
    ) {
        let lane_bits = count_lane_bits(width / N);
        let rows_per_block = THREAD_COUNT >> lane_bits;
        self.run_phase(|thread| {
            let first_row = self.index * rows_per_block + (thread >> lane_bits);
            for row in (Strided { next: first_row, end: row_count, stride: self.block_count * rows_per_block }) {
                let lane = thread & ((1 << lane_bits) - 1);
                Strided { next: lane * N, end: width, stride: N << lane_bits }.for_each(|column| body(row, column));
            }
        });
    }

    /// This block as a member of the `block_count` blocks from index `first_block`, if it is one.
    #[inline(always)]
    pub(super) fn select_group(&self, first_block: usize, block_count: usize) -> Option<Self> {
        let index = self.index.wrapping_sub(first_block);
        (index < block_count).then_some(Self { index, block_count, ..*self })
    }
}

/// The base-2 logarithm of the number of threads that share a row of `chunk_count` chunks.
#[inline(always)]
pub(crate) fn count_lane_bits(chunk_count: usize) -> u32 {
    (chunk_count.clamp(1, THREAD_COUNT) as u32 - 1).bit_width()
}

/// Every `stride`-th index from `next` up to `end`. Unlike `StepBy`, it needs no division.
pub(super) struct Strided {
    pub(super) next: usize,
    pub(super) end: usize,
    pub(super) stride: usize,
}

impl Iterator for Strided {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let index = self.next;
        self.next += self.stride;
        (index < self.end).then_some(index)
    }
}
