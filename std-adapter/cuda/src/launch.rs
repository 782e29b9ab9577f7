//! Planning and queueing a sequence of launches, with their arguments and temporary arrays.

use std::mem::MaybeUninit;

use embersync_core::Result;

use crate::buffer::Allocation;
use crate::device::{Queue, view_bytes};
use crate::kernels::array::Array;
use crate::kernels::block::{THREAD_COUNT, count_lane_bits};
use crate::kernels::entries::{Entry, Kernel};

/// The number of blocks that a launch aims not to exceed: several for each block that a large GPU runs at a time.
/// Kernels loop over their items, whose count is often in device memory only, and even an idle block costs time.
const TARGET_BLOCK_COUNT: usize = 4096;
/// The number of blocks that one table can get however many tables a launch has.
const MIN_BLOCK_LIMIT: usize = 64;
const SCRATCH_ALIGNMENT: usize = 256;

/// A byte of any value, which may be padding.
type Byte = MaybeUninit<u8>;

struct Launch {
    entry: &'static Entry,
    arguments: u64,
    grid: [usize; 2],
}

/// The memory of launch sequences. Each sequence overwrites that of the previous one, so they must run in order.
#[derive(Default)]
pub(crate) struct Workspace {
    scratch: Allocation<Byte>,
    staging: Allocation<Byte>,
    staged_bytes: Vec<Byte>,
    launches: Vec<Launch>,
}

impl Workspace {
    /// Queues the sequence that `build` adds to a plan. If the memory must grow first, `build` is called again.
    pub(crate) fn run_plan<'a, T>(&mut self, queue: &Queue, mut build: impl FnMut(&mut Plan<'_, 'a>) -> T) -> Result<T> {
        loop {
            self.staged_bytes.clear();
            self.launches.clear();
            let mut plan = Plan { workspace: self, scratch_len: 0, inputs: Vec::new() };
            let output = build(&mut plan);
            let Plan { scratch_len, inputs, .. } = plan;
            if scratch_len <= self.scratch.array.len() && self.staged_bytes.len() <= self.staging.array.len() {
                inputs.iter().try_for_each(|&(target, bytes)| queue.upload(target, bytes))?;
                queue.upload(self.staging.array, &self.staged_bytes)?;
                self.launches.iter().try_for_each(|launch| queue.launch(launch.entry, launch.arguments, launch.grid))?;
                return Ok(output);
            }
            self.reserve(queue, scratch_len, self.staged_bytes.len())?;
        }
    }

    /// Makes the arrays at least as long as given. An array that cannot grow gets its old length again.
    pub(crate) fn reserve(&mut self, queue: &Queue, scratch_len: usize, staging_len: usize) -> Result<()> {
        for (allocation, len) in [(&mut self.scratch, scratch_len), (&mut self.staging, staging_len)] {
            let (old_len, allocate) = (allocation.array.len(), |len| Allocation::new(&queue.device, len));
            if len > old_len {
                *allocation = Allocation::default();
                let grown = allocate(len.saturating_add(len / 4)).or_else(|_| allocate(len));
                *allocation = grown.inspect_err(|_| *allocation = allocate(old_len).unwrap_or_default())?;
            }
        }
        Ok(())
    }
}

/// A sequence of launches that is being built.
pub(crate) struct Plan<'w, 'a> {
    workspace: &'w mut Workspace,
    scratch_len: usize,
    inputs: Vec<(Array<Byte>, &'a [Byte])>,
}

/// Arguments of launches, on the host and on the device.
pub(crate) struct Arguments<'a, T> {
    values: &'a [T],
    array: Array<T>,
}

impl<'a> Plan<'_, 'a> {
    /// An uninitialized array of `len` elements.
    pub(crate) fn take_array<T: Copy>(&mut self, len: usize) -> Array<T> {
        let offset = self.scratch_len;
        let end = offset.saturating_add(len.saturating_mul(size_of::<T>()));
        self.scratch_len = end.checked_next_multiple_of(SCRATCH_ALIGNMENT).unwrap_or(usize::MAX);
        Array::new(self.workspace.scratch.array.address().wrapping_add(offset as u64), len)
    }

    /// An array that holds `values`, which are copied separately. It is for large inputs.
    pub(crate) fn add_input<T: Copy>(&mut self, values: &'a [T]) -> Array<T> {
        let array = self.take_array::<T>(values.len());
        self.inputs.push((array.cast(), view_bytes(values)));
        array
    }

    /// An array that holds `values`. All such arrays are copied together.
    pub(crate) fn stage_values<T: Copy>(&mut self, values: &[T]) -> Array<T> {
        let Workspace { staging, staged_bytes, .. } = &mut *self.workspace;
        let offset = staged_bytes.len().next_multiple_of(align_of::<T>());
        staged_bytes.resize(offset, MaybeUninit::new(0));
        staged_bytes.extend_from_slice(view_bytes(values));
        Array::new(staging.array.address() + offset as u64, values.len())
    }

    pub(crate) fn stage_arguments<'v, T: Copy>(&mut self, values: &'v [T]) -> Arguments<'v, T> {
        Arguments { values, array: self.stage_values(values) }
    }

    /// Runs, on each of `arguments`, the kernel that `select` returns with the number of blocks that it can use, if
    /// that is not 0. Consecutive arguments with the same kernel share a launch.
    pub(crate) fn add_launches<T: Copy + 'static>(
        &mut self,
        arguments: &Arguments<'_, T>,
        select: impl Fn(&T) -> (&'static Kernel<T>, usize),
    ) {
        let mut start = 0;
        for run in arguments.values.chunk_by(|first, second| select(first).0.0.name == select(second).0.0.name) {
            let block_count = run.iter().map(|value| select(value).1).max().unwrap_or(0);
            let grid = [run.len(), block_count.min((TARGET_BLOCK_COUNT / run.len()).max(MIN_BLOCK_LIMIT))];
            if block_count > 0 {
                let (entry, arguments) = (&select(&run[0]).0.0, arguments.array.slice(start, run.len()).address());
                self.workspace.launches.push(Launch { entry, arguments, grid });
            }
            start += run.len();
        }
    }

    /// Runs `kernel` on one set of `arguments`, with up to `block_count` blocks.
    pub(crate) fn add_launch<T: Copy + 'static>(&mut self, kernel: &'static Kernel<T>, arguments: T, block_count: usize) {
        let values = [arguments];
        let arguments = self.stage_arguments(&values);
        self.add_launches(&arguments, |_| (kernel, block_count));
    }
}

/// The number of blocks that have a thread for each of `item_count` items.
pub(crate) fn count_item_blocks(item_count: usize) -> usize {
    item_count.div_ceil(THREAD_COUNT)
}

/// The number of blocks that have threads for `row_count` rows of `chunk_count` chunks.
pub(crate) fn count_chunk_blocks(row_count: usize, chunk_count: usize) -> usize {
    row_count.div_ceil(THREAD_COUNT >> count_lane_bits(chunk_count))
}
