//! One member's buffers for an all-gather.

use core::ops::Range;

use bytemuck::{Pod, cast_slice};

use crate::debug::impl_debug;
use crate::memory::{Buffer, Memory};
use crate::{Result, ensure};

/// The arrays of one round. It holds this member's after [`contribute`](Self::contribute), all members' after
/// [`Collective::all_gather`](super::Collective::all_gather), and none after [`reset`](Self::reset).
pub struct Contributions<'m> {
    stage: Stage,
    element_size: u32,
    local: Buffer<'m, u8>,
    /// The other members' arrays in order of arrival, each at a multiple of 8 bytes.
    remote: Buffer<'m, u8>,
    /// The range of each rank's array in `remote`, and `None` for this member.
    ranges: Buffer<'m, Option<Range<usize>>>,
}

impl_debug!([] Contributions<'_> { stage, element_size });

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Empty,
    Contributed,
    Gathered,
}

impl<'m> Contributions<'m> {
    /// Creates buffers in `memory` for `size` members that contribute up to `max_bytes` each.
    ///
    /// # Errors
    /// `Full` if `memory` is too small.
    pub fn new(memory: &mut Memory<'m>, size: usize, max_bytes: usize) -> Result<Self> {
        let remote_bytes = (max_bytes.saturating_add(7) / 8 * 8).saturating_mul(size.saturating_sub(1));
        let (local, remote, ranges) =
            (memory.buffer(max_bytes)?, memory.buffer(remote_bytes)?, memory.filled(size, None)?);
        Ok(Self { stage: Stage::Empty, element_size: 0, local, remote, ranges })
    }

    /// Copies `values` as this member's array. Its length may differ from the other members'.
    ///
    /// # Errors
    /// `Invalid` if this round already has a contribution, and `Full` if `values` exceeds `max_bytes`.
    pub fn contribute<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        const { assert!(align_of::<T>() <= 8 && size_of::<T>() > 0 && size_of::<T>() < 1 << 24) };
        ensure!(self.stage == Stage::Empty, Invalid, "contribute was called twice without a reset");
        self.local.extend_from_slice(cast_slice(values))?;
        (self.stage, self.element_size) = (Stage::Contributed, size_of::<T>() as u32);
        Ok(())
    }

    /// Whether this member has contributed and the all-gather has not completed.
    pub fn is_gather_pending(&self) -> bool {
        self.stage == Stage::Contributed
    }

    /// Returns all members' arrays, in rank order.
    ///
    /// # Errors
    /// `Invalid` if the all-gather has not completed, or `T` differs in size from the contributed type.
    pub fn collect<T: Pod>(&self) -> Result<impl ExactSizeIterator<Item = &[T]> + Clone> {
        const { assert!(align_of::<T>() <= 8) };
        ensure!(self.stage == Stage::Gathered, Invalid, "collect was called before contribute");
        let (contributed_size, requested_size) = (self.element_size as usize, size_of::<T>());
        ensure!(
            contributed_size == requested_size,
            Invalid("collect requested another element size"),
            "collect requested an element size of {requested_size} bytes, but the contributed size is \
             {contributed_size}"
        );
        Ok(self.ranges.iter().map(|range| match range.clone().map_or(&self.local[..], |range| &self.remote[range]) {
            // An empty buffer is not aligned.
            [] => &[],
            bytes => cast_slice(bytes),
        }))
    }

    /// Ends the round, and keeps the capacity.
    pub fn reset(&mut self) {
        self.stage = Stage::Empty;
        self.local.clear();
        self.remote.clear();
        self.ranges.fill(None);
    }

    pub(super) fn element_size(&self) -> u32 {
        self.element_size
    }

    pub(super) fn local(&self) -> &[u8] {
        &self.local
    }

    pub(super) fn check_ready(&self, key: &str, size: usize) -> Result<()> {
        ensure!(
            self.is_gather_pending(),
            Invalid("all-gather was called before contribute"),
            "group '{key}': all-gather was called before contribute"
        );
        ensure!(
            self.ranges.len() == size,
            Invalid("contributions are for another group size"),
            "group '{key}' has {size} members, but the contributions are for {}",
            self.ranges.len()
        );
        Ok(())
    }

    /// Returns the buffer for the `len` bytes of `rank`. The first call for a rank allocates it.
    pub(super) fn get_buffer(&mut self, rank: usize, len: usize) -> Result<&mut [u8]> {
        let range = match self.ranges[rank].clone() {
            Some(range) => range,
            None => {
                let start = self.remote.len().next_multiple_of(8);
                self.remote.resize_for_overwrite(start.saturating_add(len))?;
                self.ranges[rank].insert(start..start + len).clone()
            }
        };
        let is_valid_len = range.len() == len && len.is_multiple_of(self.element_size as usize);
        ensure!(
            is_valid_len,
            Corrupt("a contribution has an invalid length"),
            "rank {rank} contributed {len} bytes, which is not a multiple of the element size"
        );
        Ok(&mut self.remote[range])
    }

    pub(super) fn mark_gathered(&mut self) {
        self.stage = Stage::Gathered;
    }
}
