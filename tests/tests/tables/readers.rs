//! A reader's effect on a server.

use embersync::{Limits, Result, Sgd, TableSpec};
use embersync_core::link::MemoryLink;
use embersync_core::memory::{Heap, Memory};
use embersync_core::message::Request;
use embersync_core::server::{Handling, Server, ServerConfig};
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, Direct, Pull, Worker, WorkerConfig};

use crate::memory::get_live_bytes;

fn create_worker(rank: Option<usize>) -> Result<Worker<'static>> {
    Worker::new(WorkerConfig { rank, ..WorkerConfig::new(Limits::DEFAULT) }, Memory::growable(Heap::new(usize::MAX)))
}

#[test]
fn a_large_pull_of_a_reader_takes_no_shard_memory() -> Result<()> {
    let heap = Heap::new(1 << 20);
    let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), Memory::growable(heap.clone()))?;
    let (mut worker, spec) = (create_worker(Some(0))?, TableSpec::hashed(1).optimizer(Sgd::default(), 1.0));
    let table = worker.declare("items", &spec)?.wait(&mut [Direct { server: &mut server, peer: 0 }], |_| Ok(()))?;
    // The ids and their slots would take 2.4 MB.
    let (ids, mut rows) = (Vec::from_iter(0..200_000), vec![0.0; 200_000]);
    let (expected_used, live_bytes) = (heap.used(), get_live_bytes());
    {
        let (peer, mut reader) = (server.open_reader()?, create_worker(None)?);
        let ports = &mut [Direct { server: &mut server, peer }];
        let table = reader.open("items")?.wait(ports, |_| Ok(()))?;
        reader.pull(&mut [Pull::new(table, &ids, &mut rows)])?.wait(ports, |_| Ok(()))?;

        let (peer, mut reader) = (server.open_reader()?, create_worker(None)?);
        let (client_link, mut server_link) = MemoryLink::pair(4096, 4);
        let ports = &mut [LinkPort(client_link)];
        let mut poll_server = |_: &mut _| serve(&mut server, peer, &mut server_link).map(drop);
        let table = reader.open("items")?.wait(ports, &mut poll_server)?;
        reader.pull(&mut [Pull::new(table, &ids, &mut rows)])?.wait(ports, &mut poll_server)?;
    }
    // Both readers are still open on the server.
    assert_eq!(heap.used(), expected_used);
    assert!(get_live_bytes() - live_bytes < 32 << 10, "{} bytes", get_live_bytes() - live_bytes);

    let ports = &mut [Direct { server: &mut server, peer: 0 }];
    worker.push(table, &ids[..1000], None, &[1.0; 1000], ports)?;
    worker.step()?.wait(ports, |_| Ok(()))
}

#[test]
fn a_readers_number_is_reused_only_after_it_is_closed() -> Result<()> {
    let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), Memory::growable(Heap::new(usize::MAX)))?;
    let first = server.open_reader()?;
    assert_eq!(server.handle(first, &Request::Finish)?, Handling::Accepted);
    assert_ne!(server.open_reader()?, first, "its `Done` reply is unsent");
    let (_client_link, mut server_link) = MemoryLink::pair(256, 4);
    serve(&mut server, first, &mut server_link)?;
    assert!(server.has_left(first));
    assert_ne!(server.open_reader()?, first, "the caller has yet to close it");
    server.close_reader(first);
    assert_eq!(server.open_reader()?, first);
    Ok(())
}
