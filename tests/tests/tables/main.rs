//! Tests of tables, optimizers and steps in one process.

mod calls;
mod custom_optimizers;
mod declarations;
mod determinism;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod forks;
mod full_shards;
mod lifecycle;
mod memory;
mod ports;
mod readers;
mod reference;
mod removal;
mod row_stores;
mod scan;
mod standalone;
mod step_limit;
mod storage_bytes;
mod vectors;
mod warm_start;
mod wire;
mod workers;

use embersync::{ErrorKind, Result, Table, TableSpec};
use embersync_tests::to_bits;

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, expected_text: &str) {
    let error = result.err().expect("the call should fail");
    assert!(error.kind() == kind && error.message().contains(expected_text), "{error:?}");
}

fn pull_weights(table: &Table, ids: &[u64]) -> Vec<f32> {
    let mut rows = vec![f32::NAN; ids.len() * table.dim()];
    table.pull(ids, &mut rows).unwrap();
    rows
}

fn pull_rows_with_state(table: &Table, ids: &[u64]) -> Vec<f32> {
    let mut rows = vec![f32::NAN; ids.len() * (table.dim() + table.state_len().unwrap())];
    table.pull_with_state(ids, &mut rows).unwrap();
    rows
}

fn list_key_space_specs(rows: u64, dim: usize) -> [TableSpec; 2] {
    [TableSpec::ranged(rows, dim), TableSpec::hashed(dim)]
}
