//! Restarts of tables with admission, expiry and eviction.

use embersync::{Adam, Checkpoint, ErrorKind, Job, Result, Table, TableSpec};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::incremental::{assert_saved, shorten_horizon, train_ids};
use crate::{DIM, ROW_COUNT, assert_error, create_spec, list_chain_lens, list_checkpoint_files, read_states};

/// Runs the steps and removals between two saves, which depend only on `seed`.
fn run_interval(job: &Job, tables: &[Table], seed: u64) -> Result<()> {
    let mut random = Random(seed);
    for _ in 0..random.next_below(8) {
        train_ids(job, tables, &random.sample_skewed_ids(6, ROW_COUNT), &mut random)?;
    }
    let ids = [(); 2].map(|()| random.next_below(ROW_COUNT));
    tables.iter().try_for_each(|table| table.remove(&ids[..1]).and(table.assign(&ids[1..], &[0.5; DIM])))
}

#[test]
fn job_that_restarts_from_a_chain_equals_an_uninterrupted_one() -> Result<()> {
    for (seed, optimizer) in (0..).zip(list_optimizers().into_iter().map(shorten_horizon)) {
        let spec = create_spec(optimizer);
        let specs = [spec.ttl_steps(60), spec.max_rows(70), spec.min_count(2).ttl_steps(70).max_rows(60)];
        let declare_tables = |job: &Job| {
            let tables = specs.iter().enumerate().map(|(index, &spec)| job.table(&index.to_string(), spec));
            tables.collect::<Result<Vec<_>>>()
        };
        let (directory, reference_job) = (tempfile::tempdir().unwrap(), Job::local()?);
        let (expected, mut max_chain_len) = (declare_tables(&reference_job)?, 0);
        for restart_index in 0..5 {
            let job = Job::builder().servers(1 + (seed + restart_index) as usize % 5).local()?;
            let tables = declare_tables(&job)?;
            if restart_index > 0 {
                job.load(&directory)?;
            }
            for save_index in 0..4 {
                for interval_index in 0..if save_index == 0 { 6 } else { 1 } {
                    let interval_seed = 1000 * seed + 100 * restart_index + 10 * save_index + interval_index;
                    run_interval(&job, &tables, interval_seed)?;
                    run_interval(&reference_job, &expected, interval_seed)?;
                }
                job.save(&directory, &[])?;
                max_chain_len = max_chain_len.max(list_chain_lens(&directory).into_iter().min().unwrap());
            }
            let case = format!("{optimizer:?}, restart {restart_index}");
            assert_saved(directory.path(), &job, &tables, 2, &case)?;
            assert_eq!(read_states(&tables)?, read_states(&expected)?, "{case}");
            for (table, expected) in tables.iter().zip(&expected) {
                assert_eq!(table.read_lifecycle_counters()?, expected.read_lifecycle_counters()?, "{case}");
            }
            job.finish()?;
        }
        let (expired, evicted) =
            (expected[0].read_lifecycle_counters()?.expired, expected[1].read_lifecycle_counters()?.evicted);
        assert!(max_chain_len > 1 && expired > 0 && evicted > 0, "{max_chain_len}, {expired}, {evicted}");
    }
    Ok(())
}

#[test]
fn id_that_expires_and_returns_between_two_saves_has_only_its_new_state() -> Result<()> {
    let (directory, job, mut random) = (tempfile::tempdir().unwrap(), Job::local()?, Random(1));
    let tables = [job.table("items", create_spec(Adam::default()).min_count(2).ttl_steps(10))?];
    let mut run_steps =
        |ids: &[u64], step_count| (0..step_count).try_for_each(|_| train_ids(&job, &tables, ids, &mut random));
    run_steps(&[1, 2, 3], 2)?;
    run_steps(&Vec::from_iter(100..200), 7).and(job.save(&directory, &[]))?;
    // All three ids expire. Then 1 is admitted again, and 2 is only counted.
    run_steps(&[100], 4).and(run_steps(&[1], 1)).and(run_steps(&[1, 2], 1)).and(job.save(&directory, &[]))?;
    assert_eq!((tables[0].contains(&[1, 2, 3])?, list_chain_lens(&directory)), (vec![true, false, false], vec![2]));
    assert_saved(directory.path(), &job, &tables, 3, "after the return")?;

    let snapshot = job.snapshot(&tables[0])?;
    for loads_snapshot in [false, true] {
        let job = Job::builder().servers(2).local()?;
        let table = job.table("items", tables[0].spec()?)?;
        if loads_snapshot { job.restore(&table, &snapshot) } else { job.load(&directory).map(drop) }?;
        table.push(&[2, 3], &[1.0; 2 * DIM]).and(job.step())?;
        assert_eq!(table.contains(&[1, 2, 3])?, [true, true, false]);
    }

    // A table without the settings gets only the live rows, as do a warm start and an export.
    let export_path = directory.path().join("model.safetensors");
    Checkpoint::open(&directory)?.export(&export_path)?;
    for method_index in 0..3 {
        let other_job = Job::local()?;
        let table = other_job.table("items", TableSpec::hashed(DIM))?;
        match method_index {
            0 => other_job.load(&directory).map(drop),
            1 => other_job.load_weights(&directory),
            _ => other_job.import(&export_path),
        }?;
        assert_eq!((table.len()?, table.digest()?), (101, tables[0].digest()?));
    }
    Ok(())
}

#[test]
fn altered_counts_are_reported_and_change_no_table() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let tables = [job.table("items", create_spec(Adam::default()).min_count(2))?];
    train_ids(&job, &tables, &[1, 2], &mut Random(1)).and(job.save(&directory, &[]))?;
    train_ids(&job, &tables, &[1], &mut Random(2))?;
    let path = &list_checkpoint_files(&directory)[0];
    let mut bytes = std::fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(path, bytes).unwrap();
    assert_error(job.load(&directory), ErrorKind::Corrupt, "counts-00000-00000-00000.safetensors");
    assert_eq!(tables[0].contains(&[1, 2])?, [true, false]);
    Ok(())
}
