//! Builds the command line that starts another process of this command.

use std::ffi::OsString;
use std::sync::OnceLock;

use embersync::{Result, error};

/// The command line prefix that replaces `current_exe` inside an interpreter. Like `current_exe`, it is process-wide.
static EMBEDDED_PROGRAM: OnceLock<Vec<OsString>> = OnceLock::new();

/// Sets the command line prefix that starts a copy of this command. Only the first call has an effect.
pub(crate) fn set_program(program: Vec<OsString>) {
    EMBEDDED_PROGRAM.get_or_init(|| program);
}

/// Returns the command line that runs `embersync` with `arguments`.
pub(crate) fn build_command_line(arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>> {
    if let Some(program) = EMBEDDED_PROGRAM.get() {
        return Ok(program.iter().cloned().chain(arguments).collect());
    }
    let program = std::env::current_exe()
        .map_err(|cause| error!(Io, "cannot determine the path of the current executable: {cause}"))?;
    Ok([program.into()].into_iter().chain(arguments).collect())
}
