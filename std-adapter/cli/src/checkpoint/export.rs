//! `embersync export`.

use std::path::PathBuf;

use embersync::checkpoint::{ExportDtype, ExportOptions};
use embersync::{Checkpoint, Result, error};

use super::output::print_note;
use super::record::RunRecord;
use crate::model::Weights;

/// The metadata key of the schema, which maps the cells of a row to ids and values.
const SCHEMA_KEY: &str = "embersync.train";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Dtype {
    /// The exact weights
    F32,
    /// Half precision
    F16,
    /// bfloat16
    Bf16,
    /// A byte for each weight, and a scale and a minimum for each row, as torch's quantized embedding bag reads them
    Int8,
}

#[derive(clap::Args)]
pub(crate) struct Export {
    /// A checkpoint directory, or one checkpoint inside it
    #[arg(value_name = "DIR")]
    checkpoint: PathBuf,
    /// The safetensors file to write
    #[arg(value_name = "OUT")]
    output_file: PathBuf,
    /// The type of the weights
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    dtype: Dtype,
}

impl Export {
    pub(crate) fn run(&self) -> Result<()> {
        let checkpoint = Checkpoint::open(&self.checkpoint)?;
        let record = checkpoint.ranks()?.first().and_then(|rank_data| RunRecord::parse(rank_data).ok()?);
        let mut options = ExportOptions::default().dtype(match self.dtype {
            Dtype::F32 => ExportDtype::F32,
            Dtype::F16 => ExportDtype::F16,
            Dtype::Bf16 => ExportDtype::Bf16,
            Dtype::Int8 => ExportDtype::Int8,
        });
        if let Some(record) = &record {
            let json = serde_json::to_string(&record.settings.schema);
            options =
                options.metadata(SCHEMA_KEY, json.map_err(|cause| error!(Io, "cannot serialize the schema: {cause}"))?);
        }
        checkpoint.export_with(&self.output_file, &options)?;
        if let Some(RunRecord { weights: Weights::Best, tables, .. }) = record {
            print_note(format_args!(
                "the model that `predict` uses is {}; the other tables hold the latest training state",
                tables.join(", ")
            ));
        }
        Ok(())
    }
}
