//! Memory-mapped tables: lookups, corrupt blocks and refreshes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use embersync::checkpoint::SavedTable;
use embersync::{Adam, Bags, Checkpoint, Content, ErrorKind, Init, Job, Pooling, Result, Table, TableSpec};
use embersync_tests::random::Random;

use crate::{DIM, assert_error, declare_tables, list_checkpoint_files, list_probe_ids, run_steps, to_bits};

#[test]
fn lookups_in_a_chain_of_saves_match_the_training_job() -> Result<()> {
    let (directory, job, mut random) = (tempfile::tempdir()?, Job::builder().servers(3).local()?, Random(4));
    let tables = declare_tables(&job, Adam { weight_decay: 0.1, ..Adam::default() })?;
    run_steps(&job, &tables, 0..60).and(job.save(&directory, &[]))?;
    let checkpoint = Checkpoint::open(&directory)?;
    let mapped_tables = [checkpoint.table("hashed")?, checkpoint.table("ranged")?];
    for step in 60..66 {
        run_steps(&job, &tables, step..step + 1)?;
        tables.iter().try_for_each(|table| table.remove(&random.sample_skewed_ids(3, 200)))?;
        job.save(&directory, &[])?;
        for (table, mapped) in tables.iter().zip(&mapped_tables) {
            assert_eq!((mapped.refresh()?, mapped.refresh()?), (true, false));
            let (probe_ids, mut live_ids) = (list_probe_ids(table.spec()?), BTreeSet::new());
            table.scan(|ids, _| live_ids.extend(ids))?;
            // The long bag exceeds the batch in which rows are pooled.
            let ids = probe_ids.repeat(8);
            let (offsets, weights) = ([0, 0, 3, 40, 1500, 1501, ids.len()], random.sample_floats(ids.len(), 2.0));
            let (weights, pooling) =
                if step % 2 == 0 { (Some(&*weights), Pooling::Sum) } else { (None, Pooling::Mean) };
            let bags = Bags { offsets: &offsets, weights, pooling };
            for frozen in [mapped, &SavedTable::from_snapshot(&job.snapshot(table)?)?.freeze()?] {
                let (mut actual, mut expected) = ([1.0; 6 * DIM], [2.0; 6 * DIM]);
                frozen.pull_bags(&ids, bags, &mut actual).and(table.pull_bags(&ids, bags, &mut expected))?;
                assert_eq!(to_bits(&actual), to_bits(&expected));
                frozen.pull_bags_or_zero(&ids, bags, &mut actual)?;
                job.pull(&mut [table.bags(&ids, bags, &mut expected).content(Content::WeightsOrZero)])?;
                assert_eq!(to_bits(&actual), to_bits(&expected));
                assert_eq!(frozen.contains(&probe_ids)?, table.contains(&probe_ids)?);
                let mut stored_ids = frozen.ids()?;
                stored_ids.sort_unstable();
                assert_eq!(stored_ids, Vec::<u64>::from_iter(live_ids.iter().copied()));
                assert_eq!((frozen.len(), frozen.steps()), (table.len()?, step + 1));
                assert_error(frozen.pull_bags(&ids, bags, &mut []), ErrorKind::Invalid, "6 rows of 5 floats");
                assert_error(frozen.pull_bags(&ids[1..], bags, &mut actual), ErrorKind::Invalid, "offsets must");
            }
        }
    }
    assert_error(mapped_tables[1].contains(&[220]), ErrorKind::OutOfRange, "id 220");
    assert_error(checkpoint.tables()[0].freeze()?.refresh(), ErrorKind::Invalid, "cannot be refreshed");
    job.finish()
}

#[test]
fn ids_that_are_not_admitted_or_have_expired_are_missing() -> Result<()> {
    let (directory, job) = (tempfile::tempdir()?, Job::local()?);
    let spec = TableSpec::hashed(1).init(Init::Constant(5.0)).optimizer(Adam::default(), 0.1).min_count(2).ttl_steps(3);
    // No counts or rows of the dropped table remain.
    job.table("items", spec.max_rows(1))?.push(&[3], &[1.0]).and_then(|()| job.step())?;
    job.drop_table("items")?;
    let table = job.table("items", spec)?;
    for ids in [&[1, 2][..], &[1, 2], &[2], &[2], &[2, 3]] {
        table.push(ids, &vec![1.0; ids.len()]).and_then(|()| job.step()).and_then(|()| job.save(&directory, &[]))?;
    }
    let (ids, mut expected, checkpoint) = ([1, 2, 3, 4], [0.0; 4], Checkpoint::open(&directory)?);
    table.pull(&ids, &mut expected)?;
    for frozen in [checkpoint.table("items")?, checkpoint.tables()[0].freeze()?] {
        let mut rows = [f32::NAN; 4];
        frozen.pull(&ids, &mut rows)?;
        assert_eq!((rows, frozen.ids()?), ([0.0, expected[1], 0.0, 0.0], vec![2]));
        assert_eq!(frozen.contains(&ids)?, [false, true, false, false]);
    }
    job.finish()
}

#[test]
fn a_damaged_block_is_an_error_that_names_its_file_and_never_a_wrong_row() -> Result<()> {
    let (directory, job, mut random) = (tempfile::tempdir()?, Job::local()?, Random(9));
    let (ids, weights) = (Vec::from_iter((0..600).map(|_| random.next_u64())), random.sample_floats(600 * 16, 1.0));
    job.table("items", TableSpec::hashed(16))?.assign(&ids, &weights)?;
    job.save(&directory, &[]).and(job.finish())?;
    let part = list_checkpoint_files(&directory).into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let (file_name, intact_bytes) = (part.file_name().unwrap().to_str().unwrap(), fs::read(&part)?);
    let mut max_served_count = 0;
    // The offsets cover every block of the ids, the index and the rows, and the checksums at the end.
    for offset in (0..intact_bytes.len()).rev().step_by(1500) {
        let mut damaged_bytes = intact_bytes.clone();
        damaged_bytes[offset] ^= 0x10;
        fs::write(&part, damaged_bytes)?;
        let (frozen, mut row, mut served_count) = (Checkpoint::open(&directory)?.table("items")?, [0.0; 16], 0);
        for (&id, expected) in ids.iter().zip(weights.chunks(16)) {
            match frozen.pull(&[id], &mut row) {
                Ok(()) => {
                    assert_eq!(row, expected, "offset {offset}");
                    served_count += 1;
                }
                result => assert_error(result, ErrorKind::Corrupt, file_name),
            }
        }
        // The first block may hold only the header and padding, which no lookup reads.
        assert!(served_count < ids.len() || offset < 4096, "offset {offset}");
        max_served_count = max_served_count.max(served_count % ids.len());
    }
    assert!(max_served_count > 500, "a damaged block must not affect the rows of other blocks");
    Ok(())
}

/// Sets the first `row_count` rows of each of `tables` to `value`, and saves them.
pub(crate) fn save_constant_rows(
    job: &Job,
    tables: &[&Table],
    row_count: u64,
    value: f32,
    directory: &Path,
) -> Result<()> {
    let ids = Vec::from_iter(0..row_count);
    tables.iter().try_for_each(|table| table.assign(&ids, &vec![value; ids.len() * table.dim()]))?;
    job.save(directory, &[])
}

#[test]
fn a_refresh_is_atomic_for_concurrent_lookups() -> Result<()> {
    let (directory, job) = (tempfile::tempdir()?, Job::local()?);
    let table = job.table("items", TableSpec::hashed(1))?;
    save_constant_rows(&job, &[&table], 3000, 0.0, directory.path())?;
    let (frozen, is_done) = (Checkpoint::open(&directory)?.table("items")?, AtomicBool::new(false));
    let read_until_done = |refreshes: bool| {
        let (ids, mut rows, mut previous_value) = (Vec::from_iter(0..3000), vec![0.0; 3000], 0.0);
        while !is_done.load(Relaxed) {
            if refreshes {
                frozen.refresh().unwrap();
            }
            frozen.pull(&ids, &mut rows).unwrap();
            assert!(rows[0] >= previous_value && rows.iter().all(|&value| value == rows[0]));
            previous_value = rows[0];
        }
    };
    thread::scope(|scope| {
        for refreshes in [false, true] {
            scope.spawn(move || read_until_done(refreshes));
        }
        let result = (1..=12).try_for_each(|save_count| {
            save_constant_rows(&job, &[&table], 3000, save_count as f32, directory.path())?;
            frozen.refresh().map(drop)
        });
        is_done.store(true, Relaxed);
        result
    })?;

    job.drop_table("items").and(job.table("items", TableSpec::hashed(2)))?;
    (0..3).try_for_each(|_| job.save(&directory, &[]))?;
    assert_error(frozen.refresh(), ErrorKind::Mismatch, "has a width of 2");
    let mut row = [0.0];
    frozen.pull(&[7], &mut row)?;
    assert_eq!((row, Checkpoint::list(&directory)?.len()), ([12.0], 3), "the mapped checkpoint is not pruned");
    drop(frozen);
    job.save(&directory, &[])?;
    assert_eq!(Checkpoint::list(&directory)?.len(), 2);
    job.finish()
}
