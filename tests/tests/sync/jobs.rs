//! Tests of collectives between the workers of a job.

use std::cell::Cell;
use std::thread;
use std::time::Instant;

use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::net::{Secret, Transport};
use embersync::{ErrorKind, Job, JobBuilder, Mode, Reduce, Result, Sgd, Table, TableSpec, Timeouts, error};

use crate::reference::check_all_collectives;
use crate::{LONG_TIMEOUT, SHORT_DELAY};

pub(crate) type WorkerFn<'a> = &'a (dyn Fn(&Job) -> Result<()> + Sync);

/// Runs `worker_fn` as each worker of a job, in each kind of deployment, and returns the result of each job.
fn run_in_all_deployments(workers: usize, builder: JobBuilder, worker_fn: WorkerFn<'_>) -> Vec<Result<()>> {
    let mut results = vec![builder.clone().workers(workers).servers(2).run(worker_fn).map(drop)];
    // With one server, the workers without a shard reach it only through links.
    for (transport, servers) in [(Transport::Shm, workers), (Transport::Tcp, 1)] {
        let mut config = Cluster::default();
        (config.size, config.secret) =
            (Size { workers: workers as u32, servers: servers as u32 }, Secret::generate().ok());
        config.links.transport = transport;
        let scheduler = Scheduler::bind(&config).unwrap();
        thread::scope(|scope| {
            let spawn_worker = |rank| {
                let mut cluster = scheduler.cluster();
                (cluster.rank, cluster.hosts_shard) = (Some(rank as u32), rank < servers);
                let builder = builder.clone().cluster(cluster);
                scope.spawn(move || builder.run_role(worker_fn).map(drop))
            };
            let threads: Vec<_> = (0..workers).map(spawn_worker).collect();
            results.push(threads.into_iter().try_for_each(|thread| thread.join().unwrap()));
        });
    }
    results
}

pub(crate) fn create_builder() -> JobBuilder {
    Job::builder().timeouts(Timeouts { fail: LONG_TIMEOUT, ..Timeouts::DEFAULT })
}

#[track_caller]
pub(crate) fn assert_succeeds(workers: usize, builder: JobBuilder, worker_fn: WorkerFn<'_>) {
    run_in_all_deployments(workers, builder, worker_fn).into_iter().for_each(Result::unwrap);
}

#[track_caller]
fn assert_fails_with(expected_text: &str, builder: JobBuilder, worker_fn: WorkerFn<'_>) {
    let start = Instant::now();
    for result in run_in_all_deployments(2, builder, worker_fn) {
        let cause = result.unwrap_err();
        assert!(cause.message().contains(expected_text), "{cause}");
    }
    assert!(start.elapsed() < LONG_TIMEOUT, "the job must fail before its timeout");
}

fn declare_table(job: &Job) -> Result<Table> {
    job.table("t", TableSpec::hashed(1).optimizer(Sgd::default(), 1.0))
}

fn pull_rows(table: &Table) -> Result<()> {
    table.pull(&[1, 2, 3, 4, 5, 6], &mut [0.0; 6])
}

#[test]
fn collectives_reduce_in_rank_order() {
    for workers in [1, 2, 3] {
        assert_succeeds(workers, create_builder(), &|job| {
            let (mut sum, mut last) = ([1.0f64], [job.rank()]);
            job.all_reduce(&mut sum, Reduce::Sum)?;
            job.broadcast(&mut last, workers - 1)?;
            assert_eq!((sum, last), ([workers as f64], [workers - 1]));
            check_all_collectives(&mut job.group("g")?)
        });
    }
}

#[test]
fn threads_use_different_keys_concurrently_and_repeatedly() {
    assert_succeeds(2, create_builder(), &|job| {
        let run_barriers = |key| (0..5).try_for_each(|_| job.group(key)?.barrier());
        thread::scope(|scope| {
            let threads = ["a", "b"].map(|key| scope.spawn(move || run_barriers(key)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        let _registered_group = job.group("a")?;
        assert_eq!(job.group("a").err().unwrap().kind(), ErrorKind::Invalid);
        Ok(())
    });
}

#[test]
fn deadlock_between_barrier_and_step_is_reported_before_the_timeout() {
    let cause = "deadlock: worker 0 waits at a barrier for worker 1, which waits for its step";
    for (mode, delayed_rank, earlier_barriers) in
        [(Mode::Synchronous, 0, 0), (Mode::Synchronous, 1, 2), (Mode::Stale(0), 0, 1)]
    {
        assert_fails_with(cause, create_builder().mode(mode), &|job| {
            let table = declare_table(job)?;
            (0..earlier_barriers).try_for_each(|_| job.barrier())?;
            thread::sleep(SHORT_DELAY * u32::from(job.rank() == delayed_rank));
            if job.rank() == 0 { job.barrier() } else { job.step().and_then(|()| pull_rows(&table)) }
        });
    }
}

#[test]
fn workers_can_order_step_and_barrier_differently() {
    assert_succeeds(2, create_builder(), &|job| {
        let table = declare_table(job)?;
        for round in 0..8 {
            let sleep_if_selected = |bit: usize| thread::sleep(SHORT_DELAY * u32::from(round >> bit & 1 == job.rank()));
            let commits_first = round >> 2 == job.rank();
            commits_first.then(|| job.step()).transpose()?;
            sleep_if_selected(0);
            job.barrier()?;
            sleep_if_selected(1);
            (!commits_first).then(|| job.step()).transpose()?;
            pull_rows(&table)?;
        }
        Ok(())
    });
}

#[test]
fn step_buffered_in_a_link_is_not_a_deadlock() {
    let results = run_in_all_deployments(2, create_builder(), &|job| {
        let table = declare_table(job)?;
        let commit_two_steps = || job.step().and_then(|()| job.step());
        if job.rank() == 1 {
            commit_two_steps()?;
            thread::sleep(SHORT_DELAY * 4);
        }
        job.barrier()?;
        (job.rank() == 0).then(commit_two_steps).transpose()?;
        pull_rows(&table)
    });
    // An in-process server blocks the second `step` call, whereas a link buffers its frames and the call returns.
    let kinds: Vec<_> = results.into_iter().map(|result| result.map_err(|cause| cause.kind())).collect();
    assert_eq!(kinds, [Err(ErrorKind::Mismatch), Err(ErrorKind::Mismatch), Ok(())]);
}

#[test]
fn barrier_fails_when_a_worker_finishes_leaves_or_fails() {
    let run_barrier_except_on_rank_1 = |job: &Job| if job.rank() == 1 { Ok(()) } else { job.group("g")?.barrier() };
    assert_fails_with(
        "worker 1 finished while worker 0 waits for it at a barrier",
        create_builder(),
        &run_barrier_except_on_rank_1,
    );
    assert_fails_with("group 'g': rank 1 left", create_builder(), &|job| {
        let mut group = job.group("g")?;
        group.barrier()?;
        if job.rank() == 0 {
            return group.barrier();
        }
        drop(group);
        job.barrier()
    });
    assert_fails_with("the disk is full", create_builder(), &|job| {
        let mut group = job.group("g")?;
        group.barrier()?;
        if job.rank() == 0 { group.barrier() } else { Err(error!(Io, "the disk is full")) }
    });
}

#[test]
fn barrier_fails_on_job_timeout_or_interrupt() {
    let wait_in_different_groups = |job: &Job| job.group(["a", "b"][job.rank()])?.barrier();
    let short_timeout_builder = Job::builder().timeouts(Timeouts { fail: SHORT_DELAY * 50, ..Timeouts::DEFAULT });
    assert_fails_with(" s for rank ", short_timeout_builder, &wait_in_different_groups);
    thread_local!(static HAS_JOINED: Cell<bool> = const { Cell::new(false) });
    let check_interrupt = || if HAS_JOINED.get() { Err(error!(Interrupted, "stop")) } else { Ok(()) };
    assert_fails_with("stop", create_builder().interrupt(check_interrupt), &|job| {
        HAS_JOINED.set(job.rank() == 1);
        wait_in_different_groups(job)
    });
}

#[test]
fn collectives_fail_after_finish() {
    let job = Job::local().unwrap();
    let mut group = job.group("g").unwrap();
    job.finish().unwrap();
    assert_eq!([group.barrier(), job.barrier()].map(|result| result.unwrap_err().kind()), [ErrorKind::Closed; 2]);
}
