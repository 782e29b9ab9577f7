//! `embersync inspect`.

use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use embersync::checkpoint::SavedTable;
use embersync::{Checkpoint, Result, error};
use indicatif::HumanCount;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::record::RunRecord;
use crate::data::Schema;
use crate::model::{ModelName, Objective};

/// Hashes the `digests` of several tables, in order, into one.
pub(crate) fn combine_digests(digests: impl IntoIterator<Item = Result<u64>>) -> Result<u64> {
    let bytes = digests.into_iter().map(|digest| digest.map(u64::to_le_bytes)).collect::<Result<Vec<_>>>()?;
    Ok(xxh3_64(bytes.as_flattened()))
}

#[derive(clap::Args)]
pub(crate) struct Inspect {
    /// A checkpoint directory, or one checkpoint inside it
    #[arg(value_name = "DIR")]
    checkpoint: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The output of `inspect`. Its serialized fields are the object that `--json` prints.
#[derive(Serialize)]
struct InspectReport {
    path: String,
    version: u32,
    run_id: String,
    /// The paths of the directory's other checkpoints, newest first.
    other_checkpoints: Vec<String>,
    workers: usize,
    tables: Vec<TableReport>,
    train: Option<TrainingReport>,
    digest: String,
}

#[derive(Serialize)]
struct TableReport {
    name: String,
    dim: usize,
    /// The size of the key space, if the table is ranged.
    ids: Option<u64>,
    optimizer: Option<&'static str>,
    rows: u64,
    steps: u64,
    digest: String,
    #[serde(skip)]
    digest_value: u64,
}

#[derive(Serialize)]
struct TrainingReport {
    model: ModelName,
    epochs: usize,
    step: u64,
    best_epoch: Option<usize>,
    finished: bool,
    /// The names of the tables that `predict` uses.
    tables: Vec<String>,
    /// `offset + scale · score` is the rating, or the log-odds of the positive class.
    offset: f32,
    scale: f32,
    value_scale: f32,
    /// The bounds of a predicted rating.
    range: Option<[f32; 2]>,
    schema: Schema,
    #[serde(skip)]
    progress: String,
}

impl Inspect {
    pub(crate) fn run(&self) -> Result<()> {
        let report = InspectReport::new(&self.checkpoint)?;
        let text = if self.json { serde_json::to_string(&report) } else { Ok(report.to_string()) };
        let result = text.map_err(io::Error::from).and_then(|text| writeln!(io::stdout(), "{text}"));
        crate::report::ignore_broken_pipe(result)
    }
}

impl InspectReport {
    /// Reads and verifies every file of the checkpoint in `directory`.
    fn new(directory: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(directory)?;
        let (path, rank_data) = (checkpoint.path().display().to_string(), checkpoint.ranks()?);
        let tables = checkpoint.tables().iter().map(TableReport::new).collect::<Result<Vec<_>>>()?;
        let record = rank_data.first().map_or(Ok(None), |bytes| RunRecord::parse(bytes));
        let record = record.map_err(|cause| cause.context(&path))?;
        let get_digest = |name: &String| {
            let digest = tables.iter().find(|table| table.name == *name).map(|table| table.digest_value);
            digest.ok_or_else(|| error!(Corrupt, "{path} lacks its model's table {name}"))
        };
        let digest = match &record {
            Some(record) => combine_digests(record.tables.iter().map(get_digest)),
            None => combine_digests(tables.iter().map(|table| Ok(table.digest_value))),
        }?;
        let other_paths = Checkpoint::list(directory)?.into_iter().filter(|other| other != checkpoint.path());
        Ok(Self {
            path,
            version: checkpoint.version(),
            run_id: checkpoint.run_id().into(),
            other_checkpoints: other_paths.map(|other| other.display().to_string()).collect(),
            workers: rank_data.len(),
            tables,
            train: record.map(TrainingReport::new),
            digest: format!("{digest:016x}"),
        })
    }
}

impl TrainingReport {
    fn new(record: RunRecord) -> Self {
        let (offset, scale) = match record.settings.model.objective {
            Objective::Logistic { base_log_odds } => (base_log_odds, 1.0),
            Objective::Squared { mean, spread, .. } => (mean, spread),
            Objective::Ranking => (0.0, 1.0),
        };
        let range = if let Objective::Squared { range, .. } = record.settings.model.objective { range } else { None };
        Self {
            model: record.settings.model.name,
            epochs: record.position.epochs.len(),
            step: record.position.step,
            best_epoch: record.position.best_epoch(),
            finished: record.position.is_finished(record.settings.epochs),
            offset,
            scale,
            value_scale: record.settings.schema.value_scale,
            progress: record.describe_progress(),
            tables: record.tables,
            range,
            schema: record.settings.schema,
        }
    }
}

impl TableReport {
    fn new(table: &SavedTable<'_>) -> Result<Self> {
        let (spec, digest_value) = (table.spec(), table.digest()?);
        Ok(Self {
            name: table.name().into(),
            dim: spec.dim,
            ids: spec.keys.rows(),
            optimizer: spec.optimizer.map(|optimizer| optimizer.name()),
            rows: table.len(),
            steps: table.steps(),
            digest: format!("{digest_value:016x}"),
            digest_value,
        })
    }
}

impl Display for InspectReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Strings from the manifest are escaped, because they may contain terminal control sequences.
        writeln!(f, "Verified  {}, format {}, run {}", self.path, self.version, self.run_id.escape_debug())?;
        self.other_checkpoints.iter().try_for_each(|path| writeln!(f, "Also kept {path}"))?;
        if let Some(train) = &self.train {
            let best_epoch = train.best_epoch.map_or_default(|epoch| format!("; epoch {epoch} is the best"));
            writeln!(f, "Training  at {}{best_epoch}", train.progress)?;
        }
        let names = Vec::from_iter(self.tables.iter().map(|table| table.name.escape_debug().to_string()));
        let width = names.iter().map(|name| name.chars().count()).fold("table".len(), usize::max);
        let mut write_row = |[name, dim, rows, steps, optimizer, digest]: [&str; 6]| {
            writeln!(f, "  {name:width$}  {dim:>7}  {rows:>14}  {steps:>12}  {optimizer:15}  {digest}")
        };
        write_row(["table", "width", "rows", "steps", "optimizer", "digest"])?;
        for (name, table) in names.iter().zip(&self.tables) {
            let [dim, rows, steps] =
                [table.dim as u64, table.rows, table.steps].map(|count| HumanCount(count).to_string());
            write_row([name, &dim, &rows, &steps, table.optimizer.unwrap_or("none"), &table.digest])?;
        }
        write!(f, "Digest    {}", self.digest)
    }
}
