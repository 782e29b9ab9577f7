//! Creates the model that [`ModelSettings`] describe.

use embersync::{Job, Result};

use super::deep::DeepModel;
use super::factorization::FactorizationModel;
use super::interface::{Model, TableFactory};
use super::settings::{ModelName, ModelSettings, Weights};

impl ModelSettings {
    /// Declares the table set `weights` in `job`, or attaches to it if it exists, and returns the model that uses it.
    pub(crate) fn open_model<'a>(&self, job: &'a Job, weights: Weights) -> Result<Box<dyn Model + 'a>> {
        self.open_model_on_devices(job, weights, 1)
    }

    /// Like [`Self::open_model`], but runs the layers of a deep model on `device_count` threads.
    pub(crate) fn open_model_on_devices<'a>(
        &self,
        job: &'a Job,
        weights: Weights,
        device_count: usize,
    ) -> Result<Box<dyn Model + 'a>> {
        let factory = TableFactory { job, weights, seed: self.seed, lifecycle: self.lifecycle.to_lifecycle() };
        match self.name {
            ModelName::Lr | ModelName::Fm | ModelName::Mf => Ok(Box::new(FactorizationModel::new(&factory, self)?)),
            ModelName::WideDeep | ModelName::Deepfm => Ok(Box::new(DeepModel::new(&factory, self, device_count)?)),
        }
    }
}
