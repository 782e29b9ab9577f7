//! Reporting a blocked collective, from which the other workers can detect a deadlock.

use super::ports::Ports;
use super::state::Worker;
use crate::Result;
use crate::message::Request;

impl Worker<'_> {
    /// Sends the number of collectives that this worker has entered to each server whose port is not full. Call it
    /// periodically while blocked in a collective, and never during a call. A port's error fails the job.
    pub fn report_collective(&mut self, ports: &mut dyn Ports) -> Result<()> {
        self.check_can_write()?;
        let entered = ports.collectives_entered();
        ports.visit_sessions(&mut self.sessions, 0, &|session, port| {
            session.progress.failure = port.send(&Request::Collectives { entered }).and_then(|_| port.flush()).err();
        });
        match self.sessions.iter_mut().find_map(|session| session.progress.failure.take()) {
            Some(cause) => Err(self.fail(cause, ports)),
            None => Ok(()),
        }
    }
}
