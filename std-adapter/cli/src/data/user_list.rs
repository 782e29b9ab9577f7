//! The users file of `recommend`.

use std::cell::Cell;
use std::collections::HashSet;

use embersync::{Result, ensure};

use super::catalog::Catalog;
use super::cells::{Format, for_each_cell};
use super::column_names::Role;
use super::id::FieldHasher;
use super::input_file::InputFile;
use super::parse::{TOO_MANY_BLANK_LINES, check_row_length};
use super::sample::{MAX_ROW_BYTES, Sample};
use super::schema::Schema;

/// Returns the id and the name of each distinct user in `input`, in order of first occurrence.
///
/// The users are in the column that the header names. Without a header, they are in the training file's user column if
/// `input` has as many columns, and otherwise in the first.
pub(crate) fn read_user_list(input: &InputFile, schema: &Schema, catalog: &Catalog) -> Result<Vec<(u64, Vec<u8>)>> {
    let hash_user = |name: &[u8]| schema.hash_token(FieldHasher::new(0), name);
    let is_known_user = |name: &[u8]| catalog.users.find_index(hash_user(name)).is_some();
    // A file with one column has no delimiter, but its names may contain spaces or commas.
    let lines = Sample::read_delimited(input, b'\t')?;
    ensure!(!lines.lines.is_empty(), Invalid, "{} has no rows", input.name());
    let has_whole_names = lines.column_count == 1 && lines.lines.iter().any(|line| is_known_user(&line.cells[0]));
    let (delimiter, sample) = match Sample::detect_format(input) {
        Ok(sample @ Sample { format: Format::Delimited(delimiter), .. }) if !has_whole_names => (delimiter, sample),
        _ => (b'\t', lines),
    };

    let training_column = schema.fields.first().map_or(0, |field| field.column);
    let (first_cells, names) = (&sample.lines[0].cells, sample.lines[0].to_names());
    let training_name = schema.names.as_ref().and_then(|names| names.get(training_column));
    let named_column = names.iter().position(|name| Some(name) == training_name);
    let named_column = named_column.or_else(|| names.iter().position(|name| Role::User.match_name(name).is_some()));
    let named_column = named_column.filter(|&column| !is_known_user(&first_cells[column]));
    let user_column = named_column.unwrap_or(if sample.column_count == schema.width { training_column } else { 0 });

    let (format, read_limit) = (Format::Delimited(delimiter), Cell::new(2 * MAX_ROW_BYTES));
    let mut splitter = format.create_splitter(input.read_range(0, &read_limit), 1 << 16);
    let (mut users, mut listed_ids, mut is_header) =
        (Vec::new(), HashSet::new(), named_column.is_some() || input.has_declared_header());
    while let Some((offset, line)) =
        splitter.split_record_with_position().map_err(|cause| input.make_io_error(cause))?
    {
        read_limit.set(offset + line.len() as u64 + 2 * MAX_ROW_BYTES);
        if format.is_blank(line) || std::mem::take(&mut is_header) {
            continue;
        }
        let mut cell_count = 0;
        let add_user = |cell: &[u8]| {
            if cell_count == user_column && listed_ids.insert(hash_user(cell)) {
                users.push((hash_user(cell), cell.to_vec()));
            }
            cell_count += 1;
        };
        let result = check_row_length(line).and_then(|()| for_each_cell(line, delimiter, add_user));
        result.map_err(|cause| input.make_line_error(offset, cause))?;
        if cell_count != sample.column_count {
            return Err(
                input.make_line_error(offset, format!("expected {} cells and found {cell_count}", sample.column_count))
            );
        }
    }
    if splitter.position() < input.len() {
        return Err(input.make_line_error(read_limit.get(), TOO_MANY_BLANK_LINES));
    }
    Ok(users)
}
