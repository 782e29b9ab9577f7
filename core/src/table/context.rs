//! The state of a table apart from its rows, and the rules that define a row's values.

use core::fmt;

use fearless_simd::Level;

use super::init::{Init, RowInitializer};
use super::layout::{Content, RowLayout};
use super::partition::{Partition, ShardPlacement};
use super::position_mask::PositionMask;
use super::spec::TableSpec;
use crate::memory::{Accounting, Memory};
use crate::optim::{
    CustomOptimizerRef, History, HistoryView, Optimizer, OptimizerRegistry, OptimizerSignature, Update, write_stamp,
};
use crate::{Name, Result, ensure, error};

/// The stored parts of one row, with the lengths of the table's [`RowLayout`].
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// The weights as last written.
    pub weights: &'a [f32],
    /// The optimizer state as last written.
    pub state: &'a [f32],
    /// The step of the last write.
    pub stamp: &'a [u64],
}

/// The mutable form of [`Row`].
#[derive(Debug)]
pub struct RowMut<'a> {
    /// The weights as last written.
    pub weights: &'a mut [f32],
    /// The optimizer state as last written.
    pub state: &'a mut [f32],
    /// The step of the last write.
    pub stamp: &'a mut [u64],
}

/// What a table passes to its row store: settings, initial values, step count and optimizer history.
///
/// The methods that take a [`Row`] or [`RowMut`] define the result of each operation for one row, and panic if a slice
/// does not have the length that [`layout`](Self::layout) specifies. A store in host memory can call them directly. A
/// store on a device computes the same values from [`history`](Self::history) and [`Update::coefficients`].
pub struct TableContext<'m> {
    pub(crate) name: Name,
    /// The settings, with a learning rate of 0.
    pub(crate) spec: TableSpec,
    pub(crate) layout: RowLayout,
    pub(crate) step: u64,
    pub(crate) placement: ShardPlacement,
    pub(crate) level: Level,
    /// Whether the rows hold pretrained weights, which an optimizer that is attached later must keep.
    pub(crate) is_pretrained: bool,
    pub(crate) history: Option<History<'m>>,
    pub(crate) custom_optimizer: Option<CustomOptimizerRef<'m>>,
    initializer: RowInitializer,
}

impl<'m> TableContext<'m> {
    /// The context of a table at step 0. It ignores the optimizer of `spec`.
    pub(crate) fn new(name: Name, spec: &TableSpec, placement: ShardPlacement, level: Level) -> Self {
        let spec = TableSpec { optimizer: None, lr: 0.0, ..*spec };
        Self {
            initializer: RowInitializer::new(spec.init, spec.seed, &name),
            name,
            spec,
            layout: spec.layout(),
            step: 0,
            placement,
            level,
            is_pretrained: false,
            history: None,
            custom_optimizer: None,
        }
    }

    /// Sets the `optimizer` of a table that has none, with a history for `slot_count` slots. An error changes nothing.
    pub(crate) fn set_optimizer(
        &mut self,
        optimizer: Optimizer,
        registry: &OptimizerRegistry<'m>,
        slot_count: usize,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        let spec = TableSpec { optimizer: Some(optimizer), ..self.spec };
        let (mut layout, mut custom_optimizer) = (spec.layout(), None);
        if let Optimizer::Custom(code) = optimizer {
            layout.state = custom_optimizer.insert(registry.get(code)?).state_len(spec.dim);
            ensure!(
                layout.state <= RowLayout::MAX_STATE,
                Invalid("state_len is too large"),
                "state_len {} exceeds 2^24",
                layout.state
            );
        }
        let max_rows = self.max_rows();
        let mut history =
            memory.with_accounting(Accounting::Overcommit, |memory| History::new(&optimizer, max_rows, memory))?;
        history.as_mut().map_or(Ok(()), |history| history.reserve(slot_count))?;
        (self.spec, self.layout, self.custom_optimizer, self.history) = (spec, layout, custom_optimizer, history);
        Ok(())
    }

    pub(crate) fn clear_optimizer(&mut self) {
        (self.spec.optimizer, self.custom_optimizer, self.history) = (None, None, None);
        self.layout = self.spec.layout();
    }

    /// Changes the initial values, which are those of the rows that were never written.
    pub(crate) fn reseed(&mut self, init: Init, seed: u64) -> Result<()> {
        init.check()?;
        (self.spec.init, self.spec.seed) = (init, seed);
        self.initializer = RowInitializer::new(init, seed, &self.name);
        Ok(())
    }

    /// The table's optimizer. Fails if it has none.
    pub(crate) fn get_optimizer(&self) -> Result<Optimizer> {
        self.spec
            .optimizer
            .ok_or_else(|| error!(Invalid("the table has no optimizer"), "table {} has no optimizer", self.name))
    }

    /// The signature of the table's optimizer, if that is a custom one.
    pub(crate) fn compute_optimizer_signature(&self) -> Result<Option<OptimizerSignature>> {
        self.custom_optimizer.as_deref().map(OptimizerSignature::new).transpose()
    }

    /// The update of the next step, at a validated `lr`. Fails if the table has no optimizer.
    pub(crate) fn create_update(&self, lr: f32) -> Result<Update<'_>> {
        let custom = self.custom_optimizer.as_deref().map(|custom| (custom, self.layout.state));
        Ok(Update::from_parts(self.get_optimizer()?, custom, self.layout.dim, self.step + 1, lr, self.level))
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The table's settings, with a learning rate of 0.
    pub fn spec(&self) -> &TableSpec {
        &self.spec
    }

    /// The lengths of a row's parts.
    pub fn layout(&self) -> RowLayout {
        self.layout
    }

    /// The number of steps applied.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The generator of the rows' initial weights.
    pub fn initializer(&self) -> RowInitializer {
        self.initializer
    }

    /// The vector instructions to use on the host.
    pub fn level(&self) -> Level {
        self.level
    }

    /// The partition of the table's ids over shards.
    pub fn partition(&self) -> Partition {
        Partition::new(self.spec.keys, self.placement.shard_count)
    }

    /// The index of this shard in the [`partition`](Self::partition).
    pub fn shard_index(&self) -> usize {
        self.placement.shard_index
    }

    /// The maximum number of rows in this shard.
    pub fn max_rows(&self) -> usize {
        self.placement.max_rows
    }

    /// Fails with `OutOfRange` if the table is ranged and `id` does not belong to this shard.
    pub fn check_id(&self, id: u64) -> Result<()> {
        if self.spec.keys.rows().is_none() {
            return Ok(());
        }
        self.partition().compute_local_index(self.shard_index(), self.max_rows(), id).map(drop)
    }

    /// The history from which idle rows catch up; `None` if the optimizer does not move idle rows.
    #[inline(always)]
    pub fn history(&self) -> Option<HistoryView<'_>> {
        self.history.as_ref().map(History::view)
    }

    /// Sets `row` to the stored form of the row of `id` before its first write.
    pub fn initialize_row(&self, id: u64, row: RowMut<'_>) {
        self.initializer.write_rows(self.level, &[id], row.weights);
        row.state.fill(0.0);
        row.stamp.fill(0);
        self.initialize_zeroed_state(row.state);
    }

    /// Sets the state and stamp of an existing `row` after an optimizer was attached. Its weights are kept.
    pub fn reset_state(&self, row: RowMut<'_>) {
        row.state.fill(0.0);
        row.stamp.fill(0);
        self.initialize_zeroed_state(row.state);
        if let (true, Some(optimizer)) = (self.is_pretrained, &self.spec.optimizer) {
            optimizer.mark_pretrained(row.state);
        }
    }

    /// Writes the initial weights of `ids[position]` to `get_row(rows, position)`, for each of `positions`.
    #[inline(always)]
    pub(crate) fn initialize_weights<R>(
        &self,
        ids: &[u64],
        positions: PositionMask,
        rows: &mut R,
        get_row: impl Fn(&mut R, usize) -> &mut [f32],
    ) {
        self.initializer.write_scattered_rows((self.level, self.layout.dim), ids, positions, rows, get_row);
    }

    /// Sets a new row's `state`, which must be zero on entry.
    #[inline]
    pub(crate) fn initialize_zeroed_state(&self, state: &mut [f32]) {
        let accumulator = self.spec.optimizer.map(|optimizer| optimizer.locate_accumulator(self.spec.dim));
        match (&self.custom_optimizer, accumulator) {
            (Some(custom), _) => custom.init_state(state),
            (None, Some((range, initial_value))) if initial_value != 0.0 => state[range].fill(initial_value),
            _ => {}
        }
    }

    /// Writes the `content` of the row of `id` to `output`. `row` is `None` if the row was never written. A table never
    /// asks its store for [`Content::Slot`], [`Content::Presence`] or an activity, for which this writes nothing.
    pub fn read_row(&self, content: Content, id: u64, row: Option<Row<'_>>, output: &mut [f32]) {
        let (level, layout) = (self.level, self.layout);
        if matches!(content, Content::Slot | Content::Presence) || content.has_activity() {
            return;
        }
        let (weights, rest) = output.split_at_mut(layout.dim);
        let stamp = &mut [0; 2][..layout.stamp];
        match row {
            Some(row) => {
                weights.copy_from_slice(row.weights);
                stamp.copy_from_slice(row.stamp);
            }
            None if content == Content::WeightsOrZero => return weights.fill(0.0),
            None => self.initializer.write_rows(level, &[id], weights),
        }
        if matches!(content, Content::Weights | Content::WeightsOrZero | Content::Pretrained) {
            if let Some(history) = self.history() {
                history.catch_up_weights(level, stamp, weights, row.map_or(&[], |row| row.state));
            }
            return;
        }
        let (state, rest) = rest.split_at_mut(layout.state);
        match row {
            Some(row) => state.copy_from_slice(row.state),
            None => {
                state.fill(0.0);
                self.initialize_zeroed_state(state);
            }
        }
        match self.history() {
            Some(history) if content == Content::WithState => history.catch_up(level, stamp, weights, state),
            Some(history) => {
                // A record must not depend on whether the sweep has reached its row.
                history.finalize_drift_if_due(level, stamp, weights, state);
                rest[..2 * layout.stamp].copy_from_slice(bytemuck::cast_slice(stamp));
            }
            None => {}
        }
        if content == Content::FlaggedRecord {
            rest[2 * layout.stamp] = f32::from(u8::from(row.is_some()));
        }
    }

    /// Brings `row` up to date and applies `update` with `gradient`. Returns whether the row is still finite.
    pub fn update_row(&self, update: &Update<'_>, row: RowMut<'_>, gradient: &[f32]) -> bool {
        if let Some(history) = self.history() {
            history.catch_up(self.level, row.stamp, row.weights, row.state);
        }
        update.write_stamp(row.stamp);
        update.apply_to_row(row.weights, row.state, gradient)
    }

    /// Overwrites the `content` of `row` with `values`. Fails with `Corrupt`, and changes nothing, if `values` is a
    /// record whose stamp is outside the table's history.
    #[inline]
    pub fn assign_row(&self, content: Content, row: RowMut<'_>, values: &[f32]) -> Result<()> {
        let RowMut { weights, state, stamp } = row;
        let (new_weights, rest) = values.split_at(weights.len());
        let (new_state, stamp_floats) = rest.split_at(rest.len().min(state.len()));
        match self.history() {
            Some(history) if content == Content::Record => {
                let new_stamp = &mut [0; 2][..stamp.len()];
                bytemuck::cast_slice_mut(new_stamp).copy_from_slice(stamp_floats);
                history.check_stamp(new_stamp)?;
                stamp.copy_from_slice(new_stamp);
            }
            Some(history) => {
                if new_state.is_empty() {
                    history.catch_up(self.level, stamp, weights, state);
                }
                write_stamp(stamp, self.step);
            }
            None => {}
        }
        weights.copy_from_slice(new_weights);
        state[..new_state.len()].copy_from_slice(new_state);
        if let (Content::Pretrained, Some(optimizer)) = (content, &self.spec.optimizer) {
            optimizer.mark_pretrained(state);
        }
        self.finalize_drift(RowMut { weights, state, stamp });
        Ok(())
    }

    /// Makes `row` independent of the history, if it has been idle for the optimizer's horizon. This changes no value
    /// that can be read.
    #[inline]
    pub fn finalize_drift(&self, row: RowMut<'_>) {
        if let Some(history) = self.history() {
            history.finalize_drift_if_due(self.level, row.stamp, row.weights, row.state);
        }
    }
}

impl fmt::Debug for TableContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut output = f.debug_struct("TableContext");
        output.field("name", &self.name()).field("spec", &self.spec).field("step", &self.step).finish_non_exhaustive()
    }
}
