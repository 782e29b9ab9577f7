//! A job's previous checkpoint in a directory, whose parts its next save there links.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::files::map_io_error;
use super::manifest::{Manifest, StorageEntry};
use crate::Result;

/// A table of the previous checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BaseTable {
    /// The servers list the changes since that checkpoint only while the table has this mark.
    pub(crate) mark: NonZeroU64,
    pub(crate) step: u64,
    pub(crate) storage: StorageEntry,
}

/// The size and modification time of a file.
type FileVersion = (u64, SystemTime);

pub(crate) struct BaseCheckpoint {
    path: PathBuf,
    /// The rank that wrote each shard.
    pub(crate) shard_writers: Vec<usize>,
    tables: BTreeMap<String, BaseTable>,
    file_versions: HashMap<String, FileVersion>,
}

fn read_file_version(path: &Path) -> Option<FileVersion> {
    let metadata = path.symlink_metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

impl BaseCheckpoint {
    /// Records the checkpoint at `path`, which has `manifest` and the tables' rows as of `mark`.
    pub(crate) fn new(path: PathBuf, manifest: Manifest, mark: NonZeroU64, shard_writers: Vec<usize>) -> Self {
        let tables = manifest
            .tables
            .into_iter()
            .filter_map(|table| Some((table.name, BaseTable { mark, step: table.step, storage: table.storage? })));
        let tables = BTreeMap::from_iter(tables);
        let file_names = tables.values().flat_map(|table| table.storage.iter_part_files());
        let file_versions =
            file_names.filter_map(|name| Some((name.to_owned(), read_file_version(&path.join(name))?))).collect();
        Self { path, shard_writers, tables, file_versions }
    }

    /// Hard-links the parts into `directory`, and returns the tables whose parts are all linked and unchanged.
    pub(crate) fn link_tables(&self, directory: &Path) -> BTreeMap<String, BaseTable> {
        let link_file = |name: &str| {
            let link_path = directory.join(name);
            fs::hard_link(self.path.join(name), &link_path).is_ok()
                && read_file_version(&link_path).is_some_and(|version| self.file_versions.get(name) == Some(&version))
        };
        let linked_tables = self.tables.iter().filter(|(_, table)| table.storage.iter_part_files().all(link_file));
        linked_tables.map(|(name, table)| (name.clone(), table.clone())).collect()
    }

    /// Removes the links in `directory` that its `manifest` does not use.
    pub(crate) fn remove_unused_links(&self, directory: &Path, manifest: &Manifest) -> Result<()> {
        let storages = manifest.tables.iter().filter_map(|table| table.storage.as_ref());
        let used_names = HashSet::<_>::from_iter(storages.flat_map(StorageEntry::iter_part_files));
        let base_names = self.tables.values().flat_map(|table| table.storage.iter_part_files());
        for path in base_names.filter(|name| !used_names.contains(name)).map(|name| directory.join(name)) {
            if path.symlink_metadata().is_ok() {
                fs::remove_file(&path).map_err(map_io_error("remove", &path))?;
            }
        }
        Ok(())
    }
}
