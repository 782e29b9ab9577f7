//! The part of a worker's state that all sessions read during a call.

use fearless_simd::Level;

use super::grouping::Routes;
use crate::config::{Limits, Mode};
use crate::memory::Buffer;
use crate::optim::{Optimizer, OptimizerSignature};
use crate::table::{RowLayout, TableSpec};
use crate::{Error, Name, Result, error};

/// A worker's rank and its job's settings.
#[derive(Clone, Copy, Debug)]
pub struct WorkerConfig {
    /// The worker's rank, or `None` for a reader, which only pulls.
    pub rank: Option<usize>,
    /// The number of workers in the job.
    pub workers: usize,
    /// The number of servers in the job.
    pub servers: usize,
    /// The job's consistency mode.
    pub mode: Mode,
    /// The worker's limits. Only `tables` and `ids` apply.
    pub limits: Limits,
    /// The SIMD level to use.
    pub level: Level,
}

impl WorkerConfig {
    /// Configures the only worker of a synchronous job with one server.
    pub const fn new(limits: Limits) -> Self {
        Self { rank: Some(0), workers: 1, servers: 1, mode: Mode::Synchronous, limits, level: Level::baseline() }
    }
}

/// A worker's handle to a table. Handles are ordered by declaration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TableId {
    /// Distinguishes the tables that have had the same `index`.
    pub(super) serial: u32,
    pub(super) index: usize,
    pub(super) worker_id: usize,
}

pub(super) struct WorkerContext<'m> {
    pub(super) config: WorkerConfig,
    /// Distinguishes this worker's handles from another's: the address of its sessions, which never move.
    pub(super) worker_id: usize,
    pub(super) tables: Buffer<'m, Table<'m>>,
    /// The number of tables that were added to `tables`, including dropped ones.
    pub(super) declared_count: u32,
    /// The result of `Ports::collectives_entered` at the last poll.
    pub(super) collective_count: u64,
    /// The number of steps that were committed or aborted.
    pub(super) step_count: u64,
    /// The number of rejected steps that were reported to the caller.
    pub(super) epoch: u32,
    /// The indexes of the tables pushed to since the last step.
    pub(super) pushed_tables: Buffer<'m, usize>,
    /// For each position of a pooled push: its bag and factor. Of a pooled pull: its server and row index there.
    pub(super) position_map: Buffer<'m, [u32; 2]>,
}

impl<'m> WorkerContext<'m> {
    pub(super) fn get_table(&self, table: TableId) -> Result<&Table<'m>> {
        match self.tables.get(table.index).filter(|_| table.worker_id == self.worker_id) {
            None => Err(error!(Invalid, "the table belongs to another worker")),
            Some(entry) if entry.serial != table.serial => Err(error!(Closed, "the table was dropped")),
            Some(entry) if entry.is_dropped => {
                Err(error!(Closed("the table was dropped"), "table {} was dropped", entry.name))
            }
            Some(entry) => Ok(entry),
        }
    }

    /// The handles of the tables that are not dropped.
    pub(super) fn iter_table_ids(&self) -> impl Iterator<Item = TableId> {
        let tables = self.tables.iter().enumerate().filter(|(_, table)| !table.is_dropped);
        tables.map(|(index, table)| TableId { serial: table.serial, index, worker_id: self.worker_id })
    }

    pub(super) fn find_table(&self, name: &Name) -> Option<TableId> {
        self.iter_table_ids().find(|table| self.tables[table.index].name == *name)
    }
}

/// A worker's state for one table.
pub(super) struct Table<'m> {
    pub(super) name: Name,
    pub(super) serial: u32,
    /// Whether the entry is unused. The next new table replaces it.
    pub(super) is_dropped: bool,
    pub(super) spec: TableSpec,
    pub(super) layout: RowLayout,
    pub(super) optimizer_signature: Option<OptimizerSignature>,
    pub(super) routes: Routes<'m>,
    /// Whether `spec.lr` was set, by a declaration with an optimizer or by `set_lr`.
    pub(super) has_lr: bool,
    pub(super) is_pushed: bool,
    /// Set while a pull's arguments are validated, to detect a table that occurs twice.
    pub(super) is_pulled: bool,
    /// How far each `Population` exceeded `max_rows` before the last step, which predicts the next.
    pub(super) last_excess: [u32; 2],
}

impl Table<'_> {
    pub(super) fn get_optimizer(&self) -> Result<Optimizer> {
        self.spec
            .optimizer
            .ok_or_else(|| error!(Invalid("the table has no optimizer"), "table {} has no optimizer", self.name))
    }

    pub(super) fn add_error_context(&self, cause: &Error) -> Error {
        cause.context(format_args!("table {}", self.name))
    }

    pub(super) fn check_ids(&self, level: Level, ids: &[u64]) -> Result<()> {
        self.spec.check_ids(level, &self.name, ids)
    }

    /// Returns an `Invalid` error unless `float_count` equals `row_count` rows of `width`.
    pub(super) fn check_shape(&self, float_count: usize, row_count: usize, width: usize) -> Result<()> {
        crate::table::check_shape(&self.name, float_count, row_count, width)
    }
}

/// Estimates the cost of a call in floats. Looking up a row costs about as much as copying 16 floats.
pub(super) fn estimate_work(id_count: usize, width: usize) -> usize {
    id_count.saturating_mul(width + 16)
}
