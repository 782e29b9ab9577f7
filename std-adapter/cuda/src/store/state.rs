//! The state that a store shares with the pipeline.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use embersync_core::optim::{HistoryEntry, HistoryParameters, Optimizer, StepCoefficients, Update};
use embersync_core::table::TableContext;
use embersync_core::{Result, error};

use super::slabs::Slabs;
use crate::device::{Device, Queue};
use crate::kernels::rule::PackedOptimizer;
use crate::kernels::table::TableView;

pub(crate) struct StoreState {
    /// The stream of the calls that pass host memory. Each of them waits for it before it returns.
    pub(super) queue: Queue,
    pub(crate) slabs: Slabs,
    /// While this is set, the table's step is recorded for the pipeline to run on that stream.
    pub(crate) recording_queue: Option<Queue>,
    pub(crate) recorded_step: Option<RecordedStep>,
    /// The entries that the recorded step changed in the history.
    pub(crate) changed_entries: Vec<HistoryEntry>,
}

/// What the kernels need of a step that the table has applied to its step count and history.
#[derive(Clone)]
pub(crate) struct RecordedStep {
    pub(crate) table: TableView,
    pub(crate) optimizer: PackedOptimizer,
    pub(crate) coefficients: StepCoefficients,
    pub(crate) step: u64,
    /// The history's new parameters, and the index of the first changed entry.
    pub(crate) history: Option<(HistoryParameters, usize)>,
    /// The slots whose drift must be finalized after the step.
    pub(crate) swept_slots: Range<u32>,
}

pub(super) fn pack_optimizer(optimizer: Optimizer) -> Result<PackedOptimizer> {
    PackedOptimizer::new(optimizer).ok_or_else(|| error!(Invalid, "a table on a GPU cannot use a custom optimizer"))
}

impl StoreState {
    pub(crate) fn device(&self) -> &Device {
        &self.queue.device
    }

    /// Begins the record of `update`. `table` is still at the previous step.
    pub(super) fn record_update(&mut self, queue: &Queue, table: &TableContext<'_>, update: &Update<'_>) -> Result<()> {
        self.recorded_step = Some(RecordedStep {
            table: self.slabs.prepare_view(queue, table)?,
            optimizer: pack_optimizer(update.optimizer())?,
            coefficients: update.coefficients(),
            step: update.step(),
            history: None,
            swept_slots: 0..0,
        });
        Ok(())
    }

    /// Completes the record with the history of `table` after the step, and the slots that its sweep covers.
    pub(super) fn record_sweep(&mut self, table: &TableContext<'_>, slots: Range<u32>) {
        let (Some(step), Some(history)) = (&mut self.recorded_step, table.history()) else { return };
        let changed_ranges = history.locate_changes(step.step - 1);
        (step.history, step.swept_slots) = (Some((*history.parameters, changed_ranges[0].start)), slots);
        self.changed_entries.clear();
        changed_ranges.into_iter().for_each(|range| self.changed_entries.extend(&history.entries[range]));
        self.slabs.history.step = Some(step.step);
    }
}

/// A counted reference to a store's state.
#[derive(Clone)]
pub(crate) struct SharedStore(Arc<Mutex<StoreState>>);

impl SharedStore {
    pub(super) fn new(device: &Device, table: &TableContext<'_>) -> Result<Self> {
        let queue = device.create_private_queue();
        let slabs = Slabs::new(&queue, table)?;
        let state = StoreState { queue, slabs, recording_queue: None, recorded_step: None, changed_entries: Vec::new() };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, StoreState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn downgrade(&self) -> Weak<Mutex<StoreState>> {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn upgrade(store: &Weak<Mutex<StoreState>>) -> Option<Self> {
        store.upgrade().map(Self)
    }
}
