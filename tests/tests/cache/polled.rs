//! Tests of the core cache in caller-provided memory, over one link with the minimum frame size, on one thread.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use embersync::{ErrorKind, Job, Limits, Result};
use embersync_core::cache::{Cache, CacheConfig};
use embersync_core::link::MemoryLink;
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::table::Content;
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, Direct, Pull, Worker, WorkerConfig};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::{assert_error, create_adam_spec, to_bits};

const LIMITS: Limits = Limits { tables: 1, ids: 40, rows: 0, quota: 1 << 12, readers: 0 };

fn create_server() -> Result<Server<'static>> {
    Server::new(ServerConfig::new(Limits::DEFAULT), Memory::growable(Heap::new(1 << 26)))
}

#[test]
fn results_are_bit_identical_with_a_slow_server_and_fixed_memory() -> Result<()> {
    for (optimizer, seed) in list_optimizers().into_iter().zip(0..) {
        let (spec, job, (client_link, mut server_link)) = (
            create_adam_spec(3).optimizer(optimizer, 0.1),
            Job::local()?,
            MemoryLink::pair(256, 2 + 200 * (seed as usize % 2)),
        );
        let (reference, server) = (job.table("t", spec)?, RefCell::new(create_server()?));
        let [mut cache_bytes, mut worker_bytes] = [48 << 10, 8 << 10].map(|len| vec![MaybeUninit::uninit(); len]);
        let config = CacheConfig { host_rows: 10 * (seed as usize % 3), ..CacheConfig::new(LIMITS, 60) };
        let cache = &mut Cache::new(config, Memory::lent(&mut cache_bytes), [LinkPort(client_link)])?;
        let mut worker = Worker::new(WorkerConfig::new(LIMITS), Memory::lent(&mut worker_bytes))?;
        // The server runs only while the worker waits, so fetches stay in flight for as many steps as possible.
        let mut poll_peers = |cache: &mut Cache<_>| {
            serve(&mut server.borrow_mut(), 0, &mut server_link).and_then(|_| cache.poll()).map(drop)
        };
        assert_error(worker.open("t")?.wait(cache, &mut poll_peers), ErrorKind::Invalid, "no table t");
        let table = worker.declare("t", &spec)?.wait(cache, &mut poll_peers)?;

        let mut random = Random(seed);
        let rounds: Vec<_> = (0..7).map(|_| random.sample_skewed_ids(35, 120)).collect();
        for (round, ids) in (0..).zip(&rounds) {
            let (mut rows, mut expected) = ([0.0; 105], [0.0; 105]);
            worker.pull(&mut [Pull::new(table, ids, &mut rows)])?.wait(cache, &mut poll_peers)?;
            reference.pull(ids, &mut expected)?;
            assert_eq!(to_bits(&rows), to_bits(&expected), "{optimizer:?}");
            if let Some(next) = rounds.get(round as usize + 1) {
                worker.announce(table, round + 1, next)?.wait(cache, &mut poll_peers)?;
            }
            for step in 0..100 {
                let ids = if step == 0 { ids } else { &ids[..2] };
                let gradients = random.sample_floats(3 * ids.len(), 1.0);
                worker.push(table, ids, None, &gradients, cache).and(reference.push(ids, &gradients))?;
                worker.step()?.wait(cache, &mut poll_peers).and(job.step())?;
            }
            worker.retire(round)?.wait(cache, &mut poll_peers)?;
        }
        worker.finish()?.wait(cache, &mut poll_peers)?;

        let server = &mut *server.borrow_mut();
        assert!(server.is_finished() && server.owned_tables().next().is_none());
        assert_eq!(server.tables().next().unwrap().2.rows, reference.len()?);
        let mut reader = Worker::new(
            WorkerConfig { rank: None, ..WorkerConfig::new(Limits::DEFAULT) },
            Memory::growable(Heap::new(1 << 20)),
        )?;
        let ports = &mut [Direct { peer: server.open_reader()?, server }];
        let (all_ids, table) = (Vec::from_iter(0..120), reader.open("t")?.wait(ports, |_| unreachable!())?);
        let [mut rows, mut expected] = [(); 2].map(|()| vec![0.0; 120 * (3 + optimizer.state_len(3))]);
        reader
            .pull(&mut [Pull::new(table, &all_ids, &mut rows).content(Content::WithState)])?
            .wait(ports, |_| unreachable!())?;
        reference.pull_with_state(&all_ids, &mut expected)?;
        assert_eq!(to_bits(&rows), to_bits(&expected), "{optimizer:?}");
    }
    Ok(())
}

#[test]
fn memory_use_is_constant_for_reads_without_steps() -> Result<()> {
    let (heap, server) = (Heap::new(1 << 20), &mut create_server()?);
    let create_memory = || Memory::growable(heap.clone());
    let cache = &mut Cache::new(CacheConfig::new(LIMITS, 100), create_memory(), [Direct { server, peer: 0 }])?;
    let (mut worker, poll_peers) =
        (Worker::new(WorkerConfig::new(LIMITS), create_memory())?, |cache: &mut Cache<_>| cache.poll().map(drop));
    let table = worker.declare("t", &create_adam_spec(1))?.wait(cache, poll_peers)?;
    let (list_ids, mut used_bytes) = (|batch: u64| Vec::from_iter(20 * batch..20 * (batch + 1)), 0);
    for batch in 0..10_000 {
        worker.announce(table, batch + 2, &list_ids(batch + 2))?.wait(cache, poll_peers)?;
        worker.pull(&mut [Pull::new(table, &list_ids(batch), &mut [0.0; 20])])?.wait(cache, poll_peers)?;
        worker.retire(batch)?.wait(cache, poll_peers)?;
        used_bytes = if batch == 10 { heap.used() } else { used_bytes };
    }
    assert_eq!((heap.used(), cache.stats().pinned_slots), (used_bytes, 40));
    Ok(())
}

#[test]
fn closed_link_is_reported_to_the_worker_and_the_server() -> Result<()> {
    for drops_server_link in [false, true] {
        let ((client_link, mut server_link), mut server, create_memory) =
            (MemoryLink::pair(256, 2), create_server()?, || Memory::growable(Heap::new(1 << 20)));
        let mut cache = Cache::new(CacheConfig::new(LIMITS, 8), create_memory(), [LinkPort(client_link)])?;
        let mut worker = Worker::new(WorkerConfig::new(LIMITS), create_memory())?;
        let poll_peers =
            |cache: &mut Cache<_>| serve(&mut server, 0, &mut server_link).and_then(|_| cache.poll()).map(drop);
        let table = worker.declare("t", &create_adam_spec(1))?.wait(&mut cache, poll_peers)?;
        if drops_server_link {
            drop(server_link);
            let result = worker
                .pull(&mut [Pull::new(table, &[1], &mut [0.0])])?
                .wait(&mut cache, |cache| cache.poll().map(drop));
            assert_error(result, ErrorKind::Closed, "link was closed");
        } else {
            drop(cache);
            assert_error(
                serve(&mut server, 0, &mut server_link),
                ErrorKind::Closed,
                "incomplete without their caches: t",
            );
        }
    }
    Ok(())
}
