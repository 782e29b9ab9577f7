//! Tests that cache failures are reported, and that incomplete tables cannot be read.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use embersync::cache::CacheSettings;
use embersync::channel::Channel;
use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::{ErrorKind, Job, Result, Timeouts, error};

use crate::{Deployment, TIMEOUT, assert_error, create_adam_spec, run_job_members, train_step};

#[test]
fn oversized_step_reports_the_required_capacity() {
    let (workers, _) = run_job_members(Deployment::Threads, 2, |job| {
        let table = job.table(
            "t",
            embersync::TableSpec { keys: embersync::TableSpec::ranged(99, 1).keys, ..create_adam_spec(1) },
        )?;
        job.cache(&[&table], CacheSettings::new(4))?;
        train_step(job, &table, [&[0, 2, 4, 6], &[6, 8, 10, 12]][job.rank()])
    });
    workers.into_iter().for_each(|result| assert_error(result, ErrorKind::Full, "needs a cache of 7 rows"));
}

#[test]
fn owner_failure_marks_the_table_incomplete_on_all_members() {
    for deployment in [Deployment::Threads, Deployment::Links] {
        let caches_started = Barrier::new(3);
        let (workers, servers) = run_job_members(deployment, 3, |job| {
            let table = job.table("t", create_adam_spec(1))?;
            job.cache(&[&table], CacheSettings::new(8))?;
            train_step(job, &table, &[1, 2, 3])?;
            caches_started.wait();
            if job.rank() == 1 {
                return Err(error!(PeerLost, "simulated failure"));
            }
            let result = train_step(job, &table, &[1, 2, 3]).and_then(|()| table.digest());
            assert_error(table.pull(&[1], &mut [0.0]), ErrorKind::PeerLost, "incomplete");
            result.map(drop)
        });
        for result in workers.into_iter().chain(servers) {
            assert_error(
                result,
                ErrorKind::PeerLost,
                "simulated failure; tables that are incomplete without their caches: t",
            );
        }
    }
}

#[test]
fn finished_owner_times_out_only_without_progress_of_other_workers() {
    let timeouts = Timeouts { fail: Duration::from_millis(1500), ..Timeouts::DEFAULT };
    let finish_returned = Barrier::new(2);
    let result = Job::builder().workers(2).timeouts(timeouts).run(|job| {
        let table = job.table("t", create_adam_spec(1))?;
        job.cache(&[&table], CacheSettings::new(8))?;
        for _ in 0..20 * job.rank() {
            thread::sleep(timeouts.fail / 15);
            train_step(job, &table, &[1, 2, 3]).unwrap();
        }
        let result = if job.rank() == 0 { job.finish() } else { Ok(()) };
        finish_returned.wait();
        result
    });
    assert_error(result, ErrorKind::TimedOut, "s for worker 1");
}

#[test]
fn readers_are_rejected_while_a_table_is_leased() -> Result<()> {
    let mut config = Cluster::default();
    config.size = Size { workers: 1, servers: 1 };
    let scheduler = Scheduler::bind(&config)?;
    let create_builder = || Job::builder().cluster(scheduler.cluster());
    let server = create_builder().server()?.spawn()?;
    let (job, reader) = (create_builder().connect()?, create_builder().connect_reader()?);
    let (table, _) = (job.table("t", create_adam_spec(1))?, job.table("uncached", create_adam_spec(1))?);
    let (cached_table, uncached_table) = (reader.open_table("t")?, reader.open_table("uncached")?);

    let cache = job.cache(&[&table], CacheSettings::new(8))?;
    train_step(&job, &table, &[1, 2, 3])?;
    cache.flush()?;
    let pull_result =
        reader.pull(&mut [cached_table.rows(&[1, 2], &mut [0.0; 2]), uncached_table.rows(&[1], &mut [0.0])]);
    assert_error(pull_result, ErrorKind::Denied, "owned by the workers' caches");
    assert_error(cached_table.digest(), ErrorKind::Denied, "owned");
    assert_error(cached_table.len(), ErrorKind::Denied, "owned");
    uncached_table.pull(&[1], &mut [0.0])?;
    cache.finish()?;
    assert_eq!((cached_table.digest()?, cached_table.len()?), (table.digest()?, 3));

    job.cache(&[&table], CacheSettings::new(8))?;
    train_step(&job, &table, &[1, 2, 3])?;
    drop(job);
    assert_error(server.wait(), ErrorKind::PeerLost, "incomplete without their caches: t");
    assert!(cached_table.pull(&[1], &mut [0.0]).is_err());
    Ok(())
}

#[test]
fn loader_or_server_failure_wakes_the_trainer() -> Result<()> {
    let job = Job::local()?;
    let cache = job.cache(&[&job.table("t", create_adam_spec(1))?], CacheSettings::new(8))?;
    let (loader, trainer) = Channel::open("train", 2, 9, || ())?;
    thread::spawn(|| loader.run(|_| Err(error!(TimedOut, "simulated read timeout"))));
    assert_error(
        cache.feed(&trainer, |(), _| Ok(())).begin(TIMEOUT).map(drop),
        ErrorKind::TimedOut,
        "simulated read timeout",
    );
    job.finish()?;

    // Worker 1 hosts a shard, which is lost when that worker exits.
    let mut config = Cluster::default();
    (config.size, config.hosts_shard) = (Size { workers: 2, servers: 2 }, true);
    let (scheduler, caches_started) = (Scheduler::bind(&config)?, Barrier::new(2));
    let run_worker = || {
        let mut cluster = scheduler.cluster();
        cluster.hosts_shard = true;
        let job = Job::builder().cluster(cluster).connect()?;
        let cache = job.cache(&[&job.table("t", create_adam_spec(1))?], CacheSettings::new(8))?;
        caches_started.wait();
        if job.rank() == 0 {
            let (_idle_loader, trainer) = Channel::open("train", 2, 9, || ())?;
            assert_error(
                cache.feed(&trainer, |(), _| Ok(())).begin(TIMEOUT).map(drop),
                ErrorKind::PeerLost,
                "worker 1",
            );
        }
        Ok(())
    };
    thread::scope(|scope| {
        [scope.spawn(run_worker), scope.spawn(run_worker)].into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}
