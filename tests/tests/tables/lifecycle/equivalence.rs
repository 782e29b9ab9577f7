//! Every deployment of a table with a lifecycle matches the dictionary model, across restarts.

use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::thread;

use embersync::cache::CacheSettings;
use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::net::Transport;
use embersync::{Content, Init, Job, JobBuilder, Lifecycle, Result, Table, TableSpec};
use embersync_core::memory::{ALIGN, Memory};
use embersync_core::standalone::{self, TableConfig};
use embersync_tests::optimizers::list_optimizers;

use super::model::{Model, Observation, Operation};
use crate::{pull_rows_with_state, pull_weights, to_bits};

const ID_COUNT: u64 = 240;
const DIM: usize = 3;

/// Every combination of the three settings, and their smallest values.
fn list_lifecycles() -> Vec<Lifecycle> {
    let combine_settings = |bits: u32| Lifecycle {
        min_count: [1, 3][bits as usize & 1],
        ttl_steps: (bits & 2 != 0).then_some(9),
        max_rows: (bits & 4 != 0).then_some(25),
    };
    let smallest =
        [(Some(1), None), (None, Some(1))].map(|(ttl_steps, max_rows)| Lifecycle { min_count: 2, ttl_steps, max_rows });
    (1..8).map(combine_settings).chain(smallest).collect()
}

/// Every optimizer with every lifecycle.
fn list_specs() -> Vec<TableSpec> {
    let spec = TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 1.0 });
    let combine = |optimizer| {
        list_lifecycles()
            .into_iter()
            .map(move |lifecycle| TableSpec { lifecycle, ..spec.with_optimizer(optimizer, 0.1) })
    };
    list_optimizers().into_iter().flat_map(combine).collect()
}

/// Applies `operations` as one worker of `job`. A cached table's counters depend on when its rows are written back.
fn apply_operations(job: &Job, table: &Table, operations: &[Operation], has_exact_counters: bool) -> Result<()> {
    let is_last_rank = job.rank() + 1 == job.workers();
    for (index, operation) in operations.iter().enumerate() {
        match operation {
            Operation::Step(workers) => {
                let worker = &workers[job.rank()];
                if worker.is_pulled {
                    pull_weights(table, &worker.ids);
                }
                worker.gradients.iter().try_for_each(|gradients| table.push(&worker.ids, gradients))?;
                job.step()?;
            }
            Operation::Assign(ids, rows) if is_last_rank => table.assign(ids, rows)?,
            Operation::Assign(..) => table.assign(&[], &[])?,
            Operation::Remove(ids) => table.remove(if job.rank() == 0 { ids } else { &[] })?,
            // The other workers keep the slots of their last pull.
            Operation::Check(_) if !is_last_rank => {}
            Operation::Check(expected) => {
                let context = format!("operation {index} on {:?}", table.spec()?);
                let id_count = expected.row_bits.len() / (table.dim() + table.state_len()?);
                let (all_ids, mut listed_ids) = (Vec::from_iter(0..id_count as u64), Vec::new());
                table.scan(|ids, _| listed_ids.extend_from_slice(ids))?;
                listed_ids.sort_unstable();
                assert_eq!(listed_ids, expected.present_ids, "{context}");
                assert_eq!(table.len()?, listed_ids.len() as u64, "{context}");
                let is_listed = Vec::from_iter(all_ids.iter().map(|id| listed_ids.binary_search(id).is_ok()));
                assert_eq!(table.contains(&all_ids)?, is_listed, "{context}");
                let row_bits = all_ids.chunks(60).flat_map(|ids| to_bits(&pull_rows_with_state(table, ids)));
                assert!(row_bits.eq(expected.row_bits.iter().copied()), "{context}");
                let weight_bits = all_ids.chunks(60).flat_map(|ids| to_bits(&pull_weights(table, ids)));
                let expected_rows = expected.row_bits.chunks(expected.row_bits.len() / id_count);
                assert!(weight_bits.eq(expected_rows.flat_map(|row| &row[..table.dim()]).copied()), "{context}");
                if has_exact_counters {
                    assert_eq!(table.read_lifecycle_counters()?, expected.counters, "{context}");
                }
            }
        }
    }
    Ok(())
}

/// Runs `operations` on the job of `builder`, from the table in `snapshot`, and replaces that with the result.
fn resume_from_snapshot(
    builder: JobBuilder,
    spec: TableSpec,
    operations: &[Operation],
    snapshot: &mut Vec<u8>,
) -> Result<()> {
    let snapshots = builder.run(|job| {
        let table = job.table("items", spec)?;
        if !snapshot.is_empty() {
            job.restore(&table, snapshot)?;
        }
        apply_operations(job, &table, operations, true)?;
        job.snapshot(&table)
    });
    snapshots.map(|mut snapshots| *snapshot = snapshots.swap_remove(0))
}

#[test]
fn any_number_of_shards_and_workers_matches_the_model_across_snapshots() -> Result<()> {
    for (index, spec) in list_specs().into_iter().enumerate() {
        let workers = 1 + index / 2 % 3;
        let (mut model, mut snapshot) = (Model::new(spec, workers, ID_COUNT, index as u64)?, Vec::new());
        for servers in (index..index + 2).map(|turn| 1 + turn % 5) {
            let builder = Job::builder().workers(workers).servers(servers);
            resume_from_snapshot(builder, spec, &model.sample_operations(30)?, &mut snapshot)?;
        }
    }
    Ok(())
}

#[test]
fn a_large_warm_start_beyond_max_rows_matches_the_model_on_threads() -> Result<()> {
    const ID_COUNT: u64 = 24_000;
    let spec = TableSpec::hashed(1).optimizer(list_optimizers()[2], 0.1).min_count(2);
    for spec in [spec.max_rows(1500), spec.ttl_steps(4)] {
        let (mut model, mut snapshot) = (Model::new(spec, 1, ID_COUNT, 7)?, Vec::new());
        let warm_start = model.assign_rows((ID_COUNT / 2..ID_COUNT).collect())?;
        resume_from_snapshot(Job::builder(), spec, &[warm_start], &mut snapshot)?;
        for threads in [3, 1] {
            resume_from_snapshot(Job::builder().threads(threads), spec, &model.sample_operations(14)?, &mut snapshot)?;
        }
    }
    Ok(())
}

#[test]
fn both_transports_match_the_model() -> Result<()> {
    for (transport, spec_index) in [(Transport::Tcp, 4 * 9 + 6), (Transport::Shm, 5 * 9 + 4)] {
        let spec = list_specs()[spec_index];
        let operations = Model::new(spec, 2, ID_COUNT, 1)?.sample_operations(80)?;
        let mut cluster = Cluster::default();
        cluster.size = Size { workers: 2, servers: 2 };
        cluster.links.transport = if cfg!(target_os = "linux") { transport } else { Transport::Tcp };
        let scheduler = Scheduler::bind(&cluster)?;
        let create_builder = || Job::builder().cluster(scheduler.cluster());
        let servers = [create_builder().server()?.spawn()?, create_builder().server()?.spawn()?];
        let run_worker = |builder: JobBuilder| {
            let job = builder.connect()?;
            let table = job.table("items", spec)?;
            apply_operations(&job, &table, &operations[..40], true)?;
            job.restore(&table, &job.snapshot(&table)?)?;
            apply_operations(&job, &table, &operations[40..], true).and_then(|()| job.finish())
        };
        thread::scope(|scope| {
            let workers = [create_builder(), create_builder()].map(|builder| scope.spawn(|| run_worker(builder)));
            workers.into_iter().try_for_each(|worker| worker.join().unwrap())
        })?;
        servers.into_iter().try_for_each(|server| server.wait())?;
    }
    Ok(())
}

#[test]
fn a_cache_matches_the_model() -> Result<()> {
    for (index, spec) in list_specs().into_iter().filter(|spec| spec.lifecycle.max_rows.is_none()).enumerate() {
        let workers = 1 + index / 4 % 2;
        let mut model = Model::new(spec, workers, ID_COUNT, index as u64)?;
        let segments = [model.sample_operations(10)?, model.sample_operations(45)?, model.sample_operations(8)?];
        Job::builder().workers(workers).servers(1 + index % 3).run(|job| {
            let table = job.table("items", spec)?;
            apply_operations(job, &table, &segments[0], true)?;
            let cache = job.cache(&[&table], CacheSettings::new(80).host_rows(index % 3 * 10))?;
            apply_operations(job, &table, &segments[1], false)?;
            cache.finish()?;
            apply_operations(job, &table, &segments[2], false)
        })?;
    }
    Ok(())
}

#[test]
fn a_chain_of_saves_matches_the_model() -> Result<()> {
    for (index, spec) in list_specs().into_iter().enumerate().step_by(8) {
        let (directory, model) = (tempfile::tempdir().unwrap(), Mutex::new(Model::new(spec, 1, ID_COUNT, 3)?));
        for restart in 0..2 {
            Job::builder().servers(1 + (index + restart) % 5).run(|job| {
                let table = job.table("items", spec)?;
                if restart > 0 {
                    job.load(directory.path())?;
                }
                // With a `ttl_steps` of 9, frequent ids expire and are admitted again between two saves.
                [25, 3, 3, 12].into_iter().try_for_each(|operation_count| {
                    apply_operations(job, &table, &model.lock().unwrap().sample_operations(operation_count)?, true)?;
                    job.save(directory.path(), &[])?;
                    assert_eq!(embersync::Checkpoint::open(directory.path())?.tables()[0].digest()?, table.digest()?);
                    Result::<()>::Ok(())
                })
            })?;
        }
    }
    Ok(())
}

fn observe_standalone_table(table: &mut standalone::Table<'_>) -> Result<Observation> {
    let (ids, width) = (Vec::from_iter(0..ID_COUNT), table.context().layout().width(Content::WithState));
    let (mut rows, mut presence) = (vec![0.0; ids.len() * width], vec![0.0; ids.len()]);
    table.pull_content(Content::WithState, &ids, &mut rows)?;
    table.pull_content(Content::Presence, &ids, &mut presence)?;
    let present_ids = Vec::from_iter(ids.into_iter().filter(|&id| presence[id as usize] == 1.0));
    assert_eq!(table.get_stats().rows, present_ids.len() as u64);
    Ok(Observation { present_ids, counters: table.read_lifecycle_counters(), row_bits: to_bits(&rows) })
}

#[test]
fn a_standalone_table_without_an_allocator_matches_the_model_and_a_job() -> Result<()> {
    for (index, spec) in list_specs().into_iter().enumerate().step_by(2) {
        // With expiry or eviction, the table must reuse its slots to fit.
        let is_bounded = spec.lifecycle.ttl_steps.or(spec.lifecycle.max_rows).is_some();
        let config = TableConfig::new(spec, if is_bounded { 130 } else { ID_COUNT as usize }, 40);
        let mut bytes = vec![MaybeUninit::uninit(); config.storage_bytes() + ALIGN];
        let start = bytes.as_ptr().align_offset(ALIGN);
        let bytes = &mut bytes[start..][..config.storage_bytes()];
        assert!(standalone::Table::new("items", config, Memory::lent(&mut bytes[1..])).is_err());
        let mut table = standalone::Table::new("items", config, Memory::lent(bytes))?;
        let (mut model, mut snapshot) = (Model::new(spec, 1, ID_COUNT, index as u64)?, vec![0; 1 << 15]);
        for _ in 0..2 {
            for operation in model.sample_operations(100)? {
                match operation {
                    Operation::Step(workers) => {
                        workers[0].gradients.iter().try_for_each(|gradients| table.push(&workers[0].ids, gradients))?;
                        table.step()?;
                    }
                    Operation::Assign(ids, rows) => table.assign(Content::Weights, &ids, &rows)?,
                    Operation::Remove(ids) => table.remove(&ids)?,
                    Operation::Check(expected) => {
                        assert!(observe_standalone_table(&mut table)? == expected, "{spec:?}")
                    }
                }
            }
            snapshot.resize(1 << 15, 0);
            table.save(&mut snapshot[..])?;
            resume_from_snapshot(Job::builder().servers(2), spec, &model.sample_operations(10)?, &mut snapshot)?;
            table.clear().and_then(|()| table.load(&snapshot[..]))?;
        }
    }
    Ok(())
}
