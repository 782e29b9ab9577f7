//! A small recommender model, its generated data, and the optimizers to test with it. Microcontrollers and hosts run
//! the same training, and their results must be bit-identical.

#![no_std]

use embersync_core::Result;
use embersync_core::memory::Arena;
use embersync_core::optim::{Adagrad, Adam, Ftrl, Optimizer, Sgd};
use embersync_core::server::{Limits, Server, ServerConfig};
use embersync_core::table::{Content, Init, TableSpec, digest};
use embersync_core::worker::{Call, Direct, Ports, Pull, TableId, Worker, WorkerConfig};

/// All six optimizers, and the settings that select other code paths in them.
const OPTIMIZERS: [Optimizer; 9] = [
    Optimizer::Sgd(Sgd { momentum: 0.0 }),
    Optimizer::Sgd(Sgd { momentum: 0.5 }),
    Optimizer::Adagrad(Adagrad::DEFAULT),
    Optimizer::RowwiseAdagrad(Adagrad::DEFAULT),
    Optimizer::Adam(Adam::DEFAULT),
    Optimizer::Adam(Adam { beta1: 0.5, beta2: 0.9, eps: 1e-4, weight_decay: 0.1, nesterov: true, eps_corrected: true }),
    Optimizer::LazyAdam(Adam::DEFAULT),
    Optimizer::Ftrl(Ftrl { l1: 0.001, l2: 0.1, ..Ftrl::DEFAULT }),
    Optimizer::Ftrl(Ftrl { lr_power: -0.3, ..Ftrl::DEFAULT }),
];

/// The table name for each optimizer.
pub const TABLE_NAMES: [&str; OPTIMIZERS.len()] =
    ["sgd", "momentum", "adagrad", "rowwise-adagrad", "adam", "nadamw", "lazy-adam", "ftrl", "ftrl-power"];

/// The tables that are trained over a UART.
pub const TABLES: [TableSpec; OPTIMIZERS.len()] = {
    let (mut tables, mut index) = ([TableSpec::hashed(DIM); OPTIMIZERS.len()], 0);
    while index < tables.len() {
        (tables[index], index) = (build_spec(index, DIM), index + 1);
    }
    tables
};

/// The ids are `0..ROW_COUNT`: users are even and items odd. The last two are never trained.
pub const ROW_COUNT: u64 = 24;
/// The number of ids in a batch.
pub const BATCH_ID_COUNT: usize = 4;
/// The row width of [`TABLES`].
pub const DIM: usize = 6;
/// The number of steps over a UART. Rare rows stay idle for longer than the shorter optimizer horizons.
pub const STEP_COUNT: u64 = 80;
/// The number of steps of [`train_locally`]. A row stays idle for longer than Adam's default horizon.
pub const LONG_STEP_COUNT: u64 = 400;

/// Returns the table for the optimizer at `index`. Key spaces and initialisers alternate.
const fn build_spec(index: usize, dim: usize) -> TableSpec {
    let keys = if index.is_multiple_of(2) { TableSpec::hashed(dim) } else { TableSpec::ranged(ROW_COUNT, dim) };
    let init = match index % 3 {
        0 => Init::Uniform { low: -0.3, high: 0.3 },
        _ => Init::Normal { mean: 0.01, std: 0.2 },
    };
    keys.init(init).seed(index as u64).with_optimizer(OPTIMIZERS[index], get_learning_rate(0))
}

/// Returns the learning rate of `step`, which differs in every step.
pub const fn get_learning_rate(step: u64) -> f32 {
    0.1 / (1.0 + step as f32 / 50.0)
}

/// Two ratings, each of an item by a user.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    /// User, item, user, item.
    pub ids: [u64; BATCH_ID_COUNT],
}

impl Batch {
    /// Generates the batch of `step`. Low ids are the most frequent, and two ids occur only in step 0.
    pub fn for_step(step: u64) -> Self {
        let bits = (step + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
        let generate_id = |position: usize| {
            2 * u64::from((bits[position] % 10).min(bits[position + BATCH_ID_COUNT] % 10)) + position as u64 % 2
        };
        Self { ids: if step == 0 { [20, 21, 0, 1] } else { core::array::from_fn(generate_id) } }
    }

    /// Returns the gradients of the squared error of each rating, which is predicted as a dot product of `rows`.
    pub fn compute_gradients<const DIM: usize>(
        &self,
        rows: &[[f32; DIM]; BATCH_ID_COUNT],
    ) -> [[f32; DIM]; BATCH_ID_COUNT] {
        core::array::from_fn(|position| {
            let (user, item) = (position & !1, position | 1);
            let predicted: f32 = rows[user].iter().zip(&rows[item]).map(|(user, item)| user * item).sum();
            let rating = if (self.ids[user] + self.ids[item]).is_multiple_of(3) { 1.0 } else { -0.5 };
            rows[position ^ 1].map(|other| (predicted - rating) * other)
        })
    }

    /// Trains `table` on this batch for one step. `idle` is called while a call is pending.
    pub fn train<const DIM: usize, P: Ports>(
        &self,
        worker: &mut Worker<'_>,
        table: TableId,
        ports: &mut P,
        mut idle: impl FnMut(&mut P) -> Result<()>,
    ) -> Result<()> {
        let mut rows = [[0.0; DIM]; BATCH_ID_COUNT];
        worker.pull(&mut [Pull::new(table, &self.ids, rows.as_flattened_mut())])?.wait(ports, &mut idle)?;
        worker.push(table, &self.ids, None, self.compute_gradients(&rows).as_flattened(), ports)?;
        worker.step()?.wait(ports, idle)
    }
}

/// Returns a hash of the weights and optimizer state of all rows of `table`, including unwritten ones.
pub fn compute_digest<P: Ports>(
    worker: &mut Worker<'_>,
    table: TableId,
    ports: &mut P,
    mut idle: impl FnMut(&mut P) -> Result<()>,
) -> Result<u64> {
    let row = &mut [0.0; 3 * MAX_DIM][..worker.layout(table)?.width(Content::WithState)];
    (0..ROW_COUNT).try_fold(0, |sum: u64, id| {
        worker.pull(&mut [Pull::new(table, &[id], row).content(Content::WithState)])?.wait(ports, &mut idle)?;
        Ok(sum.wrapping_add(digest(&[id], row)))
    })
}

const MAX_DIM: usize = 64;
const LIMITS: Limits = Limits { tables: 1, ids: 16, rows: ROW_COUNT as usize, quota: 1 << 16, readers: 0 };
/// Adam with its defaults has the longest history.
const LARGEST_TABLES: [TableSpec; 1] = [build_spec(4, MAX_DIM)];

/// Runs `job` with a worker and an in-process server, which have memory for one table of [`ROW_COUNT`] rows.
pub fn run_local_job<T>(job: impl FnOnce(&mut Worker<'_>, &mut [Direct<'_, '_>; 1]) -> Result<T>) -> Result<T> {
    const SERVER_CONFIG: ServerConfig<'_> = ServerConfig::new(LIMITS);
    const WORKER_CONFIG: WorkerConfig = WorkerConfig::new(LIMITS);
    let mut server_storage = Arena::<{ SERVER_CONFIG.storage_bytes(&LARGEST_TABLES) }>::EMPTY;
    let mut worker_storage = Arena::<{ WORKER_CONFIG.storage_bytes(&LARGEST_TABLES) }>::EMPTY;
    let server = &mut Server::new(SERVER_CONFIG, server_storage.memory())?;
    job(&mut Worker::new(WORKER_CONFIG, worker_storage.memory())?, &mut [Direct { server, peer: 0 }])
}

/// The idle function of a single worker with direct ports. Its calls are never pending, so this returns an error.
pub fn reject_wait<P>(_: &mut P) -> Result<()> {
    Err(embersync_core::error!(Invalid, "a direct call had to wait"))
}

/// Trains each optimizer's table for [`LONG_STEP_COUNT`] steps, at widths that have specialised kernels and at one that
/// is not a multiple of the vector width. `report` receives the table's name, the width, and the initial and final
/// digests.
pub fn train_locally(mut report: impl FnMut(&str, usize, [u64; 2])) -> Result<()> {
    fn train_table<const DIM: usize>(index: usize) -> Result<(usize, [u64; 2])> {
        run_local_job(|worker, ports| {
            let table = worker.declare(TABLE_NAMES[index], &build_spec(index, DIM))?.wait(ports, reject_wait)?;
            let initial_digest = compute_digest(worker, table, ports, reject_wait)?;
            for step in 0..LONG_STEP_COUNT {
                worker.set_lr(table, get_learning_rate(step))?;
                Batch::for_step(step).train::<DIM, _>(worker, table, ports, reject_wait)?;
            }
            Ok((DIM, [initial_digest, compute_digest(worker, table, ports, reject_wait)?]))
        })
    }
    for (index, name) in TABLE_NAMES.into_iter().enumerate() {
        for train_table in [train_table::<1>, train_table::<16>, train_table::<23>, train_table::<MAX_DIM>] {
            let (dim, digests) = train_table(index)?;
            report(name, dim, digests);
        }
    }
    Ok(())
}
