//! Decides when a worker of `train` saves, and handles saves that fail.

use std::thread;
use std::time::{Duration, Instant};

use embersync::{Error, ErrorKind, Job, Reduce, Result, error};

use super::divergence::{DIVERGENCE_HINT, DivergenceDetector};
use super::manager::CheckpointManager;
use super::output::print_warning;
use super::record::{CATALOG_SEPARATOR, RECORD_VERSION, RunRecord};
use crate::data::Rows;
use crate::model::{Model, Weights};
use crate::state::{Position, Settings};

const SAVE_INTERVAL: Duration = Duration::from_secs(180);
/// The interval is at least this multiple of the last save's duration, so saving takes at most a tenth of the time.
const MIN_INTERVAL_RATIO: u32 = 9;
/// The interval after a periodic save has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// The interval after the final save has failed.
const FINAL_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The final save is retried for as long as the unsaved training took, within these bounds.
const MIN_FINAL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FINAL_TIMEOUT: Duration = Duration::from_secs(600);
/// Workers vote on saving after about this many rows, and after at most `MAX_STEPS_PER_VOTE` steps.
const ROWS_PER_VOTE: usize = 1 << 16;
const MAX_STEPS_PER_VOTE: usize = 64;

/// One worker's saves. All workers make the same calls, and therefore save at the same steps.
pub(crate) struct WorkerCheckpointer<'a> {
    manager: &'a CheckpointManager,
    job: &'a Job,
    settings: &'a Settings,
    detector: DivergenceDetector,
    start_time: Instant,
    /// The time that earlier processes spent on this run.
    previous_duration: Duration,
    steps_per_vote: u64,
    steps_since_attempt: u64,
    next_save_time: Instant,
    last_save_time: Instant,
    /// The record in the newest checkpoint.
    saved_record: Option<RunRecord>,
    /// The kind of error of the last attempt to save, if it failed.
    last_error_kind: Option<ErrorKind>,
    /// The result of [`Self::detect_final_divergence`].
    has_diverged: bool,
}

impl<'a> WorkerCheckpointer<'a> {
    /// Resumes from the directory of `manager`, if it has a checkpoint, and defers stop signals from then on.
    /// `start_time` is when this process began to read its files. Collective.
    pub(crate) fn start(
        manager: &'a CheckpointManager,
        job: &'a Job,
        settings: &'a Settings,
        model: &dyn Model,
        detector: DivergenceDetector,
        start_time: Instant,
    ) -> Result<Self> {
        let saved_record = manager.resume_run(job, settings, model)?;
        manager.set_terminates_on_signal(false);
        let previous_seconds = saved_record.as_ref().map_or(0.0, |record| record.seconds);
        let steps_per_vote = if job.workers() == 1 { 1 } else { ROWS_PER_VOTE / settings.batch };
        Ok(Self {
            manager,
            job,
            settings,
            detector,
            start_time,
            previous_duration: Duration::try_from_secs_f64(previous_seconds).unwrap_or_default(),
            steps_per_vote: steps_per_vote.clamp(1, MAX_STEPS_PER_VOTE) as u64,
            steps_since_attempt: 0,
            next_save_time: Instant::now() + SAVE_INTERVAL,
            last_save_time: start_time,
            saved_record,
            last_error_kind: None,
            has_diverged: false,
        })
    }

    /// The position in the newest checkpoint, or the start of training if there is none.
    pub(crate) fn saved_position(&self) -> Position {
        self.saved_record.as_ref().map_or_default(|record| record.position.clone())
    }

    /// Whether training must continue from the best epoch of the checkpoint, whose latest weights have diverged.
    pub(crate) fn should_rewind(&self) -> bool {
        self.saved_record.as_ref().is_some_and(|record| record.should_rewind(self.settings))
    }

    /// The time that this process and earlier ones have spent on the run.
    pub(crate) fn total_duration(&self) -> Duration {
        self.previous_duration.saturating_add(self.start_time.elapsed())
    }

    /// Saves if a save is due after the step on `batch`. If the save fails or a model has diverged, it prints a
    /// warning and tries again later.
    ///
    /// # Errors
    /// `Interrupted` on every worker after a stop signal. The job can still be finished.
    pub(crate) fn handle_step(
        &mut self,
        position: &Position,
        batch: &Rows,
        latest_model: &mut dyn Model,
        best_model: Option<&mut (dyn Model + '_)>,
    ) -> Result<()> {
        self.steps_since_attempt += 1;
        let is_step_due = self.manager.step_interval == Some(self.steps_since_attempt);
        if !is_step_due && !self.steps_since_attempt.is_multiple_of(self.steps_per_vote) {
            return Ok(());
        }
        let is_time_due = self.manager.step_interval.is_none() && Instant::now() >= self.next_save_time;
        let [is_due, should_stop] = self.collect_votes([is_step_due || is_time_due, self.manager.has_stop_signal()])?;
        if !is_due && !should_stop {
            return Ok(());
        }

        let attempt_start = Instant::now();
        let result = self.detector.check_model(self.job, latest_model, Some(batch)).and_then(|()| {
            match best_model.filter(|_| position.best_epoch().is_some()) {
                Some(best_model) => {
                    self.detector.check_model(self.job, best_model, None)?;
                    self.save_run(position, Weights::Best, best_model)
                }
                None => self.save_run(position, Weights::Latest, latest_model),
            }
        });
        let interval = if result.is_ok() { SAVE_INTERVAL } else { RETRY_INTERVAL };
        self.next_save_time = Instant::now() + interval.max(attempt_start.elapsed() * MIN_INTERVAL_RATIO);
        self.steps_since_attempt = 0;
        match result {
            Ok(()) if should_stop => Err(error!(
                Interrupted,
                "stopped, and saved {} in {}; the same command resumes",
                position.describe_progress(self.settings.epochs),
                self.manager.directory.display()
            )),
            Ok(()) => Ok(()),
            Err(cause) if !matches!(cause.kind(), ErrorKind::Io | ErrorKind::Full | ErrorKind::NotFinite) => Err(cause),
            Err(cause) if should_stop => {
                Err(error!(Interrupted, "stopped without saving: {}", self.add_error_context(cause)))
            }
            Err(cause) => {
                self.warn_of_failure(cause, "training continues, and the save will be retried");
                Ok(())
            }
        }
    }

    /// Records for the final save whether `latest_model` has diverged, in a run whose result is the best epoch.
    /// Collective.
    pub(crate) fn detect_final_divergence(&mut self, latest_model: &mut dyn Model) -> Result<()> {
        self.has_diverged = match self.detector.check_model(self.job, latest_model, None) {
            Ok(()) => false,
            Err(cause) if cause.kind() == ErrorKind::NotFinite => true,
            Err(cause) => return Err(cause),
        };
        Ok(())
    }

    /// Saves the end of training, unless the newest checkpoint already holds it. `result_model` is the run's result.
    ///
    /// # Errors
    /// `NotFinite` if the model has diverged, or the error of the last attempt if the retries time out.
    pub(crate) fn save_final(&mut self, position: &Position, result_model: &mut dyn Model) -> Result<()> {
        let is_current = |record: &RunRecord| record.position == *position && record.settings == *self.settings;
        if !self.saved_record.as_ref().is_some_and(is_current) {
            self.save_with_retries(position, result_model).map_err(|cause| self.add_error_context(cause))?;
        }
        self.manager.set_terminates_on_signal(true);
        Ok(())
    }

    /// Adds a hint to an error that divergence caused, and the position of the newest checkpoint to any `cause`.
    pub(crate) fn add_error_context(&self, cause: Error) -> Error {
        let cause = if cause.kind() == ErrorKind::NotFinite { cause.context(DIVERGENCE_HINT) } else { cause };
        let Some(record) = &self.saved_record else { return cause };
        let (directory, progress) = (self.manager.directory.display(), record.describe_progress());
        Error::new(cause.kind(), format_args!("{cause}; the checkpoint in {directory} remains at {progress}"))
    }

    fn save_with_retries(&mut self, position: &Position, result_model: &mut dyn Model) -> Result<()> {
        let validation_loss = position.best_epoch().and_then(|epoch| position.epochs[epoch - 1].validation);
        self.detector.check_result(self.job, result_model, validation_loss)?;
        let timeout = self.last_save_time.elapsed().clamp(MIN_FINAL_TIMEOUT, MAX_FINAL_TIMEOUT);
        let deadline = Instant::now() + timeout;
        self.last_error_kind = None;
        loop {
            let cause = match self.save_run(position, self.settings.result_weights(), result_model) {
                Err(cause) if matches!(cause.kind(), ErrorKind::Io | ErrorKind::Full) => cause,
                result => return result,
            };
            if self.collect_votes([Instant::now() >= deadline || self.manager.has_stop_signal()])? == [true] {
                return Err(cause.context("cannot save the trained model"));
            }
            self.warn_of_failure(cause, &format!("training has finished; retrying for {} s", timeout.as_secs()));
            thread::sleep(FINAL_RETRY_INTERVAL);
        }
    }

    /// Returns, for each of `conditions`, whether it holds on any worker.
    fn collect_votes<const N: usize>(&self, conditions: [bool; N]) -> Result<[bool; N]> {
        let mut votes = conditions.map(u32::from);
        if self.job.workers() > 1 {
            self.job.all_reduce(&mut votes, Reduce::Max)?;
        }
        Ok(votes.map(|vote| vote > 0))
    }

    /// Prints a warning on rank 0, unless the previous attempt failed with the same kind of error.
    fn warn_of_failure(&mut self, cause: Error, next_action: &str) {
        if self.last_error_kind.replace(cause.kind()) != Some(cause.kind()) && self.job.rank() == 0 {
            print_warning(format_args!("checkpoint not saved: {}; {next_action}", self.add_error_context(cause)));
        }
    }

    /// Saves all tables, with a record that names `result_model` as the model for `predict`.
    fn save_run(&mut self, position: &Position, weights: Weights, result_model: &dyn Model) -> Result<()> {
        let record = RunRecord {
            train: RECORD_VERSION,
            settings: self.settings.clone(),
            files: self.manager.files.clone(),
            position: position.clone(),
            seconds: self.total_duration().as_secs_f64(),
            weights,
            tables: result_model.tables().iter().map(|table| table.name().to_owned()).collect(),
            has_diverged: self.has_diverged,
        };
        let mut rank_data =
            serde_json::to_vec(&record).map_err(|cause| error!(Invalid, "cannot serialize the run record: {cause}"))?;
        // JSON has no infinity, so a record with an infinite loss could not be resumed.
        if self.collect_votes([RunRecord::parse(&rank_data).is_err()])? == [true] {
            return Err(error!(NotFinite, "the training loss is not finite"));
        }
        if self.job.rank() == 0 && !self.manager.catalog_bytes.is_empty() {
            rank_data.push(CATALOG_SEPARATOR);
            rank_data.extend_from_slice(&self.manager.catalog_bytes);
        }
        self.job.save(&self.manager.directory, &rank_data)?;
        (self.saved_record, self.last_save_time, self.last_error_kind) = (Some(record), Instant::now(), None);
        Ok(())
    }
}
