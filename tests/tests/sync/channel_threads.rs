//! Tests of the blocking channel between threads.

use std::collections::HashSet;
use std::thread;

use embersync::channel::{Channel, Loader};
use embersync::{ErrorKind, Result};
use embersync_core::error;

use crate::{LONG_TIMEOUT, SHORT_DELAY};

/// Offers batches until the channel is closed. Each batch contains its index within its epoch.
fn offer_batch_indexes(loader: &Loader<u64>) -> Result<()> {
    let (mut epoch, mut index) = (0, 0);
    loop {
        let mut batch = loader.reserve(LONG_TIMEOUT)?;
        if batch.epoch() != epoch {
            (epoch, index) = (batch.epoch(), 0);
        }
        *batch = index;
        batch.offer();
        index += 1;
    }
}

#[test]
fn buffers_are_reused_with_a_concurrent_prefetcher() {
    for depth in [1, 3, 16] {
        let (loader, trainer) = Channel::open("train", depth, u64::MAX, || vec![0; 64]).unwrap();
        let prefetcher = trainer.clone();
        let mut buffers = HashSet::new();
        thread::scope(|scope| {
            let fill_batch = |mut batch: embersync::channel::Reserved<'_, Vec<u64>>| {
                let step = batch.step();
                batch.fill(step);
                batch.offer();
            };
            scope.spawn(move || {
                loader.run(|loader| (0..10_000).try_for_each(|_| loader.reserve(LONG_TIMEOUT).map(fill_batch)))
            });
            scope.spawn(move || {
                for step in 0..10_000 {
                    assert!(prefetcher.preview(step, LONG_TIMEOUT).unwrap().is_none_or(|batch| *batch == [step; 64]));
                }
            });
            while let Some(batch) = trainer.begin(LONG_TIMEOUT).unwrap() {
                assert_eq!(*batch, [batch.step(); 64]);
                buffers.insert(batch.as_ptr());
            }
        });
        assert_eq!((trainer.graph_step(), buffers.len()), (10_000, depth + 1));
        assert_eq!(trainer.begin(LONG_TIMEOUT).err().unwrap().kind(), ErrorKind::Closed);
    }
}

#[test]
fn training_and_evaluation_channels_alternate_with_skipped_epochs() {
    thread::scope(|scope| {
        let trainers = [("train", 7), ("evaluate", 3)].map(|(name, steps)| {
            let (loader, trainer) = Channel::open(name, 4, steps, || 0).unwrap();
            scope.spawn(|| loader.run(offer_batch_indexes));
            trainer
        });
        for epoch in 0..300 {
            for trainer in &trainers {
                let (requested_count, mut index) = (1 + epoch % 9, 0);
                while index < requested_count
                    && let Some(batch) = trainer.begin(LONG_TIMEOUT).unwrap()
                {
                    assert_eq!((batch.epoch(), *batch), (epoch, index));
                    index += 1;
                }
                trainer.skip_epoch();
                assert_eq!(index, requested_count.min(trainer.steps_per_epoch()));
                assert!(trainer.upcoming().is_empty(), "the loader must be idle between epochs");
            }
        }
    });
}

#[test]
fn blocked_trainer_receives_the_loader_error() {
    type StopLoader = fn(Loader<u64>);
    let cases: [(StopLoader, &str); 5] = [
        (|loader| loader.run(|_| Err(error!(Invalid, "line 7 is invalid"))), "line 7 is invalid"),
        (drop, "the loader of channel 'train' was dropped before it finished"),
        (|_loader| panic!("intentional panic"), "the loader of channel 'train' panicked"),
        (|loader| loader.clone().fail(error!(PeerLost, "server 1 died")), "server 1 died"),
        (|loader| loader.close(), "channel 'train' was closed"),
    ];
    for (stop_loader, expected_message) in cases {
        let (loader, trainer) = Channel::open("train", 2, 10, || 0).unwrap();
        thread::spawn(move || {
            thread::sleep(SHORT_DELAY);
            stop_loader(loader);
        });
        for _ in 0..2 {
            assert_eq!(trainer.begin(LONG_TIMEOUT).err().unwrap().message(), expected_message);
        }
    }
}

#[test]
fn timed_out_call_can_be_retried() {
    let (loader, trainer) = Channel::open("train", 1, 10, || 0).unwrap();
    assert_eq!(
        trainer.begin(SHORT_DELAY).err().unwrap().message(),
        "channel 'train': timed out after 20ms waiting for the loader"
    );
    loader.reserve(SHORT_DELAY).unwrap().offer();
    assert_eq!(loader.reserve(SHORT_DELAY).err().unwrap().kind(), ErrorKind::TimedOut);
    assert!(trainer.begin(SHORT_DELAY).unwrap().is_some());
    drop(trainer);
    assert_eq!(loader.reserve(LONG_TIMEOUT).err().unwrap().kind(), ErrorKind::Closed);
}
