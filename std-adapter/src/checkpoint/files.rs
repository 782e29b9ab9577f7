//! File system helpers and their errors.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use embersync_core::ErrorTag;

use crate::{Error, Result, error};

pub(super) const MANIFEST_FILE: &str = "embersync.json";
pub(super) const CHECKSUM_MISMATCH: &str = "checksum mismatch";

/// Returns a function that converts the failure of `action` on `path` to an `Io` error.
pub(super) fn map_io_error<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |cause| {
        let error = error!(Io, "cannot {action} {}: {cause}", path.display());
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => error.with_tag(ErrorTag::StorageFull),
            _ => error,
        }
    }
}

/// Returns a `Corrupt` error for the contents of `path`.
pub(super) fn make_corrupt_error(path: &Path, cause: impl Display) -> Error {
    error!(Corrupt, "{} is corrupt: {cause}", path.display())
}

/// Returns the size in bytes of the regular file `path`.
pub(super) fn get_file_size(path: &Path) -> Result<u64> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(metadata.len()),
        Ok(_) => Err(error!(Invalid, "{} is not a regular file", path.display())),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(error!(Corrupt, "{} is missing", path.display())),
        Err(cause) => Err(map_io_error("read", path)(cause)),
    }
}

/// Fails unless the file `path`, which has `size` bytes, has `expected_size`.
pub(super) fn check_file_size(path: &Path, size: u64, expected_size: u64) -> Result<()> {
    match size == expected_size {
        true => Ok(()),
        false => Err(make_corrupt_error(path, format_args!("expected {expected_size} bytes, found {size}"))),
    }
}

/// Returns the path of the file `name` in the checkpoint `directory`, after checking that it has `expected_size` bytes.
pub(super) fn locate_file(directory: &Path, name: &str, expected_size: u64) -> Result<PathBuf> {
    if Path::new(name).file_name() != Some(name.as_ref()) {
        return Err(make_corrupt_error(&directory.join(MANIFEST_FILE), format_args!("{name:?} is not a file name")));
    }
    let path = directory.join(name);
    check_file_size(&path, get_file_size(&path)?, expected_size).map(|()| path)
}

/// Returns a number from the operating system's random source.
pub(super) fn generate_random_u64() -> Result<u64> {
    getrandom::u64().map_err(|cause| error!(Io, "cannot generate a random number: {cause}"))
}

/// Flushes the entries of `directory` to disk.
pub(super) fn sync_directory(directory: &Path) -> Result<()> {
    // Only Unix can open a directory as a file.
    if cfg!(unix) {
        File::open(directory).and_then(|file| file.sync_all()).map_err(map_io_error("sync", directory))?;
    }
    Ok(())
}
