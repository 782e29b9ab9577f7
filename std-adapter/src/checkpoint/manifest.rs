//! The manifest, which lists a checkpoint's tables and their files.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use embersync_core::Name;
use embersync_core::checkpoint::{SaveHistory, TableHeader};
use embersync_core::table::{LifecycleState, RowLayout, Timeline};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::files::{CHECKSUM_MISMATCH, MANIFEST_FILE, get_file_size, locate_file, make_corrupt_error, map_io_error};
use super::settings::{Settings, StoredSignature, decimal};
use crate::{Result, ensure};

/// The format version of the checkpoints that this release writes. It reads all versions up to this one.
pub const VERSION: u32 = 2;
/// Enough for millions of files.
const MAX_MANIFEST_BYTES: u64 = 1 << 30;

/// The one field that every format version has.
#[derive(Deserialize)]
pub(super) struct VersionField {
    pub(super) version: u32,
}

/// The manifest's outer object. `crc32` covers the exact bytes of `checkpoint`.
#[derive(Deserialize)]
struct Envelope<'a> {
    crc32: u32,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Optional in the format. If it is missing, [`Self::read`] derives it from the manifest's checksum.
    #[serde(default)]
    pub(crate) run_id: String,
    pub(crate) tables: Vec<TableEntry>,
    pub(crate) ranks: FileEntry,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TableEntry {
    pub(super) name: String,
    settings: Settings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    optimizer_signature: Option<StoredSignature>,
    lr: f32,
    state_floats: usize,
    stamp_words: usize,
    pub(super) step: u64,
    log_keep: f64,
    rates: Vec<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lifecycle: Option<LifecycleEntry>,
    /// The rows in format version 1.
    #[serde(default, skip_serializing)]
    pub(super) parts: Vec<Version1PartEntry>,
    /// The rows in format version 2.
    pub(super) storage: Option<StorageEntry>,
}

/// The state of a table's lifecycle. Rows that are older than the cutoff have expired or were evicted.
#[derive(Serialize, Deserialize)]
struct LifecycleEntry {
    cutoff_step: u64,
    #[serde(with = "decimal")]
    cutoff_hash: u64,
    admitted: u64,
    expired: u64,
    evicted: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct StorageEntry {
    /// The number of rows that the table has. Its parts may have more records.
    pub(crate) rows: u64,
    pub(crate) chains: Vec<ChainEntry>,
    /// One entry for each step at which a part was written, if records have a stamp.
    pub(crate) history: Vec<HistoryEntry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) counts: Vec<FileEntry>,
}

/// The parts that hold the ids of some shards, oldest first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ChainEntry {
    pub(crate) shards: Range<usize>,
    pub(crate) parts: Vec<PartEntry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PartEntry {
    pub(crate) file: String,
    pub(crate) rows: u64,
    pub(crate) tombstones: u64,
    /// The table's step when the part was written.
    pub(crate) step: u64,
    /// The initial value of each block's checksum.
    pub(crate) salt: u32,
    /// The largest absolute value of a weight or of optimizer state; 0 if records have no stamp.
    pub(crate) max_magnitude: f32,
}

/// The timeline of a save, and the learning rates of the steps after it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HistoryEntry {
    pub(crate) step: u64,
    log_keep: f64,
    rates: Vec<f32>,
    pub(crate) later_rates: Vec<f32>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Version1PartEntry {
    pub(super) rows: u64,
    #[serde(flatten)]
    pub(super) file_entry: FileEntry,
}

/// The name, size and checksum of a file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub(super) file: String,
    pub(super) bytes: u64,
    pub(super) crc32: u32,
}

impl Manifest {
    /// Writes the manifest into `directory` and syncs it.
    pub(crate) fn write(&self, directory: &Path) -> Result<()> {
        let path = directory.join(MANIFEST_FILE);
        let write_file = || {
            let body = serde_json::to_string_pretty(self)?;
            let crc32 = crc32fast::hash(body.as_bytes());
            let mut file = File::create_new(&path)?;
            file.write_all(format!(r#"{{"version":{VERSION},"crc32":{crc32},"checkpoint":{body}}}"#).as_bytes())?;
            file.sync_all()
        };
        write_file().map_err(map_io_error("write", &path))
    }

    /// Reads and verifies the manifest in `directory`, and returns it with its format version.
    pub(super) fn read(directory: &Path) -> Result<(u32, Self)> {
        let path = directory.join(MANIFEST_FILE);
        let size = get_file_size(&path)?;
        ensure!(
            size <= MAX_MANIFEST_BYTES,
            Corrupt,
            "{} has {size} bytes, and the limit for a manifest is {MAX_MANIFEST_BYTES}",
            path.display()
        );
        let text = fs::read(&path).map_err(map_io_error("read", &path))?;
        let map_json_error = |cause| make_corrupt_error(&path, cause);
        let VersionField { version } = serde_json::from_slice(&text).map_err(map_json_error)?;
        ensure!(version > 0, Corrupt, "{}: format version 0 is invalid", path.display());
        ensure!(
            version <= VERSION,
            Incompatible,
            "{}: format version {version} is not supported: this release reads up to {VERSION}",
            path.display()
        );
        let Envelope { crc32, checkpoint } = serde_json::from_slice(&text).map_err(map_json_error)?;
        if crc32fast::hash(checkpoint.get().as_bytes()) != crc32 {
            let cause =
                format_args!("{CHECKSUM_MISMATCH}; editing, reformatting or converting line endings also causes this");
            return Err(make_corrupt_error(&path, cause));
        }
        let mut manifest: Self = serde_json::from_str(checkpoint.get()).map_err(map_json_error)?;
        // The checksum does not cover the version.
        if manifest.tables.iter().any(|table| table.storage.is_some() != (version > 1)) {
            return Err(make_corrupt_error(&path, format_args!("a table is not in format version {version}")));
        }
        if manifest.run_id.is_empty() {
            manifest.run_id = format!("{crc32:08x}");
        }
        Ok((version, manifest))
    }
}

impl FileEntry {
    /// Returns the file's path in `directory`, after checking that it exists with the recorded size.
    pub(super) fn locate_file(&self, directory: &Path) -> Result<PathBuf> {
        locate_file(directory, &self.file, self.bytes)
    }

    /// Reads and verifies the file in `directory`.
    pub(super) fn read_file(&self, directory: &Path) -> Result<Vec<u8>> {
        let path = self.locate_file(directory)?;
        let bytes = fs::read(&path).map_err(map_io_error("read", &path))?;
        match crc32fast::hash(&bytes) == self.crc32 {
            true => Ok(bytes),
            false => Err(make_corrupt_error(&path, CHECKSUM_MISMATCH)),
        }
    }
}

impl StorageEntry {
    pub(crate) fn iter_parts(&self) -> impl Iterator<Item = &PartEntry> {
        self.chains.iter().flat_map(|chain| &chain.parts)
    }

    pub(super) fn iter_part_files(&self) -> impl Iterator<Item = &str> {
        self.iter_parts().map(|part| &*part.file)
    }
}

impl HistoryEntry {
    pub(crate) fn new(Timeline { step, log_keep, .. }: Timeline, rates: Vec<f32>) -> Self {
        Self { step, log_keep, rates, later_rates: Vec::new() }
    }

    pub(crate) fn as_history(&self) -> SaveHistory<'_> {
        let rate_count = self.rates.len().try_into().unwrap_or(u32::MAX);
        let timeline = Timeline { step: self.step, log_keep: self.log_keep, rates: rate_count };
        SaveHistory { timeline, rates: &self.rates, later_rates: &self.later_rates }
    }
}

impl TableEntry {
    pub(crate) fn new(header: &TableHeader, learning_rates: Vec<f32>, storage: StorageEntry) -> Self {
        Self {
            name: header.name.to_string(),
            settings: Settings::new(&header.spec),
            optimizer_signature: header.optimizer_signature.map(StoredSignature::from),
            lr: header.spec.lr,
            state_floats: header.layout.state,
            stamp_words: header.layout.stamp,
            step: header.timeline.step,
            log_keep: header.timeline.log_keep,
            rates: learning_rates,
            lifecycle: header.lifecycle.map(|state| {
                let [cutoff_step, cutoff_hash, admitted, expired, evicted] = state.to_words();
                LifecycleEntry { cutoff_step, cutoff_hash, admitted, expired, evicted }
            }),
            parts: Vec::new(),
            storage: Some(storage),
        }
    }

    /// Combines each rank's entries, which have only the shards that it wrote. Rank 0 has an entry for every table, and
    /// another rank for all or none.
    pub(super) fn merge_ranks(tables_by_rank: Vec<Vec<Self>>) -> Vec<Self> {
        let mut other_ranks = tables_by_rank.into_iter();
        let mut tables = other_ranks.next().unwrap_or_default();
        for other_tables in other_ranks {
            for (table, other) in tables.iter_mut().zip(other_tables) {
                if let Some((storage, other)) = table.storage.as_mut().zip(other.storage) {
                    storage.rows += other.rows;
                    storage.chains.extend(other.chains);
                    storage.counts.extend(other.counts);
                }
            }
        }
        for storage in tables.iter_mut().filter_map(|table| table.storage.as_mut()) {
            storage.chains.sort_by_key(|chain| chain.shards.start);
            let part_steps = Vec::from_iter(storage.iter_parts().map(|part| part.step));
            storage.history.retain(|save| part_steps.contains(&save.step));
        }
        tables
    }

    /// Validates the entry, and returns the table's header and learning rates.
    pub(super) fn into_header(self) -> Result<(TableHeader, Vec<f32>)> {
        let spec = self.settings.into_spec(self.lr);
        let rate_count = self.rates.len().try_into().unwrap_or(u32::MAX);
        let header = TableHeader {
            name: Name::new(&self.name)?,
            spec,
            layout: RowLayout { dim: spec.dim, state: self.state_floats, stamp: self.stamp_words },
            timeline: Timeline { step: self.step, log_keep: self.log_keep, rates: rate_count },
            optimizer_signature: self.optimizer_signature.and_then(StoredSignature::into_signature),
            lifecycle: self.lifecycle.map(|LifecycleEntry { cutoff_step, cutoff_hash, admitted, expired, evicted }| {
                LifecycleState::from_words([cutoff_step, cutoff_hash, admitted, expired, evicted])
            }),
        };
        header.check(&self.rates)?;
        Ok((header, self.rates))
    }
}
