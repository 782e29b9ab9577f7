//! The Python class of a table.

use std::collections::BTreeMap;

use embersync::{Bags, Keys, Pull, Result};
use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyArrayDyn};
use pyo3::prelude::*;

use crate::arrays::{self, InputRows, IntegerSlice, Integers, Lookup};
use crate::handle::JobHandle;
use crate::output_pool::OutputPool;
use crate::settings;

/// One worker's handle to a table.
///
/// Ids are integers of any type, in an array or list of any shape. They may be unsorted, repeated or empty. A call
/// that is rejected for its arguments changes nothing, and the job stays usable.
#[pyclass(frozen, module = "embersync")]
pub(crate) struct Table {
    pub(crate) job: JobHandle,
    pub(crate) table: embersync::Table,
    pub(crate) output_pool: OutputPool,
}

type Rows<'py> = Bound<'py, PyArrayDyn<f32>>;

impl Table {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        operation: impl FnOnce(&embersync::Table) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.job.call(py, |_| operation(&self.table))
    }

    pub(crate) fn create_pull<'a>(&self, ids: &'a [u64], bags: Option<Bags<'a>>, out: &'a mut [f32]) -> Pull<'a> {
        match bags {
            Some(bags) => self.table.bags(ids, bags, out),
            None => self.table.rows(ids, out),
        }
    }

    pub(crate) fn stage_gradients(
        &self,
        (ids, bags, gradients): (IntegerSlice<'_>, Option<Bags<'_>>, &[f32]),
    ) -> Result<()> {
        let result = match bags {
            Some(bags) => self.table.push_bags(ids.bits, bags, gradients),
            None => self.table.push(ids.bits, gradients),
        };
        result.map_err(|cause| ids.add_signed_id(cause))
    }

    /// Calls `write` with `ids` and `values`, which must have a row of `width` floats for each id.
    fn assign_rows<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        (values, width): (&Bound<'py, PyAny>, usize),
        write: fn(&embersync::Table, &[u64], &[f32]) -> Result<()>,
    ) -> PyResult<()> {
        let input_rows = InputRows::new(Lookup::new(ids, None)?, width, values, "values")?;
        let (ids, _, rows) = input_rows.as_slices()?;
        self.call(values.py(), |table| write(table, ids.bits, rows).map_err(|cause| ids.add_signed_id(cause)))
    }

    fn get_width_with_state(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.dim() + self.state_len(py)?)
    }
}

#[pymethods]
impl Table {
    /// The table's name.
    #[getter]
    fn name(&self) -> &str {
        self.table.name()
    }

    /// The number of weights in a row.
    #[getter]
    fn dim(&self) -> usize {
        self.table.dim()
    }

    /// The number of ids of a ranged table; None for a hashed one.
    #[getter]
    fn rows(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(match self.call(py, embersync::Table::spec)?.keys {
            Keys::Ranged { rows, .. } => Some(rows),
            Keys::Hashed => None,
        })
    }

    /// The number of steps with a gradient that admit an id.
    #[getter]
    fn min_count(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.call(py, embersync::Table::spec)?.lifecycle.min_count)
    }

    /// The number of steps without an update after which a row expires, or None.
    #[getter]
    fn ttl_steps(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(self.call(py, embersync::Table::spec)?.lifecycle.ttl_steps)
    }

    /// The number of rows beyond which the oldest are evicted, or None.
    #[getter]
    fn max_rows(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(self.call(py, embersync::Table::spec)?.lifecycle.max_rows)
    }

    /// Returns the numbers of "admitted", "expired" and "evicted" rows.
    fn read_lifecycle_counters(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, u64>> {
        let counters = self.call(py, embersync::Table::read_lifecycle_counters)?;
        Ok([("admitted", counters.admitted), ("expired", counters.expired), ("evicted", counters.evicted)].into())
    }

    /// The number of floats of optimizer state in a row.
    #[getter]
    fn state_len(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, embersync::Table::state_len)
    }

    /// The number of steps that were applied to the table.
    #[getter]
    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, embersync::Table::steps)
    }

    /// The learning rate of this worker's next steps.
    #[getter]
    fn lr(&self, py: Python<'_>) -> PyResult<f64> {
        Ok(settings::widen_float(self.call(py, embersync::Table::spec)?.lr))
    }

    #[setter]
    fn set_lr(&self, py: Python<'_>, lr: f32) -> PyResult<()> {
        self.call(py, |table| table.set_lr(lr))
    }

    /// The table's optimizer, with this worker's learning rate; None if it has none.
    #[getter]
    fn optimizer<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let spec = self.call(py, embersync::Table::spec)?;
        spec.optimizer.map(|optimizer| settings::create_optimizer_settings(py, optimizer, spec.lr)).transpose()
    }

    /// Attaches `optimizer` to a table that was declared without one, and keeps its weights.
    fn set_optimizer(&self, optimizer: &Bound<'_, PyAny>) -> PyResult<()> {
        let (native_optimizer, lr) = settings::extract_optimizer(optimizer)?;
        self.call(optimizer.py(), |table| table.set_optimizer(native_optimizer, lr))
    }

    /// Returns a row for each of `ids`, or a pooled row for each of `bags`. It writes to `out` if that is given.
    ///
    /// An id without a row reads as its initial values, or with `missing="zeros"` as zeros.
    #[pyo3(signature = (ids, bags = None, *, out = None, missing = "init"))]
    fn pull<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        bags: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        missing: &str,
    ) -> PyResult<Rows<'py>> {
        let (job, request) = (self.job.get(ids.py())?, (Lookup::new(ids, bags)?, self.dim()));
        let (out, content) = ((out, &self.output_pool), arrays::parse_missing(ids.py(), missing)?);
        arrays::read_rows(ids.py(), request, out, |ids, bags, rows| {
            job.pull(&mut [self.create_pull(ids, bags, rows).content(content)])
        })
    }

    /// Returns a boolean array of the shape of `ids`: whether each was pushed to or assigned, and not removed since.
    fn contains<'py>(&self, ids: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyArrayDyn<bool>>> {
        self.job.get(ids.py())?;
        arrays::read_flags(ids, |ids| self.table.contains(ids))
    }

    /// Removes the rows of `ids` immediately, with their optimizer state. They then behave as if never written.
    ///
    /// In a synchronous job every worker must call this, possibly with no ids.
    fn remove(&self, ids: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, ids) = (ids.py(), Integers::new(ids, "ids")?);
        let ids = ids.values()?;
        self.call(py, |table| table.remove(ids.bits).map_err(|cause| ids.add_signed_id(cause)))
    }

    /// Returns the weights of each of `ids`, followed by its optimizer state.
    fn pull_with_state<'py>(&self, ids: &Bound<'py, PyAny>) -> PyResult<Rows<'py>> {
        let request = (Lookup::new(ids, None)?, self.get_width_with_state(ids.py())?);
        arrays::read_rows(ids.py(), request, (None, &self.output_pool), |ids, _, rows| {
            self.table.pull_with_state(ids, rows)
        })
    }

    /// Stages `gradients` until the job's next step: one for each row that `pull(ids, bags)` returns.
    #[pyo3(signature = (ids, gradients, bags = None))]
    fn push<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        gradients: &Bound<'py, PyAny>,
        bags: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let input_rows = InputRows::new(Lookup::new(ids, bags)?, self.dim(), gradients, "gradients")?;
        let slices = input_rows.as_slices()?;
        self.call(ids.py(), |_| self.stage_gradients(slices))
    }

    /// Discards the gradients that this worker has pushed to the table since the last step.
    fn discard(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, embersync::Table::discard)
    }

    /// Overwrites the weights of `ids` with `values` immediately, and keeps the optimizer state.
    ///
    /// For a repeated id the last value is used. In a synchronous job every worker must call this, possibly with no
    /// ids, and higher ranks overwrite lower ones.
    fn assign<'py>(&self, ids: &Bound<'py, PyAny>, values: &Bound<'py, PyAny>) -> PyResult<()> {
        self.assign_rows(ids, (values, self.dim()), embersync::Table::assign)
    }

    /// As `assign`, for weights that training starts from: it also sets FTRL's state, so that an update keeps them.
    fn assign_pretrained<'py>(&self, ids: &Bound<'py, PyAny>, values: &Bound<'py, PyAny>) -> PyResult<()> {
        self.assign_rows(ids, (values, self.dim()), embersync::Table::assign_pretrained)
    }

    /// As `assign`, with `values` in the layout that `pull_with_state` returns.
    fn assign_with_state<'py>(&self, ids: &Bound<'py, PyAny>, values: &Bound<'py, PyAny>) -> PyResult<()> {
        self.assign_rows(ids, (values, self.get_width_with_state(ids.py())?), embersync::Table::assign_with_state)
    }

    /// Returns the int64 ids and the weights of all written rows, in unspecified order.
    #[allow(clippy::type_complexity, reason = "it is two arrays")]
    fn written<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyArray1<i64>>, Bound<'py, PyArray2<f32>>)> {
        let (mut all_ids, mut all_rows) = (Vec::<i64>::new(), Vec::new());
        self.call(py, |table| {
            let count = table.len()? as usize;
            let reservation = all_ids.try_reserve_exact(count).and(all_rows.try_reserve_exact(count * table.dim()));
            reservation.map_err(|_| embersync::error!(Full, "out of memory: cannot copy {count} rows"))?;
            table.scan(|ids, rows| {
                all_ids.extend_from_slice(bytemuck::cast_slice(ids));
                all_rows.extend_from_slice(rows);
            })
        })?;
        let shape = [all_ids.len(), self.dim()];
        Ok((PyArray1::from_vec(py, all_ids), PyArray1::from_vec(py, all_rows).reshape(shape)?))
    }

    /// Returns a hash of the ids and weights of all written rows, which is independent of the sharding.
    fn digest(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, embersync::Table::digest)
    }

    /// Returns the number of rows that were pushed to or assigned, and not removed since.
    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.call(py, embersync::Table::len)? as usize)
    }

    /// Returns true, although `len` may be 0.
    fn __bool__(&self) -> bool {
        true
    }

    fn __repr__(&self) -> String {
        format!("<embersync.Table {:?} of width {}>", self.name(), self.dim())
    }
}
