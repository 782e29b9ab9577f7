//! A non-blocking TCP connection, with or without TLS, as the byte stream of core's `StreamLink`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;

use embersync_core::link::Side;
use embersync_core::{Error, Result, error};
use socket2::{Domain, Socket, Type};

use crate::credentials::Credentials;

/// A shared reference to a socket to poll. The socket stays open while the handle exists.
pub type SocketHandle = Arc<dyn rustix::fd::AsFd + Send + Sync>;

pub(crate) fn make_tls_unavailable_error() -> Error {
    error!(
        Incompatible,
        "the link requires TLS, but one endpoint was built without the feature `tls`: enable it, or use plaintext \
         at both endpoints"
    )
}

/// Creates a non-blocking socket for connecting to `address` or listening on it.
pub(crate) fn create_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    // Loopback is never congested, but a default algorithm such as BBR would pace it with timers. Selecting Reno
    // needs no privilege, and a failure only affects throughput.
    #[cfg(target_os = "linux")]
    if address.ip().is_loopback() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

pub(crate) struct MaybeTlsStream {
    pub(crate) socket: Arc<TcpStream>,
    /// Whether the last write would have blocked or failed.
    pub(crate) is_write_blocked: bool,
    #[cfg(feature = "tls")]
    tls: Option<Box<rustls::Connection>>,
}

impl MaybeTlsStream {
    pub(crate) fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: Arc::new(socket),
            is_write_blocked: false,
            #[cfg(feature = "tls")]
            tls: None,
        })
    }
}

#[cfg(not(feature = "tls"))]
impl MaybeTlsStream {
    pub(crate) fn start_tls(&mut self, _: &Credentials, _: Side) -> Result<()> {
        Err(make_tls_unavailable_error())
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        false
    }

    pub(crate) fn finish_tls_handshake(&mut self) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn has_buffered_input(&self) -> bool {
        false
    }

    pub(crate) fn has_buffered_output(&self) -> bool {
        false
    }

    pub(crate) fn flush_tls_output(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn read_bytes(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        (&*self.socket).read(bytes)
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.socket).write(bytes)
    }
}

#[cfg(feature = "tls")]
impl MaybeTlsStream {
    /// Starts a TLS session as `side`. All later reads and writes use it.
    pub(crate) fn start_tls(&mut self, credentials: &Credentials, side: Side) -> Result<()> {
        self.tls = Some(Box::new(credentials.get_tls_config()?.create_session(side)?));
        Ok(())
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Advances the TLS handshake, if any. Fails with `WouldBlock` until the peer's key is verified.
    pub(crate) fn finish_tls_handshake(&mut self) -> io::Result<()> {
        loop {
            self.flush_tls_output()?;
            let Some(tls) = self.tls.as_mut().filter(|tls| tls.is_handshaking()) else { return Ok(()) };
            read_tls_records(tls, &self.socket)?;
        }
    }

    /// Whether decrypted bytes are buffered, so that a read succeeds even if the socket is not readable.
    pub(crate) fn has_buffered_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.wants_read() && !tls.wants_write())
    }

    /// Whether TLS records are buffered and not yet written to the socket.
    pub(crate) fn has_buffered_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Writes the buffered TLS records to the socket. Fails with `WouldBlock` if some remain.
    pub(crate) fn flush_tls_output(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut &*self.socket)?;
        }
        Ok(())
    }

    fn read_bytes(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return (&*self.socket).read(bytes) };
        loop {
            match tls.reader().read(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => read_tls_records(tls, &self.socket)?,
                result => return result,
            }
        }
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush_tls_output()?;
        let Some(tls) = &mut self.tls else { return (&*self.socket).write(bytes) };
        let len = tls.writer().write(bytes)?;
        // The session has buffered the bytes in any case, and the next call reports an error again.
        let _ = self.flush_tls_output();
        Ok(len)
    }
}

#[cfg(feature = "tls")]
fn read_tls_records(tls: &mut rustls::Connection, mut socket: &TcpStream) -> io::Result<()> {
    if tls.read_tls(&mut socket)? == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    tls.process_new_packets().map(drop).map_err(io::Error::other)
}

impl Drop for MaybeTlsStream {
    /// Other threads may be polling the socket. The shutdown disconnects the peer and wakes those threads.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// `embedded-io` has no `WouldBlock`, so core expects `Interrupted` instead.
fn map_would_block(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::WouldBlock { ErrorKind::Interrupted.into() } else { error }
}

impl embedded_io::ErrorType for MaybeTlsStream {
    type Error = io::Error;
}

impl embedded_io::Read for MaybeTlsStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_bytes(bytes).map_err(map_would_block)
    }
}

impl embedded_io::Write for MaybeTlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let result = self.write_bytes(bytes);
        self.is_write_blocked = result.is_err();
        result.map_err(map_would_block)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.flush_tls_output().map_err(map_would_block)
    }
}

// Always ready: a readiness check would cost one system call, as the non-blocking operation does.
impl embedded_io::ReadReady for MaybeTlsStream {
    fn read_ready(&mut self) -> io::Result<bool> {
        Ok(true)
    }
}

impl embedded_io::WriteReady for MaybeTlsStream {
    fn write_ready(&mut self) -> io::Result<bool> {
        Ok(true)
    }
}
