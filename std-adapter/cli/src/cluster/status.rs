//! `embersync status`.

use std::collections::BTreeMap;
use std::fmt;
use std::thread;
use std::time::{Duration, Instant};

use embersync::cluster::{self, Cluster, ServerStatus};
use embersync::{Error, Result, ensure};
use serde::Serialize;

use super::{LinkFlags, print_line};

/// The time between the two samples from which rates are computed.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(crate) struct Status {
    /// The job's scheduler, or its standalone server
    /// [default: EMBERSYNC_SCHEDULER, else this user's jobs on this host].
    #[arg(value_name = "HOST:PORT")]
    address: Option<String>,
    /// Print one JSON object for each job.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    links: LinkFlags,
}

impl Status {
    pub(crate) fn run(self) -> Result<()> {
        let cluster = self.links.build_cluster()?;
        let jobs = match self.address.or(cluster.address().map(String::from)) {
            Some(address) => vec![(address.clone(), cluster.with_scheduler(&address))],
            None => cluster.list_local_jobs()?,
        };
        ensure!(!jobs.is_empty(), Invalid, "this user has no job on this host: pass a scheduler's HOST:PORT");
        // The error of a stopped or finished job must not prevent the reports of the other jobs.
        let mut failures = Vec::new();
        for (address, job) in jobs {
            match Report::sample_job(address, &job) {
                Ok(report) if self.json => print_line(serde_json::json!(report)),
                Ok(report) => print_line(report),
                Err(cause) => failures.push(cause),
            }
        }
        let join_errors = |first: Error, next| Error::new(first.kind(), format_args!("{first}; {next}"));
        failures.into_iter().reduce(join_errors).map_or(Ok(()), Err)
    }
}

#[derive(Serialize)]
struct Report {
    address: String,
    mode: String,
    expected_workers: u32,
    expected_servers: u32,
    workers: Vec<Worker>,
    servers: Vec<Server>,
    tables: BTreeMap<String, Table>,
}

#[derive(Serialize)]
struct Worker {
    rank: u32,
    address: String,
    finished: bool,
}

#[derive(Default, Serialize)]
struct Server {
    rank: u32,
    address: String,
    /// The error of the status request.
    error: Option<String>,
    /// The transport of the link to it.
    #[serde(rename = "medium")]
    transport_kind: Option<String>,
    memory: u64,
    max_memory: u64,
    step: u64,
    steps_per_s: f64,
    rows_pulled_per_s: f64,
    rows_pushed_per_s: f64,
}

#[derive(Default, Serialize)]
struct Table {
    dim: u64,
    rows: u64,
    step: u64,
    admitted: u64,
    expired: u64,
    evicted: u64,
}

impl Report {
    fn sample_job(address: String, job: &Cluster) -> Result<Self> {
        let (first_sample, start) = (job.status()?, Instant::now());
        thread::sleep(SAMPLE_INTERVAL);
        let (cluster::Status { size, mode, workers, servers, .. }, seconds) =
            (job.status()?, start.elapsed().as_secs_f64());
        let mut tables = BTreeMap::<_, Table>::new();
        for shard in servers.iter().flat_map(|(_, metrics)| metrics).flat_map(|metrics| &metrics.tables) {
            let table = tables.entry(shard.name.clone()).or_default();
            *table = Table {
                dim: shard.dim,
                rows: table.rows + shard.rows,
                step: table.step.max(shard.step),
                admitted: table.admitted.saturating_add(shard.lifecycle.admitted),
                expired: table.expired.saturating_add(shard.lifecycle.expired),
                evicted: table.evicted.saturating_add(shard.lifecycle.evicted),
            };
        }
        let servers = servers.into_iter().map(|(server, metrics)| {
            let unmeasured = Server { rank: server.rank, address: server.address.to_string(), ..Server::default() };
            let current = match metrics {
                Ok(current) => current,
                Err(cause) => return Server { error: Some(cause.to_string()), ..unmeasured },
            };
            let previous = first_sample
                .servers
                .iter()
                .find_map(|(other, metrics)| metrics.as_ref().ok().filter(|_| *other == server));
            let compute_rate = |get_counter: fn(&ServerStatus) -> u64| {
                get_counter(&current).saturating_sub(previous.map_or(0, get_counter)) as f64 / seconds
            };
            Server {
                transport_kind: current.transport_kind.map(|kind| kind.to_string()),
                memory: current.memory,
                max_memory: current.max_memory,
                step: current.steps,
                steps_per_s: compute_rate(|metrics| metrics.steps),
                rows_pulled_per_s: compute_rate(|metrics| metrics.rows_pulled),
                rows_pushed_per_s: compute_rate(|metrics| metrics.rows_pushed),
                ..unmeasured
            }
        });
        let workers = workers.into_iter().map(|(worker, finished)| Worker {
            rank: worker.rank,
            address: worker.address.to_string(),
            finished,
        });
        Ok(Self {
            address,
            mode: format!("{mode:?}").to_lowercase(),
            expected_workers: size.workers,
            expected_servers: size.servers,
            workers: workers.collect(),
            servers: servers.collect(),
            tables,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, mode, expected_workers, expected_servers, workers, servers, tables } = self;
        writeln!(f, "job at {address}: {mode}, workers: {expected_workers}, servers: {expected_servers}")?;
        for Worker { rank, address, finished } in workers {
            writeln!(f, "  worker {rank:<4} {address:<22} {}", if *finished { "finished" } else { "joined" })?;
        }
        for server in servers {
            write!(f, "  server {:<4} {:<22} ", server.rank, server.address)?;
            let Server { step, steps_per_s, rows_pulled_per_s, rows_pushed_per_s, .. } = server;
            let [memory, max_memory] =
                [server.memory, server.max_memory].map(|bytes| bytes as f64 / f64::from(1 << 20));
            match &server.error {
                Some(cause) => writeln!(f, "{}", cause.escape_debug())?,
                None => writeln!(
                    f,
                    "{memory:.1} of {max_memory:.0} MiB, step {step}, per second {steps_per_s:.0} steps, \
                     {rows_pulled_per_s:.0} rows pulled, {rows_pushed_per_s:.0} pushed"
                )?,
            }
        }
        for (name, Table { dim, rows, step, admitted, expired, evicted }) in tables {
            write!(f, "  table {name:?}: {rows} rows of width {dim}, step {step}")?;
            if [admitted, expired, evicted] != [&0; 3] {
                write!(f, "; {admitted} admitted, {expired} expired, {evicted} evicted")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
