//! A checkpoint server's side of the protocol for one reader.
//!
//! A *read* is one call of the reader, which may take many requests. Its first request selects the current save, and
//! the others stay on that save: pulls with a nonzero `offset`, and listings with a nonzero cursor.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embersync_core::link::Link;
use embersync_core::message::{Declared, LifecycleRequest, ListFilter, Reply, Request, Responder, Stats};
use embersync_core::wire::{ReplyEncoder, decode_request};

use super::served_save::{ServedSave, ServedState, ServedTable};
use crate::{Content, Error, Limits, Result, TableSpec, ensure, error};

/// The maximum requests that one poll processes, so that no reader starves the others.
const MAX_REQUESTS_PER_POLL: usize = 64;
/// An idle reader releases its save after this time, so that the trainer can prune it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A listing's cursor is an index in its low bits, and the low bits of the save's generation above them.
const CURSOR_INDEX_BITS: u32 = 44;
const CURSOR_GENERATION_MASK: u64 = (1 << (63 - CURSOR_INDEX_BITS)) - 1;

pub(super) struct ReaderSession {
    /// The name and settings of each table that the reader has opened, by table number.
    opened_tables: Vec<(String, TableSpec)>,
    /// The save of the latest read, until the reader has been idle for [`IDLE_TIMEOUT`], and its generation.
    save: Option<Arc<ServedSave>>,
    generation: Option<u64>,
    last_progress_time: Instant,
    pending_reply: PendingReply,
    /// The ids of the pull or listing whose reply is pending.
    ids: Vec<u64>,
}

/// The unsent reply. The next request stays in the link until it is sent.
enum PendingReply {
    None,
    Ready(Reply<'static>),
    Named(Option<String>),
    Listed { next_cursor: Option<u64> },
    Rows { table: u32, content: Content, sent_count: usize },
    RowsRefused { row_count: usize, cause: Error },
    Refused(Error),
}

fn build_replaced_error() -> Error {
    error!(Mismatch, "the server switched to a newer checkpoint during this read: repeat the call")
}

impl ReaderSession {
    pub(super) fn new() -> Self {
        Self {
            opened_tables: Vec::new(),
            save: None,
            generation: None,
            last_progress_time: Instant::now(),
            pending_reply: PendingReply::None,
            ids: Vec::new(),
        }
    }

    /// Answers the requests in `link` from `state`, and returns whether there was progress. `row_buffer` is scratch
    /// space. After an error, close `link`.
    pub(super) fn poll_link(
        &mut self,
        link: &mut dyn Link,
        state: &ServedState,
        row_buffer: &mut Vec<f32>,
    ) -> Result<bool> {
        let (max_payload, mut has_progress) = (ReplyEncoder(link).max_payload(), false);
        for _ in 0..MAX_REQUESTS_PER_POLL {
            has_progress |= self.send_pending_reply(&mut ReplyEncoder(link), state, row_buffer)?;
            // A frame that was not peeked would end every wait immediately.
            let (Some(frame), PendingReply::None) = (link.peek()?, &self.pending_reply) else { break };
            self.pending_reply = self.process_request(&decode_request(frame)?, state, max_payload)?;
            link.release();
            has_progress = true;
        }
        link.flush()?;
        if has_progress {
            self.last_progress_time = Instant::now();
        } else if self.save.is_some() && self.last_progress_time.elapsed() >= IDLE_TIMEOUT {
            self.save = None;
        }
        Ok(has_progress)
    }

    /// Selects the current save, unless the request continues a read.
    fn select_save(&mut self, state: &ServedState, is_continuation: bool) {
        let current = state.current.load();
        if !is_continuation || self.generation.is_none() {
            self.generation = Some(current.generation);
        }
        let is_selected = self.save.as_ref().is_some_and(|save| save.generation == current.generation);
        if self.generation == Some(current.generation) && !is_selected {
            self.save = Some(Arc::clone(&current));
        }
    }

    /// The selected save, and its table with the number `table`, which must be valid.
    fn get_table(&self, table: u32) -> Result<(&ServedSave, &ServedTable)> {
        let (save, (name, spec)) =
            (self.save.as_deref().ok_or_else(build_replaced_error)?, &self.opened_tables[table as usize]);
        let served = save.find_table(name).ok_or_else(|| error!(Closed, "table {name} was dropped"))?;
        let (saved_dim, dim) = (served.rows.header.spec.dim, spec.dim);
        ensure!(saved_dim == dim, Mismatch, "table {name} now has a width of {saved_dim}, not {dim}: open it again");
        Ok((save, served))
    }

    /// Returns the reply to `request`. An error ends the session.
    fn process_request(
        &mut self,
        request: &Request<'_>,
        state: &ServedState,
        max_payload: usize,
    ) -> Result<PendingReply> {
        if let Request::Pull { table, .. } | Request::List { table, .. } | Request::Describe { table } = *request {
            ensure!((table as usize) < self.opened_tables.len(), Corrupt, "table number {table} was not declared");
        }
        self.select_save(
            state,
            matches!(request, Request::Pull { offset: 1.., .. } | Request::List { cursor: 1.., .. }),
        );
        let result = match *request {
            Request::Declare { name, spec } => self.open_table(name, spec),
            Request::Pull { ids: [], .. } => Ok(PendingReply::None),
            Request::Pull { table, content, ids, .. } => {
                self.ids.clear();
                self.ids.extend_from_slice(ids);
                Ok(PendingReply::Rows { table, content, sent_count: 0 })
            }
            Request::List { table, filter: ListFilter::All, cursor, max_ids } => {
                self.list_ids(table, cursor, (max_ids as usize).min(max_payload / 8 - 1))
            }
            Request::Describe { table } => self.get_table(table).map(|(_, ServedTable { rows, .. })| {
                PendingReply::Ready(Reply::Stats(Stats { rows: rows.row_count, step: rows.header.timeline.step }))
            }),
            Request::Name { table } => {
                let served = self.save.as_ref().and_then(|save| save.tables.get(table as usize));
                Ok(PendingReply::Named(served.map(|served| served.rows.header.name.to_string())))
            }
            Request::Retract { .. } | Request::Finish => Ok(PendingReply::Ready(Reply::Done)),
            Request::List { .. }
            | Request::Mark { .. }
            | Request::Timeline { .. }
            | Request::RatesSinceMark { .. }
            | Request::Lifecycle { request: LifecycleRequest::Describe, .. } => {
                Err(error!(Denied, "a checkpoint server has only the ids and weights of tables"))
            }
            _ => return Err(error!(Denied, "a reader can only pull")),
        };
        Ok(result.unwrap_or_else(PendingReply::Refused))
    }

    fn open_table(&mut self, name: &str, expected_spec: Option<TableSpec>) -> Result<PendingReply> {
        let served = self.save.as_ref().and_then(|save| save.find_table(name));
        let saved_spec = served.ok_or_else(|| error!(Invalid, "the checkpoint has no table {name}"))?.rows.header.spec;
        let spec = TableSpec { optimizer: None, lr: 0.0, ..saved_spec };
        if let Some(setting) = expected_spec.and_then(|expected_spec| expected_spec.find_difference(&spec)) {
            return Err(error!(Mismatch, "table {name} was saved with another {setting}"));
        }
        // A new number signals to the reader that its earlier handles refer to another table.
        let has_same_settings = |opened_spec| {
            TableSpec { init: spec.init, seed: spec.seed, ..opened_spec }.find_difference(&spec).is_none()
        };
        let existing_number = self.opened_tables.iter().rposition(|(opened_name, _)| opened_name == name);
        let table =
            existing_number.filter(|&table| has_same_settings(self.opened_tables[table].1)).unwrap_or_else(|| {
                self.opened_tables.push((name.into(), spec));
                self.opened_tables.len() - 1
            });
        Ok(PendingReply::Ready(Reply::Declared(Declared {
            table: table as u32,
            spec,
            state_len: 0,
            optimizer_signature: None,
            max_ids: Limits::DEFAULT.ids as u32,
            quota: 0,
        })))
    }

    fn list_ids(&mut self, table: u32, cursor: u64, max_ids: usize) -> Result<PendingReply> {
        let (save, served) = self.get_table(table)?;
        let first_cursor = (save.generation & CURSOR_GENERATION_MASK) << CURSOR_INDEX_BITS;
        let start = if cursor == 0 { 0 } else { cursor ^ first_cursor };
        let all_ids = served.get_ids().inspect_err(|cause| save.log_corruption(cause))?;
        let remaining = usize::try_from(start).ok().and_then(|start| all_ids.get(start..));
        let remaining = remaining.ok_or_else(build_replaced_error)?;
        let ids = remaining[..remaining.len().min(max_ids)].to_vec();
        let next_cursor = (ids.len() < remaining.len()).then_some(first_cursor | (start + ids.len() as u64));
        self.ids = ids;
        Ok(PendingReply::Listed { next_cursor })
    }

    /// Sends as much of the pending reply as `responder` accepts, and returns whether it accepted any.
    fn send_pending_reply(
        &mut self,
        responder: &mut dyn Responder,
        state: &ServedState,
        row_buffer: &mut Vec<f32>,
    ) -> Result<bool> {
        let mut has_sent_rows = false;
        if let (None, PendingReply::Rows { .. }) = (&self.save, &self.pending_reply) {
            self.select_save(state, true);
        }
        while let PendingReply::Rows { table, content, sent_count } = self.pending_reply {
            let width = if content == Content::Presence { 1 } else { self.opened_tables[table as usize].1.dim };
            let remaining = &self.ids[sent_count..];
            let ids = &remaining[..remaining.len().min((responder.max_payload() / (4 * width)).max(1))];
            if !responder.has_capacity_for_rows(ids.len(), width)? {
                return Ok(has_sent_rows);
            }
            // The rows are not written directly into the frame, because a corrupt block must send none.
            row_buffer.resize(row_buffer.len().max(ids.len() * width), 0.0);
            let rows = &mut row_buffer[..ids.len() * width];
            if let Err(cause) = self.read_rows(table, content, ids, rows) {
                self.pending_reply = PendingReply::RowsRefused { row_count: remaining.len(), cause };
                break;
            }
            if !responder.send_reply(&Reply::Rows { width: width as u32, rows })? {
                return Ok(has_sent_rows);
            }
            state.rows_pulled.fetch_add(ids.len() as u64, Relaxed);
            has_sent_rows = true;
            self.pending_reply = match ids.len() == remaining.len() {
                true => PendingReply::None,
                false => PendingReply::Rows { table, content, sent_count: sent_count + ids.len() },
            };
        }
        let is_sent = responder.send_reply(&match &self.pending_reply {
            PendingReply::None | PendingReply::Rows { .. } => return Ok(has_sent_rows),
            PendingReply::Ready(reply) => *reply,
            PendingReply::Named(name) => Reply::Named(name.as_deref()),
            &PendingReply::Listed { next_cursor } => Reply::Listed { ids: &self.ids, next_cursor },
            PendingReply::RowsRefused { row_count, cause } => {
                Reply::RowsRefused { row_count: *row_count as u32, error: cause.to_ref() }
            }
            PendingReply::Refused(cause) => Reply::Refused(cause.to_ref()),
        })?;
        if is_sent {
            self.pending_reply = PendingReply::None;
        }
        Ok(is_sent || has_sent_rows)
    }

    fn read_rows(&self, table: u32, content: Content, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        let (save, served) = self.get_table(table)?;
        let result = match content {
            // The table is declared without an optimizer, so it has no state.
            Content::Weights | Content::WithState | Content::Pretrained => served.rows.pull(ids, false, rows),
            Content::WeightsOrZero => served.rows.pull(ids, true, rows),
            Content::Presence => served.rows.contains(ids).map(|flags| {
                rows.iter_mut().zip(flags).for_each(|(value, is_present)| *value = u8::from(is_present).into());
            }),
            _ => Err(error!(Denied, "a checkpoint server cannot read the content {content:?}")),
        };
        result.inspect_err(|cause| save.log_corruption(cause))
    }
}
