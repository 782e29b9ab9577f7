//! Detects weights that have diverged but are still finite, so that they never replace a usable checkpoint.

use embersync::{ErrorTag, Job, Reduce, Result, ensure, error};

use crate::data::{BatchReader, Dataset, Rows};
use crate::metrics::MeanLoss;
use crate::model::{Model, Objective};
use crate::state::Settings;

/// The context of every error that divergence causes.
pub(crate) const DIVERGENCE_HINT: &str = "training diverged, so try a lower --lr";

/// The number of training rows in the sample, over all workers.
const SAMPLE_ROW_COUNT: usize = 2048;
/// A model has diverged if its loss exceeds this multiple of the loss of predicting the mean label, plus the margin.
const MAX_LOSS_RATIO: f64 = 2.0;
/// The margin per row, in nats or label variances. It covers samples whose labels are nearly constant.
const LOSS_MARGIN: f64 = 0.1;
/// With fewer validation rows, their loss is too noisy to indicate divergence.
const MIN_VALIDATION_ROWS: u64 = 100;

/// Scores a fixed sample of one worker's training rows.
pub(crate) struct DivergenceDetector {
    objective: Objective,
    sample: Vec<Rows>,
}

impl DivergenceDetector {
    /// Reads the sample of worker `rank` from `data`, in batches of at most `max_batch_rows`.
    pub(crate) fn new(data: &Dataset, settings: &Settings, rank: usize, max_batch_rows: usize) -> Result<Self> {
        let row_count = SAMPLE_ROW_COUNT.div_ceil(settings.workers);
        let batch_rows = max_batch_rows.min(row_count);
        let mut reader = BatchReader::shuffled(data, settings.seed, 0, (rank, settings.workers), batch_rows);
        let mut sample = vec![Rows::default(); reader.step_count().min((row_count / batch_rows) as u64) as usize];
        sample.iter_mut().try_for_each(|rows| reader.fill_batch(rows))?;
        Ok(Self { objective: settings.model.objective, sample })
    }

    /// Scores the sample and `last_batch`, whose weights were updated last, with `model`. Collective.
    ///
    /// # Errors
    /// `NotFinite` on every worker if the model has diverged.
    pub(super) fn check_model(&self, job: &Job, model: &mut dyn Model, last_batch: Option<&Rows>) -> Result<()> {
        let [loss, baseline_loss] = self.compute_losses(job, model, last_batch)?;
        self.check_loss("training", loss, baseline_loss)
    }

    /// Like [`check_model`](Self::check_model), for a run's result. It also checks the model's `validation_loss`,
    /// because diverged weights can still fit the training rows.
    pub(super) fn check_result(
        &self,
        job: &Job,
        model: &mut dyn Model,
        validation_loss: Option<MeanLoss>,
    ) -> Result<()> {
        let [loss, baseline_loss] = self.compute_losses(job, model, None)?;
        self.check_loss("training", loss, baseline_loss)?;
        let validation_loss = validation_loss.filter(|loss| loss.rows >= MIN_VALIDATION_ROWS);
        validation_loss.map_or(Ok(()), |loss| self.check_loss("validation", loss.mean(), baseline_loss))
    }

    /// Returns the mean losses of `model` and of the mean label, on all workers' samples and `last_batch`.
    fn compute_losses(&self, job: &Job, model: &mut dyn Model, last_batch: Option<&Rows>) -> Result<[f64; 2]> {
        let (mut totals, mut scores) = ([0.0f64; 3], Vec::new());
        for rows in self.sample.iter().chain(last_batch).filter(|rows| rows.len() > 0) {
            match model.score_batch(rows, &mut scores) {
                Err(cause) if cause.has_tag(ErrorTag::CacheTooSmall) => continue,
                result => result?,
            }
            for (&score, &label) in scores.iter().zip(&rows.labels) {
                totals[0] += self.objective.compute_loss(score, label);
                totals[1] += self.objective.compute_loss(0.0, label);
                totals[2] += 1.0;
            }
        }
        job.all_reduce(&mut totals, Reduce::Sum)?;
        Ok([totals[0], totals[1]].map(|total| total / totals[2].max(1.0)))
    }

    /// Returns `NotFinite` if `loss`, on the rows of `subset_name`, exceeds the limit for `baseline_loss`.
    fn check_loss(&self, subset_name: &str, loss: f64, baseline_loss: f64) -> Result<()> {
        let loss_unit = match self.objective {
            Objective::Logistic { .. } => 1.0,
            Objective::Squared { spread, .. } => f64::from(spread).powi(2),
            // A score has no loss without negatives. The gradients of the softmax are bounded, so only overflow is
            // tested.
            Objective::Ranking => return loss.is_finite().ok_or_else(|| error!(NotFinite, "a score is not finite")),
        };
        ensure!(
            loss <= MAX_LOSS_RATIO * baseline_loss + LOSS_MARGIN * loss_unit,
            NotFinite,
            "the {} on {subset_name} rows is {:.4}, and {:.4} for the mean label",
            self.objective.loss_name(),
            self.objective.to_reported_loss(loss),
            self.objective.to_reported_loss(baseline_loss)
        );
        Ok(())
    }
}
