//! The collectives of a save or a load. Rank 0 loads in an exclusive operation, and broadcasts the result.

use std::collections::BTreeMap;
use std::sync::MutexGuard;

use embersync_core::ErrorRef;
use embersync_core::message::ExclusiveOp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exclusive::ExclusiveAccess;
use super::handle::Job;
use super::load::LoadedTable;
use crate::checkpoint::allocation::concat_bytes;
use crate::group::handle::Group;
use crate::threads::lock_mutex;
use crate::{Error, Result, ensure, error};

const GROUP_NAME: &str = "embersync checkpoints";
/// The last byte of a contribution is this value or an error code.
const STATUS_OK: u8 = u8::MAX;
/// A group's limit for one contribution, less the status byte.
pub(super) const MAX_RANK_DATA_BYTES: usize = (1 << 30) - 1;

/// One checkpoint call, which all workers make together.
pub(super) struct CollectiveCall<'a> {
    job: &'a Job,
    group: MutexGuard<'a, Option<Group>>,
}

impl<'a> CollectiveCall<'a> {
    pub(super) fn new(job: &'a Job) -> Result<Self> {
        ensure!(job.shared.config.rank.is_some(), Denied, "a reader can only pull");
        job.shared.with_worker(|worker, _| worker.failure().cloned().map_or(Ok(()), Err))?;
        Ok(Self { job, group: lock_mutex(&job.checkpoints.group) })
    }

    /// Returns every worker's `local_data` by rank, or the error of the lowest rank that passed one.
    pub(super) fn all_gather(&mut self, local_data: Result<&[u8]>) -> Result<Vec<Vec<u8>>> {
        if self.job.workers() == 1 {
            return Ok(vec![concat_bytes(&[local_data?])?]);
        }
        let result = self.exchange_contributions(local_data);
        // A rank may have lacked the memory to copy the contributions, and all ranks must return the same result.
        let agreement = self.exchange_contributions(result.as_ref().map(|_| &[][..]).map_err(Error::clone));
        result.and_then(|contributions| agreement.map(|_| contributions))
    }

    /// Like [`all_gather`](Self::all_gather), for a `local_value` that is sent as JSON.
    pub(super) fn all_gather_values<T: Serialize + DeserializeOwned>(
        &mut self,
        local_value: Result<T>,
    ) -> Result<Vec<T>> {
        if self.job.workers() == 1 {
            return Ok(vec![local_value?]);
        }
        let message = local_value.and_then(|value| serde_json::to_vec(&value).map_err(|_| make_message_error()));
        let messages = self.all_gather(message.as_deref().map_err(Error::clone))?;
        messages.iter().map(|message| serde_json::from_slice(message).map_err(|_| make_message_error())).collect()
    }

    fn exchange_contributions(&mut self, local_data: Result<&[u8]>) -> Result<Vec<Vec<u8>>> {
        let group = match &mut *self.group {
            Some(group) => group,
            slot => slot.insert(self.job.group(GROUP_NAME)?),
        };
        if let Err(cause) = local_data.and_then(|bytes| group.contribute(&concat_bytes(&[bytes, &[STATUS_OK]])?)) {
            let (code, message) = cause.to_ref().encode(usize::MAX);
            group.contribute(&[message, &[code]].concat())?;
        }
        let decode_contribution = |contribution: &[u8]| match contribution.split_last() {
            Some((&STATUS_OK, bytes)) => concat_bytes(&[bytes]),
            Some((&code, message)) if let Some(error) = ErrorRef::decode(code, message) => Err(error.to_error()),
            _ => Err(make_message_error()),
        };
        let result = group.collect::<u8>()?.map(decode_contribution).collect();
        group.reset().and(result)
    }

    /// Returns rank 0's `result` on every worker.
    pub(super) fn broadcast_result(&mut self, result: Result<Vec<Vec<u8>>>) -> Result<Vec<Vec<u8>>> {
        let count = result.as_ref().map(|items| (items.len() as u64).to_le_bytes()).map_err(Error::clone);
        let count = self.all_gather(count.as_ref().map(|count| &count[..]).map_err(Error::clone))?.swap_remove(0);
        let (count, local_items) = (u64::from_le_bytes(count.try_into().map_err(|_| make_message_error())?), result?);
        let broadcast_item = |index: u64| {
            Ok(self.all_gather(Ok(local_items.get(index as usize).map_or(&[], Vec::as_slice)))?.swap_remove(0))
        };
        (0..count).map(broadcast_item).collect()
    }

    /// Returns each table's learning rate on the lowest rank where it is not 0. Some ranks may not train a table.
    pub(super) fn gather_learning_rates(&mut self) -> Result<BTreeMap<String, f32>> {
        let local_lrs = self.job.tables()?.into_iter().map(|table| Ok((table.name().to_owned(), table.spec()?.lr)));
        let mut table_lrs = BTreeMap::new();
        for rank_lrs in self.all_gather_values(local_lrs.collect::<Result<Vec<_>>>())?.into_iter().rev() {
            table_lrs.extend(rank_lrs.into_iter().filter(|(_, lr)| *lr != 0.0));
        }
        Ok(table_lrs)
    }

    /// Runs `task` on rank 0 within the exclusive `operation`, and broadcasts its result.
    pub(super) fn run_exclusive_op(
        &mut self,
        operation: ExclusiveOp,
        task: impl FnOnce(&mut ExclusiveAccess<'_>) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Vec<Vec<u8>>> {
        let result = self.job.shared.with_state(|state| {
            state.run_exclusive_op(operation, |worker, driver| {
                let is_rank_0 = self.job.rank() == 0;
                ExclusiveAccess::new(worker, driver)
                    .run_operation(operation, |access| if is_rank_0 { task(access) } else { Ok(Vec::new()) })
            })
        })?;
        self.broadcast_result(result)
    }

    /// Runs `task` on rank 0 as a load, and refreshes the loaded tables' settings on every worker. Returns the rank
    /// data that `task` returned.
    pub(super) fn run_load(
        &mut self,
        task: impl FnOnce(&mut ExclusiveAccess<'_>) -> Result<(Vec<LoadedTable>, Vec<Vec<u8>>)>,
    ) -> Result<Vec<Vec<u8>>> {
        let mut items = self.run_exclusive_op(ExclusiveOp::Load, |access| {
            let (tables, mut items) = task(access)?;
            let tables: Vec<_> = tables.iter().map(|(name, lr)| (&**name, lr)).collect();
            items.push(serde_json::to_vec(&tables).map_err(|_| make_message_error())?);
            Ok(items)
        })?;
        let tables: Vec<(String, Option<f32>)> =
            serde_json::from_slice(&items.pop().unwrap_or_default()).map_err(|_| make_message_error())?;
        for (name, lr) in tables {
            let table = self.job.open_table(&name)?;
            lr.map_or(Ok(()), |lr| table.set_lr(lr))?;
        }
        Ok(items)
    }
}

pub(super) fn make_message_error() -> Error {
    error!(Corrupt, "a worker sent a malformed checkpoint message")
}
