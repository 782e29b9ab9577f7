//! Compares the data channel between two threads with `std::sync::mpsc::sync_channel` of the same depth.
//!
//! `sync_channel` sends one integer, so its time includes no allocation or recycling of batches.

use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use embersync::channel::Channel;
use embersync_tests::timing::{bind_to_core, compute_median};

const ROUNDS: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the seconds per batch. `send` runs on `sender_core`. `receive` runs on core 0 and returns the sum of the
/// batches.
fn measure_transfer(
    batch_count: u64,
    sender_core: usize,
    send: impl FnOnce() + Send,
    receive: impl FnOnce() -> u64 + Send,
) -> f64 {
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| (bind_to_core(sender_core), send()));
        scope.spawn(|| {
            bind_to_core(0);
            assert_eq!(receive(), batch_count * (batch_count - 1) / 2);
        });
    });
    start.elapsed().as_secs_f64() / batch_count as f64
}

fn measure_embersync(depth: usize, batch_count: u64, sender_core: usize) -> f64 {
    let (loader, trainer) = Channel::open("bench", depth, u64::MAX, || 0).unwrap();
    let send_batches = move || {
        for step in 0..batch_count {
            let mut batch = loader.reserve(TIMEOUT).unwrap();
            *batch = step;
            batch.offer();
        }
        loader.finish();
    };
    measure_transfer(batch_count, sender_core, send_batches, || {
        std::iter::from_fn(|| trainer.begin(TIMEOUT).unwrap().map(|batch| *batch)).sum()
    })
}

fn measure_sync_channel(depth: usize, batch_count: u64, sender_core: usize) -> f64 {
    let (sender, receiver) = sync_channel(depth);
    let send_batches = move || (0..batch_count).for_each(|step| sender.send(step).unwrap());
    measure_transfer(batch_count, sender_core, send_batches, move || receiver.iter().sum())
}

fn main() {
    for (title, sender_core) in [("a core each", 1), ("on one core", 0)] {
        println!("\n{title}\n{:>6} {:>10} {:>18} {:>7}", "depth", "ours, ns", "sync_channel, ns", "ratio");
        for depth in [1, 2, 4, 16, 64, 256, 1024] {
            let batch_count = 1500 * depth.min(200) as u64;
            let rounds = [(); ROUNDS].map(|()| {
                [
                    measure_embersync(depth, batch_count, sender_core),
                    measure_sync_channel(depth, batch_count, sender_core),
                ]
            });
            let [embersync_ns, sync_channel_ns] =
                [0, 1].map(|index| 1e9 * compute_median(rounds.map(|round| round[index])));
            println!("{depth:>6} {embersync_ns:>10.0} {sync_channel_ns:>18.0} {:>7.1}", sync_channel_ns / embersync_ns);
        }
    }
}
