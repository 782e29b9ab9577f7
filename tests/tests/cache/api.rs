//! Tests of the cache API: channels, pins, statistics, slots and limits.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use embersync::cache::{BatchIds, CacheSettings, CacheStats};
use embersync::channel::{Channel, Trainer};
use embersync::{ErrorKind, Job, Mode, Result, RowwiseAdagrad, Sgd, TableSpec};
use embersync_tests::random::Random;

use crate::{Deployment, TIMEOUT, assert_error, create_adam_spec, run_job, to_bits, train_step};

/// Spawns a loader that repeats an epoch of `steps` batches of 8 ids until the returned trainer is dropped.
fn spawn_loader(name: &str, steps: u64, seed: u64) -> Result<Trainer<Vec<u64>>> {
    let (loader, trainer) = Channel::open(name, 5, steps, Vec::new)?;
    thread::spawn(move || {
        loader.run(|loader| {
            (0..).try_for_each(|step: u64| {
                let mut batch = loader.reserve(TIMEOUT)?;
                *batch = Random(seed << 32 | (step % steps)).sample_skewed_ids(8, 1000);
                batch.offer();
                Ok(())
            })
        });
    });
    Ok(trainer)
}

#[test]
fn evaluation_between_and_within_epochs_does_not_change_the_weights() {
    for workers in [1, 3] {
        let uncached = run_job(Deployment::Threads, workers, |job| {
            let (table, training) =
                (job.table("t", create_adam_spec(2))?, spawn_loader("train", 20, job.rank() as u64)?);
            for _ in 0..4 {
                while let Some(ids) = training.begin(TIMEOUT)? {
                    train_step(job, &table, &ids)?;
                }
            }
            Ok((table.digest()?, table.len()?))
        });
        let cached = run_job(Deployment::Threads, workers, |job| {
            let (table, rank) = (job.table("t", create_adam_spec(2))?, job.rank() as u64);
            let cache = job.cache(&[&table], CacheSettings::new(8 * workers))?;
            let (training, evaluation) = (spawn_loader("train", 20, rank)?, spawn_loader("test", 5 + rank, 9 + rank)?);
            let list_ids = |batch: &Vec<u64>, ids: &BatchIds<'_>| ids.add(&table, batch);
            let (mut training, mut evaluation) = (cache.feed(&training, list_ids), cache.feed(&evaluation, list_ids));
            let mut run_evaluation = || -> embersync::Result<()> {
                while let Some(ids) = evaluation.begin(TIMEOUT)? {
                    table.pull(&ids, &mut [0.0; 16])?;
                }
                Ok(())
            };
            for _ in 0..4 {
                while let Some(ids) = training.begin(TIMEOUT)? {
                    train_step(job, &table, &ids)?;
                    if ids.step() % 7 == rank { run_evaluation() } else { Result::Ok(()) }?;
                }
                run_evaluation()?;
            }
            Ok((table.digest()?, table.len()?))
        });
        assert_eq!(cached, uncached);
    }
}

#[test]
fn no_slot_stays_pinned_after_a_read_only_or_abandoned_epoch() -> Result<()> {
    let job = Job::local()?;
    let table = job.table("t", create_adam_spec(2))?;
    let (cache, batches) = (job.cache(&[&table], CacheSettings::new(64))?, spawn_loader("read", 10_000, 1)?);
    let mut feed = cache.feed(&batches, |batch, ids| ids.add(&table, batch));
    while let Some(ids) = feed.begin(TIMEOUT)? {
        table.pull(&ids, &mut [0.0; 16])?;
    }
    let stats = cache.stats();
    assert_eq!((stats.pinned_slots, stats.bytes_written, table.len()?), (0, 0, 0));
    assert!(stats.evictions > 10_000);

    train_step(&job, &table, &feed.begin(TIMEOUT)?.unwrap())?;
    wait_until(|| cache.stats().pinned_slots > 0);
    drop(feed);
    // The slots of in-flight fetches stay pinned until the rows arrive.
    wait_until(|| cache.stats().pinned_slots == 0);
    job.finish()
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    for _ in 0..60_000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
    panic!("timed out after 60 s waiting for the condition");
}

#[test]
fn stats_count_each_tier_and_only_dirty_rows_are_written_back() -> Result<()> {
    let job = Job::local()?;
    let table = job.table("t", TableSpec::hashed(4).optimizer(RowwiseAdagrad::default(), 0.1))?;
    let cache = job.cache(&[&table], CacheSettings::new(2).host_rows(2))?;
    train_step(&job, &table, &[1, 2, 1])?;
    for ids in [[1, 2], [3, 4], [1, 2]] {
        table.pull(&ids, &mut [0.0; 8])?;
    }
    let (fetched_row_bytes, written_row_bytes) = (8 + 4 * 6, 8 + 4 * 5);
    let expected = CacheStats {
        fast_hits: 2,
        host_hits: 2,
        misses: 4,
        bytes_fetched: 4 * fetched_row_bytes,
        ..CacheStats::default()
    };
    assert_eq!(cache.stats(), expected);
    cache.flush()?;
    table.pull(&[5, 6], &mut [0.0; 8])?;
    cache.finish()?;
    let expected = CacheStats {
        misses: 6,
        evictions: 2,
        bytes_fetched: 6 * fetched_row_bytes,
        bytes_written: 2 * written_row_bytes,
        ..expected
    };
    assert_eq!((cache.stats(), table.len()?), (expected, 2));
    assert!(cache.waited() > Duration::ZERO);
    job.finish()
}

#[test]
fn announced_rows_are_prefetched_and_pinned_until_their_guard_is_dropped() -> Result<()> {
    let job = Job::local()?;
    let table = job.table("t", TableSpec::hashed(1))?;
    let cache = job.cache(&[&table], CacheSettings::new(6))?;
    let count_fetched_rows = || cache.stats().bytes_fetched / 16;
    let [first, _second, _third] =
        [[1, 2, 3], [3, 4, 5], [6, 7, 8]].map(|ids| cache.announce(&[(&table, &ids)]).unwrap());
    wait_until(|| count_fetched_rows() == 6);
    table.pull(&[1, 2, 3], &mut [0.0; 3])?;
    assert_eq!((count_fetched_rows(), cache.stats().evictions), (6, 0));
    drop(first);
    wait_until(|| count_fetched_rows() == 8);
    let wait_time = cache.waited();
    table.pull(&[3, 4, 5, 6, 7, 8], &mut [0.0; 6])?;
    assert_eq!((count_fetched_rows(), cache.waited()), (8, wait_time));
    job.finish()
}

/// An allocator that records the address range of each allocation.
struct RecordingAllocator(Arc<Mutex<Vec<Range<usize>>>>);

#[allow(unsafe_code)]
// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for RecordingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
        let start = unsafe { System.alloc(layout) };
        self.0.lock().unwrap().push(start.addr()..start.addr() + layout.size());
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: `start` was returned by `System.alloc` with this `layout`.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn slots_index_current_weights_in_caller_allocated_memory() {
    for (deployment, spec) in [
        (Deployment::Threads, create_adam_spec(2).optimizer(Sgd::default(), 0.1)),
        (Deployment::Links, create_adam_spec(2)),
    ] {
        let gathered_count = AtomicUsize::new(0);
        run_job(deployment, 3, |job| {
            let (table, allocations) = (job.table("t", spec)?, Arc::default());
            let cache =
                job.cache(&[&table], CacheSettings::new(20).fast_memory(RecordingAllocator(Arc::clone(&allocations))))?;
            let (window, first_slot) = (cache.window(&table)?, 20 * job.rank() as u32);
            assert_eq!(window, first_slot..first_slot + 20);
            for step in 0..30 {
                let (ids, mut slots, mut rows) = (Random(step).sample_skewed_ids(16, 200), [0; 16], [0.0; 32]);
                cache.slots(&table, &ids, &mut slots)?;
                table.pull(&ids, &mut rows)?;
                cache.with_window(&table, |weights| {
                    assert!(allocations.lock().unwrap().iter().any(|range| range.contains(&weights.as_ptr().addr())));
                    for (slot, row) in slots.iter().zip(rows.chunks(2)).filter(|(slot, _)| window.contains(slot)) {
                        assert_eq!(to_bits(&weights[2 * (slot - first_slot) as usize..][..2]), to_bits(row));
                        gathered_count.fetch_add(1, Relaxed);
                    }
                })?;
                train_step(job, &table, &ids)?;
            }
            Ok(())
        });
        assert_eq!(gathered_count.into_inner(), 30 * 16);
    }
}

#[test]
fn workers_may_finish_after_unequal_numbers_of_steps() {
    for deployment in [Deployment::Threads, Deployment::Links] {
        let run_worker = |job: &Job, is_cached: bool| {
            let table = job.table("t", create_adam_spec(2))?;
            is_cached.then(|| job.cache(&[&table], CacheSettings::new(30))).transpose()?;
            (0..10 * job.rank() as u64)
                .try_for_each(|step| train_step(job, &table, &Random(step).sample_skewed_ids(9, 500)))?;
            if job.rank() == 2 { table.digest() } else { Ok(0) }
        };
        assert_eq!(
            run_job(deployment, 3, |job| run_worker(job, true)),
            run_job(Deployment::Threads, 3, |job| run_worker(job, false))
        );
    }
}

#[test]
fn save_flushes_and_load_invalidates_the_cache() {
    for (deployment, workers) in [(Deployment::Threads, 1), (Deployment::Threads, 3), (Deployment::Links, 3)] {
        let directory = tempfile::tempdir().unwrap();
        let run_worker = |job: &Job, is_cached: bool| {
            let (table, path) = (job.table("t", create_adam_spec(2))?, directory.path().join(is_cached.to_string()));
            let cache = is_cached.then(|| job.cache(&[&table], CacheSettings::new(30).host_rows(20))).transpose()?;
            let generate_batch = |step| Random(step * 3 + job.rank() as u64).sample_skewed_ids(9, 500);
            let train_steps =
                |mut steps: Range<u64>| steps.try_for_each(|step| train_step(job, &table, &generate_batch(step)));
            train_steps(0..250)?;
            job.save(&path, &[])?;
            let (saved_digest, snapshot) = (table.digest()?, job.snapshot(&table)?);
            train_steps(250..280)?;
            let (later_digest, guard) =
                (table.digest()?, cache.as_ref().map(|cache| cache.announce(&[(&table, &[1])])));
            table.push(&[1], &[1.0; 2])?;
            assert!(job.load(directory.path().join("missing")).is_err());
            job.load(&path)?;
            assert_eq!(table.digest()?, saved_digest);
            drop(guard);
            train_steps(250..280)?;
            assert_eq!(table.digest()?, later_digest);
            table.push(&[1], &[1.0; 2])?;
            job.restore(&table, &snapshot)?;
            train_steps(250..260)?;
            Ok([saved_digest, later_digest, table.digest()?, table.len()?])
        };
        assert_eq!(
            run_job(deployment, workers, |job| run_worker(job, true)),
            run_job(Deployment::Threads, workers, |job| run_worker(job, false))
        );
    }
}

#[test]
fn invalid_calls_report_their_cause_and_the_job_remains_usable() -> Result<()> {
    let job = Job::local()?;
    let (table, frozen) = (job.table("t", create_adam_spec(1))?, job.table("frozen", TableSpec::ranged(9, 1))?);
    let start_cache = |settings| job.cache(&[&table, &frozen], settings).map(drop);
    assert_error(start_cache(CacheSettings::new(0)), ErrorKind::Invalid, "rows must be >= 1");
    assert_error(start_cache(CacheSettings::new(usize::MAX)), ErrorKind::Invalid, "at most 2^30");
    assert_error(start_cache(CacheSettings::new(9).lookahead(5000)), ErrorKind::Invalid, "at most 1024");
    let other_job_table = Job::local()?.table("t", create_adam_spec(1))?;
    assert_error(job.cache(&[&other_job_table], CacheSettings::new(4)).map(drop), ErrorKind::Invalid, "another worker");
    // Gradients that were pushed before the cache started are transferred to it.
    table.push(&[1], &[1.0])?;

    let cache = job.cache(&[&table, &frozen], CacheSettings::new(4))?;
    job.step()?;
    assert_error(start_cache(CacheSettings::new(4)), ErrorKind::Invalid, "already has a cache");
    let oversized_batch = [1, 2, 3, 4, 5, 6, 7, 7, 1];
    let guard = cache.announce(&[(&table, &oversized_batch)])?;
    assert_error(
        table.pull(&oversized_batch, &mut [0.0; 9]),
        ErrorKind::Full,
        "needs a cache of 7 rows, and this one has 4",
    );
    drop(guard);
    assert_error(cache.announce(&[(&frozen, &[9])]).map(drop), ErrorKind::OutOfRange, "id 9");
    assert_error(frozen.set_optimizer(Sgd::default(), 0.1), ErrorKind::Invalid, "attach its optimizer before");
    let other = job.table("other", create_adam_spec(1))?;
    assert_error(cache.announce(&[(&other, &[9])]).map(drop), ErrorKind::Invalid, "not in this cache");
    table.push(&[2], &[1.0])?;
    cache.finish().and(cache.finish()).and(job.step())?;
    assert_error(cache.flush(), ErrorKind::Closed, "has finished");
    start_cache(CacheSettings::new(4))?;
    assert_eq!((table.len()?, table.steps()?), (2, 2));
    job.finish()?;

    let stale = Job::builder()
        .workers(2)
        .mode(Mode::Stale(1))
        .run(|job| job.cache(&[&job.table("t", create_adam_spec(1))?], CacheSettings::new(4)).map(drop));
    assert_error(stale, ErrorKind::Invalid, "synchronous");
    Ok(())
}
