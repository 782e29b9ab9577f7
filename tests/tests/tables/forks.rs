//! A job's tables in a forked child.

use embersync::{ErrorKind, Job, Result, TableSpec};

unsafe extern "C" {
    fn fork() -> i32;
    fn waitpid(pid: i32, status: *mut i32, options: i32) -> i32;
    fn _exit(status: i32) -> !;
}

#[test]
fn a_forked_child_gets_an_error_and_the_parent_keeps_its_rows() -> Result<()> {
    const DIM: usize = 1024;
    let job = Job::local()?;
    // The rows fill blocks that are large enough to be excluded from the fork.
    let table = job.table("t", TableSpec::ranged(4096, DIM))?;
    table.assign(&[4095], &[1.0; DIM])?;
    let (mut row, mut status) = ([0.0; DIM], -1);
    // SAFETY: the child takes no lock that another thread can hold, apart from the fork-safe allocator's, and exits
    // without returning to the test harness.
    unsafe {
        let pid = fork();
        if pid == 0 {
            let results = [table.pull(&[4095], &mut row), job.step(), job.finish()];
            let are_rejected =
                results.iter().all(|result| result.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Closed));
            drop((job, table));
            _exit(i32::from(!are_rejected));
        }
        assert_eq!(waitpid(pid, &raw mut status, 0), pid);
    }
    assert_eq!(status, 0);
    table.pull(&[4095], &mut row)?;
    assert_eq!(row, [1.0; DIM]);
    job.finish()
}
