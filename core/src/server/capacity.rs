//! Reserving row capacity before a step or an assignment, so that a full shard rejects it before any shard applies it.
//!
//! A worker commits only once every server has capacity for its pushes: through a grant, or else through a `Prepare`
//! request. Only hashed tables need capacity, because a ranged table is allocated when it is declared.

use core::ops::Range;

use super::Server;
use super::peer::{Peer, Phase, Reservation};
use crate::message::{Reply, Responder, compute_granted_ids};
use crate::store::{ABSENT, ID_BLOCK_LEN, RowStore};
use crate::table::Keys;
use crate::{Result, ensure};

/// The number of future steps that a new or renewed grant covers.
const GRANTED_STEPS: u64 = 3;

/// A grant is speculative, so it may allocate only this fraction of the unused memory budget.
const GRANT_BUDGET_DIVISOR: usize = 4;

impl Server<'_> {
    /// Reserves capacity for the staged pushes of `rank`, and replaces its grant. An error rejects the step.
    pub(super) fn prepare_step(&mut self, rank: usize) -> Result<()> {
        let worker = &mut self.peers[rank];
        worker.reservation = Reservation { uses_prepare: true, is_prepared: true, ..Reservation::default() };
        for index in 0..worker.pushed_tables.len() {
            let table = worker.pushed_tables[index] as usize;
            if self.shards[table].table.spec.keys == Keys::Hashed {
                let inbox = worker.get_inbox(table)?;
                inbox.granted_ids = compute_granted_ids(inbox.granted_ids, inbox.staged.ids.len());
            }
        }
        // A rejected step is dropped at once, so that its rows do not count against other workers' steps.
        self.reserve_staged_rows(rank).inspect_err(|_| self.peers[rank].discard_step())?;
        self.grant_steps(rank..rank + 1);
        Ok(())
    }

    /// Reserves capacity for the new rows that `rank` has staged, in addition to all other reservations.
    pub(super) fn reserve_staged_rows(&mut self, rank: usize) -> Result<()> {
        #[cfg(feature = "cache")]
        if let Some(cache) = &self.cache {
            return cache.check_upstream_budget();
        }
        for index in 0..self.peers[rank].pushed_tables.len() {
            let table = self.peers[rank].pushed_tables[index] as usize;
            let (shard, staged) = (&self.shards[table], &mut self.peers[rank].get_inbox(table)?.staged);
            if shard.table.spec.keys != Keys::Hashed {
                continue;
            }
            // A slot that was copied from an earlier pull may be out of date.
            shard.resolve(&staged.ids, &mut staged.slots)?;
            if staged.slots.contains(&ABSENT) {
                self.reserve_required_rows(table)?;
            }
        }
        Ok(())
    }

    /// Reserves capacity for the new rows among `ids`, which `rank` is about to assign to `table`.
    pub(super) fn reserve_assigned_rows(&mut self, rank: usize, table: usize, ids: &[u64]) -> Result<()> {
        self.peers[rank].reservation.revoke_grant();
        #[cfg(feature = "cache")]
        if let Some(cache) = &self.cache {
            return cache.check_upstream_budget();
        }
        let (mut new_rows, slots) = (0, &mut [0; ID_BLOCK_LEN]);
        for ids in ids.chunks(ID_BLOCK_LEN).filter(|_| self.shards[table].table.spec.keys == Keys::Hashed) {
            self.shards[table].resolve(ids, &mut slots[..ids.len()])?;
            new_rows += count_absent(&slots[..ids.len()]);
        }
        let (reserved_table, row_count) = self.peers[rank].reservation.assignment.get_or_insert((table, 0));
        ensure!(*reserved_table == table, Corrupt, "one assignment reserves rows of two tables");
        *row_count = row_count.saturating_add(new_rows);
        if new_rows == 0 { Ok(()) } else { self.reserve_required_rows(table) }
    }

    fn reserve_required_rows(&mut self, table: usize) -> Result<()> {
        let (staged_rows, future_rows) = (self.count_staged_rows(table), self.count_future_rows(table));
        let reserve_rows = |server: &mut Self, staged_rows: usize| {
            let shard = &mut server.shards[table];
            let reserved = shard.reserve_rows(staged_rows.saturating_add(future_rows), &mut server.memory);
            reserved.map_err(|cause| shard.add_error_context(&cause, &server.config))
        };
        reserve_rows(self, staged_rows).or_else(|cause| {
            if !self.is_multi_worker() {
                return Err(cause);
            }
            // The sum counts an id once for each worker that pushed it.
            let distinct_rows = self.count_distinct_staged_rows(table)?;
            reserve_rows(self, distinct_rows)
        })
    }

    /// An upper bound of the rows that prepared and committed steps will add to `table`.
    fn count_staged_rows(&self, table: usize) -> usize {
        let inboxes = self.workers().iter().filter(|worker| worker.has_complete_step());
        inboxes.filter_map(|worker| worker.find_inbox(table)).map(|inbox| count_absent(&inbox.staged.slots)).sum()
    }

    /// The exact number of rows that prepared and committed steps will add to `table`.
    fn count_distinct_staged_rows(&mut self, table: usize) -> Result<usize> {
        let workers = self.peers[..self.config.workers].iter_mut().filter(|worker| worker.has_complete_step());
        let staged = workers.filter_map(|worker| Some(&mut worker.inboxes.get_mut(table)?.as_mut()?.staged));
        self.merges[table].count_new_ids(&self.shards[table], staged)
    }

    /// The rows of `table` that are reserved for granted steps and for assignments.
    fn count_future_rows(&self, table: usize) -> usize {
        let active_workers = self.workers().iter().filter(|worker| worker.phase != Phase::Finished);
        active_workers.fold(0, |sum: usize, worker| {
            let Reservation { granted_until, is_prepared, assignment, .. } = worker.reservation;
            let step_count = granted_until.saturating_sub(worker.commit_count + u64::from(is_prepared)) as usize;
            let granted_ids = worker.find_inbox(table).map_or(0, |inbox| inbox.granted_ids);
            let assigned_rows = assignment.filter(|&(other, _)| other == table).map_or(0, |(_, row_count)| row_count);
            sum.saturating_add(granted_ids.saturating_mul(step_count)).saturating_add(assigned_rows)
        })
    }

    /// Extends each grant of `ranks` that is new or has one step left, if there is capacity for all of them.
    pub(super) fn grant_steps(&mut self, ranks: Range<usize>) {
        let is_due = |worker: &Peer<'_>| {
            let Reservation { is_prepared, granted_until, .. } = worker.reservation;
            let is_new = is_prepared && granted_until == 0;
            worker.phase == Phase::Working && (is_new || granted_until == worker.commit_count + 1)
        };
        let mut is_any_due = false;
        for worker in self.peers[ranks.clone()].iter_mut().filter(|worker| is_due(worker)) {
            let next_step = worker.commit_count + u64::from(worker.reservation.is_prepared);
            (worker.reservation.granted_until, is_any_due) = (next_step + GRANTED_STEPS, true);
            worker.reservation.is_grant_tentative = true;
        }
        if !is_any_due {
            return;
        }
        let is_granted = self.reserve_granted_rows();
        for worker in self.peers[ranks].iter_mut().filter(|worker| worker.reservation.is_grant_tentative) {
            worker.reservation.is_grant_tentative = false;
            match (is_granted, worker.reservation.is_prepared) {
                (true, _) => worker.reservation.is_grant_unsent = true,
                (false, true) => worker.reservation.revoke_grant(),
                (false, false) => worker.reservation.granted_until = worker.commit_count + 1,
            }
        }
    }

    /// Returns whether every table has capacity for all grants.
    fn reserve_granted_rows(&mut self) -> bool {
        #[cfg(feature = "cache")]
        if let Some(cache) = &self.cache {
            return cache.upstream_error.is_none();
        }
        // An unused grant must not make another worker's step exceed the row limit, so grants leave `headroom` rows.
        let (limits, other_workers) = (self.config.limits, self.config.workers - 1);
        let headroom = limits.ids.saturating_mul(other_workers).saturating_mul(GRANTED_STEPS as usize + 1);
        let max_rows = limits.rows - headroom.min(limits.rows / 2);
        (0..self.shards.len()).all(|table| {
            let future_rows = self.count_future_rows(table);
            future_rows == 0 || {
                let row_count = future_rows.saturating_add(self.count_staged_rows(table));
                let shard = &mut self.shards[table];
                let required_budget = shard.store.estimate_growth_bytes(row_count).saturating_mul(GRANT_BUDGET_DIVISOR);
                shard.store.row_count().saturating_add(row_count) <= max_rows
                    && self.memory.check_budget(required_budget).is_ok()
                    && shard.reserve_rows(row_count, &mut self.memory).is_ok()
            }
        })
    }

    /// Sends the `StepRejected` and `Granted` notices that `rank` has not received. Returns `None` if `responder` is
    /// full, and otherwise whether there was one. They only precede a reply, so they need no separate write or wake-up.
    pub(super) fn send_notices(&mut self, rank: usize, responder: &mut dyn Responder) -> Result<Option<bool>> {
        let (worker, epoch) = (&mut self.peers[rank], self.epoch);
        let has_notice = worker.is_rejection_unsent || worker.reservation.is_grant_unsent;
        if let (true, Some(cause)) = (worker.is_rejection_unsent, &self.rejection) {
            if !responder.send_reply(&Reply::StepRejected { epoch, cause: cause.to_ref() })? {
                return Ok(None);
            }
            worker.is_rejection_unsent = false;
        }
        if worker.reservation.is_grant_unsent {
            if !responder.send_reply(&Reply::Granted { step_count: worker.reservation.granted_until })? {
                return Ok(None);
            }
            worker.reservation.is_grant_unsent = false;
        }
        Ok(Some(has_notice))
    }
}

fn count_absent(slots: &[u32]) -> usize {
    slots.iter().filter(|&&slot| slot == ABSENT).count()
}
