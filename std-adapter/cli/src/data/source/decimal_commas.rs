//! Converts the decimal commas of a delimited file to points.

use std::collections::BTreeSet;

use embersync::Result;

use super::delimiter::{Delimiter, RawCell};
use super::lines::{contains_byte, rewrite_lines};
use super::list_columns::ListColumns;
use crate::data::input_file::InputFile;
use crate::data::number::parse_quantity;

static SEMICOLON: Delimiter = Delimiter::Byte(b';');
/// Commas separate thousands if more than this many cells are like `1,200` for each one like `4,5`.
const MAX_AMBIGUOUS_RATIO: usize = 20;

/// Returns `input`, or a copy in which cells like `4,5` and `1.234,5` are `4.5` and `1234.5`. A column is unchanged
/// if it is in `list_columns`, or has a cell like `4,5,6` in `first_lines`. Unless `delimiter_byte` is a semicolon,
/// `first_lines` must show that the comma is the decimal mark.
pub(super) fn convert_to_points(
    input: InputFile,
    first_lines: &[Vec<u8>],
    delimiter_byte: u8,
    list_columns: &ListColumns,
) -> Result<InputFile> {
    let delimiter = Delimiter::Byte(delimiter_byte);
    let rows: Vec<Vec<RawCell<'_>>> = first_lines.iter().map(|line| delimiter.split_line(line).collect()).collect();
    let cells = rows.iter().flat_map(|row| row.iter().enumerate());
    let mut list_indexes = list_columns.resolve_indexes(&rows);
    list_indexes.extend(cells.filter(|(_, cell)| is_integer_list(cell)).map(|(index, _)| index));
    let needs_conversion =
        if delimiter == SEMICOLON { contains_byte(&input, b',')? } else { is_comma_decimal_mark(&rows, &list_indexes) };
    if !needs_conversion {
        return Ok(input);
    }
    rewrite_lines(&input, |line, output| {
        for (index, cell) in delimiter.split_line(line).enumerate() {
            output.extend((index > 0).then_some(delimiter_byte));
            if has_decimal_comma(&cell) && !list_indexes.contains(&index) {
                let ungrouped = cell.text.iter().filter(|&&byte| byte != b'.');
                output.extend(ungrouped.map(|&byte| if byte == b',' { b'.' } else { byte }));
            } else {
                output.extend_from_slice(cell.text);
            }
        }
        Ok(())
    })
}

/// Returns whether more cells of `rows` are like `4,5` than like `4.5`, outside the columns in `list_indexes`. A cell
/// like `1,200` is ambiguous, because its comma may separate thousands.
fn is_comma_decimal_mark(rows: &[Vec<RawCell<'_>>], list_indexes: &BTreeSet<usize>) -> bool {
    let (mut comma_count, mut ambiguous_count, mut point_count) = (0_usize, 0_usize, 0_usize);
    let cells = rows.iter().flat_map(|row| row.iter().enumerate());
    for (_, cell) in cells.filter(|(index, _)| !list_indexes.contains(index)) {
        let text = cell.strip_quotes();
        if !has_decimal_comma(cell) {
            point_count += usize::from(text.contains(&b'.') && parse_quantity(text).is_some());
        } else if parse_quantity(text).is_some() && !strip_sign(text).starts_with(b"0") {
            ambiguous_count += 1;
        } else {
            comma_count += 1;
        }
    }
    comma_count > point_count && comma_count * MAX_AMBIGUOUS_RATIO >= ambiguous_count
}

/// Returns whether every comma in the semicolon-separated `line` is a decimal mark.
pub(super) fn has_only_decimal_commas(line: &[u8]) -> bool {
    SEMICOLON.split_line(line).all(|cell| !cell.text.contains(&b',') || has_decimal_comma(&cell))
}

/// Returns whether `cell` is a number with a decimal comma, and optionally a sign, thousands points, an exponent, and
/// a trailing `%` or `€`.
fn has_decimal_comma(cell: &RawCell<'_>) -> bool {
    let text = cell.strip_quotes();
    let text = text.strip_suffix(b"%").or_else(|| text.strip_suffix("€".as_bytes())).unwrap_or(text).trim_ascii();
    let Some(comma_index) = text.iter().position(|&byte| byte == b',') else { return false };
    let is_digits = |text: &[u8]| !text.is_empty() && text.iter().all(u8::is_ascii_digit);
    let mut groups = strip_sign(&text[..comma_index]).split(|&byte| byte == b'.');
    let mut fraction_and_exponent = text[comma_index + 1..].splitn(2, |byte| b"eE".contains(byte));
    groups.next().is_some_and(is_digits)
        && groups.all(|group| group.len() == 3 && is_digits(group))
        && fraction_and_exponent.next().is_some_and(is_digits)
        && fraction_and_exponent.all(|exponent| is_digits(strip_sign(exponent)))
}

/// Returns whether `cell` has only digits and at least two commas.
fn is_integer_list(cell: &RawCell<'_>) -> bool {
    cell.text.iter().all(|byte| byte.is_ascii_digit() || b", \"".contains(byte))
        && cell.text.iter().filter(|&&byte| byte == b',').count() >= 2
}

fn strip_sign(text: &[u8]) -> &[u8] {
    if let [b'+' | b'-', rest @ ..] = text { rest } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_have_decimal_commas() {
        assert!(has_only_decimal_commas(b"4,5; -0,25 ;\"1.234,5\";1,5E-03;text;"));
        for cell in ["1,2,3", "1.5,2", ",5", "4,", "a,5", "4,5x", "1,5e", "\"Doe, John\""] {
            assert!(!has_only_decimal_commas(cell.as_bytes()), "{cell}");
        }
    }
}
