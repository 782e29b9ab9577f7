//! Admission, expiry and eviction of a hashed table's rows.

mod equivalence;
mod model;

use embersync::cache::CacheSettings;
use embersync::{Content, ErrorKind, Init, Job, LifecycleCounters, Limits, Mode, Result, Sgd, Table, TableSpec};
use embersync_core::memory::{Heap, Memory};
use embersync_core::standalone::{self, TableConfig};

use crate::{assert_error, pull_weights};

/// A table in which a row starts at 10, and each gradient of [`push_and_step`] adds 1.
fn create_spec() -> TableSpec {
    TableSpec::hashed(1).init(Init::Constant(10.0)).optimizer(Sgd::default(), 1.0)
}

fn push_and_step(job: &Job, table: &Table, ids: &[u64]) -> Result<()> {
    table.push(ids, &vec![-1.0; ids.len()]).and_then(|()| job.step())
}

#[test]
fn an_id_is_admitted_in_its_kth_step_and_expires_after_ttl_steps() -> Result<()> {
    let job = Job::local()?;
    let table = job.table("items", create_spec().min_count(2).ttl_steps(3))?;
    let pushed_ids: [&[u64]; 8] = [&[7, 7], &[7], &[], &[], &[], &[7], &[], &[7]];
    for (ids, expected) in pushed_ids.into_iter().zip([0.0, 11.0, 11.0, 11.0, 0.0, 0.0, 0.0, 11.0]) {
        push_and_step(&job, &table, ids)?;
        assert_eq!((pull_weights(&table, &[7]), table.len()?), (vec![expected], u64::from(expected != 0.0)));
    }
    assert_eq!(table.read_lifecycle_counters()?, LifecycleCounters { admitted: 2, expired: 1, evicted: 0 });
    Ok(())
}

#[test]
fn max_rows_evicts_the_oldest_rows_except_those_that_the_step_updates() -> Result<()> {
    let job = Job::builder().servers(3).local()?;
    let table = job.table("items", create_spec().max_rows(2))?;
    [1, 2, 3, 1].into_iter().try_for_each(|id| push_and_step(&job, &table, &[id]))?;
    assert_eq!(pull_weights(&table, &[1, 2, 3]), [12.0, 11.0, 11.0]);
    push_and_step(&job, &table, &[])?;
    assert_eq!((pull_weights(&table, &[1, 2, 3]), table.len()?), (vec![12.0, 10.0, 11.0], 2));
    Ok(())
}

#[test]
fn the_selection_of_a_rejected_step_does_not_apply_to_a_later_step() -> Result<()> {
    for removed_id in 0..4 {
        let job = Job::builder().servers(4).limits(Limits { rows: 100, ..Limits::DEFAULT }).local()?;
        let table = job.table("items", create_spec().max_rows(3))?;
        (0..4).try_for_each(|id| push_and_step(&job, &table, &[id]))?;
        assert_error(push_and_step(&job, &table, &Vec::from_iter(100..1100)), ErrorKind::Full, "full at 100 rows");
        // Only one shard receives the removal, after which the table is within `max_rows`.
        table.remove(&[removed_id])?;
        push_and_step(&job, &table, &[9])?;
        assert_eq!(table.contains(&[0, 1, 2, 3])?, [0, 1, 2, 3].map(|id| id != removed_id));
        // A restore omits the rows below the table's cutoff.
        job.restore(&table, &job.snapshot(&table)?)?;
        assert_eq!(table.len()?, 4);
    }
    Ok(())
}

#[test]
fn a_load_keeps_the_settings_of_its_target() -> Result<()> {
    let job = Job::local()?;
    let plain = job.table("plain", create_spec())?;
    let (counting, expiring) =
        (job.table("counting", create_spec().min_count(2))?, job.table("expiring", create_spec().ttl_steps(2))?);
    [&[1, 2][..], &[1, 2], &[2], &[2, 3]].into_iter().try_for_each(|ids| push_and_step(&job, &counting, ids))?;
    let snapshot = job.snapshot(&counting)?;
    job.restore(&plain, &snapshot).and_then(|()| job.restore(&expiring, &snapshot))?;
    assert_eq!(pull_weights(&plain, &[1, 2, 3]), [11.0, 13.0, 10.0]);
    assert_eq!(pull_weights(&expiring, &[1, 2, 3]), [10.0, 13.0, 10.0]);

    // Rows that were saved without a last-update step take the loaded step.
    job.restore(&expiring, &job.snapshot(&plain)?)?;
    for expected_len in [2, 0] {
        push_and_step(&job, &expiring, &[])?;
        assert_eq!(expiring.len()?, expected_len);
    }
    job.restore_weights(&counting, &snapshot)?;
    push_and_step(&job, &counting, &[3])?;
    assert_eq!(pull_weights(&counting, &[1, 2, 3]), [11.0, 13.0, 0.0]);
    Ok(())
}

#[test]
fn a_full_shard_reclaims_expired_rows_before_it_rejects_a_step() -> Result<()> {
    let job = Job::builder().limits(Limits { rows: 1000, ..Limits::DEFAULT }).local()?;
    let table = job.table("items", create_spec().ttl_steps(1))?;
    push_and_step(&job, &table, &Vec::from_iter(0..1000))?;
    assert_error(push_and_step(&job, &table, &[1000]), ErrorKind::Full, "full at 1000 rows");
    push_and_step(&job, &table, &[])?;
    push_and_step(&job, &table, &Vec::from_iter(1000..2000))?;
    assert_eq!(table.len()?, 1000);

    let counting = job.table("counting", create_spec().min_count(2))?;
    push_and_step(&job, &counting, &Vec::from_iter(0..1000))?;
    assert_error(push_and_step(&job, &counting, &[1000]), ErrorKind::Full, "full at 1000 counts");
    Ok(())
}

#[test]
fn memory_is_flat_and_an_id_without_a_row_takes_at_most_24_bytes() -> Result<()> {
    let measure_bytes = |spec: TableSpec| -> Result<[usize; 3]> {
        let heap = Heap::new(1 << 30);
        let config = TableConfig::new(spec, usize::MAX, 1000);
        let (mut table, mut used_bytes) =
            (standalone::Table::new("items", config, Memory::growable(heap.clone()))?, [0; 3]);
        for step in 0..150 {
            table.push(&Vec::from_iter(1000 * step..1000 * (step + 1)), &[1.0; 1000]).and_then(|()| table.step())?;
            used_bytes[step as usize / 50] = heap.used();
        }
        Ok(used_bytes)
    };
    let [first, _, last] = measure_bytes(create_spec().min_count(2))?;
    assert!(last - first <= 24 * 100_000, "{} bytes for 100,000 ids", last - first);
    for spec in [create_spec().ttl_steps(5), create_spec().max_rows(5000)] {
        for spec in [spec, spec.min_count(2)] {
            let [_, middle, last] = measure_bytes(spec)?;
            assert!(last <= middle + middle / 10, "{spec:?} grew from {middle} to {last} bytes");
        }
    }
    Ok(())
}

#[test]
fn unsupported_settings_are_rejected_and_the_job_continues() -> Result<()> {
    let job = Job::local()?;
    for (spec, message) in [
        (create_spec().min_count(0), "min_count must be from 1 to 65535, got 0"),
        (create_spec().min_count(65_536), "got 65536"),
        (create_spec().ttl_steps(0), "ttl_steps must be >= 1"),
        (create_spec().max_rows(0), "max_rows must be >= 1"),
        (TableSpec::ranged(4, 1).ttl_steps(5), "need a hashed table"),
    ] {
        assert_error(job.table("items", spec), ErrorKind::Invalid, message);
    }
    let table = job.table("items", create_spec().max_rows(5))?;
    assert_error(job.table("items", create_spec()), ErrorKind::Mismatch, "another min_count, ttl_steps or max_rows");
    assert_error(job.cache(&[&table], CacheSettings::new(8)), ErrorKind::Invalid, "max_rows cannot be cached");
    push_and_step(&job, &table, &[1])?;
    assert_eq!(pull_weights(&table, &[1]), [11.0]);

    let (plain, activity) = (job.table("plain", create_spec())?, &mut [0.0; 2]);
    assert_error(
        job.pull(&mut [plain.rows(&[1], activity).content(Content::Activity)]),
        ErrorKind::Invalid,
        "no activity",
    );
    assert_eq!(pull_weights(&plain, &[1]), [10.0]);

    let jobs = Job::builder().workers(2).mode(Mode::Asynchronous).local_workers()?;
    assert_error(jobs[0].table("items", create_spec().ttl_steps(5)), ErrorKind::Invalid, "need the synchronous mode");
    Ok(())
}
