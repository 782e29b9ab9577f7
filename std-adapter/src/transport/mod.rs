//! Links between processes, which the crate root exports as `net`.

mod connection;
mod dial;
mod listener;
mod options;
mod poller;
mod reactor;
mod secret;
mod waiter;
mod wake_socket;

pub use connection::{Connection, TransportKind};
pub use dial::find_local_ip;
pub(crate) use dial::resolve_address;
pub use listener::Listener;
pub use options::{Encryption, Options, Transport};
pub use secret::Secret;
pub use waiter::Waiter;
pub use wake_socket::Waker;

use std::fmt;
use std::sync::Arc;

use embersync_core::link::Hello;

use crate::Result;

/// The factory for one process's listeners and connections, with their shared background thread.
///
/// Its clones, listeners and connections keep it alive. Dropping the last of them blocks until every closed link has
/// delivered its remaining frames or has timed out.
#[derive(Clone)]
pub struct Network(Arc<NetworkState>);

struct NetworkState {
    options: Options,
    link_parameters: Hello,
    #[cfg(feature = "shm")]
    secret: Secret,
    #[cfg(feature = "tcp")]
    credentials: Arc<embersync_tcp::Credentials>,
    reactor: reactor::ReactorThread,
}

impl Network {
    /// Creates a network whose links use `options` and authenticate with `secret`, and starts its thread.
    ///
    /// # Errors
    /// `Invalid` if `options` are out of range or need a disabled Cargo feature, and `Io` if the thread or its socket
    /// cannot be created.
    pub fn new(secret: &Secret, options: Options) -> Result<Self> {
        Ok(Self(Arc::new(NetworkState {
            options,
            link_parameters: options.to_link_parameters(u64::from_le_bytes(secret::generate_random_bytes()?))?,
            #[cfg(feature = "shm")]
            secret: secret.clone(),
            #[cfg(feature = "tcp")]
            credentials: Arc::new(embersync_tcp::Credentials::new(
                secret.derive_key("tcp"),
                options.encryption.to_tls_policy(),
            )),
            reactor: reactor::ReactorThread::spawn()?,
        })))
    }

    /// Derives the socket name and the key of the shared-memory listener for `address`.
    #[cfg(feature = "shm")]
    fn derive_shm_endpoint(&self, address: std::net::SocketAddr) -> (String, [u8; 32]) {
        let name = format!("embersync-{}-{}", address.ip().to_canonical(), address.port());
        let key = self.0.secret.derive_key(&name);
        (name, key)
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("options", &self.0.options).finish_non_exhaustive()
    }
}
