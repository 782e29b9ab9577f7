//! Lookups and steps whose ids, rows and gradients stay on the device.

mod arguments;
mod calls;
mod session;
mod step;

pub use arguments::{DeviceBags, DevicePull, DevicePush, DeviceRows};
pub use calls::Pipeline;
