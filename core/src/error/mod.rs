//! The error type: a kind and tags to branch on, and a message to display.

mod encoding;
mod kind;
mod macros;

use core::fmt;

pub use encoding::ErrorRef;
pub use kind::{ErrorKind, ErrorTag};

/// The result of a fallible call.
pub type Result<T, E = Error> = core::result::Result<T, E>;

#[cfg(feature = "alloc")]
type Message = alloc::string::String;
#[cfg(all(feature = "error-details", not(feature = "alloc")))]
type Message = heapless::String<109, u8>;
#[cfg(not(feature = "error-details"))]
type Message = &'static str;

/// A failure, with a message that names its cause.
///
/// The message is a constant summary. The feature `error-details` adds names, values, context and the text of a peer's
/// error, up to 109 bytes, and `alloc` removes that limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    /// A bit set of [`ErrorTag`]s.
    tags: u8,
    message: Message,
}

impl Error {
    /// Creates an error of `kind` with `message`. The [`error!`](crate::error!) macro is the usual way to call it.
    ///
    /// Without the feature `error-details`, a `message` with arguments is replaced by [`ErrorKind::description`].
    #[inline(always)]
    pub fn new(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        cfg_select! {
            feature = "error-details" => Self::format(kind, 0, message),
            _ => Self { kind, tags: 0, message: message.as_str().unwrap_or(kind.description()) },
        }
    }

    /// The error's category.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The error's message. Its wording can change: branch on [`kind`](Self::kind) and [`has_tag`](Self::has_tag).
    pub fn message(&self) -> &str {
        cfg_select! {
            feature = "error-details" => &self.message,
            _ => self.message,
        }
    }

    /// Whether the error has `tag`.
    pub fn has_tag(&self, tag: ErrorTag) -> bool {
        self.tags & tag as u8 != 0
    }

    /// Adds `tag` to the error.
    #[must_use]
    pub fn with_tag(self, tag: ErrorTag) -> Self {
        Self { tags: self.tags | tag as u8, ..self }
    }

    /// Returns a copy of the error with `context` and a colon before its message.
    #[must_use]
    #[inline]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        self.wrap(self.kind, format_args!("{context}: {self}"))
    }

    /// Returns an error of `kind` that has this error's tags. `message` should include this error's message, which is
    /// kept instead without the feature `error-details`.
    #[must_use]
    #[inline(always)]
    pub fn wrap(&self, kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        cfg_select! {
            feature = "error-details" => Self::format(kind, self.tags, message),
            _ => {
                let _ = message;
                Self { kind, ..*self }
            }
        }
    }

    #[cfg(feature = "error-details")]
    #[cold]
    #[inline(never)]
    fn format(kind: ErrorKind, tags: u8, message: fmt::Arguments<'_>) -> Self {
        use fmt::Write;

        /// Keeps the characters that fit, where `heapless` would drop a whole string.
        struct TruncatingWriter(Message);

        impl Write for TruncatingWriter {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                text.chars().try_for_each(|character| self.0.write_char(character))
            }
        }

        let mut writer = TruncatingWriter(Message::new());
        let is_truncated = writer.write_fmt(message).is_err();
        let lost_tags = if is_truncated { ErrorTag::IncompleteTables as u8 } else { 0 };
        Self { kind, tags: tags & !lost_tags, message: writer.0 }
    }

    /// Creates an error whose message is `summary`, or the description of `kind` if `summary` has a placeholder.
    #[cfg(not(feature = "error-details"))]
    #[doc(hidden)]
    pub const fn from_summary(kind: ErrorKind, summary: &'static str) -> Self {
        let mut remaining = summary.as_bytes();
        while let [byte, rest @ ..] = remaining {
            if matches!(byte, b'{' | b'}') {
                return Self { kind, tags: 0, message: kind.description() };
            }
            remaining = rest;
        }
        Self { kind, tags: 0, message: summary }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl core::error::Error for Error {}

/// Unwraps an `Error` that `std::io::Error::other` wrapped. Any other error gets the kind [`ErrorKind::Io`].
#[cfg(feature = "std")]
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(ErrorKind::Io, format_args!("{error}")))
    }
}

#[cfg(all(feature = "defmt", target_os = "none"))]
impl defmt::Format for Error {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{=str}", self.message());
    }
}
