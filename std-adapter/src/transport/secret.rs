//! The secret that the members of a job share.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::{env, fmt, fs};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{Result, ensure, error};

/// The shared secret with which the members of a job authenticate. It is never transmitted.
#[derive(Clone)]
pub struct Secret(Arc<str>);

impl Secret {
    /// The environment variable that holds the secret.
    pub const VARIABLE: &str = "EMBERSYNC_SECRET";
    /// The environment variable that holds the path of a file with the secret.
    pub const FILE_VARIABLE: &str = "EMBERSYNC_SECRET_FILE";

    const MIN_LEN: usize = 32;
    const MAX_LEN: usize = 4096;
    /// A random string of 32 hexadecimal digits almost never has fewer distinct characters.
    const MIN_DISTINCT_CHARS: usize = 8;

    /// Generates a secret of 256 random bits.
    ///
    /// # Errors
    /// `Io` if the operating system's random source fails.
    pub fn generate() -> Result<Self> {
        Ok(Self(generate_random_bytes::<32>()?.map(|byte| format!("{byte:02x}")).concat().into()))
    }

    /// Creates a secret from `text`, without its leading and trailing white space.
    ///
    /// # Errors
    /// `Invalid` if `text` has more than 4,096 bytes, or is short or repetitive. A recorded handshake allows an offline
    /// search for a weak secret.
    pub fn new(text: &str) -> Result<Self> {
        let (text, min_len, max_len) = (text.trim(), Self::MIN_LEN, Self::MAX_LEN);
        ensure!(
            text.len() <= max_len,
            Invalid,
            "the secret has {} bytes, which exceeds the limit of {max_len}",
            text.len()
        );
        let bytes = text.as_bytes();
        let is_periodic =
            (1..min_len / 2 + 1).any(|period| bytes.iter().zip(bytes.iter().skip(period)).all(|(a, b)| a == b));
        let is_varied = text.chars().collect::<HashSet<_>>().len() >= Self::MIN_DISTINCT_CHARS && !is_periodic;
        ensure!(
            text.chars().count() >= min_len && is_varied,
            Invalid,
            "the secret is too weak: it needs at least {min_len} random characters, as from `openssl rand -hex 32`"
        );
        Ok(Self(text.into()))
    }

    /// Reads the secret from the file at `path`.
    ///
    /// # Errors
    /// `Io` if the file cannot be read, and the errors of [`new`](Self::new).
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut text) = (path.as_ref(), String::new());
        fs::File::open(path)
            .and_then(|file| file.take(2 * Self::MAX_LEN as u64).read_to_string(&mut text))
            .map_err(|cause| error!(Io, "cannot read the secret in {}: {cause}", path.display()))?;
        Self::new(&text).map_err(|cause| cause.context(path.display()))
    }

    /// Reads the secret from [`VARIABLE`](Self::VARIABLE), or else from the file at
    /// [`FILE_VARIABLE`](Self::FILE_VARIABLE). Returns `None` if neither is set.
    ///
    /// # Errors
    /// Those of [`from_file`](Self::from_file), and `Invalid` if the variable is not UTF-8.
    pub fn from_env() -> Result<Option<Self>> {
        match env::var(Self::VARIABLE) {
            Ok(text) => Self::new(&text).map(Some).map_err(|cause| cause.context(Self::VARIABLE)),
            Err(env::VarError::NotUnicode(_)) => Err(error!(Invalid, "{} is not UTF-8", Self::VARIABLE)),
            Err(env::VarError::NotPresent) => env::var_os(Self::FILE_VARIABLE).map(Self::from_file).transpose(),
        }
    }

    /// Returns the plaintext, for another member's environment or for a file that only the user can read.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Derives a key for `purpose`, which is independent of the keys for other purposes.
    pub(super) fn derive_key(&self, purpose: &str) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC accepts a key of any length");
        mac.chain_update(purpose).finalize().into_bytes().into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub(super) fn generate_random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Io, "cannot generate {N} random bytes: {cause}"))?;
    Ok(bytes)
}
