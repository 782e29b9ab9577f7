//! Several files as one sequence of rows, split into subsets by a seeded hash of the row index.

use embersync::{Result, Table, error};
use indicatif::HumanCount;
use simd_csv::ZeroCopyByteRecord;
use xxhash_rust::xxh3::Xxh3;

use super::columns::ColumnOptions;
use super::indexed_file::IndexedFile;
use super::input_file::InputFile;
use super::label::{LabelCount, LabelEncoding, Task};
use super::label_statistics::{LabelDistribution, LabelStatistics};
use super::layout::Layout;
use super::rows::Rows;
use super::schema::{Schema, SchemaVersion};
use super::split::{Split, Subset};
use super::transform::TrainingSample;
use super::unseen_ids::UnseenIdSampler;

/// The number of leading rows of each file that are fully parsed before training starts.
const PREVIEW_ROWS: u64 = 1024;

/// The parameters of [`Dataset::open_training`].
#[derive(Clone, Copy)]
pub(crate) struct DatasetOptions<'a> {
    pub(crate) columns: &'a ColumnOptions,
    /// [`Task::Rating`] becomes [`Task::Ranking`] if the files have no ratings, or only one.
    pub(crate) task: Task,
    /// Whether the model has factors.
    pub(crate) has_factors: bool,
    pub(crate) version: SchemaVersion,
    pub(crate) seed: u64,
    /// The fraction of the rows that is assigned to the test subset.
    pub(crate) holdout: f64,
}

/// Consecutive rows of one file, which are read together.
#[derive(Clone, Copy)]
pub(super) struct Block {
    file_index: u32,
    block_index: u32,
}

/// Scanned and indexed files, which any number of threads can read concurrently.
pub(crate) struct Dataset {
    schema: Schema,
    /// Each file, with the dataset index of its first row.
    files: Vec<(u64, IndexedFile)>,
    labels: LabelStatistics,
    ids_per_row: usize,
    fingerprint: u64,
}

impl Dataset {
    /// Scans the training files `inputs`, and fits the schema to them.
    pub(crate) fn open_training(
        inputs: impl IntoIterator<Item = Result<InputFile>>,
        options: DatasetOptions<'_>,
    ) -> Result<Self> {
        let mut inputs = inputs.into_iter();
        let input = inputs.next().ok_or_else(|| error!(Invalid, "at least one training file is required"))??;
        let (schema, sample) = Schema::infer_from_file(&input, options.columns, options.task, options.version)?;
        let layout = Layout::for_first_file(&schema, &input, sample)?;
        let mut dataset = Self::new(schema, Split::new(options.seed, options.holdout));
        dataset.scan_file(input, layout)?;
        if let [(_, IndexedFile { has_trailing_delimiter: true, layout, .. })] = &mut dataset.files[..] {
            dataset.schema.drop_empty_last_column();
            layout.fields.truncate(dataset.schema.fields.len());
        }
        for input in inputs {
            dataset.scan_additional_file(input?)?;
        }
        if options.version != SchemaVersion::V1 {
            dataset.fit_schema(options.has_factors)?;
        }
        dataset.check_rows().map(|()| dataset)
    }

    /// Scans `input` with the training `schema`, and assigns all its rows to the test subset.
    pub(crate) fn open_test(input: InputFile, schema: &Schema) -> Result<Self> {
        let mut dataset = Self::new(schema.clone(), Split::new(0, 1.0));
        dataset.scan_additional_file(input)?;
        dataset.check_rows().map(|()| dataset)
    }

    fn new(schema: Schema, split: Split) -> Self {
        let labels = LabelStatistics::new(schema.task(), split);
        Self { schema, files: Vec::new(), labels, ids_per_row: 1, fingerprint: 0 }
    }

    fn scan_file(&mut self, input: InputFile, layout: Layout) -> Result<()> {
        let first_row = self.labels.row_count;
        let add_label = |cell: &[u8], value| self.labels.add_label(cell, value);
        self.files.push((first_row, IndexedFile::scan_file(input, layout, &self.schema, add_label)?));
        Ok(())
    }

    fn scan_additional_file(&mut self, input: InputFile) -> Result<()> {
        let layout = Layout::for_additional_file(&self.schema, &input)?;
        self.scan_file(input, layout)
    }

    /// Fits the feature transform or, for users and items, detects a constant rating.
    fn fit_schema(&mut self, has_factors: bool) -> Result<()> {
        if self.schema.task() == Task::Classification || self.schema.fields.is_empty() {
            let sample = TrainingSample { files: &self.files, split: self.labels.split };
            return sample.fit_transform(&mut self.schema, has_factors);
        }
        if let (Task::Rating, Some(rating)) = (self.schema.task(), self.labels.constant_label) {
            self.schema.labels = LabelEncoding::Constant(rating);
        }
        Ok(())
    }

    /// Parses the first rows of each file, which determine `ids_per_row` and `fingerprint`, and validates the classes.
    fn check_rows(&mut self) -> Result<()> {
        let (mut preview, mut hasher) = (Rows::default(), Xxh3::new());
        for (_, file) in &self.files {
            hasher.update(&file.row_count.to_le_bytes());
            for block_index in 0..file.block_count().min(PREVIEW_ROWS.div_ceil(file.rows_per_block) as usize) {
                preview.clear();
                file.read_block(&self.schema, block_index, |row| row < PREVIEW_ROWS, &mut preview)?;
                self.ids_per_row = self.ids_per_row.max(preview.ids.len() / preview.len().max(1));
                preview.ids.iter().for_each(|id| hasher.update(&id.to_le_bytes()));
            }
        }
        self.fingerprint = hasher.digest();
        if self.schema.task() != Task::Classification {
            return Ok(());
        }
        self.labels.counts.check_two_classes(&self.schema.labels).map_err(|cause| cause.context(self.file_names()))
    }

    /// Moves a tenth of the training rows, up to about 100,000, to the validation subset.
    pub(crate) fn reserve_validation_rows(&mut self) {
        self.labels.split.reserve_validation_rows(self.labels.row_count);
    }

    pub(crate) fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Returns the file names, separated by commas.
    pub(crate) fn file_names(&self) -> String {
        self.files.iter().map(|(_, file)| file.input.name()).collect::<Vec<_>>().join(", ")
    }

    /// Reads each file again, and yields its name and the hash of its contents.
    pub(crate) fn hash_files(&self) -> impl Iterator<Item = Result<(String, u128)>> {
        self.files.iter().map(|(_, IndexedFile { input, .. })| Ok((input.name().into(), input.hash_contents()?)))
    }

    /// Returns a hash of each file's row count and the ids of its first [`PREVIEW_ROWS`] rows. It performs no I/O.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Returns the number of rows that are in no subset because their label is missing.
    pub(crate) fn count_missing_labels(&self) -> u64 {
        self.files.iter().map(|(_, file)| file.missing_label_count).sum()
    }

    /// Returns the number of rows in all subsets.
    pub(crate) fn row_count(&self) -> u64 {
        self.labels.row_count
    }

    pub(crate) fn count_rows_in(&self, subset: Subset) -> u64 {
        self.iter_blocks().map(|block| self.count_block_rows(block, subset)).sum()
    }

    pub(crate) fn has_rows_in(&self, subset: Subset) -> bool {
        self.iter_blocks().any(|block| self.count_block_rows(block, subset) > 0)
    }

    /// Returns the row count of each class label. The slice is empty for ratings.
    pub(crate) fn label_counts(&self) -> &[LabelCount] {
        &self.labels.counts.0
    }

    pub(crate) fn compute_label_distribution(&self) -> LabelDistribution {
        self.labels.compute_distribution()
    }

    /// Returns the estimated number of ids in a row.
    pub(crate) fn ids_per_row(&self) -> usize {
        self.ids_per_row
    }

    /// Yields a note for each file with a title or a header, which names the skipped lines and the label column.
    pub(crate) fn describe_headers(&self) -> impl Iterator<Item = String> {
        self.files.iter().filter_map(|(_, IndexedFile { input, layout, .. })| {
            let skipped_lines = match (layout.title_line_count, layout.names.is_some()) {
                (0, false) => return None,
                (0, true) => "a header".to_owned(),
                (line_count, false) => format!("a {line_count}-line title"),
                (line_count, true) => format!("a {line_count}-line title and a header"),
            };
            let describe_label = |_| format!("; the label is {}", layout.describe_column(layout.label_column));
            Some(format!(
                "{} starts with {skipped_lines}{}",
                input.name(),
                layout.names.as_ref().filter(|_| self.schema.task() != Task::Ranking).map_or_default(describe_label)
            ))
        })
    }

    /// Yields a note for each file in which rows are skipped because their label is missing.
    pub(crate) fn describe_missing_labels(&self) -> impl Iterator<Item = String> {
        let label_name = if self.schema.labels == LabelEncoding::Implicit { "item" } else { "label" };
        self.files.iter().filter(|(_, file)| file.missing_label_count > 0).map(move |(_, file)| {
            format!(
                "{}: skipped rows whose {label_name} is missing: {}",
                file.input.name(),
                HumanCount(file.missing_label_count)
            )
        })
    }

    /// Yields a warning for each file whose number format is ambiguous.
    pub(crate) fn parse_warnings(&self) -> impl Iterator<Item = String> {
        self.files
            .iter()
            .filter_map(|(_, IndexedFile { input, layout, .. })| layout.check_number_format(&self.schema, input))
    }

    /// Returns a warning if many ids that `sampler` took from the first file are absent from `id_weights`.
    pub(crate) fn check_unseen_ids(&self, sampler: &UnseenIdSampler, id_weights: &Table) -> Result<Option<String>> {
        let Some((_, IndexedFile { input, layout, .. })) = self.files.first() else { return Ok(None) };
        sampler.check_columns(id_weights, input.name(), layout)
    }

    /// Calls `visit` with the layout, the record and the subset of every row, in file order.
    pub(super) fn for_each_record(
        &self,
        mut visit: impl FnMut(&Layout, &ZeroCopyByteRecord<'_>, Subset) -> Result<()>,
    ) -> Result<()> {
        self.iter_blocks().try_for_each(|block| {
            let (first_row, file) = &self.files[block.file_index as usize];
            file.for_each_record(&self.schema, block.block_index as usize, |row, record| {
                visit(&file.layout, record, self.labels.split.get_subset(first_row + row))
            })
        })
    }

    pub(super) fn iter_blocks(&self) -> impl Iterator<Item = Block> {
        (0..).zip(&self.files).flat_map(|(file_index, (_, file))| {
            (0..file.block_count() as u32).map(move |block_index| Block { file_index, block_index })
        })
    }

    /// Returns the row count of the largest block.
    pub(super) fn max_rows_per_block(&self) -> usize {
        self.files.iter().map(|(_, file)| file.rows_per_block as usize).max().unwrap_or(1)
    }

    /// Counts the rows of `block` that are in `subset`.
    pub(super) fn count_block_rows(&self, block: Block, subset: Subset) -> u64 {
        let (first_row, file) = &self.files[block.file_index as usize];
        let rows = file.get_row_range(block.block_index as usize);
        rows.filter(|row| self.labels.split.get_subset(first_row + row) == subset).count() as u64
    }

    /// Appends the rows of `block` that are in `subset` to `rows`.
    pub(super) fn read_block(&self, block: Block, subset: Subset, rows: &mut Rows) -> Result<()> {
        let (first_row, file) = &self.files[block.file_index as usize];
        let row_filter = |row| self.labels.split.get_subset(first_row + row) == subset;
        file.read_block(&self.schema, block.block_index as usize, row_filter, rows)
    }
}
