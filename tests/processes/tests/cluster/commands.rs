//! `launch`, `serve`, `status` and `train --transport`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use embersync_process_tests::Training;
use rustix::process::Signal;
use serde_json::Value;

use crate::process::{HEARTBEAT_TIMEOUT, MEMBER_PATH, TestEnvironment, wait_until};

#[test]
fn workers_with_unequal_step_counts_all_finish() {
    for (step_counts, flags) in [([0, 7, 10], "--transport tcp"), ([10, 7, 0], "--transport shm --all-roles")] {
        let [a, b, c] = step_counts;
        let environment = TestEnvironment::new();
        let mut job =
            environment.spawn(&format!("member launch --workers 3 --servers 2 {flags} -- member work {a} {b} {c}"));
        assert_eq!(job.wait_for_digests(3), Training::compute_expected_digests(&step_counts).unwrap());
    }
}

/// Counts the running processes whose working directory is that of `environment`.
fn count_processes(environment: &TestEnvironment) -> usize {
    let directories =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| fs::read_link(entry.path().join("cwd")).ok());
    directories.filter(|directory| directory == environment.directory.path()).count()
}

#[test]
fn no_process_outlives_its_launcher() {
    for signal in [Signal::KILL, Signal::TERM, Signal::INT] {
        let environment = TestEnvironment::new();
        // Neither the script nor its background child is a member of the job.
        fs::write(
            environment.directory.path().join("script"),
            format!("sleep 100 &\n{MEMBER_PATH} work endless\nsleep 100"),
        )
        .unwrap();
        let launcher = environment.spawn("member launch --workers 2 --servers 2 -- sh script");
        launcher.wait_for_line("worker 1 is process");
        assert!(count_processes(&environment) >= 9);
        launcher.send_signal(signal);
        wait_until(
            || format!("all processes to end after {signal:?}"),
            || (count_processes(&environment) == 0).then_some(()),
        );
    }
}

#[test]
fn a_suspended_job_resumes() {
    let environment = TestEnvironment::new();
    let mut job = environment.spawn("member launch --workers 2 -- member work 3:idle");
    (0..2).for_each(|rank| drop(job.wait_for_line(&format!("worker {rank} is process"))));
    job.send_signal(Signal::TSTP);
    std::thread::sleep(2 * HEARTBEAT_TIMEOUT);
    assert!(!job.read_output().contains("digest"), "the workers were not suspended");
    job.send_signal(Signal::CONT);
    assert_eq!(job.wait_for_digests(2), Training::compute_expected_digests(&[3, 3]).unwrap());
}

#[test]
fn a_failed_job_is_restarted_as_often_as_allowed() {
    let environment = TestEnvironment::new();
    let script = format!("[ $EMBERSYNC_RESTARTS = 2 ] && exec {MEMBER_PATH} work 4\nexec {MEMBER_PATH} work 4 2:panic");
    fs::write(environment.directory.path().join("script"), script).unwrap();
    environment
        .spawn("member launch --workers 2 --max-restarts 1 -- sh script")
        .expect_failure("error: worker 1 panicked");
    let mut job = environment.spawn("member launch --workers 2 --max-restarts 2 -- sh script");
    assert_eq!(job.wait_for_digests(2), Training::compute_expected_digests(&[4, 4]).unwrap());
    assert!(job.read_output().contains("restart 2 of 2"));
}

#[test]
fn a_command_that_never_joins_fails_the_job() {
    let environment = TestEnvironment::new();
    environment.spawn("member launch -- true").expect_failure("lost worker 0: it exited without finishing");
    environment.spawn("member launch -- ./missing").expect_failure("cannot start ./missing");
}

#[test]
fn launch_exits_with_the_status_of_the_failed_worker() {
    let finish = format!("{MEMBER_PATH} work 1");
    for (rank_0, rank_1, expected_code) in [
        // Before joining, while training, after finishing, and by a signal.
        (finish.as_str(), "exit 3".into(), 3),
        (&format!("{MEMBER_PATH} work endless"), format!("{MEMBER_PATH} work 2:exit; exit 4"), 4),
        (&format!("{MEMBER_PATH} work 1:gate"), format!("{finish}; exit 5"), 5),
        (&format!("{finish}; sleep 100"), format!("{finish}; exit 6"), 6),
        (&finish, "kill -KILL $$".into(), 128 + 9),
    ] {
        let environment = TestEnvironment::new();
        let script = format!("if [ $EMBERSYNC_RANK = 0 ]; then {rank_0}; else {rank_1}; fi");
        fs::write(environment.directory.path().join("script"), script).unwrap();
        let mut launcher = environment.spawn("member launch --workers 2 -- sh script");
        launcher.expect_failure("worker 1");
        assert_eq!(launcher.wait().code(), Some(expected_code), "{}", launcher.read_output());
    }
}

#[test]
fn a_full_server_fails_the_job_with_its_memory_limit() {
    let environment = TestEnvironment::new();
    environment.spawn("member launch --max-memory 40K -- member work 100").expect_failure("of the limit of 40960");
}

#[test]
fn status_finds_and_describes_a_launched_job() {
    let environment = TestEnvironment::new();
    let job = environment.spawn("member launch --workers 2 --servers 3 -- member work endless");
    job.wait_for_line("worker 1 is process");
    let status: Value = serde_json::from_str(&environment.spawn("member status --json").expect_success()).unwrap();
    assert_eq!([&status["workers"], &status["servers"]].map(|members| members.as_array().unwrap().len()), [2, 3]);
    assert_eq!(status["tables"]["items"]["dim"], 8);
    assert!((1..=1000).contains(&status["tables"]["items"]["rows"].as_u64().unwrap()));
    for metric in ["memory", "step", "steps_per_s", "rows_pulled_per_s", "rows_pushed_per_s"] {
        assert!(status["servers"][2][metric].as_f64().unwrap() > 0.0, "{metric} in {status}");
    }
}

#[test]
fn status_reports_a_running_job_despite_stopped_jobs() {
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 0.7);
    let jobs = [(); 3].map(|()| environment.spawn("member scheduler --workers 1 --servers 1"));
    let addresses = jobs.each_ref().map(|job| job.wait_for_line("scheduler at "));
    jobs[1..].iter().for_each(|job| job.send_signal(Signal::STOP));
    let mut status = environment.spawn("member status");
    addresses[1..].iter().for_each(|address| status.expect_failure(&format!("cannot get the status of {address}")));
    assert!(status.read_output().contains(&format!("job at {}", addresses[0])));
}

#[test]
fn a_low_soft_limit_on_open_files_does_not_bound_the_job() {
    let environment = TestEnvironment::new()
        .with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 10)
        .with_variable("EMBERSYNC_WAIT_TIMEOUT", 20);
    let script = format!("ulimit -Sn 16\nexec {MEMBER_PATH} launch --workers 12 -- {MEMBER_PATH} work 1");
    fs::write(environment.directory.path().join("script"), script).unwrap();
    environment.spawn("sh script").expect_success();
}

/// Sends one HTTP request with the method and path in `request_line`, and returns the whole response.
fn send_http_request(address: &str, request_line: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    write!(stream, "{request_line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn metrics_endpoint_serves_get_and_head_despite_idle_connections() {
    let environment = TestEnvironment::new();
    let server = environment.spawn("member serve --metrics 127.0.0.1:0");
    let address = server.wait_for_line("metrics at http://").replace("/metrics", "");
    let _idle_connections = [(); 16].map(|()| TcpStream::connect(&address).unwrap());
    let [get, head, post, unknown] = ["GET /metrics?name=x", "HEAD /metrics", "POST /metrics", "GET /metricsx"]
        .map(|request_line| send_http_request(&address, request_line));
    assert_eq!([&get, &head, &post, &unknown].map(|response| &response[9..12]), ["200", "200", "405", "404"]);
    let content_length = format!("Content-Length: {}\r\n", get.split_once("\r\n\r\n").unwrap().1.len());
    assert!(head.contains(&content_length) && head.ends_with("\r\n\r\n"), "{head}");
}

#[test]
fn metrics_endpoint_closes_the_connection_of_an_oversized_request() {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};

    let environment = TestEnvironment::new();
    let server = environment.spawn("member serve --metrics 127.0.0.1:0");
    let address = server.wait_for_line("metrics at http://").replace("/metrics", "");
    let mut stream = TcpStream::connect(&address).unwrap();
    stream.set_write_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(b"GET /").unwrap();
    // This is more than the sockets' buffers hold.
    let cause = stream.write_all(&vec![b'a'; 64 << 20]).unwrap_err();
    assert!(matches!(cause.kind(), BrokenPipe | ConnectionReset), "{cause}");
    assert!(send_http_request(&address, "GET /metrics").starts_with("HTTP/1.1 200"));
}

#[test]
fn metrics_count_the_steps_of_a_standalone_server() {
    let environment = TestEnvironment::new();
    let mut server = environment.spawn("member serve --metrics 127.0.0.1:0");
    let mut worker =
        environment.spawn(&format!("EMBERSYNC_SERVER={} member work 6:idle", server.wait_for_line("server at ")));
    let address = server.wait_for_line("metrics at http://").replace("/metrics", "");
    let scrape_metrics = || send_http_request(&address, "GET /metrics");
    let page = wait_until(scrape_metrics, || {
        Some(scrape_metrics()).filter(|page| page.contains("\nembersync_steps_total 6\n"))
    });
    assert!(page.starts_with("HTTP/1.1 200") && page.contains("\nembersync_table_steps_total{table=\"items\"} 6\n"));
    assert_eq!(worker.wait_for_digests(1), Training::compute_expected_digests(&[6]).unwrap());
    server.expect_success();
}

/// Writes a small click log, and returns the command that trains on it.
pub(crate) fn prepare_train_command(environment: &TestEnvironment) -> &'static str {
    let rows: String =
        (0..3000).map(|row| format!("{},u{},a{}\n", u8::from(row % 41 % 3 < row % 7 % 4), row % 41, row % 7)).collect();
    fs::write(environment.directory.path().join("clicks.csv"), rows).unwrap();
    "member train clicks.csv --model fm --epochs 2 --json"
}

/// Returns the digest in `output`, which must be exactly one JSON report.
pub(crate) fn parse_digest(output: &str) -> Value {
    let report: Value = serde_json::from_str(output).unwrap_or_else(|cause| panic!("{cause}: {output}"));
    assert!(!report["digest"].is_null());
    report["digest"].clone()
}

#[test]
fn train_has_the_same_digest_over_every_transport() {
    let environment = TestEnvironment::new();
    let train = prepare_train_command(&environment);
    for workers in [1, 2] {
        let run_train = |flags: &str| {
            parse_digest(&environment.spawn(&format!("{train} --workers {workers} {flags}")).expect_success())
        };
        let expected = run_train("");
        for (transport, servers) in
            ["local", "shm", "tcp"].into_iter().flat_map(|transport| (1..=3).map(move |servers| (transport, servers)))
        {
            assert_eq!(
                run_train(&format!("--transport {transport} --servers {servers}")),
                expected,
                "{transport}, {servers}"
            );
        }
    }
}
