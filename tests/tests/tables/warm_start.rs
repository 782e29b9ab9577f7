//! FTRL must continue from pretrained weights, however they were loaded.

use embersync::{Checkpoint, Ftrl, Job, Result, Sgd, Table, TableSpec};

use crate::{pull_weights, to_bits};

const DIM: usize = 3;
const IDS: [u64; 2] = [4, 9];
const WEIGHTS: [f32; 6] = [0.7, -0.25, 0.0, 0.0, 3.0, -1e-3];
const SETTINGS: [Ftrl; 4] = [
    Ftrl::DEFAULT,
    Ftrl { l1: 0.05, l2: 0.1, ..Ftrl::DEFAULT },
    Ftrl { lr_power: -0.3, ..Ftrl::DEFAULT },
    Ftrl { initial_accumulator: 0.0, l1: 0.001, ..Ftrl::DEFAULT },
];

#[track_caller]
fn assert_zero_gradient_keeps_weights(job: &Job, table: &Table) {
    assert_eq!(pull_weights(table, &IDS), WEIGHTS);
    for _ in 0..2 {
        table.push(&IDS, &[0.0; 2 * DIM]).unwrap();
        job.step().unwrap();
        for (actual, expected) in pull_weights(table, &IDS).into_iter().zip(WEIGHTS) {
            assert!((actual - expected).abs() <= 1e-4, "{actual} != {expected} for {:?}", table.spec());
        }
    }
}

#[test]
fn a_zero_gradient_keeps_loaded_weights() -> Result<()> {
    let (directory, source_job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let (checkpoint, export) = (directory.path().join("run"), directory.path().join("model.safetensors"));
    let source = source_job.table("items", TableSpec::hashed(DIM).optimizer(Sgd::default(), 0.1))?;
    source.assign(&IDS, &WEIGHTS)?;
    source_job.save(&checkpoint, &[])?;
    Checkpoint::open(&checkpoint)?.export(&export)?;
    let snapshot = source_job.snapshot(&source)?;
    type Loader<'a> = &'a dyn Fn(&Job, &Table) -> Result<()>;
    let loaders: [Loader<'_>; 4] = [
        &|job, _| job.load_weights(&checkpoint),
        &|job, _| job.import(&export),
        &|job, table| job.restore_weights(table, &snapshot),
        &|_, table| table.assign_pretrained(&IDS, &WEIGHTS),
    ];
    for (load, ftrl) in loaders.iter().flat_map(|load| SETTINGS.map(|ftrl| (load, ftrl))) {
        for is_attached_first in [true, false] {
            let job = Job::builder().servers(2).local()?;
            let table = job.table("items", TableSpec::hashed(DIM))?;
            if is_attached_first {
                table.set_optimizer(ftrl, 0.0)?;
            }
            load(&job, &table)?;
            // The learning rate of the first update is not known during the load.
            table.set_optimizer(ftrl, 0.05)?;
            assert_zero_gradient_keeps_weights(&job, &table);
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_preserves_a_warm_start_that_has_had_no_update() -> Result<()> {
    for optimizer in [Some(Ftrl::DEFAULT.into()), None] {
        let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
        job.table("items", TableSpec { optimizer, ..TableSpec::hashed(DIM) })?.assign_pretrained(&IDS, &WEIGHTS)?;
        job.save(&directory, &[])?;
        let resumed = Job::builder().servers(3).local()?;
        resumed.load(&directory)?;
        let table = resumed.open_table("items")?;
        table.set_optimizer(Ftrl::DEFAULT, 0.1)?;
        assert_zero_gradient_keeps_weights(&resumed, &table);
    }
    Ok(())
}

#[test]
fn the_first_update_is_an_adagrad_step_from_the_pretrained_weight() -> Result<()> {
    let job = Job::local()?;
    let table = job.table("items", TableSpec::hashed(1).optimizer(Ftrl::DEFAULT, 0.1))?;
    table.assign_pretrained(&[1], &[0.7])?;
    table.push(&[1], &[0.5])?;
    job.step()?;
    let expected = 0.7 - 0.1 * 0.5 / (0.1f32 + 0.25).sqrt();
    assert!((pull_weights(&table, &[1])[0] - expected).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_warm_start_does_not_depend_on_the_server_count() -> Result<()> {
    let train_on_servers = |server_count| -> Result<_> {
        let job = Job::builder().servers(server_count).local()?;
        let table = job.table("items", TableSpec::ranged(2, 1))?;
        table.assign_pretrained(&[0], &[0.7])?;
        table.assign(&[1], &[0.7])?;
        table.set_optimizer(Ftrl::DEFAULT, 0.1)?;
        table.push(&[0, 1], &[0.5; 2])?;
        job.step()?;
        Ok(to_bits(&pull_weights(&table, &[0, 1])))
    };
    assert_eq!(train_on_servers(1)?, train_on_servers(2)?);
    Ok(())
}
