//! The encoding of an error for a peer: a code byte and a UTF-8 message. Every link and message type uses it.

use super::{Error, ErrorKind, ErrorTag};

/// The bits of a code byte that hold tags. The other bits hold the kind.
const TAG_MASK: u8 = ErrorTag::CacheTooSmall as u8 | ErrorTag::IncompleteTables as u8;

/// An error that borrows its message, from an [`Error`] or from a received frame.
#[derive(Clone, Copy, Debug)]
pub struct ErrorRef<'a> {
    kind: ErrorKind,
    tags: u8,
    message: &'a str,
    /// The message with its static lifetime, which an `Error` needs where it cannot copy text.
    #[cfg(not(feature = "error-details"))]
    static_message: &'static str,
}

impl<'a> ErrorRef<'a> {
    /// Creates an error of `kind` with `message` and no tags.
    pub const fn new(kind: ErrorKind, message: &'a str) -> Self {
        Self {
            kind,
            tags: 0,
            message,
            #[cfg(not(feature = "error-details"))]
            static_message: kind.description(),
        }
    }

    /// The error's category.
    pub fn kind(self) -> ErrorKind {
        self.kind
    }

    /// The error's message.
    pub fn message(self) -> &'a str {
        self.message
    }

    /// Returns the code byte, and the message truncated to `max_len` bytes at a character boundary.
    pub fn encode(self, max_len: usize) -> (u8, &'a [u8]) {
        let len = self.message.floor_char_boundary(max_len);
        // Truncation removes table names from the end, so the receiver must be able to append its own list.
        let lost_tags = if len < self.message.len() { ErrorTag::IncompleteTables as u8 } else { 0 };
        (self.kind as u8 | (self.tags & TAG_MASK & !lost_tags), &self.message.as_bytes()[..len])
    }

    /// Reverses [`encode`](Self::encode). Returns `None` if `code` has an unknown kind or `message` is not UTF-8.
    pub fn decode(code: u8, message: &'a [u8]) -> Option<Self> {
        let untagged = Self::new(ErrorKind::from_code(code & !TAG_MASK)?, str::from_utf8(message).ok()?);
        Some(Self { tags: code & TAG_MASK, ..untagged })
    }

    /// Copies the error into an owned [`Error`].
    pub fn to_error(self) -> Error {
        cfg_select! {
            feature = "error-details" => Error::format(self.kind, self.tags, format_args!("{}", self.message)),
            _ => Error {
                kind: self.kind,
                tags: self.tags & !(ErrorTag::IncompleteTables as u8),
                message: self.static_message,
            },
        }
    }
}

impl PartialEq for ErrorRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.tags, self.message) == (other.kind, other.tags, other.message)
    }
}

impl Eq for ErrorRef<'_> {}

impl Error {
    /// Borrows the error, to send it in a request or a reply.
    pub fn to_ref(&self) -> ErrorRef<'_> {
        ErrorRef {
            kind: self.kind,
            tags: self.tags,
            message: self.message(),
            #[cfg(not(feature = "error-details"))]
            static_message: self.message,
        }
    }
}
