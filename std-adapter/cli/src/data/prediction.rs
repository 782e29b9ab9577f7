//! The input of `predict`, which is read once in file order and may omit the label.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Arguments;

use embersync::{Result, Table, ensure};
use memchr::memchr;
use simd_csv::{ByteRecord, ZeroCopyByteRecord};

use super::cells::{Format, QUOTE, normalize_name, parse_number, quote_cell, split_cells, unquote_cell};
use super::columns::{ColumnResolver, parse_range};
use super::input_file::InputFile;
use super::label::LabelEncoding;
use super::layout::{Layout, map_columns_by_name};
use super::number::is_missing_value;
use super::parse::{REPEATED_HEADER, TOO_MANY_BLANK_LINES, check_row_length};
use super::rows::Rows;
use super::sample::{Line, MAX_ROW_BYTES, Sample};
use super::schema::Schema;
use super::unseen_ids::UnseenIdSampler;

/// A batch ends when it reaches `BATCH_IDS` ids or `BATCH_BYTES` bytes of input.
const BATCH_IDS: usize = 1 << 15;
const BATCH_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 1 << 17;

/// The column options of `predict`.
#[derive(clap::Args)]
pub(crate) struct PredictionOptions {
    /// Columns to print before each prediction: names from this file's header, or 1-based numbers, like 2-4,9
    #[arg(long, value_name = "COLS", value_delimiter = ',')]
    keep: Vec<String>,
    /// Treat the first row as a header
    #[arg(long)]
    header: bool,
    /// Treat the first row as data
    #[arg(long, conflicts_with = "header")]
    no_header: bool,
}

/// An input file whose columns are resolved against the schema of a trained model.
pub(crate) struct PredictionInput<'a> {
    input: InputFile,
    schema: &'a Schema,
    layout: Layout,
    /// The indexes of the `--keep` columns.
    output_columns: Vec<usize>,
}

impl<'a> PredictionInput<'a> {
    pub(crate) fn new(input: InputFile, schema: &'a Schema, options: &PredictionOptions) -> Result<Self> {
        let layout = if schema.fields.is_empty() {
            ensure!(
                options.keep.is_empty() && !options.header,
                Invalid,
                "LIBSVM, libFM and libffm lines have no columns, so --keep and --header do not apply"
            );
            let mut sample = Sample::read_sparse(&input)?;
            ensure!(!sample.lines.is_empty(), Invalid, "{} has no rows", input.name());
            if !sample.lines[0].cells[0].iter().rev().skip(1).any(|&byte| byte == b':') {
                sample.drop_title(&[], 0, &schema.labels);
            }
            Layout::new(schema, &input, sample, false, Ok)?
        } else {
            resolve_delimited_layout(&input, schema, options)?
        };
        let resolver = ColumnResolver { column_count: layout.column_count, names: layout.names.as_deref() };
        let output_columns = resolver.resolve_list("--keep", &options.keep)?;
        Ok(Self { input, schema, layout, output_columns })
    }

    /// Calls `consume` with each batch of rows and its `--keep` cells in row-major order. The labels of the rows are
    /// unspecified. Skipped lines are reported to `print_note`, because they misalign the output with the input.
    pub(crate) fn read_batches(
        &self,
        print_note: fn(Arguments<'_>),
        mut consume: impl FnMut(&Rows, &ByteRecord) -> Result<()>,
    ) -> Result<()> {
        let Self { input, layout, .. } = self;
        let file_name = input.name();
        if layout.title_line_count > 0 {
            print_note(format_args!("{file_name} starts with a {}-line title", layout.title_line_count));
        }
        if layout.names.is_some() && self.schema.names.is_none() {
            print_note(format_args!(
                "{file_name} has a header and the training file had none, so columns are matched by position"
            ));
        }
        if let Some(warning) = layout.check_number_format(self.schema, input) {
            print_note(format_args!("{warning}"));
        }
        let (mut rows, mut output_cells, read_limit) = (Rows::default(), ByteRecord::new(), Cell::new(0));
        let mut reader = layout.format.create_reader(input.read_range(layout.data_offset, &read_limit), BUFFER_BYTES);
        let (mut batch_offset, mut trailing_empty_rows, mut skipped_rows) = (layout.data_offset, 0, 0);
        loop {
            let offset = layout.data_offset + reader.position();
            // A row that `read_limit` truncates is longer than `MAX_ROW_BYTES`, so it is rejected.
            read_limit.set(offset + 2 * MAX_ROW_BYTES);
            let Some(record) = reader.read_byte_record().map_err(|cause| input.make_io_error(cause))? else { break };
            // A converted record of only nulls is a row, not a blank line.
            if layout.format.is_blank(record.as_slice()) && !input.has_declared_header() {
                trailing_empty_rows += u64::from(record.len() > 1);
                continue;
            }
            skipped_rows += std::mem::take(&mut trailing_empty_rows);
            self.parse_record(&record, &mut rows, &mut output_cells)
                .map_err(|cause| input.make_line_error(offset, cause))?;
            if rows.ids.len() >= BATCH_IDS || offset - batch_offset >= BATCH_BYTES {
                consume(&rows, &output_cells)?;
                rows.clear();
                output_cells.clear();
                batch_offset = offset;
            }
        }
        if layout.data_offset + reader.position() < input.len() {
            return Err(input.make_line_error(read_limit.get(), TOO_MANY_BLANK_LINES));
        }
        if skipped_rows > 0 {
            print_note(format_args!("{file_name}: skipped rows in which all cells are empty: {skipped_rows}"));
        }
        if rows.len() > 0 { consume(&rows, &output_cells) } else { Ok(()) }
    }

    /// Returns a warning if many ids that `sampler` took from this file are absent from `id_weights`.
    pub(crate) fn check_unseen_ids(&self, sampler: &UnseenIdSampler, id_weights: &Table) -> Result<Option<String>> {
        sampler.check_columns(id_weights, self.input.name(), &self.layout)
    }

    fn parse_record(
        &self,
        record: &ZeroCopyByteRecord<'_>,
        rows: &mut Rows,
        output_cells: &mut ByteRecord,
    ) -> Result<()> {
        let line = record.as_slice();
        check_row_length(line)?;
        let Format::Delimited(delimiter) = self.layout.format else {
            return self.layout.parse_record::<false>(self.schema, record, rows);
        };
        // An unbalanced quote merges rows even in an unused column, so all cells are checked.
        if memchr(QUOTE, line).is_some() {
            record.iter().try_for_each(|cell| unquote_cell(cell, delimiter).map(drop))?;
        }
        let get_cell = |column| unquote_cell(record.get(column).unwrap_or_default(), delimiter);
        if let Some(names) = &self.layout.names
            && get_cell(0)?.eq_ignore_ascii_case(names[0].as_bytes())
        {
            let is_header = split_cells(line, delimiter)?.iter().map(normalize_name).eq(names.iter().cloned());
            ensure!(!is_header, Invalid, "{REPEATED_HEADER}");
        }
        self.layout.parse_record::<false>(self.schema, record, rows)?;
        self.output_columns.iter().try_for_each(|&column| get_cell(column).map(|cell| output_cells.push_field(&cell)))
    }
}

/// Resolves the fields of `schema` in `input`: by name if both have a header, otherwise by index.
fn resolve_delimited_layout(input: &InputFile, schema: &Schema, options: &PredictionOptions) -> Result<Layout> {
    let mut sample = match Sample::detect_format(input) {
        Ok(sample) if matches!(sample.format, Format::Delimited(_)) => sample,
        // A file with one column contains no delimiter.
        _ if schema.fields.len() == 1 => Sample::read_delimited(input, b',')?,
        Ok(_) => return Err(input.make_line_error(0, "the model was trained on delimited text")),
        Err(cause) => return Err(cause),
    };
    ensure!(!sample.lines.is_empty(), Invalid, "{} has no rows", input.name());
    let schema_names = schema.names.as_deref().unwrap_or_default();
    let field_names = Vec::from_iter(schema.fields.iter().filter_map(|field| schema_names.get(field.column).cloned()));
    // A full-width line with only its first cell set is a title if a header follows, and is ambiguous otherwise.
    let short_line_count = sample.lines.iter().take_while(|line| line.cells.len() < sample.column_count).count();
    let first_full_line_offset = sample.lines[short_line_count].offset;
    let is_header = |line: &Line| field_names.first().is_some_and(|name| line.to_names().contains(name));
    if !options.no_header && (sample.column_count > 2 || sample.lines.iter().any(is_header)) {
        sample.drop_title(&field_names, schema.label, &schema.labels);
    } else {
        sample.title_line_count = sample.lines.drain(..short_line_count).count();
    }

    let (offset, header_names) = (sample.lines[0].offset, sample.lines[0].to_names());
    let header_name_set = BTreeSet::from_iter(&header_names);
    let is_in_first_line =
        |name: &&String| header_name_set.contains(name) && parse_number(name.as_bytes()).is_none() && !name.is_empty();
    let has_definite_header = options.header
        || options.keep.iter().any(|selector| parse_range(selector).is_none())
        || field_names.iter().filter(is_in_first_line).count() * 2 > field_names.len()
        || (field_names.len() > 3 && header_names == field_names)
        || schema_names.get(schema.label).is_some_and(|name| is_in_first_line(&name));
    let has_probable_header =
        sample.column_count >= schema.width && sample.starts_with_header(schema.label, &schema.labels);
    // With --positive or without ratings any text is a valid label, so the heuristic is not sufficient.
    let is_implicit = schema.labels == LabelEncoding::Implicit;
    let accepts_any_label = is_implicit || matches!(schema.labels, LabelEncoding::Positive(_));
    let has_header = input.has_declared_header()
        || (!options.no_header && (has_definite_header || (has_probable_header && !accepts_any_label)));
    if has_header && !schema_names.is_empty() {
        sample.column_count = header_names.len();
        let map_column = map_columns_by_name(schema_names, &header_names);
        return Layout::new(schema, input, sample, true, |column| match column == schema.label && !is_implicit {
            // The label is never parsed, so its index is arbitrary.
            true => Ok(0),
            false => map_column(column).map_err(|cause| input.make_line_error(offset, cause)),
        });
    }
    // Without ratings the label column is the item column, which every file has.
    let last_field = schema.fields.iter().map(|field| field.column).max().unwrap_or(0);
    if is_implicit && sample.column_count <= last_field {
        let cause = format!("{} cells, where the user and the item need {}", sample.column_count, last_field + 1);
        return Err(input.make_line_error(offset, cause));
    }
    let has_label = is_implicit || has_label_column(input, schema, &sample, has_header)?;
    let is_ambiguous = if has_label { has_probable_header && sample.lines.len() > 1 } else { may_be_header(&sample) };
    if is_ambiguous && !(has_header || options.no_header) {
        let cause = "this may be a header that differs from the training file's; pass --header or --no-header";
        return Err(input.make_line_error(offset, cause));
    }
    if first_full_line_offset < offset && !has_header {
        let cause = "this may be a title or a row; remove it, or pass --no-header";
        return Err(input.make_line_error(first_full_line_offset, cause));
    }
    let map_column = |column| Ok(column - usize::from(!has_label && column > schema.label));
    Layout::new(schema, input, sample, has_header, map_column)
}

/// Returns whether a file whose columns are matched by index includes the label column.
fn has_label_column(input: &InputFile, schema: &Schema, sample: &Sample, has_header: bool) -> Result<bool> {
    let (actual_width, schema_width) = (sample.column_count, schema.width);
    let has_trailing_delimiter = sample.ends_with_delimiter();
    // If the label follows all fields, any columns after the last field are optional.
    let last_field = schema.fields.iter().map(|field| field.column).max().unwrap_or(0);
    if actual_width + 1 == schema_width
        || (last_field < schema.label && (last_field + 1..schema_width).contains(&actual_width))
    {
        return Ok(false);
    }
    if actual_width != schema_width && !(actual_width == schema_width + 1 && has_trailing_delimiter) {
        let cause = format!(
            "{actual_width} cells, where the training file has {schema_width} with its label and {} without",
            schema_width - 1
        );
        return Err(input.make_line_error(sample.lines[0].offset, cause));
    }
    let is_label = |cell: &[u8]| is_missing_value(cell) || schema.parse_label(cell).is_ok();
    let mut label_cells =
        sample.lines.iter().skip(has_header.into()).filter_map(|line| Some((line, line.cells.get(schema.label)?)));
    match label_cells.find(|(_, cell)| !is_label(cell)) {
        None => Ok(true),
        Some(_) if actual_width == schema_width && has_trailing_delimiter => Ok(false),
        Some((line, cell)) => {
            let (number, cell) = (schema.label + 1, quote_cell(cell));
            let cause = format!("the training file has its label in column {number}, and {cell} is not a valid label");
            Err(input.make_line_error(line.offset, cause))
        }
    }
}

/// Returns whether every cell of the first line is non-numeric and unique in its column, while at least one column is
/// otherwise numeric or has low cardinality.
fn may_be_header(sample: &Sample) -> bool {
    let (first_cells, other_lines) = (&sample.lines[0].cells, &sample.lines[1..]);
    let collect_values =
        |column: usize| BTreeSet::from_iter(other_lines.iter().filter_map(|line| line.cells.get(column)));
    let mut columns = (0..first_cells.len())
        .filter(|&column| !first_cells[column].is_empty())
        .map(|column| (&first_cells[column], collect_values(column)));
    columns.clone().all(|(cell, values)| parse_number(cell).is_none() && !values.contains(cell))
        && !other_lines.is_empty()
        && columns.any(|(_, values)| {
            values.len() * 10 <= other_lines.len() || values.iter().all(|cell| parse_number(cell).is_some())
        })
}
