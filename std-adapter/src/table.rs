//! A worker's handle to a table.

use std::fmt;
use std::sync::Arc;

use embersync_core::optim::OptimizerSignature;
use embersync_core::table::{Content, LifecycleCounters, digest};
use embersync_core::worker::{ListCursor, Pull, TableId, Worker};

use crate::worker_state::shared::SharedState;
use crate::{Bags, CustomOptimizer, Optimizer, Result, TableSpec};

/// The number of floats that [`Table::scan`] reads per chunk.
const SCAN_CHUNK_FLOATS: usize = 1 << 18;

/// One worker's handle to a table of a [`Job`](crate::Job).
///
/// Rows are passed in one row-major slice, with one row per id. `ids` may be unsorted, contain duplicates, or be
/// empty. A call that is rejected for a wrong length, an id out of range or a non-finite gradient changes nothing,
/// and the job stays usable.
#[derive(Clone)]
pub struct Table {
    pub(crate) job: Arc<SharedState>,
    pub(crate) id: TableId,
    name: Arc<str>,
    dim: usize,
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("name", &self.name).field("dim", &self.dim).finish_non_exhaustive()
    }
}

impl Table {
    pub(crate) fn new(job: &Arc<SharedState>, id: TableId) -> Result<Self> {
        job.with_worker(|worker, _| {
            check_custom_optimizer(job, worker, id)?;
            Ok(Self { job: Arc::clone(job), id, name: worker.name(id)?.into(), dim: worker.spec(id)?.dim })
        })
    }

    /// Returns the table's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the number of weights in a row.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Returns the table's settings, with this worker's current learning rate.
    pub fn spec(&self) -> Result<TableSpec> {
        self.job.with_worker(|worker, _| worker.spec(self.id).copied())
    }

    /// Returns the number of floats of optimizer state in a row. Each optimizer's type documents their layout.
    pub fn state_len(&self) -> Result<usize> {
        self.job.with_worker(|worker, _| Ok(worker.layout(self.id)?.state))
    }

    /// Attaches `optimizer` to a table that was declared without one, keeping its weights, and sets the learning rate
    /// to `lr`. Fails if the table has a different optimizer.
    pub fn set_optimizer(&self, optimizer: impl Into<Optimizer>, lr: f32) -> Result<()> {
        self.job.with_worker(|worker, driver| {
            let spec = worker.spec(self.id)?.optimizer(optimizer, lr);
            driver.run(worker.declare(&self.name, &spec))?;
            check_custom_optimizer(&self.job, worker, self.id)?;
            worker.set_lr(self.id, lr)
        })
    }

    /// Sets the learning rate of this worker's next steps to `lr`. In a synchronous job, all workers that push in a
    /// step must use the same learning rate.
    pub fn set_lr(&self, lr: f32) -> Result<()> {
        self.job.with_worker(|worker, _| worker.set_lr(self.id, lr))
    }

    /// Reads the weights of `ids` into `rows`.
    pub fn pull(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.execute_pull(self.rows(ids, rows))
    }

    /// Like [`pull`](Self::pull), but rows that were never written read as zeros.
    pub fn pull_or_zero(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.execute_pull(self.rows(ids, rows).content(Content::WeightsOrZero))
    }

    /// Reads the weights of each of `ids`, followed by its [optimizer state](Self::state_len), into `rows`.
    pub fn pull_with_state(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.execute_pull(self.rows(ids, rows).content(Content::WithState))
    }

    /// Reads one pooled row for each of the `bags` of `ids` into `pooled`.
    pub fn pull_bags(&self, ids: &[u64], bags: Bags<'_>, pooled: &mut [f32]) -> Result<()> {
        self.execute_pull(self.bags(ids, bags, pooled))
    }

    /// Describes a [`pull`](Self::pull) for [`Job::pull`](crate::Job::pull).
    pub fn rows<'a>(&self, ids: &'a [u64], rows: &'a mut [f32]) -> Pull<'a> {
        Pull::new(self.id, ids, rows)
    }

    /// Describes a [`pull_bags`](Self::pull_bags) for [`Job::pull`](crate::Job::pull).
    pub fn bags<'a>(&self, ids: &'a [u64], bags: Bags<'a>, pooled: &'a mut [f32]) -> Pull<'a> {
        self.rows(ids, pooled).pooled(bags)
    }

    pub(crate) fn execute_pull(&self, pull: Pull<'_>) -> Result<()> {
        self.job.with_state(|state| state.pull(&mut [pull]))
    }

    /// Stages one row of `gradients` for each of `ids` until the job's next step. It is fastest if `ids` equals those
    /// of this table's last pull.
    pub fn push(&self, ids: &[u64], gradients: &[f32]) -> Result<()> {
        self.job.with_table_worker(self.id, |worker, driver, id| worker.push(id, ids, None, gradients, driver))
    }

    /// Stages the gradients of a [`pull_bags`](Self::pull_bags), given one row of `gradients` per bag.
    pub fn push_bags(&self, ids: &[u64], bags: Bags<'_>, gradients: &[f32]) -> Result<()> {
        self.job.with_table_worker(self.id, |worker, driver, id| worker.push(id, ids, Some(bags), gradients, driver))
    }

    /// Discards the gradients that this worker has pushed to the table since the last step.
    pub fn discard(&self) -> Result<()> {
        self.job.with_table_worker(self.id, |worker, _, id| worker.discard(id))
    }

    /// Overwrites the weights of `ids` with `rows` immediately, and keeps the optimizer state. For a duplicate id, the
    /// last row is stored.
    ///
    /// In a synchronous job every worker must call it, possibly with no ids, and the highest rank's row is stored.
    pub fn assign(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        self.job
            .with_table_worker(self.id, |worker, driver, id| driver.run(worker.assign(id, Content::Weights, ids, rows)))
    }

    /// Like [`assign`](Self::assign), with `rows` in the layout of [`pull_with_state`](Self::pull_with_state).
    pub fn assign_with_state(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        self.job.with_table_worker(self.id, |worker, driver, id| {
            driver.run(worker.assign(id, Content::WithState, ids, rows))
        })
    }

    /// Like [`assign`](Self::assign), for weights that training starts from. FTRL computes a weight from its state
    /// alone, so this also sets that state, whether FTRL is attached before or afterwards.
    pub fn assign_pretrained(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        self.job.with_table_worker(self.id, |worker, driver, id| {
            driver.run(worker.assign(id, Content::Pretrained, ids, rows))
        })
    }

    /// Removes the rows of `ids` immediately, with their optimizer state, and ignores ids that have none. They then
    /// behave as if never written.
    ///
    /// In a synchronous job every worker must call it, possibly with no ids. If the table is cached, this writes back
    /// and empties the cache.
    pub fn remove(&self, ids: &[u64]) -> Result<()> {
        self.job.with_state(|state| state.remove_rows(self.id, ids))
    }

    /// Returns, for each of `ids`, whether it has a row: whether it was pushed to or assigned, and not removed since.
    pub fn contains(&self, ids: &[u64]) -> Result<Vec<bool>> {
        let mut flags = vec![0.0; ids.len()];
        self.job.with_flushed_table(self.id, |worker, driver| {
            driver.run(worker.pull(&mut [self.rows(ids, &mut flags).content(Content::Presence)]))
        })?;
        Ok(flags.into_iter().map(|flag| flag != 0.0).collect())
    }

    /// Returns the number of rows that were pushed to or assigned, and not removed since.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Result<u64> {
        self.job.with_flushed_table(self.id, |worker, driver| Ok(driver.run(worker.get_stats(self.id))?.rows))
    }

    /// Returns the number of steps applied to this table.
    pub fn steps(&self) -> Result<u64> {
        self.job.with_flushed_table(self.id, |worker, driver| Ok(driver.run(worker.get_stats(self.id))?.step))
    }

    /// Returns how many rows the table's [`Lifecycle`](crate::Lifecycle) has admitted, expired and evicted.
    pub fn read_lifecycle_counters(&self) -> Result<LifecycleCounters> {
        self.job
            .with_flushed_table(self.id, |worker, driver| Ok(driver.run(worker.get_lifecycle_state(self.id))?.counters))
    }

    /// Calls `visit` with the ids and weights of all written rows, in batches and in unspecified order.
    ///
    /// Each row that exists throughout is visited exactly once. Rows that are inserted meanwhile, by `visit` or by
    /// another worker, are visited at most once. A row that is removed meanwhile may be visited, with the weights of an
    /// id that has no row.
    pub fn scan(&self, mut visit: impl FnMut(&[u64], &[f32])) -> Result<()> {
        let batch_len = SCAN_CHUNK_FLOATS.div_ceil(self.dim + 8).min(self.job.config.limits.ids);
        let (mut ids, mut rows, mut cursor) = (Vec::new(), vec![0.0; batch_len * self.dim], ListCursor::default());
        while !cursor.is_at_end() {
            self.list_until_stable(&mut cursor, batch_len, &mut ids)?;
            for ids in ids.chunks(batch_len) {
                let rows = &mut rows[..ids.len() * self.dim];
                self.job.with_flushed_table(self.id, |worker, driver| {
                    driver.run(worker.pull(&mut [self.rows(ids, rows).continue_read()]))
                })?;
                visit(ids, rows);
            }
        }
        Ok(())
    }

    /// Replaces `ids` with the distinct ids from `cursor` up to the next position that insertions do not invalidate.
    fn list_until_stable(&self, cursor: &mut ListCursor, page_len: usize, ids: &mut Vec<u64>) -> Result<()> {
        ids.clear();
        for page_index in 0.. {
            let start = ids.len();
            ids.resize(start + page_len, 0);
            let row_count = self.job.with_flushed_table(self.id, |worker, driver| {
                driver.run(worker.list_ids(self.id, cursor, &mut ids[start..]))
            })?;
            ids.truncate(start + row_count);
            if cursor.is_stable() {
                // Another worker's insertion between two pages can restart the listing of an index partition.
                if page_index > 0 {
                    ids.sort_unstable();
                    ids.dedup();
                }
                break;
            }
        }
        Ok(())
    }

    /// Returns a hash of the ids and weights of all written rows, which is independent of the sharding.
    pub fn digest(&self) -> Result<u64> {
        let mut sum = 0u64;
        self.scan(|ids, rows| sum = sum.wrapping_add(digest(ids, rows)))?;
        Ok(sum)
    }
}

/// Fails if this process registered a custom optimizer for `table` that differs from the one that the servers run.
fn check_custom_optimizer(job: &SharedState, worker: &Worker<'_>, table: TableId) -> Result<()> {
    let Some(Optimizer::Custom(code)) = worker.spec(table)?.optimizer else { return Ok(()) };
    let owned = job.owned_optimizers.iter().map(|optimizer| &**optimizer as &dyn CustomOptimizer);
    let registered = job.owner_config.custom_optimizers.iter().copied().chain(owned);
    registered.filter(|optimizer| optimizer.code() == code).try_for_each(|optimizer| {
        let signatures = [worker.optimizer_signature(table)?, Some(OptimizerSignature::new(optimizer)?)];
        OptimizerSignature::check_equal(worker.name(table)?, signatures, [&"the server", &"this worker"])
    })
}
