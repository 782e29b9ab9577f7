//! The kinds of feature columns, and their inference from a sample of cells.

use std::collections::HashMap;

use embersync::IdHasher;
use serde::{Deserialize, Serialize};
use simd_csv::ByteRecord;

use super::number::{MAX_EXACT_DIGITS, is_missing_value, parse_quantity};
use super::numeric::{NumericEncoder, TokenUse, has_ordered_effects};

/// The separators of a multi-valued cell, by priority. The first is the default.
const SEPARATORS: [u8; 4] = *b"|;, ";
/// In a numeric column, at least this fraction of the cells that are not missing are numbers.
const MIN_NUMBER_FRACTION: f64 = 0.8;
/// A numeric column may have any number of cells with this many distinct texts, such as `None` or `-`.
const MAX_PLACEHOLDERS: usize = 3;
/// A column's cells repeat if each distinct value has this many rows on average.
const MIN_ROWS_PER_TOKEN: usize = 10;
/// If nearly every value has this many training rows, tokens are as accurate as numeric features, and faster.
const SATURATED_TOKEN_ROWS: f64 = 1000.0;
/// With more training rows than this, the quantiles make the rank redundant.
const MAX_RANKED_ROWS: f64 = 100_000.0;

/// How the cells of a column become ids. Checkpoints store these names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ColumnKind {
    /// A cell is one token.
    #[default]
    Categorical,
    Numeric(NumericEncoder),
    /// A cell is a list of tokens. With `has_token`, a list of several is also a token as a whole.
    MultiValued {
        separator: u8,
        has_token: bool,
    },
}

impl ColumnKind {
    /// Returns the name of this kind in the report.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Categorical => "categorical",
            Self::Numeric(encoder) if encoder.token_value > 0.0 => "numeric and categorical",
            Self::Numeric(_) => "numeric",
            Self::MultiValued { .. } => "multi-valued",
        }
    }
}

/// The cells of one column in a sample of the training rows.
pub(super) struct ColumnSample<'a> {
    pub(super) cells: &'a ByteRecord,
    /// The class of each row, as 0 or 1.
    pub(super) labels: &'a [f32],
    /// The number of training rows for each sampled row.
    pub(super) sampling_ratio: f64,
    /// Whether the model has factors, which can use a token that has no effect on its own.
    pub(super) has_factors: bool,
}

impl ColumnSample<'_> {
    pub(super) fn infer_kind(&self) -> ColumnKind {
        let cells = || self.cells.iter().filter(|cell| !is_missing_value(cell));
        let max_text_count = ((1.0 - MIN_NUMBER_FRACTION) * cells().count() as f64) as usize;
        if cells().filter(|cell| parse_quantity(cell).is_none()).nth(max_text_count).is_some()
            && !self.has_only_numbers_and_placeholders()
        {
            return self.find_separator().map_or_default(|separator| self.create_multi_valued(separator));
        }
        let numbers = self.collect_numbers();
        let is_integer = numbers.iter().all(|(number, _)| number.fract() == 0.0);
        if is_integer && self.is_identifier(&numbers) {
            return ColumnKind::Categorical;
        }
        let samples = sort_by_number(numbers);
        let frequencies = Vec::from_iter(samples.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len));
        let count_rows_below =
            |limit: f64| frequencies.iter().filter(|&&frequency| (frequency as f64) < limit).sum::<usize>();
        let saturated_frequency = (SATURATED_TOKEN_ROWS / self.sampling_ratio).max(MIN_ROWS_PER_TOKEN as f64);
        if frequencies.len() <= 2 || count_rows_below(saturated_frequency) * 100 < samples.len() {
            return ColumnKind::Categorical;
        }
        // In a large file, numeric features would make a column of ids four times as slow.
        let has_repeats = count_rows_below(2.0) * 2 < samples.len();
        if is_integer && self.sampling_ratio > 1.0 && has_repeats && !has_ordered_effects(&samples) {
            return ColumnKind::Categorical;
        }
        // Integers may be ids. Those that are unique in a partial sample can still repeat in the other rows.
        let has_token = match is_integer {
            true => self.sampling_ratio > 1.0 || count_rows_below(2.0) * 5 < samples.len() * 4,
            false => frequencies.len() * MIN_ROWS_PER_TOKEN <= samples.len(),
        };
        let token_use = match has_token {
            false => TokenUse::None,
            true if self.has_factors || self.sampling_ratio > 1.0 => TokenUse::Full,
            true => TokenUse::Fitted,
        };
        self.fit_encoder(&samples, token_use)
    }

    /// Returns the kind for `--numeric`.
    pub(super) fn fit_numeric(&self) -> ColumnKind {
        self.fit_encoder(&sort_by_number(self.collect_numbers()), TokenUse::None)
    }

    /// Returns the kind for a column that is known to be multi-valued.
    pub(super) fn fit_multi_valued(&self) -> ColumnKind {
        let occurs = |separator: &u8| self.cells.iter().any(|cell| cell.contains(separator));
        self.create_multi_valued(SEPARATORS.into_iter().find(occurs).unwrap_or(SEPARATORS[0]))
    }

    /// Returns the kind for a column of Parquet lists or JSON arrays, which were joined with the default separator.
    pub(super) fn fit_list(&self) -> ColumnKind {
        self.create_multi_valued(SEPARATORS[0])
    }

    fn fit_encoder(&self, samples: &[(f64, f32)], token_use: TokenUse) -> ColumnKind {
        let has_rank = self.labels.len() as f64 * self.sampling_ratio <= MAX_RANKED_ROWS;
        ColumnKind::Numeric(NumericEncoder::fit(samples, token_use, has_rank))
    }

    fn create_multi_valued(&self, separator: u8) -> ColumnKind {
        ColumnKind::MultiValued { separator, has_token: self.has_repeated_cells(&self.collect_distinct_cells()) }
    }

    /// Returns whether the column has numbers, and at most [`MAX_PLACEHOLDERS`] other values, none of which is a list.
    fn has_only_numbers_and_placeholders(&self) -> bool {
        let (mut placeholders, mut has_number) = (Vec::<&[u8]>::new(), false);
        for cell in self.cells.iter().filter(|cell| !is_missing_value(cell)) {
            if parse_quantity(cell).is_some() {
                has_number = true;
            } else if !placeholders.contains(&cell) {
                if placeholders.len() == MAX_PLACEHOLDERS || cell.iter().any(|byte| b"|;,".contains(byte)) {
                    return false;
                }
                placeholders.push(cell);
            }
        }
        has_number
    }

    /// Returns each number with its label, in file order.
    fn collect_numbers(&self) -> Vec<(f64, f32)> {
        self.cells.iter().zip(self.labels).filter_map(|(cell, &label)| Some((parse_quantity(cell)?, label))).collect()
    }

    /// Returns whether a column of integers has no magnitude: it has zero-padded codes or long hashes, or is a row
    /// index. As a number, a row index would reveal the labels of a file that is sorted by them.
    fn is_identifier(&self, numbers: &[(f64, f32)]) -> bool {
        let is_code = |cell: &&[u8]| {
            let digits = IdHasher::strip_zero_fraction(cell);
            (digits.len() > MAX_EXACT_DIGITS || matches!(digits, [b'0', _, _, ..]))
                && digits.iter().all(u8::is_ascii_digit)
        };
        let steps = || numbers.array_windows().map(|[a, b]| b.0 - a.0);
        let is_row_index = steps().filter(|&step| step == 1.0).count() * 2 > numbers.len()
            && steps().filter(|&step| step <= 0.0).count() * 100 < numbers.len();
        is_row_index || self.cells.iter().filter(is_code).count() * 20 > numbers.len()
    }

    /// Returns the first separator that splits the cells into elements which recur in different cells.
    fn find_separator(&self) -> Option<u8> {
        if !self.cells.as_slice().iter().any(|byte| SEPARATORS.contains(byte)) {
            return None;
        }
        let distinct_cells = self.collect_distinct_cells();
        SEPARATORS.into_iter().find(|&separator| {
            // Commas and spaces also occur in the names of categories, which are better tokens than their words.
            let is_name = b", ".contains(&separator) && self.has_repeated_cells(&distinct_cells);
            if is_name
                || distinct_cells.iter().filter(|cell| cell.contains(&separator)).count() * 10 < distinct_cells.len()
            {
                return false;
            }
            let mut frequencies = HashMap::<_, usize>::new();
            for element in distinct_cells.iter().flat_map(|cell| split_list(cell, separator)) {
                *frequencies.entry(element).or_default() += 1;
            }
            let unique_count = frequencies.values().filter(|&&frequency| frequency == 1).count();
            unique_count * 3 < frequencies.values().sum::<usize>() * 2
        })
    }

    fn collect_distinct_cells(&self) -> Vec<&[u8]> {
        let mut cells = Vec::from_iter(self.cells);
        cells.sort_unstable();
        cells.dedup();
        cells
    }

    fn has_repeated_cells(&self, distinct_cells: &[&[u8]]) -> bool {
        distinct_cells.len() * MIN_ROWS_PER_TOKEN <= self.cells.len()
    }
}

fn sort_by_number(mut samples: Vec<(f64, f32)>) -> Vec<(f64, f32)> {
    // The labels break ties, so that sums over the samples do not depend on the sorting algorithm.
    samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    samples
}

/// Yields the non-empty elements of a multi-valued `cell`, without the spaces, brackets and quotes around them. So
/// `['a', 'b']` has the elements of `a,b`.
#[inline]
pub(super) fn split_list(cell: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let is_content = |byte: &u8| !matches!(byte, b' ' | b'[' | b']' | b'{' | b'}' | b'\'' | b'"');
    cell.split(move |&byte| byte == separator).filter_map(move |element| {
        Some(&element[element.iter().position(is_content)?..=element.iter().rposition(is_content)?])
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::random::Random;

    fn infer_kind_name(format_cell: impl Fn(u64) -> String) -> &'static str {
        let cells = ByteRecord::from_iter((0..1000).map(format_cell));
        let labels = Vec::from_iter((0..1000).map(|row| (row % 2) as f32));
        ColumnSample { cells: &cells, labels: &labels, sampling_ratio: 1.0, has_factors: false }.infer_kind().name()
    }

    #[test]
    fn kinds_follow_the_cells() {
        let mix = |row: u64| row * 7919 % 1009;
        assert_eq!(infer_kind_name(|row| format!("{}.25", mix(row))), "numeric");
        assert_eq!(infer_kind_name(|row| format!("${},000", mix(row) % 999 + 1)), "numeric");
        assert_eq!(infer_kind_name(|row| if row % 9 == 0 { "unknown".into() } else { format!("{row}.5") }), "numeric");
        assert_eq!(infer_kind_name(|row| if row % 3 > 0 { "None".into() } else { format!("{row}.5") }), "numeric");
        assert_eq!(infer_kind_name(|row| (mix(row) % 80).to_string()), "numeric and categorical");
        assert_eq!(infer_kind_name(|row| format!("{}.0", row % 12)), "numeric and categorical");
        assert_eq!(infer_kind_name(|row| row.to_string()), "categorical");
        assert_eq!(infer_kind_name(|row| (row % 2).to_string()), "categorical");
        assert_eq!(infer_kind_name(|row| format!("{:05}", mix(row))), "categorical");
        assert_eq!(infer_kind_name(|row| format!("1000016934911786{:04}", mix(row))), "categorical");
        assert_eq!(infer_kind_name(|row| format!("New Town {}", row % 20)), "categorical");
        assert_eq!(infer_kind_name(|_| String::new()), "categorical");
        assert_eq!(infer_kind_name(|row| format!("g{}|g{}", row % 7, row % 5)), "multi-valued");
        assert_eq!(infer_kind_name(|row| format!("['g{}', 'g{}']", row % 31, row % 29)), "multi-valued");
    }

    #[test]
    fn integers_of_a_large_file_are_numeric_only_if_their_order_matters() {
        let [values, effects, noise] = ["values", "effects", "noise"].map(|name| Random::new(0, name));
        for max_value in [300.0, 20_000.0] {
            let numbers = Vec::from_iter((0..20_000).map(|row| libm::pow(max_value, values.get_f64(row)).floor()));
            let cells = ByteRecord::from_iter(numbers.iter().map(f64::to_string));
            let infer_name = |get_effect: &dyn Fn(f64) -> f64| {
                let to_label = |(row, &number)| f32::from(noise.get_f64(row) < 0.2 + 0.3 * get_effect(number));
                let labels = Vec::from_iter((0..).zip(&numbers).map(to_label));
                let sample = ColumnSample { cells: &cells, labels: &labels, sampling_ratio: 4.0, has_factors: false };
                sample.infer_kind().name()
            };
            assert_eq!(infer_name(&|id| effects.get_f64(id as u64)), "categorical");
            assert_eq!(infer_name(&|count| count.log(max_value)), "numeric and categorical");
        }
    }

    #[test]
    fn lists_are_split_without_brackets_quotes_and_empty_elements() {
        assert_eq!(Vec::from_iter(split_list(br#"['a b', "c",, 7]"#, b',')), [&b"a b"[..], b"c", b"7"]);
        assert_eq!(split_list(b"[]", b',').count(), 0);
    }
}
