//! Rendezvous files, through which the processes of one user on one host find their scheduler and its secret.
//!
//! The writer holds a lock on its file, which the operating system releases when the writer exits. A file without a
//! lock is stale: readers ignore it, and the next writer removes it.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use embersync_core::{Error, Result, error};

use crate::deadline::RetryDeadline;

/// Another process holds the directory lock for a few system calls, unless it is stopped.
const DIRECTORY_LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// The content of a rendezvous file.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct RendezvousRecord {
    pub(super) address: String,
    /// The secret, if it was generated for this job. A configured secret is never written, because it stays valid after
    /// the job and the file of a killed writer remains.
    pub(super) secret: Option<String>,
}

/// A published rendezvous file. Dropping it removes the file.
pub(super) struct RendezvousFile {
    path: PathBuf,
    _lock: File,
}

impl Drop for RendezvousFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// This host's files in a directory that only this user can access.
pub(super) struct RendezvousDirectory {
    path: PathBuf,
    /// The prefix of this host's file names. Hosts that share the directory over NFS cannot use each other's records.
    host_prefix: String,
}

impl RendezvousDirectory {
    /// Opens, or creates, this user's directory in the system's temporary directory.
    pub(super) fn open() -> Result<Self> {
        Self::open_in(&std::env::temp_dir())
    }

    #[cfg(unix)]
    fn open_in(parent: &Path) -> Result<Self> {
        use std::os::unix::fs::{DirBuilderExt, MetadataExt};

        let user_id = rustix::process::geteuid().as_raw();
        let host_hash = crate::launcher::hash_text(&rustix::system::uname().nodename().to_string_lossy());
        let directory =
            Self { path: parent.join(format!("embersync-{user_id}")), host_prefix: format!("{host_hash:016x}-") };
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory.path);
        let metadata = created
            .and_then(|()| fs::symlink_metadata(&directory.path))
            .map_err(|cause| directory.wrap_error(cause))?;
        if metadata.is_dir() && metadata.uid() == user_id && metadata.mode() & 0o077 == 0 {
            return Ok(directory);
        }
        let path = directory.path.display();
        Err(error!(Denied, "{path} must be a directory that only this user can access: remove it, or set TMPDIR"))
    }

    /// On other systems the temporary directory is private to the user and the host.
    #[cfg(not(unix))]
    fn open_in(parent: &Path) -> Result<Self> {
        let directory = Self { path: parent.join("embersync"), host_prefix: String::new() };
        fs::create_dir_all(&directory.path).map_err(|cause| directory.wrap_error(cause))?;
        Ok(directory)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Writes `record` under `key`. Fails if a running job has that key.
    pub(super) fn publish_record(&self, key: u64, record: &RendezvousRecord) -> Result<RendezvousFile> {
        let path = self.build_file_path(key);
        let published = self.with_lock(|| {
            for stale_path in self.list_files()?.iter().filter(|path| matches!(read_record(path), Ok(None))) {
                let _ = fs::remove_file(stale_path);
            }
            let mut file = match create_open_options().create_new(true).open(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
                file => file?,
            };
            write!(file, "{}\n{}", record.address, record.secret.as_deref().unwrap_or_default())?;
            // A shared lock allows reading on every operating system.
            file.lock_shared()?;
            Ok(Some(RendezvousFile { path: path.clone(), _lock: file }))
        })?;
        published
            .ok_or_else(|| error!(Mismatch, "another running job with the same launcher id holds {}", path.display()))
    }

    /// Returns the record under `key`, if its writer is running.
    pub(super) fn find_record(&self, key: u64) -> Result<Option<RendezvousRecord>> {
        self.with_lock(|| read_record(&self.build_file_path(key)))
    }

    /// Returns the records of all running jobs.
    pub(super) fn list_records(&self) -> Result<Vec<RendezvousRecord>> {
        self.with_lock(|| self.list_files()?.iter().filter_map(|path| read_record(path).transpose()).collect())
    }

    fn build_file_path(&self, key: u64) -> PathBuf {
        self.path.join(format!("{}{key:016x}.job", self.host_prefix))
    }

    fn list_files(&self) -> io::Result<Vec<PathBuf>> {
        let mut names =
            fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| {
            name.to_str().is_some_and(|name| name.starts_with(&self.host_prefix) && name.ends_with(".job"))
        });
        Ok(names.iter().map(|name| self.path.join(name)).collect())
    }

    /// Runs `operation` under the directory lock, so that no file is read while it is written or its lock is probed.
    fn with_lock<T>(&self, operation: impl FnOnce() -> io::Result<T>) -> Result<T> {
        let lock_path = self.path.join(format!("{}lock", self.host_prefix));
        let lock = create_open_options().create(true).open(&lock_path).map_err(|cause| self.wrap_error(cause))?;
        let try_lock = || match lock.try_lock() {
            Ok(()) => Ok(Some(())),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(self.wrap_error(cause)),
        };
        RetryDeadline::with_timeout(DIRECTORY_LOCK_TIMEOUT).retry_until_some(lock_path.display(), try_lock)?;
        operation().map_err(|cause| self.wrap_error(cause))
    }

    fn wrap_error(&self, cause: io::Error) -> Error {
        error!(Io, "cannot use the rendezvous directory {} (TMPDIR selects another): {cause}", self.path.display())
    }
}

/// NFS grants a shared lock only on a readable descriptor, and an exclusive lock only on a writable one.
fn create_open_options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Returns the record at `path`, if its writer is running.
fn read_record(path: &Path) -> io::Result<Option<RendezvousRecord>> {
    let mut file = match create_open_options().open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    match file.try_lock() {
        Ok(()) => file.unlock().map(|()| None),
        Err(TryLockError::Error(cause)) => Err(cause),
        Err(TryLockError::WouldBlock) => {
            let mut text = String::new();
            file.read_to_string(&mut text)?;
            Ok(text.split_once('\n').map(|(address, secret)| RendezvousRecord {
                address: address.into(),
                secret: (!secret.is_empty()).then(|| secret.into()),
            }))
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use embersync_core::ErrorKind;

    use super::*;

    fn create_record() -> RendezvousRecord {
        RendezvousRecord { address: "127.0.0.1:2".into(), secret: Some("generated".into()) }
    }

    #[test]
    fn stale_files_are_ignored_and_removed() {
        let parent = tempfile::tempdir().unwrap();
        let directory = RendezvousDirectory::open_in(parent.path()).unwrap();
        for key in [1, 2] {
            fs::write(directory.build_file_path(key), "127.0.0.1:1\nstale").unwrap();
        }
        assert!(directory.find_record(1).unwrap().is_none());

        let file = directory.publish_record(1, &create_record()).unwrap();
        assert!(directory.find_record(1).unwrap() == Some(create_record()));
        assert_eq!(fs::metadata(directory.build_file_path(1)).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(directory.publish_record(1, &create_record()).err().unwrap().kind(), ErrorKind::Mismatch);
        drop(file);
        assert_eq!(directory.list_files().unwrap(), [] as [PathBuf; 0]);
    }

    #[test]
    fn hosts_that_share_the_directory_do_not_share_records() {
        let parent = tempfile::tempdir().unwrap();
        let directory = RendezvousDirectory::open_in(parent.path()).unwrap();
        let other_host = RendezvousDirectory { path: directory.path.clone(), host_prefix: "other-".into() };
        let _other_file = other_host.publish_record(1, &create_record()).unwrap();
        assert!(directory.find_record(1).unwrap().is_none() && directory.list_records().unwrap().is_empty());
        assert!(directory.publish_record(1, &create_record()).is_ok());
    }

    #[test]
    fn a_directory_that_other_users_can_access_is_rejected() {
        let parent = tempfile::tempdir().unwrap();
        let path = RendezvousDirectory::open_in(parent.path()).unwrap().path;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        assert_eq!(RendezvousDirectory::open_in(parent.path()).err().unwrap().kind(), ErrorKind::Denied);
    }
}
