//! The kernels that group a step's gradients by id.
//!
//! The ids of a table's pushes are numbered consecutively by *position*. A hash table counts each id, and atomic
//! counters give every distinct id a row, and a repeated one a *segment* of entries. Those results depend on the order
//! in which threads run. [`sort`](super::sort) then restores the input order within each segment, on which alone the
//! sums depend.

use embersync_core::store::ABSENT;

use super::array::{Array, Matrix};
use super::bags::BagArrays;
use super::block::{Block, THREAD_COUNT};
use super::fault::{FaultFlag, FaultKind};
use super::row_lists::{Counter, INITIAL_COUNTERS, NewRow, RowLists, StepRow};
use super::table::{TableView, hash_id};

/// A longer segment is sorted and summed by whole blocks.
pub(crate) const MAX_SHORT_SEGMENT_LEN: usize = 256;
/// The number of counters that are lengths of lists.
const LIST_COUNT: usize = Counter::NonFiniteRow as usize;
/// The shared memory of [`create_rows`]: a slot for each thread, and the block's counters.
pub(super) const SHARED_WORDS: usize = THREAD_COUNT + LIST_COUNT;
/// The bucket of a position that has no gradient, the owner of an empty bucket, and the start of no segment.
const NONE: u32 = u32::MAX;

/// The gradient of one position.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct Source {
    /// 0 if the position has no gradient.
    pub(super) address: u64,
    pub(super) factor: f32,
    /// The value to which this gradient is added if it is the first of its id.
    pub(super) initial_sum: f32,
}

/// The gradient of a first push without bags is copied, as on the host. Adding it to this zero changes no bit.
const COPYING_ZERO: f32 = -0.0;

/// One distinct id in the hash table of a step.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Bucket {
    /// A position of the id, until [`create_rows`] replaces it with the start of the id's segment.
    pub(super) start: u32,
    pub(super) len: u32,
}

/// A bucket, with a number that distinguishes the positions of its id.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Member {
    pub(super) bucket: u32,
    /// The order of arrival in `Grouping::members`, and the position in `Grouping::unsorted_entries`.
    pub(super) number: u32,
}

/// The entries of one id whose gradients must be summed.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Segment {
    pub(super) start: u32,
    pub(super) len: u32,
}

/// The arguments for one push, with its part of the arrays of its table's [`Grouping`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Push {
    pub(crate) input_ids: Array<u64>,
    pub(crate) gradients: Matrix,
    pub(crate) bags: BagArrays,
    /// The number of ids of a ranged table.
    pub(crate) id_limit: u64,
    pub(crate) is_ranged: bool,
    pub(crate) is_first: bool,
    pub(crate) ids: Array<u64>,
    pub(crate) sources: Array<Source>,
    pub(crate) buckets: Array<Bucket>,
    pub(crate) counters: Array<u32>,
    pub(crate) flag: FaultFlag,
}

/// The arguments for all pushes to one table. Unless stated otherwise, an array has one element for each position.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Grouping {
    pub(crate) table: TableView,
    pub(crate) lists: RowLists,
    pub(crate) ids: Array<u64>,
    pub(crate) sources: Array<Source>,
    /// Two for each position.
    pub(crate) buckets: Array<Bucket>,
    pub(crate) members: Array<Member>,
    /// The entries of all segments, before and after they are sorted.
    pub(crate) unsorted_entries: Array<Member>,
    pub(crate) entries: Array<Source>,
    /// The short segments from the start, and the long ones from the end.
    pub(crate) segments: Array<Segment>,
    /// One row for each element of `segments`.
    pub(crate) sums: Array<f32>,
    /// New rows of a hashed table take these slots from the end, and then those from `slot_count`.
    pub(crate) free_slots: Array<u32>,
    pub(crate) slot_count: usize,
    pub(crate) max_new_rows: usize,
    /// Whether every gradient can be read four floats at a time.
    pub(crate) is_vectorized: bool,
    pub(crate) flag: FaultFlag,
}

/// Validates a push, records the id and gradient of each position, and clears the hash table and the counters.
#[inline(always)]
pub(super) fn collect_sources(block: &Block, push: &Push) {
    let Push { input_ids, gradients, bags, flag, .. } = push;
    let counter_count = if push.is_first { INITIAL_COUNTERS.len() } else { 0 };
    block.for_each_item(counter_count, |index| push.counters.write(index, if index < LIST_COUNT { 0 } else { NONE }));
    bags.check_offsets(block, input_ids.len(), flag);
    block.for_each_item(input_ids.len(), |position| {
        let id = input_ids.read(position);
        let (mut row, mut factor, mut initial_sum) = (position, 1.0, if push.is_first { COPYING_ZERO } else { 0.0 });
        if !bags.offsets.is_empty() {
            row = bags.find_bag(position);
            let scale = if bags.is_mean { 1.0 / bags.count_members(row, *input_ids) as f32 } else { 1.0 };
            (factor, initial_sum) = (bags.get_weight(position) * scale, 0.0);
        }
        let is_valid = !push.is_ranged || id < push.id_limit;
        if !is_valid {
            flag.raise(FaultKind::IdOutOfRange, id);
        }
        let has_gradient = is_valid && !bags.is_padding(id);
        let address = if has_gradient { gradients.get_row(row, 1).address() } else { 0 };
        push.ids.write(position, id);
        push.sources.write(position, Source { address, factor, initial_sum });
        (0..2).for_each(|offset| push.buckets.write(2 * position + offset, Bucket { start: NONE, len: 0 }));
    });
}

/// Inserts each position's id into the hash table, and counts it.
#[inline(always)]
pub(super) fn count_ids(block: &Block, grouping: &Grouping) {
    let Grouping { ids, sources, buckets, members, .. } = grouping;
    let words = buckets.cast::<u32>();
    block.for_each_item(ids.len(), |position| {
        if sources.read(position).address == 0 {
            return members.write(position, Member { bucket: NONE, number: NONE });
        }
        let id = ids.read(position);
        let mut bucket = (hash_id(id) as usize * buckets.len()) >> 32;
        loop {
            // A plain read can be out of date only while it finds no owner, and avoids an atomic for most repeats.
            let mut owner = words.read(2 * bucket);
            if owner == NONE {
                owner = words.compare_and_swap(2 * bucket, NONE, position as u32);
            }
            if owner == NONE || ids.read(owner as usize) == id {
                break;
            }
            bucket = if bucket + 1 == buckets.len() { 0 } else { bucket + 1 };
        }
        members.write(position, Member { bucket: bucket as u32, number: words.fetch_add(2 * bucket + 1, 1) });
    });
}

impl Grouping {
    /// The bucket and count of the id at `position` and whether it needs a segment, if this position represents the id.
    #[inline(always)]
    fn find_leader(&self, position: usize) -> Option<(usize, u32, bool)> {
        let Member { bucket, number } = (position < self.ids.len()).then(|| self.members.read(position))?;
        (number == 0).then(|| {
            let len = self.buckets.read(bucket as usize).len;
            let is_copied = self.sources.read(position).initial_sum.to_bits() == COPYING_ZERO.to_bits();
            (bucket as usize, len, len > 1 || !is_copied)
        })
    }

    /// The slot of `id`, which is the step's new row number `index`.
    #[inline(always)]
    fn select_new_slot(&self, id: u64, index: usize) -> u32 {
        match self.free_slots.len().checked_sub(index + 1) {
            _ if self.table.buckets.is_empty() => id as u32,
            Some(free_index) => self.free_slots.read(free_index),
            None => (self.slot_count + index - self.free_slots.len()) as u32,
        }
    }

    /// The index in `segments` of long segment number `index`.
    #[inline(always)]
    pub(super) fn locate_long_segment(&self, index: usize) -> usize {
        self.segments.len() - 1 - index
    }
}

#[inline(always)]
fn select_segment_counter(len: u32) -> usize {
    (if len as usize > MAX_SHORT_SEGMENT_LEN { Counter::LongSegments } else { Counter::ShortSegments }) as usize
}

/// Creates a row for each distinct id, and a segment for each that needs a sum. It changes nothing in the table.
#[inline(always)]
pub(super) fn create_rows(block: &Block, grouping: &Grouping) {
    let Grouping { table, lists, ids, .. } = grouping;
    // A block counts its elements, reserves them with one global atomic for each list, and then distributes them.
    let (slots, counters) = (block.shared.slice(0, THREAD_COUNT), block.shared.slice(THREAD_COUNT, LIST_COUNT));
    for task in block.iter_tasks(ids.len().div_ceil(THREAD_COUNT)) {
        block.run_phase(|thread| {
            if thread < LIST_COUNT {
                counters.write(thread, 0);
            }
        });
        block.run_phase(|thread| {
            let position = task * THREAD_COUNT + thread;
            let Some((_, len, has_segment)) = grouping.find_leader(position) else { return };
            let slot = table.find_slot(ids.read(position));
            slots.write(thread, slot);
            counters.fetch_add(Counter::Rows as usize, 1);
            if slot == ABSENT {
                counters.fetch_add(Counter::NewRows as usize, 1);
            }
            if has_segment {
                counters.fetch_add(select_segment_counter(len), 1);
                counters.fetch_add(Counter::SegmentEntries as usize, len);
            }
        });
        block.run_phase(|thread| {
            if thread < LIST_COUNT && counters.read(thread) > 0 {
                counters.write(thread, lists.counters.fetch_add(thread, counters.read(thread)));
            }
        });
        block.run_phase(|thread| {
            let position = task * THREAD_COUNT + thread;
            let Some((bucket, len, has_segment)) = grouping.find_leader(position) else { return };
            let (mut slot, mut start) = (slots.read(thread), NONE);
            if slot == ABSENT {
                let (id, index) = (ids.read(position), counters.fetch_add(Counter::NewRows as usize, 1) as usize);
                slot = grouping.select_new_slot(id, index);
                lists.new_rows.write(index, NewRow { id, slot });
            }
            let mut gradient_address = grouping.sources.read(position).address;
            if has_segment {
                let mut index = counters.fetch_add(select_segment_counter(len), 1) as usize;
                if len as usize > MAX_SHORT_SEGMENT_LEN {
                    index = grouping.locate_long_segment(index);
                }
                start = counters.fetch_add(Counter::SegmentEntries as usize, len);
                grouping.segments.write(index, Segment { start, len });
                gradient_address = grouping.sums.slice(index * table.dim, table.dim).address();
            }
            grouping.buckets.write(bucket, Bucket { start, len });
            let index = counters.fetch_add(Counter::Rows as usize, 1) as usize;
            lists.rows.write(index, StepRow { gradient_address, slot, is_direct: !has_segment });
        });
    }
}

/// Writes each position into its segment, and checks that the new rows fit.
#[inline(always)]
pub(super) fn scatter_positions(block: &Block, grouping: &Grouping) {
    let Grouping { lists, buckets, members, unsorted_entries, flag, .. } = grouping;
    block.for_each_item(members.len(), |position| {
        if position == 0 && lists.read_counter(Counter::NewRows) > grouping.max_new_rows {
            flag.raise(FaultKind::TableFull, lists.read_counter(Counter::NewRows) as u64);
        }
        let Member { bucket, number } = members.read(position);
        let start = if bucket == NONE { NONE } else { buckets.read(bucket as usize).start };
        if start != NONE {
            unsorted_entries.write((start + number) as usize, Member { bucket, number: position as u32 });
        }
    });
}
