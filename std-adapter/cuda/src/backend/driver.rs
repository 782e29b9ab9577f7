//! The back end that calls the NVIDIA driver.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUresult};
use embersync_core::{Result, ensure, error};

use super::interface::{Backend, MemoryKind, Stream};
use crate::kernels::block::THREAD_COUNT;
use crate::kernels::entries::{Entry, KERNEL_NAMES};

/// The kernels, for compute capability 7.5 and later. The driver compiles them once and caches the result.
const PTX: &str = concat!(include_str!("../../kernels.ptx"), "\0");
/// The driver queues an upload of up to this size without waiting for the stream.
const MAX_QUEUED_UPLOAD_BYTES: usize = 64 << 10;
/// A larger upload is not split: it is a batch of rows, after which the caller waits anyway.
const MAX_SPLIT_UPLOAD_BYTES: usize = 4 << 20;

/// Calls a function of the driver, and converts its result.
macro_rules! call_driver {
    ($function:ident($($argument:expr),*)) => {
        convert_result(stringify!($function), sys::$function($($argument),*))
    };
}

fn convert_result(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(error!(Full, "out of device memory")),
        _ => Err(error!(Io, "the CUDA driver's {function} failed with {result:?}")),
    }
}

/// One GPU's primary context, with the kernels loaded into it.
pub(crate) struct Driver {
    device: sys::CUdevice,
    context: sys::CUcontext,
    module: sys::CUmodule,
    stream: sys::CUstream,
    functions: HashMap<&'static str, sys::CUfunction>,
    pub(crate) name: String,
}

// SAFETY: the driver's handles may be used from any thread in which their context is current.
unsafe impl Send for Driver {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Driver {}

impl Driver {
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        // SAFETY: this loads and unloads the driver's library.
        let is_installed = unsafe { sys::is_culib_present() };
        ensure!(is_installed, Io, "CUDA is unavailable: the NVIDIA driver's library (libcuda) is not installed");
        let (mut device_count, mut device, mut context, mut name) = (0, 0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: the library is present, and each pointer is valid for the function's output.
        unsafe {
            call_driver!(cuInit(0)).map_err(|cause| cause.context("CUDA is unavailable"))?;
            call_driver!(cuDeviceGetCount(&raw mut device_count))?;
            let is_present = ordinal < device_count as usize;
            ensure!(is_present, Invalid, "there is no CUDA device {ordinal}: the number of devices is {device_count}");
            call_driver!(cuDeviceGet(&raw mut device, ordinal as i32))?;
            call_driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            call_driver!(cuDevicePrimaryCtxRetain(&raw mut context, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let (module, stream) = (ptr::null_mut(), ptr::null_mut());
        let mut driver = Self { device, context, module, stream, functions: HashMap::new(), name };
        let result = driver.load_kernels();
        result.map_err(|cause| cause.context(format_args!("cannot load the kernels on {}", driver.name)))?;
        Ok(driver)
    }

    fn load_kernels(&mut self) -> Result<()> {
        let Self { context, module, stream, functions, .. } = self;
        // SAFETY: the context is current, the strings end with a zero, and each pointer is valid for the output.
        run_in_context(*context, || unsafe {
            call_driver!(cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            call_driver!(cuModuleLoadData(module, PTX.as_ptr().cast()))?;
            KERNEL_NAMES.iter().try_for_each(|&name| {
                let (function, c_name) = (functions.entry(name).or_default(), CString::new(name).unwrap_or_default());
                call_driver!(cuModuleGetFunction(function, *module, c_name.as_ptr()))
            })
        })
    }
}

/// Calls `operation` with `context` current, and restores the thread's context, which may be the caller's other GPU.
fn run_in_context(context: sys::CUcontext, operation: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the context is retained.
    unsafe { call_driver!(cuCtxPushCurrent_v2(context)) }?;
    let (result, mut popped_context) = (operation(), ptr::null_mut());
    // SAFETY: this pops the context that was pushed above.
    result.and(unsafe { call_driver!(cuCtxPopCurrent_v2(&raw mut popped_context)) })
}

/// Calls functions of the driver in `$driver`'s context, up to the first error.
macro_rules! call_in_context {
    ($driver:expr, $($function:ident $arguments:tt),+) => {
        // SAFETY: the context is current. Pointers to local variables are valid, and the caller of the enclosing
        // method guarantees the addresses and handles that it passes.
        run_in_context($driver.context, || unsafe {
            $(call_driver!($function $arguments)?;)+
            Ok(())
        })
    };
}

impl Drop for Driver {
    fn drop(&mut self) {
        // Errors are ignored: they occur only in a context that has failed or in a process that is exiting.
        if !self.module.is_null() {
            let _ = call_in_context!(self, cuCtxSynchronize(), cuModuleUnload(self.module));
        }
        if !self.stream.is_null() {
            let _ = call_in_context!(self, cuStreamDestroy_v2(self.stream));
        }
        // SAFETY: `open` retained the context.
        let _ = unsafe { call_driver!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

fn convert_to_handle<T>(handle: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(handle)
}

impl Backend for Driver {
    fn private_stream(&self) -> Stream {
        Stream(self.stream.expose_provenance())
    }

    fn allocate(&self, kind: MemoryKind, byte_count: usize) -> Result<u64> {
        let (mut address, mut pointer) = (0, ptr::null_mut());
        let result = match kind {
            MemoryKind::Device => call_in_context!(self, cuMemAlloc_v2(&raw mut address, byte_count)).map(|()| address),
            MemoryKind::Pinned => call_in_context!(self, cuMemAllocHost_v2(&raw mut pointer, byte_count))
                .map(|()| pointer.expose_provenance() as u64),
        };
        result.map_err(|cause| cause.context(format_args!("{byte_count} bytes needed on {}", self.name)))
    }

    unsafe fn free(&self, kind: MemoryKind, address: u64, _byte_count: usize) {
        let _ = match kind {
            MemoryKind::Device => call_in_context!(self, cuCtxSynchronize(), cuMemFree_v2(address)),
            MemoryKind::Pinned => {
                call_in_context!(self, cuCtxSynchronize(), cuMemFreeHost(convert_to_handle(address as usize)))
            }
        };
    }

    unsafe fn upload(&self, stream: Stream, target: u64, source: *const u8, byte_count: usize) -> Result<()> {
        let piece_len = if byte_count <= MAX_SPLIT_UPLOAD_BYTES { MAX_QUEUED_UPLOAD_BYTES } else { byte_count };
        (0..byte_count).step_by(piece_len).try_for_each(|offset| {
            let (source, len) = (source.wrapping_add(offset).cast(), piece_len.min(byte_count - offset));
            call_in_context!(self, cuMemcpyHtoDAsync_v2(target + offset as u64, source, len, convert_to_handle(stream.0)))
        })
    }

    unsafe fn download(&self, stream: Stream, target: *mut u8, source: u64, byte_count: usize) -> Result<()> {
        let stream = convert_to_handle(stream.0);
        call_in_context!(self, cuMemcpyDtoHAsync_v2(target.cast(), source, byte_count, stream), cuStreamSynchronize(stream))
    }

    unsafe fn copy(&self, stream: Stream, target: u64, source: u64, byte_count: usize) -> Result<()> {
        call_in_context!(self, cuMemcpyDtoDAsync_v2(target, source, byte_count, convert_to_handle(stream.0)))
    }

    unsafe fn fill(&self, stream: Stream, target: u64, byte: u8, byte_count: usize) -> Result<()> {
        call_in_context!(self, cuMemsetD8Async(target, byte, byte_count, convert_to_handle(stream.0)))
    }

    unsafe fn launch(&self, stream: Stream, entry: &Entry, mut arguments: u64, grid: [usize; 2]) -> Result<()> {
        let (function, [width, height]) = (self.functions[entry.name], grid.map(|len| len as u32));
        let (stream, mut parameters) = (convert_to_handle(stream.0), [(&raw mut arguments).cast::<c_void>()]);
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        call_in_context!(self, cuLaunchKernel(function, width, height, 1, THREAD_COUNT as u32, 1, 1, 0, stream, parameters, extra))
    }

    fn create_event(&self) -> Result<usize> {
        let mut event = ptr::null_mut();
        call_in_context!(self, cuEventCreate(&raw mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(event.expose_provenance())
    }

    unsafe fn destroy_event(&self, event: usize) {
        let _ = call_in_context!(self, cuEventDestroy_v2(convert_to_handle(event)));
    }

    unsafe fn record_event(&self, stream: Stream, event: usize) -> Result<()> {
        call_in_context!(self, cuEventRecord(convert_to_handle(event), convert_to_handle(stream.0)))
    }

    unsafe fn wait_for_event(&self, stream: Option<Stream>, event: usize) -> Result<()> {
        let event = convert_to_handle(event);
        match stream {
            Some(stream) => call_in_context!(self, cuStreamWaitEvent(convert_to_handle(stream.0), event, 0)),
            None => call_in_context!(self, cuEventSynchronize(event)),
        }
    }

    fn synchronize(&self, stream: Option<Stream>) -> Result<()> {
        match stream {
            Some(stream) => call_in_context!(self, cuStreamSynchronize(convert_to_handle(stream.0))),
            None => call_in_context!(self, cuCtxSynchronize()),
        }
    }
}
