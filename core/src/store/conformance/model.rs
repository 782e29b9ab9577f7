//! The reference against which a store is compared: one array element for each id that a case uses.

use crate::Result;
use crate::memory::{Buffer, Memory};
use crate::table::{Content, Row, RowMut, TableContext};

/// The maximum `dim` of a case. A row's state has at most twice as many floats.
pub const MAX_DIM: usize = 19;
/// The `max_rows` of every case.
pub const MAX_ROWS: usize = 48;
/// The maximum number of ids in a batch, and so the number of rows that a store must be able to keep resident.
pub const MAX_BATCH_LEN: usize = 8;
/// The maximum width of any content.
pub(super) const MAX_WIDTH: usize = 3 * MAX_DIM + 5;

#[derive(Clone)]
pub(super) struct ModelRow {
    pub(super) id: u64,
    pub(super) is_written: bool,
    pub(super) is_dirty: bool,
    weights: [f32; MAX_DIM],
    state: [f32; 2 * MAX_DIM],
    stamp: [u64; 2],
}

impl ModelRow {
    /// An unwritten row for each of [`MAX_ROWS`] ids of the shard of `table`.
    pub(super) fn create_all<'m>(table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<Buffer<'m, Self>> {
        let row = Self { id: 0, is_written: false, is_dirty: false, weights: [0.0; _], state: [0.0; _], stamp: [0; 2] };
        let mut rows = memory.filled(MAX_ROWS, row)?;
        for (row, index) in rows.iter_mut().zip(0..) {
            row.id = match table.spec.keys.rows() {
                Some(_) => table.partition().compute_id(table.shard_index(), index),
                // These include 0, `u64::MAX`, and ids that differ only in their high half.
                None => [index / 3, u64::MAX - index / 3, (index / 3 + 1) << 32][index as usize % 3],
            };
        }
        Ok(rows)
    }

    pub(super) fn as_row_mut(&mut self, table: &TableContext<'_>) -> RowMut<'_> {
        let layout = table.layout;
        RowMut {
            weights: &mut self.weights[..layout.dim],
            state: &mut self.state[..layout.state],
            stamp: &mut self.stamp[..layout.stamp],
        }
    }

    /// Marks the row as written and dirty, initialising it if it is new.
    pub(super) fn begin_write(&mut self, table: &TableContext<'_>) -> RowMut<'_> {
        if !self.is_written {
            table.initialize_row(self.id, self.as_row_mut(table));
        }
        (self.is_written, self.is_dirty) = (true, true);
        self.as_row_mut(table)
    }

    pub(super) fn read_content(&self, table: &TableContext<'_>, content: Content, output: &mut [f32]) {
        let layout = table.layout;
        let row = Row {
            weights: &self.weights[..layout.dim],
            state: &self.state[..layout.state],
            stamp: &self.stamp[..layout.stamp],
        };
        table.read_row(content, self.id, self.is_written.then_some(row), output);
    }
}
