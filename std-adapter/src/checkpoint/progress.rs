//! The progress bar of a long save, load or export.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// An operation that ends sooner shows no bar.
const DISPLAY_DELAY: Duration = Duration::from_secs(1);

/// Shows the current table's rows on standard error if that is a terminal, and clears the line when dropped.
pub(crate) struct Progress {
    /// The time at which the bar appears, or `None` if it never does.
    display_time: Option<Instant>,
    bar: Option<ProgressBar>,
    /// The action and the table's name.
    label: String,
    completed_rows: u64,
    total_rows: u64,
}

impl Progress {
    pub(crate) fn new(is_enabled: bool) -> Self {
        let display_time = (is_enabled && io::stderr().is_terminal()).then(|| Instant::now() + DISPLAY_DELAY);
        Self { display_time, bar: None, label: String::new(), completed_rows: 0, total_rows: 0 }
    }

    /// Restarts the bar for an `action`, such as "saving", on `total_rows` rows of the table `table_name`.
    pub(crate) fn start_table(&mut self, action: &str, table_name: &str, total_rows: u64) {
        // A name from a file may contain terminal control sequences.
        self.label = format!("{action} {}", table_name.escape_debug());
        (self.completed_rows, self.total_rows) = (0, total_rows);
    }

    /// Records that `row_count` more rows are complete.
    pub(crate) fn add_rows(&mut self, row_count: usize) {
        self.completed_rows += row_count as u64;
        if self.display_time.is_none_or(|display_time| Instant::now() < display_time) {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            // The bar replaces that of a training loop, which redraws itself afterwards.
            let _ = io::stderr().write_all(b"\r");
            let style = ProgressStyle::with_template("{prefix} {bar:24} {percent:>3}% of {human_len} rows");
            let bar = ProgressBar::new(self.total_rows).with_style(style.expect("the template should be valid"));
            bar.with_prefix(self.label.clone()).with_finish(ProgressFinish::AndClear)
        });
        bar.update(|state| {
            state.set_len(self.total_rows);
            state.set_pos(self.completed_rows);
        });
        bar.set_prefix(self.label.clone());
    }
}
