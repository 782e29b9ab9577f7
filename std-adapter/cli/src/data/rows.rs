//! Parsed rows in compressed sparse row layout.

use std::ops::Range;

/// Labeled rows of ids: a batch, or the shuffle window that batches are copied from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rows {
    /// One per row: 0 or 1, or a rating.
    pub(crate) labels: Vec<f32>,
    /// The index in `ids` of the first id of each row, followed by `ids.len()`.
    pub(crate) offsets: Vec<usize>,
    pub(crate) ids: Vec<u64>,
    /// One per id. Empty if all columns are categorical, so that every value is 1.
    pub(crate) values: Vec<f32>,
    /// The field of each id. Empty for LIBSVM lines, and if a row has one id for each field, in order.
    pub(crate) fields: Vec<u32>,
}

impl Default for Rows {
    fn default() -> Self {
        Self { labels: Vec::new(), offsets: vec![0], ids: Vec::new(), values: Vec::new(), fields: Vec::new() }
    }
}

impl Rows {
    pub(crate) fn len(&self) -> usize {
        self.labels.len()
    }

    /// Returns the range of `ids` that belongs to the row with index `row`.
    #[inline]
    pub(crate) fn get_id_range(&self, row: usize) -> Range<usize> {
        self.offsets[row]..self.offsets[row + 1]
    }

    /// Returns the value that weights `ids[index]`.
    #[inline]
    pub(crate) fn get_value(&self, index: usize) -> f32 {
        self.values.get(index).copied().unwrap_or(1.0)
    }

    /// Removes all rows and retains the allocated capacity.
    pub(crate) fn clear(&mut self) {
        self.labels.clear();
        self.offsets.truncate(1);
        self.ids.clear();
        self.values.clear();
        self.fields.clear();
    }

    /// Appends a row with `label` and the ids that were pushed after the previous row.
    #[inline]
    pub(crate) fn end_row(&mut self, label: f32) {
        self.labels.push(label);
        self.offsets.push(self.ids.len());
    }

    /// Appends a copy of the row with index `row` in `source`.
    #[inline]
    pub(super) fn copy_row(&mut self, source: &Self, row: usize) {
        let range = source.get_id_range(row);
        self.ids.extend_from_slice(&source.ids[range.clone()]);
        if !source.values.is_empty() {
            self.values.extend_from_slice(&source.values[range.clone()]);
        }
        if !source.fields.is_empty() {
            self.fields.extend_from_slice(&source.fields[range]);
        }
        self.end_row(source.labels[row]);
    }
}
