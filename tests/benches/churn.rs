//! Measures the memory use of a long job, with a server, a worker and readers in this process, over loopback links.
//!
//! Each round trains on batches of random size from a sliding window of ids, every other round with a new cache. It
//! then connects and disconnects a reader, creates a group, saves and loads.
//!
//! `cargo bench --bench churn -- [MINUTES]`, on Linux.

use std::time::{Duration, Instant};

use embersync::cache::CacheSettings;
use embersync::cluster::Cluster;
use embersync::net::Secret;
use embersync::{Adam, Init, Job, Result, TableSpec};
use embersync_tests::random::Random;
use embersync_tests::timing::read_resident_megabytes;

const ROW_COUNT: u64 = 300_000;
const DIM: usize = 16;
const MAX_IDS: usize = 8192;
const STEPS_PER_ROUND: u64 = 500;

fn main() -> Result<()> {
    let minutes = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(10);
    let mut cluster = Cluster::default();
    (cluster.bind, cluster.secret) = (Some("127.0.0.1:0".into()), Some(Secret::generate()?));
    let server = Job::builder().cluster(cluster.clone()).server()?;
    cluster.bind = None;
    let cluster = cluster.with_server(server.address());
    let server = server.spawn()?;
    let job = Job::builder().cluster(cluster.clone()).connect()?;
    let spec = TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 0.01 });
    let table = job.table("items", spec.optimizer(Adam::default(), 1e-3))?;
    let (directory, mut random) = (tempfile::tempdir().unwrap(), Random(0));
    let (gradients, mut rows) = (random.sample_floats(MAX_IDS * DIM, 0.1), vec![0.0; MAX_IDS * DIM]);

    let (start, mut round_count) = (Instant::now(), 0);
    println!("minute  rounds     steps  resident MB");
    for minute in 1..=minutes {
        while start.elapsed() < Duration::from_secs(60 * minute) {
            let cache = (round_count % 2 == 0).then(|| job.cache(&[&table], CacheSettings::new(30_000))).transpose()?;
            for step in round_count * STEPS_PER_ROUND..(round_count + 1) * STEPS_PER_ROUND {
                let id_count = random.next_below(MAX_IDS as u64) as usize;
                let ids = Vec::from_iter((0..id_count).map(|_| (step * 200 + random.next_below(50_000)) % ROW_COUNT));
                let _guard = cache.as_ref().map(|cache| cache.announce(&[(&table, &ids)])).transpose()?;
                table.pull(&ids, &mut rows[..id_count * DIM])?;
                table.push(&ids, &gradients[..id_count * DIM])?;
                job.step()?;
            }
            cache.map_or(Ok(()), |cache| cache.finish())?;
            let reader = Job::builder().cluster(cluster.clone()).connect_reader()?;
            reader.open_table("items")?.pull(&[random.next_u64()], &mut rows[..DIM])?;
            job.group(&format!("round-{round_count}"))?.barrier()?;
            job.save(directory.path(), &[])?;
            job.load(directory.path())?;
            round_count += 1;
        }
        println!("{minute:6} {round_count:7} {:9} {:12.1}", round_count * STEPS_PER_ROUND, read_resident_megabytes());
    }
    job.finish()?;
    server.wait()
}
