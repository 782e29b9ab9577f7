//! The row store of a cache: a subset of a table's rows in two tiers, and the transfers that make rows resident.

use core::ops::Range;
use core::task::Poll;

use super::activities::SlotActivities;
use super::directory::{Directory, PinKind};
use super::pin_request::PinRequest;
use super::{CacheConfig, CacheStats};
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::optim::{History, Update};
use crate::store::{ABSENT, ID_BLOCK_LEN, PinReason, RowSlabs, RowStore, ScanFilter, ScanPage};
use crate::table::{Activity, Content, RowLayout, RowsMut, TableContext, TableSpec};
use crate::{Error, ErrorTag, Result, ensure, error};

/// The number of ids that can be looked up in the time that transferring one row takes.
const LOOKUPS_PER_TRANSFER: usize = 8;

/// The queue of a cache's transfers to and from its servers.
pub(crate) trait TransferQueue {
    /// Queues a write-back of the row of `id`, and returns the buffer for its record of `width` floats. The record
    /// reaches its server before any later fetch.
    fn queue_write_back(&mut self, id: u64, width: usize) -> Result<&mut [f32]>;

    /// Queues a fetch of the row of `id` into `slot`.
    fn queue_fetch(&mut self, id: u64, slot: u32) -> Result<()>;
}

/// A [`RowStore`] whose rows are resident only while they are in the fast tier.
pub(crate) struct CacheStore<'m> {
    directory: Directory<'m>,
    slabs: RowSlabs<'m>,
    activities: SlotActivities<'m>,
    layout: RowLayout,
    /// The request of the step, then each worker's `Call` and `Slots`, then those for batches.
    requests: Buffer<'m, PinRequest<'m>>,
    worker_count: usize,
    last_serial: u32,
    /// False from when planning makes no progress until a request or pin changes.
    pub(crate) may_plan: bool,
    /// The number of steps and assignments applied.
    pub(crate) version: u64,
    /// The `version` that the servers have.
    pub(crate) flushed_version: u64,
    pub(crate) is_flush_requested: bool,
    next_flush_slot: usize,
    /// If stored weights can differ from the current ones: the current weights of the slots that were sent to workers.
    current_weights: Buffer<'m, f32>,
    stats: CacheStats,
}

impl<'m> CacheStore<'m> {
    /// An empty store for `table`, whose optimizer cannot change afterwards. The fast tier's rows are in `fast_memory`
    /// if there is one, and everything else is in `memory`.
    pub(crate) fn new(
        table: &TableContext<'_>,
        config: &CacheConfig<'_>,
        memory: &mut Memory<'m>,
        fast_memory: Option<&mut Memory<'m>>,
    ) -> Result<Self> {
        table.spec.lifecycle.check_can_cache()?;
        let (worker_count, max_ids, tier_lens) =
            (config.server.workers, config.server.limits.ids, config.slots(table.spec.keys));
        let request_count = Self::count_requests(config);
        let mut requests = memory.buffer(request_count)?;
        requests.push(PinRequest::new(max_ids.saturating_mul(worker_count), memory)?)?;
        (1..request_count).try_for_each(|_| requests.push(PinRequest::new(max_ids, memory)?))?;
        Ok(Self {
            slabs: RowSlabs::new_tiered(table.layout, tier_lens, memory, fast_memory)?,
            directory: Directory::new(tier_lens, memory)?,
            activities: SlotActivities::new(&table.spec, sum_sizes(tier_lens), memory)?,
            layout: table.layout,
            requests,
            worker_count,
            last_serial: 0,
            may_plan: false,
            version: 0,
            flushed_version: 0,
            is_flush_requested: false,
            next_flush_slot: 0,
            current_weights: Buffer::empty(),
            stats: CacheStats::default(),
        })
    }

    /// The caller-provided bytes that a cached table of `spec` uses, including the optimizer's history.
    pub(crate) const fn storage_bytes(config: &CacheConfig<'_>, spec: &TableSpec) -> usize {
        let (request_count, max_ids, tier_lens) =
            (Self::count_requests(config), config.server.limits.ids, config.slots(spec.keys));
        sum_sizes([
            bytes_for::<PinRequest<'_>>(request_count),
            PinRequest::storage_bytes(max_ids.saturating_mul(config.server.workers)),
            PinRequest::storage_bytes(max_ids).saturating_mul(request_count - 1),
            Directory::storage_bytes(sum_sizes(tier_lens)),
            SlotActivities::storage_bytes(spec, sum_sizes(tier_lens)),
            RowSlabs::compute_tiered_storage_bytes(spec.layout(), tier_lens),
            History::storage_bytes(spec.optimizer, sum_sizes(tier_lens)),
        ])
    }

    const fn count_requests(config: &CacheConfig<'_>) -> usize {
        config.batches.saturating_add(2).saturating_mul(config.server.workers).saturating_add(1)
    }

    /// The number of slots in the fast tier.
    pub(crate) fn fast_len(&self) -> usize {
        self.directory.fast_len
    }

    pub(crate) fn has_dirty_rows(&self) -> bool {
        self.directory.dirty_count > 0
    }

    pub(crate) fn get_stats(&self) -> CacheStats {
        CacheStats { pinned_slots: self.directory.pinned_count as u64, ..self.stats }
    }

    /// The index of the request for `reason`, or of an unused one that can serve it.
    fn find_request(&self, reason: PinReason) -> Option<usize> {
        match reason {
            PinReason::Step => Some(0),
            PinReason::Call { rank } => Some(1 + 2 * rank),
            PinReason::Slots { rank } => Some(2 + 2 * rank),
            PinReason::Batch { .. } | PinReason::Retired { .. } => {
                let batch_indices = 1 + 2 * self.worker_count..self.requests.len();
                let find_index = |reason| batch_indices.clone().find(|&index| self.requests[index].reason == reason);
                find_index(Some(reason)).or_else(|| find_index(None))
            }
        }
    }

    /// Releases every request whose reason satisfies `is_match`.
    pub(crate) fn unpin_matching(&mut self, is_match: impl Fn(PinReason) -> bool) {
        for request in self.requests.iter_mut().filter(|request| request.reason.is_some_and(&is_match)) {
            request.release(&mut self.directory);
            self.may_plan = true;
        }
    }

    /// Changes the reason of the worker `rank`'s `batch` to [`PinReason::Retired`].
    pub(crate) fn retire_batch(&mut self, rank: usize, batch: u32) {
        let request = self.requests.iter_mut().find(|request| request.reason == Some(PinReason::Batch { rank, batch }));
        request.into_iter().for_each(|request| request.reason = Some(PinReason::Retired { rank }));
    }

    /// Counts a pull of `slots` in the statistics and in the eviction order.
    pub(crate) fn record_pull(&mut self, slots: &[u32]) {
        let (host_hits, misses) = self.directory.record_pull(slots);
        self.stats.fast_hits += slots.len() as u64 - host_hits - misses;
        self.stats.host_hits += host_hits;
        self.stats.misses += misses;
    }

    /// The weights of the fast tier, by slot. They are current for the slots last passed to [`Self::expose_weights`].
    pub(crate) fn get_fast_weights(&self) -> &[f32] {
        if self.stores_current_weights() { self.slabs.fast_weights() } else { &self.current_weights }
    }

    /// Whether no stored weights lag behind the table's step, or belong to an expired row or an id that is not admitted.
    fn stores_current_weights(&self) -> bool {
        self.layout.stamp == 0 && !self.activities.is_enabled()
    }

    /// Makes [`Self::get_fast_weights`] current for the rows of `ids` at `slots`, allocating from `memory` once.
    pub(crate) fn expose_weights(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &[u32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        if self.stores_current_weights() {
            return Ok(());
        }
        let (dim, float_count) = (self.layout.dim, self.fast_len().saturating_mul(self.layout.dim));
        if self.current_weights.limit() == 0 {
            self.current_weights = memory.buffer(float_count)?;
        }
        self.current_weights.resize_for_overwrite(float_count)?;
        for (&id, &slot) in ids.iter().zip(slots) {
            let output = &mut RowsMut::packed(&mut self.current_weights[slot as usize * dim..][..dim]);
            if self.activities.is_enabled() && !self.activities.get_live(table, slot).is_row() {
                read_absent_row(table, Content::Weights, id, output.get_row(0, dim));
            } else {
                self.slabs.gather(table, Content::Weights, &[id], &[slot], output);
            }
        }
        Ok(())
    }

    /// Returns whether the servers have all rows and steps, and otherwise requests a flush from the mover.
    pub(crate) fn poll_flushed(&mut self) -> bool {
        self.is_flush_requested = self.flushed_version != self.version;
        !self.is_flush_requested
    }

    /// Queues write-backs of up to `max_rows` dirty rows.
    pub(crate) fn write_back_rows(
        &mut self,
        table: &TableContext<'_>,
        queue: &mut impl TransferQueue,
        max_rows: usize,
    ) -> Result<()> {
        let target_count = self.directory.dirty_count.saturating_sub(max_rows);
        while self.directory.dirty_count > target_count {
            let slot = self.next_flush_slot;
            self.next_flush_slot = if slot + 1 == self.directory.slot_count() { 0 } else { slot + 1 };
            self.write_back_if_dirty(table, queue, slot as u32)?;
        }
        Ok(())
    }

    fn write_back_if_dirty(
        &mut self,
        table: &TableContext<'_>,
        queue: &mut impl TransferQueue,
        slot: u32,
    ) -> Result<()> {
        if let Some(id) = self.directory.take_dirty_id(slot) {
            let row =
                queue.queue_write_back(id, self.layout.width(Content::select_record(self.activities.is_enabled())))?;
            self.slabs.gather(table, Content::Record, &[id], &[slot], &mut RowsMut::packed(row));
            if self.activities.is_enabled() {
                self.activities.get_live(table, slot).write_to(row);
            }
        }
        Ok(())
    }

    /// Prefetches `slot`, into which a row is about to be received.
    pub(crate) fn prefetch_slot(&self, slot: u32) {
        self.slabs.prefetch_rows(&[slot], self.layout);
    }

    /// Stores a `row` of [`Content::select_fetched`] in `slot`.
    pub(crate) fn receive_row(&mut self, table: &TableContext<'_>, slot: u32, row: &[f32]) -> Result<()> {
        let (record, flag) = row.split_at(self.layout.width(Content::Record));
        self.slabs.assign(table, Content::Record, &[slot], record)?;
        let mut is_written = flag[0] != 0.0;
        if self.activities.is_enabled() {
            self.activities.set(slot, Activity::read_from(row));
            is_written = Activity::read_from(row).is_row();
        }
        self.directory.finish_load(slot, is_written);
        self.may_plan = true;
        Ok(())
    }

    /// The priority and index of the unplanned request to work on. A lower priority is more urgent: calls come in order
    /// of arrival, then batches in order of their numbers.
    pub(crate) fn select_request(&self) -> Option<((bool, u32), usize)> {
        let compute_priority = |request: &PinRequest<'_>| match request.reason {
            Some(PinReason::Batch { batch, .. }) => (true, batch),
            Some(PinReason::Retired { .. }) => (true, 0),
            _ => (false, request.serial),
        };
        let unplanned = self.requests.iter().zip(0..).filter(|(request, _)| !request.is_planned());
        unplanned.map(|(request, index)| (compute_priority(request), index)).min()
    }

    /// Advances the request at `index`, and queues up to `max_transfers` transfers in each direction. Returns false if
    /// the request must wait for a slot.
    pub(crate) fn plan_request(
        &mut self,
        table: &TableContext<'_>,
        index: usize,
        queue: &mut impl TransferQueue,
        max_transfers: usize,
    ) -> Result<bool> {
        if self.requests[index].look_up_ids(&mut self.directory, LOOKUPS_PER_TRANSFER * max_transfers)? {
            return Ok(true);
        }
        let (pin_kind, mut assigned_count, mut prefetched_count) = (self.requests[index].pin_kind(), 0, 0);
        while let (true, Some(&id)) = (assigned_count < max_transfers, self.requests[index].unassigned_ids().first()) {
            if assigned_count == prefetched_count {
                prefetched_count += self.directory.prefetch_ids(self.requests[index].unassigned_ids()).len();
            }
            let Some(slot) = self.move_to_fast_tier(table, id, pin_kind, queue)? else { break };
            self.requests[index].assign_slot(&mut self.directory, slot)?;
            assigned_count += 1;
        }
        if assigned_count > 0 || pin_kind == PinKind::Prefetch {
            return Ok(assigned_count > 0);
        }
        let will_be_released = |request: &PinRequest<'_>| {
            matches!(request.reason, Some(PinReason::Call { .. } | PinReason::Step)) && request.is_planned()
        };
        let is_too_large = self.directory.loading_count == 0 && !self.requests.iter().any(will_be_released);
        if is_too_large {
            self.requests[index].mark_too_large(&self.directory);
        }
        Ok(is_too_large)
    }

    /// Returns the fast slot of `id`, after promoting or requesting its row if necessary; `None` if no slot can be
    /// evicted for a pin of `pin_kind`.
    #[inline]
    fn move_to_fast_tier(
        &mut self,
        table: &TableContext<'_>,
        id: u64,
        pin_kind: PinKind,
        queue: &mut impl TransferQueue,
    ) -> Result<Option<u32>> {
        let slot = self.directory.find_slot(id);
        if self.directory.is_fast(slot) {
            return Ok(Some(slot));
        }
        let Some(fast_slot) = self.directory.select_fast_victim(pin_kind) else { return Ok(None) };
        let host_slot = if slot == ABSENT { self.directory.select_host_victim(fast_slot) } else { Some(slot) };
        if slot == ABSENT {
            let evicted_slot = host_slot.unwrap_or(fast_slot);
            self.write_back_if_dirty(table, queue, evicted_slot)?;
            self.stats.evictions += u64::from(self.directory.evict(evicted_slot));
        }
        if let Some(host_slot) = host_slot {
            self.directory.swap_entries(fast_slot, host_slot);
            self.activities.swap(fast_slot, host_slot);
            self.slabs.swap_rows(table, fast_slot, host_slot);
        }
        if slot == ABSENT {
            self.directory.begin_load(fast_slot, id);
            queue.queue_fetch(id, fast_slot)?;
        }
        Ok(Some(fast_slot))
    }

    fn mark_dirty(&mut self, slots: &[u32]) {
        self.directory.mark_dirty(slots);
        self.version += 1;
    }
}

/// Writes the `content` of `id`, which has no row, to `output`.
fn read_absent_row(table: &TableContext<'_>, content: Content, id: u64, output: &mut [f32]) {
    table.read_row(content, id, None, output);
    if table.spec.lifecycle.hides_initial_values(content) {
        output[..table.layout.dim].fill(0.0);
    }
}

fn build_unsupported_error(operation: &str) -> Error {
    error!(Invalid("a cache holds only some rows"), "a cache holds only some rows, and does not support {operation}")
}

impl<'m> RowStore<'m> for CacheStore<'m> {
    fn configure(&mut self, table: &TableContext<'_>, _memory: &mut Memory<'m>) -> Result<()> {
        if table.layout == self.layout { Ok(()) } else { Err(build_unsupported_error("changing the optimizer")) }
    }

    fn row_count(&self) -> usize {
        self.directory.written_count
    }

    fn slot_count(&self) -> usize {
        self.directory.slot_count()
    }

    fn reserve(&mut self, _table: &TableContext<'_>, _additional: usize, _memory: &mut Memory<'m>) -> Result<()> {
        // A resident id always has a slot, and the servers hold the rest of the table.
        Ok(())
    }

    fn resolve(&self, _table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        if self.directory.find_fast_slots(ids, slots) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn pin(&mut self, reason: PinReason, ids: &[u64]) -> Result<()> {
        // Batches beyond the configured number are not prefetched.
        let Some(request) = self.find_request(reason).map(|index| &mut self.requests[index]) else { return Ok(()) };
        if request.reason.replace(reason).is_none() {
            self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
            request.serial = self.last_serial;
        }
        self.may_plan = true;
        request.append_ids(ids)
    }

    fn poll_pinned(&mut self, table: &TableContext<'_>, reason: PinReason) -> Poll<Result<()>> {
        let Some(request) = self.find_request(reason).map(|index| &mut self.requests[index]) else {
            return Poll::Ready(Ok(()));
        };
        let Some(required_capacity) = request.required_capacity else {
            return if request.poll_loaded(&self.directory) { Poll::Ready(Ok(())) } else { Poll::Pending };
        };
        self.unpin(reason);
        let (name, capacity) = (&table.name, self.fast_len());
        let error = error!(
            Full("the cache is too small for a batch"),
            "table {name}: a batch needs a cache of {required_capacity} rows, and this one has {capacity}"
        );
        Poll::Ready(Err(error.with_tag(ErrorTag::CacheTooSmall)))
    }

    fn unpin(&mut self, reason: PinReason) {
        self.unpin_matching(|other| other == reason);
    }

    fn insert(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &mut [u32],
        _memory: &mut Memory<'m>,
    ) -> Result<()> {
        ensure!(
            self.directory.find_fast_slots(ids, slots),
            Invalid("a row is not resident in the cache"),
            "a row of table {} is not resident",
            table.name
        );
        Ok(())
    }

    fn remove(&mut self, _table: &TableContext<'_>, _ids: &[u64]) -> Result<()> {
        Err(build_unsupported_error("remove"))
    }

    fn clear(&mut self) -> Result<()> {
        // The mover restores a new table's timeline, which clears its store while that is still empty.
        if self.directory.written_count == 0 { Ok(()) } else { Err(build_unsupported_error("clear")) }
    }

    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        mut output: RowsMut<'_>,
    ) -> Result<()> {
        self.slabs.gather(table, content, ids, slots, &mut output);
        // An id without a row has a slot here. Unless rows can expire or lack admission, only these two contents
        // distinguish it from a written row.
        if self.activities.is_enabled() || matches!(content, Content::WeightsOrZero | Content::FlaggedRecord) {
            let has_row = |slot| match self.activities.is_enabled() {
                true => self.activities.get_live(table, slot).is_row(),
                false => self.directory.is_written(slot),
            };
            for index in (0..slots.len()).filter(|&index| !has_row(slots[index])) {
                read_absent_row(table, content, ids[index], output.get_row(index, self.layout.width(content)));
            }
        }
        Ok(())
    }

    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        self.mark_dirty(slots);
        if self.activities.is_enabled() {
            let get_id = |slot| self.directory.get_id(slot);
            return Ok(self.activities.update_rows(table, &mut self.slabs, get_id, update, (slots, gradients)));
        }
        Ok(self.slabs.update(table, update, slots, gradients))
    }

    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        for (ids, rows) in ids.chunks(ID_BLOCK_LEN).zip(rows.chunks(ID_BLOCK_LEN * self.layout.width(content))) {
            let slots = &mut [0; ID_BLOCK_LEN][..ids.len()];
            self.insert(table, ids, slots, memory)?;
            self.mark_dirty(slots);
            if self.activities.is_enabled() {
                for (&id, &slot) in ids.iter().zip(&*slots) {
                    self.activities.record_activity(table, &mut self.slabs, (id, slot), Activity::new_row(table.step));
                }
            }
            self.slabs.assign(table, content, slots, rows)?;
        }
        Ok(())
    }

    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        self.slabs.finalize_drift(table, slots);
        Ok(())
    }

    fn scan(&self, _filter: ScanFilter, _cursor: u64, _ids: &mut [u64]) -> Result<ScanPage> {
        Err(build_unsupported_error("scan"))
    }

    fn clear_dirty(&mut self, _memory: &mut Memory<'m>) -> Result<()> {
        Err(build_unsupported_error("clear_dirty"))
    }
}
