//! The byte ranges of an array that each link carries.
//!
//! In each collective a link carries two sections. The first is the input for the receiver's output range, which is the
//! part of the result that it computes. The second is the result for the sender's output range. For a small array every
//! output range is the whole array, and the second section is empty. A large array is partitioned, so that no member
//! sends more than twice its length at any group size.

use core::ops::Range;

use super::collective::Operation;
use super::{Collective, partition_range};

/// An array is split if sending all of it to every other member would take more bytes than this.
const SPLIT_THRESHOLD_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) struct Route {
    size: usize,
    len: usize,
    is_split: bool,
    /// In a broadcast, the only member that has input.
    root: Option<usize>,
}

impl Route {
    pub(super) fn new(collective: &Collective<'_, '_>, size: usize) -> Self {
        let len = collective.array().len();
        // Between two members, splitting saves no bytes.
        let is_large = size > 2 && len.saturating_mul(size - 1) > SPLIT_THRESHOLD_BYTES;
        match collective.operation {
            Operation::AllReduce(..) => Self { size, len, is_split: is_large, root: None },
            Operation::Broadcast(_, root) => Self { size, len, is_split: is_large, root: Some(root) },
            Operation::Barrier | Operation::AllGather(_) => Self { size, len, is_split: false, root: None },
        }
    }

    /// The route for a sender whose array has `len` bytes. Lengths differ only in an all-gather.
    pub(super) fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    pub(super) fn is_split(self) -> bool {
        self.is_split
    }

    /// The byte range whose result `rank` computes.
    pub(super) fn compute_output_range(self, rank: usize) -> Range<usize> {
        if self.is_split { partition_range(self.len, rank, self.size) } else { 0..self.len }
    }

    /// The bytes of the array that `from` sends to `to`, in order.
    pub(super) fn get_sections(self, from: usize, to: usize) -> Sections {
        let sends_input = self.root.is_none_or(|root| root == from);
        let sends_result = self.is_split && self.root != Some(to);
        Sections([
            if sends_input { self.compute_output_range(to) } else { 0..0 },
            if sends_result { self.compute_output_range(from) } else { 0..0 },
        ])
    }
}

pub(super) struct Sections([Range<usize>; 2]);

impl Sections {
    pub(super) fn len(&self) -> usize {
        self.0[0].len() + self.0[1].len()
    }

    /// Whether the byte at `offset` in the concatenated sections is in the first.
    pub(super) fn is_in_first(&self, offset: usize) -> bool {
        offset < self.0[0].len()
    }

    /// The remainder of the section that contains `offset` of the concatenated sections.
    pub(super) fn compute_remaining_range(&self, offset: usize) -> Range<usize> {
        let [first, second] = &self.0;
        if self.is_in_first(offset) {
            first.start + offset..first.end
        } else {
            second.start + (offset - first.len())..second.end
        }
    }
}
