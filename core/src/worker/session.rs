//! A worker's state for each server.

use core::fmt;
use core::num::NonZeroU64;

use super::client::Client;
use super::grouping::Grouping;
use super::port::Port;
use crate::config::Limits;
use crate::dedup::{GradientSums, IdMap};
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::message::Request;
use crate::optim::Timeline;
use crate::table::{LifecycleState, Partition, Stats};
use crate::{Error, Name, Result};

/// A worker's state for one server.
pub struct Session<'m> {
    pub(super) server: usize,
    /// The id of the worker that it belongs to, and whether `visit_each_session` has reached it.
    pub(super) worker_id: usize,
    pub(super) is_visited: bool,
    pub(super) client: Client,
    /// Indexed by table.
    pub(super) outboxes: Buffer<'m, Outbox<'m>>,
    pub(super) staged_bytes: u64,
    /// The server has granted capacity until the worker's `step_count` reaches this.
    pub(super) granted_until: u64,
    /// Whether the server has the current step's pushes, from a `Prepare`.
    pub(super) is_prepared: bool,
    /// The epoch and cause in the latest `StepRejected` reply.
    pub(super) step_rejection: Option<(u32, Error)>,
    /// The rank and collective count in the latest `BlockedByCollective` reply.
    pub(super) blocking_collective: (u32, u64),
    pub(super) progress: Progress,
    // Scratch space for the current call.
    pub(super) id_map: IdMap<'m>,
    /// The index in `staged` of each pushed id, or the bits of the learning rates in a `Timeline` reply.
    pub(super) staged_indices: Buffer<'m, u32>,
    pub(super) ids: Buffer<'m, u64>,
    pub(super) table_name: Option<Name>,
}

impl<'m> Session<'m> {
    pub(super) fn new(server: usize, limits: &Limits, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            server,
            worker_id: 0,
            is_visited: false,
            client: Client::new(),
            outboxes: memory.buffer(limits.tables)?,
            staged_bytes: 0,
            granted_until: 0,
            is_prepared: false,
            step_rejection: None,
            blocking_collective: (0, 0),
            progress: Progress::default(),
            id_map: IdMap::new(limits.ids, memory)?,
            staged_indices: memory.buffer(limits.ids)?,
            ids: memory.buffer(limits.ids)?,
            table_name: None,
        })
    }

    pub(super) const fn storage_bytes(&Limits { tables, ids, .. }: &Limits) -> usize {
        sum_sizes([
            bytes_for::<Outbox<'_>>(tables),
            IdMap::storage_bytes(ids),
            bytes_for::<u32>(ids),
            bytes_for::<u64>(ids),
        ])
    }

    /// Whether the current call is still waiting for this server.
    pub fn is_pending(&self) -> bool {
        !self.progress.is_done
    }

    /// Sends the `ids` that `partition` maps to this server, in the requests that `build_request` creates from chunks
    /// of them. Returns `true` once all are sent. `self.ids` must be empty at the start of the round.
    pub(super) fn send_ids(
        &mut self,
        port: &mut dyn Port,
        partition: Partition,
        ids: &[u64],
        build_request: impl Fn(&[u64]) -> Request<'_>,
    ) -> Result<bool> {
        // Bounds the scratch buffer for a server in this process, which has no frame limit.
        const MAX_CHUNK_IDS: usize = 1 << 16;
        let max_ids = port.max_payload().map_or(MAX_CHUNK_IDS, |bytes| bytes / 8).min(self.ids.limit());
        loop {
            while let (true, Some(&id)) = (self.ids.len() < max_ids, ids.get(self.progress.sent.row)) {
                if partition.find_server(id) == self.server {
                    self.ids.push(id)?;
                }
                self.progress.sent.row += 1;
            }
            if self.ids.is_empty() || !self.client.send(port, &build_request(&self.ids))? {
                return Ok(self.ids.is_empty());
            }
            self.ids.clear();
        }
    }
}

impl fmt::Debug for Session<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("server", &self.server).finish_non_exhaustive()
    }
}

/// A worker's buffers for one table on one server.
pub(super) struct Outbox<'m> {
    /// The server's number for the table.
    pub(super) table: u32,
    pub(super) grouping: Grouping<'m>,
    pub(super) staged: GradientSums<'m>,
    /// Whether the pull that the server remembers has the ids of `grouping`.
    pub(super) is_grouping_remembered: bool,
    /// Whether it has the ids of `staged`, so that a push can omit them.
    pub(super) is_staged_remembered: bool,
    /// The ids per step that the server's grant covers.
    pub(super) granted_ids: usize,
    /// The distinct rows of a pooled pull, or a chunk of an assignment.
    pub(super) rows: Buffer<'m, f32>,
}

impl<'m> Outbox<'m> {
    pub(super) fn new(max_ids: usize, dim: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            table: 0,
            grouping: Grouping::new(max_ids, memory)?,
            staged: GradientSums::new(max_ids, dim, memory)?,
            is_grouping_remembered: false,
            is_staged_remembered: false,
            granted_ids: 0,
            rows: memory.buffer(Self::compute_max_floats(max_ids, dim))?,
        })
    }

    pub(super) const fn storage_bytes(max_ids: usize, dim: usize) -> usize {
        let row_bytes = bytes_for::<f32>(Self::compute_max_floats(max_ids, dim));
        sum_sizes([Grouping::storage_bytes(max_ids), GradientSums::storage_bytes(max_ids, dim), row_bytes])
    }

    /// The capacity of `rows`, which holds at least one record of any built-in optimizer.
    const fn compute_max_floats(max_ids: usize, dim: usize) -> usize {
        let (row_floats, record_floats) = (max_ids.saturating_mul(dim), sum_sizes([dim, dim, dim, 4]));
        if row_floats > record_floats { row_floats } else { record_floats }
    }

    /// Records that a request replaces the pull that the server remembers.
    pub(super) fn invalidate_remembered_pull(&mut self) {
        (self.is_grouping_remembered, self.is_staged_remembered) = (false, false);
    }
}

/// The state of the current round of a call, for one server.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) has_started: bool,
    pub(super) has_sent_all: bool,
    pub(super) is_done: bool,
    /// Whether the round cannot complete until the server has processed all earlier requests.
    pub(super) needs_server: bool,
    pub(super) sent: Cursor,
    pub(super) received: Cursor,
    /// An error that fails the job.
    pub(super) failure: Option<Error>,
    pub(super) response: Response,
}

/// A position in a round: the index of a table or request, and a row index within it.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub(super) item: usize,
    pub(super) row: usize,
}

impl Cursor {
    pub(super) fn advance_item(&mut self) {
        *self = Self { item: self.item + 1, row: 0 };
    }
}

/// The last reply that carried a result.
#[derive(Clone, Copy, Default)]
pub(super) enum Response {
    #[default]
    None,
    Stats(Stats),
    Marked(Option<NonZeroU64>),
    Lifecycle(LifecycleState),
    /// The keys are in the session's `ids`.
    Oldest {
        id_count: u64,
    },
    /// The learning rates are in the session's `staged_indices`.
    Timeline(Timeline),
    /// The name is in the session's `table_name`.
    Named,
    /// The ids are in the session's `ids`.
    Listed {
        next_cursor: Option<u64>,
    },
}
