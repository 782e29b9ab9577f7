//! The settings of a network's links.

use std::time::Duration;

use embersync_core::link::Hello;
use embersync_core::time::Timeouts;

use crate::{Result, ensure};

/// The transports that links may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory with a peer of the same user on this host, and TCP with any other.
    #[default]
    Auto,
    /// Only shared memory. No TCP port is opened, and an address only identifies a listener.
    Shm,
    /// Only TCP.
    Tcp,
}

/// The peers with which this endpoint requires TLS. A TCP link is encrypted if either endpoint requires it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// Every peer that is not on a loopback address.
    #[default]
    OffLoopback,
    /// Every peer.
    Always,
    /// No peer, for trusted networks. Links still authenticate with the secret.
    Never,
}

#[cfg(feature = "tcp")]
impl Encryption {
    /// Returns the predicate for whether a peer's IP address requires TLS.
    pub(super) fn to_tls_policy(self) -> fn(std::net::IpAddr) -> bool {
        match self {
            Self::OffLoopback => |peer| !peer.to_canonical().is_loopback(),
            Self::Always => |_| true,
            Self::Never => |_| false,
        }
    }
}

/// The settings of a [`Network`](super::Network).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// The transports that links may use.
    pub transport: Transport,
    /// The peers with which TLS is required.
    pub encryption: Encryption,
    /// The timeout within which a crashed or unresponsive peer is detected.
    pub heartbeat: Duration,
    /// The maximum frame length, in bytes. A link uses the smaller of its two endpoints' values.
    pub max_frame: usize,
    /// The maximum number of unreleased bytes in one direction of a link. A link uses the smaller of its two
    /// endpoints' values, but a TCP listener grants up to its `wide_window`.
    pub window: usize,
    /// The window that a cache requests over TCP, where it keeps several steps' rows in flight; at least `window`.
    pub wide_window: usize,
    /// The maximum number of open links per listener.
    pub max_links: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            transport: Transport::Auto,
            encryption: Encryption::OffLoopback,
            heartbeat: Timeouts::DEFAULT.heartbeat,
            // Slightly less than two 64 KiB segmentation-offload packets, so that no write needs a short third packet.
            max_frame: 127 << 10,
            // A ring that fits a core's L2 cache is faster than a larger one.
            window: 512 << 10,
            wide_window: 8 << 20,
            max_links: 1024,
        }
    }
}

impl Options {
    /// Validates the options, and returns the link parameters to propose to a peer.
    pub(super) fn to_link_parameters(self, incarnation: u64) -> Result<Hello> {
        let check_feature = |is_required: bool, is_enabled: bool, feature: &str| -> Result<()> {
            ensure!(
                is_enabled || !is_required,
                Invalid,
                "this program was built without embersync's feature `{feature}`"
            );
            Ok(())
        };
        check_feature(self.transport == Transport::Tcp, cfg!(feature = "tcp"), "tcp")?;
        check_feature(self.transport == Transport::Shm, cfg!(feature = "shm"), "shm")?;
        check_feature(self.encryption == Encryption::Always, cfg!(feature = "tls"), "tls")?;
        let Self { max_frame, window, heartbeat, .. } = self;
        let link_parameters = Hello { incarnation, max_frame, window, heartbeat, checksum: false };
        link_parameters.check().and(self.apply_wide_window(link_parameters).check()).map(|()| link_parameters)
    }

    /// Returns `link_parameters` with a window of at least `wide_window`.
    pub(super) fn apply_wide_window(&self, link_parameters: Hello) -> Hello {
        Hello { window: link_parameters.window.max(self.wide_window), ..link_parameters }
    }
}
