//! `wide-deep` and `deepfm`. The score is the sum of a weight for each id, dense layers over the field embeddings and,
//! in `deepfm`, the dot products of all pairs of field embeddings.
//!
//! A step pulls all tables in one round trip, directly into the buffers of the network. The update callback pushes each
//! gradient while the rest of the backward pass runs.

mod graph;
mod layers;
mod options;
mod pooling;
mod runner;
#[cfg(test)]
mod tests;

pub(crate) use options::DeepOptions;
pub(super) use runner::DeepModel;
