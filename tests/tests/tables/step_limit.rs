//! A worker that finishes provisionally.

use embersync::{ErrorKind, Job, Mode, Result, Sgd, TableSpec};

/// Runs `step_counts[rank]` steps on each worker. Only rank 1 finishes provisionally.
fn run_job(mode: Mode, step_counts: [usize; 2]) -> Result<Vec<()>> {
    Job::builder().workers(2).servers(2).mode(mode).run(|job| {
        let table = job.table("t", TableSpec::hashed(1).optimizer(Sgd::default(), 1.0))?;
        for _ in 0..step_counts[job.rank()] {
            table.push(&[0], &[1.0])?;
            job.step()?;
        }
        if job.rank() == 1 { job.finish_provisionally().and_then(|()| job.finish_provisionally()) } else { Ok(()) }
    })
}

#[test]
fn the_job_fails_only_if_another_worker_commits_more_steps() {
    for mode in [Mode::Synchronous, Mode::Stale(1), Mode::Asynchronous] {
        run_job(mode, [3, 3]).unwrap();
        run_job(mode, [2, 3]).unwrap();
        let cause = run_job(mode, [4, 3]).unwrap_err();
        assert_eq!(cause.kind(), ErrorKind::PeerLost);
        assert!(cause.message().contains("worker 1 exited after 3 steps without calling finish"), "{cause}");
    }
}

#[test]
fn steps_that_were_committed_earlier_count() -> Result<()> {
    let jobs = Job::builder().workers(2).mode(Mode::Asynchronous).local_workers()?;
    jobs[0].step()?;
    jobs[0].finish()?;
    assert!(jobs[1].finish_provisionally().unwrap_err().message().contains("worker 0 stepped again"));
    Ok(())
}
