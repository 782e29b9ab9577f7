//! A server that is a cache: a request also waits until its rows are resident.

use core::ops::Range;
use core::task::{Poll, ready};

use super::hosted_shard::{HostedShard, ShardStore};
use super::leases::build_attach_error;
use super::merge::GradientMerge;
use super::peer::{Peer, PendingReply, Phase, ResolvedIds};
use super::{Handling, Server};
use crate::cache_state::{CacheConfig, CacheState, CacheStats, CacheStore, Declaration};
use crate::memory::{Buffer, Memory, sum_sizes};
use crate::message::{LeaseEvent, LifecycleRequest, Pushes, Request};
use crate::optim::OptimizerRegistry;
use crate::store::{ID_BLOCK_LEN, PinReason, RowStore};
use crate::table::{Content, ShardPlacement, TableContext, TableSpec};
use crate::{Error, Name, Result, error};

/// The parts of a cache's server that its mover uses.
pub(crate) struct CacheParts<'a, 'm> {
    pub(crate) state: &'a mut CacheState<'m>,
    pub(crate) shards: &'a mut Buffer<'m, HostedShard<'m>>,
    pub(crate) memory: &'a mut Memory<'m>,
    optimizers: &'a OptimizerRegistry<'m>,
    merges: &'a mut Buffer<'m, GradientMerge<'m>>,
    /// The number of the job's steps that this cache has applied.
    pub(crate) step: u64,
    pub(crate) all_have_finished: bool,
}

impl<'m> CacheParts<'_, 'm> {
    /// The store of each table, in order.
    pub(crate) fn iter_stores(&mut self) -> impl Iterator<Item = &mut CacheStore<'m>> {
        self.shards.iter_mut().filter_map(|shard| Some(shard.get_cache_mut().ok()?.1))
    }

    /// Creates the shard of the table that is being declared, with the settings `spec`.
    pub(crate) fn create_shard(&mut self, spec: &TableSpec) -> Result<HostedShard<'m>> {
        let CacheState { config, fast_memory, declaration, .. } = self.state;
        let name = &declaration.as_ref().ok_or_else(|| error!(Invalid, "no table is being declared"))?.name;
        let (server_config, tier_lens) = (&config.server, config.slots(spec.keys));
        let placement = ShardPlacement { max_rows: sum_sizes(tier_lens), ..server_config.compute_placement(spec) };
        let mut build_shard = || {
            let mut table = TableContext::new(name.clone(), spec, placement, server_config.level);
            if let Some(optimizer) = spec.optimizer {
                table.set_optimizer(optimizer, self.optimizers, placement.max_rows, self.memory)?;
            }
            let store = CacheStore::new(&table, config, self.memory, fast_memory.as_mut())?;
            HostedShard::new(table, ShardStore::Cache(store), self.memory)
        };
        let mut shard = build_shard().map_err(|cause| cause.context(format_args!("the cache of table {name}")))?;
        shard.slot_offset = (server_config.server * tier_lens[0]) as u32;
        Ok(shard)
    }

    /// Appends `shard` to the server's tables. An error appends nothing.
    pub(crate) fn add_shard(&mut self, shard: HostedShard<'m>) -> Result<()> {
        let config = &self.state.config.server;
        self.shards.reserve(self.shards.len() + 1)?;
        if config.workers > 1 {
            self.merges.push(GradientMerge::new(config, shard.table.spec.dim, self.memory)?)?;
        }
        self.shards.push(shard)
    }

    fn unpin_matching(&mut self, is_match: impl Fn(PinReason) -> bool) {
        self.iter_stores().for_each(|store| store.unpin_matching(&is_match));
    }
}

impl<'m> Server<'m> {
    pub(crate) fn new_cache(
        config: CacheConfig<'m>,
        memory: Memory<'m>,
        fast_memory: Option<Memory<'m>>,
    ) -> Result<Self> {
        let mut server = Self::new(config.server, memory)?;
        server.config.limits.readers = 0;
        server.cache = Some(CacheState::new(config, &mut server.memory, fast_memory)?);
        Ok(server)
    }

    /// Fails unless the server is a cache.
    pub(crate) fn get_cache_parts(&mut self) -> Result<CacheParts<'_, 'm>> {
        let all_have_finished = self.workers().iter().all(|worker| worker.phase == Phase::Finished);
        let Self { cache, shards, memory, optimizers, merges, totals, .. } = self;
        let state = cache.as_mut().ok_or_else(|| error!(Invalid, "the server is not a cache"))?;
        Ok(CacheParts { state, shards, memory, optimizers, merges, step: totals.steps, all_have_finished })
    }

    /// The statistics of a server that is a cache, summed over its tables. They are zero for any other server.
    pub fn cache_stats(&self) -> CacheStats {
        let table_stats = self.shards.iter().filter_map(HostedShard::as_cache).map(CacheStore::get_stats);
        table_stats.fold(self.cache.as_ref().map_or_default(|cache| cache.traffic), |sum, stats| sum + stats)
    }

    /// The weights in the fast tier of `table`, with one row for each slot of this owner's window. Fails if `table` is
    /// not cached.
    ///
    /// They are current for the slots that a pull of [`Content::Slot`] returned, until that worker steps, assigns or
    /// retires a batch.
    pub fn fast_weights(&self, table: &str) -> Result<&[f32]> {
        let store = self.find_table(table).and_then(|index| self.shards[index].as_cache());
        store
            .map(CacheStore::get_fast_weights)
            .ok_or_else(|| error!(Invalid("the table is not cached"), "table {table} is not cached"))
    }

    /// Handles `request` if a cache treats it differently from other servers, and otherwise returns `None`.
    pub(super) fn handle_as_cache(&mut self, rank: usize, request: &Request<'_>) -> Result<Option<Handling>> {
        let phase = self.peers[rank].phase;
        if phase == Phase::Working {
            self.restart_wait_timers(|phase| phase == Phase::Finished);
        }
        // `Announce` and `Retire` are never held, so that rows are transferred while a step waits for other workers.
        match *request {
            Request::Announce { table, batch, ids } if phase != Phase::Finished => {
                self.shards[self.peers[rank].check_declared(table)?]
                    .store
                    .pin(PinReason::Batch { rank, batch }, ids)?;
                return Ok(Some(Handling::Accepted));
            }
            Request::Retire { batch } => {
                let mut cache = self.get_cache_parts()?;
                cache.iter_stores().for_each(|store| store.retire_batch(rank, batch));
                let is_unused = |reason| phase != Phase::Committed && reason == PinReason::Retired { rank };
                cache.unpin_matching(|reason| is_unused(reason) || reason == PinReason::Slots { rank });
                return Ok(Some(Handling::Accepted));
            }
            _ if self.peers[rank].has_pending_reply() || self.update_wait(rank, false) || phase == Phase::Committed => {
                return Ok(Some(Handling::Held));
            }
            _ if phase == Phase::Finished => return Ok(None),
            _ => {}
        }
        self.peers[rank].pending_reply = match *request {
            Request::Declare { name, spec } => match self.poll_cached_declaration(rank, name, spec) {
                Poll::Pending => return Ok(Some(Handling::Held)),
                Poll::Ready(Ok(())) => return Ok(None),
                Poll::Ready(Err(rejection)) => PendingReply::Rejected(rejection),
            },
            Request::Assign { table, content, ids, rows } if phase != Phase::Working || self.config.workers == 1 => {
                let table = self.peers[rank].check_declared(table)?;
                match self.poll_cached_assignment(rank, table, content, ids, rows)? {
                    Poll::Pending => return Ok(Some(Handling::Held)),
                    Poll::Ready(()) => PendingReply::None,
                }
            }
            Request::Lease { table, event: LeaseEvent::Flush } => {
                PendingReply::Flushed { table: self.peers[rank].check_declared(table)? }
            }
            Request::Pull { table, content: Content::Slot, ids, .. } => {
                let table = self.peers[rank].check_declared(table)?;
                return self.shards[table].store.pin(PinReason::Slots { rank }, ids).map(|()| None);
            }
            // The lease lasts until the cache finishes, and the servers' tables are consistent.
            Request::Retract { .. } => PendingReply::Done,
            Request::Commit { .. }
            | Request::Step { .. }
            | Request::Abort { .. }
            | Request::Enter(_)
            | Request::Finish => {
                self.get_cache_parts()?.unpin_matching(|reason| match reason {
                    PinReason::Batch { rank: batch_rank, .. } => {
                        batch_rank == rank && matches!(request, Request::Finish)
                    }
                    _ => reason == PinReason::Slots { rank },
                });
                return Ok(None);
            }
            Request::List { .. }
            | Request::Describe { .. }
            | Request::Mark { .. }
            | Request::Lifecycle { request: LifecycleRequest::Describe, .. } => {
                PendingReply::Rejected(build_partial_table_error())
            }
            Request::Reset { .. }
            | Request::Reseed { .. }
            | Request::Lease { .. }
            | Request::Remove { .. }
            | Request::DropTable { .. } => {
                return Err(error!(Invalid, "a cached table cannot be replaced, leased, dropped or have rows removed"));
            }
            _ => return Ok(None),
        };
        Ok(Some(Handling::Accepted))
    }

    /// Returns `Pending` until the mover has leased the table `name` and created its shard.
    fn poll_cached_declaration(&mut self, rank: usize, name: &str, spec: Option<TableSpec>) -> Poll<Result<()>> {
        let existing_spec = self.find_table(name).map(|index| self.shards[index].table.spec);
        let state = self.get_cache_parts()?.state;
        if let Some(declaration) = &mut state.declaration {
            let Some(rejection) = declaration.rejection.take_if(|_| declaration.rank == rank) else {
                return Poll::Pending;
            };
            state.declaration = None;
            return Poll::Ready(Err(rejection));
        }
        let Some(existing_spec) = existing_spec else {
            state.declaration = Some(Declaration { rank, name: Name::new(name)?, spec, rejection: None });
            return Poll::Pending;
        };
        let attaches_optimizer = existing_spec.optimizer.is_none() && spec.is_some_and(|spec| spec.optimizer.is_some());
        Poll::Ready(if attaches_optimizer { Err(build_attach_error(name)) } else { Ok(()) })
    }

    /// Assigns `rows` in batches that fit in the fast tier, continuing where the previous call returned `Pending`.
    fn poll_cached_assignment(
        &mut self,
        rank: usize,
        table: usize,
        content: Content,
        ids: &[u64],
        rows: &[f32],
    ) -> Poll<Result<()>> {
        let CacheParts { state, shards, memory, .. } = self.get_cache_parts()?;
        let (shard, reason) = (&mut shards[table], PinReason::Call { rank });
        let width = shard.check_assignment(content, ids, rows)?;
        let batch_len = shard.get_cache_mut()?.1.fast_len().min(state.config.server.limits.ids);
        let (shard, slots) = (&mut **shard, &mut [0; ID_BLOCK_LEN]);
        for ids in ids.get(state.assigned_row_count..).unwrap_or_default().chunks(batch_len) {
            ready!(shard.store.poll_pinned(&shard.table, reason))?;
            let is_pending = ids
                .chunks(ID_BLOCK_LEN)
                .any(|ids| shard.store.resolve(&shard.table, ids, &mut slots[..ids.len()]).is_pending());
            shard.store.unpin(reason);
            if is_pending {
                shard.store.pin(reason, ids)?;
                return Poll::Pending;
            }
            shard.assign(content, ids, &rows[state.assigned_row_count * width..][..ids.len() * width], memory)?;
            state.assigned_row_count += ids.len();
        }
        state.assigned_row_count = 0;
        Poll::Ready(Ok(()))
    }

    /// Returns whether the committed step must wait, in which case it copies the gradients that a rank has
    /// `borrowed`. Otherwise the step's slots are resolved, and the caller must apply it.
    pub(super) fn defer_cached_step(&mut self, borrowed: Option<(usize, &dyn Pushes)>) -> Result<bool> {
        if !self.is_cache() || self.resolve_step_slots()? {
            return Ok(false);
        }
        self.phase_changed = true;
        if let Some((rank, pushes)) = borrowed {
            for push in (0..).map_while(|index| pushes.get(index)) {
                self.peers[rank].get_inbox(push.table as usize)?.gradients.extend_from_slice(push.gradients)?;
            }
        }
        Ok(true)
    }

    /// Returns whether all rows of the committed step are resident, and if so queues the step for the servers.
    fn resolve_step_slots(&mut self) -> Result<bool> {
        let Self { cache: Some(state), peers, shards, totals, .. } = self else { return Ok(true) };
        let mut is_ready = totals.steps < state.step_limit;
        for (table, shard) in shards.iter_mut().map(|shard| &mut **shard).enumerate() {
            is_ready &= shard.store.poll_pinned(&shard.table, PinReason::Step)?.is_ready();
            let is_pending = |(_, staged): (f32, &mut ResolvedIds<'_>)| {
                shard.store.resolve(&shard.table, &staged.ids, &mut staged.slots).is_pending()
            };
            if is_ready && iter_committed_pushes(peers, table).any(is_pending) {
                shard.store.unpin(PinReason::Step);
                iter_committed_pushes(peers, table)
                    .try_for_each(|(_, staged)| shard.store.pin(PinReason::Step, &staged.ids))?;
                is_ready = false;
            }
        }
        for (table, shard) in shards.iter_mut().enumerate().filter(|_| is_ready) {
            if let Some((lr, _)) = iter_committed_pushes(peers, table).next() {
                state.steps.push((table as u32, lr))?;
            }
            shard
                .get_cache_mut()?
                .1
                .unpin_matching(|reason| matches!(reason, PinReason::Step | PinReason::Retired { .. }));
        }
        Ok(is_ready)
    }

    /// Returns `Pending` while the reply to `rank` must wait for the mover. For a pull, it resolves the remaining
    /// slots, and an error rejects those rows.
    pub(super) fn poll_cached_reply(&mut self, rank: usize) -> Poll<Result<()>> {
        let Self { cache: Some(state), peers, shards, memory, .. } = self else { return Poll::Ready(Ok(())) };
        let worker = &mut peers[rank];
        match worker.pending_reply {
            PendingReply::Rows { content: Content::Presence | Content::Activity | Content::TrackedRecord, .. } => {
                Poll::Ready(Err(build_partial_table_error()))
            }
            PendingReply::Rows { table, content, ref remaining } => {
                let (shard, remaining) = (&mut shards[table], remaining.clone());
                let pulled = &mut worker.get_inbox(table)?.pulled;
                let (ids, slots) = (&pulled.ids[remaining.clone()], &mut pulled.slots[remaining]);
                if content != Content::Slot {
                    return shard.poll_resolve(PinReason::Call { rank }, ids, slots);
                }
                ready!(shard.poll_resolve(PinReason::Slots { rank }, ids, slots))?;
                let (table, store) = shard.get_cache_mut()?;
                Poll::Ready(store.expose_weights(table, ids, slots, state.fast_memory.as_mut().unwrap_or(memory)))
            }
            PendingReply::Flushed { table } if !shards[table].get_cache_mut()?.1.poll_flushed() => Poll::Pending,
            PendingReply::Done if worker.phase == Phase::Finished && !state.is_closed => {
                self.update_wait(rank, false);
                Poll::Pending
            }
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Records that the rows at the positions `sent` of the last pull of `rank` were sent, and unpins a complete pull.
    pub(super) fn record_cached_pull(&mut self, rank: usize, table: usize, sent: Range<usize>) -> Result<()> {
        let (pulled, (_, store)) = (&self.peers[rank].get_inbox(table)?.pulled, self.shards[table].get_cache_mut()?);
        if sent.end == pulled.ids.len() {
            store.unpin(PinReason::Call { rank });
        }
        store.record_pull(&pulled.slots[sent]);
        Ok(())
    }
}

fn build_partial_table_error() -> Error {
    error!(Invalid, "a cache holds only some rows: flush it and query the servers")
}

/// The learning rate and staged ids of each of `workers` that has pushed to `table` in the committed step.
fn iter_committed_pushes<'a, 'm>(
    workers: &'a mut [Peer<'m>],
    table: usize,
) -> impl Iterator<Item = (f32, &'a mut ResolvedIds<'m>)> {
    let committed = workers.iter_mut().filter(|worker| worker.phase == Phase::Committed);
    let inboxes = committed.filter_map(move |worker| worker.inboxes.get_mut(table)?.as_mut());
    inboxes.filter_map(|inbox| Some((inbox.lr?, &mut inbox.staged)))
}
