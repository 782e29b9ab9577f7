//! The arguments of `embersync train`.

use std::path::PathBuf;

use clap::{Args, value_parser};

use super::cache::CacheOptions;
use crate::checkpoint::CheckpointOptions;
use crate::cluster::DeployFlags;
use crate::data::{ColumnOptions, ReadOptions};
use crate::model::{DeepOptions, LifecycleOptions, ModelName, OptimizerName};

/// The command-line options of `train`.
#[derive(Args, Clone, Debug)]
pub(crate) struct Options {
    /// Training files: delimited text, Parquet (a file or a directory), JSON Lines, or LIBSVM, libFM, libffm or Vowpal
    /// Wabbit lines; plain or compressed
    #[arg(value_name = "FILE", required_unless_present = "demo")]
    pub(crate) files: Vec<PathBuf>,
    /// Train on a generated click log
    #[arg(long, conflicts_with_all = ["files", "test"])]
    pub(crate) demo: bool,
    /// Evaluate the model on this file
    #[arg(long, value_name = "FILE", conflicts_with = "holdout")]
    pub(crate) test: Option<PathBuf>,
    /// Without --test, hold out this fraction of the rows and evaluate the model on it; 0 for no test
    #[arg(long, value_name = "FRACTION", default_value_t = 0.2, value_parser = parse_fraction)]
    pub(crate) holdout: f64,
    /// The model to train
    #[arg(long, default_value = "lr")]
    pub(crate) model: ModelName,
    /// Print one JSON object instead of the progress bar and the report
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) read: ReadOptions,

    /// Number of passes over the rows [default: stop when the validation loss no longer improves, and keep the best
    /// model]
    #[arg(long, value_name = "N", help_heading = TRAINING_HEADING, value_parser = value_parser!(u32).range(1..))]
    pub(crate) epochs: Option<u32>,
    /// Rows per step, over all workers [default: depends on the number of rows]
    #[arg(
        long,
        value_name = "N",
        help_heading = TRAINING_HEADING,
        value_parser = value_parser!(u32).range(1..=1 << 20)
    )]
    pub(crate) batch: Option<u32>,
    /// Factors per id [default: 32 for mf, else 8]
    #[arg(long, value_name = "N", help_heading = TRAINING_HEADING, value_parser = value_parser!(u16).range(1..=4096))]
    pub(crate) dim: Option<u16>,
    /// The optimizer [default: adagrad; adam for the deep models, whose wide part always uses ftrl]
    #[arg(long, value_name = "NAME", help_heading = TRAINING_HEADING)]
    pub(crate) optimizer: Option<OptimizerName>,
    /// The learning rate [default: depends on the optimizer and the number of ids in a row]
    #[arg(
        long,
        value_name = "X",
        help_heading = TRAINING_HEADING,
        value_parser = parse_learning_rate,
        allow_negative_numbers = true
    )]
    pub(crate) lr: Option<f32>,
    /// The random seed for the held-out rows, the batch order and the initial weights
    #[arg(long, value_name = "N", help_heading = TRAINING_HEADING, default_value_t = 0)]
    pub(crate) seed: u64,

    /// Number of workers, which split each step's rows
    #[arg(
        long,
        value_name = "N",
        help_heading = JOB_HEADING,
        default_value_t = 1,
        value_parser = value_parser!(u16).range(1..=256)
    )]
    pub(crate) workers: u16,
    /// Number of servers, which shard each table [default: 1; in one process, one for each device]
    #[arg(long, value_name = "N", help_heading = JOB_HEADING, value_parser = value_parser!(u16).range(1..=64))]
    pub(crate) servers: Option<u16>,

    #[command(flatten)]
    pub(crate) deploy: DeployFlags,

    #[command(flatten)]
    pub(crate) cache: CacheOptions,

    #[command(flatten)]
    pub(crate) checkpoints: CheckpointOptions,

    #[command(flatten)]
    pub(crate) deep: DeepOptions,

    #[command(flatten)]
    pub(crate) lifecycle: LifecycleOptions,

    #[command(flatten)]
    pub(crate) columns: ColumnOptions,
}

const TRAINING_HEADING: &str = "Training";
const JOB_HEADING: &str = "Job";

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..1.0).contains(value)).ok_or("expected a number >= 0 and < 1, such as 0.2")
}

fn parse_learning_rate(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|lr| (0.0..f32::INFINITY).contains(lr))
        .ok_or("expected a finite number >= 0, such as 0.05")
}
