//! A member's handle to a group.

use std::fmt;

use bytemuck::Pod;
use embersync_core::Name;
use embersync_core::barrier::{Collective, Contributions, Element, Reduce};
use embersync_core::memory::{Heap, Memory};

use super::watchdog::{CollectiveWatchdog, TimeoutSource};
use crate::{Level, Result};

/// The maximum size of one member's contribution to an all-gather.
const MAX_CONTRIBUTION_BYTES: usize = 1 << 30;

/// One member's handle to a group, created by [`Groups::register`](crate::Groups::register) or
/// [`Job::group`](crate::Job::group).
///
/// All members must make the same calls in the same order, and each call blocks until all have made it. The group
/// fails if a member makes a different call, panics, drops its handle or times out. The other members' calls then
/// return an error that names that member, and the contents of their `values` are unspecified.
///
/// ```
/// use embersync::{Job, Reduce};
///
/// Job::builder().workers(3).run(|job| {
///     let mut group = job.group("statistics")?;
///     let mut sums = [1.0, job.rank() as f32];
///     group.all_reduce(&mut sums, Reduce::Sum)?;
///     assert_eq!(sums, [3.0, 3.0]);
///
///     group.contribute(&vec![7u64; job.rank()])?;
///     assert!(group.collect::<u64>()?.map(<[u64]>::len).eq([0, 1, 2]));
///     group.reset()
/// })?;
/// # Ok::<(), embersync::Error>(())
/// ```
pub struct Group {
    member: Member,
    contributions: Contributions<'static>,
    level: Level,
}

struct Member {
    key: Name,
    rank: usize,
    size: usize,
    transport: Box<dyn GroupTransport>,
    timeout_source: TimeoutSource,
}

/// A member's connection to the other members. Dropping it leaves the group.
pub(crate) trait GroupTransport: Send + Sync {
    /// Runs `collective` to completion. After an error the group has failed.
    fn run_collective(&mut self, collective: Collective<'_, '_>, watchdog: &mut CollectiveWatchdog<'_>) -> Result<()>;
}

impl Member {
    fn run_collective(&mut self, collective: Collective<'_, '_>) -> Result<()> {
        collective.check(&self.key, self.size)?;
        let watchdog = &mut CollectiveWatchdog::start(&self.timeout_source, &self.key, self.rank)?;
        self.transport.run_collective(collective, watchdog).map_err(|cause| watchdog.fail_job(cause))
    }
}

/// Returns heap memory without a budget.
pub(super) fn create_unbounded_memory() -> Memory<'static> {
    Memory::growable(Heap::new(usize::MAX))
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("key", &self.key())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl Group {
    pub(crate) fn new(
        key: Name,
        size: usize,
        rank: usize,
        transport: Box<dyn GroupTransport>,
        timeout_source: TimeoutSource,
        level: Level,
    ) -> Result<Self> {
        let contributions = Contributions::new(&mut create_unbounded_memory(), size, MAX_CONTRIBUTION_BYTES)?;
        Ok(Self { member: Member { key, rank, size, transport, timeout_source }, contributions, level })
    }

    /// Returns the key under which the group is registered.
    pub fn key(&self) -> &str {
        &self.member.key
    }

    /// Returns this member's rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// Returns the number of members.
    pub fn size(&self) -> usize {
        self.member.size
    }

    /// Blocks until all members have called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.member.run_collective(Collective::barrier())
    }

    /// Replaces `values` with their reduction by `operation` over all members. It is computed in rank order, so the
    /// result is bit-identical on every member and in every run.
    pub fn all_reduce<T: Element>(&mut self, values: &mut [T], operation: Reduce) -> Result<()> {
        self.member.run_collective(Collective::all_reduce(values, operation).with_level(self.level))
    }

    /// Replaces `values` with those of the member with rank `root`.
    pub fn broadcast<T: Pod>(&mut self, values: &mut [T], root: usize) -> Result<()> {
        self.member.run_collective(Collective::broadcast(values, root))
    }

    /// Sets `values` as this member's contribution to the current round, without blocking. The lengths may differ
    /// between members.
    pub fn contribute<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.contributions.contribute(values).map_err(|cause| cause.context(format_args!("group '{}'", self.key())))
    }

    /// Returns the round's contributions in rank order. The first call blocks until all members have called `collect`
    /// or [`reset`](Self::reset).
    pub fn collect<T: Pod>(&mut self) -> Result<impl ExactSizeIterator<Item = &[T]> + Clone> {
        self.gather_contributions()?;
        self.contributions.collect().map_err(|cause| cause.context(format_args!("group '{}'", self.member.key)))
    }

    /// Ends the round. If this member has contributed but not collected, it blocks like [`collect`](Self::collect).
    pub fn reset(&mut self) -> Result<()> {
        self.gather_contributions()?;
        self.contributions.reset();
        Ok(())
    }

    fn gather_contributions(&mut self) -> Result<()> {
        match self.contributions.is_gather_pending() {
            true => self.member.run_collective(Collective::all_gather(&mut self.contributions)),
            false => Ok(()),
        }
    }
}
