//! Which checkpoints and files a save or an export may remove.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use embersync::{Adam, Checkpoint, Error, ErrorKind, Job, Result, Sgd, TableSpec};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{assert_error, list_directory, save_trained_job};

/// Returns the numbers of the checkpoints in `directory`, oldest first.
fn list_numbers(directory: impl AsRef<Path>) -> Vec<u64> {
    let paths = list_directory(directory.as_ref());
    paths.iter().filter_map(|path| path.file_name()?.to_str()?.strip_prefix("embersync-")?.parse().ok()).collect()
}

fn save_repeatedly(job: &Job, directory: impl AsRef<Path>, save_count: usize) -> Result<()> {
    (0..save_count).try_for_each(|_| job.save(&directory, &[]))
}

#[test]
fn save_prunes_only_checkpoints_of_its_own_run() -> Result<()> {
    let (directory, first_job, [table, _]) = save_trained_job(Adam::default())?;
    let digest = table.digest()?;
    first_job.finish()?;

    // Neither a claim nor a warm start joins the saved run.
    let second_job = Job::local()?;
    second_job.claim(&directory)?;
    second_job.load_weights(&directory)?;
    save_repeatedly(&second_job, &directory, 4).and(second_job.finish())?;
    assert_eq!(list_numbers(&directory), [1, 4, 5]);

    let (resumed_job, first_path) = (Job::local()?, directory.path().join("embersync-00000001"));
    resumed_job.load(&first_path)?;
    assert_eq!(resumed_job.open_table("hashed")?.digest()?, digest);
    save_repeatedly(&resumed_job, &directory, 1)?;
    assert_eq!(list_numbers(&directory), [1, 4, 5, 6]);
    save_repeatedly(&resumed_job, &directory, 2)?;
    assert_eq!(list_numbers(&directory), [4, 5, 7, 8]);
    Ok(())
}

#[test]
fn max_checkpoints_sets_the_retained_count() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    Job::builder().workers(2).run(|job| {
        assert_error(job.set_max_checkpoints(0), ErrorKind::Invalid, "max_checkpoints must be >= 1");
        job.set_max_checkpoints(3).and(save_repeatedly(job, &directory, 5))?;
        assert_eq!(list_numbers(&directory), [3, 4, 5]);
        assert_eq!(Checkpoint::list(&directory)?[2], directory.path().join("embersync-00000003"));
        job.set_max_checkpoints(1).and(save_repeatedly(job, &directory, 1))?;
        assert_eq!(list_numbers(&directory), [6]);
        Ok::<_, Error>(())
    })?;
    Ok(())
}

#[test]
fn loading_a_checkpoint_without_a_run_id_adopts_it() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("embersync-00000001");
    fs::create_dir(&path).unwrap();
    for file in list_directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("vectors/version-1/tables")) {
        fs::copy(&file, path.join(file.file_name().unwrap())).unwrap();
    }
    let unrelated_job = Job::local()?;
    save_repeatedly(&unrelated_job, &directory, 3).and(unrelated_job.finish())?;
    // The second job loads only the first job's checkpoint, and still prunes the adopted one.
    for (source, expected) in [(path.as_path(), [1, 3, 4, 5]), (directory.path(), [3, 4, 5, 6])] {
        let job = Job::local()?;
        job.load(source)?;
        job.save(&directory, &[]).and(job.finish())?;
        assert_eq!(list_numbers(&directory), expected);
    }
    Ok(())
}

#[test]
fn checkpoint_with_an_unreadable_manifest_is_kept() -> Result<()> {
    let (directory, job, _) = save_trained_job(Sgd::default())?;
    fs::write(directory.path().join("embersync-00000001/embersync.json"), r#"{"version":2}"#).unwrap();
    save_repeatedly(&job, &directory, 3)?;
    assert_eq!(list_numbers(&directory), [1, 3, 4]);
    Ok(())
}

#[test]
#[cfg(unix)]
fn pruning_never_follows_a_symbolic_link() -> Result<()> {
    use std::os::unix::fs::symlink;

    let ((archive, ..), directory) = (save_trained_job(Adam::default())?, tempfile::tempdir().unwrap());
    let (archived_path, job) = (archive.path().join("embersync-00000001"), Job::local()?);
    for name in ["embersync-00000001", "embersync-00000002.partial"] {
        symlink(&archived_path, directory.path().join(name)).unwrap();
    }
    symlink("unmounted", directory.path().join("embersync-00000003")).unwrap();
    job.load(&directory)?;
    job.save(&directory, &[])?;
    symlink(&archived_path, Checkpoint::open(&directory)?.path().join("parent")).unwrap();
    save_repeatedly(&job, &directory, 2)?;
    Checkpoint::open(&archived_path)?.verify()?;
    assert_eq!(list_numbers(&directory), [1, 3, 5, 6]);
    Ok(())
}

#[test]
fn save_rejects_rows_that_overflow_while_idle() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let table = job.table("items", TableSpec::hashed(1).optimizer(Sgd { momentum: 0.9 }, 1e19))?;
    job.save(&directory, b"finite")?;
    table.push(&[7], &[1e19]).and(job.step())?;
    // After 10 idle steps the stored record is still finite, and after 1,000 it includes the overflow.
    for idle_steps in [10, 1000] {
        (0..idle_steps).try_for_each(|_| table.push(&[8], &[0.0]).and(job.step()))?;
        assert_error(job.save(&directory, &[]), ErrorKind::NotFinite, "table items: row 7 is not finite");
        assert_error(job.snapshot(&table), ErrorKind::NotFinite, "table items: row 7 is not finite");
        assert_eq!(list_directory(directory.path()).len(), 2);
    }
    assert_eq!(job.load(&directory)?, [b"finite"]);
    Ok(())
}

#[test]
fn export_replaces_only_exports() -> Result<()> {
    let (directory, ..) = save_trained_job(Adam::default())?;
    let (checkpoint, file) = (Checkpoint::open(&directory)?, directory.path().join("model.safetensors"));
    let export_metadata = HashMap::from([("embersync".to_owned(), r#"{"version":1,"tables":{}}"#.to_owned())]);
    for (name, metadata) in [("dense.weight", None), ("items.weights", None), ("dense.weight", Some(export_metadata))] {
        let tensor = TensorView::new(Dtype::F32, vec![1], &[0; 4]).unwrap();
        let bytes = safetensors::serialize([(name, tensor)], metadata).unwrap();
        fs::write(&file, &bytes).unwrap();
        assert_error(checkpoint.export(&file), ErrorKind::Invalid, "is not an embersync export");
        assert_eq!(fs::read(&file).unwrap(), bytes);
    }

    let released_export = include_bytes!("../../vectors/version-1/export.safetensors");
    fs::write(&file, released_export).unwrap();
    #[cfg(unix)]
    {
        let link = directory.path().join("link.safetensors");
        std::os::unix::fs::symlink(&file, &link).unwrap();
        checkpoint.export(&link)?;
        assert!(!link.is_symlink() && fs::read(&file).unwrap() == released_export);
    }
    checkpoint.export(&file)?;
    let job = Job::local()?;
    job.import(&file)?;
    assert_eq!(job.open_table("hashed")?.digest()?, checkpoint.tables()[0].digest()?);
    Ok(())
}
