//! `embersync scheduler` and `embersync serve`.

use std::path::{Path, PathBuf};

use embersync::cluster::{CheckpointServer, Cluster, Monitor, Role, Scheduler, ServingSettings, parse_bytes};
use embersync::{Job, Result, ensure};

use super::{LinkFlags, ignore_signals_under_launcher, mark_reported_under_launcher, metrics, print_line};

#[derive(clap::Args)]
pub(crate) struct Schedule {
    /// The number of workers [default: EMBERSYNC_WORKERS].
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// The number of servers [default: EMBERSYNC_SERVERS].
    #[arg(long, value_name = "N")]
    servers: Option<u32>,
    /// The address to listen at [default: EMBERSYNC_SCHEDULER, else a free port on loopback].
    #[arg(long, value_name = "HOST:PORT")]
    bind: Option<String>,
    #[command(flatten)]
    links: LinkFlags,
}

impl Schedule {
    pub(crate) fn run(self) -> Result<()> {
        let mut cluster = self.links.build_cluster()?;
        cluster.size.workers = self.workers.unwrap_or(cluster.size.workers);
        cluster.size.servers = self.servers.unwrap_or(cluster.size.servers);
        ensure!(
            cluster.size.workers.min(cluster.size.servers) > 0,
            Invalid,
            "pass --workers and --servers, each at least 1"
        );
        cluster.bind = self.bind.or(cluster.bind);
        let scheduler = Scheduler::bind(&cluster)?;
        print_line(format_args!("scheduler at {}", scheduler.address()));
        scheduler.wait()
    }
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Serve the tables of the newest checkpoint in this directory to readers, with no job.
    #[arg(long, value_name = "DIR", conflicts_with_all = ["scheduler", "rank", "shards", "max_memory"])]
    checkpoint: Option<PathBuf>,
    /// Switch to each new checkpoint in that directory.
    #[arg(long, requires = "checkpoint")]
    follow: bool,
    /// The number of threads that serve the checkpoint [default: one for each core].
    #[arg(long, value_name = "N", requires = "checkpoint")]
    threads: Option<usize>,
    /// The job's scheduler [default: EMBERSYNC_SCHEDULER]. Without one, this is the only server of one worker.
    #[arg(long, value_name = "HOST:PORT")]
    scheduler: Option<String>,
    /// This server's rank [default: EMBERSYNC_RANK, else the lowest that is free].
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// The number of shards to host and update in parallel [default: EMBERSYNC_SHARDS, else 1].
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// The address to listen at [default: a free port on the interface that routes to the scheduler, else on loopback].
    #[arg(long, value_name = "HOST[:PORT]")]
    bind: Option<String>,
    /// The address that workers connect to, if it differs from the bound address.
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// The memory limit for rows and staging, such as 16G [default: a share of 3/4 of the cgroup's or host's].
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max_memory: Option<usize>,
    /// Serve Prometheus metrics over HTTP at this address, without authentication.
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    #[command(flatten)]
    links: LinkFlags,
}

impl Serve {
    pub(crate) fn run(self) -> Result<()> {
        let mut cluster = self.links.build_cluster()?;
        cluster.bind = self.bind.clone().or(cluster.bind);
        cluster.advertise = self.advertise.clone().or(cluster.advertise);
        match &self.checkpoint {
            Some(directory) => self.serve_checkpoint(directory, &cluster),
            None => self.serve_job(cluster),
        }
    }

    fn serve_checkpoint(&self, directory: &Path, cluster: &Cluster) -> Result<()> {
        let settings = ServingSettings::default().follow(self.follow);
        let settings = self.threads.map_or(settings, |thread_count| settings.threads(thread_count));
        let server = CheckpointServer::bind(directory, cluster, settings)?;
        self.publish_addresses(Some(server.address()), server.monitor())?;
        server.wait()
    }

    /// Starts the metrics endpoint for `monitor`, if one was requested, and prints its address and `server_address`.
    fn publish_addresses(&self, server_address: Option<&str>, monitor: Monitor) -> Result<()> {
        let metrics = self.metrics.as_ref().map(|address| metrics::start_endpoint(address, monitor)).transpose()?;
        if let Some(address) = server_address {
            print_line(format_args!("server at {address}"));
        }
        if let Some(address) = metrics {
            print_line(format_args!("metrics at http://{address}/metrics"));
        }
        Ok(())
    }

    fn serve_job(&self, mut cluster: Cluster) -> Result<()> {
        ignore_signals_under_launcher()?;
        // A launcher's servers do not print their addresses.
        let is_launched = cluster.role == Role::Server;
        if let Some(scheduler) = &self.scheduler {
            cluster = cluster.with_scheduler(scheduler);
        }
        cluster.shards = self.shards.unwrap_or(cluster.shards);
        cluster.rank = self.rank.or(cluster.rank);
        cluster.max_memory = self.max_memory.or(cluster.max_memory);
        let server = Job::builder().cluster(cluster).server()?;
        self.publish_addresses((!is_launched).then(|| server.address()), server.monitor())?;
        let monitor = server.monitor();
        server.run().map_err(|cause| if monitor.read().is_some() { mark_reported_under_launcher(cause) } else { cause })
    }
}
