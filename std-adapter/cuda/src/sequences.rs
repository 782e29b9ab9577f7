//! The launch sequences of a lookup and of a step, for any number of tables.

use crate::kernels::array::Matrix;
use crate::kernels::entries::*;
use crate::kernels::group::{Grouping, MAX_SHORT_SEGMENT_LEN, Push};
use crate::kernels::lookup::{BATCH_LEN, Lookup};
use crate::kernels::rule;
use crate::kernels::sum::TILE_WIDTH;
use crate::kernels::update::{Insertion, Step, Sweep};
use crate::launch::{Arguments, Plan, count_chunk_blocks, count_item_blocks};

/// Whether rows of `dim` floats in `matrix` can be accessed four floats at a time.
pub(crate) fn is_vectorizable(dim: usize, matrix: Matrix) -> bool {
    dim.is_multiple_of(4) && matrix.stride.is_multiple_of(4) && matrix.values.address().is_multiple_of(16)
}

/// The first of `kernels` and `dim`, or if `is_vectorized` the second and the number of vectors in `dim`.
fn select_width<T>(kernels: [&'static Kernel<T>; 2], dim: usize, is_vectorized: bool) -> (&'static Kernel<T>, usize) {
    if is_vectorized { (kernels[1], dim / 4) } else { (kernels[0], dim) }
}

/// The kernel that writes the output of `lookup`, and its number of blocks.
pub(crate) fn select_read_kernel(lookup: &Lookup) -> (&'static Kernel<Lookup>, usize) {
    let Lookup { table, ids, bags, output, .. } = lookup;
    let (kernels, row_count) = match (bags.offsets.len().checked_sub(1), table.stamp_len > 0) {
        (None, false) => ([GATHER_1, GATHER_4], ids.len().div_ceil(BATCH_LEN)),
        (None, true) => ([GATHER_WITH_HISTORY_1, GATHER_WITH_HISTORY_4], ids.len()),
        (Some(bag_count), false) => ([POOL_1, POOL_4], bag_count),
        (Some(bag_count), true) => ([POOL_WITH_HISTORY_1, POOL_WITH_HISTORY_4], bag_count),
    };
    let (kernel, chunk_count) = select_width(kernels, table.dim, is_vectorizable(table.dim, *output));
    (kernel, count_chunk_blocks(row_count, chunk_count))
}

pub(crate) fn add_resolution(plan: &mut Plan<'_, '_>, lookups: &Arguments<'_, Lookup>) {
    plan.add_launches(lookups, |lookup| (RESOLVE_IDS, count_item_blocks(lookup.ids.len().max(lookup.bags.offsets.len()))));
}

/// Groups and sums the gradients of `pushes`, and validates them. It changes no table.
pub(crate) fn add_grouping(plan: &mut Plan<'_, '_>, pushes: &[Push], groupings: &[Grouping]) {
    let (pushes, groupings) = (plan.stage_arguments(pushes), plan.stage_arguments(groupings));
    plan.add_launches(&pushes, |push| {
        (COLLECT_SOURCES, count_item_blocks(push.ids.len().max(push.bags.offsets.len()).max(1)))
    });
    for kernel in [COUNT_IDS, CREATE_ROWS, SCATTER_POSITIONS] {
        plan.add_launches(&groupings, |grouping| (kernel, count_item_blocks(grouping.ids.len())));
    }
    // These two kernels divide their blocks into quarters.
    let count_long_segments = |grouping: &Grouping| grouping.ids.len() / (MAX_SHORT_SEGMENT_LEN + 1);
    plan.add_launches(&groupings, |grouping| {
        let quarter = count_item_blocks(grouping.ids.len()).div_ceil(3).max(count_long_segments(grouping));
        (SORT_SEGMENTS, 4 * quarter)
    });
    plan.add_launches(&groupings, |grouping| {
        let dim = grouping.table.dim;
        let (kernel, chunk_count) = select_width([SUM_GRADIENTS_1, SUM_GRADIENTS_4], dim, grouping.is_vectorized);
        let short_block_count = count_chunk_blocks(grouping.ids.len(), chunk_count);
        (kernel, 4 * short_block_count.div_ceil(4).max(count_long_segments(grouping) * dim.div_ceil(TILE_WIDTH)))
    });
}

pub(crate) fn add_insertions(plan: &mut Plan<'_, '_>, insertions: &[Insertion]) {
    let insertions = plan.stage_arguments(insertions);
    plan.add_launches(&insertions, |Insertion { table, lists, .. }| {
        // Few steps insert many rows, so most blocks of a full grid would have no work.
        (INSERT_ROWS, count_chunk_blocks(lists.new_rows.len(), table.dim).div_ceil(8).min(128))
    });
}

/// Applies `steps`, whose rows exist, and writes their reports.
pub(crate) fn add_updates(plan: &mut Plan<'_, '_>, steps: &[Step]) {
    let steps = plan.stage_arguments(steps);
    plan.add_launches(&steps, |step| {
        let block_count = count_item_blocks(step.lists.rows.len());
        match step.optimizer.rule {
            rule::ROWWISE_ADAGRAD => (PREPARE_ROWWISE_ADAGRAD, block_count),
            rule::FTRL => (PREPARE_FTRL, block_count),
            // A kernel of another name keeps these arguments out of the launches above.
            _ => (FINISH_STEP, 0),
        }
    });
    plan.add_launches(&steps, |step| {
        let kernels = match step.optimizer.rule {
            rule::SGD => [UPDATE_SGD_1, UPDATE_SGD_4],
            rule::MOMENTUM => [UPDATE_MOMENTUM_1, UPDATE_MOMENTUM_4],
            rule::ADAGRAD => [UPDATE_ADAGRAD_1, UPDATE_ADAGRAD_4],
            rule::ROWWISE_ADAGRAD => [UPDATE_ROWWISE_ADAGRAD_1, UPDATE_ROWWISE_ADAGRAD_4],
            rule::ADAM => [UPDATE_ADAM_1, UPDATE_ADAM_4],
            rule::LAZY_ADAM => [UPDATE_LAZY_ADAM_1, UPDATE_LAZY_ADAM_4],
            _ => [UPDATE_FTRL_1, UPDATE_FTRL_4],
        };
        let (kernel, chunk_count) = select_width(kernels, step.table.dim, step.is_vectorized);
        (kernel, count_chunk_blocks(step.lists.rows.len(), chunk_count))
    });
    plan.add_launches(&steps, |step| {
        (FINISH_STEP, count_item_blocks((step.lists.rows.len() / 4).max(step.history_change.entries.len()).max(1)))
    });
}

pub(crate) fn add_sweeps(plan: &mut Plan<'_, '_>, sweeps: &[Sweep]) {
    let sweeps = plan.stage_arguments(sweeps);
    plan.add_launches(&sweeps, |sweep| (FINALIZE_DRIFT, sweep.slot_count));
}
