//! Fuzzes a scheduler, a member, the greeting decoder and a group member with arbitrary frames.

#![no_main]

use std::time::Duration;

use embersync_core::barrier::{Collective, Contributions, LinkedGroup, Reduce};
use embersync_core::link::{Link, MemoryLink};
use embersync_core::memory::{Heap, Memory};
use embersync_core::scheduler::{Address, Greeting, Identity, Member, Scheduler, Session, Size};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

const MAX_FRAME: usize = 256;

fn read_frame<'a>(input: &mut Unstructured<'a>) -> Result<&'a [u8]> {
    let len = input.arbitrary::<u8>()?;
    input.bytes(input.len().min(len.into()))
}

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(16 << 20))
}

fn fuzz_scheduler(input: &mut Unstructured<'_>) -> Result<()> {
    let size = Size { workers: input.int_in_range(1..=3)?, servers: input.int_in_range(1..=2)? };
    let timeouts = embersync_core::time::Timeouts { fail: Duration::from_secs(20), ..Default::default() };
    let mut scheduler = Scheduler::new(1, size, timeouts, &mut create_memory()).unwrap();
    let create_peer = || (Session::default(), MemoryLink::pair(MAX_FRAME, 4));
    let (mut peers, mut now): ([_; 6], _) = (std::array::from_fn(|_| create_peer()), Duration::ZERO);
    while !input.is_empty() {
        let (_, (local_link, _)) = &mut peers[input.choose_index(peers.len())?];
        let _ = local_link.send(read_frame(input)?);
        now += Duration::from_secs(1);
        scheduler.tick(now);
        for peer in &mut peers {
            let (session, (local_link, remote_link)) = peer;
            let result = scheduler.receive(session, remote_link).and_then(|()| scheduler.send(session, remote_link));
            while let Ok(Some(_)) = local_link.peek() {
                local_link.release();
            }
            if let Err(cause) = result {
                scheduler.handle_link_loss(session, &cause);
                *peer = create_peer();
            }
        }
    }
    Ok(())
}

fn fuzz_member(input: &mut Unstructured<'_>) -> Result<()> {
    while !input.is_empty() {
        let ((mut local_link, mut remote_link), frame) = (MemoryLink::pair(MAX_FRAME, 4), read_frame(input)?);
        let _ = local_link.send(frame);
        Member::new_observer(Identity::scheduler(Address::default())).poll(&mut remote_link);
        let _ = local_link.send(frame);
        let _ = Greeting::receive(&mut remote_link);
    }
    Ok(())
}

fn fuzz_group(input: &mut Unstructured<'_>) -> Result<()> {
    // The longest array is split if the group is large enough.
    let (size, len) = (input.int_in_range(2..=4)?, *input.choose(&[0, 3, 100, 6000])?);
    let (rank, root) = (input.choose_index(size)?, input.choose_index(size)?);
    let mut group = LinkedGroup::new(&mut create_memory(), "g", size, rank, MAX_FRAME).unwrap();
    let (mut local_links, mut remote_links): (Vec<_>, Vec<_>) =
        (1..size).map(|_| MemoryLink::pair(MAX_FRAME, 4)).unzip();
    let (mut values, mut contributions) =
        (vec![1f32; len], Contributions::new(&mut create_memory(), size, 1 << 16).unwrap());
    contributions.contribute(&values).unwrap();
    let mut collective = match input.choose_index(4)? {
        0 => Collective::barrier(),
        1 => Collective::all_reduce(&mut values, Reduce::Mean),
        2 => Collective::broadcast(&mut values, root),
        _ => Collective::all_gather(&mut contributions),
    };
    // Copying the member's own header lets short inputs pass the check that all members call the same collective.
    let mut header = Vec::new();
    while !input.is_empty() && group.poll(&mut remote_links, &mut collective).is_ok_and(|poll| poll.is_pending()) {
        for local_link in &mut local_links {
            while let Ok(Some(sent)) = local_link.peek() {
                header = sent[..16].to_vec();
                local_link.release();
            }
        }
        let (copied_len, rest) = (*input.choose(&[0, 8, 16])?, read_frame(input)?);
        let _ = local_links[input.choose_index(size - 1)?].send(&[&header[..copied_len], rest].concat());
    }
    if let Ok(arrays) = contributions.collect::<f32>() {
        assert_eq!(arrays.count(), size);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Unstructured::new(bytes);
    let _ = input.choose(&[fuzz_scheduler, fuzz_member, fuzz_group]).and_then(|fuzz_fn| fuzz_fn(input));
});
