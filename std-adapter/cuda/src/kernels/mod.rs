//! The kernels, which compile both to PTX and for the emulator. All optimizer arithmetic in them is core's.
//!
//! A launch takes an array of arguments, usually one for each table, and runs the same number of blocks on each.
//! The script `ptx` regenerates `kernels.ptx` after a change to this module or to the code of core that it calls.

pub(crate) mod array;
pub(crate) mod bags;
pub(crate) mod block;
pub(crate) mod entries;
pub(crate) mod fault;
pub(crate) mod group;
pub(crate) mod lookup;
pub(crate) mod maintenance;
pub(crate) mod row_lists;
pub(crate) mod rule;
mod sort;
pub(crate) mod sum;
pub(crate) mod table;
pub(crate) mod update;
