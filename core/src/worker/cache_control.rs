//! The calls that only a cache accepts.

use super::call::{Call, Operation, OperationOutput};
use super::context::{TableId, WorkerContext};
use super::port::Port;
use super::session::Session;
use super::state::Worker;
use crate::Result;
use crate::message::{LeaseEvent, Request};
use crate::table::Partition;

impl Worker<'_> {
    /// Notifies a [cache](crate::cache) that the batch with number `batch` will use `ids` of `table`. Their rows are
    /// prefetched as capacity allows, earlier batches first, and stay pinned until the batch is retired.
    ///
    /// # Errors
    /// `OutOfRange` if an id is outside a ranged table.
    pub fn announce(&mut self, table: TableId, batch: u64, ids: &[u64]) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        self.context.get_table(table)?.check_ids(self.context.config.level, ids)?;
        Ok(self.start_call(AnnounceOp { table: table.index, batch: batch as u32, ids }))
    }

    /// Notifies a cache that the announced `batch` is complete: its step is committed, or it needs none.
    pub fn retire(&mut self, batch: u64) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        Ok(self.start_broadcast(move |_| Request::Retire { batch: batch as u32 }))
    }

    /// Makes every owner of the cached `table` write back its modified rows. The job's workers can then read the table
    /// from the servers, until its next step or assignment.
    pub fn flush(&mut self, table: TableId) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        self.context.get_table(table)?;
        let event = LeaseEvent::Flush;
        Ok(self.start_broadcast(move |session| Request::Lease { table: session.outboxes[table.index].table, event }))
    }
}

struct AnnounceOp<'a> {
    table: usize,
    batch: u32,
    ids: &'a [u64],
}

impl Operation for AnnounceOp<'_> {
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
        let (table, batch) = (session.outboxes[self.table].table, self.batch);
        if port.max_payload().is_none() && context.config.servers == 1 {
            return session.client.send(port, &Request::Announce { table, batch, ids: self.ids });
        }
        let partition = Partition::new(context.tables[self.table].spec.keys, context.config.servers);
        session.send_ids(port, partition, self.ids, |ids| Request::Announce { table, batch, ids })
    }
}

impl OperationOutput for AnnounceOp<'_> {
    type Output = ();

    fn build_output(&mut self, _: &mut Worker<'_>) -> Result<()> {
        Ok(())
    }
}
