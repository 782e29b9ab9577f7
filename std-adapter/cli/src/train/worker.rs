//! One worker's training loop.

use embersync::{Error, ErrorKind, ErrorTag, Job, Result, Table};

use super::cache::{ActiveCache, CacheManager};
use super::evaluation::{EVALUATION_BATCH_IDS, Validator, evaluate_test_rows};
use super::loader::process_batches;
use super::plan::Plan;
use crate::checkpoint::{DIVERGENCE_HINT, DivergenceDetector, WorkerCheckpointer, combine_digests};
use crate::data::{BatchReader, UnseenIdSampler};
use crate::metrics::MeanLoss;
use crate::model::{Model, Weights, assign_popularity};
use crate::report::{Progress, Report, RunInputs};
use crate::state::Position;

/// The number of weights per `assign` call when a table is copied.
const COPY_CHUNK_WEIGHTS: usize = 1 << 16;

/// How a worker ended without failing the job.
pub(super) enum WorkerOutcome {
    /// Training is complete. Only rank 0 has a report.
    Finished(Option<Box<Report>>),
    /// A signal stopped training. The error message includes the saved position.
    Interrupted(Error),
}

/// Trains as one worker of `job`, from the checkpoint if there is one. Rank 0 then evaluates the model.
///
/// Workers share only the job. Each derives the same batches from the seed and evaluates all validation rows, so all
/// stop after the same epoch and select the same best one.
pub(super) fn run_worker(job: &Job, plan: &Plan) -> Result<WorkerOutcome> {
    let (mut trainer, mut cache_manager) = (Trainer::new(job, plan)?, CacheManager::new(plan.cache));
    match trainer.train_epochs(&mut cache_manager) {
        Ok(()) => {}
        Err(cause) if cause.kind() == ErrorKind::Interrupted => {
            return cache_manager.stop_cache().map(|()| WorkerOutcome::Interrupted(cause));
        }
        Err(cause) => return Err(trainer.add_error_context(cause)),
    }
    let cache_report = cache_manager.collect_report(job)?;
    let Trainer { mut latest_model, mut best_model, mut checkpointer, position, .. } = trainer;
    if let (Some(checkpointer), true) = (&mut checkpointer, best_model.is_some()) {
        checkpointer.detect_final_divergence(&mut *latest_model)?;
    }
    let model = &mut **best_model.as_mut().unwrap_or(&mut latest_model);
    checkpointer.iter_mut().try_for_each(|checkpointer| checkpointer.save_final(&position, model))?;
    if job.rank() != 0 {
        return Ok(WorkerOutcome::Finished(None));
    }

    let duration = checkpointer.map_or_else(|| plan.start_time.elapsed(), |checkpointer| checkpointer.total_duration());
    let (settings, mut sampler) = (&plan.settings, UnseenIdSampler::default());
    let evaluate_model = |data| evaluate_test_rows(plan, model, data, |rows| sampler.add_rows(rows));
    let evaluation = plan.test_data().map(evaluate_model).transpose().map_err(add_divergence_hint)?;
    let digest = combine_digests(model.tables().into_iter().map(Table::digest))?;
    let inputs = RunInputs { settings, data: &plan.data, test_file: plan.test_file.as_ref(), is_demo: plan.is_demo };
    let mut report = Report::new(inputs, &position, duration, evaluation, cache_report, digest);
    if let Some(file) = &plan.test_file {
        report.warnings.extend(file.check_unseen_ids(&sampler, model.id_weights())?);
    }
    Ok(WorkerOutcome::Finished(Some(Box::new(report))))
}

/// One worker's training state.
struct Trainer<'a> {
    job: &'a Job,
    plan: &'a Plan,
    latest_model: Box<dyn Model + 'a>,
    /// The copy from the epoch with the lowest validation loss, if the run has validation rows.
    best_model: Option<Box<dyn Model + 'a>>,
    checkpointer: Option<WorkerCheckpointer<'a>>,
    position: Position,
}

impl<'a> Trainer<'a> {
    /// Declares the models' tables, and resumes from the checkpoint if there is one.
    fn new(job: &'a Job, plan: &'a Plan) -> Result<Self> {
        let settings = &plan.settings;
        let latest_model = settings.model.open_model_on_devices(job, Weights::Latest, plan.device_count)?;
        let has_validation = settings.result_weights() == Weights::Best;
        let best_model = has_validation.then(|| settings.model.open_model(job, Weights::Best)).transpose()?;
        let start_checkpointer = |manager| {
            // A cache may hold no more than the ids of one training batch.
            let max_batch_rows = match plan.cache.is_enabled() {
                true => settings.batch.div_ceil(settings.workers),
                false => EVALUATION_BATCH_IDS.div_ceil(plan.data.ids_per_row()),
            };
            let detector = DivergenceDetector::new(&plan.data, settings, job.rank(), max_batch_rows)?;
            WorkerCheckpointer::start(manager, job, settings, &*latest_model, detector, plan.start_time)
        };
        let checkpointer = plan.checkpoint_manager.as_ref().map(start_checkpointer).transpose()?;
        let mut position = checkpointer.as_ref().map_or_default(WorkerCheckpointer::saved_position);
        if let (Some(catalog), 0, 0) = (&plan.implicit_feedback, position.epoch(), position.step) {
            assign_popularity(&*latest_model, catalog, job.rank())?;
        }
        if let (Some(best_model), true) =
            (&best_model, checkpointer.as_ref().is_some_and(WorkerCheckpointer::should_rewind))
        {
            position.rewind_to_best_epoch();
            // Unlike `copy_weights`, this also resets the optimizer state that the diverged epochs left.
            for (source, target) in best_model.tables().into_iter().zip(latest_model.tables()) {
                let snapshot = if job.rank() == 0 { job.snapshot(source)? } else { Vec::new() };
                job.restore_weights(target, &snapshot)?;
            }
        }
        Ok(Self { job, plan, latest_model, best_model, checkpointer, position })
    }

    /// Runs the remaining epochs.
    fn train_epochs(&mut self, cache_manager: &mut CacheManager) -> Result<()> {
        let Self { job, plan, .. } = *self;
        let progress = Progress::new(plan.shows_progress && job.rank() == 0, &plan.settings);
        let validator = self.best_model.as_ref().map(|_| Validator::new(plan)).transpose()?;
        while !self.position.is_finished(plan.settings.epochs) {
            self.train_epoch(cache_manager.start_cache(job, &*self.latest_model)?, &progress)?;
            let (Some(best_model), Some(validator)) = (&self.best_model, &validator) else {
                self.position.end_epoch(None);
                continue;
            };
            cache_manager.stop_cache()?;
            self.position.end_epoch(Some(validator.compute_loss(&mut *self.latest_model)?));
            if self.position.best_epoch() == Some(self.position.epochs.len()) {
                let mut table_pairs = self.latest_model.tables().into_iter().zip(best_model.tables());
                table_pairs.try_for_each(|(source, target)| copy_weights(job, source, target))?;
            }
        }
        Ok(())
    }

    /// Runs the remaining steps of the current epoch.
    fn train_epoch(&mut self, cache: Option<&ActiveCache>, progress: &Progress) -> Result<()> {
        let Self { job, plan, latest_model, best_model, checkpointer, position } = self;
        let settings = &plan.settings;
        let (partition, batch_rows) = ((job.rank(), settings.workers), settings.batch.div_ceil(settings.workers));
        let reader = BatchReader::shuffled(&plan.data, settings.seed, position.epoch(), partition, batch_rows);
        let (step_count, mut scores) = (reader.step_count(), Vec::new());
        process_batches("train", reader, position.step, cache, |rows| {
            if let Some(penalty) = &plan.weight_penalty {
                penalty.push_gradients(latest_model.id_weights(), &rows.ids, settings.workers, &mut scores)?;
            }
            latest_model.train_batch(rows, &mut scores)?;
            job.step()?;
            position.end_step(MeanLoss::from_scores(settings.model.objective, &scores, &rows.labels), step_count);
            progress.record_step(position, step_count, rows.len());
            let Some(checkpointer) = checkpointer else { return Ok(()) };
            checkpointer.handle_step(position, rows, &mut **latest_model, best_model.as_deref_mut())
        })
    }

    /// Adds a hint to `cause` that names the option to change.
    fn add_error_context(&self, cause: Error) -> Error {
        let Plan { settings, data, .. } = self.plan;
        let id_count = settings.batch.next_multiple_of(settings.workers) * data.ids_per_row();
        match cause.kind() {
            ErrorKind::NotFinite if let Some(checkpointer) = &self.checkpointer => {
                checkpointer.add_error_context(cause)
            }
            // The message contains the size of one batch, and a later batch may be larger.
            ErrorKind::Full if cause.has_tag(ErrorTag::CacheTooSmall) => match data.schema().fields.is_empty()
                || data.schema().has_weighted_ids
            {
                true => cause.context("rows differ in length, so set --cache-rows well above this batch's id count"),
                false => cause.context(format_args!("a step has up to {id_count} ids, so try --cache-rows {id_count}")),
            },
            _ => add_divergence_hint(cause),
        }
    }
}

fn add_divergence_hint(cause: Error) -> Error {
    if cause.kind() == ErrorKind::NotFinite { cause.context(DIVERGENCE_HINT) } else { cause }
}

/// Removes every row of `table`. Collective.
fn remove_all_rows(job: &Job, table: &Table) -> Result<()> {
    let mut ids = Vec::new();
    if job.rank() == 0 {
        table.scan(|scanned_ids, _| ids.extend_from_slice(scanned_ids))?;
    }
    table.remove(&ids)
}

/// Replaces the rows of `target` with the weights of `source`.
///
/// `assign` is collective. Rank 0 sends chunks of a fixed size, so the other ranks can compute the number of calls.
fn copy_weights(job: &Job, source: &Table, target: &Table) -> Result<()> {
    // An earlier copy may have rows that have since expired or been evicted.
    if source.spec()?.lifecycle.is_enabled() {
        remove_all_rows(job, target)?;
    }
    let chunk_rows = COPY_CHUNK_WEIGHTS.div_ceil(source.dim());
    if job.rank() != 0 {
        return (0..=source.len()? / chunk_rows as u64).try_for_each(|_| target.assign(&[], &[]));
    }
    let (mut ids, mut weights, mut result) = (Vec::new(), Vec::new(), Ok(()));
    source.scan(|scanned_ids, scanned_weights| {
        ids.extend_from_slice(scanned_ids);
        weights.extend_from_slice(scanned_weights);
        while let Some(start) = ids.len().checked_sub(chunk_rows) {
            result = result.clone().and_then(|()| target.assign(&ids[start..], &weights[start * source.dim()..]));
            ids.truncate(start);
            weights.truncate(start * source.dim());
        }
    })?;
    result.and_then(|()| target.assign(&ids, &weights))
}
