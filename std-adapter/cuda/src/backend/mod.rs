//! The operations that a GPU's driver and the emulator both provide.

mod driver;
mod emulator;
mod interface;

pub(crate) use driver::Driver;
pub(crate) use emulator::Emulator;
pub use interface::Stream;
pub(crate) use interface::{Backend, MemoryKind};
