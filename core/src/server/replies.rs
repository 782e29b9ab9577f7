//! Sending replies.

use core::ops::Range;
use core::task::Poll;

use super::Server;
use super::peer::PendingReply;
use crate::message::{Declared, MAX_RATES, Reply, Responder};
use crate::table::{Content, RowsMut};
use crate::{Result, ensure};

/// The maximum number of ids for which a reader's buffers stay allocated between its pulls.
const MAX_RETAINED_READER_IDS: usize = 4096;

impl Server<'_> {
    /// Passes as much of the pending reply of `peer` to `responder` as that accepts, and returns whether it accepted
    /// any. Once the job has failed, each peer is sent the cause. Errors are as for [`handle`](Self::handle).
    pub fn poll_reply(&mut self, peer: usize, responder: &mut dyn Responder) -> Result<bool> {
        self.check_peer(peer)?;
        if let Some(cause) = &self.failure {
            let is_failure_sent = &mut self.peers[peer].is_failure_sent;
            let is_sent = !*is_failure_sent && responder.send_reply(&Reply::Failed(cause.to_ref()))?;
            *is_failure_sent |= is_sent;
            return Ok(is_sent);
        }
        self.send_notices_and_reply(peer, responder).map_err(|cause| self.handle_peer_error(peer, cause))
    }

    fn send_notices_and_reply(&mut self, peer: usize, responder: &mut dyn Responder) -> Result<bool> {
        if let (true, Some(cause)) = (self.allows_leases(), &self.peers[peer].budget_error) {
            let is_sent = responder.send_reply(&Reply::OverBudget(cause.to_ref()))?;
            self.peers[peer].budget_error.take_if(|_| is_sent);
            return Ok(is_sent);
        }
        let can_have_notices = peer < self.config.workers && self.peers[peer].has_pending_reply();
        match if can_have_notices { self.send_notices(peer, responder)? } else { Some(false) } {
            Some(has_sent_notice) => Ok(self.send_reply(peer, responder)? || has_sent_notice),
            None => Ok(false),
        }
    }

    /// Returns `Pending` while a cache must delay the reply of `peer`, and an error if it must reject a pull's rows.
    fn poll_reply_ready(&mut self, peer: usize) -> Poll<Result<()>> {
        let reply = &self.peers[peer].pending_reply;
        if peer >= self.config.workers
            && let Some(Err(cause)) = reply.source_table().map(|table| self.check_not_dropped(table))
        {
            if let PendingReply::Rows { .. } = reply {
                return Poll::Ready(Err(cause));
            }
            self.peers[peer].pending_reply = PendingReply::Rejected(cause);
        }
        if let (true, &PendingReply::Rows { table, .. }) = (self.allows_leases(), &self.peers[peer].pending_reply) {
            self.check_can_read(peer, table)?;
        }
        #[cfg(feature = "cache")]
        if self.is_cache() {
            return self.poll_cached_reply(peer);
        }
        Poll::Ready(Ok(()))
    }

    fn send_reply(&mut self, peer: usize, responder: &mut dyn Responder) -> Result<bool> {
        let Poll::Ready(readiness) = self.poll_reply_ready(peer) else { return Ok(false) };
        let (is_multi_worker, receiver) = (self.is_multi_worker(), &mut self.peers[peer]);
        let is_sent = match receiver.pending_reply {
            PendingReply::Rows { table, content, ref remaining } => {
                let remaining = remaining.clone();
                let Err(cause) = readiness else { return self.send_rows(peer, table, content, remaining, responder) };
                // A push may still refer to these ids, which were not resolved.
                receiver.get_inbox(table)?.pulled.invalidate_slots();
                responder
                    .send_reply(&Reply::RowsRefused { row_count: remaining.len() as u32, error: cause.to_ref() })?
            }
            _ if let Err(cause) = readiness => return Err(cause),
            PendingReply::None => return Ok(is_multi_worker && self.send_collective_notice(peer, responder)?),
            PendingReply::Declared { table: index } => {
                let table = &self.shards[index].table;
                responder.send_reply(&Reply::Declared(Declared {
                    table: index as u32,
                    spec: table.spec,
                    state_len: table.layout.state as u32,
                    optimizer_signature: table.compute_optimizer_signature()?,
                    max_ids: self.config.limits.ids as u32,
                    quota: self.config.limits.quota,
                }))?
            }
            PendingReply::Listed { table, next_cursor } => {
                let listed = &mut receiver.get_inbox(table)?.pulled;
                let is_sent = responder.send_reply(&Reply::Listed { ids: &listed.ids, next_cursor })?;
                if is_sent {
                    listed.clear();
                }
                is_sent
            }
            PendingReply::Stats { table } => responder.send_reply(&Reply::Stats(self.shards[table].get_stats()))?,
            #[cfg(feature = "cache")]
            PendingReply::Flushed { table } => responder.send_reply(&Reply::Stats(self.shards[table].get_stats()))?,
            PendingReply::Lifecycle { table, request } => {
                cfg!(feature = "lifecycle") && self.send_lifecycle_reply(table, request, responder)?
            }
            PendingReply::Mark { table } => responder.send_reply(&Reply::Marked(self.shards[table].changes.mark()))?,
            PendingReply::Name { table } => {
                let shard = self.shards.iter().filter(|shard| !shard.is_removed).nth(table);
                responder.send_reply(&Reply::Named(shard.map(|shard| shard.table.name())))?
            }
            PendingReply::Timeline { table, skip, max_rates, is_since_mark: true } => {
                responder.send_reply(&Reply::Timeline(self.shards[table].read_rates_since_mark(skip, max_rates)))?
            }
            PendingReply::Timeline { table, skip, max_rates, .. } => {
                let buffer = &mut [0.0; MAX_RATES][..max_rates];
                responder.send_reply(&Reply::Timeline(self.shards[table].read_timeline(skip, buffer)))?
            }
            PendingReply::Done => responder.send_reply(&Reply::Done)?,
            PendingReply::Rejected(ref cause) => responder.send_reply(&Reply::Refused(cause.to_ref()))?,
        };
        if is_sent {
            self.peers[peer].pending_reply = PendingReply::None;
        }
        Ok(is_sent)
    }

    /// Sends the `content` of as many rows at the positions `remaining` of the last pull of `peer` as `responder`
    /// accepts, and returns whether it accepted any.
    fn send_rows(
        &mut self,
        peer: usize,
        table: usize,
        content: Content,
        mut remaining: Range<usize>,
        responder: &mut dyn Responder,
    ) -> Result<bool> {
        let (is_cache, shard, receiver) = (self.is_cache(), &self.shards[table], &mut self.peers[peer]);
        let is_reader = peer >= self.config.workers && !receiver.is_owner;
        let (width, start) = (shard.table.layout.width(content), remaining.start);
        let max_rows = responder.max_payload() / (4 * width);
        ensure!(
            max_rows > 0,
            Full("a row does not fit in a frame"),
            "a row of table {} does not fit in a frame",
            shard.table.name
        );
        let pulled = &mut receiver.get_inbox(table)?.pulled;
        while !remaining.is_empty() && responder.has_capacity_for_rows(remaining.len().min(max_rows), width)? {
            let batch = remaining.start..remaining.start + remaining.len().min(max_rows);
            let (ids, slots, mut result) = (&pulled.ids[batch.clone()], &mut pulled.slots[batch.clone()], Ok(()));
            // A cache has resolved all remaining rows, to check that they are resident.
            if !is_cache {
                shard.resolve(ids, slots)?;
            }
            let is_sent = responder.send_rows(ids.len(), width, &mut |mut output: RowsMut<'_>| {
                result = shard.gather(content, ids, slots, output.reborrow());
                // The reply is sent regardless, and reaches the peer before the failure does.
                if result.is_err() {
                    (0..ids.len()).for_each(|index| output.get_row(index, width).fill(f32::NAN));
                }
            })?;
            result?;
            if !is_sent {
                break;
            }
            remaining.start = batch.end;
        }
        if is_reader && remaining.is_empty() && pulled.ids.len() > MAX_RETAINED_READER_IDS {
            pulled.release_memory();
        }
        let sent = start..remaining.start;
        self.totals.rows_pulled += sent.len() as u64;
        receiver.pending_reply =
            if remaining.is_empty() { PendingReply::None } else { PendingReply::Rows { table, content, remaining } };
        #[cfg(feature = "cache")]
        if is_cache {
            self.record_cached_pull(peer, table, sent.clone())?;
        }
        Ok(!sent.is_empty())
    }
}
