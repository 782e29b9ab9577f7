//! Workers and servers connected by links with small frames.

use embersync::{Adam, ErrorKind, Init, Job, Limits, Result, TableSpec};
use embersync_core::link::{Link, MemoryLink};
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::table::Content;
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, ListCursor, Pull, Worker, WorkerConfig};
use embersync_tests::random::Random;

use crate::calls::assert_error;
use crate::{pull_rows_with_state, to_bits};

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(1 << 26))
}

fn build_spec() -> TableSpec {
    TableSpec::hashed(7).init(Init::Normal { mean: 0.0, std: 1.0 }).optimizer(Adam::default(), 0.1)
}

#[test]
fn split_requests_are_bit_identical_to_direct_calls() -> Result<()> {
    let (mut ports, mut servers) = (Vec::new(), Vec::new());
    for server in 0..2 {
        let (client_link, server_link) = MemoryLink::pair(256, 2);
        let config = ServerConfig { server, servers: 2, ..ServerConfig::new(Limits { ids: 150, ..Limits::DEFAULT }) };
        ports.push(LinkPort(client_link));
        servers.push((Server::new(config, create_memory())?, server_link));
    }
    let mut poll_servers =
        |_: &mut _| servers.iter_mut().try_for_each(|(server, link)| serve(server, 0, link).map(drop));
    let mut worker = Worker::new(WorkerConfig { servers: 2, ..WorkerConfig::new(Limits::DEFAULT) }, create_memory())?;
    let wide_table_result = worker.declare("wide", &TableSpec::hashed(59))?.wait(&mut ports, &mut poll_servers);
    assert_error(wide_table_result, ErrorKind::Full, "frames of 260 bytes");
    let table = worker.declare("t", &build_spec())?.wait(&mut ports, &mut poll_servers)?;
    let job = Job::local()?;
    let direct = job.table("t", build_spec())?;

    let mut random = Random(6);
    for step in 0..30 {
        let (ids, mut rows) = (random.sample_skewed_ids(200, 500), random.sample_floats(200 * 7, 1.0));
        if step % 5 == 0 {
            worker.assign(table, Content::Weights, &ids, &rows)?.wait(&mut ports, &mut poll_servers)?;
            direct.assign(&ids, &rows)?;
        } else if step % 2 == 0 {
            worker.pull(&mut [Pull::new(table, &ids, &mut rows)])?.wait(&mut ports, &mut poll_servers)?;
        }
        worker.push(table, &ids, None, &rows, &mut ports).and(direct.push(&ids, &rows))?;
        worker.step()?.wait(&mut ports, &mut poll_servers).and(job.step())?;
    }
    let (all_ids, mut rows) = (Vec::from_iter(0..500), vec![0.0; 500 * 21]);
    worker
        .pull(&mut [Pull::new(table, &all_ids, &mut rows).content(Content::WithState)])?
        .wait(&mut ports, &mut poll_servers)?;
    assert_eq!(to_bits(&rows), to_bits(&pull_rows_with_state(&direct, &all_ids)));
    let (mut cursor, mut listed_count) = (ListCursor::default(), 0);
    while !cursor.is_at_end() {
        listed_count += worker.list_ids(table, &mut cursor, &mut [0; 100])?.wait(&mut ports, &mut poll_servers)? as u64;
    }
    assert_eq!(listed_count, direct.len()?);
    worker.finish()?.wait(&mut ports, &mut poll_servers)?;
    assert!(servers.iter().all(|(server, _)| server.is_finished()));
    Ok(())
}

#[test]
fn a_step_and_a_pull_of_several_tables_take_one_round_trip() -> Result<()> {
    let ((client_link, mut server_link), round_trips) = (MemoryLink::pair(256, 64), std::cell::Cell::new(0));
    let (mut ports, mut server) =
        ([LinkPort(client_link)], Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?);
    let mut poll_servers = |_: &mut _| {
        round_trips.set(round_trips.get() + 1);
        (0..64).try_for_each(|_| serve(&mut server, 0, &mut server_link).map(drop))
    };
    let mut worker = Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory())?;
    let first_table = worker.declare("one", &build_spec())?.wait(&mut ports, &mut poll_servers)?;
    let second_table = worker.declare("other", &build_spec())?.wait(&mut ports, &mut poll_servers)?;
    let [mut first_rows, mut second_rows] = [[1.0; 14]; 2];
    round_trips.set(0);
    for first_id in (0..40).step_by(2) {
        let ids = [first_id, first_id + 1];
        worker.push(first_table, &ids, None, &first_rows, &mut ports).and(worker.push(
            second_table,
            &ids,
            None,
            &second_rows,
            &mut ports,
        ))?;
        worker.step()?.wait(&mut ports, &mut poll_servers)?;
        let mut pulls =
            [Pull::new(first_table, &ids, &mut first_rows), Pull::new(second_table, &ids, &mut second_rows)];
        worker.pull(&mut pulls)?.wait(&mut ports, &mut poll_servers)?;
    }
    assert_eq!(round_trips.get(), 1 + 20, "only the first step needs a `Prepare` round trip");
    Ok(())
}

#[test]
fn no_frame_panics_a_server_and_no_readers_frame_fails_the_job() -> Result<()> {
    let (mut random, mut error_count) = (Random(7), 0);
    for round in 0..4000 {
        let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?;
        let mut links = Vec::new();
        for rank in [Some(0), None] {
            let (peer, (client_link, mut server_link)) =
                (rank.map_or_else(|| server.open_reader(), Ok)?, MemoryLink::pair(256, 64));
            let (mut worker, mut ports) = (
                Worker::new(WorkerConfig { rank, ..WorkerConfig::new(Limits::DEFAULT) }, create_memory())?,
                [LinkPort(client_link)],
            );
            worker
                .declare("t", &build_spec())?
                .wait(&mut ports, |_| serve(&mut server, peer, &mut server_link).map(drop))?;
            links.push((ports, server_link));
        }
        let peer = round % 2;
        let ([LinkPort(client_link)], server_link) = &mut links[peer];
        let outcome = (0..20).try_for_each(|_| {
            // Most frames are well-formed, so that they pass the decoder.
            let (count, width) = (random.next_below(3) as u32, [0, 0, 7, 21, 23][random.next_below(5) as usize]);
            let mut words = vec![
                1 + random.next_below(10) as u32 + 256 * random.next_below(4).saturating_sub(round as u64 % 4) as u32,
                0,
                count,
                random.next_below(2) as u32,
            ];
            words.extend((0..count * (2 + width)).map(|_| (random.next_u64() >> (32 + random.next_below(32))) as u32));
            client_link.send(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>())?;
            serve(&mut server, peer, server_link).map(drop)
        });
        error_count += usize::from(outcome.is_err());
        assert!(peer == 0 || server.failure().is_none());
    }
    assert!(error_count > 3000);
    Ok(())
}
