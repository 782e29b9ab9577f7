//! A saved table for serving, which can switch to newer saves.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::frozen_rows::FrozenRows;
use super::origin::Origin;
use super::reader::Checkpoint;
use super::saved::SavedTable;
use crate::{Bags, Level, Result, TableSpec, ensure, error};

/// A read-only saved table. Any number of threads can use it concurrently, and each call reads exactly one save.
///
/// Ids may be unsorted or repeated. A method that takes them returns `OutOfRange` for an id outside a ranged table,
/// and `Corrupt`, with the file's name, if a block that it reads was altered.
pub struct FrozenTable {
    name: String,
    dim: usize,
    level: Level,
    /// It is lock-free, so lookups never wait for a refresh, and a forked child can use it.
    current: ArcSwap<Save>,
}

/// The table in one save.
struct Save {
    rows: FrozenRows,
    /// `None` for a copy from [`SavedTable::freeze`].
    origin: Option<Origin>,
}

impl Checkpoint {
    /// Opens the table `name` for lookups. It memory-maps the table's files, and verifies each block when it is first
    /// read. A table of format version 1 is verified and read into memory instead.
    ///
    /// Later saves do not prune the checkpoint while it is mapped.
    ///
    /// # Errors
    /// `Mismatch` if there is no such table, `Corrupt` if a file was altered, and `Full` if memory runs out.
    pub fn table(&self, name: &str) -> Result<FrozenTable> {
        Save::open(self, name).map(FrozenTable::new)
    }
}

impl SavedTable<'_> {
    /// Verifies the table and reads its weights into memory. The result uses no file, and cannot be refreshed.
    ///
    /// # Errors
    /// `Corrupt` if a file was altered, and `Full` if memory runs out.
    pub fn freeze(&self) -> Result<FrozenTable> {
        FrozenRows::read_into_memory(self).map(|rows| FrozenTable::new(Save { rows, origin: None }))
    }
}

impl Save {
    fn open(checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        let rows = FrozenRows::open(checkpoint, checkpoint.find_table(name)?)?;
        Ok(Self { rows, origin: Some(checkpoint.origin.clone()) })
    }
}

impl FrozenTable {
    fn new(save: Save) -> Self {
        let (name, dim) = (save.rows.header.name.to_string(), save.rows.header.spec.dim);
        Self { name, dim, level: Level::new(), current: ArcSwap::from_pointee(save) }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of weights in a row.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The table's settings.
    pub fn spec(&self) -> TableSpec {
        self.current.load().rows.header.spec
    }

    /// The number of stored rows.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.current.load().rows.row_count
    }

    /// The number of steps that had been applied to the table.
    pub fn steps(&self) -> u64 {
        self.current.load().rows.header.timeline.step
    }

    /// Fills `rows` with the weights that the training job would have pulled for `ids`, including unseen ids.
    ///
    /// # Errors
    /// `Invalid` unless `rows` has `ids.len() * dim` values.
    pub fn pull(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.current.load().rows.pull(ids, false, rows)
    }

    /// Like [`pull`](Self::pull), but ids without a stored row read as zeros.
    pub fn pull_or_zero(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.current.load().rows.pull(ids, true, rows)
    }

    /// Reads one pooled row for each of the `bags` of `ids` into `pooled`, bit-identical to the training job's.
    ///
    /// # Errors
    /// `Invalid` if `bags` does not divide `ids`, or unless `pooled` has `dim` values for each bag.
    pub fn pull_bags(&self, ids: &[u64], bags: Bags<'_>, pooled: &mut [f32]) -> Result<()> {
        self.pool_rows(ids, bags, false, pooled)
    }

    /// Like [`pull_bags`](Self::pull_bags), but ids without a stored row read as zeros. They still count in a mean.
    pub fn pull_bags_or_zero(&self, ids: &[u64], bags: Bags<'_>, pooled: &mut [f32]) -> Result<()> {
        self.pool_rows(ids, bags, true, pooled)
    }

    fn pool_rows(&self, ids: &[u64], bags: Bags<'_>, or_zero: bool, pooled: &mut [f32]) -> Result<()> {
        let save = self.current.load();
        let look_up = &mut |ids: &[u64], rows: &mut [f32]| save.rows.pull(ids, or_zero, rows);
        bags.pool_lookups(self.level, (&self.name, self.dim), ids, pooled, look_up)
    }

    /// Returns, for each of `ids`, whether it has a stored row.
    pub fn contains(&self, ids: &[u64]) -> Result<Vec<bool>> {
        self.current.load().rows.contains(ids)
    }

    /// Returns the ids of all stored rows, in unspecified order.
    ///
    /// # Errors
    /// `Full` if memory runs out.
    pub fn ids(&self) -> Result<Vec<u64>> {
        self.current.load().rows.list_ids()
    }

    /// Switches to the newest checkpoint in the directory that was passed to [`Checkpoint::open`], and returns whether
    /// that is another one. Calls that have started complete on the previous save.
    ///
    /// # Errors
    /// Those of [`Checkpoint::open`] and [`Checkpoint::table`], `Mismatch` if the table now has another width, and
    /// `Invalid` for a table from [`SavedTable::freeze`]. The table then stays on its current save.
    pub fn refresh(&self) -> Result<bool> {
        let (name, mut has_switched) = (&self.name, false);
        loop {
            let current = self.current.load_full();
            let origin = current.origin.as_ref();
            let origin = origin.ok_or_else(|| error!(Invalid, "table {name} is a copy, which cannot be refreshed"))?;
            let Some(checkpoint) = Checkpoint::open_if_newer(origin)? else { return Ok(has_switched) };
            let (saved_dim, path) = (checkpoint.find_table(name)?.spec().dim, checkpoint.path().display());
            ensure!(
                saved_dim == self.dim,
                Mismatch,
                "table {name} has a width of {saved_dim} in {path}, not {}",
                self.dim
            );
            // If a concurrent refresh has switched first, its save may be the newer one.
            let previous = self.current.compare_and_swap(&current, Arc::new(Save::open(&checkpoint, name)?));
            if Arc::ptr_eq(&previous, &current) {
                return Ok(true);
            }
            has_switched = true;
        }
    }
}

impl fmt::Debug for FrozenTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = &self.current.load().rows;
        f.debug_struct("FrozenTable")
            .field("header", &rows.header)
            .field("len", &rows.row_count)
            .finish_non_exhaustive()
    }
}
