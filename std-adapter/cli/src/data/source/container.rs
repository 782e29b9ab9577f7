//! Removes compression and UTF-16 encoding from a file, and rejects unsupported file types by name.

use std::io::{self, BufReader, Read};

use bzip2::bufread::MultiBzDecoder;
use embersync::{Error, Result, ensure, error};
use encoding_rs_io::DecodeReaderBytes;
use file_format::FileFormat;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use zip::ZipArchive;
use zip::result::ZipError;

use crate::data::columns::format_names;
use crate::data::input_file::{InputFile, OffsetReader, TemporaryCopy};

/// Bounds the nesting of compression, which a file that decompresses to itself would make infinite.
const MAX_COMPRESSION_LAYERS: usize = 3;
/// Accepts the output of `zstd --long=31`, the largest window of the format.
const ZSTD_MAX_WINDOW_LOG: u32 = 31;
const UTF16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];
/// The signatures and names of data file types that `file_format` does not know.
const OTHER_SIGNATURES: [(&[u8], &str); 7] = [
    (b"\xff\xfe\0\0", "UTF-32 text"),
    (b"\0\0\xfe\xff", "UTF-32 text"),
    (b"\x93NUMPY", "NumPy array"),
    (b"\x89HDF", "HDF5"),
    (b"\x80\x04", "Python pickle"),
    (b"\x80\x05", "Python pickle"),
    (b"ORC", "Apache ORC"),
];

/// A file without compression.
pub(super) enum Content {
    /// Text in a superset of ASCII, with LF or CRLF line endings.
    Text(InputFile),
    Parquet(InputFile),
}

/// Decompresses and decodes `input` according to its signature.
pub(super) fn unpack_file(mut input: InputFile) -> Result<Content> {
    for _ in 0..=MAX_COMPRESSION_LAYERS {
        let prefix = input.read_prefix()?;
        let has_nul = prefix.contains(&0);
        // A header like `PAR1,PAR2` starts with a signature too.
        let is_binary = has_nul || str::from_utf8(&prefix).is_err_and(|cause| cause.error_len().is_some());
        if let Some((_, type_name)) = OTHER_SIGNATURES.iter().find(|(bytes, _)| has_nul && prefix.starts_with(bytes)) {
            return Err(make_type_error(&input, type_name));
        }
        if UTF16_MARKS.iter().any(|mark| prefix.starts_with(mark)) {
            let decoder = DecodeReaderBytes::new(OffsetReader { input: &input, offset: 0 });
            return convert_line_endings(copy_decoded(input.name(), decoder)?).map(Content::Text);
        }
        let file_type = FileFormat::from_reader(input.rewind_file()?).map_err(|cause| input.make_io_error(cause))?;
        let reader = BufReader::with_capacity(TemporaryCopy::BUFFER_BYTES, OffsetReader { input: &input, offset: 0 });
        input = match file_type {
            FileFormat::ApacheParquet if is_binary => return Ok(Content::Parquet(input)),
            FileFormat::Gzip => copy_decoded(input.name(), MultiGzDecoder::new(reader))?,
            FileFormat::Bzip2 if is_binary => copy_decoded(input.name(), MultiBzDecoder::new(reader))?,
            FileFormat::Xz => copy_decoded(input.name(), XzReader::new(reader, true))?,
            FileFormat::Zstandard => {
                let mut decoder = zstd::Decoder::with_buffer(reader).map_err(|cause| input.make_io_error(cause))?;
                decoder.window_log_max(ZSTD_MAX_WINDOW_LOG).map_err(|cause| input.make_io_error(cause))?;
                copy_decoded(input.name(), decoder)?
            }
            FileFormat::Zip => extract_only_file(input)?,
            FileFormat::ExtensibleMarkupLanguage
            | FileFormat::HypertextMarkupLanguage
            | FileFormat::PortableDocumentFormat
            | FileFormat::RichTextFormat => return Err(make_type_error(&input, file_type.name())),
            _ if !has_nul => return convert_line_endings(input).map(Content::Text),
            FileFormat::ArbitraryBinaryData => {
                return Err(make_type_error(&input, "unknown binary data, or UTF-16 without a byte-order mark"));
            }
            _ => return Err(make_type_error(&input, &format!("{}, .{}", file_type.name(), file_type.extension()))),
        };
    }
    Err(error!(Invalid, "{} has more than {MAX_COMPRESSION_LAYERS} layers of compression", input.name()))
}

fn make_type_error(input: &InputFile, type_name: &str) -> Error {
    let name = input.name();
    error!(Invalid, "{name} has an unsupported file type ({type_name}); save it as CSV, Parquet or JSON Lines")
}

fn copy_decoded(name: &str, decoder: impl Read) -> Result<InputFile> {
    let mut reader = BufReader::with_capacity(TemporaryCopy::BUFFER_BYTES, decoder);
    InputFile::create_temporary(name, |file| io::copy(&mut reader, file).map(drop))
}

/// Extracts the only file of the zip archive `input`. Directories and the metadata that macOS adds do not count.
fn extract_only_file(mut input: InputFile) -> Result<InputFile> {
    let name = input.name().to_owned();
    let convert_error = |cause: ZipError| error!(Invalid, "{name}: {cause}");
    let mut archive = ZipArchive::new(BufReader::new(input.rewind_file()?)).map_err(convert_error)?;
    let (mut entry_names, mut entry_index) = (Vec::new(), 0);
    for (index, entry_name) in archive.file_names().enumerate() {
        let entry_name = entry_name.map_err(convert_error)?;
        let is_metadata = entry_name.starts_with("__MACOSX/") || entry_name.ends_with(".DS_Store");
        if !is_metadata && !entry_name.ends_with(['/', '\\']) {
            entry_names.push(entry_name.into_owned());
            entry_index = index;
        }
    }
    ensure!(!entry_names.is_empty(), Invalid, "{name} is an empty zip archive");
    ensure!(
        entry_names.len() == 1,
        Invalid,
        "{name} is a zip archive of {} files ({}); extract the one to read",
        entry_names.len(),
        format_names(&entry_names)
    );
    copy_decoded(&name, archive.by_index(entry_index).map_err(convert_error)?)
}

/// Converts CR line endings, which some spreadsheets export, to LF.
fn convert_line_endings(input: InputFile) -> Result<InputFile> {
    let prefix = input.read_prefix()?;
    if prefix.contains(&b'\n') || !prefix.trim_ascii_end().contains(&b'\r') {
        return Ok(input);
    }
    let (mut copy, mut buffer) = (TemporaryCopy::new(input.name())?, Vec::new());
    let mut reader = OffsetReader { input: &input, offset: 0 };
    loop {
        let mut chunk = reader.by_ref().take(TemporaryCopy::BUFFER_BYTES as u64);
        if chunk.read_to_end(&mut buffer).map_err(|cause| input.make_io_error(cause))? == 0 {
            return copy.finish();
        }
        buffer.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        copy.drain_buffer(&mut buffer)?;
    }
}
