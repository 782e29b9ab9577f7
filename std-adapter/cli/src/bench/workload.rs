//! The benchmark workload, which is timed through the public API.

use std::time::Instant;

use clap::ValueEnum;
use embersync::cuda::Device;
use embersync::{Bags, Init, Job, Optimizer, Pooling, Pull, Result, Table, TableSpec, ensure};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use serde::Serialize;

use super::device::DeviceStepRunner;
use super::ids::{IdGenerator, IdPattern};

/// The maximum number of gradient values in one step.
const MAX_GRADIENT_VALUES: u64 = 1 << 31;
/// The maximum number of ids that are generated before the measurement starts.
const MAX_PREGENERATED_IDS: usize = 1 << 26;

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum KeySpace {
    Ranged,
    Hashed,
}

/// The shape of a step. The defaults are the reference workload.
#[derive(clap::Args, Serialize)]
pub(super) struct Workload {
    /// Rows in each table
    #[arg(long, default_value_t = 2_000_000)]
    rows: u64,
    /// Weights per row
    #[arg(long, default_value_t = 64)]
    dim: usize,
    /// Ids per step and table
    #[arg(long, default_value_t = 16_384)]
    batch: usize,
    /// The distribution of the ids
    #[arg(long, default_value = "zipf")]
    ids: IdPattern,
    /// The key space of the tables
    #[arg(long, default_value = "ranged")]
    keys: KeySpace,
    /// Tables per step
    #[arg(long, default_value_t = 1)]
    tables: usize,
    /// Pool this many ids into each pulled row, by summation
    #[arg(long)]
    bag: Option<usize>,
    /// The standard deviation of the gradients
    #[arg(long, default_value_t = 0.1, value_name = "X")]
    gradient: f32,
    /// Untimed steps before the measurement, after every row has been written once
    #[arg(long, default_value_t = 50, value_name = "STEPS")]
    warmup: usize,
    /// Steps to measure [default: 200, or fewer if the ids would exceed a limit]
    #[arg(long)]
    #[serde(skip)]
    steps: Option<usize>,
}

/// The measurements of a run. The field names are keys in the output of `--json`.
#[derive(Serialize)]
pub(super) struct Timing {
    /// The median step time.
    pub(super) ms: f64,
    pub(super) slowest_ms: f64,
    pub(super) steps: usize,
    /// The number of distinct ids of the first table in the last step.
    pub(super) distinct_ids: usize,
    pub(super) ids_per_s: f64,
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { tables, rows, dim, batch, .. } = self;
        write!(f, "{tables} × {rows} rows of width {dim}, {batch} ids for each table")
    }
}

impl Workload {
    fn get_step_count(&self) -> usize {
        let ids_per_step = self.batch.saturating_mul(self.tables).max(1);
        let available_steps = if self.ids == IdPattern::New {
            (self.rows as usize / ids_per_step).saturating_sub(self.warmup)
        } else {
            200
        };
        self.steps.unwrap_or(available_steps.min(MAX_PREGENERATED_IDS / ids_per_step).clamp(1, 200))
    }

    pub(super) fn validate_options(&self) -> Result<()> {
        let counts = [
            ("rows", self.rows as usize),
            ("batch", self.batch),
            ("tables", self.tables),
            ("steps", self.get_step_count()),
        ];
        for (flag, count) in counts.into_iter().chain([("dim", self.dim), ("bag", self.bag.unwrap_or(1))]) {
            ensure!(count > 0, Invalid, "--{flag} must be at least 1, got {count}");
        }
        let ids_per_step = self.batch.saturating_mul(self.tables);
        let value_count = (ids_per_step as u64).saturating_mul(self.dim as u64);
        ensure!(
            value_count <= MAX_GRADIENT_VALUES,
            Invalid,
            "--tables × --batch × --dim must be at most {MAX_GRADIENT_VALUES}, got {value_count}"
        );
        let total_ids = ids_per_step.saturating_mul(self.get_step_count());
        ensure!(
            total_ids <= MAX_PREGENERATED_IDS,
            Invalid,
            "--tables × --batch × --steps must be at most {MAX_PREGENERATED_IDS}, got {total_ids}; lower --steps"
        );
        let required_rows = self.warmup.saturating_add(self.get_step_count()).saturating_mul(ids_per_step) as u64;
        ensure!(
            self.ids != IdPattern::New || required_rows <= self.rows,
            Invalid,
            "--ids new requires --rows {required_rows} or more, got {}",
            self.rows
        );
        Ok(())
    }

    pub(super) fn measure_steps(&self, job: &Job, optimizer: Optimizer, device: Option<&Device>) -> Result<Timing> {
        let (spec, id_multiplier) = match self.keys {
            KeySpace::Ranged => (TableSpec::ranged(self.rows, self.dim), 1),
            KeySpace::Hashed => (TableSpec::hashed(self.dim), 0xd6e8_feb8_6659_fd93),
        };
        let spec = spec.init(Init::Normal { mean: 0.0, std: 0.01 }).optimizer(optimizer, 1e-3);
        let declare_table = |index| {
            let name = format!("bench-{index}");
            device.map_or(Ok(()), |device| job.set_table_device(&name, Some(device)))?;
            job.table(&name, spec)
        };
        let tables = (0..self.tables).map(declare_table).collect::<Result<Vec<_>>>()?;
        let scale_ids = |ids: Vec<u64>| Vec::from_iter(ids.into_iter().map(|id| id.wrapping_mul(id_multiplier)));
        if self.ids != IdPattern::New {
            let chunk_rows = (1 << 22) / (self.dim + 64) + 1;
            let gradients = self.generate_gradients(chunk_rows);
            for first_id in (0..self.rows).step_by(chunk_rows) {
                let ids = scale_ids((first_id..self.rows).take(chunk_rows).collect());
                tables.iter().try_for_each(|table| table.push(&ids, &gradients.as_slice()[..ids.len() * self.dim]))?;
                job.step()?;
            }
        }

        let offsets = self.bag.map(|bag| Vec::from_iter((0..self.batch).step_by(bag).chain([self.batch])));
        let bags = offsets.as_deref().map(|offsets| Bags { offsets, weights: None, pooling: Pooling::Sum });
        let gradients = self.generate_gradients(bags.map_or(self.batch, |bags| bags.offsets.len() - 1));
        let mut generator = IdGenerator::new(self.ids, self.rows)?;
        let mut generate_step_ids = || Vec::from_fn(self.tables, |_| scale_ids(generator.generate_batch(self.batch)));
        let measured_batches = Vec::from_fn(self.get_step_count(), |_| generate_step_ids());
        let mut warmup_batches = (0..self.warmup).map(|_| generate_step_ids());
        let mut times = if let Some(device) = device {
            let runner = DeviceStepRunner::new(job, device, &tables, offsets.as_deref(), gradients.as_slice())?;
            let batches = measured_batches.iter().map(|ids| runner.upload_ids(ids)).collect::<Result<Vec<_>>>()?;
            warmup_batches.try_for_each(|ids| runner.run_step(&runner.upload_ids(&ids)?))?;
            // A step returns when the previous one has run, so the first measured step needs a predecessor.
            runner.run_step(&batches[batches.len() - 1])?;
            time_steps(&batches, |ids| runner.run_step(ids))?
        } else {
            let rows = AlignedBuffer::new(gradients.as_slice().len() * tables.len(), || 0.0);
            let mut runner = StepRunner { job, rows, tables, bags, gradients };
            warmup_batches.try_for_each(|ids| runner.run_step(&ids))?;
            time_steps(&measured_batches, |ids| runner.run_step(ids))?
        };
        times.sort_by(f64::total_cmp);
        let ms = times[times.len() / 2];
        let distinct_ids =
            std::collections::HashSet::<&u64>::from_iter(&measured_batches[self.get_step_count() - 1][0]).len();
        let ids_per_s = (self.batch * self.tables) as f64 / ms * 1e3;
        Ok(Timing { ms, slowest_ms: times[times.len() - 1], steps: times.len(), distinct_ids, ids_per_s })
    }

    fn generate_gradients(&self, row_count: usize) -> AlignedBuffer {
        let mut random = SmallRng::seed_from_u64(1);
        AlignedBuffer::new(row_count * self.dim, || random.sample::<f32, _>(StandardNormal) * self.gradient)
    }
}

/// Returns the milliseconds that `run_step` takes for each of `batches`. There is no pause between steps, so the time
/// in which a remote server or a GPU applies one is included in the next.
fn time_steps<T>(batches: &[T], mut run_step: impl FnMut(&T) -> Result<()>) -> Result<Vec<f64>> {
    let (mut times, mut step_start) = (Vec::with_capacity(batches.len()), Instant::now());
    for batch in batches {
        run_step(batch)?;
        let now = Instant::now();
        times.push((now - std::mem::replace(&mut step_start, now)).as_secs_f64() * 1e3);
    }
    Ok(times)
}

/// A buffer that is aligned to a cache line, like the tensors of a deep-learning framework.
struct AlignedBuffer(Vec<f32>, std::ops::Range<usize>);

impl AlignedBuffer {
    fn new(len: usize, generate_value: impl FnMut() -> f32) -> Self {
        let values = Vec::from_iter(std::iter::repeat_with(generate_value).take(len + 16));
        let start = values.as_ptr().align_offset(64).min(16);
        Self(values, start..start + len)
    }

    fn as_slice(&self) -> &[f32] {
        &self.0[self.1.clone()]
    }

    fn as_mut_slice(&mut self) -> &mut [f32] {
        &mut self.0[self.1.clone()]
    }
}

struct StepRunner<'a> {
    job: &'a Job,
    tables: Vec<Table>,
    bags: Option<Bags<'a>>,
    rows: AlignedBuffer,
    gradients: AlignedBuffer,
}

impl StepRunner<'_> {
    fn run_step(&mut self, ids: &[Vec<u64>]) -> Result<()> {
        let gradients = self.gradients.as_slice();
        let table_inputs = self.tables.iter().zip(ids).zip(self.rows.as_mut_slice().chunks_exact_mut(gradients.len()));
        let mut pulls: Vec<Pull<'_>> = table_inputs
            .map(|((table, ids), rows)| match self.bags {
                None => table.rows(ids, rows),
                Some(bags) => table.bags(ids, bags, rows),
            })
            .collect();
        self.job.pull(&mut pulls)?;
        for (table, ids) in self.tables.iter().zip(ids) {
            self.bags.map_or_else(|| table.push(ids, gradients), |bags| table.push_bags(ids, bags, gradients))?;
        }
        self.job.step()
    }
}
