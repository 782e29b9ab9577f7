//! Compares a cached trainer on a link with a 5 ms round-trip time, an uncached one, and one with an in-process table.
//!
//! The arguments select cases, by default all: `busy` (the trainer computes for 5 ms per step), `asleep` (it sleeps for
//! 5 ms, as if waiting for an accelerator), `adam` (`busy` with `Adam`) and `memory`. Each trainer is a child process.
//! The parent runs the server and the delay proxy. The benchmark requires Linux's `/proc`.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use embersync::cache::CacheSettings;
use embersync::cluster::Cluster;
use embersync::net::Secret;
use embersync::{Adam, Job, Optimizer, RowwiseAdagrad, TableSpec};
use embersync_tests::random::Random;
use embersync_tests::timing::read_resident_megabytes;
use serde::{Deserialize, Serialize};

const DIM: usize = 64;
const BATCH_SIZE: usize = 16_384;
const ONE_WAY_DELAY: Duration = Duration::from_micros(2500);
const COMPUTE_TIME: Duration = Duration::from_millis(5);

/// The configuration of one trainer process.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct RunConfig {
    rows: u64,
    is_remote: bool,
    cache_rows: Option<usize>,
    is_adam: bool,
    is_busy: bool,
    /// The number of untimed steps that fill the cache.
    warmup_steps: usize,
    steps: usize,
}

#[derive(Serialize, Deserialize)]
struct Metrics {
    /// The mean step time, which unlike the median includes every stall.
    step_ms: f64,
    waited_ms: f64,
    hit_rate: f64,
    /// The increase of the trainer's resident memory.
    megabytes: f64,
    link_megabytes_per_step: f64,
}

/// Queries the parent process for the number of bytes that the delay proxy has forwarded.
fn read_link_bytes() -> f64 {
    let mut count = String::new();
    let result =
        std::env::var("LINK_COUNTER").map(|address| TcpStream::connect(address).unwrap().read_to_string(&mut count));
    result.map_or(0.0, |_| count.parse().unwrap())
}

fn run_trainer(config: RunConfig) -> embersync::Result<Metrics> {
    let (ids, gradients) = (
        Random(0).sample_zipf_ids((config.warmup_steps + config.steps + 8) * BATCH_SIZE, config.rows),
        Random(1).sample_floats(BATCH_SIZE * DIM, 0.1),
    );
    let (batches, mut rows) = (Vec::from_iter(ids.chunks(BATCH_SIZE)), gradients.clone());
    // A cache selects the wide window itself. With the default window, an uncached step would take several round trips.
    let mut cluster = Cluster::from_env()?;
    if config.cache_rows.is_none() {
        cluster.links.window = cluster.links.wide_window;
    }
    let (initial_megabytes, job) = (read_resident_megabytes(), Job::builder().cluster(cluster).connect()?);
    let optimizer: Optimizer = if config.is_adam { Adam::default().into() } else { RowwiseAdagrad::default().into() };
    let table = job.table("items", TableSpec::ranged(config.rows, DIM).optimizer(optimizer, 1e-3))?;
    for first_id in (0..config.rows).step_by(BATCH_SIZE) {
        let ids = Vec::from_iter(first_id..config.rows.min(first_id + BATCH_SIZE as u64));
        table.assign(&ids, &gradients[..ids.len() * DIM])?;
    }
    let cache = config.cache_rows.map(|rows| job.cache(&[&table], CacheSettings::new(rows))).transpose()?;
    let get_cache_totals = || cache.as_ref().map_or_default(|cache| (cache.stats(), cache.waited()));

    let mut guards = VecDeque::new();
    let mut run_step = |step: usize, compute_time: Duration| {
        if let Some(cache) = &cache {
            for ids in &batches[step + guards.len()..=step + cache.lookahead()] {
                guards.push_back(cache.announce(&[(&table, ids)])?);
            }
        }
        table.pull(batches[step], &mut rows)?;
        let start = Instant::now();
        thread::sleep(if config.is_busy { Duration::ZERO } else { compute_time });
        while start.elapsed() < compute_time {}
        table.push(batches[step], &gradients)?;
        job.step().map(|()| drop(guards.pop_front()))
    };
    (0..config.warmup_steps).try_for_each(|step| {
        run_step(step, if step + 10 < config.warmup_steps { Duration::ZERO } else { COMPUTE_TIME })
    })?;
    let (bytes, (before, waited_before), start) = (read_link_bytes(), get_cache_totals(), Instant::now());
    (config.warmup_steps..config.warmup_steps + config.steps).try_for_each(|step| run_step(step, COMPUTE_TIME))?;
    let (elapsed, (after, waited), steps) = (start.elapsed(), get_cache_totals(), config.steps as f64);
    let (hits, misses) = ((after.fast_hits - before.fast_hits) as f64, (after.misses - before.misses) as f64);
    let metrics = Metrics {
        step_ms: elapsed.as_secs_f64() * 1e3 / steps,
        waited_ms: (waited - waited_before).as_secs_f64() * 1e3 / steps,
        hit_rate: hits / (hits + misses).max(1.0),
        megabytes: read_resident_megabytes() - initial_megabytes,
        link_megabytes_per_step: (read_link_bytes() - bytes) / 1e6 / steps,
    };
    job.finish().map(|()| metrics)
}

/// Forwards data from `source` to `destination` after `ONE_WAY_DELAY`, and adds its length to `bytes`.
fn forward_with_delay(mut source: TcpStream, mut destination: TcpStream, bytes: Arc<AtomicU64>) {
    let (sender, chunks) = mpsc::channel();
    destination.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(len @ 1..) = source.read(&mut buffer) {
            bytes.fetch_add(len as u64, Relaxed);
            let _ = sender.send((Instant::now() + ONE_WAY_DELAY, buffer[..len].to_vec()));
        }
    });
    thread::spawn(move || {
        let write_when_due = |(deadline, chunk): (Instant, Vec<u8>)| {
            thread::sleep(deadline.saturating_duration_since(Instant::now()));
            destination.write_all(&chunk)
        };
        // Errors are ignored, because either end can close first after the job has finished.
        let _ = chunks.into_iter().try_for_each(write_when_due).and_then(|()| destination.shutdown(Shutdown::Write));
    });
}

/// Listens on a new loopback address, which it returns, and calls `on_accept` for each connection.
fn spawn_listener(mut on_accept: impl FnMut(TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || listener.incoming().for_each(|stream| on_accept(stream.unwrap())));
    address
}

fn measure_run(config: RunConfig) -> Metrics {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg("--as").arg(serde_json::to_string(&config).unwrap());
    let server = config.is_remote.then(|| {
        let mut cluster = Cluster::default();
        (cluster.bind, cluster.secret) = (Some("127.0.0.1:0".into()), Some(Secret::generate().unwrap()));
        let server = Job::builder().cluster(cluster).server().unwrap();
        let (address, bytes) = (server.address().to_owned(), Arc::<AtomicU64>::default());
        let byte_counter = Arc::clone(&bytes);
        let proxy_address = spawn_listener(move |client| {
            let upstream = TcpStream::connect(&address).unwrap();
            forward_with_delay(client.try_clone().unwrap(), upstream.try_clone().unwrap(), Arc::clone(&bytes));
            forward_with_delay(upstream, client, Arc::clone(&bytes));
        });
        command.env(
            "LINK_COUNTER",
            spawn_listener(move |mut stream| write!(stream, "{}", byte_counter.load(Relaxed)).unwrap()),
        );
        command.env("EMBERSYNC_SERVER", proxy_address).env("EMBERSYNC_SECRET", server.secret().expose());
        command.env("EMBERSYNC_TRANSPORT", "tcp");
        server.spawn().unwrap()
    });
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    server.into_iter().for_each(|server| server.wait().unwrap());
    serde_json::from_slice(&output.stdout).unwrap()
}

const CACHED: RunConfig = RunConfig {
    rows: 2_000_000,
    is_remote: true,
    cache_rows: Some(200_000),
    is_adam: false,
    is_busy: true,
    warmup_steps: 250,
    steps: 300,
};

fn compare_with_baselines(title: &str, cached: RunConfig) {
    let local = measure_run(RunConfig { is_remote: false, cache_rows: None, ..cached });
    let (uncached, cached) =
        (measure_run(RunConfig { cache_rows: None, warmup_steps: 5, steps: 40, ..cached }), measure_run(cached));
    println!("{title}");
    for (name, metrics) in [("in process", &local), ("uncached", &uncached), ("cached", &cached)] {
        let Metrics { step_ms, link_megabytes_per_step: link_megabytes, megabytes, .. } = metrics;
        let ratio = step_ms / local.step_ms;
        println!(
            "  {name:10} {step_ms:6.2} ms a step, {ratio:.3} times; \
             {link_megabytes:.2} MB a step moved; {megabytes:.0} MB resident"
        );
    }
    let traffic_ratio = cached.link_megabytes_per_step / uncached.link_megabytes_per_step;
    println!(
        "  {:.1}% hits, {:.1}% of the bytes, {:.3} ms a step waited",
        100.0 * cached.hit_rate,
        100.0 * traffic_ratio,
        cached.waited_ms
    );
}

fn measure_memory() {
    for (rows, cache_rows) in [(500_000, 50_000), (2_000_000, 50_000), (2_000_000, 200_000)] {
        let megabytes = measure_run(RunConfig { rows, cache_rows: Some(cache_rows), steps: 10, ..CACHED }).megabytes;
        println!("a cache of {cache_rows} of {rows} rows: {megabytes:.0} MB resident");
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [flag, config] = &arguments[..]
        && flag == "--as"
    {
        return println!(
            "{}",
            serde_json::to_string(&run_trainer(serde_json::from_str(config).unwrap()).unwrap()).unwrap()
        );
    }
    let cases: [(&str, fn()); 4] = [
        ("busy", || compare_with_baselines("row-wise Adagrad, a trainer that computes", CACHED)),
        ("asleep", || {
            compare_with_baselines("row-wise Adagrad, a trainer that sleeps", RunConfig { is_busy: false, ..CACHED })
        }),
        ("adam", || compare_with_baselines("Adam, a trainer that computes", RunConfig { is_adam: true, ..CACHED })),
        ("memory", measure_memory),
    ];
    let is_selected = |name: &str| arguments.is_empty() || arguments.iter().any(|argument| argument == name);
    cases.into_iter().filter(|(name, _)| is_selected(name)).for_each(|(_, run_case)| run_case());
}
