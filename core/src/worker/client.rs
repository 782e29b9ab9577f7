//! The client side of the protocol for one server. A worker's sessions and a cache's mover both use it.

use super::port::Port;
use crate::codec::check_row_fits;
use crate::message::{Declared, Reply, Request};
use crate::optim::OptimizerSignature;
use crate::table::{Content, RowLayout, TableSpec};
use crate::{Error, Result, ensure, error};

/// One server's limits, and the replies that it has yet to send.
pub(crate) struct Client {
    /// The port's payload limit in bytes, as of the last declaration.
    pub(crate) max_payload: usize,
    /// The server's [`Declared::max_ids`] and [`Declared::quota`].
    pub(crate) max_ids: usize,
    pub(crate) quota: u64,
    /// For a reader: whether its next `Pull` continues a read, which a checkpoint server answers from the same save.
    pub(crate) continues_read: Option<bool>,
    pending_reply_count: usize,
    pending_row_count: usize,
    /// The error in a `Refused` or `RowsRefused` reply. It does not fail the job.
    pub(crate) rejection: Option<Error>,
    /// The server's reply to the last declaration, if it accepted.
    pub(crate) declared: Option<Declared>,
}

impl Client {
    pub(crate) const fn new() -> Self {
        Self {
            max_payload: usize::MAX,
            max_ids: 1,
            quota: 0,
            continues_read: None,
            pending_reply_count: 0,
            pending_row_count: 0,
            rejection: None,
            declared: None,
        }
    }

    /// Whether a request other than `Pull` is unanswered.
    #[cfg(feature = "cache")]
    pub(crate) fn has_pending_replies(&self) -> bool {
        self.pending_reply_count > 0
    }

    /// Whether every request is answered.
    pub(crate) fn is_idle(&self) -> bool {
        self.pending_reply_count == 0 && self.pending_row_count == 0
    }

    /// Sends `request` and counts the replies that it will get. Returns `false` if `port` cannot accept it now.
    #[inline]
    pub(crate) fn send(&mut self, port: &mut dyn Port, request: &Request<'_>) -> Result<bool> {
        let is_sent = port.send(request)?;
        match (is_sent, request) {
            (false, _) => {}
            (true, Request::Pull { ids, .. }) => self.pending_row_count += ids.len(),
            (true, _) => self.pending_reply_count += usize::from(request.has_reply()),
        }
        Ok(is_sent)
    }

    /// Sends `Declare`, or sets `rejection` if a row of `spec` exceeds a frame. Returns `false` if `port` is full.
    pub(crate) fn send_declare(&mut self, port: &mut dyn Port, name: &str, spec: Option<TableSpec>) -> Result<bool> {
        (self.max_payload, self.declared) = (port.max_payload().unwrap_or(usize::MAX), None);
        self.rejection = spec.and_then(|spec| check_row_fits(name, spec.layout(), self.max_payload).err());
        Ok(self.rejection.is_some() || self.send(port, &Request::Declare { name, spec })?)
    }

    /// Retracts the last declaration, if the server accepted it. Returns `false` if `port` is full.
    pub(crate) fn send_retract(&mut self, port: &mut dyn Port, keeps_table: bool) -> Result<bool> {
        let Some(Declared { table, .. }) = self.declared else { return Ok(true) };
        self.send(port, &Request::Retract { table, keeps_table })
    }

    /// Requests the `content` of `ids[*sent_count..]`, in as many messages as needed, and advances `sent_count`. With
    /// `is_remembered`, the server keeps all of `ids` for a later push. Returns `true` once all are sent.
    pub(crate) fn send_pull(
        &mut self,
        port: &mut dyn Port,
        (table, content): (u32, Content),
        ids: &[u64],
        is_remembered: bool,
        sent_count: &mut usize,
    ) -> Result<bool> {
        let max_ids = port.max_payload().map_or(usize::MAX, |bytes| bytes / 8).min(self.max_ids);
        for ids in ids[*sent_count..].chunks(max_ids) {
            let offset = self.continues_read.map_or(if is_remembered { *sent_count as u32 } else { 0 }, u32::from);
            if !self.send(port, &Request::Pull { table, content, offset, ids })? {
                return Ok(false);
            }
            self.continues_read = self.continues_read.and(Some(true));
            *sent_count += ids.len();
        }
        Ok(true)
    }

    /// Assigns `rows` to `ids` from index `*sent_count` on, in as many messages as needed, and advances `sent_count`.
    /// Returns `true` once all are sent.
    pub(crate) fn send_assign(
        &mut self,
        port: &mut dyn Port,
        (table, content): (u32, Content),
        ids: &[u64],
        rows: &[f32],
        sent_count: &mut usize,
    ) -> Result<bool> {
        let Some(width) = rows.len().checked_div(ids.len()) else { return Ok(true) };
        for ids in ids[*sent_count..].chunks(compute_max_assigned_rows(port, width)) {
            let rows = &rows[*sent_count * width..][..ids.len() * width];
            if !self.send(port, &Request::Assign { table, content, ids, rows })? {
                return Ok(false);
            }
            *sent_count += ids.len();
        }
        Ok(true)
    }

    /// Matches `reply` against the pending requests, and records a declaration or a rejection. The caller consumes any
    /// other payload, and passes the row count of `Rows` to [`handle_rows`](Self::handle_rows).
    ///
    /// Returns the job's failure for `Failed`, and a `Corrupt` error for a reply that no request expects.
    pub(crate) fn handle_reply(&mut self, reply: &Reply<'_>) -> Result<()> {
        match *reply {
            Reply::Failed(error) => return Err(error.to_error()),
            Reply::Rows { .. }
            | Reply::Granted { .. }
            | Reply::StepRejected { .. }
            | Reply::OverBudget(_)
            | Reply::BlockedByCollective { .. } => return Ok(()),
            Reply::RowsRefused { row_count, error } => {
                self.rejection = Some(error.to_error());
                return self.handle_rows(row_count as usize);
            }
            Reply::Refused(error) => self.rejection = Some(error.to_error()),
            Reply::Declared(declared) => {
                (self.max_ids, self.quota) = (declared.max_ids.max(1) as usize, declared.quota);
                self.declared = Some(declared);
            }
            Reply::Listed { .. }
            | Reply::Marked(_)
            | Reply::Lifecycle(_)
            | Reply::Oldest { .. }
            | Reply::Stats(_)
            | Reply::Named(_)
            | Reply::Timeline(_)
            | Reply::Done => {}
        }
        self.pending_reply_count = self.pending_reply_count.checked_sub(1).ok_or_else(build_unexpected_reply_error)?;
        Ok(())
    }

    /// Records that `row_count` pulled rows arrived. Returns a `Corrupt` error if fewer were pending.
    pub(crate) fn handle_rows(&mut self, row_count: usize) -> Result<()> {
        let remaining = self.pending_row_count.checked_sub(row_count);
        self.pending_row_count = remaining.ok_or_else(build_unexpected_reply_error)?;
        Ok(())
    }
}

/// The number of rows of `width` floats that fit in one `Assign` on `port`; at least 1.
pub(super) fn compute_max_assigned_rows(port: &dyn Port, width: usize) -> usize {
    (port.max_payload().unwrap_or(usize::MAX) / (8 + 4 * width)).max(1)
}

/// Validates all servers' replies to the declaration of table `name`, and returns its description and row layout.
pub(crate) fn merge_declarations<'a>(
    name: &str,
    clients: impl Iterator<Item = &'a Client> + Clone,
) -> Result<(Declared, RowLayout)> {
    // While another worker attaches an optimizer, only some servers have it, and it may still be retracted.
    let replies = clients.clone().filter_map(|client| client.declared.as_ref());
    let merged =
        *replies.min_by_key(|reply| reply.spec.optimizer.is_some()).ok_or_else(build_unexpected_reply_error)?;
    merged.spec.check()?;
    let layout = RowLayout { state: merged.state_len as usize, ..merged.spec.layout() };
    ensure!(
        (merged.spec.layout().state..=RowLayout::MAX_STATE).contains(&layout.state),
        Corrupt("a server sent an invalid state_len"),
        "a server declared table {name} with an invalid state_len of {}",
        layout.state
    );
    for (server, client) in clients.enumerate() {
        let declared = client.declared.as_ref().ok_or_else(build_unexpected_reply_error)?;
        let signatures = [merged.optimizer_signature, declared.optimizer_signature];
        OptimizerSignature::check_equal(name, signatures, [&"server 0", &format_args!("server {server}")])?;
        check_row_fits(name, layout, client.max_payload)?;
    }
    Ok((merged, layout))
}

/// Sends the job's failure `cause` to a server. If that is impossible, the server detects the closed link.
pub(crate) fn send_failure(port: &mut dyn Port, cause: &Error) {
    let _ = port.send(&Request::Fail(cause.to_ref())).and_then(|_| port.flush());
}

pub(crate) fn build_unexpected_reply_error() -> Error {
    error!(Corrupt, "received a reply that matches no request")
}
