//! The kernels that read weights.

use core::array;

use super::array::{Array, Matrix};
use super::bags::BagArrays;
use super::block::Block;
use super::fault::{FaultFlag, FaultKind};
use super::table::{OUT_OF_RANGE, TableView};

/// The number of rows that one thread loads before it uses the first, in a table without a history.
pub(crate) const BATCH_LEN: usize = 4;

/// The arguments of one lookup in one table.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Lookup {
    pub(crate) table: TableView,
    pub(crate) ids: Array<u64>,
    pub(crate) slots: Array<u32>,
    pub(crate) bags: BagArrays,
    pub(crate) output: Matrix,
    pub(crate) flag: FaultFlag,
}

/// Writes the slot of each id, and validates the ids and offsets.
#[inline(always)]
pub(super) fn resolve_ids(block: &Block, lookup: &Lookup) {
    let Lookup { table, ids, slots, bags, flag, .. } = lookup;
    block.for_each_item(ids.len(), |position| {
        let id = ids.read(position);
        let slot = table.find_slot(id);
        if slot == OUT_OF_RANGE {
            flag.raise(FaultKind::IdOutOfRange, id);
        }
        slots.write(position, slot);
    });
    bags.check_offsets(block, ids.len(), flag);
}

/// The stored weights in `N` columns of the rows at [`BATCH_LEN`] positions; `None` unless all of these have a row.
#[inline(always)]
fn read_batch<const N: usize>(lookup: &Lookup, first_position: usize, column: usize) -> Option<[[f32; N]; BATCH_LEN]> {
    let Lookup { table, slots, .. } = lookup;
    let slots: [u32; BATCH_LEN] = array::from_fn(|index| slots.read(first_position + index));
    let are_stored = slots.iter().fold(0, |max_slot, &slot| slot.max(max_slot)) < OUT_OF_RANGE;
    are_stored.then(|| array::from_fn(|index| table.weights.read_chunk(slots[index] as usize * table.dim + column)))
}

/// Writes one row of weights for each id.
#[inline(always)]
pub(super) fn gather_rows<const N: usize, const HAS_HISTORY: bool>(block: &Block, lookup: &Lookup) {
    // The compiler would load an argument that is not copied again after every store.
    let (table, Lookup { ids, slots, output, .. }) = (&lookup.table, *lookup);
    let batch_len = if HAS_HISTORY { 1 } else { BATCH_LEN };
    block.for_each_chunk::<N>(ids.len().div_ceil(batch_len), table.dim, |batch, column| {
        let (start, end) = (batch * batch_len, ids.len().min((batch + 1) * batch_len));
        if !HAS_HISTORY
            && end - start == BATCH_LEN
            && let Some(rows) = read_batch::<N>(lookup, start, column)
        {
            return (0..BATCH_LEN)
                .for_each(|index| output.get_row(start + index, table.dim).write_chunk(column, rows[index]));
        }
        for position in start..end {
            let weights = table.read_weights::<N, HAS_HISTORY>(slots.read(position), column, || ids.read(position));
            output.get_row(position, table.dim).write_chunk(column, weights);
        }
    });
}

/// Writes the sum or mean of each bag's rows, which are added in input order.
#[inline(always)]
pub(super) fn pool_rows<const N: usize, const HAS_HISTORY: bool>(block: &Block, lookup: &Lookup) {
    let Lookup { table, ids, slots, bags, output, .. } = lookup;
    block.for_each_chunk::<N>(bags.offsets.len() - 1, table.dim, |bag, column| {
        let (start, end) = bags.get_bounds(bag, ids.len());
        let (mut sum, mut position, mut member_count) = ([0.0; N], start, 0u32);
        let mut add_row = |position, weights: [f32; N]| {
            if !(bags.has_padding_id && bags.is_padding(ids.read(position))) {
                let factor = bags.get_weight(position);
                (sum, member_count) = (array::from_fn(|index| sum[index] + weights[index] * factor), member_count + 1);
            }
        };
        while position < end {
            if !HAS_HISTORY
                && end - position >= BATCH_LEN
                && let Some(rows) = read_batch::<N>(lookup, position, column)
            {
                (0..BATCH_LEN).for_each(|index| add_row(position + index, rows[index]));
                position += BATCH_LEN;
                continue;
            }
            add_row(
                position,
                table.read_weights::<N, HAS_HISTORY>(slots.read(position), column, || ids.read(position)),
            );
            position += 1;
        }
        if bags.is_mean && member_count > 1 {
            sum = array::from_fn(|index| sum[index] / member_count as f32);
        }
        output.get_row(bag, table.dim).write_chunk(column, sum);
    });
}
