//! A server's state for each worker and reader.

use core::ops::Range;

use crate::config::Limits;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::message::{ExclusiveOp, LifecycleRequest};
use crate::store::ABSENT;
use crate::table::Content;
use crate::time::WaitTimer;
use crate::{Error, Result, error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Working,
    /// The worker has committed its step, which is not applied yet.
    Committed,
    /// The worker is in an exclusive operation, and is waiting for or has exclusive access.
    Entered(ExclusiveOp),
    /// The worker has released exclusive access, and waits for the other workers to do so.
    Exited,
    Finished,
}

/// The unsent reply to a peer. `handle` returns `Held` for that peer until it is sent.
pub(super) enum PendingReply {
    None,
    Declared {
        table: usize,
    },
    /// The rows at the positions `remaining` of the table's last pull.
    Rows {
        table: usize,
        content: Content,
        remaining: Range<usize>,
    },
    Listed {
        table: usize,
        next_cursor: Option<u64>,
    },
    Stats {
        table: usize,
    },
    Mark {
        table: usize,
    },
    Lifecycle {
        table: usize,
        request: LifecycleRequest,
    },
    Name {
        table: usize,
    },
    /// A cache's `Stats`, which it sends once the servers have all rows of the table.
    #[cfg(feature = "cache")]
    Flushed {
        table: usize,
    },
    Timeline {
        table: usize,
        skip: u32,
        max_rates: usize,
        is_since_mark: bool,
    },
    Done,
    Rejected(Error),
}

impl PendingReply {
    /// The table whose contents it returns.
    pub(super) fn source_table(&self) -> Option<usize> {
        match *self {
            Self::Rows { table, .. }
            | Self::Listed { table, .. }
            | Self::Stats { table }
            | Self::Mark { table }
            | Self::Lifecycle { table, .. }
            | Self::Timeline { table, .. }
            | Self::Declared { table } => Some(table),
            _ => None,
        }
    }
}

/// A worker's request that is held for other workers.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub(super) is_pull: bool,
    pub(super) timer: WaitTimer,
}

/// The row capacity that a server has reserved for one worker, and what it has sent to the worker about it.
#[derive(Clone, Copy, Default)]
pub(super) struct Reservation {
    /// Whether the worker has ever sent `Prepare`. A client may omit it, and a full shard then fails the job.
    pub(super) uses_prepare: bool,
    /// Whether capacity for the staged pushes is reserved.
    pub(super) is_prepared: bool,
    /// The grant covers the worker's steps until its commit count reaches this.
    pub(super) granted_until: u64,
    /// Set while `grant_steps` tries to reserve capacity for the extended grant.
    pub(super) is_grant_tentative: bool,
    pub(super) is_grant_unsent: bool,
    /// The table index and new row count of the assignment in progress.
    pub(super) assignment: Option<(usize, usize)>,
}

impl Reservation {
    pub(super) fn revoke_grant(&mut self) {
        (self.granted_until, self.is_grant_unsent) = (0, false);
    }
}

/// One cache's lease of a table.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    /// The table's step count, as the cache has reported it.
    pub(super) step: u64,
    /// Whether the cache has reported that the server has all its rows, and has changed none since.
    pub(super) is_flushed: bool,
}

pub(super) struct Peer<'m> {
    pub(super) phase: Phase,
    pub(super) pending_reply: PendingReply,
    pub(super) wait: Option<Wait>,
    pub(super) is_failure_sent: bool,
    /// Whether the peer is a worker's cache.
    pub(super) is_owner: bool,
    /// Whether the peer is a reader whose number can be reused.
    pub(super) is_closed: bool,
    /// The number of steps that it has committed or aborted.
    pub(super) commit_count: u64,
    pub(super) reservation: Reservation,
    /// Whether it took part in an aborted step, and has not been sent the `StepRejected` notice.
    pub(super) is_rejection_unsent: bool,
    /// For a cache: the `OverBudget` notice that it has not been sent.
    pub(super) budget_error: Option<Error>,
    /// The number of collectives that it has reported entering.
    pub(super) collective_count: u64,
    /// The collective count in the last `BlockedByCollective` reply that it was sent.
    pub(super) notified_collective_count: u64,
    /// Indexed by table; `None` for a table that this peer has not declared.
    pub(super) inboxes: Buffer<'m, Option<Inbox<'m>>>,
    /// The tables that it has pushed to in the current step.
    pub(super) pushed_tables: Buffer<'m, u32>,
    pub(super) staged_bytes: u64,
}

impl<'m> Peer<'m> {
    pub(super) fn new(limits: &Limits, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            phase: Phase::Working,
            pending_reply: PendingReply::None,
            wait: None,
            is_failure_sent: false,
            is_owner: false,
            is_closed: false,
            commit_count: 0,
            reservation: Reservation::default(),
            is_rejection_unsent: false,
            budget_error: None,
            collective_count: 0,
            notified_collective_count: 0,
            inboxes: memory.buffer(limits.tables)?,
            pushed_tables: memory.buffer(limits.tables)?,
            staged_bytes: 0,
        })
    }

    pub(super) const fn storage_bytes(limits: &Limits) -> usize {
        sum_sizes([bytes_for::<Option<Inbox<'_>>>(limits.tables), bytes_for::<u32>(limits.tables)])
    }

    /// Reuses a closed reader's state for a new reader.
    pub(super) fn reopen(&mut self) {
        (self.phase, self.pending_reply, self.is_failure_sent) = (Phase::Working, PendingReply::None, false);
        (self.is_closed, self.budget_error) = (false, None);
    }

    /// Ends a reader's session, and frees its buffers.
    pub(super) fn close(&mut self) {
        (self.phase, self.pending_reply, self.is_owner, self.is_closed) =
            (Phase::Finished, PendingReply::None, false, true);
        self.inboxes.iter_mut().flatten().for_each(|inbox| inbox.pulled.release_memory());
    }

    /// Whether it has staged all pushes of a step that is not applied yet.
    pub(super) fn has_complete_step(&self) -> bool {
        self.reservation.is_prepared || self.phase == Phase::Committed
    }

    /// Drops its staged pushes. Their buffers are freed, so that a rejected step does not use up the memory budget.
    pub(super) fn discard_step(&mut self) {
        while let Some(table) = self.pushed_tables.pop() {
            if let Some(Some(inbox)) = self.inboxes.get_mut(table as usize) {
                inbox.lr = None;
                inbox.staged.release_memory();
                inbox.gradients.release_memory();
            }
        }
        (self.staged_bytes, self.reservation.is_prepared) = (0, false);
    }

    pub(super) fn has_pending_reply(&self) -> bool {
        !matches!(self.pending_reply, PendingReply::None)
    }

    /// The inbox of `table`; `None` if the peer has not declared it.
    pub(super) fn find_inbox(&self, table: usize) -> Option<&Inbox<'m>> {
        self.inboxes.get(table)?.as_ref()
    }

    /// The inbox of `table`. Fails if the peer has not declared it.
    pub(super) fn get_inbox(&mut self, table: usize) -> Result<&mut Inbox<'m>> {
        let inbox = self.inboxes.get_mut(table).and_then(Option::as_mut);
        inbox.ok_or_else(|| error!(Corrupt("the table was not declared"), "table number {table} was not declared"))
    }

    /// The index of the table with the number `table` from a request. Fails if the peer has not declared it.
    pub(super) fn check_declared(&mut self, table: u32) -> Result<usize> {
        self.get_inbox(table as usize).map(|_| table as usize)
    }
}

/// One peer's requests for one table.
pub(super) struct Inbox<'m> {
    /// The ids of its last pull, to which a push can refer.
    pub(super) pulled: ResolvedIds<'m>,
    /// The learning rate of its pushes in the current step, if it made any.
    pub(super) lr: Option<f32>,
    pub(super) staged: ResolvedIds<'m>,
    pub(super) gradients: Buffer<'m, f32>,
    pub(super) lease: Option<Lease>,
    /// The number of ids per step that the peer's grant covers.
    pub(super) granted_ids: usize,
    /// Whether the peer has declared the table with an optimizer.
    pub(super) has_declared_optimizer: bool,
}

impl<'m> Inbox<'m> {
    pub(super) fn new(max_pulled: usize, max_staged: usize, dim: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            pulled: ResolvedIds::new(max_pulled, memory)?,
            lr: None,
            lease: None,
            granted_ids: 0,
            has_declared_optimizer: false,
            staged: ResolvedIds::new(max_staged, memory)?,
            gradients: memory.buffer(max_staged.saturating_mul(dim))?,
        })
    }

    pub(super) const fn storage_bytes(max_pulled: usize, max_staged: usize, dim: usize) -> usize {
        let gradient_bytes = bytes_for::<f32>(max_staged.saturating_mul(dim));
        sum_sizes([ResolvedIds::storage_bytes(max_pulled), ResolvedIds::storage_bytes(max_staged), gradient_bytes])
    }
}

/// Ids and their slots. A row whose slot is [`ABSENT`] may have been inserted since it was resolved.
pub(super) struct ResolvedIds<'m> {
    pub(super) ids: Buffer<'m, u64>,
    pub(super) slots: Buffer<'m, u32>,
}

impl<'m> ResolvedIds<'m> {
    fn new(max_ids: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self { ids: memory.buffer(max_ids)?, slots: memory.buffer(max_ids)? })
    }

    const fn storage_bytes(max_ids: usize) -> usize {
        sum_sizes([bytes_for::<u64>(max_ids), bytes_for::<u32>(max_ids)])
    }

    /// Sets every slot to [`ABSENT`], so that the ids are resolved again.
    pub(super) fn invalidate_slots(&mut self) {
        self.slots.fill(ABSENT);
    }

    pub(super) fn clear(&mut self) {
        self.ids.clear();
        self.slots.clear();
    }

    pub(super) fn release_memory(&mut self) {
        self.ids.release_memory();
        self.slots.release_memory();
    }

    /// Appends `ids`, and returns their slots for the caller to set.
    pub(super) fn append_ids(&mut self, ids: &[u64]) -> Result<&mut [u32]> {
        let old_len = self.ids.len();
        self.slots.resize_for_overwrite(old_len + ids.len())?;
        self.ids.extend_from_slice(ids)?;
        Ok(&mut self.slots[old_len..])
    }
}
