//! A checkpoint of `train`, opened for inference.

use std::path::Path;

use embersync::{Checkpoint, Job, Result, ensure};

use super::output::print_note;
use super::record::{MAX_CATALOG_RATINGS, RunRecord, split_rank_data};
use crate::data::Catalog;
use crate::model::{Model, ModelName};

pub(super) struct SavedRun {
    checkpoint: Checkpoint,
    pub(super) record: RunRecord,
    /// The data of rank 0.
    rank_data: Vec<u8>,
}

impl SavedRun {
    /// Opens the newest checkpoint in `directory`, or the checkpoint that it is.
    pub(super) fn open(directory: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(directory)?;
        let rank_data = checkpoint.ranks()?.into_iter().next();
        let record =
            RunRecord::parse_required(rank_data.as_ref()).map_err(|cause| cause.context(directory.display()))?;
        Ok(Self { checkpoint, record, rank_data: rank_data.unwrap_or_default() })
    }

    /// Returns the users and items of an `mf` run.
    pub(super) fn parse_catalog(&self) -> Result<Catalog> {
        let (settings, (_, catalog_bytes)) = (&self.record.settings, split_rank_data(&self.rank_data));
        ensure!(
            settings.model.name == ModelName::Mf && !settings.schema.fields.is_empty(),
            Mismatch,
            "recommendations require a run of `train --model mf` on a user and an item column"
        );
        ensure!(
            !catalog_bytes.is_empty(),
            Mismatch,
            "the checkpoint has no item names, because it has record version 1 or over {MAX_CATALOG_RATINGS} ratings"
        );
        Catalog::from_bytes(catalog_bytes, &settings.schema)
    }

    /// Loads the run's result into `job`. Prints a note if training has not finished.
    pub(super) fn load_model<'a>(&self, job: &'a Job) -> Result<Box<dyn Model + 'a>> {
        let Self { checkpoint, record, .. } = self;
        if !record.position.is_finished(record.settings.epochs) {
            print_note(format_args!("training has not finished: the checkpoint is at {}", record.describe_progress()));
        }
        let model = record.settings.model.open_model(job, record.weights)?;
        job.load_weights_of(checkpoint.path(), &Vec::from_iter(record.tables.iter().map(String::as_str)))?;
        Ok(model)
    }
}
