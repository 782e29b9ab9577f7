//! Staging, committing and applying steps.

use core::ops::Range;

use super::Server;
use super::peer::{Inbox, Phase, ResolvedIds};
use crate::config::Mode;
use crate::message::{Push, Pushes, compute_staged_bytes};
use crate::{ErrorRef, Result, ensure, error};

impl Server<'_> {
    /// Applies the step that all workers have committed, or ends an exclusive operation that all have exited.
    /// [`handle`](Self::handle) also does this, so calling it only does the work earlier. An error has failed the job.
    pub fn advance(&mut self) -> Result<()> {
        if let Some(cause) = &self.failure {
            return Err(cause.clone());
        }
        if !core::mem::take(&mut self.phase_changed) {
            return Ok(());
        }
        self.advance_phase().map_err(|cause| self.fail(cause))
    }

    fn advance_phase(&mut self) -> Result<()> {
        let worker_count = self.config.workers;
        if self.is_multi_worker() {
            self.check_same_operation()?;
        }
        let are_all_in_phase = |expected| {
            let mut phases = self.workers().iter().map(|worker| worker.phase).filter(|&phase| phase != Phase::Finished);
            phases.next() == Some(expected) && phases.all(|phase| phase == expected)
        };
        if are_all_in_phase(Phase::Committed) {
            if self.is_multi_worker() && self.is_step_aborted {
                self.discard_aborted_step();
                return Ok(());
            }
            #[cfg(feature = "cache")]
            if self.defer_cached_step(None)? {
                return Ok(());
            }
            return self.apply_step(0..worker_count, None);
        }
        if are_all_in_phase(Phase::Exited) {
            let exited = self.peers[..worker_count].iter_mut().filter(|worker| worker.phase == Phase::Exited);
            exited.for_each(|worker| worker.phase = Phase::Working);
        }
        Ok(())
    }

    /// Fails if two workers wait for each other in different collective operations.
    fn check_same_operation(&self) -> Result<()> {
        let mut operations = self.workers().iter().enumerate().filter_map(|(rank, worker)| match worker.phase {
            Phase::Committed => Some((rank, "step")),
            Phase::Entered(operation) => Some((rank, operation.name())),
            _ => None,
        });
        if let Some((rank, name)) = operations.next()
            && let Some((other_rank, other_name)) = operations.find(|&(_, other_name)| other_name != name)
        {
            return Err(error!(
                Mismatch("workers called different operations"),
                "worker {rank} called {name} where worker {other_rank} called {other_name}"
            ));
        }
        Ok(())
    }

    /// Discards every worker's part of the aborted synchronous step, and begins the next epoch.
    fn discard_aborted_step(&mut self) {
        for worker in self.peers[..self.config.workers].iter_mut().filter(|worker| worker.phase == Phase::Committed) {
            worker.discard_step();
            (worker.phase, worker.is_rejection_unsent) = (Phase::Working, true);
        }
        (self.epoch, self.is_step_aborted) = (self.epoch.saturating_add(1), false);
    }

    /// Stores `push` in the inbox of the worker `rank`. If `is_borrowed`, the gradients are not copied.
    pub(super) fn stage_push(&mut self, rank: usize, push: &Push<'_>, is_borrowed: bool) -> Result<()> {
        let (is_cache, worker, table) = (self.is_cache(), &mut self.peers[rank], push.table as usize);
        if worker.get_inbox(table)?.lr.is_none() {
            worker.pushed_tables.push(push.table)?;
        }
        let shard = &self.shards[table];
        let (name, dim, float_count) = (&shard.table.name, shard.table.spec.dim, push.gradients.len());
        let row_count = float_count / dim;
        let is_consistent = row_count * dim == float_count && push.ids.is_none_or(|ids| ids.len() == row_count);
        ensure!(
            is_consistent,
            Corrupt("a push has the wrong length"),
            "a push to table {name} has {float_count} floats, which is not {dim} for each id"
        );
        shard.table.get_optimizer()?.check_lr(push.lr)?;
        shard.check_not_leased()?;
        worker.staged_bytes += row_count as u64 * compute_staged_bytes(dim);
        let (bytes, quota) = (worker.staged_bytes, self.config.limits.quota);
        ensure!(bytes <= quota, Full("a step exceeds the quota"), "a step has {bytes} bytes, and the quota is {quota}");

        let Inbox { pulled, lr, staged, gradients, .. } = worker.get_inbox(table)?;
        let is_conflict = lr.replace(push.lr).is_some_and(|earlier_lr| is_borrowed || earlier_lr != push.lr);
        ensure!(
            !is_conflict,
            Corrupt("a push conflicts with an earlier one"),
            "a push to table {name} conflicts with an earlier push of the same step"
        );
        match push.ids {
            // A cache resolves the slots when it applies the step, since its rows can move until then.
            Some(ids) if is_cache => _ = staged.append_ids(ids)?,
            Some(ids) => shard.resolve(ids, staged.append_ids(ids)?)?,
            None => {
                let range = staged.ids.len()..staged.ids.len() + row_count;
                let slots = pulled.slots.get(range.clone());
                let slots = slots.ok_or_else(|| error!(Corrupt, "a push refers to ids that were not pulled"))?;
                staged.append_ids(&pulled.ids[range])?.copy_from_slice(slots);
            }
        }
        self.totals.rows_pushed += row_count as u64;
        if is_borrowed { Ok(()) } else { gradients.extend_from_slice(push.gradients) }
    }

    /// Stages `pushes`, and returns whether their gradients stay borrowed: a single worker's step is applied
    /// immediately, from the worker's buffers.
    pub(super) fn stage_pushes(&mut self, rank: usize, pushes: &dyn Pushes) -> Result<bool> {
        let is_borrowed = !self.is_multi_worker() && self.peers[rank].pushed_tables.is_empty();
        (0..).map_while(|index| pushes.get(index)).try_for_each(|push| self.stage_push(rank, &push, is_borrowed))?;
        Ok(is_borrowed)
    }

    /// Ends the step of `rank`. `vote` is the borrowed gradients of a commit, if any, or the cause of an abort.
    pub(super) fn end_step(
        &mut self,
        rank: usize,
        epoch: u32,
        vote: Result<Option<&dyn Pushes>, ErrorRef<'_>>,
    ) -> Result<()> {
        let waits_for_others = self.is_multi_worker() && self.config.mode == Mode::Synchronous;
        let worker = &mut self.peers[rank];
        (worker.commit_count, worker.reservation.is_prepared) = (worker.commit_count + 1, false);
        self.check_step_limit(rank)?;
        // A step from an earlier epoch was sent before its worker received `StepRejected`, and the other workers may
        // never commit it.
        let is_outdated = epoch < self.epoch;
        if is_outdated || vote.is_err() {
            self.peers[rank].discard_step();
            if is_outdated || !waits_for_others {
                return Ok(());
            }
        }
        if waits_for_others {
            if let (Err(cause), false) = (vote, self.is_step_aborted) {
                (self.rejection, self.is_step_aborted) = (Some(cause.to_error()), true);
            }
            self.set_phase(rank, Phase::Committed);
            return Ok(());
        }
        let borrowed_pushes = vote.unwrap_or(None);
        self.peers[rank].phase = Phase::Committed;
        #[cfg(feature = "cache")]
        if self.defer_cached_step(borrowed_pushes.map(|pushes| (rank, pushes)))? {
            return Ok(());
        }
        self.apply_step(rank..rank + 1, borrowed_pushes).map_err(|cause| self.fail(cause))
    }

    pub(super) fn set_phase(&mut self, peer: usize, phase: Phase) {
        (self.peers[peer].phase, self.phase_changed) = (phase, true);
    }

    /// Applies the staged pushes of those of `ranks` that have committed, as one step. The gradients are in
    /// `borrowed_pushes` if they were not copied.
    fn apply_step(&mut self, ranks: Range<usize>, borrowed_pushes: Option<&dyn Pushes>) -> Result<()> {
        // Everything that can run out of memory comes first, so that the step is applied completely or not at all.
        self.insert_staged_rows(ranks.clone())?;
        let is_multi_worker = self.is_multi_worker();
        for worker in self.peers[ranks.clone()].iter_mut().filter(|worker| worker.phase == Phase::Committed) {
            for index in 0..worker.pushed_tables.len() {
                let table = worker.pushed_tables[index] as usize;
                let (inbox, shard) = (worker.get_inbox(table)?, &mut self.shards[table]);
                match inbox.lr.take() {
                    Some(_) if is_multi_worker => {
                        self.merges[table].apply_mean(&self.config, shard, &mut self.memory)?
                    }
                    Some(lr) => {
                        let push = borrowed_pushes.and_then(|pushes| pushes.get(index));
                        let gradients = push.map_or(&*inbox.gradients, |push| push.gradients);
                        let is_complete = gradients.len() == inbox.staged.ids.len() * shard.table.spec.dim;
                        ensure!(is_complete, Corrupt, "a step's pushes differ from the prepared ones");
                        shard.apply_step(lr, &inbox.staged.ids, &inbox.staged.slots, gradients)?;
                    }
                    None => {}
                }
                inbox.staged.clear();
                inbox.gradients.clear();
            }
            worker.pushed_tables.clear();
            (worker.phase, worker.staged_bytes) = (Phase::Working, 0);
        }
        self.totals.steps += 1;
        self.grant_steps(ranks);
        Ok(())
    }

    /// Inserts the new rows of those of `ranks` that have committed, and sums the gradients of several workers.
    fn insert_staged_rows(&mut self, ranks: Range<usize>) -> Result<()> {
        for rank in ranks.clone() {
            let worker = &self.peers[rank];
            if worker.phase == Phase::Committed && !worker.reservation.uses_prepare && !self.is_cache() {
                self.reserve_staged_rows(rank)?;
            }
        }
        let is_multi_worker = self.is_multi_worker();
        for (worker, rank) in
            self.peers[ranks.clone()].iter_mut().zip(ranks).filter(|(worker, _)| worker.phase == Phase::Committed)
        {
            for index in 0..worker.pushed_tables.len() {
                let table = worker.pushed_tables[index] as usize;
                let (inbox, shard) = (worker.get_inbox(table)?, &mut self.shards[table]);
                let ResolvedIds { ids, slots } = &mut inbox.staged;
                // A lifecycle counts an id once in a step, so it admits the ids of several workers after the merge.
                let is_deferred = is_multi_worker && shard.tracker.get().is_some();
                let mut result = if is_deferred { Ok(()) } else { shard.insert(ids, slots, &mut self.memory) };
                if is_multi_worker && result.is_err() {
                    // A store allocates for every `ABSENT` slot, but an id that workers share was reserved only once.
                    result = shard.resolve(ids, slots).and_then(|()| shard.insert(ids, slots, &mut self.memory));
                }
                result.map_err(|cause| shard.add_error_context(&cause, &self.config))?;
                if is_multi_worker {
                    self.merges[table].add_worker(&self.config, shard, rank, inbox)?;
                }
            }
        }
        Ok(())
    }
}
