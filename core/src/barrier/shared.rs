//! A group whose members share an address space and operate on each other's arrays in place.
//!
//! Each member counts the synchronization points that it has reached, on a cache line that only it writes, so no
//! compare-and-swap is needed. A barrier is one such point. An operation on arrays is two: at the first the members
//! publish their arrays, then each computes its partition, and after the second each has exclusive access to its array
//! again.
//!
//! A member that aborts between the two must not return while another still accesses its array. So a member sets
//! `is_accessing` and then checks for a failure, while one that aborts records the failure and then waits until every
//! `is_accessing` is clear. At least one of them observes the other's store.

use core::convert::Infallible;
use core::ops::Range;
use core::slice;
use core::task::Waker;

use bytemuck::cast_slice_mut;

use super::collective::{Operation, Signature};
use super::reduce::Kernel;
use super::{Collective, build_member_left_error, check_rank, check_size, partition_range};
use crate::debug::impl_debug;
use crate::lock::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::lock::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, fence};
use crate::lock::{DefaultLock, FirstError, Lock, Padded, Waiters, spin_loop};
use crate::memory::{Buffer, Memory, bytes_for};
use crate::{Error, Name, Result, ensure, error};

/// The size of the stack buffer in which arrays are reduced.
const BLOCK_BYTES: usize = if cfg!(target_pointer_width = "64") { 2048 } else { 128 };

/// The state that a member publishes. Its release store to `generation` publishes the other fields.
#[derive(Default)]
struct PublishedState {
    generation: AtomicUsize,
    /// Operation codes, indexed by the generation's parity, since a member may be one barrier ahead of a reader.
    codes: [AtomicU32; 2],
    array: AtomicPtr<u8>,
    len: AtomicUsize,
    is_accessing: AtomicBool,
}

struct MemberState<L: Lock> {
    published: Padded<PublishedState>,
    is_in_collective: Padded<L::Of<bool>>,
}

/// The state that the threads of one group share.
pub struct SharedGroup<'m, L: Lock = DefaultLock> {
    key: Name,
    members: Buffer<'m, MemberState<L>>,
    failure: FirstError<L>,
    waiters: Waiters<L>,
}

impl_debug!([L: Lock] SharedGroup<'_, L> { key });

impl<'m, L: Lock> SharedGroup<'m, L> {
    /// Creates the group `key` of the ranks `0..size` in `memory`.
    ///
    /// # Errors
    /// `Invalid` if `key` or `size` is out of range, and `Full` if `memory` is too small.
    pub fn new(memory: &mut Memory<'m>, key: &str, size: usize) -> Result<Self> {
        let key = Name::new(key)?;
        check_size(&key, size)?;
        let mut members = memory.buffer(size)?;
        for _ in 0..size {
            members.push(MemberState {
                published: Padded(PublishedState::default()),
                is_in_collective: Padded(L::new(false)),
            })?;
        }
        Ok(Self { key, members, failure: FirstError::new(), waiters: Waiters::new() })
    }

    /// The caller-provided bytes that [`new`](Self::new) needs for `size` members.
    pub const fn bytes_needed(size: usize) -> usize {
        bytes_for::<MemberState<L>>(size)
    }

    /// Fails the group permanently for all members, with `cause`. Returns the first cause.
    pub fn fail(&self, cause: Error) -> Error {
        let first = self.failure.set(cause);
        self.waiters.wake();
        first
    }

    /// Removes `rank`, which fails later collectives. Those that it has completed still succeed for the other members.
    pub fn leave(&self, rank: usize) {
        self.fail(build_member_left_error(&self.key, rank));
    }

    /// Runs `collective` as the member `rank`.
    ///
    /// `wait` is called repeatedly until all members have arrived. It may block, spin or return early.
    ///
    /// # Errors
    /// An error of `wait`, a member that left or a mismatch between the members' calls fails the group, and leaves the
    /// array's contents unspecified. An invalid `rank` or an error of [`Collective::check`] leaves the group usable.
    #[inline]
    pub fn run(
        &self,
        rank: usize,
        mut collective: Collective<'_, '_>,
        mut wait: impl FnMut(&SyncPoint<'_, L>) -> Result<()>,
    ) -> Result<()> {
        check_rank(&self.key, rank, self.members.len())?;
        collective.check(&self.key, self.members.len())?;
        self.failure.check()?;
        let mut guard = CollectiveGuard::begin(self, rank)?;
        self.run_operation(rank, &mut collective, &mut wait).map_err(|cause| self.fail(cause))?;
        guard.is_completed = true;
        Ok(())
    }

    #[inline]
    fn run_operation(
        &self,
        rank: usize,
        collective: &mut Collective<'_, '_>,
        wait: &mut impl FnMut(&SyncPoint<'_, L>) -> Result<()>,
    ) -> Result<()> {
        let (local, signature) = (&self.members[rank].published.0, collective.signature());
        let generation = local.generation.load(Relaxed).wrapping_add(1);
        local.codes[generation % 2].store(signature.code, Relaxed);
        let array = match &mut collective.operation {
            Operation::Barrier => None,
            Operation::AllReduce(values, _) | Operation::Broadcast(values, _) => Some(values.as_mut_ptr()),
            // Nothing writes through this pointer.
            Operation::AllGather(contributions) => Some(contributions.local().as_ptr().cast_mut()),
        };
        if let Some(array) = array {
            local.array.store(array, Relaxed);
            local.len.store(signature.len as usize, Relaxed);
        }
        self.synchronize(local, generation, wait)?;
        for (other_rank, published) in self.iter_published().enumerate() {
            let remote = Signature {
                code: published.codes[generation % 2].load(Relaxed),
                len: published.len.load(Relaxed) as u64,
            };
            Signature::check_same(&self.key, (rank, signature), (other_rank, remote))?;
        }
        if array.is_none() {
            return Ok(());
        }
        local.is_accessing.store(true, Relaxed);
        // Pairs with the fence in `CollectiveGuard::drop`.
        fence(SeqCst);
        self.failure.check()?;
        // SAFETY: all members called this operation and published their arrays, and none had aborted when
        // `is_accessing` was set, so none returns before it is cleared.
        unsafe { self.compute_partition(rank, &mut collective.operation, signature.len as usize) }?;
        local.is_accessing.store(false, Release);
        self.synchronize(local, generation.wrapping_add(1), wait)?;
        if let Operation::AllGather(contributions) = &mut collective.operation {
            contributions.mark_gathered();
        }
        Ok(())
    }

    #[inline]
    fn synchronize(
        &self,
        local: &PublishedState,
        generation: usize,
        wait: &mut impl FnMut(&SyncPoint<'_, L>) -> Result<()>,
    ) -> Result<()> {
        local.generation.store(generation, Release);
        // Of members that arrive concurrently, at least one observes all arrivals.
        fence(SeqCst);
        let sync_point = SyncPoint { group: self, generation };
        if sync_point.have_all_arrived() {
            self.waiters.wake();
            return Ok(());
        }
        loop {
            // The failure is read first, because a member may leave as soon as it has observed that all have arrived.
            let failure = self.failure.check();
            if sync_point.have_all_arrived() {
                return Ok(());
            }
            failure?;
            wait(&sync_point)?;
        }
    }

    /// # Safety
    /// Every member has published a valid array for this operation, and accesses it only in this function.
    unsafe fn compute_partition(&self, rank: usize, operation: &mut Operation<'_, '_>, len: usize) -> Result<()> {
        let get_array = |rank: usize| self.members[rank].published.0.array.load(Relaxed);
        match operation {
            // SAFETY: the caller guarantees valid arrays, and no other rank has this partition.
            Operation::AllReduce(_, kernel) => unsafe {
                self.reduce_range(partition_range(len, rank, self.members.len()), *kernel)
            },
            Operation::Broadcast(_, root) => {
                let range = partition_range(len, rank, self.members.len());
                for other_rank in (0..self.members.len()).filter(|other_rank| other_rank != root) {
                    // SAFETY: both arrays have `len` bytes, and no other rank has this partition.
                    unsafe {
                        get_array(other_rank).add(range.start).copy_from(get_array(*root).add(range.start), range.len())
                    };
                }
            }
            Operation::AllGather(contributions) => {
                for (other_rank, published) in
                    self.iter_published().enumerate().filter(|&(other_rank, _)| other_rank != rank)
                {
                    // SAFETY: this is the published pointer and length, and contributions are only read.
                    let remote = unsafe { slice::from_raw_parts(get_array(other_rank), published.len.load(Relaxed)) };
                    contributions.get_buffer(other_rank, remote.len())?.copy_from_slice(remote);
                }
            }
            Operation::Barrier => {}
        }
        Ok(())
    }

    /// # Safety
    /// The caller has exclusive access to the byte `range` of every member's array.
    unsafe fn reduce_range(&self, range: Range<usize>, kernel: Kernel) {
        let mut block = Padded([0u64; BLOCK_BYTES / 8]);
        for start in range.clone().step_by(BLOCK_BYTES) {
            let len = BLOCK_BYTES.min(range.end - start);
            let accumulator = &mut cast_slice_mut(&mut block.0)[..len];
            // SAFETY: the caller has exclusive access, and each slice is dropped before the next one of its array is
            // made.
            let get_block = |published: &PublishedState| unsafe {
                slice::from_raw_parts_mut(published.array.load(Relaxed).add(start), len)
            };
            let iter_blocks = || self.iter_published().map(get_block);
            iter_blocks().take(1).for_each(|first| accumulator.copy_from_slice(first));
            if let Some(mean) = kernel.integer_mean {
                let Ok(()) = mean.reduce_values::<Infallible>(accumulator, self.members.len(), |range, add_input| {
                    iter_blocks().skip(1).for_each(|next| add_input(&next[range.clone()]));
                    Ok(())
                });
            } else {
                iter_blocks().skip(1).for_each(|next| kernel.fold(accumulator, next));
                kernel.finish(accumulator, self.members.len());
            }
            iter_blocks().for_each(|output| output.copy_from_slice(accumulator));
        }
    }

    fn iter_published(&self) -> impl Iterator<Item = &PublishedState> + Clone {
        self.members.iter().map(|member| &member.published.0)
    }
}

/// A synchronization point that some members of a [`SharedGroup`] have not reached.
pub struct SyncPoint<'g, L: Lock = DefaultLock> {
    group: &'g SharedGroup<'g, L>,
    generation: usize,
}

impl_debug!([L: Lock] SyncPoint<'_, L> { group, generation });

impl<L: Lock> SyncPoint<'_, L> {
    /// Whether all members have arrived or the group has failed.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.have_all_arrived() || self.group.failure.is_set()
    }

    /// Registers `waker` for the end of the wait. Check [`is_finished`](Self::is_finished) afterwards, before blocking.
    pub fn register_waker(&self, waker: &Waker) {
        self.group.waiters.register(waker);
    }

    /// The ranks that have not arrived.
    #[inline]
    pub fn missing_ranks(&self) -> impl Iterator<Item = usize> + Clone {
        let previous_generation = self.generation.wrapping_sub(1);
        let generations = self.group.iter_published().map(|published| published.generation.load(Acquire));
        generations
            .enumerate()
            .filter_map(move |(rank, generation)| (generation == previous_generation).then_some(rank))
    }

    #[inline]
    fn have_all_arrived(&self) -> bool {
        self.missing_ranks().next().is_none()
    }
}

/// Marks a member as inside a collective. Dropping it before completion fails the group.
struct CollectiveGuard<'g, L: Lock> {
    group: &'g SharedGroup<'g, L>,
    rank: usize,
    is_completed: bool,
}

impl<'g, L: Lock> CollectiveGuard<'g, L> {
    #[inline]
    fn begin(group: &'g SharedGroup<'g, L>, rank: usize) -> Result<Self> {
        let was_in_collective = L::with(&group.members[rank].is_in_collective.0, |is_in_collective| {
            core::mem::replace(is_in_collective, true)
        });
        ensure!(
            !was_in_collective,
            Invalid("a rank is in two collectives at once"),
            "group '{}': rank {rank} is in two collectives at once",
            group.key
        );
        Ok(Self { group, rank, is_completed: false })
    }
}

impl<L: Lock> Drop for CollectiveGuard<'_, L> {
    #[inline]
    fn drop(&mut self) {
        let (group, rank) = (self.group, self.rank);
        if self.is_completed {
            return L::with(&group.members[rank].is_in_collective.0, |is_in_collective| *is_in_collective = false);
        }
        // `is_in_collective` stays set, so a member of a failed group never advances its generation.
        group.members[rank].published.0.is_accessing.store(false, Release);
        group
            .failure
            .set(error!(PeerLost("a member of the group panicked"), "group '{}': rank {rank} panicked", group.key));
        fence(SeqCst);
        // Each access is bounded and never blocks.
        while group.iter_published().any(|published| published.is_accessing.load(Acquire)) {
            spin_loop();
        }
        group.waiters.wake();
    }
}
