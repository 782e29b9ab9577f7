//! A table's recent learning rates, from which idle rows catch up.
//!
//! A row's stamp records the step of its last write. Momentum then moves the row for `horizon` steps, after which the
//! drift can be *finalized*: it is added to the stored weights, and the row needs no history from then on. Finalizing
//! changes no value that can be read, so it may happen at any later step, and an incremental sweep over the rows is
//! enough to bound the history's length.

mod replication;

use bytemuck::{Pod, Zeroable};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::drift::{Drift, Measure};
use super::horizon::convert_to_adam;
use super::settings::{Adam, Optimizer, Sgd};
use super::stamp::{DRIFTING, write_stamp};
use super::timeline::{Rates, Timeline};
use super::update::{StepCoefficients, Update};
use crate::memory::{Buffer, Memory, bytes_for};
use crate::simd::{dispatch, each_span};
use crate::{Result, ensure};

/// One step of a history: its coefficients, and the drift of the rows that were last written in it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct HistoryEntry {
    drift: Drift,
    lr: f32,
    coefficients: StepCoefficients,
    /// The logarithm of the product of the weight decay factors up to this step.
    log_keep: f64,
}

/// The scalar part of a history.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HistoryParameters {
    /// The entries form a ring of the steps `first_step..=current_step`, which begins at `first_index`.
    first_step: u64,
    current_step: u64,
    horizon: u64,
    sqrt_beta2: f64,
    log_beta2: f64,
    log_keep: f64,
    first_index: u32,
    beta1: f32,
    beta2: f32,
    /// 0 for SGD with momentum, which is treated as Adam with no `v` and a `beta2` of 1.
    has_second_moment: u32,
}

/// Read access to a table's history, with the catch-up formulas.
///
/// Both fields are plain data, so a store can copy them to a device after each step and build the same view there. The
/// methods treat each column separately: they accept any subset of a row's columns, with `state` holding `m` and then
/// `v` for those columns. They panic if `stamp` does not come from this table.
#[derive(Clone, Copy, Debug)]
pub struct HistoryView<'a> {
    /// The step range and the optimizer's constants.
    pub parameters: &'a HistoryParameters,
    /// The ring of steps.
    pub entries: &'a [HistoryEntry],
}

/// The history of a table whose idle rows move.
pub(crate) struct History<'m> {
    parameters: HistoryParameters,
    entries: Buffer<'m, HistoryEntry>,
    adam: Adam,
}

impl<'m> History<'m> {
    /// The number of slots that the sweep must cover in each step.
    pub(crate) const SWEEP_LEN: usize = 256;
    /// The number of extra steps that are kept, so that a record that was read slightly earlier can still be assigned.
    pub(crate) const EXTRA_STEPS: u64 = 64;

    /// The history of a table of up to `max_slots` rows, or `None` if `optimizer` does not move idle rows.
    pub(crate) fn new(optimizer: &Optimizer, max_slots: usize, memory: &mut Memory<'m>) -> Result<Option<Self>> {
        let Some((adam, has_second_moment)) = convert_to_adam(optimizer) else { return Ok(None) };
        let parameters = HistoryParameters {
            horizon: optimizer.horizon(),
            sqrt_beta2: libm::sqrt(adam.beta2.into()),
            log_beta2: libm::log(adam.beta2.into()),
            beta1: adam.beta1,
            beta2: adam.beta2,
            has_second_moment: has_second_moment.into(),
            ..HistoryParameters::zeroed()
        };
        let max_len = count_entries(parameters.horizon, max_slots);
        // Only a heap benefits from a ring that grows.
        let entries = if cfg!(feature = "alloc") {
            memory.buffer(max_len)?
        } else {
            memory.filled(max_len, HistoryEntry::default())?
        };
        let mut history = Self { parameters, entries, adam };
        history.reserve(0)?;
        Ok(Some(history))
    }

    pub(crate) const fn storage_bytes(optimizer: Option<Optimizer>, max_slots: usize) -> usize {
        match optimizer {
            Some(optimizer) if optimizer.stamp_len() > 0 => {
                bytes_for::<HistoryEntry>(count_entries(optimizer.horizon(), max_slots))
            }
            _ => 0,
        }
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> HistoryView<'_> {
        HistoryView { parameters: &self.parameters, entries: &self.entries }
    }

    /// Grows the ring to cover two sweeps over `slot_count` slots.
    pub(crate) fn reserve(&mut self, slot_count: usize) -> Result<()> {
        let required_len = count_entries(self.parameters.horizon, slot_count);
        if cfg!(feature = "alloc") && required_len > self.entries.len() {
            self.entries.rotate_left(core::mem::take(&mut self.parameters.first_index) as usize);
            self.entries
                .resize((required_len + required_len / 4).min(self.entries.limit()), HistoryEntry::default())?;
        }
        Ok(())
    }

    /// Discards the steps that no row needs, after a complete sweep that began at `start_step`.
    pub(crate) fn discard_swept_steps(&mut self, start_step: u64) {
        let HistoryParameters { horizon, first_step, .. } = self.parameters;
        let first_step = start_step.saturating_sub(horizon + Self::EXTRA_STEPS).max(first_step);
        self.parameters.first_index = self.view().get_index(first_step) as u32;
        self.parameters.first_step = first_step;
    }

    /// Appends the step with `lr` and `coefficients`, and recomputes the drift of every step within the horizon.
    pub(crate) fn record_step(&mut self, lr: f32, coefficients: StepCoefficients) {
        self.parameters.current_step += 1;
        self.parameters.log_keep += libm::log(coefficients.weight_factor.into());
        self.set_entry(self.parameters.current_step, lr, coefficients);
        self.update_drifts();
    }

    fn set_entry(&mut self, step: u64, lr: f32, mut coefficients: StepCoefficients) {
        if self.adam.nesterov {
            coefficients.step_size *= self.adam.beta1;
        }
        let (index, log_keep) = (self.view().get_index(step), self.parameters.log_keep);
        self.entries[index] = HistoryEntry { drift: Drift::default(), lr, coefficients, log_keep };
    }

    /// The timeline that the current records need, with as many learning rates from index `skip` as fit in `buffer`.
    pub(crate) fn read_timeline<'a>(&self, skip: u32, buffer: &'a mut [f32]) -> Rates<'a> {
        let HistoryParameters { first_step, current_step, horizon, log_keep, .. } = self.parameters;
        let rate_count = horizon.min(current_step - first_step);
        let steps = current_step - rate_count + 1 + u64::from(skip)..=current_step;
        let copied_count = buffer.iter_mut().zip(steps).map(|(lr, step)| *lr = self.view().get_entry(step).lr).count();
        let timeline = Timeline { step: current_step, log_keep, rates: rate_count as u32 };
        Rates { timeline, skip, rates: &buffer[..copied_count] }
    }

    /// Restores a validated result of [`Self::read_timeline`]. No row reads the `log_keep` of a step before the current
    /// one, so those values need not be exact.
    pub(crate) fn restore(&mut self, &Rates { timeline, skip, rates }: &Rates<'_>) {
        let parameters = &mut self.parameters;
        if skip == 0 {
            (parameters.current_step, parameters.first_step) =
                (timeline.step, timeline.step - u64::from(timeline.rates));
            (parameters.first_index, parameters.log_keep) = (0, timeline.log_keep);
            self.entries.fill(HistoryEntry::default());
        }
        let optimizer =
            if parameters.has_second_moment != 0 { self.adam.into() } else { Sgd { momentum: self.adam.beta1 }.into() };
        for (step, &lr) in (parameters.first_step + 1 + u64::from(skip)..).zip(rates) {
            self.set_entry(step, lr, StepCoefficients::new(&optimizer, step, lr));
        }
        if skip as usize + rates.len() == timeline.rates as usize {
            self.update_drifts();
        }
    }

    /// Sets the cumulative weight decay to that of a later step, for reading rows that are all past the horizon.
    pub(crate) fn set_log_keep(&mut self, log_keep: f64) {
        self.parameters.log_keep = log_keep;
    }

    fn update_drifts(&mut self) {
        let HistoryParameters { first_step, current_step, horizon, sqrt_beta2, .. } = self.parameters;
        let mut coefficients = self.view().get_entry(current_step).coefficients;
        let (beta1, beta2) = (f64::from(self.parameters.beta1), f64::from(self.parameters.beta2));
        let inverse_sqrt_beta2 = 1.0 / sqrt_beta2;
        let mut measure = Measure::default();
        let (mut weight_factor, mut m_decay, mut v_decay) = (1.0, 1.0, 1.0);
        for step in (current_step.saturating_sub(horizon).max(first_step)..current_step).rev() {
            measure.add_mass(f64::from(coefficients.step_size) * weight_factor, coefficients.eps.into());
            measure.scale(beta1 * inverse_sqrt_beta2, inverse_sqrt_beta2);
            weight_factor *= f64::from(coefficients.weight_factor);
            (m_decay, v_decay) = (m_decay * beta1, v_decay * beta2);
            let index = self.view().get_index(step);
            let entry = &mut self.entries[index];
            entry.drift = Drift {
                weight_factor: weight_factor as f32,
                m_decay: m_decay as f32,
                v_decay: v_decay as f32,
                ..measure.compute_gauss_rule()
            };
            coefficients = entry.coefficients;
        }
    }
}

impl Update<'_> {
    /// Records in a row's `stamp` that this update wrote the row. Does nothing if `stamp` is empty.
    pub fn write_stamp(&self, stamp: &mut [u64]) {
        if !stamp.is_empty() {
            write_stamp(stamp, self.step());
        }
    }
}

/// Fails if a row with `stamp` cannot catch up from a history of the steps `first_step..=current_step`.
#[inline]
pub(crate) fn check_stamp_range(stamp: &[u64], first_step: u64, current_step: u64) -> Result<()> {
    let (step, is_drifting) = (stamp[0] & !DRIFTING, stamp[0] & DRIFTING != 0);
    ensure!(
        step <= current_step && (!is_drifting || step >= first_step),
        Corrupt("a record's step is out of range"),
        "a record from step {step} is invalid for a table at step {current_step}"
    );
    Ok(())
}

impl<'a> HistoryView<'a> {
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn get_index(self, step: u64) -> usize {
        let index = self.parameters.first_index as usize + (step - self.parameters.first_step) as usize;
        if index < self.entries.len() { index } else { index - self.entries.len() }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn get_entry(self, step: u64) -> &'a HistoryEntry {
        &self.entries[self.get_index(step)]
    }

    /// The factor by which weight decay has scaled a row that was never written.
    pub fn compute_total_decay(self) -> f32 {
        libm::exp(self.parameters.log_keep) as f32
    }

    /// Returns an error of kind `Corrupt` if a row with `stamp` cannot catch up from this history.
    pub fn check_stamp(self, stamp: &[u64]) -> Result<()> {
        check_stamp_range(stamp, self.parameters.first_step, self.parameters.current_step)
    }

    /// Brings `weights`, a copy of the stored weights of a row with `stamp` and `state`, up to the current step.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn catch_up_weights(self, level: Level, stamp: &[u64], weights: &mut [f32], state: &[f32]) {
        dispatch!(level, simd => self.catch_up_weights_inline(simd, stamp, weights, state));
    }

    /// Brings the `weights` and `state` of a row with `stamp` up to the current step. If they are the stored ones, the
    /// caller must then write the stamp.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn catch_up(self, level: Level, stamp: &[u64], weights: &mut [f32], state: &mut [f32]) {
        dispatch!(level, simd => self.catch_up_inline(simd, stamp, weights, state));
    }

    /// [`Self::catch_up_weights`], for use inside a kernel.
    #[inline(always)]
    pub(crate) fn catch_up_weights_inline<S: Simd>(self, simd: S, stamp: &[u64], w: &mut [f32], state: &[f32]) {
        if let Some(lag) = self.compute_lag(stamp) {
            self.apply_drift(simd, &lag, w, state);
        }
    }

    /// [`Self::catch_up`], for use inside a kernel.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn catch_up_inline<S: Simd>(self, simd: S, stamp: &[u64], w: &mut [f32], state: &mut [f32]) {
        let Some(lag) = self.compute_lag(stamp) else { return };
        self.apply_drift(simd, &lag, w, state);
        let parameters = self.parameters;
        let (m_decay, v_decay) = match lag.drift {
            Some(drift) if !lag.is_past_horizon => (drift.m_decay, drift.v_decay),
            _ if lag.step == parameters.current_step => (0.0, 1.0),
            _ => (0.0, libm::expf(((parameters.current_step - lag.step) as f64 * parameters.log_beta2) as f32)),
        };
        let (m, v) = state.split_at_mut(w.len());
        each_span!(simd: S, m.len(), |span| span.store(m, span.flush_subnormals(span.load(m) * m_decay)));
        each_span!(simd: S, v.len(), |span| span.store(v, span.flush_subnormals(span.load(v) * v_decay)));
    }

    /// Whether the row with `stamp` is past the horizon and its drift is not yet finalized.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub fn is_finalization_due(self, stamp: &[u64]) -> bool {
        stamp[0].wrapping_sub(DRIFTING) < (self.parameters.current_step + 1).saturating_sub(self.parameters.horizon)
    }

    /// If [it is due](Self::is_finalization_due), adds a row's complete drift to its `weights`, zeroes `m` in its
    /// `state`, and updates its `stamp`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn finalize_drift_if_due(self, level: Level, stamp: &mut [u64], weights: &mut [f32], state: &mut [f32]) {
        if !self.is_finalization_due(stamp) {
            return;
        }
        let step = stamp[0] & !DRIFTING;
        let lag = Lag { step, drift: Some(&self.get_entry(step).drift), is_past_horizon: true, later_decay: 1.0 };
        dispatch!(level, simd => self.apply_drift(simd, &lag, weights, state));
        state[..weights.len()].fill(0.0);
        stamp[0] = step;
        if let Some(finalized_log_keep) = stamp.get_mut(1) {
            *finalized_log_keep = self.get_entry(step + self.parameters.horizon).log_keep.to_bits();
        }
    }

    /// The lag of a row with `stamp`; `None` if the row was written in the current step.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn compute_lag(self, stamp: &[u64]) -> Option<Lag<'a>> {
        let parameters = self.parameters;
        if self.is_current(stamp) {
            return None;
        }
        let (step, is_drifting) = (stamp[0] & !DRIFTING, stamp[0] & DRIFTING != 0);
        let is_past_horizon = !is_drifting || parameters.current_step - step >= parameters.horizon;
        let mut later_decay = 1.0;
        if let (true, Some(&finalized_log_keep)) = (is_past_horizon, stamp.get(1)) {
            let start_log_keep = match is_drifting {
                true => self.get_entry(step + parameters.horizon).log_keep,
                false => f64::from_bits(finalized_log_keep),
            };
            later_decay = libm::exp(parameters.log_keep - start_log_keep) as f32;
        }
        Some(Lag { step, drift: is_drifting.then(|| &self.get_entry(step).drift), is_past_horizon, later_decay })
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn apply_drift<S: Simd>(self, simd: S, lag: &Lag<'_>, w: &mut [f32], state: &[f32]) {
        let (dim, later_decay, parameters) = (w.len(), lag.later_decay, self.parameters);
        let Some(&drift) = lag.drift else {
            return each_span!(simd: S, dim, |span| span.store(w, span.load(w) * later_decay));
        };
        let (first_moments, second_moments) = state.split_at(dim);
        if parameters.has_second_moment == 0 {
            return each_span!(simd: S, dim, |span| {
                span.store(w, span.load(w) - span.load(first_moments) * drift.total)
            });
        }
        let second_moments = &second_moments[..dim];
        each_span!(simd: S, dim, |span| {
            let (m, sqrt_v, zero) = (span.load(first_moments), span.sqrt(span.load(second_moments)), span.splat(0.0));
            let correction = span.splat(drift.spread) / (sqrt_v + drift.pole) * drift.spread;
            let mut movement = span.splat(drift.total) / (sqrt_v + drift.mean - correction) * m;
            if drift.threshold > 0.0 {
                let is_inexact = sqrt_v.simd_lt(span.splat(drift.threshold));
                let mut replayed = zero;
                if (is_inexact & m.simd_ne(zero)).any_true() {
                    let (mut m, mut sqrt_v) = (m, sqrt_v);
                    for step in lag.step + 1..parameters.current_step.min(lag.step + parameters.horizon) + 1 {
                        let StepCoefficients { step_size, eps, weight_factor } = self.get_entry(step).coefficients;
                        (m, sqrt_v) = (m * parameters.beta1, sqrt_v * parameters.sqrt_beta2 as f32);
                        replayed = replayed * weight_factor + m * step_size / (sqrt_v + eps);
                    }
                }
                movement = is_inexact.select(replayed, movement);
            }
            span.store(w, (span.load(w) * drift.weight_factor - movement) * later_decay);
        });
    }
}

/// The steps between a row's last write and the current step.
struct Lag<'a> {
    /// The step of the row's last write.
    step: u64,
    /// `None` once the row's drift is finalized.
    drift: Option<&'a Drift>,
    is_past_horizon: bool,
    /// The weight decay factor of the steps after the horizon.
    later_decay: f32,
}

const fn count_entries(horizon: u64, slot_count: usize) -> usize {
    (horizon + History::EXTRA_STEPS) as usize + 2 * (slot_count / History::SWEEP_LEN + 2)
}
