//! The L2 penalty of `lr` on small files.
//!
//! A small file has too few validation rows to select an epoch, and needs them for training. The penalty prevents
//! overfitting instead, so that training can use all rows and run to convergence.

use std::collections::HashMap;

use embersync::{Result, Table};

use crate::data::{BatchReader, Dataset, Rows, Subset};

/// The maximum number of rows outside the test subset for which `lr` has the penalty.
pub(super) const MAX_PENALIZED_ROWS: u64 = 20_000;
/// The default number of epochs with the penalty. It suffices for an id that occurs once.
pub(super) const PENALIZED_EPOCHS: u32 = 30;
const BATCH_ROWS: usize = 1024;

/// Adds half the square of each weight to the summed loss of an epoch, which is a standard normal prior.
pub(super) struct WeightPenalty {
    /// The number of occurrences of each id in the training rows. Each occurrence bears an equal share of the penalty.
    occurrence_counts: HashMap<u64, u32>,
}

impl WeightPenalty {
    pub(super) fn new(data: &Dataset) -> Result<Self> {
        let (mut reader, mut batch) = (BatchReader::sequential(data, Subset::Training, BATCH_ROWS), Rows::default());
        let mut occurrence_counts = HashMap::new();
        for _ in 0..reader.step_count() {
            reader.fill_batch(&mut batch)?;
            batch.ids.iter().for_each(|&id| *occurrence_counts.entry(id).or_default() += 1);
        }
        Ok(Self { occurrence_counts })
    }

    /// Pushes the gradients of the penalty on `ids` to `weights`. The job averages gradients over `worker_count`
    /// workers, so they are scaled by it. `buffer` is scratch space.
    pub(super) fn push_gradients(
        &self,
        weights: &Table,
        ids: &[u64],
        worker_count: usize,
        buffer: &mut Vec<f32>,
    ) -> Result<()> {
        buffer.resize(ids.len(), 0.0);
        weights.pull(ids, buffer)?;
        for (weight, id) in buffer.iter_mut().zip(ids) {
            *weight *= worker_count as f32 / self.occurrence_counts.get(id).map_or(1.0, |&count| count as f32);
        }
        weights.push(ids, buffer)
    }
}
