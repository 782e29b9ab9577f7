//! A worker's connections to all servers.

use super::port::Port;
use super::session::Session;
use crate::{Result, ensure};

/// The callback that [`Ports::visit_sessions`] applies to each session and its port.
pub type SessionVisitor<'a> = dyn Fn(&mut Session<'_>, &mut dyn Port) + Sync + 'a;

/// One port for each server, in server order. Arrays and vectors of ports visit them sequentially.
pub trait Ports {
    /// Calls `visit` once for each of `sessions`, with its port. `work` estimates the floats that all calls access
    /// together, from which an implementation can decide whether to use threads.
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], work: usize, visit: &SessionVisitor<'_>);

    /// The number of job-wide collectives that this worker has entered.
    fn collectives_entered(&self) -> u64 {
        0
    }
}

/// Calls `visit` exactly once for each of `sessions`, through `ports`. Returns an `Invalid` error if `ports` skips one.
///
/// Pulls write to one array from several threads, and rely on the sessions' groupings being disjoint. `Ports` is a
/// safe trait, so this enforces what that needs: no session keeps an outdated grouping, and none is another worker's.
pub(super) fn visit_each_session(
    ports: &mut dyn Ports,
    sessions: &mut [Session<'_>],
    work: usize,
    visit: &SessionVisitor<'_>,
) -> Result<()> {
    let worker_id = sessions.as_ptr().addr();
    sessions.iter_mut().for_each(|session| (session.worker_id, session.is_visited) = (worker_id, false));
    ports.visit_sessions(sessions, work, &|session, port| {
        if session.worker_id == worker_id && !core::mem::replace(&mut session.is_visited, true) {
            visit(session, port);
        }
    });
    let is_complete = sessions.iter().enumerate().all(|(index, session)| session.is_visited && session.server == index);
    ensure!(
        is_complete,
        Invalid("ports must visit all sessions in order"),
        "ports must visit all {} sessions and keep their order",
        sessions.len()
    );
    Ok(())
}

fn visit_sequentially(ports: &mut [impl Port], sessions: &mut [Session<'_>], visit: &SessionVisitor<'_>) {
    sessions.iter_mut().zip(ports).for_each(|(session, port)| visit(session, port));
}

impl<P: Port, const N: usize> Ports for [P; N] {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        visit_sequentially(self, sessions, visit);
    }
}

#[cfg(feature = "alloc")]
impl<P: Port> Ports for alloc::vec::Vec<P> {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        visit_sequentially(self, sessions, visit);
    }
}
