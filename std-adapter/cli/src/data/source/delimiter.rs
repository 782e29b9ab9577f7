//! Delimiters of any length, and a splitter of one physical line that tolerates unbalanced quotes.

use memchr::{memchr, memchr2, memmem};

use crate::data::cells::QUOTE;

/// The separator of the cells of a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Delimiter {
    Byte(u8),
    /// A sequence of two or more bytes, such as `::`.
    Text(String),
    /// Any run of spaces and tabs.
    Spaces,
}

/// A cell as it is written in its line.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct RawCell<'a> {
    pub(super) text: &'a [u8],
    /// Whether `text` is enclosed in quotes, with each inner quote doubled. Otherwise its quotes are literal.
    pub(super) is_quoted: bool,
}

impl RawCell<'_> {
    /// Returns `text` without its enclosing quotes and outer whitespace.
    pub(super) fn strip_quotes(&self) -> &[u8] {
        let text = self.text.trim_ascii();
        if self.is_quoted { text[1..text.len() - 1].trim_ascii() } else { text }
    }
}

impl Delimiter {
    /// Parses the value of `--delimiter`.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let escaped_byte = text.strip_prefix("\\x").and_then(|digits| u8::from_str_radix(digits, 16).ok());
        let bytes = escaped_byte.as_ref().map_or(text.as_bytes(), std::slice::from_ref);
        match bytes {
            b"tab" | b"\\t" => Ok(Self::Byte(b'\t')),
            b"space" | b" " => Ok(Self::Spaces),
            _ if bytes.is_empty() || bytes.iter().any(|byte| b"\"\r\n\0".contains(byte)) => {
                Err("expected non-empty text without quotes, line breaks or NUL, such as `;` or `::`")
            }
            &[byte] => Ok(Self::Byte(byte)),
            _ => Ok(Self::Text(text.to_owned())),
        }
    }

    /// Returns the start and the end of the first delimiter in `text`.
    #[inline]
    fn find_in(&self, text: &[u8]) -> Option<(usize, usize)> {
        match self {
            Self::Byte(byte) => memchr(*byte, text).map(|start| (start, start + 1)),
            Self::Text(needle) => memmem::find(text, needle.as_bytes()).map(|start| (start, start + needle.len())),
            Self::Spaces => {
                let start = memchr2(b' ', b'\t', text)?;
                Some((start, text.len() - text[start..].trim_ascii_start().len()))
            }
        }
    }

    /// Splits `line` into its cells. A quote is literal unless it opens a cell that is closed on the same line.
    pub(super) fn split_line<'a>(&'a self, line: &'a [u8]) -> impl Iterator<Item = RawCell<'a>> {
        let mut remainder = Some(if *self == Self::Spaces { line.trim_ascii() } else { line });
        std::iter::from_fn(move || {
            let text = remainder?;
            let find_cell_end = |start: usize| match self.find_in(&text[start..]) {
                Some((end, next_start)) => (start + end, Some(&text[start + next_start..])),
                None => (text.len(), None),
            };
            let quoted_cell = find_closing_quote(text).and_then(|quote_end| {
                let (end, rest) = find_cell_end(quote_end);
                text[quote_end..end].trim_ascii().is_empty().then_some((end, rest))
            });
            let is_quoted = quoted_cell.is_some();
            let (end, rest) = quoted_cell.unwrap_or_else(|| find_cell_end(0));
            remainder = rest;
            Some(RawCell { text: &text[..end], is_quoted })
        })
    }
}

/// If `text` starts with a quote after any spaces, returns the index after the first later quote that is not doubled.
#[inline]
fn find_closing_quote(text: &[u8]) -> Option<usize> {
    let mut end = text.iter().position(|&byte| byte != b' ').filter(|&start| text[start] == QUOTE)? + 1;
    loop {
        end += memchr(QUOTE, &text[end..])? + 1;
        if text.get(end) != Some(&QUOTE) {
            return Some(end);
        }
        end += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Splits `line`, and encloses the quoted cells in brackets.
    fn split_line(delimiter: &str, line: &str) -> Vec<String> {
        let format_cell = |cell: RawCell<'_>| {
            let text = String::from_utf8_lossy(cell.text);
            if cell.is_quoted { format!("[{text}]") } else { text.into_owned() }
        };
        Delimiter::parse(delimiter).unwrap().split_line(line.as_bytes()).map(format_cell).collect()
    }

    #[test]
    fn quotes_are_literal_unless_they_enclose_a_cell() {
        assert_eq!(split_line("tab", "5\" nail\t\"open\t\t"), ["5\" nail", "\"open", "", ""]);
        assert_eq!(
            split_line("::", r#""a::b"::"Weird Al" Y::"""x""" "#),
            [r#"["a::b"]"#, r#""Weird Al" Y"#, r#"["""x""" ]"#]
        );
        assert_eq!(split_line("space", "  1 \t \"a b\"  \"\" c "), ["1", "[\"a b\"]", "[\"\"]", "c"]);
        assert_eq!(split_line("\\x01", "a\x01\""), ["a", "\""]);
    }
}
