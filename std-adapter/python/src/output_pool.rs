//! The arrays that pulls return. Their memory is reused, so that a steady-state step causes no page faults.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use numpy::ndarray::ArrayViewMut;
use numpy::prelude::*;
use numpy::{PyArray1, PyArrayDyn};
use pyo3::prelude::*;

use crate::calls::create_invalid_error;

/// An output starts at a cache line boundary, so that its rows span as few lines as possible.
const FLOATS_PER_CACHE_LINE: usize = 16;
const MAX_DIMENSIONS: usize = 32;

/// Memory that Python code can access only through an output array.
type Buffer = Py<PyArray1<f32>>;

/// Allocates one table's output arrays, and keeps the buffer of the last one that was dropped.
#[derive(Clone, Default)]
pub(crate) struct OutputPool(Arc<Mutex<Option<Buffer>>>);

/// The `base` of an output array, which its views and tensors keep alive.
#[pyclass(frozen, module = "embersync._native")]
struct BufferGuard {
    buffer: Option<Buffer>,
    pool: OutputPool,
}

impl Drop for BufferGuard {
    fn drop(&mut self) {
        let _previous_buffer = std::mem::replace(&mut *self.pool.lock_cached_buffer(), self.buffer.take());
    }
}

impl OutputPool {
    fn lock_cached_buffer(&self) -> MutexGuard<'_, Option<Buffer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns an uninitialized array of `shape`.
    pub(crate) fn allocate_array<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
        if shape.len() > MAX_DIMENSIONS {
            return Err(create_invalid_error(
                py,
                format_args!("ids must have fewer than {MAX_DIMENSIONS} dimensions, got {}", shape.len() - 1),
            ));
        }
        let create_size_error =
            || create_invalid_error(py, format_args!("the output shape {shape:?} exceeds the address space"));
        let byte_count = shape.iter().try_fold(4isize, |bytes, &len| bytes.checked_mul(len.max(1).try_into().ok()?));
        let float_count: usize = byte_count.map(|_| shape.iter().product()).ok_or_else(create_size_error)?;

        // A small output must not retain a much larger buffer.
        let (required_len, cached_buffer) = (float_count + FLOATS_PER_CACHE_LINE, self.lock_cached_buffer().take());
        let reusable_buffer = cached_buffer
            .map(|buffer| buffer.into_bound(py))
            .filter(|buffer| (required_len..2 * required_len).contains(&buffer.len()));
        let buffer = match reusable_buffer {
            Some(buffer) => buffer,
            // NumPy requests huge pages, and raises where Rust would abort. The margin is for varying batch sizes.
            None => {
                py.import("numpy")?.call_method1("empty", (required_len + required_len / 8, "float32"))?.cast_into()?
            }
        };
        let guard = Bound::new(py, BufferGuard { buffer: Some(buffer.clone().unbind()), pool: self.clone() })?;
        // SAFETY: the buffer is new, or its last guard was dropped, and with it every array over it. The output
        // keeps this guard, and so the buffer, alive. No other reference to the buffer exists, so nothing resizes it.
        unsafe {
            let elements = buffer.as_slice_mut()?;
            let start = elements.as_ptr().align_offset(4 * FLOATS_PER_CACHE_LINE).min(FLOATS_PER_CACHE_LINE);
            let view = ArrayViewMut::from_shape(shape, &mut elements[start..start + float_count])
                .map_err(|_| create_size_error())?;
            Ok(PyArrayDyn::borrow_from_array(&view, guard.into_any()))
        }
    }
}
