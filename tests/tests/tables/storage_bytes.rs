//! The sizes that the `storage_bytes` functions return are sufficient and minimal.

use std::mem::MaybeUninit;

use embersync::{ErrorKind, Keys, Lifecycle, Limits, Mode, Result, Split, TableSpec};
use embersync_core::cache::{Cache, CacheConfig};
use embersync_core::memory::{ALIGN, Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::worker::{Call, Direct, Ports, Pull, Worker, WorkerConfig};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

fn create_heap_memory() -> Memory<'static> {
    Memory::growable(Heap::new(1 << 26))
}

/// Random limits, each with the maximum number of tables that they allow.
fn generate_cases() -> impl Iterator<Item = (Limits, Vec<TableSpec>, Random)> {
    (0..60).map(|seed| {
        let (mut random, optimizers) = (Random(seed), list_optimizers());
        let (ids, tables) = (1 + random.next_below(70), 1 + random.next_below(3) as usize);
        let rows = ids + random.next_below(700);
        let mut sample_spec = || {
            let create_ranged_keys = |split| Keys::Ranged { rows, split };
            let keys = [Keys::Hashed, create_ranged_keys(Split::Interleaved), create_ranged_keys(Split::Contiguous)]
                [random.next_below(3) as usize];
            let optimizer = optimizers[random.next_below(optimizers.len() as u64) as usize];
            let spec =
                TableSpec { keys, ..TableSpec::hashed(1 + random.next_below(40) as usize) }.optimizer(optimizer, 0.1);
            if keys == Keys::Hashed && seed % 2 == 0 { spec.min_count(1 + seed as u32 % 4).ttl_steps(5) } else { spec }
        };
        let specs = (0..tables).map(|_| sample_spec()).collect();
        (Limits { tables, ids: ids as usize, rows: rows as usize, quota: 1 << 20, readers: 0 }, specs, random)
    })
}

/// Adds `max_rows` to those of `specs` that have a lifecycle, which needs `limits.ids` of at least 2 on several shards.
fn add_max_rows(specs: &mut [TableSpec], limits: &Limits) {
    let specs = specs.iter_mut().filter(|spec| spec.lifecycle.is_enabled() && limits.ids > 1);
    specs.for_each(|spec| *spec = spec.max_rows(limits.ids as u64));
}

#[track_caller]
fn assert_size_is_exact(bytes: usize, run_job: impl Fn(Memory<'_>) -> Result<()>) {
    let mut buffer = vec![MaybeUninit::uninit(); bytes + ALIGN];
    let start = buffer.as_ptr().align_offset(ALIGN);
    run_job(Memory::lent(&mut buffer[start..start + bytes])).unwrap();
    assert_eq!(run_job(Memory::lent(&mut buffer[start..start + bytes - 1])).unwrap_err().kind(), ErrorKind::Full);
}

/// Declares the tables and, unless the worker is a reader, writes every row in calls of `limits.ids` ids.
fn fill_tables<P: Ports>(
    worker: &mut Worker<'_>,
    specs: &[TableSpec],
    ports: &mut P,
    idle: impl Fn(&mut P) -> Result<()>,
) -> Result<()> {
    let WorkerConfig { limits, rank, .. } = *worker.config();
    for (index, spec) in specs.iter().enumerate() {
        let table = worker.declare(&format!("t{index}"), spec)?.wait(ports, &idle)?;
        for ids in Vec::from_iter(0..limits.rows as u64).chunks(limits.ids) {
            let mut rows = vec![0.0; ids.len() * spec.dim];
            worker.pull(&mut [Pull::new(table, ids, &mut rows)])?.wait(ports, &idle)?;
            if rank.is_some() {
                worker.push(table, ids, None, &vec![0.5; rows.len()], ports)?;
                worker.step()?.wait(ports, &idle)?;
            }
        }
    }
    Ok(())
}

fn create_servers(server_count: usize, template: &ServerConfig<'static>) -> Vec<Server<'static>> {
    (0..server_count)
        .map(|server| {
            Server::new(ServerConfig { server, servers: server_count, ..*template }, create_heap_memory()).unwrap()
        })
        .collect()
}

fn create_ports<'a, 'm>(servers: &'a mut [Server<'m>], peer: usize) -> Vec<Direct<'a, 'm>> {
    servers.iter_mut().map(|server| Direct { server, peer }).collect()
}

#[test]
fn the_storage_bytes_of_a_server_are_exact() {
    for (limits, mut specs, mut random) in generate_cases() {
        let [server_count, workers, readers] = [1, 1, 0].map(|min_count| min_count + random.next_below(3) as usize);
        add_max_rows(&mut specs, &limits);
        // A lifecycle needs several workers to be synchronous.
        specs.iter_mut().filter(|_| workers > 1).for_each(|spec| spec.lifecycle = Lifecycle::NONE);
        let (limits, mode) = (Limits { readers, ..limits }, Mode::Asynchronous);
        let server = random.next_below(server_count as u64) as usize;
        let config = ServerConfig { server, servers: server_count, workers, mode, ..ServerConfig::new(limits) };
        assert_size_is_exact(config.storage_bytes(&specs), |memory| {
            let mut servers = Vec::new();
            for other_index in (0..server_count).filter(|&other_index| other_index != server) {
                servers.push(Server::new(ServerConfig { server: other_index, ..config }, create_heap_memory())?);
            }
            servers.insert(server, Server::new(config, memory)?);
            for peer in 0..workers + readers {
                let rank = (peer < workers).then_some(peer);
                if rank.is_none() {
                    servers.iter_mut().try_for_each(|server| server.open_reader().map(drop))?;
                }
                let worker_config =
                    WorkerConfig { rank, workers, servers: server_count, mode, ..WorkerConfig::new(limits) };
                fill_tables(
                    &mut Worker::new(worker_config, create_heap_memory())?,
                    &specs,
                    &mut create_ports(&mut servers, peer),
                    |_| unreachable!(),
                )?;
            }
            Ok(())
        });
    }
}

#[test]
fn the_storage_bytes_of_a_worker_are_exact() {
    for (limits, mut specs, mut random) in generate_cases() {
        add_max_rows(&mut specs, &limits);
        let config = WorkerConfig { servers: 1 + random.next_below(3) as usize, ..WorkerConfig::new(limits) };
        assert_size_is_exact(config.storage_bytes(&specs), |memory| {
            let mut servers = create_servers(config.servers, &ServerConfig::new(limits));
            fill_tables(
                &mut Worker::new(config, memory)?,
                &specs,
                &mut create_ports(&mut servers, 0),
                |_| unreachable!(),
            )
        });
    }
}

#[test]
fn the_storage_bytes_of_a_cache_are_exact() {
    for (limits, specs, mut random) in generate_cases() {
        let [extra_rows, host_rows, batches] = [100, 300, 5].map(|end| random.next_below(end) as usize);
        let config = CacheConfig { host_rows, batches, ..CacheConfig::new(limits, limits.ids + extra_rows) };
        assert_size_is_exact(config.storage_bytes(2, &specs), |memory| {
            let create_server =
                |server| Server::new(ServerConfig { server, servers: 2, ..config.server }, create_heap_memory());
            let mut servers = [create_server(0)?, create_server(1)?];
            let cache = &mut Cache::new(config, memory, servers.each_mut().map(|server| Direct { server, peer: 0 }))?;
            fill_tables(&mut Worker::new(WorkerConfig::new(limits), create_heap_memory())?, &specs, cache, |cache| {
                cache.poll().map(drop)
            })
        });
    }
}
