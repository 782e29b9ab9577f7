//! Jobs whose processes are all stopped, during a wait, for longer than the wait timeout.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::launchers::spawn_slurm_tasks;
use crate::process::{Process, TestEnvironment};

const WAIT_TIMEOUT: Duration = Duration::from_secs(8);
/// Long enough for every timer to be polled.
const POLL_DELAY: Duration = Duration::from_millis(600);

fn create_environment() -> TestEnvironment {
    TestEnvironment::new().with_variable("EMBERSYNC_WAIT_TIMEOUT", WAIT_TIMEOUT.as_secs())
}

fn suspend_and_resume(processes: &[Process]) {
    sleep(POLL_DELAY);
    processes.iter().for_each(|process| process.send_signal(Signal::STOP));
    sleep(WAIT_TIMEOUT);
    processes.iter().for_each(|process| process.send_signal(Signal::CONT));
    sleep(POLL_DELAY);
}

/// Runs a rank for each of `scripts`, and suspends the job while the last rank is blocked in `blocking_action`.
fn assert_job_survives_suspension(environment: &TestEnvironment, scripts: &[&str], blocking_action: &str) {
    let mut ranks = spawn_slurm_tasks(environment, 0, scripts.len(), &format!("member work {}", scripts.join(" ")));
    ranks.last().unwrap().wait_for_line(&format!("worker {} runs {blocking_action}", ranks.len() - 1));
    suspend_and_resume(&ranks);
    fs::write(environment.directory.path().join("gate"), "").unwrap();
    ranks.iter_mut().for_each(|rank| drop(rank.expect_success()));
}

#[test]
fn a_step_survives_suspension() {
    assert_job_survives_suspension(&create_environment(), &["3", "2:gate"], "gate");
}

#[test]
fn a_step_over_tcp_survives_suspension() {
    assert_job_survives_suspension(
        &create_environment().with_variable("EMBERSYNC_TRANSPORT", "tcp"),
        &["3", "2:gate"],
        "gate",
    );
}

#[test]
fn a_collective_survives_suspension() {
    assert_job_survives_suspension(&create_environment(), &["1:barrier", "1:gate:barrier"], "gate");
}

#[test]
fn the_wait_of_a_finished_rank_survives_suspension() {
    assert_job_survives_suspension(&create_environment(), &["1", "1:gate"], "gate");
}

#[test]
fn a_channel_wait_survives_suspension() {
    assert_job_survives_suspension(&create_environment(), &["1:channel"], "channel");
}

#[test]
fn joining_survives_suspension() {
    let environment = create_environment();
    let scheduler = environment.spawn("member scheduler --workers 1 --servers 1");
    let address = scheduler.wait_for_line("scheduler at ");
    let server = environment.spawn(&format!("member serve --scheduler {address}"));
    server.wait_for_line("server at ");
    let mut processes = [scheduler, server];
    suspend_and_resume(&processes);
    environment.spawn(&format!("EMBERSYNC_SCHEDULER={address} member work 1")).expect_success();
    processes.iter_mut().for_each(|process| drop(process.expect_success()));
}
