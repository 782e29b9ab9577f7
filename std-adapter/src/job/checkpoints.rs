//! The methods of [`Job`] that save and load tables.

use std::num::NonZeroUsize;
use std::path::Path;

use embersync_core::checkpoint::{TableTransfer, Transfer};

use super::checkpoint_call::{CollectiveCall, MAX_RANK_DATA_BYTES};
use super::exclusive::ExclusiveAccess;
use super::handle::Job;
use super::load::{LoadScope, LoadedTable};
use super::save::SaveCall;
use crate::checkpoint::allocation::allocate_vec;
use crate::checkpoint::export::read_export;
use crate::checkpoint::pipeline::Block;
use crate::checkpoint::reader::Checkpoint;
use crate::checkpoint::saved::SavedTable;
use crate::table::Table;
use crate::{Result, error};

/// These methods are collective, except `snapshot` and `set_max_checkpoints`: every worker calls them, and all get the
/// same result. Rank 0's paths are the ones that count. An error that a file or a setting caused leaves the job unchanged.
impl Job {
    /// Locks `directory` against other jobs' saves until this job finishes. Returns each rank's data from the newest
    /// checkpoint there, if there is one, without loading any table.
    ///
    /// # Errors
    /// `Io` if another job holds the lock, and those of [`Checkpoint::open`].
    pub fn claim(&self, directory: impl AsRef<Path>) -> Result<Option<Vec<Vec<u8>>>> {
        let read_rank_data = || {
            let writer = self.checkpoints.lock_directory(directory.as_ref())?;
            Checkpoint::open_if_present(&writer.directory)?.map_or(Ok(Vec::new()), |checkpoint| checkpoint.ranks())
        };
        let mut call = CollectiveCall::new(self)?;
        let rank_data = call.broadcast_result(if self.rank() == 0 { read_rank_data() } else { Ok(Vec::new()) })?;
        Ok(Some(rank_data).filter(|rank_data| !rank_data.is_empty()))
    }

    /// Saves every table, as of all committed steps, and each rank's `rank_data` as a new checkpoint in `directory`.
    /// The first save [claims](Self::claim) the directory.
    ///
    /// If the job's previous save was to the same directory, it writes only the rows that have changed, and hard-links
    /// the other files. A rank that hosts shards writes them itself if its `directory` proves to be rank 0's.
    ///
    /// It then prunes this run's checkpoints to the [newest two](Self::set_max_checkpoints). A run is this job and
    /// those whose checkpoint it [loaded](Self::load). Other runs' checkpoints are kept and logged.
    ///
    /// # Errors
    /// `Io` if a write fails or another job holds the lock, `NotFinite` if a row is infinite or NaN, and `Full` if
    /// memory runs out or `rank_data` has 1 GiB or more. The newest checkpoint then remains.
    pub fn save(&self, directory: impl AsRef<Path>, rank_data: &[u8]) -> Result<()> {
        let rank_data = match rank_data.len() {
            ..=MAX_RANK_DATA_BYTES => Ok(rank_data),
            len => {
                Err(error!(Full, "rank {} has {len} bytes to save; the limit is {MAX_RANK_DATA_BYTES}", self.rank()))
            }
        };
        SaveCall::new(self, directory.as_ref(), rank_data)?.run()
    }

    /// Sets how many of this run's newest checkpoints a [`save`](Self::save) keeps in its directory; 2 by default. Only
    /// rank 0's value is used.
    ///
    /// # Errors
    /// `Invalid` if `count` is 0.
    pub fn set_max_checkpoints(&self, count: usize) -> Result<()> {
        let count = NonZeroUsize::new(count).ok_or_else(|| error!(Invalid, "max_checkpoints must be >= 1, got 0"))?;
        self.checkpoints.set_max_checkpoints(count);
        Ok(())
    }

    /// Restores the job from the checkpoint that [`Checkpoint::open`] finds at `directory`, on any number of servers.
    /// Returns the data of each rank that saved it. The job inherits the checkpoint's run id.
    ///
    /// Rows, step counts, initial values and learning rates are replaced, and staged gradients are discarded. Missing
    /// tables are created, and a table without an optimizer gets the saved one.
    ///
    /// # Errors
    /// `Mismatch` if a table has another width, key space or optimizer, or was not saved; and those of
    /// [`Checkpoint::open`].
    pub fn load(&self, directory: impl AsRef<Path>) -> Result<Vec<Vec<u8>>> {
        self.resume_with(directory.as_ref(), |access, checkpoint| {
            let tables = access.load_by_name(checkpoint.tables(), LoadScope::FullState)?;
            self.checkpoints.set_run_id(checkpoint.run_id());
            Ok(tables)
        })
    }

    /// Like [`load`](Self::load), for only the tables that both the job and the checkpoint have. A ranged table that
    /// has grown is [warm-started](Self::load_weights) instead.
    ///
    /// The job inherits the run id only if it gets the whole checkpoint, so its saves never prune what it has skipped.
    pub fn load_matching(&self, directory: impl AsRef<Path>) -> Result<Vec<Vec<u8>>> {
        self.resume_with(directory.as_ref(), |access, checkpoint| {
            let loads = access.match_tables(checkpoint.tables())?;
            let tables = access.load_tables(&loads)?;
            if loads.iter().filter(|(.., scope)| *scope == LoadScope::FullState).count() == checkpoint.tables().len() {
                self.checkpoints.set_run_id(checkpoint.run_id());
            }
            Ok(tables)
        })
    }

    /// Runs `load_tables` on the checkpoint at `directory`, discards staged gradients, and returns the ranks' data.
    fn resume_with(
        &self,
        directory: &Path,
        load_tables: impl FnOnce(&mut ExclusiveAccess<'_>, &Checkpoint) -> Result<Vec<LoadedTable>>,
    ) -> Result<Vec<Vec<u8>>> {
        let rank_data = CollectiveCall::new(self)?.run_load(|access| {
            let checkpoint = Checkpoint::open(directory)?;
            let rank_data = checkpoint.ranks()?;
            Ok((load_tables(access, &checkpoint)?, rank_data))
        })?;
        self.shared.with_state(|state| {
            state.discard_staged();
            Ok(rank_data)
        })
    }

    /// Warm-starts each table of the checkpoint at `directory` from its weights, at step 0 and with new state for the
    /// optimizer that the table has in this job. Missing tables are created without an optimizer.
    ///
    /// # Errors
    /// `Mismatch` if a table has another width or a smaller key space, and those of [`Checkpoint::open`].
    pub fn load_weights(&self, directory: impl AsRef<Path>) -> Result<()> {
        self.replace_tables(|access| access.load_by_name(Checkpoint::open(directory)?.tables(), LoadScope::Weights))
    }

    /// Like [`load_weights`](Self::load_weights), for only the tables in `names`.
    pub fn load_weights_of(&self, directory: impl AsRef<Path>, names: &[&str]) -> Result<()> {
        self.replace_tables(|access| {
            let checkpoint = Checkpoint::open(directory)?;
            let sources = names.iter().map(|name| checkpoint.find_table(name)).collect::<Result<Vec<_>>>()?;
            access.load_by_name(sources, LoadScope::Weights)
        })
    }

    /// Like [`load_weights`](Self::load_weights), from a `file` that [`Checkpoint::export`] wrote, or any safetensors
    /// file of `NAME.ids` and `NAME.weights` tensors.
    pub fn import(&self, file: impl AsRef<Path>) -> Result<()> {
        self.replace_tables(|access| access.load_by_name(&read_export(file.as_ref())?, LoadScope::Weights))
    }

    /// Serializes `table` on this worker alone. The result is exact in a synchronous or single-worker job. Otherwise
    /// each row is consistent, but other workers may update the table during the call.
    ///
    /// # Errors
    /// `NotFinite` if a row is infinite or NaN, and `Full` if memory runs out.
    pub fn snapshot(&self, table: &Table) -> Result<Vec<u8>> {
        self.shared.with_flushed_table(table.id, |worker, runner| {
            let row_count = runner.run(worker.get_stats(table.id))?.rows;
            let width = Transfer { worker, runner, table: table.id }.read_header()?.width();
            let (mut block, size) = (Block::new(row_count, width)?, (row_count as usize).saturating_mul(8 + 4 * width));
            let mut bytes = allocate_vec(size.saturating_add(size / 1024 + 4096))
                .map_err(|cause| cause.context(format_args!("snapshot of table {}", table.name())))?;
            Transfer { worker, runner, table: table.id }.save(&mut bytes, &mut block.as_transfer_buffer())?;
            SavedTable::validate_snapshot(&bytes).map(|()| bytes)
        })
    }

    /// Like [`load`](Self::load), for one `table` and rank 0's `snapshot`, which may be of a table with another name.
    /// Staged gradients are kept.
    pub fn restore(&self, table: &Table, snapshot: &[u8]) -> Result<()> {
        self.restore_snapshot(table, snapshot, LoadScope::FullState)
    }

    /// Like [`load_weights`](Self::load_weights), for one `table` and rank 0's `snapshot`.
    pub fn restore_weights(&self, table: &Table, snapshot: &[u8]) -> Result<()> {
        self.restore_snapshot(table, snapshot, LoadScope::Weights)
    }

    fn restore_snapshot(&self, table: &Table, snapshot: &[u8], scope: LoadScope) -> Result<()> {
        self.replace_tables(|access| {
            access.load_tables(&[(&SavedTable::from_snapshot(snapshot)?, Some(table.id), scope)])
        })
    }

    fn replace_tables(&self, task: impl FnOnce(&mut ExclusiveAccess<'_>) -> Result<Vec<LoadedTable>>) -> Result<()> {
        CollectiveCall::new(self)?.run_load(|access| Ok((task(access)?, Vec::new()))).map(drop)
    }
}
