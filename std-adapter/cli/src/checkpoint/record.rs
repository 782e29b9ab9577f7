//! The record that `train` saves as each rank's data. It is part of the checkpoint format: a new field needs a default.

use embersync::{Result, ensure, error};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::Weights;
use crate::state::{Position, Settings};

pub(super) const RECORD_VERSION: u32 = 2;
/// A run with more ratings saves no catalog, so that its memory does not grow with its files.
pub(super) const MAX_CATALOG_RATINGS: u64 = 1 << 25;
/// In rank 0's data of an `mf` run, this byte and the catalog follow the record. Compact JSON does not contain it.
pub(super) const CATALOG_SEPARATOR: u8 = b'\n';

/// Each flag, and the JSON pointer of its value in [`Settings`]. The other settings derive from these and the files.
const FLAG_POINTERS: [(&str, &str); 17] = [
    ("--model", "/model/name"),
    ("--dim", "/model/dim"),
    ("--hidden", "/model/deep/hidden"),
    ("--batch-norm", "/model/deep/batch_norm"),
    ("--optimizer", "/model/optimizer"),
    ("--lr", "/model/lr"),
    ("--min-count", "/model/lifecycle/min_count"),
    ("--ttl-steps", "/model/lifecycle/ttl_steps"),
    ("--max-rows", "/model/lifecycle/max_rows"),
    ("--epochs", "/epochs"),
    ("--batch", "/batch"),
    ("--workers", "/workers"),
    ("--holdout (0 with --test)", "/holdout"),
    ("--seed", "/seed"),
    ("--positive", "/schema/labels/Positive"),
    ("--header", "/schema/names"),
    ("--label", "/schema/label"),
];

/// One worker's training state at the time of a save.
#[derive(Serialize, Deserialize)]
pub(super) struct RunRecord {
    /// The version of this record.
    pub(super) train: u32,
    pub(super) settings: Settings,
    pub(super) files: Vec<Fingerprint>,
    pub(super) position: Position,
    /// The total training time, including that of resumed processes.
    pub(super) seconds: f64,
    /// The weights that `predict` uses.
    pub(super) weights: Weights,
    /// The names of the tables that hold those weights, in the model's order.
    pub(super) tables: Vec<String>,
    /// Whether the run finished with diverged latest weights, so that only the best epoch's are usable.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_diverged: bool,
}

/// Identifies a training file by its hash. `name` is only used in messages, so the file can be renamed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub(super) name: String,
    pub(super) xxh3: String,
}

/// Splits `rank_data` into the record and the catalog, which may be empty.
pub(super) fn split_rank_data(rank_data: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(CATALOG_SEPARATOR, rank_data)
        .map_or((rank_data, &[]), |index| (&rank_data[..index], &rank_data[index + 1..]))
}

impl RunRecord {
    /// Parses `rank_data`. Returns `None` if a program other than `train` saved it.
    pub(super) fn parse(rank_data: &[u8]) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct VersionField {
            train: u32,
        }
        let (json, _) = split_rank_data(rank_data);
        let Ok(VersionField { train: version }) = serde_json::from_slice(json) else { return Ok(None) };
        ensure!(
            version <= RECORD_VERSION,
            Incompatible,
            "the run record has version {version}, and this release reads up to {RECORD_VERSION}"
        );
        serde_json::from_slice(json).map_err(|cause| error!(Corrupt, "cannot parse the run record: {cause}"))
    }

    /// Like [`Self::parse`], but returns `Mismatch` if `rank_data` is missing or holds no record.
    pub(super) fn parse_required(rank_data: Option<&Vec<u8>>) -> Result<Self> {
        let record = rank_data.map_or(Ok(None), |rank_data| Self::parse(rank_data))?;
        record.ok_or_else(|| error!(Mismatch, "its checkpoint was not saved by `embersync train`"))
    }

    /// Formats the saved position for a message.
    pub(super) fn describe_progress(&self) -> String {
        self.position.describe_progress(self.settings.epochs)
    }

    /// Whether a run with `settings` continues from the best epoch, because the later epochs diverged at another
    /// `--lr`.
    pub(super) fn should_rewind(&self, settings: &Settings) -> bool {
        self.has_diverged && self.settings.model.lr != settings.model.lr
    }

    /// Lists the differences that prevent a run with `settings` and `files` from continuing this one.
    pub(super) fn list_differences(&self, settings: &Settings, files: &[Fingerprint]) -> Vec<String> {
        let file_differences = self.list_file_differences(files);
        if !file_differences.is_empty() {
            return file_differences;
        }
        let mut saved = self.settings.clone();
        let started_epochs = self.position.epoch() + u32::from(self.position.step > 0);
        if saved.result_weights() == settings.result_weights()
            && settings.epochs.is_none_or(|epochs| epochs >= started_epochs)
        {
            (saved.epochs, saved.inherits_validation) = (settings.epochs, settings.inherits_validation);
        }
        if self.has_diverged || !self.position.is_finished(settings.epochs) {
            saved.model.lr = settings.model.lr;
        }
        if saved == *settings { Vec::new() } else { list_setting_differences(&saved, settings) }
    }

    fn list_file_differences(&self, files: &[Fingerprint]) -> Vec<String> {
        let join_names = |files: &[Fingerprint]| Vec::from_iter(files.iter().map(|file| &*file.name)).join(", ");
        if self.files.len() != files.len() {
            return vec![format!("it was trained on {}, not {}", join_names(&self.files), join_names(files))];
        }
        let changed_files = self.files.iter().zip(files).filter(|(saved, current)| saved.xxh3 != current.xxh3);
        Vec::from_iter(changed_files.map(|(saved, current)| match saved.name == current.name {
            true => format!("{} has changed", current.name),
            false => format!("it was trained on {}, whose rows are not those of {}", saved.name, current.name),
        }))
    }
}

/// Names the flags in which the unequal settings `saved` and `current` differ.
fn list_setting_differences(saved: &Settings, current: &Settings) -> Vec<String> {
    // The round trip through text prints an `f32` as it was typed.
    let to_json = |settings| serde_json::to_string(settings).and_then(|text| text.parse()).unwrap_or(Value::Null);
    let (documents, mut differences) = ([saved, current].map(to_json), Vec::new());
    for (flag, pointer) in FLAG_POINTERS {
        let [saved_value, value] = documents.each_ref().map(|document| match (flag, document.pointer(pointer)) {
            (_, None | Some(Value::Null | Value::Bool(false))) => "not set".into(),
            ("--header", _) | (_, Some(Value::Bool(true))) => "set".into(),
            ("--label", Some(column)) => (column.as_u64().unwrap_or(0) + 1).to_string(),
            (_, Some(value)) => value.to_string().replace(['"', '[', ']'], ""),
        });
        differences.extend((saved_value != value).then(|| format!("{flag} was {saved_value} and is {value}")));
    }
    // The fitted transform also depends on other flags, such as `--seed`.
    let [saved_columns, columns] =
        [saved, current].map(|settings| Vec::from_iter(settings.schema.fields.iter().map(|field| field.column)));
    if saved.schema.label == current.schema.label && saved_columns != columns {
        differences.push("--ignore, --user or --item selects other columns".into());
    } else if saved.schema.task() != current.schema.task() {
        differences.push("--implicit differs".into());
    } else if differences.iter().all(|text| text.starts_with("--lr")) && saved.schema.fields != current.schema.fields {
        differences.push("--numeric, --categorical or --multi-valued selects other columns".into());
    }
    if differences.is_empty() {
        differences.push("it was saved by a release of embersync with other defaults".into());
    }
    differences
}
