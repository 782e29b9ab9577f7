//! Saving and loading a standalone table.

use embedded_io::{Read, Write};

use super::config::TRANSFER_ROWS;
use super::table::Table;
use crate::checkpoint::{
    StreamReader, TableHeader, TableTransfer, TransferBuffer, fill_counts, load_stream, pull_stored_rows, save_stream,
    split_counts,
};
use crate::memory::Buffer;
use crate::optim::Rates;
use crate::store::{ListFilter, RowStore};
use crate::table::{Activity, Content, Stats};
use crate::{Result, ensure};

impl<'m, S: RowStore<'m>> Table<'m, S> {
    /// Writes the table to `output`, in the format of a job's snapshot. Staged gradients are not saved.
    ///
    /// Fails with `Io` if `output` does, and with `NotFinite` if a row is not finite.
    pub fn save(&mut self, output: impl Write) -> Result<()> {
        self.check_no_failure()?;
        let table = &self.shard.table;
        let width = table.layout.width(Content::select_record(table.spec.lifecycle.is_enabled()));
        self.with_transfer_buffer(width, |transfer, buffer| save_stream(transfer, output, buffer))
    }

    /// Loads the rows, step count, initial values and learning rate that [`save`](Self::save) or a job's snapshot wrote
    /// to `input`. A table without an optimizer gets the saved one. Staged gradients are discarded.
    ///
    /// The table must be new or [cleared](Self::clear), so that a damaged stream cannot destroy rows; otherwise the
    /// error is `Invalid`. Another `dim`, key space or optimizer is a `Mismatch`. After an error the table is empty.
    pub fn load(&mut self, input: impl Read) -> Result<()> {
        let Stats { rows, step } = self.get_stats();
        ensure!(
            rows == 0 && step == 0,
            Invalid("load needs an empty table"),
            "load needs an empty table, got {rows} rows at step {step}: call clear"
        );
        let (header, reader) = StreamReader::open(input)?;
        header.check_target(&self.spec())?;
        self.discard_gradients();
        self.with_transfer_buffer(header.width(), |transfer, buffer| load_stream(transfer, &header, reader, buffer))
    }

    /// Calls `operation` with a buffer for at least one row of `width` floats.
    fn with_transfer_buffer(
        &mut self,
        width: usize,
        operation: impl FnOnce(&mut StandaloneTransfer<'_, 'm, S>, &mut TransferBuffer<'_>) -> Result<()>,
    ) -> Result<()> {
        // Rows become wider when an optimizer is attached.
        if self.transfer_floats.limit() < width {
            self.transfer_floats = self.memory.buffer(width)?;
        }
        self.transfer_floats.resize_for_overwrite(self.transfer_floats.limit())?;
        let mut floats = core::mem::replace(&mut self.transfer_floats, Buffer::empty());
        let buffer = &mut TransferBuffer { ids: &mut [0; TRANSFER_ROWS], floats: &mut floats };
        let result = operation(&mut StandaloneTransfer(self), buffer);
        self.transfer_floats = floats;
        result
    }
}

struct StandaloneTransfer<'a, 'm, S>(&'a mut Table<'m, S>);

/// The store's scan cursor; `None` at the end.
struct ScanCursor(Option<u64>);

impl Default for ScanCursor {
    fn default() -> Self {
        Self(Some(0))
    }
}

impl<'m, S: RowStore<'m>> StandaloneTransfer<'_, 'm, S> {
    /// Fills `ids` with the next ids that match `filter`, as far as there are any, and returns their number.
    fn list_ids(&self, filter: ListFilter, cursor: &mut ScanCursor, ids: &mut [u64]) -> Result<usize> {
        let mut id_count = 0;
        while let (true, Some(position)) = (id_count < ids.len(), cursor.0) {
            let page = self.0.shard.scan(filter, position, &mut ids[id_count..])?;
            (id_count, cursor.0) = (id_count + page.id_count, page.next_cursor);
        }
        Ok(id_count)
    }
}

impl<'m, S: RowStore<'m>> TableTransfer for StandaloneTransfer<'_, 'm, S> {
    type Cursor = ScanCursor;

    fn read_header(&mut self) -> Result<TableHeader> {
        let table = &self.0.shard.table;
        Ok(TableHeader {
            name: table.name.clone(),
            spec: self.0.spec(),
            layout: table.layout,
            timeline: self.0.shard.read_timeline(0, &mut []).timeline,
            optimizer_signature: table.compute_optimizer_signature()?,
            lifecycle: table.spec.lifecycle.is_enabled().then(|| self.0.shard.read_lifecycle_state()),
        })
    }

    fn read_learning_rates(&mut self, skip: usize, learning_rates: &mut [f32]) -> Result<()> {
        self.0.shard.read_timeline(skip as u32, learning_rates);
        Ok(())
    }

    fn read_rows(
        &mut self,
        header: &TableHeader,
        cursor: &mut ScanCursor,
        buffer: &mut TransferBuffer<'_>,
    ) -> Result<usize> {
        let max_rows = buffer.count_rows(header.width())?;
        let count = self.list_ids(ListFilter::All, cursor, &mut buffer.ids[..max_rows])?;
        let (ids, rows) = (&buffer.ids[..count], &mut buffer.floats[..count * header.width()]);
        pull_stored_rows(header, ids, rows, &mut |content, ids, rows| self.0.pull_content(content, ids, rows))?;
        // Momentum can overflow an idle row, which no step reports and which a load would reject.
        let result = header.check_rows(self.0.shard.table.level, ids, rows);
        result.map(|()| count).map_err(|cause| cause.context("a load would reject the saved rows"))
    }

    fn read_counts(&mut self, cursor: &mut ScanCursor, counts: &mut [[u64; 2]]) -> Result<usize> {
        fill_counts(counts, &mut |ids, activities| {
            let id_count = self.list_ids(ListFilter::Counted, cursor, ids)?;
            self.0
                .pull_content(Content::Activity, &ids[..id_count], &mut activities[..Activity::WIDTH * id_count])
                .map(|()| id_count)
        })
    }

    fn prepare_load(&mut self, header: &TableHeader) -> Result<()> {
        let Some(optimizer) = header.spec.optimizer else { return Ok(()) };
        let lr = if self.0.spec().optimizer.is_some() { self.0.lr } else { header.spec.lr };
        self.0.set_optimizer(optimizer, lr)?;
        let table = &self.0.shard.table;
        header.check_target_optimizer(table.compute_optimizer_signature()?, table.layout.state)
    }

    fn write_learning_rates(&mut self, header: &TableHeader, skip: usize, learning_rates: &[f32]) -> Result<()> {
        self.0.shard.restore_timeline(&Rates {
            timeline: header.timeline,
            skip: skip as u32,
            rates: learning_rates,
        })?;
        if let (0, Some(state), Some(tracker)) = (skip, header.lifecycle, self.0.shard.tracker.get_mut()) {
            tracker.restore_state(state, header.timeline.step);
        }
        Ok(())
    }

    fn write_rows(&mut self, header: &TableHeader, ids: &[u64], rows: &[f32]) -> Result<()> {
        if !header.has_activities() {
            return self.0.assign(header.assigned_content(), ids, rows);
        }
        ids.chunks(1).zip(rows.chunks(header.width())).try_for_each(|(id, row)| {
            let (record, activity) = row.split_at(row.len() - Activity::WIDTH);
            self.0.assign(header.assigned_content(), id, record)?;
            if self.0.spec().lifecycle.is_enabled() { self.0.assign(Content::Activity, id, activity) } else { Ok(()) }
        })
    }

    fn write_counts(&mut self, counts: &[[u64; 2]]) -> Result<()> {
        let counts = if self.0.spec().lifecycle.min_count > 1 { counts } else { &[] };
        split_counts(counts, &mut |ids, activities| self.0.assign(Content::Activity, ids, activities))
    }

    fn finish_load(&mut self, header: &TableHeader) -> Result<()> {
        let table = &mut self.0.shard.table;
        table.reseed(header.spec.init, header.compute_seed_for(&table.name))?;
        header.spec.optimizer.map_or(Ok(()), |_| self.0.set_lr(header.spec.lr))
    }

    fn clear(&mut self) -> Result<()> {
        self.0.clear()
    }
}
