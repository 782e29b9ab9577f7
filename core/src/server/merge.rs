//! Summing the gradients of several workers.

use fearless_simd::Level;

use super::hosted_shard::HostedShard;
use super::peer::{Inbox, ResolvedIds};
use crate::config::ServerConfig;
use crate::dedup::GradientSums;
use crate::memory::{Accounting, Buffer, Memory, bytes_for, sum_sizes};
use crate::simd::{add_row, dispatch, for_width};
use crate::store::ABSENT;
use crate::{Result, ensure};

/// One table's gradients of one step, summed over workers in rank order.
pub(super) struct GradientMerge<'m> {
    /// The learning rate and rank of the first worker that pushed.
    first_push: Option<(f32, usize)>,
    sums: GradientSums<'m>,
    slots: Buffer<'m, u32>,
    /// The row in `sums` of each id of the worker that is being added.
    targets: Buffer<'m, u32>,
}

impl<'m> GradientMerge<'m> {
    /// The buffers may exceed the memory budget, because a step whose rows are reserved must not fail.
    pub(super) fn new(config: &ServerConfig<'_>, dim: usize, memory: &mut Memory<'m>) -> Result<Self> {
        let max_ids = config.limits.ids.saturating_mul(config.workers).min(1 << 30);
        memory.with_accounting(Accounting::Overcommit, |memory| {
            Ok(Self {
                first_push: None,
                sums: GradientSums::new(max_ids, dim, memory)?,
                slots: memory.buffer(max_ids)?,
                targets: memory.buffer(config.limits.ids)?,
            })
        })
    }

    pub(super) const fn storage_bytes(config: &ServerConfig<'_>, dim: usize) -> usize {
        let max_ids = config.limits.ids.saturating_mul(config.workers);
        sum_sizes([
            GradientSums::storage_bytes(max_ids, dim),
            bytes_for::<u32>(max_ids),
            bytes_for::<u32>(config.limits.ids),
        ])
    }

    /// Adds the gradients that the worker `rank` has staged in `inbox`. Fails if its learning rate differs.
    pub(super) fn add_worker(
        &mut self,
        config: &ServerConfig<'_>,
        shard: &HostedShard<'_>,
        rank: usize,
        inbox: &Inbox<'_>,
    ) -> Result<()> {
        let Some(lr) = inbox.lr else { return Ok(()) };
        let ((first_lr, first_rank), name) = (*self.first_push.get_or_insert((lr, rank)), &shard.table.name);
        ensure!(
            lr == first_lr,
            Mismatch("workers have different learning rates"),
            "workers {first_rank} and {rank} have different learning rates for table {name}: {first_lr} and {lr}"
        );
        self.add_gradients(config.level, shard.table.spec.dim, inbox)
            .map_err(|cause| shard.add_error_context(&cause, config))
    }

    /// Counts the distinct ids in `staged` that have no row in `shard`, and updates their slots.
    pub(super) fn count_new_ids<'a, 'b: 'a>(
        &mut self,
        shard: &HostedShard<'_>,
        mut staged: impl Iterator<Item = &'a mut ResolvedIds<'b>>,
    ) -> Result<usize> {
        let new_id_count = staged.try_fold(0, |count, ResolvedIds { ids, slots }| {
            let known_count = self.sums.ids.len();
            shard.resolve(ids, slots)?;
            self.sums.insert_ids(ids, &mut self.targets)?;
            let is_new = |&(&target, &slot): &(&u32, &u32)| slot == ABSENT && target as usize >= known_count;
            Ok(count + self.targets.iter().zip(&**slots).filter(is_new).count())
        });
        self.sums.truncate(0);
        self.sums.rows.release_memory();
        new_id_count
    }

    /// Applies the mean over all workers to `shard`. Does nothing if no gradients were added since the last call.
    pub(super) fn apply_mean(
        &mut self,
        config: &ServerConfig<'_>,
        shard: &mut HostedShard<'m>,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        let Some((lr, _)) = self.first_push.take() else { return Ok(()) };
        let worker_count = config.workers as f32;
        dispatch!(config.level, _ => self.sums.rows.iter_mut().for_each(|sum| *sum /= worker_count));
        if shard.tracker.get().is_some() {
            let result = shard.insert(&self.sums.ids, &mut self.slots, memory);
            result.map_err(|cause| shard.add_error_context(&cause, config))?;
        }
        shard.apply_step(lr, &self.sums.ids, &self.slots, &self.sums.rows)?;
        self.sums.truncate(0);
        Ok(())
    }

    fn add_gradients(&mut self, level: Level, dim: usize, inbox: &Inbox<'_>) -> Result<()> {
        if self.sums.ids.is_empty() {
            self.sums.replace_ids(&inbox.staged.ids)?;
            // Later workers' new ids are also added to 0, so the sign of a zero does not depend on the sharding.
            let values = self.sums.rows.iter_mut().zip(&*inbox.gradients);
            dispatch!(level, _ => values.for_each(|(sum, gradient)| *sum = 0.0 + gradient));
            self.slots.clear();
            return self.slots.extend_from_slice(&inbox.staged.slots);
        }
        self.sums.insert_ids(&inbox.staged.ids, &mut self.targets)?;
        self.slots.resize(self.sums.ids.len(), ABSENT)?;
        let (sums, slots) = (&mut *self.sums.rows, &mut *self.slots);
        let targets = self.targets.iter().zip(&*inbox.staged.slots);
        dispatch!(level, simd => for_width!(dim, |dim| {
            for ((&target, &slot), gradient) in targets.zip(inbox.gradients.chunks_exact(dim)) {
                slots[target as usize] = slot;
                add_row(simd, &mut sums[target as usize * dim..], gradient, None);
            }
        }));
        Ok(())
    }
}
