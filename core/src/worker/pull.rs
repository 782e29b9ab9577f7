//! Pulling rows. Each distinct row is fetched once, directly to its first position in the caller's array, and copied
//! from there to its other positions.
//!
//! Sessions fill that array concurrently. Each accesses only the positions in its own [`Grouping`], and all groupings
//! partition the same ids, so no two sessions access the same row.

use core::fmt;

use fearless_simd::Level;

use super::bags::Bags;
use super::call::{Call, FillRows, Operation, OperationOutput};
use super::client::build_unexpected_reply_error;
use super::context::{Table, TableId, WorkerContext, estimate_work};
use super::grouping::Grouping;
use super::port::Port;
use super::session::Session;
use super::state::Worker;
use crate::simd::{PREFETCH_DISTANCE, copy_row, dispatch, for_width, prefetch};
use crate::table::{Content, RowsMut, SharedRows};
use crate::{Result, ensure};

/// One table's part of a pull.
pub struct Pull<'a> {
    table: TableId,
    ids: &'a [u64],
    bags: Option<Bags<'a>>,
    content: Content,
    /// The index of the preceding table in the call, if it has the same ids on the same servers, as the wide and the
    /// deep part of a model do. Its grouping is then reused.
    same_ids_table: Option<usize>,
    continues_read: bool,
    output: SharedRows<'a>,
}

impl<'a> Pull<'a> {
    /// Reads the weights of `ids` in `table` into `output`, one row for each id.
    pub fn new(table: TableId, ids: &'a [u64], output: &'a mut [f32]) -> Self {
        Self {
            table,
            ids,
            bags: None,
            content: Content::Weights,
            same_ids_table: None,
            continues_read: false,
            output: SharedRows::new(output),
        }
    }

    /// Reads one pooled row for each of `bags` instead.
    #[must_use]
    pub fn pooled(self, bags: Bags<'a>) -> Self {
        Self { bags: Some(bags), ..self }
    }

    /// Reads this `content` of each row instead of its weights.
    #[must_use]
    pub fn content(self, content: Content) -> Self {
        Self { content, ..self }
    }

    /// Makes a reader of a checkpoint server read from the same save as its previous call, not from the newest.
    #[must_use]
    pub fn continue_read(self) -> Self {
        Self { continues_read: true, ..self }
    }

    /// Whether this pull returns the error of a rejected step. Only the contents that a training loop reads do,
    /// because a save must still succeed.
    pub fn reports_rejection(&self) -> bool {
        matches!(self.content, Content::Weights | Content::WeightsOrZero | Content::Slot)
    }

    /// The table's id, which a cache client replaces with the id of the cached table.
    pub fn table_mut(&mut self) -> &mut TableId {
        &mut self.table
    }
}

impl fmt::Debug for Pull<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pull").field("table", &self.table).field("id_count", &self.ids.len()).finish_non_exhaustive()
    }
}

impl Worker<'_> {
    /// Executes `pulls` in one round trip. With several servers, or more ids than fit in a frame, a reader's or an
    /// asynchronous worker's pull may span steps.
    ///
    /// # Errors
    /// `Invalid` if a table occurs twice or an output has the wrong length, `OutOfRange` for an id outside a ranged
    /// table, and `Full` for too many ids. A pull of weights also reports a step that another worker aborted; see
    /// [`step`](Self::step).
    pub fn pull(&mut self, pulls: &mut [Pull<'_>]) -> Result<impl Call<Output = ()>> {
        self.check_usable()?;
        let mut previous = None;
        let result =
            pulls.iter_mut().try_for_each(|pull| self.context.prepare_pull(pull, previous.replace(pull.table.index)));
        for pull in pulls.iter() {
            self.context.tables.get_mut(pull.table.index).into_iter().for_each(|table| table.is_pulled = false);
        }
        result.map(|()| self.start_call(PullOp(pulls)))
    }
}

impl WorkerContext<'_> {
    fn prepare_pull(&mut self, pull: &mut Pull<'_>, previous: Option<usize>) -> Result<()> {
        let (table, level) = (self.get_table(pull.table)?, self.config.level);
        ensure!(
            !table.is_pulled,
            Invalid("a table is in one pull twice"),
            "table {} is in one pull twice: concatenate its ids",
            table.name
        );
        pull.content.check_is_stored(table.spec.lifecycle.is_enabled())?;
        let width = table.layout.width(pull.content);
        ensure!(pull.bags.is_none() || width == table.spec.dim, Invalid, "only weights can be pooled");
        let row_count = pull.bags.map_or(Ok(pull.ids.len()), |bags| bags.count_bags(level, pull.ids.len()));
        table.check_shape(pull.output.len(), row_count.map_err(|cause| table.add_error_context(&cause))?, width)?;
        let has_same_ids = |other: &Table<'_>| other.spec.keys == table.spec.keys && *other.routes.ids == *pull.ids;
        pull.same_ids_table =
            previous.filter(|&other| has_same_ids(&self.tables[other]) && !table.routes.is_grouped_for(pull.ids));
        match pull.same_ids_table.and_then(|source| self.tables.get_disjoint_mut([pull.table.index, source]).ok()) {
            Some([table, source]) => {
                table.routes.copy_from(&source.routes).map_err(|cause| table.add_error_context(&cause))?
            }
            None => self.route_ids(pull.table, pull.ids)?,
        }
        self.tables[pull.table.index].is_pulled = true;
        self.position_map.reserve(if pull.bags.is_some() { pull.ids.len() } else { 0 })
    }

    /// Makes `ids` the current ids of `table`. The sessions' groupings are kept if the ids are unchanged.
    pub(super) fn route_ids(&mut self, table: TableId, ids: &[u64]) -> Result<()> {
        let table = &mut self.tables[table.index];
        if table.routes.is_grouped_for(ids) {
            return Ok(());
        }
        table.check_ids(self.config.level, ids)?;
        table
            .routes
            .replace_ids(self.config.level, table.spec.keys, ids)
            .map_err(|cause| table.add_error_context(&cause))
    }
}

struct PullOp<'a, 'p>(&'a mut [Pull<'p>]);

impl Operation for PullOp<'_, '_> {
    fn estimate_work(&self, context: &WorkerContext<'_>) -> usize {
        self.0.iter().map(|pull| estimate_work(pull.ids.len(), context.tables[pull.table.index].spec.dim)).sum()
    }

    fn start_round(&self, context: &WorkerContext<'_>, session: &mut Session<'_>) -> Result<()> {
        let is_reader = context.config.rank.is_none();
        session.client.continues_read = is_reader.then(|| self.0.iter().any(|pull| pull.continues_read));
        for pull in &*self.0 {
            let (table, outboxes) = (&context.tables[pull.table.index], &mut *session.outboxes);
            outboxes[pull.table.index].invalidate_remembered_pull();
            if let Some([outbox, source]) =
                pull.same_ids_table.and_then(|source| outboxes.get_disjoint_mut([pull.table.index, source]).ok())
            {
                outbox.grouping.copy_from(&source.grouping)?;
            } else if !table.routes.is_grouped {
                outboxes[pull.table.index].grouping.group_ids(&table.routes, session.server, &mut session.id_map)?;
            }
            let outbox = &mut outboxes[pull.table.index];
            if pull.bags.is_some() {
                outbox.rows.resize_for_overwrite(outbox.grouping.ids.len() * table.spec.dim)?;
            }
        }
        Ok(())
    }

    fn send_requests(&self, _: &WorkerContext<'_>, session: &mut Session<'_>, port: &mut dyn Port) -> Result<bool> {
        let Session { client, outboxes, progress, .. } = session;
        while let Some(pull) = self.0.get(progress.sent.item) {
            let outbox = &mut outboxes[pull.table.index];
            let (ids, target) = (&*outbox.grouping.ids, (outbox.table, pull.content));
            let is_remembered = ids.len() <= client.max_ids;
            if !client.send_pull(port, target, ids, is_remembered, &mut progress.sent.row)? {
                return Ok(false);
            }
            outbox.is_grouping_remembered = is_remembered;
            progress.sent.advance_item();
        }
        Ok(true)
    }

    fn receive_rows(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        row_count: usize,
        width: usize,
        fill: FillRows<'_>,
    ) -> Result<()> {
        let received = &mut session.progress.received;
        let pull = loop {
            let pull = self.0.get(received.item).ok_or_else(build_unexpected_reply_error)?;
            if received.row < session.outboxes[pull.table.index].grouping.ids.len() {
                break pull;
            }
            received.advance_item();
        };
        let outbox = &mut session.outboxes[pull.table.index];
        let is_expected = width == context.tables[pull.table.index].layout.width(pull.content);
        let positions = outbox
            .grouping
            .first_positions
            .get(received.row..received.row + row_count)
            .filter(|_| is_expected)
            .ok_or_else(build_unexpected_reply_error)?;
        let first_row = received.row;
        received.row += row_count;
        if pull.bags.is_some() {
            fill(RowsMut::packed(&mut outbox.rows[first_row * width..received.row * width]));
            return Ok(());
        }
        // SAFETY: these positions belong to this session's grouping, and all sessions use the same width.
        fill(unsafe { pull.output.select_rows(positions, width) });
        if received.row == outbox.grouping.ids.len() {
            // SAFETY: the grouping belongs to this session.
            unsafe { copy_repeats(context.config.level, &outbox.grouping, &pull.output, width) };
        }
        Ok(())
    }
}

/// Copies each distinct row from its first position to its repeated positions.
///
/// # Safety
/// No other thread may access the rows at the positions of `grouping`.
unsafe fn copy_repeats(level: Level, grouping: &Grouping<'_>, output: &SharedRows<'_>, width: usize) {
    let (first_positions, repeats) = (&*grouping.first_positions, &*grouping.repeats);
    dispatch!(level, simd => for_width!(width, |width| {
        for (repeat_index, &[position, index]) in repeats.iter().enumerate() {
            // SAFETY: the caller has exclusive access to these rows, and a repeated position is never a first position.
            unsafe {
                if let (16.., Some(&[position, index])) = (width, repeats.get(repeat_index + PREFETCH_DISTANCE)) {
                    prefetch(output.get_row(first_positions[index as usize] as usize, width));
                    prefetch(output.get_row(position as usize, width));
                }
                let first_position = first_positions[index as usize] as usize;
                copy_row(simd, output.get_row(position as usize, width), output.get_row(first_position, width));
            }
        }
    }));
}

impl OperationOutput for PullOp<'_, '_> {
    type Output = ();

    fn build_output(&mut self, worker: &mut Worker<'_>) -> Result<()> {
        let Worker { context, sessions, .. } = worker;
        for pull in &mut *self.0 {
            let (table, level) = (pull.table.index, context.config.level);
            context.tables[table].routes.is_grouped = true;
            let Some(bags) = pull.bags else { continue };
            context.position_map.resize_for_overwrite(pull.ids.len())?;
            let sources = &mut *context.position_map;
            for (server, session) in (0..).zip(sessions.iter()) {
                let grouping = &session.outboxes[table].grouping;
                (0..)
                    .zip(grouping.first_positions.iter())
                    .for_each(|(index, &position)| sources[position as usize] = [server, index]);
                grouping.repeats.iter().for_each(|&[position, index]| sources[position as usize] = [server, index]);
            }
            let (dim, output) = (context.tables[table].spec.dim, pull.output.as_mut_slice());
            match &**sessions {
                [session] => {
                    let rows = &*session.outboxes[table].rows;
                    bags.pool_rows(level, dim, sources, |_| rows, output);
                }
                sessions => bags.pool_rows(
                    level,
                    dim,
                    sources,
                    |server| &sessions[server as usize].outboxes[table].rows,
                    output,
                ),
            }
        }
        if !worker.in_exclusive_op && !worker.is_step_prepared && self.0.iter().any(Pull::reports_rejection) {
            return worker.report_rejection();
        }
        Ok(())
    }
}
