//! Reading records that were stored by an earlier save of the same table.
//!
//! A record that was drifting when it was saved needs the learning rates of the `horizon` steps after its last write.
//! These can precede the current timeline, so an incremental checkpoint keeps them for each save whose records it uses.

use core::fmt;

use fearless_simd::Level;

use super::header::TableHeader;
use crate::memory::Memory;
use crate::optim::{History, Optimizer, Rates, Timeline, Update, check_stamp_range};
use crate::simd::{copy_row, dispatch, for_width, iter_prefetch_blocks, prefetch};
use crate::{Result, ensure, error};

/// Far enough below `f32::MAX` to cover the rounding and the approximations of a catch-up.
const MAX_SAFE_MAGNITUDE: f64 = 1e36;

/// The learning rates before and after a save.
#[derive(Clone, Copy, Debug)]
pub struct SaveHistory<'a> {
    /// The table's timeline at the save.
    pub timeline: Timeline,
    /// The learning rates of `timeline`.
    pub rates: &'a [f32],
    /// The learning rates of the steps since the save, up to the optimizer's horizon.
    pub later_rates: &'a [f32],
}

impl SaveHistory<'_> {
    /// Fails with `Corrupt` unless this can be an earlier save of the table that now has `header`.
    pub fn check(&self, header: &TableHeader) -> Result<()> {
        let (saved_step, optimizer) = (self.timeline.step, header.spec.optimizer);
        let horizon = optimizer.map_or(0, |optimizer| optimizer.horizon());
        let later_count = header.timeline.step.checked_sub(saved_step).map(|step_count| step_count.min(horizon));
        ensure!(
            later_count == Some(self.later_rates.len() as u64) && self.rates.len() == self.timeline.rates as usize,
            Corrupt("a save has the wrong number of learning rates"),
            "table {} has {} and {} learning rates before and after its save at step {saved_step}",
            header.name,
            self.rates.len(),
            self.later_rates.len()
        );
        Rates { timeline: self.timeline, skip: 0, rates: self.rates }.check(optimizer)?;
        optimizer.map_or(Ok(()), |optimizer| self.later_rates.iter().try_for_each(|&lr| optimizer.check_lr(lr)))
    }

    /// Whether idle steps under `optimizer` could have made a row of this save infinite, given that none of its weights
    /// and state exceeded `max_magnitude`. It errs toward true.
    pub fn can_overflow(&self, optimizer: Optimizer, max_magnitude: f32) -> bool {
        let first_step = (self.timeline.step + 1).saturating_sub(self.rates.len() as u64);
        // An idle step moves a weight by at most this factor times its first moment.
        let compute_gain = |(step, &lr): (u64, &f32)| {
            let Ok(update) = Update::new(optimizer, 1, step, lr) else { return f64::INFINITY };
            let coefficients = update.coefficients();
            let divisor = if matches!(optimizer, Optimizer::Adam(_)) { coefficients.eps } else { 1.0 };
            f64::from(coefficients.step_size) / f64::from(divisor)
        };
        let gain: f64 = (first_step..).zip(self.rates.iter().chain(self.later_rates)).map(compute_gain).sum();
        !(..MAX_SAFE_MAGNITUDE).contains(&(f64::from(max_magnitude) * (1.0 + gain)))
    }
}

/// Reads the records of one save as of the table's current step. The results are bit-identical to the table's.
pub struct RecordDecoder<'m> {
    /// The current header, with the timeline of the save.
    saved_header: TableHeader,
    /// It ends at most `horizon` steps after the save, and has the current cumulative weight decay.
    history: Option<History<'m>>,
    level: Level,
}

impl<'m> RecordDecoder<'m> {
    /// A decoder for the records of `save`, in the table that now has `header`. Records without a stamp need no `save`.
    /// Fails with `Corrupt` if the arguments are inconsistent.
    pub fn new(
        header: &TableHeader,
        save: Option<SaveHistory<'_>>,
        level: Level,
        memory: &mut Memory<'m>,
    ) -> Result<Self> {
        header.check(&[])?;
        let mut decoder = Self { saved_header: header.clone(), history: None, level };
        let Some(optimizer) = header.spec.optimizer.filter(|_| header.layout.stamp > 0) else { return Ok(decoder) };
        let save = save.ok_or_else(|| error!(Corrupt, "the learning rates of a save are missing"))?;
        save.check(header)?;
        // The history's length grows by two entries for each `SWEEP_LEN` slots.
        let slot_count = save.later_rates.len().saturating_mul(History::SWEEP_LEN / 2);
        (decoder.saved_header.timeline, decoder.history) =
            (save.timeline, History::new(&optimizer, slot_count, memory)?);
        if let Some(history) = &mut decoder.history {
            history.reserve(slot_count)?;
            history.restore(&Rates { timeline: save.timeline, skip: 0, rates: save.rates });
            for (step, &lr) in (save.timeline.step + 1..).zip(save.later_rates) {
                history.record_step(lr, Update::new(optimizer, 1, step, lr)?.coefficients());
            }
            history.set_log_keep(header.timeline.log_keep);
        }
        Ok(decoder)
    }

    /// Converts `records` to those that a save at the current step would store. Fails with `Corrupt` if a stamp is
    /// invalid.
    pub fn update_records(&self, records: &mut [f32]) -> Result<()> {
        let Some(history) = self.history.as_ref().map(History::view) else { return Ok(()) };
        self.saved_header.check_stamps(records)?;
        let layout = self.saved_header.layout;
        for record in records.chunks_exact_mut(self.saved_header.width()) {
            let stamp = &mut self.saved_header.read_stamp(record)[..layout.stamp];
            if history.is_finalization_due(stamp) {
                let (weights, rest) = record.split_at_mut(layout.dim);
                let (state, stamp_floats) = rest.split_at_mut(layout.state);
                history.finalize_drift_if_due(self.level, stamp, weights, state);
                stamp_floats[..2 * layout.stamp].copy_from_slice(bytemuck::cast_slice(stamp));
            }
        }
        Ok(())
    }

    /// Writes the current weights of each of `records`, which are of one table, to its row of `output`, and leaves the
    /// rows of `None` unchanged. Fails with `Corrupt` if a stamp is invalid.
    ///
    /// # Panics
    /// If a record does not have the table's width, or if `output` is too short.
    pub fn gather_weights(records: &[Option<(&Self, &[f32])>], output: &mut [f32]) -> Result<()> {
        let Some((first, _)) = records.iter().flatten().next() else { return Ok(()) };
        let layout = first.saved_header.layout;
        dispatch!(first.level, simd => for_width!(layout.dim, |dim| {
            for (block, prefetched) in iter_prefetch_blocks(records.len()) {
                for (_, record) in records[prefetched].iter().flatten() {
                    prefetch(&record[..dim]);
                    if layout.stamp > 0 {
                        prefetch(&record[dim..]);
                    }
                }
                for index in block {
                    let Some((decoder, record)) = records[index] else { continue };
                    let row = &mut output[index * dim..][..dim];
                    copy_row(simd, row, &record[..dim]);
                    if let Some(history) = &decoder.history {
                        let stamp = &decoder.saved_header.read_stamp(record)[..layout.stamp];
                        let Timeline { step, rates, .. } = decoder.saved_header.timeline;
                        check_stamp_range(stamp, step - u64::from(rates), step)?;
                        history.view().catch_up_weights_inline(simd, stamp, row, &record[dim..][..layout.state]);
                    }
                }
            }
            Ok(())
        }))
    }
}

impl fmt::Debug for RecordDecoder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordDecoder").field("saved_header", &self.saved_header).finish_non_exhaustive()
    }
}
