//! `train --checkpoint`, and the commands that read a checkpoint.

mod checkpointer;
mod divergence;
mod export;
mod inspect;
mod manager;
mod output;
mod predict;
mod recommend;
mod record;
mod saved_run;

pub(crate) use checkpointer::WorkerCheckpointer;
pub(crate) use divergence::{DIVERGENCE_HINT, DivergenceDetector};
pub(crate) use export::Export;
pub(crate) use inspect::{Inspect, combine_digests};
pub(crate) use manager::{CheckpointManager, CheckpointOptions, ResumedRun};
pub(crate) use predict::Predict;
pub(crate) use recommend::Recommend;
