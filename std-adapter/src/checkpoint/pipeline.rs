//! Blocks of rows that circulate between two threads, so that disk I/O overlaps table access.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope, ScopedJoinHandle};

use embersync_core::checkpoint::TransferBuffer;

use super::allocation::{allocate_zeroed, check_available_memory};
use crate::threads::make_spawn_error;
use crate::{Error, Result, error};

const BLOCK_COUNT: usize = 4;
/// Small enough to stay in the CPU cache while it passes between the threads.
const BLOCK_BYTES: usize = 1 << 20;

/// A buffer of rows, of which the first `row_count` are valid.
pub(crate) struct Block {
    ids: Vec<u64>,
    floats: Vec<f32>,
    pub(crate) row_count: usize,
    /// The index of the part that the rows were read from.
    pub(super) part_index: usize,
}

impl Block {
    /// Allocates a block for a table of `table_rows` rows of `width` floats.
    pub(crate) fn new(table_rows: u64, width: usize) -> Result<Self> {
        let capacity = table_rows.clamp(1, BLOCK_BYTES.div_ceil(8 + 4 * width) as u64) as usize;
        Ok(Self {
            ids: allocate_zeroed(capacity)?,
            floats: allocate_zeroed(capacity * width)?,
            row_count: 0,
            part_index: 0,
        })
    }

    /// The maximum number of rows.
    pub(crate) fn capacity(&self) -> usize {
        self.ids.len()
    }

    /// The number of floats in a row.
    pub(super) fn width(&self) -> usize {
        self.floats.len() / self.ids.len()
    }

    pub(crate) fn as_transfer_buffer(&mut self) -> TransferBuffer<'_> {
        TransferBuffer { ids: &mut self.ids, floats: &mut self.floats }
    }

    /// The ids and floats of the valid rows.
    pub(crate) fn rows_mut(&mut self) -> (&mut [u64], &mut [f32]) {
        let float_count = self.row_count * self.width();
        (&mut self.ids[..self.row_count], &mut self.floats[..float_count])
    }
}

/// One thread's endpoint of the pipeline.
pub(crate) struct BlockChannel {
    receiver: Receiver<Block>,
    sender: Sender<Block>,
}

impl BlockChannel {
    /// Returns the producer's and the consumer's endpoints, for a table of `table_rows` rows of `width` floats.
    pub(crate) fn new_pair(table_rows: u64, width: usize) -> Result<(Self, Self)> {
        let ((empty_sender, empty_receiver), (full_sender, full_receiver)) = (channel(), channel());
        let consumer = Self { receiver: full_receiver, sender: empty_sender };
        for _ in 0..BLOCK_COUNT {
            consumer.send_block(Block::new(table_rows, width)?);
        }
        Ok((Self { receiver: empty_receiver, sender: full_sender }, consumer))
    }

    /// Waits for the next block. Returns `None` once the other endpoint is dropped.
    pub(crate) fn receive_block(&self) -> Option<Block> {
        self.receiver.recv().ok()
    }

    /// Sends `block`. If the other endpoint was dropped, its thread's result reports the cause.
    pub(crate) fn send_block(&self, block: Block) {
        drop(self.sender.send(block));
    }
}

/// A scoped thread that does the disk I/O of a save or a load.
pub(crate) struct IoThread<'scope, T>(ScopedJoinHandle<'scope, Result<T>>);

impl<'scope, T: Send + 'scope> IoThread<'scope, T> {
    pub(crate) fn spawn(
        scope: &'scope Scope<'scope, '_>,
        task: impl FnOnce() -> Result<T> + Send + 'scope,
    ) -> Result<Self> {
        // The standard library aborts if a new thread cannot allocate while it starts.
        check_available_memory(0)?;
        let thread = thread::Builder::new().name("embersync-disk".into()).spawn_scoped(scope, task);
        thread.map(Self).map_err(make_spawn_error)
    }

    pub(crate) fn join(self) -> Result<T> {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// The error of a thread whose counterpart has exited. The counterpart's error is the one to report.
pub(crate) fn make_closed_error() -> Error {
    error!(Closed, "the checkpoint I/O pipeline was closed")
}
