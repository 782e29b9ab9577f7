//! Reads one worker's rows of a dataset subset in batches.

use embersync::Result;

use super::dataset::{Block, Dataset};
use super::random::Random;
use super::rows::Rows;
use super::split::Subset;

/// The target number of ids in a shuffle window, chosen to fit the last-level CPU cache.
const WINDOW_IDS: usize = 1 << 19;
/// The minimum number of blocks in a window, which is sufficient to mix the rows of a sorted file.
const MIN_WINDOW_BLOCKS: usize = 32;

/// Parses one window of blocks at a time, and copies its rows into batches.
pub(crate) struct BatchReader<'a> {
    dataset: &'a Dataset,
    subset: Subset,
    blocks: Vec<Block>,
    /// Shuffles each window. `None` preserves the file order.
    random: Option<Random>,
    rows_per_batch: usize,
    step_count: u64,
    blocks_per_window: usize,
    next_window: usize,
    window: Rows,
    /// A stack of the indexes of the unread rows in `window`.
    pending_rows: Vec<u32>,
}

impl<'a> BatchReader<'a> {
    /// Creates a reader of all rows of `subset`, in file order.
    pub(crate) fn sequential(dataset: &'a Dataset, subset: Subset, rows_per_batch: usize) -> Self {
        Self {
            dataset,
            subset,
            blocks: dataset.iter_blocks().collect(),
            random: None,
            rows_per_batch,
            step_count: dataset.count_rows_in(subset).div_ceil(rows_per_batch as u64),
            blocks_per_window: MIN_WINDOW_BLOCKS,
            next_window: 0,
            window: Rows::default(),
            pending_rows: Vec::new(),
        }
    }

    /// Creates a reader of the training rows that are assigned to `rank` in `epoch`. All ranks have the same step
    /// count, so the last batches of some ranks are partial or empty.
    pub(crate) fn shuffled(
        dataset: &'a Dataset,
        seed: u64,
        epoch: u32,
        (rank, worker_count): (usize, usize),
        rows_per_batch: usize,
    ) -> Self {
        let mut reader = Self::sequential(dataset, Subset::Training, rows_per_batch);
        Random::new(seed, "blocks").derive_stream(epoch.into()).shuffle_slice(&mut reader.blocks);
        let get_blocks = |rank| reader.blocks.iter().copied().skip(rank).step_by(worker_count);
        let count_rows =
            |rank| get_blocks(rank).map(|block| dataset.count_block_rows(block, Subset::Training)).sum::<u64>();
        reader.step_count = (0..worker_count).map(count_rows).max().unwrap_or(0).div_ceil(rows_per_batch as u64);
        reader.blocks = get_blocks(rank).collect();
        reader.random = Some(Random::new(seed, "rows").derive_stream(epoch.into()).derive_stream(rank as u64));
        let target_blocks = WINDOW_IDS / dataset.ids_per_row().max(8) / dataset.max_rows_per_block();
        reader.blocks_per_window = target_blocks.max(MIN_WINDOW_BLOCKS);
        reader
    }

    /// Returns the maximum number of batches in one window.
    pub(crate) fn batches_per_window(&self) -> usize {
        (self.blocks_per_window * self.dataset.max_rows_per_block()).div_ceil(self.rows_per_batch)
    }

    /// Returns the total number of batches.
    pub(crate) fn step_count(&self) -> u64 {
        self.step_count
    }

    /// Skips the first `batch_count` batches of a new reader. It parses only the window that contains the next row.
    pub(crate) fn skip_batches(&mut self, batch_count: u64) -> Result<()> {
        let mut rows_to_skip = batch_count * self.rows_per_batch as u64;
        for blocks in self.blocks.chunks(self.blocks_per_window) {
            let window_rows = blocks.iter().map(|&block| self.dataset.count_block_rows(block, self.subset)).sum();
            let Some(remaining_rows) = rows_to_skip.checked_sub(window_rows) else { break };
            rows_to_skip = remaining_rows;
            self.next_window += 1;
        }
        if rows_to_skip > 0 && self.read_window()? {
            self.pending_rows.truncate(self.pending_rows.len() - rows_to_skip as usize);
        }
        Ok(())
    }

    /// Overwrites `batch` with the next rows.
    pub(crate) fn fill_batch(&mut self, batch: &mut Rows) -> Result<()> {
        batch.clear();
        while batch.len() < self.rows_per_batch {
            match self.pending_rows.pop() {
                Some(row) => batch.copy_row(&self.window, row as usize),
                None if self.read_window()? => {}
                None => break,
            }
        }
        Ok(())
    }

    /// Parses the next window. Returns `false` if none remains.
    fn read_window(&mut self) -> Result<bool> {
        let Some(blocks) = self.blocks.chunks(self.blocks_per_window).nth(self.next_window) else { return Ok(false) };
        self.window.clear();
        for &block in blocks {
            self.dataset.read_block(block, self.subset, &mut self.window)?;
        }
        self.pending_rows.extend((0..self.window.len() as u32).rev());
        if let Some(random) = self.random {
            random.derive_stream(self.next_window as u64).shuffle_slice(&mut self.pending_rows);
        }
        self.next_window += 1;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::data::columns::ColumnOptions;
    use crate::data::dataset::DatasetOptions;
    use crate::data::input_file::InputFile;
    use crate::data::label::Task;
    use crate::data::schema::SchemaVersion;

    const ROW_COUNT: u32 = 150_000;

    /// Creates a dataset in which the rating of each row is its index.
    fn create_dataset() -> Dataset {
        let lines: String = (0..ROW_COUNT).map(|row| format!("1,2,{row}\n")).collect();
        let input = InputFile::create_temporary("ratings", |file| file.write_all(lines.as_bytes()));
        let (columns, version) = (&ColumnOptions { label: Some("3".into()), ..Default::default() }, SchemaVersion::V2);
        let options = DatasetOptions { columns, task: Task::Rating, has_factors: true, version, seed: 3, holdout: 0.2 };
        let mut dataset = Dataset::open_training([input], options).unwrap();
        dataset.reserve_validation_rows();
        dataset
    }

    fn read_row_indexes(mut reader: BatchReader<'_>, first_step: u64) -> Vec<u32> {
        reader.skip_batches(first_step).unwrap();
        let (mut batch, mut indexes) = (Rows::default(), Vec::new());
        for _ in first_step..reader.step_count() {
            reader.fill_batch(&mut batch).unwrap();
            indexes.extend(batch.labels.iter().map(|&label| label as u32));
        }
        indexes
    }

    #[test]
    fn workers_and_subsets_cover_every_row_once() {
        let dataset = create_dataset();
        let readers = [0, 1, 2].map(|rank| BatchReader::shuffled(&dataset, 3, 0, (rank, 3), 100));
        assert!(readers.iter().all(|reader| reader.step_count() == readers[0].step_count()));
        let [validation, test] = [Subset::Validation, Subset::Test]
            .map(|subset| read_row_indexes(BatchReader::sequential(&dataset, subset, 7), 0));
        assert!(test.is_sorted() && (29_000..31_000).contains(&test.len()));
        assert!((11_000..13_000).contains(&validation.len()));
        let training = readers.into_iter().flat_map(|reader| read_row_indexes(reader, 0));
        let mut indexes: Vec<_> = training.chain(validation).chain(test).collect();
        indexes.sort_unstable();
        assert!(indexes.into_iter().eq(0..ROW_COUNT));
    }

    #[test]
    fn every_batch_samples_the_whole_file_and_epochs_differ() {
        let dataset = create_dataset();
        let [first, second] =
            [0, 1].map(|epoch| read_row_indexes(BatchReader::shuffled(&dataset, 3, epoch, (0, 1), 500), 0));
        for batch in first.as_chunks::<500>().0 {
            assert!((175..325).contains(&batch.iter().filter(|&&row| row < ROW_COUNT / 2).count()));
        }
        assert_ne!(first, second);
    }

    #[test]
    fn skip_batches_preserves_the_order_of_the_remaining_rows() {
        let dataset = create_dataset();
        let create_reader = || BatchReader::shuffled(&dataset, 3, 2, (0, 1), 100);
        let all_rows = read_row_indexes(create_reader(), 0);
        for first_step in [1, 400, 700, create_reader().step_count()] {
            let expected = &all_rows[all_rows.len().min(first_step as usize * 100)..];
            assert_eq!(read_row_indexes(create_reader(), first_step), expected);
        }
    }
}
