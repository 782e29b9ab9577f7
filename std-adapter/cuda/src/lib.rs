//! Embedding tables and optimizers in GPU memory, with results that are bit-identical to those on the CPU.
//!
//! A [`CudaStore`] is a [`RowStore`](embersync_core::store::RowStore) on a [`Device`], and works wherever a store in
//! host memory does. A [`Pipeline`] runs lookups and steps on such stores with ids and gradients that are on the device
//! too. Most programs use both through the feature `cuda` of the crate `embersync`.
//!
//! The kernels are embedded as PTX and the NVIDIA driver is loaded at run time, so building needs no CUDA toolkit.
//! [`Device::emulate`] runs the same kernels on the CPU, for tests.
//!
//! ```
//! use embersync_core::memory::{Heap, Memory};
//! use embersync_core::standalone::{Sgd, Table, TableConfig, TableSpec};
//! use embersync_cuda::{CudaStore, Device};
//!
//! let device = Device::emulate(1 << 20);
//! let config = TableConfig::new(TableSpec::hashed(2).optimizer(Sgd::default(), 0.5), 100, 8);
//! let memory = Memory::growable(Heap::new(1 << 20));
//! let mut table = Table::with_store("items", config, memory, |table, _| CudaStore::new(&device, table))?;
//! table.push(&[7], &[1.0, -2.0])?;
//! table.step()?;
//! let mut row = [0.0; 2];
//! table.pull(&[7], &mut row)?;
//! assert_eq!(row, [-0.5, 1.0]);
//! # Ok::<(), embersync_core::Error>(())
//! ```

#![cfg_attr(target_arch = "nvptx64", no_std, feature(abi_ptx, asm_experimental_arch, stdarch_nvptx))]

/// Declares `$item`s that do not exist on the GPU.
macro_rules! on_host {
    ($($item:item)+) => { $(#[cfg(not(target_arch = "nvptx64"))] $item)+ };
}

// The modules in layers, lowest first.
#[allow(unsafe_code)]
#[cfg_attr(target_arch = "nvptx64", allow(dead_code, reason = "the host builds the arguments"))]
mod kernels;

on_host! {
    #[allow(unsafe_code)]
    mod backend;
    #[allow(unsafe_code)]
    mod device;
    #[allow(unsafe_code)]
    mod buffer;
    mod launch;
    mod sequences;
    mod store;
    mod placement;
    mod pipeline;

    pub use backend::Stream;
    pub use buffer::{DeviceBuffer, DeviceSlice};
    pub use device::Device;
    pub use pipeline::{DeviceBags, DevicePull, DevicePush, DeviceRows, Pipeline};
    pub use placement::Placement;
    pub use store::CudaStore;
}

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
#[allow(unsafe_code)]
fn handle_panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: the instruction has no precondition.
    unsafe { core::arch::nvptx::trap() }
}
