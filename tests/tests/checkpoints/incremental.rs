//! Incremental saves: what they write, and that any chain of them loads like a full save.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use embersync::cache::CacheSettings;
use embersync::{Adam, Checkpoint, Content, Error, ErrorKind, Job, Mode, Optimizer, Result, Sgd, Table, TableSpec};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;
use embersync_tests::to_bits;

use crate::{
    DIM, ROW_COUNT, assert_error, create_spec, declare_tables, list_chain_lens, list_checkpoint_files, list_probe_ids,
    pull_weight_bits, read_states, run_steps,
};

/// Runs one step with a gradient for each of `ids` in each of `tables`.
pub(crate) fn train_ids(job: &Job, tables: &[Table], ids: &[u64], random: &mut Random) -> Result<()> {
    for table in tables {
        // Several workers must have the same learning rate.
        table.set_lr(if job.workers() == 1 { 0.1 / (1 + random.next_below(7)) as f32 } else { 0.1 })?;
        table.push(ids, &random.sample_floats(ids.len() * DIM, 1.0))?;
    }
    job.step()
}

/// Returns `optimizer` with a momentum whose horizon is about 60 steps.
pub(crate) fn shorten_horizon(optimizer: Optimizer) -> Optimizer {
    match optimizer {
        Optimizer::Adam(adam) => Adam { beta1: adam.beta1.min(0.6), ..adam }.into(),
        Optimizer::Sgd(Sgd { momentum }) => Sgd { momentum: momentum.min(0.6) }.into(),
        Optimizer::NesterovSgd(Sgd { momentum }) => Optimizer::NesterovSgd(Sgd { momentum: momentum.min(0.6) }),
        optimizer => optimizer,
    }
}

/// Creates a row for each of the ids that [`run_steps`] uses.
fn fill_tables(job: &Job, tables: &[Table]) -> Result<()> {
    train_ids(job, tables, &Vec::from_iter(0..200), &mut Random(job.rank() as u64))
}

/// Returns the bits of the raw records, which are what a full save stores.
fn pull_record_bits(job: &Job, table: &Table) -> Result<Vec<u32>> {
    let (spec, ids) = (table.spec()?, list_probe_ids(table.spec()?));
    let mut records = vec![0.0; ids.len() * spec.layout().width(Content::Record)];
    job.pull(&mut [table.rows(&ids, &mut records).content(Content::Record)]).map(|()| to_bits(&records))
}

/// Asserts that the newest checkpoint in `directory` loads on `servers` servers, and serves, exactly `tables`.
#[track_caller]
pub(crate) fn assert_saved(directory: &Path, job: &Job, tables: &[Table], servers: usize, case: &str) -> Result<()> {
    let (checkpoint, loaded_job) = (Checkpoint::open(directory)?, Job::builder().servers(servers).local()?);
    loaded_job.load(directory)?;
    for table in tables {
        let (loaded, ids) = (loaded_job.open_table(table.name())?, list_probe_ids(table.spec()?));
        assert_eq!((loaded.len()?, loaded.steps()?), (table.len()?, table.steps()?), "{case}");
        assert_eq!(loaded.contains(&ids)?, table.contains(&ids)?, "{case}");
        assert_eq!(pull_record_bits(&loaded_job, &loaded)?, pull_record_bits(job, table)?, "{case}");
        let saved = checkpoint.tables().iter().find(|saved| saved.name() == table.name()).unwrap();
        assert_eq!((saved.len(), saved.digest()?), (table.len()?, table.digest()?), "{case}");
        let (frozen, mut served_rows) = (checkpoint.table(table.name())?, vec![0.0; ids.len() * DIM]);
        assert_eq!(
            (frozen.contains(&ids)?, frozen.ids()?.len() as u64),
            (table.contains(&ids)?, table.len()?),
            "{case}"
        );
        frozen.pull(&ids, &mut served_rows)?;
        assert_eq!(to_bits(&served_rows), pull_weight_bits(table)?, "{case}");
    }
    loaded_job.finish()
}

#[test]
fn any_chain_of_saves_loads_the_records_of_a_full_save() -> Result<()> {
    for (seed, optimizer) in list_optimizers().into_iter().map(shorten_horizon).enumerate() {
        let (directory, mut random) = (tempfile::tempdir().unwrap(), Random(seed as u64));
        let job = Job::builder().servers(1 + seed % 5).local()?;
        let (tables, mut chain_lens) = (declare_tables(&job, optimizer)?, Vec::new());
        fill_tables(&job, &tables)?;
        for save_index in 0..24 {
            // The interval between saves is 0 steps, a fraction of the horizon, or more than the horizon.
            let horizon = optimizer.horizon();
            let step_count = [0, 1, 2, horizon / 3, horizon / 2, horizon + 1][random.next_below(6) as usize];
            let active_ids = Vec::from_iter((0..8).map(|_| random.next_below(ROW_COUNT)));
            for _ in 0..step_count {
                train_ids(&job, &tables, &[active_ids[random.next_below(8) as usize]], &mut random)?;
            }
            // The first two ids are removed, and the second is inserted again.
            let ids = [(); 3].map(|()| random.next_below(ROW_COUNT));
            for table in &tables {
                table.remove(&ids[..2])?;
                table.assign(&ids[1..], &random.sample_floats(2 * DIM, 1.0))?;
            }
            job.save(&directory, &[])?;
            let case = format!("{optimizer:?}, save {save_index}");
            assert_saved(directory.path(), &job, &tables, 1 + save_index % 4, &case)?;
            chain_lens.push(list_chain_lens(&directory)[0]);
        }
        let has_compacted = !chain_lens.is_sorted();
        assert!(chain_lens.iter().max() == Some(&7) && has_compacted, "{optimizer:?}: {chain_lens:?}");
    }
    Ok(())
}

#[test]
fn saves_write_little_more_than_the_changes_and_bound_the_disk_use() -> Result<()> {
    const TABLE_ROWS: u64 = 10_000;
    let (directory, job, mut random) = (tempfile::tempdir().unwrap(), Job::builder().servers(3).local()?, Random(1));
    let tables = [job.table("items", create_spec(Adam { beta1: 0.5, ..Adam::default() }))?];
    train_ids(&job, &tables, &Vec::from_iter(0..TABLE_ROWS), &mut random).and(job.save(&directory, &[]))?;
    // Hard links have the same name.
    let list_parts = || {
        let files = Checkpoint::list(&directory).unwrap().into_iter().flat_map(list_checkpoint_files);
        let sizes = files.map(|file| (file.file_name().unwrap().to_owned(), file.metadata().unwrap().len()));
        BTreeSet::from_iter(sizes.filter(|(name, _)| name.to_string_lossy().starts_with("table-")))
    };
    let (full_bytes, mut written_bytes) = (list_parts().iter().map(|(_, size)| size).sum::<u64>(), Vec::new());
    for _ in 0..120 {
        // All other rows pass the horizon within the first saves, and are still not written.
        for _ in 0..4 {
            let ids = Vec::from_iter((0..TABLE_ROWS / 400).map(|_| random.next_below(TABLE_ROWS)));
            train_ids(&job, &tables, &ids, &mut random)?;
        }
        let old_parts = list_parts();
        job.save(&directory, &[])?;
        written_bytes.push(list_parts().difference(&old_parts).map(|(_, size)| size).sum::<u64>());
        assert!(list_parts().iter().map(|(_, size)| size).sum::<u64>() <= 3 * full_bytes);
    }
    assert!(written_bytes[..6].iter().all(|bytes| bytes * 50 <= full_bytes), "{written_bytes:?} of {full_bytes}");
    assert!(written_bytes.iter().sum::<u64>() * 20 <= 120 * full_bytes, "{written_bytes:?} of {full_bytes}");
    assert!(written_bytes.contains(&full_bytes));
    assert_saved(directory.path(), &job, &tables, 2, "the last save")?;

    let old_parts = list_parts();
    job.save(&directory, &[])?;
    assert!(list_parts().is_subset(&old_parts));
    Ok(())
}

#[test]
fn rows_that_change_between_all_saves_do_not_cause_full_saves() -> Result<()> {
    let (directory, job, mut random) = (tempfile::tempdir().unwrap(), Job::local()?, Random(1));
    let tables = [job.table("items", create_spec(Adam::default()))?];
    fill_tables(&job, &tables).and(job.save(&directory, &[]))?;
    let oldest_part = list_checkpoint_files(&directory)[2].file_name().unwrap().to_owned();
    for _ in 0..10 {
        train_ids(&job, &tables, &Vec::from_iter(0..40), &mut random).and(job.save(&directory, &[]))?;
    }
    assert!(list_checkpoint_files(&directory)[2].ends_with(oldest_part));
    assert_saved(directory.path(), &job, &tables, 1, "the last save")
}

#[test]
fn ids_with_the_same_tag_in_an_index_are_distinguished() -> Result<()> {
    // At this size the tags have 15 bits, so dozens of the searches collide with another id's tag.
    let (directory, job, mut random) = (tempfile::tempdir().unwrap(), Job::local()?, Random(1));
    let (table, ids) =
        (job.table("items", TableSpec::hashed(1))?, Vec::from_iter((0..260_000).map(|_| random.next_u64())));
    for assigned_ids in [&ids[..130_000], &ids[100_000..200_000]] {
        table.assign(assigned_ids, &random.sample_floats(assigned_ids.len(), 1.0)).and(job.save(&directory, &[]))?;
    }
    let (checkpoint, mut rows, mut expected) =
        (Checkpoint::open(&directory)?, vec![0.0; ids.len()], vec![0.0; ids.len()]);
    checkpoint.table("items")?.pull(&ids, &mut rows).and(table.pull(&ids, &mut expected))?;
    assert!(rows == expected && checkpoint.tables()[0].digest()? == table.digest()?);
    assert_eq!(list_chain_lens(&directory), [2]);
    Ok(())
}

/// An operation between two saves to a directory. It returns the job's tables afterwards.
type Event = fn(&Job, &Path, [Table; 2]) -> Result<[Table; 2]>;

const EVENTS: [(&str, Event); 11] = [
    ("a save to another directory", |job, _, tables| job.save(tempfile::tempdir().unwrap(), &[]).map(|()| tables)),
    ("a save that fails before it writes", |job, directory, tables| {
        assert_error(job.save(directory.join("embersync.lock/below"), &[]), ErrorKind::Io, "cannot create");
        Ok(tables)
    }),
    ("a save that fails in its last table", |job, directory, tables| {
        let overflowing = job.table("z", TableSpec::hashed(1).optimizer(Sgd { momentum: 0.9 }, 1e19))?;
        overflowing.push(&[7], &[1e19]).and(job.step())?;
        (0..10).try_for_each(|_| overflowing.push(&[8], &[0.0]).and(job.step()))?;
        assert_error(job.save(directory, &[]), ErrorKind::NotFinite, "row 7");
        job.drop_table("z").map(|()| tables)
    }),
    ("a deleted checkpoint", |_, directory, tables| {
        fs::remove_dir_all(&Checkpoint::list(directory)?[0]).unwrap();
        Ok(tables)
    }),
    ("a deleted part", |_, directory, tables| {
        fs::remove_file(&list_checkpoint_files(directory)[2]).unwrap();
        Ok(tables)
    }),
    ("an overwritten part", |_, directory, tables| {
        let path = &list_checkpoint_files(directory)[2];
        fs::write(path, vec![0; path.metadata().unwrap().len() as usize]).unwrap();
        Ok(tables)
    }),
    ("a checkpoint that another job's has replaced", |_, directory, tables| {
        let (other_directory, other_job) = (tempfile::tempdir().unwrap(), Job::local()?);
        let other_tables = declare_tables(&other_job, Adam::default())?;
        fill_tables(&other_job, &other_tables).and(other_job.save(&other_directory, &[]))?;
        run_steps(&other_job, &other_tables, 0..2).and(other_job.save(&other_directory, &[]))?;
        let path = &Checkpoint::list(directory)?[0];
        fs::remove_dir_all(path).and(fs::rename(&Checkpoint::list(&other_directory)?[0], path)).unwrap();
        Ok(tables)
    }),
    ("a load of an older checkpoint", |job, directory, tables| {
        job.load(&Checkpoint::list(directory)?[1]).map(|_| tables)
    }),
    ("a warm start", |job, directory, tables| job.load_weights(directory).map(|()| tables)),
    ("a restored snapshot", |job, _, tables| {
        let other_job = Job::local()?;
        let snapshot = other_job.snapshot(&other_job.table("empty", create_spec(Adam::default()))?)?;
        job.restore(&tables[0], &snapshot).map(|()| tables)
    }),
    ("a dropped and redeclared table", |job, _, _| {
        job.drop_table("hashed").and_then(|()| declare_tables(job, Adam::default()))
    }),
];

#[test]
fn no_event_between_two_saves_loses_a_change() -> Result<()> {
    for (case, event) in EVENTS {
        let (directory, job) = (tempfile::tempdir().unwrap(), Job::builder().servers(2).local()?);
        let tables = declare_tables(&job, Adam::default())?;
        fill_tables(&job, &tables).and(job.save(&directory, &[]))?;
        run_steps(&job, &tables, 0..2).and(job.save(&directory, &[]))?;
        assert_eq!(list_chain_lens(&directory), [2, 2]);
        run_steps(&job, &tables, 2..4).and(tables[0].remove(&[150]))?;
        let tables = event(&job, directory.path(), tables)?;
        for step in 4..6 {
            run_steps(&job, &tables, step..step + 1).and(job.save(&directory, &[]))?;
            assert_saved(directory.path(), &job, &tables, 3, case)?;
        }
        assert!(list_chain_lens(&directory)[1] > 1, "saves are not incremental after {case}");
        let file_count = 2 + list_chain_lens(&directory).iter().sum::<usize>();
        assert_eq!(list_checkpoint_files(&directory).len(), file_count, "{case}");
    }
    Ok(())
}

#[test]
fn optimizer_that_is_attached_between_two_saves_is_saved_for_every_row() -> Result<()> {
    for optimizer in list_optimizers() {
        let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
        let table = job.table("items", TableSpec { optimizer: None, lr: 0.0, ..create_spec(optimizer) })?;
        table.assign(&Vec::from_iter(0..200), &[0.5; 200 * DIM]).and(job.save(&directory, &[]))?;
        table.set_optimizer(optimizer, 0.1).and(job.save(&directory, &[]))?;
        assert_saved(directory.path(), &job, &[table], 2, &format!("{optimizer:?}"))?;
    }
    Ok(())
}

#[test]
fn cached_rows_of_several_workers_are_among_the_changes() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let states = Job::builder().workers(2).servers(3).run(|job| {
        let tables = declare_tables(job, Adam { beta1: 0.3, weight_decay: 0.1, ..Adam::default() })?;
        fill_tables(job, &tables)?;
        let cache = job.cache(&[&tables[0]], CacheSettings::new(32))?;
        for first_id in [0, 10, 20, 30] {
            let mut random = Random(first_id + job.rank() as u64);
            for _ in 0..15 {
                train_ids(job, &tables, &[first_id + random.next_below(10)], &mut random)?;
            }
            job.save(&directory, &[])?;
        }
        cache.finish().and_then(|_| read_states(&tables))
    })?;
    let job = Job::local()?;
    job.load(&directory)?;
    assert_eq!(read_states(&[job.open_table("hashed")?, job.open_table("ranged")?])?, states[0]);
    assert_eq!(list_chain_lens(&directory), [4, 4]);
    Ok(())
}

#[test]
fn asynchronous_job_saves_the_movement_of_idle_rows() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let states = Job::builder().workers(2).servers(2).mode(Mode::Asynchronous).run(|job| {
        let tables = [job.table("adam", create_spec(Adam::default()))?, job.table("sgd", create_spec(Sgd::default()))?];
        fill_tables(job, &tables).and(job.save(&directory, &[]))?;
        run_steps(job, &tables, 0..2).and(job.save(&directory, &[]))?;
        read_states(&tables)
    })?;
    let job = Job::local()?;
    job.load(&directory)?;
    assert_eq!(read_states(&[job.open_table("adam")?, job.open_table("sgd")?])?, states[0]);
    assert_eq!(list_chain_lens(&directory), [1, 2]);
    Ok(())
}

#[test]
fn saved_row_that_overflows_while_idle_is_rejected() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let table = job.table("items", TableSpec::hashed(1).optimizer(Sgd { momentum: 0.9 }, 1e19))?;
    table.assign(&Vec::from_iter(0..100), &[0.0; 100])?;
    table.push(&[7], &[1e19]).and(job.step()).and(job.save(&directory, &[]))?;
    (0..10).try_for_each(|_| table.push(&[8], &[0.0]).and(job.step()))?;
    assert_error(job.save(&directory, &[]), ErrorKind::NotFinite, "table items: row 7 is not finite");
    Ok(())
}

#[test]
fn history_that_is_slow_to_replay_causes_a_full_save() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let tables = [job.table("items", create_spec(Sgd { momentum: 0.9999 }))?];
    fill_tables(&job, &tables).and(job.save(&directory, &[]))?;
    // The horizon is about 300,000 steps.
    for (step_count, expected_len) in [(5, 2), (40, 1)] {
        (0..step_count)
            .try_for_each(|_| train_ids(&job, &tables, &[1], &mut Random(1)))
            .and(job.save(&directory, &[]))?;
        assert_eq!(list_chain_lens(&directory), [expected_len]);
    }
    Ok(())
}

#[test]
fn altered_part_is_replaced_instead_of_merged() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let tables = [job.table("items", create_spec(Adam::default()))?];
    fill_tables(&job, &tables)?;
    (0..7).try_for_each(|step| run_steps(&job, &tables, step..step + 1).and(job.save(&directory, &[])))?;
    // A faulty disk does not change the modification time.
    let path = list_checkpoint_files(&directory).pop().unwrap();
    let (mut bytes, modified_time) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    bytes[4000] ^= 1;
    fs::write(&path, bytes).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_modified(modified_time).unwrap();
    run_steps(&job, &tables, 7..8).and(job.save(&directory, &[]))?;
    assert_saved(directory.path(), &job, &tables, 1, "after the merge")
}

#[test]
#[cfg(any(target_os = "linux", target_os = "macos"))]
fn ranks_that_share_the_directory_write_their_own_shards() -> Result<()> {
    use embersync::cluster::{Cluster, Scheduler, Size};

    let (directory, unshared_directory) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut cluster = Cluster::default();
    (cluster.size, cluster.secret) = (Size { workers: 3, servers: 3 }, Some(embersync::net::Secret::generate()?));
    let scheduler = Scheduler::bind(&cluster)?;
    let run_worker = |rank| {
        let mut cluster = scheduler.cluster();
        (cluster.rank, cluster.hosts_shard) = (Some(rank), true);
        Job::builder().cluster(cluster).shards(2).run_role(|job| {
            let tables = declare_tables(job, Adam::default())?;
            fill_tables(job, &tables)?;
            // Rank 0 writes the shards of the rank with another directory, in one chain with its own if they are adjacent.
            for (step, unshared_rank, expected_lens) in
                [(0, 9, &[1, 1, 1][..]), (1, 9, &[2, 2, 2]), (2, 1, &[1, 1]), (3, 1, &[2, 2]), (4, 9, &[1, 1, 1])]
            {
                let path = if job.rank() == unshared_rank { &unshared_directory } else { &directory };
                train_ids(
                    job,
                    &tables,
                    &Vec::from_iter((0..30).map(|index| 6 * index + index % 6)),
                    &mut Random(step),
                )?;
                tables[0].remove(&[step]).and(job.save(path, &[]))?;
                assert_eq!(list_chain_lens(&directory), expected_lens.repeat(2));
                assert_saved(directory.path(), job, &tables, 4, &format!("save {step}"))?;
            }
            Ok::<_, Error>(())
        })
    };
    std::thread::scope(|scope| {
        let workers = [0, 1, 2].map(|rank| scope.spawn(move || run_worker(rank)));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap().map(drop))
    })?;
    assert!(crate::list_directory(unshared_directory.path()).is_empty());
    Ok(())
}
