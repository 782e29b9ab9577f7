//! A client's connection to one server.

use core::fmt;

use crate::Result;
use crate::message::{Request, Responder};
use crate::server::{Handling, Server};

/// A non-blocking connection to one server: [`Direct`] or [`LinkPort`](crate::wire::LinkPort).
pub trait Port {
    /// The maximum bytes of ids and rows in one message, or `None` for a server that is called directly.
    fn max_payload(&self) -> Option<usize>;

    /// Sends `request`. Returns `false` if the port cannot accept it now.
    fn send(&mut self, request: &Request<'_>) -> Result<bool>;

    /// Transmits buffered requests. Returns `true` when none remains buffered.
    fn flush(&mut self) -> Result<bool>;

    /// Passes the next reply to `responder`. Returns whether one had arrived.
    fn receive(&mut self, responder: &mut dyn Responder) -> Result<bool>;
}

/// A port that calls a server in the same process, without encoding or copying.
pub struct Direct<'a, 'm> {
    /// The server.
    pub server: &'a mut Server<'m>,
    /// The server's number for this peer: a worker's rank, or the result of [`Server::open_reader`].
    pub peer: usize,
}

impl fmt::Debug for Direct<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Direct").field("peer", &self.peer).finish_non_exhaustive()
    }
}

impl Port for Direct<'_, '_> {
    fn max_payload(&self) -> Option<usize> {
        None
    }

    fn send(&mut self, request: &Request<'_>) -> Result<bool> {
        Ok(self.server.handle(self.peer, request)? == Handling::Accepted)
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn receive(&mut self, responder: &mut dyn Responder) -> Result<bool> {
        self.server.poll_reply(self.peer, responder)
    }
}
