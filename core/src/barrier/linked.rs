//! One member of a group whose members are connected by links.

use core::task::Poll;

use super::collective::{Operation, Signature};
use super::reduce::Kernel;
use super::route::Route;
use super::{Collective, build_member_left_error, check_rank, check_size};
use crate::debug::impl_debug;
use crate::hash::mix_text;
use crate::link::{Link, MIN_FRAME};
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::{Error, ErrorKind, Name, Result, ensure, error};

/// The size of a frame's header: the operation code and the group's size as `u32`, and the length of the sender's array
/// as `u64`. The payload is the next bytes of the link's sections.
const HEADER_BYTES: usize = 16;

/// The progress of the current collective on one link.
#[derive(Clone, Copy, Default)]
struct PeerProgress {
    sent_bytes: usize,
    has_sent_frame: bool,
    is_flushed: bool,
    /// The length of the peer's array, once its first frame has arrived.
    len: Option<usize>,
    received_bytes: usize,
    /// The bytes of the peer's oldest frame that are reduced, and those that are not yet.
    consumed_bytes: usize,
    pending_bytes: usize,
    has_received_all: bool,
    is_done: bool,
}

/// One member's state for the collectives of a group.
///
/// It needs a dedicated link to each other member. Call [`poll`](Self::poll) with the same collective until it is
/// ready, and between calls wait on the links of [`missing_ranks`](Self::missing_ranks). Data is copied directly
/// between the caller's array and the links' buffers. A member leaves by dropping its links.
pub struct LinkedGroup<'m> {
    key: Name,
    rank: usize,
    /// One entry for each link: in rank order, without this member.
    peers: Buffer<'m, PeerProgress>,
    /// The reduction over the ranks below this one.
    prefix_reduction: Buffer<'m, u8>,
    frame_bytes: usize,
    active_signature: Option<Signature>,
    /// The length of the prefix of this member's output range that is final.
    reduced_bytes: usize,
    failure: Option<Error>,
}

impl_debug!([] LinkedGroup<'_> { key, rank, failure });

impl<'m> LinkedGroup<'m> {
    /// Creates member `rank` of the group `key` of `size` members, which sends frames of up to `frame_bytes`.
    ///
    /// # Errors
    /// `Invalid` if an argument is out of range, and `Full` if `memory` is too small.
    pub fn new(memory: &mut Memory<'m>, key: &str, size: usize, rank: usize, frame_bytes: usize) -> Result<Self> {
        let key = Name::new(key)?;
        check_size(&key, size)?;
        check_rank(&key, rank, size)?;
        ensure!(
            frame_bytes >= MIN_FRAME,
            Invalid("frame_bytes is too small"),
            "frame_bytes must be at least {MIN_FRAME}, got {frame_bytes}"
        );
        let (peers, prefix_reduction) =
            (memory.filled(size - 1, PeerProgress::default())?, memory.buffer(frame_bytes / 8 * 8)?);
        Ok(Self {
            key,
            rank,
            peers,
            prefix_reduction,
            frame_bytes,
            active_signature: None,
            reduced_bytes: 0,
            failure: None,
        })
    }

    /// The caller-provided bytes that [`new`](Self::new) needs for `size` and `frame_bytes`.
    pub const fn bytes_needed(size: usize, frame_bytes: usize) -> usize {
        sum_sizes([bytes_for::<PeerProgress>(size.saturating_sub(1)), bytes_for::<u64>(frame_bytes / 8)])
    }

    /// The purpose in the [`Greeting`](crate::scheduler::Greeting) of this group's links: a hash of the key, greater
    /// than every predefined purpose.
    pub fn purpose(&self) -> u64 {
        mix_text(0, &self.key) | 1 << 63
    }

    /// Advances `collective` as far as possible without blocking. `links` connect to the other members, in rank order.
    ///
    /// # Errors
    /// An error of [`Collective::check`] leaves the group usable. After any other error the array's contents are
    /// unspecified and the group has failed; call [`fail`](Self::fail) to notify the other members.
    pub fn poll(&mut self, links: &mut [impl Link], collective: &mut Collective<'_, '_>) -> Result<Poll<()>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (key, peer_count, signature) = (&self.key, self.peers.len(), collective.signature());
        collective.check(key, peer_count + 1)?;
        ensure!(
            links.len() == peer_count,
            Invalid("a group needs one link per other member"),
            "group '{key}' needs {peer_count} links, got {}",
            links.len()
        );
        if self.active_signature.is_none() {
            self.peers.fill(PeerProgress::default());
            self.reduced_bytes = 0;
        }
        ensure!(
            *self.active_signature.get_or_insert(signature) == signature,
            Invalid("the group is in another collective"),
            "group '{key}' is in another collective"
        );
        self.advance(links, collective).inspect_err(|cause| self.failure = Some(cause.clone()))
    }

    /// The ranks with which the current collective has bytes left to exchange.
    pub fn missing_ranks(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.peers.len()).filter(|&index| !self.peers[index].is_done).map(|index| self.get_peer_rank(index))
    }

    /// Fails the group permanently with `cause`, and closes `links` to notify the other members. Returns the first
    /// cause.
    pub fn fail(&mut self, links: &mut [impl Link], cause: Error) -> Error {
        let first = self.failure.get_or_insert(cause);
        links.iter_mut().for_each(|link| link.close(first));
        first.clone()
    }

    fn advance(&mut self, links: &mut [impl Link], collective: &mut Collective<'_, '_>) -> Result<Poll<()>> {
        let route = Route::new(collective, self.peers.len() + 1);
        if matches!(collective.operation, Operation::Broadcast(_, root) if root == self.rank) {
            self.reduced_bytes = route.compute_output_range(self.rank).len();
        }
        // Alternating single frames keeps the data in the CPU cache between its uses.
        loop {
            let mut has_progressed = false;
            for (index, link) in links.iter_mut().enumerate() {
                has_progressed |= self
                    .send_frame(index, link, collective, route)
                    .map_err(|cause| self.add_link_context(index, cause))?;
            }
            for (index, link) in links.iter_mut().enumerate() {
                has_progressed |= self.receive_frame(index, link, collective, route)?;
            }
            if let Operation::AllReduce(values, kernel) = &mut collective.operation {
                has_progressed |= self.reduce_frames(links, values, *kernel, route)?;
            }
            for index in 0..links.len() {
                let total_bytes = route.get_sections(self.rank, self.get_peer_rank(index)).len();
                let peer = &mut self.peers[index];
                peer.is_done =
                    peer.has_sent_frame && peer.sent_bytes == total_bytes && peer.is_flushed && peer.has_received_all;
            }
            if self.missing_ranks().next().is_none() {
                break;
            } else if !has_progressed {
                return Ok(Poll::Pending);
            }
        }
        if let Operation::AllGather(contributions) = &mut collective.operation {
            contributions.mark_gathered();
        }
        self.active_signature = None;
        Ok(Poll::Ready(()))
    }

    /// Sends the next frame if its data is final and the link has capacity. The first frame is sent even if it is
    /// empty.
    fn send_frame(
        &mut self,
        index: usize,
        link: &mut impl Link,
        collective: &Collective<'_, '_>,
        route: Route,
    ) -> Result<bool> {
        let (sections, size) = (route.get_sections(self.rank, self.get_peer_rank(index)), self.peers.len() + 1);
        let peer = &mut self.peers[index];
        let remaining = sections.compute_remaining_range(peer.sent_bytes);
        let end = if sections.is_in_first(peer.sent_bytes) {
            remaining.end
        } else {
            route.compute_output_range(self.rank).start + self.reduced_bytes
        };
        let max_payload = link.max_frame().min(self.frame_bytes).saturating_sub(HEADER_BYTES) / 8 * 8;
        let len = remaining.end.min(end).saturating_sub(remaining.start).min(max_payload);
        let mut has_progressed = false;
        if (len > 0 || !peer.has_sent_frame)
            && let Some(frame) = link.reserve(HEADER_BYTES + len)?
        {
            let signature = collective.signature();
            frame[..4].copy_from_slice(&signature.code.to_le_bytes());
            frame[4..8].copy_from_slice(&(size as u32).to_le_bytes());
            frame[8..HEADER_BYTES].copy_from_slice(&signature.len.to_le_bytes());
            frame[HEADER_BYTES..].copy_from_slice(&collective.array()[remaining.start..][..len]);
            link.commit(HEADER_BYTES + len);
            (peer.sent_bytes, peer.has_sent_frame, peer.is_flushed, has_progressed) =
                (peer.sent_bytes + len, true, false, true);
        }
        peer.is_flushed = peer.is_flushed || link.flush()?;
        Ok(has_progressed)
    }

    /// Validates the next frame and copies it to its offset in the array, or leaves it in the link for `reduce_frames`.
    fn receive_frame(
        &mut self,
        index: usize,
        link: &mut impl Link,
        collective: &mut Collective<'_, '_>,
        route: Route,
    ) -> Result<bool> {
        let (mut peer, from) = (self.peers[index], self.get_peer_rank(index));
        if peer.has_received_all || peer.pending_bytes > 0 {
            return Ok(false);
        }
        let Some(frame) = link.peek().map_err(|cause| self.add_link_context(index, cause))? else { return Ok(false) };
        let (len, bytes) = self.parse_frame(frame, from, collective.signature())?;
        let sections = route.with_len(len).get_sections(from, self.rank);
        let is_valid_len = *peer.len.get_or_insert(len) == len && {
            let remaining = sections.compute_remaining_range(peer.received_bytes).len();
            bytes.len() == remaining || (bytes.len() < remaining && bytes.len().is_multiple_of(8))
        };
        ensure!(
            is_valid_len,
            Corrupt("a member sent a malformed frame"),
            "group '{}': rank {from} sent a payload of unexpected length {}",
            self.key,
            bytes.len()
        );
        let (start, is_in_first) =
            (sections.compute_remaining_range(peer.received_bytes).start, sections.is_in_first(peer.received_bytes));
        let target = match &mut collective.operation {
            Operation::AllReduce(..) if is_in_first && !bytes.is_empty() => {
                self.peers[index] = PeerProgress { consumed_bytes: 0, pending_bytes: bytes.len(), ..peer };
                return Ok(true);
            }
            Operation::AllReduce(values, _) | Operation::Broadcast(values, _) => values,
            Operation::AllGather(contributions) => contributions.get_buffer(from, len)?,
            Operation::Barrier => &mut [],
        };
        target[start..][..bytes.len()].copy_from_slice(bytes);
        peer.received_bytes += bytes.len();
        peer.has_received_all = peer.received_bytes == sections.len();
        if is_in_first && matches!(collective.operation, Operation::Broadcast(..)) {
            self.reduced_bytes = peer.received_bytes;
        }
        self.peers[index] = peer;
        link.release();
        Ok(true)
    }

    /// Returns the length of the sender's array and the frame's payload, if the frame's signature matches `local`.
    fn parse_frame<'f>(&self, frame: &'f [u8], from: usize, local: Signature) -> Result<(usize, &'f [u8])> {
        let (key, local_size) = (&self.key, self.peers.len() + 1);
        let build_error =
            || error!(Corrupt("a member sent a malformed frame"), "group '{key}': rank {from} sent a malformed frame");
        let (header, bytes) = frame.split_first_chunk::<HEADER_BYTES>().ok_or_else(build_error)?;
        let header = u128::from_le_bytes(*header);
        let (signature, size) = (Signature { code: header as u32, len: (header >> 64) as u64 }, (header >> 32) as u32);
        ensure!(
            size as usize == local_size,
            Mismatch("members have different group sizes"),
            "group '{key}' has size {size} at rank {from}, not {local_size}"
        );
        Signature::check_same(key, (self.rank, local), (from, signature))?;
        let len =
            usize::try_from(signature.len).ok().filter(|&len| len == 0 || local != Collective::barrier().signature());
        Ok((len.ok_or_else(build_error)?, bytes))
    }

    /// Reduces as many bytes of this member's output range as the oldest frame of every link holds.
    fn reduce_frames(
        &mut self,
        links: &mut [impl Link],
        values: &mut [u8],
        kernel: Kernel,
        route: Route,
    ) -> Result<bool> {
        // Unless the array is split, the result overwrites input that must be sent first.
        let get_max_len =
            |peer: &PeerProgress| if route.is_split() { usize::MAX } else { peer.sent_bytes - self.reduced_bytes };
        let len = self
            .peers
            .iter()
            .map(|peer| peer.pending_bytes.min(get_max_len(peer)))
            .min()
            .unwrap_or(0)
            .min(self.prefix_reduction.limit());
        if len == 0 {
            return Ok(false);
        }
        let local = &mut values[route.compute_output_range(self.rank).start + self.reduced_bytes..][..len];
        if let Some(mean) = kernel.integer_mean {
            mean.reduce_values(local, self.peers.len() + 1, |range, add_input| {
                links.iter_mut().enumerate().try_for_each(|(index, link)| {
                    self.peek_input(index, link, len).map(|remote| add_input(&remote[range.clone()]))
                })
            })?;
        } else {
            self.fold_inputs(links, local, kernel)?;
        }
        for (index, link) in links.iter_mut().enumerate() {
            let total_bytes = route.get_sections(self.get_peer_rank(index), self.rank).len();
            let peer = &mut self.peers[index];
            (peer.consumed_bytes, peer.pending_bytes, peer.received_bytes) =
                (peer.consumed_bytes + len, peer.pending_bytes - len, peer.received_bytes + len);
            peer.has_received_all = peer.received_bytes == total_bytes;
            if peer.pending_bytes == 0 {
                link.release();
            }
        }
        self.reduced_bytes += len;
        Ok(true)
    }

    /// Replaces `local` with the reduction, in rank order, of itself and the next input bytes of every link.
    fn fold_inputs(&mut self, links: &mut [impl Link], local: &mut [u8], kernel: Kernel) -> Result<()> {
        for (index, link) in links.iter_mut().enumerate() {
            let remote = self.peek_input(index, link, local.len())?;
            // Rules are commutative, so a separate buffer is needed only for two or more lower ranks.
            match index {
                _ if index >= self.rank || self.rank == 1 => kernel.fold(local, remote),
                0 => {
                    self.prefix_reduction.clear();
                    self.prefix_reduction.extend_from_slice(remote)?;
                }
                _ => kernel.fold(&mut self.prefix_reduction, remote),
            }
            if self.rank > 1 && index + 1 == self.rank {
                kernel.fold(local, &self.prefix_reduction);
            }
        }
        kernel.finish(local, self.peers.len() + 1);
        Ok(())
    }

    /// Returns the next `len` unconsumed bytes of the oldest frame of `link`, which leads to the peer at `index`.
    fn peek_input<'l>(&self, index: usize, link: &'l mut impl Link, len: usize) -> Result<&'l [u8]> {
        let frame = link.peek().map_err(|cause| self.add_link_context(index, cause))?.unwrap_or_default();
        let input = frame.get(HEADER_BYTES + self.peers[index].consumed_bytes..).and_then(|payload| payload.get(..len));
        input.ok_or_else(|| {
            error!(
                Invalid("a link was read outside its group"),
                "group '{}': one of its links was read outside the group", self.key
            )
        })
    }

    fn get_peer_rank(&self, index: usize) -> usize {
        index + usize::from(index >= self.rank)
    }

    /// Adds the rank at the other end of link `index` to `cause`.
    fn add_link_context(&self, index: usize, cause: Error) -> Error {
        match cause.kind() {
            ErrorKind::Closed => build_member_left_error(&self.key, self.get_peer_rank(index)),
            _ => cause.context(format_args!("group '{}': link to rank {}", self.key, self.get_peer_rank(index))),
        }
    }
}
