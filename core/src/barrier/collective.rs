//! One operation that all members of a group call together.

use core::fmt;

use bytemuck::{Pod, cast_slice_mut};
use fearless_simd::Level;

use super::reduce::{ELEMENT_NAMES, Kernel};
use super::{Contributions, Element, Reduce, check_rank};
use crate::debug::impl_debug;
use crate::{Result, ensure};

/// A collective operation, with this member's array.
pub struct Collective<'a, 'm> {
    code: u32,
    pub(super) operation: Operation<'a, 'm>,
}

impl_debug!([] Collective<'_, '_> { code });

pub(super) enum Operation<'a, 'm> {
    Barrier,
    AllReduce(&'a mut [u8], Kernel),
    Broadcast(&'a mut [u8], usize),
    AllGather(&'a mut Contributions<'m>),
}

// The low byte of an operation code, which is part of the protocol. The higher bytes hold the operation's parameters.
const BARRIER: u32 = 0;
const ALL_REDUCE: u32 = 1;
const BROADCAST: u32 = 2;
const ALL_GATHER: u32 = 3;

impl<'a, 'm> Collective<'a, 'm> {
    /// Waits until all members have arrived.
    pub fn barrier() -> Self {
        Self { code: BARRIER, operation: Operation::Barrier }
    }

    /// Replaces `values` with their element-wise reduction by `rule` over all members, in rank order.
    pub fn all_reduce<T: Element>(values: &'a mut [T], rule: Reduce) -> Self {
        let code = ALL_REDUCE | (rule as u32) << 8 | u32::from(T::CODE) << 16;
        Self { code, operation: Operation::AllReduce(cast_slice_mut(values), Kernel::new::<T>(rule)) }
    }

    /// Replaces `values` with those of the rank `root`.
    pub fn broadcast<T: Pod>(values: &'a mut [T], root: usize) -> Self {
        Self { code: BROADCAST | (root as u32) << 8, operation: Operation::Broadcast(cast_slice_mut(values), root) }
    }

    /// Copies the other members' contributions into `contributions`, which holds this member's.
    pub fn all_gather(contributions: &'a mut Contributions<'m>) -> Self {
        let code = ALL_GATHER | contributions.element_size() << 8;
        Self { code, operation: Operation::AllGather(contributions) }
    }

    /// Selects the vector instructions of `level`. The result does not depend on them.
    #[must_use]
    pub fn with_level(mut self, level: Level) -> Self {
        if let Operation::AllReduce(_, kernel) = &mut self.operation {
            kernel.level = level;
        }
        self
    }

    /// Validates the operation for the group `key` of `size` members.
    ///
    /// # Errors
    /// `Invalid` if a broadcast's root is not a rank, or an all-gather has no contribution. The group stays usable.
    pub fn check(&self, key: &str, size: usize) -> Result<()> {
        match &self.operation {
            Operation::Broadcast(_, root) => check_rank(key, *root, size),
            Operation::AllGather(contributions) => contributions.check_ready(key, size),
            _ => Ok(()),
        }
    }

    pub(super) fn signature(&self) -> Signature {
        Signature { code: self.code, len: self.array().len() as u64 }
    }

    /// This member's input.
    pub(super) fn array(&self) -> &[u8] {
        match &self.operation {
            Operation::Barrier => &[],
            Operation::AllReduce(values, _) | Operation::Broadcast(values, _) => values,
            Operation::AllGather(contributions) => contributions.local(),
        }
    }
}

/// The values that members compare to verify that they called the same operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Signature {
    pub(super) code: u32,
    /// The length of the member's array, in bytes.
    pub(super) len: u64,
}

impl Signature {
    /// Compares the signatures of two ranks. The error message does not depend on the order of the arguments.
    #[inline]
    pub(super) fn check_same(key: &str, one: (usize, Self), other: (usize, Self)) -> Result<()> {
        let ((low_rank, first), (high_rank, second)) = if one.0 < other.0 { (one, other) } else { (other, one) };
        let allows_any_len = matches!(first.code & 0xff, BARRIER | ALL_GATHER);
        ensure!(
            first.code == second.code && (allows_any_len || first.len == second.len),
            Mismatch("members called different collectives"),
            "group '{key}': rank {low_rank} called {first}, and rank {high_rank} {second}"
        );
        Ok(())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [kind, rule, element, _] = self.code.to_le_bytes().map(usize::from);
        match (kind as u32, Reduce::NAMES.get(rule), ELEMENT_NAMES.get(element)) {
            (BARRIER, ..) => f.write_str("barrier"),
            (ALL_REDUCE, Some(rule), Some(element)) => {
                let element_count = self.len / if element.ends_with("32") { 4 } else { 8 };
                write!(f, "all-reduce ({rule}) of {element_count} {element}")
            }
            (BROADCAST, ..) => write!(f, "broadcast of {} bytes from rank {}", self.len, self.code >> 8),
            (ALL_GATHER, ..) => write!(f, "collect of {}-byte values", self.code >> 8),
            _ => write!(f, "unknown collective {:#x}", self.code),
        }
    }
}
