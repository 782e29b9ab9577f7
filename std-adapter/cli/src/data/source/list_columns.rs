//! The columns that are known to hold lists, in which `3,7` is not a number with a decimal comma.

use std::collections::BTreeSet;

use super::delimiter::RawCell;
use crate::data::cells::normalize_name;
use crate::data::column_kind::ColumnKind;
use crate::data::columns::parse_range;
use crate::data::sample::MAX_TITLE_LINES;
use crate::data::schema::Schema;

/// The list columns of `--multi-valued` or of a trained model, before they are resolved against a file.
#[derive(Clone, Debug, Default)]
pub(super) struct ListColumns {
    /// Normalized header names.
    names: Vec<String>,
    /// Inclusive ranges of 1-based column numbers.
    ranges: Vec<(usize, usize)>,
    /// The column count and the label index of a trained model's schema, whose names take precedence over `ranges`.
    training_layout: Option<(usize, usize)>,
}

impl ListColumns {
    /// Returns the columns that `selectors` specify by name, number or range.
    pub(super) fn from_selectors(selectors: &[String]) -> Self {
        let mut columns = Self::default();
        for selector in selectors {
            match parse_range(selector) {
                Some(range) => columns.ranges.push(range),
                None => columns.names.push(normalize_name(selector)),
            }
        }
        columns
    }

    /// Returns the columns of `schema` that hold comma-separated lists.
    pub(super) fn from_schema(schema: &Schema) -> Self {
        let mut columns = Self { training_layout: Some((schema.width, schema.label)), ..Self::default() };
        for field in &schema.fields {
            if matches!(field.kind, ColumnKind::MultiValued { separator: b',', .. }) {
                columns.ranges.push((field.column + 1, field.column + 1));
                columns.names.extend(schema.names.as_ref().and_then(|names| names.get(field.column)).cloned());
            }
        }
        columns
    }

    /// Returns the 0-based indexes of these columns in a file whose first lines have the cells `rows`.
    pub(super) fn resolve_indexes(&self, rows: &[Vec<RawCell<'_>>]) -> BTreeSet<usize> {
        let mut indexes = BTreeSet::new();
        for (index, cell) in rows.iter().take(MAX_TITLE_LINES + 1).flat_map(|row| row.iter().enumerate()) {
            let name = normalize_name(cell.strip_quotes());
            if !name.is_empty() && self.names.contains(&name) {
                indexes.insert(index);
            }
        }
        if self.training_layout.is_some() && !indexes.is_empty() {
            return indexes;
        }
        let column_count = rows.iter().map(Vec::len).max().unwrap_or(0);
        for index in 0..column_count {
            let follows_omitted_label =
                self.training_layout.is_some_and(|(width, label)| column_count < width && index >= label);
            let column_number = index + 1 + usize::from(follows_omitted_label);
            if self.ranges.iter().any(|&(first, last)| (first..=last).contains(&column_number)) {
                indexes.insert(index);
            }
        }
        indexes
    }
}
