//! Reading and restoring the state of a table's lifecycle.

use super::call::Call;
use super::client::build_unexpected_reply_error;
use super::context::TableId;
use super::session::Response;
use super::state::Worker;
use crate::message::{LifecycleRequest, Request};
use crate::table::{LifecycleCounters, LifecycleState};
use crate::{Result, ensure};

impl Worker<'_> {
    /// Returns the cutoff of `table`, and its counters summed over all shards. They are 0 if it has no lifecycle.
    pub fn get_lifecycle_state(&mut self, table: TableId) -> Result<impl Call<Output = LifecycleState>> {
        self.check_usable()?;
        let is_enabled = self.context.get_table(table)?.spec.lifecycle.is_enabled();
        Ok(self.start_requests(
            move |_, session, index| {
                let table = session.outboxes[table.index].table;
                (index == 0 && is_enabled).then_some(Request::Lifecycle { table, request: LifecycleRequest::Describe })
            },
            move |worker| {
                worker.sessions.iter().filter(|_| is_enabled).try_fold(LifecycleState::default(), |sum, session| {
                    let Response::Lifecycle(shard) = session.progress.response else {
                        return Err(build_unexpected_reply_error());
                    };
                    Ok(LifecycleState { cutoff: sum.cutoff.max(shard.cutoff), counters: sum.counters + shard.counters })
                })
            },
        ))
    }

    /// Restores the saved `state` of `table`, after [`reset_table`](Self::reset_table) and before any row is assigned.
    pub(crate) fn restore_lifecycle_state(
        &mut self,
        table: TableId,
        state: LifecycleState,
    ) -> Result<impl Call<Output = ()>> {
        let is_enabled = self.get_replaceable_table(table)?.spec.lifecycle.is_enabled();
        ensure!(is_enabled, Invalid, "the table has no lifecycle");
        Ok(self.start_broadcast(move |session| {
            // The counters are sums over the shards.
            let counters = if session.server == 0 { state.counters } else { LifecycleCounters::default() };
            let request = LifecycleRequest::Restore(LifecycleState { counters, ..state });
            Request::Lifecycle { table: session.outboxes[table.index].table, request }
        }))
    }
}
