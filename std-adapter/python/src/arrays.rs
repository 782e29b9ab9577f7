//! NumPy arrays as the adapter's slices. An array with the required dtype and layout is borrowed;
//! `embersync/_arrays.py` converts any other.

use embersync::{Bags, Content, Error, ErrorKind, Pooling, Result, error};
use numpy::prelude::*;
use numpy::{Element, PyArray1, PyArrayDyn, PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::calls::{call, create_invalid_error};
use crate::output_pool::OutputPool;

pub(crate) type Floats<'py> = PyReadonlyArrayDyn<'py, f32>;

/// Returns `value` if it is an aligned, C-contiguous array of `T`.
pub(crate) fn try_cast_contiguous<'a, 'py, T: Element>(
    value: &'a Bound<'py, PyAny>,
) -> Option<&'a Bound<'py, PyArrayDyn<T>>> {
    value.cast::<PyArrayDyn<T>>().ok().filter(|array| array.is_c_contiguous() && array.is_aligned())
}

fn import_converters(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("embersync._arrays")
}

/// Borrows `value` as float32, converting it if necessary. `name` is used in error messages.
pub(crate) fn borrow_floats<'py>(value: &Bound<'py, PyAny>, name: &str) -> PyResult<Floats<'py>> {
    match try_cast_contiguous(value) {
        Some(array) => Ok(array.try_readonly()?),
        None => Ok(import_converters(value.py())?.call_method1("to_float_array", (value, name))?.extract()?),
    }
}

/// An array of 64-bit integers. A negative value represents the unsigned number with the same bits.
pub(crate) enum Integers<'py> {
    Signed(PyReadonlyArrayDyn<'py, i64>),
    Unsigned(PyReadonlyArrayDyn<'py, u64>),
}

impl<'py> Integers<'py> {
    /// Borrows `value` as 64-bit integers, converting it if necessary. `name` is used in error messages.
    pub(crate) fn new(value: &Bound<'py, PyAny>, name: &str) -> PyResult<Self> {
        if let Some(array) = try_cast_contiguous(value) {
            return Ok(Self::Signed(array.try_readonly()?));
        }
        if let Some(array) = try_cast_contiguous(value) {
            return Ok(Self::Unsigned(array.try_readonly()?));
        }
        Self::new(&import_converters(value.py())?.call_method1("to_integer_array", (value, name))?, name)
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::Signed(array) => array.shape(),
            Self::Unsigned(array) => array.shape(),
        }
    }

    pub(crate) fn values(&self) -> PyResult<IntegerSlice<'_>> {
        Ok(match self {
            Self::Signed(array) => IntegerSlice { bits: bytemuck::cast_slice(array.as_slice()?), are_signed: true },
            Self::Unsigned(array) => IntegerSlice { bits: array.as_slice()?, are_signed: false },
        })
    }
}

/// The contents of [`Integers`].
#[derive(Clone, Copy)]
pub(crate) struct IntegerSlice<'a> {
    pub(crate) bits: &'a [u64],
    are_signed: bool,
}

impl<'a> IntegerSlice<'a> {
    /// Interprets `bits` as signed integers, as torch does.
    pub(crate) fn from_signed(bits: &'a [u64]) -> Self {
        Self { bits, are_signed: true }
    }

    /// Returns `cause`, with an out-of-range id in the signed form that the caller passed.
    pub(crate) fn add_signed_id(self, cause: Error) -> Error {
        if cause.kind() != ErrorKind::OutOfRange || !self.are_signed {
            return cause;
        }
        let max_id = self.bits.iter().copied().max().unwrap_or(0);
        error!(OutOfRange, "{}", cause.message().replacen(&max_id.to_string(), &max_id.cast_signed().to_string(), 1))
    }
}

/// The ids of a pull or push, and their grouping into bags.
pub(crate) struct Lookup<'py> {
    pub(crate) ids: Integers<'py>,
    bags: Option<(Integers<'py>, Option<Floats<'py>>, Pooling)>,
}

impl<'py> Lookup<'py> {
    /// `bags` is an `embersync.Bags`.
    pub(crate) fn new(ids: &Bound<'py, PyAny>, bags: Option<&Bound<'py, PyAny>>) -> PyResult<Self> {
        let (py, ids) = (ids.py(), Integers::new(ids, "ids")?);
        let Some(bags) = bags else { return Ok(Self { ids, bags: None }) };
        let (offsets, weights, pooling): (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, String) =
            bags.extract().map_err(|_| PyTypeError::new_err("bags must be passed as embersync.Bags(offsets)"))?;
        let pooling = match &*pooling {
            "sum" => Pooling::Sum,
            "mean" => Pooling::Mean,
            other => {
                return Err(create_invalid_error(py, format_args!("pooling must be 'sum' or 'mean', not '{other}'")));
            }
        };
        let offsets = Integers::new(&offsets, "offsets")?;
        if ids.shape().len() != 1 || offsets.shape().len() != 1 {
            return Err(create_invalid_error(py, format_args!("bags need ids and offsets of one dimension")));
        }
        let weights = weights.map(|weights| borrow_floats(&weights, "weights")).transpose()?;
        Ok(Self { ids, bags: Some((offsets, weights, pooling)) })
    }

    pub(crate) fn bags(&self) -> PyResult<Option<Bags<'_>>> {
        let Some((offsets, weights, pooling)) = &self.bags else { return Ok(None) };
        let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
        Ok(Some(Bags { offsets: bytemuck::cast_slice(offsets.values()?.bits), weights, pooling: *pooling }))
    }

    /// Returns the shape of its rows of `width` floats, or of their gradients.
    pub(crate) fn shape(&self, width: usize) -> Vec<usize> {
        match &self.bags {
            Some((offsets, ..)) => vec![offsets.shape()[0].saturating_sub(1), width],
            None => [self.ids.shape(), &[width]].concat(),
        }
    }
}

/// Parses the argument `missing` of a pull, which selects the values of ids that have no row.
pub(crate) fn parse_missing(py: Python<'_>, missing: &str) -> PyResult<Content> {
    match missing {
        "init" => Ok(Content::Weights),
        "zeros" => Ok(Content::WeightsOrZero),
        _ => Err(create_invalid_error(py, format_args!("missing must be 'init' or 'zeros', not '{missing}'"))),
    }
}

/// Returns an array of the shape of `ids`, with the flags that `find_ids` returns for them.
pub(crate) fn read_flags<'py>(
    ids: &Bound<'py, PyAny>,
    find_ids: impl FnOnce(&[u64]) -> Result<Vec<bool>> + Send,
) -> PyResult<Bound<'py, PyArrayDyn<bool>>> {
    let (py, ids) = (ids.py(), Integers::new(ids, "ids")?);
    let values = ids.values()?;
    let flags = call(py, || find_ids(values.bits).map_err(|cause| values.add_signed_id(cause)))?;
    PyArray1::from_vec(py, flags).reshape(ids.shape())
}

/// Raises `InvalidError` for the argument `name` unless `shape` equals `expected_shape`.
pub(crate) fn check_shape(py: Python<'_>, name: &str, shape: &[usize], expected_shape: &[usize]) -> PyResult<()> {
    match shape == expected_shape {
        true => Ok(()),
        false => {
            Err(create_invalid_error(py, format_args!("{name} must have the shape {expected_shape:?}, not {shape:?}")))
        }
    }
}

/// A row of floats for each id or bag of a lookup, to be written to a table.
pub(crate) struct InputRows<'py> {
    lookup: Lookup<'py>,
    values: Floats<'py>,
}

impl<'py> InputRows<'py> {
    /// Checks that `values` has a row of `width` floats for each id or bag. `name` is used in error messages.
    pub(crate) fn new(lookup: Lookup<'py>, width: usize, values: &Bound<'py, PyAny>, name: &str) -> PyResult<Self> {
        let (values, shape) = (borrow_floats(values, name)?, lookup.shape(width));
        // An empty list has no width to compare.
        if !(values.is_empty() && shape.contains(&0)) {
            check_shape(values.py(), name, values.shape(), &shape)?;
        }
        Ok(Self { lookup, values })
    }

    /// Returns its ids, bags and rows.
    pub(crate) fn as_slices(&self) -> PyResult<(IntegerSlice<'_>, Option<Bags<'_>>, &[f32])> {
        Ok((self.lookup.ids.values()?, self.lookup.bags()?, self.values.as_slice()?))
    }
}

/// Returns an array in which `fill` has written a row of `width` floats for each id or bag of `lookup`.
pub(crate) fn read_rows<'py>(
    py: Python<'py>,
    (lookup, width): (Lookup<'py>, usize),
    (out, output_pool): (Option<&Bound<'py, PyAny>>, &OutputPool),
    fill: impl FnOnce(&[u64], Option<Bags<'_>>, &mut [f32]) -> Result<()> + Send,
) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
    let mut out = prepare_output(py, &lookup.shape(width), out, output_pool)?;
    let (ids, bags, rows) = (lookup.ids.values()?, lookup.bags()?, out.as_slice_mut()?);
    call(py, || fill(ids.bits, bags, rows).map_err(|cause| ids.add_signed_id(cause)))?;
    Ok((**out).clone())
}

/// Returns `out` after validating it against `shape`, or else an array from `output_pool`.
pub(crate) fn prepare_output<'py>(
    py: Python<'py>,
    shape: &[usize],
    out: Option<&Bound<'py, PyAny>>,
    output_pool: &OutputPool,
) -> PyResult<PyReadwriteArrayDyn<'py, f32>> {
    let Some(out) = out else { return Ok(output_pool.allocate_array(py, shape)?.try_into_readwrite()?) };
    let out = try_cast_contiguous::<f32>(out)
        .ok_or_else(|| PyTypeError::new_err("out must be a C-contiguous array of float32"))?;
    check_shape(py, "out", out.shape(), shape)?;
    out.try_readwrite().map_err(|cause| create_invalid_error(py, format_args!("out cannot be written: {cause}")))
}
