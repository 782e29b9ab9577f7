//! Other processors compute results that are bit-identical to this one's.

use std::process::Command;

use embersync::{Job, Result};
use embersync_training::{DIM, STEP_COUNT, TABLE_NAMES, TABLES, train_locally};

use crate::emulator::{Emulator, UART};
use crate::process::TestEnvironment;
use crate::{
    compute_digest, connect_worker, get_artifact_path, new_environment, run_for_output_lines, start_server,
    train_and_compare, train_step,
};

fn compute_expected_lines() -> Result<Vec<String>> {
    let mut lines = Vec::new();
    train_locally(|name, dim, [initial_digest, final_digest]| {
        assert_ne!(initial_digest, final_digest);
        lines.push(format!("{name} at width {dim}: {initial_digest:x} to {final_digest:x}"));
    })?;
    Ok(lines)
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn the_worker_image_trains_against_a_host_server() -> Result<()> {
    // Without a configured secret, the bridge reads the one that the server generated.
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 10);
    let mut emulator = Emulator::start(&environment, "worker");
    let (mut server, mut bridge) = start_server(&environment, UART, "");
    let log = emulator.expect_success();
    server.expect_success();
    bridge.expect_success();
    for (name, spec) in TABLE_NAMES.into_iter().zip(TABLES) {
        let job = Job::local()?;
        let table = job.table(name, spec)?;
        let initial_digest = compute_digest(&table)?;
        (0..STEP_COUNT).try_for_each(|step| train_step(&job, &table, step).map(drop))?;
        assert_eq!(
            log.find_suffix(&format!("{name}: ")),
            format!("{initial_digest:x} to {:x}", compute_digest(&table)?)
        );
    }
    assert!(log.find_number("cache hits: ") > 1000 && log.find_number("cache evictions: ") > 200, "{log:#?}");
    Ok(())
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn the_server_image_serves_a_host_worker() -> Result<()> {
    for (name, spec) in TABLE_NAMES.into_iter().zip(TABLES) {
        let environment = new_environment();
        let mut emulator =
            Emulator::start(&environment, if name.starts_with("ftrl") { "server" } else { "small-server" });
        let (mut bridge, job) = connect_worker(&environment, UART)?;
        train_and_compare(&job, &job.table(name, spec)?)?;
        job.finish()?;
        bridge.expect_success();
        let log = emulator.wait_for_exit_code(0);
        assert_eq!(log.find_number("finished after "), STEP_COUNT as usize);
        // Core itself logs these lines.
        assert_eq!(log.find_number("the link is open, with frames of "), 256);
        assert_eq!(log.find_number(&format!("table {name} has rows of ")), DIM);
    }
    Ok(())
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn a_bridge_works_over_a_serial_device() -> Result<()> {
    let environment = new_environment();
    let (_emulator, device) = Emulator::start_on_terminal(&environment, "server");
    let (mut bridge, job) = connect_worker(&environment, &device)?;
    train_and_compare(&job, &job.table("t", TABLES[4])?)?;
    job.finish()?;
    bridge.expect_success();
    Ok(())
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn the_self_test_passes() -> Result<()> {
    let environment = new_environment();
    let log = Emulator::start(&environment, "self-test").expect_success();
    assert_eq!(log.find_number("vectors: "), 14 * 2 * 4);
    assert_eq!(log.find_suffix("barrier: "), "3 waits, then group 'shared': rank 1 left");
    assert_eq!(log.find_suffix("all-reduce: "), "both members have the sum");
    assert_eq!(log.find_suffix("network: "), "[15.0, 30.0, 45.0, 60.0], then u = -22.0 and v = -10.0");
    assert_eq!(log.find_number("checkpoints: "), TABLES.len());
    assert_eq!(Vec::from_iter(log.0.into_iter().filter(|line| line.contains(" at width "))), compute_expected_lines()?);
    Ok(())
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn neon_results_are_bit_identical() -> Result<()> {
    let program = get_artifact_path("aarch64-unknown-linux-gnu/debug/embersync-training");
    let lines = run_for_output_lines(
        Command::new("timeout").args(["300", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]).arg(program),
    );
    assert!(lines[0].starts_with("level: Neon"), "{}", lines[0]);
    assert_eq!(lines[1..], compute_expected_lines()?);
    Ok(())
}
