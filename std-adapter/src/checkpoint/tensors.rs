//! Streaming access to safetensors files. The `safetensors` crate handles only the header, because it needs the whole
//! file in memory for the data.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::files::{get_file_size, make_corrupt_error, map_io_error};
use crate::Result;

/// The limit in the safetensors specification.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A tensor's name, element type and shape.
pub(super) type TensorSpec = (String, Dtype, Vec<usize>);

/// Writes a new file. Each tensor is written sequentially, and writes to different tensors may be interleaved.
pub(super) struct TensorWriter {
    path: PathBuf,
    file: File,
    header_checksum: Hasher,
    /// For each tensor, the offset of its next write and the checksum of its data so far.
    tensors: Vec<(u64, Hasher)>,
    file_size: u64,
}

impl TensorWriter {
    /// Creates the file `path`, which must not exist, and writes the header for `tensors` and `metadata`.
    pub(super) fn create(
        path: PathBuf,
        tensors: Vec<TensorSpec>,
        metadata: Option<HashMap<String, String>>,
    ) -> Result<Self> {
        let write_header = || {
            let (header, offsets) = encode_header(tensors, metadata, 0)?;
            let mut file = File::create_new(&path)?;
            file.write_all(&header).map(|()| (file, header, offsets))
        };
        let (file, header, mut offsets) = write_header().map_err(map_io_error("write", &path))?;
        let data_len = offsets.pop().unwrap_or_default();
        let mut header_checksum = Hasher::new();
        header_checksum.update(&header);
        let tensors = offsets.into_iter().map(|offset| ((header.len() + offset) as u64, Hasher::new())).collect();
        Ok(Self { path, file, header_checksum, tensors, file_size: (header.len() + data_len) as u64 })
    }

    pub(super) fn append_bytes(&mut self, tensor_index: usize, bytes: &[u8]) -> Result<()> {
        let (offset, checksum) = &mut self.tensors[tensor_index];
        checksum.update(bytes);
        let result = self.file.seek(SeekFrom::Start(*offset)).and_then(|_| self.file.write_all(bytes));
        *offset += bytes.len() as u64;
        result.map_err(map_io_error("write", &self.path))
    }

    /// Returns the file's size and CRC-32. All tensors must be complete.
    pub(super) fn compute_size_and_checksum(&self) -> (u64, u32) {
        let mut file_checksum = self.header_checksum.clone();
        self.tensors.iter().for_each(|(_, checksum)| file_checksum.combine(checksum));
        (self.file_size, file_checksum.finalize())
    }

    pub(super) fn sync_file(self) -> Result<()> {
        self.file.sync_all().map_err(map_io_error("write", &self.path))
    }
}

/// Returns the start of a file of `tensors` and `metadata`, padded to at least `min_len` bytes, and the offsets at which
/// each tensor starts and the last one ends, counted from there.
pub(super) fn encode_header(
    tensors: Vec<TensorSpec>,
    metadata: Option<HashMap<String, String>>,
    min_len: usize,
) -> io::Result<(Vec<u8>, Vec<usize>)> {
    let mut offsets = vec![0];
    let assign_offsets = |(name, dtype, shape): TensorSpec| {
        let start = offsets[offsets.len() - 1];
        let end = start + shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        offsets.push(end);
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let tensors = tensors.into_iter().map(assign_offsets).collect();
    let mut json = serde_json::to_vec(&Metadata::new(metadata, tensors).map_err(io::Error::other)?)?;
    json.resize(json.len().max(min_len.saturating_sub(8)).next_multiple_of(8), b' ');
    Ok(([&(json.len() as u64).to_le_bytes(), &json[..]].concat(), offsets))
}

/// Returns the header of the file `path`, and the offset of its tensor data.
pub(super) fn read_header(path: &Path) -> Result<(Metadata, u64)> {
    let (file_size, mut file) = (get_file_size(path)?, File::open(path).map_err(map_io_error("read", path))?);
    let mut length_bytes = [0; 8];
    let header_len = file.read_exact(&mut length_bytes).map_or(u64::MAX, |()| u64::from_le_bytes(length_bytes));
    if header_len > MAX_HEADER_BYTES.min(file_size.saturating_sub(8)) {
        return Err(make_corrupt_error(path, "it has no safetensors header"));
    }
    let mut json = vec![0; header_len as usize];
    file.read_exact(&mut json).map_err(map_io_error("read", path))?;
    let header: Metadata = serde_json::from_slice(&json).map_err(|cause| make_corrupt_error(path, cause))?;
    match (header.data_len() as u64).saturating_add(8 + header_len) {
        expected if expected == file_size => Ok((header, 8 + header_len)),
        expected => Err(make_corrupt_error(path, format_args!("expected {expected} bytes, found {file_size}"))),
    }
}
