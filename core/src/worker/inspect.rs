//! Querying a table's metrics, ids and changes.

use core::num::NonZeroU64;
use core::ops::Range;

use super::call::Call;
use super::client::build_unexpected_reply_error;
use super::context::TableId;
use super::session::{Response, Session};
use super::state::Worker;
use crate::message::{ListFilter, Request};
use crate::table::Stats;
use crate::{Result, ensure};

/// A position in a listing of a table's ids. The default is the start of all written rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListCursor {
    pub(crate) filter: ListFilter,
    server: usize,
    /// The shard at which the listing ends, unless it continues to the last.
    end_server: Option<usize>,
    shard_cursor: u64,
    is_at_end: bool,
}

impl ListCursor {
    /// The start of the listing of the ids that match `filter`.
    pub fn new(filter: ListFilter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// The start of the same listing, restricted to `shards`.
    #[must_use]
    pub fn shards(self, shards: Range<usize>) -> Self {
        Self {
            server: shards.start,
            end_server: Some(shards.end),
            is_at_end: shards.is_empty(),
            ..Self::new(self.filter)
        }
    }

    /// Whether all rows have been listed.
    pub fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    /// Whether the listing continues from here without repeating a row, even if rows are inserted first.
    pub fn is_stable(&self) -> bool {
        self.shard_cursor & crate::store::UNSTABLE_CURSOR == 0
    }
}

impl Worker<'_> {
    /// Returns the number of written rows and the step count of `table`.
    pub fn get_stats(&mut self, table: TableId) -> Result<impl Call<Output = Stats>> {
        self.get_shard_stats(table, 0..usize::MAX)
    }

    /// Like [`get_stats`](Self::get_stats), for only `shards`.
    pub fn get_shard_stats(&mut self, table: TableId, shards: Range<usize>) -> Result<impl Call<Output = Stats>> {
        self.check_usable()?;
        self.context.get_table(table)?;
        let Range { start, end } = shards;
        let is_selected = move |session: &Session<'_>| (start..end).contains(&session.server);
        Ok(self.start_requests(
            move |_, session, index| {
                let request = Request::Describe { table: session.outboxes[table.index].table };
                (index == 0 && is_selected(session)).then_some(request)
            },
            move |worker| {
                worker.sessions.iter().filter(|session| is_selected(session)).try_fold(
                    Stats::default(),
                    |sum, session| {
                        let Response::Stats(shard) = session.progress.response else {
                            return Err(build_unexpected_reply_error());
                        };
                        Ok(Stats { rows: sum.rows.saturating_add(shard.rows), step: sum.step.max(shard.step) })
                    },
                )
            },
        ))
    }

    /// Sets the `mark` of `table`, since which a [`ListCursor`] can list its changed and removed ids. Returns it if
    /// every shard tracks changes, which needs a heap.
    ///
    /// # Errors
    /// `Invalid` outside an exclusive operation in a job of several workers.
    pub fn set_mark(&mut self, table: TableId, mark: NonZeroU64) -> Result<impl Call<Output = Option<NonZeroU64>>> {
        self.get_replaceable_table(table)?;
        Ok(self.request_mark(table, Some(mark)))
    }

    /// Returns the mark of `table` if every shard still has it. A shard discards its mark when the table is reset or
    /// gets an optimizer, and when more ids were removed than it has rows.
    pub fn get_mark(&mut self, table: TableId) -> Result<impl Call<Output = Option<NonZeroU64>>> {
        self.check_usable()?;
        self.context.get_table(table)?;
        Ok(self.request_mark(table, None))
    }

    fn request_mark(&mut self, table: TableId, mark: Option<NonZeroU64>) -> impl Call<Output = Option<NonZeroU64>> {
        self.start_requests(
            move |_, session, index| {
                (index == 0).then(|| Request::Mark { table: session.outboxes[table.index].table, mark })
            },
            |worker| {
                let marks = worker.sessions.iter().map(|session| match session.progress.response {
                    Response::Marked(mark) => mark,
                    _ => None,
                });
                Ok(marks.reduce(|first, other| first.filter(|_| first == other)).flatten())
            },
        )
    }

    /// Writes the next ids of `table` that `cursor` lists to the start of `ids`, in unspecified order, and advances
    /// `cursor`. Returns their count, which can be 0 before the end. No row is skipped, but one can be listed twice if
    /// rows are inserted while `cursor` is not [stable](ListCursor::is_stable).
    ///
    /// # Errors
    /// `Invalid` if `ids` is empty.
    pub fn list_ids<'a>(
        &mut self,
        table: TableId,
        cursor: &'a mut ListCursor,
        ids: &'a mut [u64],
    ) -> Result<impl Call<Output = usize>> {
        self.check_usable()?;
        self.context.get_table(table)?;
        ensure!(!ids.is_empty(), Invalid, "ids must have length >= 1, got 0");
        let (ListCursor { filter, server, end_server, shard_cursor, is_at_end }, capacity) = (*cursor, ids.len());
        let server = if is_at_end { usize::MAX } else { server };
        if let Some(session) = self.sessions.get_mut(server) {
            session.outboxes[table.index].invalidate_remembered_pull();
        }
        Ok(self.start_requests(
            move |_, session, index| {
                // The reply's cursor takes the space of one id.
                let max_ids = (session.client.max_payload / 8 - 1).min(capacity).min(session.ids.limit()) as u32;
                let request =
                    Request::List { table: session.outboxes[table.index].table, filter, cursor: shard_cursor, max_ids };
                (index == 0 && session.server == server).then_some(request)
            },
            move |worker| {
                let Some(session) = worker.sessions.get(server) else {
                    cursor.is_at_end = true;
                    return Ok(0);
                };
                let (Response::Listed { next_cursor }, Some(ids)) =
                    (session.progress.response, ids.get_mut(..session.ids.len()))
                else {
                    return Err(build_unexpected_reply_error());
                };
                ids.copy_from_slice(&session.ids);
                let server = server + usize::from(next_cursor.is_none());
                let is_at_end = server == worker.sessions.len() || Some(server) == end_server;
                *cursor = ListCursor { filter, server, end_server, shard_cursor: next_cursor.unwrap_or(0), is_at_end };
                Ok(ids.len())
            },
        ))
    }
}
