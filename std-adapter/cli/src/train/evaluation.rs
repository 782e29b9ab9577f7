//! Evaluates a model on the validation rows and on the test rows.

use embersync::{Result, ensure};

use super::loader::process_batches;
use super::plan::Plan;
use crate::data::{BatchReader, Dataset, Rows, Subset};
use crate::metrics::{Evaluation, MeanLoss};
use crate::model::{Model, Objective};
use crate::ranking::HeldOutItems;
use crate::report::TestResult;

/// The number of ids in an evaluation batch. It affects only speed.
pub(super) const EVALUATION_BATCH_IDS: usize = 1 << 15;

/// Computes the loss that early stopping minimizes.
pub(super) enum Validator<'a> {
    /// The loss is that of the objective.
    Rows(&'a Plan),
    /// The loss is 1 minus the NDCG.
    Users(HeldOutItems<'a>),
}

impl<'a> Validator<'a> {
    pub(super) fn new(plan: &'a Plan) -> Result<Self> {
        match &plan.implicit_feedback {
            Some(catalog) => HeldOutItems::read(catalog, (&plan.data, Subset::Validation), |_| {}).map(Self::Users),
            None => Ok(Self::Rows(plan)),
        }
    }

    pub(super) fn compute_loss(&self, model: &mut dyn Model) -> Result<MeanLoss> {
        match self {
            Self::Rows(plan) => {
                let objective = plan.settings.model.objective;
                Ok(evaluate_rows(model, objective, (&plan.data, Subset::Validation), |_| {})?.loss)
            }
            Self::Users(items) => Ok(MeanLoss { sum: 1.0 - items.evaluate_model(model)?.ndcg_at_10, rows: 1 }),
        }
    }
}

/// Evaluates `model` on the test rows, which are in `data`, and passes each batch to `inspect_batch`.
pub(super) fn evaluate_test_rows(
    plan: &Plan,
    model: &mut dyn Model,
    data: &Dataset,
    inspect_batch: impl FnMut(&Rows),
) -> Result<TestResult> {
    let Some(catalog) = &plan.implicit_feedback else {
        let objective = plan.settings.model.objective;
        return evaluate_rows(model, objective, (data, Subset::Test), inspect_batch).map(TestResult::Rows);
    };
    let items = HeldOutItems::read(catalog, (data, Subset::Test), inspect_batch)?;
    Ok(TestResult::Users {
        row_count: items.row_count,
        user_count: items.user_count(),
        model: items.evaluate_model(model)?,
        popularity: items.evaluate_popularity(),
    })
}

/// Evaluates `model` on one `subset` of `data`, and passes each batch to `inspect_batch`.
fn evaluate_rows(
    model: &mut dyn Model,
    objective: Objective,
    (data, subset): (&Dataset, Subset),
    mut inspect_batch: impl FnMut(&Rows),
) -> Result<Evaluation> {
    let (mut evaluation, mut scores) = (Evaluation::default(), Vec::new());
    let reader = BatchReader::sequential(data, subset, EVALUATION_BATCH_IDS.div_ceil(data.ids_per_row()));
    process_batches("evaluate", reader, 0, None, |rows| {
        model.score_batch(rows, &mut scores)?;
        inspect_batch(rows);
        // The test loss is that of the predictions. The validation loss is not bounded, so that it shows divergence.
        if subset == Subset::Test {
            scores.iter_mut().for_each(|score| *score = objective.clamp_score(*score));
        }
        evaluation.add_batch(objective, &scores, &rows.labels);
        Ok(())
    })?;
    ensure!(evaluation.loss.sum.is_finite(), NotFinite, "the loss is not finite");
    Ok(evaluation)
}
