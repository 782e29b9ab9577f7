//! The worker, which translates pulls, pushes and steps into requests, and replies into rows.
//!
//! It keeps a [`Session`] for each server. Sessions share no mutable state, so the caller's [`Ports`] may run them on
//! several threads.

mod assign;
mod bags;
mod cache_control;
mod call;
pub(crate) mod client;
mod context;
mod deadlock;
mod declare;
mod eviction;
mod exclusive;
mod grouping;
mod inspect;
mod lifecycle;
mod port;
mod ports;
#[allow(unsafe_code)]
mod pull;
mod push;
mod removal;
mod session;
mod state;
mod step;
mod timeline;

pub use bags::{Bags, Pooling};
pub use call::Call;
pub use context::{TableId, WorkerConfig};
pub use inspect::ListCursor;
pub use port::{Direct, Port};
pub use ports::{Ports, SessionVisitor};
pub use pull::Pull;
pub use session::Session;
pub use state::Worker;

pub use crate::message::ListFilter;
