//! The statistics of the labels of a dataset, which are accumulated while its files are scanned.

use embersync::Result;

use super::label::{LabelCounts, Task};
use super::split::{Split, Subset};

/// The distribution of the labels outside the test subset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LabelDistribution {
    pub(crate) mean: f64,
    pub(crate) std: f64,
    /// The lowest and the highest label.
    pub(crate) range: [f32; 2],
}

pub(super) struct LabelStatistics {
    task: Task,
    pub(super) split: Split,
    pub(super) row_count: u64,
    pub(super) counts: LabelCounts,
    /// The label of every row so far, including the test rows, if all labels are equal.
    pub(super) constant_label: Option<f32>,
    /// The count, mean and sum of squared deviations of the labels outside the test subset.
    moments: (f64, f64, f64),
    range: [f32; 2],
}

impl LabelStatistics {
    pub(super) fn new(task: Task, split: Split) -> Self {
        let (counts, moments, range) = (LabelCounts::default(), (0.0, 0.0, 0.0), [f32::MAX, f32::MIN]);
        Self { task, split, row_count: 0, counts, constant_label: None, moments, range }
    }

    /// Adds the next row, whose label `cell` was parsed as `value`.
    #[inline]
    pub(super) fn add_label(&mut self, cell: &[u8], value: f32) -> Result<()> {
        if self.split.get_subset(self.row_count) != Subset::Test {
            let (label_count, mean, squared_deviations) = &mut self.moments;
            let deviation = f64::from(value) - *mean;
            *label_count += 1.0;
            *mean += deviation / *label_count;
            *squared_deviations += deviation * (f64::from(value) - *mean);
            self.range = [self.range[0].min(value), self.range[1].max(value)];
        }
        self.constant_label = (self.row_count == 0 || self.constant_label == Some(value)).then_some(value);
        self.row_count += 1;
        if self.task == Task::Classification { self.counts.add_label(cell, value == 1.0) } else { Ok(()) }
    }

    pub(super) fn compute_distribution(&self) -> LabelDistribution {
        let (label_count, mean, squared_deviations) = self.moments;
        LabelDistribution { mean, std: (squared_deviations / label_count.max(1.0)).sqrt(), range: self.range }
    }
}
