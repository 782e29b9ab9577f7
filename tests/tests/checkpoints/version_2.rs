//! A checkpoint of format version 2, which every release must open. Neither it nor the numbers here may change.
//!
//! Two ranks wrote it. Its chains have superseded records, tombstones, expired and evicted rows, and records that were
//! drifting at their save and have passed the horizon since.

use std::path::{Path, PathBuf};

use embersync::{Checkpoint, Job, Result};
use embersync_core::table::digest;

use crate::{list_chain_lens, list_checkpoint_files};

fn get_fixture_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("vectors/version-2/tables")
}

/// Each table's name, row count and digest, and the digests of ids 0 to 99 immediately and after 50 more steps, as
/// recorded by the job that saved it.
const TABLES: [(&str, u64, [u64; 3]); 4] = [
    ("adam-decay", 77, [0xfa92e9027812c772, 0x2c3f911f7c81e599, 0x52e7eb2b251fc574]),
    ("lifecycle", 66, [0xef392cfc1e9a125e, 0x5f67e10111505003, 0x81c157e415ce9b51]),
    ("momentum", 77, [0x2745fb20ee6772fc, 0x15b3760142c01390, 0x40537720bf2b6c2e]),
    ("weights", 5, [0x074ce01cc0f25d53, 0xd394a122e7309dac, 0xd394a122e7309dac]),
];

fn digest_probe_rows(pull: impl FnOnce(&[u64], &mut [f32]) -> Result<()>) -> Result<u64> {
    let (ids, mut rows) = (Vec::from_iter(0..100), [0.0; 300]);
    pull(&ids, &mut rows).map(|()| digest(&ids, &rows))
}

fn train_and_digest(job: &Job, name: &str) -> Result<u64> {
    let table = job.open_table(name)?;
    for step in 0..if table.spec()?.optimizer.is_some() { 50 } else { 0 } {
        table.set_lr(0.05)?;
        // The mean of the two ranks' gradients.
        table.push(&[99 - step], &[0.25, -0.125, step as f32 / 128.0]).and(job.step())?;
    }
    digest_probe_rows(|ids, rows| table.pull(ids, rows))
}

#[test]
fn checkpoint_serves_and_resumes() -> Result<()> {
    let (checkpoint, job) = (Checkpoint::open(get_fixture_path())?, Job::builder().servers(3).local()?);
    assert_eq!(
        (checkpoint.version(), job.load(get_fixture_path())?),
        (2, vec![b"rank 0".to_vec(), b"rank 1".to_vec()])
    );
    assert_eq!(list_chain_lens(get_fixture_path()), [3, 3, 3, 3, 3, 3, 1, 1]);
    let mut actual = Vec::new();
    for saved in checkpoint.tables() {
        let frozen = checkpoint.table(saved.name())?;
        let probe_digest = digest_probe_rows(|ids, rows| frozen.pull(ids, rows))?;
        actual.push((
            saved.name(),
            saved.len(),
            [saved.digest()?, probe_digest, train_and_digest(&job, saved.name())?],
        ));
    }
    assert_eq!(actual, TABLES, "{actual:#x?}");
    Ok(())
}

#[test]
fn every_file_is_valid_safetensors() {
    let paths = list_checkpoint_files(get_fixture_path()).into_iter().filter(|path| !path.ends_with("embersync.json"));
    paths.for_each(|path| drop(safetensors::SafeTensors::deserialize(&std::fs::read(path).unwrap()).unwrap()));
}

#[test]
fn job_that_resumes_from_version_1_saves_version_2() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::builder().servers(2).local()?);
    let old_checkpoint = Checkpoint::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("vectors/version-1/tables"))?;
    job.load(old_checkpoint.path()).and(job.save(&directory, &[]))?;
    let checkpoint = Checkpoint::open(&directory)?;
    assert_eq!((checkpoint.version(), checkpoint.tables().len()), (2, old_checkpoint.tables().len()));
    for (saved, old_saved) in checkpoint.tables().iter().zip(old_checkpoint.tables()) {
        assert_eq!((saved.spec(), saved.digest()?), (old_saved.spec(), old_saved.digest()?));
    }
    Ok(())
}
