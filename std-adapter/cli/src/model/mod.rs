//! The models. Their weights are stored in the tables of a job, so a model holds only handles and scratch buffers.

mod deep;
mod factorization;
mod factory;
#[allow(unsafe_code)]
mod gemm;
mod interface;
mod lifecycle;
mod objective;
mod optimizer;
mod pairwise;
mod ranker;
mod settings;
mod softmax;

pub(crate) use deep::DeepOptions;
pub(crate) use interface::Model;
pub(crate) use lifecycle::LifecycleOptions;
pub(crate) use objective::Objective;
pub(crate) use optimizer::OptimizerName;
pub(crate) use ranker::{Ranker, assign_popularity};
pub(crate) use settings::{DeepSettings, ModelName, ModelSettings, Weights};
