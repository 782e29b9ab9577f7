//! Tests of the core channel, polled from one thread.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use embersync_core::ErrorKind;
use embersync_core::channel::Channel;
use embersync_core::lock::SingleThread;
use embersync_core::memory::{ALIGN, Heap, Memory};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type TestChannel = Channel<'static, u64>;

fn open_channel(depth: usize, steps_per_epoch: u64) -> embersync_core::Result<TestChannel> {
    Channel::new(&mut Memory::growable(Heap::new(usize::MAX)), "train", depth, steps_per_epoch, || 0)
}

/// Offers up to `max_count` batches that each contain their data step, until the channel blocks. Returns the count.
fn offer_batches(channel: &TestChannel, max_count: usize) -> usize {
    let try_offer = |_: &usize| {
        let Poll::Ready(mut batch) = channel.try_reserve().unwrap() else { return false };
        *batch = batch.step();
        batch.offer();
        true
    };
    (0..max_count).take_while(try_offer).count()
}

fn begin_batch(channel: &TestChannel) -> Poll<Option<u64>> {
    channel.try_begin().unwrap().map(|batch| batch.map(|batch| *batch))
}

fn preview_batch(channel: &TestChannel, step: u64) -> Poll<Option<u64>> {
    channel.try_preview(step).unwrap().map(|batch| batch.map(|batch| *batch))
}

#[test]
fn invalid_depth_and_epoch_length_are_rejected() {
    assert!(open_channel(4, 0).err().unwrap().message().contains("at least one step"));
    assert_eq!(open_channel(0, 1).err().unwrap().kind(), ErrorKind::Invalid);
    assert_eq!(open_channel(usize::MAX, 1).err().unwrap().kind(), ErrorKind::Invalid);
    let channel = open_channel(4, 7).unwrap();
    assert_eq!(channel.set_steps_per_epoch(0).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(channel.steps_per_epoch(), 7);
}

#[test]
fn bytes_needed_is_sufficient_for_caller_provided_memory() {
    type SmallChannel<'m> = Channel<'m, [u8; 100], SingleThread>;
    let mut bytes = vec![MaybeUninit::uninit(); SmallChannel::bytes_needed(3) + ALIGN];
    assert!(SmallChannel::new(&mut Memory::lent(&mut bytes), "a", 3, 1, || [0; 100]).is_ok());
    let result = SmallChannel::new(&mut Memory::lent(&mut bytes), "a", 4, 1, || [0; 100]);
    assert_eq!(result.err().unwrap().kind(), ErrorKind::Full);
}

#[test]
fn loader_is_at_most_depth_batches_ahead() {
    let channel = open_channel(3, 100).unwrap();
    assert_eq!(offer_batches(&channel, 99), 3);
    let first = channel.try_begin().unwrap();
    assert_eq!(offer_batches(&channel, 99), 1);
    assert_eq!((channel.data_step(), channel.graph_step(), channel.upcoming()), (4, 1, 1..4));
    assert_eq!(begin_batch(&channel), Poll::Ready(Some(1)));
    assert_eq!(offer_batches(&channel, 99), 0, "the first batch is still borrowed");
    drop(first);
    assert_eq!(offer_batches(&channel, 99), 1);
}

#[test]
fn next_epoch_starts_on_begin_or_once_on_force_wake() {
    let channel = open_channel(8, 2).unwrap();
    assert_eq!(offer_batches(&channel, 99), 2);
    assert_eq!([(); 3].map(|()| begin_batch(&channel)), [Some(0), Some(1), None].map(Poll::Ready));
    assert_eq!(offer_batches(&channel, 99), 0, "the end-of-epoch marker must not start the next epoch");
    assert_eq!(begin_batch(&channel), Poll::Pending);
    assert_eq!(offer_batches(&channel, 99), 2);
    channel.force_wake();
    assert_eq!(offer_batches(&channel, 99), 2);
    assert_eq!(
        [(); 6].map(|()| begin_batch(&channel)),
        [Some(2), Some(3), None, Some(4), Some(5), None].map(Poll::Ready)
    );
}

#[test]
fn epochs_can_end_early_be_empty_or_change_length() {
    let channel = open_channel(8, 3).unwrap();
    for (batch_count, last) in [(3, Some(2)), (1, Some(3)), (0, None)] {
        assert_eq!(begin_batch(&channel), Poll::Pending);
        assert_eq!(offer_batches(&channel, batch_count), batch_count);
        channel.end_epoch();
        let epoch = std::iter::repeat_with(|| begin_batch(&channel)).take_while(|next| *next != Poll::Ready(None));
        assert_eq!(epoch.take(9).last(), last.map(|step| Poll::Ready(Some(step))));
    }
    assert_eq!((begin_batch(&channel), offer_batches(&channel, 2)), (Poll::Pending, 2));
    channel.set_steps_per_epoch(1).unwrap();
    assert_eq!(offer_batches(&channel, 99), 0);
    assert_eq!([(); 3].map(|()| begin_batch(&channel)), [Some(4), Some(5), None].map(Poll::Ready));
}

#[test]
fn skip_epoch_discards_queued_reserved_and_previewed_batches() {
    let channel = open_channel(4, 100).unwrap();
    assert_eq!((offer_batches(&channel, 3), begin_batch(&channel)), (3, Poll::Ready(Some(0))));
    let Poll::Ready(reserved_batch) = channel.try_reserve().unwrap() else { panic!("try_reserve should be ready") };
    let previewed = channel.try_preview(2).unwrap();
    channel.skip_epoch();
    channel.skip_epoch();
    reserved_batch.offer();
    assert_eq!((offer_batches(&channel, 99), begin_batch(&channel)), (0, Poll::Pending));
    drop(previewed);
    assert_eq!((preview_batch(&channel, 2), begin_batch(&channel)), (Poll::Ready(None), Poll::Pending));
    assert_eq!(offer_batches(&channel, 99), 4);
    assert!(matches!(channel.try_begin(), Ok(Poll::Ready(Some(batch))) if (*batch, batch.epoch()) == (3, 1)));
}

#[test]
fn preview_blocks_only_the_previewed_batch() {
    let channel = open_channel(4, 100).unwrap();
    offer_batches(&channel, 3);
    assert_eq!(
        (channel.upcoming(), preview_batch(&channel, 0)),
        (0..0, Poll::Pending),
        "the trainer has not called begin"
    );
    assert_eq!(begin_batch(&channel), Poll::Ready(Some(0)));
    let previews = [0, 1, 3, u64::MAX].map(|step| preview_batch(&channel, step));
    assert_eq!(previews, [Poll::Ready(None), Poll::Ready(Some(1)), Poll::Pending, Poll::Pending]);
    let Poll::Ready(Some(mut third)) = channel.try_preview(2).unwrap() else {
        panic!("try_preview should return step 2")
    };
    *third = 99;
    assert_eq!(preview_batch(&channel, 1), Poll::Pending);
    assert_eq!([begin_batch(&channel), begin_batch(&channel)], [Poll::Ready(Some(1)), Poll::Pending]);
    drop(third);
    assert_eq!(begin_batch(&channel), Poll::Ready(Some(99)));
}

#[test]
fn polled_tasks_are_woken_by_the_other_side() {
    struct WakeCounter(AtomicUsize);
    impl Wake for WakeCounter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let wake_count = Arc::new(WakeCounter(AtomicUsize::new(0)));
    let waker = Waker::from(Arc::clone(&wake_count));
    let context = &mut Context::from_waker(&waker);
    let channel = open_channel(1, 100).unwrap();
    assert!(channel.poll_begin(context).is_pending() && channel.poll_preview(context, 0).is_pending());
    assert_eq!((wake_count.0.load(SeqCst), offer_batches(&channel, 1), wake_count.0.load(SeqCst)), (0, 1, 1));
    assert!(channel.poll_reserve(context).is_pending());
    assert_eq!((begin_batch(&channel), wake_count.0.load(SeqCst)), (Poll::Ready(Some(0)), 2));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn random_call_sequences_preserve_batch_order_and_epochs(
        depth in 1..6usize,
        steps_per_epoch in 1..9u64,
        calls in prop::collection::vec(0..12u8, 0..300),
    ) {
        let channel = open_channel(depth, steps_per_epoch).unwrap();
        // The data steps and epochs of the batches that the trainer has not yet received.
        let mut queued = VecDeque::new();
        let (mut epoch, mut is_epoch_started) = (0, false);
        for call in calls {
            match call {
                0..4 => if let Poll::Ready(mut batch) = channel.try_reserve().unwrap() {
                    *batch = batch.step();
                    queued.push_back((batch.step(), batch.epoch()));
                    batch.offer();
                },
                4..8 => {
                    is_epoch_started = true;
                    match channel.try_begin().unwrap() {
                        Poll::Ready(Some(batch)) => prop_assert_eq!(queued.pop_front(), Some((*batch, epoch))),
                        Poll::Ready(None) => (epoch, is_epoch_started) = (epoch + 1, false),
                        Poll::Pending => prop_assert!(queued.is_empty()),
                    }
                }
                8 => channel.end_epoch(),
                9 => channel.force_wake(),
                10 => {
                    channel.skip_epoch();
                    epoch += u64::from(std::mem::take(&mut is_epoch_started));
                    queued.retain(|&(_, batch_epoch)| batch_epoch >= epoch);
                }
                _ => for step in channel.upcoming() {
                    prop_assert_eq!(preview_batch(&channel, step), Poll::Ready(Some(step)));
                },
            }
            prop_assert!(queued.len() <= depth && queued.iter().all(|&(_, batch_epoch)| batch_epoch >= epoch));
            prop_assert_eq!(channel.data_step() - channel.graph_step(), queued.len() as u64);
        }
    }
}
