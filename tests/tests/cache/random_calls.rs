//! Tests that random sequences of table calls return bit-identical results while caches start and finish between them.

use std::path::Path;

use embersync::cache::{Cache, CacheSettings};
use embersync::{Bags, Content, Init, Job, Optimizer, Pooling, Result, TableSpec};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::{Deployment, run_job, to_bits};

const ROW_COUNT: u64 = 200;
const DIM: usize = 3;
const CALL_COUNT: usize = 500;
/// The maximum number of calls between two steps, which keeps the ids of a step within the cache capacity.
const MAX_CALLS_PER_STEP: usize = 8;

/// Returns the bits of all values that this worker reads. All workers make the same calls, with different ids.
fn run_random_calls(
    job: &Job,
    optimizer: Optimizer,
    (directory, seed): (&Path, u64),
    uses_cache: bool,
) -> Result<Vec<u32>> {
    let hashed = TableSpec::hashed(DIM).init(Init::Uniform { low: -1.0, high: 1.0 }).optimizer(optimizer, 0.05);
    let ranged = TableSpec { keys: TableSpec::ranged(ROW_COUNT, DIM).keys, ..hashed };
    let tables = [job.table("hashed", hashed)?, job.table("ranged", ranged)?];
    let (mut shared_random, mut local_random) = (Random(seed), Random(seed + 1000 * (1 + job.rank() as u64)));
    let (mut observed, mut cache, mut snapshot) = (Vec::new(), None::<Cache>, job.snapshot(&tables[0])?);
    let mut guard = None;
    job.save(directory, &[])?;
    for call in 0..CALL_COUNT {
        let (table_index, ids) = (shared_random.next_below(2) as usize, local_random.sample_skewed_ids(4, ROW_COUNT));
        let (table, width) = (&tables[table_index], DIM + tables[table_index].state_len()?);
        let (mut rows, bags) =
            (vec![0.0; 4 * width], Bags { offsets: &[0, 1, 4], weights: None, pooling: Pooling::Mean });
        match shared_random.next_below(40) {
            0..10 => table.push(&ids, &local_random.sample_floats(4 * DIM, 1.0))?,
            10..13 => table.push_bags(&ids, bags, &local_random.sample_floats(2 * DIM, 1.0))?,
            13..16 => table.discard()?,
            16..20 => table.pull_with_state(&ids, &mut rows)?,
            20..22 => table.pull_bags(&ids, bags, &mut rows[..2 * DIM])?,
            22..24 => {
                let (first, second) = rows.split_at_mut(2 * DIM);
                let other_pull =
                    tables[1 - table_index].rows(&ids[2..], &mut second[..2 * DIM]).content(Content::WeightsOrZero);
                job.pull(&mut [table.rows(&ids[..2], first), other_pull])?;
            }
            24 => table.assign(&ids, &local_random.sample_floats(4 * DIM, 1.0))?,
            25 => table.assign_with_state(
                &ids,
                &Vec::from_iter(local_random.sample_floats(4 * width, 1.0).iter().map(|x| x.abs())),
            )?,
            26 => table.set_lr(0.01 * shared_random.next_below(6) as f32)?,
            27 => table.set_optimizer(optimizer, 0.01 * shared_random.next_below(6) as f32)?,
            28 => observed.extend([table.len()?, table.steps()?, table.digest()?].map(|value| value as u32)),
            29 if call % 4 == 0 => job.save(directory, &[])?,
            30 if call % 3 == 0 => drop(job.load(directory)?),
            30 if call % 3 == 1 => job.load_weights(directory)?,
            31 if call % 3 == 0 => job.restore(&tables[0], &snapshot)?,
            31 => snapshot = job.snapshot(&tables[0])?,
            29 => guard = cache.as_ref().and_then(|cache| cache.announce(&[(table, &ids)]).ok()),
            32..35 => {
                cache.take().map_or(Ok(()), |cache| cache.finish())?;
                let cached = &[table, &tables[1 - table_index]][..shared_random.next_below(3) as usize];
                if uses_cache && !cached.is_empty() {
                    cache = Some(job.cache(cached, CacheSettings::new(4 * MAX_CALLS_PER_STEP * job.workers()))?);
                }
            }
            _ => job.step()?,
        }
        observed.extend(to_bits(&rows));
        if call % MAX_CALLS_PER_STEP == 0 {
            job.step()?;
        }
    }
    drop(guard);
    tables.iter().try_for_each(|table| table.digest().map(|digest| observed.push(digest as u32))).map(|()| observed)
}

#[test]
fn cached_and_uncached_tables_return_identical_results() {
    let cases = [(Deployment::Threads, 1), (Deployment::Threads, 3), (Deployment::Links, 1), (Deployment::Links, 2)];
    for ((seed, optimizer), (deployment, workers)) in (0..).zip(list_optimizers()).zip(cases.into_iter().cycle()) {
        let directory = tempfile::tempdir().unwrap();
        let [expected, observed] =
            [(Deployment::Threads, false), (deployment, true)].map(|(deployment, uses_cache)| {
                run_job(deployment, workers, |job| {
                    run_random_calls(job, optimizer, (directory.path(), seed), uses_cache)
                })
            });
        assert!(observed == expected, "{optimizer:?}, {workers} workers on {deployment:?}, seed {seed}");
    }
}
