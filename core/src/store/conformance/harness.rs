//! The operations that every store supports, each applied to the store and to the model.

use core::task::Poll;

use super::model::{MAX_BATCH_LEN, MAX_ROWS, MAX_WIDTH, ModelRow};
use crate::hash::mix;
use crate::memory::{Buffer, Memory};
use crate::store::row_store::{ABSENT, PinReason, RowStore};
use crate::store::shard::Shard;
use crate::table::{Content, RowsMut};
use crate::{Result, ensure, error};

/// The number of polls after which a pending batch is considered stuck.
const MAX_POLLS: u32 = 1 << 24;
const PIN_REASON: PinReason = PinReason::Call { rank: 0 };
const READ_CONTENTS: [Content; 5] =
    [Content::Weights, Content::WeightsOrZero, Content::WithState, Content::Record, Content::FlaggedRecord];

pub(super) struct Harness<'m, S> {
    pub(super) shard: Shard<'m, S>,
    pub(super) model: Buffer<'m, ModelRow>,
    pub(super) memory: Memory<'m>,
    pub(super) random_state: u64,
}

/// Indices of model rows, and their ids and slots.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) indices: heapless::Vec<usize, MAX_BATCH_LEN>,
    pub(super) ids: heapless::Vec<u64, MAX_BATCH_LEN>,
    pub(super) slots: heapless::Vec<u32, MAX_BATCH_LEN>,
}

impl<'m, S: RowStore<'m>> Harness<'m, S> {
    pub(super) fn sample_below(&mut self, end: usize) -> usize {
        self.random_state += 1;
        (mix(self.random_state) % end as u64) as usize
    }

    /// Fills `values` with numbers from `low` to `low + 1`.
    fn sample_values(&mut self, low: f32, values: &mut [f32]) {
        values.fill_with(|| low + self.sample_below(1 << 16) as f32 / 65536.0);
    }

    pub(super) fn create_batch(&self, indices: impl IntoIterator<Item = usize>) -> Batch {
        let indices: heapless::Vec<usize, MAX_BATCH_LEN> = indices.into_iter().collect();
        let ids = indices.iter().map(|&index| self.model[index].id).collect();
        // The slots are arbitrary, as stale hints can be.
        Batch { slots: indices.iter().map(|&index| index as u32).collect(), ids, indices }
    }

    /// A batch of random length in which low indices are frequent, so that other rows are idle past the horizon.
    pub(super) fn sample_batch(&mut self, is_distinct: bool) -> Batch {
        let mut indices = heapless::Vec::<usize, MAX_BATCH_LEN>::new();
        for _ in 0..self.sample_below(MAX_BATCH_LEN + 1) {
            let index = (0..2).fold(MAX_ROWS - 1, |max_index, _| self.sample_below(max_index + 1));
            if !(is_distinct && indices.contains(&index)) {
                indices.extend([index]);
            }
        }
        self.create_batch(indices)
    }

    /// Resolves the slots of `batch`, after releasing the previous batch.
    pub(super) fn resolve_batch(&mut self, batch: &mut Batch) -> Result<()> {
        self.shard.store.unpin(PIN_REASON);
        let poll_batch = |_| match self.shard.poll_resolve(PIN_REASON, &batch.ids, &mut batch.slots) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        };
        (0..MAX_POLLS)
            .find_map(poll_batch)
            .ok_or_else(|| error!(TimedOut, "resolve: still pending after {MAX_POLLS} polls"))??;
        self.check_slots(batch, false)
    }

    /// Checks that the slots of `batch` are in range and identify its rows, of which `are_inserted` requires all.
    fn check_slots(&self, batch: &Batch, are_inserted: bool) -> Result<()> {
        let slot_count = self.shard.store.slot_count();
        ensure!(slot_count <= MAX_ROWS, Mismatch, "slot_count: {slot_count} exceeds max_rows {MAX_ROWS}");
        for ((&index, &id), &slot) in batch.indices.iter().zip(&batch.ids).zip(&batch.slots) {
            let may_be_absent = !are_inserted && !self.model[index].is_written;
            let is_unique = batch
                .ids
                .iter()
                .zip(&batch.slots)
                .all(|(&other_id, &other_slot)| (other_id == id) == (other_slot == slot));
            let is_valid = if slot == ABSENT { may_be_absent } else { (slot as usize) < slot_count && is_unique };
            ensure!(is_valid, Mismatch, "resolve or insert: id {id} has the invalid slot {slot}");
        }
        Ok(())
    }

    /// Resolves `batch`, and inserts its rows into the store and the model.
    pub(super) fn insert_batch(&mut self, batch: &mut Batch) -> Result<()> {
        self.resolve_batch(batch)?;
        self.shard.insert(&batch.ids, &mut batch.slots, &mut self.memory)?;
        for &index in &batch.indices {
            if !self.model[index].is_written {
                self.model[index].begin_write(&self.shard.table);
            }
        }
        self.check_slots(batch, true)
    }

    /// Compares every readable content of the rows of `batch` with the model.
    pub(super) fn check_gather(&mut self, batch: &mut Batch) -> Result<()> {
        self.resolve_batch(batch)?;
        for content in READ_CONTENTS {
            let (table, width) = (&self.shard.table, self.shard.table.layout.width(content));
            let rows = &mut [f32::NAN; MAX_BATCH_LEN * MAX_WIDTH][..batch.ids.len() * width];
            self.shard.gather(content, &batch.ids, &batch.slots, RowsMut::packed(rows))?;
            for (&index, actual) in batch.indices.iter().zip(rows.chunks_exact(width)) {
                let (row, expected) = (&self.model[index], &mut [0.0; MAX_WIDTH][..width]);
                row.read_content(table, content, expected);
                let is_equal =
                    actual.iter().zip(&*expected).all(|(actual, expected)| actual.to_bits() == expected.to_bits());
                ensure!(is_equal, Mismatch, "gather: {content:?} of id {} differs at step {}", row.id, table.step);
            }
        }
        Ok(())
    }

    pub(super) fn check_all_rows(&mut self) -> Result<()> {
        (0..MAX_ROWS).step_by(MAX_BATCH_LEN).try_for_each(|start| {
            self.check_gather(&mut self.create_batch(start..(start + MAX_BATCH_LEN).min(MAX_ROWS)))
        })
    }

    /// Applies a step with random gradients and a random learning rate, which may be 0.
    pub(super) fn apply_random_step(&mut self) -> Result<()> {
        let (mut batch, dim, lr) =
            (self.sample_batch(true), self.shard.table.layout.dim, self.sample_below(8) as f32 / 64.0);
        let gradients = &mut [0.0; MAX_BATCH_LEN * MAX_WIDTH][..batch.ids.len() * dim];
        self.sample_values(-0.5, gradients);
        self.insert_batch(&mut batch)?;
        let (table, update) = (&self.shard.table, self.shard.table.create_update(lr)?);
        for (&index, gradient) in batch.indices.iter().zip(gradients.chunks_exact(dim)) {
            table.update_row(&update, self.model[index].begin_write(table), gradient);
        }
        self.shard.apply_step(lr, &batch.ids, &batch.slots, gradients)?;
        let table = &self.shard.table;
        self.model.iter_mut().filter(|row| row.is_written).for_each(|row| table.finalize_drift(row.as_row_mut(table)));
        Ok(())
    }

    /// Assigns random values, or the records of other rows, to a batch that may have duplicates.
    pub(super) fn assign_random_rows(&mut self) -> Result<()> {
        let content =
            [Content::Weights, Content::Pretrained, Content::WithState, Content::Record][self.sample_below(4)];
        let (mut batch, width) = (self.sample_batch(false), self.shard.table.layout.width(content));
        let rows = &mut [0.0; MAX_BATCH_LEN * MAX_WIDTH][..batch.ids.len() * width];
        for values in rows.chunks_exact_mut(width) {
            match (content, self.sample_below(MAX_ROWS)) {
                (Content::Record, source) => self.model[source].read_content(&self.shard.table, content, values),
                _ => self.sample_values(0.25, values),
            }
        }
        self.resolve_batch(&mut batch)?;
        self.shard.assign(content, &batch.ids, rows, &mut self.memory)?;
        let table = &self.shard.table;
        let mut assignments = batch.indices.iter().zip(rows.chunks_exact(width));
        assignments
            .try_for_each(|(&index, values)| table.assign_row(content, self.model[index].begin_write(table), values))
    }

    /// Checks that an update reports the first row that is not finite. The store is unusable afterwards.
    pub(super) fn check_non_finite_update(&mut self) -> Result<()> {
        let (mut batch, dim) = (self.create_batch(0..4), self.shard.table.layout.dim);
        self.insert_batch(&mut batch)?;
        let gradients = &mut [0.5; 4 * MAX_WIDTH][..4 * dim];
        (gradients[2 * dim - 1], gradients[3 * dim]) = (f32::NAN, f32::NAN);
        let Shard { table, store, .. } = &mut self.shard;
        let index = store.update(table, &table.create_update(0.125)?, &batch.slots, gradients)?;
        ensure!(index == Some(1), Mismatch, "update: the first non-finite row is {index:?}, expected Some(1)");
        Ok(())
    }
}
