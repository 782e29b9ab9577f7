//! Rank 0's side of a load.

use embersync_core::Name;
use embersync_core::checkpoint::{TableHeader, TableTransfer};
use embersync_core::worker::TableId;

use super::exclusive::ExclusiveAccess;
use crate::checkpoint::parts::PageCachePolicy;
use crate::checkpoint::progress::Progress;
use crate::checkpoint::saved::SavedTable;
use crate::{Result, TableSpec, error};

/// Which data of a saved table is loaded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadScope {
    /// Weights, optimizer state, step count and learning rate.
    FullState,
    Weights,
}

/// A saved table, the job's table that receives it or `None` if that must be created, and what is loaded.
pub(super) type TableLoad<'a> = (&'a SavedTable<'a>, Option<TableId>, LoadScope);

/// The name of a loaded table, and its learning rate if that was loaded.
pub(super) type LoadedTable = (Name, Option<f32>);

struct LoadPlan<'a> {
    source: &'a SavedTable<'a>,
    target: Option<TableId>,
    scope: LoadScope,
    /// The settings and timeline that the target receives.
    header: TableHeader,
}

impl ExclusiveAccess<'_> {
    /// Loads each of `sources` into the table with the same name.
    pub(super) fn load_by_name<'a>(
        &mut self,
        sources: impl IntoIterator<Item = &'a SavedTable<'a>>,
        scope: LoadScope,
    ) -> Result<Vec<LoadedTable>> {
        let mut tables = self.open_all_tables()?;
        let loads =
            Vec::from_iter(sources.into_iter().map(|source| (source, tables.remove(&source.header.name), scope)));
        if let (LoadScope::FullState, Some(name)) = (scope, tables.keys().next()) {
            return Err(error!(
                Mismatch,
                "the job has a table {name} that is not in the checkpoint; `load_weights` accepts missing tables"
            ));
        }
        self.load_tables(&loads)
    }

    /// Pairs those of `sources` that the job has with its tables. A ranged table that has grown gets only weights.
    pub(super) fn match_tables<'a>(&mut self, sources: &'a [SavedTable<'a>]) -> Result<Vec<TableLoad<'a>>> {
        let (tables, mut loads) = (self.open_all_tables()?, Vec::new());
        for (source, &target) in sources.iter().filter_map(|source| Some((source, tables.get(&source.header.name)?))) {
            let row_counts = source.header.spec.keys.rows().zip(self.worker.spec(target)?.keys.rows());
            let has_grown = row_counts.is_some_and(|(saved_rows, rows)| saved_rows < rows);
            loads.push((source, Some(target), if has_grown { LoadScope::Weights } else { LoadScope::FullState }));
        }
        Ok(loads)
    }

    /// Replaces each target in `loads` with its source. After an error, no table has changed or the job has failed.
    pub(super) fn load_tables(&mut self, loads: &[TableLoad<'_>]) -> Result<Vec<LoadedTable>> {
        let plans = loads.iter().map(|&load| self.plan_load(load)).collect::<Result<Vec<_>>>()?;
        // If all targets are empty, rows are loaded while the files are verified, and the targets are cleared if a file
        // is corrupt. Resuming a job therefore reads each file only once.
        let mut can_roll_back = true;
        for plan in &plans {
            can_roll_back &= self.is_target_empty(plan)?;
        }
        let mut progress = Progress::new(true);
        if !can_roll_back {
            for LoadPlan { source, header, .. } in &plans {
                let spec = TableSpec { keys: header.spec.keys, ..source.header.spec };
                progress.start_table("verifying", source.name(), source.len());
                source.verify_rows(&TableHeader { spec, ..source.header.clone() }, &mut |row_count| {
                    progress.add_rows(row_count);
                    self.keep_alive()
                })?;
            }
        }
        let tables = plans.iter().map(|plan| self.prepare_target(plan)).collect::<Result<Vec<_>>>()?;
        let load_rows = |(plan, &table)| self.load_rows(plan, table, &mut progress);
        if let Err(cause) = plans.iter().zip(&tables).try_for_each(load_rows) {
            if !can_roll_back {
                return Err(self.worker.fail(cause, self.driver));
            }
            return tables.into_iter().try_for_each(|table| self.create_transfer(table).clear()).and(Err(cause));
        }
        let apply_settings = |(LoadPlan { header, .. }, table): (&LoadPlan<'_>, TableId)| {
            self.create_transfer(table).finish_load(header)?;
            Ok((Name::new(self.worker.name(table)?)?, header.spec.optimizer.map(|_| header.spec.lr)))
        };
        plans.iter().zip(tables).map(apply_settings).collect()
    }

    fn plan_load<'a>(&self, (source, target, scope): TableLoad<'a>) -> Result<LoadPlan<'a>> {
        let mut header =
            if scope == LoadScope::Weights { source.header.to_weights_only() } else { source.header.clone() };
        if let Some(target) = target {
            let target_spec = self.worker.spec(target)?;
            if !source.has_settings {
                let spec = header.spec.init(target_spec.init).seed(target_spec.seed);
                header.spec = TableSpec { keys: target_spec.keys, ..spec };
            }
            if scope == LoadScope::Weights {
                header.check_weights_target(target_spec)?;
                header.spec.keys = target_spec.keys;
            }
            header.check_target(target_spec)?;
        }
        Ok(LoadPlan { source, target, scope, header })
    }

    /// Whether clearing the target after the load would restore its current state.
    fn is_target_empty(&mut self, plan: &LoadPlan<'_>) -> Result<bool> {
        let Some(table) = plan.target else { return Ok(false) };
        let gains_optimizer = self.worker.spec(table)?.optimizer.is_none() && plan.header.spec.optimizer.is_some();
        let stats = self.driver.run(self.worker.get_stats(table))?;
        Ok(!gains_optimizer && stats.rows == 0 && stats.step == 0)
    }

    fn prepare_target(&mut self, LoadPlan { target, header, .. }: &LoadPlan<'_>) -> Result<TableId> {
        let table = target.map_or_else(|| self.driver.run(self.worker.declare(&header.name, &header.spec)), Ok)?;
        self.create_transfer(table).prepare_load(header).map(|()| table)
    }

    fn load_rows(&mut self, plan: &LoadPlan<'_>, table: TableId, progress: &mut Progress) -> Result<()> {
        let LoadPlan { source, scope, ref header, .. } = *plan;
        let learning_rates = if scope == LoadScope::Weights { &[][..] } else { &source.learning_rates };
        self.create_transfer(table).write_learning_rates(header, 0, learning_rates)?;
        self.driver.run(self.worker.hint_row_count(table, source.len()))?;
        progress.start_table("loading", source.name(), source.len());
        let mut assign_rows = |ids: &[u64], rows: &[f32]| {
            progress.add_rows(ids.len());
            self.create_transfer(table).write_rows(header, ids, rows)?;
            self.keep_alive()
        };
        match scope {
            LoadScope::FullState => {
                source.read_records(PageCachePolicy::Evict, &mut |ids, rows| assign_rows(ids, rows))?;
                source.read_counts(&mut |counts| {
                    self.create_transfer(table).write_counts(counts).and_then(|()| self.keep_alive())
                })
            }
            LoadScope::Weights => source.read_weights(assign_rows),
        }
    }
}
