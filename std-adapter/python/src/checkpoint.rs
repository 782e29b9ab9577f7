//! Checkpoints, opened without a job.

use std::path::PathBuf;

use embersync::{Content, checkpoint};
use numpy::{PyArray1, PyArrayDyn};
use pyo3::prelude::*;

use crate::arrays::{self, Lookup};
use crate::calls::call;
use crate::output_pool::OutputPool;

/// A checkpoint, open for reading. Later saves to its directory do not delete it while this object exists.
#[pyclass(frozen, module = "embersync")]
pub(crate) struct Checkpoint(checkpoint::Checkpoint);

/// Opens the checkpoint in `folder` for serving. It needs no job.
#[pyfunction]
pub(crate) fn open(py: Python<'_>, folder: PathBuf) -> PyResult<Checkpoint> {
    call(py, || checkpoint::Checkpoint::open(folder)).map(Checkpoint)
}

/// Returns the paths of the checkpoints in `directory`, newest first. `open` and `Job.load` accept each of them.
#[pyfunction]
pub(crate) fn list_checkpoints(py: Python<'_>, directory: PathBuf) -> PyResult<Vec<PathBuf>> {
    call(py, || checkpoint::Checkpoint::list(directory))
}

#[pymethods]
impl Checkpoint {
    /// The id that all checkpoints of one run share.
    #[getter]
    fn run_id(&self) -> &str {
        self.0.run_id()
    }

    /// The names of its tables.
    #[getter]
    fn tables(&self) -> Vec<&str> {
        self.0.tables().iter().map(checkpoint::SavedTable::name).collect()
    }

    /// Returns the bytes that each rank passed to `Job.save`.
    fn ranks(&self, py: Python<'_>) -> PyResult<Vec<Vec<u8>>> {
        call(py, || self.0.ranks())
    }

    /// Opens the table `name` for lookups. It is memory-mapped, and each block is verified when it is first read.
    fn table(&self, py: Python<'_>, name: &str) -> PyResult<FrozenTable> {
        call(py, || self.0.table(name)).map(|table| FrozenTable(table, OutputPool::default()))
    }
}

/// A read-only saved table. Any number of threads, and forked children, can use it at once.
///
/// Each call reads exactly one save, and raises `CorruptError` with the file's name if a block that it reads was altered.
#[pyclass(frozen, module = "embersync")]
pub(crate) struct FrozenTable(checkpoint::FrozenTable, OutputPool);

#[pymethods]
impl FrozenTable {
    /// The table's name.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The number of weights in a row.
    #[getter]
    fn dim(&self) -> usize {
        self.0.dim()
    }

    /// The number of ids of a ranged table; None for a hashed one.
    #[getter]
    fn rows(&self) -> Option<u64> {
        self.0.spec().keys.rows()
    }

    /// The number of steps that had been applied to the table.
    #[getter]
    fn steps(&self) -> u64 {
        self.0.steps()
    }

    /// Returns what the training job would have pulled: a row for each of `ids`, or a pooled row for each of `bags`.
    ///
    /// It writes to `out` if that is given. With `missing="zeros"`, an id without a stored row reads as zeros.
    #[pyo3(signature = (ids, bags = None, *, out = None, missing = "init"))]
    fn pull<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        bags: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        missing: &str,
    ) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
        let request = (Lookup::new(ids, bags)?, self.dim());
        let or_zero = arrays::parse_missing(ids.py(), missing)? == Content::WeightsOrZero;
        arrays::read_rows(ids.py(), request, (out, &self.1), |ids, bags, rows| match (bags, or_zero) {
            (None, false) => self.0.pull(ids, rows),
            (None, true) => self.0.pull_or_zero(ids, rows),
            (Some(bags), false) => self.0.pull_bags(ids, bags, rows),
            (Some(bags), true) => self.0.pull_bags_or_zero(ids, bags, rows),
        })
    }

    /// Returns a boolean array of the shape of `ids`: whether each has a stored row.
    fn contains<'py>(&self, ids: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyArrayDyn<bool>>> {
        arrays::read_flags(ids, |ids| self.0.contains(ids))
    }

    /// Returns the int64 ids of all stored rows, in unspecified order.
    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let ids = call(py, || self.0.ids())?;
        Ok(PyArray1::from_vec(py, ids.into_iter().map(u64::cast_signed).collect()))
    }

    /// Switches to the newest checkpoint in the directory that was opened, and returns whether the save changed.
    ///
    /// Calls in other threads complete on the previous save. On an error, the table keeps its current save.
    fn refresh(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.0.refresh())
    }

    /// Returns the number of stored rows.
    fn __len__(&self) -> usize {
        self.0.len() as usize
    }

    fn __repr__(&self) -> String {
        format!("<embersync.FrozenTable {:?} of width {}, at step {}>", self.name(), self.dim(), self.steps())
    }
}
