//! Servers that host several shards.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use embersync::cache::CacheSettings;
use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::net::{Link, Network, Options, Secret, Waiter};
use embersync::{CustomOptimizer, ErrorKind, Job, Optimizer, Result, TableSpec};
use embersync_core::scheduler::Greeting;
use embersync_process_tests::Training;
use rustix::process::Signal;

use crate::process::{Process, SECRET, TestEnvironment};

fn create_cluster(workers: u32, servers: u32) -> Cluster {
    let mut cluster = Cluster::default();
    (cluster.size, cluster.secret) = (Size { workers, servers }, Some(Secret::new(SECRET).unwrap()));
    cluster
}

/// An environment whose heartbeat timeout tolerates a loaded machine.
fn create_environment() -> TestEnvironment {
    TestEnvironment::new().with_variable("EMBERSYNC_SECRET", SECRET).with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 10)
}

fn start_server(environment: &TestEnvironment, scheduler: &Scheduler, rank: u32, shard_count: usize) -> Process {
    environment.spawn(&format!("member serve --scheduler {} --rank {rank} --shards {shard_count}", scheduler.address()))
}

#[test]
fn launched_servers_with_several_shards_match_the_digest_of_one_shard() {
    let expected = Training::compute_expected_digests(&[6, 4]).unwrap();
    for flags in ["--shards 3 --transport shm", "--servers 2 --shards 2 --transport tcp --all-roles"] {
        let environment = create_environment();
        let mut job = environment.spawn(&format!("member launch --workers 2 {flags} -- member work 6 4"));
        assert_eq!(job.wait_for_digests(2), expected, "{flags}");
    }
}

#[test]
fn worker_processes_host_different_numbers_of_shards() {
    let environment = create_environment();
    let start_worker = |(rank, shard_count)| {
        let launcher = format!("OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2");
        environment.spawn(&format!("{launcher} PMIX_NAMESPACE=shards EMBERSYNC_SHARDS={shard_count} member work 5"))
    };
    let mut workers = [(0, 3), (1, 2)].map(start_worker);
    let digests =
        [0, 1].map(|rank| workers[rank].wait_for_line(&format!("worker {rank} has digest ")).parse::<u64>().unwrap());
    assert_eq!(digests[..], Training::compute_expected_digests(&[5, 5]).unwrap());
    workers.iter_mut().for_each(|worker| drop(worker.expect_success()));
}

#[test]
fn server_without_a_scheduler_reports_its_shards_to_workers_and_readers() -> Result<()> {
    let environment = create_environment();
    let mut server = environment.spawn("member serve --shards 4");
    let cluster = create_cluster(0, 0).with_server(&server.wait_for_line("server at "));
    let job = Job::builder().cluster(cluster.clone()).connect()?;
    let digest = Training::run(&job, 5)?;
    assert_eq!((job.servers(), vec![digest]), (4, Training::compute_expected_digests(&[5])?));
    assert_eq!(Job::builder().cluster(cluster.clone()).connect_reader()?.open_table("items")?.digest()?, digest);

    let status = cluster.status()?.servers.remove(0).1?;
    let tables: Vec<_> = status.tables.iter().map(|table| (table.name.as_str(), table.rows, table.step)).collect();
    assert_eq!((status.steps, tables), (5, vec![("items", job.open_table("items")?.len()?, 5)]));

    // A client that supports only one shard per server is rejected, and the job continues.
    let network = Network::new(&Secret::new(SECRET)?, Options::default())?;
    let mut link = network.connect(cluster.address().unwrap(), Duration::from_secs(20))?;
    assert!(Greeting::LONE_WORKER.send(&mut link)? && link.flush()?);
    assert!(Waiter::new()?.wait([&link], Duration::from_secs(20)));
    let rejection = link.peek().unwrap_err();
    assert!(rejection.kind() == ErrorKind::Mismatch && rejection.message().contains("hosts 4 shards"), "{rejection}");
    job.finish()?;
    server.expect_success();
    Ok(())
}

/// Runs `work` as two workers. Worker 0 hosts `hosted_count` shards, and a server process hosts `remote_count`.
fn run_job(hosted_count: usize, remote_count: usize, work: impl Fn(&Job) -> Result<u64> + Sync) -> Vec<u64> {
    let (environment, scheduler) = (create_environment(), Scheduler::bind(&create_cluster(2, 2)).unwrap());
    let mut server = start_server(&environment, &scheduler, 1, remote_count);
    let run_worker = |rank| {
        let mut cluster = scheduler.cluster();
        (cluster.rank, cluster.hosts_shard) = (Some(rank), rank == 0);
        let results = Job::builder().cluster(cluster).shards(hosted_count).run_role(|job| {
            assert_eq!(job.servers(), hosted_count + remote_count);
            work(job)
        });
        results.unwrap()[0]
    };
    let digests = thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || run_worker(rank))).map(|worker| worker.join().unwrap())
    });
    server.expect_success();
    digests.into()
}

#[test]
fn cached_training_resumes_from_a_checkpoint_with_other_shard_counts() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let saved_digests = run_job(2, 3, |job| {
        let training = Training::new(job)?;
        let _cache = job.cache(&[&training.table], CacheSettings::new(200))?;
        (0..4).try_for_each(|step| training.step(step))?;
        job.save(directory.path(), &[])?;
        training.table.digest()
    });
    assert_eq!(saved_digests, Training::compute_expected_digests(&[4, 4])?);
    let resumed_digests = run_job(3, 1, |job| {
        let training = Training::new(job)?;
        job.load(directory.path())?;
        (4..7).try_for_each(|step| training.step(step))?;
        training.table.digest()
    });
    assert_eq!(resumed_digests, Training::compute_expected_digests(&[7, 7])?);
    Ok(())
}

#[test]
fn killed_server_with_several_shards_fails_the_job_and_is_named() -> Result<()> {
    let (environment, scheduler) = (create_environment(), Scheduler::bind(&create_cluster(1, 2))?);
    let [mut surviving_server, killed_server] = [0, 1].map(|rank| start_server(&environment, &scheduler, rank, 3));
    let job = Job::builder().cluster(scheduler.cluster()).connect()?;
    Training::run(&job, 2)?;
    killed_server.send_signal(Signal::KILL);
    let cause = Training::run(&job, 10_000).unwrap_err();
    assert!(cause.kind() == ErrorKind::PeerLost && cause.message().starts_with("lost server 1 at"), "{cause}");
    surviving_server.expect_failure("lost server 1 at");
    Ok(())
}

#[test]
fn invalid_shard_counts_are_rejected() {
    let environment = create_environment();
    environment.spawn("member serve --shards 0").expect_failure("shards must be 1 to 1024, got 0");
    environment.spawn("member launch --servers 2 --shards 600 -- member work 1").expect_failure("1200 shards in total");
}

/// An optimizer that waits for a concurrent update on another thread, or panics.
struct ProbeOptimizer {
    should_panic: bool,
    active_count: AtomicUsize,
    has_overlapped: AtomicBool,
}

impl ProbeOptimizer {
    const fn new(should_panic: bool) -> Self {
        Self { should_panic, active_count: AtomicUsize::new(0), has_overlapped: AtomicBool::new(false) }
    }
}

impl CustomOptimizer for ProbeOptimizer {
    fn code(&self) -> u32 {
        1
    }

    fn state_len(&self, _: usize) -> usize {
        0
    }

    fn update(&self, _: u64, _: f32, _: &mut [f32], _: &mut [f32], _: &[f32]) {
        assert!(!self.should_panic, "injected panic");
        self.has_overlapped.fetch_or(self.active_count.fetch_add(1, SeqCst) > 0, SeqCst);
        let start = Instant::now();
        while !self.has_overlapped.load(SeqCst) && start.elapsed() < Duration::from_secs(2) {
            thread::sleep(Duration::from_millis(1));
        }
        self.active_count.fetch_sub(1, SeqCst);
    }
}

/// Trains `ids` of a table with two rows, one in each shard of a server that has `optimizers`.
fn train_on_two_shards(optimizers: &'static [&'static dyn CustomOptimizer], ids: &[u64]) -> [Result<()>; 2] {
    let cluster = create_cluster(0, 0);
    let server = Job::builder().cluster(cluster.clone()).shards(2).custom_optimizers(optimizers).server().unwrap();
    let worker = Job::builder().cluster(cluster.with_server(server.address())).custom_optimizers(optimizers);
    let server = server.spawn().unwrap();
    let worker_result = worker.run_role(|job| {
        let table = job.table("items", TableSpec::ranged(2, 1).optimizer(Optimizer::Custom(1), 0.1))?;
        (0..3).try_for_each(|_| table.push(ids, &vec![1.0; ids.len()]).and_then(|()| job.step()))
    });
    [worker_result.map(drop), server.wait()]
}

#[test]
fn shards_of_one_server_are_updated_concurrently() {
    static OPTIMIZER: ProbeOptimizer = ProbeOptimizer::new(false);
    static OPTIMIZERS: [&dyn CustomOptimizer; 1] = [&OPTIMIZER];
    assert_eq!(train_on_two_shards(&OPTIMIZERS, &[0, 1]), [Ok(()), Ok(())]);
    assert!(OPTIMIZER.has_overlapped.load(SeqCst));
}

#[test]
fn panic_in_a_shard_on_a_pool_thread_fails_the_job() {
    static OPTIMIZER: ProbeOptimizer = ProbeOptimizer::new(true);
    static OPTIMIZERS: [&dyn CustomOptimizer; 1] = [&OPTIMIZER];
    for cause in train_on_two_shards(&OPTIMIZERS, &[1]).map(Result::unwrap_err) {
        assert!(cause.message().contains("panicked"), "{cause}");
    }
}
