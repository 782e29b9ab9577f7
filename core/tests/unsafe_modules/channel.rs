//! The guards through which a loader, a prefetcher and a trainer access a channel's batches.

use std::task::Poll;
use std::thread;

use embersync_core::channel::Channel;

use crate::{new_memory, wait_until};

const STEP_COUNT: u64 = 100;

fn into_option<T>(poll: Poll<T>) -> Option<T> {
    if let Poll::Ready(value) = poll { Some(value) } else { None }
}

#[test]
fn each_batch_has_one_user_at_a_time() {
    let channel: Channel<'_, Vec<u64>> = Channel::new(&mut new_memory(), "train", 2, u64::MAX, Vec::new).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for step in 0..STEP_COUNT {
                let mut batch = wait_until(|| into_option(channel.try_reserve().unwrap()));
                // Each side replaces the allocation, so a concurrent access would be a use after free.
                *batch = vec![step; step as usize];
                batch.offer();
            }
        });
        scope.spawn(|| {
            for step in 0..STEP_COUNT {
                if let Some(mut batch) = wait_until(|| into_option(channel.try_preview(step).unwrap())) {
                    *batch = batch.clone();
                }
            }
        });
        for step in 0..STEP_COUNT {
            let mut batch = wait_until(|| into_option(channel.try_begin().unwrap())).unwrap();
            assert_eq!(std::mem::take(&mut *batch), vec![step; step as usize]);
        }
    });
}
