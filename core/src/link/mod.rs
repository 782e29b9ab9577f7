//! Links: ordered, reliable delivery of frames between two peers, independent of what the frames contain.
//!
//! Higher layers use the [`Link`] trait. [`StreamLink`] implements it over any byte stream, such as a socket or a UART.
//! Other transports can reuse [`Hello`] and [`HeartbeatTimer`].

mod heartbeat;
mod hello;
#[cfg(feature = "alloc")]
mod pair;
mod stream;

pub use heartbeat::HeartbeatTimer;
pub use hello::{Hello, MAX_CAUSE, PROTOCOL_VERSION, decode_cause, encode_cause};
#[cfg(feature = "alloc")]
pub use pair::MemoryLink;
pub use stream::{Settings, Side, Storage, Stream, StreamLink};

use crate::{Error, Result, ensure};

/// The lower bound on a link's [`max_frame`](Link::max_frame).
pub const MIN_FRAME: usize = 256;
/// The upper bound on a link's [`max_frame`](Link::max_frame).
pub const MAX_FRAME: usize = 8 << 20;

/// The size of a record's header.
const HEADER_BYTES: usize = 16;

/// The bytes of a link's window that a frame of `len` bytes occupies.
pub const fn compute_record_size(len: usize) -> usize {
    HEADER_BYTES + len.next_multiple_of(8)
}

/// Delivers frames to one peer, in order and exactly once. No call blocks.
///
/// The caller borrows the link's buffers, which are aligned to 8 bytes. To send: [`reserve`](Self::reserve), fill,
/// [`commit`](Self::commit), and after the last frame of a batch [`flush`](Self::flush). To receive:
/// [`peek`](Self::peek), read, [`release`](Self::release). A frame may stay unreleased indefinitely, which applies
/// backpressure to the sender.
///
/// When the peer closes with a cause of the kind [`Closed`](crate::ErrorKind::Closed), `peek` returns the frames sent
/// before the close and then the cause, and only `reserve` fails immediately. After any other termination, every
/// fallible call returns the cause.
pub trait Link {
    /// The maximum length of a frame, in bytes.
    fn max_frame(&self) -> usize;

    /// Returns a buffer of `len` bytes for the next frame, or `None` while the link is full. Its contents are
    /// unspecified, and it need not be committed.
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>>;

    /// Queues the first `len` bytes of the last reservation as a frame.
    fn commit(&mut self, len: usize);

    /// Transmits committed frames, and returns whether all have been transmitted.
    fn flush(&mut self) -> Result<bool>;

    /// Returns the oldest received frame, which stays the same until it is released.
    fn peek(&mut self) -> Result<Option<&[u8]>>;

    /// Releases the frame that `peek` returned.
    fn release(&mut self);

    /// Closes the link, and sends `cause` to the peer if possible.
    fn close(&mut self, cause: &Error) {
        let _ = cause;
    }

    /// Commits a copy of `frame`. Returns false if the link is full.
    fn send(&mut self, frame: &[u8]) -> Result<bool> {
        let Some(buffer) = self.reserve(frame.len())? else { return Ok(false) };
        buffer.copy_from_slice(frame);
        self.commit(frame.len());
        Ok(true)
    }
}

/// The events on a link that a caller waits for, in addition to its termination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkInterest {
    /// A frame is available to peek.
    pub frame: bool,
    /// A frame of this length can be reserved.
    pub reserve_len: Option<usize>,
    /// All committed frames have been transmitted.
    pub flushed: bool,
}

/// The events on a socket that a transport waits for, in addition to a disconnection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    /// The socket is readable, or has an incoming connection.
    pub read: bool,
    /// The socket is writable.
    pub write: bool,
}

impl Interest {
    /// Only readability.
    pub const READ: Self = Self { read: true, write: false };
}

/// Validates the length of a reservation.
///
/// # Errors
/// `Invalid` if `len` exceeds `max_frame`.
#[inline]
pub fn check_frame_len(len: usize, max_frame: usize) -> Result<()> {
    ensure!(
        len <= max_frame,
        Invalid("a frame is too long"),
        "frame length {len} exceeds the link's limit of {max_frame}"
    );
    Ok(())
}

/// Implements [`Link`] for a pointer to one.
macro_rules! impl_link_for_pointer {
    ($pointer:ty) => {
        impl<L: Link + ?Sized> Link for $pointer {
            fn max_frame(&self) -> usize {
                (**self).max_frame()
            }

            fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
                (**self).reserve(len)
            }

            fn commit(&mut self, len: usize) {
                (**self).commit(len);
            }

            fn flush(&mut self) -> Result<bool> {
                (**self).flush()
            }

            fn peek(&mut self) -> Result<Option<&[u8]>> {
                (**self).peek()
            }

            fn release(&mut self) {
                (**self).release();
            }

            fn close(&mut self, cause: &Error) {
                (**self).close(cause);
            }
        }
    };
}

impl_link_for_pointer!(&mut L);
#[cfg(feature = "alloc")]
impl_link_for_pointer!(alloc::boxed::Box<L>);
