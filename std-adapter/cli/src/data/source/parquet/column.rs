//! Decodes the values of one column to cells of text.

use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use super::values::{AppendText, ValueFormat};
use crate::data::source::tsv::{append_cell, append_list_element, needs_quotes};

/// A cell of up to this many bytes is copied with one fixed-size move.
const SHORT_CELL_BYTES: usize = 16;

/// The cells of one column in consecutive rows.
pub(super) struct CellBatch {
    text: Vec<u8>,
    /// The index in `text` of each cell, followed by `text.len()`.
    offsets: Vec<usize>,
}

impl CellBatch {
    fn with_capacity(row_count: usize) -> Self {
        let mut offsets = Vec::with_capacity(row_count + 1);
        offsets.push(0);
        Self { text: Vec::with_capacity(row_count * SHORT_CELL_BYTES), offsets }
    }

    pub(super) fn row_count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Ends a cell that consists of the bytes appended to `text` after the previous cell.
    #[inline]
    fn end_cell(&mut self) {
        self.offsets.push(self.text.len());
    }

    /// Appends the cell with index `row` to `output`.
    #[inline]
    pub(super) fn append_cell(&self, row: usize, output: &mut Vec<u8>) {
        let (start, end) = (self.offsets[row], self.offsets[row + 1]);
        match self.text[start..].first_chunk::<SHORT_CELL_BYTES>() {
            Some(chunk) if end - start <= SHORT_CELL_BYTES => {
                let output_len = output.len() + (end - start);
                output.extend_from_slice(chunk);
                output.truncate(output_len);
            }
            _ => output.extend_from_slice(&self.text[start..end]),
        }
    }

    /// Returns the batch with quotes around the cells that need them. One search covers the common case of none.
    fn quote_cells(self) -> Self {
        if !needs_quotes(&self.text) {
            return self;
        }
        let mut quoted = Self::with_capacity(self.row_count());
        for &[start, end] in self.offsets.array_windows() {
            append_cell(&mut quoted.text, &self.text[start..end]);
            quoted.end_cell();
        }
        quoted
    }
}

/// A source of the cells of one column in one row group.
pub(super) trait CellDecoder {
    /// Returns exactly the next `row_count` cells, as they are written in tab-separated text.
    fn decode_cells(&mut self, row_count: usize) -> Result<CellBatch>;
}

/// Repeats one value.
pub(super) struct ConstantDecoder(pub(super) Vec<u8>);

impl CellDecoder for ConstantDecoder {
    fn decode_cells(&mut self, row_count: usize) -> Result<CellBatch> {
        let offsets = (0..=row_count).map(|row| row * self.0.len()).collect();
        Ok(CellBatch { text: self.0.repeat(row_count), offsets }.quote_cells())
    }
}

/// Creates the decoder of the schema leaf `descriptor`, whose values come from `reader`.
pub(super) fn create_leaf_decoder(reader: ColumnReader, descriptor: &ColumnDescriptor) -> Result<Box<dyn CellDecoder>> {
    match reader {
        ColumnReader::BoolColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::Int32ColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::Int64ColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::Int96ColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::FloatColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::DoubleColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::ByteArrayColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
        ColumnReader::FixedLenByteArrayColumnReader(reader) => LeafDecoder::create_boxed(reader, descriptor),
    }
}

struct LeafDecoder<T: DataType> {
    reader: ColumnReaderImpl<T>,
    format: ValueFormat,
    /// The definition level of a value that is not null.
    max_definition_level: i16,
    is_list: bool,
    values: Vec<T::T>,
    definition_levels: Vec<i16>,
    repetition_levels: Vec<i16>,
}

impl<T: DataType<T: AppendText>> LeafDecoder<T> {
    fn create_boxed(reader: ColumnReaderImpl<T>, descriptor: &ColumnDescriptor) -> Result<Box<dyn CellDecoder>> {
        Ok(Box::new(Self {
            reader,
            format: ValueFormat::from_descriptor(descriptor)?,
            max_definition_level: descriptor.max_def_level(),
            is_list: descriptor.max_rep_level() > 0,
            values: Vec::new(),
            definition_levels: Vec::new(),
            repetition_levels: Vec::new(),
        }))
    }

    /// Appends a cell for each decoded row to `batch`, with the values of the row joined into a list.
    fn append_lists(&self, batch: &mut CellBatch) -> Result<()> {
        let (mut values, mut definition_levels) = (self.values.iter(), self.definition_levels.iter());
        let mut element = Vec::new();
        // A repetition level of 0 starts a row.
        for row_levels in self.repetition_levels.chunk_by(|_, &next_level| next_level != 0) {
            let (list_start, levels) = (batch.text.len(), definition_levels.by_ref().take(row_levels.len()));
            for value in values.by_ref().take(levels.filter(|&&level| level == self.max_definition_level).count()) {
                element.clear();
                value.append_text(self.format, &mut element)?;
                append_list_element(&mut batch.text, list_start, &element);
            }
            batch.end_cell();
        }
        Ok(())
    }
}

impl<T: DataType<T: AppendText>> CellDecoder for LeafDecoder<T> {
    fn decode_cells(&mut self, row_count: usize) -> Result<CellBatch> {
        let Self { reader, values, definition_levels, repetition_levels, .. } = self;
        values.clear();
        definition_levels.clear();
        repetition_levels.clear();
        let (_, value_count, level_count) =
            reader.read_records(row_count, Some(definition_levels), Some(repetition_levels), values)?;
        let mut batch = CellBatch::with_capacity(row_count);
        if self.is_list {
            self.append_lists(&mut batch)?;
        } else {
            let mut values = self.values.iter();
            for row in 0..level_count {
                // A required column has no definition levels.
                if (value_count == level_count || self.definition_levels.get(row) == Some(&self.max_definition_level))
                    && let Some(value) = values.next()
                {
                    value.append_text(self.format, &mut batch.text)?;
                }
                batch.end_cell();
            }
        }
        if batch.row_count() != row_count {
            let actual_count = batch.row_count();
            return Err(ParquetError::General(format!("expected {row_count} more rows and found {actual_count}")));
        }
        Ok(batch.quote_cells())
    }
}
