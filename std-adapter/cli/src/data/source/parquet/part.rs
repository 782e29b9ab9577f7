//! One Parquet file: its flattened columns and its row groups.

use std::fmt::Display;
use std::io::{BufReader, Read};
use std::sync::Arc;

use bytes::Bytes;
use embersync::{Error, Result, ensure, error};
use parquet::basic::{Compression, ConvertedType, Repetition};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::schema::types::Type;

use super::column::{CellDecoder, ConstantDecoder, create_leaf_decoder};
use crate::data::cells::quote_cell;
use crate::data::input_file::{InputFile, OffsetReader};

const SIGNATURE: &[u8] = b"PAR1";
/// A batch has up to `MAX_BATCH_ROWS` rows, and fewer if their encoded size would exceed `BATCH_BYTES`.
const MAX_BATCH_ROWS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
/// The prefix of the columns in which pandas stores an unnamed row index.
const PANDAS_INDEX_PREFIX: &str = "__index_level_";

/// A column of the converted text.
pub(super) struct Column {
    /// The field names from the root of the schema to the value, separated by points.
    pub(super) name: String,
    pub(super) is_list: bool,
    source: ColumnSource,
}

enum ColumnSource {
    /// The index of a leaf of the schema.
    Leaf(usize),
    /// A value from a directory name.
    Partition(Vec<u8>),
}

pub(super) struct RowGroup {
    pub(super) index: usize,
    pub(super) row_count: usize,
    pub(super) rows_per_batch: usize,
}

/// An open Parquet file, which several threads can decode concurrently.
pub(super) struct Part {
    pub(super) name: String,
    /// Never empty.
    pub(super) columns: Vec<Column>,
    reader: SerializedFileReader<SharedInput>,
}

impl Part {
    /// Reads the metadata of `input`. Each of `partition_values` adds a constant column, unless the file has its name.
    pub(super) fn open(input: InputFile, partition_values: Vec<(String, Vec<u8>)>) -> Result<Self> {
        let name = input.name().to_owned();
        ensure!(
            input.read_prefix()?.starts_with(SIGNATURE),
            Invalid,
            "{name} is not a Parquet file; a directory must contain only Parquet files, so pass other files by name"
        );
        let reader = SerializedFileReader::new(SharedInput(Arc::new(input)));
        let reader = reader.map_err(|cause| error!(Corrupt, "{name}: {cause}"))?;
        let schema = reader.metadata().file_metadata().schema_descr();
        let mut leaf_names = Vec::new();
        for field in schema.root_schema().get_fields() {
            collect_leaf_names(field, field.name(), &mut leaf_names);
        }
        let leaves = leaf_names.into_iter().zip(schema.columns()).enumerate().map(|(index, (name, descriptor))| {
            Column { name, is_list: descriptor.max_rep_level() > 0, source: ColumnSource::Leaf(index) }
        });
        let mut columns = Vec::from_iter(leaves.filter(|column| !column.name.starts_with(PANDAS_INDEX_PREFIX)));
        ensure!(!columns.is_empty(), Invalid, "{name} has no columns");
        for (name, value) in partition_values {
            if columns.iter().all(|column| column.name != name) {
                columns.push(Column { name, is_list: false, source: ColumnSource::Partition(value) });
            }
        }
        let min_row_count = reader.metadata().row_groups().iter().map(|group| group.num_rows()).min().unwrap_or(0);
        ensure!(min_row_count >= 0, Corrupt, "{name}: a row group has {min_row_count} rows");
        Ok(Self { name, columns, reader })
    }

    /// Iterates over the row groups that have rows.
    pub(super) fn iter_row_groups(&self) -> impl Iterator<Item = RowGroup> {
        let groups = self.reader.metadata().row_groups().iter().enumerate().filter(|(_, group)| group.num_rows() > 0);
        groups.map(|(index, group)| {
            let bytes_per_row = (group.total_byte_size() / group.num_rows()).max(1) as usize;
            let rows_per_batch = (BATCH_BYTES / bytes_per_row).clamp(1, MAX_BATCH_ROWS);
            RowGroup { index, row_count: group.num_rows() as usize, rows_per_batch }
        })
    }

    /// Creates the decoder of `column` in the row group `row_group_index`.
    pub(super) fn create_decoder(&self, row_group_index: usize, column: &Column) -> Result<Box<dyn CellDecoder>> {
        let leaf_index = match &column.source {
            ColumnSource::Leaf(leaf_index) => *leaf_index,
            ColumnSource::Partition(value) => return Ok(Box::new(ConstantDecoder(value.clone()))),
        };
        let chunk = self.reader.metadata().row_group(row_group_index).column(leaf_index);
        if let Compression::BROTLI(_) | Compression::LZO = chunk.compression() {
            let codec = if chunk.compression() == Compression::LZO { "LZO" } else { "Brotli" };
            let cause = format!("{codec} compression is not supported; save the file with Snappy, zstd, gzip or LZ4");
            return Err(self.make_column_error(column, cause));
        }
        let reader = self.reader.get_row_group(row_group_index).and_then(|group| group.get_column_reader(leaf_index));
        let decoder = reader.and_then(|reader| create_leaf_decoder(reader, chunk.column_descr()));
        decoder.map_err(|cause| self.make_column_error(column, cause))
    }

    pub(super) fn make_column_error(&self, column: &Column, cause: impl Display) -> Error {
        error!(Invalid, "{}, column {}: {cause}", self.name, quote_cell(&column.name))
    }
}

/// Appends the name of each leaf under `field`, whose own name is `path`. The groups that only encode a list or a map
/// are omitted from the names.
fn collect_leaf_names(field: &Type, path: &str, names: &mut Vec<String>) {
    if field.is_primitive() {
        return names.push(path.to_owned());
    }
    let is_repeated = |field: &Type| {
        field.get_basic_info().has_repetition() && field.get_basic_info().repetition() == Repetition::REPEATED
    };
    match (field.get_basic_info().converted_type(), field.get_fields()) {
        (ConvertedType::LIST, [repeated]) if repeated.is_group() && repeated.get_fields().len() == 1 => {
            collect_leaf_names(&repeated.get_fields()[0], path, names);
        }
        (ConvertedType::LIST | ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [repeated])
            if is_repeated(repeated) =>
        {
            collect_leaf_names(repeated, path, names);
        }
        (_, children) => {
            children.iter().for_each(|child| collect_leaf_names(child, &format!("{path}.{}", child.name()), names));
        }
    }
}

/// Gives each reader its own offset. The crate's `File` readers share an offset, and so are not thread-safe.
struct SharedInput(Arc<InputFile>);

impl Length for SharedInput {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for SharedInput {
    type T = BufReader<OffsetReader<Arc<InputFile>>>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::new(OffsetReader { input: self.0.clone(), offset: start }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if length as u64 > self.len().saturating_sub(start) {
            return Err(ParquetError::EOF(format!(
                "{length} bytes at offset {start} exceed the file size {}",
                self.len()
            )));
        }
        let mut bytes = vec![0; length];
        OffsetReader { input: &*self.0, offset: start }.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
