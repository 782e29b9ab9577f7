//! Converts every supported input to delimited text or sparse lines, which the rest of `data` parses.
//!
//! Training reads small blocks of rows in a random order, which a compressed or columnar file does not support. Such a
//! file is converted once to a temporary file, so equal rows train bit-identical models in every format. A file that
//! needs no conversion is read in place.

mod container;
mod decimal_commas;
mod delimiter;
mod dialect;
mod json_lines;
mod lines;
mod list_columns;
mod parquet;
mod tsv;
mod vowpal_wabbit;

use std::path::Path;

use embersync::Result;

use self::container::{Content, unpack_file};
use self::delimiter::Delimiter;
use self::list_columns::ListColumns;
use super::input_file::InputFile;
use super::schema::{Schema, SchemaVersion};

/// The options for decoding input files.
#[derive(clap::Args, Clone, Debug, Default)]
pub(crate) struct ReadOptions {
    /// The cell delimiter of text files: any text, `tab`, `space`, or a byte like `\x01` [default: detected]
    #[arg(long, value_name = "TEXT", value_parser = Delimiter::parse)]
    delimiter: Option<Delimiter>,
    /// Whether `4,5` stays a token instead of becoming `4.5`.
    #[arg(skip)]
    keeps_decimal_commas: bool,
    /// The columns in which `4,5` is a list.
    #[arg(skip)]
    list_columns: ListColumns,
    /// Whether the rows are only scored, so that their importance weights have no effect.
    #[arg(skip)]
    is_prediction: bool,
    /// Set if the file may have one column, whose cells may contain `::`, `|` or spaces. These are then detected as
    /// the delimiter only if they split every line into this many cells.
    #[arg(skip)]
    required_width: Option<usize>,
}

impl ReadOptions {
    /// Returns these options for the training and test files of a run whose schema has `version`.
    pub(crate) fn for_training(&self, version: SchemaVersion) -> Self {
        Self { keeps_decimal_commas: version == SchemaVersion::V1, ..self.clone() }
    }

    /// Returns these options for files in which the columns `selectors`, of `--multi-valued`, hold lists.
    pub(crate) fn with_list_columns(self, selectors: &[String]) -> Self {
        Self { list_columns: ListColumns::from_selectors(selectors), ..self }
    }

    /// Returns these options for a file that is scored by a model with `schema`.
    pub(crate) fn for_prediction(&self, schema: &Schema) -> Self {
        Self {
            is_prediction: true,
            list_columns: ListColumns::from_schema(schema),
            required_width: (schema.fields.len() <= 1).then_some(schema.width),
            ..self.for_training(schema.version)
        }
    }

    /// Returns these options for a list of users of a model with `schema`.
    pub(crate) fn for_user_list(&self, schema: &Schema) -> Self {
        // A name like `Ada Lovelace` or `google|42` is more likely than a table of two columns.
        Self { required_width: Some(schema.width.max(3)), ..self.for_prediction(schema) }
    }

    /// Opens the file or the directory of Parquet files at `path`. The file name does not affect its format.
    pub(crate) fn open_input(&self, path: &Path) -> Result<InputFile> {
        if path.is_dir() {
            return parquet::convert_directory(path);
        }
        let input = match unpack_file(InputFile::open_seekable(path)?)? {
            Content::Parquet(input) => return parquet::convert_file(input),
            Content::Text(input) => input,
        };
        let first_lines = lines::read_first_lines(&input)?;
        if self.delimiter.is_none() {
            if json_lines::detect_json_lines(&input, &first_lines)? {
                return json_lines::convert_lines(&input);
            }
            if vowpal_wabbit::is_vowpal_wabbit(&first_lines) {
                return vowpal_wabbit::convert_lines(&input, self.is_prediction);
            }
        }
        let delimiter = match &self.delimiter {
            Some(delimiter) if self.required_width.is_some() => delimiter.clone(),
            Some(delimiter) => dialect::check_delimiter(&input, &first_lines, delimiter).map(|()| delimiter.clone())?,
            None => match dialect::detect_delimiter(&input, &first_lines, self.required_width) {
                Some(delimiter) => delimiter,
                None => return Ok(input),
            },
        };
        let input = match delimiter {
            Delimiter::Byte(byte) if !self.keeps_decimal_commas => {
                decimal_commas::convert_to_points(input, &first_lines, byte, &self.list_columns)?
            }
            _ => input,
        };
        dialect::apply_delimiter(input, &delimiter)
    }
}
