//! A loopback TCP proxy in front of a listener. It records the traffic, and can drop, stall or corrupt it.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread;

pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    pub(crate) state: Arc<ProxyState>,
}

pub(crate) struct ProxyState {
    pub(crate) target: Mutex<SocketAddr>,
    pub(crate) connection_count: AtomicUsize,
    /// Connections with a lower index discard all bytes, and are never closed.
    pub(crate) stalled_below: AtomicUsize,
    /// Connections with a lower index are closed immediately.
    pub(crate) dropped_below: AtomicUsize,
    /// Whether to overwrite the next bytes from a client.
    pub(crate) corrupt_next_read: AtomicBool,
    /// All bytes that clients have sent.
    pub(crate) client_bytes: Mutex<Vec<u8>>,
    /// The number of bytes in one direction after which a connection is closed.
    max_bytes: usize,
    is_closed: AtomicBool,
}

impl Proxy {
    pub(crate) fn new(target: SocketAddr, max_bytes: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (connection_count, stalled_below, dropped_below, corrupt_next_read, client_bytes, is_closed) =
            Default::default();
        let state = Arc::new(ProxyState {
            target: target.into(),
            connection_count,
            stalled_below,
            dropped_below,
            corrupt_next_read,
            client_bytes,
            max_bytes,
            is_closed,
        });
        let proxy = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.is_closed.load(SeqCst)) {
                let Ok(server) = TcpStream::connect(*state.target.lock().unwrap()) else { continue };
                let index = state.connection_count.fetch_add(1, SeqCst);
                if index < state.dropped_below.load(SeqCst) {
                    continue;
                }
                for (source, destination, is_from_client) in [(&client, &server, true), (&server, &client, false)] {
                    let (source, destination, state) =
                        (source.try_clone().unwrap(), destination.try_clone().unwrap(), state.clone());
                    thread::spawn(move || state.forward_bytes(source, destination, index, is_from_client));
                }
            }
        });
        proxy
    }
}

impl ProxyState {
    fn forward_bytes(&self, mut source: TcpStream, mut destination: TcpStream, index: usize, is_from_client: bool) {
        let (mut bytes, mut remaining) = ([0; 8192], self.max_bytes);
        let _ = destination.set_nodelay(true);
        while let Ok(len @ 1..) = source.read(&mut bytes[..remaining.min(8192)]) {
            if index < self.stalled_below.load(SeqCst) {
                continue;
            }
            if is_from_client {
                self.client_bytes.lock().unwrap().extend(&bytes[..len]);
                if self.corrupt_next_read.swap(false, SeqCst) {
                    bytes[..len].fill(0xee);
                }
            }
            remaining -= len;
            if destination.write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        if index >= self.stalled_below.load(SeqCst) {
            let _ = destination.shutdown(Shutdown::Write);
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}
