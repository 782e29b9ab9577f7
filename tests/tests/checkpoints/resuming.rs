//! Resuming from a checkpoint.

use embersync::{Adagrad, Adam, CustomOptimizer, ErrorKind, Init, Job, Optimizer, Result, TableSpec};
use embersync_tests::optimizers::list_optimizers;

use crate::{
    DIM, assert_error, create_spec, declare_tables, list_checkpoint_files, read_states, run_steps, save_trained_job,
};

#[test]
fn restart_on_any_number_of_servers_is_bit_identical() -> Result<()> {
    // After 700 steps some rows have been idle for longer than the optimizer's horizon.
    for (optimizer, saved_steps) in
        list_optimizers().into_iter().flat_map(|optimizer| [(optimizer, 50), (optimizer, 700)])
    {
        let (directory, job) = (tempfile::tempdir().unwrap(), Job::builder().servers(3).local()?);
        let tables = declare_tables(&job, optimizer)?;
        run_steps(&job, &tables, 0..saved_steps)?;
        job.save(&directory, b"position")?;

        let reference_job = Job::local()?;
        let expected = declare_tables(&reference_job, optimizer)?;
        run_steps(&reference_job, &expected, 0..2 * saved_steps)?;
        run_steps(&job, &tables, saved_steps..2 * saved_steps)?;
        assert_eq!(read_states(&tables)?, read_states(&expected)?, "saving changed {optimizer:?}");
        for servers in [1, 2, 5] {
            let job = Job::builder().servers(servers).local()?;
            let tables = declare_tables(&job, optimizer)?;
            assert_eq!(job.load(&directory)?, [b"position"]);
            run_steps(&job, &tables, saved_steps..2 * saved_steps)?;
            assert_eq!(
                read_states(&tables)?,
                read_states(&expected)?,
                "{optimizer:?} on {servers} servers after {saved_steps} steps"
            );
        }
    }
    Ok(())
}

#[test]
fn load_discards_later_rows_steps_and_staged_gradients() -> Result<()> {
    for optimizer in list_optimizers() {
        let (directory, job, tables) = save_trained_job(optimizer)?;
        run_steps(&job, &tables, 50..400)?;
        let expected = read_states(&tables)?;
        tables[0].push(&[210], &[1.0; DIM])?;
        job.load(&directory)?;
        run_steps(&job, &tables, 50..400)?;
        assert_eq!(read_states(&tables)?, expected, "{optimizer:?}");
    }
    Ok(())
}

#[test]
fn push_after_a_load_does_not_reuse_the_slots_of_an_earlier_pull() -> Result<()> {
    let (directory, job, tables) = save_trained_job(Adagrad::default())?;
    let (ids, mut results) = (Vec::from_iter(0..100), Vec::new());
    for pulls_first in [true, false] {
        tables[0].pull(&ids[usize::from(!pulls_first)..], &mut vec![0.0; (100 - usize::from(!pulls_first)) * DIM])?;
        job.load(&directory)?;
        tables[0].push(&ids, &Vec::from_iter((0..100 * DIM).map(|index| index as f32)))?;
        job.step()?;
        results.push(read_states(&tables)?);
    }
    assert_eq!(results[0], results[1]);
    Ok(())
}

#[test]
fn load_restores_missing_tables_optimizers_and_initial_values() -> Result<()> {
    let (directory, first_job, expected) = save_trained_job(Adam { weight_decay: 0.1, ..Adam::default() })?;
    let job = Job::local()?;
    let hashed = job.table("hashed", TableSpec::hashed(DIM).init(Init::Constant(3.0)).seed(1))?;
    job.load(&directory)?;
    let tables = [hashed, job.open_table("ranged")?];
    assert_eq!(tables[0].spec()?, expected[0].spec()?);
    run_steps(&job, &tables, 50..60).and(run_steps(&first_job, &expected, 50..60))?;
    assert_eq!(read_states(&tables)?, read_states(&expected)?);
    Ok(())
}

#[test]
fn load_matching_resumes_shared_tables_and_never_prunes_skipped_ones() -> Result<()> {
    let (directory, first_job, expected) = save_trained_job(Adam::default())?;
    let (expected_states, ranged_digest) = (read_states(&expected)?, expected[1].digest()?);
    first_job.finish()?;
    let first_path = embersync::Checkpoint::list(&directory)?.remove(0);
    let spec = create_spec(Adam::default());
    for (ranged_rows, keeps_checkpoint) in [(None, true), (Some(300), true), (Some(220), false)] {
        let job = Job::local()?;
        let (hashed, added) = (job.table("hashed", spec)?, job.table("added", spec)?);
        let ranged =
            ranged_rows.map(|rows| job.table("ranged", TableSpec { keys: TableSpec::ranged(rows, DIM).keys, ..spec }));
        added.assign(&[1], &[1.0; DIM])?;
        assert_eq!(job.load_matching(&first_path)?, [b"rank data"]);
        assert_eq!((&read_states(&[hashed])?[0], added.len()?), (&expected_states[0], 1));
        assert_eq!(job.tables()?.len(), 2 + usize::from(ranged.is_some()));
        if let Some(ranged) = ranged.transpose()? {
            assert_eq!((ranged.digest()?, ranged.steps()?), (ranged_digest, if keeps_checkpoint { 0 } else { 50 }));
        }
        (0..2).try_for_each(|_| job.save(&directory, &[])).and(job.finish())?;
        assert_eq!(first_path.exists(), keeps_checkpoint);
    }
    Ok(())
}

#[test]
fn snapshot_restores_into_a_table_with_another_name_and_seed() -> Result<()> {
    for optimizer in list_optimizers() {
        let (_directory, job, [table, _]) = save_trained_job(optimizer)?;
        let (snapshot, other_job) = (job.snapshot(&table)?, Job::builder().servers(2).local()?);
        let copy = other_job.table("copy", create_spec(optimizer).seed(1))?;
        copy.assign(&[215], &[1.0; DIM])?;
        let ([table, copy], mut altered) = ([[table], [copy]], snapshot.clone());
        altered[snapshot.len() / 2] ^= 1;
        assert_error(other_job.restore(&copy[0], &altered), ErrorKind::Corrupt, "checksum");
        assert_eq!(copy[0].len()?, 1);
        other_job.restore(&copy[0], &snapshot)?;
        run_steps(&job, &table, 50..60).and(run_steps(&other_job, &copy, 50..60))?;
        assert_eq!(read_states(&copy)?, read_states(&table)?, "{optimizer:?}");
    }
    Ok(())
}

struct StepSumOptimizer;

impl CustomOptimizer for StepSumOptimizer {
    fn code(&self) -> u32 {
        7
    }

    fn state_len(&self, _: usize) -> usize {
        3
    }

    fn update(&self, step: u64, lr: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        state[2] += step as f32;
        weights.iter_mut().zip(gradient).for_each(|(weight, gradient)| *weight -= lr * gradient / state[2]);
    }
}

#[test]
fn custom_optimizer_keeps_its_state_and_is_not_needed_for_serving() -> Result<()> {
    let (directory, builder) = (tempfile::tempdir().unwrap(), Job::builder().custom_optimizers(&[&StepSumOptimizer]));
    let (first_job, second_job) = (builder.clone().local()?, builder.local()?);
    let (expected, tables) =
        (declare_tables(&first_job, Optimizer::Custom(7))?, declare_tables(&second_job, Optimizer::Custom(7))?);
    run_steps(&first_job, &expected, 0..20).and(first_job.save(&directory, &[]))?;
    assert_eq!(embersync::Checkpoint::open(&directory)?.tables()[0].digest()?, expected[0].digest()?);
    second_job.load(&directory)?;
    run_steps(&first_job, &expected, 20..30).and(run_steps(&second_job, &tables, 20..30))?;
    assert_eq!(read_states(&tables)?, read_states(&expected)?);
    assert_error(Job::local()?.load(&directory), ErrorKind::Invalid, "no custom optimizer 7");
    Ok(())
}

#[test]
fn large_table_is_synced_in_pieces_and_an_empty_one_has_no_part() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::builder().servers(2).local()?);
    let spec = TableSpec::hashed(1000).init(Init::Uniform { low: 0.0, high: 1.0 });
    let (table, mut rows) = (job.table("large", spec)?, vec![0.0; 1000 * 1000]);
    job.table("empty", spec)?;
    for ids in Vec::from_iter(0..18_000).chunks(1000) {
        table.pull(ids, &mut rows).and_then(|()| table.assign(ids, &rows))?;
    }
    job.save(&directory, &[])?;
    let sizes = list_checkpoint_files(&directory).into_iter().map(|file| file.metadata().unwrap().len() >> 20);
    assert_eq!(Vec::from_iter(sizes), [0, 0, 69]);
    let other_job = Job::local()?;
    other_job.load(&directory)?;
    assert_eq!((other_job.open_table("large")?.digest()?, other_job.open_table("empty")?.len()?), (table.digest()?, 0));
    Ok(())
}
