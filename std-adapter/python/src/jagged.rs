//! The lookup of a TorchRec `KeyedJaggedTensor` in all tables of a collection.
//!
//! The tensor has the same number of bags for each key. A feature is one key's bags in one table, and a table may have
//! several features.

use std::ops::Range;
use std::sync::Arc;

use embersync::{Result, ensure};
use numpy::PyArrayDyn;
use numpy::prelude::*;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::arrays::{Integers, borrow_floats, check_shape, prepare_output};
use crate::calls::to_exception;
use crate::gradient::{Gradient, GradientRows};
use crate::lookup::pull_selections;
use crate::selection::{OwnedBags, Selection, allocate_vector, check_offsets, copy_integers, parse_pooling};
use crate::table::Table;

/// A copy of each table's part of a jagged tensor.
///
/// Pooled, the output has a row for each example, in which the features' pooled rows are concatenated. Otherwise it has
/// a row for each id of each feature.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct JaggedLookup {
    parts: Vec<TablePart>,
    is_pooled: bool,
    /// The shape of the output.
    #[pyo3(get)]
    shape: [usize; 2],
}

/// One table's features. Its selection has all rows of the first feature, then those of the second, and so on.
struct TablePart {
    table: Py<Table>,
    selection: Arc<Selection>,
    feature_count: usize,
}

/// A table, the indices of its keys, its pooling mode or None, and whether an id without a row reads as zeros.
type TableArguments = (Py<Table>, Vec<usize>, Option<PyBackedStr>, bool);

/// The contents of a jagged tensor.
struct JaggedBatch<'a> {
    ids: &'a [u64],
    offsets: &'a [u64],
    weights: Option<&'a [f32]>,
    batch_size: usize,
}

#[pymethods]
impl JaggedLookup {
    /// Looks up the keys of each of `tables`. Either all tables are pooled, or none is.
    ///
    /// Key `k` has the `batch_size` bags of `ids` that start at `offsets[k * batch_size]`.
    #[new]
    fn new(
        tables: Vec<TableArguments>,
        ids: &Bound<'_, PyAny>,
        offsets: &Bound<'_, PyAny>,
        weights: Option<&Bound<'_, PyAny>>,
        batch_size: usize,
    ) -> PyResult<Self> {
        let (py, ids, (offsets, _)) = (ids.py(), Integers::new(ids, "values")?, copy_integers(offsets, "offsets")?);
        let weights = weights.map(|weights| borrow_floats(weights, "weights")).transpose()?;
        let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
        let batch = JaggedBatch { ids: ids.values()?.bits, offsets: &offsets, weights, batch_size };
        Self::select_features(tables, &batch).map_err(|cause| to_exception(py, &cause))
    }

    /// Returns the output, in one round trip. It writes to `out` if that is given.
    #[pyo3(signature = (out = None))]
    fn pull<'py>(&self, py: Python<'py>, out: Option<&Bound<'py, PyAny>>) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
        let first_table = self.parts[0].table.get();
        let mut output = prepare_output(py, &self.shape, out, &first_table.output_pool)?;
        let output_values = output.as_slice_mut()?;
        let pooled_len = if self.is_pooled { output_values.len() } else { 0 };
        let mut pooled_rows = allocate_vector(pooled_len)?;
        pooled_rows.resize(pooled_len, 0.0);
        first_table.job.call(py, |job| {
            let mut remainder = if self.is_pooled { &mut pooled_rows[..] } else { &mut *output_values };
            let slices = self.parts.iter().map(|part| {
                let rows = remainder.split_off_mut(..part.value_count()).unwrap_or_default();
                (part.table.get(), &*part.selection, rows)
            });
            pull_selections(job, &mut slices.collect::<Vec<_>>())?;
            if self.is_pooled {
                let (mut start, mut first_column) = (0, 0);
                for part in &self.parts {
                    self.visit_pooled_rows(part, &mut first_column, |range| {
                        let source = &pooled_rows[start..][..range.len()];
                        output_values[range].copy_from_slice(source);
                        start += source.len();
                    });
                }
            }
            Ok(())
        })?;
        Ok((**output).clone())
    }

    /// Returns each table's part of `rows`, the gradient of the output.
    fn split_gradient(&self, rows: &Bound<'_, PyAny>) -> PyResult<Vec<Gradient>> {
        let (py, rows) = (rows.py(), borrow_floats(rows, "rows")?);
        check_shape(py, "the gradient", rows.shape(), &self.shape)?;
        let (rows, mut start, mut first_column) = (rows.as_slice()?, 0, 0);
        let copy_part = |part: &TablePart| {
            let mut part_rows = allocate_vector(part.value_count())?;
            if self.is_pooled {
                self.visit_pooled_rows(part, &mut first_column, |range| part_rows.extend_from_slice(&rows[range]));
            } else {
                part_rows.extend_from_slice(&rows[start..][..part.value_count()]);
                start += part_rows.len();
            }
            Ok(Gradient { selection: Arc::clone(&part.selection), rows: GradientRows::Copied(part_rows) })
        };
        self.parts.iter().map(copy_part).collect()
    }
}

impl JaggedLookup {
    fn select_features(tables: Vec<TableArguments>, batch: &JaggedBatch<'_>) -> Result<Self> {
        ensure!(!tables.is_empty(), Invalid, "tables must not be empty");
        batch.check_lengths(tables.iter().flat_map(|(_, keys, ..)| keys).copied().max().unwrap_or(0))?;
        let (is_pooled, mut parts) = (tables[0].2.is_some(), Vec::with_capacity(tables.len()));
        for (table, keys, mode, missing_as_zeros) in tables {
            ensure!(mode.is_some() == is_pooled, Invalid, "either all tables must have a mode, or none");
            let selection = batch.select_keys(&keys, mode.as_deref())?.with_missing_as_zeros(missing_as_zeros);
            parts.push(TablePart { table, selection: Arc::new(selection), feature_count: keys.len() });
        }
        let shape = if is_pooled {
            [batch.batch_size, parts.iter().map(|part| part.feature_count * part.dim()).sum()]
        } else {
            let dim = parts[0].dim();
            ensure!(parts.iter().all(|part| part.dim() == dim), Invalid, "unpooled tables must have the same dim");
            [parts.iter().map(|part| part.selection.row_count()).sum(), dim]
        };
        Ok(Self { parts, is_pooled, shape })
    }

    /// Calls `visit` with the range in the pooled output of each row of `part`, and advances `first_column` past it.
    fn visit_pooled_rows(&self, part: &TablePart, first_column: &mut usize, mut visit: impl FnMut(Range<usize>)) {
        let ([batch_size, width], dim) = (self.shape, part.dim());
        for _ in 0..part.feature_count {
            (0..batch_size).map(|example| example * width + *first_column).for_each(|start| visit(start..start + dim));
            *first_column += dim;
        }
    }
}

impl TablePart {
    fn dim(&self) -> usize {
        self.table.get().table.dim()
    }

    fn value_count(&self) -> usize {
        self.selection.row_count() * self.dim()
    }
}

impl JaggedBatch<'_> {
    /// Fails unless the offsets and weights fit the ids, and the key with index `max_key` exists.
    fn check_lengths(&self, max_key: usize) -> Result<()> {
        let (id_count, batch_size) = (self.ids.len(), self.batch_size);
        // As in TorchRec, ids after the last bag are ignored.
        check_offsets(self.offsets, self.offsets.last().map_or(0, |&end| id_count.min(end as usize)))?;
        let (bag_count, weight_count) = (self.offsets.len() - 1, self.weights.map_or(id_count, <[f32]>::len));
        ensure!(
            max_key.saturating_add(1).saturating_mul(batch_size) <= bag_count,
            Invalid("a jagged tensor has too few bags"),
            "key {max_key} is outside a jagged tensor with {bag_count} bags and a batch size of {batch_size}"
        );
        ensure!(
            weight_count == id_count,
            Invalid("weights must have one entry per id"),
            "weights must have length {id_count}, got {weight_count}"
        );
        Ok(())
    }

    /// Concatenates the bags of `keys`. They are pooled by `mode`, or not at all.
    fn select_keys(&self, keys: &[usize], mode: Option<&str>) -> Result<Selection> {
        let (mut ids, mut weights) = (Vec::new(), self.weights.map(|_| Vec::new()));
        let mut offsets = Vec::with_capacity(mode.map_or(0, |_| keys.len() * self.batch_size + 1));
        for key in keys {
            let bounds = &self.offsets[key * self.batch_size..][..=self.batch_size];
            let positions = bounds[0] as usize..bounds[self.batch_size] as usize;
            if mode.is_some() {
                offsets.extend(bounds[..self.batch_size].iter().map(|offset| offset - bounds[0] + ids.len() as u64));
            }
            if let (Some(weights), Some(all_weights)) = (&mut weights, self.weights) {
                weights.extend_from_slice(&all_weights[positions.clone()]);
            }
            ids.extend_from_slice(&self.ids[positions]);
        }
        let Some(mode) = mode else { return Ok(Selection::for_rows(ids, None)) };
        offsets.push(ids.len() as u64);
        Selection::for_bags(ids, OwnedBags { offsets, weights, pooling: parse_pooling(mode)? }, None)
    }
}
