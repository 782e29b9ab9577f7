//! The layers of the deep models.

mod batch_norm;
mod dense;
mod elementwise;
mod interactions;
#[cfg(test)]
mod tests;
mod vector;

pub(super) use batch_norm::{BatchNorm, MOMENTUM};
pub(super) use dense::{Dense, DenseHalf};
pub(super) use elementwise::{Loss, Relu, Sum};
pub(super) use interactions::Interactions;
