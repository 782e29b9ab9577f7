//! Converts Vowpal Wabbit lines to LIBSVM lines whose indexes are `namespace^feature`.
//!
//! A line is `[label [importance]] [tag]|namespace[:scale] feature[:value] ... |namespace ...`.

use embersync::{Result, ensure, error};

use super::lines::rewrite_lines;
use crate::data::cells::{Format, parse_number, quote_cell};
use crate::data::input_file::InputFile;

/// Returns whether most of `lines` have the syntax of Vowpal Wabbit rather than of cells separated by `|`.
pub(super) fn is_vowpal_wabbit(lines: &[Vec<u8>]) -> bool {
    let is_example = |line: &&Vec<u8>| {
        let mut sections = line.split(|&byte| byte == b'|');
        let head = sections.next().unwrap_or_default();
        let (mut tokens, is_separated) = (split_words(head), head.is_empty() || head.ends_with(b" "));
        let has_valid_head = match tokens.next() {
            None => is_separated,
            Some([b'\'', ..]) => true,
            Some(label) => parse_number(label).is_some() && (is_separated || tokens.next().is_some()),
        };
        // In `1 | a | b` every cell would be in the default namespace, and in `1 |a |b` no cell would have a feature.
        let is_anonymous = |section: &&[u8]| section.first().is_none_or(u8::is_ascii_whitespace);
        let has_features = |section: &[u8]| split_words(section).count() > usize::from(!is_anonymous(&section));
        has_valid_head
            && !head.iter().any(|byte| b",;\t".contains(byte))
            && sections.clone().filter(is_anonymous).count() <= 1
            && sections.clone().filter(|section| has_features(section)).count() * 2 > sections.count()
    };
    // A header like `label | text` identifies a delimited file, even if its rows are valid examples.
    let starts_with_header =
        lines.first().is_some_and(|line| line[0].is_ascii_alphabetic() && line.contains(&b'|') && !is_example(&line));
    !starts_with_header && lines.iter().filter(is_example).count() * 2 > lines.len()
}

/// Converts each line of `input`. An importance other than 1 is an error unless `ignores_importance` is set.
pub(super) fn convert_lines(input: &InputFile, ignores_importance: bool) -> Result<InputFile> {
    let copy = rewrite_lines(input, |line, output| {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        ensure!(
            line.contains(&b'|'),
            Invalid,
            "a Vowpal Wabbit line needs a `|`; if this is delimited text, pass --delimiter"
        );
        let mut sections = line.split(|&byte| byte == b'|');
        output.extend_from_slice(parse_head(sections.next().unwrap_or_default(), ignores_importance)?);
        sections.try_for_each(|section| append_namespace(section, output))
    })?;
    Ok(copy.with_format(Format::Libsvm))
}

/// Returns the label in `head`, the text before the first `|`, or `?` if it has none.
fn parse_head(head: &[u8], ignores_importance: bool) -> Result<&[u8]> {
    let mut tokens = split_words(head);
    // The tag is the last token if it starts with an apostrophe or is adjacent to the `|`.
    let touches_bar = head.last().is_some_and(|byte| !byte.is_ascii_whitespace());
    if touches_bar || tokens.clone().next_back().is_some_and(|token| token[0] == b'\'') {
        tokens.next_back();
    }
    let label = tokens.next().unwrap_or(b"?");
    ensure!(label[0] != b'#', Invalid, "the label {} is not a number", quote_cell(label));
    let mut weights = tokens.zip([1.0, 0.0]).filter(|&(token, default)| parse_number(token) != Some(default));
    match weights.next() {
        Some((token, _)) if !ignores_importance => Err(error!(
            Invalid,
            "{} follows the label; importance weights other than 1 and initial predictions are not supported",
            quote_cell(token)
        )),
        _ => Ok(label),
    }
}

/// Appends an entry for each feature of `section`, the text after one `|`.
fn append_namespace(section: &[u8], output: &mut Vec<u8>) -> Result<()> {
    let name_len = section.iter().position(u8::is_ascii_whitespace).unwrap_or(section.len());
    let (namespace, scale) = split_value(&section[..name_len]);
    let scale = scale.map_or(Ok(1.0), |scale| parse_value(scale, &section[..name_len]))?;
    let mut formatter = zmij::Buffer::new();
    for token in split_words(&section[name_len..]) {
        let (feature, value) = split_value(token);
        output.push(b' ');
        // A leading `#` would start a comment in a LIBSVM line.
        output.extend(namespace.starts_with(b"#").then_some(b'^'));
        output.extend_from_slice(namespace);
        output.push(b'^');
        output.extend_from_slice(feature);
        let value = match value {
            None => scale,
            Some(text) if str::from_utf8(text).is_ok_and(|text| text.parse::<f32>().is_ok()) => {
                scale * parse_value(text, token)?
            }
            // A value that is not a number is a category of its feature.
            Some(text) => {
                output.push(b'^');
                output.extend(text.iter().map(|&byte| if byte == b':' { b'^' } else { byte }));
                scale
            }
        };
        output.push(b':');
        output.extend_from_slice(if value == 1.0 { b"1" } else { formatter.format(value).as_bytes() });
    }
    Ok(())
}

fn split_words(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// Splits `token` at its first colon into a name and a value.
fn split_value(token: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut parts = token.splitn(2, |&byte| byte == b':');
    (parts.next().unwrap_or_default(), parts.next())
}

fn parse_value(text: &[u8], token: &[u8]) -> Result<f32> {
    parse_number(text).ok_or_else(|| error!(Invalid, "the value of {} is not a finite number", quote_cell(token)))
}
