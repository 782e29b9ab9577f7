//! Names of tables, channels, groups and layers.

use core::{fmt, ops::Deref};

use crate::{Result, ensure, error};

/// A string of 1 to [`Name::MAX_BYTES`] bytes, stored inline.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(heapless::String<{ Self::MAX_BYTES }, u8>);

impl Name {
    /// The maximum length of a name, in bytes of UTF-8.
    pub const MAX_BYTES: usize = 128;

    /// Copies `text` into a name.
    ///
    /// # Errors
    /// `Invalid` if `text` is empty or longer than [`MAX_BYTES`](Self::MAX_BYTES).
    pub fn new(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), Invalid, "a name cannot be empty");
        let build_too_long_error = |_| {
            error!(
                Invalid("a name is too long"),
                "a name must have at most {} bytes, got {}",
                Self::MAX_BYTES,
                text.len()
            )
        };
        text.try_into().map(Self).map_err(build_too_long_error)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}
