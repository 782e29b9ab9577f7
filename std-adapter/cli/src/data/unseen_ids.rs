//! Detects the columns of a test or prediction file whose ids did not occur in training.
//!
//! An unseen id contributes zero to a score. Without this check, reordered columns or `007` instead of `7` would
//! produce plausible predictions and no diagnostic.

use embersync::{Result, Table};

use super::layout::Layout;
use super::rows::Rows;

/// The sample is halved when its row count plus its id count exceeds this.
const MAX_SAMPLE_SIZE: usize = 1 << 17;
/// The minimum number of unseen ids for a warning. Fewer can all be unseen by chance.
const MIN_UNSEEN_IDS: usize = 10;
/// A column is reported if at least this fraction of its cells is unseen.
const MIN_UNSEEN_FRACTION: f64 = 0.9;
/// A column is also reported if a single unseen value fills at least this fraction of its cells.
const MIN_SINGLE_VALUE_FRACTION: f64 = 0.05;
const MAX_LISTED_COLUMNS: usize = 10;

/// Samples evenly spaced rows of a file in bounded memory.
#[derive(Default)]
pub(crate) struct UnseenIdSampler {
    sample: Rows,
    stride_log2: u32,
    /// The index of the next row to sample, relative to the start of the next batch.
    next_row: usize,
}

impl UnseenIdSampler {
    /// Samples from `rows`, which must be the next batch of the file.
    pub(crate) fn add_rows(&mut self, rows: &Rows) {
        while self.next_row < rows.len() {
            self.sample.copy_row(rows, self.next_row);
            if self.sample.len() + self.sample.ids.len() > MAX_SAMPLE_SIZE && self.sample.len() > MIN_UNSEEN_IDS {
                let previous = std::mem::take(&mut self.sample);
                (0..previous.len()).step_by(2).for_each(|row| self.sample.copy_row(&previous, row));
                self.stride_log2 += 1;
            }
            self.next_row += 1 << self.stride_log2;
        }
        self.next_row -= rows.len();
    }

    /// Returns the first id of each sampled cell. If the cell has a token, that is its id.
    fn collect_first_ids(&self) -> Vec<u64> {
        let Rows { ids, fields, .. } = &self.sample;
        let find_first_ids = |row| {
            let range = self.sample.get_id_range(row);
            let start = range.start;
            range.filter(move |&index| index == start || fields.is_empty() || fields[index] != fields[index - 1])
        };
        (0..self.sample.len()).flat_map(find_first_ids).map(|index| ids[index]).collect()
    }

    /// Returns a warning that lists the columns with many unseen ids, if there are any. `id_weights` has one weight for
    /// each trained id.
    pub(super) fn check_columns(&self, id_weights: &Table, file_name: &str, layout: &Layout) -> Result<Option<String>> {
        let field_count = layout.fields.len().max(1);
        let ids = &if layout.fields.is_empty() { self.sample.ids.clone() } else { self.collect_first_ids() };
        let mut weights = vec![0.0; ids.len()];
        id_weights.pull_or_zero(ids, &mut weights)?;
        let check_field = |field_index: usize| {
            let cells = ids.iter().zip(&weights).skip(field_index).step_by(field_count);
            let cell_count = cells.len() as f64;
            let mut unseen_ids = Vec::from_iter(cells.filter(|(_, weight)| **weight == 0.0).map(|(id, _)| id));
            unseen_ids.sort_unstable();
            let max_frequency = unseen_ids.chunk_by(|a, b| a == b).map(<[_]>::len).max()?;
            let reaches_threshold =
                |count: usize, fraction: f64| count >= MIN_UNSEEN_IDS && count as f64 >= fraction * cell_count;
            let is_reported = reaches_threshold(unseen_ids.len(), MIN_UNSEEN_FRACTION)
                || reaches_threshold(max_frequency, MIN_SINGLE_VALUE_FRACTION);
            let percent = 100.0 * unseen_ids.len() as f64 / cell_count;
            is_reported.then(|| format!("{percent:.0}% of {}", describe_field(layout, field_index)))
        };
        let mut columns = Vec::from_iter((0..field_count).filter_map(check_field));
        if columns.len() > MAX_LISTED_COLUMNS {
            let omitted_count = columns.split_off(MAX_LISTED_COLUMNS).len();
            columns.push(format!("and {omitted_count} more"));
        }
        let hint = "They do not affect a prediction; check the column order and the value format";
        Ok((!columns.is_empty())
            .then(|| format!("{file_name} has values that did not occur in training: {}. {hint}", columns.join(", "))))
    }
}

fn describe_field(layout: &Layout, field_index: usize) -> String {
    layout.fields.get(field_index).map_or("its entries".into(), |field| layout.describe_column(field.column))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sample_is_bounded_and_covers_the_whole_file() {
        let (mut sampler, mut rows) = (UnseenIdSampler::default(), Rows::default());
        for id in 0..1_000_000 {
            rows.ids.push(id);
            rows.end_row(0.0);
            if rows.len() == 1000 {
                sampler.add_rows(&rows);
                rows.clear();
            }
        }
        let ids = &sampler.sample.ids;
        assert!((MAX_SAMPLE_SIZE / 4..=MAX_SAMPLE_SIZE / 2).contains(&ids.len()));
        assert!(ids.iter().filter(|&&id| id < 500_000).count().abs_diff(ids.len() / 2) < 10);
    }
}
