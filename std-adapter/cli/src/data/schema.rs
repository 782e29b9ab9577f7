//! The mapping from the cells of a row to its label and ids. Checkpoints store it under these field names.

use embersync::{IdHasher, Result};
use serde::{Deserialize, Serialize};

use super::cells::{Format, quote_cell};
use super::column_kind::ColumnKind;
use super::column_names::Role;
use super::feature_scales::FeatureScale;
use super::id::FieldHasher;
use super::label::{LabelEncoding, Task};

/// The rules by which cells become labels and ids. A run keeps the version that it began with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SchemaVersion {
    /// A cell is a token unless it is `--numeric`, sparse features share one scale, no label is missing, and `mf`
    /// selects its columns by position.
    V1,
    /// The transform is fitted to the data, and `7.0` is the token `7`.
    #[default]
    V2,
}

/// The kind that an option or a name like `site_id` prescribes for a column that is not `--numeric`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum KindOption {
    Categorical,
    MultiValued,
}

/// A feature column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Field {
    /// The 0-based column index.
    pub(crate) column: usize,
    /// Whether `--numeric` lists the column, so that text in it is an error. In version 1 it is bucketed.
    pub(crate) numeric: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) option: Option<KindOption>,
    #[serde(default)]
    pub(super) kind: ColumnKind,
}

/// How a column is read. The field names are keys in the output of `--json`.
#[derive(Serialize)]
pub(crate) struct ColumnReport {
    /// The 1-based column number.
    pub(crate) column: usize,
    pub(crate) name: Option<String>,
    pub(crate) kind: &'static str,
}

impl ColumnReport {
    /// Formats the column's name, or its number if it has none.
    pub(crate) fn describe(&self) -> String {
        self.name.as_ref().filter(|name| !name.is_empty()).map_or_else(|| self.column.to_string(), quote_cell)
    }
}

/// The parameters for parsing any file consistently with the first training file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Schema {
    #[serde(default = "get_first_version")]
    pub(crate) version: SchemaVersion,
    pub(crate) labels: LabelEncoding,
    /// The number of columns, or 1 for a sparse format.
    pub(crate) width: usize,
    /// The normalized header.
    pub(crate) names: Option<Vec<String>>,
    /// The 0-based index of the label column.
    pub(crate) label: usize,
    /// Empty for a sparse format.
    pub(crate) fields: Vec<Field>,
    /// Whether a field is not categorical, so that a row's ids have values and vary in number.
    #[serde(default)]
    pub(crate) has_weighted_ids: bool,
    /// The divisor of the values of the sparse features that `feature_scales` does not list.
    pub(crate) value_scale: f32,
    /// Sorted by id.
    #[serde(default)]
    pub(super) feature_scales: Vec<FeatureScale>,
    /// Whether entries are `field:index:value`. The same index hashes to a different id in `index:value` entries.
    #[serde(default)]
    pub(super) has_triples: bool,
}

fn get_first_version() -> SchemaVersion {
    SchemaVersion::V1
}

impl Schema {
    pub(crate) fn task(&self) -> Task {
        self.labels.task()
    }

    /// Returns the sparse format that every file must have, or `None` for delimited text.
    pub(super) fn sparse_format(&self) -> Option<Format> {
        self.fields.is_empty().then_some(if self.has_triples { Format::Libffm } else { Format::Libsvm })
    }

    /// Returns the text that identifies the token or label `cell`.
    #[inline]
    pub(super) fn normalize_cell<'a>(&self, cell: &'a [u8]) -> &'a [u8] {
        if self.version == SchemaVersion::V1 { cell } else { IdHasher::strip_zero_fraction(cell) }
    }

    /// Returns the id of `cell` in the field of `hasher`.
    #[inline]
    pub(super) fn hash_token(&self, hasher: FieldHasher, cell: &[u8]) -> u64 {
        hasher.hash_token(self.normalize_cell(cell))
    }

    #[inline]
    pub(super) fn parse_label(&self, cell: &[u8]) -> Result<f32> {
        self.labels.parse_label(self.normalize_cell(cell))
    }

    /// Returns whether a row with the label `cell` is excluded from training and evaluation.
    #[inline]
    pub(super) fn is_missing_label(&self, cell: &[u8]) -> bool {
        self.version != SchemaVersion::V1 && self.labels.is_missing(cell)
    }

    /// Lists the kind of each feature column or, for `mf`, the user, item and rating columns.
    pub(crate) fn describe_columns(&self) -> Vec<ColumnReport> {
        let describe = |(column, kind): (usize, _)| {
            let name = self.names.as_ref().and_then(|names| names.get(column).cloned());
            ColumnReport { column: column + 1, name, kind }
        };
        let get_kind_name = |field: &Field| if field.numeric { "numeric" } else { field.kind.name() };
        if self.task() == Task::Classification || self.fields.is_empty() {
            return self.fields.iter().map(|field| describe((field.column, get_kind_name(field)))).collect();
        }
        let rating_column = (self.task() == Task::Rating).then_some(self.label);
        let columns = self.fields.iter().map(|field| field.column).chain(rating_column);
        columns.zip(Role::ALL.map(Role::name)).map(describe).collect()
    }

    /// Removes an unnamed last column. Called when every row of the first file ends with a delimiter.
    pub(super) fn drop_empty_last_column(&mut self) {
        let last = self.width - 1;
        if self.names.as_ref().is_none_or(|names| names[last].is_empty()) && self.label != last && last > 1 {
            self.width = last;
            self.names.iter_mut().for_each(|names| names.truncate(last));
            self.fields.retain(|field| field.column != last);
        }
    }
}
