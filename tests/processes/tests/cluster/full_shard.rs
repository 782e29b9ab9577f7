//! A job in which one of two server processes runs out of memory.

use std::path::Path;
use std::thread;

use embersync::cluster::Cluster;
use embersync::net::Secret;
use embersync::{Adam, Init, Job, Result, Table, TableSpec};

use crate::process::{SECRET, TestEnvironment};

const WORKERS: usize = 2;
const DIM: usize = 32;
const BATCH_IDS: u64 = 200;

fn declare_table(job: &Job) -> Result<Table> {
    job.table(
        "items",
        TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 0.1 }).optimizer(Adam::default(), 0.01),
    )
}

/// Trains on new ids for `step_count` steps.
fn train_steps(job: &Job, table: &Table, step_count: u64) -> Result<()> {
    (0..step_count).try_for_each(|step| {
        let first_id = (step * WORKERS as u64 + job.rank() as u64) * BATCH_IDS;
        let (ids, mut rows) = (Vec::from_iter(first_id..first_id + BATCH_IDS), vec![0.0; BATCH_IDS as usize * DIM]);
        table.pull(&ids, &mut rows)?;
        table.push(&ids, &rows)?;
        job.step()
    })
}

/// The step count, row count and digest of `table`.
fn read_state(table: &Table) -> Result<[u64; 3]> {
    Ok([table.steps()?, table.len()?, table.digest()?])
}

fn train_until_full_and_save(scheduler_address: &str, directory: &Path) -> Result<[u64; 3]> {
    let mut cluster = Cluster::default().with_scheduler(scheduler_address);
    cluster.secret = Some(Secret::new(SECRET)?);
    let job = Job::builder().cluster(cluster).connect()?;
    let table = declare_table(&job)?;
    let cause = train_steps(&job, &table, 200).unwrap_err();
    assert!(cause.message().contains("table items on server 1: out of memory"), "{cause}");
    job.save(directory, b"")?;
    let state = read_state(&table)?;
    job.finish().map(|()| state)
}

#[test]
fn one_full_shard_leaves_a_job_that_saves_its_last_complete_step() -> Result<()> {
    let environment = TestEnvironment::new()
        .with_variable("EMBERSYNC_SECRET", SECRET)
        .with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 60);
    let mut scheduler =
        environment.spawn(&format!("member scheduler --workers {WORKERS} --servers 2 --bind 127.0.0.1:0"));
    let (address, directory) = (scheduler.wait_for_line("scheduler at "), tempfile::tempdir()?);
    let mut servers = ["--rank 0", "--rank 1 --max-memory 1000000"]
        .map(|flags| environment.spawn(&format!("member serve --scheduler {address} {flags}")));
    let states = thread::scope(|scope| {
        let workers = [(); WORKERS].map(|()| scope.spawn(|| train_until_full_and_save(&address, directory.path())));
        workers.map(|worker| worker.join().unwrap())
    });
    servers.iter_mut().chain([&mut scheduler]).for_each(|process| drop(process.expect_success()));

    let step_count = states[0].clone()?[0];
    assert!(step_count > 2, "{states:?}");
    let expected = Job::builder().workers(WORKERS).run(|job| {
        let table = declare_table(job)?;
        train_steps(job, &table, step_count).and_then(|()| read_state(&table))
    })?[0];
    assert_eq!(states, [Ok(expected), Ok(expected)]);
    let job = Job::local()?;
    job.load(directory.path())?;
    assert_eq!(read_state(&job.open_table("items")?)?, expected);
    job.finish()
}
