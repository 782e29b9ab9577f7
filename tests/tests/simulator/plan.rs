//! The parameters of a simulated job, and the data that its workers compute.

use std::time::Duration;

use embersync::{Init, Level, Lifecycle, Limits, Mode, Sgd, TableSpec, Timeouts};
use embersync_core::link::compute_record_size;
use embersync_core::scheduler::{Address, Identity, Role, Size};
use embersync_core::server::ServerConfig;
use embersync_core::table::{Keys, Partition};
use embersync_core::worker::WorkerConfig;
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::world::NetworkConditions;

pub(crate) const TIMEOUTS: Timeouts = Timeouts { fail: Duration::from_secs(60), ..Timeouts::DEFAULT };

/// The size of the id range of the weights table.
pub(crate) const ID_COUNT: u64 = 300;

const MAX_SHARD_ROWS: usize = 700;

/// Process 0 is the scheduler. The workers follow, and then the servers.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) seed: u64,
    pub(crate) size: Size,
    pub(crate) mode: Mode,
    /// The number of steps of each worker, by rank.
    pub(crate) step_counts: Vec<u64>,
    pub(crate) weights: TableSpec,
    /// The rank and step at which a worker first attempts a step that exceeds the row limit.
    pub(crate) oversized_step: Option<(usize, u64)>,
    /// The step in which each worker removes its [`list_removed_ids`](Self::list_removed_ids), after its pull.
    pub(crate) removal_step: Option<u64>,
    pub(crate) max_frame: usize,
    pub(crate) window: usize,
    pub(crate) network: NetworkConditions,
    pub(crate) max_step_duration: Duration,
}

impl Plan {
    pub(crate) fn sample(seed: u64, workers: u32, servers: u32, max_steps: u64) -> Self {
        let mut random = Random(seed);
        let step_counts =
            (0..workers).map(|_| max_steps - random.next_below(2) * random.next_below(max_steps + 1)).collect();
        let mut sample_index = |len: usize| random.next_below(len as u64) as usize;
        let (optimizers, max_frame) = (list_optimizers(), [256, 512, 2048][sample_index(3)]);
        let weights = if sample_index(2) == 0 {
            TableSpec::hashed(1 + sample_index(9))
        } else {
            TableSpec::ranged(ID_COUNT, 1 + sample_index(9))
        };
        let mode = [Mode::Synchronous, Mode::Synchronous, Mode::Stale(sample_index(3) as u64), Mode::Asynchronous]
            [sample_index(4)];
        // In stale mode an aborted step counts toward the bound, which the clock table cannot observe.
        let can_reject = weights.keys == Keys::Hashed && !matches!(mode, Mode::Stale(_));
        let oversized_step =
            can_reject.then(|| (sample_index(workers as usize), sample_index(max_steps as usize) as u64));
        // A worker repeats a rejected step, and would then pull the rows that it had removed.
        let removal_step = Some(sample_index(2 * max_steps as usize) as u64)
            .filter(|&step| mode == Mode::Synchronous && oversized_step.is_none_or(|(_, oversized)| oversized != step));
        let lifecycle = Lifecycle {
            min_count: 1 + sample_index(2) as u32,
            ttl_steps: [None, Some(2)][sample_index(2)],
            max_rows: [None, Some(15)][sample_index(2)],
        };
        let has_lifecycle = weights.keys == Keys::Hashed && mode == Mode::Synchronous;
        let weights = if has_lifecycle { TableSpec { lifecycle, ..weights } } else { weights };
        Self {
            seed,
            size: Size { workers, servers },
            mode,
            oversized_step,
            removal_step,
            step_counts,
            weights: weights
                .init(Init::Normal { mean: 0.0, std: 0.1 })
                .optimizer(optimizers[sample_index(optimizers.len())], 0.05),
            max_frame,
            window: compute_record_size(max_frame) * (1 + sample_index(3)),
            network: NetworkConditions {
                max_delay: Duration::from_micros([0, 300, 20_000][sample_index(3)]),
                max_chunk_len: [7, 100, 100_000][sample_index(3)],
            },
            // The last value exceeds the heartbeat timeout.
            max_step_duration: Duration::from_millis([0, 1, 1, 30, 30, 30, 400, 15_000][sample_index(8)]),
        }
    }

    pub(crate) fn process_count(&self) -> usize {
        (1 + self.size.workers + self.size.servers) as usize
    }

    pub(crate) fn get_identity(&self, process: usize) -> Identity {
        let (role, rank) = match process as u32 {
            0 => (Role::Scheduler, 0),
            index if index <= self.size.workers => (Role::Worker, index - 1),
            index => (Role::Server, index - 1 - self.size.workers),
        };
        Identity { role, rank, address: Address::new(&format!("{process:03}")).unwrap() }
    }

    pub(crate) fn build_server_config(&self, server: usize, servers: usize) -> ServerConfig<'static> {
        let (workers, mode) = (self.size.workers as usize, self.mode);
        // The limit leaves capacity for grants in some steps, and requires `Prepare` in others.
        let limits = Limits { rows: MAX_SHARD_ROWS, ..Limits::DEFAULT };
        ServerConfig { server, servers, workers, mode, timeouts: TIMEOUTS, ..ServerConfig::new(limits) }
    }

    pub(crate) fn build_worker_config(&self, rank: Option<usize>, servers: usize) -> WorkerConfig {
        let (workers, mode) = (self.size.workers as usize, self.mode);
        WorkerConfig { rank, workers, servers, mode, limits: Limits::DEFAULT, level: Level::baseline() }
    }

    /// A table with one row per worker and server, which each commit of that worker increments.
    pub(crate) fn build_clock_spec(&self) -> TableSpec {
        let rows = u64::from(self.size.workers * self.size.servers);
        TableSpec::ranged(rows, 1).init(Init::Constant(0.0)).optimizer(Sgd::default(), 1.0)
    }

    pub(crate) fn clock_ids(&self, rank: usize) -> std::ops::Range<u64> {
        let servers = u64::from(self.size.servers);
        rank as u64 * servers..(rank as u64 + 1) * servers
    }

    pub(crate) fn sample_ids(&self, rank: usize, step: u64) -> Vec<u64> {
        let mut random = Random(self.seed ^ (rank as u64) << 32 ^ step << 48);
        let id_count = random.next_below(60) as usize;
        random.sample_skewed_ids(id_count, ID_COUNT)
    }

    /// Half of the ids that the worker `rank` pulls in `step`.
    pub(crate) fn list_removed_ids(&self, rank: usize, step: u64) -> Vec<u64> {
        self.sample_ids(rank, step).into_iter().filter(|id| id % 2 == 0).collect()
    }

    /// One more id than the last server has capacity for, and a few ids for the other servers.
    pub(crate) fn list_oversized_ids(&self) -> Vec<u64> {
        let servers = self.size.servers as usize;
        let is_on_last_server = |id: &u64| Partition::new(Keys::Hashed, servers).find_server(*id) == servers - 1;
        (0..20).chain((ID_COUNT..).filter(is_on_last_server).take(MAX_SHARD_ROWS + 1)).collect()
    }

    /// The gradients depend on the pulled `rows`, so a wrong read changes the final weights.
    pub(crate) fn compute_gradients(rank: usize, rows: &[f32]) -> Vec<f32> {
        rows.iter().map(|weight| 1.7 * weight - 0.1 / (1 + rank) as f32).collect()
    }
}
