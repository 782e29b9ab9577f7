//! Serving the requests about a table's lifecycle.

use super::Server;
use super::peer::PendingReply;
use crate::message::{LifecycleRequest, Reply, Responder};
use crate::store::{RowStore, Shard};
use crate::table::{AgeKey, LifecycleCounters};
use crate::{Error, Result, ensure, error};

impl Server<'_> {
    /// The lifecycle counters of each shard that [`tables`](Self::tables) lists, in the same order.
    pub fn lifecycle_counters(&self) -> impl Iterator<Item = LifecycleCounters> {
        self.shards.iter().filter(|shard| !shard.is_removed).map(|shard| shard.read_lifecycle_state().counters)
    }

    /// Processes a `request` about the declared `table`, from a sender that [may send it](LifecycleRequest).
    pub(super) fn process_lifecycle_request(
        &mut self,
        table: usize,
        request: LifecycleRequest,
    ) -> Result<PendingReply> {
        let Shard { table: context, store, tracker, .. } = &mut *self.shards[table];
        match request {
            LifecycleRequest::Describe | LifecycleRequest::ListOldest { .. } => {
                return Ok(PendingReply::Lifecycle { table, request });
            }
            LifecycleRequest::Evict { population, cutoff } => {
                tracker.get_mut().ok_or_else(build_untracked_error)?.set_next_cutoff(population, cutoff, context.step);
            }
            LifecycleRequest::Restore(state) => {
                ensure!(store.row_count() == 0, Corrupt, "a lifecycle's state must be restored before its rows");
                tracker.get_mut().ok_or_else(build_untracked_error)?.restore_state(state, context.step);
                return Ok(PendingReply::Done);
            }
        }
        Ok(PendingReply::None)
    }

    /// Sends the reply to a `request` about `table`. Returns `false` if `responder` is full.
    pub(super) fn send_lifecycle_reply(
        &mut self,
        table: usize,
        request: LifecycleRequest,
        responder: &mut dyn Responder,
    ) -> Result<bool> {
        let shard = &mut *self.shards[table];
        let LifecycleRequest::ListOldest { population, start, max_keys } = request else {
            return responder.send_reply(&Reply::Lifecycle(shard.read_lifecycle_state()));
        };
        let max_keys = (max_keys as usize).min(responder.max_payload().saturating_sub(8) / size_of::<AgeKey>());
        let tracker = shard.tracker.get_mut().ok_or_else(build_untracked_error)?;
        let (id_count, keys) = tracker.list_oldest(&shard.table, &mut shard.store, population, start, max_keys)?;
        responder.send_reply(&Reply::Oldest { id_count: id_count as u64, keys })
    }
}

fn build_untracked_error() -> Error {
    error!(Corrupt, "received a lifecycle request for a table without a lifecycle")
}
