//! The tables that a checkpoint server currently serves.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;

use super::status::{ServerStatus, TableStatus};
use crate::checkpoint::frozen_rows::FrozenRows;
use crate::checkpoint::origin::Origin;
use crate::{Checkpoint, Error, ErrorKind, Result};

/// All tables of one checkpoint.
pub(super) struct ServedSave {
    /// The number of saves that were served before this one.
    pub(super) generation: u64,
    /// Sorted by name.
    pub(super) tables: Vec<ServedTable>,
    origin: Origin,
    has_logged_corruption: AtomicBool,
}

pub(super) struct ServedTable {
    pub(super) rows: FrozenRows,
    /// Set by the first listing, so that a cursor is an index.
    ids: OnceLock<Result<Vec<u64>>>,
}

impl ServedTable {
    pub(super) fn get_ids(&self) -> Result<&[u64]> {
        self.ids.get_or_init(|| self.rows.list_ids()).as_deref().map_err(Clone::clone)
    }
}

impl ServedSave {
    fn open(checkpoint: &Checkpoint, generation: u64) -> Result<Self> {
        let open_table = |table| Ok(ServedTable { rows: FrozenRows::open(checkpoint, table)?, ids: OnceLock::new() });
        let mut tables = checkpoint.tables().iter().map(open_table).collect::<Result<Vec<_>>>()?;
        tables.sort_by(|first, second| str::cmp(&first.rows.header.name, &second.rows.header.name));
        Ok(Self { generation, tables, origin: checkpoint.origin.clone(), has_logged_corruption: false.into() })
    }

    pub(super) fn find_table(&self, name: &str) -> Option<&ServedTable> {
        self.tables.get(self.tables.binary_search_by(|table| str::cmp(&table.rows.header.name, name)).ok()?)
    }

    /// Logs `cause` if it is the first corruption that a reader has encountered in this save.
    pub(super) fn log_corruption(&self, cause: &Error) {
        if cause.kind() == ErrorKind::Corrupt && !self.has_logged_corruption.swap(true, Relaxed) {
            tracing::error!("{cause}");
        }
    }
}

/// The state that all threads of a checkpoint server share.
pub(super) struct ServedState {
    pub(super) current: ArcSwap<ServedSave>,
    pub(super) rows_pulled: AtomicU64,
}

impl ServedState {
    pub(super) fn new(checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { current: ArcSwap::from_pointee(ServedSave::open(checkpoint, 0)?), rows_pulled: AtomicU64::new(0) })
    }

    /// Switches all tables to the newest checkpoint in their directory, if that is another one. Only one thread may
    /// call it.
    pub(super) fn refresh(&self) -> Result<()> {
        let current = self.current.load_full();
        if let Some(checkpoint) = Checkpoint::open_if_newer(&current.origin)? {
            self.current.store(Arc::new(ServedSave::open(&checkpoint, current.generation + 1)?));
            tracing::info!("serving {}", checkpoint.path().display());
        }
        Ok(())
    }

    pub(super) fn read_status(&self) -> ServerStatus {
        let build_table_status =
            |ServedTable { rows: FrozenRows { header, row_count, .. }, .. }: &ServedTable| TableStatus {
                name: header.name.to_string(),
                dim: header.spec.dim as u64,
                rows: *row_count,
                step: header.timeline.step,
                lifecycle: header.lifecycle.map_or_default(|state| state.counters),
            };
        let tables = Vec::from_iter(self.current.load().tables.iter().map(build_table_status));
        let steps = tables.iter().map(|table| table.step).max().unwrap_or(0);
        ServerStatus { steps, rows_pulled: self.rows_pulled.load(Relaxed), tables, ..ServerStatus::default() }
    }
}
