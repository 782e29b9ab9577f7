//! How the ranks on one host find each other from their launcher's environment variables.

use std::fs;
use std::net::TcpListener;

use embersync_process_tests::Training;

use crate::launchers::collect_digests;
use crate::process::{MEMBER_PATH, Process, SECRET, TestEnvironment};

const TORCHRUN: &str =
    "TORCHELASTIC_RUN_ID=a MASTER_ADDR=127.0.0.1 MASTER_PORT=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 RANK=@";
const SLURM_PTY_STEP: &str =
    "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=4000";

/// Starts two ranks of `member work 3`. `prefix` has variables and wrapper commands, in which `@` is the rank.
fn start_ranks(environment: &TestEnvironment, prefix: &str) -> [Process; 2] {
    ["0", "1"].map(|rank| environment.spawn(&format!("{} member work 3", prefix.replace('@', rank))))
}

#[track_caller]
fn assert_ranks_form_one_job(environment: &TestEnvironment, prefix: &str) {
    let mut ranks = start_ranks(environment, prefix);
    // A rank that trains alone prints rank 0.
    assert!(ranks[1].expect_success().contains("worker 1 has digest"), "{prefix}: {}", ranks[1].read_output());
    assert_eq!(collect_digests(&mut ranks), Training::compute_expected_digests(&[3, 3]).unwrap(), "{prefix}");
}

#[test]
fn srun_inside_salloc_forms_one_job() {
    // Like a task of srun, the process then has no controlling terminal.
    assert_ranks_form_one_job(&TestEnvironment::new(), &format!("{SLURM_PTY_STEP} SLURM_PROCID=@ setsid --wait"));
}

#[test]
fn rank_and_world_size_form_one_job() {
    assert_ranks_form_one_job(&TestEnvironment::new(), "RANK=@ WORLD_SIZE=2 MASTER_ADDR=127.0.0.1");
}

#[test]
fn deepspeed_variables_form_one_job() {
    let variables = "RANK=@ LOCAL_RANK=@ WORLD_SIZE=2 LOCAL_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500";
    assert_ranks_form_one_job(&TestEnvironment::new(), variables);
}

#[test]
fn lightning_variables_form_one_job() {
    let variables = "LOCAL_RANK=@ NODE_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=40001";
    assert_ranks_form_one_job(&TestEnvironment::new(), variables);
}

#[test]
fn several_ranks_that_cannot_form_a_job_are_an_error() {
    let environment = TestEnvironment::new();
    for (variables, expected) in [
        ("WORLD_SIZE=2", "RANK is not set"),
        ("LOCAL_RANK=1", "WORLD_SIZE is not set"),
        ("RANK=1 MASTER_ADDR=127.0.0.1", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=4 NODE_RANK=1 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1", "LOCAL_WORLD_SIZE is not set"),
        ("MPI_LOCALNRANKS=2 PMI_ID=0", "PMI_SIZE is not set"),
        ("PMI_SIZE=2 PMI_RANK=0 MPI_LOCALNRANKS=1", "EMBERSYNC_SCHEDULER=HOST:PORT"),
    ] {
        environment.spawn(&format!("{variables} member work 1")).expect_failure(expected);
    }
}

#[test]
fn a_command_in_the_shell_of_srun_pty_is_a_job_of_one_process() {
    let environment = TestEnvironment::new();
    // `script` provides the terminal, and `set -m` the job control of an interactive shell.
    let task = format!("set -m; export SLURM_TASK_PID=$$; {MEMBER_PATH} work 3; exit $?");
    fs::write(environment.directory.path().join("task"), task).unwrap();
    fs::write(environment.directory.path().join("terminal"), "script -qec 'sh task' /dev/null </dev/null").unwrap();
    let output = environment.spawn(&format!("{SLURM_PTY_STEP} SLURM_PROCID=0 sh terminal")).expect_success();
    let expected = Training::compute_expected_digests(&[3]).unwrap()[0];
    assert!(output.contains(&format!("worker 0 has digest {expected}")), "{output}");
}

#[test]
fn ranks_join_a_running_scheduler_at_the_given_address() {
    let environment = TestEnvironment::new();
    let mut scheduler = environment.spawn("member scheduler --workers 2 --servers 1");
    let address = scheduler.wait_for_line("scheduler at ");
    let mut server = environment.spawn(&format!("member serve --scheduler {address}"));
    assert_ranks_form_one_job(&environment, &format!("{TORCHRUN} EMBERSYNC_SCHEDULER={address}"));
    server.expect_success();
    scheduler.expect_success();
}

#[test]
fn rank_0_runs_the_scheduler_at_a_given_address_that_is_free() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert_ranks_form_one_job(&TestEnvironment::new(), &format!("{TORCHRUN} EMBERSYNC_SCHEDULER={address}"));
}

#[test]
fn a_given_address_of_another_service_is_reported() {
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let environment = TestEnvironment::new()
        .with_variable("EMBERSYNC_SECRET", SECRET)
        .with_variable("EMBERSYNC_SCHEDULER", service.local_addr().unwrap());
    environment
        .spawn(&format!("{} member work 3", TORCHRUN.replace('@', "0")))
        .expect_failure("cannot start the scheduler");
}

/// Emulates `flock` on NFS: an exclusive lock needs a writable descriptor, and a shared lock a readable one.
const NFS_FLOCK_SOURCE: &str = "
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int descriptor, int operation) {
    int access_mode = fcntl(descriptor, F_GETFL) & O_ACCMODE;
    if ((operation & LOCK_EX && access_mode == O_RDONLY) || (operation & LOCK_SH && access_mode == O_WRONLY)) {
        errno = EBADF;
        return -1;
    }
    return syscall(SYS_flock, descriptor, operation);
}
";

#[test]
fn rendezvous_works_with_the_lock_modes_of_nfs() {
    let environment = TestEnvironment::new();
    fs::write(environment.directory.path().join("nfs.c"), NFS_FLOCK_SOURCE).unwrap();
    environment.spawn("cc -shared -fPIC -o nfs.so nfs.c").expect_success();
    let library = environment.directory.path().join("nfs.so");
    assert_ranks_form_one_job(&environment.with_variable("LD_PRELOAD", library.display()), TORCHRUN);
}

#[test]
fn a_separate_tmpdir_for_each_rank_is_reported() {
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_WAIT_TIMEOUT", 1);
    for mut rank in
        start_ranks(&environment, &format!("{TORCHRUN} TMPDIR={}/@", environment.directory.path().display()))
    {
        rank.expect_failure("the same TMPDIR");
    }
}
