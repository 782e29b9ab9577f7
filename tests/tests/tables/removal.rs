//! Removing rows, dropping tables, and listing the changes since a mark.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use embersync::{Adagrad, Adam, Bags, Content, ErrorKind, Init, Job, Limits, Mode, Pooling, Result, Sgd, TableSpec};
use embersync_core::link::MemoryLink;
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, Direct, ListCursor, ListFilter, Pull, Worker, WorkerConfig};
use embersync_tests::random::Random;

use crate::{assert_error, list_key_space_specs, pull_rows_with_state, pull_weights, to_bits};

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(usize::MAX))
}

#[test]
fn removed_rows_behave_as_never_written() -> Result<()> {
    let all_ids = Vec::from_iter(0..60);
    for (spec, servers) in list_key_space_specs(60, 3).into_iter().flat_map(|spec| [(spec, 1), (spec, 3)]) {
        let spec = spec.init(Init::Normal { mean: 0.0, std: 1.0 }).optimizer(Adagrad::default(), 0.1);
        let (job, reference_job) = (Job::builder().servers(servers).local()?, Job::local()?);
        let (table, reference) = (job.table("items", spec)?, reference_job.table("items", spec)?);
        let initial_rows = pull_rows_with_state(&reference, &all_ids);
        let (mut random, mut written_ids) = (Random(3), BTreeSet::new());
        for _ in 0..50 {
            let (pushed_ids, removed_ids) = (random.sample_skewed_ids(12, 60), random.sample_skewed_ids(8, 60));
            // The server caches the slots of this pull, which the removal frees.
            pull_weights(&table, &pushed_ids);
            table.remove(&removed_ids)?;
            for id in &removed_ids {
                reference.assign_with_state(&[*id], &initial_rows[*id as usize * 6..][..6])?;
                written_ids.remove(id);
            }
            let gradients = random.sample_floats(12 * 3, 1.0);
            table.push(&pushed_ids, &gradients).and(reference.push(&pushed_ids, &gradients))?;
            job.step().and(reference_job.step())?;
            written_ids.extend(pushed_ids);
            assert_eq!(table.contains(&all_ids)?, Vec::from_iter(all_ids.iter().map(|id| written_ids.contains(id))));
            assert_eq!(table.len()?, written_ids.len() as u64);
        }
        let [actual, expected] = [&table, &reference].map(|table| to_bits(&pull_rows_with_state(table, &all_ids)));
        assert_eq!(actual, expected);
        job.finish().and(reference_job.finish())?;
    }
    Ok(())
}

#[test]
fn a_pooled_pull_can_read_missing_rows_as_zeros() -> Result<()> {
    let job = Job::builder().servers(2).local()?;
    let table = job.table("items", TableSpec::ranged(10, 1).init(Init::Constant(100.0)))?;
    table.assign(&[1, 2, 3], &[1.0, 2.0, 4.0])?;
    assert_error(table.remove(&[1, 10]), ErrorKind::OutOfRange, "10");
    table.remove(&[2])?;
    let (bags, mut pooled) = (Bags { offsets: &[0, 4], weights: None, pooling: Pooling::Sum }, [0.0]);
    job.pull(&mut [table.bags(&[1, 2, 3, 4], bags, &mut pooled).content(Content::WeightsOrZero)])?;
    assert_eq!(pooled, [5.0]);
    job.finish()
}

#[test]
fn a_dropped_table_frees_its_memory_name_and_number() -> Result<()> {
    for (workers, mode) in [(1, Mode::Synchronous), (3, Mode::Synchronous), (2, Mode::Asynchronous)] {
        let limits = Limits { tables: 4, ..Limits::DEFAULT };
        Job::builder().workers(workers).mode(mode).servers(2).limits(limits).max_memory(1 << 20).run(|job| {
            let kept_table = job.table("kept", TableSpec::hashed(1).optimizer(Sgd::default(), 1.0))?;
            job.table("model 0", TableSpec::hashed(1))?;
            // Each table takes 400 kB, and outlives the declaration of the next.
            for index in 1..20 {
                let spec = TableSpec::ranged(50_000, 2).optimizer(Sgd::default(), 1.0);
                let (old_name, new_name) = (format!("model {}", index - 1), format!("model {index}"));
                let (old_table, new_table) = (job.open_table(&old_name)?, job.table(&new_name, spec)?);
                kept_table.push(&[7], &[-1.0])?;
                job.drop_table(&old_name)?;
                assert_error(old_table.pull(&[], &mut []), ErrorKind::Closed, &format!("table {old_name} was dropped"));
                new_table.push(&[1], &[1.0; 2])?;
                job.step()?;
            }
            let old_table = job.open_table("model 19")?;
            old_table.push(&[1], &[1.0; 2])?;
            job.drop_table("model 19")?;
            job.step()?;
            let new_table = job.table("model 19", TableSpec::hashed(5))?;
            assert_error(old_table.len(), ErrorKind::Closed, "was dropped");
            assert_eq!((new_table.len()?, new_table.steps()?), (0, 0));
            assert_eq!(Vec::from_iter(job.tables()?.iter().map(|table| table.dim())), [1, 5]);
            job.drop_table("unknown")?;
            assert_eq!(pull_weights(&kept_table, &[7]), [19.0]);
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn workers_that_drop_different_tables_fail_the_job() {
    let result = Job::builder().workers(2).run(|job| {
        job.table("0", TableSpec::hashed(1)).and(job.table("1", TableSpec::hashed(1)))?;
        job.drop_table(&job.rank().to_string())
    });
    assert_error(result, ErrorKind::Mismatch, "worker 1 dropped table 1 where worker 0 dropped another table");
}

#[test]
fn a_reader_never_reads_another_table_through_a_dropped_one() -> Result<()> {
    let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?;
    let create_worker =
        |rank| Worker::new(WorkerConfig { rank, ..WorkerConfig::new(Limits::DEFAULT) }, create_memory());
    let (mut worker, mut reader, reader_peer) = (create_worker(Some(0))?, create_worker(None)?, server.open_reader()?);
    macro_rules! run_call {
        ($peer:expr, $call:expr) => {
            $call?.wait(&mut [Direct { server: &mut server, peer: $peer }], |_| unreachable!())
        };
    }
    run_call!(0, worker.declare("items", &TableSpec::hashed(1)))?;
    let old_table = run_call!(reader_peer, reader.open("items"))?;
    run_call!(0, worker.drop_table("items"))?;
    run_call!(0, worker.declare("items", &TableSpec::hashed(2).init(Init::Constant(3.0))))?;
    let result = run_call!(reader_peer, reader.pull(&mut [Pull::new(old_table, &[7], &mut [0.0])]));
    assert_error(result, ErrorKind::Closed, "table items was dropped");
    assert_error(run_call!(reader_peer, reader.get_stats(old_table)), ErrorKind::Closed, "table items was dropped");
    let (new_table, mut row) = (run_call!(reader_peer, reader.open("items"))?, [0.0; 2]);
    run_call!(reader_peer, reader.pull(&mut [Pull::new(new_table, &[7], &mut row)]))?;
    assert_eq!(row, [3.0; 2]);
    assert_error(reader.spec(old_table), ErrorKind::Closed, "was dropped");
    Ok(())
}

#[test]
fn changes_since_a_mark_are_listed_over_links() -> Result<()> {
    let (mut ports, mut servers) = (Vec::new(), Vec::new());
    for server in 0..2 {
        let (client_link, server_link) = MemoryLink::pair(256, 2);
        let config = ServerConfig { server, servers: 2, ..ServerConfig::new(Limits::DEFAULT) };
        ports.push(LinkPort(client_link));
        servers.push((Server::new(config, create_memory())?, server_link));
    }
    let mut poll_servers =
        |_: &mut _| servers.iter_mut().try_for_each(|(server, link)| serve(server, 0, link).map(drop));
    let mut worker = Worker::new(WorkerConfig { servers: 2, ..WorkerConfig::new(Limits::DEFAULT) }, create_memory())?;
    macro_rules! run_call {
        ($call:expr) => {
            $call?.wait(&mut ports, &mut poll_servers)?
        };
    }
    let table = run_call!(worker.declare("items", &TableSpec::ranged(20_000, 1).optimizer(Adam::default(), 0.1)));
    macro_rules! list_ids {
        ($cursor:expr) => {{
            let (mut cursor, mut page, mut ids) = ($cursor, [0; 100], BTreeSet::new());
            while !cursor.is_at_end() {
                let id_count = run_call!(worker.list_ids(table, &mut cursor, &mut page));
                ids.extend(&page[..id_count]);
            }
            Vec::<u64>::from_iter(ids)
        }};
    }
    run_call!(worker.assign(table, Content::Weights, &Vec::from_iter(0..300), &[1.0; 300]));
    assert_eq!(run_call!(worker.get_mark(table)), None);
    let mark = NonZeroU64::new(77).unwrap();
    assert_eq!(run_call!(worker.set_mark(table, mark)), Some(mark));
    run_call!(worker.remove(table, &Vec::from_iter(100..200)));
    for lr in [0.5, 0.25] {
        worker.set_lr(table, lr).and(worker.push(table, &[4, 150, 501], None, &[1.0; 3], &mut ports))?;
        run_call!(worker.step());
    }
    assert_eq!(list_ids!(ListCursor::new(ListFilter::Changed)), [4, 150, 501]);
    assert_eq!(list_ids!(ListCursor::new(ListFilter::Changed).shards(0..1)), [4, 150]);
    assert_eq!(list_ids!(ListCursor::new(ListFilter::Changed).shards(1..2)), [501]);
    assert_eq!(list_ids!(ListCursor::new(ListFilter::Removed)), Vec::from_iter(100..200));
    assert_eq!(run_call!(worker.get_shard_stats(table, 1..2)).rows, 101);
    let mut rates = [0.0; 4];
    assert_eq!(run_call!(worker.get_rates_since_mark(table, 0, &mut rates)), 2);
    assert_eq!((rates, run_call!(worker.get_mark(table))), ([0.5, 0.25, 0.0, 0.0], Some(mark)));

    run_call!(worker.set_mark(table, mark));
    assert_eq!(list_ids!(ListCursor::new(ListFilter::Changed)), [0u64; 0]);
    assert_eq!(list_ids!(ListCursor::new(ListFilter::Removed)), [0u64; 0]);
    // These ids overflow the log of one shard.
    run_call!(worker.remove(table, &Vec::from_iter((0..20_000).step_by(2))));
    assert_eq!(run_call!(worker.get_mark(table)), None);
    run_call!(worker.set_mark(table, mark));
    run_call!(worker.reset_table(table, Default::default(), 0, &[]));
    assert_eq!(run_call!(worker.get_mark(table)), None);
    Ok(())
}
