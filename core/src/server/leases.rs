//! A server whose tables are leased to caches, which are then the tables' owners.
//!
//! Each owner reports every step that it applies, and a table advances when all owners have reported it. The requests
//! of an owner that is ahead are held until then, so every record is read and written at its owner's step.

use core::fmt;

use super::peer::{Lease, Peer, PendingReply};
use super::{Handling, Server};
use crate::memory::Accounting;
use crate::message::{LeaseEvent, Request};
use crate::store::RowStore;
use crate::table::{Content, Keys};
use crate::{Error, ErrorTag, Result, ensure, error};

fn find_lease(peer: &Peer<'_>, table: usize) -> Option<Lease> {
    peer.find_inbox(table)?.lease
}

/// The error for attaching an optimizer to the cached table `table_name`.
pub(super) fn build_attach_error(table_name: &str) -> Error {
    error!(
        Invalid("a cached table cannot attach an optimizer"),
        "table {table_name} is cached: attach its optimizer before creating the cache"
    )
}

impl Server<'_> {
    /// Adds a worker's cache as a peer, and returns its number. It is counted, served and closed like a reader, but it
    /// may lease tables, and its errors fail the job.
    pub fn open_owner(&mut self) -> Result<usize> {
        let peer = self.open_reader()?;
        self.peers[peer].is_owner = true;
        Ok(peer)
    }

    /// The names of the leased tables, whose latest rows may be in a cache.
    pub fn owned_tables(&self) -> impl Iterator<Item = &str> + Clone {
        self.shards.iter().filter(|shard| shard.owner_count > 0).map(|shard| shard.table.name())
    }

    fn list_leases(&self, table: usize) -> impl Iterator<Item = Lease> {
        self.peers.iter().filter_map(move |peer| find_lease(peer, table))
    }

    /// Fails if `table` is leased, unless `peer` is an owner, or is a worker and all owners have flushed.
    pub(super) fn check_can_read(&self, peer: usize, table: usize) -> Result<()> {
        let shard = &self.shards[table];
        let may_read = shard.owner_count == 0
            || find_lease(&self.peers[peer], table).is_some()
            || (peer < self.config.workers && self.list_leases(table).all(|lease| lease.is_flushed));
        ensure!(
            may_read,
            Denied("the table is owned by the workers' caches"),
            "table {} is owned by the workers' caches, which have its latest rows",
            shard.table.name
        );
        Ok(())
    }

    /// Handles `request` if it changes a lease or if a lease affects it, and otherwise returns `None`.
    pub(super) fn handle_lease_request(&mut self, peer: usize, request: &Request<'_>) -> Result<Option<Handling>> {
        use Request::{Assign, Describe, List, Pull, Remove, Reseed, Reset, Timeline};
        let (Pull { table, .. }
        | Assign { table, .. }
        | Remove { table, .. }
        | List { table, .. }
        | Describe { table }
        | Request::Lifecycle { table, .. }
        | Timeline { table, .. }
        | Reset { table, .. }
        | Reseed { table, .. }
        | Request::Lease { table, .. }) = *request
        else {
            return Ok(None);
        };
        let table = table as usize;
        let lease = self.peers[peer].get_inbox(table)?.lease;
        let shard = &self.shards[table];
        self.peers[peer].pending_reply = match (*request, lease) {
            (Request::Lease { event: LeaseEvent::Advance { lr }, .. }, Some(Lease { step, .. })) => {
                shard.table.get_optimizer()?.check_lr(lr)?;
                self.peers[peer].get_inbox(table)?.lease = Some(Lease { step: step + 1, is_flushed: false });
                if self.list_leases(table).all(|lease| lease.step > shard.table.step) {
                    self.shards[table].apply_step(lr, &[], &[], &[])?;
                }
                PendingReply::None
            }
            (_, Some(Lease { step, .. })) if step > shard.table.step => return Ok(Some(Handling::Held)),
            (Assign { content, ids, rows, .. }, Some(Lease { step, .. })) => {
                self.peers[peer].get_inbox(table)?.lease = Some(Lease { step, is_flushed: false });
                self.write_back_rows(peer, table, content, ids, rows)?;
                PendingReply::None
            }
            (Request::Lease { event, .. }, _) => {
                self.update_lease(peer, table, event, lease.is_some())?;
                PendingReply::Stats { table }
            }
            (Assign { .. } | Remove { .. } | Reset { .. } | Reseed { .. }, _) => {
                return shard.check_not_leased().map(|()| None);
            }
            (Pull { .. }, _) => return Ok(None),
            _ => match self.check_can_read(peer, table) {
                Ok(()) => return Ok(None),
                Err(rejection) => PendingReply::Rejected(rejection),
            },
        };
        Ok(Some(Handling::Accepted))
    }

    /// Stores `rows` that the cache `peer` writes back. They are the only copy, so they may exceed the memory budget.
    /// The cache is then notified and rejects further steps, which bounds the excess by about the cache's size.
    fn write_back_rows(
        &mut self,
        peer: usize,
        table: usize,
        content: Content,
        ids: &[u64],
        rows: &[f32],
    ) -> Result<()> {
        let shard = &mut self.shards[table];
        let old_row_count = shard.store.row_count();
        self.memory.with_accounting(Accounting::Overcommit, |memory| shard.assign(content, ids, rows, memory))?;
        if shard.table.spec.keys == Keys::Hashed
            && shard.store.row_count() > old_row_count
            && let Err(cause) = self.memory.check_budget(shard.store.estimate_growth_bytes(1))
        {
            self.peers[peer].budget_error = Some(shard.add_error_context(&cause, &self.config));
        }
        Ok(())
    }

    fn update_lease(&mut self, peer: usize, table: usize, event: LeaseEvent, has_lease: bool) -> Result<()> {
        let worker_count = self.config.workers;
        let may_lease = self.peers[peer].is_owner || (peer == 0 && worker_count == 1);
        ensure!(may_lease, Denied, "only a worker's cache can lease a table");
        let is_staged = self.workers().iter().any(|worker| worker.pushed_tables.contains(&(table as u32)));
        let shard = &mut self.shards[table];
        match (event, has_lease) {
            (LeaseEvent::Acquire, false) => {
                let is_available = shard.owner_count < worker_count && !is_staged;
                ensure!(
                    is_available,
                    Mismatch("the table is in use, and cannot be cached"),
                    "table {} is in use, and cannot be cached",
                    shard.table.name
                );
                (shard.owner_count, self.lease_count) = (shard.owner_count + 1, self.lease_count + 1);
            }
            (LeaseEvent::Flush, true) => {}
            (LeaseEvent::Release, true) => {
                (shard.owner_count, self.lease_count) = (shard.owner_count - 1, self.lease_count - 1)
            }
            _ => {
                return Err(error!(
                    Corrupt("invalid lease event"),
                    "the lease event {event:?} is invalid for table {}", shard.table.name
                ));
            }
        }
        let lease = (event != LeaseEvent::Release).then_some(Lease { step: shard.table.step, is_flushed: true });
        self.peers[peer].get_inbox(table).map(|inbox| inbox.lease = lease)
    }

    /// Fails the job if `peer`, which is disconnecting, still leases a table.
    pub(super) fn check_has_no_lease(&mut self, peer: usize) -> Result<()> {
        let has_lease =
            self.allows_leases() && self.peers[peer].inboxes.iter().flatten().any(|inbox| inbox.lease.is_some());
        if has_lease { Err(self.fail(error!(PeerLost, "a worker's cache was lost"))) } else { Ok(()) }
    }
}

/// Appends the names of the leased `tables` to `cause`, the job's first error, since their latest rows are lost.
pub fn append_incomplete_tables<'a>(cause: Error, tables: impl Iterator<Item = &'a str> + Clone) -> Error {
    // Without formatted messages the list is dropped, so the constant condition removes this code.
    if cfg!(not(feature = "error-details"))
        || tables.clone().next().is_none()
        || cause.has_tag(ErrorTag::IncompleteTables)
    {
        return cause;
    }
    let cause = cause.with_tag(ErrorTag::IncompleteTables);
    let names = fmt::from_fn(|f| tables.clone().try_for_each(|name| write!(f, " {name}")));
    cause.wrap(cause.kind(), format_args!("{cause}; tables that are incomplete without their caches:{names}"))
}
