//! Lists the files of a partitioned dataset, as Spark, Hive, Dask and pyarrow write it.

use std::fs;
use std::path::{Path, PathBuf};

use embersync::{Result, ensure, error};

/// The directory name of a null partition value.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
/// Bounds the recursion through a symbolic link to an ancestor.
const MAX_DEPTH: usize = 16;

/// A file of a dataset.
pub(super) struct PartFile {
    pub(super) path: PathBuf,
    /// The column name and the value of each ancestor directory like `day=3`.
    pub(super) partition_values: Vec<(String, Vec<u8>)>,
}

/// Returns the files under `directory`, ordered by path. Names that start with `.` or `_` are metadata, and are skipped.
pub(super) fn list_parts(directory: &Path) -> Result<Vec<PartFile>> {
    let mut files = Vec::new();
    collect_parts(directory, &[], 0, &mut files).map(|()| files)
}

fn collect_parts(
    directory: &Path,
    partition_values: &[(String, Vec<u8>)],
    depth: usize,
    files: &mut Vec<PartFile>,
) -> Result<()> {
    let name = directory.display();
    ensure!(depth <= MAX_DEPTH, Invalid, "{name} is nested more than {MAX_DEPTH} directories deep");
    // Such a table keeps the files of deleted rows, and only its log identifies them.
    ensure!(!directory.join("_delta_log").exists(), Invalid, "{name} is a Delta Lake table; export it as Parquet");
    let paths = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.map_err(|cause| error!(Io, "{name}: {cause}"))?;
    paths.sort_unstable();
    for path in paths {
        let entry_name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut partition_values = partition_values.to_vec();
        if let (Some((key, value)), true) = (entry_name.split_once('='), path.is_dir()) {
            let value = if value == NULL_PARTITION { Vec::new() } else { decode_percent_escapes(value) };
            partition_values.push((String::from_utf8_lossy(&decode_percent_escapes(key)).into_owned(), value));
        } else if entry_name.starts_with(['.', '_']) {
            continue;
        }
        if path.is_dir() {
            collect_parts(&path, &partition_values, depth + 1, files)?;
        } else {
            files.push(PartFile { path, partition_values });
        }
    }
    Ok(())
}

fn decode_percent_escapes(text: &str) -> Vec<u8> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let escaped_byte = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(escaped_byte.unwrap_or(b'%'));
        bytes.extend_from_slice(&piece.as_bytes()[escaped_byte.map_or(0, |_| 2)..]);
    }
    bytes
}
