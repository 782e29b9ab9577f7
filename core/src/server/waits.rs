//! The workers that a request waits for, and the timeout of that wait.

use super::Server;
use super::peer::{Phase, Wait};
use crate::config::Mode;
use crate::message::ExclusiveOp;
use crate::scheduler::{Ranks, Role};
use crate::time::{Now, WaitStatus, WaitTimer};
use crate::{Error, Result, error};

/// The result of [`Server::watch`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Watch {
    /// A wait that has exceeded the warning timeout, for the log. Each wait is reported once.
    pub warning: Option<Error>,
    /// The time at which to call `watch` again, if a request is waiting.
    pub deadline: Option<Now>,
}

impl Server<'_> {
    /// The ranks that the next request of `rank` must wait for; `is_pull` is whether that request is a pull.
    pub(super) fn list_awaited_ranks(&self, rank: usize, is_pull: bool) -> impl Iterator<Item = usize> + Clone {
        let worker = &self.peers[rank];
        let min_commit_count = match self.config.mode {
            Mode::Stale(max_lead) if is_pull => worker.commit_count.saturating_sub(max_lead),
            _ => 0,
        };
        let candidates = if worker.phase == Phase::Working && min_commit_count == 0 { &[] } else { self.workers() };
        candidates.iter().enumerate().filter_map(move |(other_rank, other)| {
            let is_awaited = match (worker.phase, other.phase) {
                (_, Phase::Finished) => false,
                // A worker that has finished serves its cache until the others have finished.
                (Phase::Finished, _) => self.is_cache(),
                (Phase::Working, _) => other.commit_count < min_commit_count,
                // A save only reads rows, so its workers are served concurrently.
                (Phase::Entered(operation), Phase::Entered(_)) => operation != ExclusiveOp::Save && other_rank < rank,
                (Phase::Entered(_), phase) => phase != Phase::Exited,
                (Phase::Committed | Phase::Exited, phase) => phase != worker.phase,
            };
            is_awaited.then_some(other_rank)
        })
    }

    /// Returns whether the next request of `rank` must wait for other workers, and starts or stops its timer.
    pub(super) fn update_wait(&mut self, rank: usize, is_pull: bool) -> bool {
        let must_wait = self.list_awaited_ranks(rank, is_pull).next().is_some();
        let wait = &mut self.peers[rank].wait;
        *wait = must_wait.then(|| wait.unwrap_or(Wait { is_pull, timer: WaitTimer::default() }));
        must_wait
    }

    /// Restarts the timers of the workers whose phase satisfies `is_match`, because an awaited worker is making
    /// progress.
    pub(super) fn restart_wait_timers(&mut self, is_match: impl Fn(Phase) -> bool) {
        for wait in self.peers.iter_mut().filter(|peer| is_match(peer.phase)).filter_map(|peer| peer.wait.as_mut()) {
            wait.timer = WaitTimer::default();
        }
    }

    /// Checks the timeouts, as of `now`, of the requests that are held for other workers. A wait is timed from the
    /// first call that sees it. If one has expired, the job fails with an error of kind `TimedOut`.
    pub fn watch(&mut self, now: Now) -> Result<Watch> {
        let (timeouts, mut watch) = (self.config.timeouts, Watch::default());
        for rank in 0..self.config.workers {
            let Some(mut wait) = self.peers[rank].wait else { continue };
            let status = wait.timer.poll(now, &timeouts);
            if status == WaitStatus::Warning && watch.warning.is_some() {
                // The next call reports this wait.
                watch.deadline = Some(now);
                continue;
            }
            if status != WaitStatus::Waiting && self.list_awaited_ranks(rank, wait.is_pull).next().is_some() {
                let seconds = wait.timer.elapsed().as_secs();
                let awaited_ranks = Ranks(Role::Worker, self.list_awaited_ranks(rank, wait.is_pull));
                let timeout_error = error!(
                    TimedOut("timed out waiting for other workers"),
                    "worker {rank} has waited {seconds} s for {awaited_ranks}"
                );
                drop(awaited_ranks);
                if status == WaitStatus::Expired {
                    return Err(self.fail(timeout_error));
                }
                watch.warning = Some(timeout_error);
            }
            self.peers[rank].wait = Some(wait);
            let deadline = wait.timer.deadline(&timeouts);
            watch.deadline = Some(watch.deadline.map_or(deadline, |earliest| earliest.min(deadline)));
        }
        Ok(watch)
    }
}
