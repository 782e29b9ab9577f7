//! The trait that all models implement, and the helpers that they share.

use embersync::{Bags, Init, Job, Keys, Lifecycle, Optimizer, Pooling, Result, Table, TableSpec};

use super::settings::Weights;
use crate::data::Rows;

/// Computes a score for each row, which the model's `Objective` converts to a prediction.
pub(crate) trait Model {
    /// Overwrites `scores` with the scores of `rows`, and pushes the gradient of their summed loss. Every worker must
    /// call it once per step, with empty `rows` if its data is exhausted. The caller commits the step. For implicit
    /// feedback, these scores are log-probabilities.
    fn train_batch(&mut self, rows: &Rows, scores: &mut Vec<f32>) -> Result<()>;

    /// Overwrites `scores` with the scores of `rows`. Untrained ids contribute zero. This is not a collective call.
    fn score_batch(&mut self, rows: &Rows, scores: &mut Vec<f32>) -> Result<()>;

    /// Returns every table that the scores depend on, in a fixed order.
    fn tables(&self) -> Vec<&Table>;

    /// Returns the table that has one weight for each trained id.
    fn id_weights(&self) -> &Table;

    /// Returns the table of factors, if a score is the sum of weights and of the dot products of these factors.
    fn id_factors(&self) -> Option<&Table> {
        None
    }
}

/// Declares the tables of the set `weights` in `job`.
pub(super) struct TableFactory<'a> {
    pub(super) job: &'a Job,
    pub(super) weights: Weights,
    pub(super) seed: u64,
    /// The lifecycle of the hashed tables that training updates.
    pub(super) lifecycle: Lifecycle,
}

impl TableFactory<'_> {
    /// Declares the table `name` or, for [`Weights::Best`], the table `best.{name}` without an optimizer.
    pub(super) fn declare_table(
        &self,
        name: &str,
        spec: TableSpec,
        init: Init,
        (optimizer, lr): (Optimizer, f32),
    ) -> Result<Table> {
        let spec = spec.init(init).seed(self.seed);
        match self.weights {
            Weights::Latest => {
                let lifecycle = if spec.keys == Keys::Hashed { self.lifecycle } else { Lifecycle::NONE };
                self.job.table(name, TableSpec { lifecycle, ..spec.optimizer(optimizer, lr) })
            }
            Weights::Best => self.job.table(&format!("best.{name}"), spec),
        }
    }
}

/// Returns each of `rows` as a bag that sums its ids, weighted by their values.
pub(super) fn to_bags(rows: &Rows) -> Bags<'_> {
    let weights = (!rows.values.is_empty()).then_some(&rows.values[..]);
    Bags { offsets: &rows.offsets, weights, pooling: Pooling::Sum }
}
