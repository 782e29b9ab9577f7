//! Several workers, in each mode.

use std::thread;
use std::time::Duration;

use embersync::{ErrorKind, Job, JobBuilder, Mode, Result, Sgd, Table, TableSpec, Timeouts, error};

use crate::calls::assert_error;
use crate::pull_weights;

/// Declares a table in which each pushed gradient of -1 adds 1 to its row.
fn declare_counters(job: &Job) -> Table {
    job.table("t", TableSpec::ranged(8, 1).optimizer(Sgd::default(), job.workers() as f32)).unwrap()
}

fn increment_counter(job: &Job, table: &Table) -> Result<()> {
    table.push(&[job.rank() as u64], &[-1.0])?;
    job.step()
}

fn start_two_workers(builder: JobBuilder) -> [(Job, Table); 2] {
    let mut jobs = builder.workers(2).servers(2).local_workers().unwrap().into_iter();
    [(); 2].map(|()| jobs.next().map(|job| (declare_counters(&job), job)).map(|(table, job)| (job, table)).unwrap())
}

fn configure_short_timeout() -> JobBuilder {
    Job::builder().timeouts(Timeouts { fail: Duration::from_millis(50), ..Timeouts::DEFAULT })
}

#[test]
fn a_synchronous_pull_sees_exactly_its_own_steps_while_workers_leave() {
    let step_counts = [0, 7, 10, 3];
    let run_worker = |job: &Job| {
        let table = declare_counters(job);
        for step in 1..=step_counts[job.rank()] {
            increment_counter(job, &table)?;
            assert_eq!(pull_weights(&table, &[0, 1, 2, 3]), step_counts.map(|last| step.min(last) as f32));
        }
        Result::<()>::Ok(())
    };
    Job::builder().workers(4).servers(3).run(run_worker).unwrap();
}

#[test]
fn a_stale_pull_waits_only_past_its_bound() {
    let [(fast, table), (slow, slow_table)] = start_two_workers(configure_short_timeout().mode(Mode::Stale(2)));
    (0..3).for_each(|_| increment_counter(&fast, &table).unwrap());
    increment_counter(&slow, &slow_table).unwrap();
    assert_eq!((pull_weights(&table, &[0, 1]), table.steps().unwrap()), (vec![3.0, 1.0], 4));
    increment_counter(&fast, &table).unwrap();
    assert_error(table.pull(&[0], &mut [0.0]), ErrorKind::TimedOut, "for worker 1");
}

#[test]
fn an_asynchronous_worker_never_waits_and_has_its_own_learning_rate() {
    let [(fast, table), (other, other_table)] = start_two_workers(configure_short_timeout().mode(Mode::Asynchronous));
    (0..50).for_each(|_| increment_counter(&fast, &table).unwrap());
    other_table.set_lr(6.0).unwrap();
    increment_counter(&other, &other_table).unwrap();
    assert_eq!(pull_weights(&table, &[0, 1]), [50.0, 3.0]);
    fast.finish().and(other.finish()).unwrap();
}

#[test]
fn mismatched_calls_fail_the_job_and_name_the_workers() {
    let [(first, table), (second, other)] = start_two_workers(Job::builder());
    other.set_lr(0.5).unwrap();
    increment_counter(&first, &table).and(increment_counter(&second, &other)).unwrap();
    assert_error(first.finish(), ErrorKind::Mismatch, "workers 0 and 1 have different learning rates");
    assert_error(second.finish(), ErrorKind::Mismatch, "learning rates");

    let [(first, table), (_second, other)] = start_two_workers(Job::builder());
    increment_counter(&first, &table).unwrap();
    assert_error(other.assign(&[], &[]), ErrorKind::Mismatch, "worker 0 called step where worker 1 called assign");
}

#[test]
fn an_assignment_does_not_depend_on_arrival_order() {
    let run_worker = |job: &Job| {
        let (table, rank) = (declare_counters(job), job.rank());
        thread::sleep(Duration::from_millis(10 * (2 - rank as u64)));
        table.assign(&[0, 1, 2, 3][rank..4 - rank], &[rank as f32 + 1.0; 4][..4 - 2 * rank])?;
        Result::<_>::Ok(pull_weights(&table, &[0, 1, 2, 3]))
    };
    assert_eq!(Job::builder().workers(3).servers(2).run(run_worker).unwrap(), [[1.0, 2.0, 2.0, 1.0]; 3]);
}

#[test]
fn a_worker_that_exits_without_finishing_fails_the_others() {
    let [(first, table), (second, _)] = start_two_workers(Job::builder());
    increment_counter(&first, &table).unwrap();
    let blocked_thread = thread::spawn(move || first.finish());
    drop(second);
    assert_error(blocked_thread.join().unwrap(), ErrorKind::PeerLost, "worker 1 dropped its job");

    let [(first, table), (second, _)] = start_two_workers(Job::builder());
    let panicking_thread = thread::spawn(move || assert_eq!(second.rank(), 0, "intentional panic"));
    assert!(panicking_thread.join().is_err());
    assert_error(increment_counter(&first, &table), ErrorKind::PeerLost, "worker 1 panicked");

    let run_worker = |job: &Job| -> Result<()> {
        let table = job.table("t", TableSpec::hashed(1).optimizer(Sgd::default(), 1.0))?;
        (0..).try_for_each(|step| {
            if (job.rank(), step) == (2, 5) { Err(error!(Io, "no disk")) } else { increment_counter(job, &table) }
        })
    };
    assert_eq!(Job::builder().workers(3).run(run_worker), Err(error!(Io, "no disk")));
}

#[test]
fn an_interruption_ends_a_wait() {
    let [(first, table), _second] = start_two_workers(Job::builder().interrupt(|| Err(error!(Interrupted, "stop"))));
    increment_counter(&first, &table).unwrap();
    assert_error(table.pull(&[0], &mut [0.0]), ErrorKind::Interrupted, "stop");
}
