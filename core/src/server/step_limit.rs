//! The step limit that a worker sets when it leaves without knowing whether its program succeeded.

use super::Server;
use crate::{Result, error};

impl Server<'_> {
    /// Limits every worker to the number of steps that `rank` has committed. Fails if one has committed more.
    pub(super) fn limit_steps(&mut self, rank: usize) -> Result<()> {
        // `rank` is within any earlier limit, so the new limit is not higher.
        self.step_limit_rank = Some(rank);
        (0..self.config.workers).try_for_each(|other| self.check_step_limit(other))
    }

    /// Fails the job if `rank` has committed more steps than the limit allows.
    #[inline]
    pub(super) fn check_step_limit(&mut self, rank: usize) -> Result<()> {
        match self.step_limit_rank {
            Some(exited_rank) if self.peers[rank].commit_count > self.peers[exited_rank].commit_count => {
                let step_count = self.peers[exited_rank].commit_count;
                Err(self.fail(error!(
                    PeerLost("a worker exited without calling finish"),
                    "worker {exited_rank} exited after {step_count} steps without calling finish, \
                     and worker {rank} stepped again"
                )))
            }
            _ => Ok(()),
        }
    }
}
