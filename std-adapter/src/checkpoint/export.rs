//! Exports: the ids and weights of all tables in one safetensors file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use bytemuck::cast_slice;
use embersync_core::Name;
use embersync_core::checkpoint::{TableHeader, VERSION, check_version};
use embersync_core::table::Timeline;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use super::directory::is_reserved;
use super::export_options::ExportOptions;
use super::files::{make_corrupt_error, map_io_error, sync_directory};
use super::manifest::VersionField;
use super::parts::Part;
use super::progress::Progress;
use super::saved::{RowSource, SavedTable};
use super::settings::Settings;
use super::tensors::{TensorWriter, read_header};
use crate::{Result, TableSpec, ensure, error};

const METADATA_KEY: &str = "embersync";
const IDS_SUFFIX: &str = ".ids";
const WEIGHTS_SUFFIX: &str = ".weights";

/// The JSON value of `METADATA_KEY`.
#[derive(Serialize, Deserialize)]
struct ExportMetadata {
    version: u32,
    tables: BTreeMap<String, Settings>,
}

/// Writes `tables` to a temporary file, and renames that to `path`.
pub(super) fn write_export(tables: &[SavedTable<'_>], path: &Path, options: &ExportOptions) -> Result<()> {
    ensure!(!options.metadata.contains_key(METADATA_KEY), Invalid, "the metadata key {METADATA_KEY} is reserved");
    let map_error = map_io_error("write", path);
    let is_file = fs::metadata(path).ok().is_none_or(|metadata| metadata.is_file());
    let absolute_path = std::path::absolute(path).map_err(map_error)?;
    let Some((directory, file_name)) = absolute_path.parent().zip(absolute_path.file_name()).filter(|_| is_file) else {
        return Err(error!(Invalid, "{} is not a regular file", path.display()));
    };
    // The last component is not resolved, so the rename replaces a symbolic link and leaves its target unchanged.
    let path = &directory.canonicalize().map_err(map_error)?.join(file_name);
    ensure!(!is_reserved(path), Invalid, "{} is reserved for checkpoint files: use another path", path.display());
    let is_unrelated = fs::metadata(path).is_ok_and(|metadata| metadata.len() > 0) && !is_export(path);
    ensure!(
        !is_unrelated,
        Invalid,
        "{} exists and is not an embersync export: remove it, or use another path",
        path.display()
    );
    let partial_path = path.with_added_extension(format!("{}.partial", std::process::id()));
    let result =
        write_tables(tables, &partial_path, options).and_then(|()| fs::rename(&partial_path, path).map_err(map_error));
    if result.is_err() {
        let _ = fs::remove_file(&partial_path);
    }
    result.and_then(|()| path.parent().map_or(Ok(()), sync_directory))
}

/// Whether `path` has an export's metadata, and no tensors besides those that the metadata describes.
fn is_export(path: &Path) -> bool {
    let Ok((header, _)) = read_header(path) else { return false };
    let Ok(Some(settings)) = parse_settings(&header, path) else { return false };
    let tensor_names = header.offset_keys();
    tensor_names.iter().all(|name| strip_tensor_suffix(name).is_some_and(|table| settings.contains_key(table)))
}

/// Returns the name of the table that the tensor `name` belongs to.
fn strip_tensor_suffix(name: &str) -> Option<&str> {
    name.strip_suffix(IDS_SUFFIX).or(name.strip_suffix(WEIGHTS_SUFFIX))
}

fn write_tables(tables: &[SavedTable<'_>], path: &Path, options: &ExportOptions) -> Result<()> {
    let settings =
        tables.iter().map(|table| (table.name().into(), Settings::new(&table.header.to_weights_only().spec)));
    let json = serde_json::to_string(&ExportMetadata { version: VERSION, tables: settings.collect() });
    let json = json.map_err(|cause| map_io_error("write", path)(cause.into()))?;
    // The 8-byte ids precede all weights, which keeps every tensor aligned.
    let id_tensors =
        tables.iter().map(|table| (format!("{}{IDS_SUFFIX}", table.name()), Dtype::I64, vec![table.len() as usize]));
    let weight_tensors = tables.iter().map(|table| {
        let (dtype, column_count) = options.dtype.get_tensor_layout(table.spec().dim);
        (format!("{}{WEIGHTS_SUFFIX}", table.name()), dtype, vec![table.len() as usize, column_count])
    });
    let metadata = HashMap::from_iter(options.metadata.clone().into_iter().chain([(METADATA_KEY.into(), json)]));
    let mut writer = TensorWriter::create(path.into(), id_tensors.chain(weight_tensors).collect(), Some(metadata))?;
    let (mut progress, mut encoded_rows) = (Progress::new(true), Vec::new());
    for (index, table) in tables.iter().enumerate() {
        progress.start_table("exporting", table.name(), table.len());
        table.read_weights(|ids, weights| {
            progress.add_rows(ids.len());
            writer.append_bytes(index, cast_slice(ids))?;
            encoded_rows.clear();
            for (id, row) in ids.iter().zip(weights.chunks_exact(table.spec().dim)) {
                let result = options.dtype.encode_row(row, &mut encoded_rows);
                result.map_err(|cause| cause.context(format_args!("table {}, id {id}", table.name())))?;
            }
            writer.append_bytes(tables.len() + index, &encoded_rows)
        })?;
    }
    writer.sync_file()
}

/// Parses the table settings in `header`, which was read from `path`. Returns `None` if it has no `METADATA_KEY`.
fn parse_settings(header: &Metadata, path: &Path) -> Result<Option<BTreeMap<String, Settings>>> {
    let Some(json) = header.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY)) else {
        return Ok(None);
    };
    let map_json_error = |cause| make_corrupt_error(path, cause);
    let VersionField { version } = serde_json::from_str(json).map_err(map_json_error)?;
    check_version(version).map_err(|cause| cause.context(path.display()))?;
    Ok(Some(serde_json::from_str::<ExportMetadata>(json).map_err(map_json_error)?.tables))
}

/// Opens the tables of an export, or of a safetensors file with the same tensors and no metadata.
pub(crate) fn read_export(path: &Path) -> Result<Vec<SavedTable<'static>>> {
    let (header, data_offset) = read_header(path)?;
    let mut settings = parse_settings(&header, path)?.unwrap_or_default();
    let tensor_names = header.offset_keys();
    let table_names = tensor_names.iter().map(|name| strip_tensor_suffix(name).unwrap_or(name));
    let open_table = |name: &str| {
        let (ids_name, weights_name) = (format!("{name}{IDS_SUFFIX}"), format!("{name}{WEIGHTS_SUFFIX}"));
        let make_error = || {
            error!(
                Invalid,
                "table {name} needs tensors {ids_name} (I64, [rows]) and {weights_name} (F32, [rows, width])"
            )
        };
        let (ids, weights) = header.info(&ids_name).zip(header.info(&weights_name)).ok_or_else(make_error)?;
        let (row_count, dim) = match (ids.dtype, &ids.shape[..], weights.dtype, &weights.shape[..]) {
            (Dtype::I64 | Dtype::U64, &[id_count], Dtype::F32, &[rows, dim]) if id_count == rows => (rows as u64, dim),
            (_, _, dtype @ (Dtype::F16 | Dtype::BF16 | Dtype::U8), _) => {
                return Err(error!(
                    Invalid,
                    "table {name} has {dtype:?} weights, and only an export of F32 can be read"
                ));
            }
            _ => return Err(make_error()),
        };
        let spec = settings.remove(name).map(|settings| settings.into_spec(0.0));
        let (has_settings, spec) =
            (spec.is_some(), TableSpec { dim, optimizer: None, ..spec.unwrap_or(TableSpec::hashed(dim)) });
        spec.check()?;
        let table_header = TableHeader {
            name: Name::new(name)?,
            spec,
            layout: spec.layout(),
            timeline: Timeline::default(),
            optimizer_signature: None,
            lifecycle: None,
        };
        let [ids_offset, rows_offset] = [ids, weights].map(|tensor| data_offset + tensor.data_offsets.0 as u64);
        let parts = vec![Part { path: path.into(), row_count, ids_offset, rows_offset, crc32: None }];
        Ok(SavedTable {
            header: table_header,
            learning_rates: Vec::new(),
            row_count,
            source: RowSource::Files(parts),
            has_settings,
        })
    };
    let tables = table_names.collect::<BTreeSet<_>>().into_iter().map(open_table).collect::<Result<_>>();
    tables.map_err(|cause| cause.context(path.display()))
}
