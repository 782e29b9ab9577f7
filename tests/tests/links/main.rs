//! Tests of every link implementation, below the message layer.

mod conformance;
mod connections;
mod liveness;
mod memory_stream;
mod proxy;
#[cfg(target_os = "linux")]
mod shared_memory;
mod stream;
mod support;
