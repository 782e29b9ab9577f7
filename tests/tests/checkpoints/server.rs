//! A server that serves a checkpoint to readers.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use embersync::cluster::{CheckpointServer, Cluster, Role, ServingSettings};
use embersync::net::{Secret, Transport};
use embersync::{Adam, ErrorKind, Job, Result, TableSpec};

use crate::frozen::save_constant_rows;
use crate::{
    DIM, assert_error, create_spec, list_checkpoint_files, list_probe_ids, pull_weight_bits, run_steps,
    save_trained_job,
};

/// The server's frames are so small that each call takes many requests and replies.
fn create_cluster(transport: Transport) -> Result<Cluster> {
    let mut cluster = Cluster::default();
    (cluster.secret, cluster.links.transport, cluster.links.max_frame) = (Some(Secret::generate()?), transport, 512);
    Ok(cluster)
}

fn connect_reader(server: &CheckpointServer) -> Result<Job> {
    Job::builder().cluster(server.cluster()).connect_reader()
}

#[test]
fn readers_get_what_the_training_job_would_have_pulled() -> Result<()> {
    let (directory, job, tables) = save_trained_job(Adam { weight_decay: 0.1, ..Adam::default() })?;
    for transport in [Transport::Tcp, Transport::Shm] {
        let server =
            CheckpointServer::bind(&directory, &create_cluster(transport)?, ServingSettings::default().threads(2))?;
        let readers = [connect_reader(&server)?, connect_reader(&server)?, connect_reader(&server)?];
        for (reader, table) in readers.iter().zip(tables.iter().cycle()) {
            let (served, ids) = (reader.table(table.name(), table.spec()?)?, list_probe_ids(table.spec()?));
            assert_eq!(pull_weight_bits(&served)?, pull_weight_bits(table)?);
            assert_eq!(served.contains(&ids)?, table.contains(&ids)?);
            assert_eq!(
                (served.len()?, served.steps()?, served.digest()?),
                (table.len()?, table.steps()?, table.digest()?)
            );
            let mut row = [1.0; DIM];
            served.pull_or_zero(&[219], &mut row)?;
            assert_eq!(row, [0.0; DIM]);
            assert_error(reader.snapshot(&served), ErrorKind::Denied, "only the ids and weights");
        }
        assert_error(readers[0].open_table("other"), ErrorKind::Invalid, "the checkpoint has no table other");
        assert_error(
            readers[0].table("hashed", create_spec(Adam::default()).seed(1)),
            ErrorKind::Mismatch,
            "another seed",
        );
        let mut worker_cluster = server.cluster();
        worker_cluster.role = Role::Worker;
        let worker = Job::builder().cluster(worker_cluster).connect();
        let error = worker.and_then(|worker| worker.open_table("hashed")).unwrap_err();
        assert!(error.message().contains("connect as a reader"), "{error}");

        let status = server.cluster().status()?.servers.remove(0).1?;
        assert_eq!((status.steps, status.tables[1].rows), (tables[1].steps()?, tables[1].len()?));
        assert!(status.rows_pulled > 600 && server.monitor().read().unwrap().rows_pulled == status.rows_pulled);

        // A server that does not follow the directory keeps its current save.
        let (served, saved_steps) = (readers[1].open_table("ranged")?, tables[1].steps()?);
        run_steps(&job, &tables, 50..51).and(job.save(&directory, &[]))?;
        thread::sleep(Duration::from_millis(250));
        assert_eq!(served.steps()?, saved_steps);
        readers[0].finish()?;
        drop(server);
        assert!(served.steps().unwrap_err().message().contains("the checkpoint server has stopped"));
    }
    job.finish()
}

#[test]
fn a_follower_serves_each_save_within_a_second_and_never_mixes_two() -> Result<()> {
    const ROW_COUNT: u64 = 1000;
    let (directory, job) = (tempfile::tempdir()?, Job::local()?);
    let tables = [&job.table("users", TableSpec::hashed(1))?, &job.table("items", TableSpec::ranged(ROW_COUNT, 1))?];
    save_constant_rows(&job, &tables, ROW_COUNT, 0.0, directory.path())?;
    let settings = ServingSettings::default().follow(true);
    let server = CheckpointServer::bind(&directory, &create_cluster(Transport::Tcp)?, settings)?;
    let (reader, is_done) = (connect_reader(&server)?, AtomicBool::new(false));
    let read_until_done = |scans: bool| -> Result<()> {
        let (reader, ids) = (connect_reader(&server)?, Vec::from_iter(0..ROW_COUNT));
        let (users, items) = (reader.open_table("users")?, reader.open_table("items")?);
        while !is_done.load(Relaxed) {
            let mut rows = Vec::new();
            if scans {
                users.scan(|_, weights| rows.extend(weights))?;
            } else {
                rows.resize(2 * ids.len(), f32::NAN);
                let (user_rows, item_rows) = rows.split_at_mut(ids.len());
                reader.pull(&mut [users.rows(&ids, user_rows), items.rows(&ids, item_rows)])?;
            }
            assert!(rows.len() >= ids.len() && rows.iter().all(|&value| value == rows[0]), "two saves were mixed");
        }
        reader.finish()
    };
    let (users, mut row) = (reader.open_table("users")?, [0.0]);
    thread::scope(|scope| {
        let threads = [false, true].map(|scans| scope.spawn(move || read_until_done(scans)));
        let result = (1..=8).try_for_each(|save_count| {
            save_constant_rows(&job, &tables, ROW_COUNT, save_count as f32, directory.path())?;
            let start = Instant::now();
            while row != [save_count as f32] {
                embersync::ensure!(
                    start.elapsed() < Duration::from_secs(1),
                    TimedOut,
                    "save {save_count} is not served"
                );
                thread::sleep(Duration::from_millis(5));
                users.pull(&[7], &mut row)?;
            }
            Ok(())
        });
        is_done.store(true, Relaxed);
        threads.into_iter().try_for_each(|thread| thread.join().unwrap()).and(result)
    })?;

    // A checkpoint that cannot be opened is skipped.
    let invalid_checkpoint = directory.path().join("embersync-00000100");
    fs::create_dir(&invalid_checkpoint)?;
    thread::sleep(Duration::from_millis(250));
    users.pull(&[7], &mut row)?;
    assert_eq!(row, [8.0]);
    fs::remove_dir(invalid_checkpoint)?;

    job.drop_table("users").and_then(|()| job.save(&directory, &[]))?;
    let start = Instant::now();
    while users.pull(&[7], &mut row).is_ok() && start.elapsed() < Duration::from_secs(10) {
        thread::sleep(Duration::from_millis(5));
    }
    assert_error(users.pull(&[7], &mut row), ErrorKind::Closed, "table users was dropped");
    job.finish()
}

#[test]
fn a_damaged_block_fails_only_the_pulls_that_read_it() -> Result<()> {
    let (directory, job) = (tempfile::tempdir()?, Job::local()?);
    save_constant_rows(&job, &[&job.table("items", TableSpec::ranged(2000, 8))?], 2000, 1.0, directory.path())?;
    let part = list_checkpoint_files(&directory).into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&part)?;
    let offset = bytes.len() - 20_000;
    bytes[offset] ^= 1;
    fs::write(&part, bytes)?;
    let server = CheckpointServer::bind(&directory, &create_cluster(Transport::Tcp)?, ServingSettings::default())?;
    let reader = connect_reader(&server)?;
    let (items, mut row) = (reader.open_table("items")?, [0.0; 8]);
    let result = items.pull(&Vec::from_iter(0..2000), &mut vec![0.0; 2000 * 8]);
    assert_error(result, ErrorKind::Corrupt, part.file_name().unwrap().to_str().unwrap());
    items.pull(&[0], &mut row)?;
    assert_eq!(row, [1.0; 8]);
    reader.finish().and(job.finish())
}
