//! The kernel that validates a step's gradients and sums each segment in input order.
//!
//! Only the additions are sequential. Loads are issued in batches, by a whole block if the segment is long.

use core::array;

use embersync_core::optim::MAX_GRADIENT;

use super::array::Array;
use super::block::{Block, Strided, THREAD_COUNT};
use super::fault::FaultKind;
use super::group::{Grouping, Segment, Source};
use super::row_lists::Counter;

/// One block sums this many columns of a long segment.
pub(crate) const TILE_WIDTH: usize = 32;
/// The number of rows of a long segment that are loaded into shared memory at a time.
const TILE_ROWS: usize = THREAD_COUNT;
/// A tile, and the sums of the earlier tiles.
pub(super) const SHARED_WORDS: usize = (TILE_ROWS + 1) * TILE_WIDTH;
/// The number of chunks that one thread loads before it uses the first.
const BATCH_LEN: usize = 8;
/// The same for a short segment, most of which have two or three entries.
const SHORT_BATCH_LEN: usize = 4;
/// Adding this changes no sum, so it pads a batch.
const IDENTITY: f32 = -0.0;

/// Writes `sums`, and raises the flag if a gradient is invalid. There must be at least four blocks. The first quarter
/// of them sum the long segments, so that the longest chains of additions start first.
#[inline(always)]
pub(super) fn sum_gradients<const N: usize>(block: &Block, grouping: &Grouping) {
    let quarter = block.block_count / 4;
    if let Some(block) = block.select_group(0, quarter) {
        let slice_count = grouping.table.dim.div_ceil(TILE_WIDTH);
        for task in block.iter_tasks(grouping.lists.read_counter(Counter::LongSegments) * slice_count) {
            let index = grouping.locate_long_segment(task / slice_count);
            sum_long_segment::<N>(&block, grouping, index, task % slice_count * TILE_WIDTH);
        }
    } else if let Some(block) = block.select_group(quarter, 2 * quarter) {
        sum_short_segments::<N>(&block, grouping);
    } else if let Some(block) = block.select_group(3 * quarter, block.block_count - 3 * quarter) {
        check_direct_gradients::<N>(&block, grouping);
    }
}

#[inline(always)]
fn is_in_range<const N: usize>(values: [f32; N]) -> bool {
    values.iter().fold(true, |is_in_range, value| is_in_range & (value.abs() < MAX_GRADIENT))
}

/// The scaled gradients in `N` columns from `column`, of the `LEN` entries at `first_index` and every `stride` after.
/// Entries past the end are [`IDENTITY`].
#[inline(always)]
fn read_terms<const N: usize, const LEN: usize>(
    grouping: &Grouping,
    entries: Array<Source>,
    (first_index, stride): (usize, usize),
    column: usize,
) -> [[f32; N]; LEN] {
    let sources: [Source; LEN] =
        array::from_fn(|offset| entries.read((first_index + offset * stride).min(entries.len() - 1)));
    let gradients: [[f32; N]; LEN] =
        array::from_fn(|offset| Array::new(sources[offset].address, grouping.table.dim).read_chunk(column));
    let mut is_valid = true;
    let terms = array::from_fn(|offset| {
        let term: [f32; N] = array::from_fn(|index| gradients[offset][index] * sources[offset].factor);
        is_valid &= is_in_range(gradients[offset]) & is_in_range(term);
        if first_index + offset * stride < entries.len() { term } else { [IDENTITY; N] }
    });
    if !is_valid {
        grouping.flag.raise(FaultKind::GradientNotFinite, 0);
    }
    terms
}

#[inline(always)]
fn get_entries(grouping: &Grouping, segment_index: usize) -> Array<Source> {
    let Segment { start, len } = grouping.segments.read(segment_index);
    grouping.entries.slice(start as usize, len as usize)
}

#[inline(always)]
fn sum_long_segment<const N: usize>(block: &Block, grouping: &Grouping, segment_index: usize, first_column: usize) {
    let (entries, dim) = (get_entries(grouping, segment_index), grouping.table.dim);
    let tile = block.shared.cast::<f32>().slice(0, TILE_ROWS * TILE_WIDTH);
    let partial_sums = block.shared.cast::<f32>().slice(tile.len(), TILE_WIDTH);
    let lane_count = TILE_WIDTH / N;
    let row_stride = THREAD_COUNT / lane_count;
    for tile_start in (Strided { next: 0, end: entries.len(), stride: TILE_ROWS }) {
        block.run_phase(|thread| {
            let offset = thread % lane_count * N;
            if first_column + offset >= dim {
                return;
            }
            for first_row in (Strided { next: thread / lane_count, end: TILE_ROWS, stride: BATCH_LEN * row_stride }) {
                let rows = (tile_start + first_row, row_stride);
                let terms = read_terms::<N, BATCH_LEN>(grouping, entries, rows, first_column + offset);
                (0..BATCH_LEN).for_each(|index| {
                    tile.write_chunk((first_row + index * row_stride) * TILE_WIDTH + offset, terms[index]);
                });
            }
        });
        block.run_phase(|thread| {
            if thread >= TILE_WIDTH || first_column + thread >= dim {
                return;
            }
            let mut sum = if tile_start == 0 { entries.read(0).initial_sum } else { partial_sums.read(thread) };
            for first_row in (Strided { next: 0, end: TILE_ROWS.min(entries.len() - tile_start), stride: 32 }) {
                let terms: [f32; 32] = array::from_fn(|index| tile.read((first_row + index) * TILE_WIDTH + thread));
                sum = terms.iter().fold(sum, |sum, term| sum + term);
            }
            partial_sums.write(thread, sum);
            if tile_start + TILE_ROWS >= entries.len() {
                grouping.sums.write(segment_index * dim + first_column + thread, sum);
            }
        });
    }
}

#[inline(always)]
fn sum_short_segments<const N: usize>(block: &Block, grouping: &Grouping) {
    let dim = grouping.table.dim;
    block.for_each_chunk::<N>(grouping.lists.read_counter(Counter::ShortSegments), dim, |segment_index, column| {
        let entries = get_entries(grouping, segment_index);
        let (mut sum, mut first_index) = ([entries.read(0).initial_sum; N], 0);
        let mut add_terms = |terms: &[[f32; N]]| {
            terms.iter().for_each(|term| sum = array::from_fn(|index| sum[index] + term[index]));
            terms.len()
        };
        while entries.len() > first_index + SHORT_BATCH_LEN {
            first_index += add_terms(&read_terms::<N, BATCH_LEN>(grouping, entries, (first_index, 1), column));
        }
        if first_index < entries.len() {
            add_terms(&read_terms::<N, SHORT_BATCH_LEN>(grouping, entries, (first_index, 1), column));
        }
        grouping.sums.write_chunk(segment_index * dim + column, sum);
    });
}

/// Validates the gradients that need no sum, since a step must be rejected before it changes any row.
#[inline(always)]
fn check_direct_gradients<const N: usize>(block: &Block, grouping: &Grouping) {
    let (rows, dim) = (grouping.lists.rows, grouping.table.dim);
    let row_count = grouping.lists.read_counter(Counter::Rows);
    block.for_each_chunk::<N>(row_count.div_ceil(BATCH_LEN), dim, |batch, column| {
        let rows: [_; BATCH_LEN] = array::from_fn(|offset| rows.read((batch * BATCH_LEN + offset).min(row_count - 1)));
        let gradients: [[f32; N]; BATCH_LEN] = array::from_fn(|offset| match rows[offset].is_direct {
            true => Array::new(rows[offset].gradient_address, dim).read_chunk(column),
            false => [0.0; N],
        });
        if !gradients.iter().fold(true, |is_valid, &gradient| is_valid & is_in_range(gradient)) {
            grouping.flag.raise(FaultKind::GradientNotFinite, 0);
        }
    });
}
