//! Roles as separately started processes that are killed, stopped or panic.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::process::{HEARTBEAT_TIMEOUT, Process, SECRET, TestEnvironment};

/// The time for a process to exit and for the test to observe it.
const EXIT_MARGIN: Duration = Duration::from_millis(700);

/// Starts a scheduler, two servers and two workers. Returns each process with its name in error messages.
fn start_job(environment: &TestEnvironment, scripts: &str) -> Vec<(Process, String)> {
    let scheduler = environment.spawn("member scheduler --workers 2 --servers 2");
    let address = scheduler.wait_for_line("scheduler at ");
    let mut job = vec![(scheduler, format!("the scheduler at {address}"))];
    for rank in 0..2 {
        let server = environment.spawn(&format!("member serve --scheduler {address} --rank {rank}"));
        let name = format!("server {rank} at {}", server.wait_for_line("server at "));
        job.push((server, name));
    }
    for rank in 0..2 {
        let worker =
            environment.spawn(&format!("EMBERSYNC_SCHEDULER={address} EMBERSYNC_RANK={rank} member work {scripts}"));
        job.push((worker, format!("worker {rank} at 127.0.0.1:")));
    }
    (0..2).for_each(|rank| drop(job[3 + rank].0.wait_for_line(&format!("worker {rank} is process"))));
    job
}

fn assert_all_report_each_lost_role(transport: &str, signal: Signal) {
    for target in [0, 2, 3] {
        let environment = TestEnvironment::new().with_variable("EMBERSYNC_TRANSPORT", transport);
        let mut job = start_job(&environment, "endless");
        let (target, name) = job.remove(target);
        target.send_signal(signal);
        let signal_time = Instant::now();
        job.iter_mut().for_each(|(process, _)| process.expect_failure(&format!("lost {name}")));
        assert!(
            signal_time.elapsed() < HEARTBEAT_TIMEOUT + EXIT_MARGIN,
            "{:?} after losing {name}",
            signal_time.elapsed()
        );
    }
}

#[test]
fn all_members_report_a_killed_role_over_tcp() {
    assert_all_report_each_lost_role("tcp", Signal::KILL);
}

#[test]
fn all_members_report_a_killed_role_over_shared_memory() {
    assert_all_report_each_lost_role("shm", Signal::KILL);
}

#[test]
fn all_members_report_a_stopped_role_over_tcp() {
    assert_all_report_each_lost_role("tcp", Signal::STOP);
}

#[test]
fn all_members_report_a_stopped_role_over_shared_memory() {
    assert_all_report_each_lost_role("shm", Signal::STOP);
}

#[test]
fn an_idle_worker_keeps_sending_heartbeats() {
    let environments =
        ["tcp", "shm"].map(|transport| TestEnvironment::new().with_variable("EMBERSYNC_TRANSPORT", transport));
    let jobs = environments.each_ref().map(|environment| start_job(environment, "2:idle 5"));
    jobs.into_iter().flatten().for_each(|(mut process, _)| drop(process.expect_success()));
}

#[test]
fn a_worker_that_does_not_finish_fails_the_job() {
    for (action, cause) in [("panic", "worker 1 panicked"), ("exit", "lost worker 1 at")] {
        let environment = TestEnvironment::new();
        let mut job = start_job(&environment, &format!("endless 3:{action}"));
        job[..4].iter_mut().for_each(|(process, _)| process.expect_failure(cause));
    }
}

#[test]
fn a_worker_does_not_resume_its_link_with_a_restarted_server() {
    for transport in ["tcp", "shm"] {
        let environment = TestEnvironment::new()
            .with_variable("EMBERSYNC_SECRET", SECRET)
            .with_variable("EMBERSYNC_TRANSPORT", transport);
        let old_server = environment.spawn("member serve");
        let address = old_server.wait_for_line("server at ");
        let mut worker = environment.spawn(&format!("EMBERSYNC_SERVER={address} member work endless"));
        worker.wait_for_line("worker 0 is process");
        // The worker is stopped during the restart, so that it finds a listener when it reconnects.
        worker.send_signal(Signal::STOP);
        drop(old_server);
        let new_server = environment.spawn(&format!("member serve --bind {address}"));
        new_server.wait_for_line("server at ");
        worker.send_signal(Signal::CONT);
        worker.expect_failure(&format!("lost server 0 at {address}"));
        assert!(
            environment.spawn(&format!("member status {address} --json")).expect_success().contains(r#""tables":{}"#)
        );
    }
}

#[test]
fn a_duplicate_rank_is_rejected() {
    let environment = TestEnvironment::new();
    let job = start_job(&environment, "endless");
    let address = job[0].0.wait_for_line("scheduler at ");
    environment
        .spawn(&format!("member serve --scheduler {address} --rank 1"))
        .expect_failure(&format!("{} has joined already", job[2].1));
    assert!(environment.spawn(&format!("member status {address}")).expect_success().contains("table \"items\""));
}

#[test]
fn a_port_in_use_and_a_wrong_secret_are_reported() {
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_SECRET", SECRET);
    let scheduler = environment.spawn("member scheduler --workers 1 --servers 1");
    let address = scheduler.wait_for_line("scheduler at ");
    environment.spawn(&format!("member serve --bind {address}")).expect_failure("the port is in use");
    let wrong_secret: String = SECRET.chars().rev().collect();
    for transport in ["tcp", "shm"] {
        environment
            .spawn(&format!(
                "EMBERSYNC_SECRET={wrong_secret} member serve --scheduler {address} --transport {transport}"
            ))
            .expect_failure("secret");
    }
}

#[test]
fn the_join_timeout_lists_the_missing_ranks() {
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_WAIT_TIMEOUT", 1);
    let scheduler = environment.spawn("member scheduler --workers 4 --servers 1");
    let worker = environment.spawn(&format!(
        "EMBERSYNC_SCHEDULER={} EMBERSYNC_RANK=1 member work 1",
        scheduler.wait_for_line("scheduler at ")
    ));
    for mut process in [scheduler, worker] {
        process.expect_failure("workers 0, 2-3 and server 0 did not join in time");
    }
}
