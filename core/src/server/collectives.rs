//! Detecting workers that wait in a collective for a worker that will never enter it.
//!
//! Collectives pass between workers, not through servers. But each needs every worker, so a worker that has entered
//! more collectives than another is blocked until that one enters too, and it reports its count after a long wait. A
//! held request alone does not prove a deadlock, because its worker may have continued without a reply. So the server
//! forwards the count, and the worker whose request is held decides.

use super::Server;
use super::peer::Phase;
use crate::message::{Reply, Responder};
use crate::{Result, error};

impl Server<'_> {
    /// Fails the job if a worker has finished without entering a collective that another has entered.
    pub(super) fn check_collectives(&mut self) -> Result<()> {
        if !self.is_multi_worker() {
            return Ok(());
        }
        let workers = self.workers().iter().enumerate();
        let leading = workers.clone().max_by_key(|(_, worker)| worker.collective_count);
        let finished = workers.filter(|(_, worker)| worker.phase == Phase::Finished);
        match (leading, finished.min_by_key(|(_, worker)| worker.collective_count)) {
            (Some((rank, leading)), Some((finished_rank, finished)))
                if finished.collective_count < leading.collective_count =>
            {
                let cause = error!(
                    PeerLost("a worker finished while another waits at a barrier"),
                    "worker {finished_rank} finished while worker {rank} waits for it at a barrier"
                );
                Err(self.fail(cause))
            }
            _ => Ok(()),
        }
    }

    /// Notifies `rank`, once per collective, that its held request waits for a worker that is in that collective.
    /// Returns whether it sent a notice.
    pub(super) fn send_collective_notice(&mut self, rank: usize, responder: &mut dyn Responder) -> Result<bool> {
        let Some(wait) = self.peers[rank].wait else { return Ok(false) };
        let counts =
            self.list_awaited_ranks(rank, wait.is_pull).map(|other| (self.peers[other].collective_count, other));
        let Some((entered, other_rank)) =
            counts.max().filter(|&(count, _)| count > self.peers[rank].notified_collective_count)
        else {
            return Ok(false);
        };
        let is_sent = responder.send_reply(&Reply::BlockedByCollective { rank: other_rank as u32, entered })?;
        if is_sent {
            self.peers[rank].notified_collective_count = entered;
        }
        Ok(is_sent)
    }
}
