//! The client's and the server's end of a link.

use crate::Result;
use crate::codec::{HEADER_BYTES, ReplyEncoder, decode_reply, decode_request, send_request};
use crate::link::Link;
use crate::message::{Request, Responder};
use crate::server::{Handling, Server};
use crate::worker::Port;

/// The maximum requests that one call of [`serve`] processes, so that no peer starves the others.
const MAX_REQUESTS_PER_CALL: usize = 64;

/// A client's port to the server at the other end of a link.
#[derive(Debug)]
pub struct LinkPort<L>(pub L);

impl<L: Link> Port for LinkPort<L> {
    fn max_payload(&self) -> Option<usize> {
        Some(self.0.max_frame() - HEADER_BYTES)
    }

    fn send(&mut self, request: &Request<'_>) -> Result<bool> {
        send_request(&mut self.0, request)
    }

    fn flush(&mut self) -> Result<bool> {
        self.0.flush()
    }

    fn receive(&mut self, responder: &mut dyn Responder) -> Result<bool> {
        let Some(frame) = self.0.peek()? else { return Ok(false) };
        let is_delivered = responder.send_reply(&decode_reply(frame)?)?;
        if is_delivered {
            self.0.release();
        }
        Ok(is_delivered)
    }
}

/// Passes the requests of `peer` from `link` to `server`, and its replies back. Returns whether it made progress. A
/// held request stays in the link. One peer's request can unblock another's, so serve all links until none makes
/// progress before blocking.
///
/// # Errors
/// The link's error, a protocol error, or the job's failure. Close `link` afterwards. If `peer` is a worker that had
/// not finished, the job has failed, and each other peer is notified the next time that it is served.
pub fn serve(server: &mut Server<'_>, peer: usize, link: &mut dyn Link) -> Result<bool> {
    let result = exchange_messages(server, peer, link)
        .map_err(|cause| if server.has_left(peer) { cause } else { server.handle_peer_error(peer, cause) });
    if result.is_err() && server.failure().is_some() {
        // The link itself may have failed, in which case the peer cannot be notified.
        let _ = server.poll_reply(peer, &mut ReplyEncoder(link)).and_then(|_| link.flush());
    }
    result
}

fn exchange_messages(server: &mut Server<'_>, peer: usize, link: &mut dyn Link) -> Result<bool> {
    let mut has_progressed = false;
    for _ in 0..MAX_REQUESTS_PER_CALL {
        has_progressed |= server.poll_reply(peer, &mut ReplyEncoder(link))?;
        if let Some(cause) = server.failure() {
            return Err(cause.clone());
        }
        if server.has_left(peer) {
            break;
        }
        let Some(frame) = link.peek()? else { break };
        if server.handle(peer, &decode_request(frame)?)? == Handling::Held {
            break;
        }
        link.release();
        has_progressed = true;
    }
    link.flush()?;
    Ok(has_progressed)
}
