//! Saving, loading and serving tables.

mod errors;
mod frozen;
mod incremental;
mod lifecycle;
mod resuming;
mod retention;
mod server;
mod serving;
mod streams;
mod version_1;
mod version_2;
mod workers;

use std::ops::Range;
use std::path::{Path, PathBuf};

use embersync::{Checkpoint, ErrorKind, Init, Job, Optimizer, Result, Table, TableSpec};
use embersync_tests::random::Random;
use embersync_tests::to_bits;

const EDGE_IDS: [u64; 4] = [0, 1 << 32, 1 << 63, u64::MAX];
const DIM: usize = 5;
/// Training uses only the ids below 200.
const ROW_COUNT: u64 = 220;

fn create_spec(optimizer: impl Into<Optimizer>) -> TableSpec {
    TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 1.0 }).seed(u64::MAX - 2).optimizer(optimizer, 0.1)
}

/// Declares a hashed table and a ranged one.
fn declare_tables(job: &Job, optimizer: impl Into<Optimizer>) -> Result<[Table; 2]> {
    let hashed = create_spec(optimizer);
    let ranged = TableSpec { keys: TableSpec::ranged(ROW_COUNT, DIM).keys, ..hashed };
    Ok([job.table("hashed", hashed)?, job.table("ranged", ranged)?])
}

/// Returns the ids to compare: trained ids, unseen ids and, in a hashed table, `EDGE_IDS`.
fn list_probe_ids(spec: TableSpec) -> Vec<u64> {
    (0..ROW_COUNT).chain(EDGE_IDS.into_iter().filter(|_| spec.keys.rows().is_none())).collect()
}

/// Runs `steps`. The learning rate changes in every third step, so a load must restore it too.
fn run_steps(job: &Job, tables: &[Table], steps: Range<u64>) -> Result<()> {
    for step in steps {
        let mut random = Random(step * 16 + job.rank() as u64);
        for table in tables {
            let mut ids = random.sample_skewed_ids(6, 200);
            if table.spec()?.keys.rows().is_none() && step % 10 == 1 {
                ids.extend(EDGE_IDS);
            }
            if step % 3 == 0 {
                table.set_lr(0.1 / (1 + step % 7) as f32)?;
            }
            table.push(&ids, &random.sample_floats(ids.len() * DIM, 1.0))?;
        }
        job.step()?;
    }
    Ok(())
}

fn pull_weight_bits(table: &Table) -> Result<Vec<u32>> {
    let ids = list_probe_ids(table.spec()?);
    let mut rows = vec![0.0; ids.len() * DIM];
    table.pull(&ids, &mut rows).map(|()| to_bits(&rows))
}

/// The observable state of a table.
#[derive(Clone, Debug, PartialEq)]
struct TableState {
    rows: u64,
    steps: u64,
    with_state: Vec<u32>,
}

fn read_states(tables: &[Table]) -> Result<Vec<TableState>> {
    let read_state = |table: &Table| {
        let ids = list_probe_ids(table.spec()?);
        let mut rows = vec![0.0; ids.len() * (DIM + table.state_len()?)];
        table.pull_with_state(&ids, &mut rows)?;
        Ok(TableState { rows: table.len()?, steps: table.steps()?, with_state: to_bits(&rows) })
    };
    tables.iter().map(read_state).collect()
}

/// Runs 50 steps and saves them. Returns the directory, and the job with its tables.
fn save_trained_job(optimizer: impl Into<Optimizer>) -> Result<(tempfile::TempDir, Job, [Table; 2])> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let tables = declare_tables(&job, optimizer)?;
    run_steps(&job, &tables, 0..50)?;
    job.save(&directory, b"rank data")?;
    Ok((directory, job, tables))
}

fn list_directory(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = directory.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn list_checkpoint_files(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    list_directory(Checkpoint::open(directory).unwrap().path())
}

/// Returns the number of parts in each chain of each table of the newest checkpoint in `directory`.
fn list_chain_lens(directory: impl AsRef<Path>) -> Vec<usize> {
    let manifest = std::fs::read(Checkpoint::open(directory).unwrap().path().join("embersync.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    let tables = manifest["checkpoint"]["tables"].as_array().unwrap();
    let chains = tables.iter().flat_map(|table| table["storage"]["chains"].as_array().unwrap());
    chains.map(|chain| chain["parts"].as_array().unwrap().len()).collect()
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, expected_message: &str) {
    let error = result.err().expect("the call should fail");
    assert!(
        error.kind() == kind && error.message().contains(expected_message),
        "{error:?} is not {kind:?} with {expected_message:?}"
    );
}
