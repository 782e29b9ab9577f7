//! Interleavings of a shared group and of the channel.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p embersync-core --test loom`
//!
//! Threads block until they are woken, so loom reports a lost wake-up as a deadlock.

#![cfg(loom)]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use embersync_core::barrier::{Collective, Reduce, SharedGroup, SyncPoint};
use embersync_core::channel::Channel;
use embersync_core::lock::Lock;
use embersync_core::memory::Memory;
use embersync_core::{Result, error};
use loom::cell::UnsafeCell;
use loom::sync::{Mutex, Notify};
use loom::thread;

enum LoomLock {}

impl Lock for LoomLock {
    type Of<T> = Mutex<T>;

    fn new<T>(value: T) -> Mutex<T> {
        Mutex::new(value)
    }

    fn with<T, R>(lock: &Mutex<T>, operation: impl FnOnce(&mut T) -> R) -> R {
        operation(&mut lock.lock().unwrap())
    }
}

struct NotifyWaker(Notify);

impl Wake for NotifyWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

fn block_on<T>(mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    let notifier = Arc::new(NotifyWaker(Notify::new()));
    let waker = Waker::from(Arc::clone(&notifier));
    loop {
        match poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => notifier.0.wait(),
        }
    }
}

fn wait_for_members(sync_point: &SyncPoint<'_, LoomLock>) -> Result<()> {
    block_on(|context| {
        sync_point.register_waker(context.waker());
        if sync_point.is_finished() { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
}

/// A non-atomic number. Loom checks each access for a data race.
#[derive(Default)]
struct RaceCheckedCell(UnsafeCell<usize>);

#[allow(unsafe_code)]
impl RaceCheckedCell {
    fn get(&self) -> usize {
        // SAFETY: loom runs one thread at a time, and panics at a race.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new_value: usize) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new_value });
    }
}

/// Runs `run_member` on `size` threads, which share the result of `create_shared`, under every schedule with up to
/// `preemptions` preemptions. Then calls `check_results` with their return values.
fn check_interleavings<S: 'static, R: 'static>(
    (size, preemptions): (usize, usize),
    create_shared: fn(&mut Memory<'static>, usize) -> S,
    run_member: fn(&S, usize) -> R,
    check_results: fn(Vec<R>),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let bytes = Box::into_raw(Box::new([MaybeUninit::uninit(); 2048]));
        #[allow(unsafe_code)]
        // SAFETY: the bytes are freed below, after all that borrows them.
        let shared = Arc::new(create_shared(&mut Memory::lent(unsafe { &mut *bytes }), size));
        let spawn_member = |rank| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || run_member(&shared, rank))
        };
        let others: Vec<_> = (1..size).map(spawn_member).collect();
        check_results(
            [run_member(&shared, 0)].into_iter().chain(others.into_iter().map(|other| other.join().unwrap())).collect(),
        );
        drop(shared);
        #[allow(unsafe_code)]
        // SAFETY: the bytes came from a box, and everything that borrowed them is dropped.
        drop(unsafe { Box::from_raw(bytes) });
    });
}

type Group = SharedGroup<'static, LoomLock>;

fn new_group(memory: &mut Memory<'static>, size: usize) -> Group {
    SharedGroup::new(memory, "g", size).unwrap()
}

#[test]
fn consecutive_barriers_order_memory_and_complete_before_a_member_leaves() {
    type Shared = (Group, Vec<RaceCheckedCell>);
    let create_shared =
        |memory: &mut _, size| (new_group(memory, size), (0..size).map(|_| RaceCheckedCell::default()).collect());
    let run_member = |(group, cells): &Shared, rank: usize| {
        cells[rank].set(1);
        group.run(rank, Collective::barrier(), wait_for_members).unwrap();
        assert!(cells.iter().all(|cell| cell.get() == 1));
        if cells.len() == 2 {
            group.run(rank, Collective::barrier(), wait_for_members).unwrap();
            cells[rank].set(2);
        }
        group.leave(rank);
    };
    check_interleavings((2, 4), create_shared, run_member, drop);
    check_interleavings((3, 2), create_shared, run_member, drop);
}

#[test]
fn a_member_that_leaves_wakes_the_others() {
    let run_member = |group: &Group, rank| match rank {
        0 => group.leave(rank),
        _ => assert_eq!(
            group.run(rank, Collective::barrier(), wait_for_members),
            Err(error!(PeerLost, "group 'g': rank 0 left"))
        ),
    };
    check_interleavings((3, 2), new_group, run_member, drop);
}

#[test]
fn both_members_receive_the_sum() {
    let run_member = |group: &Group, rank| {
        let mut values = [rank as u64 + 1; 16];
        group.run(rank, Collective::all_reduce(&mut values, Reduce::Sum), wait_for_members).unwrap();
        assert_eq!(values, [3; 16]);
    };
    check_interleavings((2, 3), new_group, run_member, drop);
}

#[test]
fn an_array_is_not_written_after_its_owner_timed_out() {
    let run_member = |group: &Group, rank| {
        let mut values = vec![1u64; 16];
        let wait = |sync_point: &SyncPoint<'_, _>| {
            if rank == 0 { Err(error!(TimedOut, "timed out")) } else { wait_for_members(sync_point) }
        };
        if group.run(rank, Collective::all_reduce(&mut values, Reduce::Sum), wait).is_ok() {
            assert_eq!(values, [2; 16]);
        }
        values.fill(0);
        values
    };
    check_interleavings((2, 3), new_group, run_member, |arrays| assert_eq!(arrays, [[0; 16]; 2]));
}

#[test]
fn a_channel_delivers_every_batch_and_the_end_of_each_epoch() {
    let create_shared =
        |memory: &mut _, _| Channel::<_, LoomLock>::new(memory, "c", 1, 2, RaceCheckedCell::default).unwrap();
    let run_member = |channel: &Channel<'static, RaceCheckedCell, LoomLock>, rank| {
        if rank == 0 {
            for step in 0..3 {
                let batch = block_on(|context| channel.poll_reserve(context)).unwrap();
                batch.set(step);
                batch.offer();
            }
            return channel.finish();
        }
        let begin_batch =
            || block_on(|context| channel.poll_begin(context)).map(|batch| batch.map(|batch| batch.get()));
        assert_eq!(
            [(); 6].map(|()| begin_batch().ok()),
            [Some(Some(0)), Some(Some(1)), Some(None), Some(Some(2)), Some(None), None]
        );
    };
    check_interleavings((2, 2), create_shared, run_member, drop);
}
