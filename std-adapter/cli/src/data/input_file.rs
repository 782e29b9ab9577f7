//! An input file that any thread can read at any offset.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Deref;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use embersync::{Error, Result, error};
use xxhash_rust::xxh3::Xxh3;

use super::cells::{Format, QUOTE};

/// The number of leading bytes that are inspected to detect the file type and the line ending.
const PREFIX_BYTES: u64 = 4096;

/// The contents of one input, and its name for messages.
pub(crate) struct InputFile {
    name: String,
    file: Mutex<File>,
    len: u64,
    /// The line format, if it is known without detection.
    format: Option<Format>,
    /// Whether each column holds lists. Set only for a file that was converted from records with named fields.
    list_flags: Option<Vec<bool>>,
}

impl InputFile {
    /// Opens `path` without decoding it. Shuffling requires seeking, so a pipe is first copied to a temporary file.
    pub(super) fn open_seekable(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let convert_error = |cause| error!(Io, "{name}: {cause}");
        let mut file = File::open(path).map_err(convert_error)?;
        if file.metadata().map_err(convert_error)?.is_file() {
            Self::new(&name, file).map_err(convert_error)
        } else {
            Self::create_temporary(&name, |copy| io::copy(&mut file, copy).map(drop))
        }
    }

    /// Fills an anonymous temporary file with `write_contents`. The OS deletes the file when the process exits.
    pub(super) fn create_temporary(
        name: &str,
        write_contents: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<Self> {
        let mut copy = TemporaryCopy::new(name)?;
        write_contents(&mut copy.file).map_err(|cause| make_copy_error(name, cause))?;
        copy.finish()
    }

    fn new(name: &str, file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        Ok(Self { name: name.to_owned(), file: Mutex::new(file), len, format: None, list_flags: None })
    }

    /// Declares the line format, which disables its detection.
    pub(super) fn with_format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Declares that the file has a header, no title and tab delimiters, and which of its columns hold lists.
    pub(super) fn with_columns(self, list_flags: Vec<bool>) -> Self {
        Self { list_flags: Some(list_flags), ..self.with_format(Format::Delimited(b'\t')) }
    }

    pub(super) fn declared_format(&self) -> Option<Format> {
        self.format
    }

    /// Returns whether the first line is a header that was generated from the field names of the original file.
    pub(super) fn has_declared_header(&self) -> bool {
        self.list_flags.is_some()
    }

    /// Returns whether the original file declares the column with index `column` as a list.
    pub(super) fn is_list_column(&self, column: usize) -> bool {
        self.list_flags.as_ref().is_some_and(|flags| flags.get(column) == Some(&true))
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Reads up to [`PREFIX_BYTES`] bytes from the start of the file.
    pub(super) fn read_prefix(&self) -> Result<Vec<u8>> {
        let (end, mut prefix) = (Cell::new(PREFIX_BYTES), Vec::new());
        self.read_range(0, &end).read_to_end(&mut prefix).map_err(|cause| self.make_io_error(cause))?;
        Ok(prefix)
    }

    /// Reads the whole file and returns its 128-bit XXH3 hash.
    pub(super) fn hash_contents(&self) -> Result<u128> {
        let (end, mut hasher) = (Cell::new(self.len), Xxh3::new());
        io::copy(&mut BufReader::with_capacity(1 << 17, self.read_range(0, &end)), &mut hasher)
            .map_err(|cause| self.make_io_error(cause))?;
        Ok(hasher.digest128())
    }

    /// Returns a reader of the bytes in `start..end`. The caller may increase `end` between reads.
    pub(super) fn read_range<'a>(&'a self, start: u64, end: &'a Cell<u64>) -> impl Read + 'a {
        RangeReader { reader: OffsetReader { input: self, offset: start }, end }
    }

    /// Reads bytes at `offset` into `buffer`, and returns their number, which is 0 at the end of the file.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))?;
        file.read(buffer)
    }

    /// Returns the underlying file, positioned at its start.
    pub(super) fn rewind_file(&mut self) -> Result<&File> {
        let file = self.file.get_mut().unwrap_or_else(PoisonError::into_inner);
        file.rewind().map_err(|cause| error!(Io, "{}: {cause}", self.name))?;
        Ok(file)
    }

    /// Returns an `Io` error that prefixes `cause` with the file name.
    pub(super) fn make_io_error(&self, cause: impl Display) -> Error {
        error!(Io, "{}: {cause}", self.name)
    }

    /// Returns an `Invalid` error that prefixes `cause` with the file name and the number of the first non-empty line
    /// at or after `offset`. A file with a declared header has the number of the row instead.
    #[cold]
    pub(super) fn make_line_error(&self, offset: u64, cause: impl Display) -> Error {
        let end = Cell::new(self.len);
        let bytes = (0..).zip(BufReader::new(self.read_range(0, &end)).bytes().map_while(Result::ok));
        let preceding_bytes = bytes.take_while(|&(index, byte)| index < offset || matches!(byte, b'\r' | b'\n'));
        if self.has_declared_header() {
            let mut is_quoted = false;
            let row_ends = preceding_bytes.filter(|&(_, byte)| {
                is_quoted ^= byte == QUOTE;
                byte == b'\n' && !is_quoted
            });
            return match row_ends.count() {
                0 => error!(Invalid, "{}: {cause}", self.name),
                row_number => error!(Invalid, "{}, row {row_number}: {cause}", self.name),
            };
        }
        let line_number = 1 + preceding_bytes.filter(|&(_, byte)| byte == b'\n').count();
        error!(Invalid, "{}, line {line_number}: {cause}", self.name)
    }
}

/// The converted contents of an input while they are written to an anonymous temporary file.
pub(super) struct TemporaryCopy<'a> {
    name: &'a str,
    file: File,
}

impl<'a> TemporaryCopy<'a> {
    /// The buffer length at which a caller should call [`Self::drain_buffer`].
    pub(super) const BUFFER_BYTES: usize = 1 << 17;

    pub(super) fn new(name: &'a str) -> Result<Self> {
        Ok(Self { name, file: tempfile::tempfile().map_err(|cause| make_copy_error(name, cause))? })
    }

    /// Appends `buffer` to the file, and clears it.
    pub(super) fn drain_buffer(&mut self, buffer: &mut Vec<u8>) -> Result<()> {
        self.file.write_all(buffer).map(|()| buffer.clear()).map_err(|cause| make_copy_error(self.name, cause))
    }

    pub(super) fn finish(self) -> Result<InputFile> {
        InputFile::new(self.name, self.file).map_err(|cause| make_copy_error(self.name, cause))
    }
}

fn make_copy_error(name: &str, cause: io::Error) -> Error {
    error!(Io, "{name}: {cause} (while writing a temporary copy in {})", std::env::temp_dir().display())
}

/// Reads a file from `offset` to its end. `I` is a reference or a smart pointer to an [`InputFile`].
pub(super) struct OffsetReader<I> {
    pub(super) input: I,
    pub(super) offset: u64,
}

impl<I: Deref<Target = InputFile>> Read for OffsetReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes_read = self.input.read_at(self.offset, buffer)?;
        self.offset += bytes_read as u64;
        Ok(bytes_read)
    }
}

struct RangeReader<'a> {
    reader: OffsetReader<&'a InputFile>,
    end: &'a Cell<u64>,
}

impl Read for RangeReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let max_len = self.end.get().saturating_sub(self.reader.offset).min(buffer.len() as u64) as usize;
        if max_len == 0 { Ok(0) } else { self.reader.read(&mut buffer[..max_len]) }
    }
}
