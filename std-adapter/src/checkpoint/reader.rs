//! Reading a checkpoint without a job.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::directory::{ReadLock, list_published};
use super::export_options::ExportOptions;
use super::manifest::{FileEntry, Manifest};
use super::origin::Origin;
use super::saved::SavedTable;
use super::{export, parts};
use crate::{Result, error};

/// A checkpoint that is open for reading. Later saves to its directory do not remove it until it is dropped.
pub struct Checkpoint {
    path: PathBuf,
    version: u32,
    run_id: String,
    tables: Vec<SavedTable<'static>>,
    rank_file: FileEntry,
    pub(crate) origin: Origin,
    pub(super) lock: Arc<ReadLock>,
}

impl Checkpoint {
    /// Opens the newest checkpoint in `directory`, or `directory` itself if it is one checkpoint. It checks the
    /// manifest and the size of each file. File contents are checked as they are read.
    ///
    /// # Errors
    /// `Invalid` if there is no checkpoint, `Corrupt` if a file is missing or altered, and `Incompatible` for a newer
    /// format version.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        Self::open_if_present(directory)?.ok_or_else(|| error!(Invalid, "{} holds no checkpoint", directory.display()))
    }

    /// Returns the paths of the checkpoints in `directory`, newest first. [`open`](Self::open) and
    /// [`Job::load`](crate::Job::load) accept each of them.
    ///
    /// # Errors
    /// `Io` if `directory` exists and cannot be read.
    pub fn list(directory: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        list_published(directory.as_ref())
    }

    /// Opens the newest checkpoint in the directory of `origin`, unless that is the checkpoint of `origin`.
    pub(crate) fn open_if_newer(origin: &Origin) -> Result<Option<Self>> {
        if origin.is_newest()? { Ok(None) } else { Self::open(&origin.directory).map(Some) }
    }

    pub(crate) fn open_if_present(directory: &Path) -> Result<Option<Self>> {
        let Some((path, lock)) = ReadLock::acquire_newest(directory)? else { return Ok(None) };
        let origin = Origin::new(directory, &path)?;
        let (version, manifest) = Manifest::read(&path)?;
        let tables = manifest.tables.into_iter().map(|entry| SavedTable::from_entry(entry, &path));
        let tables = tables.collect::<Result<_>>()?;
        manifest.ranks.locate_file(&path)?;
        Ok(Some(Self {
            path,
            version,
            run_id: manifest.run_id,
            tables,
            rank_file: manifest.ranks,
            origin,
            lock: Arc::new(lock),
        }))
    }

    /// The directory that contains this checkpoint's manifest and files.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The format version.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The id that all checkpoints of one run share, including those of jobs that resumed it.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// The saved tables, sorted by name.
    pub fn tables(&self) -> &[SavedTable<'static>] {
        &self.tables
    }

    /// Reads the `rank_data` that each rank passed to [`Job::save`](crate::Job::save).
    ///
    /// # Errors
    /// `Corrupt` if the file was altered.
    pub fn ranks(&self) -> Result<Vec<Vec<u8>>> {
        parts::read_rank_data(&self.path, &self.rank_file)
    }

    pub(crate) fn find_table(&self, name: &str) -> Result<&SavedTable<'static>> {
        let table = self.tables.iter().find(|table| table.name() == name);
        table.ok_or_else(|| error!(Mismatch, "{} has no table {name}", self.path.display()))
    }

    /// Reads and verifies every file.
    ///
    /// # Errors
    /// `Corrupt`, with the name of the first file that fails.
    pub fn verify(&self) -> Result<()> {
        self.ranks()?;
        self.tables.iter().try_for_each(|table| table.verify_rows(&table.header, &mut |_| Ok(())))
    }

    /// Writes the ids and up-to-date weights of all tables to one safetensors `file`, which
    /// [`Job::import`](crate::Job::import) reads. An earlier export at that path is replaced atomically.
    ///
    /// # Errors
    /// `Invalid` if `file` exists and is not an export, or is inside a checkpoint.
    pub fn export(&self, file: impl AsRef<Path>) -> Result<()> {
        self.export_with(file, &ExportOptions::default())
    }

    /// Like [`export`](Self::export), with the weight type and the metadata of `options`.
    ///
    /// # Errors
    /// Those of [`export`](Self::export), and `NotFinite` if a weight is outside the range of the type.
    pub fn export_with(&self, file: impl AsRef<Path>, options: &ExportOptions) -> Result<()> {
        export::write_export(&self.tables, file.as_ref(), options)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).field("tables", &self.tables).finish_non_exhaustive()
    }
}
