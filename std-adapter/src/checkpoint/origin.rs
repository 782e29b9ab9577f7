//! Detecting that a directory has a newer checkpoint than an open one.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use super::directory::list_published;
use super::files::{MANIFEST_FILE, map_io_error};
use crate::Result;

/// The directory from which a checkpoint was opened, and which of its checkpoints that was.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    /// It is absolute, so that a change of the working directory does not affect it.
    pub(super) directory: PathBuf,
    /// The checkpoint's manifest, with symbolic links resolved.
    manifest_path: PathBuf,
    /// Distinguishes checkpoints with the same path, after the directory was deleted or replaced.
    modified_time: Option<SystemTime>,
}

impl Origin {
    /// The origin of the checkpoint at `checkpoint_path`, which is `directory` or is in it.
    pub(super) fn new(directory: &Path, checkpoint_path: &Path) -> Result<Self> {
        let manifest_path = checkpoint_path.join(MANIFEST_FILE);
        let manifest_path = fs::canonicalize(&manifest_path).unwrap_or(manifest_path);
        let modified_time = fs::metadata(&manifest_path).and_then(|metadata| metadata.modified()).ok();
        let directory = path::absolute(directory).map_err(map_io_error("read", directory))?;
        Ok(Self { directory, manifest_path, modified_time })
    }

    /// Whether the checkpoint is still the newest in its directory. It reads no file.
    pub(super) fn is_newest(&self) -> Result<bool> {
        let paths = list_published(&self.directory)?;
        Ok(Self::new(&self.directory, paths.first().unwrap_or(&self.directory))? == *self)
    }
}
