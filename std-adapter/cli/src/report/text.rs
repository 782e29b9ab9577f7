//! Formats the report as human-readable text.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;
use indicatif::{DecimalBytes, HumanCount};

use super::summary::{Report, TestMetrics, TestReport};
use crate::data::LabelCount;
use crate::metrics::MeanLoss;
use crate::model::Objective;
use crate::ranking::RankingMetrics;

/// The number of columns of each kind that are named.
const MAX_LISTED_COLUMNS: usize = 12;
const CURVE_WIDTH: usize = 48;
const CURVE_HEIGHT: usize = 4;
/// Block characters, indexed by their height in eighths of a line.
const BLOCK_CHARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (row_count, training_rows) = (HumanCount(self.rows), HumanCount(self.training_rows));
        writeln!(f, "Data      {}: {row_count} rows, {training_rows} for training", self.file_names)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "          {note}"))?;
        write_labels(f, &self.labels)?;
        self.write_columns(f)?;

        let factors = self.dim.map_or_default(|dim| format!(" with {dim} factors"));
        let (model, optimizer) = (format_flag_value(self.model), format_flag_value(self.optimizer));
        writeln!(f, "Model     {model}{factors}, {optimizer}, learning rate {}, batch size {}", self.lr, self.batch)?;
        let (plural, throughput) = (if self.epochs == 1 { "" } else { "s" }, HumanCount(self.rows_per_s));
        writeln!(f, "Training  {} epoch{plural} in {:.2} s, {throughput} rows/s", self.epochs, self.seconds)?;
        self.write_loss_curve(f)?;
        if let Some(cache) = self.cache {
            let (capacity, hit_percent, bytes) =
                (HumanCount(cache.rows.into()), 100.0 * cache.hit_rate, DecimalBytes(cache.bytes_moved));
            writeln!(f, "Cache     {capacity} rows per table and worker, {hit_percent:.1}% hits, {bytes} transferred")?;
        }
        if let Some(best_epoch) = self.best_epoch {
            let (name, value) = match (self.objective, self.validation_loss[best_epoch - 1]) {
                (Objective::Ranking, loss) => ("NDCG@10", 1.0 - loss),
                (objective, loss) => (objective.loss_name(), loss),
            };
            let row_count = HumanCount(self.validation_rows);
            writeln!(f, "Best      epoch {best_epoch}, with {name} {value:.4} on {row_count} validation rows")?;
        }
        self.test.iter().try_for_each(|test| test.fmt(f))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning   {warning}"))?;
        writeln!(f, "Digest    {}", self.digest)
    }
}

impl Report {
    /// Lists the columns by kind, in order of first occurrence.
    fn write_columns(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut kinds = Vec::new();
        for column in &self.columns {
            if !kinds.contains(&column.kind) {
                kinds.push(column.kind);
            }
        }
        for (index, kind) in kinds.into_iter().enumerate() {
            let mut columns = self.columns.iter().filter(|column| column.kind == kind);
            let list = Vec::from_iter(columns.by_ref().take(MAX_LISTED_COLUMNS).map(|column| column.describe()));
            let suffix = match columns.count() {
                0 => String::new(),
                omitted_count => format!(" and {omitted_count} more"),
            };
            writeln!(f, "{:10}{kind}: {}{suffix}", if index == 0 { "Columns" } else { "" }, list.join(", "))?;
        }
        if self.objective == Objective::Ranking {
            writeln!(f, "          no rating: each row is implicit feedback")?;
        }
        Ok(())
    }

    /// Draws the training loss of the whole run as a bar chart.
    fn write_loss_curve(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let merge_points = |points: &[MeanLoss]| {
            let mut loss = MeanLoss::default();
            points.iter().for_each(|&point| loss += point);
            (loss.rows > 0).then(|| self.objective.to_reported_loss(loss.mean()))
        };
        let points_per_bar = self.loss_curve.len().div_ceil(CURVE_WIDTH).max(1);
        let losses: Vec<f64> = self.loss_curve.chunks(points_per_bar).filter_map(merge_points).collect();
        let (Some(min_loss), Some(max_loss)) =
            (losses.iter().copied().reduce(f64::min), losses.iter().copied().reduce(f64::max))
        else {
            return Ok(());
        };
        let compute_height =
            |loss: f64| 1 + ((loss - min_loss) / (max_loss - min_loss) * (8 * CURVE_HEIGHT - 1) as f64) as usize;
        for line in (0..CURVE_HEIGHT).rev() {
            let axis_label = match line {
                0 => format!("{min_loss:.4}"),
                _ if line + 1 == CURVE_HEIGHT => format!("{max_loss:.4}"),
                _ => String::new(),
            };
            let bars: String =
                losses.iter().map(|&loss| BLOCK_CHARS[compute_height(loss).saturating_sub(8 * line).min(8)]).collect();
            writeln!(f, "{axis_label:>16} │{}", bars.trim_end())?;
        }
        writeln!(f, "{:16} └ training {}", "", self.objective.loss_name())
    }
}

impl Display for TestReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Test      ")?;
        match self.metrics {
            TestMetrics::Classification { auc: Some(auc), log_loss } => {
                write!(f, "AUC {auc:.4}, log loss {log_loss:.4}")?
            }
            TestMetrics::Classification { auc: None, log_loss } => {
                write!(f, "no AUC for one class, log loss {log_loss:.4}")?
            }
            TestMetrics::Rating { rmse } => write!(f, "RMSE {rmse:.4}")?,
            TestMetrics::Ranking { users, model, .. } => {
                write!(f, "{} for {} users", format_ranking_metrics(model), HumanCount(users as u64))?
            }
        }
        match &self.file_name {
            Some(file_name) => writeln!(f, " on the {} rows of {file_name}", HumanCount(self.rows))?,
            None => writeln!(f, " on {} held-out rows", HumanCount(self.rows))?,
        }
        if let TestMetrics::Ranking { popularity, .. } = self.metrics {
            writeln!(f, "          {} for the most popular items", format_ranking_metrics(popularity))?;
        }
        write_labels(f, &self.labels)
    }
}

fn format_ranking_metrics(metrics: RankingMetrics) -> String {
    format!("recall@10 {:.4}, NDCG@10 {:.4}", metrics.recall_at_10, metrics.ndcg_at_10)
}

fn write_labels(f: &mut Formatter<'_>, labels: &[LabelCount]) -> fmt::Result {
    if labels.is_empty() { Ok(()) } else { writeln!(f, "          labels {}", LabelCount::format_list(labels)) }
}

/// Returns `value` as it is written on the command line.
fn format_flag_value(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or_default(|value| value.get_name().to_owned())
}
