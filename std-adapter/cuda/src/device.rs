//! A handle to a GPU, and its streams and events.

use std::fmt;
use std::mem::MaybeUninit;
use std::sync::Arc;

use embersync_core::Result;

use crate::backend::{Backend, Driver, Emulator, Stream};
use crate::kernels::array::Array;
use crate::kernels::entries::Entry;

/// A GPU with embersync's kernels loaded, or an emulation of one. Clones share it.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    /// `None` for the emulator.
    ordinal: Option<usize>,
    name: Arc<str>,
}

impl Device {
    /// Opens the GPU with the CUDA device number `ordinal`, in its primary context, which PyTorch uses too.
    ///
    /// # Errors
    /// `Io` if the NVIDIA driver is not installed, or cannot run the kernels, which need compute capability 7.5.
    /// `Invalid` if there is no such device.
    pub fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::open(ordinal)?;
        Ok(Self { name: driver.name.as_str().into(), backend: Arc::new(driver), ordinal: Some(ordinal) })
    }

    /// A device of `memory_bytes` that runs the same kernels on the calling thread, slowly. It is for tests on machines
    /// without a GPU. Its addresses are host addresses, and it ignores streams.
    pub fn emulate(memory_bytes: usize) -> Self {
        Self { backend: Arc::new(Emulator::new(memory_bytes)), ordinal: None, name: "emulator".into() }
    }

    /// The product name of the GPU.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits for all work on the device.
    pub fn synchronize(&self) -> Result<()> {
        self.backend.synchronize(None)
    }

    /// Whether `other` can access this device's memory and streams.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }

    pub(crate) fn create_queue(&self, stream: Stream) -> Queue {
        Queue { device: self.clone(), stream }
    }

    pub(crate) fn create_private_queue(&self) -> Queue {
        self.create_queue(self.backend.private_stream())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("ordinal", &self.ordinal).field("name", &self.name).finish_non_exhaustive()
    }
}

/// A stream of a device.
///
/// Every array that this crate passes here is part of a live allocation, which waits for the device before it is freed,
/// or of a [`DeviceSlice`](crate::DeviceSlice), whose creator guarantees the same.
#[derive(Clone)]
pub(crate) struct Queue {
    pub(crate) device: Device,
    stream: Stream,
}

impl Queue {
    /// Queues a copy of `values` to the start of `target`.
    pub(crate) fn upload<T: Copy>(&self, target: Array<T>, values: &[T]) -> Result<()> {
        let (address, byte_count) = (target.slice(0, values.len()).address(), size_of_val(values));
        // SAFETY: see the type's documentation.
        unsafe { self.device.backend.upload(self.stream, address, values.as_ptr().cast(), byte_count) }
    }

    /// Waits for the stream, and fills `values` from the start of `source`, which kernels or uploads have written.
    pub(crate) fn download<T: Copy>(&self, values: &mut [T], source: Array<T>) -> Result<()> {
        let (address, byte_count) = (source.slice(0, values.len()).address(), size_of_val(values));
        if byte_count == 0 {
            return self.synchronize();
        }
        // SAFETY: see the type's documentation.
        unsafe { self.device.backend.download(self.stream, values.as_mut_ptr().cast(), address, byte_count) }
    }

    /// Queues a copy of `source` to the start of `target`.
    pub(crate) fn copy<T: Copy>(&self, target: Array<T>, source: Array<T>) -> Result<()> {
        let (address, byte_count) = (target.slice(0, source.len()).address(), source.len() * size_of::<T>());
        if byte_count == 0 {
            return Ok(());
        }
        // SAFETY: see the type's documentation.
        unsafe { self.device.backend.copy(self.stream, address, source.address(), byte_count) }
    }

    /// Queues a fill of every byte of `target`.
    pub(crate) fn fill<T: Copy>(&self, target: Array<T>, byte: u8) -> Result<()> {
        if target.is_empty() {
            return Ok(());
        }
        // SAFETY: see the type's documentation.
        unsafe { self.device.backend.fill(self.stream, target.address(), byte, target.len() * size_of::<T>()) }
    }

    /// See [`Backend::launch`].
    pub(crate) fn launch(&self, entry: &Entry, arguments: u64, grid: [usize; 2]) -> Result<()> {
        // SAFETY: see the type's documentation. `Plan::add_launches` matches the kernel with its type of arguments.
        unsafe { self.device.backend.launch(self.stream, entry, arguments, grid) }
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.device.backend.synchronize(Some(self.stream))
    }
}

/// The bytes of `values`, including any padding.
pub(crate) fn view_bytes<T: Copy>(values: &[T]) -> &[MaybeUninit<u8>] {
    // SAFETY: any memory is valid as `MaybeUninit<u8>`, and a `Copy` type has no interior mutability.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// A point in a stream. Waiting for an event that was never recorded returns at once.
pub(crate) struct Event {
    device: Device,
    handle: usize,
}

impl Event {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { handle: device.backend.create_event()?, device: device.clone() })
    }

    pub(crate) fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: this value owns the event.
        unsafe { self.device.backend.record_event(queue.stream, self.handle) }
    }

    /// Makes `queue`, or else the calling thread, wait for the event.
    pub(crate) fn wait(&self, queue: Option<&Queue>) -> Result<()> {
        // SAFETY: this value owns the event.
        unsafe { self.device.backend.wait_for_event(queue.map(|queue| queue.stream), self.handle) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event.
        unsafe { self.device.backend.destroy_event(self.handle) }
    }
}
