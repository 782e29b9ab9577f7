//! Reading and setting a table's state other than its rows: step count, recent learning rates and initializer.

use super::call::{Call, Operation, OperationOutput};
use super::client::build_unexpected_reply_error;
use super::context::{Table, TableId, WorkerContext};
use super::port::Port;
use super::session::{Response, Session};
use super::state::Worker;
use crate::message::{MAX_RATES, Request};
use crate::optim::{Rates, Timeline};
use crate::table::Init;
use crate::{Result, ensure};

impl Worker<'_> {
    /// Returns the timeline of `table` on server 0, and the number of learning rates that were written to the start of
    /// `rates`, beginning at index `skip`. Repeat the call, with no step in between, until all [`Timeline::rates`] are
    /// read.
    pub fn get_timeline(
        &mut self,
        table: TableId,
        skip: usize,
        rates: &mut [f32],
    ) -> Result<impl Call<Output = (Timeline, usize)>> {
        self.request_rates(table, skip, rates, false, |timeline, count| (timeline, count))
    }

    /// Writes the learning rates of the steps since the [mark](Self::set_mark) of `table`, from index `skip`, to the
    /// start of `rates`. Returns their count, which is 0 at the end. Only as many steps as the optimizer's
    /// [horizon](crate::optim::Optimizer::horizon) are kept.
    pub fn get_rates_since_mark(
        &mut self,
        table: TableId,
        skip: usize,
        rates: &mut [f32],
    ) -> Result<impl Call<Output = usize>> {
        self.request_rates(table, skip, rates, true, |_, count| count)
    }

    fn request_rates<T>(
        &mut self,
        table: TableId,
        skip: usize,
        rates: &mut [f32],
        is_since_mark: bool,
        build_output: fn(Timeline, usize) -> T,
    ) -> Result<impl Call<Output = T>> {
        self.check_usable()?;
        self.context.get_table(table)?;
        let max_rates = rates.len().min(self.sessions[0].staged_indices.limit()).min(MAX_RATES);
        Ok(self.start_requests(
            move |_, session, index| {
                let (table, skip) = (session.outboxes[table.index].table, skip.try_into().unwrap_or(u32::MAX));
                let max_rates = max_rates as u32;
                (index == 0 && session.server == 0).then_some(match is_since_mark {
                    true => Request::RatesSinceMark { table, skip, max_rates },
                    false => Request::Timeline { table, skip, max_rates },
                })
            },
            move |worker| {
                let session = &worker.sessions[0];
                let Response::Timeline(timeline) = session.progress.response else {
                    return Err(build_unexpected_reply_error());
                };
                let received: &[f32] = bytemuck::cast_slice(&session.staged_indices);
                if received.len() != (timeline.rates as usize).saturating_sub(skip).min(max_rates) {
                    return Err(build_unexpected_reply_error());
                }
                rates[..received.len()].copy_from_slice(received);
                Ok(build_output(timeline, received.len()))
            },
        ))
    }

    /// Sets the `timeline` of `table`, and its learning `rates` from index `skip` on. A `skip` of 0 also removes all
    /// rows. Once all rates are set, in one call or several, the table accepts the records of that timeline.
    ///
    /// # Errors
    /// `Invalid` outside an exclusive operation in a job of several workers; `Corrupt` if `timeline` or `rates` is
    /// impossible under the table's optimizer.
    pub fn reset_table(
        &mut self,
        table: TableId,
        timeline: Timeline,
        skip: usize,
        rates: &[f32],
    ) -> Result<impl Call<Output = ()>> {
        let entry = self.get_replaceable_table(table)?;
        let rates = Rates { timeline, skip: skip.try_into().unwrap_or(u32::MAX), rates };
        rates.check(entry.spec.optimizer).map_err(|cause| entry.add_error_context(&cause))?;
        Ok(self.start_call(ResetOp { table: table.index, rates }))
    }

    /// Sets the initializer `init` and the `seed` of `table`.
    ///
    /// # Errors
    /// `Invalid` for an invalid `init`, or outside an exclusive operation in a job of several workers.
    pub fn reseed_table(&mut self, table: TableId, init: Init, seed: u64) -> Result<impl Call<Output = ()>> {
        let spec = self.get_replaceable_table(table)?.spec.init(init).seed(seed);
        spec.check()?;
        self.context.tables[table.index].spec = spec;
        Ok(self.start_broadcast(move |session| Request::Reseed { table: session.outboxes[table.index].table, spec }))
    }

    /// Notifies the servers that `table` is about to hold `row_count` rows, so that they can size their indexes.
    pub fn hint_row_count(&mut self, table: TableId, row_count: u64) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        self.context.get_table(table)?;
        let rows = (row_count / self.sessions.len() as u64).try_into().unwrap_or(u32::MAX);
        Ok(self.start_broadcast(move |session| Request::SizeHint { table: session.outboxes[table.index].table, rows }))
    }

    pub(super) fn get_replaceable_table(&self, table: TableId) -> Result<&Table<'_>> {
        self.check_can_write()?;
        let entry = self.context.get_table(table)?;
        let is_exclusive = self.context.config.workers == 1 || self.in_exclusive_op;
        ensure!(
            is_exclusive,
            Invalid("a table can be replaced or marked only in an exclusive operation"),
            "table {} can be replaced or marked only in an exclusive operation",
            entry.name
        );
        Ok(entry)
    }
}

struct ResetOp<'a> {
    table: usize,
    rates: Rates<'a>,
}

impl Operation for ResetOp<'_> {
    fn send_requests(&self, _: &WorkerContext<'_>, session: &mut Session<'_>, port: &mut dyn Port) -> Result<bool> {
        let (table, sent) = (session.outboxes[self.table].table, &mut session.progress.sent);
        while sent.item == 0 {
            let remaining = &self.rates.rates[sent.row..];
            let (skip, rates) = (self.rates.skip + sent.row as u32, &remaining[..remaining.len().min(MAX_RATES)]);
            if !session.client.send(port, &Request::Reset { table, rates: Rates { skip, rates, ..self.rates } })? {
                return Ok(false);
            }
            if rates.len() == remaining.len() { sent.advance_item() } else { sent.row += rates.len() }
        }
        session.client.send(port, &Request::Describe { table })
    }
}

impl OperationOutput for ResetOp<'_> {
    type Output = ();

    fn build_output(&mut self, _: &mut Worker<'_>) -> Result<()> {
        Ok(())
    }
}
