//! `lr`, `fm` and `mf`: a bias, a weight for each id and, in `fm` and `mf`, a factor vector for each id.

use embersync::{Init, Job, Result, Table, TableSpec};

use super::interface::{Model, TableFactory, to_bags};
use super::objective::Objective;
use super::pairwise;
use super::settings::ModelSettings;
use super::softmax::SampledSoftmax;
use crate::data::Rows;

const BIAS_ID: [u64; 1] = [0];

/// Regularization hyperparameters, tuned on generated files and on validation rows.
struct Regularization {
    weight_damping: f32,
    factor_damping: f32,
    factor_l2: f32,
    /// The standard deviation of the initial factors.
    factor_std: f32,
}

const CLASSIFICATION_REGULARIZATION: Regularization =
    Regularization { weight_damping: 2.0, factor_damping: 2.0, factor_l2: 0.02, factor_std: 0.01 };
const RATING_REGULARIZATION: Regularization =
    Regularization { weight_damping: 4.0, factor_damping: 1.0, factor_l2: 0.08, factor_std: 0.02 };
const RANKING_REGULARIZATION: Regularization =
    Regularization { weight_damping: 1.0, factor_damping: 1.0, factor_l2: 0.08, factor_std: 0.1 };

pub(super) struct FactorizationModel<'a> {
    job: &'a Job,
    objective: Objective,
    bias: Table,
    linear: Table,
    factors: Option<Factors>,
    /// The derivative of each row's loss with respect to its score.
    score_gradients: Vec<f32>,
    softmax: SampledSoftmax,
}

struct Factors {
    table: Table,
    dim: usize,
    l2: f32,
    /// The factors of the ids in a batch, which the backward pass overwrites with their gradients.
    buffer: Vec<f32>,
    /// The weighted sum of the factors of each row.
    sums: Vec<f32>,
}

impl<'a> FactorizationModel<'a> {
    pub(super) fn new(factory: &TableFactory<'a>, settings: &ModelSettings) -> Result<Self> {
        let regularization = match settings.objective {
            Objective::Logistic { .. } => CLASSIFICATION_REGULARIZATION,
            Objective::Squared { .. } => RATING_REGULARIZATION,
            Objective::Ranking => RANKING_REGULARIZATION,
        };
        let zero = Init::Constant(0.0);
        let weight_optimizer = (settings.optimizer.build_optimizer(regularization.weight_damping), settings.lr);
        let declare_factors = |dim| {
            let init = Init::Normal { mean: 0.0, std: regularization.factor_std };
            let factor_optimizer = (settings.optimizer.build_optimizer(regularization.factor_damping), settings.lr);
            let table = factory.declare_table("factors", TableSpec::hashed(dim), init, factor_optimizer)?;
            Result::<_>::Ok(Factors { table, dim, l2: regularization.factor_l2, buffer: Vec::new(), sums: Vec::new() })
        };
        Ok(Self {
            job: factory.job,
            objective: settings.objective,
            bias: factory.declare_table("bias", TableSpec::ranged(1, 1), zero, weight_optimizer)?,
            linear: factory.declare_table("linear", TableSpec::hashed(1), zero, weight_optimizer)?,
            factors: settings.dim.map(declare_factors).transpose()?,
            score_gradients: Vec::new(),
            softmax: SampledSoftmax::default(),
        })
    }

    fn compute_scores(&mut self, rows: &Rows, scores: &mut Vec<f32>, is_training: bool) -> Result<()> {
        let mut bias = [0.0];
        scores.resize(rows.len(), 0.0);
        if let Some(Factors { buffer, dim, .. }) = &mut self.factors {
            buffer.resize(rows.ids.len() * *dim, 0.0);
        }
        let bias_pull = self.bias.rows(&BIAS_ID, &mut bias);
        let linear_pull = self.linear.bags(&rows.ids, to_bags(rows), scores);
        match &mut self.factors {
            Some(Factors { table, buffer, .. }) if is_training => {
                self.job.pull(&mut [bias_pull, linear_pull, table.rows(&rows.ids, buffer)])?;
            }
            factors => {
                self.job.pull(&mut [bias_pull, linear_pull])?;
                if let Some(Factors { table, buffer, .. }) = factors {
                    table.pull_or_zero(&rows.ids, buffer)?;
                }
            }
        }
        if let Some(Factors { dim, buffer, sums, .. }) = &mut self.factors {
            pairwise::add_scores(rows, buffer, *dim, sums, scores);
        }
        scores.iter_mut().for_each(|score| *score += bias[0]);
        Ok(())
    }
}

impl Model for FactorizationModel<'_> {
    fn train_batch(&mut self, rows: &Rows, scores: &mut Vec<f32>) -> Result<()> {
        // The job averages gradients over its workers. Scaling by their count yields the sum over the step's rows.
        let scale = self.job.workers() as f32;
        if let (Objective::Ranking, Some(Factors { table, dim, l2, buffer, .. })) = (self.objective, &mut self.factors)
        {
            buffer.resize(rows.ids.len() * *dim, 0.0);
            table.pull(&rows.ids, buffer)?;
            self.softmax.compute_gradients(buffer, *dim, (scale, *l2), scores);
            return table.push(&rows.ids, buffer);
        }
        self.compute_scores(rows, scores, true)?;
        let gradients =
            scores.iter().zip(&rows.labels).map(|(&score, &label)| self.objective.compute_gradient(score, label));
        self.score_gradients.clear();
        self.score_gradients.extend(gradients.map(|gradient| gradient * scale));
        self.bias.push(&BIAS_ID, &[self.score_gradients.iter().sum()])?;
        self.linear.push_bags(&rows.ids, to_bags(rows), &self.score_gradients)?;
        if let Some(Factors { table, dim, l2, buffer, sums }) = &mut self.factors {
            pairwise::compute_gradients(rows, buffer, *dim, sums, &self.score_gradients, *l2 * scale);
            table.push(&rows.ids, buffer)?;
        }
        Ok(())
    }

    fn score_batch(&mut self, rows: &Rows, scores: &mut Vec<f32>) -> Result<()> {
        self.compute_scores(rows, scores, false)
    }

    fn id_weights(&self) -> &Table {
        &self.linear
    }

    fn id_factors(&self) -> Option<&Table> {
        self.factors.as_ref().map(|factors| &factors.table)
    }

    fn tables(&self) -> Vec<&Table> {
        [&self.bias, &self.linear].into_iter().chain(self.factors.iter().map(|factors| &factors.table)).collect()
    }
}
