//! Polls the shards of a process in parallel, on its thread pool.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::node::Node;
use super::shard_service::ShardService;
use crate::thread_pool::ThreadPool;
use crate::transport::Waker;
use crate::{Error, Result};

/// A round under continuous load ends after this time, so that the process checks its timeouts.
const MAX_ROUND_DURATION: Duration = Duration::from_secs(1);

/// One use of the pool, which lasts while any shard is busy.
///
/// A worker sends a step to one shard after another. The thread of an idle shard therefore waits on that shard's links
/// until the round ends, so that its requests are not delayed by another shard's update.
pub(super) struct ShardRound<'a> {
    node: &'a Node,
    /// The node's event count that the process has handled. A later event ends the round.
    event_count: u64,
    /// The waker of each shard.
    wakers: &'a [Waker],
    started_at: Instant,
    /// The number of shards that are not waiting. It reaches 0 once, which ends the round.
    busy_count: AtomicUsize,
    has_ended: AtomicBool,
    has_progress: AtomicBool,
    /// Whether a shard stopped polling although it had made progress.
    has_pending_work: AtomicBool,
    error: OnceLock<Error>,
}

/// The result of polling all shards.
#[derive(Clone, Copy, Debug)]
pub(super) struct RoundProgress {
    /// Whether any request was handled or any reply was sent.
    pub(super) has_progress: bool,
    /// Whether the shards must be polled again before a wait.
    pub(super) has_pending_work: bool,
}

impl<'a> ShardRound<'a> {
    pub(super) fn new(node: &'a Node, event_count: u64, wakers: &'a [Waker]) -> Self {
        let (has_ended, has_progress, has_pending_work, error) = Default::default();
        let busy_count = AtomicUsize::new(wakers.len());
        Self {
            node,
            event_count,
            wakers,
            started_at: Instant::now(),
            busy_count,
            has_ended,
            has_progress,
            has_pending_work,
            error,
        }
    }

    /// Polls each of `shards` at least once, and returns the first error of any.
    pub(super) fn poll_shards(self, pool: &ThreadPool, shards: &mut [ShardService]) -> Result<RoundProgress> {
        pool.visit_items(shards, &|shard, has_dedicated_thread| {
            let _guard = RoundGuard(&self);
            if let Err(cause) = self.poll_shard(shard, has_dedicated_thread) {
                self.error.get_or_init(|| cause);
            }
        });
        let (has_progress, has_pending_work) = (self.has_progress.into_inner(), self.has_pending_work.into_inner());
        self.error.into_inner().map_or(Ok(RoundProgress { has_progress, has_pending_work }), Err)
    }

    /// Polls `shard` until the round ends, or only once if other shards need the same thread.
    fn poll_shard(&self, shard: &mut ShardService, has_dedicated_thread: bool) -> Result<()> {
        loop {
            if shard.poll_links()? {
                self.has_progress.store(true, Relaxed);
                if !has_dedicated_thread || self.should_end() {
                    self.has_pending_work.store(true, Relaxed);
                    return Ok(());
                }
            } else if !has_dedicated_thread || !self.wait_while_round_runs(shard) {
                return Ok(());
            }
        }
    }

    fn should_end(&self) -> bool {
        self.busy_count.load(SeqCst) == 0
            || self.node.event_count() != self.event_count
            || self.started_at.elapsed() >= MAX_ROUND_DURATION
    }

    /// Counts `shard` as idle while it waits for its links. Returns whether the round is still running.
    fn wait_while_round_runs(&self, shard: &mut ShardService) -> bool {
        if !matches!(self.busy_count.try_update(SeqCst, SeqCst, |busy_count| busy_count.checked_sub(1)), Ok(2..)) {
            return false;
        }
        shard.wait_for_links(MAX_ROUND_DURATION);
        self.busy_count.try_update(SeqCst, SeqCst, |busy_count| (busy_count > 0).then_some(busy_count + 1)).is_ok()
    }
}

/// Ends the round when the first shard stops polling, whether it returns or panics.
struct RoundGuard<'a>(&'a ShardRound<'a>);

impl Drop for RoundGuard<'_> {
    fn drop(&mut self) {
        self.0.busy_count.store(0, SeqCst);
        if !self.0.has_ended.swap(true, SeqCst) {
            self.0.wakers.iter().for_each(Waker::wake);
        }
    }
}
