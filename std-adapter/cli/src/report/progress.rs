//! The progress bar, which is drawn only on a terminal.

use std::cell::Cell;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

use crate::model::Objective;
use crate::state::{Position, Settings};

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

/// Shows the epoch, the throughput and the running loss on standard error, and clears itself when dropped.
pub(crate) struct Progress {
    bar: ProgressBar,
    objective: Objective,
    epochs: Option<u32>,
    worker_count: usize,
    /// The time of the last redraw, and the number of rows that this worker has processed since then.
    last_redraw: Cell<(Instant, usize)>,
}

impl Progress {
    pub(crate) fn new(is_visible: bool, settings: &Settings) -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:24} {percent:>3}% {wide_msg}");
        let bar = if is_visible { ProgressBar::no_length() } else { ProgressBar::hidden() };
        Self {
            bar: bar.with_style(style.expect("the template should be valid")).with_finish(ProgressFinish::AndClear),
            objective: settings.model.objective,
            epochs: settings.epochs,
            worker_count: settings.workers,
            last_redraw: Cell::new((Instant::now(), 0)),
        }
    }

    /// Records a step of `row_count` rows in an epoch of `step_count` steps, and redraws if [`REDRAW_INTERVAL`]
    /// elapsed.
    pub(crate) fn record_step(&self, position: &Position, step_count: u64, row_count: usize) {
        let (redraw_time, previous_row_count) = self.last_redraw.get();
        let (elapsed, row_count) = (redraw_time.elapsed(), previous_row_count + row_count);
        if elapsed < REDRAW_INTERVAL {
            return self.last_redraw.set((redraw_time, row_count));
        }
        self.last_redraw.set((redraw_time + elapsed, 0));
        let throughput = HumanCount(((row_count * self.worker_count) as f64 / elapsed.as_secs_f64()) as u64);
        let loss = self.objective.to_reported_loss(position.training.mean());
        let total_suffix = self.epochs.map_or_default(|epochs| format!("/{epochs}"));
        self.bar.update(|state| {
            state.set_len(step_count);
            state.set_pos(position.step);
        });
        self.bar.set_prefix(format!("epoch {}{total_suffix}", position.epoch() + 1));
        self.bar.set_message(format!("{throughput} rows/s, {} {loss:.4}", self.objective.loss_name()));
    }
}
