//! Overwriting rows.

use super::call::{Call, Operation, OperationOutput};
use super::client::compute_max_assigned_rows;
use super::context::{TableId, WorkerContext, estimate_work};
use super::exclusive::BARRIER_REQUEST;
use super::port::Port;
use super::session::Session;
use super::state::Worker;
use crate::config::Mode;
use crate::message::{ExclusiveOp, Request};
use crate::table::{Content, Keys, Partition};
use crate::{Error, Result};

/// The maximum floats gathered for one request, so that they stay in the CPU cache.
const MAX_GATHERED_FLOATS: usize = 1 << 15;

impl Worker<'_> {
    /// Overwrites the `content` of the rows of `ids` in `table` with `rows`. Of equal ids, the last wins. In a
    /// synchronous job all workers must call it together, with any ids or none, and the highest rank wins.
    ///
    /// # Errors
    /// `Invalid`, `OutOfRange` or `NotFinite` for an invalid shape, id or value. `Full` if a shard has no capacity for
    /// the new rows, in which case no row is assigned. In an [exclusive operation](Self::enter_exclusive_op) no
    /// capacity is reserved, and a full shard fails the job.
    pub fn assign<'a>(
        &mut self,
        table: TableId,
        content: Content,
        ids: &'a [u64],
        rows: &'a [f32],
    ) -> Result<impl Call<Output = ()>> {
        self.assign_columns(table, content, ids, rows, None)
    }

    /// Like [`assign`](Self::assign), with `stride` floats in each of `rows`, if it is `Some`. An activity is at the end
    /// of a row, and any other content at its start.
    pub(crate) fn assign_columns<'a>(
        &mut self,
        table: TableId,
        content: Content,
        ids: &'a [u64],
        rows: &'a [f32],
        stride: Option<usize>,
    ) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        let (entry, config) = (self.context.get_table(table)?, &self.context.config);
        let width = entry.layout.width(content);
        let stride = stride.map_or(width, |stride| stride.max(width));
        content.check_can_assign(entry.spec.lifecycle.is_enabled())?;
        entry.check_shape(rows.len(), ids.len(), stride)?;
        entry.check_ids(config.level, ids)?;
        entry.spec.check_values(config.level, &entry.name, entry.layout, (content, stride), rows)?;
        let is_collective = config.mode == Mode::Synchronous && config.workers > 1 && !self.in_exclusive_op;
        let is_reserving = entry.spec.keys == Keys::Hashed && !self.in_exclusive_op && content != Content::Activity;
        if is_reserving || is_collective {
            self.revoke_grants();
        }
        Ok(self.start_call(AssignOp {
            table: table.index,
            content,
            ids,
            rows,
            width,
            stride,
            is_collective,
            is_first_round: true,
            is_reserving,
            rejection: None,
        }))
    }
}

struct AssignOp<'a> {
    table: usize,
    content: Content,
    ids: &'a [u64],
    rows: &'a [f32],
    width: usize,
    /// The number of floats in each of `rows`.
    stride: usize,
    /// Whether the assignment enters and exits an exclusive operation itself.
    is_collective: bool,
    is_first_round: bool,
    /// Whether this round only reserves capacity for the rows.
    is_reserving: bool,
    rejection: Option<Error>,
}

impl AssignOp<'_> {
    /// Sends the rows that `partition` maps to this server. Returns `true` once all are sent.
    fn send_rows(&self, partition: Partition, session: &mut Session<'_>, port: &mut dyn Port) -> Result<bool> {
        let (outbox, next_index, width) =
            (&mut session.outboxes[self.table], &mut session.progress.sent.row, self.width);
        let offset = if self.content == Content::Activity { self.stride - width } else { 0 };
        let max_gathered_rows = (outbox.rows.limit().min(MAX_GATHERED_FLOATS) / width).max(1);
        let max_rows = compute_max_assigned_rows(port, width).min(session.ids.limit()).min(max_gathered_rows);
        loop {
            while let (true, Some(&id)) = (session.ids.len() < max_rows, self.ids.get(*next_index)) {
                if partition.find_server(id) == session.server {
                    session.ids.push(id)?;
                    outbox.rows.extend_from_slice(&self.rows[*next_index * self.stride + offset..][..width])?;
                }
                *next_index += 1;
            }
            // The gathered rows fit in one message, so it is sent whole or not at all.
            let target = (outbox.table, self.content);
            if session.ids.is_empty()
                || !session.client.send_assign(port, target, &session.ids, &outbox.rows, &mut 0)?
            {
                return Ok(session.ids.is_empty());
            }
            session.ids.clear();
            outbox.rows.clear();
        }
    }
}

impl Operation for AssignOp<'_> {
    fn estimate_work(&self, _: &WorkerContext<'_>) -> usize {
        estimate_work(self.ids.len(), self.width)
    }

    fn start_round(&self, _: &WorkerContext<'_>, session: &mut Session<'_>) -> Result<()> {
        session.ids.clear();
        session.outboxes[self.table].rows.clear();
        Ok(())
    }

    fn send_requests(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool> {
        let (table, content) = (session.outboxes[self.table].table, self.content);
        let partition = Partition::new(context.tables[self.table].spec.keys, context.config.servers);
        loop {
            let Session { client, progress, .. } = session;
            let is_sent = match progress.sent.item {
                0 if self.is_collective && self.is_first_round => {
                    client.send(port, &Request::Enter(ExclusiveOp::Assign))?
                }
                1 if self.is_reserving => {
                    return session.send_ids(port, partition, self.ids, |ids| Request::Reserve { table, ids });
                }
                1 | 2 if self.rejection.is_some() => true,
                1 if context.config.servers == 1 && self.stride == self.width => {
                    client.send_assign(port, (table, content), self.ids, self.rows, &mut progress.sent.row)?
                }
                1 => self.send_rows(partition, session, port)?,
                // A server that holds none of the ids must also record that the table is pretrained.
                2 if content == Content::Pretrained => {
                    client.send(port, &Request::Assign { table, content, ids: &[], rows: &[] })?
                }
                3 if self.is_collective => client.send(port, &Request::Exit)?,
                // The reply shows that all rows are stored, including those of the other workers.
                4 => return client.send(port, &BARRIER_REQUEST),
                _ => true,
            };
            if !is_sent {
                return Ok(false);
            }
            session.progress.sent.advance_item();
        }
    }
}

impl OperationOutput for AssignOp<'_> {
    type Output = ();

    fn end_round(&mut self, _: &mut Worker<'_>, rejection: Option<Error>) -> Result<bool> {
        self.rejection = self.rejection.take().or(rejection);
        self.is_first_round = false;
        Ok(core::mem::take(&mut self.is_reserving))
    }

    fn build_output(&mut self, _: &mut Worker<'_>) -> Result<()> {
        self.rejection.take().map_or(Ok(()), Err)
    }
}
