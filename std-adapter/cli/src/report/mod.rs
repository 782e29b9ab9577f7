//! The progress bar and the final report of `train`.

mod progress;
mod summary;
mod text;

use std::io::{self, Write};

use embersync::{Result, error};
pub(crate) use progress::Progress;
pub(crate) use summary::{CacheReport, Report, RunInputs, TestResult};

impl Report {
    /// Writes the report to standard output: as one line of JSON if `as_json` is set, otherwise as text.
    pub(crate) fn write_to_stdout(&self, as_json: bool) -> Result<()> {
        let mut stdout = io::stdout().lock();
        ignore_broken_pipe(match as_json {
            true => serde_json::to_writer(&mut stdout, self).map_err(io::Error::from).and_then(|()| writeln!(stdout)),
            false => write!(stdout, "{self}"),
        })
    }
}

/// Converts the `result` of writing a report. `BrokenPipe` counts as success, because readers like `head` exit early.
pub(crate) fn ignore_broken_pipe(result: io::Result<()>) -> Result<()> {
    match result {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(error!(Io, "cannot write the report: {cause}")),
        _ => Ok(()),
    }
}
