//! `SharedGroup`, whose members write to each other's arrays.

use std::thread;

use embersync_core::barrier::{Collective, Contributions, Reduce, SharedGroup};
use embersync_core::{ErrorKind, Result, error};

use crate::{new_memory, wait_until};

const SIZE: usize = 3;

fn run_collective(group: &SharedGroup<'_>, rank: usize, collective: Collective<'_, '_>) -> Result<()> {
    group.run(rank, collective, |sync_point| wait_until(|| sync_point.is_finished().then_some(Ok(()))))
}

fn run_members(member: impl Fn(&SharedGroup<'_>, usize) + Sync) {
    let (group, member) = (&SharedGroup::new(&mut new_memory(), "group", SIZE).unwrap(), &member);
    thread::scope(|scope| (0..SIZE).for_each(|rank| drop(scope.spawn(move || member(group, rank)))));
}

#[test]
fn collectives_stay_inside_arrays_of_any_length() {
    run_members(|group, rank| {
        for len in [0, 1, 15, 16, 17, 49, 1537] {
            let mut values = Vec::from_iter((0..len).map(|index| (index * (rank + 1)) as u32));
            run_collective(group, rank, Collective::all_reduce(&mut values, Reduce::Sum)).unwrap();
            assert!(values.into_iter().eq((0..len).map(|index| 6 * index as u32)));

            let mut bytes = vec![rank as u8; len];
            run_collective(group, rank, Collective::broadcast(&mut bytes, 1)).unwrap();
            assert_eq!(bytes, vec![1; len]);

            let mut contributions = Contributions::new(&mut new_memory(), SIZE, 1 << 20).unwrap();
            contributions.contribute(&vec![rank as u16; len * rank]).unwrap();
            run_collective(group, rank, Collective::all_gather(&mut contributions)).unwrap();
            assert!(contributions.collect::<u16>().unwrap().eq((0..SIZE).map(|rank| vec![rank as u16; len * rank])));
        }
    });
}

#[test]
fn arrays_of_different_lengths_are_not_accessed() {
    run_members(|group, rank| {
        let mut values = vec![1u32; 1 + 100 * rank];
        let error = run_collective(group, rank, Collective::all_reduce(&mut values, Reduce::Sum)).unwrap_err();
        assert_eq!((error.kind(), values), (ErrorKind::Mismatch, vec![1; 1 + 100 * rank]));
    });
}

#[test]
fn the_array_of_a_member_that_timed_out_can_be_freed() {
    for _ in 0..20 {
        run_members(|group, rank| {
            let mut values = vec![1u32; 4096];
            let collective = Collective::all_reduce(&mut values, Reduce::Sum);
            let result = match rank {
                0 => group.run(rank, collective, |_| Err(error!(TimedOut, "timed out"))),
                _ => run_collective(group, rank, collective),
            };
            match result {
                Ok(()) => assert_eq!(values, [3; 4096]),
                Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
            }
        });
    }
}
