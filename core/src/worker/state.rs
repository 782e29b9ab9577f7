//! The `Worker` type, and its methods that contact no server.

use core::fmt;

use super::client::send_failure;
use super::context::{Table, TableId, WorkerConfig, WorkerContext};
use super::grouping::Routes;
use super::ports::Ports;
use super::session::{Outbox, Session};
use crate::log::log;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes, sum_sizes_over};
use crate::optim::OptimizerSignature;
use crate::table::{RowLayout, TableSpec};
use crate::{Error, Result, ensure};

impl WorkerConfig {
    /// The bytes of caller-provided memory that this worker needs to declare `tables`.
    pub const fn storage_bytes(&self, tables: &[TableSpec]) -> usize {
        let (limits, servers) = (&self.limits, self.servers);
        let outbox_bytes = sum_sizes_over!(tables, |spec| Outbox::storage_bytes(limits.ids, spec.dim));
        sum_sizes([
            bytes_for::<Session<'_>>(servers),
            sum_sizes([Session::storage_bytes(limits), outbox_bytes]).saturating_mul(servers),
            bytes_for::<Table<'_>>(limits.tables),
            bytes_for::<usize>(limits.tables),
            bytes_for::<[u32; 2]>(limits.ids),
            Routes::storage_bytes(limits.ids, servers).saturating_mul(tables.len()),
        ])
    }
}

/// The state machine of a worker or a reader.
///
/// [`declare`](Self::declare) tables, repeat [`pull`](Self::pull), [`push`](Self::push) and [`step`](Self::step), and
/// then [`finish`](Self::finish). A method that contacts the servers returns a [`Call`](super::Call) to poll.
///
/// An error that leaves [`failure`](Self::failure) as `None` has changed no row, and the worker stays usable. Any other
/// error fails the job, and every later call returns it. A method that takes a [`TableId`] returns an `Invalid` error
/// for another worker's and `Closed` for a dropped table's, and one that writes returns `Denied` for a reader.
pub struct Worker<'m> {
    pub(super) context: WorkerContext<'m>,
    pub(super) sessions: Buffer<'m, Session<'m>>,
    pub(super) memory: Memory<'m>,
    /// Whether a call has started and not completed.
    pub(super) in_call: bool,
    pub(super) in_exclusive_op: bool,
    /// Whether every server has capacity for the staged step, which must now be committed or aborted.
    pub(super) is_step_prepared: bool,
    pub(super) failure: Option<Error>,
}

impl<'m> Worker<'m> {
    /// Creates a worker with no tables, whose buffers come from `memory`.
    ///
    /// # Errors
    /// `Invalid` if `config.servers` is 0 or `config.limits` is out of range; `Full` if `memory` is too small.
    pub fn new(config: WorkerConfig, mut memory: Memory<'m>) -> Result<Self> {
        let (servers, limits) = (config.servers, config.limits);
        ensure!(servers > 0, Invalid, "servers must be >= 1, got 0");
        limits.check()?;
        let mut sessions = memory.buffer(servers)?;
        (0..servers).try_for_each(|server| sessions.push(Session::new(server, &limits, &mut memory)?))?;
        let context = WorkerContext {
            config,
            worker_id: sessions.as_ptr().addr(),
            tables: memory.buffer(limits.tables)?,
            declared_count: 0,
            collective_count: 0,
            step_count: 0,
            epoch: 0,
            pushed_tables: memory.buffer(limits.tables)?,
            position_map: memory.buffer(limits.ids)?,
        };
        Ok(Self {
            context,
            sessions,
            memory,
            in_call: false,
            in_exclusive_op: false,
            is_step_prepared: false,
            failure: None,
        })
    }

    /// The configuration that was passed to [`new`](Self::new).
    pub fn config(&self) -> &WorkerConfig {
        &self.context.config
    }

    /// The tables that this worker has declared and not dropped, in unspecified order.
    pub fn tables(&self) -> impl Iterator<Item = TableId> {
        self.context.iter_table_ids()
    }

    /// The name of `table`.
    pub fn name(&self, table: TableId) -> Result<&str> {
        Ok(&self.context.get_table(table)?.name)
    }

    /// The settings of `table`, with this worker's current learning rate.
    pub fn spec(&self, table: TableId) -> Result<&TableSpec> {
        Ok(&self.context.get_table(table)?.spec)
    }

    /// The row layout of `table`.
    pub fn layout(&self, table: TableId) -> Result<RowLayout> {
        Ok(self.context.get_table(table)?.layout)
    }

    /// The signature of the custom optimizer that the servers run for `table`; `None` for any other optimizer.
    pub fn optimizer_signature(&self, table: TableId) -> Result<Option<OptimizerSignature>> {
        Ok(self.context.get_table(table)?.optimizer_signature)
    }

    /// Sets the learning rate `lr` with which this worker's next steps update `table`.
    ///
    /// # Errors
    /// `Invalid` if `table` has no optimizer, or the optimizer does not accept `lr`.
    pub fn set_lr(&mut self, table: TableId, lr: f32) -> Result<()> {
        let entry = self.context.get_table(table)?;
        entry.get_optimizer()?.check_lr(lr).map_err(|cause| entry.add_error_context(&cause))?;
        let entry = &mut self.context.tables[table.index];
        (entry.spec.lr, entry.has_lr) = (lr, true);
        Ok(())
    }

    /// Fails the job with `cause` and notifies the servers through `ports`, unless the job has failed or this worker
    /// has finished. A reader fails only itself. Returns the first error.
    pub fn fail(&mut self, cause: Error, ports: &mut dyn Ports) -> Error {
        if self.failure.is_none() && self.context.config.rank.is_some() {
            log!(error, "the worker's job failed: {}", cause);
            ports.visit_sessions(&mut self.sessions, 0, &|_, port| send_failure(port, &cause));
        }
        self.failure.get_or_insert(cause).clone()
    }

    /// The error that every call now returns: the job's first failure, or `Closed` after `finish`.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub(super) fn check_usable(&self) -> Result<()> {
        if let Some(cause) = &self.failure {
            return Err(cause.clone());
        }
        ensure!(!self.in_call, Closed, "an earlier call was dropped before it completed");
        Ok(())
    }

    pub(super) fn check_can_step(&self) -> Result<()> {
        self.check_usable()?;
        ensure!(self.context.config.rank.is_some(), Denied, "a reader can only pull");
        Ok(())
    }

    pub(super) fn check_can_write(&self) -> Result<()> {
        self.check_can_step()?;
        self.check_not_prepared()
    }

    pub(super) fn check_not_prepared(&self) -> Result<()> {
        ensure!(!self.is_step_prepared, Invalid, "`prepare_step` must be followed by `step` or `abort_step`");
        Ok(())
    }

    /// Removes the rejections of all sessions, and returns the first.
    #[inline]
    pub(super) fn take_rejection(sessions: &mut [Session<'_>]) -> Option<Error> {
        if sessions.iter().all(|session| session.client.rejection.is_none()) {
            return None;
        }
        sessions.iter_mut().filter_map(|session| session.client.rejection.take()).reduce(|first, _| first)
    }
}

impl fmt::Debug for Worker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("config", self.config()).field("failure", &self.failure).finish_non_exhaustive()
    }
}
