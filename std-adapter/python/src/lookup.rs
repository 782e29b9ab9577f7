//! One module's lookup, from its arguments to its gradient.

use std::sync::Arc;

use embersync::{Job, Result};
use numpy::{PyArrayDyn, PyReadwriteArrayDyn};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::arrays::{IntegerSlice, prepare_output};
use crate::calls::{create_invalid_error, to_exception};
use crate::gradient::{Gradient, GradientRows};
use crate::selection::{OwnedBags, Selection, collect_vector, copy_floats, copy_integers, parse_pooling};
use crate::table::Table;

type Rows<'py> = Bound<'py, PyArrayDyn<f32>>;

/// The offsets or None, the weights or None, the mode, and whether the offsets include the end of the last bag.
type BagArguments<'py> = (Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>, PyBackedStr, bool);

/// A copy of the arguments of `torch.nn.Embedding` or `torch.nn.EmbeddingBag`, for one table.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct TableLookup {
    table: Py<Table>,
    selection: Arc<Selection>,
    /// The shape of the output.
    #[pyo3(get)]
    shape: Vec<usize>,
}

#[pymethods]
impl TableLookup {
    /// Looks up a row for each of `ids`. `padding_id`, which may be negative, receives no gradient.
    #[staticmethod]
    fn for_rows(
        table: Py<Table>,
        ids: &Bound<'_, PyAny>,
        padding_id: Option<i128>,
        missing_as_zeros: bool,
    ) -> PyResult<Self> {
        let (ids, mut shape) = copy_integers(ids, "ids")?;
        shape.push(table.get().table.dim());
        let selection = Selection::for_rows(ids, padding_id.map(|id| id as u64));
        Ok(Self { table, selection: Arc::new(selection.with_missing_as_zeros(missing_as_zeros)), shape })
    }

    /// Looks up a pooled row for each bag. The bags are the rows of `ids`, or else start at the offsets.
    #[staticmethod]
    fn for_bags(
        table: Py<Table>,
        ids: &Bound<'_, PyAny>,
        padding_id: Option<i128>,
        missing_as_zeros: bool,
        bags: BagArguments<'_>,
    ) -> PyResult<Self> {
        let (offsets, weights, mode, has_last_offset) = bags;
        let (py, (ids, id_shape)) = (ids.py(), copy_integers(ids, "ids")?);
        let offsets = match (&*id_shape, offsets.map(|offsets| copy_integers(&offsets, "offsets")).transpose()?) {
            (&[bag_count, bag_len], None) => collect_vector((0..bag_count + 1).map(|bag| (bag * bag_len) as u64))?,
            ([_], Some((mut offsets, shape))) if shape.len() == 1 => {
                offsets.extend((!has_last_offset).then_some(ids.len() as u64));
                offsets
            }
            ([_], Some((_, shape))) => {
                return Err(create_invalid_error(py, format_args!("offsets must have one dimension, got {shape:?}")));
            }
            _ => {
                let message = format_args!(
                    "ids must have one dimension and offsets, or two dimensions and no offsets, got {id_shape:?}"
                );
                return Err(create_invalid_error(py, message));
            }
        };
        let weights = weights.map(|weights| copy_floats(&weights, "per_sample_weights")).transpose()?;
        let selection = parse_pooling(&mode)
            .and_then(|pooling| {
                Selection::for_bags(ids, OwnedBags { offsets, weights, pooling }, padding_id.map(|id| id as u64))
            })
            .map_err(|cause| to_exception(py, &cause))?;
        let shape = vec![selection.row_count(), table.get().table.dim()];
        Ok(Self { table, selection: Arc::new(selection.with_missing_as_zeros(missing_as_zeros)), shape })
    }

    /// Returns the rows. It writes to `out` if that is given.
    #[pyo3(signature = (out = None))]
    fn pull<'py>(&self, py: Python<'py>, out: Option<&Bound<'py, PyAny>>) -> PyResult<Rows<'py>> {
        let (table, mut output) = (self.table.get(), self.prepare_output(py, out)?);
        let rows = output.as_slice_mut()?;
        table.job.call(py, |job| pull_selections(job, &mut [(table, &self.selection, rows)]))?;
        Ok((**output).clone())
    }

    /// Returns a gradient with a copy of `rows`, the gradient of the output.
    fn copy_gradient(&self, rows: &Bound<'_, PyAny>) -> PyResult<Gradient> {
        Ok(Gradient { selection: Arc::clone(&self.selection), rows: GradientRows::Copied(copy_floats(rows, "rows")?) })
    }

    /// Returns a gradient that calls `get_rows` whenever it needs the gradient of the output.
    fn defer_gradient(&self, get_rows: Py<PyAny>) -> Gradient {
        Gradient { selection: Arc::clone(&self.selection), rows: GradientRows::Deferred(get_rows) }
    }
}

impl TableLookup {
    fn prepare_output<'py>(
        &self,
        py: Python<'py>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<PyReadwriteArrayDyn<'py, f32>> {
        prepare_output(py, &self.shape, out, &self.table.get().output_pool)
    }
}

/// Returns `lookup.pull(out)` for each of `parts`, in one round trip. A table can appear only once.
#[pyfunction]
pub(crate) fn pull_lookups<'py>(
    py: Python<'py>,
    parts: Vec<(Bound<'py, TableLookup>, Option<Bound<'py, PyAny>>)>,
) -> PyResult<Vec<Rows<'py>>> {
    let Some((first_lookup, _)) = parts.first() else { return Ok(Vec::new()) };
    let outputs = parts.iter().map(|(lookup, out)| lookup.get().prepare_output(py, out.as_ref()));
    let mut outputs = outputs.collect::<PyResult<Vec<_>>>()?;
    let mut slices = Vec::with_capacity(parts.len());
    for ((lookup, _), output) in parts.iter().zip(&mut outputs) {
        slices.push((lookup.get().table.get(), &*lookup.get().selection, output.as_slice_mut()?));
    }
    first_lookup.get().table.get().job.call(py, |job| pull_selections(job, &mut slices))?;
    Ok(outputs.iter().map(|output| (***output).clone()).collect())
}

/// Reads each selection of `parts` from its table into its output, in one round trip.
pub(crate) fn pull_selections(job: &Job, parts: &mut [(&Table, &Selection, &mut [f32])]) -> Result<()> {
    let pulls = parts.iter_mut().map(|(table, selection, rows)| {
        table.create_pull(selection.ids(), selection.bags(), rows).content(selection.content())
    });
    let result = job.pull(&mut pulls.collect::<Vec<_>>());
    result.map_err(|cause| {
        parts
            .iter()
            .fold(cause, |cause, (_, selection, _)| IntegerSlice::from_signed(selection.ids()).add_signed_id(cause))
    })
}
