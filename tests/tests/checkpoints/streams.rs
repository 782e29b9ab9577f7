//! Streaming a table as firmware does: with caller-provided memory, small frames and a one-row buffer.

use std::mem::MaybeUninit;

use embersync::{Adam, ErrorKind, Job, Limits, Optimizer, Result};
use embersync_core::checkpoint::{Blocking, Runner, StreamReader, Transfer, TransferBuffer};
use embersync_core::link::MemoryLink;
use embersync_core::memory::Memory;
use embersync_core::server::{Server, ServerConfig};
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Worker, WorkerConfig};
use embersync_tests::optimizers::list_optimizers;

use crate::{assert_error, create_spec, read_states, run_steps, save_trained_job};

/// Loads each of `streams` in order, with a microcontroller's limits. Returns the results and the stream saved
/// afterwards.
fn load_on_microcontroller(optimizer: Optimizer, streams: &[&[u8]]) -> Result<(Vec<Result<u64>>, Vec<u8>)> {
    let (limits, mut bytes) =
        (Limits { tables: 1, ids: 8, rows: 256, quota: 1024, readers: 0 }, [MaybeUninit::uninit(); 1 << 17]);
    let (server_bytes, worker_bytes) = bytes.split_at_mut(1 << 16);
    let mut server = Server::new(ServerConfig::new(limits), Memory::lent(server_bytes))?;
    let worker = &mut Worker::new(WorkerConfig::new(limits), Memory::lent(worker_bytes))?;
    let (client_link, mut server_link) = MemoryLink::pair(256, 2);
    let runner =
        &mut Blocking(&mut [LinkPort(client_link)], |_: &mut _| serve(&mut server, 0, &mut server_link).map(drop));
    let table = runner.run(worker.declare("table", &create_spec(optimizer)))?;
    let (mut transfer, buffer) =
        (Transfer { worker, runner, table }, &mut TransferBuffer { ids: &mut [0], floats: &mut [0.0; 19] });
    let mut load_stream = |stream: &[u8]| {
        let loaded = transfer.load(stream, buffer);
        let rows = transfer.runner.run(transfer.worker.get_stats(table))?.rows;
        assert!(loaded.is_ok() || rows == 0);
        loaded.map(|()| rows)
    };
    let (outcomes, mut flash) = (streams.iter().map(|stream| load_stream(stream)).collect(), vec![0xff; 1 << 16]);
    assert_error(transfer.save(&mut flash[..50], buffer), ErrorKind::Io, "the stream failed");
    transfer.save(&mut flash[..], buffer).map(|()| (outcomes, flash))
}

#[test]
fn round_trip_through_a_microcontroller_is_bit_identical() -> Result<()> {
    for optimizer in list_optimizers() {
        let (_directory, job, [table, _]) = save_trained_job(optimizer)?;
        let (table, early_snapshot) = ([table.clone()], job.snapshot(&table)?);
        run_steps(&job, &table, 50..400)?;
        let (outcomes, flash) = load_on_microcontroller(optimizer, &[&early_snapshot, &job.snapshot(&table[0])?])?;
        assert_eq!(outcomes[1], table[0].len());

        let other_job = Job::local()?;
        let copy = [other_job.table("copy", create_spec(optimizer))?];
        other_job.restore(&copy[0], &flash)?;
        run_steps(&job, &table, 400..700).and(run_steps(&other_job, &copy, 400..700))?;
        assert_eq!(read_states(&copy)?, read_states(&table)?, "{optimizer:?}");
    }
    Ok(())
}

#[test]
fn every_truncation_and_bit_flip_is_rejected_without_failing_the_job() -> Result<()> {
    let (job, optimizer) = (Job::local()?, Adam { weight_decay: 0.1, ..Adam::default() });
    let table = [job.table("t", create_spec(optimizer))?];
    run_steps(&job, &table, 0..2)?;
    let snapshot = job.snapshot(&table[0])?;
    let flip_bit =
        |index: usize| [&snapshot[..index], &[snapshot[index] ^ 1 << (index % 8)], &snapshot[index + 1..]].concat();
    let corruptions =
        Vec::from_iter((0..snapshot.len()).flat_map(|index| [snapshot[..index].to_vec(), flip_bit(index)]));
    let streams = Vec::from_iter(corruptions.iter().chain([&snapshot]).map(Vec::as_slice));
    let (mut outcomes, _) = load_on_microcontroller(optimizer.into(), &streams)?;
    assert_eq!(outcomes.pop(), Some(table[0].len()));
    assert!(outcomes.iter().all(Result::is_err));
    let buffer = &mut TransferBuffer { ids: &mut [0; 3], floats: &mut [0.0; 64] };
    let valid_streams = streams
        .iter()
        .filter(|stream| StreamReader::open(**stream).and_then(|(_, reader)| reader.verify(buffer)).is_ok());
    assert_eq!(valid_streams.count(), 1);
    Ok(())
}
