//! The loops of `embersync.hash_ids`, one for each memory layout. `embersync/_hash_ids.py` selects the layout.

use embersync::IdHasher;
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

use crate::calls::create_invalid_error;

type Ids<'py> = PyResult<Bound<'py, PyArray1<u64>>>;

/// Hashes `items`. `encode_item` converts an item that is not a `str` to `bytes`.
#[pyfunction]
pub(crate) fn hash_objects<'py>(items: &Bound<'py, PyList>, field: u32, encode_item: &Bound<'py, PyAny>) -> Ids<'py> {
    let hasher = IdHasher::new(field);
    let mut ids = Vec::with_capacity(items.len());
    for item in items {
        ids.push(match item.cast::<PyString>() {
            Ok(text) => hasher.hash_token(text.to_cow()?.as_bytes()),
            Err(_) => hasher.hash_token(encode_item.call1((&item,))?.extract()?),
        });
    }
    Ok(ids.into_pyarray(items.py()))
}

/// Hashes the tokens `text[offsets[i]:offsets[i + 1]]`, which is the layout of Arrow.
#[pyfunction]
pub(crate) fn hash_slices<'py>(
    text: PyReadonlyArray1<'py, u8>,
    offsets: PyReadonlyArray1<'py, i64>,
    field: u32,
) -> Ids<'py> {
    let (py, hasher, text, offsets) = (text.py(), IdHasher::new(field), text.as_slice()?, offsets.as_slice()?);
    let hash_slice = |&[start, end]: &[i64; 2]| Some(hasher.hash_token(text.get(start as usize..end as usize)?));
    let ids = py.detach(|| offsets.array_windows().map(hash_slice).collect::<Option<Vec<_>>>()).ok_or_else(|| {
        create_invalid_error(py, format_args!("the offsets of strings must increase and not exceed {}", text.len()))
    })?;
    Ok(ids.into_pyarray(py))
}

/// Hashes tokens of `width` bytes each, padded with zeros, which is the layout of NumPy's dtype `S`.
#[pyfunction]
pub(crate) fn hash_padded_bytes<'py>(text: PyReadonlyArray1<'py, u8>, width: usize, field: u32) -> Ids<'py> {
    let (py, hasher, text) = (text.py(), IdHasher::new(field), text.as_slice()?);
    let hash_tokens = || Vec::from_iter(text.chunks(width.max(1)).map(|token| hasher.hash_token(trim_padding(token))));
    Ok(py.detach(hash_tokens).into_pyarray(py))
}

/// Hashes tokens of `width` code points each, padded with zeros, which is the layout of NumPy's dtype `U`.
#[pyfunction]
pub(crate) fn hash_padded_text<'py>(text: PyReadonlyArray1<'py, u32>, width: usize, field: u32) -> Ids<'py> {
    let (py, hasher, text, mut utf8) = (text.py(), IdHasher::new(field), text.as_slice()?, String::new());
    let hash_code_points = |token: &[u32]| {
        utf8.clear();
        for &code_point in trim_padding(token) {
            utf8.push(char::from_u32(code_point).ok_or(code_point)?);
        }
        Ok(hasher.hash_token(utf8.as_bytes()))
    };
    let ids = py.detach(|| text.chunks(width.max(1)).map(hash_code_points).collect::<Result<Vec<_>, u32>>());
    let ids = ids.map_err(|code_point| {
        create_invalid_error(py, format_args!("strings must be valid Unicode, and U+{code_point:04X} is not"))
    })?;
    Ok(ids.into_pyarray(py))
}

/// Hashes the decimal text of each integer in `bits`.
#[pyfunction]
pub(crate) fn hash_integers<'py>(bits: PyReadonlyArray1<'py, u64>, is_signed: bool, field: u32) -> Ids<'py> {
    let (py, hasher, bits, mut buffer) = (bits.py(), IdHasher::new(field), bits.as_slice()?, itoa::Buffer::new());
    let hash_integer = |&value: &u64| {
        hasher.hash_bytes(if is_signed { buffer.format(value.cast_signed()) } else { buffer.format(value) }.as_bytes())
    };
    Ok(py.detach(|| Vec::from_iter(bits.iter().map(hash_integer))).into_pyarray(py))
}

fn trim_padding<T: Default + PartialEq>(token: &[T]) -> &[T] {
    &token[..token.iter().rposition(|unit| *unit != T::default()).map_or(0, |index| index + 1)]
}
