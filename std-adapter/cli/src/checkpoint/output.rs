//! Output that the commands share. A failed write to standard error is ignored, because the terminal may have closed.

use std::borrow::Cow;
use std::fmt::Arguments;
use std::io::{self, Write};

pub(super) fn print_status(message: Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{message}");
}

pub(super) fn print_note(message: Arguments<'_>) {
    print_status(format_args!("note: {message}"));
}

pub(super) fn print_warning(message: Arguments<'_>) {
    print_status(format_args!("warning: {message}"));
}

/// Prefixes `cell` with an apostrophe if a spreadsheet would evaluate it as a formula. Numbers, user names and ids that
/// merely begin with `+`, `-` or `@` are unchanged, so that the output can be joined on them.
pub(super) fn escape_formula(cell: &[u8]) -> Cow<'_, [u8]> {
    let is_formula = match cell {
        [b'=', _, ..] => true,
        [b'+' | b'-' | b'@', rest @ ..] => rest.iter().any(|byte| b"(|!".contains(byte)),
        _ => false,
    };
    if is_formula { [b"'", cell].concat().into() } else { cell.into() }
}
