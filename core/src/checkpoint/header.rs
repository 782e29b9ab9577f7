//! The metadata of a stored table, and its validation.

use fearless_simd::Level;

use crate::optim::{Optimizer, OptimizerSignature, Rates, Timeline, check_stamp_range};
use crate::table::{Activity, AgeKey, Content, Init, Keys, LifecycleState, RowLayout, TableSpec};
use crate::{Name, Result, ensure};

/// The format version that this release writes. It reads all versions up to this one.
pub const VERSION: u32 = 1;

/// Fails if this release cannot read the format `version`.
pub fn check_version(version: u32) -> Result<()> {
    ensure!(version > 0, Corrupt, "format version 0 is invalid");
    ensure!(
        version <= VERSION,
        Incompatible("the format version is not supported"),
        "format version {version} is not supported: this release reads up to {VERSION}"
    );
    Ok(())
}

/// Everything that is stored of a table besides its learning rates and rows.
#[derive(Clone, Debug, PartialEq)]
pub struct TableHeader {
    /// The table's name.
    pub name: Name,
    /// The table's settings, with the learning rate of the worker that saved it.
    pub spec: TableSpec,
    /// The lengths of a stored row's parts. A row without a stamp is up to date.
    pub layout: RowLayout,
    /// The table's step count and cumulative weight decay.
    pub timeline: Timeline,
    /// The signature of the custom optimizer. It is `None` for any other, and in files that were saved without one.
    pub optimizer_signature: Option<OptimizerSignature>,
    /// The state of the table's lifecycle. If it is `Some`, each stored row ends with its last-update step. It is `None`
    /// for a table without a lifecycle, and for one that has only weights.
    pub lifecycle: Option<LifecycleState>,
}

impl TableHeader {
    /// The content of a stored row, before its last-update step.
    pub fn content(&self) -> Content {
        match self.spec.optimizer {
            None => Content::Weights,
            Some(_) if self.layout.stamp == 0 => Content::WithState,
            Some(_) => Content::Record,
        }
    }

    /// Returns the `Content` with which a load assigns the stored rows. Without an optimizer, that is a warm start.
    pub(crate) fn assigned_content(&self) -> Content {
        if self.spec.optimizer.is_some() { self.content() } else { Content::Pretrained }
    }

    /// The number of floats in a stored row.
    pub fn width(&self) -> usize {
        self.layout.width(Content::select_record(self.has_activities()))
    }

    #[inline(always)]
    pub(crate) fn has_activities(&self) -> bool {
        cfg!(feature = "lifecycle") && self.lifecycle.is_some()
    }

    /// Whether the table is stored with the counts of the ids that have no row yet.
    #[inline(always)]
    pub fn has_counts(&self) -> bool {
        self.has_activities() && self.spec.lifecycle.min_count > 1
    }

    /// Whether the stored `row` of `id`, from this save or an earlier one, has neither expired nor been evicted.
    #[inline]
    pub fn is_live(&self, id: u64, row: &[f32]) -> bool {
        self.lifecycle.is_none_or(|state| {
            let activity = Activity::read_from(row);
            activity.is_row() && AgeKey::new(id, activity.step()) >= state.cutoff
        })
    }

    /// Fails if this header is inconsistent, or if one of `learning_rates`, a prefix of the stored ones, is invalid.
    pub fn check(&self, learning_rates: &[f32]) -> Result<()> {
        self.spec.check()?;
        let (stored, expected) = (self.layout, self.spec.layout());
        let is_custom = matches!(self.spec.optimizer, Some(Optimizer::Custom(_)));
        let is_consistent = stored.dim == expected.dim
            && (stored.state == expected.state || (is_custom && stored.state <= RowLayout::MAX_STATE))
            && [0, expected.stamp].contains(&stored.stamp)
            && (self.lifecycle.is_none() || self.spec.lifecycle.is_enabled());
        ensure!(
            is_consistent,
            Corrupt("the row layout does not match the optimizer"),
            "table {}: stored row layout {stored:?} does not match the optimizer's {expected:?}",
            self.name
        );
        Rates { timeline: self.timeline, skip: 0, rates: learning_rates }.check(self.spec.optimizer)
    }

    /// Fails if one of `ids` is outside the key space, or if the stored `rows` contain an invalid value or stamp.
    pub fn check_rows(&self, level: Level, ids: &[u64], rows: &[f32]) -> Result<()> {
        self.spec.check_ids(level, &self.name, ids)?;
        self.spec.check_values(level, &self.name, self.layout, (self.content(), self.width()), rows)?;
        self.check_stamps(rows)
    }

    pub(super) fn check_stamps(&self, rows: &[f32]) -> Result<()> {
        let Timeline { step, rates, .. } = self.timeline;
        if self.layout.stamp > 0 {
            for row in rows.chunks_exact(self.width()) {
                check_stamp_range(&self.read_stamp(row), step.saturating_sub(rates.into()), step)?;
            }
        }
        Ok(())
    }

    /// The stamp of a stored `row`, padded with zeros.
    #[inline(always)]
    pub(super) fn read_stamp(&self, row: &[f32]) -> [u64; 2] {
        let read_word = |index: usize| match row.get(self.layout.dim + self.layout.state + 2 * index..) {
            Some([low, high, ..]) if index < self.layout.stamp => {
                u64::from(low.to_bits()) | u64::from(high.to_bits()) << 32
            }
            _ => 0,
        };
        [read_word(0), read_word(1)]
    }

    /// Fails with `Mismatch` if a table with the settings `target` cannot resume from this one. A missing optimizer
    /// matches any.
    pub fn check_target(&self, target: &TableSpec) -> Result<()> {
        self.check_weights_target(target)?;
        let name = &self.name;
        ensure!(
            self.spec.keys.rows() == target.keys.rows(),
            Mismatch("the table was saved with another key space"),
            "table {name} was saved with key space {:?}, not {:?}",
            self.spec.keys,
            target.keys
        );
        if let Some((saved, declared)) = self.spec.optimizer.zip(target.optimizer) {
            ensure!(
                saved == declared,
                Mismatch("the table was saved with another optimizer"),
                "table {name} was saved with optimizer {saved:?}, not {declared:?}"
            );
        }
        Ok(())
    }

    /// Fails with `Mismatch` if a table with the settings `target` cannot hold this one's weights.
    pub fn check_weights_target(&self, target: &TableSpec) -> Result<()> {
        let (name, saved_dim, dim) = (&self.name, self.spec.dim, target.dim);
        ensure!(
            saved_dim == dim,
            Mismatch("the table was saved with another width"),
            "table {name} was saved with a width of {saved_dim}, not {dim}"
        );
        if let Keys::Ranged { rows, .. } = target.keys {
            let is_in_range = self.spec.keys.rows().is_some_and(|saved_rows| saved_rows <= rows);
            ensure!(
                is_in_range,
                Mismatch("the table was saved with a larger key space"),
                "table {name} was saved with a key space of more than {rows} ids"
            );
        }
        Ok(())
    }

    /// Fails with `Mismatch` unless the target's optimizer, which has `signature` and `state_len`, is the saved one.
    pub(crate) fn check_target_optimizer(&self, signature: Option<OptimizerSignature>, state_len: usize) -> Result<()> {
        let (name, saved_len) = (&self.name, self.layout.state);
        OptimizerSignature::check_equal(name, [self.optimizer_signature, signature], [&"the checkpoint", &"the job"])?;
        ensure!(
            saved_len == state_len,
            Mismatch("the table was saved with another state length"),
            "table {name} was saved with {saved_len} floats of state, not {state_len}"
        );
        Ok(())
    }

    /// The header of a table that has only this one's current weights. Its initialiser includes the weight decay of
    /// the rows that were never written, to within rounding.
    #[must_use]
    pub fn to_weights_only(&self) -> Self {
        let decay = self.compute_total_decay();
        let init = match self.spec.init {
            Init::Constant(value) => Init::Constant(value * decay),
            Init::Uniform { low, high } => Init::Uniform { low: low * decay, high: high * decay },
            Init::Normal { mean, std } => Init::Normal { mean: mean * decay, std: std * decay },
        };
        let spec = TableSpec { init, optimizer: None, lr: 0.0, ..self.spec };
        Self {
            name: self.name.clone(),
            spec,
            layout: spec.layout(),
            timeline: Timeline::default(),
            optimizer_signature: None,
            lifecycle: None,
        }
    }

    /// The factor by which weight decay has scaled a row that was never written.
    pub(super) fn compute_total_decay(&self) -> f32 {
        libm::exp(self.timeline.log_keep) as f32
    }

    /// The seed with which a table called `name` has the same initial values as this one.
    pub(crate) fn compute_seed_for(&self, name: &str) -> u64 {
        Init::convert_seed(self.spec.seed, &self.name, name)
    }
}
