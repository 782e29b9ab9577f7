//! The state of a training run that a checkpoint stores beside the tables.

mod position;
mod settings;

pub(crate) use position::{EpochLosses, Position};
pub(crate) use settings::Settings;
