//! Wakes a link's driver when a call by the link's owner leaves work pending.

use std::task::Waker;

use crate::frame_access::{FramedStream, PostCallHook};

/// Wakes the driver when new work must not wait for the driver's next tick.
pub(crate) struct DriverNotifier {
    pub(crate) waker: Waker,
    /// The work that the driver has already seen or been woken for.
    pub(crate) notified: PendingWork,
}

/// The conditions of a link that its driver must handle.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct PendingWork {
    pub(crate) needs_write: bool,
    is_disconnected: bool,
    has_ended: bool,
}

impl PendingWork {
    pub(crate) fn from_link(link: &FramedStream) -> Self {
        // Frames that only wait for the owner's `flush` are excluded, or every `commit` would wake the driver.
        let needs_write = link.stream().is_some_and(|stream| {
            (stream.is_write_blocked && link.has_pending_writes()) || stream.has_buffered_output()
        });
        Self { needs_write, is_disconnected: link.stream().is_none(), has_ended: link.has_ended() }
    }
}

impl PostCallHook for DriverNotifier {
    #[inline]
    fn inspect_link(&mut self, link: &FramedStream) {
        let (current, previous) = (PendingWork::from_link(link), self.notified);
        if (current.needs_write && !previous.needs_write)
            || (current.is_disconnected && !previous.is_disconnected)
            || (current.has_ended && !previous.has_ended)
        {
            self.notified = current;
            self.waker.wake_by_ref();
        }
    }
}
