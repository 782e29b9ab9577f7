//! Steps that a table's store applies itself, on a device, without passing through a worker.

use super::Server;
use crate::store::StepUndo;
use crate::table::TableContext;
use crate::{Result, ensure, error};

impl<'m> Server<'m> {
    /// The context of the table at `index`, for lookups and steps that its store runs outside the server.
    ///
    /// Fails if the job has failed, has several workers or servers, or if the table has a lifecycle or is leased to a cache.
    pub fn get_external_table(&self, index: usize) -> Result<&TableContext<'m>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (workers, servers) = (self.config.workers, self.config.servers);
        ensure!(
            workers == 1 && servers == 1,
            Invalid,
            "calls on the device need 1 worker and 1 shard, got {workers} and {servers}"
        );
        let shard = self.shards.get(index).filter(|shard| !shard.is_removed);
        let shard = shard.ok_or_else(|| error!(Closed, "the table at index {index} was dropped"))?;
        let (name, has_lifecycle) = (&shard.table.name, shard.table.spec.lifecycle.is_enabled());
        ensure!(
            !has_lifecycle,
            Invalid,
            "table {name} has min_count, ttl_steps or max_rows, which need calls on the host"
        );
        shard.check_not_leased().map(|()| &shard.table)
    }

    /// Advances the step count and history of the table at `index` by one step at `lr`. The table calls its store as for
    /// a step without rows, from which the store can record the step and apply it to rows of its own choice.
    ///
    /// Fails as [`get_external_table`](Self::get_external_table) does, or if the table has no optimizer or `lr` is out of
    /// range. An error changes nothing.
    pub fn apply_empty_step(&mut self, index: usize, lr: f32) -> Result<StepUndo> {
        self.get_external_table(index)?.get_optimizer()?.check_lr(lr)?;
        self.shards[index].apply_empty_step(lr)
    }

    /// Reverses the [`apply_empty_step`](Self::apply_empty_step) that returned `undo`, which must be the last change to
    /// the table at `index`, because its store has rejected the step.
    pub fn undo_step(&mut self, index: usize, undo: StepUndo) {
        if let Some(shard) = self.shards.get_mut(index) {
            shard.undo_step(undo);
        }
    }
}
