//! Line formats, and functions that split, unquote, parse and display cells.

use std::borrow::Cow;
use std::io::Read;

use embersync::{Result, ensure};
use simd_csv::{Splitter, SplitterBuilder, ZeroCopyReader, ZeroCopyReaderBuilder};

pub(super) const QUOTE: u8 = b'"';

/// The line format of a file. LIBSVM and libffm are the sparse formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// Cells separated by this delimiter.
    Delimited(u8),
    /// A label and `index:value` entries. libFM uses the same format.
    Libsvm,
    /// A label and `field:index:value` entries.
    Libffm,
}

impl Format {
    /// Returns the delimiter and the quote. The sparse formats have neither, and use bytes that are invalid in UTF-8.
    fn get_delimiter_and_quote(self) -> (u8, u8) {
        match self {
            Self::Delimited(delimiter) => (delimiter, QUOTE),
            Self::Libsvm | Self::Libffm => (0xfe, 0xff),
        }
    }

    /// Creates a splitter that finds the row boundaries in `input` without locating cells.
    pub(super) fn create_splitter<R: Read>(self, input: R, buffer_bytes: usize) -> Splitter<R> {
        let (delimiter, quote) = self.get_delimiter_and_quote();
        let mut builder = SplitterBuilder::with_capacity(buffer_bytes);
        builder.delimiter(delimiter).quote(quote).has_headers(false).from_reader(input)
    }

    /// Creates a reader that splits `input` into rows and cells. A line in a sparse format is one cell.
    pub(super) fn create_reader<R: Read>(self, input: R, buffer_bytes: usize) -> ZeroCopyReader<R> {
        let (delimiter, quote) = self.get_delimiter_and_quote();
        let mut builder = ZeroCopyReaderBuilder::with_capacity(buffer_bytes);
        builder.delimiter(delimiter).quote(quote).has_headers(false).flexible(true).from_reader(input)
    }

    /// Returns whether `line` has only whitespace, delimiters and quotes or, in a sparse format, only a comment.
    #[inline]
    pub(super) fn is_blank(self, line: &[u8]) -> bool {
        match self {
            Self::Delimited(delimiter) => {
                line.iter().all(|&byte| byte == delimiter || byte == QUOTE || byte.is_ascii_whitespace())
            }
            Self::Libsvm | Self::Libffm => split_tokens(line).next().is_none(),
        }
    }
}

/// Splits a `line` in a sparse format at whitespace, and stops at a `#` comment.
pub(super) fn split_tokens(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty()).take_while(|token| token[0] != b'#')
}

/// Strips whitespace and quotes from `cell`. An unbalanced quote is an error, because it may have merged several cells
/// or rows into `cell`.
pub(super) fn unquote_cell(cell: &[u8], delimiter: u8) -> Result<Cow<'_, [u8]>> {
    let cell = cell.trim_ascii();
    if let [QUOTE, inner @ .., QUOTE] = cell
        && !inner.contains(&QUOTE)
    {
        return Ok(inner.trim_ascii().into());
    }
    if let [QUOTE, inner @ .., QUOTE] = cell
        && inner.chunk_by(|a, b| a == b).all(|run| run[0] != QUOTE || run.len() % 2 == 0)
    {
        return Ok(simd_csv::unescape(inner.trim_ascii(), QUOTE));
    }
    let quote_count = cell.iter().filter(|&&byte| byte == QUOTE).count();
    ensure!(
        quote_count % 2 == 0 && !cell.contains(&delimiter) && !cell.contains(&b'\n'),
        Invalid,
        "unbalanced quote in {}; enclose the whole cell in quotes and double each quote inside it",
        quote_cell(cell)
    );
    Ok(cell.into())
}

/// Calls `visit` with each unquoted cell of `line`.
pub(super) fn for_each_cell(line: &[u8], delimiter: u8, mut visit: impl FnMut(&[u8])) -> Result<()> {
    match Format::Delimited(delimiter).create_reader(line, line.len() + 1).read_byte_record() {
        Ok(Some(record)) => record.iter().try_for_each(|cell| unquote_cell(cell, delimiter).map(|cell| visit(&cell))),
        _ => Ok(()),
    }
}

/// Returns the unquoted cells of `line`.
pub(super) fn split_cells(line: &[u8], delimiter: u8) -> Result<Vec<Vec<u8>>> {
    let mut cells = Vec::new();
    for_each_cell(line, delimiter, |cell| cells.push(cell.to_vec())).map(|()| cells)
}

/// Parses `cell` as a finite number.
#[inline]
pub(super) fn parse_number(cell: &[u8]) -> Option<f32> {
    match cell {
        [digit @ b'0'..=b'9'] => Some(f32::from(digit - b'0')),
        _ => str::from_utf8(cell).ok()?.parse().ok().filter(|value: &f32| value.is_finite()),
    }
}

/// Trims and lowercases a column name or a label for comparison.
pub(super) fn normalize_name(name: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(name.as_ref()).trim().to_lowercase()
}

/// Formats `cell` for a message: truncated, in backticks, and with control characters escaped.
pub(super) fn quote_cell(cell: impl AsRef<[u8]>) -> String {
    const MAX_CHARS: usize = 40;
    let text = String::from_utf8_lossy(cell.as_ref());
    let prefix: String = text
        .chars()
        .take(MAX_CHARS)
        .map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() })
        .collect();
    format!("`{prefix}{}`", if text.chars().nth(MAX_CHARS).is_some() { "…" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn split_cells_strips_quotes_and_whitespace() {
        let cells = split_cells(br#" a , "b,c" ,"say ""hi""",an "odd" one,"""#, b',').unwrap();
        assert_eq!(cells, [&b"a"[..], b"b,c", b"say \"hi\"", b"an \"odd\" one", b""]);
    }

    #[test]
    fn split_cells_rejects_unbalanced_quotes() {
        for line in ["1,5\" nail\n0,3\" nail", "1,\"open", "1,\"a\"b,\"c"] {
            assert!(split_cells(line.as_bytes(), b',').unwrap_err().message().contains("quote"), "{line}");
        }
    }
}
