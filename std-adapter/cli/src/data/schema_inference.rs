//! Infers the label, the header and the fields of a schema from the options and the first lines of a file.

use std::collections::BTreeSet;

use embersync::{Result, ensure, error};

use super::cells::{Format, normalize_name};
use super::column_kind::ColumnKind;
use super::column_names::is_id;
use super::columns::{ColumnOptions, ColumnResolver, parse_range};
use super::input_file::InputFile;
use super::label::{LabelEncoding, Task};
use super::roles::{self, RoleColumns, RoleResolver};
use super::sample::Sample;
use super::schema::{Field, KindOption, Schema, SchemaVersion};

impl Schema {
    /// Infers the schema from `options` and the first lines of `input`. Also returns those lines, without the title.
    /// The feature transform is fitted later, after all files are scanned.
    pub(super) fn infer_from_file(
        input: &InputFile,
        options: &ColumnOptions,
        task: Task,
        version: SchemaVersion,
    ) -> Result<(Self, Sample)> {
        ensure!(
            version != SchemaVersion::V1
                || (options.categorical.is_empty() && options.multi_valued.is_empty() && !options.implicit),
            Mismatch,
            "the checkpoint's run began without --categorical, --multi-valued and --implicit; use another directory"
        );
        let mut schema = Self {
            version,
            labels: LabelEncoding::Ratings,
            width: 1,
            names: None,
            label: 0,
            fields: Vec::new(),
            has_weighted_ids: false,
            value_scale: 1.0,
            feature_scales: Vec::new(),
            has_triples: false,
        };
        schema.labels = schema.select_label_encoding(options, task)?;
        let mut sample = Sample::detect_format(input)?;
        let result = match sample.format {
            Format::Delimited(_) => schema.infer_delimited(&mut sample, options),
            Format::Libsvm | Format::Libffm => schema.infer_sparse(&mut sample, options),
        };
        result.map_err(|cause| input.make_line_error(sample.lines[0].offset, cause))?;
        Ok((schema, sample))
    }

    fn select_label_encoding(&self, options: &ColumnOptions, task: Task) -> Result<LabelEncoding> {
        if task != Task::Classification {
            ensure!(options.positive.is_empty(), Invalid, "mf predicts ratings, so --positive does not apply");
            return Ok(LabelEncoding::Ratings);
        }
        ensure!(
            options.user.is_none() && options.item.is_none() && !options.implicit,
            Invalid,
            "--user, --item and --implicit require --model mf"
        );
        let normalize_label = |label: &String| normalize_name(self.normalize_cell(label.trim().as_bytes()));
        Ok(match &options.positive[..] {
            [] => LabelEncoding::Boolean,
            labels => LabelEncoding::Positive(labels.iter().map(normalize_label).collect()),
        })
    }

    fn infer_sparse(&mut self, sample: &mut Sample, options: &ColumnOptions) -> Result<()> {
        let selects_only_default_label = options.label.as_deref() == Some("1") && options.iter_selectors().count() == 1;
        ensure!(
            !options.header
                && !options.implicit
                && (selects_only_default_label || options.iter_selectors().next().is_none()),
            Invalid,
            "LIBSVM, libFM and libffm lines have no columns; of the column options only --positive applies"
        );
        sample.drop_title(&[], 0, &self.labels);
        self.has_triples = sample.format == Format::Libffm;
        if self.version == SchemaVersion::V1 {
            self.value_scale = sample.compute_value_scale();
        }
        Ok(())
    }

    fn infer_delimited(&mut self, sample: &mut Sample, options: &ColumnOptions) -> Result<()> {
        let (width, selected_names) = (sample.column_count, options.collect_names());
        let (is_mf, is_version_1) = (self.task() != Task::Classification, self.version == SchemaVersion::V1);
        let label_number = options.label.as_deref().and_then(parse_range).map(|(first, _)| first);
        let assumed_label = label_number.unwrap_or(if is_mf { 3 } else { 1 }).saturating_sub(1);
        sample.drop_title(&selected_names, assumed_label, &self.labels);
        let has_header = options.header
            || !selected_names.is_empty()
            || match is_mf && !is_version_1 {
                true => roles::starts_with_header(sample, assumed_label),
                false => sample.starts_with_header(assumed_label, &self.labels),
            };
        let names = has_header.then(|| sample.lines[0].to_names());
        let header_width = names.as_ref().map_or(width, Vec::len);
        ensure!(header_width == width, Invalid, "the header has {header_width} cells, and the rows have {width}");

        let resolver = ColumnResolver { column_count: width, names: names.as_deref() };
        let columns = if is_mf {
            let role_resolver = RoleResolver::new(sample, &resolver, options)?;
            let RoleColumns { user, item, rating } =
                if is_version_1 { role_resolver.resolve_by_position() } else { role_resolver.resolve() }?;
            ensure!(
                is_version_1 || (options.numeric.is_empty() && options.multi_valued.is_empty()),
                Invalid,
                "mf reads the user and the item as tokens, so --numeric and --multi-valued do not apply"
            );
            self.label = rating.unwrap_or(item);
            self.labels = rating.map_or(LabelEncoding::Implicit, |_| LabelEncoding::Ratings);
            vec![user, item]
        } else {
            self.label = resolver.resolve_column("--label", options.label.as_deref(), 1)?;
            let ignored = self.resolve_features(&resolver, "--ignore", &options.ignore)?;
            (0..width).filter(|column| *column != self.label && !ignored.contains(column)).collect()
        };
        ensure!(!columns.is_empty(), Invalid, "no feature column remains after --label and --ignore");
        self.fields = self.create_fields(&resolver, options, columns)?;
        (self.width, self.names) = (width, names);
        Ok(())
    }

    /// Returns a field for each of `columns`, with the kind that `options` or its name prescribe.
    fn create_fields(
        &self,
        resolver: &ColumnResolver<'_>,
        options: &ColumnOptions,
        columns: Vec<usize>,
    ) -> Result<Vec<Field>> {
        let numeric = self.resolve_features(resolver, "--numeric", &options.numeric)?;
        let categorical = self.resolve_features(resolver, "--categorical", &options.categorical)?;
        let multi_valued = self.resolve_features(resolver, "--multi-valued", &options.multi_valued)?;
        let create_field = |column: usize| {
            let has_id_name =
                self.version != SchemaVersion::V1 && resolver.names.is_some_and(|names| is_id(&names[column]));
            let (numeric, option) = match [&numeric, &categorical, &multi_valued].map(|list| list.contains(&column)) {
                [false, false, false] => (false, has_id_name.then_some(KindOption::Categorical)),
                [true, false, false] => (true, None),
                [false, true, false] => (false, Some(KindOption::Categorical)),
                [false, false, true] => (false, Some(KindOption::MultiValued)),
                _ => {
                    return Err(error!(
                        Invalid,
                        "several of --numeric, --categorical and --multi-valued list column {}",
                        column + 1
                    ));
                }
            };
            Ok(Field { column, numeric, option, kind: ColumnKind::Categorical })
        };
        columns.into_iter().map(create_field).collect()
    }

    /// Returns the columns in `selectors`, which must not include the label. Errors name the flag `option`.
    fn resolve_features(
        &self,
        resolver: &ColumnResolver<'_>,
        option: &str,
        selectors: &[String],
    ) -> Result<BTreeSet<usize>> {
        let columns = BTreeSet::from_iter(resolver.resolve_list(option, selectors)?);
        ensure!(
            !columns.contains(&self.label) || self.labels == LabelEncoding::Implicit,
            Invalid,
            "{option} lists column {}, which is the label",
            self.label + 1
        );
        Ok(columns)
    }
}
