//! Fits the feature transform of a schema to a sample of the training rows.

use embersync::Result;
use simd_csv::{ByteRecord, ZeroCopyByteRecord};

use super::cells::split_tokens;
use super::column_kind::{ColumnKind, ColumnSample};
use super::feature_scales::FeatureStatistics;
use super::indexed_file::IndexedFile;
use super::layout::Layout;
use super::schema::{KindOption, Schema};
use super::split::{Split, Subset};

/// The sample has about this many cells or entries, within `SAMPLE_ROW_RANGE`.
const SAMPLE_CELLS: usize = 1 << 20;
const SAMPLE_ROW_RANGE: std::ops::RangeInclusive<usize> = 1 << 10..=1 << 16;
/// Longer cells are truncated in the sample, which bounds its memory.
const MAX_CELL_BYTES: usize = 256;

/// Evenly spaced blocks of the training files, without their test rows.
pub(super) struct TrainingSample<'a> {
    /// Each file, with the dataset index of its first row.
    pub(super) files: &'a [(u64, IndexedFile)],
    pub(super) split: Split,
}

impl TrainingSample<'_> {
    /// Sets the kind of each field of `schema`, or the scales of its sparse features. `has_factors` is whether the
    /// model has factors.
    pub(super) fn fit_transform(&self, schema: &mut Schema, has_factors: bool) -> Result<()> {
        if schema.fields.is_empty() {
            self.fit_feature_scales(schema)
        } else {
            self.fit_column_kinds(schema, has_factors)
        }
    }

    fn fit_column_kinds(&self, schema: &mut Schema, has_factors: bool) -> Result<()> {
        let (mut columns, mut labels) = (vec![ByteRecord::new(); schema.fields.len()], Vec::new());
        let block_stride = self.compute_block_stride(columns.len());
        self.for_each_record(schema, block_stride, |layout, record| {
            labels.push(schema.parse_label(&layout.get_cell(record, layout.label_column)?)?);
            layout.fields.iter().zip(&mut columns).try_for_each(|(field, cells)| {
                layout
                    .get_cell(record, field.column)
                    .map(|cell| cells.push_field(&cell[..cell.len().min(MAX_CELL_BYTES)]))
            })
        })?;
        for (field_index, (field, cells)) in schema.fields.iter_mut().zip(&columns).enumerate() {
            let is_list =
                self.files.iter().any(|(_, file)| file.input.is_list_column(file.layout.fields[field_index].column));
            let sample = ColumnSample { cells, labels: &labels, sampling_ratio: block_stride as f64, has_factors };
            field.kind = match field.option {
                _ if field.numeric => sample.fit_numeric(),
                Some(KindOption::Categorical) => ColumnKind::Categorical,
                _ if is_list => sample.fit_list(),
                Some(KindOption::MultiValued) => sample.fit_multi_valued(),
                None => sample.infer_kind(),
            };
        }
        schema.has_weighted_ids = schema.fields.iter().any(|field| field.kind != ColumnKind::Categorical);
        Ok(())
    }

    fn fit_feature_scales(&self, schema: &mut Schema) -> Result<()> {
        let (mut row_count, mut token_count) = (0, 0);
        self.for_each_record(schema, usize::MAX, |_, record| {
            (row_count, token_count) = (row_count + 1, token_count + split_tokens(record.as_slice()).count());
            Ok(())
        })?;
        let block_stride = self.compute_block_stride(token_count / row_count.max(1));
        let (mut statistics, mut row_count) = (FeatureStatistics::default(), 0);
        self.for_each_record(schema, block_stride, |layout, record| {
            row_count += 1;
            let entries = split_tokens(record.as_slice()).skip(1);
            layout.for_each_entry(schema, entries, |_, id, value| statistics.add_entry(id, value))
        })?;
        (schema.feature_scales, schema.value_scale) = statistics.fit_scales(row_count);
        Ok(())
    }

    /// Returns the distance between sampled blocks, for rows of `cell_count` cells.
    fn compute_block_stride(&self, cell_count: usize) -> usize {
        let sample_rows = (SAMPLE_CELLS / cell_count.max(1)).clamp(*SAMPLE_ROW_RANGE.start(), *SAMPLE_ROW_RANGE.end());
        self.files.iter().map(|(_, file)| file.row_count).sum::<u64>().div_ceil(sample_rows as u64).max(1) as usize
    }

    /// Calls `visit` with the records of the first of every `block_stride` blocks.
    fn for_each_record(
        &self,
        schema: &Schema,
        block_stride: usize,
        mut visit: impl FnMut(&Layout, &ZeroCopyByteRecord<'_>) -> Result<()>,
    ) -> Result<()> {
        let blocks = self.files.iter().flat_map(|entry| (0..entry.1.block_count()).map(move |index| (entry, index)));
        blocks.step_by(block_stride).try_for_each(|((first_row, file), block_index)| {
            file.for_each_record(schema, block_index, |row, record| match self.split.get_subset(first_row + row) {
                Subset::Test => Ok(()),
                Subset::Training | Subset::Validation => visit(&file.layout, record),
            })
        })
    }
}
