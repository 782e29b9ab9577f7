//! A locked directory of checkpoints: numbering new ones, and pruning a run's old ones.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::base::BaseCheckpoint;
use super::directory::{format_checkpoint_path, list_entries, list_published, to_partial_path};
use super::files::{MANIFEST_FILE, make_corrupt_error, map_io_error, sync_directory};
use super::lock::DirectoryLock;
use super::manifest::Manifest;
use crate::threads::lock_mutex;
use crate::{Result, ensure};

/// Creates `directory` if it is missing, and returns its canonical path.
pub(crate) fn prepare_directory(directory: &Path) -> Result<PathBuf> {
    let missing_count = directory.ancestors().take_while(|path| !path.is_empty() && !path.exists()).count();
    let directory = fs::create_dir_all(directory)
        .and_then(|()| directory.canonicalize())
        .map_err(map_io_error("create", directory))?;
    directory.ancestors().skip(1).take(missing_count).try_for_each(sync_directory)?;
    let is_checkpoint = directory.join(MANIFEST_FILE).exists();
    ensure!(!is_checkpoint, Invalid, "{} is one checkpoint: save to a directory outside it", directory.display());
    Ok(directory)
}

/// Writes checkpoints to one directory.
pub(crate) struct DirectoryWriter {
    /// The canonical path.
    pub(crate) directory: PathBuf,
    lock: DirectoryLock,
    /// The last checkpoint that this writer has published.
    pub(super) base: Mutex<Option<Arc<BaseCheckpoint>>>,
    /// The ids of the other runs whose checkpoints have been logged. `None` represents unreadable manifests.
    logged_runs: Mutex<BTreeSet<Option<String>>>,
}

impl DirectoryWriter {
    /// Opens `directory`, which [`prepare_directory`] returned. Call [`Self::acquire_lock`] before writing.
    pub(crate) fn open(directory: PathBuf) -> Result<Self> {
        Ok(Self {
            lock: DirectoryLock::open(&directory)?,
            directory,
            base: Mutex::default(),
            logged_runs: Mutex::default(),
        })
    }

    /// Acquires or renews the directory's lock.
    pub(crate) fn acquire_lock(&self) -> Result<()> {
        self.lock.acquire()
    }

    /// Whether the directory is still the one that was opened.
    pub(crate) fn is_current(&self) -> bool {
        self.lock.is_current()
    }

    /// Returns the lowest number above the newest checkpoint's whose paths no file or link occupies.
    pub(super) fn choose_next_number(&self) -> Result<u64> {
        let newest = list_entries(&self.directory)?.into_iter().find(|entry| entry.is_published);
        let is_unused = |&number: &u64| {
            let path = format_checkpoint_path(&self.directory, number);
            [to_partial_path(&path), path].iter().all(|path| path.symlink_metadata().is_err())
        };
        (newest.map_or(0, |entry| entry.number)..u64::MAX)
            .map(|number| number + 1)
            .find(is_unused)
            .ok_or_else(|| make_corrupt_error(&self.directory, "the next checkpoint number overflows u64"))
    }

    /// Removes the checkpoints of `run_id` beyond the newest `retained_count`, which is at least 1, and returns whether
    /// it removed any. Symbolic links, other runs' checkpoints and those with an unreadable manifest always remain.
    pub(crate) fn prune_run(&self, run_id: &str, retained_count: usize) -> bool {
        let paths = list_published(&self.directory).unwrap_or_default().into_iter().filter(|path| !path.is_symlink());
        let mut has_removed = false;
        for path in paths.filter(|path| self.check_run_id(path, run_id)).skip(retained_count.max(1)) {
            match remove_unless_open(&path) {
                Ok(is_removed) => has_removed |= is_removed,
                Err(cause) => tracing::warn!("{}", map_io_error("remove", &path)(cause)),
            }
        }
        has_removed
    }

    /// Returns whether the checkpoint at `path` belongs to `run_id`. Logs the first path of each other run.
    fn check_run_id(&self, path: &Path, run_id: &str) -> bool {
        let saved_id = Manifest::read(path).map(|(_, manifest)| manifest.run_id);
        if saved_id.as_deref() == Ok(run_id) {
            return true;
        }
        if lock_mutex(&self.logged_runs).insert(saved_id.clone().ok()) {
            let (path, directory) = (path.display(), self.directory.display());
            match saved_id {
                Ok(_) => tracing::warn!(
                    "keeping {path}, a checkpoint of another run; load it by that path, because {directory} opens the \
                     newest"
                ),
                Err(cause) => tracing::warn!("keeping {path}, whose run is unknown: {cause}"),
            }
        }
        false
    }

    /// Removes the partial directories of interrupted saves and removals. The next save retries after an error.
    pub(super) fn remove_partial_checkpoints(&self) {
        let entries = list_entries(&self.directory).unwrap_or_default();
        for entry in entries.iter().filter(|entry| !entry.is_published && !entry.path.is_symlink()) {
            if let Err(cause) = fs::remove_dir_all(&entry.path) {
                tracing::warn!("{}", map_io_error("remove", &entry.path)(cause));
            }
        }
    }
}

/// Removes the checkpoint at `path`, without following links inside it. Returns false if a reader has it open.
fn remove_unless_open(path: &Path) -> io::Result<bool> {
    // On NFS, an exclusive lock needs write access.
    let manifest = File::options().write(true).open(path.join(MANIFEST_FILE))?;
    if matches!(manifest.try_lock(), Err(TryLockError::WouldBlock)) {
        return Ok(false);
    }
    // Windows cannot rename a directory that contains an open file, and NFS cannot remove one.
    let manifest = cfg!(unix).then_some(manifest);
    // The rename hides the checkpoint from readers, and lets the next save finish an interrupted removal.
    let partial_path = to_partial_path(path);
    fs::rename(path, &partial_path)?;
    drop(manifest);
    fs::remove_dir_all(partial_path).map(|()| true)
}
