//! Accepts and validates the incoming links of a member.

use embersync_core::link::Link;
use embersync_core::scheduler::{Greeting, Identity, JoinResponse, Role};

use super::shard_map::{SHARD_COUNT_PURPOSE, check_shard_index, split_purpose};
use crate::transport::{Connection, Listener};
use crate::{Result, ensure};

/// A member's listener, with the accepted links whose greeting has not arrived.
pub(super) struct PeerAcceptor {
    pub(super) listener: Option<Listener>,
    pub(super) pending_links: Vec<Connection>,
    pub(super) identity: Identity,
    pub(super) join_response: JoinResponse,
    pub(super) is_server: bool,
    pub(super) shard_count: usize,
}

impl PeerAcceptor {
    /// Returns the links with a valid greeting. Closes those with an invalid one, with the reason.
    pub(super) fn accept_links(&mut self) -> Vec<(Greeting, Connection)> {
        self.pending_links.extend(std::iter::from_fn(|| self.listener.as_ref()?.accept()));
        let mut accepted_links = Vec::new();
        for mut link in std::mem::take(&mut self.pending_links) {
            match Greeting::receive(&mut link)
                .and_then(|greeting| greeting.map(|greeting| self.validate_greeting(greeting)).transpose())
            {
                Ok(Some(greeting)) => accepted_links.push((greeting, link)),
                Ok(None) => self.pending_links.push(link),
                Err(rejection) => link.close(&rejection),
            }
        }
        accepted_links
    }

    fn validate_greeting(&self, greeting: Greeting) -> Result<Greeting> {
        let (Greeting { purpose, job, role, rank }, identity) = (greeting, &self.identity);
        ensure!(
            job == self.join_response.job || purpose == Greeting::STATUS,
            Mismatch,
            "{identity} belongs to another job"
        );
        let is_from_worker = role == Role::Worker && rank < self.join_response.size.workers;
        let is_accepted = match split_purpose(purpose).0 {
            Greeting::ROWS | Greeting::STATUS | SHARD_COUNT_PURPOSE => {
                self.is_server && (is_from_worker || role == Role::Reader)
            }
            Greeting::LEASES => self.is_server && is_from_worker,
            _ => is_from_worker && identity.role == Role::Worker,
        };
        ensure!(is_accepted, Mismatch, "{identity} does not accept a link with purpose {purpose} from {role} {rank}");
        check_shard_index(purpose, self.shard_count).map(|()| greeting)
    }
}
