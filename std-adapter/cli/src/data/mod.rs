//! Parses input files into shuffled batches of ids.
//!
//! A [`Schema`] maps a line to a label and ids; its columns are inferred from the first lines of the first file,
//! and its feature transform is fitted to a sample of all training files.
//! A [`Dataset`] scans its files, validates each row and records the offset of each block of rows. A [`BatchReader`]
//! then reads the blocks in a seeded order. Blocks and batches are sized in rows, never in bytes, so the delimiter,
//! quoting and line endings of a file do not affect the batches.

mod batch_reader;
mod catalog;
mod cells;
mod column_kind;
mod column_names;
mod columns;
mod dataset;
pub(crate) mod demo;
mod feature_scales;
mod hints;
mod id;
mod indexed_file;
mod input_file;
mod label;
mod label_statistics;
mod layout;
mod number;
mod numeric;
mod parse;
mod prediction;
mod random;
mod roles;
mod rows;
mod sample;
mod schema;
mod schema_inference;
mod source;
mod split;
mod transform;
mod unseen_ids;
mod user_list;

pub(crate) use batch_reader::BatchReader;
pub(crate) use catalog::Catalog;
pub(crate) use columns::ColumnOptions;
pub(crate) use dataset::{Dataset, DatasetOptions};
pub(crate) use label::{LabelCount, Task};
pub(crate) use label_statistics::LabelDistribution;
pub(crate) use prediction::{PredictionInput, PredictionOptions};
pub(crate) use rows::Rows;
pub(crate) use schema::{ColumnReport, Schema, SchemaVersion};
pub(crate) use source::ReadOptions;
pub(crate) use split::Subset;
pub(crate) use unseen_ids::UnseenIdSampler;
pub(crate) use user_list::read_user_list;
