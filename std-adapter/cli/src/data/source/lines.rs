//! Reads and rewrites the physical lines of a file, regardless of quotes.

use std::io::{BufRead, BufReader, Read};

use embersync::Result;

use crate::data::input_file::{InputFile, OffsetReader, TemporaryCopy};
use crate::data::sample::MAX_ROW_BYTES;

pub(super) const MAX_FIRST_LINES: usize = 1000;
const MAX_FIRST_BYTES: u64 = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads the lines of a file in order.
pub(super) struct LineReader<'a> {
    input: &'a InputFile,
    reader: BufReader<OffsetReader<&'a InputFile>>,
    line: Vec<u8>,
    next_offset: u64,
}

impl<'a> LineReader<'a> {
    pub(super) fn new(input: &'a InputFile) -> Self {
        let reader = BufReader::with_capacity(TemporaryCopy::BUFFER_BYTES, OffsetReader { input, offset: 0 });
        Self { input, reader, line: Vec::new(), next_offset: 0 }
    }

    /// Returns the offset and the text of the next line, without its line ending and the file's byte-order mark.
    pub(super) fn read_line(&mut self) -> Result<Option<(u64, &[u8])>> {
        let offset = self.next_offset;
        if !self.fill_line()? {
            return Ok(None);
        }
        if self.line.len() as u64 > MAX_ROW_BYTES {
            return Err(self
                .input
                .make_line_error(offset, format!("the row is longer than {} MiB", MAX_ROW_BYTES >> 20)));
        }
        Ok(Some((offset, self.get_text(offset))))
    }

    /// Reads the next line, up to one byte beyond [`MAX_ROW_BYTES`]. Returns `false` at the end of the file.
    fn fill_line(&mut self) -> Result<bool> {
        self.line.clear();
        let result = self.reader.by_ref().take(MAX_ROW_BYTES + 1).read_until(b'\n', &mut self.line);
        self.next_offset += result.map_err(|cause| self.input.make_io_error(cause))? as u64;
        Ok(!self.line.is_empty())
    }

    fn get_text(&self, offset: u64) -> &[u8] {
        let text = self.line.trim_suffix(b"\n").trim_suffix(b"\r");
        if offset == 0 { text.trim_prefix(BYTE_ORDER_MARK) } else { text }
    }
}

/// Returns the first non-blank lines of `input`, for detecting its format. A line that is too long is truncated.
pub(super) fn read_first_lines(input: &InputFile) -> Result<Vec<Vec<u8>>> {
    let (mut reader, mut lines) = (LineReader::new(input), Vec::new());
    while let offset @ ..MAX_FIRST_BYTES = reader.next_offset
        && lines.len() < MAX_FIRST_LINES
        && reader.fill_line()?
    {
        let line = reader.get_text(offset);
        if !line.trim_ascii().is_empty() {
            lines.push(line.to_vec());
        }
    }
    Ok(lines)
}

/// Returns a copy of `input` with the same line numbers. `convert_line` appends each line to its second argument.
pub(super) fn rewrite_lines(
    input: &InputFile,
    mut convert_line: impl FnMut(&[u8], &mut Vec<u8>) -> Result<()>,
) -> Result<InputFile> {
    let (mut reader, mut copy, mut buffer) = (LineReader::new(input), TemporaryCopy::new(input.name())?, Vec::new());
    while let Some((offset, line)) = reader.read_line()? {
        convert_line(line, &mut buffer).map_err(|cause| input.make_line_error(offset, cause))?;
        buffer.push(b'\n');
        if buffer.len() >= TemporaryCopy::BUFFER_BYTES {
            copy.drain_buffer(&mut buffer)?;
        }
    }
    copy.drain_buffer(&mut buffer)?;
    copy.finish()
}

/// Returns whether `byte` occurs in `input`.
pub(super) fn contains_byte(input: &InputFile, byte: u8) -> Result<bool> {
    let (mut reader, mut buffer) = (OffsetReader { input, offset: 0 }, vec![0; TemporaryCopy::BUFFER_BYTES]);
    loop {
        match reader.read(&mut buffer).map_err(|cause| input.make_io_error(cause))? {
            0 => return Ok(false),
            bytes_read if memchr::memchr(byte, &buffer[..bytes_read]).is_some() => return Ok(true),
            _ => {}
        }
    }
}
