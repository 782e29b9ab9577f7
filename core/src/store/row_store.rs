//! The interface between a table and the storage of its rows.

use core::ops::Range;
use core::task::Poll;

use crate::memory::Memory;
use crate::optim::Update;
use crate::table::{Content, RowsMut, TableContext};
use crate::{Result, error};

/// The slot of an id that has no row in a store.
pub const ABSENT: u32 = crate::probe::NO_INDEX;

/// The bit that marks a [`RowStore::scan`] cursor from which rows may be repeated if rows are inserted first.
pub const UNSTABLE_CURSOR: u64 = 1 << 63;

/// The number of ids that are resolved at a time where the slots are on the stack.
pub(crate) const ID_BLOCK_LEN: usize = if cfg!(target_pointer_width = "64") { 512 } else { 16 };

/// Why rows must stay resident. Each value names one set of pinned ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum PinReason {
    /// A pull or assignment of the worker `rank`, until it is served.
    Call { rank: usize },
    /// The step that all workers have committed, until it is applied.
    Step,
    /// Rows whose slots were sent to the worker `rank`, until it steps or retires a batch.
    Slots { rank: usize },
    /// The `batch` that the worker `rank` announced, until it is retired. This is a prefetch hint.
    Batch { rank: usize, batch: u32 },
    /// A batch that the worker `rank` retired, until that worker's step is applied.
    Retired { rank: usize },
}

/// The rows that [`RowStore::scan`] lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScanFilter {
    /// Every row.
    All,
    /// The rows that were inserted, updated or assigned since the last [`RowStore::clear_dirty`], or every row if it
    /// was never called.
    Dirty,
}

/// The result of one [`RowStore::scan`] call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanPage {
    /// The number of ids that were written to the output.
    pub id_count: usize,
    /// The cursor of the next page; `None` after the last.
    pub next_cursor: Option<u64>,
}

/// The storage of one shard of a table.
///
/// The table owns the semantics (initial values, step count, optimizer history) and passes them to each call as a
/// [`TableContext`]. The store owns the layout and executes the kernels. Every method takes a batch and none exposes a
/// reference to a stored row, so the rows can be in memory that the host cannot address.
///
/// A row's *slot* is a number below [`TableContext::max_rows`] that the store chooses. It stays valid until the row is
/// removed, or, in a store that pins rows, until the store next moves unpinned rows.
///
/// A store that holds only part of its table, such as a cache, also implements [`pin`](Self::pin),
/// [`poll_pinned`](Self::poll_pinned) and [`unpin`](Self::unpin). It may return a slot for an id that was never
/// written, and may reject [`remove`](Self::remove), [`scan`](Self::scan) and [`clear_dirty`](Self::clear_dirty).
///
/// `memory` is the table's memory, from which a store may allocate. The table validates all lengths, and the ids of
/// [`update`](Self::update) are distinct. [`conformance`](super::conformance) tests the rest of this contract.
pub trait RowStore<'m> {
    /// Adapts the store to `table.layout()`, and applies [`TableContext::reset_state`] to every row. The table calls
    /// it once after creating the store, and whenever it attaches or detaches an optimizer. An error changes nothing.
    fn configure(&mut self, table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<()>;

    /// The number of written rows in the store.
    fn row_count(&self) -> usize;

    /// An exclusive upper bound of the slots in use. It determines the length of the optimizer's history.
    fn slot_count(&self) -> usize;

    /// Ensures that `additional` more rows can be inserted into a hashed table, and inserts none. Fails with `Full` if
    /// they exceed `table.max_rows()` or the available memory.
    fn reserve(&mut self, table: &TableContext<'_>, additional: usize, memory: &mut Memory<'m>) -> Result<()>;

    /// The number of bytes of the table's memory that `additional` more rows would need.
    fn estimate_growth_bytes(&self, _additional: usize) -> usize {
        0
    }

    /// Hints that the store is about to hold `row_count` rows, so that it can size its index once.
    fn presize_index(&mut self, _row_count: usize) {}

    /// Sets `slots` to the slot of each of `ids`, or to [`ABSENT`]. On entry, `slots` may hold an earlier result, which
    /// the store can use as a hint. Returns `Pending`, and leaves `slots` unspecified, if a row is not resident. Fails
    /// with `OutOfRange` if the table is ranged and an id is not in this shard.
    fn resolve(&self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>>;

    /// Adds `ids` to the set of `reason`, and starts making their rows resident.
    fn pin(&mut self, _reason: PinReason, _ids: &[u64]) -> Result<()> {
        Ok(())
    }

    /// Returns `Pending` while a row in the set of `reason` is not resident. If the set can never be resident, it
    /// releases the set and returns an error.
    fn poll_pinned(&mut self, _table: &TableContext<'_>, _reason: PinReason) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Releases the set of `reason`, if there is one.
    fn unpin(&mut self, _reason: PinReason) {}

    /// Replaces each [`ABSENT`] in `slots` with the slot of its id in `ids`, inserting a row as
    /// [`TableContext::initialize_row`] defines if there is none. Ids may repeat. After a `Full` error, only some of
    /// the rows are inserted.
    fn insert(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &mut [u32],
        memory: &mut Memory<'m>,
    ) -> Result<()>;

    /// Removes the rows of `ids`, ignoring ids that have none. They then read as never written, and later insertions
    /// reuse their slots.
    fn remove(&mut self, table: &TableContext<'_>, ids: &[u64]) -> Result<()>;

    /// Removes all rows.
    fn clear(&mut self) -> Result<()>;

    /// Writes the `content` of the rows with `ids` and `slots` to `output`, as [`TableContext::read_row`] defines. It
    /// must not change what any later call returns.
    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        output: RowsMut<'_>,
    ) -> Result<()>;

    /// Applies `update` with one row of `gradients` to each of `slots`, as [`TableContext::update_row`] defines.
    /// `table` is still at the previous step. Returns the index in `slots` of the first row that is no longer finite.
    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>>;

    /// Overwrites the `content` of the resident rows of `ids` with `rows`, in order, as [`TableContext::assign_row`]
    /// defines, inserting the rows that are absent. After an error, only a prefix of the rows is assigned.
    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        memory: &mut Memory<'m>,
    ) -> Result<()>;

    /// Applies [`TableContext::finalize_drift`] to the rows in the range `slots`, which may include unused slots. The
    /// table sweeps over all slots in order and then discards old history, so a store that moves a row to another slot
    /// must finalize it. This makes no row dirty.
    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()>;

    /// Writes the ids of the next rows that match `filter` to the start of `ids`. The first `cursor` is 0.
    ///
    /// Every row that exists throughout a scan is listed, even if rows are inserted or removed between calls. It is
    /// listed once, unless rows were inserted while the cursor had the bit [`UNSTABLE_CURSOR`].
    fn scan(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage>;

    /// Marks every row as clean. A store need not track changes before the first call.
    fn clear_dirty(&mut self, memory: &mut Memory<'m>) -> Result<()>;
}

/// [`RowStore::resolve`], for rows that must be resident.
#[inline]
pub(super) fn resolve_resident<'m>(
    store: &(impl RowStore<'m> + ?Sized),
    table: &TableContext<'_>,
    ids: &[u64],
    slots: &mut [u32],
) -> Result<()> {
    let Poll::Ready(result) = store.resolve(table, ids, slots) else {
        return Err(error!(Invalid("a row is not resident"), "a row of table {} is not resident", table.name));
    };
    result
}
