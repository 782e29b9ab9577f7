//! Removing rows and dropping tables, with and without a cache.

use embersync::cache::CacheSettings;
use embersync::{ErrorKind, Job, Result};

use crate::{Deployment, assert_error, create_adam_spec, run_job, train_step};

/// Trains, removes rows and drops tables. Returns the table's digest, and which ids it had after each removal.
fn train_with_removals(job: &Job, is_cached: bool) -> Result<(u64, Vec<bool>)> {
    let table = job.table("items", create_adam_spec(4))?;
    job.table("other", create_adam_spec(2))?;
    let cache = is_cached.then(|| job.cache(&[&table], CacheSettings::new(32))).transpose()?;
    let (rank, mut flags) = (job.rank() as u64, Vec::new());
    for step in 0..12 {
        train_step(job, &table, &Vec::from_iter((0..8).map(|index| (5 * step + 3 * index + rank) % 40)))?;
        if step % 4 == 3 {
            table.remove(&[step + rank, 2 * step, 1000])?;
            flags.extend(table.contains(&Vec::from_iter(0..40))?);
            job.drop_table("other")?;
        }
    }
    if let Some(cache) = cache {
        assert_error(job.drop_table("items"), ErrorKind::Invalid, "table items is cached");
        cache.finish()?;
    }
    let digest = table.digest()?;
    job.drop_table("items")?;
    assert_error(job.open_table("items"), ErrorKind::Invalid, "no table items");
    Ok((digest, flags))
}

#[test]
fn removal_gives_the_same_result_on_every_deployment() {
    for workers in [1, 2] {
        let expected = run_job(Deployment::Threads, workers, |job| train_with_removals(job, false));
        assert!(expected[0].1[0] && !expected[0].1[3] && !expected[0].1[6]);
        for (deployment, is_cached) in
            [(Deployment::Threads, true), (Deployment::Links, false), (Deployment::Links, true)]
        {
            let actual = run_job(deployment, workers, |job| train_with_removals(job, is_cached));
            assert_eq!(actual, expected, "{deployment:?}, {workers} workers, cached: {is_cached}");
        }
    }
}
