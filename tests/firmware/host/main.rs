//! Tests of the images under QEMU, against real host processes. `tests/firmware/run` builds the images and runs the
//! tests.

mod determinism;
mod emulator;
mod faults;
mod manual;
#[allow(dead_code, reason = "the cluster tests use the other items")]
#[path = "../../processes/tests/cluster/process.rs"]
mod process;
mod sizes;

use std::path::PathBuf;
use std::process::Command;

use embersync::cluster::Cluster;
use embersync::net::Secret;
use embersync::{Job, Result, Table};
use embersync_core::table::digest;
use embersync_training::{BATCH_ID_COUNT, Batch, DIM, ROW_COUNT, STEP_COUNT, get_learning_rate};

use crate::process::{Process, SECRET, TestEnvironment};

/// Long enough for an emulator on a busy machine.
const HEARTBEAT_TIMEOUT_SECONDS: u32 = 6;

fn new_environment() -> TestEnvironment {
    TestEnvironment::new()
        .with_variable("EMBERSYNC_SECRET", SECRET)
        .with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT_SECONDS)
}

/// Returns the absolute path of the build output at `path`.
fn get_artifact_path(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("EMBERSYNC_FIRMWARE").expect("tests/firmware/run sets EMBERSYNC_FIRMWARE"))
        .join(path)
}

fn run_for_output_lines(command: &mut Command) -> Vec<String> {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

/// Starts a bridge to the server image at `device`, and connects a worker to it.
fn connect_worker(environment: &TestEnvironment, device: &str) -> Result<(Process, Job)> {
    let bridge = environment.spawn(&format!("member bridge {device} --bind 127.0.0.1"));
    let mut cluster = Cluster::default().with_server(&bridge.wait_for_line("server at "));
    cluster.secret = Some(Secret::new(SECRET)?);
    Ok((bridge, Job::builder().cluster(cluster).connect()?))
}

/// Starts `embersync serve`, and a bridge to it from the worker image at `device`.
fn start_server(environment: &TestEnvironment, device: &str, flags: &str) -> (Process, Process) {
    let server = environment.spawn(&format!("member serve --bind 127.0.0.1 {flags}"));
    let bridge =
        environment.spawn(&format!("member bridge {device} --connect {} {flags}", server.wait_for_line("server at ")));
    (server, bridge)
}

/// Trains `table` and an in-process reference table. All pulled rows and the final tables must be bit-identical.
fn train_and_compare(job: &Job, table: &Table) -> Result<()> {
    let local = Job::local()?;
    let reference = local.table(table.name(), table.spec()?)?;
    for step in 0..STEP_COUNT {
        let pulled = [train_step(job, table, step)?, train_step(&local, &reference, step)?];
        assert_eq!(pulled[0], pulled[1], "table {} at step {step}", table.name());
    }
    assert_eq!(
        (compute_digest(table)?, table.digest()?),
        (compute_digest(&reference)?, reference.digest()?),
        "{}",
        table.name()
    );
    local.finish()
}

/// Equivalent to `embersync_training::compute_digest`.
fn compute_digest(table: &Table) -> Result<u64> {
    let ids = Vec::from_iter(0..ROW_COUNT);
    let mut rows = vec![0.0; ids.len() * (DIM + table.state_len()?)];
    table.pull_with_state(&ids, &mut rows).map(|()| digest(&ids, &rows))
}

/// Trains one step, and returns the bit patterns of the pulled rows.
fn train_step(job: &Job, table: &Table, step: u64) -> Result<Vec<u32>> {
    let (batch, mut rows) = (Batch::for_step(step), [[0.0; DIM]; BATCH_ID_COUNT]);
    table.set_lr(get_learning_rate(step))?;
    table.pull(&batch.ids, rows.as_flattened_mut())?;
    table.push(&batch.ids, batch.compute_gradients(&rows).as_flattened())?;
    job.step()?;
    Ok(rows.as_flattened().iter().map(|weight| weight.to_bits()).collect())
}
