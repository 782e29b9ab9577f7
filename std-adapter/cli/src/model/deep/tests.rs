//! Compares whole training steps, on one or several workers, with recorded PyTorch results.

use std::collections::BTreeMap;
use std::ops::Range;

use embersync::{Job, Result, Table};
use serde::Deserialize;

use crate::data::Rows;
use crate::model::gemm::Matrix;
use crate::model::objective::Objective;
use crate::model::optimizer::OptimizerName;
use crate::model::settings::{DeepSettings, ModelName, ModelSettings, Weights};

/// The weights of each table, keyed by table name. Ids are consecutive from 0.
type TableWeights = BTreeMap<String, Vec<f32>>;

/// The output of `tests/vectors/record_deep.py`.
#[derive(Deserialize)]
struct Recording {
    fields: usize,
    dim: usize,
    hidden: Vec<usize>,
    lr: f32,
    wide_lr: f32,
    base_log_odds: f32,
    ids: Vec<u64>,
    labels: Vec<f32>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    model: ModelName,
    batch_norm: bool,
    before: TableWeights,
    /// The scores in training mode, before the step.
    scores: Vec<f32>,
    after_sgd: StepResult,
    after_adam: StepResult,
}

#[derive(Deserialize)]
struct StepResult {
    tables: TableWeights,
    /// The scores in evaluation mode.
    scores: Vec<f32>,
}

impl Recording {
    fn load_from_file() -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/vectors/deep.json");
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    fn get_rows(&self, rows: Range<usize>) -> Rows {
        let ids = self.ids[rows.start * self.fields..rows.end * self.fields].to_vec();
        let offsets = (0..=rows.len()).map(|row| row * self.fields).collect();
        Rows { labels: self.labels[rows].to_vec(), offsets, ids, ..Rows::default() }
    }

    /// Runs one step in which rank `r` trains on rows `row_offsets[r]..row_offsets[r + 1]`. Checks all scores and
    /// weights.
    fn check_step(&self, case: &Case, (optimizer, expected): (OptimizerName, &StepResult), row_offsets: &[usize]) {
        let Self { fields, lr, wide_lr, base_log_odds, .. } = *self;
        let deep = Some(DeepSettings { fields, hidden: self.hidden.clone(), batch_norm: case.batch_norm, wide_lr });
        let objective = Objective::Logistic { base_log_odds };
        let settings = ModelSettings {
            name: case.model,
            dim: Some(self.dim),
            optimizer,
            lr,
            seed: 0,
            objective,
            deep,
            lifecycle: Default::default(),
        };
        let list_ids = |table: &Table, values: &[f32]| Vec::from_iter(0..(values.len() / table.dim()) as u64);
        let run_step = |job: &Job| -> Result<()> {
            let (mut model, mut scores) =
                (settings.open_model_on_devices(job, Weights::Latest, 1 + job.rank())?, Vec::new());
            assert_eq!(model.tables().len(), expected.tables.len());
            for table in model.tables() {
                case.before
                    .get(table.name())
                    .iter()
                    .try_for_each(|values| table.assign(&list_ids(table, values), values))?;
            }
            let local_rows = row_offsets[job.rank()]..row_offsets[job.rank() + 1];
            model.train_batch(&self.get_rows(local_rows.clone()), &mut scores)?;
            assert_close("training scores", &scores, &case.scores[local_rows]);
            job.step()?;
            for table in model.tables() {
                let expected = &expected.tables[table.name()];
                let mut actual = vec![0.0; expected.len()];
                table.pull(&list_ids(table, expected), &mut actual)?;
                assert_close(table.name(), &actual, expected);
            }
            model.score_batch(&self.get_rows(0..self.labels.len()), &mut scores)?;
            assert_close("evaluation scores", &scores, &expected.scores);
            Ok(())
        };
        Job::builder().workers(row_offsets.len() - 1).servers(2).run(run_step).unwrap();
    }

    /// SGD verifies the gradient magnitudes, because the first Adam update is independent of them.
    fn check_all_cases(&self, row_offsets: &[usize]) {
        assert_eq!((self.cases.len(), row_offsets.last()), (3, Some(&self.labels.len())));
        for case in &self.cases {
            self.check_step(case, (OptimizerName::Sgd, &case.after_sgd), row_offsets);
            self.check_step(case, (OptimizerName::Adam, &case.after_adam), row_offsets);
        }
    }
}

#[track_caller]
fn assert_close(name: &str, actual: &[f32], expected: &[f32]) {
    let is_close = |(actual, expected): (&f32, &f32)| (actual - expected).abs() <= 1e-5 * expected.abs().max(1.0);
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{name}: expected {expected:?}, got {actual:?}"
    );
}

#[test]
fn step_matches_pytorch() {
    Recording::load_from_file().check_all_cases(&[0, 8]);
}

#[test]
fn step_with_unequal_worker_batches_matches_pytorch() {
    Recording::load_from_file().check_all_cases(&[0, 5, 5, 7, 8]);
    Recording::load_from_file().check_all_cases(&[0, 0, 8]);
}

/// Equal digests across CPUs depend on this summation order, so upgrades of `matrixmultiply` must preserve it.
#[test]
fn gemm_accumulates_sequentially_in_blocks_of_256() {
    #[cfg(target_arch = "x86_64")]
    let is_fused = is_x86_feature_detected!("fma") && is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    let is_fused = cfg!(target_arch = "aarch64");
    let multiply_add = |sum: f32, (a, b): (f32, f32)| if is_fused { a.mul_add(b, sum) } else { a * b + sum };

    let (row_count, inner_len, column_count) = (19, 600, 35);
    let generate_values = |count: usize| Vec::from_iter((0..count).map(|index| (index as f32).sin()));
    let (left, right, before) = (
        generate_values(inner_len * row_count),
        generate_values(inner_len * column_count),
        generate_values(row_count * column_count),
    );
    let mut actual = before.clone();
    Matrix::new(&left, row_count).transposed().multiply_add(Matrix::new(&right, column_count), &mut actual);
    for (index, (actual, before)) in actual.iter().zip(before).enumerate() {
        let get_operands = |term: usize| {
            (left[term * row_count + index / column_count], right[term * column_count + index % column_count])
        };
        let block_sums = (0..inner_len)
            .step_by(256)
            .map(|start| (start..inner_len.min(start + 256)).map(get_operands).fold(0.0, multiply_add));
        assert_eq!(*actual, block_sums.fold(before, |sum, block_sum| sum + block_sum));
    }
}
