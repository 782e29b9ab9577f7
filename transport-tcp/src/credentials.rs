//! A job's keys and its TLS policy.

use std::fmt;
use std::net::IpAddr;

use embersync_core::{Result, error};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

#[cfg(feature = "tls")]
use crate::tls::TlsConfig;

/// The key with which an endpoint authenticates as a member of a job, and its TLS policy.
pub struct Credentials {
    key: [u8; 32],
    pub(crate) requires_tls: fn(IpAddr) -> bool,
    #[cfg(feature = "tls")]
    tls_config: std::sync::OnceLock<Result<TlsConfig>>,
}

impl Credentials {
    /// Creates credentials from the `key` that all members of the job share. A link is encrypted if `requires_tls`
    /// returns `true` for the peer's address at either endpoint.
    pub fn new(key: [u8; 32], requires_tls: fn(IpAddr) -> bool) -> Self {
        Self {
            key,
            requires_tls,
            #[cfg(feature = "tls")]
            tls_config: std::sync::OnceLock::new(),
        }
    }

    /// Computes the HMAC of the concatenated `parts`. The first part is a domain separation label.
    pub(crate) fn compute_mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.key).expect("HMAC accepts a key of any length");
        parts.iter().fold(mac, Mac::chain_update)
    }

    /// Returns the TLS configuration, which is derived from the key on first use.
    #[cfg(feature = "tls")]
    pub(crate) fn get_tls_config(&self) -> Result<&TlsConfig> {
        let derive_config = || TlsConfig::new(self.compute_mac(&[b"identity"]).finalize().into_bytes().into());
        self.tls_config.get_or_init(derive_config).as_ref().map_err(Clone::clone)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

pub(crate) fn generate_random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Io, "cannot generate {N} random bytes: {cause}"))?;
    Ok(bytes)
}
