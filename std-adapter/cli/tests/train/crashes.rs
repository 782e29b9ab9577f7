//! Runs that are killed, interrupted, or out of disk space or memory, and then resumed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::predict::MODELS;
use crate::{TestDirectory, generate_clicks, generate_ratings, hash_to_uniform};

const TIMEOUT: Duration = Duration::from_secs(120);
const LONG_RUN: &str = "clicks.csv --model fm --optimizer adam --batch 8 --epochs 6";
/// Few rows change between two saves of this run, so the saves form incremental chains.
const INCREMENTAL_RUN: &str = "clicks.csv --model fm --optimizer adam --batch 50 --epochs 1 --checkpoint-every 1";

fn create_directory() -> TestDirectory {
    TestDirectory::new()
        .with_file("clicks.csv", generate_clicks(0..1500).join("\n"))
        .with_file("ratings.csv", generate_ratings(1500, 1.0))
}

/// A child process that is killed on drop.
struct ChildGuard(Child);

impl ChildGuard {
    fn spawn(mut command: Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Waits until `condition` holds. Returns false if the process exits first.
    fn wait_until(&mut self, mut condition: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            if condition() {
                return true;
            }
            assert!(start.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?} waiting for the command");
            sleep(Duration::from_micros(200));
        }
        false
    }

    /// Sends `signal` to the process, or to its child with the role and rank in `member`. Returns false if no
    /// such process exists.
    fn send_signal(&self, member: Option<(&str, u32)>, signal: Signal) -> bool {
        let pid = self.0.id().to_string();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        let has_role = |child: &&str, (role, rank)| {
            let variables = fs::read_to_string(format!("/proc/{child}/environ")).unwrap_or_default();
            let expected = [format!("EMBERSYNC_ROLE={role}"), format!("EMBERSYNC_RANK={rank}")];
            expected.iter().all(|expected| variables.split('\0').any(|variable| variable == expected))
        };
        let target =
            member.map_or(Some(&*pid), |member| children.split_whitespace().find(|child| has_role(child, member)));
        target.is_some_and(|pid| kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).is_ok())
    }

    /// Waits until the process and its children have exited. Returns whether it succeeded, its stdout and its stderr.
    fn wait_for_output(mut self) -> (bool, String, String) {
        self.wait_until(|| false);
        let stdout = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        (self.0.wait().unwrap().success(), stdout, std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap())
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Returns the number of the newest checkpoint in the subdirectory `name`, and whether a save is in progress.
fn get_save_status(directory: &TestDirectory, name: &str) -> (u64, bool) {
    let entries = fs::read_dir(directory.0.path().join(name)).into_iter().flatten().flatten();
    let names = Vec::from_iter(entries.map(|entry| entry.file_name().into_string().unwrap()));
    let newest = names.iter().filter_map(|name| name.strip_prefix("embersync-")?.parse().ok()).max();
    (newest.unwrap_or(0), names.iter().any(|name| name.ends_with(".partial")))
}

/// Returns the numbers of the checkpoints in the subdirectory `name`, which has all from 1, that compacted a chain of
/// several parts.
fn list_compactions(directory: &TestDirectory, name: &str) -> Vec<u64> {
    let list_parts = |number: u64| {
        let entries = fs::read_dir(directory.0.path().join(format!("{name}/embersync-{number:08}"))).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        BTreeSet::from_iter(names.filter(|name| name.starts_with("table-")))
    };
    let is_compaction = |&number: &u64| {
        let old_parts = list_parts(number - 1);
        let count_chain_parts = |part: &str| {
            let chain_prefix = part.rsplit_once('-').unwrap().0;
            old_parts.iter().filter(|other| other.starts_with(chain_prefix)).count()
        };
        old_parts.difference(&list_parts(number)).any(|part| count_chain_parts(part) > 1)
    };
    (2..=get_save_status(directory, name).0).filter(is_compaction).collect()
}

/// Builds a command that runs `script` with `shell`. In the script, `$0` is the `embersync` binary.
fn build_shell_command(directory: &TestDirectory, shell: &[&str], script: &str) -> Command {
    let mut command = Command::new(shell[0]);
    command.current_dir(&directory.0).args(&shell[1..]).args(["-c", script, env!("CARGO_BIN_EXE_embersync")]);
    command
}

#[track_caller]
fn assert_same_result(report: &Value, expected: &Value, case: &str) {
    for field in ["digest", "test", "training_loss", "validation_loss", "best_epoch"] {
        assert_eq!(report[field], expected[field], "{field} of {case}");
    }
}

/// Kills and resumes `run_count` runs, cycling through the models, roles and transports. Returns the numbers that were
/// killed during a save, and during a save that compacts.
fn kill_and_resume_runs(run_count: u64) -> (u64, u64) {
    let targets = [
        ("local", None),
        ("shm", Some(("worker", 0))),
        ("tcp", Some(("server", 1))),
        ("shm", None),
        ("tcp --cache-rows 1000", Some(("worker", 1))),
        ("shm --cache-rows 1000", Some(("server", 0))),
        ("tcp", Some(("worker", 0))),
    ];
    let directory = create_directory();
    let run_reference = |run: String| {
        let run = format!("{run} --workers 2 --servers 2");
        let report = directory.expect_train_report(&format!("{run} --checkpoint reference --max-checkpoints 1000"));
        let (save_count, compactions) =
            (get_save_status(&directory, "reference").0, list_compactions(&directory, "reference"));
        fs::remove_dir_all(directory.0.path().join("reference")).unwrap();
        (run, report, save_count, compactions)
    };
    let runs =
        MODELS.map(|model| format!("{} --epochs 4 --batch 100 --checkpoint-every 7", model.trim_suffix(" --epochs 6")));
    let references = Vec::from_iter(runs.into_iter().chain([INCREMENTAL_RUN.into()]).map(run_reference));
    let (mut killed_count, mut killed_in_save_count, mut killed_in_compaction_count) = (0, 0, 0);
    for attempt in 0..3 * run_count {
        let targets_compaction = killed_count % 6 == 5;
        let reference_index = if targets_compaction { MODELS.len() } else { killed_count as usize % MODELS.len() };
        let (run, expected, save_count, compactions) = &references[reference_index];
        let (transport, member) = targets[killed_count as usize % targets.len()];
        let (name, min_saves) =
            (format!("run{attempt}"), (hash_to_uniform("save", attempt) * *save_count as f64) as u64);
        let run = format!("{run} --transport {transport} --checkpoint {name}");
        let is_compacting = || {
            let next_number = get_save_status(&directory, &name).0 + 1;
            let next_path = directory.0.path().join(format!("{name}/embersync-{next_number:08}.partial"));
            compactions.contains(&next_number) && next_path.exists()
        };
        let mut child = ChildGuard::spawn(directory.build_command(&format!("train {run}")));
        let is_running = child.wait_until(|| {
            let (newest, is_saving) = get_save_status(&directory, &name);
            newest >= min_saves && if targets_compaction { is_compacting() } else { is_saving || attempt % 2 == 0 }
        });
        sleep(Duration::from_secs_f64(
            hash_to_uniform("delay", attempt) * if attempt % 2 == 0 { 0.005 } else { 0.001 },
        ));
        // A run that finished before the signal is not counted.
        if !(is_running && child.send_signal(member, Signal::KILL)) || child.wait_for_output().0 {
            continue;
        }
        killed_in_save_count += u64::from(get_save_status(&directory, &name).1);
        killed_in_compaction_count += u64::from(is_compacting());
        assert_same_result(&directory.expect_train_report(&run), expected, &format!("{run}, killed in {member:?}"));
        killed_count += 1;
        if killed_count == run_count {
            return (killed_in_save_count, killed_in_compaction_count);
        }
    }
    panic!("only {killed_count} of {run_count} runs were killed before they finished");
}

#[test]
fn killed_runs_of_every_model_resume_to_the_same_result() {
    kill_and_resume_runs(7);
}

#[test]
#[ignore = "takes minutes"]
fn one_hundred_killed_runs_resume_to_the_same_result() {
    let (save_count, compaction_count) = kill_and_resume_runs(100);
    println!("{save_count} of 100 runs were killed during a save, and {compaction_count} during a compaction");
    assert!(save_count >= 10 && compaction_count >= 5);
}

#[test]
fn stop_signals_save_and_report_no_failure() {
    let (directory, run) = (create_directory(), format!("{LONG_RUN} --workers 2"));
    let expected = directory.expect_train_report(&run);
    for (name, cache, signal) in [
        ("local", "", Signal::INT),
        ("local", "--cache-rows 100", Signal::TERM),
        ("local", "", Signal::HUP),
        ("shm", "", Signal::TERM),
        ("shm", "", Signal::HUP),
        ("tcp", "--cache-rows 100", Signal::INT),
    ] {
        let run = format!("{run} --transport {name} {cache} --checkpoint {name}");
        let _ = fs::remove_dir_all(directory.0.path().join(name));
        // `env` resets SIGHUP, which the tests inherit as ignored under `nohup`.
        let script = format!("exec env --default-signal=HUP \"$0\" train {run} --checkpoint-every 50");
        let mut child = ChildGuard::spawn(build_shell_command(&directory, &["sh"], &script));
        assert!(child.wait_until(|| get_save_status(&directory, name).0 > 0));
        // Systemd and Slurm signal every process of a job.
        if name == "shm" {
            assert!(child.send_signal(Some(("server", 0)), signal));
        }
        assert!(child.send_signal(None, signal));
        let (has_succeeded, _, stderr) = child.wait_for_output();
        let saved = &directory.inspect_checkpoint(name)["train"];
        let position = format!("step {} of epoch {}", saved["step"], saved["epochs"].as_u64().unwrap() + 1);
        assert_eq!(
            stderr,
            format!("error: stopped, and saved {position} in {name}; the same command resumes\n"),
            "{run}"
        );
        assert!(!has_succeeded && directory.run_command(&format!("predict --checkpoint {name} clicks.csv")).is_ok());

        let command = directory.build_command(&format!("train {run} --json"));
        let (_, report, stderr) = ChildGuard::spawn(command).wait_for_output();
        assert_eq!(stderr, format!("Resuming from {name} at {position}\n"));
        assert_same_result(&report.parse().unwrap(), &expected, &run);
    }
}

#[test]
fn sighup_is_ignored_under_nohup() {
    let directory = create_directory();
    let script = format!("exec nohup \"$0\" train {LONG_RUN} --checkpoint saved --checkpoint-every 100");
    let mut child = ChildGuard::spawn(build_shell_command(&directory, &["sh"], &script));
    assert!(child.wait_until(|| get_save_status(&directory, "saved").0 > 0) && child.send_signal(None, Signal::HUP));
    assert!(child.wait_for_output().0);
    assert_eq!(directory.inspect_checkpoint("saved")["train"]["finished"], true);
}

#[test]
fn launcher_restarts_a_killed_job_from_its_checkpoint() {
    let directory = create_directory();
    let mut launch = directory.build_command("launch --workers 2 --servers 2 --max-restarts 1 --");
    launch.arg(env!("CARGO_BIN_EXE_embersync"));
    launch.args(format!("train {LONG_RUN} --checkpoint saved --checkpoint-every 100 --json").split(' '));
    let mut child = ChildGuard::spawn(launch);
    assert!(child.wait_until(|| get_save_status(&directory, "saved").0 > 1));
    assert!(child.send_signal(Some(("server", 1)), Signal::KILL));
    let (has_succeeded, report, stderr) = child.wait_for_output();
    assert!(has_succeeded && stderr.contains("restart 1 of 1") && stderr.contains("Resuming from saved"), "{stderr}");
    let expected = directory.expect_train_report(&format!("{LONG_RUN} --workers 2"));
    assert_same_result(&report.parse().unwrap(), &expected, "a restart");
}

#[test]
fn workers_with_different_files_or_options_are_rejected() {
    let directory =
        TestDirectory::new().with_file("part0", "1,a\n0,b\n".repeat(99)).with_file("part1", "1,c\n0,d\n".repeat(99));
    for (arguments, expected) in [("part$EMBERSYNC_RANK", "rows"), ("part0 --seed $EMBERSYNC_RANK", "options")] {
        let mut launch = directory.build_command("launch --workers 2 -- sh -c");
        launch.args([&format!("\"$0\" train {arguments} --epochs 1"), env!("CARGO_BIN_EXE_embersync")]);
        let (has_succeeded, _, stderr) = ChildGuard::spawn(launch).wait_for_output();
        assert!(!has_succeeded && stderr.contains(&format!("worker 1 has different {expected}")), "{stderr}");
    }
}

#[test]
fn failed_save_warns_and_is_retried() {
    let directory = create_directory();
    let expected = directory.expect_train_report(&format!("{LONG_RUN} --workers 2"));
    let link_disk = |target: &str| {
        symlink(target, directory.0.path().join("new_link")).unwrap();
        fs::rename(directory.0.path().join("new_link"), directory.0.path().join("disk")).unwrap();
    };
    // The first case restores the disk during training, and the second while the final save is retried.
    for (name, expected_warning) in [("periodic", "training continues"), ("final", "training has finished")] {
        link_disk(".");
        let run = format!("train {LONG_RUN} --workers 2 --checkpoint disk/{name} --checkpoint-every 100 --json");
        let mut child = ChildGuard::spawn(directory.build_command(&run));
        assert!(child.wait_until(|| get_save_status(&directory, name).0 > 0));
        link_disk("clicks.csv");
        let mut lines = BufReader::new(child.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("warning: checkpoint not saved") && line.contains(expected_warning)));
        link_disk(".");
        let (has_succeeded, report, stderr) = child.wait_for_output();
        assert!(has_succeeded, "{stderr}");
        assert_same_result(&report.parse().unwrap(), &expected, name);
        assert_eq!(directory.inspect_checkpoint(name)["digest"], expected["digest"]);
    }
}

/// Runs `script` with `shell`, and returns its stdout and stderr. In the script, `train` starts a run whose checkpoints
/// grow during its first epoch.
fn run_train_script(directory: &TestDirectory, shell: &[&str], script: &str) -> (String, String) {
    let function = format!("train() {{ \"$0\" train {LONG_RUN} --checkpoint disk/run --checkpoint-every 20 --json; }}");
    let command = build_shell_command(directory, shell, &format!("{function}; {script}"));
    let (_, stdout, stderr) = ChildGuard::spawn(command).wait_for_output();
    (stdout, stderr)
}

#[test]
fn persistent_write_errors_keep_the_previous_checkpoint() {
    let directory = create_directory();
    let script = "(trap '' XFSZ; ulimit -f 100; train); ls -d disk/run/*.partial; train";
    let (stdout, stderr) = run_train_script(&directory, &["sh"], script);
    assert!(stderr.contains("error: cannot save the trained model: cannot write"), "{stderr}");
    assert!(stderr.contains("Resuming from disk/run at step"), "{stderr}");
    assert_same_result(&stdout.parse().unwrap(), &directory.expect_train_report(LONG_RUN), "a failed write");
}

const PRIVATE_MOUNT_SHELL: [&str; 4] = ["unshare", "--map-root-user", "--mount", "sh"];

#[test]
#[ignore = "needs `unshare` and permission to create namespaces"]
fn full_disk_keeps_the_previous_checkpoint() {
    let script =
        "mkdir disk; mount -t tmpfs -o size=200k none disk && ! train && mount -o remount,size=9m disk && train";
    let directory = create_directory();
    let (stdout, stderr) = run_train_script(&directory, &PRIVATE_MOUNT_SHELL, script);
    assert!(stderr.contains("No space left") && stderr.contains("Resuming from disk/run at step"), "{stderr}");
    assert_same_result(&stdout.parse().unwrap(), &directory.expect_train_report(LONG_RUN), "a full disk");
}

#[test]
#[ignore = "needs `unshare` and permission to create namespaces"]
fn disk_space_for_three_checkpoints_is_enough() {
    let script = format!(
        "\"$0\" train {LONG_RUN} --checkpoint full > /dev/null && size=$(du -sk full | cut -f1) && mkdir disk && \
         mount -t tmpfs -o size=$((size * 3))k none disk && train && ls disk/run"
    );
    let (stdout, stderr) = run_train_script(&create_directory(), &PRIVATE_MOUNT_SHELL, &script);
    assert_eq!((stdout.matches("\nembersync-").count(), &*stderr), (2, ""));
}

#[test]
fn allocation_failure_is_an_ordinary_error() {
    let directory = create_directory();
    // Each batch needs 39 MB for its factors. The limits make the run fail at different allocations, or succeed.
    let run = "ratings.csv --model mf --dim 4096 --batch 1200 --epochs 1 --checkpoint saved";
    let mut out_of_memory_count = 0;
    for limit_kib in [50_000, 60_000, 70_000, 90_000] {
        let script = format!("ulimit -v {limit_kib}; exec \"$0\" train {run}");
        let output = build_shell_command(&directory, &["sh"], &script).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let is_ordinary_error = output.status.code() == Some(1) && stderr.contains("error: ");
        assert!(is_ordinary_error || output.status.success(), "{limit_kib} KiB: {stderr}");
        out_of_memory_count += usize::from(stderr.contains("out of memory"));
    }
    assert!(out_of_memory_count > 0);
}
