//! The entry point of each kernel: a PTX function on a GPU, and a [`Kernel`] constant on the host.

use super::array::Array;
use super::block::Block;
use super::group::{self, Grouping, Push};
use super::lookup::{self, Lookup};
use super::maintenance::{self, Maintenance};
use super::update::{self, Insertion, Step, Sweep};
use super::{rule, sort, sum};

/// A kernel that takes an array of `T`.
#[cfg(not(target_arch = "nvptx64"))]
pub(crate) struct Kernel<T>(pub(crate) Entry, core::marker::PhantomData<fn(T)>);

/// A kernel without the type of its arguments.
#[cfg(not(target_arch = "nvptx64"))]
pub(crate) struct Entry {
    /// The name of the PTX function.
    pub(crate) name: &'static str,
    pub(crate) shared_words: usize,
    /// Runs one block on the host, with the arguments at an index of the array at an address.
    pub(crate) run_block: fn(&Block, u64, usize),
}

#[cfg(not(target_arch = "nvptx64"))]
macro_rules! define_kernels {
    ($($name:ident($arguments:ty, $shared_words:expr) = $body:expr;)+) => {
        $(pub(crate) const $name: &Kernel<$arguments> = &Kernel(
            Entry {
                name: stringify!($name),
                shared_words: $shared_words,
                run_block: |block, address, index| $body(block, &Array::new(address, index + 1).read(index)),
            },
            core::marker::PhantomData,
        );)+

        /// The names of all PTX functions.
        pub(crate) const KERNEL_NAMES: &[&str] = &[$(stringify!($name)),+];
    };
}

#[cfg(target_arch = "nvptx64")]
macro_rules! define_kernels {
    ($($name:ident($arguments:ty, $shared_words:expr) = $body:expr;)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case)]
        unsafe extern "ptx-kernel" fn $name(arguments: *const $arguments) {
            use core::arch::nvptx::{_block_idx_x, _block_idx_y, _grid_dim_y};

            // A reference parameter lets the compiler assume that the kernel's stores do not alias the arguments.
            #[inline(always)]
            fn run_body(block: &Block, arguments: &$arguments) {
                $body(block, arguments);
            }

            // SAFETY: the grid has one column of blocks for each element of `arguments`.
            unsafe {
                let mut shared = Array::EMPTY;
                if $shared_words > 0 {
                    let address: u64;
                    core::arch::asm!(
                        "{{ .shared .align 16 .b32 shared_words[{len}]; cvta.shared.u64 {address}, shared_words; }}",
                        len = const if $shared_words > 0 { $shared_words } else { 1 },
                        address = out(reg64) address,
                        options(nostack),
                    );
                    shared = Array::new(address, $shared_words);
                }
                let block = Block { index: _block_idx_y() as usize, block_count: _grid_dim_y() as usize, shared };
                run_body(&block, &*arguments.add(_block_idx_x() as usize));
            }
        }
    )+};
}

// A suffix of 1 or 4 is the number of consecutive columns that one thread processes.
define_kernels! {
    RESOLVE_IDS(Lookup, 0) = lookup::resolve_ids;
    GATHER_1(Lookup, 0) = lookup::gather_rows::<1, false>;
    GATHER_4(Lookup, 0) = lookup::gather_rows::<4, false>;
    GATHER_WITH_HISTORY_1(Lookup, 0) = lookup::gather_rows::<1, true>;
    GATHER_WITH_HISTORY_4(Lookup, 0) = lookup::gather_rows::<4, true>;
    POOL_1(Lookup, 0) = lookup::pool_rows::<1, false>;
    POOL_4(Lookup, 0) = lookup::pool_rows::<4, false>;
    POOL_WITH_HISTORY_1(Lookup, 0) = lookup::pool_rows::<1, true>;
    POOL_WITH_HISTORY_4(Lookup, 0) = lookup::pool_rows::<4, true>;

    COLLECT_SOURCES(Push, 0) = group::collect_sources;
    COUNT_IDS(Grouping, 0) = group::count_ids;
    CREATE_ROWS(Grouping, group::SHARED_WORDS) = group::create_rows;
    SCATTER_POSITIONS(Grouping, 0) = group::scatter_positions;
    SORT_SEGMENTS(Grouping, sort::SHARED_WORDS) = sort::sort_segments;
    SUM_GRADIENTS_1(Grouping, sum::SHARED_WORDS) = sum::sum_gradients::<1>;
    SUM_GRADIENTS_4(Grouping, sum::SHARED_WORDS) = sum::sum_gradients::<4>;

    INSERT_ROWS(Insertion, 0) = update::insert_rows;
    PREPARE_ROWWISE_ADAGRAD(Step, 0) = update::prepare_rows::<{ rule::ROWWISE_ADAGRAD }>;
    PREPARE_FTRL(Step, 0) = update::prepare_rows::<{ rule::FTRL }>;
    UPDATE_SGD_1(Step, 0) = update::update_rows::<1, { rule::SGD }>;
    UPDATE_SGD_4(Step, 0) = update::update_rows::<4, { rule::SGD }>;
    UPDATE_MOMENTUM_1(Step, 0) = update::update_rows::<1, { rule::MOMENTUM }>;
    UPDATE_MOMENTUM_4(Step, 0) = update::update_rows::<4, { rule::MOMENTUM }>;
    UPDATE_ADAGRAD_1(Step, 0) = update::update_rows::<1, { rule::ADAGRAD }>;
    UPDATE_ADAGRAD_4(Step, 0) = update::update_rows::<4, { rule::ADAGRAD }>;
    UPDATE_ROWWISE_ADAGRAD_1(Step, 0) = update::update_rows::<1, { rule::ROWWISE_ADAGRAD }>;
    UPDATE_ROWWISE_ADAGRAD_4(Step, 0) = update::update_rows::<4, { rule::ROWWISE_ADAGRAD }>;
    UPDATE_ADAM_1(Step, 0) = update::update_rows::<1, { rule::ADAM }>;
    UPDATE_ADAM_4(Step, 0) = update::update_rows::<4, { rule::ADAM }>;
    UPDATE_LAZY_ADAM_1(Step, 0) = update::update_rows::<1, { rule::LAZY_ADAM }>;
    UPDATE_LAZY_ADAM_4(Step, 0) = update::update_rows::<4, { rule::LAZY_ADAM }>;
    UPDATE_FTRL_1(Step, 0) = update::update_rows::<1, { rule::FTRL }>;
    UPDATE_FTRL_4(Step, 0) = update::update_rows::<4, { rule::FTRL }>;
    FINISH_STEP(Step, 0) = update::finish_step;
    FINALIZE_DRIFT(Sweep, 0) = update::finalize_drift;

    READ_RECORDS(Maintenance, 0) = maintenance::copy_records::<false>;
    WRITE_RECORDS(Maintenance, 0) = maintenance::copy_records::<true>;
    REMOVE_ROWS(Maintenance, 0) = maintenance::remove_rows;
    REBUILD_INDEX(Maintenance, 0) = maintenance::rebuild_index;
    RESET_STATE(Maintenance, 0) = maintenance::reset_state;
    CLEAR_DIRTY_FLAGS(Maintenance, 0) = maintenance::clear_dirty_flags;
}
