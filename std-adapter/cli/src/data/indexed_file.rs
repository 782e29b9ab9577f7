//! A file that is scanned once to index its blocks, and then read block by block.

use std::cell::Cell;
use std::ops::Range;

use embersync::{Error, Result, ensure, error};
use simd_csv::ZeroCopyByteRecord;

use super::cells::{Format, normalize_name, split_cells};
use super::input_file::InputFile;
use super::label::LabelEncoding;
use super::layout::Layout;
use super::parse::{REPEATED_HEADER, TOO_MANY_BLANK_LINES, check_row_length};
use super::rows::Rows;
use super::sample::MAX_ROW_BYTES;
use super::schema::Schema;

const MIN_ROWS_PER_BLOCK: u64 = 64;
/// The block size doubles whenever the block count would exceed this, which bounds the size of the index.
const MAX_BLOCKS: usize = 1 << 18;
const BUFFER_BYTES: usize = 1 << 17;
/// An invalid label within this many rows probably indicates the wrong label column, so its error includes a hint.
const LABEL_HINT_ROWS: u64 = 100;
/// The last row is a totals row if its rating equals the sum of the others and exceeds this multiple of their maximum.
const MIN_TOTAL_RATIO: f64 = 5.0;

/// A file with its row count and the offsets of its blocks.
pub(super) struct IndexedFile {
    pub(super) input: InputFile,
    pub(super) layout: Layout,
    /// The number of rows with a label. The others have no index.
    pub(super) row_count: u64,
    pub(super) missing_label_count: u64,
    pub(super) rows_per_block: u64,
    block_offsets: Vec<u64>,
    /// Whether every row ends with the delimiter.
    pub(super) has_trailing_delimiter: bool,
}

impl IndexedFile {
    /// Validates the label and cell count of every row of `input`, and calls `on_label` with each label cell and value.
    pub(super) fn scan_file(
        input: InputFile,
        layout: Layout,
        schema: &Schema,
        mut on_label: impl FnMut(&[u8], f32) -> Result<()>,
    ) -> Result<Self> {
        let (mut row_count, mut rows_per_block, mut block_offsets) = (0, MIN_ROWS_PER_BLOCK, Vec::new());
        let mut trailing_delimiter =
            if let Format::Delimited(delimiter) = layout.format { Some(delimiter) } else { None };
        // A row that `read_limit` truncates is longer than `MAX_ROW_BYTES`, so it is rejected.
        let read_limit = Cell::new(layout.data_offset + 2 * MAX_ROW_BYTES);
        let mut splitter =
            layout.format.create_splitter(input.read_range(layout.data_offset, &read_limit), BUFFER_BYTES);
        let mut missing_label_count = 0;
        let (mut label_sum, mut max_label, mut totals_row_offset) = (0.0, 0.0f64, None);
        while let Some((relative_offset, line)) =
            splitter.split_record_with_position().map_err(|cause| input.make_io_error(cause))?
        {
            let offset = layout.data_offset + relative_offset;
            read_limit.set(offset + line.len() as u64 + 2 * MAX_ROW_BYTES);
            if layout.format.is_blank(line) {
                continue;
            }
            let label = validate_row(&layout, schema, line, row_count, &mut on_label)
                .map_err(|cause| input.make_line_error(offset, cause))?;
            let Some(label) = label.map(f64::from) else {
                missing_label_count += 1;
                continue;
            };
            let is_total = label > MIN_TOTAL_RATIO * max_label && (label - label_sum).abs() < 1e-3 * label_sum;
            totals_row_offset = is_total.then_some(offset);
            (label_sum, max_label) = (label_sum + label, max_label.max(label));
            trailing_delimiter = trailing_delimiter
                .filter(|delimiter| line.iter().rfind(|byte| !b" \r\"".contains(byte)) == Some(delimiter));
            if row_count % rows_per_block == 0 {
                if block_offsets.len() == MAX_BLOCKS {
                    block_offsets = block_offsets.into_iter().step_by(2).collect();
                    rows_per_block *= 2;
                }
                block_offsets.push(offset);
            }
            row_count += 1;
        }
        if layout.data_offset + splitter.position() < input.len() {
            return Err(input.make_line_error(read_limit.get(), TOO_MANY_BLANK_LINES));
        }
        if let Some(offset) = totals_row_offset {
            return Err(
                input.make_line_error(offset, "the last rating is the sum of all others; remove the totals row")
            );
        }
        drop(splitter);
        let label_column = layout.describe_column(layout.label_column);
        ensure!(row_count > 0, Invalid, "{}: the label, {label_column}, is missing in every row", input.name());
        let has_trailing_delimiter = trailing_delimiter.is_some();
        Ok(Self {
            input,
            layout,
            row_count,
            missing_label_count,
            rows_per_block,
            block_offsets,
            has_trailing_delimiter,
        })
    }

    pub(super) fn block_count(&self) -> usize {
        self.block_offsets.len()
    }

    /// Returns the file-relative indexes of the rows in the block `block_index`.
    pub(super) fn get_row_range(&self, block_index: usize) -> Range<u64> {
        let first_row = block_index as u64 * self.rows_per_block;
        first_row..self.row_count.min(first_row + self.rows_per_block)
    }

    /// Appends to `rows` each row of the block `block_index` whose file-relative index passes `row_filter`.
    pub(super) fn read_block(
        &self,
        schema: &Schema,
        block_index: usize,
        row_filter: impl Fn(u64) -> bool,
        rows: &mut Rows,
    ) -> Result<()> {
        self.for_each_record(schema, block_index, |row, record| match row_filter(row) {
            true => self.layout.parse_record::<true>(schema, record, rows),
            false => Ok(()),
        })
    }

    /// Calls `visit` with the file-relative index and the record of each row of the block `block_index`.
    #[inline]
    pub(super) fn for_each_record(
        &self,
        schema: &Schema,
        block_index: usize,
        mut visit: impl FnMut(u64, &ZeroCopyByteRecord<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { input, layout, .. } = self;
        let start = self.block_offsets[block_index];
        let end = Cell::new(self.block_offsets.get(block_index + 1).copied().unwrap_or(input.len()));
        let buffer_bytes = end.get().saturating_sub(start).clamp(1, BUFFER_BYTES as u64) as usize;
        let mut reader = layout.format.create_reader(input.read_range(start, &end), buffer_bytes);
        let mut row_indexes = self.get_row_range(block_index);
        loop {
            let offset = start + reader.position();
            let Some(record) = reader.read_byte_record().map_err(|cause| input.make_io_error(cause))? else {
                return row_indexes.is_empty().ok_or_else(|| self.make_modified_error());
            };
            let has_missing_label =
                || layout.get_cell(&record, layout.label_column).is_ok_and(|cell| schema.is_missing_label(&cell));
            if layout.format.is_blank(record.as_slice()) || (self.missing_label_count > 0 && has_missing_label()) {
                continue;
            }
            let row = row_indexes.next().ok_or_else(|| self.make_modified_error())?;
            visit(row, &record).map_err(|cause| input.make_line_error(offset, cause))?;
        }
    }

    fn make_modified_error(&self) -> Error {
        error!(Invalid, "{} changed while it was being read", self.input.name())
    }
}

/// Validates the length, cell count and label of `line`. Unless the label is missing, passes it to `on_label` and
/// returns its value.
#[inline]
fn validate_row(
    layout: &Layout,
    schema: &Schema,
    line: &[u8],
    row_index: u64,
    on_label: &mut impl FnMut(&[u8], f32) -> Result<()>,
) -> Result<Option<f32>> {
    check_row_length(line)?;
    let cell = layout.extract_label(line)?;
    if schema.is_missing_label(&cell) {
        return Ok(None);
    }
    let (encoding, value) = (&schema.labels, schema.parse_label(&cell));
    // With --positive or without ratings any text is a valid label, so a repeated header would be parsed as a row.
    if (value.is_err() || matches!(encoding, LabelEncoding::Positive(_) | LabelEncoding::Implicit))
        && let (Some(names), Format::Delimited(delimiter)) = (&layout.names, layout.format)
        && cell.eq_ignore_ascii_case(names[layout.label_column].as_bytes())
    {
        let cells: Vec<_> = split_cells(line, delimiter)?.iter().map(normalize_name).collect();
        ensure!(!cells.starts_with(names), Invalid, "{REPEATED_HEADER}");
    }
    match value {
        Ok(value) => on_label(schema.normalize_cell(&cell), value).map(|()| Some(value)),
        Err(cause) if *encoding == LabelEncoding::Boolean && row_index < LABEL_HINT_ROWS => {
            Err(error!(Invalid, "{cause}; {}", layout.label_hint))
        }
        Err(cause) => Err(cause),
    }
}
