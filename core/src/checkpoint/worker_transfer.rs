//! Saving and loading a job's table through a worker.

use core::fmt;

use embedded_io::{Read, Write};

use super::activities::{fill_counts, pull_stored_rows, split_counts};
use super::header::TableHeader;
use super::stream::{StreamReader, TransferBuffer};
use super::table_transfer::{TableTransfer, load_stream, save_stream};
use crate::config::Mode;
use crate::optim::Timeline;
use crate::store::ListFilter;
use crate::table::{Activity, Content, RowLayout, TableSpec, check_shape};
use crate::worker::{Call, ListCursor, Ports, Pull, TableId, Worker};
use crate::{Name, Result, ensure};

/// Runs a worker's calls to completion.
pub trait Runner {
    /// Returns the result of `call`, or the error with which the worker rejected it.
    fn run<T>(&mut self, call: Result<impl Call<Output = T>>) -> Result<T>;
}

/// A [`Runner`] that passes its ports and its idle function to [`Call::wait`].
pub struct Blocking<'a, P, F>(pub &'a mut P, pub F);

impl<P: Ports, F: FnMut(&mut P) -> Result<()>> Runner for Blocking<'_, P, F> {
    fn run<T>(&mut self, call: Result<impl Call<Output = T>>) -> Result<T> {
        call?.wait(self.0, &mut self.1)
    }
}

impl<P, F> fmt::Debug for Blocking<'_, P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Blocking").finish_non_exhaustive()
    }
}

/// Access to one whole table of a worker.
///
/// [`save`](Self::save) and [`load`](Self::load) use the stream format, and other formats use [`TableTransfer`]. In a
/// job of several workers, a load must be inside an [exclusive operation](Worker::enter_exclusive_op), and the other
/// workers get the new settings when they [`open`](Worker::open) the table again.
pub struct Transfer<'a, 'm, R> {
    /// The worker that declared the table.
    pub worker: &'a mut Worker<'m>,
    /// The runner of the worker's calls.
    pub runner: &'a mut R,
    /// The table.
    pub table: TableId,
}

impl<R: Runner> Transfer<'_, '_, R> {
    /// Writes the table to `output`, through `buffer`.
    ///
    /// The copy is exact for a job's only worker and for a worker of a synchronous job. Otherwise each row is
    /// consistent, but rows can be from different steps unless this is inside an exclusive operation.
    pub fn save(&mut self, output: impl Write, buffer: &mut TransferBuffer<'_>) -> Result<()> {
        save_stream(self, output, buffer)
    }

    /// Replaces the table with the one in `input`, through `buffer`.
    ///
    /// A stream of an incompatible table changes nothing. A damaged stream leaves the table empty, so
    /// [verify](StreamReader::verify) it first if the table has rows to keep.
    pub fn load(&mut self, input: impl Read, buffer: &mut TransferBuffer<'_>) -> Result<()> {
        let (header, reader) = StreamReader::open(input)?;
        load_stream(self, &header, reader, buffer)
    }
}

impl<R: Runner> Transfer<'_, '_, R> {
    /// Fills `rows` with the rows of `ids` in the layout of `header`, which is the table's own.
    pub fn pull_stored_rows(&mut self, header: &TableHeader, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        check_shape(&header.name, rows.len(), ids.len(), header.width())?;
        pull_stored_rows(header, ids, rows, &mut |content, ids, rows| self.pull_content(content, ids, rows))
    }

    /// Fills `ids` from `cursor`, as far as there are any and one pull can read them, and returns their number.
    fn list_ids(&mut self, cursor: &mut ListCursor, ids: &mut [u64]) -> Result<usize> {
        let (max_ids, mut id_count) = (ids.len().min(self.worker.config().limits.ids), 0);
        while id_count < max_ids && !cursor.is_at_end() {
            id_count += self.runner.run(self.worker.list_ids(self.table, cursor, &mut ids[id_count..max_ids]))?;
        }
        Ok(id_count)
    }

    fn pull_content(&mut self, content: Content, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.runner.run(self.worker.pull(&mut [Pull::new(self.table, ids, rows).content(content)]))
    }

    fn has_lifecycle(&self) -> Result<bool> {
        Ok(self.worker.spec(self.table)?.lifecycle.is_enabled())
    }
}

impl<R: Runner> TableTransfer for Transfer<'_, '_, R> {
    type Cursor = ListCursor;

    fn read_header(&mut self) -> Result<TableHeader> {
        let (timeline, _) = self.runner.run(self.worker.get_timeline(self.table, 0, &mut []))?;
        let (config, layout) = (self.worker.config(), self.worker.layout(self.table)?);
        // If commits are applied on arrival, each server has its own order of learning rates, and for a reader they
        // change during the save. No single history is valid for all records then, so rows are stored up to date.
        let has_single_history = config.rank.is_some() && (config.workers == 1 || config.mode == Mode::Synchronous);
        let (layout, timeline) = match has_single_history {
            true => (layout, timeline),
            false => (RowLayout { stamp: 0, ..layout }, Timeline { rates: 0, ..timeline }),
        };
        let lifecycle = match self.has_lifecycle()? {
            true => Some(self.runner.run(self.worker.get_lifecycle_state(self.table))?),
            false => None,
        };
        Ok(TableHeader {
            lifecycle,
            name: Name::new(self.worker.name(self.table)?)?,
            spec: *self.worker.spec(self.table)?,
            layout,
            timeline,
            optimizer_signature: self.worker.optimizer_signature(self.table)?,
        })
    }

    fn read_learning_rates(&mut self, skip: usize, learning_rates: &mut [f32]) -> Result<()> {
        let mut filled_len = 0;
        while filled_len < learning_rates.len() {
            let (start, buffer) = (skip + filled_len, &mut learning_rates[filled_len..]);
            let (_, count) = self.runner.run(self.worker.get_timeline(self.table, start, buffer))?;
            ensure!(
                count > 0,
                Invalid("a learning rate is missing"),
                "the table has no learning rate at index {start}"
            );
            filled_len += count;
        }
        Ok(())
    }

    fn read_rows(
        &mut self,
        header: &TableHeader,
        cursor: &mut ListCursor,
        buffer: &mut TransferBuffer<'_>,
    ) -> Result<usize> {
        let max_rows = buffer.count_rows(header.width())?;
        let row_count = self.list_ids(cursor, &mut buffer.ids[..max_rows])?;
        let (ids, rows) = (&buffer.ids[..row_count], &mut buffer.floats[..row_count * header.width()]);
        self.pull_stored_rows(header, ids, rows).map(|()| row_count)
    }

    fn read_counts(&mut self, cursor: &mut ListCursor, counts: &mut [[u64; 2]]) -> Result<usize> {
        cursor.filter = ListFilter::Counted;
        fill_counts(counts, &mut |ids, activities| {
            let id_count = self.list_ids(cursor, ids)?;
            self.pull_content(Content::Activity, &ids[..id_count], &mut activities[..Activity::WIDTH * id_count])
                .map(|()| id_count)
        })
    }

    fn prepare_load(&mut self, header: &TableHeader) -> Result<()> {
        let (name, spec) = (Name::new(self.worker.name(self.table)?)?, *self.worker.spec(self.table)?);
        header.check_target(&spec)?;
        let Some(optimizer) = header.spec.optimizer else { return Ok(()) };
        self.runner.run(self.worker.declare(&name, &spec.optimizer(optimizer, header.spec.lr)))?;
        header
            .check_target_optimizer(self.worker.optimizer_signature(self.table)?, self.worker.layout(self.table)?.state)
    }

    fn write_learning_rates(&mut self, header: &TableHeader, skip: usize, learning_rates: &[f32]) -> Result<()> {
        self.runner.run(self.worker.reset_table(self.table, header.timeline, skip, learning_rates))?;
        match header.lifecycle {
            Some(state) if skip == 0 && self.has_lifecycle()? => {
                self.runner.run(self.worker.restore_lifecycle_state(self.table, state))
            }
            _ => Ok(()),
        }
    }

    fn write_rows(&mut self, header: &TableHeader, ids: &[u64], rows: &[f32]) -> Result<()> {
        // A server would fail the job on an invalid stamp.
        header.check_stamps(rows)?;
        let stride = header.has_activities().then(|| header.width());
        self.runner.run(self.worker.assign_columns(self.table, header.assigned_content(), ids, rows, stride))?;
        if stride.is_some() && self.has_lifecycle()? {
            self.runner.run(self.worker.assign_columns(self.table, Content::Activity, ids, rows, stride))?;
        }
        Ok(())
    }

    fn write_counts(&mut self, counts: &[[u64; 2]]) -> Result<()> {
        let counts = if self.worker.spec(self.table)?.lifecycle.min_count > 1 { counts } else { &[] };
        split_counts(counts, &mut |ids, activities| {
            self.runner.run(self.worker.assign(self.table, Content::Activity, ids, activities))
        })
    }

    fn finish_load(&mut self, header: &TableHeader) -> Result<()> {
        let TableSpec { init, optimizer, lr, .. } = header.spec;
        let seed = header.compute_seed_for(self.worker.name(self.table)?);
        self.runner.run(self.worker.reseed_table(self.table, init, seed))?;
        optimizer.map_or(Ok(()), |_| self.worker.set_lr(self.table, lr))
    }

    fn clear(&mut self) -> Result<()> {
        self.runner.run(self.worker.reset_table(self.table, Timeline::default(), 0, &[]))
    }
}

impl<R> fmt::Debug for Transfer<'_, '_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("table", &self.table).finish_non_exhaustive()
    }
}
