//! The gradients that modules keep between a backward pass and the optimizer's step.

use std::borrow::Cow;
use std::sync::Arc;

use embersync::{Bags, Pooling, Result};
use numpy::prelude::*;
use numpy::{PyArray1, PyArray2};
use pyo3::prelude::*;

use crate::arrays::{Floats, IntegerSlice, borrow_floats};
use crate::calls::create_invalid_error;
use crate::handle::JobHandle;
use crate::selection::{Selection, allocate_vector, collect_vector, copy_floats, copy_integers};
use crate::table::Table;

/// The result of one backward pass through one lookup: a row for each id, or for each bag.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct Gradient {
    pub(crate) selection: Arc<Selection>,
    pub(crate) rows: GradientRows,
}

pub(crate) enum GradientRows {
    Copied(Vec<f32>),
    /// A Python function that returns the rows as an array.
    Deferred(Py<PyAny>),
}

/// A gradient whose rows are in host memory.
struct FetchedGradient<'a, 'py> {
    selection: &'a Selection,
    copied_rows: &'a [f32],
    deferred_rows: Option<Floats<'py>>,
}

/// The arguments of a push.
struct Push<'a> {
    ids: Cow<'a, [u64]>,
    bags: Option<Bags<'a>>,
    rows: Cow<'a, [f32]>,
}

/// A table, its learning rate, and its gradients.
pub(crate) type TableUpdate<'py> = (Bound<'py, Table>, f32, Vec<Bound<'py, Gradient>>);

#[pymethods]
impl Gradient {
    /// Copies `rows`, which has a row for each of `ids`.
    #[new]
    fn new(ids: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>) -> PyResult<Self> {
        let selection = Arc::new(Selection::for_rows(copy_integers(ids, "ids")?.0, None));
        Ok(Self { selection, rows: GradientRows::Copied(copy_floats(rows, "rows")?) })
    }

    /// Returns this gradient multiplied by `factor`.
    fn scale(&self, py: Python<'_>, factor: f32) -> PyResult<Self> {
        let rows = collect_vector(self.fetch_rows(py)?.rows()?.iter().map(|value| value * factor))?;
        Ok(Self { selection: Arc::clone(&self.selection), rows: GradientRows::Copied(rows) })
    }
}

impl Gradient {
    fn fetch_rows<'py>(&self, py: Python<'py>) -> PyResult<FetchedGradient<'_, 'py>> {
        let (copied_rows, deferred_rows) = match &self.rows {
            GradientRows::Copied(rows) => (&rows[..], None),
            GradientRows::Deferred(get_rows) => (&[][..], Some(borrow_floats(&get_rows.bind(py).call0()?, "rows")?)),
        };
        Ok(FetchedGradient { selection: &self.selection, copied_rows, deferred_rows })
    }
}

impl FetchedGradient<'_, '_> {
    fn rows(&self) -> PyResult<&[f32]> {
        self.deferred_rows.as_ref().map_or(Ok(self.copied_rows), |rows| Ok(rows.as_slice()?))
    }

    /// Returns the push for a table of width `dim`. As in torch, the rows of padding and of empty bags are ignored.
    fn create_push(&self, py: Python<'_>, dim: usize) -> PyResult<Push<'_>> {
        let (selection, rows) = (self.selection, self.rows()?);
        let (row_count, value_count) = (selection.row_count(), rows.len());
        if dim == 0 || row_count.checked_mul(dim) != Some(value_count) {
            let message =
                format_args!("a gradient must have {row_count} rows of {dim} floats, got {value_count} floats");
            return Err(create_invalid_error(py, message));
        }
        let mut push = Push { ids: selection.ids().into(), bags: selection.bags(), rows: rows.into() };
        if let Some(padding_id) = selection.padding_id() {
            let (mut kept_ids, mut kept_rows) = (allocate_vector(row_count)?, allocate_vector(value_count)?);
            for (&id, row) in selection.ids().iter().zip(rows.chunks_exact(dim)).filter(|(id, _)| **id != padding_id) {
                kept_ids.push(id);
                kept_rows.extend_from_slice(row);
            }
            (push.ids, push.rows) = (kept_ids.into(), kept_rows.into());
        }
        let offsets = push.bags.map_or(&[][..], |bags| bags.offsets);
        for (bag, (bounds, row)) in offsets.windows(2).zip(rows.chunks_exact(dim)).enumerate() {
            // The table would reject such a row.
            if bounds[0] == bounds[1] && !row.iter().all(|value| (value * value).is_finite()) {
                push.rows.to_mut()[bag * dim..][..dim].fill(0.0);
            }
        }
        Ok(push)
    }
}

/// Stages `updates` and commits the step. If an update is rejected, the step is committed without any of them, so
/// that this worker stays synchronized with the others.
pub(crate) fn push_and_step(py: Python<'_>, job: &JobHandle, updates: &[TableUpdate<'_>]) -> PyResult<()> {
    let mut has_stepped = false;
    let mut try_step = || {
        let mut fetched_gradients = Vec::with_capacity(updates.len());
        for (table, _, gradients) in updates {
            for gradient in gradients {
                fetched_gradients.push((table.get().table.dim(), gradient.get().fetch_rows(py)?));
            }
        }
        let pushes = fetched_gradients.iter().map(|(dim, gradient)| gradient.create_push(py, *dim));
        let pushes = pushes.collect::<PyResult<Vec<_>>>()?;
        let tables: Vec<_> = updates.iter().map(|(table, lr, gradients)| (table.get(), *lr, gradients.len())).collect();
        has_stepped = true;
        job.call(py, |job| {
            let staging_result = stage_pushes(&tables, &pushes);
            if staging_result.is_err() {
                // A table that cannot discard has nothing staged, or fails the step too.
                tables.iter().for_each(|(table, ..)| drop(table.table.discard()));
            }
            job.step().and(staging_result)
        })
    };
    let result = try_step();
    if has_stepped { result } else { job.call(py, embersync::Job::step).and(result) }
}

/// Stages `pushes`. Each of `tables` has its learning rate, and its number of consecutive pushes.
fn stage_pushes(tables: &[(&Table, f32, usize)], pushes: &[Push<'_>]) -> Result<()> {
    let mut pushes = pushes.iter();
    for &(table, lr, push_count) in tables {
        table.table.set_lr(lr)?;
        if push_count == 0 {
            table.table.push(&[], &[])?;
        }
        for push in pushes.by_ref().take(push_count) {
            table.stage_gradients((IntegerSlice::from_signed(&push.ids), push.bags, &push.rows))?;
        }
    }
    Ok(())
}

/// Returns the distinct ids of `gradients` in ascending order, and the sum of the rows of `dim` floats of each.
#[pyfunction]
#[allow(clippy::type_complexity, reason = "it is two arrays")]
pub(crate) fn sum_gradients<'py>(
    py: Python<'py>,
    gradients: Vec<Bound<'py, Gradient>>,
    dim: usize,
) -> PyResult<(Bound<'py, PyArray1<i64>>, Bound<'py, PyArray2<f32>>)> {
    let fetched_gradients = gradients.iter().map(|gradient| gradient.get().fetch_rows(py));
    let fetched_gradients = fetched_gradients.collect::<PyResult<Vec<_>>>()?;
    let pushes = fetched_gradients.iter().map(|gradient| gradient.create_push(py, dim));
    let pushes = pushes.collect::<PyResult<Vec<_>>>()?;

    // An id, a factor and a row for each occurrence of an id.
    let mut terms: Vec<(i64, f32, &[f32])> = allocate_vector(pushes.iter().map(|push| push.ids.len()).sum())?;
    for Push { ids, bags, rows } in &pushes {
        for (index, row) in rows.chunks_exact(dim).enumerate() {
            let positions = bags.map_or(index..index + 1, |bags| bags.offsets[index]..bags.offsets[index + 1]);
            let is_mean = bags.is_some_and(|bags| bags.pooling == Pooling::Mean);
            let scale = if is_mean { 1.0 / positions.len() as f32 } else { 1.0 };
            let get_weight = |position| bags.and_then(|bags| bags.weights).map_or(1.0, |weights| weights[position]);
            terms.extend(positions.map(|position| (ids[position].cast_signed(), get_weight(position) * scale, row)));
        }
    }
    terms.sort_by_key(|&(id, ..)| id);
    let groups = terms.chunk_by(|first, second| first.0 == second.0);
    let ids: Vec<i64> = groups.clone().map(|group| group[0].0).collect();
    let mut sums = allocate_vector(ids.len().saturating_mul(dim))?;
    for group in groups {
        let start = sums.len();
        sums.resize(start + dim, 0f32);
        for &(_, factor, row) in group {
            sums[start..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value * factor);
        }
    }
    let shape = [ids.len(), dim];
    Ok((PyArray1::from_vec(py, ids), PyArray1::from_vec(py, sums).reshape(shape)?))
}
