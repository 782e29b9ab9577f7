//! Tables on a GPU, and the calls that pass device addresses. Only `embersync.torch` uses them.

use embersync::Pooling;
use embersync::cuda::{self, DeviceBags, DevicePull, DeviceRows, DeviceSlice, Stream};
use pyo3::prelude::*;

use crate::calls::call;
use crate::job::Job;
use crate::table::Table;

/// A GPU with the kernels loaded.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct Device(cuda::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, ordinal: usize) -> PyResult<Self> {
        call(py, || cuda::Device::open(ordinal)).map(Self)
    }

    /// A device of `memory_bytes` that runs the kernels on the CPU, for tests.
    #[staticmethod]
    fn emulate(memory_bytes: usize) -> Self {
        Self(cuda::Device::emulate(memory_bytes))
    }
}

/// The address and the length of an array on the device.
type RawArray = (u64, usize);

/// The address and length of some rows on the device, and their stride in floats.
type RawRows = (u64, usize, usize);

/// The arguments of a lookup. The caller keeps their memory allocated until the device has used it.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct DeviceSelection {
    table: Py<Table>,
    ids: RawArray,
    /// The offsets, the address of the weights, and whether a bag is a mean.
    bags: Option<(RawArray, Option<u64>, bool)>,
    padding_id: Option<i64>,
    missing_as_zeros: bool,
}

#[pymethods]
impl DeviceSelection {
    #[new]
    fn new(
        table: Py<Table>,
        ids: RawArray,
        bags: Option<(RawArray, Option<u64>, bool)>,
        padding_id: Option<i64>,
        missing_as_zeros: bool,
    ) -> Self {
        Self { table, ids, bags, padding_id, missing_as_zeros }
    }
}

fn borrow_array<'a, T: bytemuck::Pod>((address, len): RawArray) -> DeviceSlice<'a, T> {
    // SAFETY: `embersync.torch` passes the memory of tensors on the table's device. Torch reuses it only for later work
    // on the same stream, or on another stream that the tensor was recorded for.
    unsafe { DeviceSlice::from_raw(address, len) }
}

fn borrow_stream(handle: usize) -> Stream {
    // SAFETY: `embersync.torch` passes torch's current stream on the table's device.
    unsafe { Stream::from_raw(handle) }
}

impl DeviceSelection {
    fn create_pull(&self, (address, len, stride): RawRows) -> DevicePull<'_> {
        let bags = self.bags.map(|(offsets, weights, is_mean)| DeviceBags {
            offsets: borrow_array(offsets),
            weights: weights.map(|address| borrow_array((address, self.ids.1))),
            pooling: if is_mean { Pooling::Mean } else { Pooling::Sum },
        });
        DevicePull {
            ids: borrow_array(self.ids),
            bags,
            padding_id: self.padding_id.map(i64::cast_unsigned),
            missing_as_zeros: self.missing_as_zeros,
            output: DeviceRows::strided(borrow_array((address, len)), stride),
        }
    }
}

/// Stores the table `name` on `device`, or in host memory, when it is declared. Collective.
#[pyfunction]
pub(crate) fn set_table_device(py: Python<'_>, job: &Job, name: &str, device: Option<&Device>) -> PyResult<()> {
    job.job.call(py, |job| job.set_table_device(name, device.map(|device| &device.0)))
}

#[pyfunction]
pub(crate) fn supports_device_calls(py: Python<'_>, table: &Table) -> PyResult<bool> {
    table.job.call(py, |job| Ok(job.supports_device_calls(&table.table)))
}

/// Queues each of `lookups`, with its output, on `stream`.
#[pyfunction]
pub(crate) fn pull_on_device(
    py: Python<'_>,
    job: &Job,
    stream: usize,
    lookups: Vec<(Bound<'_, DeviceSelection>, RawRows)>,
) -> PyResult<()> {
    let lookups = Vec::from_iter(lookups.iter().map(|(selection, rows)| (selection.get(), *rows)));
    job.job.call(py, |job| {
        let pulls =
            lookups.iter().map(|&(selection, rows)| (&selection.table.get().table, selection.create_pull(rows)));
        job.pull_on_device(borrow_stream(stream), &Vec::from_iter(pulls))
    })
}

/// Queues a step on `stream`. Each of `pushes` has a lookup, its gradients, and its table's learning rate.
#[pyfunction]
pub(crate) fn step_on_device(
    py: Python<'_>,
    job: &Job,
    stream: usize,
    pushes: Vec<(Bound<'_, DeviceSelection>, RawRows, f32)>,
) -> PyResult<()> {
    let pushes = Vec::from_iter(pushes.iter().map(|(selection, rows, lr)| (selection.get(), *rows, *lr)));
    job.job.call(py, |job| {
        let pushes = pushes.iter().map(|&(selection, rows, lr)| {
            let (table, pull) = (&selection.table.get().table, selection.create_pull(rows));
            table.set_lr(lr).map(|()| (table, pull.with_gradients(pull.output)))
        });
        job.step_on_device(borrow_stream(stream), &pushes.collect::<embersync::Result<Vec<_>>>()?)
    })
}

#[pyfunction]
pub(crate) fn synchronize_device(py: Python<'_>, job: &Job) -> PyResult<()> {
    job.job.call(py, embersync::Job::synchronize_device)
}
