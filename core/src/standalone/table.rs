//! The reads, steps and assignments of a standalone table.

use core::fmt;

use super::config::{TableConfig, count_transfer_floats};
use crate::config::Limits;
use crate::dedup::GradientSums;
use crate::memory::{Buffer, Memory};
use crate::optim::{Optimizer, OptimizerRegistry, check_gradients};
use crate::simd::{add_row, dispatch};
use crate::store::{ABSENT, HostStore, RowStore, Shard};
use crate::table::{Content, Keys, LifecycleCounters, RowsMut, Stats, TableContext, TableSpec, check_shape};
use crate::{Error, ErrorKind, Name, Result, ensure};

/// A table and its optimizer in one thread, with its rows in the store `S`.
///
/// Rows are passed in one row-major slice, with one row per id. `ids` may be unsorted, contain duplicates, or be empty.
/// A wrong length (`Invalid`), an id out of range (`OutOfRange`), a value that is not finite (`NotFinite`) or an
/// exceeded limit (`Full`) rejects a call, which then changes no row.
pub struct Table<'m, S = HostStore<'m>> {
    pub(super) shard: Shard<'m, S>,
    pub(super) memory: Memory<'m>,
    optimizers: OptimizerRegistry<'m>,
    pub(super) lr: f32,
    staged: GradientSums<'m>,
    /// Whether there was a push since the last step. It may have had no ids.
    is_pushed: bool,
    /// The slots of a call, or the staged row of each id of a push.
    indices: Buffer<'m, u32>,
    pub(super) transfer_floats: Buffer<'m, f32>,
    /// The error of a step whose result is not finite.
    failure: Option<Error>,
}

impl<'m> Table<'m> {
    /// An empty table with a [`HostStore`] in `memory`. `name` seeds the initial values, together with the spec's seed.
    ///
    /// Fails with `Invalid` if `name` or a setting is out of range, and with `Full` if `memory` is insufficient.
    pub fn new(name: &str, config: TableConfig<'m>, memory: Memory<'m>) -> Result<Self> {
        Self::with_store(name, config, memory, HostStore::new)
    }
}

impl<'m, S: RowStore<'m>> Table<'m, S> {
    /// As [`new`](Table::new), with the empty store that `create_store` returns. While that store reports a batch as
    /// pending, calls poll it in a loop.
    pub fn with_store(
        name: &str,
        config: TableConfig<'m>,
        mut memory: Memory<'m>,
        create_store: impl FnOnce(&TableContext<'_>, &mut Memory<'m>) -> Result<S>,
    ) -> Result<Self> {
        let TableConfig { spec, max_ids, level, custom_optimizers, .. } = config;
        spec.check()?;
        Limits { ids: max_ids, ..Limits::DEFAULT }.check()?;
        let optimizers = OptimizerRegistry::new(custom_optimizers)?;
        let mut table = TableContext::new(Name::new(name)?, &spec, config.placement(), level);
        spec.optimizer.map_or(Ok(()), |optimizer| table.set_optimizer(optimizer, &optimizers, 0, &mut memory))?;
        let store = create_store(&table, &mut memory)?;
        let mut shard = Shard::new(table, store, &mut memory)?;
        shard.track_lifecycle(&mut memory)?;
        Ok(Self {
            transfer_floats: memory.buffer(count_transfer_floats(&spec, shard.table.layout))?,
            shard,
            staged: GradientSums::new(max_ids, spec.dim, &mut memory)?,
            indices: memory.buffer(max_ids)?,
            memory,
            optimizers,
            lr: spec.lr,
            is_pushed: false,
            failure: None,
        })
    }

    /// The table's settings, with the current learning rate.
    pub fn spec(&self) -> TableSpec {
        TableSpec { lr: self.lr, ..self.shard.table.spec }
    }

    /// The table's name, row layout and optimizer history.
    pub fn context(&self) -> &TableContext<'m> {
        &self.shard.table
    }

    /// The store of the table's rows.
    pub fn store(&self) -> &S {
        &self.shard.store
    }

    /// The number of written rows and of applied steps.
    pub fn get_stats(&self) -> Stats {
        self.shard.get_stats()
    }

    /// The numbers of rows that the table's lifecycle has admitted, expired and evicted.
    pub fn read_lifecycle_counters(&self) -> LifecycleCounters {
        self.shard.read_lifecycle_state().counters
    }

    /// Sets the learning rate of the next steps to `lr`. Fails if it is out of range or the table has no optimizer.
    pub fn set_lr(&mut self, lr: f32) -> Result<()> {
        self.shard.table.get_optimizer()?.check_lr(lr).map(|()| self.lr = lr)
    }

    /// Attaches `optimizer` to a table that has none, keeping its weights, and sets the learning rate to `lr`. Fails
    /// with `Mismatch` if the table has a different optimizer, and with `Full` if the memory cannot hold its state.
    pub fn set_optimizer(&mut self, optimizer: impl Into<Optimizer>, lr: f32) -> Result<()> {
        let (optimizer, table) = (optimizer.into(), &self.shard.table);
        table.spec.with_optimizer(optimizer, lr).check()?;
        match table.spec.optimizer {
            Some(attached) => ensure!(
                attached == optimizer,
                Mismatch("the table already has an optimizer"),
                "table {} already has {attached:?}",
                table.name
            ),
            None => self.shard.attach_optimizer(optimizer, &self.optimizers, &mut self.memory)?,
        }
        self.set_lr(lr)
    }

    /// Reads the weights of `ids` into `rows`.
    pub fn pull(&mut self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.pull_content(Content::Weights, ids, rows)
    }

    /// Reads the `content` of the rows of `ids` into `rows`.
    pub fn pull_content(&mut self, content: Content, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        let (width, batch_len) = (self.check_arguments(content, ids, rows)?, self.indices.limit());
        for (ids, rows) in ids.chunks(batch_len).zip(rows.chunks_mut(batch_len.saturating_mul(width))) {
            self.indices.resize_for_overwrite(ids.len())?;
            let output = RowsMut::packed(rows);
            self.shard
                .with_resident_rows(ids, &mut self.indices, |shard, slots| shard.gather(content, ids, slots, output))?;
        }
        Ok(())
    }

    /// Stages one row of `gradients` for each of `ids` until the next step. Gradients of one id are summed in input
    /// order. Fails if the table has no optimizer.
    pub fn push(&mut self, ids: &[u64], gradients: &[f32]) -> Result<()> {
        let (dim, level) = (self.check_arguments(Content::Weights, ids, gradients)?, self.shard.table.level);
        self.shard.table.get_optimizer()?;
        check_gradients(level, dim, gradients)?;
        let old_len = self.staged.ids.len();
        self.staged.insert_ids(ids, &mut self.indices).inspect_err(|_| self.staged.truncate(old_len))?;
        let sums = &mut *self.staged.rows;
        if !core::mem::replace(&mut self.is_pushed, true) {
            // A worker copies the gradients of a first push. Adding to -0 also preserves the sign of a zero.
            sums.fill(-0.0);
        }
        dispatch!(level, simd => for (&index, gradient) in self.indices.iter().zip(gradients.chunks_exact(dim)) {
            add_row(simd, &mut sums[index as usize * dim..], gradient, None);
        });
        Ok(())
    }

    /// Applies the staged gradients as one step, if there was a push, and discards them.
    ///
    /// If there is no capacity for the new rows, the error is `Full` and the table is unchanged. If a row is no longer
    /// finite, the error is `NotFinite`, and every later call returns it until [`clear`](Self::clear).
    pub fn step(&mut self) -> Result<()> {
        self.check_no_failure()?;
        if !self.is_pushed {
            return Ok(());
        }
        let Self { shard, memory, staged, indices, lr, .. } = self;
        let result = indices.resize_for_overwrite(staged.ids.len()).and_then(|()| {
            shard.with_resident_rows(&staged.ids, indices, |shard, slots| {
                shard.reserve_rows(count_new_rows(&shard.table, slots), memory)?;
                shard.insert(&staged.ids, slots, memory)?;
                shard.apply_step(*lr, &staged.ids, slots, &staged.rows)
            })
        });
        self.discard_gradients();
        self.failure = result.clone().err().filter(|error| error.kind() == ErrorKind::NotFinite);
        result
    }

    /// Discards the gradients that were pushed since the last step.
    pub fn discard_gradients(&mut self) {
        self.staged.truncate(0);
        self.is_pushed = false;
    }

    /// Overwrites the `content` of the rows of `ids` with `rows`. For a duplicate id, the last row is stored.
    pub fn assign(&mut self, content: Content, ids: &[u64], rows: &[f32]) -> Result<()> {
        content.check_can_assign(self.shard.table.spec.lifecycle.is_enabled())?;
        let (width, batch_len) = (self.check_arguments(content, ids, rows)?, self.indices.limit());
        let table = &self.shard.table;
        table.spec.check_values(table.level, &table.name, table.layout, (content, width), rows)?;
        if let (Content::Record | Content::TrackedRecord, Some(history)) = (content, table.history()) {
            let stamp_offset = table.layout.width(Content::WithState);
            let read_step_word = |row: &[f32]| bytemuck::cast([row[stamp_offset], row[stamp_offset + 1]]);
            rows.chunks_exact(width).try_for_each(|row| history.check_stamp(&[read_step_word(row)]))?;
        }
        let mut new_row_count = 0;
        for ids in ids.chunks(batch_len).filter(|_| content != Content::Activity) {
            self.indices.resize_for_overwrite(ids.len())?;
            let count_rows = |shard: &mut Shard<'m, S>, slots: &mut [u32]| Ok(count_new_rows(&shard.table, slots));
            new_row_count += self.shard.with_resident_rows(ids, &mut self.indices, count_rows)?;
        }
        self.shard.reserve_rows(new_row_count, &mut self.memory)?;
        for (ids, rows) in ids.chunks(batch_len).zip(rows.chunks(batch_len.saturating_mul(width))) {
            self.indices.resize_for_overwrite(ids.len())?;
            self.shard.with_resident_rows(ids, &mut self.indices, |shard, _| {
                shard.assign(content, ids, rows, &mut self.memory)
            })?;
        }
        Ok(())
    }

    /// Removes the rows and counts of `ids`, which then behave as if never written.
    pub fn remove(&mut self, ids: &[u64]) -> Result<()> {
        self.check_no_failure()?;
        let table = &self.shard.table;
        table.spec.check_ids(table.level, &table.name, ids)?;
        self.shard.remove(ids)
    }

    /// Removes all rows and staged gradients, and resets the step count to 0.
    pub fn clear(&mut self) -> Result<()> {
        self.shard.restore_timeline(&crate::optim::Rates { timeline: Default::default(), skip: 0, rates: &[] })?;
        self.discard_gradients();
        self.failure = None;
        Ok(())
    }

    pub(super) fn check_no_failure(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails unless `rows` has one row of `content` for each of the valid `ids`. Returns the width of a row.
    fn check_arguments(&self, content: Content, ids: &[u64], rows: &[f32]) -> Result<usize> {
        self.check_no_failure()?;
        let (table, width) = (&self.shard.table, self.shard.table.layout.width(content));
        check_shape(&table.name, rows.len(), ids.len(), width)?;
        table.spec.check_ids(table.level, &table.name, ids).map(|()| width)
    }
}

/// The number of rows that inserting `slots` must reserve. A ranged table's rows are allocated in advance.
fn count_new_rows(table: &TableContext<'_>, slots: &[u32]) -> usize {
    if table.spec.keys == Keys::Hashed { slots.iter().filter(|&&slot| slot == ABSENT).count() } else { 0 }
}

impl<S> fmt::Debug for Table<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("context", &self.shard.table).field("lr", &self.lr).finish_non_exhaustive()
    }
}
