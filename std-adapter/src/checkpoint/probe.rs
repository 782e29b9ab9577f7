//! The proof that another rank shares rank 0's checkpoint directory.
//!
//! Rank 0 creates a subdirectory with a random name, and the other rank creates a file in it, through its own path. If
//! rank 0 then finds that file, each sees what the other writes. No path is sent between them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::directory::{format_checkpoint_path, to_partial_path};
use super::files::{generate_random_u64, map_io_error};
use crate::Result;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub(crate) checkpoint_number: u64,
    token: u64,
}

impl Probe {
    /// Creates a probe in the unpublished checkpoint with `checkpoint_number` in `directory`.
    pub(super) fn create(directory: &Path, checkpoint_number: u64) -> Result<Self> {
        let probe = Self { checkpoint_number, token: generate_random_u64()? };
        let path = probe.locate_probe(directory);
        fs::create_dir(&path).map_err(map_io_error("create", &path)).map(|()| probe)
    }

    /// Returns the path of the unpublished checkpoint in `directory`.
    pub(crate) fn locate_draft(&self, directory: &Path) -> PathBuf {
        to_partial_path(&format_checkpoint_path(directory, self.checkpoint_number))
    }

    fn locate_probe(&self, directory: &Path) -> PathBuf {
        self.locate_draft(directory).join(format!("probe-{:016x}", self.token))
    }

    /// Creates the file of `rank`, and returns whether that succeeded. It changes nothing unless the probe exists in
    /// `directory`.
    pub(crate) fn answer(&self, directory: &Path, rank: usize) -> bool {
        File::create_new(self.locate_probe(directory).join(rank.to_string())).is_ok()
    }

    /// Whether the file of `rank` exists.
    pub(super) fn has_answer(&self, directory: &Path, rank: usize) -> bool {
        self.locate_probe(directory).join(rank.to_string()).exists()
    }

    pub(super) fn remove(&self, directory: &Path) -> Result<()> {
        let path = self.locate_probe(directory);
        fs::remove_dir_all(&path).map_err(map_io_error("remove", &path))
    }
}
