//! Tests that training with a cache is bit-identical to training without one.

use std::collections::{BTreeSet, VecDeque};

use embersync::cache::CacheSettings;
use embersync::{Init, Job, Keys, Optimizer, Result, Sgd, Split, TableSpec};
use embersync_core::table::Partition;
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::{Deployment, run_job, to_bits};

const ROW_COUNT: u64 = 300;
const DIM: usize = 3;

/// The batches and the table of one randomized job.
struct Scenario {
    spec: TableSpec,
    /// The ids of each batch, indexed by step and then by rank.
    batches: Vec<Vec<Vec<u64>>>,
    /// The step before which the cache starts.
    cache_start_step: usize,
    seed: u64,
}

#[derive(Clone, Copy, Debug)]
struct CacheSize {
    rows: usize,
    host_rows: usize,
    lookahead: usize,
}

impl Scenario {
    fn new(optimizer: Optimizer, workers: usize, steps: usize, random: &mut Random) -> Self {
        let keys = [
            Keys::Hashed,
            Keys::Ranged { rows: ROW_COUNT, split: Split::Interleaved },
            Keys::Ranged { rows: ROW_COUNT, split: Split::Contiguous },
        ];
        let spec = TableSpec { keys: keys[random.next_below(3) as usize], ..TableSpec::hashed(DIM) };
        let mut batches: Vec<Vec<Vec<u64>>> = Vec::new();
        for step in 0..steps {
            let mut generate_batch = |rank: usize| {
                let id_count = random.next_below(8) as usize;
                let mut ids = random.sample_skewed_ids(id_count, ROW_COUNT);
                // Repeat ids of the two previous batches, which a minimal cache has just evicted.
                for age in (1..3).filter(|&age| step >= age) {
                    ids.extend(batches[step - age][rank].iter().filter(|_| random.next_below(4) == 0));
                }
                ids
            };
            let rank_batches = (0..workers).map(&mut generate_batch).collect();
            batches.push(rank_batches);
        }
        let spec = spec.init(Init::Uniform { low: -1.0, high: 1.0 }).optimizer(optimizer, 0.05);
        Self { spec, batches, cache_start_step: random.next_below(2) as usize * steps / 2, seed: random.next_u64() }
    }

    /// Returns the minimum cache capacity for the largest step.
    fn compute_min_capacity(&self) -> usize {
        let partition = Partition::new(self.spec.keys, self.batches[0].len());
        let count_max_ids_per_owner = |step: &Vec<Vec<u64>>| {
            let ids = BTreeSet::from_iter(step.concat());
            (0..step.len()).map(|owner| ids.iter().filter(|&&id| partition.find_server(id) == owner).count()).max()
        };
        self.batches.iter().filter_map(count_max_ids_per_owner).max().unwrap()
    }

    /// Trains as one worker, with a cache if `cache_size` is set. Returns the bits of all values that it reads.
    fn run_worker(&self, job: &Job, cache_size: Option<CacheSize>) -> Result<Vec<u32>> {
        let table = job.table("cached", self.spec)?;
        let bias = job.table("bias", TableSpec::ranged(1, 1).optimizer(Sgd::default(), 0.1))?;
        let (mut shared_random, mut local_random) = (Random(self.seed), Random(self.seed + 1 + job.rank() as u64));
        let (mut observed, mut cache, mut guards) = (Vec::new(), None, VecDeque::new());
        let get_ids = |step: usize| &self.batches[step][job.rank()];
        for step in 0..self.batches.len() {
            if let (true, Some(CacheSize { rows, host_rows, lookahead })) = (step == self.cache_start_step, cache_size)
            {
                cache = Some(job.cache(&[&table], CacheSettings::new(rows).host_rows(host_rows).lookahead(lookahead))?);
            }
            if let Some(cache) = &cache {
                for future_step in step + guards.len()..self.batches.len().min(step + 1 + cache.lookahead()) {
                    let is_announced = !(future_step + job.rank()).is_multiple_of(11);
                    guards
                        .push_back(cache.announce(&[(&table, if is_announced { get_ids(future_step) } else { &[] })])?);
                }
            }
            let (ids, mut bias_value) = (get_ids(step), [0.0]);
            let mut rows = vec![0.0; ids.len() * DIM];
            match local_random.next_below(12) {
                0 => {}
                1 => table.pull_or_zero(ids, &mut rows)?,
                _ => job.pull(&mut [bias.rows(&[0], &mut bias_value), table.rows(ids, &mut rows)])?,
            }
            observed.extend(to_bits(&rows).into_iter().chain(to_bits(&bias_value)));
            table.set_lr(0.01 * shared_random.next_below(6) as f32)?;
            if local_random.next_below(8) > 0 {
                table.push(ids, &local_random.sample_floats(rows.len(), 1.0))?;
                bias.push(&[0], &local_random.sample_floats(1, 1.0))?;
            }
            job.step()?;
            guards.pop_front();
            if local_random.next_below(60) == 0 {
                observed.extend([table.len()?, table.steps()?, table.digest()?].map(|value| value as u32));
            }
            if shared_random.next_below(60) == 0 {
                table.assign(
                    &local_random.sample_skewed_ids(40, ROW_COUNT),
                    &local_random.sample_floats(40 * DIM, 1.0),
                )?;
            }
        }
        cache.map_or(Ok(()), |cache| cache.finish())?;
        let (all_ids, mut rows) =
            (Vec::from_iter(0..ROW_COUNT), vec![0.0; ROW_COUNT as usize * (DIM + table.state_len()?)]);
        table.pull_with_state(&all_ids, &mut rows)?;
        observed.extend(to_bits(&rows).into_iter().chain([table.len()? as u32, table.steps()? as u32]));
        Ok(observed)
    }
}

/// Compares cached and uncached runs for every optimizer and each multiple of the minimum capacity in
/// `capacity_factors`. The lookahead cycles through 1 to 16.
fn check_equivalence(deployment: Deployment, workers: usize, steps: usize, capacity_factors: &[usize], seed: u64) {
    let (mut random, mut lookaheads) = (Random(seed), (1..=16).cycle().skip(seed as usize));
    for optimizer in list_optimizers() {
        // An optimizer with a history needs enough steps for idle rows to converge and for old entries to expire.
        let steps = if optimizer.horizon() > 0 { steps } else { steps / 8 };
        let scenario = Scenario::new(optimizer, workers, steps, &mut random);
        let expected = run_job(Deployment::Threads, workers, |job| scenario.run_worker(job, None));
        for factor in capacity_factors {
            let (rows, host_rows) = (
                (scenario.compute_min_capacity() * factor).min(ROW_COUNT as usize),
                [0, 1, 40][random.next_below(3) as usize],
            );
            let cache_size = CacheSize { rows, host_rows, lookahead: lookaheads.next().unwrap() };
            let observed = run_job(deployment, workers, |job| scenario.run_worker(job, Some(cache_size)));
            assert!(observed == expected, "{optimizer:?}, {:?}, {cache_size:?}, seed {seed}", scenario.spec.keys);
        }
    }
}

#[test]
fn cache_is_bit_identical_with_one_worker() {
    (0..2).for_each(|seed| check_equivalence(Deployment::Threads, 1, 700, &[1, 3, 100], seed));
}

#[test]
fn cache_is_bit_identical_with_three_workers() {
    check_equivalence(Deployment::Threads, 3, 600, &[1, 3, 100], 2);
}

#[test]
fn cache_is_bit_identical_with_one_worker_over_links() {
    check_equivalence(Deployment::Links, 1, 600, &[1, 4], 3);
}

#[test]
fn cache_is_bit_identical_with_three_workers_over_links() {
    check_equivalence(Deployment::Links, 3, 400, &[1, 4], 4);
}

#[test]
#[ignore = "takes minutes"]
fn cache_is_bit_identical_for_many_seeds() {
    for seed in 5..25 {
        check_equivalence(
            [Deployment::Threads, Deployment::Links][seed as usize / 2 % 2],
            [1, 3][seed as usize % 2],
            900,
            &[1, 2, 5, 100],
            seed,
        );
    }
}
