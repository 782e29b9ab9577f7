//! Steps that can be reversed, for a store that learns only later whether it has applied them.

use super::row_store::RowStore;
use super::shard::{Shard, Sweep};
use crate::Result;
use crate::optim::HistoryParameters;

/// The state of a table, apart from its rows, before one step.
#[derive(Debug)]
pub struct StepUndo {
    step: u64,
    history: Option<HistoryParameters>,
    sweep: Sweep,
    logged_rate_count: usize,
}

impl<'m, S: RowStore<'m>> Shard<'m, S> {
    /// Applies a step without rows at a validated `lr`. An error changes nothing.
    pub(crate) fn apply_empty_step(&mut self, lr: f32) -> Result<StepUndo> {
        self.reserve_history()?;
        let undo = StepUndo {
            step: self.table.step,
            history: self.table.history().map(|history| *history.parameters),
            sweep: self.sweep.clone(),
            logged_rate_count: self.changes.learning_rates.len(),
        };
        match self.apply_step(lr, &[], &[], &[]) {
            Ok(()) => Ok(undo),
            Err(cause) => {
                self.undo_step(undo);
                Err(cause)
            }
        }
    }

    /// Reverses the last step, which returned `undo`.
    pub(crate) fn undo_step(&mut self, undo: StepUndo) {
        (self.table.step, self.sweep) = (undo.step, undo.sweep);
        self.changes.learning_rates.truncate(undo.logged_rate_count);
        if let (Some(history), Some(parameters)) = (&mut self.table.history, undo.history) {
            history.undo_step(parameters);
        }
    }
}
