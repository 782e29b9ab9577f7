//! The table settings that the suite covers, and the sequence of operations in each case.

use fearless_simd::Level;

use super::harness::Harness;
use super::model::{MAX_DIM, MAX_ROWS, ModelRow};
use crate::memory::Memory;
use crate::optim::{Adagrad, Adam, CustomOptimizer, Ftrl, Optimizer, OptimizerRegistry, Sgd};
use crate::store::row_store::{RowStore, ScanFilter};
use crate::store::shard::Shard;
use crate::table::{Init, Keys, Lifecycle, ShardPlacement, Split, TableContext, TableSpec};
use crate::{Name, Result};

/// Caller-provided memory of this size is enough for any case with a `HostStore`.
pub const MEMORY_BYTES: usize = 64 << 10;

/// The number of random operations in a case. It is enough for the history to discard steps.
const OPERATION_COUNT: usize = 400;

/// A small `beta1` gives a horizon of under 50 steps.
const ADAM: Adam = Adam { beta1: 0.5, beta2: 0.9, ..Adam::DEFAULT };
const OPTIMIZERS: [Optimizer; 9] = [
    Optimizer::Sgd(Sgd { momentum: 0.0 }),
    Optimizer::Sgd(Sgd { momentum: 0.5 }),
    Optimizer::Adagrad(Adagrad::DEFAULT),
    Optimizer::RowwiseAdagrad(Adagrad { initial_accumulator: 0.1, ..Adagrad::DEFAULT }),
    Optimizer::Adam(ADAM),
    Optimizer::Adam(Adam { weight_decay: 0.1, nesterov: true, eps_corrected: true, ..ADAM }),
    Optimizer::LazyAdam(ADAM),
    Optimizer::Ftrl(Ftrl { l1: 0.01, l2: 0.1, ..Ftrl::DEFAULT }),
    Optimizer::Custom(StepSumOptimizer::CODE),
];

/// A custom optimizer that divides the gradient by a sum of the step numbers in which the row was updated.
struct StepSumOptimizer;

impl StepSumOptimizer {
    const CODE: u32 = 1;
}

impl CustomOptimizer for StepSumOptimizer {
    fn code(&self) -> u32 {
        Self::CODE
    }

    fn state_len(&self, _dim: usize) -> usize {
        1
    }

    fn init_state(&self, state: &mut [f32]) {
        state[0] = 1.0;
    }

    fn update(&self, step: u64, lr: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        state[0] += step as f32;
        weights.iter_mut().zip(gradient).for_each(|(weight, gradient)| *weight -= lr * gradient / state[0]);
    }
}

/// One table configuration of the suite.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    spec: TableSpec,
    level: Level,
}

/// The cases: every optimizer with a hashed table and with one shard of a ranged table, at several widths. A store that
/// cannot run custom optimizers can filter by [`Case::spec`].
pub fn list_cases() -> impl Iterator<Item = Case> {
    let optimizers = OPTIMIZERS.into_iter().filter(|optimizer| optimizer.check().is_ok());
    optimizers.flat_map(|optimizer| [(optimizer, true), (optimizer, false)]).zip(0..).map(
        |((optimizer, is_hashed), index)| {
            let split = [Split::Interleaved, Split::Contiguous][index / 2 % 2];
            let spec = TableSpec {
                dim: [MAX_DIM, 1, 8, 5, 16][index % 5],
                keys: if is_hashed { Keys::Hashed } else { Keys::Ranged { rows: 3 * MAX_ROWS as u64, split } },
                init: [
                    Init::Normal { mean: 0.0, std: 1.0 },
                    Init::Uniform { low: -1.0, high: 1.0 },
                    Init::Constant(0.5),
                ][index % 3],
                seed: index as u64,
                lifecycle: Lifecycle::NONE,
                optimizer: Some(optimizer),
                lr: 0.0,
            };
            Case { spec, level: Level::baseline() }
        },
    )
}

impl Case {
    /// The settings of the case's table.
    pub fn spec(&self) -> &TableSpec {
        &self.spec
    }

    /// Selects the vector instructions of the table. The default is `Level::baseline()`.
    #[must_use]
    pub fn with_level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Tests every method of the store that `create_store` returns. The suite and the store allocate from `memory`.
    ///
    /// A violation of the contract is an error of kind `Mismatch` that names the method. Errors from the store are
    /// propagated.
    pub fn check_store<'m, S: RowStore<'m>>(
        &self,
        memory: Memory<'m>,
        create_store: impl FnOnce(&TableContext<'_>, &mut Memory<'m>) -> Result<S>,
    ) -> Result<()> {
        self.add_context(self.create_harness(None, memory, create_store).and_then(|mut harness| {
            (0..4).try_for_each(|_| harness.assign_random_rows())?;
            self.attach_optimizer(&mut harness)?;
            for operation_index in 0..OPERATION_COUNT {
                apply_random_operation(&mut harness)?;
                match harness.sample_below(32) {
                    0..3 => harness.remove_random_rows(),
                    3..5 => harness.check_scan(ScanFilter::All, false),
                    5..9 => harness.check_scan(ScanFilter::Dirty, false),
                    // Until the first call, every row must count as dirty.
                    9..11 if operation_index > OPERATION_COUNT / 8 => harness.clear_dirty_flags(),
                    _ => Ok(()),
                }?;
            }
            harness.check_scan(ScanFilter::All, true)?;
            harness.check_limits()?;
            harness.check_all_rows()?;
            harness.clear_rows()?;
            harness.check_scan(ScanFilter::All, false)?;
            (0..OPERATION_COUNT / 8).try_for_each(|_| apply_random_operation(&mut harness))?;
            harness.check_all_rows()?;
            harness.check_non_finite_update()
        }))
    }

    /// As [`check_store`](Self::check_store), for a store that holds only part of its table. It tests reads, steps,
    /// assignments and pending batches, with an optimizer that is attached from the start.
    pub fn check_partial_store<'m, S: RowStore<'m>>(
        &self,
        memory: Memory<'m>,
        create_store: impl FnOnce(&TableContext<'_>, &mut Memory<'m>) -> Result<S>,
    ) -> Result<()> {
        self.add_context(self.create_harness(self.spec.optimizer, memory, create_store).and_then(|mut harness| {
            (0..OPERATION_COUNT).try_for_each(|_| apply_random_operation(&mut harness))?;
            harness.check_all_rows()?;
            harness.check_non_finite_update()
        }))
    }

    fn create_harness<'m, S: RowStore<'m>>(
        &self,
        optimizer: Option<Optimizer>,
        mut memory: Memory<'m>,
        create_store: impl FnOnce(&TableContext<'_>, &mut Memory<'m>) -> Result<S>,
    ) -> Result<Harness<'m, S>> {
        let (shard_index, shard_count) = if self.spec.keys == Keys::Hashed { (0, 1) } else { (1, 3) };
        let placement = ShardPlacement::new(self.spec.keys, shard_index, shard_count, MAX_ROWS);
        let mut table = TableContext::new(Name::new("conformance")?, &self.spec, placement, self.level);
        optimizer.map_or(Ok(()), |optimizer| table.set_optimizer(optimizer, &create_registry()?, 0, &mut memory))?;
        let (model, store) = (ModelRow::create_all(&table, &mut memory)?, create_store(&table, &mut memory)?);
        Ok(Harness { shard: Shard::new(table, store, &mut memory)?, model, memory, random_state: self.spec.seed << 32 })
    }

    fn attach_optimizer<'m>(&self, harness: &mut Harness<'m, impl RowStore<'m>>) -> Result<()> {
        let Some(optimizer) = self.spec.optimizer else { return Ok(()) };
        harness.shard.attach_optimizer(optimizer, &create_registry()?, &mut harness.memory)?;
        let table = &harness.shard.table;
        harness.model.iter_mut().for_each(|row| table.reset_state(row.as_row_mut(table)));
        harness.check_all_rows()
    }

    fn add_context(&self, result: Result<()>) -> Result<()> {
        let optimizer_name = self.spec.optimizer.map_or("", |optimizer| optimizer.name());
        result.map_err(|cause| cause.context(format_args!("case {} ({optimizer_name})", self.spec.seed)))
    }
}

fn create_registry<'m>() -> Result<OptimizerRegistry<'m>> {
    OptimizerRegistry::new(&[&StepSumOptimizer])
}

/// Applies a step, an assignment or a checked read.
fn apply_random_operation<'m>(harness: &mut Harness<'m, impl RowStore<'m>>) -> Result<()> {
    match harness.sample_below(8) {
        0..5 => harness.apply_random_step(),
        5 => harness.assign_random_rows(),
        _ => {
            let mut batch = harness.sample_batch(false);
            harness.check_gather(&mut batch)
        }
    }
}
