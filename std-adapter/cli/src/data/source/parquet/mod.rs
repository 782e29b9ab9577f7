//! Converts Parquet files to tab-separated text.
//!
//! Each of several threads decodes some of the columns to text, one batch of rows at a time, and the calling thread
//! joins the cells into rows. Memory holds one page and one dictionary of each column, never a whole row group.

mod column;
mod directory;
mod part;
mod values;

use std::num::NonZero;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use embersync::{Result, ensure, error};

use self::column::CellBatch;
use self::part::{Column, Part};
use super::tsv::{TAB, append_row, end_row};
use crate::data::columns::format_names;
use crate::data::input_file::{InputFile, TemporaryCopy};

/// More decoders would only wait for the thread that writes the rows.
const MAX_DECODER_THREADS: usize = 8;
const CHANNEL_DEPTH: usize = 2;

/// Converts the Parquet file `input`.
pub(super) fn convert_file(input: InputFile) -> Result<InputFile> {
    let name = input.name().to_owned();
    convert_parts(&name, [Part::open(input, Vec::new())].into_iter())
}

/// Converts the Parquet files under `directory` to one input.
pub(super) fn convert_directory(directory: &Path) -> Result<InputFile> {
    let files = directory::list_parts(directory)?.into_iter();
    let parts = files.map(|file| Part::open(InputFile::open_seekable(&file.path)?, file.partition_values));
    convert_parts(&directory.display().to_string(), parts)
}

fn convert_parts(name: &str, parts: impl Iterator<Item = Result<Part>>) -> Result<InputFile> {
    let (mut copy, mut first_columns) = (TemporaryCopy::new(name)?, None);
    for part in parts {
        let mut part = part?;
        let part_names = Vec::from_iter(part.columns.iter().map(|column| column.name.clone()));
        if first_columns.is_none() {
            let mut header = Vec::new();
            append_row(&mut header, &part_names);
            copy.drain_buffer(&mut header)?;
        }
        let (names, list_flags) =
            first_columns.get_or_insert_with(|| (part_names.clone(), vec![false; part_names.len()]));
        if *names != part_names {
            part.columns.sort_by_cached_key(|column| names.iter().position(|name| *name == column.name));
        }
        ensure!(
            part.columns.iter().map(|column| &column.name).eq(names.iter()),
            Invalid,
            "{} has the columns {}, and the first file has {}",
            part.name,
            format_names(&part_names),
            format_names(names)
        );
        list_flags.iter_mut().zip(&part.columns).for_each(|(is_list, column)| *is_list |= column.is_list);
        append_part(&part, &mut copy)?;
    }
    let (_, list_flags) =
        first_columns.ok_or_else(|| error!(Invalid, "{name} is a directory without Parquet files"))?;
    Ok(copy.finish()?.with_columns(list_flags))
}

/// Appends the rows of `part` to `copy`.
fn append_part(part: &Part, copy: &mut TemporaryCopy<'_>) -> Result<()> {
    let core_count = thread::available_parallelism().map_or(1, NonZero::get);
    let thread_count = core_count.min(MAX_DECODER_THREADS).min(part.columns.len());
    thread::scope(|scope| {
        let (mut decoders, mut receivers) = (Vec::new(), Vec::new());
        // Columns are assigned round-robin, because adjacent columns tend to cost the same.
        for thread_index in 0..thread_count {
            let (sender, receiver) = sync_channel(CHANNEL_DEPTH);
            let columns = Vec::from_iter(part.columns.iter().skip(thread_index).step_by(thread_count));
            let decoder = thread::Builder::new().spawn_scoped(scope, move || decode_columns(part, &columns, &sender));
            decoders.push(decoder.map_err(|cause| error!(Io, "cannot start a Parquet decoder thread: {cause}"))?);
            receivers.push(receiver);
        }
        let write_result = write_rows(receivers, part.columns.len(), copy);
        let results = Vec::from_iter(decoders.into_iter().map(|decoder| {
            decoder.join().unwrap_or_else(|_| Err(error!(Corrupt, "{}: invalid Parquet data", part.name)))
        }));
        results.into_iter().try_for_each(|result| result).and(write_result)
    })
}

/// Sends the cells of `columns` for each batch of rows of `part`, until the receiver is dropped.
fn decode_columns(part: &Part, columns: &[&Column], sender: &SyncSender<Vec<CellBatch>>) -> Result<()> {
    for row_group in part.iter_row_groups() {
        let decoders = columns.iter().map(|column| part.create_decoder(row_group.index, column));
        let mut decoders = decoders.collect::<Result<Vec<_>>>()?;
        for first_row in (0..row_group.row_count).step_by(row_group.rows_per_batch) {
            let row_count = row_group.rows_per_batch.min(row_group.row_count - first_row);
            let batches = decoders.iter_mut().zip(columns).map(|(decoder, column)| {
                decoder.decode_cells(row_count).map_err(|cause| part.make_column_error(column, cause))
            });
            if sender.send(batches.collect::<Result<_>>()?).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Joins the cells from `receivers` into rows, until a decoder ends.
fn write_rows(
    receivers: Vec<Receiver<Vec<CellBatch>>>,
    column_count: usize,
    copy: &mut TemporaryCopy<'_>,
) -> Result<()> {
    let mut buffer = Vec::new();
    while let Ok(messages) = receivers.iter().map(Receiver::recv).collect::<Result<Vec<_>, _>>() {
        let get_batch = |column: usize| &messages[column % messages.len()][column / messages.len()];
        let batches = Vec::from_iter((0..column_count).map(get_batch));
        for row in 0..batches[0].row_count() {
            let row_start = buffer.len();
            for batch in &batches {
                batch.append_cell(row, &mut buffer);
                buffer.push(TAB);
            }
            buffer.pop();
            end_row(&mut buffer, row_start);
            if buffer.len() >= TemporaryCopy::BUFFER_BYTES {
                copy.drain_buffer(&mut buffer)?;
            }
        }
    }
    copy.drain_buffer(&mut buffer)
}
