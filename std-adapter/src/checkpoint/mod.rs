//! Checkpoints: saving and loading a job, and reading saved tables without one.
//!
//! ```
//! use embersync::{Adam, Checkpoint, Job, TableSpec};
//! # let directory = std::env::temp_dir().join(format!("embersync-example-{}", std::process::id()));
//!
//! let job = Job::local()?;
//! let items = job.table("items", TableSpec::hashed(2).optimizer(Adam::default(), 0.1))?;
//! if job.claim(&directory)?.is_some() {
//!     job.load(&directory)?;
//! }
//! items.push(&[7], &[1.0, -1.0])?;
//! job.step()?;
//! job.save(&directory, b"data loader position")?;
//! job.finish()?;
//!
//! let mut row = [0.0; 2];
//! Checkpoint::open(&directory)?.table("items")?.pull(&[7], &mut row)?;
//! assert!(row[0] < 0.0 && row[1] > 0.0);
//! # std::fs::remove_dir_all(directory).unwrap();
//! # Ok::<(), embersync::Error>(())
//! ```

pub(crate) mod allocation;
pub(crate) mod base;
mod chains;
pub(crate) mod compaction;
pub(crate) mod counts;
mod directory;
pub(crate) mod draft;
pub(crate) mod export;
mod export_options;
mod files;
mod frozen;
pub(crate) mod frozen_rows;
#[allow(unsafe_code)]
mod lock;
pub(crate) mod manifest;
mod mapped;
pub(crate) mod origin;
mod part_layout;
#[allow(unsafe_code)]
pub(crate) mod part_reader;
pub(crate) mod part_writer;
pub(crate) mod parts;
pub(crate) mod pipeline;
pub(crate) mod probe;
pub(crate) mod progress;
pub(crate) mod reader;
mod repeats;
pub(crate) mod saved;
mod settings;
mod tensors;
pub(crate) mod validation;
pub(crate) mod writer;

pub use export_options::{ExportDtype, ExportOptions};
pub use frozen::FrozenTable;
pub use manifest::VERSION;
pub use reader::Checkpoint;
pub use saved::SavedTable;
