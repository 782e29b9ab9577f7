//! A table with its optimizer, without a worker, server or link.
//!
//! It runs the code of a server's shard, so the same calls give results that are bit-identical to those of a job with
//! one worker, and it saves the format of a job's snapshot. The module re-exports what a typical program needs.
//!
//! ```
//! use embersync_core::standalone::*;
//!
//! const SPEC: TableSpec = TableSpec::hashed(2).with_optimizer(Optimizer::Sgd(Sgd { momentum: 0.0 }), 0.5);
//! const CONFIG: TableConfig = TableConfig::new(SPEC, 100, 8);
//! let mut arena = Arena::<{ CONFIG.storage_bytes() }>::EMPTY;
//! let (mut table, mut row) = (Table::new("items", CONFIG, arena.memory())?, [0.0; 2]);
//! table.push(&[7], &[1.0, -2.0])?;
//! table.step()?;
//! table.pull(&[7], &mut row)?;
//! assert_eq!(row, [-0.5, 1.0]);
//! # Ok::<(), embersync_core::Error>(())
//! ```

mod config;
mod persistence;
mod table;

pub use config::TableConfig;
pub use table::Table;

pub use crate::Result;
pub use crate::memory::Arena;
pub use crate::optim::{Adagrad, Adam, Ftrl, LazyAdam, NesterovSgd, Optimizer, RowwiseAdagrad, Sgd};
pub use crate::table::{Content, Init, TableSpec};
