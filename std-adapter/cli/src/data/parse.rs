//! Parses one line into its label and ids.

use std::borrow::Cow;

use embersync::{Error, Result, ensure, error};
use memchr::{memchr, memchr_iter};
use simd_csv::ZeroCopyByteRecord;

use super::cells::{Format, QUOTE, for_each_cell, parse_number, quote_cell, split_tokens, unquote_cell};
use super::column_kind::{ColumnKind, split_list};
use super::feature_scales::encode_entry;
use super::id::FieldHasher;
use super::layout::{Layout, ResolvedField};
use super::number::{is_missing_value, parse_quantity};
use super::rows::Rows;
use super::sample::MAX_ROW_BYTES;
use super::schema::{Field, Schema, SchemaVersion};

// Error messages that the training and prediction readers share.
pub(super) const REPEATED_HEADER: &str = "the header is repeated; pass concatenated files separately";
pub(super) const TOO_MANY_BLANK_LINES: &str = "too many consecutive blank lines before this line";

/// Returns an error if `line` is longer than [`MAX_ROW_BYTES`].
#[inline]
pub(super) fn check_row_length(line: &[u8]) -> Result<()> {
    let limit = MAX_ROW_BYTES >> 20;
    ensure!(
        line.len() as u64 <= MAX_ROW_BYTES,
        Full,
        "the row is longer than {limit} MiB; check for an unclosed quote"
    );
    Ok(())
}

impl Layout {
    /// Checks the cell count of `line` and returns its label cell. Only a line with quotes needs the CSV parser.
    #[inline]
    pub(super) fn extract_label<'a>(&self, line: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        let Format::Delimited(delimiter) = self.format else {
            return Ok(split_tokens(line).next().unwrap_or_default().into());
        };
        if memchr(QUOTE, line).is_some() {
            let (mut cell_count, mut label) = (0, Vec::new());
            for_each_cell(line, delimiter, |cell| {
                if cell_count == self.label_column {
                    label = cell.to_vec();
                }
                cell_count += 1;
            })?;
            return self.check_cell_count(cell_count).map(|()| label.into());
        }
        self.check_cell_count(memchr_iter(delimiter, line).count() + 1)?;
        Ok(line.split(|&byte| byte == delimiter).nth(self.label_column).unwrap_or_default().trim_ascii().into())
    }

    /// Returns the unquoted cell of `record` in `column`. The only cell of a sparse line is its label.
    #[inline]
    pub(super) fn get_cell<'a>(&self, record: &'a ZeroCopyByteRecord<'_>, column: usize) -> Result<Cow<'a, [u8]>> {
        let Format::Delimited(delimiter) = self.format else {
            return Ok(split_tokens(record.as_slice()).next().unwrap_or_default().into());
        };
        let cell = record.get(column).unwrap_or_default();
        if cell.contains(&QUOTE) { unquote_cell(cell, delimiter) } else { Ok(cell.trim_ascii().into()) }
    }

    /// Parses `record` and appends it to `rows`. The label is optional unless `REQUIRES_LABEL` is set.
    #[inline]
    pub(super) fn parse_record<const REQUIRES_LABEL: bool>(
        &self,
        schema: &Schema,
        record: &ZeroCopyByteRecord<'_>,
        rows: &mut Rows,
    ) -> Result<()> {
        let line = record.as_slice();
        let Format::Delimited(delimiter) = self.format else {
            return self.parse_sparse_line::<REQUIRES_LABEL>(schema, line, rows);
        };
        self.check_cell_count(record.len())?;
        let get_raw_cell = |column| record.get(column).unwrap_or_default();
        if memchr(QUOTE, line).is_none() {
            self.parse_cells::<REQUIRES_LABEL, _>(schema, |column| Ok(get_raw_cell(column).trim_ascii()), rows)
        } else {
            self.parse_cells::<REQUIRES_LABEL, _>(schema, |column| unquote_cell(get_raw_cell(column), delimiter), rows)
        }
    }

    #[inline]
    fn check_cell_count(&self, count: usize) -> Result<()> {
        ensure!(count == self.column_count, Invalid, "expected {} cells and found {count}", self.column_count);
        Ok(())
    }

    #[inline]
    fn parse_cells<const REQUIRES_LABEL: bool, C: AsRef<[u8]>>(
        &self,
        schema: &Schema,
        get_cell: impl Fn(usize) -> Result<C>,
        rows: &mut Rows,
    ) -> Result<()> {
        let fields = self.fields.iter().zip(&schema.fields);
        if schema.has_weighted_ids {
            for (field_index, (resolved, field)) in (0..).zip(fields) {
                encode_cell((resolved, field), schema, get_cell(resolved.column)?.as_ref(), |id, value| {
                    rows.ids.push(id);
                    rows.values.push(value);
                    rows.fields.push(field_index);
                })?;
            }
        } else {
            let start = rows.ids.len();
            rows.ids.resize(start + self.fields.len(), 0);
            for ((resolved, field), id) in fields.zip(&mut rows.ids[start..]) {
                let cell = get_cell(resolved.column)?;
                *id = match field.numeric {
                    false => schema.hash_token(resolved.hasher, cell.as_ref()),
                    true => resolved.hasher.hash_number(parse_bucketed_cell(cell.as_ref(), resolved.column)?),
                };
            }
        }
        rows.end_row(if REQUIRES_LABEL { schema.parse_label(get_cell(self.label_column)?.as_ref())? } else { 0.0 });
        Ok(())
    }

    fn parse_sparse_line<const REQUIRES_LABEL: bool>(
        &self,
        schema: &Schema,
        line: &[u8],
        rows: &mut Rows,
    ) -> Result<()> {
        let mut tokens = split_tokens(line).peekable();
        let label = match tokens.next_if(|token| REQUIRES_LABEL || !token.contains(&b':')) {
            Some(cell) if REQUIRES_LABEL || !is_missing_value(cell) => schema.parse_label(cell)?,
            _ => 0.0,
        };
        self.for_each_entry(schema, tokens, |field, id, value| {
            let mut emit = |id, value| {
                rows.ids.push(id);
                rows.values.push(value);
                rows.fields.extend((self.format == Format::Libffm).then_some(field));
            };
            match schema.version {
                SchemaVersion::V1 => emit(id, value / schema.value_scale),
                SchemaVersion::V2 => encode_entry((&schema.feature_scales, schema.value_scale), (id, value), emit),
            }
        })?;
        rows.end_row(label);
        Ok(())
    }

    /// Calls `visit` with the field, the id and the unscaled value of each non-zero entry in `tokens`.
    #[inline]
    pub(super) fn for_each_entry<'a>(
        &self,
        schema: &Schema,
        tokens: impl Iterator<Item = &'a [u8]>,
        mut visit: impl FnMut(u32, u64, f32),
    ) -> Result<()> {
        let has_fields = self.format == Format::Libffm;
        for token in tokens.filter(|token| !token.starts_with(b"qid:")) {
            let (field, index, value) = parse_entry(token, has_fields).ok_or_else(|| {
                let syntax = if has_fields { "field:index:value" } else { "index:value" };
                error!(Invalid, "{} is not of the form {syntax}, with a finite number as its value", quote_cell(token))
            })?;
            if value != 0.0 {
                visit(field, schema.hash_token(FieldHasher::new(field), index), value);
            }
        }
        Ok(())
    }
}

/// Calls `emit` with each id of `cell` and its value. There is at least one, and the cell's own token comes first.
#[inline]
fn encode_cell(
    (resolved, field): (&ResolvedField, &Field),
    schema: &Schema,
    cell: &[u8],
    mut emit: impl FnMut(u64, f32),
) -> Result<()> {
    let hash_token = |token| schema.hash_token(resolved.hasher, token);
    match field.kind {
        ColumnKind::Categorical => emit(hash_token(cell), 1.0),
        ColumnKind::Numeric(ref encoder) => match parse_quantity(cell) {
            Some(number) => {
                if encoder.token_value > 0.0 {
                    emit(hash_token(cell), encoder.token_value);
                }
                encoder.encode_number(number, resolved.hasher, emit);
            }
            None if is_missing_value(cell) => emit(hash_token(b""), 1.0),
            None if field.numeric => return Err(make_number_error(cell, resolved.column)),
            None => emit(hash_token(cell), 1.0),
        },
        ColumnKind::MultiValued { separator, has_token } => {
            if has_token && cell.contains(&separator) {
                emit(hash_token(cell), 1.0);
            }
            let mut elements = split_list(cell, separator);
            emit(hash_token(elements.next().unwrap_or_default()), 1.0);
            elements.for_each(|element| emit(hash_token(element), 1.0));
        }
    }
    Ok(())
}

/// Parses `token` as `field:index:value` if `has_field` is set, otherwise as `index:value` with field 0.
#[inline]
fn parse_entry(token: &[u8], has_field: bool) -> Option<(u32, &[u8], f32)> {
    let mut parts = token.split(|&byte| byte == b':');
    let field = if has_field { str::from_utf8(parts.next()?).ok()?.parse().ok()? } else { 0 };
    let (index, value) = (parts.next()?, parse_number(parts.next()?)?);
    (!index.is_empty() && parts.next().is_none()).then_some((field, index, value))
}

/// Parses a `cell` of a version-1 `--numeric` column with index `column`. Returns `None` for a missing value.
fn parse_bucketed_cell(cell: &[u8], column: usize) -> Result<Option<f32>> {
    let value = parse_number(cell);
    if value.is_some() || is_missing_value(cell) { Ok(value) } else { Err(make_number_error(cell, column)) }
}

#[cold]
fn make_number_error(cell: &[u8], column: usize) -> Error {
    error!(Invalid, "column {} is --numeric, and {} is not a finite number like -1234.5", column + 1, quote_cell(cell))
}
