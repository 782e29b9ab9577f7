//! Measures the row lifecycle of a hashed table, in one process.
//!
//! - `overhead`: the time of a pull, push and step with `min_count` and `ttl_steps`, relative to a table without them.
//!   One stream has only ids that are admitted and never expire, so both tables do the same work. In the other, a tenth
//!   of the ids are new, and recur three times.
//! - `counts`: the bytes of an id that is not admitted.
//! - `stream`: the step times and memory while ten times `max_rows` distinct ids pass through a table.
//!
//! `cargo bench --bench lifecycle -- [ROWS]`, on Linux. The default is 1,000,000 rows.

use std::time::Instant;

use embersync::{Adagrad, Adam, Init, Job, Optimizer, Result, Sgd, TableSpec};
use embersync_core::memory::{Heap, Memory};
use embersync_core::standalone::{Table, TableConfig};
use embersync_tests::random::Random;
use embersync_tests::timing::{compute_median, read_resident_megabytes};

const BATCH_LEN: usize = 4096;

fn create_spec(dim: usize, optimizer: impl Into<Optimizer>) -> TableSpec {
    TableSpec::hashed(dim).init(Init::Normal { mean: 0.0, std: 0.01 }).optimizer(optimizer, 0.01)
}

/// A job with one table, and the buffers of a step.
struct Trainer {
    job: Job,
    table: embersync::Table,
    rows: Vec<f32>,
    gradients: Vec<f32>,
}

impl Trainer {
    fn new(spec: TableSpec, servers: usize) -> Result<Self> {
        let (job, gradients) =
            (Job::builder().servers(servers).local()?, Random(0).sample_floats(BATCH_LEN * spec.dim, 0.1));
        Ok(Self { table: job.table("items", spec)?, job, rows: gradients.clone(), gradients })
    }

    /// Returns the microseconds of a pull, push and step of `ids`.
    fn time_step(&mut self, ids: &[u64]) -> Result<f64> {
        let (start, float_count) = (Instant::now(), ids.len() * self.table.dim());
        self.table.pull(ids, &mut self.rows[..float_count])?;
        self.table.push(ids, &self.gradients[..float_count])?;
        self.job.step().map(|()| start.elapsed().as_secs_f64() * 1e6)
    }
}

fn measure_overhead(row_count: u64) -> Result<()> {
    println!("overhead: mean microseconds of a step of {BATCH_LEN} ids, over {row_count} recurring ids");
    println!("dim  optimizer  new ids     plain  lifecycle  change   expired rows");
    let pass_len = row_count.div_ceil(BATCH_LEN as u64 * 9 / 10);
    for (name, spec) in [("Adagrad", create_spec(16, Adagrad::default())), ("Adam", create_spec(64, Adam::default()))] {
        for new_id_count in [0, BATCH_LEN as u64 / 10] {
            let lifecycle_spec = spec.min_count(2).ttl_steps(2 * pass_len);
            let mut trainers = [Trainer::new(spec, 1)?, Trainer::new(lifecycle_spec, 1)?];
            let (mut random, mut ids, mut sums) = (Random(1), Vec::new(), [0.0; 2]);
            let mut recurring_ids = Vec::from_iter(0..row_count);
            for pass in 0..8 {
                (1..recurring_ids.len())
                    .for_each(|index| recurring_ids.swap(index, random.next_below(index as u64 + 1) as usize));
                for (step, recurring) in (pass * pass_len..).zip(recurring_ids.chunks(BATCH_LEN * 9 / 10)) {
                    ids.clear();
                    ids.extend(recurring);
                    ids.extend((0..new_id_count).map(|index| row_count + step / 3 * new_id_count + index));
                    for (trainer, sum) in trainers.iter_mut().zip(&mut sums) {
                        // The first passes admit the rows and start the expiry.
                        *sum += trainer.time_step(&ids)? * f64::from(pass >= 4);
                    }
                }
            }
            let [plain, lifecycle] = sums.map(|sum| sum / (4 * pass_len) as f64);
            let (change, expired) =
                (100.0 * (lifecycle / plain - 1.0), trainers[1].table.read_lifecycle_counters()?.expired);
            println!(
                "{:3}  {name:9} {new_id_count:8} {plain:9.0} {lifecycle:10.0} {change:+6.1}% {expired:14}",
                spec.dim
            );
        }
    }
    Ok(())
}

fn measure_counts(row_count: u64) -> Result<()> {
    let spec = create_spec(16, Sgd::default()).min_count(3);
    let step_count = row_count.div_ceil(BATCH_LEN as u64);
    for (name, spec) in
        [("min_count", spec), ("and ttl_steps", spec.ttl_steps(step_count)), ("and max_rows", spec.max_rows(row_count))]
    {
        let (heap, gradients) = (Heap::new(usize::MAX), vec![0.1; BATCH_LEN * spec.dim]);
        let mut table =
            Table::new("items", TableConfig::new(spec, usize::MAX, BATCH_LEN), Memory::growable(heap.clone()))?;
        let total_steps = if name == "min_count" { step_count } else { 3 * step_count };
        let mut initial_bytes = None;
        for first_id in (0..total_steps).map(|step| step * BATCH_LEN as u64) {
            table
                .push(&Vec::from_iter(first_id..first_id + BATCH_LEN as u64), &gradients)
                .and_then(|()| table.step())?;
            initial_bytes.get_or_insert(heap.used());
        }
        // The first step also allocates the table's buffers.
        let bytes_per_id =
            (heap.used() - initial_bytes.unwrap_or(0)) as f64 / ((step_count - 1) * BATCH_LEN as u64) as f64;
        println!("counts: {name:13} {bytes_per_id:.1} bytes for each id");
    }
    Ok(())
}

fn measure_stream(row_count: u64, servers: usize) -> Result<()> {
    let mut trainer = Trainer::new(create_spec(16, Adagrad::default()).max_rows(row_count), servers)?;
    let (mut random, mut times, mut megabytes) = (Random(2), Vec::new(), Vec::new());
    for _ in 0..10 {
        for _ in 0..row_count.div_ceil(BATCH_LEN as u64) {
            times.push(trainer.time_step(&Vec::from_iter((0..BATCH_LEN).map(|_| random.next_u64())))?);
        }
        megabytes.push(read_resident_megabytes().round());
    }
    let (median, max) = (compute_median(times.iter().copied()), times.iter().copied().fold(0.0, f64::max));
    let slow_count = times.iter().filter(|&&time| time > 5.0 * median).count();
    println!(
        "stream: {servers} shards, {} rows left; step median {median:.0} us, maximum {:.1} times that, {slow_count} of {} \
         over 5 times; resident MB after each tenth {megabytes:?}",
        trainer.table.len()?,
        max / median,
        times.len()
    );
    Ok(())
}

fn main() -> Result<()> {
    let row_count = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1_000_000);
    measure_stream(row_count, 1)?;
    measure_stream(row_count, 4)?;
    measure_counts(row_count)?;
    measure_overhead(row_count)
}
