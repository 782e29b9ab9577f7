//! The state that a job keeps between its saves and loads.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::checkpoint::writer::{DirectoryWriter, prepare_directory};
use crate::group::handle::Group;
use crate::threads::lock_mutex;
use crate::{Result, error};

/// Each lock takes a file descriptor, so the least recently used ones beyond this number are released.
const MAX_LOCKED_DIRECTORIES: usize = 16;
const DEFAULT_MAX_CHECKPOINTS: NonZeroUsize = NonZeroUsize::new(2).unwrap();

#[derive(Default)]
pub(super) struct CheckpointState {
    /// Locked for the duration of a collective call, which serializes the calls of several threads.
    pub(super) group: Mutex<Option<Group>>,
    /// The most recently used first.
    writers: Mutex<VecDeque<Arc<DirectoryWriter>>>,
    /// Set on rank 0 by the first save, and by each full load.
    run_id: Mutex<Option<String>>,
    max_checkpoints: Mutex<Option<NonZeroUsize>>,
}

impl CheckpointState {
    /// Returns the job's run id, which is random unless the job has loaded a checkpoint.
    pub(super) fn get_or_create_run_id(&self) -> Result<String> {
        let run_id = &mut *lock_mutex(&self.run_id);
        if let Some(run_id) = run_id {
            return Ok(run_id.clone());
        }
        let number = getrandom::u64().map_err(|cause| error!(Io, "cannot generate a run id: {cause}"))?;
        Ok(run_id.insert(format!("{number:016x}")).clone())
    }

    pub(super) fn set_run_id(&self, run_id: &str) {
        *lock_mutex(&self.run_id) = Some(run_id.into());
    }

    pub(super) fn max_checkpoints(&self) -> NonZeroUsize {
        lock_mutex(&self.max_checkpoints).unwrap_or(DEFAULT_MAX_CHECKPOINTS)
    }

    pub(super) fn set_max_checkpoints(&self, count: NonZeroUsize) {
        *lock_mutex(&self.max_checkpoints) = Some(count);
    }

    /// Unlocks all of the job's directories.
    pub(super) fn release_locks(&self) {
        lock_mutex(&self.writers).clear();
    }

    /// Creates and locks `directory`, or renews this job's lock on it.
    pub(super) fn lock_directory(&self, directory: &Path) -> Result<Arc<DirectoryWriter>> {
        let (directory, writers) = (prepare_directory(directory)?, &mut *lock_mutex(&self.writers));
        let index = writers.iter().position(|writer| writer.directory == directory);
        let writer = match index.and_then(|index| writers.remove(index)).filter(|writer| writer.is_current()) {
            Some(writer) => writer,
            None => Arc::new(DirectoryWriter::open(directory)?),
        };
        writer.acquire_lock()?;
        writers.push_front(Arc::clone(&writer));
        writers.truncate(MAX_LOCKED_DIRECTORIES);
        Ok(writer)
    }
}
