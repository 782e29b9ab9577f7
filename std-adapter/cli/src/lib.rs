//! The `embersync` command.
//!
//! Each module imports only from the layers below it:
//!
//! | Layer | Modules |
//! |---|---|
//! | 5 | `train`, `bench` |
//! | 4 | `checkpoint` |
//! | 3 | `report` |
//! | 2 | `metrics`, `ranking`, and above them `state` |
//! | 1 | `model`, `cluster` |
//! | 0 | `data`, `program` |

#[allow(unsafe_code)]
mod allocator;
mod bench;
mod checkpoint;
mod cluster;
mod data;
mod metrics;
mod model;
mod program;
mod ranking;
mod report;
#[allow(unsafe_code)]
mod signals;
mod state;
mod train;

use std::ffi::OsString;
use std::io::{self, Write};

pub use allocator::CommandAllocator;
use clap::{Parser, Subcommand};

use crate::cluster::CommandFailure;

/// A parameter server for models with large embedding tables.
#[derive(Parser)]
#[command(name = "embersync", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model on files, or on a generated click log
    Train(Box<train::Options>),
    /// Print a trained model's prediction for each row of a file
    Predict(checkpoint::Predict),
    /// Print the best items for each user, from a trained mf model
    Recommend(checkpoint::Recommend),
    /// Verify a checkpoint, and list its tables
    Inspect(checkpoint::Inspect),
    /// Write a checkpoint's ids and weights as one safetensors file
    Export(checkpoint::Export),
    /// Measure the step time on this machine
    Bench(bench::Bench),
    /// Start a job on this host: a scheduler, servers, and COMMAND as each worker
    Launch(cluster::Launch),
    /// Run the scheduler, through which the workers and servers of a job discover each other
    Scheduler(cluster::Schedule),
    /// Run a server, which stores one shard of every table of a job, or serves a checkpoint
    Serve(cluster::Serve),
    /// Show a running job: members, tables, rows, memory, step and throughput
    Status(cluster::Status),
    /// Relay the link of a microcontroller on a serial port to a server or worker on a host
    Bridge(cluster::Bridge),
}

impl Command {
    fn run(self, arguments: &[OsString]) -> Result<(), CommandFailure> {
        let result = match self {
            Self::Train(options) => train::run(&options, arguments),
            Self::Predict(predict) => predict.run(),
            Self::Recommend(recommend) => recommend.run(),
            Self::Inspect(inspect) => inspect.run(),
            Self::Export(export) => export.run(),
            Self::Bench(bench) => bench.run(arguments),
            Self::Launch(launch) => return launch.run_with_exit_code(),
            Self::Scheduler(schedule) => schedule.run(),
            Self::Serve(serve) => serve.run(),
            Self::Status(status) => status.run(),
            Self::Bridge(bridge) => bridge.run(),
        };
        Ok(result?)
    }
}

/// Installs a `tracing` subscriber that writes to standard error, unless the process already has one.
pub fn log_to_stderr() {
    let _ = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).without_time().try_init();
}

/// Runs the command with `arguments`, of which the first is the program name, and returns its exit code.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments: Vec<_> = arguments.into_iter().collect();
    allocator::enable_exit_on_failure();
    log_to_stderr();
    cluster::raise_open_file_limit();
    match Arguments::try_parse_from(&arguments) {
        Ok(Arguments { command }) => match command.run(&arguments[1..]) {
            Ok(()) => 0,
            Err(CommandFailure { cause, exit_code }) if cause.has_tag(embersync::ErrorTag::Reported) => exit_code,
            Err(CommandFailure { cause, exit_code }) => {
                let _ = writeln!(io::stderr(), "error: {cause}");
                exit_code
            }
        },
        Err(usage_error) => {
            let _ = usage_error.print();
            usage_error.exit_code() as u8
        }
    }
}

/// Like [`run`], inside an interpreter. Child processes are started with the command line prefix `program`.
pub fn run_embedded(program: Vec<OsString>, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    program::set_program(program);
    run(arguments)
}
