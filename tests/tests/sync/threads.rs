//! Tests of collectives between threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use embersync::{ErrorKind, Group, Groups, Reduce, Result, Timeouts};

use crate::reference::check_all_collectives;
use crate::{LONG_TIMEOUT, SHORT_DELAY};

/// Runs `member_fn` on `size` threads. Returns the result of each rank, or `None` if its thread panicked.
fn run_members<T: Send>(groups: &Groups, size: usize, member_fn: impl Fn(Group) -> T + Sync) -> Vec<Option<T>> {
    let member_fn = &member_fn;
    thread::scope(|scope| {
        let spawn_member = |rank| scope.spawn(move || member_fn(groups.register("g", size, rank).unwrap()));
        (0..size).map(spawn_member).collect::<Vec<_>>().into_iter().map(|thread| thread.join().ok()).collect()
    })
}

fn create_groups() -> Groups {
    Groups::with_timeouts(Timeouts { fail: LONG_TIMEOUT, ..Timeouts::DEFAULT })
}

fn collect_error_messages(results: Vec<Option<Result<()>>>) -> Vec<String> {
    results.into_iter().flatten().filter_map(|result| Some(result.err()?.to_string())).collect()
}

#[test]
fn collectives_reduce_in_rank_order() {
    for size in [1, 2, 3, 5] {
        assert_eq!(
            run_members(&create_groups(), size, |mut group| check_all_collectives(&mut group)),
            vec![Some(Ok(())); size]
        );
    }
}

fn check_barrier_rounds(round_count: usize) {
    let arrival_count = AtomicUsize::new(0);
    let results = run_members(&create_groups(), 8, |mut group| {
        for round in 1..=round_count {
            arrival_count.fetch_add(1, Relaxed);
            group.barrier().unwrap();
            assert!((8 * round..8 * round + 8).contains(&arrival_count.load(Relaxed)));
        }
    });
    assert_eq!(results, [Some(()); 8]);
}

#[test]
fn no_thread_passes_a_barrier_early() {
    check_barrier_rounds(10_000);
}

#[test]
#[ignore = "takes up to a minute on two cores"]
fn no_thread_passes_a_barrier_early_in_a_million_rounds() {
    check_barrier_rounds(1_000_000);
}

#[test]
fn error_names_the_member_that_panicked_or_left() {
    for (failure, delay) in [("panicked", SHORT_DELAY), ("left", SHORT_DELAY), ("left", Duration::ZERO)] {
        let results = run_members(&create_groups(), 3, |mut group| {
            if group.rank() != 1 {
                thread::sleep(SHORT_DELAY - delay);
                return group.all_reduce(&mut [0.0f32; 999], Reduce::Sum);
            }
            thread::sleep(delay);
            assert_eq!(failure, "left", "intentional panic");
            Ok(())
        });
        assert_eq!(collect_error_messages(results), [(); 2].map(|()| format!("group 'g': rank 1 {failure}")));
    }
}

#[test]
fn timeout_names_the_missing_ranks_and_fails_the_group() {
    let groups = Groups::with_timeouts(Timeouts { fail: SHORT_DELAY, ..Timeouts::DEFAULT });
    let [mut first, mut late] = [0, 2].map(|rank| groups.register("g", 3, rank).unwrap());
    let cause = first.barrier().unwrap_err();
    assert_eq!(
        (cause.kind(), cause.message()),
        (ErrorKind::TimedOut, "group 'g': rank 0 has waited 0 s for ranks 1-2")
    );
    assert_eq!(late.barrier(), Err(cause));
}

#[test]
fn mismatched_collectives_report_both_calls() {
    type CollectiveFn = fn(&mut Group) -> Result<()>;
    let calls: [(CollectiveFn, &str); 5] = [
        (Group::barrier, "barrier"),
        (|group| group.all_reduce(&mut [0.0f32; 5], Reduce::Sum), "all-reduce (sum) of 5 f32"),
        (|group| group.all_reduce(&mut [0.0f32; 4], Reduce::Max), "all-reduce (max) of 4 f32"),
        (|group| group.all_reduce(&mut [0.0f64; 2], Reduce::Sum), "all-reduce (sum) of 2 f64"),
        (|group| group.broadcast(&mut [0u8; 16], 1), "broadcast of 16 bytes from rank 1"),
    ];
    for (call, name) in calls {
        let results = run_members(&create_groups(), 2, |mut group| match group.rank() {
            0 => group.all_reduce(&mut [0.0f32; 4], Reduce::Sum),
            _ => call(&mut group),
        });
        let cause = format!("group 'g': rank 0 called all-reduce (sum) of 4 f32, and rank 1 {name}");
        assert_eq!(collect_error_messages(results), [cause.clone(), cause]);
    }
}

#[test]
fn group_remains_usable_after_a_rejected_call() {
    let mut group = create_groups().register("g", 1, 0).unwrap();
    assert!(group.broadcast(&mut [0u8], 1).unwrap_err().message().contains("no rank 1"));
    assert!(group.collect::<f32>().is_err());
    group.contribute(&[1.0f32]).unwrap();
    assert!(group.contribute(&[2.0f32]).is_err() && group.collect::<f64>().is_err());
    assert!(group.collect::<f32>().unwrap().eq([[1.0]]));
}

#[test]
fn key_has_a_fixed_size_until_its_group_is_dropped() {
    let groups = create_groups();
    let get_rejection = |size, rank| groups.register("g", size, rank).err().unwrap().to_string();
    let first = groups.register("g", 2, 0).unwrap();
    assert_eq!(get_rejection(3, 1), "group 'g' is registered with size 2, not 3");
    assert_eq!(get_rejection(2, 0), "group 'g': rank 0 is registered already");
    assert!(get_rejection(2, 2).contains("no rank 2") && get_rejection(0, 0).contains("size 0"));
    groups.register("other", 1, 0).unwrap().barrier().unwrap();
    drop(first);
    assert_eq!(run_members(&groups, 3, |mut group| group.barrier()), vec![Some(Ok(())); 3]);
}

#[test]
fn members_reregister_a_key_without_synchronizing() {
    let groups = create_groups();
    let results = run_members(&groups, 3, |mut group| {
        // This exceeds the capacity of the registry, unless dropped groups are removed from it.
        for _ in 0..5000 {
            group.barrier()?;
            let rank = group.rank();
            drop(group);
            group = groups.register("g", 3, rank)?;
        }
        Ok(())
    });
    assert_eq!(results, vec![Some(Ok::<_, embersync::Error>(())); 3]);
}
