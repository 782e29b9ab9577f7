//! The interface of a back end.

use embersync_core::Result;

use crate::kernels::entries::Entry;

/// A CUDA stream: a queue whose operations run in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub(super) usize);

impl Stream {
    /// The device's legacy default stream.
    pub const DEFAULT: Self = Self(0);

    /// The stream whose `CUstream` or `cudaStream_t` is `handle`.
    ///
    /// # Safety
    /// The stream must belong to the primary context of the device that it is used with, which is the context of the
    /// CUDA runtime and of PyTorch, and must exist during each call that it is passed to.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Device,
    /// Host memory that kernels can access at the same address.
    Pinned,
}

/// Memory, streams and events. An event is a handle from [`create_event`](Self::create_event).
///
/// The unsafe methods require that their handles and address ranges are valid until the stream has run the operation.
pub(crate) trait Backend: Send + Sync {
    /// A stream that does not synchronize with the caller's streams.
    fn private_stream(&self) -> Stream;

    /// Allocates at least one uninitialized byte, aligned to 256. Fails with `Full` if the memory is exhausted.
    fn allocate(&self, kind: MemoryKind, byte_count: usize) -> Result<u64>;

    /// Frees an allocation, after all queued operations have run.
    unsafe fn free(&self, kind: MemoryKind, address: u64, byte_count: usize);

    /// Queues a copy to the device. `source` must be valid only during the call.
    unsafe fn upload(&self, stream: Stream, target: u64, source: *const u8, byte_count: usize) -> Result<()>;

    /// Copies from the device, and waits for `stream`.
    unsafe fn download(&self, stream: Stream, target: *mut u8, source: u64, byte_count: usize) -> Result<()>;

    unsafe fn copy(&self, stream: Stream, target: u64, source: u64, byte_count: usize) -> Result<()>;

    unsafe fn fill(&self, stream: Stream, target: u64, byte: u8, byte_count: usize) -> Result<()>;

    /// Queues `grid[1]` blocks of `entry` for each of the `grid[0]` elements at `arguments`. Every array that those
    /// refer to must be valid and have the length that the kernel expects.
    unsafe fn launch(&self, stream: Stream, entry: &Entry, arguments: u64, grid: [usize; 2]) -> Result<()>;

    fn create_event(&self) -> Result<usize>;

    unsafe fn destroy_event(&self, event: usize);

    /// Makes `event` stand for the operations that are now in `stream`.
    unsafe fn record_event(&self, stream: Stream, event: usize) -> Result<()>;

    /// Makes `stream`, or else the calling thread, wait for `event`.
    unsafe fn wait_for_event(&self, stream: Option<Stream>, event: usize) -> Result<()>;

    /// Makes the calling thread wait for `stream`, or else for all streams.
    fn synchronize(&self, stream: Option<Stream>) -> Result<()>;
}
