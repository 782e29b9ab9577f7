//! Links over shared memory, between processes of one user on one Unix host. This crate never blocks, sleeps, reads a
//! clock or starts a thread.
//!
//! A client's [`Connecting`] connects to a [`ShmListener`] on a Unix socket, and receives an anonymous memory segment
//! with one ring buffer for each direction. The socket stays open: it wakes a sleeping endpoint, and its disconnect
//! signals that the peer process has exited. The [`ShmLinkDriver`] of a [`ShmLink`] runs on a background thread, where
//! it sends and checks heartbeats.

mod handshake;
mod link;
#[allow(unsafe_code)]
mod os;
mod ring;
#[allow(unsafe_code)]
mod segment;

pub use handshake::{Connecting, ShmListener};
pub use link::{ShmLink, ShmLinkDriver, SocketHandle};
