//! The counts of the ids that a table with `min_count` has not admitted yet. Each save writes all of them.

use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use safetensors::{Dtype, SafeTensors};

use super::allocation::allocate_zeroed;
use super::files::make_corrupt_error;
use super::manifest::FileEntry;
use super::tensors::TensorWriter;
use crate::Result;

/// The maximum number of counts in a file, which is read and written as a whole.
pub(crate) const MAX_FILE_COUNTS: usize = 1 << 19;
const TENSOR_NAME: &str = "counts";

/// A callback that receives pairs of an id and its count.
pub(crate) type CountVisitor<'a> = dyn FnMut(&[[u64; 2]]) -> Result<()> + 'a;

/// Writes and syncs the file `file_name` of `counts` in `directory`.
pub(crate) fn write_counts(directory: &Path, file_name: String, counts: &[[u64; 2]]) -> Result<FileEntry> {
    let tensors = vec![(TENSOR_NAME.into(), Dtype::U64, vec![counts.len(), 2])];
    let mut writer = TensorWriter::create(directory.join(&file_name), tensors, None)?;
    writer.append_bytes(0, cast_slice(counts))?;
    let (bytes, crc32) = writer.compute_size_and_checksum();
    writer.sync_file().map(|()| FileEntry { file: file_name, bytes, crc32 })
}

/// Reads and verifies the file of `entry` in `directory`.
pub(super) fn read_counts(directory: &Path, entry: &FileEntry) -> Result<Vec<[u64; 2]>> {
    let (bytes, path) = (entry.read_file(directory)?, directory.join(&entry.file));
    let tensors = SafeTensors::deserialize(&bytes).map_err(|cause| make_corrupt_error(&path, cause))?;
    let tensor = tensors.tensor(TENSOR_NAME).map_err(|cause| make_corrupt_error(&path, cause))?;
    let (Dtype::U64, &[id_count, 2]) = (tensor.dtype(), tensor.shape()) else {
        return Err(make_corrupt_error(&path, format_args!("{TENSOR_NAME} is not a U64 tensor of shape [ids, 2]")));
    };
    let mut counts = allocate_zeroed(id_count)?;
    cast_slice_mut(&mut counts).copy_from_slice(tensor.data());
    Ok(counts)
}
