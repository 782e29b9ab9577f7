//! Writes the tab-separated text that other formats are converted to.

use crate::data::cells::QUOTE;

pub(super) const TAB: u8 = b'\t';
/// Separates the elements of a list in a cell.
const LIST_SEPARATOR: u8 = b'|';
/// Replaces [`LIST_SEPARATOR`] inside an element, so that the element stays one token.
const ESCAPED_LIST_SEPARATOR: &[u8] = "\u{a6}".as_bytes();

/// Returns whether `text` has a byte that is only valid in a quoted cell.
#[inline]
pub(super) fn needs_quotes(text: &[u8]) -> bool {
    memchr::memchr3(TAB, b'\n', QUOTE, text).is_some()
}

/// Appends `cell` to `output`, in quotes if necessary.
#[inline]
pub(super) fn append_cell(output: &mut Vec<u8>, cell: &[u8]) {
    if !needs_quotes(cell) {
        return output.extend_from_slice(cell);
    }
    output.push(QUOTE);
    for &byte in cell {
        output.push(byte);
        output.extend((byte == QUOTE).then_some(QUOTE));
    }
    output.push(QUOTE);
}

/// Appends a line of `cells` to `output`.
pub(super) fn append_row(output: &mut Vec<u8>, cells: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let row_start = output.len();
    for (index, cell) in cells.into_iter().enumerate() {
        output.extend((index > 0).then_some(TAB));
        append_cell(output, cell.as_ref());
    }
    end_row(output, row_start);
}

/// Ends the row that occupies `output[row_start..]`. A single empty cell is quoted, as the parser skips an empty line.
#[inline]
pub(super) fn end_row(output: &mut Vec<u8>, row_start: usize) {
    if output.len() == row_start {
        output.extend([QUOTE; 2]);
    }
    output.push(b'\n');
}

/// Appends `element` to the list that occupies `output[list_start..]`. An empty element is omitted.
pub(super) fn append_list_element(output: &mut Vec<u8>, list_start: usize, element: &[u8]) {
    if !element.is_empty() && output.len() > list_start {
        output.push(LIST_SEPARATOR);
    }
    for (index, piece) in element.split(|&byte| byte == LIST_SEPARATOR).enumerate() {
        if index > 0 {
            output.extend_from_slice(ESCAPED_LIST_SEPARATOR);
        }
        output.extend_from_slice(piece);
    }
}
