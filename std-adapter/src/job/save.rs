//! The collective protocol of a save. Rank 0 prepares and publishes the checkpoint. In between, each rank that hosts
//! shards and shares rank 0's directory writes their parts, while rank 0 writes those of all other shards.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::thread;

use embersync_core::ErrorTag;
use embersync_core::message::ExclusiveOp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checkpoint_call::{CollectiveCall, make_message_error};
use super::exclusive::ExclusiveAccess;
use super::handle::Job;
use super::save_table::SaveTarget;
use crate::Result;
use crate::checkpoint::base::BaseTable;
use crate::checkpoint::draft::Draft;
use crate::checkpoint::manifest::TableEntry;
use crate::checkpoint::part_writer::sync_files;
use crate::checkpoint::pipeline::IoThread;
use crate::checkpoint::probe::Probe;
use crate::checkpoint::progress::Progress;
use crate::checkpoint::writer::DirectoryWriter;

/// The number of files that may await `fsync` while more is written.
const SYNC_QUEUE_CAPACITY: usize = 2;

/// What rank 0 tells the other ranks before they write.
#[derive(Serialize, Deserialize)]
struct SavePlan {
    /// The rank that writes each shard.
    shard_writers: Vec<usize>,
    /// The tables of the previous checkpoint whose parts are linked into the new one.
    base_tables: BTreeMap<String, BaseTable>,
}

/// One worker's side of a save.
pub(super) struct SaveCall<'a> {
    job: &'a Job,
    call: CollectiveCall<'a>,
    directory: &'a Path,
    rank_data: Vec<Vec<u8>>,
    /// The learning rates to record, by table name.
    table_lrs: BTreeMap<String, f32>,
    /// Set on rank 0 once it has locked the directory.
    writer: Option<Arc<DirectoryWriter>>,
    /// Whether this rank has run out of disk space. That tag is lost when an error is sent to other ranks.
    is_storage_full: bool,
}

impl<'a> SaveCall<'a> {
    /// Starts a save to `directory`. `local_rank_data` is this rank's data, or the reason why it is invalid.
    pub(super) fn new(job: &'a Job, directory: &'a Path, local_rank_data: Result<&[u8]>) -> Result<Self> {
        let mut call = CollectiveCall::new(job)?;
        let (rank_data, table_lrs) = (call.all_gather(local_rank_data)?, call.gather_learning_rates()?);
        Ok(Self { job, call, directory, rank_data, table_lrs, writer: None, is_storage_full: false })
    }

    /// Saves the job. On a full disk, it first prunes what it would prune afterwards, and tries again.
    pub(super) fn run(mut self) -> Result<()> {
        match self.try_save() {
            Err(_) if self.free_disk_space() == Ok(true) => self.try_save(),
            result => result,
        }
    }

    /// Returns whether a rank lacked disk space and an old checkpoint was removed.
    fn free_disk_space(&mut self) -> Result<bool> {
        let is_storage_full = self.all_gather(Ok(self.is_storage_full))?.contains(&true);
        let state = &self.job.checkpoints;
        let has_pruned = self.writer.as_ref().map(|writer| {
            Ok(is_storage_full && writer.prune_run(&state.get_or_create_run_id()?, state.max_checkpoints().get() - 1))
        });
        Ok(self.all_gather(has_pruned.unwrap_or(Ok(false)))?.contains(&true))
    }

    fn try_save(&mut self) -> Result<()> {
        let (job, mut draft) = (self.job, None);
        let probe = (job.rank() == 0).then(|| {
            let writer = self.writer.insert(job.checkpoints.lock_directory(self.directory)?);
            Ok(draft.insert(Draft::create(Arc::clone(writer), &self.rank_data)?).probe)
        });
        let probe: Probe = self.broadcast(probe)?;
        let hosted_shards = job.shared.with_worker(|_, driver| Ok(driver.route.hosted_shards()))?;
        let can_write = job.rank() > 0 && !hosted_shards.is_empty() && probe.answer(self.directory, job.rank());
        let offers = self.all_gather(Ok(can_write.then_some(hosted_shards)))?;
        let plan = draft.as_mut().map(|draft| {
            let shard_writers = draft.assign_shards(&offers, job.servers())?;
            Ok(SavePlan { base_tables: draft.link_base(&shard_writers), shard_writers })
        });
        let plan = self.broadcast(plan)?;

        let draft_path = draft.as_ref().map_or_else(|| probe.locate_draft(self.directory), |draft| draft.path.clone());
        let mark = draft.as_ref().map(|draft| draft.mark);
        let tables = self.write_shards(&plan, (draft_path, probe.checkpoint_number), mark)?;
        let tables_by_rank = self.all_gather(tables)?;
        let result = draft.map(|draft| {
            let run_id = job.checkpoints.get_or_create_run_id()?;
            draft.publish(run_id, tables_by_rank, plan.shard_writers, job.checkpoints.max_checkpoints())
        });
        self.broadcast(result)
    }

    /// Writes the shards that `plan` assigns to this rank into `draft_path`, concurrently with the other ranks. Rank 0
    /// then sets the tables' `mark`. The outer error is a failure of the job.
    fn write_shards(
        &self,
        plan: &SavePlan,
        (draft_path, checkpoint_number): (PathBuf, u64),
        mark: Option<NonZeroU64>,
    ) -> Result<Result<Vec<TableEntry>>> {
        let (rank, shard_ranges) = (self.job.rank(), list_shard_ranges(&plan.shard_writers, self.job.rank()));
        let write_tables = |access: &mut ExclusiveAccess<'_>| {
            if rank > 0 && shard_ranges.is_empty() {
                return Ok(Vec::new());
            }
            let tables = access.open_all_tables()?;
            let (sync_queue, unsynced_files) = sync_channel(SYNC_QUEUE_CAPACITY);
            let (directory, progress) = (&*draft_path, Progress::new(rank == 0));
            let mut target =
                SaveTarget { directory, checkpoint_number, shard_ranges: &shard_ranges, sync_queue, progress };
            thread::scope(|scope| {
                let sync_thread = IoThread::spawn(scope, || sync_files(unsynced_files))?;
                let entries = tables.iter().enumerate().map(|(table_index, (name, &table))| {
                    let lr = self.table_lrs.get(&**name).copied().unwrap_or(0.0);
                    access.write_table(&mut target, (table_index, table), lr, plan.base_tables.get(&**name))
                });
                let entries = entries.collect();
                drop(target);
                sync_thread.join().and(entries)
            })
        };
        // The marks move only after every rank has listed its changes. No worker can step between the two operations,
        // because each holds its state throughout.
        self.job.shared.with_state(|state| {
            state.run_exclusive_op(ExclusiveOp::Save, |worker, driver| {
                let mut access = ExclusiveAccess::new(worker, driver);
                let tables = access.run_operation(ExclusiveOp::Save, write_tables)?;
                access.run_operation(ExclusiveOp::Save, |access| {
                    let tables = tables?;
                    mark.map_or(Ok(()), |mark| access.set_marks(mark)).map(|()| tables)
                })
            })
        })
    }

    /// Returns every rank's `local_value`, or the error of the lowest rank that has one.
    fn all_gather<T: Serialize + DeserializeOwned>(&mut self, local_value: Result<T>) -> Result<Vec<T>> {
        self.is_storage_full |= local_value.as_ref().is_err_and(|cause| cause.has_tag(ErrorTag::StorageFull));
        self.call.all_gather_values(local_value)
    }

    /// Returns `result`, which only rank 0 has, on every rank.
    fn broadcast<T: Serialize + DeserializeOwned>(&mut self, result: Option<Result<T>>) -> Result<T> {
        let mut values = self.all_gather(result.map(|result| result.map(|value| [value])).transpose())?;
        values.swap_remove(0).map(|[value]| value).ok_or_else(make_message_error)
    }
}

impl ExclusiveAccess<'_> {
    fn set_marks(&mut self, mark: NonZeroU64) -> Result<()> {
        let tables = self.open_all_tables()?;
        tables.into_values().try_for_each(|table| self.driver.run(self.worker.set_mark(table, mark)).map(drop))
    }
}

/// Returns the maximal ranges of shards whose entry in `shard_writers` is `rank`.
fn list_shard_ranges(shard_writers: &[usize], rank: usize) -> Vec<Range<usize>> {
    let mut end = 0;
    let select_range = |writers: &[usize]| {
        end += writers.len();
        (writers[0] == rank).then_some(end - writers.len()..end)
    };
    shard_writers.chunk_by(usize::eq).filter_map(select_range).collect()
}
