//! Label parsing, and row counts by label value.

use embersync::{Result, ensure, error};
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::cells::{normalize_name, parse_number, quote_cell};
use super::number::is_missing_value;

const MAX_DISTINCT_LABELS: usize = 100;

/// The prediction task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    /// Binary classification. The model predicts the log-odds of the positive class.
    Classification,
    /// Regression on ratings.
    Rating,
    /// Ranking items from implicit feedback, in which every row is positive.
    Ranking,
}

/// The mapping from a label cell to its value. Checkpoints store the serialized variant names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum LabelEncoding {
    /// 0/1, -1/+1, true/false or yes/no.
    #[serde(rename = "Usual")]
    Boolean,
    /// These normalized labels are positive, and all others are negative.
    Positive(Vec<String>),
    /// Any finite number.
    Ratings,
    /// Every row is positive, and has this rating.
    Constant(f32),
    /// Every row is positive, and has no rating. The item column serves as the label column.
    Implicit,
}

impl LabelEncoding {
    pub(super) fn task(&self) -> Task {
        match self {
            Self::Boolean | Self::Positive(_) => Task::Classification,
            Self::Ratings => Task::Rating,
            Self::Constant(_) | Self::Implicit => Task::Ranking,
        }
    }

    /// Returns whether `cell` marks a missing label. A marker that `--positive` lists is a label.
    #[inline]
    pub(super) fn is_missing(&self, cell: &[u8]) -> bool {
        match self {
            Self::Implicit => cell.is_empty(),
            Self::Positive(_) => is_missing_value(cell) && self.parse_label(cell) != Ok(1.0),
            _ => is_missing_value(cell),
        }
    }

    /// Parses `cell` as 0 or 1, or as a rating.
    #[inline]
    pub(super) fn parse_label(&self, cell: &[u8]) -> Result<f32> {
        ensure!(!cell.is_empty(), Invalid, "the label is empty");
        let cell_equals = |label: &str| cell.eq_ignore_ascii_case(label.as_bytes());
        match self {
            Self::Boolean => match parse_number(cell) {
                Some(1.0) => Ok(1.0),
                Some(0.0 | -1.0) => Ok(0.0),
                _ if cell_equals("true") || cell_equals("yes") => Ok(1.0),
                _ if cell_equals("false") || cell_equals("no") => Ok(0.0),
                _ => Err(error!(Invalid, "the label {} is not 0/1, -1/+1, true/false or yes/no", quote_cell(cell))),
            },
            Self::Positive(labels) if cell.is_ascii() => Ok(labels.iter().any(|label| cell_equals(label)).into()),
            Self::Positive(labels) => Ok(labels.contains(&normalize_name(cell)).into()),
            Self::Ratings => parse_number(cell)
                .ok_or_else(|| error!(Invalid, "the rating {} is not a finite number", quote_cell(cell))),
            Self::Constant(rating) if parse_number(cell) != Some(*rating) => Err(error!(
                Invalid,
                "the rating is {}, and {rating} in every training row; pass --implicit to ignore the ratings",
                quote_cell(cell)
            )),
            Self::Constant(_) | Self::Implicit => Ok(1.0),
        }
    }

    /// Returns whether `cell` is unambiguously a label, and so not part of a title or a header.
    pub(super) fn is_label(&self, cell: &[u8]) -> bool {
        match self {
            _ if !cell.is_empty() && is_missing_value(cell) => true,
            Self::Implicit => cell.iter().any(u8::is_ascii_digit),
            Self::Positive(_) => self.parse_label(cell) == Ok(1.0) || parse_number(cell).is_some(),
            _ => self.parse_label(cell).is_ok(),
        }
    }
}

/// The number of rows with one label value. The field names are keys in the output of `--json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LabelCount {
    pub(crate) label: String,
    pub(crate) positive: bool,
    pub(crate) rows: u64,
}

impl LabelCount {
    /// Formats `counts` for a message or the report.
    pub(crate) fn format_list(counts: &[Self]) -> String {
        let format_count = |count: &Self| {
            let class = if count.positive { "positive" } else { "negative" };
            format!("{} ({class}): {}", quote_cell(&count.label), HumanCount(count.rows))
        };
        counts.iter().map(format_count).collect::<Vec<_>>().join("; ")
    }
}

/// The counts of all distinct labels, in order of first occurrence.
#[derive(Default)]
pub(super) struct LabelCounts(pub(super) Vec<LabelCount>);

impl LabelCounts {
    #[inline]
    pub(super) fn add_label(&mut self, cell: &[u8], positive: bool) -> Result<()> {
        match self.0.iter_mut().find(|count| count.label.as_bytes().eq_ignore_ascii_case(cell)) {
            Some(count) => count.rows += 1,
            None => self.add_unmatched_label(cell, positive)?,
        }
        Ok(())
    }

    /// The slow path, for a label that is new or that matches only under Unicode case conversion.
    fn add_unmatched_label(&mut self, cell: &[u8], positive: bool) -> Result<()> {
        let label = normalize_name(cell);
        if let Some(count) = self.0.iter_mut().find(|count| normalize_name(&count.label) == label) {
            count.rows += 1;
            return Ok(());
        }
        ensure!(
            self.0.len() < MAX_DISTINCT_LABELS,
            Invalid,
            "the label has more than {MAX_DISTINCT_LABELS} values; specify its column with --label"
        );
        self.0.push(LabelCount { label: String::from_utf8_lossy(cell).into(), positive, rows: 1 });
        Ok(())
    }

    /// Returns an error unless the labels form exactly two classes under `encoding`.
    pub(super) fn check_two_classes(&self, encoding: &LabelEncoding) -> Result<()> {
        let (counts, is_boolean) = (LabelCount::format_list(&self.0), *encoding == LabelEncoding::Boolean);
        let has_class = |positive| self.0.iter().any(|count| count.positive == positive);
        let hint = if is_boolean { "" } else { "; pass --positive once for each positive label" };
        ensure!(has_class(true) && has_class(false), Invalid, "there is only one class: {counts}{hint}");
        let has_number = |value| self.0.iter().any(|count| parse_number(count.label.as_bytes()) == Some(value));
        ensure!(
            !(is_boolean && has_number(0.0) && has_number(-1.0)),
            Invalid,
            "the labels may be three classes: {counts}; specify the positive labels with --positive"
        );
        Ok(())
    }
}
