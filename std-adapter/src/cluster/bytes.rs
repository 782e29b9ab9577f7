//! Parsing of byte counts with a unit suffix.

use crate::{Result, error};

/// Parses `text`, such as `4096`, `512M` or `1.5GiB`, as a byte count. K, M, G and T are powers of 1024.
///
/// # Errors
///
/// Fails with `Invalid` if `text` is not a non-negative number with an optional unit.
pub fn parse_bytes(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let power =
        ["", "k", "m", "g", "t"].iter().position(|&prefix| matches!(unit.strip_prefix(prefix), Some("" | "b" | "ib")));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number @ 0.0..), Some(power)) => Ok((number * 1024f64.powi(power as i32)) as usize),
        _ => Err(error!(Invalid, "{text:?} is not a byte count such as 512M or 16G")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_parsed_and_invalid_text_is_rejected() {
        let actual = ["4096", "2k", "512 MB", "1.5GiB", "", "-1", "3x", "inf"].map(|text| parse_bytes(text).ok());
        assert_eq!(actual, [Some(4096), Some(2048), Some(512 << 20), Some(3 << 29), None, None, None, None]);
    }
}
