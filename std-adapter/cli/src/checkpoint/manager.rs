//! The checkpoint options of `train`, and resuming from a checkpoint.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use clap::value_parser;
use embersync::{Checkpoint, Job, Result, ensure, error};
use signal_hook::flag;

use super::output::{print_note, print_status};
use super::record::{Fingerprint, MAX_CATALOG_RATINGS, RunRecord};
use crate::data::{Catalog, Dataset, SchemaVersion, Task};
use crate::model::{Model, Weights};
use crate::signals::list_stop_signals;
use crate::state::Settings;

/// A rank's data is limited to 1 GiB, including the record.
const MAX_CATALOG_BYTES: usize = 1000 << 20;

/// The command-line options for checkpoints.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Checkpoints")]
pub(crate) struct CheckpointOptions {
    /// Save to this directory periodically, at the end, and on Ctrl-C, SIGTERM or SIGHUP; the same command resumes
    /// from it
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Save after this many steps [default: every three minutes]
    #[arg(long, value_name = "STEPS", requires = "checkpoint", value_parser = value_parser!(u64).range(1..))]
    checkpoint_every: Option<u64>,
    /// Keep this many of the run's newest checkpoints [default: 2]
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = value_parser!(u32).range(1..))]
    max_checkpoints: Option<u32>,
}

/// What a run inherits from the checkpoint that it resumes, and needs before it reads its files.
#[derive(Clone, Copy, Default)]
pub(crate) struct ResumedRun {
    pub(crate) has_validation: bool,
    pub(crate) schema_version: SchemaVersion,
}

impl ResumedRun {
    /// Returns rank 0's value. Collective.
    pub(crate) fn broadcast(self, job: &Job) -> Result<Self> {
        let mut flags = [self.has_validation, self.schema_version == SchemaVersion::V1].map(u32::from);
        job.broadcast(&mut flags, 0)?;
        let schema_version = if flags[1] == 1 { SchemaVersion::V1 } else { SchemaVersion::V2 };
        Ok(Self { has_validation: flags[0] == 1, schema_version })
    }
}

impl CheckpointOptions {
    /// Reads the newest checkpoint in the directory. An unreadable checkpoint yields a new run's values, and
    /// [`CheckpointManager::resume_run`] reports the error.
    pub(crate) fn read_resumed_run(&self) -> ResumedRun {
        let read_record = |directory| RunRecord::parse_required(Checkpoint::open(directory)?.ranks()?.first());
        let record = self.checkpoint.as_ref().and_then(|directory| read_record(directory).ok());
        record.map_or_default(|RunRecord { settings, .. }| ResumedRun {
            has_validation: settings.result_weights() == Weights::Best,
            schema_version: settings.schema.version,
        })
    }
}

/// The checkpoint state that all workers of one process share.
pub(crate) struct CheckpointManager {
    pub(super) directory: PathBuf,
    /// The number of steps between saves, or `None` to save by time.
    pub(super) step_interval: Option<u64>,
    pub(super) files: Vec<Fingerprint>,
    /// The serialized users and items of an `mf` run, or empty.
    pub(super) catalog_bytes: Vec<u8>,
    max_checkpoints: Option<u32>,
    has_stop_signal: Arc<AtomicBool>,
    /// Whether a stop signal has its default action, as it does while there is nothing to save.
    terminates_on_signal: Arc<AtomicBool>,
}

impl CheckpointManager {
    /// Hashes the files of `data`, and installs the signal handlers. `catalog` is that of `data`, if it has been read.
    /// Returns `None` without `--checkpoint`.
    pub(crate) fn new(options: &CheckpointOptions, data: &Dataset, catalog: Option<&Catalog>) -> Result<Option<Self>> {
        let Some(directory) = options.checkpoint.clone() else { return Ok(None) };
        let to_fingerprint = |(name, hash)| Fingerprint { name, xxh3: format!("{hash:032x}") };
        let has_ratings = data.schema().task() == Task::Rating && !data.schema().fields.is_empty();
        let catalog_bytes = match catalog {
            Some(catalog) => catalog.to_bytes(),
            None if has_ratings && data.row_count() <= MAX_CATALOG_RATINGS => Catalog::from_dataset(data)?.to_bytes(),
            None => Vec::new(),
        };
        ensure!(
            catalog_bytes.len() <= MAX_CATALOG_BYTES,
            Full,
            "the users and their items take {} bytes, and a checkpoint holds {MAX_CATALOG_BYTES}",
            catalog_bytes.len()
        );
        let manager = Self {
            directory,
            step_interval: options.checkpoint_every,
            catalog_bytes,
            files: data.hash_files().map(|file| file.map(to_fingerprint)).collect::<Result<_>>()?,
            max_checkpoints: options.max_checkpoints,
            has_stop_signal: Arc::default(),
            terminates_on_signal: Arc::new(true.into()),
        };
        for signal in list_stop_signals() {
            flag::register_conditional_default(signal, manager.terminates_on_signal.clone())
                .and_then(|_| flag::register(signal, manager.has_stop_signal.clone()))
                .map_err(|cause| error!(Io, "cannot install a handler for signal {signal}: {cause}"))?;
        }
        Ok(Some(manager))
    }

    pub(super) fn has_stop_signal(&self) -> bool {
        self.has_stop_signal.load(SeqCst)
    }

    pub(super) fn set_terminates_on_signal(&self, terminates: bool) {
        self.terminates_on_signal.store(terminates, SeqCst);
    }

    /// Locks the directory and, if it has a checkpoint, loads it into `job` and returns this worker's record. The
    /// tables of `model` keep the learning rates that they were declared with. Collective.
    ///
    /// # Errors
    /// `Mismatch` if a run with `settings` cannot continue the saved one.
    pub(super) fn resume_run(&self, job: &Job, settings: &Settings, model: &dyn Model) -> Result<Option<RunRecord>> {
        if let Some(count) = self.max_checkpoints {
            job.set_max_checkpoints(count as usize)?;
        }
        let Some(rank_data) = job.claim(&self.directory)? else { return Ok(None) };
        let directory = self.directory.display();
        let record = RunRecord::parse_required(rank_data.get(job.rank()).or(rank_data.first()))
            .map_err(|cause| cause.context(&directory))?;
        let differences = record.list_differences(settings, &self.files).join("; ");
        ensure!(
            differences.is_empty(),
            Mismatch,
            "{directory} holds another run: {differences}. Use another directory, or remove this one to restart. \
             A run can continue with more --epochs, and with another --lr while epochs remain"
        );

        let tables = model.tables();
        let learning_rates = tables.iter().map(|table| Ok(table.spec()?.lr)).collect::<Result<Vec<_>>>()?;
        job.load(&self.directory)?;
        tables.iter().zip(learning_rates).try_for_each(|(table, lr)| table.set_lr(lr))?;
        if job.rank() == 0 {
            print_status(format_args!("Resuming from {directory} at {}", record.describe_progress()));
            let (saved_lr, lr) = (record.settings.model.lr, settings.model.lr);
            if saved_lr != lr {
                print_note(format_args!("--lr changes from {saved_lr} to {lr}"));
            }
            if record.should_rewind(settings) {
                print_note(format_args!("the last epochs diverged, so training continues from the best epoch"));
            }
        }
        Ok(Some(record))
    }
}
