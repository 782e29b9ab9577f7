//! Detects the format, title and header of a file from its first lines.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeSet;

use embersync::{Result, ensure};

use super::cells::{Format, QUOTE, normalize_name, parse_number, split_cells, split_tokens};
use super::input_file::InputFile;
use super::label::LabelEncoding;

/// The maximum length of a row. Without a limit, an unclosed quote would buffer the rest of the file in memory.
pub(super) const MAX_ROW_BYTES: u64 = 16 << 20;
const MAX_SAMPLE_LINES: usize = 1000;
const MAX_SAMPLE_BYTES: u64 = 1 << 20;
pub(super) const MAX_TITLE_LINES: usize = 20;
/// The minimum number of rows for detecting an index column. Fewer values can be consecutive by chance.
const MIN_INDEXED_ROWS: usize = 100;

/// A non-blank line. In a sparse format, `cells` holds its tokens.
pub(super) struct Line {
    pub(super) offset: u64,
    pub(super) cells: Vec<Vec<u8>>,
}

impl Line {
    /// Returns the cells as normalized column names.
    pub(super) fn to_names(&self) -> Vec<String> {
        self.cells.iter().map(normalize_name).collect()
    }
}

/// The first lines of a file.
pub(super) struct Sample {
    pub(super) format: Format,
    /// The most frequent cell count of the lines, or 1 in a sparse format.
    pub(super) column_count: usize,
    pub(super) lines: Vec<Line>,
    /// The number of lines that [`Self::drop_title`] has removed.
    pub(super) title_line_count: usize,
    /// Whether the first line is known to be a header.
    pub(super) has_declared_header: bool,
}

impl Sample {
    /// Reads the first lines of `input` in the format that matches the most lines, unless it declares one.
    pub(super) fn detect_format(input: &InputFile) -> Result<Self> {
        if let Some(format) = input.declared_format() {
            let sample = match format {
                Format::Delimited(delimiter) => Self::read_delimited(input, delimiter)?,
                Format::Libsvm | Format::Libffm => Self::read_sparse(input)?,
            };
            ensure!(!sample.lines.is_empty(), Invalid, "{} has no rows", input.name());
            return Ok(sample);
        }
        let sparse = Self::read_sparse(input)?;
        // Timestamps and URLs also contain colons, so every token after the label must be an entry.
        let is_delimited = |line: &Line| line.cells.iter().flatten().any(|byte| b",;".contains(byte));
        let informative_lines = sparse.lines.iter().filter(|line| line.cells.len() > 1 || is_delimited(line));
        let (sparse_lines, other_lines): (Vec<_>, Vec<_>) = informative_lines
            .partition(|line| !is_delimited(line) && line.cells[1..].iter().all(|token| is_entry(token)));
        if sparse_lines.len() > other_lines.len() {
            return Ok(sparse);
        }
        ensure!(!sparse.lines.is_empty(), Invalid, "{} has no rows", input.name());

        // `max_by_key` resolves a tie to the last candidate, so they are ordered from the most likely to occur inside a
        // cell to the least likely.
        let candidates = b",;\t".iter().map(|&delimiter| Self::read_delimited(input, delimiter));
        let candidates = candidates.collect::<Result<Vec<_>>>()?.into_iter().filter(|sample| sample.column_count > 1);
        let best = candidates.max_by_key(|sample| {
            let consistent_lines = sample.lines.iter().filter(|line| line.cells.len() == sample.column_count).count();
            (consistent_lines, sample.format == Format::Delimited(b'\t'), sample.column_count)
        });
        let cause = "found no known delimiter and no LIBSVM, libFM, libffm or Vowpal Wabbit entries; pass --delimiter";
        let hint = if input.read_prefix()?.contains(&QUOTE) { ", or check for an unclosed quote" } else { "" };
        best.ok_or_else(|| input.make_line_error(0, format!("{cause}{hint}")))
    }

    /// Reads the first lines of `input` as LIBSVM or libffm lines.
    pub(super) fn read_sparse(input: &InputFile) -> Result<Self> {
        let lines = read_first_lines(input, Format::Libsvm, |line| split_tokens(line).map(<[u8]>::to_vec).collect())?;
        let entries = lines.iter().flat_map(|line| &line.cells[1..]);
        let colon_count = find_most_frequent(entries.map(|token| token.iter().filter(|&&byte| byte == b':').count()));
        let format = if colon_count == 2 { Format::Libffm } else { Format::Libsvm };
        Ok(Self { format, column_count: 1, lines, title_line_count: 0, has_declared_header: false })
    }

    /// Reads the first lines of `input` as cells separated by `delimiter`.
    pub(super) fn read_delimited(input: &InputFile, delimiter: u8) -> Result<Self> {
        let format = Format::Delimited(delimiter);
        // The file scan reports a malformed line after the delimiter is detected. Here it is replaced with one numeric
        // cell, so that it is not classified as a title.
        let split_line = |line: &[u8]| split_cells(line, delimiter).unwrap_or_else(|_| vec![b"0".to_vec()]);
        let lines = read_first_lines(input, format, split_line)?;
        let column_count = find_most_frequent(lines.iter().map(|line| line.cells.len()));
        Ok(Self { format, column_count, lines, title_line_count: 0, has_declared_header: input.has_declared_header() })
    }

    /// Removes the lines before a header that contains all of `names`. Without such a header, removes the leading lines
    /// that have far fewer non-empty cells than a row and no label in `label_column`.
    pub(super) fn drop_title(&mut self, names: &[String], label_column: usize, encoding: &LabelEncoding) {
        if self.has_declared_header {
            return;
        }
        let column_count = self.column_count;
        let is_header = |line: &Line| {
            let cells = BTreeSet::from_iter(line.to_names());
            !names.is_empty() && line.cells.len() == column_count && names.iter().all(|name| cells.contains(name))
        };
        let is_title = |line: &Line| {
            let non_empty_count = line.cells.iter().filter(|cell| !cell.is_empty()).count();
            let has_label = line.cells.get(label_column).is_some_and(|cell| encoding.is_label(cell));
            let starts_with_number = line.cells.first().is_some_and(|cell| parse_number(cell).is_some());
            let is_short = match self.format {
                Format::Delimited(_) if line.cells.len() == column_count => {
                    non_empty_count == 1 && !line.cells[0].is_empty()
                }
                Format::Delimited(_) => non_empty_count <= (column_count / 2).max(2) && line.cells.len() < column_count,
                _ => !line.cells[1..].iter().any(|token| token.contains(&b':') && !token.ends_with(b":")),
            };
            is_short && !has_label && !starts_with_number
        };
        let find_line =
            |predicate: &dyn Fn(&Line) -> bool| self.lines.iter().take(MAX_TITLE_LINES + 1).position(predicate);
        self.title_line_count = find_line(&is_header).or_else(|| find_line(&|line| !is_title(line))).unwrap_or(0);
        self.lines.drain(..self.title_line_count);
    }

    /// Returns whether the first line is a header: it has no label in `label_column`, and most of its cells are neither
    /// numbers nor values of their columns.
    pub(super) fn starts_with_header(&self, label_column: usize, encoding: &LabelEncoding) -> bool {
        let (cells, names) = (&self.lines[0].cells, self.lines[0].to_names());
        // Concatenated files repeat their header, so infrequent copies of the first line are not counted as rows.
        let mut rows: Vec<_> = self.lines[1..].iter().filter(|line| line.to_names() != names).collect();
        if rows.len() * 10 < self.lines.len() * 9 {
            rows = self.lines[1..].iter().collect();
        }
        // pandas writes the header 0, 1, 2, ... for a data frame without column names.
        let is_index_header = cells.len() > 3 && (0..).zip(cells).all(|(n, cell)| *cell == format!("{n}").as_bytes());
        let is_repeated = |column: usize| rows.iter().any(|line| line.cells.get(column) == Some(&cells[column]));
        let non_empty_columns = (0..cells.len()).filter(|&column| !cells[column].is_empty());
        let is_data = |&column: &usize| parse_number(&cells[column]).is_some() || is_repeated(column);
        let data_cell_count = non_empty_columns.clone().filter(is_data).count();
        let has_label = cells
            .get(label_column)
            .is_none_or(|cell| cell.is_empty() || encoding.is_label(cell) || is_repeated(label_column));
        self.has_declared_header || is_index_header || (!has_label && data_cell_count * 2 < non_empty_columns.count())
    }

    /// Returns whether the last cell of every line is empty.
    pub(super) fn ends_with_delimiter(&self) -> bool {
        self.lines.iter().all(|line| line.cells.last().is_some_and(Vec::is_empty))
    }

    /// Returns the power of two that normalizes the values of sparse entries: the one nearest to their root mean
    /// square, or to `min(1, max |value|)` if that is greater.
    pub(super) fn compute_value_scale(&self) -> f32 {
        let entries = self.lines.iter().flat_map(|line| &line.cells[1..]).filter(|token| !token.starts_with(b"qid:"));
        let values = entries.filter_map(|token| parse_number(token.rsplit(|&byte| byte == b':').next()?));
        let squares: Vec<_> = values.map(|value| f64::from(value).powi(2)).collect();
        let Some(max_square) = squares.iter().copied().reduce(f64::max).filter(|&square| square > 0.0) else {
            return 1.0;
        };
        let squared_scale = (squares.iter().sum::<f64>() / squares.len() as f64).max(max_square.min(1.0));
        libm::exp2((libm::log2(squared_scale) / 2.0).round().clamp(-60.0, 120.0)) as f32
    }

    /// Returns whether the first column is a row index, such as pandas writes by default.
    pub(super) fn has_index_column(&self, has_header: bool) -> bool {
        let parse_first_cell = |line: &Line| str::from_utf8(&line.cells[0]).ok()?.parse::<u64>().ok();
        let rows = &self.lines[has_header.into()..];
        let is_consecutive_from =
            |start| (start..).zip(rows).all(|(index, line)| parse_first_cell(line) == Some(index));
        (has_header && ["", "unnamed: 0"].contains(&&*normalize_name(&self.lines[0].cells[0])))
            || (rows.len() >= MIN_INDEXED_ROWS && (is_consecutive_from(0) || is_consecutive_from(1)))
    }
}

/// Returns whether `token` has the syntax of a sparse entry. A non-finite value passes here and is rejected later.
fn is_entry(token: &[u8]) -> bool {
    let text = String::from_utf8_lossy(token);
    match text.split(':').collect::<Vec<_>>()[..] {
        ["qid", _] => true,
        [_, value] => value.parse::<f32>().is_ok(),
        [field, _, value] => field.parse::<u32>().is_ok() && value.parse::<f32>().is_ok(),
        _ => false,
    }
}

/// Returns the most frequent of `values`, the largest in case of a tie, or 0 if there are none.
fn find_most_frequent(values: impl Iterator<Item = usize>) -> usize {
    let values: Vec<_> = values.collect();
    let count_occurrences = |value: &usize| values.iter().filter(|other| *other == value).count();
    let distinct_values: BTreeSet<_> = values.iter().copied().collect();
    distinct_values.into_iter().min_by_key(|value| Reverse((count_occurrences(value), *value))).unwrap_or(0)
}

fn read_first_lines(
    input: &InputFile,
    format: Format,
    split_line: impl Fn(&[u8]) -> Vec<Vec<u8>>,
) -> Result<Vec<Line>> {
    let read_limit = Cell::new(MAX_ROW_BYTES);
    let mut splitter = format.create_splitter(input.read_range(0, &read_limit), 1 << 16);
    let mut lines = Vec::new();
    while let Some((offset, line)) =
        splitter.split_record_with_position().map_err(|cause| input.make_io_error(cause))?
    {
        if lines.len() == MAX_SAMPLE_LINES || (offset > MAX_SAMPLE_BYTES && lines.len() > MAX_TITLE_LINES) {
            break;
        }
        if !format.is_blank(line) || input.has_declared_header() {
            lines.push(Line { offset, cells: split_line(line) });
        }
    }
    Ok(lines)
}
