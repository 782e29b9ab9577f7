//! The layout of a directory of numbered checkpoints, and the lock that a reader holds on one of them.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use super::files::{MANIFEST_FILE, map_io_error};
use crate::{Result, error};

const CHECKPOINT_PREFIX: &str = "embersync-";
const PARTIAL_SUFFIX: &str = ".partial";
pub(super) const LOCK_FILE: &str = "embersync.lock";

/// The subdirectory of one checkpoint.
pub(super) struct CheckpointEntry {
    pub(super) number: u64,
    /// False while the checkpoint is being written or removed.
    pub(super) is_published: bool,
    pub(super) path: PathBuf,
}

/// Returns the path of the published checkpoint with `number` in `directory`.
pub(super) fn format_checkpoint_path(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{CHECKPOINT_PREFIX}{number:08}"))
}

/// Returns the path that the checkpoint at `path` has while it is being written or removed.
pub(super) fn to_partial_path(path: &Path) -> PathBuf {
    let mut partial_path = path.as_os_str().to_owned();
    partial_path.push(PARTIAL_SUFFIX);
    partial_path.into()
}

/// Lists the checkpoints in `directory`, newest first.
pub(super) fn list_entries(directory: &Path) -> Result<Vec<CheckpointEntry>> {
    let listing = match fs::read_dir(directory) {
        Err(cause) if cause.kind() == NotFound => return Ok(Vec::new()),
        result => result.and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(map_io_error("read", directory))?,
    };
    let parse_entry = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let suffix = name.to_str()?.strip_prefix(CHECKPOINT_PREFIX)?;
        let number = suffix.trim_suffix(PARTIAL_SUFFIX).parse().ok()?;
        let is_checkpoint = suffix.starts_with(&format!("{number:08}")) && entry.path().is_dir();
        let is_published = !suffix.ends_with(PARTIAL_SUFFIX);
        is_checkpoint.then(|| CheckpointEntry { number, is_published, path: entry.path() })
    };
    let mut entries = Vec::from_iter(listing.into_iter().filter_map(parse_entry));
    entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.number));
    Ok(entries)
}

/// Returns the paths of the published checkpoints in `directory`, newest first.
pub(super) fn list_published(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok(list_entries(directory)?.into_iter().filter(|entry| entry.is_published).map(|entry| entry.path).collect())
}

/// Whether `path` is a lock file, or is inside a checkpoint.
pub(super) fn is_reserved(path: &Path) -> bool {
    path.ends_with(LOCK_FILE) || path.with_file_name(MANIFEST_FILE).exists()
}

/// A shared lock on a checkpoint's manifest, which prevents its removal.
pub(super) struct ReadLock {
    _manifest: File,
}

impl ReadLock {
    /// Locks the newest checkpoint in `directory`, or `directory` itself if it is one, and returns its path.
    pub(super) fn acquire_newest(directory: &Path) -> Result<Option<(PathBuf, Self)>> {
        let mut previous_path = None;
        loop {
            let path = match list_published(directory)?.into_iter().next() {
                Some(path) => path,
                None if directory.join(MANIFEST_FILE).exists() => directory.into(),
                None => return Ok(None),
            };
            let manifest = path.join(MANIFEST_FILE);
            if manifest.is_file() {
                match File::open(&manifest) {
                    // Other lock errors are ignored: no job can save on a file system without locks.
                    Ok(file)
                        if !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) && manifest.exists() =>
                    {
                        return Ok(Some((path, Self { _manifest: file })));
                    }
                    Err(cause) if cause.kind() != NotFound => return Err(map_io_error("read", &manifest)(cause)),
                    _ => {}
                }
            }
            // A concurrent save has pruned it, unless it is still the newest.
            if previous_path.replace(path.clone()) == Some(path) {
                return Err(error!(Corrupt, "{} is missing", manifest.display()));
            }
        }
    }
}
