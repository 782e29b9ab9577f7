//! A table in a checkpoint, an export or a snapshot.

use std::fmt;
use std::path::Path;

use embersync_core::checkpoint::{Decoder, StreamReader, TableHeader};
use embersync_core::memory::Memory;
use embersync_core::table::digest;

use super::allocation::allocate_zeroed;
use super::chains::ChainFiles;
use super::counts::CountVisitor;
use super::files::{MANIFEST_FILE, make_corrupt_error};
use super::manifest::TableEntry;
use super::mapped::MappedRows;
use super::part_reader::RecordAccess;
use super::parts::{PageCachePolicy, Part, RowVisitor, read_parts};
use super::pipeline::Block;
use super::validation::RowValidator;
use crate::{Error, Level, Result, TableSpec, huge_pages};

/// A table of a [`Checkpoint`](super::Checkpoint), or a [snapshot](crate::Job::snapshot).
pub struct SavedTable<'a> {
    pub(crate) header: TableHeader,
    /// The learning rates of the last steps, oldest first.
    pub(crate) learning_rates: Vec<f32>,
    pub(super) row_count: u64,
    pub(super) source: RowSource<'a>,
    /// False for a third-party file, which specifies neither the key space nor the initial values.
    pub(crate) has_settings: bool,
}

pub(super) enum RowSource<'a> {
    /// An export, or format version 1.
    Files(Vec<Part>),
    Chains(ChainFiles),
    Stream(&'a [u8]),
}

fn create_memory() -> Memory<'static> {
    Memory::growable(huge_pages::create_inheritable_heap())
}

impl<'a> SavedTable<'a> {
    /// Verifies and opens the snapshot `bytes`.
    ///
    /// # Errors
    /// `Corrupt` if `bytes` is truncated or altered, and `Incompatible` for a newer format version.
    pub fn from_snapshot(bytes: &'a [u8]) -> Result<Self> {
        let open_snapshot = || {
            let (table, mut row_count) = (Self::from_stream_header(bytes)?, 0);
            table.read_records(PageCachePolicy::Keep, &mut |ids, _| {
                row_count += ids.len() as u64;
                Ok(())
            })?;
            Ok(Self { row_count, ..table })
        };
        open_snapshot().map_err(|cause: Error| cause.context("invalid snapshot"))
    }

    /// Checks that every row of the snapshot `bytes` can be restored and is finite.
    pub(crate) fn validate_snapshot(bytes: &'a [u8]) -> Result<()> {
        let table = Self::from_stream_header(bytes)?;
        let validator = RowValidator::new(&table.header, &table.learning_rates)?;
        table.read_records(PageCachePolicy::Keep, &mut |ids, records| validator.check_records(ids, records))
    }

    /// Opens the stream `bytes` without reading its rows, so `row_count` is 0.
    fn from_stream_header(bytes: &'a [u8]) -> Result<Self> {
        let (header, mut reader) = StreamReader::open(bytes)?;
        let mut learning_rates = allocate_zeroed((header.timeline.rates as usize).min(bytes.len()))?;
        header.check(reader.read_learning_rates(&mut learning_rates)?)?;
        Ok(Self { header, learning_rates, row_count: 0, source: RowSource::Stream(bytes), has_settings: true })
    }

    /// Opens the table that `entry` describes, whose files are in `directory`.
    pub(super) fn from_entry(mut entry: TableEntry, directory: &Path) -> Result<Self> {
        let (parts, storage) = (std::mem::take(&mut entry.parts), entry.storage.take());
        let (header, learning_rates) =
            entry.into_header().map_err(|cause| make_corrupt_error(&directory.join(MANIFEST_FILE), cause))?;
        let (row_count, source) = match storage {
            Some(storage) => (storage.rows, RowSource::Chains(ChainFiles::locate(&storage, &header, directory)?)),
            None => {
                let parts = parts.iter().map(|part| Part::from_entry(part, directory, header.width()));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                (parts.iter().fold(0u64, |total, part| total.saturating_add(part.row_count)), RowSource::Files(parts))
            }
        };
        Ok(Self { header, learning_rates, row_count, source, has_settings: true })
    }

    /// Maps the rows into memory without reading them. Returns `None` unless they are in format version 2.
    pub(crate) fn map_rows(&self) -> Result<Option<MappedRows>> {
        match &self.source {
            RowSource::Chains(files) => files.map(&self.header, RecordAccess::Random).map(Some),
            _ => Ok(None),
        }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.header.name
    }

    /// The table's settings, with the learning rate of the worker that saved it.
    pub fn spec(&self) -> TableSpec {
        self.header.spec
    }

    /// The number of stored rows.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.row_count
    }

    /// The number of steps that had been applied to the table.
    pub fn steps(&self) -> u64 {
        self.header.timeline.step
    }

    /// Passes the ids and up-to-date weights of all stored rows to `visit_rows`, in batches.
    ///
    /// # Errors
    /// `Corrupt` if a file was altered. Batches that were already visited may then be wrong.
    pub fn scan(&self, mut visit_rows: impl FnMut(&[u64], &[f32])) -> Result<()> {
        self.read_weights(|ids, weights| {
            visit_rows(ids, weights);
            Ok(())
        })
    }

    /// Computes the [`Table::digest`](crate::Table::digest) that the table had when it was saved.
    ///
    /// # Errors
    /// `Corrupt` if a file was altered.
    pub fn digest(&self) -> Result<u64> {
        let mut sum = 0u64;
        self.scan(|ids, weights| sum = sum.wrapping_add(digest(ids, weights))).map(|()| sum)
    }

    /// Checks the checksums, and that every row is valid for `header`. Passes each batch's row count to `report_rows`.
    pub(crate) fn verify_rows(
        &self,
        header: &TableHeader,
        report_rows: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let level = Level::new();
        self.read_records(PageCachePolicy::Keep, &mut |ids, rows| {
            header.check_rows(level, ids, rows).and_then(|()| report_rows(ids.len()))
        })
    }

    /// Passes the ids and up-to-date weights to `visit_rows`, in batches.
    pub(crate) fn read_weights(&self, mut visit_rows: impl FnMut(&[u64], &[f32]) -> Result<()>) -> Result<()> {
        let decoder = Decoder::new(&self.header, &self.learning_rates, Level::new(), &mut create_memory())?;
        self.read_records(PageCachePolicy::Keep, &mut |ids, rows| visit_rows(ids, decoder.decode_weights(rows)?))
    }

    /// Passes the counts of the ids that have no row yet to `visit_counts`, in batches.
    pub(crate) fn read_counts(&self, visit_counts: &mut CountVisitor<'_>) -> Result<()> {
        match self.source {
            RowSource::Files(_) => Ok(()),
            RowSource::Chains(ref files) => files.read_counts(visit_counts),
            RowSource::Stream(bytes) => {
                let (mut reader, buffer) = (StreamReader::open(bytes)?.1, &mut [[0; 2]; 1024]);
                while !reader.read_learning_rates(&mut [0.0; 1024])?.is_empty() {}
                while let counts @ [_, ..] = reader.read_counts(buffer)? {
                    visit_counts(counts)?;
                }
                Ok(())
            }
        }
    }

    /// Passes the ids and stored records to `visit_rows`, in batches.
    pub(crate) fn read_records(&self, cache_policy: PageCachePolicy, visit_rows: &mut RowVisitor<'_>) -> Result<()> {
        let width = self.header.width();
        match self.source {
            RowSource::Files(ref parts) => read_parts(parts, width, cache_policy, visit_rows),
            RowSource::Chains(ref files) => files.read_records(&self.header, self.row_count, cache_policy, visit_rows),
            RowSource::Stream(bytes) => {
                let (_, mut reader) = StreamReader::open(bytes)?;
                // A row takes at least 12 bytes.
                let mut block = Block::new(bytes.len() as u64 / 12, width)?;
                while let Some((ids, rows)) = reader.read_rows(&mut block.as_transfer_buffer())? {
                    visit_rows(ids, rows)?;
                }
                Ok(())
            }
        }
    }
}

impl fmt::Debug for SavedTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedTable").field("header", &self.header).field("len", &self.row_count).finish_non_exhaustive()
    }
}
