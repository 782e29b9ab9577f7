//! A link whose errors identify the peer.

use super::Identity;
use crate::link::Link;
use crate::{Error, Result};

/// A link to a member of the job. Its errors name that member's role, rank and address.
#[derive(Debug)]
pub struct NamedLink<L> {
    /// The underlying link.
    pub link: L,
    /// The member at the other end.
    pub peer: Identity,
}

impl<L: Link> Link for NamedLink<L> {
    fn max_frame(&self) -> usize {
        self.link.max_frame()
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.link.reserve(len).map_err(|cause| self.peer.to_lost_error(&cause))
    }

    fn commit(&mut self, len: usize) {
        self.link.commit(len);
    }

    fn flush(&mut self) -> Result<bool> {
        self.link.flush().map_err(|cause| self.peer.to_lost_error(&cause))
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        self.link.peek().map_err(|cause| self.peer.to_lost_error(&cause))
    }

    fn release(&mut self) {
        self.link.release();
    }

    fn close(&mut self, cause: &Error) {
        self.link.close(cause);
    }
}
