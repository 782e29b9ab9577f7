//! Removing rows and tables.

use super::call::{Call, Operation, OperationOutput};
use super::context::{TableId, WorkerContext, estimate_work};
use super::exclusive::BARRIER_REQUEST;
use super::port::Port;
use super::session::Session;
use super::state::Worker;
use crate::config::Mode;
use crate::message::{ExclusiveOp, Request};
use crate::table::Partition;
use crate::{Name, Result};

impl Worker<'_> {
    /// Removes the rows of `ids` from `table`, ignoring ids that have none. They then behave as if never written. In a
    /// synchronous job all workers must call it together, with any ids or none.
    ///
    /// # Errors
    /// `OutOfRange` for an id outside a ranged table, in which case no row is removed.
    pub fn remove(&mut self, table: TableId, ids: &[u64]) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        self.context.get_table(table)?.check_ids(self.context.config.level, ids)?;
        let is_synchronous = self.context.config.mode == Mode::Synchronous;
        Ok(self.start_removal(Target::Rows { table: table.index, ids }, is_synchronous))
    }

    /// Removes the table `name` from the job, with this worker's staged gradients for it, and frees its memory unless
    /// that is caller-provided. The name can then be declared again, with any settings, and old [`TableId`]s give
    /// `Closed`. It does nothing if the job has no such table.
    ///
    /// In every mode, all workers must call it together, including those that have not declared the table.
    pub fn drop_table(&mut self, name: &str) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        let name = Name::new(name)?;
        if let Some(table) = self.context.find_table(&name) {
            self.discard(table)?;
            self.release_table(table.index);
        }
        Ok(self.start_removal(Target::Table(name), true))
    }

    fn start_removal(&mut self, target: Target<'_>, needs_all_workers: bool) -> impl Call<Output = ()> {
        let is_collective = needs_all_workers && self.context.config.workers > 1 && !self.in_exclusive_op;
        if is_collective {
            self.revoke_grants();
        }
        self.start_call(RemoveOp { target, is_collective })
    }

    /// Invalidates the handles of the table at `index`, and frees its buffers.
    pub(super) fn release_table(&mut self, index: usize) {
        self.context.tables[index].is_dropped = true;
        self.release_buffers(index);
    }

    /// Frees the buffers of the table at `index`, if they are on a heap.
    pub(super) fn release_buffers(&mut self, _index: usize) {
        #[cfg(feature = "alloc")]
        if self.memory.heap().is_some() {
            use {super::grouping::Routes, super::session::Outbox};
            // Creating these allocates a few bytes at most. If that fails, the old buffers stay.
            if let Ok(routes) = Routes::new(0, 0, &mut self.memory) {
                self.context.tables[_index].routes = routes;
            }
            for session in self.sessions.iter_mut() {
                if let Ok(outbox) = Outbox::new(0, 0, &mut self.memory) {
                    session.outboxes[_index] = outbox;
                }
            }
        }
    }
}

#[allow(clippy::large_enum_variant, reason = "boxing needs an allocator")]
enum Target<'a> {
    Rows { table: usize, ids: &'a [u64] },
    Table(Name),
}

struct RemoveOp<'a> {
    target: Target<'a>,
    /// Whether the removal enters and exits an exclusive operation itself.
    is_collective: bool,
}

impl Operation for RemoveOp<'_> {
    fn estimate_work(&self, _: &WorkerContext<'_>) -> usize {
        if let Target::Rows { ids, .. } = self.target { estimate_work(ids.len(), 0) } else { 0 }
    }

    fn start_round(&self, _: &WorkerContext<'_>, session: &mut Session<'_>) -> Result<()> {
        session.ids.clear();
        Ok(())
    }

    fn send_requests(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool> {
        loop {
            let is_sent = match (session.progress.sent.item, &self.target) {
                (0, target) if self.is_collective => {
                    let operation = match target {
                        Target::Rows { .. } => ExclusiveOp::Remove,
                        Target::Table(_) => ExclusiveOp::DropTable,
                    };
                    session.client.send(port, &Request::Enter(operation))?
                }
                (1, &Target::Rows { table, ids }) => {
                    let partition = Partition::new(context.tables[table].spec.keys, context.config.servers);
                    let table = session.outboxes[table].table;
                    session.send_ids(port, partition, ids, |ids| Request::Remove { table, ids })?
                }
                (1, Target::Table(name)) => session.client.send(port, &Request::DropTable { name })?,
                (2, _) if self.is_collective => session.client.send(port, &Request::Exit)?,
                // The reply shows that the other workers' removals are complete too.
                (3, _) => return session.client.send(port, &BARRIER_REQUEST),
                _ => true,
            };
            if !is_sent {
                return Ok(false);
            }
            session.progress.sent.advance_item();
        }
    }
}

impl OperationOutput for RemoveOp<'_> {
    type Output = ();

    fn build_output(&mut self, _: &mut Worker<'_>) -> Result<()> {
        Ok(())
    }
}
