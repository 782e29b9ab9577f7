//! Platform-specific code: socket addresses, peer credentials and anonymous shared memory.

#[cfg(target_os = "linux")]
pub(crate) use linux::*;
#[cfg(not(target_os = "linux"))]
pub(crate) use posix::*;

/// The user id and process id of a Unix socket's peer.
pub(crate) struct PeerCredentials {
    pub(crate) uid: u32,
    pub(crate) pid: Option<u32>,
}

fn check_size(memory: &std::os::fd::OwnedFd, len: usize) -> std::io::Result<()> {
    match u64::try_from(rustix::fs::fstat(memory)?.st_size) {
        Ok(size) if size >= len as u64 => Ok(()),
        size => Err(std::io::Error::other(format!("the segment has {} bytes, expected {len}", size.unwrap_or(0)))),
    }
}

/// Neither the socket nor the memory is in a file system, so both are freed when their last descriptor is closed.
#[cfg(target_os = "linux")]
mod linux {
    use std::io;
    use std::os::fd::OwnedFd;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

    use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

    pub(crate) const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
    pub(crate) const RECEIVE_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

    pub(crate) fn listen(name: &str) -> io::Result<UnixListener> {
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
    }

    pub(crate) fn remove_socket_file(_: &str) {}

    /// Unlike `UnixStream::connect`, it does not block while the listener's backlog is full.
    pub(crate) fn connect(name: &str) -> io::Result<UnixStream> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket.into())
    }

    pub(crate) fn get_peer_credentials(socket: &UnixStream) -> io::Result<super::PeerCredentials> {
        let mut credentials = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let mut len = size_of::<libc::ucred>() as libc::socklen_t;
        let (socket, value) = (std::os::fd::AsRawFd::as_raw_fd(socket), (&raw mut credentials).cast());
        // SAFETY: `value` is valid for writes of `len` bytes. rustix's wrapper assumes a non-zero process id, which
        // a peer in another PID namespace does not have.
        match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut len) } {
            0 => Ok(super::PeerCredentials {
                uid: credentials.uid,
                pid: u32::try_from(credentials.pid).ok().filter(|id| *id > 0),
            }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Allocates all `len` bytes and seals the size, so that no access can raise `SIGBUS`.
    pub(crate) fn allocate_memory(len: usize) -> io::Result<OwnedFd> {
        let memory = rustix::fs::memfd_create("embersync", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(&memory, FallocateFlags::empty(), 0, len as u64))?;
        rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(memory)
    }

    pub(crate) fn check_memory(memory: &OwnedFd, len: usize) -> io::Result<()> {
        match rustix::fs::fcntl_get_seals(memory)?.contains(SealFlags::SHRINK) {
            true => super::check_size(memory, len),
            false => Err(io::Error::other("the segment's size is not sealed")),
        }
    }
}

/// The socket is a file in the user's temporary directory. The memory object is unlinked right after its creation.
#[cfg(not(target_os = "linux"))]
mod posix {
    use std::io;
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::os::unix::net::{UnixListener, UnixStream};

    use rustix::net::{RecvFlags, SendFlags};
    use rustix::shm::{self, Mode, OFlags};

    pub(crate) const SEND_FLAGS: SendFlags = SendFlags::empty();
    pub(crate) const RECEIVE_FLAGS: RecvFlags = RecvFlags::empty();

    pub(crate) fn listen(name: &str) -> io::Result<UnixListener> {
        if connect(name).is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused) {
            remove_socket_file(name);
        }
        UnixListener::bind(std::env::temp_dir().join(name))
    }

    pub(crate) fn remove_socket_file(name: &str) {
        let _ = std::fs::remove_file(std::env::temp_dir().join(name));
    }

    pub(crate) fn connect(name: &str) -> io::Result<UnixStream> {
        let socket = UnixStream::connect(std::env::temp_dir().join(name))?;
        socket.set_nonblocking(true).map(|()| socket)
    }

    pub(crate) fn get_peer_credentials(socket: &UnixStream) -> io::Result<super::PeerCredentials> {
        let (mut uid, mut gid) = (0, 0);
        // SAFETY: both pointers refer to live integers of the expected types.
        match unsafe { libc::getpeereid(socket.as_raw_fd(), &raw mut uid, &raw mut gid) } {
            0 => Ok(super::PeerCredentials { uid, pid: None }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(crate) fn allocate_memory(len: usize) -> io::Result<OwnedFd> {
        let suffix = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
        let name = format!("/embersync-{suffix:016x}");
        let memory = shm::open(&name, OFlags::CREATE | OFlags::EXCL | OFlags::RDWR, Mode::RUSR | Mode::WUSR)?;
        shm::unlink(&name)?;
        rustix::fs::ftruncate(&memory, len as u64)?;
        Ok(memory)
    }

    pub(crate) fn check_memory(memory: &OwnedFd, len: usize) -> io::Result<()> {
        super::check_size(memory, len)
    }
}
