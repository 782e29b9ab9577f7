//! A microcontroller that trains against a host server, through a data channel and a cache. It trains one table per
//! optimizer, for one epoch each.
//!
//! On the host, run `embersync serve --bind 127.0.0.1:7700` and `embersync bridge DEVICE --connect 127.0.0.1:7700`.

#![no_std]
#![no_main]

use core::task::Poll;

use embersync_core::Result;
use embersync_core::cache::{Cache, CacheConfig};
use embersync_core::channel::Channel;
use embersync_core::memory::Arena;
use embersync_core::scheduler::Greeting;
use embersync_core::server::Limits;
use embersync_core::wire::LinkPort;
use embersync_core::worker::{Call, TableId, Worker, WorkerConfig};
use embersync_training::{
    BATCH_ID_COUNT, Batch, DIM, STEP_COUNT, TABLE_NAMES, TABLES, compute_digest, get_learning_rate,
};
use platform::SerialLink;
use static_cell::ConstStaticCell;

/// The number of batches that the loader runs ahead.
const DEPTH: usize = 2;
const LIMITS: Limits = Limits { tables: TABLES.len(), ids: BATCH_ID_COUNT, rows: 0, quota: 1024, readers: 0 };
const WORKER_CONFIG: WorkerConfig = WorkerConfig::new(LIMITS);
/// The cache holds half of each table, so it evicts rows continuously.
const CACHE_CONFIG: CacheConfig<'_> = CacheConfig { host_rows: 4, ..CacheConfig::new(LIMITS, 8) };

static CHANNEL_STORAGE: ConstStaticCell<Arena<{ Channel::<Batch>::bytes_needed(DEPTH) }>> =
    ConstStaticCell::new(Arena::EMPTY);
static WORKER_STORAGE: ConstStaticCell<Arena<{ WORKER_CONFIG.storage_bytes(&TABLES) }>> =
    ConstStaticCell::new(Arena::EMPTY);
static CACHE_STORAGE: ConstStaticCell<Arena<{ CACHE_CONFIG.storage_bytes(1, &TABLES) }>> =
    ConstStaticCell::new(Arena::EMPTY);

type Ports<'a> = Cache<'static, LinkPort<&'a mut SerialLink>>;

/// Polls the cache while a call is pending, and sleeps if that made no progress.
fn idle(cache: &mut Ports<'_>) -> Result<()> {
    if cache.poll()? { Ok(()) } else { platform::idle(cache.ports()[0].0) }
}

/// Offers batches until the channel is full. A real loader would read a sensor.
fn load_batches(channel: &Channel<'_, Batch>) -> Result<()> {
    while let Poll::Ready(mut batch) = channel.try_reserve()? {
        *batch = Batch::for_step(batch.step() % STEP_COUNT);
        batch.offer();
    }
    Ok(())
}

fn train_epoch(
    worker: &mut Worker<'_>,
    table: TableId,
    cache: &mut Ports<'_>,
    channel: &Channel<'_, Batch>,
) -> Result<()> {
    let mut next_unannounced_step = 0;
    loop {
        load_batches(channel)?;
        // The cache prefetches the rows of upcoming batches while this one trains.
        for step in channel.upcoming() {
            if let (true, Poll::Ready(Some(preview))) = (step >= next_unannounced_step, channel.try_preview(step)?) {
                worker.announce(table, step, &preview.ids)?.wait(cache, idle)?;
                next_unannounced_step = step + 1;
            }
        }
        let Poll::Ready(batch) = channel.try_begin()? else { continue };
        let Some(batch) = batch else { return Ok(()) };
        worker.set_lr(table, get_learning_rate(batch.step() % STEP_COUNT))?;
        batch.train::<DIM, _>(worker, table, cache, idle)?;
        worker.retire(batch.step())?.wait(cache, idle)?;
        // A step that does not wait never calls `idle`, so heartbeats need this poll.
        cache.ports()[0].0.poll(platform::now())?;
    }
}

fn run_worker(link: &mut SerialLink) -> Result<()> {
    while !Greeting::LONE_WORKER.send(link)? {
        platform::idle(link)?;
    }
    let channel = &Channel::new(&mut CHANNEL_STORAGE.take().memory(), "ratings", DEPTH, STEP_COUNT, Batch::default)?;
    let cache = &mut Cache::new(CACHE_CONFIG, CACHE_STORAGE.take().memory(), [LinkPort(link)])?;
    let worker = &mut Worker::new(WORKER_CONFIG, WORKER_STORAGE.take().memory())?;
    for (name, spec) in TABLE_NAMES.into_iter().zip(&TABLES) {
        let table = worker.declare(name, spec)?.wait(cache, idle)?;
        let initial_digest = compute_digest(worker, table, cache, idle)?;
        train_epoch(worker, table, cache, channel)?;
        let final_digest = compute_digest(worker, table, cache, idle)?;
        defmt::info!("{=str}: {=u64:x} to {=u64:x}", name, initial_digest, final_digest);
    }
    let stats = cache.stats();
    defmt::info!("cache hits: {=u64}", stats.fast_hits + stats.host_hits);
    defmt::info!("cache evictions: {=u64}", stats.evictions);
    worker.finish()?.wait(cache, idle)
}

#[cortex_m_rt::entry]
fn main() -> ! {
    platform::exit(&platform::run_with_link(run_worker))
}
