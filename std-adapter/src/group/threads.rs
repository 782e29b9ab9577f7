//! Groups whose members are threads of this process.

use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, thread};

use embersync_core::Name;
use embersync_core::barrier::{Collective, Registry, SharedGroup};
use embersync_core::lock::Lock;

use super::handle::{Group, GroupTransport, create_unbounded_memory};
use super::watchdog::{CollectiveWatchdog, TimeoutSource};
use crate::wait::{OsLock, Parker};
use crate::{Error, Level, Result, Timeouts, error};

/// The maximum number of groups that are registered at the same time.
const MAX_GROUPS: usize = 4096;

/// A registry of thread groups by key. Clones share the registry.
///
/// ```
/// use embersync::{Groups, Reduce};
///
/// let groups = Groups::new();
/// std::thread::scope(|scope| {
///     for rank in 0..4 {
///         let mut group = groups.register("loss", 4, rank).unwrap();
///         scope.spawn(move || {
///             let mut loss = [rank as f64];
///             group.all_reduce(&mut loss, Reduce::Mean).unwrap();
///             assert_eq!(loss, [1.5]);
///         });
///     }
/// });
/// ```
#[derive(Clone)]
pub struct Groups(Arc<GroupSet>);

struct GroupSet {
    registry: Mutex<Registry<'static, Arc<GroupState>>>,
    timeouts: Timeouts,
    failure: OnceLock<Error>,
}

struct GroupState {
    group: SharedGroup<'static, OsLock>,
    parker: Parker,
}

impl Default for Groups {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Groups").field("timeouts", &self.0.timeouts).finish_non_exhaustive()
    }
}

impl Groups {
    /// Creates an empty registry whose collectives log a warning after 30 seconds and fail after 10 minutes.
    pub fn new() -> Self {
        Self::with_timeouts(Timeouts::DEFAULT)
    }

    /// Creates an empty registry whose collectives log a warning after `timeouts.warn` and fail after `timeouts.fail`.
    pub fn with_timeouts(timeouts: Timeouts) -> Self {
        let registry = Registry::new(&mut create_unbounded_memory(), MAX_GROUPS, usize::MAX)
            .expect("an empty registry on a heap allocates nothing");
        Self(Arc::new(GroupSet { registry: Mutex::new(registry), timeouts, failure: OnceLock::new() }))
    }

    /// Joins the group `key` of `size` members as `rank`, without waiting for the other members.
    ///
    /// Fails if `size` differs from the other members' or `rank` is already registered. Dropping the handle releases
    /// `rank`, whose next registration forms a group with the other ranks' next registrations.
    pub fn register(&self, key: &str, size: usize, rank: usize) -> Result<Group> {
        let (key, transport) = (Name::new(key)?, self.register_member(key, size, rank)?);
        Group::new(key, size, rank, transport, TimeoutSource::Threads(self.0.timeouts), Level::new())
    }

    /// Fails all current and future groups with `cause`, or with the cause of an earlier call.
    pub fn fail(&self, cause: Error) {
        let first_error = self.0.failure.get_or_init(|| cause);
        OsLock::with(&self.0.registry, |registry| {
            registry.groups().for_each(|state| drop(state.group.fail(first_error.clone())));
        });
    }

    pub(super) fn check_failure(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn register_member(&self, key: &str, size: usize, rank: usize) -> Result<Box<dyn GroupTransport>> {
        let create_state = || {
            let group = SharedGroup::new(&mut create_unbounded_memory(), key, size)?;
            Ok(Arc::new(GroupState { group, parker: Parker::default() }))
        };
        let state = OsLock::with(&self.0.registry, |registry| {
            self.check_failure()?;
            registry.register(key, size, rank, create_state)
        })?;
        Ok(Box::new(ThreadMember { groups: self.clone(), key: key.into(), rank, state }))
    }
}

struct ThreadMember {
    groups: Groups,
    key: String,
    rank: usize,
    state: Arc<GroupState>,
}

impl GroupTransport for ThreadMember {
    fn run_collective(&mut self, collective: Collective<'_, '_>, watchdog: &mut CollectiveWatchdog<'_>) -> Result<()> {
        let GroupState { group, parker } = &*self.state;
        group.run(self.rank, collective, |sync_point| {
            let timeout = watchdog.poll_timeout(sync_point.missing_ranks())?;
            parker.block_on(
                timeout,
                |waker| sync_point.register_waker(waker),
                || sync_point.is_finished().then_some(()),
            );
            Ok(())
        })
    }
}

impl Drop for ThreadMember {
    fn drop(&mut self) {
        if thread::panicking() {
            self.state.group.fail(error!(PeerLost, "group '{}': rank {} panicked", self.key, self.rank));
        }
        self.state.group.leave(self.rank);
        OsLock::with(&self.groups.0.registry, |registry| registry.release(&self.key, self.rank));
    }
}
