//! Maps the columns of a schema to the columns of one file.

use std::collections::BTreeMap;

use embersync::{Result, ensure, error};

use super::cells::{Format, quote_cell};
use super::column_kind::ColumnKind;
use super::columns::{describe_column, format_names};
use super::hints;
use super::id::FieldHasher;
use super::input_file::InputFile;
use super::sample::Sample;
use super::schema::Schema;

/// A field of the schema, resolved to a column of one file.
pub(super) struct ResolvedField {
    pub(super) column: usize,
    pub(super) hasher: FieldHasher,
    may_have_thousands_separator: bool,
}

/// A schema resolved against one file, whose delimiter, header and column order may differ from the first file's.
pub(super) struct Layout {
    pub(super) format: Format,
    pub(super) column_count: usize,
    pub(super) label_column: usize,
    pub(super) fields: Vec<ResolvedField>,
    /// The normalized header of this file.
    pub(super) names: Option<Vec<String>>,
    /// The byte offset of the first row.
    pub(super) data_offset: u64,
    pub(super) title_line_count: usize,
    /// Appended to the error for a label that cannot be parsed.
    pub(super) label_hint: String,
}

impl Layout {
    /// Returns the layout of the file from whose `sample` the `schema` was inferred.
    pub(super) fn for_first_file(schema: &Schema, input: &InputFile, sample: Sample) -> Result<Self> {
        Self::new(schema, input, sample, schema.names.is_some(), Ok)
    }

    /// Resolves the columns of `schema` in `input`: by name if both have a header, otherwise by index.
    pub(super) fn for_additional_file(schema: &Schema, input: &InputFile) -> Result<Self> {
        let mut sample = Sample::detect_format(input)?;
        ensure!(
            matches!(sample.format, Format::Delimited(_)) != schema.fields.is_empty(),
            Invalid,
            "{} and the first training file must both be delimited text, or both LIBSVM, libFM or libffm lines",
            input.name()
        );
        let schema_names = schema.names.as_deref().unwrap_or_default();
        let label_name = schema_names.get(schema.label..=schema.label).unwrap_or_default();
        sample.drop_title(label_name, schema.label, &schema.labels);
        let (offset, header_names) = (sample.lines[0].offset, sample.lines[0].to_names());
        let has_header = !schema.fields.is_empty()
            && (label_name.iter().any(|name| header_names.contains(name))
                || sample.starts_with_header(schema.label, &schema.labels));

        if has_header && !schema_names.is_empty() {
            let map_column = map_columns_by_name(schema_names, &header_names);
            sample.column_count = header_names.len();
            return Self::new(schema, input, sample, true, |column| {
                map_column(column).map_err(|cause| input.make_line_error(offset, cause))
            });
        }
        let has_extra_delimiter = sample.column_count > schema.width && sample.ends_with_delimiter();
        if sample.column_count != schema.width + usize::from(has_extra_delimiter) {
            let cause = format!("{} cells, where the first training file has {}", sample.column_count, schema.width);
            return Err(input.make_line_error(offset, cause));
        }
        Self::new(schema, input, sample, has_header, Ok)
    }

    /// `map_column` converts a column index of `schema` to a column index of `input`.
    pub(super) fn new(
        schema: &Schema,
        input: &InputFile,
        mut sample: Sample,
        has_header: bool,
        map_column: impl Fn(usize) -> Result<usize>,
    ) -> Result<Self> {
        let names = has_header.then(|| sample.lines.remove(0).to_names());
        let first_row =
            sample.lines.first().ok_or_else(|| error!(Invalid, "{} has a header and no rows", input.name()))?;
        let fields = (0..).zip(&schema.fields).map(|(field_index, field)| {
            let column = map_column(field.column)?;
            let may_have_thousands_separator = hints::may_have_thousands_separator(&sample, column);
            Ok(ResolvedField { column, hasher: FieldHasher::new(field_index), may_have_thousands_separator })
        });
        let fields = fields.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            format: schema.sparse_format().unwrap_or(sample.format),
            column_count: sample.column_count,
            label_column: map_column(schema.label)?,
            fields,
            data_offset: first_row.offset,
            title_line_count: sample.title_line_count,
            label_hint: hints::suggest_label_options(input, &sample, names.as_deref()),
            names,
        })
    }

    /// Returns a warning if `.` may be a thousands separator in a numeric column of `input`.
    pub(super) fn check_number_format(&self, schema: &Schema, input: &InputFile) -> Option<String> {
        let (ambiguous_field, _) = self.fields.iter().zip(&schema.fields).find(|(resolved, field)| {
            resolved.may_have_thousands_separator && (field.numeric || matches!(field.kind, ColumnKind::Numeric(_)))
        })?;
        let (file_name, column) = (input.name(), self.describe_column(ambiguous_field.column));
        Some(format!(
            "{file_name}, {column}: numbers like 1.200 are parsed as 1.2; if `.` is a thousands separator, remove it"
        ))
    }

    /// Formats the 0-based index `column` for a message, as its 1-based number and its name.
    pub(super) fn describe_column(&self, column: usize) -> String {
        describe_column(self.names.as_deref(), column)
    }
}

/// Returns a function that maps an index in `schema_names` to the index of the same name in `header_names`. Duplicate
/// names are matched in order.
pub(super) fn map_columns_by_name<'a>(
    schema_names: &'a [String],
    header_names: &'a [String],
) -> impl Fn(usize) -> Result<usize> + 'a {
    let mut unmatched = BTreeMap::<_, Vec<_>>::new();
    header_names.iter().enumerate().rev().for_each(|(column, name)| unmatched.entry(name).or_default().push(column));
    let indexes: Vec<_> = schema_names.iter().map(|name| unmatched.get_mut(name)?.pop()).collect();
    move |column| {
        indexes[column].ok_or_else(|| {
            let name = quote_cell(&schema_names[column]);
            error!(Invalid, "no column is named {name}; the header has {}", format_names(header_names))
        })
    }
}
