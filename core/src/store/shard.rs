//! One shard of a table: the semantics of reads, steps and assignments, over any row store.

use core::ops::Range;
use core::task::Poll;

use super::change_log::ChangeLog;
use super::lifecycle::OptionalTracker;
use super::row_store::{ABSENT, PinReason, RowStore, resolve_resident};
use crate::memory::Memory;
use crate::optim::{History, Optimizer, OptimizerRegistry, Rates, Timeline};
use crate::table::{Activity, Content, RowsMut, Stats, TableContext};
use crate::{Result, ensure, error};

/// A table's context and the store of its rows. Servers, caches and standalone tables all use this type.
pub(crate) struct Shard<'m, S> {
    pub(crate) table: TableContext<'m>,
    pub(crate) store: S,
    /// The offset that a read of [`Content::Slot`] adds to each slot: the start of a cache owner's window.
    pub(crate) slot_offset: u32,
    pub(crate) changes: ChangeLog<'m>,
    pub(crate) tracker: OptionalTracker<'m>,
    pub(super) sweep: Sweep,
}

/// An incremental pass over the slots that finalizes the drift of old rows.
#[derive(Clone, Debug, Default)]
pub(super) struct Sweep {
    remaining_slots: Range<u32>,
    start_step: u64,
}

impl<'m, S: RowStore<'m>> Shard<'m, S> {
    /// A shard of `table` in the empty `store`.
    #[inline]
    pub(crate) fn new(table: TableContext<'m>, mut store: S, memory: &mut Memory<'m>) -> Result<Self> {
        store.configure(&table, memory)?;
        Ok(Self {
            table,
            store,
            slot_offset: 0,
            changes: ChangeLog::new(),
            tracker: OptionalTracker::none(),
            sweep: Sweep::default(),
        })
    }

    /// Attaches `optimizer` to a table that has none, and keeps its weights. An error changes nothing.
    pub(crate) fn attach_optimizer(
        &mut self,
        optimizer: Optimizer,
        registry: &OptimizerRegistry<'m>,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.changes.discard_mark();
        self.table.set_optimizer(optimizer, registry, self.store.slot_count(), memory)?;
        self.store.configure(&self.table, memory).inspect_err(|_| self.table.clear_optimizer())
    }

    /// Reverses [`Self::attach_optimizer`] for a table that has applied no step.
    pub(crate) fn detach_optimizer(&mut self, memory: &mut Memory<'m>) -> Result<()> {
        self.changes.discard_mark();
        self.table.clear_optimizer();
        self.store.configure(&self.table, memory)
    }

    pub(crate) fn get_stats(&self) -> Stats {
        let expired_count = self.tracker.get().map_or(0, |tracker| tracker.count_expired_rows());
        Stats { rows: (self.store.row_count() - expired_count) as u64, step: self.table.step }
    }

    /// [`RowStore::resolve`], for rows that must be resident. An expired row is [`ABSENT`].
    pub(crate) fn resolve(&self, ids: &[u64], slots: &mut [u32]) -> Result<()> {
        resolve_resident(&self.store, &self.table, ids, slots).map(|()| self.hide_expired_rows(slots))
    }

    #[inline]
    fn hide_expired_rows(&self, slots: &mut [u32]) {
        self.tracker.get().into_iter().for_each(|tracker| tracker.hide_expired_rows(slots));
    }

    /// Resolves `ids`, or pins them for `reason` and returns `Pending` if a row is not resident. The caller unpins
    /// `reason` after it has used `slots`.
    pub(crate) fn poll_resolve(&mut self, reason: PinReason, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        core::task::ready!(self.store.poll_pinned(&self.table, reason))?;
        let result = self.store.resolve(&self.table, ids, slots);
        if result.is_pending() {
            self.store.unpin(reason);
            self.store.pin(reason, ids)?;
        }
        result.map_ok(|()| self.hide_expired_rows(slots))
    }

    /// Resolves `ids` and calls `operation` with their `slots`, polling a store that loads rows on its own until they
    /// are resident.
    pub(crate) fn with_resident_rows<T>(
        &mut self,
        ids: &[u64],
        slots: &mut [u32],
        operation: impl FnOnce(&mut Self, &mut [u32]) -> Result<T>,
    ) -> Result<T> {
        let reason = PinReason::Call { rank: 0 };
        let result = loop {
            match self.poll_resolve(reason, ids, slots) {
                Poll::Ready(result) => break result.and_then(|()| operation(self, slots)),
                Poll::Pending => core::hint::spin_loop(),
            }
        };
        self.store.unpin(reason);
        result
    }

    /// [`RowStore::gather`].
    pub(crate) fn gather(&self, content: Content, ids: &[u64], slots: &[u32], mut output: RowsMut<'_>) -> Result<()> {
        if content.has_activity() {
            return self.gather_activities(content, ids, slots, output);
        }
        if self.table.spec.lifecycle.hides_initial_values(content) {
            return self.gather_admitted(content, ids, slots, output);
        }
        if !matches!(content, Content::Slot | Content::Presence) {
            return self.store.gather(&self.table, content, ids, slots, output);
        }
        for (index, &slot) in slots.iter().enumerate() {
            output.get_row(index, 1)[0] = match content {
                Content::Slot => f32::from_bits(slot.saturating_add(self.slot_offset)),
                _ => f32::from(u8::from(slot != ABSENT)),
            };
        }
        Ok(())
    }

    /// [`RowStore::reserve`].
    pub(crate) fn reserve_rows(&mut self, additional: usize, memory: &mut Memory<'m>) -> Result<()> {
        match self.tracker.get_mut() {
            _ if additional == 0 => Ok(()),
            Some(tracker) => tracker.reserve(&self.table, &mut self.store, additional, memory),
            None => self.store.reserve(&self.table, additional, memory),
        }
    }

    /// Inserts a row for each of `ids` whose slot is [`ABSENT`]. A new row holds the values that a read of its absent
    /// id returns, so an error changes no value.
    ///
    /// With a tracker, only admitted ids get a row. It must then be called once before each step, with all its ids.
    pub(crate) fn insert(&mut self, ids: &[u64], slots: &mut [u32], memory: &mut Memory<'m>) -> Result<()> {
        if let Some(tracker) = self.tracker.get_mut() {
            tracker.admit_ids(&self.table, &mut self.store, ids, slots, memory)?;
        } else if slots.contains(&ABSENT) {
            self.store.insert(&self.table, ids, slots, memory)?;
        }
        self.reserve_history()
    }

    pub(super) fn reserve_history(&mut self) -> Result<()> {
        self.table.history.as_mut().map_or(Ok(()), |history| history.reserve(self.store.slot_count()))
    }

    /// Fails unless `content` can be assigned and `rows` has one row for each of `ids`. Returns the width of a row.
    pub(crate) fn check_assignment(&self, content: Content, ids: &[u64], rows: &[f32]) -> Result<usize> {
        let width = self.table.layout.width(content);
        let is_consistent = ids.len().checked_mul(width) == Some(rows.len());
        ensure!(
            is_consistent,
            Corrupt("an assignment has the wrong length"),
            "an assignment has {} floats for {} ids",
            rows.len(),
            ids.len()
        );
        content.check_can_assign(self.tracker.get().is_some()).map(|()| width)
    }

    /// Overwrites the `content` of the rows of `ids` with `rows`, inserting those that are absent.
    pub(crate) fn assign(
        &mut self,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.check_assignment(content, ids, rows)?;
        self.table.is_pretrained |= content == Content::Pretrained;
        let result = match self.tracker.get_mut() {
            Some(tracker) => tracker.assign(&self.table, &mut self.store, content, (ids, rows), memory),
            None => self.store.assign(&self.table, content, ids, rows, memory),
        };
        self.reserve_history().and(result)
    }

    /// Advances the table by one step at a validated `lr`, with a row of `gradients` for each of the distinct `ids`,
    /// which are at `slots`. If a row is no longer finite, the step is applied and the error is `NotFinite`.
    pub(crate) fn apply_step(&mut self, lr: f32, ids: &[u64], slots: &[u32], gradients: &[f32]) -> Result<()> {
        let update = self.table.create_update(lr)?;
        let non_finite_index = match self.tracker.get_mut() {
            Some(tracker) => tracker.update_admitted_rows(&self.table, &mut self.store, &update, slots, gradients)?,
            None => self.store.update(&self.table, &update, slots, gradients)?,
        };
        let coefficients = update.coefficients();
        self.table.step += 1;
        if let Some(history) = &mut self.table.history {
            history.record_step(lr, coefficients);
            self.changes.record_step(lr);
            self.advance_sweep()?;
        }
        if let Some(tracker) = self.tracker.get_mut() {
            tracker.finish_step(&self.table, &mut self.store)?;
        }
        let Some(index) = non_finite_index else { return Ok(()) };
        Err(error!(
            NotFinite("a row is not finite after a step"),
            "row {} of table {} is not finite after step {}", ids[index], self.table.name, self.table.step
        ))
    }

    /// Finalizes the drift in the next slots, and after a complete pass discards the history that no row needs.
    fn advance_sweep(&mut self) -> Result<()> {
        let Range { start, end } = self.sweep.remaining_slots;
        let next_start = start.saturating_add(History::SWEEP_LEN as u32).min(end);
        self.store.finalize_drift(&self.table, start..next_start)?;
        self.sweep.remaining_slots.start = next_start;
        if let (true, Some(history)) = (next_start == end, &mut self.table.history) {
            history.discard_swept_steps(self.sweep.start_step);
            self.sweep = Sweep { remaining_slots: 0..self.store.slot_count() as u32, start_step: self.table.step };
        }
        Ok(())
    }

    /// The table's timeline, with as many learning rates from index `skip` as fit in `buffer`.
    pub(crate) fn read_timeline<'a>(&self, skip: u32, buffer: &'a mut [f32]) -> Rates<'a> {
        match &self.table.history {
            Some(history) => history.read_timeline(skip, buffer),
            None => Rates { timeline: Timeline { step: self.table.step, ..Timeline::default() }, skip, rates: &[] },
        }
    }

    /// Restores a timeline and some of its learning rates. The first part, whose `skip` is 0, removes all rows.
    pub(crate) fn restore_timeline(&mut self, rates: &Rates<'_>) -> Result<()> {
        rates.check(self.table.spec.optimizer)?;
        let step = rates.timeline.step;
        ensure!(
            self.tracker.get().is_none() || step <= Activity::MAX_STEP / 2,
            Corrupt("the step count is too large for a lifecycle"),
            "step {step} exceeds 2^47, the limit of a table with a lifecycle"
        );
        if rates.skip == 0 {
            self.changes.discard_mark();
            self.store.clear()?;
            self.tracker.get_mut().into_iter().for_each(|tracker| tracker.reset(step));
            (self.table.step, self.table.is_pretrained) = (rates.timeline.step, false);
            self.sweep = Sweep { remaining_slots: 0..0, start_step: self.table.step };
        } else {
            let is_continuation =
                self.store.row_count() == 0 && self.read_timeline(0, &mut []).timeline == rates.timeline;
            ensure!(
                is_continuation,
                Corrupt("the parts of a timeline are inconsistent"),
                "table {}: the parts of a timeline are inconsistent",
                self.table.name
            );
        }
        self.table.history.iter_mut().for_each(|history| history.restore(rates));
        Ok(())
    }
}
