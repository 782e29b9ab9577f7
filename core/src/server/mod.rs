//! The server: one shard of every table, and the step logic that decides when a request is served.

mod apply;
#[cfg(feature = "cache")]
mod cached;
mod capacity;
mod collectives;
mod declare;
#[cfg(feature = "alloc")]
mod external;
mod hosted_shard;
mod leases;
mod lifecycle;
mod merge;
mod peer;
mod removal;
mod replies;
mod requests;
mod step_limit;
mod waits;

use core::fmt;

#[cfg(feature = "cache")]
pub(crate) use cached::CacheParts;
pub(crate) use hosted_shard::HostedShard;
#[cfg(feature = "alloc")]
pub use hosted_shard::{BoxedStore, StoreFactory};
pub use leases::append_incomplete_tables;
pub use waits::Watch;

use self::merge::GradientMerge;
use self::peer::{Inbox, Peer, Phase};
pub use crate::config::{Limits, Mode, ServerConfig};
use crate::log::log;
use crate::memory::{Accounting, Buffer, Memory, bytes_for, sum_sizes, sum_sizes_over};
use crate::optim::OptimizerRegistry;
use crate::store::HostStore;
use crate::table::{ShardPlacement, Stats, TableSpec};
use crate::{Error, Result, ensure};

impl ServerConfig<'_> {
    /// The caller-provided bytes that this server uses once all its workers and readers have declared `tables`.
    ///
    /// A custom optimizer's state needs [`bytes_for::<f32>`](bytes_for) of the shard's rows times its `state_len` more.
    pub const fn storage_bytes(&self, tables: &[TableSpec]) -> usize {
        sum_sizes([self.compute_overhead_bytes(tables), sum_sizes_over!(tables, |spec| self.compute_store_bytes(spec))])
    }

    /// The part of [`Self::storage_bytes`] that is not in the row stores.
    pub(crate) const fn compute_overhead_bytes(&self, tables: &[TableSpec]) -> usize {
        let (limits, workers) = (&self.limits, self.workers);
        let (peer_count, is_multi_worker) = (workers.saturating_add(limits.readers), workers > 1);
        sum_sizes([
            bytes_for::<Peer<'_>>(peer_count),
            Peer::storage_bytes(limits).saturating_mul(peer_count),
            bytes_for::<HostedShard<'_>>(limits.tables),
            bytes_for::<GradientMerge<'_>>(if is_multi_worker { limits.tables } else { 0 }),
            sum_sizes_over!(tables, |spec| sum_sizes([
                Inbox::storage_bytes(limits.ids, limits.ids, spec.dim).saturating_mul(workers),
                Inbox::storage_bytes(limits.ids, 0, spec.dim).saturating_mul(limits.readers),
                if is_multi_worker { GradientMerge::storage_bytes(self, spec.dim) } else { 0 },
            ])),
        ])
    }

    const fn compute_store_bytes(&self, spec: &TableSpec) -> usize {
        HostStore::storage_bytes(spec, self.compute_placement(spec).max_rows)
    }

    const fn compute_placement(&self, spec: &TableSpec) -> ShardPlacement {
        ShardPlacement::new(spec.keys, self.server, self.servers, self.limits.rows)
    }
}

/// The outcome of [`Server::handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Handling {
    /// The request was processed.
    Accepted,
    /// The request must wait. Pass it again, before any later request of the same peer, after a reply was polled or
    /// another peer's request was accepted.
    Held,
}

/// A server's state machine.
///
/// Peers are numbered: workers by rank, then readers by the result of [`open_reader`](Self::open_reader). Pass each
/// peer's requests in order to [`handle`](Self::handle), and get its replies from [`poll_reply`](Self::poll_reply).
/// When idle, call [`advance`](Self::advance), and call [`watch`](Self::watch) by the deadline that it last returned.
pub struct Server<'m> {
    config: ServerConfig<'m>,
    memory: Memory<'m>,
    optimizers: OptimizerRegistry<'m>,
    #[cfg(feature = "alloc")]
    store_factory: Option<StoreFactory>,
    shards: Buffer<'m, HostedShard<'m>>,
    /// One for each shard, in a job of several workers.
    merges: Buffer<'m, GradientMerge<'m>>,
    peers: Buffer<'m, Peer<'m>>,
    /// Whether a worker's phase has changed since the last call of `advance`.
    phase_changed: bool,
    /// The number of synchronous steps that were aborted.
    epoch: u32,
    /// The cause of the latest abort.
    rejection: Option<Error>,
    /// Whether a worker has aborted the current synchronous step.
    is_step_aborted: bool,
    /// The worker whose step count no other may exceed, after its `LimitSteps` request.
    step_limit_rank: Option<usize>,
    /// Set if this server is a worker's cache.
    #[cfg(feature = "cache")]
    cache: Option<crate::cache_state::CacheState<'m>>,
    /// The number of leases, summed over all tables.
    lease_count: usize,
    failure: Option<Error>,
    totals: Totals,
}

/// A server's counters since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The number of steps applied.
    pub steps: u64,
    /// The number of rows sent in replies.
    pub rows_pulled: u64,
    /// The number of gradient rows received.
    pub rows_pushed: u64,
}

impl<'m> Server<'m> {
    /// A server with no tables, which allocates from `memory`.
    ///
    /// Fails with `Invalid` if `config` is out of range, has two custom optimizers with the same code, or has several
    /// workers without the feature `multi-worker`.
    // Inlining builds the large result in place, which saves stack on a microcontroller.
    #[inline(always)]
    pub fn new(config: ServerConfig<'m>, mut memory: Memory<'m>) -> Result<Self> {
        let ServerConfig { server, servers, workers, limits, .. } = config;
        ensure!(
            server < servers,
            Invalid("server must be less than servers"),
            "server must be less than servers, got {server} and {servers}"
        );
        ensure!(workers > 0, Invalid, "workers must be at least 1, got 0");
        ensure!(
            workers == 1 || cfg!(feature = "multi-worker"),
            Invalid,
            "several workers need the feature multi-worker"
        );
        limits.check()?;
        let peers = memory.with_accounting(Accounting::Uncounted, |memory| {
            let mut peers = memory.buffer(workers.saturating_add(limits.readers))?;
            (0..workers).try_for_each(|_| peers.push(Peer::new(&limits, memory)?)).map(|()| peers)
        })?;
        Ok(Self {
            optimizers: OptimizerRegistry::new(config.custom_optimizers)?,
            #[cfg(feature = "alloc")]
            store_factory: None,
            shards: memory.buffer(limits.tables)?,
            merges: memory.buffer(if workers > 1 { limits.tables } else { 0 })?,
            config,
            memory,
            peers,
            phase_changed: false,
            epoch: 0,
            rejection: None,
            is_step_aborted: false,
            step_limit_rank: None,
            #[cfg(feature = "cache")]
            cache: None,
            lease_count: 0,
            failure: None,
            totals: Totals::default(),
        })
    }

    /// Registers reference-counted `optimizers`, in addition to those of [`ServerConfig::custom_optimizers`]. Fails if
    /// a code is already in use.
    #[cfg(feature = "alloc")]
    pub fn add_custom_optimizers(
        &mut self,
        optimizers: &[alloc::sync::Arc<dyn crate::optim::CustomOptimizer + Send>],
    ) -> Result<()> {
        optimizers.iter().try_for_each(|optimizer| self.optimizers.add(optimizer.clone()))
    }

    /// Sets the `factory` that chooses the row store of each table that is declared from now on.
    #[cfg(feature = "alloc")]
    pub fn set_store_factory(&mut self, factory: StoreFactory) {
        self.store_factory = Some(factory);
    }

    /// The server's configuration.
    pub fn config(&self) -> &ServerConfig<'m> {
        &self.config
    }

    /// Adds a peer that can only read, and returns its number. Fails with `Full` beyond `limits.readers`.
    pub fn open_reader(&mut self) -> Result<usize> {
        let (workers, max_readers) = (self.config.workers, self.config.limits.readers);
        if let Some(peer) = (workers..self.peers.len()).find(|&peer| self.peers[peer].is_closed) {
            self.peers[peer].reopen();
            return Ok(peer);
        }
        ensure!(
            self.peers.len() - workers < max_readers,
            Full("too many readers"),
            "the server already has its limit of {max_readers} readers"
        );
        let reader =
            self.memory.with_accounting(Accounting::Uncounted, |memory| Peer::new(&self.config.limits, memory))?;
        self.peers.push(reader).map(|()| self.peers.len() - 1)
    }

    /// Frees the buffers of the reader `peer`. Only then can [`open_reader`](Self::open_reader) reuse its number.
    pub fn close_reader(&mut self, peer: usize) {
        if let (true, Some(reader)) = (peer >= self.config.workers, self.peers.get_mut(peer)) {
            reader.close();
            // The error is the job's failure, which is sent to every peer.
            let _ = self.check_has_no_lease(peer);
        }
    }

    /// Fails the job with `cause`, unless it has already failed, and returns the first cause.
    pub fn fail(&mut self, cause: Error) -> Error {
        let first_cause = self.failure.take().unwrap_or_else(|| {
            log!(error, "the server's job failed: {}", cause);
            append_incomplete_tables(cause, self.owned_tables())
        });
        self.failure.insert(first_cause).clone()
    }

    /// The first cause of the job's failure, if it has failed.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether `peer` has finished and has been sent its last reply, after which its link may close.
    pub fn has_left(&self, peer: usize) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.phase == Phase::Finished && !peer.has_pending_reply())
    }

    /// Whether every worker [has left](Self::has_left).
    pub fn is_finished(&self) -> bool {
        (0..self.config.workers).all(|rank| self.has_left(rank))
    }

    /// The name, settings and counters of each table's shard.
    pub fn tables(&self) -> impl Iterator<Item = (&str, &TableSpec, Stats)> {
        let shards = self.shards.iter().filter(|shard| !shard.is_removed);
        shards.map(|shard| (shard.table.name(), &shard.table.spec, shard.get_stats()))
    }

    /// The server's counters.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    fn workers(&self) -> &[Peer<'m>] {
        &self.peers[..self.config.workers]
    }

    // Without its feature, each of these three is the constant `false`, which removes the code that it guards.

    #[inline(always)]
    fn is_multi_worker(&self) -> bool {
        cfg!(feature = "multi-worker") && self.config.workers > 1
    }

    #[inline(always)]
    fn allows_leases(&self) -> bool {
        cfg!(feature = "cache") && self.config.lends
    }

    #[inline(always)]
    fn is_cache(&self) -> bool {
        cfg_select! {
            feature = "cache" => { self.cache.is_some() }
            _ => { false }
        }
    }
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("server", &self.config.server)
            .field("table_count", &self.shards.len())
            .field("totals", &self.totals)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
