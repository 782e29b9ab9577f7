//! Starting and joining jobs.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use embersync::cluster::{self, Cluster, Role, Size};
use embersync::net::Secret;
use embersync::{JobBuilder, Mode, Result, Timeouts, ensure, error};
use pyo3::prelude::*;

use crate::calls::{ForkGuard, call};
use crate::job::Job;
use crate::signals::{AbortPolicy, handle_signals};

/// How often `Scheduler.__exit__` checks for the job's outcome and for signals.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// `embersync._connect.JobOptions`.
#[derive(FromPyObject)]
pub(crate) struct JobOptions {
    threads: Option<usize>,
    servers: Option<usize>,
    staleness: Option<f64>,
    max_memory: Option<usize>,
    timeout: Option<f64>,
}

impl JobOptions {
    /// Returns a builder whose waits follow `abort_policy` once that is set, and abort immediately before.
    fn into_builder(self, abort_policy: &Arc<OnceLock<AbortPolicy>>) -> Result<JobBuilder> {
        let abort_policy = Arc::clone(abort_policy);
        let interrupt = move || handle_signals(abort_policy.get().copied().unwrap_or(AbortPolicy::Immediate));
        let mut builder = embersync::Job::builder().interrupt(interrupt);
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        if let Some(servers) = self.servers {
            builder = builder.servers(servers);
        }
        if let Some(steps) = self.staleness {
            builder = builder.mode(if steps.is_finite() { Mode::Stale(steps as u64) } else { Mode::Asynchronous });
        }
        if let Some(bytes) = self.max_memory {
            builder = builder.max_memory(bytes);
        }
        if let Some(seconds) = self.timeout {
            let fail = Duration::try_from_secs_f64(seconds).map_err(|cause| error!(Invalid, "timeout: {cause}"))?;
            builder = builder.timeouts(Timeouts { fail, ..Timeouts::DEFAULT });
        }
        Ok(builder)
    }
}

/// `embersync._connect.ClusterOptions`.
#[derive(FromPyObject)]
pub(crate) struct ClusterOptions {
    address: Option<String>,
    server: Option<String>,
    secret: Option<String>,
    rank: Option<u32>,
    hosts_shard: bool,
    reader: bool,
}

impl ClusterOptions {
    /// Returns the environment's settings, overridden by these options.
    fn into_cluster(self) -> Result<Cluster> {
        let mut cluster = Cluster::from_env()?;
        cluster = match (&self.address, &self.server) {
            (Some(_), Some(_)) => return Err(error!(Invalid, "address and server cannot both be set")),
            (Some(address), None) => cluster.with_scheduler(address),
            (None, Some(server)) => cluster.with_server(server),
            (None, None) => cluster,
        };
        let requires_address = self.rank.is_some() || self.reader;
        ensure!(
            !(requires_address && cluster.is_standalone()),
            Invalid,
            "rank and reader require the address of a job"
        );
        cluster.secret = self.secret.as_deref().map(Secret::new).transpose()?.or(cluster.secret);
        cluster.rank = self.rank.or(cluster.rank);
        cluster.hosts_shard |= self.hosts_shard;
        cluster.role = if self.reader { Role::Reader } else { cluster.role };
        Ok(cluster)
    }
}

#[pyfunction]
pub(crate) fn connect(py: Python<'_>, cluster_options: ClusterOptions, options: JobOptions) -> PyResult<Job> {
    let abort_policy = Arc::default();
    let (job, is_reader) = call(py, || {
        let mut cluster = cluster_options.into_cluster()?;
        if options.timeout.is_some() {
            // `timeout` overrides EMBERSYNC_WAIT_TIMEOUT even if it equals the default.
            cluster.timeouts.fail = Timeouts::DEFAULT.fail;
        }
        let is_valid = options.servers.is_none() || cluster.is_standalone();
        ensure!(is_valid, Invalid, "servers must be None in a job of several processes: its launcher sets the count");
        let is_reader = cluster.role == Role::Reader;
        Ok((options.into_builder(&abort_policy)?.cluster(cluster).connect()?, is_reader))
    })?;
    abort_policy.get_or_init(|| select_abort_policy(job.workers()));
    Ok(Job::new(job, is_reader))
}

fn select_abort_policy(worker_count: usize) -> AbortPolicy {
    if worker_count == 1 { AbortPolicy::OnSecondSignal } else { AbortPolicy::AfterGracePeriod }
}

/// Returns the rank and the worker count, each if known, with which `connect` would join other processes as a worker.
/// Returns `None` if it would be a reader, or start a job in this process.
#[pyfunction]
pub(crate) fn find_membership(
    py: Python<'_>,
    cluster_options: ClusterOptions,
) -> PyResult<Option<(Option<u32>, Option<u32>)>> {
    let cluster = call(py, || cluster_options.into_cluster())?;
    let is_member = !cluster.is_standalone() && cluster.role != Role::Reader;
    Ok(is_member.then_some((cluster.rank, Some(cluster.size.workers).filter(|&count| count > 0))))
}

#[pyfunction]
pub(crate) fn local_jobs(py: Python<'_>, workers: usize, options: JobOptions) -> PyResult<Vec<Job>> {
    let abort_policy = Arc::new(OnceLock::from(select_abort_policy(workers)));
    let jobs = call(py, || options.into_builder(&abort_policy)?.workers(workers).local_workers())?;
    Ok(jobs.into_iter().map(|job| Job::new(job, false)).collect())
}

/// The scheduler of a job of `workers` workers and `servers` servers, on a background thread. Use it as a context
/// manager.
///
/// It listens at `bind`, a `HOST:PORT` that the members can reach; by default at a free port on loopback.
#[pyclass(frozen, module = "embersync")]
pub(crate) struct Scheduler {
    scheduler: ForkGuard<Mutex<Option<cluster::Scheduler>>>,
    /// The `HOST:PORT` that members connect to, with the bound port.
    #[pyo3(get)]
    address: String,
    /// The secret that authenticates members: `EMBERSYNC_SECRET`, or a generated one.
    #[pyo3(get)]
    secret: String,
}

#[pymethods]
impl Scheduler {
    #[new]
    #[pyo3(signature = (workers, servers, *, bind = None))]
    fn new(py: Python<'_>, workers: u32, servers: u32, bind: Option<String>) -> PyResult<Self> {
        let scheduler = call(py, || {
            let mut config = Cluster::for_new_job()?;
            (config.size, config.bind) = (Size { workers, servers }, bind);
            config.secret = Some(Secret::from_env()?.map_or_else(Secret::generate, Ok)?);
            cluster::Scheduler::bind_with_interrupt(&config, || handle_signals(AbortPolicy::Immediate))
        })?;
        let (address, secret) = (scheduler.address().into(), scheduler.secret().expose().into());
        Ok(Self { scheduler: ForkGuard::new(Mutex::new(Some(scheduler))), address, secret })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Waits until the job has ended and raises its failure; after an exception it fails the job instead.
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _error: Py<PyAny>, _traceback: Py<PyAny>) -> PyResult<()> {
        let has_raised = !kind.is_none();
        self.scheduler.call(kind.py(), |scheduler| {
            let scheduler = scheduler.lock().unwrap_or_else(PoisonError::into_inner).take();
            let Some(scheduler) = scheduler.filter(|_| !has_raised) else { return Ok(()) };
            while scheduler.outcome().is_none() {
                handle_signals(AbortPolicy::Immediate)?;
                std::thread::sleep(POLL_INTERVAL);
            }
            scheduler.wait()
        })
    }
}
