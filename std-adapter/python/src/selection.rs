//! The ids and bags of a module's lookup. They are copies, since the caller may overwrite its tensors before the step.

use embersync::{Bags, Content, Pooling, Result, ensure, error};
use numpy::prelude::*;
use numpy::{PyArray1, PyArray2};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::arrays::{Integers, borrow_floats, try_cast_contiguous};

/// The ids of one lookup in one table, and their grouping into bags.
pub(crate) struct Selection {
    ids: Vec<u64>,
    bags: Option<OwnedBags>,
    /// An id among `ids` that receives no gradient. Bags never contain it.
    padding_id: Option<u64>,
    content: Content,
}

/// The owned form of [`Bags`].
pub(crate) struct OwnedBags {
    pub(crate) offsets: Vec<u64>,
    pub(crate) weights: Option<Vec<f32>>,
    pub(crate) pooling: Pooling,
}

impl Selection {
    /// Selects a row for each of `ids`.
    pub(crate) fn for_rows(ids: Vec<u64>, padding_id: Option<u64>) -> Self {
        Self { padding_id: padding_id.filter(|id| ids.contains(id)), ids, bags: None, content: Content::Weights }
    }

    /// Selects a pooled row for each of `bags`, without the occurrences of `padding_id`.
    pub(crate) fn for_bags(mut ids: Vec<u64>, mut bags: OwnedBags, padding_id: Option<u64>) -> Result<Self> {
        check_offsets(&bags.offsets, ids.len())?;
        let weight_count = bags.weights.as_ref().map_or(ids.len(), Vec::len);
        ensure!(
            weight_count == ids.len(),
            Invalid("weights must have one entry per id"),
            "weights must have length {}, got {weight_count}",
            ids.len()
        );
        if let Some(padding_id) = padding_id {
            bags.remove_id(&mut ids, padding_id);
        }
        // Pooling one row changes nothing, and a table reads and sums plain rows faster.
        let is_one_hot = bags.weights.is_none() && bags.offsets.iter().copied().eq(0..ids.len() as u64 + 1);
        Ok(Self { ids, bags: (!is_one_hot).then_some(bags), padding_id: None, content: Content::Weights })
    }

    /// With `missing_as_zeros`, an id without a row reads as zeros instead of its initial values.
    pub(crate) fn with_missing_as_zeros(self, missing_as_zeros: bool) -> Self {
        Self { content: if missing_as_zeros { Content::WeightsOrZero } else { Content::Weights }, ..self }
    }

    pub(crate) fn content(&self) -> Content {
        self.content
    }

    pub(crate) fn ids(&self) -> &[u64] {
        &self.ids
    }

    pub(crate) fn bags(&self) -> Option<Bags<'_>> {
        self.bags.as_ref().map(|bags| Bags {
            offsets: bytemuck::cast_slice(&bags.offsets),
            weights: bags.weights.as_deref(),
            pooling: bags.pooling,
        })
    }

    pub(crate) fn padding_id(&self) -> Option<u64> {
        self.padding_id
    }

    /// The number of rows in the output, and in its gradient.
    pub(crate) fn row_count(&self) -> usize {
        self.bags.as_ref().map_or(self.ids.len(), |bags| bags.offsets.len() - 1)
    }
}

impl OwnedBags {
    /// Removes every `removed_id` from `ids` and from the weights, and adjusts the offsets.
    fn remove_id(&mut self, ids: &mut Vec<u64>, removed_id: u64) {
        let (mut start, mut kept_count) = (0, 0);
        for offset in &mut self.offsets {
            for position in std::mem::replace(&mut start, *offset as usize)..*offset as usize {
                if ids[position] != removed_id {
                    ids[kept_count] = ids[position];
                    self.weights.iter_mut().for_each(|weights| weights[kept_count] = weights[position]);
                    kept_count += 1;
                }
            }
            *offset = kept_count as u64;
        }
        ids.truncate(kept_count);
        self.weights.iter_mut().for_each(|weights| weights.truncate(kept_count));
    }
}

/// Fails unless `offsets` divides `id_count` ids into consecutive bags.
pub(crate) fn check_offsets(offsets: &[u64], id_count: usize) -> Result<()> {
    ensure!(
        offsets.first() == Some(&0) && offsets.last() == Some(&(id_count as u64)) && offsets.is_sorted(),
        Invalid("invalid offsets"),
        "offsets must start at 0, must not decrease, and must end at the number of ids, {id_count}"
    );
    Ok(())
}

/// Returns the pooling that `torch.nn.EmbeddingBag` calls `mode`.
pub(crate) fn parse_pooling(mode: &str) -> Result<Pooling> {
    match mode {
        "sum" => Ok(Pooling::Sum),
        "mean" => Ok(Pooling::Mean),
        _ => Err(error!(Invalid, "mode must be 'sum' or 'mean', not '{mode}'")),
    }
}

/// Returns an empty vector with `capacity`, or raises `MemoryError`.
pub(crate) fn allocate_vector<T>(capacity: usize) -> PyResult<Vec<T>> {
    let mut vector = Vec::new();
    match vector.try_reserve_exact(capacity) {
        Ok(()) => Ok(vector),
        Err(_) => Err(PyMemoryError::new_err(format!("cannot allocate {capacity} values of {} bytes", size_of::<T>()))),
    }
}

/// Collects `values`, with capacity for one more, which is the end of the last bag.
pub(crate) fn collect_vector<T>(values: impl ExactSizeIterator<Item = T>) -> PyResult<Vec<T>> {
    let mut vector = allocate_vector(values.len().saturating_add(1))?;
    vector.extend(values);
    Ok(vector)
}

/// Returns the integers of `value` in row-major order, and their shape. `name` is used in error messages.
pub(crate) fn copy_integers(value: &Bound<'_, PyAny>, name: &str) -> PyResult<(Vec<u64>, Vec<usize>)> {
    // A column of a batch and an int32 array are common, and `Integers` would convert them in Python.
    if let Some(array) = value.cast::<PyArray1<i64>>().ok().filter(|array| array.is_aligned()) {
        let array = array.try_readonly()?;
        let integers = match array.as_slice() {
            Ok(slice) => collect_vector(slice.iter().map(|integer| integer.cast_unsigned())),
            Err(_) => collect_vector(array.as_array().iter().map(|integer| integer.cast_unsigned())),
        };
        return Ok((integers?, array.shape().to_vec()));
    }
    if let Some(array) = try_cast_contiguous::<i32>(value) {
        let array = array.try_readonly()?;
        let integers = collect_vector(array.as_slice()?.iter().map(|&integer| i64::from(integer).cast_unsigned()))?;
        return Ok((integers, array.shape().to_vec()));
    }
    let integers = Integers::new(value, name)?;
    Ok((collect_vector(integers.values()?.bits.iter().copied())?, integers.shape().to_vec()))
}

/// Returns the floats of `value` in row-major order. `name` is used in error messages.
pub(crate) fn copy_floats(value: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<f32>> {
    // The gradient of one input of `torch.cat` is a range of columns, which `borrow_floats` would convert in Python.
    if let Some(array) = value.cast::<PyArray2<f32>>().ok().filter(|array| array.is_aligned()) {
        let array = array.try_readonly()?;
        let (matrix, mut floats) = (array.as_array(), allocate_vector(array.len())?);
        match matrix.as_slice() {
            Some(slice) => floats.extend_from_slice(slice),
            None => matrix.rows().into_iter().for_each(|row| match row.as_slice() {
                Some(slice) => floats.extend_from_slice(slice),
                None => floats.extend(row.iter()),
            }),
        }
        return Ok(floats);
    }
    collect_vector(borrow_floats(value, name)?.as_slice()?.iter().copied())
}
