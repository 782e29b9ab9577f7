//! Converts JSON Lines, one object on each line, to tab-separated text with a column for each key.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use embersync::{Error, Result, ensure, error};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::lines::{LineReader, MAX_FIRST_LINES};
use super::tsv::{TAB, append_list_element, append_row};
use crate::data::cells::quote_cell;
use crate::data::input_file::{InputFile, TemporaryCopy};

/// Objects whose keys are data, such as ids, would otherwise add columns without a bound.
const MAX_COLUMNS: usize = 10_000;
const MAX_DEPTH: usize = 32;

/// Returns whether `lines`, the first lines of `input`, are JSON Lines. Any other JSON document is an error.
pub(super) fn detect_json_lines(input: &InputFile, lines: &[Vec<u8>]) -> Result<bool> {
    let Some(first_line) = lines.first().map(|line| line.trim_ascii()) else { return Ok(false) };
    let Some((&opening_byte, rest)) = first_line.split_first() else { return Ok(false) };
    match (opening_byte, rest.trim_ascii_start().first()) {
        (b'{' | b'[', None) | (b'[', Some(b'{')) if !first_line.contains(&TAB) => Err(error!(
            Invalid,
            "{} is a JSON document; save it as JSON Lines, with one object on each line",
            input.name()
        )),
        // An object can also be the first cell of a tab-separated row.
        (b'{', Some(b'"' | b'}')) => Ok(first_line.ends_with(b"}") || !first_line.contains(&TAB)),
        // After a comment or a title, the objects would otherwise be split at their commas.
        _ => Ok(lines.iter().filter(|line| is_object(line)).count() * 2 > lines.len()),
    }
}

fn is_object(line: &[u8]) -> bool {
    serde_json::from_slice::<Members<'_>>(line).is_ok_and(|Members(members)| !members.is_empty())
}

/// Converts `input`. The columns are all keys of the file, in order of first occurrence.
pub(super) fn convert_lines(input: &InputFile) -> Result<InputFile> {
    let mut row = FlatRow::default();
    row.parse_lines(input, MAX_FIRST_LINES, |_| Ok(()))?;
    // The second iteration runs only if a key first occurs after the lines above.
    loop {
        let (mut copy, mut buffer, column_count) = (TemporaryCopy::new(input.name())?, Vec::new(), row.columns.len());
        append_row(&mut buffer, row.columns.iter().map(|column| &column.name));
        row.parse_lines(input, usize::MAX, |columns| {
            if columns.len() == column_count {
                append_row(&mut buffer, columns.iter().map(|column| &column.cell));
            }
            if buffer.len() >= TemporaryCopy::BUFFER_BYTES { copy.drain_buffer(&mut buffer) } else { Ok(()) }
        })?;
        if row.columns.len() == column_count {
            copy.drain_buffer(&mut buffer)?;
            return Ok(copy.finish()?.with_columns(row.columns.iter().map(|column| column.is_list).collect()));
        }
    }
}

struct Column {
    /// The keys from the outermost object to the value, separated by points.
    name: String,
    /// Whether any row had a value inside an array.
    is_list: bool,
    /// The text of the current row.
    cell: Vec<u8>,
}

/// The cells of one object, in the columns of all objects so far.
#[derive(Default)]
struct FlatRow {
    columns: Vec<Column>,
    column_indexes: HashMap<String, usize>,
    /// The name of the value that is being added.
    path: String,
    /// The likely index of the next value's column, which saves a hash lookup.
    next_index: usize,
}

impl FlatRow {
    /// Calls `consume` with the columns after each of the first `max_rows` non-blank lines of `input`.
    fn parse_lines(
        &mut self,
        input: &InputFile,
        max_rows: usize,
        mut consume: impl FnMut(&[Column]) -> Result<()>,
    ) -> Result<()> {
        let (mut reader, mut row_count) = (LineReader::new(input), 0);
        while row_count < max_rows
            && let Some((offset, line)) = reader.read_line()?
        {
            if !line.trim_ascii().is_empty() {
                self.parse_line(line).map_err(|cause| input.make_line_error(offset, cause))?;
                consume(&self.columns)?;
                row_count += 1;
            }
        }
        Ok(())
    }

    fn parse_line(&mut self, line: &[u8]) -> Result<()> {
        self.columns.iter_mut().for_each(|column| column.cell.clear());
        self.next_index = 0;
        self.add_members(serde_json::from_slice(line).map_err(convert_json_error)?, 0, false)
    }

    fn add_members(&mut self, Members(members): Members<'_>, depth: usize, is_in_list: bool) -> Result<()> {
        let path_len = self.path.len();
        for (key, value) in members {
            self.path.extend((depth > 0).then_some('.'));
            self.path.push_str(&parse_string(key.get())?);
            self.add_value(value.get(), depth + 1, is_in_list)?;
            self.path.truncate(path_len);
        }
        Ok(())
    }

    /// Adds the value whose JSON text is `json`. A number keeps its text, so that no digit of a long id is lost.
    fn add_value(&mut self, json: &str, depth: usize, is_in_list: bool) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, Invalid, "{} is nested more than {MAX_DEPTH} levels deep", quote_cell(&self.path));
        match json.as_bytes() {
            [b'{', ..] => self.add_members(serde_json::from_str(json).map_err(convert_json_error)?, depth, is_in_list),
            [b'[', ..] => match &serde_json::from_str::<Vec<&RawValue>>(json).map_err(convert_json_error)?[..] {
                [] => self.add_text("", true),
                elements => elements.iter().try_for_each(|element| self.add_value(element.get(), depth + 1, true)),
            },
            [b'"', ..] => self.add_text(&parse_string(json)?, is_in_list),
            b"null" => self.add_text("", is_in_list),
            _ => self.add_text(json, is_in_list),
        }
    }

    fn add_text(&mut self, text: &str, is_in_list: bool) -> Result<()> {
        let index = self.find_or_add_column()?;
        let column = &mut self.columns[index];
        self.next_index = index + 1;
        column.is_list |= is_in_list;
        if is_in_list {
            append_list_element(&mut column.cell, 0, text.as_bytes());
        } else {
            ensure!(column.cell.is_empty(), Invalid, "the key {} occurs twice", quote_cell(&column.name));
            column.cell.extend_from_slice(text.as_bytes());
        }
        Ok(())
    }

    /// Returns the index of the column named `self.path`.
    fn find_or_add_column(&mut self) -> Result<usize> {
        if self.columns.get(self.next_index).is_some_and(|column| column.name == self.path) {
            return Ok(self.next_index);
        }
        if let Some(&index) = self.column_indexes.get(&self.path) {
            return Ok(index);
        }
        let index = self.columns.len();
        ensure!(index < MAX_COLUMNS, Full, "the file has more than {MAX_COLUMNS} keys, at {}", quote_cell(&self.path));
        self.column_indexes.insert(self.path.clone(), index);
        self.columns.push(Column { name: self.path.clone(), is_list: false, cell: Vec::new() });
        Ok(index)
    }
}

/// The keys and values of an object, in order and unparsed.
struct Members<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// Parses the string literal `json`. It allocates only if there is an escape sequence.
fn parse_string(json: &str) -> Result<Cow<'_, str>> {
    if json.contains('\\') {
        serde_json::from_str(json).map(Cow::Owned).map_err(convert_json_error)
    } else {
        Ok(json.trim_matches('"').into())
    }
}

/// Omits the line number of `cause`, which is always 1.
fn convert_json_error(cause: serde_json::Error) -> Error {
    error!(Invalid, "invalid JSON: {}", cause.to_string().replace(" at line 1 column", " at column"))
}
