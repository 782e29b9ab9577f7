//! Roles that the library starts on threads of this process, over real links.

use std::thread;
use std::time::Duration;

use embersync::cluster::{Cluster, RunningServer, Scheduler, Size};
use embersync::net::{Encryption, Secret, Transport};
use embersync::{ErrorKind, Job, JobBuilder, Mode, Result, Timeouts, error};
use embersync_process_tests::Training;

fn create_cluster(workers: u32, servers: u32) -> Cluster {
    let mut cluster = Cluster::default();
    (cluster.size, cluster.secret) = (Size { workers, servers }, Some(Secret::generate().unwrap()));
    cluster
}

fn create_builder(scheduler: &Scheduler) -> JobBuilder {
    Job::builder().cluster(scheduler.cluster())
}

fn spawn_server(builder: JobBuilder) -> RunningServer {
    builder.server().unwrap().spawn().unwrap()
}

#[test]
fn hosted_and_dedicated_shards_work_together_on_every_transport() {
    let step_counts = [4, 9, 6];
    for (transport, encryption) in
        [(Transport::Shm, Encryption::Never), (Transport::Tcp, Encryption::Never), (Transport::Tcp, Encryption::Always)]
    {
        let mut cluster = create_cluster(3, 3);
        (cluster.links.transport, cluster.links.encryption) = (transport, encryption);
        let scheduler = Scheduler::bind(&cluster).unwrap();
        let create_rank_builder = |rank, hosts_shard| {
            let mut cluster = scheduler.cluster();
            (cluster.rank, cluster.hosts_shard) = (Some(rank), hosts_shard);
            Job::builder().cluster(cluster)
        };
        let server = spawn_server(create_rank_builder(2, false));
        let workers = [0, 1, 2].map(|rank| create_rank_builder(rank, rank < 2)).map(|builder| {
            thread::spawn(move || builder.run_role(|job| Training::run(job, step_counts[job.rank()])).unwrap()[0])
        });
        assert_eq!(
            workers.map(|worker| worker.join().unwrap())[..],
            Training::compute_expected_digests(&step_counts).unwrap()
        );
        assert_eq!((server.wait(), scheduler.wait()), (Ok(()), Ok(())));
    }
}

#[test]
fn readers_join_and_leave_and_cannot_write() -> Result<()> {
    let scheduler = Scheduler::bind(&create_cluster(1, 2))?;
    let servers = [(); 2].map(|()| spawn_server(create_builder(&scheduler)));
    let job = create_builder(&scheduler).connect()?;
    let digest = Training::run(&job, 3)?;
    let [dropped, finished, connected] = [(); 3].map(|()| create_builder(&scheduler).connect_reader().unwrap());
    for reader in [&dropped, &finished, &connected] {
        let table = reader.open_table("items")?;
        assert_eq!((table.digest()?, table.push(&[], &[]).unwrap_err().kind()), (digest, ErrorKind::Denied));
    }
    drop(dropped);
    finished.finish()?;
    assert_ne!(Training::run(&job, 1)?, digest);
    job.finish()?;
    servers.into_iter().try_for_each(RunningServer::wait)?;
    assert_eq!(connected.open_table("other").err().unwrap().message(), "the job has finished");
    scheduler.wait()
}

#[test]
fn a_standalone_server_accepts_one_worker_and_readers() -> Result<()> {
    let mut cluster = create_cluster(0, 0);
    cluster.bind = Some("localhost".into());
    let server = Job::builder().cluster(cluster.clone()).server()?;
    let client_builder = Job::builder().cluster(cluster.with_server(server.address()));
    let (server, job) = (server.spawn()?, client_builder.clone().connect()?);
    let digest = Training::run(&job, 5)?;
    assert_eq!([digest][..], Training::compute_expected_digests(&[5])?);
    assert_eq!(client_builder.clone().connect_reader()?.open_table("items")?.digest()?, digest);
    let rejection = client_builder.connect().and_then(|second| second.open_table("items")).err().unwrap();
    assert!(rejection.message().contains("worker 0 has joined already"), "{rejection}");
    job.finish()?;
    server.wait()
}

#[test]
fn servers_use_the_mode_of_the_workers() -> Result<()> {
    let scheduler = Scheduler::bind(&create_cluster(2, 1))?;
    let server = spawn_server(create_builder(&scheduler));
    let connect_threads = [(); 2]
        .map(|()| create_builder(&scheduler).mode(Mode::Asynchronous))
        .map(|builder| thread::spawn(|| builder.connect()));
    let [active, idle] = connect_threads.map(|worker| worker.join().unwrap().unwrap());
    Training::run(&active, 20)?;
    assert_eq!(idle.open_table("items")?.steps()?, 20);
    [active, idle].iter().try_for_each(Job::finish)?;
    server.wait()
}

#[test]
fn a_wait_for_a_live_worker_times_out_and_names_it() -> Result<()> {
    let scheduler = Scheduler::bind(&create_cluster(2, 1))?;
    let server = spawn_server(
        create_builder(&scheduler).timeouts(Timeouts { fail: Duration::from_millis(700), ..Timeouts::DEFAULT }),
    );
    let connect_threads =
        [(); 2].map(|()| create_builder(&scheduler)).map(|builder| thread::spawn(|| builder.connect()));
    let [active, idle] = connect_threads.map(|worker| worker.join().unwrap().unwrap());
    let cause = Training::run(&active, 2).unwrap_err();
    assert!(
        cause.kind() == ErrorKind::TimedOut && cause.message().ends_with(&format!("for worker {}", idle.rank())),
        "{cause}"
    );
    assert_eq!([idle.finish(), server.wait(), scheduler.wait()], [(); 3].map(|()| Err(cause.clone())));
    Ok(())
}

#[test]
fn setting_one_timeout_keeps_the_other_timeouts_of_the_cluster() -> Result<()> {
    let scheduler = Scheduler::bind(&create_cluster(1, 1))?;
    let mut cluster = scheduler.cluster();
    // The rejection of this value shows that it is used.
    cluster.timeouts.heartbeat = Duration::from_millis(1);
    let builder = Job::builder().timeouts(Timeouts { fail: Duration::from_secs(1), ..Timeouts::DEFAULT });
    let cause = builder.cluster(cluster).connect().err().unwrap();
    assert!(cause.kind() == ErrorKind::Invalid && cause.message().contains("heartbeat"), "{cause}");
    Ok(())
}

#[test]
fn joining_can_be_interrupted() -> Result<()> {
    let scheduler = Scheduler::bind(&create_cluster(2, 1))?;
    let result = create_builder(&scheduler).interrupt(|| Err(error!(Interrupted, "stop"))).connect();
    assert_eq!(result.err().unwrap().kind(), ErrorKind::Interrupted);
    Ok(())
}

#[test]
fn a_scheduler_address_used_as_a_server_address_is_reported() -> Result<()> {
    let scheduler = Scheduler::bind(&create_cluster(1, 1))?;
    let job = Job::builder().cluster(scheduler.cluster().with_server(scheduler.address())).connect();
    let cause = job.and_then(|job| job.open_table("items")).err().unwrap();
    assert!(cause.message().contains("this is the address of a scheduler"), "{cause}");
    Ok(())
}
