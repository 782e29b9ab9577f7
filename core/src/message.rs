//! The requests and replies between clients and servers, as typed values that borrow their ids and rows.
//!
//! A server processes each peer's requests in order, and replies in the same order. `table` is always the server's
//! number for a table, from [`Declared`].

use core::fmt;
use core::num::NonZeroU64;

use crate::optim::OptimizerSignature;
pub use crate::optim::Rates;
pub use crate::store::ListFilter;
pub use crate::table::Stats;
use crate::table::{AgeKey, Content, LifecycleState, Population, RowsMut, TableSpec};
use crate::{ErrorRef, Result};

/// The maximum number of learning rates in one message, so that it fits in the smallest frame.
pub(crate) const MAX_RATES: usize = 48;

/// A message from a worker, reader or cache to a server.
#[derive(Clone, Copy)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum Request<'a> {
    /// Creates or joins the table `name`; without `spec`, only joins it. The reply is `Declared` or `Refused`.
    Declare { name: &'a str, spec: Option<TableSpec> },
    /// Reverses a `Declare` that failed elsewhere; with `keeps_table`, only its optimizer. The reply is `Done`.
    Retract { table: u32, keeps_table: bool },
    /// Requests the `content` of `ids`. The server remembers `ids` at `offset` in a worker's last pull of `table`.
    Pull { table: u32, content: Content, offset: u32, ids: &'a [u64] },
    /// Stages gradients for the next `Commit`.
    Push(Push<'a>),
    /// Reserves capacity for the staged pushes, and requests a grant for later steps. The reply is `Done` or `Refused`.
    /// A server in the caller's process first stages the borrowed pushes; the step then ends with `Step` or `Abort`.
    Prepare(Option<&'a dyn Pushes>),
    /// Ends this worker's step. `epoch` is the number of rejected steps that the worker has reported: a step from an
    /// earlier epoch than the server's is discarded.
    Commit { epoch: u32 },
    /// A step's `pushes` and its `Commit`, borrowed by a server in the caller's process.
    Step { pushes: &'a dyn Pushes, epoch: u32 },
    /// Ends this worker's step, and discards it. In synchronous mode this discards every worker's part of the step.
    Abort { epoch: u32, cause: ErrorRef<'a> },
    /// Enters an exclusive operation. Once all workers have, each is served until its `Exit`, in rank order, or
    /// concurrently in a save.
    Enter(ExclusiveOp),
    /// Exits the exclusive operation. The worker's next request is held until all workers have exited.
    Exit,
    /// Reserves capacity for assigning `ids`, until the next request other than `Reserve` or `Assign`. The reply is
    /// `Done` or `Refused`.
    Reserve { table: u32, ids: &'a [u64] },
    /// Overwrites the `content` of `ids` with `rows`.
    Assign { table: u32, content: Content, ids: &'a [u64], rows: &'a [f32] },
    /// Removes the rows of `ids`.
    Remove { table: u32, ids: &'a [u64] },
    /// Ends this worker's declaration of the table `name`, which is removed once no worker has it declared.
    DropTable { name: &'a str },
    /// Requests up to `max_ids` ids that match `filter` from `cursor`, which starts at 0. The reply is `Listed`.
    List { table: u32, filter: ListFilter, cursor: u64, max_ids: u32 },
    /// Sets the `mark` since which changes are listed; with `None`, only requests it. The reply is `Marked`.
    Mark { table: u32, mark: Option<NonZeroU64> },
    /// Requests a table's `Stats`.
    Describe { table: u32 },
    /// Reports the number of collectives that the worker has `entered`: while blocked in one, and before `Finish`.
    Collectives { entered: u64 },
    /// Requests the name of the server's table at index `table`. The reply is `Named`.
    Name { table: u32 },
    /// Requests a table's `Timeline`, with up to `max_rates` learning rates from index `skip`.
    Timeline { table: u32, skip: u32, max_rates: u32 },
    /// Requests up to `max_rates` learning rates of the steps since the mark, from index `skip`. The reply is `Timeline`.
    RatesSinceMark { table: u32, skip: u32, max_rates: u32 },
    /// Sets a table's timeline, or more of its learning rates. A `rates.skip` of 0 removes all rows.
    Reset { table: u32, rates: Rates<'a> },
    /// Hints that the shard is about to hold this many `rows`, so that it can size its index. The reply is `Done`.
    SizeHint { table: u32, rows: u32 },
    /// Sets a table's initializer and seed to those of `spec`. The reply is `Done`.
    Reseed { table: u32, spec: TableSpec },
    /// A `request` about a table's lifecycle.
    Lifecycle { table: u32, request: LifecycleRequest },
    /// To a cache: more `ids` that the upcoming `batch` will use.
    Announce { table: u32, batch: u32, ids: &'a [u64] },
    /// To a cache: the announced `batch` is complete.
    Retire { batch: u32 },
    /// From a table's owner to a server; or, with [`LeaseEvent::Flush`], from a worker to an owner.
    Lease { table: u32, event: LeaseEvent },
    /// Fails the job if any worker commits, or has committed, more steps than this one. It precedes `Finish`.
    LimitSteps,
    /// Leaves the job. The reply is `Done`, once all of this worker's steps are applied.
    Finish,
    /// Fails the job with this error.
    Fail(ErrorRef<'a>),
}

impl Request<'_> {
    /// Whether processing this request can let the server process another peer's held request.
    pub fn can_unblock_others(&self) -> bool {
        matches!(
            self,
            Self::Commit { .. }
                | Self::Step { .. }
                | Self::Abort { .. }
                | Self::Enter(_)
                | Self::Exit
                | Self::LimitSteps
                | Self::Finish
                | Self::Lease { .. }
                | Self::Collectives { .. }
        )
    }

    /// Whether the server sends exactly one reply to this request. A `Pull` gets one row per id instead.
    pub(crate) fn has_reply(&self) -> bool {
        match self {
            Self::Lifecycle { request, .. } => !matches!(request, LifecycleRequest::Evict { .. }),
            Self::Lease { event, .. } => !matches!(event, LeaseEvent::Advance { .. }),
            Self::Declare { .. }
            | Self::Retract { .. }
            | Self::Prepare(_)
            | Self::Reserve { .. }
            | Self::List { .. }
            | Self::Mark { .. }
            | Self::Describe { .. }
            | Self::Name { .. }
            | Self::Timeline { .. }
            | Self::RatesSinceMark { .. }
            | Self::SizeHint { .. }
            | Self::Reseed { .. }
            | Self::Finish => true,
            Self::Pull { .. }
            | Self::Push(_)
            | Self::Commit { .. }
            | Self::Step { .. }
            | Self::Abort { .. }
            | Self::Enter(_)
            | Self::Exit
            | Self::Assign { .. }
            | Self::Remove { .. }
            | Self::DropTable { .. }
            | Self::Collectives { .. }
            | Self::Reset { .. }
            | Self::Announce { .. }
            | Self::Retire { .. }
            | Self::LimitSteps
            | Self::Fail(_) => false,
        }
    }
}

/// Prints only the variant's index, because ids and rows can be large.
impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&core::mem::discriminant(self)).finish_non_exhaustive()
    }
}

/// A request about the admission, expiry and eviction of a table's rows. Readers can send only `Describe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum LifecycleRequest {
    /// Requests the shard's cutoff and counters. The reply is `Lifecycle`.
    Describe,
    /// Sets the cutoff and counters of a shard that has no rows. The reply is `Done`.
    Restore(LifecycleState),
    /// Requests the size of `population`, and its `max_keys` lowest keys from `start` on. The reply is `Oldest`.
    ListOldest { population: Population, start: AgeKey, max_keys: u32 },
    /// Makes the table's next step evict the ids of `population` that are below `cutoff` after its update.
    Evict { population: Population, cutoff: AgeKey },
}

/// An event in a cache's lease of a table. The reply to all but `Advance` is `Stats`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaseEvent {
    /// The sender becomes one of the table's owners.
    Acquire,
    /// The owner has applied the next step.
    Advance {
        /// That step's learning rate.
        lr: f32,
    },
    /// From an owner: all modified rows are written back. To an owner: write them back.
    Flush,
    /// All modified rows are written back, and the sender's lease ends.
    Release,
}

/// Summed gradients of distinct ids: all or part of one step's gradients for one table.
#[derive(Clone, Copy)]
pub struct Push<'a> {
    /// The server's number for the table.
    pub table: u32,
    /// The worker's learning rate for the table.
    pub lr: f32,
    /// The ids, or `None` for the next ids of the table's last pull.
    pub ids: Option<&'a [u64]>,
    /// One row for each id.
    pub gradients: &'a [f32],
}

impl fmt::Debug for Push<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Push").field("table", &self.table).field("lr", &self.lr).finish_non_exhaustive()
    }
}

/// The pushes of one step, one for each table.
pub trait Pushes {
    /// Returns the push at `index`, or `None` past the last.
    fn get(&self, index: usize) -> Option<Push<'_>>;
}

/// An operation that all workers enter together, and in which the servers serve one worker at a time. The discriminants
/// are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum ExclusiveOp {
    /// Assigning rows.
    Assign = 0,
    /// Saving tables.
    Save = 1,
    /// Loading tables.
    Load = 2,
    /// Starting or stopping a cache.
    Cache = 3,
    /// Removing rows.
    Remove = 4,
    /// Dropping a table.
    DropTable = 5,
}

impl ExclusiveOp {
    /// All variants, indexed by discriminant.
    pub(crate) const ALL: &[Self] = &[Self::Assign, Self::Save, Self::Load, Self::Cache, Self::Remove, Self::DropTable];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Assign => "assign",
            Self::Save => "save",
            Self::Load => "load",
            Self::Cache => "cache",
            Self::Remove => "remove",
            Self::DropTable => "drop_table",
        }
    }
}

/// A message from a server to a worker, reader or cache.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum Reply<'a> {
    /// The declaration succeeded.
    Declared(Declared),
    /// The next `rows` of a pull, each of `width` floats.
    Rows { width: u32, rows: &'a [f32] },
    /// The `ids` of written rows, and the cursor of the remaining ones, if any.
    Listed { ids: &'a [u64], next_cursor: Option<u64> },
    /// The shard's mark, or `None` if it cannot list every change since the last one.
    Marked(Option<NonZeroU64>),
    /// The shard's row count and step count.
    Stats(Stats),
    /// The shard's cutoff and counters.
    Lifecycle(LifecycleState),
    /// The `id_count` of a population in the shard, and the requested `keys`, sorted.
    Oldest { id_count: u64, keys: &'a [AgeKey] },
    /// A table's name, or `None` past the server's last table.
    Named(Option<&'a str>),
    /// The shard's timeline.
    Timeline(Rates<'a>),
    /// The request is complete.
    Done,
    /// The request failed, and the job continues.
    Refused(ErrorRef<'a>),
    /// Replaces the next `row_count` rows of a pull, which failed with `error`. The job continues.
    RowsRefused { row_count: u32, error: ErrorRef<'a> },
    /// Unsolicited: a held request waits for the worker `rank`, which has `entered` this many collectives.
    BlockedByCollective { rank: u32, entered: u64 },
    /// Precedes another reply: until the worker has ended `step_count` steps, the server has capacity for each step
    /// whose pushes are within the sizes that its last `Prepare` established.
    Granted { step_count: u64 },
    /// Precedes another reply: a synchronous step was aborted because of `cause`, which began this `epoch`.
    StepRejected { epoch: u32, cause: ErrorRef<'a> },
    /// Unsolicited, to a cache: its write-backs have exceeded the server's memory budget.
    OverBudget(ErrorRef<'a>),
    /// Unsolicited: the job has failed with this error.
    Failed(ErrorRef<'a>),
}

/// A server's description of a table, and the server's limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Declared {
    /// The server's number for the table.
    pub table: u32,
    /// The table's settings, with a learning rate of 0.
    pub spec: TableSpec,
    /// The floats of optimizer state in a row.
    pub state_len: u32,
    /// The signature of the table's optimizer, if that is a custom one.
    pub optimizer_signature: Option<OptimizerSignature>,
    /// The maximum ids of one table in a request, a remembered pull or a step.
    pub max_ids: u32,
    /// The maximum bytes of ids and gradients in a step.
    pub quota: u64,
}

/// The destination of a server's replies: a link, or the caller's array.
pub trait Responder {
    /// The maximum bytes of ids or rows in one reply.
    fn max_payload(&self) -> usize;

    /// Delivers `reply`. Returns `false` if the destination is full.
    fn send_reply(&mut self, reply: &Reply<'_>) -> Result<bool>;

    /// Whether [`send_rows`](Self::send_rows) may accept `row_count` rows of `width` floats now. If not, the server
    /// skips their lookup.
    fn has_capacity_for_rows(&mut self, _row_count: usize, _width: usize) -> Result<bool> {
        Ok(true)
    }

    /// Delivers a `Rows` reply of `row_count` rows of `width` floats, which `fill` writes in place. Returns `false` if
    /// the destination is full.
    fn send_rows(&mut self, row_count: usize, width: usize, fill: &mut dyn FnMut(RowsMut<'_>)) -> Result<bool>;
}

/// The bytes that one staged id with `dim` gradients counts toward a quota.
pub(crate) const fn compute_staged_bytes(dim: usize) -> u64 {
    8 + 4 * dim as u64
}

/// The ids per step that a grant covers for one table, after a `Prepare` with `id_count` ids. Worker and server both
/// compute it. It decays from `previous`, so that alternating batch sizes do not need a `Prepare` each time.
pub(crate) fn compute_granted_ids(previous: usize, id_count: usize) -> usize {
    (id_count + id_count / 4 + 16).max(previous / 2)
}
