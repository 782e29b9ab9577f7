//! Resolves the options: scans the input files and chooses the defaults.

use std::time::Instant;

use embersync::{Job, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::cache::CacheOptions;
use super::options::Options;
use super::penalty::{MAX_PENALIZED_ROWS, PENALIZED_EPOCHS, WeightPenalty};
use crate::checkpoint::{CheckpointManager, ResumedRun};
use crate::data::{Catalog, Dataset, DatasetOptions, SchemaVersion, Subset, Task, demo};
use crate::model::{DeepSettings, ModelName, ModelSettings, Objective, OptimizerName};
use crate::state::Settings;

/// Small files need small batches to take enough steps, and large ones train faster on larger batches.
const TARGET_STEPS_PER_EPOCH: u64 = 1024;
const DEFAULT_BATCH_RANGE: std::ops::RangeInclusive<u64> = 64..=1024;
/// Multiplies Adagrad's default learning rate for implicit feedback and with the weight penalty, which converge slowly
/// and are strongly regularized.
const REGULARIZED_LR_FACTOR: f32 = 3.0;
/// The maximum number of floats in a step's rows, which is 4 GiB.
const MAX_STEP_VALUES: u64 = 1 << 30;

/// The read-only inputs of every worker of a run.
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) data: Dataset,
    pub(crate) test_file: Option<Dataset>,
    /// All rows of `data`, if they are implicit feedback.
    pub(crate) implicit_feedback: Option<Catalog>,
    pub(super) weight_penalty: Option<WeightPenalty>,
    pub(crate) checkpoint_manager: Option<CheckpointManager>,
    /// The number of threads for each worker's network. It does not affect the weights.
    pub(crate) device_count: usize,
    pub(crate) cache: CacheOptions,
    pub(crate) is_demo: bool,
    pub(crate) shows_progress: bool,
    /// When this process began to read the files.
    pub(crate) start_time: Instant,
}

impl Plan {
    /// Scans the files, so that most input errors are reported before training starts.
    pub(crate) fn new(options: &Options, workers: usize, resumed: ResumedRun) -> Result<Self> {
        let (model_name, seed) = (options.model, options.seed);
        ensure!(
            options.dim.is_none() || model_name.default_dim().is_some(),
            Invalid,
            "--dim needs a model with factors, such as fm"
        );
        options.deep.validate_for_model(model_name)?;
        let demo_file = options.demo.then(demo::generate_click_log);
        let start_time = Instant::now();
        let read_options =
            options.read.for_training(resumed.schema_version).with_list_columns(&options.columns.multi_valued);
        let test_input = options.test.as_deref().map(|path| read_options.open_input(path)).transpose()?;
        let inputs = demo_file.into_iter().chain(options.files.iter().map(|path| read_options.open_input(path)));
        let holdout = if test_input.is_some() { 0.0 } else { options.holdout };
        let (task, has_factors, version) =
            (model_name.task(), model_name.default_dim().is_some(), resumed.schema_version);
        let dataset_options = DatasetOptions { columns: &options.columns, task, has_factors, version, seed, holdout };
        let mut data = Dataset::open_training(inputs, dataset_options)?;
        let task = data.schema().task();
        let test_file = test_input.map(|input| Dataset::open_test(input, data.schema())).transpose()?;
        ensure!(
            task != Task::Ranking || options.lifecycle.is_default(),
            Invalid,
            "implicit feedback ranks every item, so it takes no --min-count, --ttl-steps or --max-rows"
        );
        let optimizer = options.optimizer.unwrap_or(model_name.default_optimizer());
        let has_weight_penalty = (model_name, optimizer) == (ModelName::Lr, OptimizerName::Adagrad)
            && version != SchemaVersion::V1
            && data.count_rows_in(Subset::Training) <= MAX_PENALIZED_ROWS;
        let has_fixed_schedule = has_weight_penalty && options.lr.is_none() && !resumed.has_validation;
        let epochs = options.epochs.or(has_fixed_schedule.then_some(PENALIZED_EPOCHS));
        let inherits_validation = resumed.has_validation && epochs.is_some();
        if epochs.is_none() || inherits_validation {
            data.reserve_validation_rows();
        }

        let row_count = data.row_count();
        for (subset, is_required, description) in [
            (Subset::Training, true, "training; lower --holdout"),
            (Subset::Test, holdout > 0.0, "testing; pass --test FILE or --holdout 0"),
            (Subset::Validation, epochs.is_none(), "validation; pass --epochs"),
        ] {
            ensure!(
                !is_required || data.has_rows_in(subset),
                Invalid,
                "{}: {row_count} rows leave none for {description}",
                data.file_names()
            );
        }

        let default_batch = (row_count / TARGET_STEPS_PER_EPOCH)
            .next_power_of_two()
            .clamp(*DEFAULT_BATCH_RANGE.start(), *DEFAULT_BATCH_RANGE.end());
        // Implicit feedback takes its negatives from one worker's rows.
        let min_batch = if task == Task::Ranking { DEFAULT_BATCH_RANGE.start() * workers as u64 } else { 1 };
        let batch = options.batch.map_or(default_batch.max(min_batch), u64::from) as usize;
        ensure!(
            task != Task::Ranking || batch > workers,
            Invalid,
            "negatives are sampled from a worker's batch, so --batch {batch} must exceed --workers {workers}"
        );
        let is_regularized = has_weight_penalty || (task == Task::Ranking && optimizer == OptimizerName::Adagrad);
        let lr_factor = if is_regularized { REGULARIZED_LR_FACTOR } else { 1.0 };
        let model = ModelSettings {
            name: model_name,
            dim: options.dim.map(usize::from).or(model_name.default_dim()),
            optimizer,
            lr: options.lr.unwrap_or_else(|| optimizer.default_lr(batch, data.ids_per_row()) * lr_factor),
            seed,
            objective: Objective::new(task, data.compute_label_distribution(), version),
            deep: model_name.is_deep().then(|| options.deep.build_settings(&data, batch)).transpose()?,
            lifecycle: options.lifecycle,
        };
        let values_per_row = data.ids_per_row() * model.dim.unwrap_or(1)
            + model.deep.as_ref().map_or(0, DeepSettings::hidden_unit_count);
        let step_values = row_count.min(batch as u64).saturating_mul(values_per_row as u64);
        ensure!(
            step_values <= MAX_STEP_VALUES,
            Full,
            "a step would hold {step_values} values, and the limit is {MAX_STEP_VALUES}; lower --batch or --dim"
        );
        let device_count = options.deep.choose_device_count(&model, batch, workers);
        let schema = data.schema().clone();
        let implicit_feedback = (task == Task::Ranking).then(|| Catalog::from_dataset(&data)).transpose()?;
        let checkpoint_manager = CheckpointManager::new(&options.checkpoints, &data, implicit_feedback.as_ref())?;
        let weight_penalty = has_weight_penalty.then(|| WeightPenalty::new(&data)).transpose()?;
        let settings =
            Settings { schema, model, epochs, inherits_validation, has_weight_penalty, batch, workers, holdout, seed };
        Ok(Self {
            settings,
            data,
            test_file,
            implicit_feedback,
            weight_penalty,
            cache: options.cache,
            checkpoint_manager,
            device_count,
            is_demo: options.demo,
            shows_progress: !options.json,
            start_time,
        })
    }

    /// Rejects a plan that differs from rank 0's. Each worker trains on only its partition of the rows, so workers with
    /// different files would skip most of the data. Collective.
    pub(crate) fn check_same_on_all_ranks(&self, job: &Job) -> Result<()> {
        let local_hashes = [self.data.fingerprint(), xxh3_64(&serde_json::to_vec(&self.settings).unwrap_or_default())];
        let mut root_hashes = local_hashes;
        job.broadcast(&mut root_hashes, 0)?;
        let difference = if root_hashes[0] == local_hashes[0] { "options or labels" } else { "rows or columns" };
        ensure!(
            root_hashes == local_hashes,
            Mismatch,
            "worker {} has different {difference} than worker 0; pass all files and the same options to every worker, \
             which selects its own partition",
            job.rank()
        );
        Ok(())
    }

    /// The dataset that has the test rows, if there are any.
    pub(crate) fn test_data(&self) -> Option<&Dataset> {
        self.test_file.as_ref().or((self.settings.holdout > 0.0).then_some(&self.data))
    }
}
