//! Groups whose members are workers in different processes.
//!
//! Each group has a separate link between every two workers, so groups never block each other. The links are opened
//! at the group's first collective: the higher rank connects, and the lower rank accepts.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use embersync_core::Name;
use embersync_core::barrier::{Collective, LinkedGroup};
use embersync_core::lock::Lock;

use super::handle::{GroupTransport, create_unbounded_memory};
use super::watchdog::CollectiveWatchdog;
use crate::cluster::node::{Node, Subscription};
use crate::transport::{Connection, Waiter};
use crate::wait::OsLock;
use crate::{Result, ensure};

/// Large enough to amortize the per-frame cost, and small enough to fit in the CPU cache.
const FRAME_BYTES: usize = 128 << 10;

/// A worker's groups in a job of several processes.
#[derive(Clone)]
pub(crate) struct LinkGroups {
    pub(super) node: Arc<Node>,
    registered_keys: Arc<Mutex<HashSet<Name>>>,
}

impl LinkGroups {
    pub(crate) fn new(node: &Arc<Node>) -> Self {
        Self { node: Arc::clone(node), registered_keys: Arc::default() }
    }

    /// Registers this worker as member `rank` of the group `key` of `size` members.
    pub(super) fn register_member(&self, key: &Name, size: usize, rank: usize) -> Result<Box<dyn GroupTransport>> {
        let group = LinkedGroup::new(&mut create_unbounded_memory(), key, size, rank, FRAME_BYTES)?;
        let waiter = Waiter::new()?;
        let is_new = OsLock::with(&self.registered_keys, |keys| keys.insert(key.clone()));
        ensure!(is_new, Invalid, "group '{key}': rank {rank} is already registered");
        Ok(Box::new(LinkMember {
            group,
            links: Vec::new(),
            _subscription: self.node.subscribe(waiter.waker()),
            waiter,
            key: key.clone(),
            size,
            rank,
            groups: self.clone(),
        }))
    }
}

struct LinkMember {
    group: LinkedGroup<'static>,
    /// The links to the other members in rank order; empty until the first collective.
    links: Vec<Connection>,
    waiter: Waiter,
    _subscription: Subscription,
    key: Name,
    size: usize,
    rank: usize,
    groups: LinkGroups,
}

impl LinkMember {
    fn open_links(&mut self, watchdog: &mut CollectiveWatchdog<'_>) -> Result<()> {
        let (node, purpose) = (&self.groups.node, self.group.purpose());
        let open_link = |rank| node.connect_to_worker(rank as u32, purpose).map(Some);
        let mut links = (0..self.rank).map(open_link).collect::<Result<Vec<_>>>()?;
        links.resize_with(self.size - 1, || None);
        while links.iter().any(Option::is_none) {
            node.check_failure()?;
            let Some((rank, link)) = node.accept(purpose) else {
                let missing_ranks = (self.rank + 1..self.size).filter(|rank| links[rank - 1].is_none());
                self.waiter.wait([], watchdog.poll_timeout(missing_ranks)?);
                continue;
            };
            let entry = (rank as usize > self.rank).then(|| &mut links[rank as usize - 1]);
            let is_expected = entry.is_some_and(|entry| entry.replace(link).is_none());
            ensure!(is_expected, Mismatch, "group '{}': unexpected connection from rank {rank}", self.key);
        }
        self.links = links.into_iter().flatten().collect();
        Ok(())
    }
}

impl GroupTransport for LinkMember {
    fn run_collective(
        &mut self,
        mut collective: Collective<'_, '_>,
        watchdog: &mut CollectiveWatchdog<'_>,
    ) -> Result<()> {
        if self.links.is_empty() {
            self.open_links(watchdog)?;
        }
        // An error fails the job, which notifies the other members.
        while self.group.poll(&mut self.links, &mut collective)?.is_pending() {
            self.groups.node.check_failure()?;
            let awaited = self.group.missing_ranks().map(|rank| &self.links[rank - usize::from(rank > self.rank)]);
            self.waiter.wait(awaited, watchdog.poll_timeout(self.group.missing_ranks())?);
        }
        Ok(())
    }
}

impl Drop for LinkMember {
    fn drop(&mut self) {
        OsLock::with(&self.groups.registered_keys, |keys| keys.remove(&self.key));
    }
}
