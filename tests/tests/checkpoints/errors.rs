//! Corrupt files, mismatched tables and locked directories.

use std::fs;

use embersync::{Adagrad, Adam, Checkpoint, ErrorKind, Job, Result, Sgd, TableSpec};
use embersync_tests::random::Random;

use crate::{
    DIM, assert_error, create_spec, declare_tables, list_checkpoint_files, list_directory, read_states, run_steps,
    save_trained_job,
};

#[test]
fn missing_truncated_or_altered_file_is_reported_and_changes_no_table() -> Result<()> {
    let (directory, trained_job, trained_tables) = save_trained_job(Adam::default())?;
    run_steps(&trained_job, &trained_tables, 50..52).and(trained_job.save(&directory, &[]))?;
    run_steps(&trained_job, &trained_tables, 52..60)?;
    let (new_job, empty_job, mut random) = (Job::local()?, Job::local()?, Random(1));
    let new_tables = declare_tables(&new_job, Adam::default())?;
    let expected = (read_states(&trained_tables)?, read_states(&new_tables)?);
    assert_eq!(list_checkpoint_files(&directory).len(), 6);
    for file in list_checkpoint_files(&directory) {
        let (original, name) = (fs::read(&file).unwrap(), file.file_name().unwrap().to_str().unwrap());
        let mut corruptions = vec![
            None,
            Some(Vec::new()),
            Some(original[..original.len() - 1].to_vec()),
            Some([&original[..], b"x"].concat()),
        ];
        for index in (0..40).map(|_| random.next_below(original.len() as u64) as usize).chain([0, original.len() - 1]) {
            let mut bytes = original.clone();
            bytes[index] ^= 1 << (index % 8);
            corruptions.push(Some(bytes));
        }
        for bytes in corruptions {
            bytes.map_or_else(|| fs::remove_file(&file), |bytes| fs::write(&file, bytes)).unwrap();
            assert_error(Checkpoint::open(&directory).and_then(|opened| opened.verify()), ErrorKind::Corrupt, name);
            [&trained_job, &new_job, &empty_job]
                .iter()
                .for_each(|job| assert_error(job.load(&directory), ErrorKind::Corrupt, name));
            assert_eq!((read_states(&trained_tables)?, read_states(&new_tables)?), expected);
            assert!(empty_job.tables()?.is_empty());
        }
        fs::write(&file, original).unwrap();
    }
    new_job.load(&directory)?;
    run_steps(&new_job, &new_tables, 52..60)?;
    assert_eq!(read_states(&new_tables)?, expected.0);
    Ok(())
}

#[test]
fn newer_format_version_is_rejected() -> Result<()> {
    let (directory, job, _) = save_trained_job(Sgd::default())?;
    fs::write(&list_checkpoint_files(&directory)[0], r#"{"version":3,"anything":[]}"#).unwrap();
    assert_error(job.load(&directory), ErrorKind::Incompatible, "embersync.json: format version 3 is not supported");
    assert_error(job.load(directory.path().join("other")), ErrorKind::Invalid, "other holds no checkpoint");
    Ok(())
}

#[test]
fn mismatched_table_is_reported_and_changes_no_table() -> Result<()> {
    let (directory, ..) = save_trained_job(Adam::default())?;
    let create_ranged_spec = |rows, dim| TableSpec::ranged(rows, dim).optimizer(Adam::default(), 0.1);
    for (name, spec, expected_message) in [
        ("ranged", create_ranged_spec(220, 6), "table ranged was saved with a width of 5, not 6"),
        ("ranged", create_ranged_spec(219, DIM), "table ranged was saved with a key space"),
        ("ranged", create_ranged_spec(221, DIM), "table ranged was saved with key space Ranged"),
        (
            "ranged",
            create_ranged_spec(220, DIM).optimizer(Adagrad::default(), 0.1),
            "table ranged was saved with optimizer Adam",
        ),
        ("ranged", create_ranged_spec(220, DIM).optimizer(Adam { eps: 1e-7, ..Adam::default() }, 0.1), "eps: 1e-7"),
        ("new", create_ranged_spec(220, DIM), "the job has a table new"),
    ] {
        let job = Job::local()?;
        let matching_table = job.table("hashed", create_spec(Adam::default()))?;
        job.table(name, spec)?;
        assert_error(job.load(&directory), ErrorKind::Mismatch, expected_message);
        assert_eq!((matching_table.len()?, matching_table.steps()?), (0, 0));
        job.finish()?;
    }
    Ok(())
}

#[test]
fn two_jobs_cannot_write_to_one_directory() -> Result<()> {
    let ((directory, first, _), second) = (save_trained_job(Sgd::default())?, Job::local()?);
    assert_error(second.save(directory.path().join("."), b"second"), ErrorKind::Io, "another job is writing");
    assert_eq!(second.load(&directory)?, [b"rank data"]);
    first.finish()?;
    assert_eq!(second.claim(&directory)?, Some(vec![b"rank data".to_vec()]));
    assert_eq!(second.claim(directory.path().join("new/er"))?, None);
    second.save(&directory, b"second")?;

    // The job that recreates a removed directory holds its lock.
    let third = Job::local()?;
    fs::remove_dir_all(&directory).unwrap();
    third.save(&directory, &[])?;
    assert_error(second.save(&directory, &[]), ErrorKind::Io, "another job is writing");
    Ok(())
}

#[test]
fn pruning_skips_open_checkpoints_and_unrelated_directories() -> Result<()> {
    let (directory, job, tables) = save_trained_job(Sgd::default())?;
    let list_names =
        || Vec::from_iter(list_directory(directory.path()).iter().map(|path| path.file_name().unwrap().to_owned()));
    for name in ["embersync-00000002.partial", "embersync-1", "embersync-notes"] {
        fs::create_dir(directory.path().join(name)).unwrap();
    }
    job.set_max_checkpoints(1)?;
    let (open_checkpoint, digest) = (Checkpoint::open(&directory)?, tables[0].digest()?);
    run_steps(&job, &tables, 50..60).and(job.save(&directory, &[]))?;
    assert_eq!(
        list_names(),
        ["embersync-00000001", "embersync-00000002", "embersync-1", "embersync-notes", "embersync.lock"]
    );
    assert_eq!(open_checkpoint.tables()[0].digest()?, digest);
    assert_error(job.save(open_checkpoint.path(), &[]), ErrorKind::Invalid, "is one checkpoint");
    drop(open_checkpoint);
    job.save(&directory, &[])?;
    assert_eq!(list_names(), ["embersync-00000003", "embersync-1", "embersync-notes", "embersync.lock"]);
    Ok(())
}

#[test]
fn reader_always_opens_a_complete_checkpoint_during_saves() -> Result<()> {
    let (directory, job, _) = save_trained_job(Sgd::default())?;
    std::thread::scope(|scope| {
        let saver = scope.spawn(|| (0..30).try_for_each(|_| job.save(&directory, &[])));
        while !saver.is_finished() {
            Checkpoint::open(&directory)?.verify()?;
        }
        saver.join().unwrap()
    })
}
