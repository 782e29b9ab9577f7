//! The steps of saving and loading one table, independent of where the table is.

use embedded_io::{Read, Write};

use super::activities::BLOCK_LEN;
use super::header::TableHeader;
use super::stream::{StreamReader, StreamWriter, TransferBuffer};
use crate::Result;

/// A table whose stored form can be read and written in parts.
///
/// A save calls the `read_*` methods in the order below. A load calls the others in order, and
/// [`clear`](Self::clear) after an error. Counts and rows can be transferred in either order.
pub trait TableTransfer {
    /// A position in the table's rows. The default is the start.
    type Cursor: Default;

    /// The table's current header.
    fn read_header(&mut self) -> Result<TableHeader>;

    /// Fills `learning_rates` with those of the header's timeline, from index `skip`.
    fn read_learning_rates(&mut self, skip: usize, learning_rates: &mut [f32]) -> Result<()>;

    /// Fills the start of `buffer` with the written rows from `cursor`, in the layout of `header`. Returns their
    /// number, which is 0 at the end.
    fn read_rows(
        &mut self,
        header: &TableHeader,
        cursor: &mut Self::Cursor,
        buffer: &mut TransferBuffer<'_>,
    ) -> Result<usize>;

    /// Fills the start of `counts` with pairs of an id that has no row yet and its count, from a `cursor` of their own.
    /// Returns their number, which is 0 at the end. There are some only if the header [has counts](TableHeader::has_counts).
    fn read_counts(&mut self, cursor: &mut Self::Cursor, counts: &mut [[u64; 2]]) -> Result<usize>;

    /// Fails with `Mismatch` if the table cannot resume from `header`. A table without an optimizer gets the saved one.
    fn prepare_load(&mut self, header: &TableHeader) -> Result<()>;

    /// Sets the stored `learning_rates` from index `skip`. The first call, which is required even if there are none,
    /// removes all rows, and sets the step count and the lifecycle's state.
    fn write_learning_rates(&mut self, header: &TableHeader, skip: usize, learning_rates: &[f32]) -> Result<()>;

    /// Inserts the stored `rows` of `ids`. All learning rates must have been set.
    fn write_rows(&mut self, header: &TableHeader, ids: &[u64], rows: &[f32]) -> Result<()>;

    /// Inserts the stored `counts`, unless the table has no `min_count`.
    fn write_counts(&mut self, counts: &[[u64; 2]]) -> Result<()>;

    /// Sets the table's initial values and learning rate to those of `header`, even if the table names differ.
    fn finish_load(&mut self, header: &TableHeader) -> Result<()>;

    /// Removes all rows, and resets the step count to 0.
    fn clear(&mut self) -> Result<()>;
}

/// Writes `table` to `output` as a stream.
pub(crate) fn save_stream<T: TableTransfer>(
    table: &mut T,
    output: impl Write,
    buffer: &mut TransferBuffer<'_>,
) -> Result<()> {
    let header = table.read_header()?;
    buffer.count_rows(header.width())?;
    let (mut writer, rate_count) = (StreamWriter::new(output, &header)?, header.timeline.rates as usize);
    for skip in (0..rate_count).step_by(buffer.floats.len()) {
        let chunk_len = (rate_count - skip).min(buffer.floats.len());
        table.read_learning_rates(skip, &mut buffer.floats[..chunk_len])?;
        writer.write_learning_rates(&buffer.floats[..chunk_len])?;
    }
    if header.has_counts() {
        let (mut cursor, counts) = (T::Cursor::default(), &mut [[0; 2]; BLOCK_LEN]);
        loop {
            let id_count = table.read_counts(&mut cursor, counts)?;
            writer.write_counts(&counts[..id_count])?;
            if id_count == 0 {
                break;
            }
        }
    }
    let mut cursor = T::Cursor::default();
    while let row_count @ 1.. = table.read_rows(&header, &mut cursor, buffer)? {
        writer.write_rows(&buffer.ids[..row_count], &buffer.floats[..row_count * header.width()])?;
    }
    writer.finish()
}

/// Replaces `table` with the one that has `header`, from `reader`. If the rest of the stream is damaged, `table` is
/// left empty.
pub(crate) fn load_stream(
    table: &mut impl TableTransfer,
    header: &TableHeader,
    mut reader: StreamReader<impl Read>,
    buffer: &mut TransferBuffer<'_>,
) -> Result<()> {
    buffer.count_rows(header.width())?;
    table.prepare_load(header)?;
    let mut copy_contents = || {
        let mut skip = 0;
        loop {
            let learning_rates = reader.read_learning_rates(buffer.floats)?;
            table.write_learning_rates(header, skip, learning_rates)?;
            skip += learning_rates.len();
            if skip == header.timeline.rates as usize {
                break;
            }
        }
        if header.has_counts() {
            let buffer = &mut [[0; 2]; BLOCK_LEN];
            while let counts @ [_, ..] = reader.read_counts(buffer)? {
                table.write_counts(counts)?;
            }
        }
        while let Some((ids, rows)) = reader.read_rows(buffer)? {
            table.write_rows(header, ids, rows)?;
        }
        Ok(())
    };
    match copy_contents() {
        Ok(()) => table.finish_load(header),
        Err(cause) => table.clear().and(Err(cause)),
    }
}
