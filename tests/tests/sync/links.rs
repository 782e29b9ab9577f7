//! Tests of the core `LinkedGroup` over in-memory links, polled from one thread.

use std::mem::MaybeUninit;

use embersync::{ErrorKind, Reduce, Result, error};
use embersync_core::barrier::{Collective, Contributions, LinkedGroup};
use embersync_core::link::{Link, MemoryLink};
use embersync_core::memory::{Heap, Memory};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::reference::{LENGTHS, REDUCE_OPS, compute_expected_reduction, generate_values};

/// A link, and the number of bytes that were committed to it.
struct CountingLink(MemoryLink, usize);

impl Link for CountingLink {
    fn max_frame(&self) -> usize {
        self.0.max_frame()
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.0.reserve(len)
    }

    fn commit(&mut self, len: usize) {
        self.1 += len;
        self.0.commit(len);
    }

    fn flush(&mut self) -> Result<bool> {
        self.0.flush()
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        self.0.peek()
    }

    fn release(&mut self) {
        self.0.release();
    }

    fn close(&mut self, cause: &embersync::Error) {
        self.0.close(cause);
    }
}

struct Member {
    group: LinkedGroup<'static>,
    links: Vec<CountingLink>,
}

impl Member {
    fn poll(&mut self, collective: &mut Collective<'_, '_>) -> Result<bool> {
        Ok(self.group.poll(&mut self.links, collective)?.is_ready())
    }
}

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(1 << 28))
}

/// Creates `size` fully connected members. Each link has a different maximum frame size, of at least `frame_bytes`.
fn create_mesh(size: usize, frame_bytes: usize, in_flight: usize) -> Vec<Member> {
    let create_member =
        |rank| Member { group: LinkedGroup::new(&mut create_memory(), "g", size, rank, 4000).unwrap(), links: vec![] };
    let mut members: Vec<_> = (0..size).map(create_member).collect();
    for (lower_rank, higher_rank) in
        (0..size).flat_map(|lower_rank| (lower_rank + 1..size).map(move |higher_rank| (lower_rank, higher_rank)))
    {
        let (first_end, second_end) = MemoryLink::pair(frame_bytes + 52 * lower_rank + 100 * higher_rank, in_flight);
        members[lower_rank].links.push(CountingLink(first_end, 0));
        members[higher_rank].links.push(CountingLink(second_end, 0));
    }
    members
}

/// Polls `members` until all `queues` are empty: first in the order of `schedule`, then round-robin.
fn poll_to_completion(members: &mut [Member], mut queues: Vec<Vec<Collective<'_, '_>>>, schedule: &[usize]) {
    for choice in schedule.iter().copied().chain(0..1_000_000) {
        let rank = choice % members.len();
        if queues[rank].first_mut().is_some_and(|collective| members[rank].poll(collective).unwrap()) {
            queues[rank].remove(0);
        }
        if queues.iter().all(Vec::is_empty) {
            return;
        }
    }
    panic!("the members are deadlocked");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn collectives_reduce_in_rank_order_for_any_frame_size_and_schedule(
        size in 1..7usize,
        len in prop::sample::select(&LENGTHS[..]),
        op in prop::sample::select(&REDUCE_OPS[..]),
        (frame_bytes, in_flight, root) in (256..5000usize, 1..4usize, 0..60usize),
        schedule in prop::collection::vec(0..60usize, 0..200),
    ) {
        let create_state = |rank| {
            let mut contributions = Contributions::new(&mut create_memory(), size, 1 << 20).unwrap();
            contributions.contribute(&generate_values(rank, rank * len / 3)).unwrap();
            (generate_values(rank, len), generate_values(rank, len), contributions)
        };
        let mut states: Vec<_> = (0..size).map(create_state).collect();
        let queues = states.iter_mut().map(|(reduce_array, broadcast_array, contributions)| {
            let all_reduce = Collective::all_reduce(reduce_array, op);
            let broadcast = Collective::broadcast(broadcast_array, root % size);
            vec![all_reduce, Collective::barrier(), broadcast, Collective::all_gather(contributions)]
        });
        poll_to_completion(&mut create_mesh(size, frame_bytes, in_flight), queues.collect(), &schedule);
        let expected_reduction = compute_expected_reduction(size, len, op);
        let expected_broadcast = generate_values(root % size, len);
        for (reduce_array, broadcast_array, contributions) in states {
            prop_assert!(reduce_array == expected_reduction && broadcast_array == expected_broadcast);
            let expected_contributions = (0..size).map(|rank| generate_values(rank, rank * len / 3));
            prop_assert!(contributions.collect::<f32>()?.eq(expected_contributions));
        }
    }
}

#[test]
fn member_sends_at_most_twice_the_array_size_for_any_group_size() {
    const BYTES: usize = 1 << 20;
    for (size, is_all_reduce) in [2, 4, 16].into_iter().flat_map(|size| [(size, true), (size, false)]) {
        let (mut members, mut arrays) = (create_mesh(size, 4000, 2), vec![vec![1u64; BYTES / 8]; size]);
        let queues = arrays.iter_mut().map(|array| match is_all_reduce {
            true => vec![Collective::all_reduce(array, Reduce::Sum)],
            false => vec![Collective::broadcast(array, 1)],
        });
        poll_to_completion(&mut members, queues.collect(), &[]);
        let max_bytes_sent =
            members.iter().map(|member| member.links.iter().map(|link| link.1).sum::<usize>()).max().unwrap();
        assert!((BYTES..2 * BYTES).contains(&max_bytes_sent), "{max_bytes_sent} bytes with {size} members");
    }
}

#[test]
fn all_reduce_runs_in_caller_provided_memory() {
    let (mut bytes, (first_end, second_end)) = ([[MaybeUninit::uninit(); 256 + 2 * 64]; 2], MemoryLink::pair(256, 1));
    let (mut links, mut arrays) = ([[first_end], [second_end]], [[1.0f32; 500], [2.0; 500]]);
    let create_member =
        |(rank, bytes): (usize, _)| LinkedGroup::new(&mut Memory::lent(bytes), "g", 2, rank, 256).unwrap();
    let mut groups: Vec<_> = bytes.iter_mut().map(|bytes| &mut bytes[..]).enumerate().map(create_member).collect();
    let mut ready = [false; 2];
    for rank in [0, 1].repeat(20) {
        let collective = &mut Collective::all_reduce(&mut arrays[rank], Reduce::Mean);
        ready[rank] = ready[rank] || groups[rank].poll(&mut links[rank], collective).unwrap().is_ready();
    }
    assert_eq!((ready, arrays), ([true; 2], [[1.5; 500]; 2]));
}

#[test]
fn missing_disconnected_or_failed_member_is_identified() {
    let (mut members, barrier) = (create_mesh(3, 256, 2), &mut Collective::barrier());
    for rank in [0, 1, 0] {
        assert_eq!(members[rank].poll(barrier), Ok(false));
    }
    assert!(members[0].group.missing_ranks().eq([2]));
    members.pop();
    assert_eq!(members[0].poll(barrier).unwrap_err().message(), "group 'g': rank 2 left");

    let mut members = create_mesh(2, 256, 2);
    let Member { group, links } = &mut members[1];
    group.fail(links, error!(TimedOut, "simulated timeout"));
    let cause = members[0].poll(barrier).unwrap_err();
    assert!(cause.message().contains("rank 1") && cause.message().ends_with("simulated timeout"), "{cause}");
    assert_eq!(members[0].poll(barrier), Err(cause));
}

#[test]
fn mismatched_collectives_report_both_calls() {
    let mut members = create_mesh(2, 256, 2);
    assert_eq!(members[0].poll(&mut Collective::barrier()), Ok(false));
    let cause = members[1].poll(&mut Collective::all_reduce(&mut [0i64; 3], Reduce::Max)).unwrap_err();
    assert_eq!(cause.message(), "group 'g': rank 0 called barrier, and rank 1 all-reduce (max) of 3 i64");
    assert_eq!(members[0].poll(&mut Collective::barrier()), Err(cause));
}

#[test]
fn corrupt_frame_never_completes_a_collective_or_panics() {
    type PollFn = fn(&mut Member) -> Result<bool>;
    let poll_fns: [PollFn; 4] = [
        |member| member.poll(&mut Collective::barrier()),
        |member| member.poll(&mut Collective::all_reduce(&mut [0.0f64; 3], Reduce::Sum)),
        |member| member.poll(&mut Collective::broadcast(&mut [0u8; 21], 1)),
        |member| {
            let mut contributions = Contributions::new(&mut create_memory(), 2, 64)?;
            contributions.contribute(&[0u32; 5])?;
            member.poll(&mut Collective::all_gather(&mut contributions))
        },
    ];
    for poll in poll_fns {
        let mut members = create_mesh(2, 256, 2);
        poll(&mut members[1]).unwrap();
        let valid_frame = members[0].links[0].peek().unwrap().unwrap().to_vec();
        let receive_frame = |frame: &[u8]| {
            let mut members = create_mesh(2, 256, 2);
            members[1].links[0].send(frame).unwrap();
            poll(&mut members[0]).map_err(|cause| cause.kind())
        };
        assert_eq!(receive_frame(&valid_frame), Ok(true));
        assert_eq!(receive_frame(&[&valid_frame[..], &[0; 8]].concat()), Err(ErrorKind::Corrupt));
        (1..valid_frame.len()).for_each(|len| assert_ne!(receive_frame(&valid_frame[..len]), Ok(true)));
        for bit in 0..128 {
            let mut frame = valid_frame.clone();
            frame[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(receive_frame(&frame), Ok(true), "bit {bit}");
        }
    }
}
