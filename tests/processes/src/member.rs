//! The program that multi-process tests start. `member work SCRIPT...` takes its role in a job and, as a worker, runs
//! the script at the index of its rank. With any other arguments it is the `embersync` command.
//!
//! A script is a step count or `endless`, followed by actions that run after the steps, as in `3:gate:barrier`.

use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use embersync::channel::Channel;
use embersync::cluster::Cluster;
use embersync::{Job, Result};
use embersync_process_tests::Training;

/// Longer than the heartbeat timeout of the tests.
const IDLE_DURATION: Duration = Duration::from_millis(2500);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Blocks until the file `gate` exists in the working directory.
fn wait_for_gate_file() {
    while !Path::new("gate").exists() {
        thread::sleep(4 * POLL_INTERVAL);
    }
}

/// Waits, with the job's wait timeout, for a batch that a loader thread offers once the file `gate` exists.
fn wait_for_batch() -> Result<()> {
    let timeout = Cluster::for_new_job()?.timeouts.fail;
    let (loader, trainer) = Channel::open("gated", 1, 1, || ())?;
    thread::spawn(move || {
        wait_for_gate_file();
        loader.run(|loader| loader.reserve(timeout).map(|batch| batch.offer()))
    });
    trainer.begin(timeout).map(drop)
}

fn run_script(job: &Job, scripts: &[String]) -> Result<()> {
    let mut fields = scripts[job.rank() % scripts.len()].split(':');
    let step_count = match fields.next() {
        Some("endless") | None => u64::MAX,
        Some(count) => count.parse().expect("a script starts with a step count"),
    };
    let training = Training::new(job)?;
    println!("worker {} is process {}", job.rank(), std::process::id());
    for step in 0..step_count {
        training.step(step)?;
        if step_count == u64::MAX {
            thread::sleep(POLL_INTERVAL);
        }
    }
    for action in fields {
        println!("worker {} runs {action}", job.rank());
        match action {
            "panic" => panic!("the script requested a panic"),
            "exit" => std::process::exit(0),
            "idle" => thread::sleep(IDLE_DURATION),
            "gate" => wait_for_gate_file(),
            "barrier" => job.barrier()?,
            "channel" => wait_for_batch()?,
            _ => panic!("unknown action {action:?}"),
        }
    }
    println!("worker {} has digest {}", job.rank(), training.table.digest()?);
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().collect();
    if arguments.get(1).is_none_or(|first| first != "work") {
        return embersync_cli::run(std::env::args_os()).into();
    }
    match Job::builder().run_role(|job| run_script(job, &arguments[2..])) {
        Ok(_) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("error: {cause}");
            ExitCode::FAILURE
        }
    }
}
