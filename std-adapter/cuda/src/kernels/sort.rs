//! The kernel that sorts the entries of each segment by position.
//!
//! Positions are distinct, so an entry's rank is the number of smaller positions in its segment. A short segment counts
//! them by comparison, and a long one in a bitmap.

use core::array;

use super::array::Array;
use super::block::{Block, Strided, THREAD_COUNT};
use super::group::{Bucket, Grouping, MAX_SHORT_SEGMENT_LEN, Member, Segment};
use super::row_lists::Counter;

/// The number of bitmap words that one thread counts. An odd number avoids bank conflicts.
const WORDS_PER_THREAD: usize = 15;
const BITMAP_WORDS: usize = WORDS_PER_THREAD * THREAD_COUNT;
/// The number of positions that the bitmap covers at a time.
const WINDOW_LEN: usize = 32 * BITMAP_WORDS;
/// The threads' counts are summed in groups of this many.
const GROUP_LEN: usize = 16;
pub(super) const SHARED_WORDS: usize = 2 * BITMAP_WORDS + THREAD_COUNT + THREAD_COUNT / GROUP_LEN;
/// The number of positions that one thread loads before it uses the first.
const BATCH_LEN: usize = 8;

/// Writes `entries`. The first quarter of the blocks, of which there must be at least four, sort the long segments.
#[inline(always)]
pub(super) fn sort_segments(block: &Block, grouping: &Grouping) {
    let long_block_count = block.block_count / 4;
    if let Some(block) = block.select_group(0, long_block_count) {
        for index in block.iter_tasks(grouping.lists.read_counter(Counter::LongSegments)) {
            sort_long_segment(&block, grouping, grouping.segments.read(grouping.locate_long_segment(index)));
        }
    } else if let Some(block) = block.select_group(long_block_count, block.block_count - long_block_count) {
        sort_short_segments(&block, grouping);
    }
}

#[inline(always)]
fn sort_short_segments(block: &Block, grouping: &Grouping) {
    let Grouping { lists, sources, buckets, unsorted_entries, entries, .. } = grouping;
    block.for_each_item(lists.read_counter(Counter::SegmentEntries), |index| {
        let Member { bucket, number: position } = unsorted_entries.read(index);
        let Bucket { start, len } = buckets.read(bucket as usize);
        if len as usize <= MAX_SHORT_SEGMENT_LEN {
            let source = sources.read(position as usize);
            let is_smaller = |other: u32| unsorted_entries.read((start + other) as usize).number < position;
            let rank = (0..len).fold(0, |rank, other| rank + u32::from(is_smaller(other)));
            entries.write((start + rank) as usize, source);
        }
    });
}

/// Calls `visit` with batches of `thread`'s share of the positions in `members`. `u32::MAX` fills the last batch.
#[inline(always)]
fn for_each_batch(members: Array<Member>, thread: usize, mut visit: impl FnMut([u32; BATCH_LEN])) {
    for first_index in (Strided { next: thread, end: members.len(), stride: BATCH_LEN * THREAD_COUNT }) {
        visit(array::from_fn(|offset| {
            let index = first_index + offset * THREAD_COUNT;
            if index < members.len() { members.read(index).number } else { u32::MAX }
        }));
    }
}

#[inline(always)]
fn sum_words(words: Array<u32>, start: usize, end: usize) -> u32 {
    (start..end).fold(0, |sum, index| sum + words.read(index))
}

#[inline(always)]
fn sort_long_segment(block: &Block, grouping: &Grouping, Segment { start, len }: Segment) {
    let members = grouping.unsorted_entries.slice(start as usize, len as usize);
    let (bitmap, word_ranks) = (block.shared.slice(0, BITMAP_WORDS), block.shared.slice(BITMAP_WORDS, BITMAP_WORDS));
    let thread_counts = block.shared.slice(2 * BITMAP_WORDS, THREAD_COUNT);
    let group_counts = block.shared.slice(2 * BITMAP_WORDS + THREAD_COUNT, THREAD_COUNT / GROUP_LEN);
    let mut window_rank = start;
    for window_start in (Strided { next: 0, end: grouping.ids.len(), stride: WINDOW_LEN }) {
        let locate_bit = |position: u32| {
            let bit = (position as usize).wrapping_sub(window_start);
            (bit < WINDOW_LEN).then_some((bit / 32, 1 << (bit % 32)))
        };
        block.run_phase(|thread| (0..WORDS_PER_THREAD).for_each(|row| bitmap.write(row * THREAD_COUNT + thread, 0)));
        block.run_phase(|thread| {
            for_each_batch(members, thread, |positions| {
                for position in positions {
                    if let Some((word, mask)) = locate_bit(position) {
                        bitmap.fetch_or(word, mask);
                    }
                }
            });
        });
        block.run_phase(|thread| {
            let count_bits = |offset| bitmap.read(thread * WORDS_PER_THREAD + offset).count_ones();
            thread_counts.write(thread, (0..WORDS_PER_THREAD).map(count_bits).sum());
        });
        block.run_phase(|thread| {
            if thread < group_counts.len() {
                group_counts.write(thread, sum_words(thread_counts, thread * GROUP_LEN, (thread + 1) * GROUP_LEN));
            }
        });
        block.run_phase(|thread| {
            let group = thread / GROUP_LEN;
            let mut rank =
                window_rank + sum_words(group_counts, 0, group) + sum_words(thread_counts, group * GROUP_LEN, thread);
            for word in thread * WORDS_PER_THREAD..(thread + 1) * WORDS_PER_THREAD {
                word_ranks.write(word, rank);
                rank += bitmap.read(word).count_ones();
            }
        });
        window_rank += sum_words(group_counts, 0, group_counts.len());
        block.run_phase(|thread| {
            for_each_batch(members, thread, |positions| {
                // The loads overlap if none is conditional, so the padding of a batch loads the last position.
                let last_position = grouping.sources.len() - 1;
                let sources: [_; BATCH_LEN] =
                    array::from_fn(|index| grouping.sources.read(last_position.min(positions[index] as usize)));
                let ranks: [u32; BATCH_LEN] = array::from_fn(|index| {
                    let Some((word, mask)) = locate_bit(positions[index]) else { return u32::MAX };
                    word_ranks.read(word) + (bitmap.read(word) & (mask - 1)).count_ones()
                });
                let entries = grouping.entries;
                for index in 0..BATCH_LEN {
                    if ranks[index] != u32::MAX {
                        entries.write(ranks[index] as usize, sources[index]);
                    }
                }
            });
        });
    }
}
