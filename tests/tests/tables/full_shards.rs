//! A step or an assignment that a shard has no capacity for.

use embersync::cache::CacheSettings;
use embersync::{Adam, ErrorKind, Init, Job, JobBuilder, Limits, Mode, Result, Sgd, Table, TableSpec};
use embersync_core::table::{Keys, Partition};

use crate::calls::assert_error;
use crate::pull_weights;

fn limit_rows(rows: usize) -> JobBuilder {
    Job::builder().limits(Limits { rows, ..Limits::DEFAULT })
}

/// Declares a hashed table in which each pushed gradient of -1 adds 1 to its row.
fn declare_counters(job: &Job) -> Result<Table> {
    job.table("counters", TableSpec::hashed(1).optimizer(Sgd::default(), job.workers() as f32))
}

fn increment_counters(job: &Job, table: &Table, ids: &[u64]) -> Result<()> {
    table.push(ids, &vec![-1.0; ids.len()])?;
    job.step()
}

/// The first `id_count` ids that `server`, of two, holds in a hashed table.
fn list_ids_on_server(server: usize, id_count: usize) -> Vec<u64> {
    (0..).filter(|&id| Partition::new(Keys::Hashed, 2).find_server(id) == server).take(id_count).collect()
}

/// The row count, step count and digest of `table`.
fn read_state(table: &Table) -> Result<[u64; 3]> {
    Ok([table.len()?, table.steps()?, table.digest()?])
}

#[test]
fn the_257th_id_of_a_256_row_table_is_rejected_and_the_job_continues() -> Result<()> {
    let job = limit_rows(256).local()?;
    let table = declare_counters(&job)?;
    (0..256).try_for_each(|id| increment_counters(&job, &table, &[id]))?;
    let (expected_state, expected_snapshot) = (read_state(&table)?, job.snapshot(&table)?);

    assert_error(increment_counters(&job, &table, &[0, 256]), ErrorKind::Full, "full at 256 rows");
    assert_error(table.assign(&[0, 256], &[5.0; 2]), ErrorKind::Full, "full at 256 rows");
    assert_eq!((read_state(&table)?, job.snapshot(&table)?), (expected_state, expected_snapshot));

    increment_counters(&job, &table, &[0, 255])?;
    table.assign(&[1], &[7.0])?;
    assert_eq!(pull_weights(&table, &[0, 1, 2, 255, 256]), [2.0, 7.0, 1.0, 2.0, 0.0]);
    job.finish()
}

#[test]
fn no_shard_applies_a_step_or_an_assignment_that_one_rejects() -> Result<()> {
    for mode in [Mode::Synchronous, Mode::Stale(1), Mode::Asynchronous] {
        let job = limit_rows(100).servers(2).mode(mode).local()?;
        let table = declare_counters(&job)?;
        let dense = job.table("dense", TableSpec::ranged(2, 1).optimizer(Sgd::default(), 1.0))?;
        increment_counters(&job, &table, &list_ids_on_server(1, 3))?;
        let expected = [read_state(&table)?, read_state(&dense)?];

        let ids = [list_ids_on_server(0, 5), list_ids_on_server(1, 101)].concat();
        dense.push(&[0, 1], &[1.0; 2])?;
        assert_error(increment_counters(&job, &table, &ids), ErrorKind::Full, "table counters on server 1");
        assert_error(table.assign(&ids, &[9.0; 106]), ErrorKind::Full, "table counters on server 1");
        job.step()?;
        assert_eq!([read_state(&table)?, read_state(&dense)?], expected);
        table.assign(&ids[..105], &[9.0; 105])?;
        assert_eq!(table.len()?, 105);
        job.finish()?;
    }
    Ok(())
}

#[test]
fn a_step_that_one_worker_aborts_is_rejected_for_all() -> Result<()> {
    let jobs = limit_rows(1000).workers(3).servers(2).local_workers()?;
    let tables = jobs.iter().map(declare_counters).collect::<Result<Vec<_>>>()?;
    let run_step = |rank: usize, ids: &[u64]| increment_counters(&jobs[rank], &tables[rank], ids);
    let ids = [list_ids_on_server(0, 2), list_ids_on_server(1, 2)].concat();
    (0..3).try_for_each(|rank| run_step(rank, &ids))?;

    // Rank 0 commits before the abort, and rank 2 after it.
    run_step(0, &ids)?;
    run_step(1, &list_ids_on_server(1, 1001))?;
    run_step(2, &ids)?;
    assert_error(tables[1].pull(&[0], &mut [0.0]), ErrorKind::Full, "full at 1000 rows");
    assert_error(tables[0].pull(&[0], &mut [0.0]), ErrorKind::Full, "table counters on server 1");
    // Rank 2 uses its grant to commit another step before it receives the rejection. That step is dropped too.
    run_step(2, &ids)?;
    jobs[2].snapshot(&tables[2])?;
    run_step(2, &ids)?;
    assert_error(run_step(2, &ids), ErrorKind::Full, "full at 1000 rows");
    for table in &tables {
        assert_eq!((pull_weights(table, &ids), table.len()?, table.steps()?), (vec![3.0; 4], 4, 1));
    }

    (0..3).try_for_each(|rank| run_step(rank, &ids))?;
    assert_eq!(pull_weights(&tables[1], &ids), [6.0; 4]);

    // `finish` reports a rejected last step, and the other workers can still read.
    run_step(0, &ids).and(run_step(2, &ids))?;
    run_step(1, &list_ids_on_server(0, 1001))?;
    assert_error(jobs[0].finish(), ErrorKind::Full, "table counters on server 0");
    assert_error(jobs[1].finish(), ErrorKind::Full, "table counters on server 0");
    assert_eq!(tables[2].steps()?, 2);
    Ok(())
}

#[test]
fn all_workers_report_a_rejection_after_the_same_collectives() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let run_worker = |job: &Job| {
        let (table, mut barrier_count) = (declare_counters(job)?, 0);
        let result = (0..6).try_for_each(|step| {
            table.pull(&[0], &mut [0.0])?;
            let id_count = if (job.rank(), step) == (1, 3) { 1001 } else { 4 };
            increment_counters(job, &table, &Vec::from_iter(0..id_count))?;
            job.barrier().map(|()| barrier_count += 1)
        });
        assert_error(result, ErrorKind::Full, "full at 1000 rows");
        job.save(directory.path(), b"")?;
        Result::<_>::Ok((barrier_count, table.steps()?))
    };
    assert_eq!(limit_rows(1000).workers(2).run(run_worker)?, [(4, 3); 2]);
    Ok(())
}

#[test]
fn workers_that_push_the_same_new_ids_can_fill_a_table_exactly() -> Result<()> {
    let run_worker = |job: &Job| {
        let table = declare_counters(job)?;
        (0..4).try_for_each(|step| increment_counters(job, &table, &Vec::from_iter(64 * step..64 * (step + 1))))?;
        read_state(&table).map(|[row_count, step_count, _]| (row_count, step_count))
    };
    assert_eq!(limit_rows(256).workers(3).run(run_worker)?, [(256, 4); 3]);
    Ok(())
}

#[test]
fn workers_that_push_the_same_new_ids_can_fill_the_memory_limit() -> Result<()> {
    // Rows of 1 KiB fill whole chunks at 1,020 rows, and the next chunk of 1 MiB exceeds the limit.
    let jobs = Job::builder().workers(2).servers(1).max_memory(1500 << 10).local_workers()?;
    let spec = TableSpec::hashed(256).optimizer(Sgd::default(), 1.0);
    let tables = jobs.iter().map(|job| job.table("items", spec)).collect::<Result<Vec<_>>>()?;
    let run_step = |rank: usize, step: u64| {
        tables[rank].push(&Vec::from_iter(4 * step..4 * (step + 1)), &[-1.0; 4 * 256])?;
        jobs[rank].step()
    };
    (0..255).try_for_each(|step| (0..2).try_for_each(|rank| run_step(rank, step)))?;
    (0..2).try_for_each(|rank| run_step(rank, 255))?;
    tables.iter().for_each(|table| assert_error(table.pull(&[], &mut []), ErrorKind::Full, "out of memory"));
    assert_eq!((tables[0].len()?, tables[0].steps()?), (1020, 255));
    jobs.iter().try_for_each(Job::finish)
}

#[test]
fn an_asynchronous_rejection_affects_only_its_worker() -> Result<()> {
    let jobs = limit_rows(100).workers(2).servers(2).mode(Mode::Asynchronous).local_workers()?;
    let tables = jobs.iter().map(declare_counters).collect::<Result<Vec<_>>>()?;
    let ids = [list_ids_on_server(0, 1), list_ids_on_server(1, 101)].concat();
    increment_counters(&jobs[0], &tables[0], &ids[..2])?;
    assert_error(increment_counters(&jobs[1], &tables[1], &ids), ErrorKind::Full, "full at 100 rows");
    increment_counters(&jobs[0], &tables[0], &ids[..2])?;
    assert_eq!(pull_weights(&tables[0], &ids[..3]), [2.0, 2.0, 0.0]);
    jobs.iter().try_for_each(Job::finish)
}

const DIM: usize = 32;
const BATCH_IDS: u64 = 200;
const MAX_STEPS: u64 = 200;

fn declare_model(job: &Job) -> Result<[Table; 2]> {
    let configure_spec =
        |spec: TableSpec| spec.init(Init::Normal { mean: 0.0, std: 0.1 }).optimizer(Adam::default(), 0.01);
    Ok([
        job.table("items", configure_spec(TableSpec::hashed(DIM)))?,
        job.table("dense", configure_spec(TableSpec::ranged(1, DIM)))?,
    ])
}

/// Trains on new ids for `step_count` steps.
fn train_model(job: &Job, [items, dense]: &[Table; 2], step_count: u64) -> Result<()> {
    for step in 0..step_count {
        let first_id = (step * job.workers() as u64 + job.rank() as u64) * BATCH_IDS;
        let (ids, mut rows) = (Vec::from_iter(first_id..first_id + BATCH_IDS), vec![0.0; BATCH_IDS as usize * DIM]);
        items.pull(&ids, &mut rows)?;
        items.push(&ids, &rows).and(dense.push(&[0], &rows[..DIM]))?;
        job.step()?;
    }
    Ok(())
}

#[test]
fn a_job_at_its_memory_limit_saves_its_last_complete_step() -> Result<()> {
    // 6,000 cached rows take 2.3 MB, which exceeds the limit.
    for (workers, cache_rows) in [(1, None), (2, None), (1, Some(6000)), (2, Some(6000)), (2, Some(500))] {
        let directory = tempfile::tempdir()?;
        let train_and_save = |job: &Job| {
            let tables = declare_model(job)?;
            cache_rows.map(|rows| job.cache(&[&tables[0]], CacheSettings::new(rows))).transpose()?;
            assert_error(train_model(job, &tables, MAX_STEPS), ErrorKind::Full, "out of memory");
            job.save(directory.path(), b"")?;
            job.snapshot(&tables[0])?;
            read_state(&tables[0])
        };
        let states = Job::builder().workers(workers).servers(2).max_memory(2 << 20).run(train_and_save)?;
        let [row_count, step_count, _] = states[0];
        assert!(step_count > 2 && row_count == step_count * workers as u64 * BATCH_IDS, "{states:?}");

        let train_without_limit = |job: &Job| {
            let tables = declare_model(job)?;
            train_model(job, &tables, step_count)?;
            Result::<_>::Ok([read_state(&tables[0])?, read_state(&tables[1])?])
        };
        let expected = Job::builder().workers(workers).run(train_without_limit)?[0];
        let job = Job::local()?;
        job.load(directory.path())?;
        let loaded = [read_state(&job.open_table("items")?)?, read_state(&job.open_table("dense")?)?];
        assert_eq!((loaded, states), (expected, vec![expected[0]; workers]), "{workers} workers, cache {cache_rows:?}");
        job.finish()?;
    }
    Ok(())
}

#[test]
fn a_cached_job_stays_synchronized_after_an_uncached_table_rejects() -> Result<()> {
    let run_worker = |job: &Job| {
        let uncached = declare_counters(job)?;
        let cached = job.table("cached", uncached.spec()?)?;
        job.cache(&[&cached], CacheSettings::new(16))?;
        let run_step = |ids: &[u64]| {
            cached.push(&[1], &[-1.0])?;
            increment_counters(job, &uncached, ids)?;
            cached.pull(&[1], &mut [0.0])
        };
        run_step(&[1])?;
        let ids = Vec::from_iter(0..if job.rank() == 0 { 101 } else { 2 });
        assert_error(run_step(&ids), ErrorKind::Full, "full at 100 rows");
        run_step(&[1])?;
        Result::<_>::Ok([pull_weights(&cached, &[1])[0], pull_weights(&uncached, &[1])[0]])
    };
    assert_eq!(limit_rows(100).workers(2).run(run_worker)?, [[4.0; 2]; 2]);
    Ok(())
}
