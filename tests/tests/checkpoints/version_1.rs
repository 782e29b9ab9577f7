//! Files of format version 1, which every release must open. Neither they nor the numbers here may change.

use std::path::PathBuf;

use embersync::checkpoint::SavedTable;
use embersync::{Checkpoint, Job, Result, Table};
use embersync_core::table::digest;

fn get_fixture_path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "vectors", "version-1", name].iter().collect()
}

/// Rows last updated at various steps, and some that were never written.
const IDS: [u64; 12] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];

/// Each table's name, row count and digest, and the digests of `IDS` immediately and after 300 more steps, as recorded
/// by the job that saved it.
const TABLES: [(&str, u64, [u64; 3]); 10] = [
    ("adagrad", 12, [0x6dd1a93953673606, 0x6c4ca226717712ce, 0xbc9fa45437d7031e]),
    ("adam", 9, [0x0638b4e725f0f696, 0xf998577012b41f8c, 0x2e3a284d453cb5cf]),
    ("adam-decay", 12, [0x7515a1ce780175d0, 0x91db8f5f4c23d73c, 0x12f979a2d8e8f4a8]),
    ("ftrl", 12, [0x95d7e59f50c5754d, 0x7cd31027aa282bfa, 0xcbe7b43b59755d80]),
    ("ftrl-power", 12, [0x94835ee1649a404b, 0x134d33c7be3085a8, 0x0dde2d77dc6a77f4]),
    ("lazy-adam", 12, [0x306f12f6bc68dcd9, 0xba925b08b163a4c0, 0xe2b681e5b0c34345]),
    ("momentum", 12, [0xa82f35cb47165999, 0xb4dfdadf3d3c9f39, 0x83b0fd88a641d85a]),
    ("rowwise-adagrad", 12, [0x54ef5d2efc8e32f1, 0x168501749d469a02, 0x1bc1c723cebf7072]),
    ("sgd", 9, [0x7ee5c2fa1bd79c18, 0xe52d173c18be1dba, 0xd8721ba623a7b451]),
    ("weights only, ü", 2, [0x4b1574dcbd879000, 0x06a3a628cc9119b3, 0x06a3a628cc9119b3]),
];

fn digest_probe_rows(pull: impl FnOnce(&[u64], &mut [f32]) -> Result<()>) -> Result<u64> {
    let mut rows = [0.0; 3 * IDS.len()];
    pull(&IDS, &mut rows).map(|()| digest(&IDS, &rows))
}

fn train_and_digest(job: &Job, table: &Table) -> Result<u64> {
    for step in 0..if table.spec()?.optimizer.is_some() { 300 } else { 0 } {
        table.push(&[step % 5 * 2], &[0.5, -0.25, step as f32 / 64.0]).and(job.step())?;
    }
    digest_probe_rows(|ids, rows| table.pull(ids, rows))
}

#[test]
fn checkpoint_serves_and_resumes() -> Result<()> {
    let (checkpoint, job) = (Checkpoint::open(get_fixture_path("tables"))?, Job::builder().servers(2).local()?);
    assert_eq!(
        (checkpoint.version(), job.load(get_fixture_path("tables"))?),
        (1, vec![b"rank 0".to_vec(), Vec::new()])
    );
    let mut actual = Vec::new();
    for saved in checkpoint.tables() {
        let (frozen, table) = (saved.freeze()?, job.open_table(saved.name())?);
        let digests =
            [saved.digest()?, digest_probe_rows(|ids, rows| frozen.pull(ids, rows))?, train_and_digest(&job, &table)?];
        actual.push((saved.name(), saved.len(), digests));
    }
    assert_eq!(actual, TABLES, "{actual:#x?}");
    Ok(())
}

#[test]
fn export_is_imported() -> Result<()> {
    let job = Job::local()?;
    job.import(get_fixture_path("export.safetensors"))?;
    for (name, rows, [digest, probe_digest, _]) in TABLES {
        let table = job.open_table(name)?;
        assert_eq!((table.len()?, table.digest()?), (rows, digest));
        // An export keeps the decay of unwritten rows only to within rounding.
        assert!(
            name == "adam-decay" || digest_probe_rows(|ids, rows| table.pull(ids, rows))? == probe_digest,
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn stream_resumes() -> Result<()> {
    let (bytes, job) = (std::fs::read(get_fixture_path("stream.bin")).unwrap(), Job::local()?);
    let saved = SavedTable::from_snapshot(&bytes)?;
    let (table, expected) = (job.table("other", saved.spec())?, TABLES.iter().find(|table| table.0 == "adam-decay"));
    job.restore(&table, &bytes)?;
    assert_eq!(Some(train_and_digest(&job, &table)?), expected.map(|table| table.2[2]));
    Ok(())
}
