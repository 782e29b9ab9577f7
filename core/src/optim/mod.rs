//! The optimizers: their settings, their kernels, and the history from which idle rows catch up.
//!
//! In the update rules, `g` is a row's reduced gradient and `t` is the table's step, counted from 1.
//! [`apply_gradients`] runs an optimizer on the caller's own slices, without a table.

mod custom;
mod drift;
mod history;
mod horizon;
mod settings;
mod slices;
mod stamp;
mod timeline;
mod update;
mod warm_start;

pub use custom::{CustomOptimizer, OptimizerSignature};
pub(crate) use custom::{CustomOptimizerRef, OptimizerRegistry};
pub(crate) use history::{History, check_stamp_range};
pub use history::{HistoryEntry, HistoryParameters, HistoryView};
pub use settings::{Adagrad, Adam, Ftrl, LazyAdam, NesterovSgd, Optimizer, RowwiseAdagrad, Sgd};
pub use slices::apply_gradients;
pub(crate) use stamp::write_stamp;
pub use timeline::{Rates, Timeline};
pub use update::{ColumnUpdate, MAX_GRADIENT, StepCoefficients, Update};
pub(crate) use update::{RowBlock, check_gradients};
