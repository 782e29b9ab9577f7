//! Compares the optimizers with recorded results of PyTorch, MindSpore and TensorFlow.

use embersync_core::optim::{Adagrad, Adam, Ftrl, Optimizer, Sgd};
use embersync_core::table::{Content, TableSpec};
use embersync_core::worker::{Call, Pull};
use embersync_core::{Result, ensure};
use embersync_training::{reject_wait, run_local_job};

const ROW_COUNT: usize = 12;
const DIM: usize = 5;

struct Recording {
    initial: &'static [f32],
    /// Each step's learning rate, ids and gradients.
    steps: &'static [(f32, &'static [u64], &'static [f32])],
    cases: &'static [Case],
}

struct Case {
    optimizer: Optimizer,
    /// Step numbers, each with the expected table after that step.
    expected_tables: &'static [(usize, &'static [f32])],
}

#[allow(clippy::approx_constant, reason = "they are recorded numbers")]
static RECORDINGS: &[Recording] = include!(concat!(env!("OUT_DIR"), "/recordings.rs"));

/// Replays `case` on a table of `spec`, and returns the number of comparisons.
fn replay_case(recording: &Recording, case: &Case, spec: TableSpec) -> Result<usize> {
    run_local_job(|worker, ports| {
        let (all_ids, mut rows, mut comparison_count) =
            (core::array::from_fn::<_, ROW_COUNT, _>(|id| id as u64), [0.0; ROW_COUNT * DIM], 0);
        let table = worker.declare("t", &spec.optimizer(case.optimizer, 0.0))?.wait(ports, reject_wait)?;
        worker.assign(table, Content::Weights, &all_ids, recording.initial)?.wait(ports, reject_wait)?;
        for (&(lr, ids, gradients), step) in recording.steps.iter().zip(1..) {
            worker.set_lr(table, lr)?;
            worker.push(table, ids, None, gradients, ports)?;
            worker.step()?.wait(ports, reject_wait)?;
            let Some((_, expected)) = case.expected_tables.iter().find(|(recorded_step, _)| *recorded_step == step)
            else {
                continue;
            };
            worker.pull(&mut [Pull::new(table, &all_ids, &mut rows)])?.wait(ports, reject_wait)?;
            let is_close = rows.iter().zip(*expected).all(|(actual, expected)| (actual - expected).abs() <= 1e-5);
            ensure!(is_close, Mismatch, "{} differs at step {step}", case.optimizer.name());
            comparison_count += 1;
        }
        Ok(comparison_count)
    })
}

pub(crate) fn test_vectors() -> Result<()> {
    let mut comparison_count = 0;
    for recording in RECORDINGS {
        for case in recording.cases {
            comparison_count += replay_case(recording, case, TableSpec::ranged(ROW_COUNT as u64, DIM))?;
            comparison_count += replay_case(recording, case, TableSpec::hashed(DIM))?;
        }
    }
    defmt::info!("vectors: {=usize} tables match", comparison_count);
    Ok(())
}
