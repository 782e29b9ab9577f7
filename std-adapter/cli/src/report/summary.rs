//! The contents of the report of `train`. The serialized field names are the keys in the output of `--json`.

use std::time::Duration;

use serde::Serialize;

use crate::data::{ColumnReport, Dataset, LabelCount, Subset};
use crate::metrics::{Evaluation, MeanLoss};
use crate::model::{ModelName, Objective, OptimizerName};
use crate::ranking::RankingMetrics;
use crate::state::{EpochLosses, Position, Settings};

/// The report suggests other options if the test loss exceeds this multiple of the loss of predicting the mean label.
const MAX_BASELINE_RATIO: f64 = 1.1;

/// The settings and the data of a run.
#[derive(Clone, Copy)]
pub(crate) struct RunInputs<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) data: &'a Dataset,
    pub(crate) test_file: Option<&'a Dataset>,
    pub(crate) is_demo: bool,
}

/// The evaluation of the test rows.
pub(crate) enum TestResult {
    Rows(Evaluation),
    /// For implicit feedback.
    Users {
        row_count: u64,
        user_count: usize,
        model: RankingMetrics,
        popularity: RankingMetrics,
    },
}

/// Cache statistics, aggregated over all workers.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct CacheReport {
    /// The capacity per table and worker.
    pub(crate) rows: u32,
    pub(crate) hit_rate: f64,
    pub(crate) bytes_moved: u64,
}

/// The result of a run.
#[derive(Serialize)]
pub(crate) struct Report {
    generated: bool,
    pub(super) rows: u64,
    pub(super) training_rows: u64,
    pub(super) validation_rows: u64,
    missing_labels: u64,
    pub(super) labels: Vec<LabelCount>,
    pub(super) columns: Vec<ColumnReport>,
    pub(super) notes: Vec<String>,
    pub(crate) warnings: Vec<String>,
    pub(super) model: ModelName,
    pub(super) dim: Option<usize>,
    pub(super) optimizer: OptimizerName,
    pub(super) lr: f32,
    pub(super) batch: usize,
    pub(super) epochs: usize,
    pub(super) best_epoch: Option<usize>,
    pub(super) seconds: f64,
    pub(super) rows_per_s: u64,
    training_loss: Vec<f64>,
    pub(super) validation_loss: Vec<f64>,
    pub(super) test: Option<TestReport>,
    pub(super) cache: Option<CacheReport>,
    pub(super) digest: String,
    #[serde(skip)]
    pub(super) file_names: String,
    #[serde(skip)]
    pub(super) objective: Objective,
    #[serde(skip)]
    pub(super) loss_curve: Vec<MeanLoss>,
}

/// The result of evaluating the model on the test rows.
#[derive(Serialize)]
pub(super) struct TestReport {
    pub(super) rows: u64,
    #[serde(flatten)]
    pub(super) metrics: TestMetrics,
    /// The label counts of the test file. Empty without `--test`.
    pub(super) labels: Vec<LabelCount>,
    #[serde(skip)]
    pub(super) file_name: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum TestMetrics {
    Classification {
        auc: Option<f64>,
        log_loss: f64,
    },
    Rating {
        rmse: f64,
    },
    Ranking {
        users: usize,
        #[serde(flatten)]
        model: RankingMetrics,
        popularity: RankingMetrics,
    },
}

impl Report {
    /// `elapsed` is the time from opening the files to the end of training.
    pub(crate) fn new(
        inputs: RunInputs<'_>,
        position: &Position,
        elapsed: Duration,
        test: Option<TestResult>,
        cache: Option<CacheReport>,
        digest: u64,
    ) -> Self {
        let (data, model) = (inputs.data, &inputs.settings.model);
        let collect_losses = |get_loss: fn(&EpochLosses) -> Option<MeanLoss>| {
            let losses = position.epochs.iter().filter_map(get_loss);
            losses.map(|loss| model.objective.to_reported_loss(loss.mean())).collect()
        };
        let training_rows = data.count_rows_in(Subset::Training);
        let user_datasets = (!inputs.is_demo).then_some(data).into_iter().chain(inputs.test_file);
        Self {
            generated: inputs.is_demo,
            rows: data.row_count(),
            training_rows,
            validation_rows: data.count_rows_in(Subset::Validation),
            missing_labels: data.count_missing_labels(),
            labels: data.label_counts().to_vec(),
            columns: data.schema().describe_columns(),
            notes: user_datasets
                .flat_map(|data| data.describe_headers().chain(data.describe_missing_labels()))
                .collect(),
            warnings: collect_warnings(inputs, position, test.as_ref()),
            model: model.name,
            dim: model.dim,
            optimizer: model.optimizer,
            lr: model.lr,
            batch: inputs.settings.batch,
            epochs: position.epochs.len(),
            best_epoch: position.best_epoch(),
            seconds: elapsed.as_secs_f64(),
            rows_per_s: (training_rows as f64 * position.epochs.len() as f64 / elapsed.as_secs_f64()) as u64,
            training_loss: collect_losses(|epoch| Some(epoch.training)),
            validation_loss: collect_losses(|epoch| epoch.validation),
            test: test.map(|result| TestReport::new(inputs, result)),
            cache,
            digest: format!("{digest:016x}"),
            file_names: data.file_names(),
            objective: model.objective,
            loss_curve: position.curve.clone(),
        }
    }
}

/// Returns the warnings that suggest different options or a different number format.
fn collect_warnings(inputs: RunInputs<'_>, position: &Position, test: Option<&TestResult>) -> Vec<String> {
    let baseline_warning = test.and_then(|test| compare_with_baseline(inputs.settings.model.objective, test));
    let convergence_warning = (position.best_epoch() == Some(position.epochs.len())).then(|| {
        "the validation loss was still decreasing in the last epoch; try a higher --lr or more --epochs".to_owned()
    });
    let parse_warnings = [inputs.data].into_iter().chain(inputs.test_file).flat_map(Dataset::parse_warnings);
    parse_warnings.chain(baseline_warning).chain(convergence_warning).collect()
}

/// Returns a warning if `test` is no better than a constant prediction or, for implicit feedback, than popularity.
fn compare_with_baseline(objective: Objective, test: &TestResult) -> Option<String> {
    match test {
        TestResult::Users { user_count: 0, .. } => Some("no test row has an item that is new to its user".into()),
        TestResult::Users { model, popularity, .. } => (model.ndcg_at_10 <= popularity.ndcg_at_10)
            .then(|| "the model is no better than recommending the most popular items".into()),
        TestResult::Rows(evaluation) if evaluation.beats_baseline() => None,
        TestResult::Rows(Evaluation { loss, baseline_loss_sum, .. }) => {
            let (comparison, hint) = match loss.sum / baseline_loss_sum {
                ratio if ratio > MAX_BASELINE_RATIO => ("a lower loss", "; try a lower --lr or fewer --epochs"),
                ratio if ratio > 1.0 => ("a lower loss", ""),
                _ => ("the same loss within sampling error", ""),
            };
            Some(format!(
                "the model is no better than a constant: always predicting the mean label has {comparison} \
                 ({} {:.4}){hint}",
                objective.loss_name(),
                objective.to_reported_loss(baseline_loss_sum / loss.rows as f64)
            ))
        }
    }
}

impl TestReport {
    fn new(inputs: RunInputs<'_>, result: TestResult) -> Self {
        let (rows, metrics) = match (result, inputs.settings.model.objective) {
            (TestResult::Users { row_count, user_count, model, popularity }, _) => {
                (row_count, TestMetrics::Ranking { users: user_count, model, popularity })
            }
            (TestResult::Rows(evaluation), Objective::Logistic { .. }) => {
                let loss = evaluation.loss;
                (loss.rows, TestMetrics::Classification { auc: evaluation.compute_auc(), log_loss: loss.mean() })
            }
            (TestResult::Rows(Evaluation { loss, .. }), objective) => {
                (loss.rows, TestMetrics::Rating { rmse: objective.to_reported_loss(loss.mean()) })
            }
        };
        let labels = inputs.test_file.map_or_default(|data| data.label_counts().to_vec());
        Self { rows, metrics, labels, file_name: inputs.test_file.map(Dataset::file_names) }
    }
}
