//! The event loop that serves the shards of one process over links.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use embersync_core::memory::Memory;
use embersync_core::scheduler::{Ranks, Role};
use embersync_core::server::{Server, append_incomplete_tables};

use super::node::Node;
use super::queries::Queries;
use super::shard_map::ShardMap;
use super::shard_round::{RoundProgress, ShardRound};
use super::shard_service::ShardService;
use super::status::MetricSources;
use crate::config::JobConfig;
use crate::deadline::RetryDeadline;
use crate::local_server::LocalServer;
use crate::memory_budget::compute_default_budget;
use crate::thread_pool::ThreadPool;
use crate::transport::{Waiter, Waker};
use crate::{Result, error, huge_pages};

/// The interval between checks of the wait timeouts.
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Serves the shards that this process hosts.
pub(crate) struct ServerLoop {
    node: Arc<Node>,
    pub(super) metric_sources: MetricSources,
    shards: Vec<ShardService>,
    /// The waker of each shard, if there are several.
    shard_wakers: Vec<Waker>,
    pool: Arc<ThreadPool>,
    /// Waits for the links of all shards.
    waiter: Waiter,
    has_local_worker: bool,
    queries: Queries,
}

impl ServerLoop {
    /// Creates the shards that `shard_map` assigns to `node`. They share one memory budget, and run on `pool`.
    /// `local_worker` wakes the worker of this process, if there is one.
    pub(crate) fn new(
        job_config: &JobConfig,
        node: &Arc<Node>,
        shard_map: &ShardMap,
        pool: Arc<ThreadPool>,
        local_worker: Option<Waker>,
    ) -> Result<Self> {
        let budget = job_config.max_memory.unwrap_or_else(|| compute_default_budget() / node.count_local_servers());
        let (heap, waiter) = (huge_pages::create_heap(budget), Waiter::new()?);
        let create_shard = |shard| {
            let mut config =
                job_config.build_server_config(shard, shard_map.shard_count(), node.size().workers as usize);
            config.mode = node.roster.join_response.mode;
            let mut server = Server::new(config, Memory::growable(heap.clone()))?;
            server.add_custom_optimizers(&job_config.owned_optimizers)?;
            #[cfg(feature = "cuda")]
            server.set_store_factory(job_config.placement.create_store_factory());
            ShardService::new(server, node, shard_map, waiter.waker(), local_worker.clone())
        };
        let shards = shard_map.get_shards(node.rank()).map(create_shard).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            node: node.clone(),
            metric_sources: MetricSources {
                shards: shards.iter().map(|shard| shard.server.clone()).collect(),
                heap,
                budget,
            },
            shard_wakers: shards.iter().filter_map(ShardService::waker).collect(),
            shards,
            pool,
            waiter,
            has_local_worker: local_worker.is_some(),
            queries: Queries::default(),
        })
    }

    /// The hosted shards, in order.
    pub(crate) fn local_servers(&self) -> &[Arc<LocalServer>] {
        &self.metric_sources.shards
    }

    /// Serves until the job has ended, and returns its first error.
    pub(crate) fn run(mut self) -> Result<()> {
        let result = catch_unwind(AssertUnwindSafe(|| self.serve_until_job_ends()));
        let Err(cause) = result.unwrap_or_else(|_| Err(error!(PeerLost, "{} panicked", self.node.identity()))) else {
            return Ok(());
        };
        let cause = self.node.fail(cause);
        let cause = self
            .shards
            .iter()
            .fold(cause, |cause, shard| append_incomplete_tables(cause, shard.server.lock().owned_tables()));
        self.shards.iter_mut().for_each(|shard| shard.fail_shard(&cause));
        Err(cause)
    }

    fn serve_until_job_ends(&mut self) -> Result<()> {
        let _subscription = self.node.subscribe(self.waiter.waker());
        let has_scheduler = self.node.roster.join_response.job != 0;
        let mut idle_deadline = RetryDeadline::new(self.node.timeouts(), None);
        let (mut last_timeout_check, mut handled_event_count, mut has_recent_progress) = (Instant::now(), None, false);
        loop {
            let event_count = self.node.event_count();
            if handled_event_count.replace(event_count) != Some(event_count) {
                if let Some(outcome) = self.node.outcome() {
                    return outcome;
                }
                self.accept_links();
            }
            let RoundProgress { has_progress, has_pending_work } = self.poll_shards(event_count)?;
            if !has_scheduler && self.shards.iter().all(|shard| shard.server.lock().is_finished()) {
                return self.node.finish(&mut || Ok(()));
            }
            self.queries.send_replies();
            has_recent_progress |= has_progress;
            if last_timeout_check.elapsed() >= TIMEOUT_CHECK_INTERVAL {
                last_timeout_check = Instant::now();
                self.shards.iter().try_for_each(|shard| shard.server.check_timeouts().map(drop))?;
                match self.describe_idle_wait().filter(|_| !has_recent_progress) {
                    Some(description) => idle_deadline.check(description)?,
                    None => {
                        (idle_deadline, has_recent_progress) = (RetryDeadline::new(self.node.timeouts(), None), false)
                    }
                }
            }
            if !has_pending_work {
                let links = self.shards.iter().flat_map(ShardService::links);
                self.waiter.wait(links.chain(self.queries.links()), TIMEOUT_CHECK_INTERVAL);
            }
        }
    }

    fn poll_shards(&mut self, event_count: u64) -> Result<RoundProgress> {
        match &mut self.shards[..] {
            [shard] => {
                shard.poll_links().map(|has_progress| RoundProgress { has_progress, has_pending_work: has_progress })
            }
            shards => ShardRound::new(&self.node, event_count, &self.shard_wakers).poll_shards(&self.pool, shards),
        }
    }

    /// Describes what this process waits for, if that wait has a timeout. A server in a running job has none.
    fn describe_idle_wait(&self) -> Option<String> {
        let identity = self.node.identity();
        if self.node.roster.join_response.job == 0 && !self.shards[0].has_connected[0] {
            return Some(format!("a worker to join {identity}"));
        }
        let has_left = |rank| self.shards.iter().all(|shard| shard.server.lock().has_left(rank));
        if !self.has_local_worker || !has_left(identity.rank as usize) {
            return None;
        }
        let active_ranks: Vec<_> = (0..self.node.size().workers as usize).filter(|&rank| !has_left(rank)).collect();
        let active_workers = Ranks(Role::Worker, active_ranks.iter().copied());
        (!active_ranks.is_empty()).then(|| format!("{active_workers} to finish after {identity}"))
    }

    fn accept_links(&mut self) {
        self.shards.iter_mut().for_each(|shard| shard.accept_links(&self.node));
        self.queries.accept_links(&self.node, self.shards.len(), || self.metric_sources.read());
    }
}
