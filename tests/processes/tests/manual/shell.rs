//! The shell examples. Their hosts, ports and devices are replaced by local ones that the test creates.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::thread;

use embersync_process_tests::Training;

use crate::bare::{run_server_firmware, run_worker_firmware};
use crate::process::{MEMBER_PATH, Process, TestEnvironment};

/// A working directory with the programs and files that the examples use.
struct Shell {
    environment: TestEnvironment,
    /// The `export` lines that have been run.
    exports: String,
    port: u16,
    script_count: usize,
}

impl Shell {
    fn new() -> Self {
        let environment = TestEnvironment::new().with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 10);
        symlink(MEMBER_PATH, environment.directory.path().join("embersync")).unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut shell = Self { environment, exports: "export PATH=$PWD:$PATH\n".into(), port, script_count: 0 };
        shell.write_file("my-program", "#!/bin/sh\nexec embersync work 3");

        let generate_rows = |format_row: &dyn Fn(usize) -> String| (0..2000).map(format_row).collect::<String>();
        let clicks = generate_rows(&|row| format!("{},{row},s{},a{}\n", u8::from(row % 7 < 3), row % 7, row % 11));
        shell.write_file("clicks.csv", &format!("click,id,site,ad\n{clicks}"));
        shell.write_file("new.csv", "id,site,ad\n007,s1,a2\n008,s5,a2\n");
        shell.write_file(
            "ratings.csv",
            &generate_rows(&|row| format!("u{},i{},{}\n", row % 43, row % 47, 1 + row % 43 % 5)),
        );
        shell.write_file(
            "criteo.tsv",
            &generate_rows(&|row| format!("{}{}\tc{}\n", row % 2, format!("\t{row}").repeat(13), row % 6)),
        );
        shell.run_script("gzip criteo.tsv");
        shell
    }

    fn write_file(&self, name: &str, text: &str) {
        let path = self.environment.directory.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
    }

    /// Spawns the command `line` as a process that is killed when the test ends.
    fn spawn_command(&mut self, line: &str) -> Process {
        self.script_count += 1;
        let line = line.replace("7700", &self.port.to_string());
        self.write_file(&format!("{}.sh", self.script_count), &format!("{}exec env {line}", self.exports));
        self.environment.spawn(&format!("sh -e {}.sh", self.script_count))
    }

    /// Runs the lines of `script`, which must all succeed, and returns their output.
    fn run_script(&mut self, script: &str) -> String {
        let (mut output, mut background) = (String::new(), Vec::new());
        for line in script.lines().filter_map(|line| line.split('#').next()).map(str::trim) {
            match line.strip_suffix('&') {
                Some(line) => background.push(self.spawn_command(line)),
                None if line.starts_with("export ") => self.exports += &format!("{line}\n"),
                None if line.is_empty() => {}
                None => output += &self.spawn_command(line).expect_success(),
            }
        }
        background.iter_mut().fold(output, |output, process| output + &process.expect_success())
    }

    /// Allows Open MPI to oversubscribe the cores and to run as root.
    fn with_mpi(mut self) -> Self {
        self.run_script("export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1");
        self.run_script(
            "export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
        );
        self
    }
}

/// Applies the replacement `pairs` to `script`. Panics if a pattern does not occur.
fn apply_replacements(script: &str, pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(script.into(), |script: String, (old, new)| {
        assert!(script.contains(old), "no {old:?} in {script}");
        script.replace(old, new)
    })
}

/// Checks that `my-program` ran as one job of `workers` workers.
#[track_caller]
fn assert_trained(output: &str, workers: usize) {
    for (rank, digest) in Training::compute_expected_digests(&vec![3; workers]).unwrap().iter().enumerate() {
        assert!(output.contains(&format!("worker {rank} has digest {digest}")), "{output}");
    }
}

#[test]
fn train_example_reports_metrics() {
    let output = Shell::new().run_script(include_str!(example!("command-1.sh")));
    assert!(output.contains("AUC") && output.contains(r#""rmse":"#), "{output}");
}

#[test]
fn recommendation_example_lists_ten_items_for_each_user() {
    let mut shell = Shell::new();
    let purchases: String = (0..400).map(|row| format!("u{},i{}\n", row % 43, row % 47)).collect();
    shell.write_file("purchases.csv", &format!("user,item\n{purchases}"));
    shell.run_script(include_str!(example!("recommendation-1.sh")));
    let recommendations = shell.run_script("cat recommendations.csv");
    assert_eq!(recommendations.lines().filter(|line| line.starts_with("u7,")).count(), 10, "{recommendations}");
}

#[test]
fn bench_example_reports_median() {
    let output = Shell::new().run_script(include_str!(example!("performance-1.sh")));
    assert!(output.contains("adam on 1 × 100000 rows of width 32") && output.contains("median"), "{output}");
}

#[test]
fn checkpoint_example_predicts_and_exports() {
    let mut shell = Shell::new();
    shell.run_script(include_str!(example!("checkpoints-1.sh")));
    let predictions = shell.run_script("cat predictions.csv");
    let get_probability = |id| predictions.lines().find_map(|line| line.strip_prefix(id)?.parse::<f32>().ok()).unwrap();
    assert!(get_probability("007,") > get_probability("008,"), "{predictions}");
    shell.run_script("test -s model.safetensors");
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn single_host_example_forms_one_job() {
    assert_trained(&Shell::new().with_mpi().run_script(include_str!(example!("clusters-1.sh"))), 4);
}

#[test]
#[ignore = "needs Open MPI's mpirun, PyTorch's torchrun and openssl"]
fn launcher_examples_form_one_job() {
    let mut shell = Shell::new().with_mpi();
    // Slurm needs daemons, so this script emulates `srun`.
    let srun = "export SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=$2";
    shell.write_file("srun", &format!("#!/bin/sh\n{srun}\nseq 0 $(($2 - 1)) | xargs -P 0 -I @ env SLURM_PROCID=@ $3"));
    shell.write_file("train.py", "import os\nos.execv('my-program', ['my-program'])");
    let localhost_replacements = [
        ("--nnodes 4 --nproc-per-node 8", "--nnodes 1 --nproc-per-node 3"),
        ("gpu1,gpu2", "localhost,localhost"),
        ("gpu1:7700", "127.0.0.1:7700"),
        ("gpu1", "127.0.0.1:0"),
    ];
    let output =
        shell.run_script(&apply_replacements(include_str!(example!("clusters-2.sh")), &localhost_replacements));
    [4, 3, 2].into_iter().for_each(|workers| assert_trained(&output, workers));
}

#[test]
fn dedicated_server_example_forms_one_job() {
    let script = apply_replacements(include_str!(example!("clusters-3.sh")), &[("head:", "127.0.0.1:")]);
    let copies = script.lines().zip([1, 2, 8]).map(|(line, count)| (line.replace('#', "& #") + "\n").repeat(count));
    assert_trained(&Shell::new().run_script(&copies.collect::<String>()), 8);
}

#[test]
fn single_server_example_trains() {
    assert_trained(&Shell::new().run_script(include_str!(example!("clusters-4.sh"))), 1);
}

#[test]
fn bridge_example_relays_both_roles() {
    let script = apply_replacements(include_str!(example!("embedding-2.sh")), &[("/dev/ttyACM0", "serial")]);
    let (worker_script, server_script) = script.split_once("\n\n").unwrap();
    let run_example = |script, run_firmware: fn(_)| {
        let mut shell = Shell::new();
        let listener = UnixListener::bind(shell.environment.directory.path().join("serial")).unwrap();
        let firmware_thread = thread::spawn(move || run_firmware(listener.accept().unwrap().0));
        let output = shell.run_script(script);
        firmware_thread.join().unwrap();
        output
    };
    run_example(worker_script, run_worker_firmware);
    assert_trained(&run_example(server_script, run_server_firmware), 1);
}
