//! Connected pairs of real links, and waits with a timeout.

use std::time::{Duration, Instant};

use embersync::net::{
    Connection, Encryption, Link, Listener, Network, Options, Secret, Transport, TransportKind, Waiter,
};

/// An upper bound on any successful operation, even on a loaded machine.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) const TRANSPORT_KINDS: [TransportKind; 3] = [TransportKind::Shm, TransportKind::Tcp, TransportKind::Tls];

pub(crate) fn make_options(kind: TransportKind) -> Options {
    let transport = if kind == TransportKind::Shm { Transport::Shm } else { Transport::Tcp };
    let encryption = if kind == TransportKind::Tls { Encryption::Always } else { Encryption::OffLoopback };
    Options { transport, encryption, ..Options::default() }
}

pub(crate) fn make_secret() -> Secret {
    Secret::new("5f0c9a7e31d84b26c3e1f7a09d5b8246").unwrap()
}

pub(crate) fn start_listener(options: Options) -> Listener {
    Network::new(&make_secret(), options).unwrap().listen("127.0.0.1:0").unwrap()
}

pub(crate) fn connect_client(address: impl ToString, options: Options) -> embersync::Result<Connection> {
    Network::new(&make_secret(), options)?.connect(&address.to_string(), TIMEOUT)
}

pub(crate) fn accept_link(listener: &Listener) -> Connection {
    let mut waiter = Waiter::new().unwrap();
    listener.wake_on_accept(waiter.waker());
    assert!(waiter.wait([], TIMEOUT));
    listener.accept().unwrap()
}

/// Waits for the next frame of `link`, copies it and releases it.
pub(crate) fn receive_frame(link: &mut Connection) -> embersync::Result<Vec<u8>> {
    if link.peek()?.is_none() {
        assert!(Waiter::new()?.wait([&*link], TIMEOUT));
    }
    let frame = wait_until(|| link.peek().map(|frame| frame.map(Vec::from)).transpose())?;
    link.release();
    Ok(frame)
}

/// Returns a connected client and server, each with a separate `Network`.
pub(crate) fn connect_pair(options: Options) -> (Connection, Connection) {
    let listener = start_listener(options);
    (connect_client(listener.address(), options).unwrap(), accept_link(&listener))
}

/// Calls `attempt` until it returns `Some`, and panics after [`TIMEOUT`].
#[track_caller]
pub(crate) fn wait_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?}");
        if start.elapsed() > Duration::from_millis(5) {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}

/// Generates a frame of `len` bytes. Frames with different `frame_index` differ in nearly every byte.
pub(crate) fn make_frame(frame_index: usize, len: usize) -> Vec<u8> {
    (0..len).map(|offset| (frame_index.wrapping_mul(167) + offset * 13 + offset / 251) as u8).collect()
}
