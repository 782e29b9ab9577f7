//! All of embersync's logic, as state machines with no clock, socket, thread or file.
//!
//! The inputs are bytes, commands and the [`time`]; the outputs are bytes, events and the next deadline. Every role
//! uses caller-provided [`memory`], and the feature `alloc` adds growable memory.
//!
//! A [`worker`] sums gradients, splits them by the table's [`Partition`](table::Partition), and sends each part as a
//! [`message`]. [`wire`] encodes messages as frames for a [`link`], unless the server is called directly. The
//! [`server`] decides when a step is applied to its shard of the [`table`], with an optimizer from [`optim`].
//!
//! The [`scheduler`] assigns ranks and distributes addresses; a [`channel`] delivers batches to a trainer, and the
//! [`cache`] prefetches their rows; [`barrier`] has groups and collectives; [`network`] schedules layers on devices;
//! and [`checkpoint`] saves and loads tables as streams.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(core_float_math))]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(test, feature = "std"))]
extern crate std;

pub mod barrier;
#[cfg(feature = "cache")]
pub mod cache;
#[cfg(feature = "cache")]
mod cache_state;
pub mod channel;
pub mod checkpoint;
mod codec;
mod config;
mod debug;
mod dedup;
mod error;
mod hash;
pub mod link;
pub mod lock;
mod log;
pub mod memory;
pub mod message;
mod name;
pub mod network;
pub mod optim;
mod probe;
pub mod scheduler;
pub mod server;
mod simd;
pub mod standalone;
pub mod store;
pub mod table;
pub mod time;
pub mod wire;
pub mod worker;

pub use error::{Error, ErrorKind, ErrorRef, ErrorTag, Result};
pub use fearless_simd::Level;
pub use name::Name;
