//! Heuristics that suggest column options in errors and warnings. They never affect parsing.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Read;

use super::cells::{Format, normalize_name, parse_number, quote_cell, split_cells};
use super::input_file::InputFile;
use super::sample::Sample;

const MAX_LISTED_COLUMNS: usize = 20;
/// The first lines of a file that is sorted by label have one label, so this many later chunks are also sampled.
const CHUNK_COUNT: u64 = 16;
const CHUNK_BYTES: u64 = 1 << 14;
/// The minimum number of cells like `1.200` for a warning. Fewer can all have three decimal digits by chance.
const MIN_GROUPED_CELLS: usize = 10;

/// Returns the hint for a label that cannot be parsed. `sample` must exclude the header, which is `names`.
pub(super) fn suggest_label_options(file: &InputFile, sample: &Sample, names: Option<&[String]>) -> String {
    let later_rows = sample_later_rows(file, sample);
    let describe_binary_column = |column: usize| {
        let rows = sample.lines.iter().map(|line| &line.cells).chain(&later_rows);
        let mut values = BTreeMap::new();
        rows.filter_map(|cells| cells.get(column)).try_for_each(|cell| {
            values.insert(normalize_name(cell), cell);
            (values.len() <= 2).then_some(())
        })?;
        let [first, second] = values.values().collect::<Vec<_>>()[..] else { return None };
        let name = names.and_then(|names| names.get(column)).map(|name| format!(" {}", quote_cell(name)));
        Some(format!("{}{} ({}, {})", column + 1, name.unwrap_or_default(), quote_cell(first), quote_cell(second)))
    };
    let binary_columns = (0..sample.column_count).filter_map(describe_binary_column).take(MAX_LISTED_COLUMNS);
    let candidates = binary_columns.collect::<Vec<_>>().join(", ");
    match sample.format {
        Format::Libsvm | Format::Libffm => {
            "specify the positive values with --positive, or pass --model mf for ratings".into()
        }
        _ if candidates.is_empty() => {
            "specify its column with --label and its positive values with --positive, or pass --model mf for ratings"
                .into()
        }
        _ => format!("use --label and --positive to select one of the columns with two values: {candidates}"),
    }
}

/// Returns the cells of evenly spaced rows between the end of `sample` and the end of `file`, skipping malformed rows.
fn sample_later_rows(file: &InputFile, sample: &Sample) -> Vec<Vec<Vec<u8>>> {
    let sample_end = sample.lines.last().map_or(file.len(), |line| line.offset);
    let parse_line = |line: &[u8]| match sample.format {
        _ if sample.format.is_blank(line) => None,
        Format::Delimited(delimiter) => {
            split_cells(line, delimiter).ok().filter(|cells| cells.len() == sample.column_count)
        }
        Format::Libsvm | Format::Libffm => None,
    };
    let mut rows = Vec::new();
    for chunk_index in 0..CHUNK_COUNT {
        let end = file.len() - file.len().saturating_sub(sample_end) / CHUNK_COUNT * chunk_index;
        let (start, mut bytes) = (end.saturating_sub(CHUNK_BYTES).max(sample_end), Vec::new());
        if file.read_range(start, &Cell::new(end)).read_to_end(&mut bytes).is_ok() {
            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            rows.extend(lines.skip(1).filter(|line| line.ends_with(b"\n")).filter_map(parse_line));
        }
    }
    rows
}

/// Returns whether all numbers in `column` are like `950` and `1.200`, so that `.` may be a thousands separator.
pub(super) fn may_have_thousands_separator(sample: &Sample, column: usize) -> bool {
    let cells = sample.lines.iter().filter_map(|line| line.cells.get(column));
    let (decimals, integers): (Vec<_>, Vec<_>) =
        cells.filter(|cell| parse_number(cell).is_some()).partition(|cell| cell.contains(&b'.'));
    let is_grouped = |cell: &[u8]| {
        matches!(cell, [b'1'..=b'9', ..]) && (5..=7).contains(&cell.len()) && cell[cell.len() - 4] == b'.'
    };
    decimals.len() >= MIN_GROUPED_CELLS
        && decimals.iter().all(|cell| is_grouped(cell.trim_prefix(b"-")))
        && integers.iter().any(|cell| cell.len() > 1)
}
