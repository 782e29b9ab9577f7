//! Answering the links that request a server's status or shard count.

use std::collections::VecDeque;

use embersync_core::link::Link;
use embersync_core::scheduler::Greeting;

use super::node::Node;
use super::shard_map::SHARD_COUNT_PURPOSE;
use super::status::ServerStatus;
use crate::transport::Connection;

/// The links of the queries, each with its unsent frames.
#[derive(Default)]
pub(super) struct Queries(Vec<(Connection, VecDeque<Vec<u8>>)>);

impl Queries {
    pub(super) fn links(&self) -> impl Iterator<Item = &Connection> + Clone {
        self.0.iter().map(|(link, _)| link)
    }

    /// Queues the replies to the queries that `node` has accepted.
    pub(super) fn accept_links(&mut self, node: &Node, shard_count: usize, read_status: impl Fn() -> ServerStatus) {
        while let Some((_, link)) = node.accept_with_greeting(Greeting::STATUS) {
            self.0.push((link, read_status().encode_frames()));
        }
        while let Some((_, link)) = node.accept_with_greeting(SHARD_COUNT_PURPOSE) {
            self.0.push((link, [(shard_count as u16).to_le_bytes().into()].into()));
        }
    }

    pub(super) fn send_replies(&mut self) {
        self.0.retain_mut(|(link, frames)| {
            while let Some(Ok(true)) = frames.front().map(|frame| link.send(frame)) {
                frames.pop_front();
            }
            // Without the `peek`, an unexpected frame from the client would end every wait immediately.
            link.flush().is_ok() && link.peek().is_ok() && link.check_open().is_ok() && !frames.is_empty()
        });
    }
}
