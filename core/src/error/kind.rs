//! The parts of an error that programs branch on.

/// The category of an [`Error`](crate::Error). The discriminants are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum ErrorKind {
    /// An argument, setting or input file is invalid.
    Invalid = 0,
    /// An id is outside a ranged table.
    OutOfRange = 1,
    /// A value is infinite or NaN.
    NotFinite = 2,
    /// Memory, a quota or another limit is exhausted.
    Full = 3,
    /// The settings of two members of a job, or of a job and a checkpoint, differ.
    Mismatch = 4,
    /// A peer violated the protocol, or data is corrupt.
    Corrupt = 5,
    /// A peer or a file has an unsupported version.
    Incompatible = 6,
    /// A peer failed authentication, or the operation is not permitted.
    Denied = 7,
    /// A peer exited, stopped responding or failed, or its link disconnected.
    PeerLost = 8,
    /// A wait for connected peers timed out.
    TimedOut = 9,
    /// The job, channel or link is closed.
    Closed = 10,
    /// The user interrupted the call.
    Interrupted = 11,
    /// An operating system or device call failed.
    Io = 12,
}

impl ErrorKind {
    /// Returns the kind whose discriminant is `code`, if there is one.
    pub fn from_code(code: u8) -> Option<Self> {
        use ErrorKind::*;
        const ALL: [ErrorKind; 13] = [
            Invalid,
            OutOfRange,
            NotFinite,
            Full,
            Mismatch,
            Corrupt,
            Incompatible,
            Denied,
            PeerLost,
            TimedOut,
            Closed,
            Interrupted,
            Io,
        ];
        ALL.into_iter().find(|kind| *kind as u8 == code)
    }

    /// A constant description, which is the message of an error that has no other message.
    pub const fn description(self) -> &'static str {
        match self {
            Self::Invalid => "invalid argument or setting",
            Self::OutOfRange => "id out of range",
            Self::NotFinite => "value is not finite",
            Self::Full => "memory or another limit is exhausted",
            Self::Mismatch => "settings do not match",
            Self::Corrupt => "protocol violation or corrupt data",
            Self::Incompatible => "unsupported version",
            Self::Denied => "access denied",
            Self::PeerLost => "peer lost",
            Self::TimedOut => "timed out",
            Self::Closed => "closed",
            Self::Interrupted => "interrupted",
            Self::Io => "I/O error",
        }
    }
}

/// A property of an [`Error`](crate::Error) that is more specific than its [`ErrorKind`]. An error can have several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum ErrorTag {
    /// The peer's host refused the connection, so no process listens at that address. It is not sent to peers.
    ConnectionRefused = 0x01,
    /// Another process prints the error, so this one need not. It is not sent to peers.
    Reported = 0x02,
    /// A write failed because the disk or the quota is full. It is not sent to peers.
    StorageFull = 0x04,
    /// A batch has more distinct ids than the cache has rows.
    CacheTooSmall = 0x40,
    /// The message ends with the names of the tables whose latest rows were lost with their caches.
    IncompleteTables = 0x80,
}
