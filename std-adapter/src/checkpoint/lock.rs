//! The lock that grants one job write access to a checkpoint directory.
//!
//! `flock` is unsuitable on Linux: a forked child, such as a data loader, shares it and keeps it after its parent is
//! killed. The lock therefore consists of two `fcntl` locks on single bytes of the lock file, both of
//! which NFS supports.
//!
//! - A POSIX lock on byte 0 excludes all other processes. Children do not inherit it. However, it does not exclude
//!   other jobs in the same process, and the process loses it by closing any descriptor of the file, as a copy of the
//!   directory does. Each save acquires it again.
//! - An open file description lock on the byte whose offset is the process id covers these two cases. Children do
//!   inherit it, so it counts only while the process with that id is running.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::directory::LOCK_FILE;
use super::files::map_io_error;
use crate::deadline::RetryDeadline;
use crate::{ErrorKind, Result, error};

/// How long to wait for the lock of a killed job to be released.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// An open lock file. Dropping it releases the lock.
pub(super) struct DirectoryLock {
    path: PathBuf,
    file: File,
    process_id: u32,
}

impl DirectoryLock {
    /// Opens or creates the lock file of `directory`, without acquiring the lock.
    pub(super) fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(LOCK_FILE);
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        Ok(Self { file: file.map_err(map_io_error("write", &path))?, path, process_id: std::process::id() })
    }

    /// Acquires the lock, or renews it if it is already held.
    pub(super) fn acquire(&self) -> Result<()> {
        let try_lock = || {
            let is_locked =
                platform::try_lock(&self.file, self.process_id).map_err(map_io_error("lock", &self.path))?;
            Ok(is_locked.then_some(()))
        };
        let directory = self.path.parent().unwrap_or(&self.path).display();
        RetryDeadline::with_timeout(LOCK_TIMEOUT).retry_until_some(&directory, try_lock).map_err(|cause| {
            match cause.kind() {
                ErrorKind::TimedOut => error!(Io, "another job is writing checkpoints to {directory}"),
                _ => cause,
            }
        })
    }

    /// Whether the open file is still the directory's lock file. The directory may have been removed or replaced.
    pub(super) fn is_current(&self) -> bool {
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;

            let get_identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
            let identity = self.file.metadata().map(get_identity).ok();
            identity.is_some() && identity == fs::metadata(&self.path).map(get_identity).ok()
        }
        #[cfg(not(unix))]
        fs::metadata(&self.path).is_ok()
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child has the file open. Such a child must not unlock it.
        if self.process_id == std::process::id() {
            let _: io::Result<()> = platform::unlock(&self.file, self.process_id);
        }
    }
}

#[cfg(target_os = "linux")]
mod platform {
    use std::ffi::c_int;
    use std::fs::{self, File};
    use std::io::{self, ErrorKind};
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    use libc::{F_OFD_GETLK, F_OFD_SETLK, F_SETLK, F_UNLCK, F_WRLCK, off_t};

    /// The offsets of all possible process ids.
    const PROCESS_ID_BYTES: Range<off_t> = 1..i32::MAX as off_t;

    /// Returns false if another job holds the lock.
    pub(super) fn try_lock(file: &File, process_id: u32) -> io::Result<bool> {
        let try_lock_byte = |command, offset| match call_fcntl(file, command, F_WRLCK, offset..offset + 1) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            result => result.map(|_| true),
        };
        Ok(!has_running_holder(file, PROCESS_ID_BYTES)?
            && try_lock_byte(F_SETLK, 0)?
            && try_lock_byte(F_OFD_SETLK, process_id as off_t)?)
    }

    pub(super) fn unlock(file: &File, process_id: u32) -> io::Result<()> {
        call_fcntl(file, F_OFD_SETLK, F_UNLCK, process_id as off_t..process_id as off_t + 1).map(drop)
    }

    /// Whether another descriptor has locked an offset in `range` that is the id of a running process.
    fn has_running_holder(file: &File, range: Range<off_t>) -> io::Result<bool> {
        if range.is_empty() {
            return Ok(false);
        }
        let conflict = call_fcntl(file, F_OFD_GETLK, F_WRLCK, range.clone())?;
        if c_int::from(conflict.l_type) == F_UNLCK {
            return Ok(false);
        }
        let offset = conflict.l_start;
        // Unlike the other entries of a process, this link is missing for a zombie.
        let has_exited =
            fs::read_link(format!("/proc/{offset}/exe")).is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
        if !has_exited || conflict.l_len != 1 || !range.contains(&offset) {
            return Ok(true);
        }
        Ok(has_running_holder(file, range.start..offset)? || has_running_holder(file, offset + 1..range.end)?)
    }

    /// Runs the lock `command` on the bytes in `range`, and returns the structure as the kernel left it.
    fn call_fcntl(file: &File, command: c_int, lock_type: c_int, range: Range<off_t>) -> io::Result<libc::flock> {
        // SAFETY: `flock` contains only integers, for which zero is valid.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_whence) = (lock_type as _, libc::SEEK_SET as _);
        (lock.l_start, lock.l_len) = (range.start, range.end - range.start);
        // SAFETY: the descriptor is open, and every command used here takes a pointer to one `flock`.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::fs::{File, TryLockError};
    use std::io;

    /// Returns false if another job holds the lock.
    pub(super) fn try_lock(file: &File, _process_id: u32) -> io::Result<bool> {
        // On Windows, a handle's lock conflicts with its own earlier one.
        #[cfg(windows)]
        let _ = file.unlock();
        match file.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    pub(super) fn unlock(file: &File, _process_id: u32) -> io::Result<()> {
        file.unlock()
    }
}
