//! Declarations that fail on some shards, and repeated declarations.

use embersync::{Adam, ErrorKind, Job, Limits, Result, Sgd, TableSpec};
use embersync_core::cache::{Cache, CacheConfig};
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::worker::{Call, Direct, Worker, WorkerConfig};

use crate::calls::assert_error;
use crate::pull_weights;

#[test]
fn a_table_that_one_shard_rejects_is_removed_from_the_others() -> Result<()> {
    for workers in [1, 3] {
        let directory = tempfile::tempdir()?;
        let declare_and_save = |job: &Job| {
            // One shard of 800 kB fits in the limit, and the second does not.
            assert_error(job.table("large", TableSpec::ranged(100_000, 4)), ErrorKind::Full, "out of memory");
            job.barrier()?;
            assert_error(job.open_table("large"), ErrorKind::Invalid, "large");
            job.save(directory.path(), b"")?;
            // This fits only if the first shard's memory was freed.
            job.table("large", TableSpec::ranged(50_000, 4))?;
            job.save(directory.path(), b"")
        };
        Job::builder().workers(workers).servers(2).max_memory(1 << 20).run(declare_and_save)?;
    }
    Ok(())
}

#[test]
fn a_cache_retracts_a_table_that_one_shard_rejects() -> Result<()> {
    let create_memory = |budget| Memory::growable(Heap::new(budget));
    let create_config = |server| ServerConfig { server, servers: 2, ..ServerConfig::new(Limits::DEFAULT) };
    let mut servers = [
        Server::new(create_config(0), create_memory(1 << 24))?,
        Server::new(create_config(1), create_memory(1 << 16))?,
    ];
    let ports = servers.each_mut().map(|server| Direct { server, peer: 0 });
    let cache = &mut Cache::new(CacheConfig::new(Limits::DEFAULT, 16), create_memory(usize::MAX), ports)?;
    let mut worker = Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory(usize::MAX))?;
    let poll_cache = |cache: &mut Cache<_, 2>| cache.poll().map(drop);
    let result = worker.declare("large", &TableSpec::ranged(100_000, 4))?.wait(cache, poll_cache);
    assert_error(result, ErrorKind::Full, "out of memory");
    worker.declare("small", &TableSpec::ranged(100, 4))?.wait(cache, poll_cache)?;
    for port in cache.ports() {
        assert_eq!(Vec::from_iter(port.server.tables().map(|(name, ..)| name)), ["small"]);
    }
    Ok(())
}

#[test]
fn an_optimizer_that_one_shard_rejects_is_removed_from_the_others() -> Result<()> {
    let job = Job::builder().servers(2).max_memory(1 << 20).local()?;
    let table = job.table("items", TableSpec::ranged(24_000, 4))?;
    table.assign(&[0, 1], &[1.0; 8])?;
    assert_error(table.set_optimizer(Adam::default(), 0.1), ErrorKind::Full, "out of memory");
    job.save(tempfile::tempdir()?.path(), b"")?;
    table.set_optimizer(Sgd::default(), 1.0)?;
    table.push(&[0, 1], &[-1.0; 8])?;
    job.step()?;
    assert_eq!(pull_weights(&table, &[0, 1]), [2.0; 8]);
    job.finish()
}

#[test]
fn declaring_a_frozen_table_again_keeps_it_frozen() -> Result<()> {
    let (jobs, spec) =
        (Job::builder().workers(2).local_workers()?, TableSpec::hashed(1).optimizer(Sgd::default(), 0.5));
    jobs[0].table("items", spec)?.set_lr(0.0)?;
    assert_eq!(jobs[0].table("items", spec)?.spec()?.lr, 0.0);
    // A table that was only opened has no learning rate yet, and takes the declared one.
    jobs[1].open_table("items")?;
    assert_eq!(jobs[1].table("items", spec)?.spec()?.lr, 0.5);
    jobs.iter().try_for_each(Job::finish)
}
