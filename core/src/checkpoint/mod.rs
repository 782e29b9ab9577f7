//! Saving and loading whole tables.
//!
//! A stored table consists of a [`TableHeader`], the learning rates of its most recent steps, and its written rows.
//! [`TableTransfer`] reads and writes these parts, or all of them as one `embedded-io` stream, which suits flash
//! memory. [`Transfer`] implements it for a worker's table. [`Decoder`] and [`Frozen`] use a stored table without a
//! job. `docs/checkpoints.md` specifies the formats.

mod activities;
mod frozen;
mod header;
mod missing_rows;
mod record_decoder;
mod stream;
mod table_transfer;
mod worker_transfer;

pub(crate) use activities::{fill_counts, pull_stored_rows, split_counts};
pub use frozen::{Decoder, Frozen};
pub use header::{TableHeader, VERSION, check_version};
pub use missing_rows::MissingRows;
pub use record_decoder::{RecordDecoder, SaveHistory};
pub use stream::{StreamReader, TransferBuffer};
pub use table_transfer::TableTransfer;
pub(crate) use table_transfer::{load_stream, save_stream};
pub use worker_transfer::{Blocking, Runner, Transfer};

pub use crate::simd::prefetch;
