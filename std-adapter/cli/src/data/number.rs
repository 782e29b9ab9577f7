//! Parses the cells of numeric columns, and recognizes missing values.

/// The case-insensitive markers of a missing value.
const MISSING_VALUES: [&str; 9] = ["", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n"];
/// An integer of up to this many digits is exact as an `f64`.
pub(super) const MAX_EXACT_DIGITS: usize = 15;

/// Returns whether `cell` is empty or a marker like `NA`.
#[inline]
pub(super) fn is_missing_value(cell: &[u8]) -> bool {
    !cell.first().is_some_and(u8::is_ascii_digit)
        && MISSING_VALUES.iter().any(|marker| cell.eq_ignore_ascii_case(marker.as_bytes()))
}

/// Parses `cell` as a number in the range of `f32`, with the precision of `f64`. It also accepts the display formats of
/// spreadsheets, such as `$1,200.50` and `12%`.
#[inline]
pub(super) fn parse_quantity(cell: &[u8]) -> Option<f64> {
    if cell.len() <= MAX_EXACT_DIGITS && cell.iter().all(u8::is_ascii_digit) {
        let value = cell.iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0'));
        return (!cell.is_empty()).then_some(value as f64);
    }
    let text = str::from_utf8(cell).ok()?;
    text.parse().ok().or_else(|| parse_display_format(text)).filter(|value: &f64| value.abs() <= f32::MAX.into())
}

/// Parses a number with a currency sign, a percent sign or commas between groups of three digits.
fn parse_display_format(text: &str) -> Option<f64> {
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |text| (-1.0, text));
    let (divisor, text) = text.strip_suffix('%').map_or((1.0, text), |text| (100.0, text));
    let text = text.trim_matches(['$', '€', '£', '¥', ' ']);
    let integer_part = text.split('.').next()?;
    let mut groups = integer_part.split(',');
    let is_grouped = (1..=3).contains(&groups.next()?.len()) && groups.all(|group| group.len() == 3);
    let value: f64 = match integer_part.contains(',') {
        true if is_grouped => text.replace(',', "").parse().ok()?,
        _ => text.parse().ok()?,
    };
    Some(sign * value / divisor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_include_display_formats_and_exclude_other_text() {
        for (cell, expected) in [
            ("1706775456", 1_706_775_456.0),
            ("-2.5e3", -2500.0),
            ("$1,200.50", 1200.5),
            ("-$3", -3.0),
            ("4.5 €", 4.5),
            ("12.5%", 0.125),
        ] {
            assert_eq!(parse_quantity(cell.as_bytes()), Some(expected), "{cell}");
        }
        for cell in ["", "NaN", "inf", "1e39", "1,25", "1234,567", "1 200", "$", "a1"] {
            assert_eq!(parse_quantity(cell.as_bytes()), None, "{cell}");
        }
    }
}
