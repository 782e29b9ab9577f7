//! Dispatching requests.

use super::peer::{PendingReply, Phase};
use super::{Handling, Server};
use crate::config::Mode;
use crate::log::log;
use crate::message::{LifecycleRequest, ListFilter, MAX_RATES, Request};
use crate::optim::Rates;
use crate::store::RowStore;
use crate::table::{Content, Keys};
use crate::{Error, Result, ensure, error};

impl Server<'_> {
    /// Processes the next `request` of `peer`, or returns that it must wait.
    ///
    /// An error for a worker has failed the job. An error for a reader has not, unless [`failure`](Self::failure)
    /// returns one; the caller must close the reader's link.
    pub fn handle(&mut self, peer: usize, request: &Request<'_>) -> Result<Handling> {
        self.check_peer(peer)?;
        let is_worker = peer < self.config.workers;
        if let (true, &Request::Fail(error)) = (is_worker, request) {
            return Err(self.fail(error.to_error()));
        }
        self.advance()?;
        if let (true, &Request::Collectives { entered }) = (is_worker, request) {
            self.peers[peer].collective_count = entered;
            return self.check_collectives().map(|()| Handling::Accepted);
        }
        let handling =
            self.route_request(peer, is_worker, request).map_err(|cause| self.handle_peer_error(peer, cause))?;
        if let (Handling::Accepted, Request::Finish) = (handling, request) {
            self.check_collectives()?;
        }
        Ok(handling)
    }

    pub(super) fn check_peer(&self, peer: usize) -> Result<()> {
        ensure!(peer < self.peers.len(), Invalid("unknown peer"), "the server has no peer {peer}");
        Ok(())
    }

    /// Handles `cause`, an error in a request or in the link of `peer`, and returns the error to report. If `peer` is a
    /// worker or a worker's cache, this fails the job.
    pub fn handle_peer_error(&mut self, peer: usize, cause: Error) -> Error {
        let server = self.config.server;
        if peer < self.config.workers {
            self.fail(cause.context(format_args!("server {server}, serving worker {peer}")))
        } else if self.peers.get(peer).is_some_and(|peer| peer.is_owner) {
            self.fail(cause.context(format_args!("server {server}, serving a cache")))
        } else {
            cause
        }
    }

    /// Passes `request` to the logic of a cache, of a leased table, or of any table, unless it must wait.
    fn route_request(&mut self, peer: usize, is_worker: bool, request: &Request<'_>) -> Result<Handling> {
        #[cfg(feature = "cache")]
        if self.is_cache()
            && let Some(handling) = self.handle_as_cache(peer, request)?
        {
            return Ok(handling);
        }
        let is_pull = matches!(request, Request::Pull { .. });
        if self.peers[peer].has_pending_reply()
            || (is_worker && self.is_multi_worker() && self.update_wait(peer, is_pull))
        {
            return Ok(Handling::Held);
        }
        if self.allows_leases()
            && (self.lease_count > 0 || matches!(request, Request::Lease { .. }))
            && let Some(handling) = self.handle_lease_request(peer, request)?
        {
            return Ok(handling);
        }
        self.peers[peer].pending_reply = self.process_request(peer, is_worker, request)?;
        Ok(Handling::Accepted)
    }

    fn process_request(&mut self, peer: usize, is_worker: bool, request: &Request<'_>) -> Result<PendingReply> {
        let (is_multi_worker, sender) = (self.is_multi_worker(), &mut self.peers[peer]);
        let (phase, is_prepared) = (sender.phase, sender.reservation.is_prepared);
        ensure!(phase != Phase::Finished, Corrupt, "received a request after Finish");
        let is_working = is_worker && phase == Phase::Working;
        let has_exclusive_access = is_worker && !(is_working && is_multi_worker);
        let is_synchronous = self.config.mode == Mode::Synchronous;
        if !matches!(request, Request::Reserve { .. } | Request::Assign { .. }) {
            sender.reservation.assignment = None;
        }
        let to_reply = |result: Result<()>| result.map_or_else(PendingReply::Rejected, |()| PendingReply::Done);
        match *request {
            Request::Declare { name, spec } => {
                return Ok(match self.declare_table(peer, is_worker, name, spec.as_ref()) {
                    Ok(table) => PendingReply::Declared { table },
                    Err(rejection) => {
                        log!(warn, "rejected: {}", rejection);
                        PendingReply::Rejected(rejection)
                    }
                });
            }
            Request::Retract { table, keeps_table } => {
                return self.retract_declaration(peer, table as usize, keeps_table).map(|()| PendingReply::Done);
            }
            Request::Pull { table, content, offset, ids } => {
                // Only a push refers to earlier parts of a pull, so a reader's are not kept.
                let (table, offset) = (table as usize, if is_worker { offset as usize } else { 0 });
                let pulled = &mut sender.get_inbox(table)?.pulled;
                ensure!(
                    offset <= pulled.ids.len(),
                    Corrupt("a pull has an invalid offset"),
                    "a pull has offset {offset} after {} ids",
                    pulled.ids.len()
                );
                pulled.ids.truncate(offset);
                pulled.append_ids(ids)?;
                if !ids.is_empty() {
                    return Ok(PendingReply::Rows { table, content, remaining: offset..pulled.ids.len() });
                }
            }
            Request::List { table, filter, cursor, max_ids } => {
                return self.list_ids(peer, table as usize, filter, cursor, max_ids as usize);
            }
            Request::Mark { table, mark } if mark.is_none() || has_exclusive_access => {
                let table = sender.check_declared(table)?;
                mark.into_iter().for_each(|mark| self.shards[table].set_mark(mark, &mut self.memory));
                return Ok(PendingReply::Mark { table });
            }
            Request::Remove { table, ids } if has_exclusive_access || (is_worker && !is_synchronous) => {
                let table = sender.check_declared(table)?;
                self.invalidate_slots(table);
                self.shards[table].remove(ids)?;
            }
            Request::DropTable { name } if has_exclusive_access => self.drop_table(peer, name)?,
            Request::Describe { table } => return Ok(PendingReply::Stats { table: sender.check_declared(table)? }),
            Request::Name { table } => {
                if is_multi_worker && matches!(phase, Phase::Entered(_)) {
                    self.restart_wait_timers(|_| true);
                }
                return Ok(PendingReply::Name { table: table as usize });
            }
            Request::Timeline { table, skip, max_rates } | Request::RatesSinceMark { table, skip, max_rates } => {
                let (table, max_rates) = (sender.check_declared(table)?, (max_rates as usize).min(MAX_RATES));
                let is_since_mark = matches!(request, Request::RatesSinceMark { .. });
                return Ok(PendingReply::Timeline { table, skip, max_rates, is_since_mark });
            }
            Request::Reset { table, rates } if has_exclusive_access => {
                let table = sender.check_declared(table)?;
                self.reset_table(table, &rates)?;
            }
            Request::Lifecycle { table, request }
                if cfg!(feature = "lifecycle")
                    && match request {
                        LifecycleRequest::Describe => true,
                        LifecycleRequest::Restore(_) => has_exclusive_access,
                        _ => is_working,
                    } =>
            {
                let table = sender.check_declared(table)?;
                return self.process_lifecycle_request(table, request);
            }
            Request::SizeHint { table, rows } if is_worker => {
                self.shards[sender.check_declared(table)?].store.presize_index(rows as usize);
                return Ok(PendingReply::Done);
            }
            Request::Reseed { table, spec } if has_exclusive_access => {
                self.shards[sender.check_declared(table)?].table.reseed(spec.init, spec.seed)?;
                return Ok(PendingReply::Done);
            }
            Request::Push(push) if is_working && !is_prepared => self.stage_push(peer, &push, false)?,
            Request::Prepare(pushes) if is_working && !is_prepared => {
                pushes.map(|pushes| self.stage_pushes(peer, pushes)).transpose()?;
                return Ok(to_reply(self.prepare_step(peer)));
            }
            Request::Commit { epoch } if is_working => self.end_step(peer, epoch, Ok(None))?,
            Request::Step { pushes, epoch } if is_working => {
                let is_borrowed = if is_prepared { !is_multi_worker } else { self.stage_pushes(peer, pushes)? };
                self.end_step(peer, epoch, Ok(is_borrowed.then_some(pushes)))?;
            }
            Request::Abort { epoch, cause } if is_working => self.end_step(peer, epoch, Err(cause))?,
            Request::LimitSteps if is_working => self.limit_steps(peer)?,
            Request::Reserve { table, ids } if is_worker => {
                let table = sender.check_declared(table)?;
                return Ok(to_reply(self.reserve_assigned_rows(peer, table, ids)));
            }
            Request::Enter(operation) if is_working && !is_prepared => {
                sender.reservation.revoke_grant();
                self.set_phase(peer, Phase::Entered(operation));
            }
            Request::Exit if matches!(phase, Phase::Entered(_)) => self.set_phase(peer, Phase::Exited),
            Request::Assign { table, content, ids, rows } if is_worker => {
                let is_allowed = has_exclusive_access || !is_synchronous;
                ensure!(is_allowed, Corrupt, "received Assign outside an exclusive operation");
                let table = sender.check_declared(table)?;
                self.assign_rows(peer, table, content, ids, rows)?;
            }
            Request::Finish if phase == Phase::Working => {
                self.check_has_no_lease(peer)?;
                self.peers[peer].discard_step();
                self.set_phase(peer, Phase::Finished);
                return Ok(PendingReply::Done);
            }
            Request::Lease { .. } => return Err(error!(Denied, "this server does not lease tables to caches")),
            _ if is_worker => return Err(error!(Corrupt, "received a request that is invalid in the worker's phase")),
            _ => return Err(error!(Denied, "a reader can only pull")),
        }
        Ok(PendingReply::None)
    }

    /// Lists up to `max_ids` ids of `table` that match `filter` from `cursor`, into the buffer of the last pull of `peer`.
    fn list_ids(
        &mut self,
        peer: usize,
        table: usize,
        filter: ListFilter,
        cursor: u64,
        max_ids: usize,
    ) -> Result<PendingReply> {
        let (listed, shard) = (&mut self.peers[peer].get_inbox(table)?.pulled, &self.shards[table]);
        listed.clear();
        listed.ids.resize_for_overwrite(max_ids.min(listed.ids.limit()).min(shard.bound_id_count(filter) + 1))?;
        let page = shard.scan(filter, cursor, &mut listed.ids)?;
        listed.ids.truncate(page.id_count);
        Ok(PendingReply::Listed { table, next_cursor: page.next_cursor })
    }

    fn reset_table(&mut self, table: usize, rates: &Rates<'_>) -> Result<()> {
        self.invalidate_slots(table);
        self.shards[table].restore_timeline(rates)
    }

    fn assign_rows(&mut self, rank: usize, table: usize, content: Content, ids: &[u64], rows: &[f32]) -> Result<()> {
        let (shard, reservation) = (&mut self.shards[table], &mut self.peers[rank].reservation);
        let old_row_count = shard.store.row_count();
        shard.assign(content, ids, rows, &mut self.memory)?;
        // An assignment can also reclaim expired rows.
        let new_rows = shard.store.row_count().saturating_sub(old_row_count);
        match &mut reservation.assignment {
            Some((_, reserved_rows)) => *reserved_rows = reserved_rows.saturating_sub(new_rows),
            // The index may exceed the budget, which a reservation would have checked.
            None if new_rows > 0 && shard.table.spec.keys == Keys::Hashed => self.memory.check_budget(0)?,
            None => {}
        }
        Ok(())
    }
}
