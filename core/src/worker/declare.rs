//! Declaring tables.

use super::call::{Call, Operation, OperationOutput};
use super::client::{build_unexpected_reply_error, merge_declarations};
use super::context::{Table, TableId, WorkerContext};
use super::grouping::Routes;
use super::port::Port;
use super::session::{Outbox, Session};
use super::state::Worker;
use crate::memory::Buffer;
use crate::message::Declared;
use crate::table::TableSpec;
use crate::{Error, Name, Result, ensure};

impl Worker<'_> {
    /// Creates the table `name` with `spec`, or joins it if it exists with the same settings. A table without an
    /// optimizer gets the one in `spec`. A learning rate that this worker has already set is kept.
    ///
    /// # Errors
    /// `Invalid` for an invalid `name` or `spec`, `Mismatch` if the table exists with other settings, and `Full` if it
    /// exceeds a limit. No server keeps a declaration that fails.
    pub fn declare(&mut self, name: &str, spec: &TableSpec) -> Result<impl Call<Output = TableId>> {
        self.check_usable()?;
        let name = Name::new(name)?;
        spec.check().map_err(|cause| cause.context(format_args!("table {name}")))?;
        Ok(self.start_call(DeclareOp { name, spec: Some(*spec), result: None }))
    }

    /// Joins the existing table `name`, whatever its settings, with a learning rate of 0.
    ///
    /// # Errors
    /// `Invalid` if the job has no table `name`.
    pub fn open(&mut self, name: &str) -> Result<impl Call<Output = TableId>> {
        self.check_usable()?;
        Ok(self.start_call(DeclareOp { name: Name::new(name)?, spec: None, result: None }))
    }
}

struct DeclareOp {
    name: Name,
    spec: Option<TableSpec>,
    /// The result of the first round. After an error, a second round retracts the declaration.
    result: Option<Result<TableId>>,
}

impl DeclareOp {
    /// The declared learning rate, if the declaration has an optimizer.
    fn get_declared_lr(&self) -> Option<f32> {
        self.spec.filter(|spec| spec.optimizer.is_some()).map(|spec| spec.lr)
    }

    /// Adds or updates the worker's table from the servers' replies.
    fn register_table(&self, worker: &mut Worker<'_>) -> Result<TableId> {
        let name = &self.name;
        let (declared, layout) = merge_declarations(name, worker.sessions.iter().map(|session| &session.client))?;
        let Declared { mut spec, optimizer_signature, .. } = declared;
        let mut existing_index = worker.context.find_table(name).map(|table| table.index);
        // A reader's table has a new number if the workers have dropped it and declared its name again.
        let has_new_number = |index: &mut usize| {
            let get_number = |session: &Session<'_>| session.client.declared.map(|declared| declared.table);
            worker.sessions.iter().any(|session| get_number(session) != Some(session.outboxes[*index].table))
        };
        if let Some(index) = existing_index.take_if(has_new_number) {
            worker.release_table(index);
        }
        let Worker { context, sessions, memory, .. } = worker;
        let WorkerContext { config, worker_id, tables, declared_count, .. } = context;
        // A load may have changed the table's initializer and seed.
        let previous = existing_index.map(|index| TableSpec { init: spec.init, seed: spec.seed, ..tables[index].spec });
        let is_compatible = self.spec.iter().chain(&previous).all(|expected| expected.find_difference(&spec).is_none());
        ensure!(
            is_compatible,
            Corrupt("servers have different settings for a table"),
            "a server replied with different settings for table {name}"
        );

        let index = existing_index.or_else(|| tables.iter().position(|table| table.is_dropped)).unwrap_or(tables.len());
        let (max_tables, max_ids) = (config.limits.tables, config.limits.ids);
        ensure!(
            index < max_tables,
            Full("too many tables"),
            "table {name} exceeds the worker's limit of {max_tables} tables"
        );
        for session in sessions.iter_mut() {
            if existing_index.is_none() {
                replace_or_push(&mut session.outboxes, index, Outbox::new(max_ids, spec.dim, memory)?)?;
            }
            session.outboxes[index].table = session.client.declared.ok_or_else(build_unexpected_reply_error)?.table;
        }
        let current_lr = existing_index.filter(|&index| tables[index].has_lr).map(|index| tables[index].spec.lr);
        let lr = current_lr.or(self.get_declared_lr());
        let has_lr = lr.is_some();
        spec.lr = lr.unwrap_or(0.0);
        if existing_index.is_none() {
            let (name, routes) = (name.clone(), Routes::new(max_ids, config.servers, memory)?);
            let (serial, is_dropped, is_pushed, is_pulled) = (*declared_count, false, false, false);
            let table = Table {
                name,
                serial,
                is_dropped,
                spec,
                layout,
                optimizer_signature,
                routes,
                has_lr,
                is_pushed,
                is_pulled,
                last_excess: [0; 2],
            };
            replace_or_push(tables, index, table)?;
            *declared_count = serial.wrapping_add(1);
        }
        let table = &mut tables[index];
        (table.spec, table.layout, table.optimizer_signature, table.has_lr) =
            (spec, layout, optimizer_signature, has_lr);
        Ok(TableId { serial: table.serial, index, worker_id: *worker_id })
    }
}

/// Stores `value` at `index`, which is at most the length of `buffer`.
fn replace_or_push<T>(buffer: &mut Buffer<'_, T>, index: usize, value: T) -> Result<()> {
    let Some(entry) = buffer.get_mut(index) else { return buffer.push(value) };
    *entry = value;
    Ok(())
}

impl Operation for DeclareOp {
    fn send_requests(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool> {
        if self.result.is_none() {
            return session.client.send_declare(port, &self.name, self.spec);
        }
        // Only the part that this worker had not declared before is retracted.
        match context.find_table(&self.name).map(|table| &context.tables[table.index]) {
            Some(table) if table.spec.optimizer.is_some() || self.get_declared_lr().is_none() => Ok(true),
            existing => session.client.send_retract(port, existing.is_some()),
        }
    }
}

impl OperationOutput for DeclareOp {
    type Output = TableId;

    fn end_round(&mut self, worker: &mut Worker<'_>, rejection: Option<Error>) -> Result<bool> {
        if self.result.is_some() {
            return Ok(false);
        }
        Ok(self.result.insert(rejection.map_or_else(|| self.register_table(worker), Err)).is_err())
    }

    fn build_output(&mut self, _: &mut Worker<'_>) -> Result<TableId> {
        self.result.take().unwrap_or_else(|| Err(build_unexpected_reply_error()))
    }
}
