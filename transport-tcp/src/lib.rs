//! Links over TCP and TLS. This crate never blocks, sleeps, reads a clock or starts a thread.
//!
//! A client's [`Connecting`] and a server's [`TcpListener`] authenticate each other with the job's secret, and each
//! produce a [`TcpLink`]. The thread that owns the link reads and writes its frames. The link's [`TcpLinkDriver`] runs
//! on a background thread, where it sends heartbeats, completes pending writes and reconnects. Each of these types
//! reports the sockets to poll through `poll_interest` or `poll_interests`.

mod connecting;
mod credentials;
mod driver;
#[allow(unsafe_code)]
mod frame_access;
mod handshake;
mod link;
mod listener;
mod notifier;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "tls")]
mod tls;

pub use connecting::Connecting;
pub use credentials::Credentials;
pub use driver::TcpLinkDriver;
pub use link::TcpLink;
pub use listener::TcpListener;
pub use stream::SocketHandle;
