//! Detects the delimiter of a text file, and converts the delimiters and quotes that the CSV parser does not accept.

use std::cell::Cell;
use std::collections::BTreeMap;

use embersync::{Result, ensure};
use memchr::{memchr, memchr_iter};

use super::decimal_commas::has_only_decimal_commas;
use super::delimiter::Delimiter;
use super::lines::{contains_byte, rewrite_lines};
use super::tsv::{TAB, append_cell};
use crate::data::cells::{Format, QUOTE, unquote_cell};
use crate::data::input_file::{InputFile, TemporaryCopy};
use crate::data::sample::{MAX_ROW_BYTES, MAX_TITLE_LINES, Sample};

/// Spaces occur inside cells too, so they replace only a delimiter that splits a smaller fraction of the lines alike.
const MIN_PLAUSIBLE_FRACTION: f64 = 0.9;

/// How uniformly a delimiter splits the first lines of a file.
#[derive(Clone, Copy)]
struct Fit {
    /// The most frequent cell count.
    column_count: usize,
    /// The fraction of the lines that have `column_count` cells.
    fraction: f64,
    irregular_line_count: usize,
}

impl Fit {
    /// Returns `None` unless the most frequent of `cell_counts` is greater than 1.
    fn from_cell_counts(cell_counts: impl ExactSizeIterator<Item = usize>) -> Option<Self> {
        let (line_count, mut frequencies) = (cell_counts.len(), BTreeMap::<usize, usize>::new());
        cell_counts.for_each(|cell_count| *frequencies.entry(cell_count).or_default() += 1);
        let (column_count, frequency) = frequencies.into_iter().max_by_key(|&(_, frequency)| frequency)?;
        let fraction = frequency as f64 / line_count as f64;
        (column_count > 1).then_some(Self { column_count, fraction, irregular_line_count: line_count - frequency })
    }

    fn measure(delimiter: &Delimiter, lines: &[Vec<u8>]) -> Option<Self> {
        Self::from_cell_counts(lines.iter().map(|line| delimiter.split_line(line).count()))
    }
}

/// Returns the delimiter that splits `lines`, the first lines of `input`, most uniformly, or `None` if they are in a
/// sparse format or have no delimiter. With a `required_width`, `::`, `|` and spaces must split all lines into that
/// many cells.
pub(super) fn detect_delimiter(
    input: &InputFile,
    lines: &[Vec<u8>],
    required_width: Option<usize>,
) -> Option<Delimiter> {
    // `Sample` follows quoted cells across lines, and so has the exact fit of a well-formed CSV file.
    let mut best = match Sample::detect_format(input) {
        Ok(Sample { format: Format::Delimited(delimiter), lines, .. }) => {
            Fit::from_cell_counts(lines.iter().map(|line| line.cells.len()))
                .map(|fit| (Delimiter::Byte(delimiter), fit))
        }
        Ok(_) => return None,
        Err(_) => None,
    };
    let candidates = [TAB, b';'].map(Delimiter::Byte).into_iter();
    for candidate in candidates.chain([Delimiter::Text("::".into()), Delimiter::Byte(b'|'), Delimiter::Spaces]) {
        let Some(fit) = Fit::measure(&candidate, lines) else { continue };
        let has_required_width = required_width.is_none_or(|width| fit.column_count == width && fit.fraction == 1.0);
        let best_fit = best.as_ref().map(|(_, fit)| *fit);
        let best_fraction = best_fit.map_or(0.0, |fit| fit.fraction);
        let is_better = match candidate {
            Delimiter::Byte(TAB) => fit.fraction > best_fraction,
            Delimiter::Byte(b';') => {
                matches!(best, Some((Delimiter::Byte(b','), _)))
                    && fit.fraction >= best_fraction
                    && lines.iter().all(|line| has_only_decimal_commas(line))
            }
            _ if !has_required_width => false,
            Delimiter::Text(_) => {
                best_fit.is_none_or(|best| (fit.fraction, fit.column_count) > (best.fraction, best.column_count))
            }
            Delimiter::Byte(_) => fit.fraction > best_fraction,
            Delimiter::Spaces => {
                let is_implausible =
                    |fit: Fit| fit.fraction < MIN_PLAUSIBLE_FRACTION && fit.irregular_line_count > MAX_TITLE_LINES;
                fit.fraction >= 0.5 && fit.fraction > best_fraction && best_fit.is_none_or(is_implausible)
            }
        };
        if is_better {
            best = Some((candidate, fit));
        }
    }
    best.map(|(delimiter, _)| delimiter)
}

/// Returns an error if the `delimiter` of `--delimiter` splits none of `lines`, the first lines of `input`.
pub(super) fn check_delimiter(input: &InputFile, lines: &[Vec<u8>], delimiter: &Delimiter) -> Result<()> {
    ensure!(
        lines.is_empty() || lines.iter().any(|line| delimiter.split_line(line).nth(1).is_some()),
        Invalid,
        "{}: the value of --delimiter does not occur in its first lines",
        input.name()
    );
    Ok(())
}

/// Declares `delimiter` as the format of `input`. A delimiter that is not one byte is first converted to tabs, and bare
/// quotes in a tab-separated file are escaped.
pub(super) fn apply_delimiter(input: InputFile, delimiter: &Delimiter) -> Result<InputFile> {
    if let Delimiter::Byte(byte) = *delimiter
        && !(byte == TAB && has_bare_quotes(&input)?)
    {
        return Ok(input.with_format(Format::Delimited(byte)));
    }
    let copy = rewrite_lines(&input, |line, output| {
        for (index, cell) in delimiter.split_line(line).enumerate() {
            output.extend((index > 0).then_some(TAB));
            if cell.is_quoted { output.extend_from_slice(cell.text) } else { append_cell(output, cell.text) }
        }
        Ok(())
    })?;
    Ok(copy.with_format(Format::Delimited(TAB)))
}

/// Returns whether the tab-separated `input` has a quote that does not follow the CSV quoting rules, or two quotes that
/// would merge complete rows.
fn has_bare_quotes(input: &InputFile) -> Result<bool> {
    if !contains_byte(input, QUOTE)? {
        return Ok(false);
    }
    let read_limit = Cell::new(0);
    let mut reader =
        Format::Delimited(TAB).create_reader(input.read_range(0, &read_limit), TemporaryCopy::BUFFER_BYTES);
    loop {
        // A cell that the limit truncates has no closing quote.
        read_limit.set(reader.position() + 2 * MAX_ROW_BYTES);
        let Some(record) = reader.read_byte_record().map_err(|cause| input.make_io_error(cause))? else {
            return Ok(false);
        };
        let text = record.as_slice();
        if memchr(QUOTE, text).is_some() {
            let is_complete_row = |line: &[u8]| memchr_iter(TAB, line).count() + 1 == record.len();
            let merges_rows =
                record.len() > 1 && text.contains(&b'\n') && text.split(|&byte| byte == b'\n').all(is_complete_row);
            if merges_rows || record.iter().any(|cell| unquote_cell(cell, TAB).is_err()) {
                return Ok(true);
            }
        }
    }
}
