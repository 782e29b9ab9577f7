//! Groups: barriers, and collective operations on arrays.
//!
//! A [`Collective`] describes one operation. A [`SharedGroup`] runs it between threads, in place on the callers'
//! arrays, and a [`LinkedGroup`] runs it over links; the results are bit-identical. A [`Registry`] looks up a shared
//! group by its key.
//!
//! Every collective is also a barrier, at which the members verify that they all called the same operation.

mod collective;
mod contributions;
mod integer_mean;
mod linked;
mod reduce;
mod registry;
mod route;
#[allow(unsafe_code)]
mod shared;

pub use collective::Collective;
pub use contributions::Contributions;
pub use linked::LinkedGroup;
pub use reduce::{Element, Reduce};
pub use registry::Registry;
pub use shared::{SharedGroup, SyncPoint};

use core::ops::Range;

use crate::{Error, Name, Result, ensure, error};

/// The maximum size of a group.
pub const MAX_MEMBERS: usize = 4096;

fn check_size(key: &str, size: usize) -> Result<()> {
    ensure!(
        (1..=MAX_MEMBERS).contains(&size),
        Invalid("group size is out of range"),
        "group '{key}': size {size} is not in 1..={MAX_MEMBERS}"
    );
    Ok(())
}

fn check_rank(key: &str, rank: usize, size: usize) -> Result<()> {
    ensure!(rank < size, Invalid("rank is out of range"), "group '{key}' of {size} members has no rank {rank}");
    Ok(())
}

fn build_member_left_error(key: &Name, rank: usize) -> Error {
    error!(PeerLost("a member left the group"), "group '{key}': rank {rank} left")
}

/// Returns the byte range that `rank` computes, of an array of `len` bytes in a group of `size` members. Ranges start
/// at multiples of the cache line size.
fn partition_range(len: usize, rank: usize, size: usize) -> Range<usize> {
    let partition_len = len.div_ceil(size).next_multiple_of(64);
    (partition_len * rank).min(len)..(partition_len * (rank + 1)).min(len)
}
