//! Child processes with captured output, and waits with a timeout.

use std::fs::{self, File};
use std::process::{Child, Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub(crate) const MEMBER_PATH: &str = env!("CARGO_BIN_EXE_member");
pub(crate) const SECRET: &str = "7c1f0b5e9d2a48e6b3a90f74c5d81e26a4b7f3095c6e2d18";
pub(crate) const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1500);
const WAIT_TIMEOUT: Duration = Duration::from_secs(180);

/// Calls `poll` until it returns a value. On timeout, it panics with the text of `describe`.
#[track_caller]
pub(crate) fn wait_until<T>(describe: impl Fn() -> String, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "timed out waiting for {}", describe());
        sleep(Duration::from_millis(5));
    }
}

/// The temporary directory and the environment variables of one test's processes.
pub(crate) struct TestEnvironment {
    pub(crate) directory: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl TestEnvironment {
    pub(crate) fn new() -> Self {
        let environment = Self { directory: TempDir::new().unwrap(), variables: Vec::new() };
        environment.with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT.as_secs_f64())
    }

    pub(crate) fn with_variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// Spawns `line`, in which leading `NAME=VALUE` arguments are variables and `member` is the test program.
    pub(crate) fn spawn(&self, line: &str) -> Process {
        let arguments: Vec<_> =
            line.split_whitespace().map(|argument| if argument == "member" { MEMBER_PATH } else { argument }).collect();
        let (variables, arguments) =
            arguments.split_at(arguments.iter().position(|argument| !argument.contains('=')).unwrap());
        let output = tempfile::NamedTempFile::new_in(&self.directory).unwrap().keep().unwrap().1;
        let file = File::options().append(true).open(&output).unwrap();
        let mut command = Command::new(arguments[0]);
        command.args(&arguments[1..]).current_dir(&self.directory).stdout(file.try_clone().unwrap()).stderr(file);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(["TMPDIR", "HOME"].map(|name| (name, self.directory.path())));
        command.envs(self.variables.clone()).envs(variables.iter().filter_map(|argument| argument.split_once('=')));
        Process { child: command.spawn().unwrap_or_else(|cause| panic!("cannot start {line}: {cause}")), output }
    }
}

/// A child process, which is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    output: std::path::PathBuf,
}

impl Process {
    pub(crate) fn read_output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// Waits for a complete line that starts with `prefix`, and returns its remainder.
    #[track_caller]
    pub(crate) fn wait_for_line(&self, prefix: &str) -> String {
        let find_line = |text: String| {
            text.split_inclusive('\n').find_map(|line| Some(line.strip_prefix(prefix)?.strip_suffix('\n')?.into()))
        };
        wait_until(|| format!("{prefix:?} in {:?}", self.read_output()), || find_line(self.read_output()))
    }

    pub(crate) fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        let output = self.output.clone();
        wait_until(|| format!("an exit after {:?}", fs::read_to_string(&output)), || self.child.try_wait().unwrap())
    }

    /// Waits for a zero exit status, and returns the output.
    #[track_caller]
    pub(crate) fn expect_success(&mut self) -> String {
        assert!(self.wait().success(), "{}", self.read_output());
        self.read_output()
    }

    /// Waits for a non-zero exit code, and checks that the output contains `expected`.
    #[track_caller]
    pub(crate) fn expect_failure(&mut self, expected: &str) {
        let (status, output) = (self.wait(), self.read_output());
        assert!(
            status.code().is_some_and(|code| code != 0) && output.contains(expected),
            "expected {expected:?}: {status}, {output}"
        );
    }

    /// Waits for a zero exit status, and returns the digests that `digest_count` workers printed, by rank.
    #[track_caller]
    pub(crate) fn wait_for_digests(&mut self, digest_count: usize) -> Vec<u64> {
        self.expect_success();
        (0..digest_count)
            .map(|rank| self.wait_for_line(&format!("worker {rank} has digest ")).parse().unwrap())
            .collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
