//! The status and metrics of a running job.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use embersync_core::link::Link;
use embersync_core::memory::Heap;
use embersync_core::scheduler::{Address, Greeting, Identity, Member, Role, Size};

use super::joining::receive_roster;
use super::node::send_greeting;
use super::rendezvous::RendezvousDirectory;
use super::settings::Cluster;
use crate::deadline::RetryDeadline;
use crate::local_server::LocalServer;
use crate::transport::{Network, TransportKind, Waiter};
use crate::{LifecycleCounters, Mode, Result, Timeouts, ensure, error};

/// A snapshot of a job, from [`Cluster::status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The job's size once all members have joined.
    pub size: Size,
    /// The job's mode; synchronous until a worker has joined.
    pub mode: Mode,
    /// The workers that have joined, and whether each has finished.
    pub workers: Vec<(Identity, bool)>,
    /// The servers that have joined, each with its metrics or the error of the request.
    pub servers: Vec<(Identity, Result<ServerStatus>)>,
}

/// One server's metrics. The counters start at 0 when the server starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The transport of the link that delivered these metrics; `None` from a [`Monitor`].
    pub transport_kind: Option<TransportKind>,
    /// The bytes allocated for rows and staging.
    pub memory: u64,
    /// The limit of `memory`, in bytes.
    pub max_memory: u64,
    /// The number of steps applied.
    pub steps: u64,
    /// The number of rows sent in replies.
    pub rows_pulled: u64,
    /// The number of gradient rows received.
    pub rows_pushed: u64,
    /// The server's shard of each table.
    pub tables: Vec<TableStatus>,
}

/// One shard of one table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableStatus {
    /// The table's name.
    pub name: String,
    /// The number of weights in a row.
    pub dim: u64,
    /// The number of rows.
    pub rows: u64,
    /// The number of steps that advanced the table.
    pub step: u64,
    /// The numbers of admitted, expired and evicted rows, which are 0 for a table without a lifecycle.
    pub lifecycle: LifecycleCounters,
}

/// Reads the metrics of a [`Server`](super::Server) or [`CheckpointServer`](super::CheckpointServer) in this process.
#[derive(Clone)]
pub struct Monitor(Arc<OnceLock<ReadStatus>>);

type ReadStatus = Box<dyn Fn() -> ServerStatus + Send + Sync>;

impl Monitor {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    pub(super) fn set_source(&self, read_status: impl Fn() -> ServerStatus + Send + Sync + 'static) {
        self.0.get_or_init(|| Box::new(read_status));
    }

    /// Returns the current metrics, or `None` until the job has started.
    pub fn read(&self) -> Option<ServerStatus> {
        self.0.get().map(|read_status| read_status())
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").field("has_started", &self.0.get().is_some()).finish_non_exhaustive()
    }
}

/// The sources of a server's metrics.
#[derive(Clone)]
pub(super) struct MetricSources {
    pub(super) shards: Vec<Arc<LocalServer>>,
    pub(super) heap: Heap,
    pub(super) budget: usize,
}

impl MetricSources {
    /// Reads the metrics of the process. Row counts are summed over its shards, and step counts are their minimum.
    pub(super) fn read(&self) -> ServerStatus {
        self.shards.iter().map(|shard| self.read_shard(shard)).reduce(ServerStatus::merge_shard).unwrap_or_default()
    }

    fn read_shard(&self, shard: &LocalServer) -> ServerStatus {
        let server = shard.lock();
        let totals = server.totals();
        let tables = server.tables().zip(server.lifecycle_counters()).map(|((name, spec, stats), lifecycle)| {
            TableStatus { name: name.into(), dim: spec.dim as u64, rows: stats.rows, step: stats.step, lifecycle }
        });
        ServerStatus {
            transport_kind: None,
            memory: self.heap.used() as u64,
            max_memory: self.budget as u64,
            steps: totals.steps,
            rows_pulled: totals.rows_pulled,
            rows_pushed: totals.rows_pushed,
            tables: tables.collect(),
        }
    }
}

impl ServerStatus {
    fn merge_shard(mut self, shard: Self) -> Self {
        self.steps = self.steps.min(shard.steps);
        self.rows_pulled += shard.rows_pulled;
        self.rows_pushed += shard.rows_pushed;
        for table in shard.tables {
            match self.tables.iter_mut().find(|merged| merged.name == table.name) {
                Some(merged) => {
                    (merged.rows, merged.step) = (merged.rows + table.rows, merged.step.min(table.step));
                    merged.lifecycle = merged.lifecycle + table.lifecycle;
                }
                None => self.tables.push(table),
            }
        }
        self
    }

    /// Encodes one frame with the server's counters and table count, then one with each table's counters and name.
    pub(super) fn encode_frames(&self) -> VecDeque<Vec<u8>> {
        let encode_frame = |numbers: &[u64], name: &str| [bytemuck::cast_slice(numbers), name.as_bytes()].concat();
        let Self { memory, max_memory, steps, rows_pulled, rows_pushed, ref tables, .. } = *self;
        let header_frame =
            encode_frame(&[memory, max_memory, steps, rows_pulled, rows_pushed, tables.len() as u64], "");
        let table_frames = tables.iter().map(|table| {
            let LifecycleCounters { admitted, expired, evicted } = table.lifecycle;
            encode_frame(&[table.dim, table.rows, table.step, admitted, expired, evicted], &table.name)
        });
        [header_frame].into_iter().chain(table_frames).collect()
    }

    fn fetch_status(network: &Network, address: &str, timeouts: Timeouts) -> Result<Self> {
        let greeting = Greeting { purpose: Greeting::STATUS, job: 0, role: Role::Reader, rank: 0 };
        let (mut link, mut waiter) =
            (send_greeting(network.try_connect(address, timeouts.heartbeat)?, greeting)?, Waiter::new()?);
        let transport_kind = Some(link.transport_kind());
        let mut receive_frame = || loop {
            if let Some(frame) = link.peek()?.map(<[u8]>::to_vec) {
                link.release();
                return Ok::<_, crate::Error>(frame);
            }
            ensure!(waiter.wait([&link], timeouts.heartbeat), TimedOut, "no status reply within the heartbeat timeout");
        };
        let ([memory, max_memory, steps, rows_pulled, rows_pushed, count], _) = decode_frame(&receive_frame()?)?;
        let receive_table = |_| {
            let ([dim, rows, step, admitted, expired, evicted], name) = decode_frame(&receive_frame()?)?;
            Ok(TableStatus { name, dim, rows, step, lifecycle: LifecycleCounters { admitted, expired, evicted } })
        };
        Ok(Self {
            transport_kind,
            memory,
            max_memory,
            steps,
            rows_pulled,
            rows_pushed,
            tables: (0..count).map(receive_table).collect::<Result<_>>()?,
        })
    }
}

fn decode_frame<const N: usize>(frame: &[u8]) -> Result<([u64; N], String)> {
    let (numbers, name) = frame.split_at_checked(8 * N).ok_or_else(|| error!(Corrupt, "a malformed status frame"))?;
    let read_number = |index: usize| bytemuck::pod_read_unaligned(&numbers[8 * index..][..8]);
    Ok((std::array::from_fn(read_number), String::from_utf8_lossy(name).into()))
}

impl Cluster {
    /// Requests the job's status from its scheduler or standalone server, without joining the job.
    ///
    /// # Errors
    ///
    /// Fails if no address is set, or if the process at the address is unreachable or has a different secret.
    pub fn status(&self) -> Result<Status> {
        let address = self
            .address()
            .ok_or_else(|| error!(Invalid, "a status request needs the address of a scheduler or of a server"))?;
        let network = self.create_network(&self.find_secret(address)?)?;
        let add_error_context = |cause: crate::Error| cause.context(format_args!("cannot get the status of {address}"));
        // A scheduler rejects this request with `Mismatch`.
        match ServerStatus::fetch_status(&network, address, self.timeouts) {
            Err(rejection) if rejection.kind() == crate::ErrorKind::Mismatch => {}
            metrics => {
                let server = Identity { role: Role::Server, rank: 0, address: Address::new(address)? };
                let (size, servers) =
                    (Size { workers: 1, servers: 1 }, vec![(server, Ok(metrics.map_err(add_error_context)?))]);
                return Ok(Status { size, mode: Mode::Synchronous, workers: Vec::new(), servers });
            }
        }
        let mut link = network.try_connect(address, self.timeouts.heartbeat).map_err(add_error_context)?;
        let mut observer = Member::new_observer(Identity::scheduler(Address::new(address)?));
        let (roster, finished) =
            receive_roster(&mut observer, &mut link, address, RetryDeadline::new(self.timeouts, None))?;
        let size = roster.join_response.size;
        let has_started = roster.workers.len() + roster.servers.len() == (size.workers + size.servers) as usize;
        let fetch_server_status = |server: Identity| match has_started {
            true => (server.clone(), ServerStatus::fetch_status(&network, server.address.as_str(), self.timeouts)),
            false => (server, Err(error!(Invalid, "the job has not started"))),
        };
        let servers = roster.servers.into_iter().map(fetch_server_status).collect();
        Ok(Status {
            size,
            mode: roster.join_response.mode,
            workers: roster.workers.into_iter().zip(finished).collect(),
            servers,
        })
    }

    /// Returns the address and settings of each of this user's running jobs on this host that has a rendezvous file.
    ///
    /// # Errors
    ///
    /// Fails if the rendezvous directory cannot be read.
    pub fn list_local_jobs(&self) -> Result<Vec<(String, Self)>> {
        let jobs = RendezvousDirectory::open()?.list_records()?.into_iter().map(|record| {
            let cluster = Self { secret: self.select_secret(&record)?, ..self.clone() };
            Ok((record.address.clone(), cluster.with_scheduler(&record.address)))
        });
        jobs.collect()
    }
}
