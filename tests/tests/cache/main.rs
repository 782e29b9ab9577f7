//! Tests of the embedding cache.

mod api;
mod equivalence;
mod failures;
mod polled;
mod random_calls;
mod removal;

use std::fmt::Debug;
use std::thread;
use std::time::Duration;

use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::{Adam, ErrorKind, Init, Job, Result, Table, TableSpec};
use embersync_tests::to_bits;

const TIMEOUT: Duration = Duration::from_secs(60);

/// How the members of a job communicate: through an in-process server, or over links.
#[derive(Clone, Copy, Debug)]
enum Deployment {
    Threads,
    Links,
}

/// Runs `worker_fn` as each worker of a job with two servers. Returns the results of the workers and of the servers.
fn run_job_members<T: Send>(
    deployment: Deployment,
    workers: usize,
    worker_fn: impl Fn(&Job) -> Result<T> + Sync,
) -> (Vec<Result<T>>, Vec<Result<()>>) {
    let run_worker = |job: Job| {
        (job.rank(), worker_fn(&job).and_then(|value| job.finish().map(|()| value)).map_err(|cause| job.fail(cause)))
    };
    let sort_by_rank = |mut results: Vec<(usize, Result<T>)>| {
        results.sort_by_key(|(rank, _)| *rank);
        results.into_iter().map(|(_, result)| result).collect()
    };
    thread::scope(|scope| {
        if let Deployment::Threads = deployment {
            let jobs = Job::builder().workers(workers).servers(2).local_workers().unwrap();
            let threads: Vec<_> = jobs.into_iter().map(|job| scope.spawn(|| run_worker(job))).collect();
            return (sort_by_rank(threads.into_iter().map(|thread| thread.join().unwrap()).collect()), Vec::new());
        }
        let mut config = Cluster::default();
        config.size = Size { workers: workers as u32, servers: 2 };
        let scheduler = Scheduler::bind(&config).unwrap();
        let create_builder = || Job::builder().cluster(scheduler.cluster());
        let servers = [0, 1].map(|_| create_builder().server().unwrap().spawn().unwrap());
        let spawn_worker = |builder: embersync::JobBuilder| scope.spawn(|| run_worker(builder.connect().unwrap()));
        let threads: Vec<_> = (0..workers).map(|_| spawn_worker(create_builder())).collect();
        (
            sort_by_rank(threads.into_iter().map(|thread| thread.join().unwrap()).collect()),
            servers.map(|server| server.wait()).into(),
        )
    })
}

/// Like [`run_job_members`], but panics if any member fails.
fn run_job<T: Send>(deployment: Deployment, workers: usize, worker_fn: impl Fn(&Job) -> Result<T> + Sync) -> Vec<T> {
    let (workers, servers) = run_job_members(deployment, workers, worker_fn);
    let values = workers.into_iter().collect::<Result<_>>().unwrap();
    servers.into_iter().for_each(Result::unwrap);
    values
}

fn create_adam_spec(dim: usize) -> TableSpec {
    TableSpec::hashed(dim).init(Init::Normal { mean: 0.0, std: 1.0 }).optimizer(Adam::default(), 0.1)
}

/// Pulls `ids`, pushes their weights as the gradients, and commits the step.
fn train_step(job: &Job, table: &Table, ids: &[u64]) -> Result<()> {
    let mut rows = vec![0.0; ids.len() * table.dim()];
    table.pull(ids, &mut rows)?;
    table.push(ids, &rows)?;
    job.step()
}

#[track_caller]
fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, expected_text: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(expected_text), "{error:?}");
}
