//! The settings of a stream link, and its storage requirement.

use super::{compute_max_control_len, inbox};
use crate::link::{Hello, MIN_FRAME, compute_record_size};
use crate::memory::bytes_for;
use crate::time::Timeouts;

/// An end's role in the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The client, which sends the first hello. With checksums, it repeats the hello until it receives a reply.
    Calling,
    /// The server, which waits for a hello and replies to it.
    Answering,
}

/// One end's settings for a [`StreamLink`](super::StreamLink).
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// This end's role. The peer must have the other one.
    pub side: Side,
    /// A number that should differ after each restart of this end, such as a random number or a boot count. If it
    /// cannot, a restart is still detected by its unexpected hello.
    pub incarnation: u64,
    /// The maximum length of a frame, in bytes. The smaller of the two ends' values applies.
    pub max_frame: usize,
    /// The maximum unreleased bytes in one direction: at least `compute_record_size(max_frame)`. The smaller of the two
    /// ends' values applies.
    pub window: usize,
    /// Whether the stream can corrupt bytes. If either end sets this, every frame has a checksum.
    pub checksum: bool,
    /// Whether a disconnected stream may be [replaced](super::StreamLink::resume). Otherwise a disconnection ends the
    /// link.
    pub resumable: bool,
    /// `heartbeat` bounds the peer's idle time, and `fail` the wait for its first hello.
    pub timeouts: Timeouts,
}

impl Settings {
    /// Settings for a serial port: the minimum frame size, a window of two frames, and checksums.
    pub const fn new(side: Side, incarnation: u64) -> Self {
        let (max_frame, window) = (MIN_FRAME, 2 * compute_record_size(MIN_FRAME));
        Self { side, incarnation, max_frame, window, checksum: true, resumable: false, timeouts: Timeouts::DEFAULT }
    }

    /// The bytes that a link with these settings takes from a [`Memory`](crate::memory::Memory).
    pub const fn storage_bytes(&self) -> usize {
        let [inbox, outbox, control] = self.compute_buffer_sizes();
        bytes_for::<u8>(inbox) + bytes_for::<u8>(outbox) + bytes_for::<u8>(control)
    }

    pub(super) const fn compute_buffer_sizes(&self) -> [usize; 3] {
        let control = compute_record_size(compute_max_control_len(self.max_frame));
        [inbox::compute_capacity(self.max_frame, self.window), self.window.next_multiple_of(8), control]
    }

    /// The link parameters that this end proposes.
    pub const fn hello(&self) -> Hello {
        let Self { incarnation, max_frame, window, checksum, .. } = *self;
        Hello { incarnation, max_frame, window, heartbeat: self.timeouts.heartbeat, checksum }
    }
}
