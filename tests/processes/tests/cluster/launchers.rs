//! Ranks that torchrun, Open MPI, MPICH and Slurm start, each of which hosts a shard.

use std::fs;

use embersync_process_tests::Training;
use rustix::process::Signal;

use crate::commands::{parse_digest, prepare_train_command};
use crate::process::{MEMBER_PATH, Process, SECRET, TestEnvironment};

/// Starts ranks in reverse order, with the variables that `srun` sets for the tasks of `step`.
pub(crate) fn spawn_slurm_tasks(
    environment: &TestEnvironment,
    step: u32,
    rank_count: usize,
    command: &str,
) -> Vec<Process> {
    let step = format!("SLURM_JOB_ID=9 SLURM_STEP_ID={step} SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS={rank_count}");
    let mut tasks: Vec<_> =
        (0..rank_count).rev().map(|rank| environment.spawn(&format!("{step} SLURM_PROCID={rank} {command}"))).collect();
    tasks.reverse();
    tasks
}

pub(crate) fn collect_digests(ranks: &mut [Process]) -> Vec<u64> {
    ranks.iter_mut().for_each(|rank| drop(rank.expect_success()));
    ranks
        .iter()
        .enumerate()
        .map(|(rank, process)| process.wait_for_line(&format!("worker {rank} has digest ")).parse().unwrap())
        .collect()
}

#[test]
fn concurrent_jobs_stay_separate_and_rank_0_may_finish_first() {
    let environment = TestEnvironment::new();
    let mut jobs = [
        spawn_slurm_tasks(&environment, 0, 3, "member work 0 7 10"),
        spawn_slurm_tasks(&environment, 1, 3, "member work 10 0 7"),
    ];
    for (job, step_counts) in jobs.iter_mut().zip([[0, 7, 10], [10, 0, 7]]) {
        assert_eq!(collect_digests(job), Training::compute_expected_digests(&step_counts).unwrap());
    }
}

#[test]
fn a_killed_rank_is_reported_and_the_next_attempt_succeeds() {
    let environment = TestEnvironment::new();
    for killed_rank in [1, 0] {
        let mut ranks = spawn_slurm_tasks(&environment, 0, 3, "member work endless");
        ranks[killed_rank].wait_for_line(&format!("worker {killed_rank} is process"));
        ranks.remove(killed_rank).send_signal(Signal::KILL);
        ranks.iter_mut().for_each(|rank| rank.expect_failure(&format!("lost worker {killed_rank} at 127.0.0.1:")));
    }
    assert_eq!(
        collect_digests(&mut spawn_slurm_tasks(&environment, 0, 2, "member work 3")),
        Training::compute_expected_digests(&[3, 3]).unwrap()
    );
}

#[test]
fn a_configured_secret_is_not_written_to_a_file() {
    let environment = TestEnvironment::new();
    let with_secret = |command: &str| format!("EMBERSYNC_SECRET={SECRET} member {command}");
    let ranks = spawn_slurm_tasks(&environment, 0, 2, &with_secret("work endless"));
    ranks[1].wait_for_line("worker 1 is process");
    let directory = environment.directory.path().join(format!("embersync-{}", rustix::process::geteuid().as_raw()));
    let files: String =
        fs::read_dir(directory).unwrap().map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap()).collect();
    assert!(files.contains("127.0.0.1:") && !files.contains(SECRET));
    assert!(environment.spawn(&with_secret("status")).expect_success().contains("worker 1"));
    environment.spawn("member status").expect_failure("was given a secret: set EMBERSYNC_SECRET");
}

#[test]
fn the_wait_of_a_finished_rank_times_out() {
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_WAIT_TIMEOUT", 1.2);
    spawn_slurm_tasks(&environment, 0, 2, "member work 0 2:idle")[0]
        .expect_failure("waiting for worker 1 to finish after worker 0");
}

fn assert_train_runs_under(launcher: &str) {
    let environment = TestEnvironment::new();
    let train = prepare_train_command(&environment);
    let expected = parse_digest(&environment.spawn(&format!("{train} --workers 2")).expect_success());
    let output = environment.spawn(&format!("{launcher} {train}")).expect_success();
    // Launchers print additional lines.
    let reports: Vec<_> = output.lines().filter(|line| line.starts_with('{')).map(parse_digest).collect();
    assert_eq!(reports, [expected], "{output}");
}

#[test]
#[ignore = "needs MPICH's mpirun"]
fn train_runs_under_mpich() {
    assert_train_runs_under("mpirun.mpich -n 2");
}

#[test]
#[ignore = "needs MPICH's mpirun"]
fn concurrent_mpich_jobs_with_wrapper_scripts_stay_separate() {
    let environment = TestEnvironment::new();
    // Without `exec`, each rank has a different parent process.
    fs::write(environment.directory.path().join("script"), format!("{MEMBER_PATH} work $1:gate\nexit $?")).unwrap();
    let mut jobs = [3, 5].map(|steps| (steps, environment.spawn(&format!("mpirun.mpich -n 2 sh script {steps}"))));
    jobs.iter().for_each(|(_, job)| drop(job.wait_for_line("worker 1 runs gate")));
    fs::write(environment.directory.path().join("gate"), "").unwrap();
    for (steps, job) in &mut jobs {
        assert_eq!(job.wait_for_digests(2), Training::compute_expected_digests(&[*steps; 2]).unwrap());
    }
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn train_runs_under_open_mpi() {
    assert_train_runs_under("mpirun.openmpi --allow-run-as-root --oversubscribe -n 2");
}

#[test]
#[ignore = "needs PyTorch's torchrun"]
fn train_runs_under_torchrun() {
    assert_train_runs_under("torchrun --nproc-per-node 2 --no-python");
}
