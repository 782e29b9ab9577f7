//! Tests that need both a client and a listener.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use embersync_core::link::{Hello, Link, Settings, Side};

use crate::connecting::Connecting;
use crate::credentials::Credentials;
use crate::listener::TcpListener;

#[derive(Default)]
struct WakeCounter(AtomicUsize);

impl std::task::Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn driver_is_woken_only_when_a_write_would_block() {
    let parameters =
        Hello { max_frame: 1 << 16, window: 64 << 20, checksum: false, ..Settings::new(Side::Calling, 1).hello() };
    let credentials = Arc::new(Credentials::new([7; 32], |_| false));
    let mut listener = TcpListener::bind(([127, 0, 0, 1], 0).into(), parameters, credentials.clone()).unwrap();
    let mut connecting = Connecting::new(listener.address(), parameters, credentials).unwrap();
    let (mut server, start) = (None, Instant::now());
    let mut client = loop {
        assert!(start.elapsed() < Duration::from_secs(20));
        listener.poll_links(Duration::ZERO, Some(1), &mut |link| server = Some(link));
        if let Some(link) = connecting.poll_link().unwrap() {
            break link;
        }
    };
    let wake_count = Arc::<WakeCounter>::default();
    let _driver = client.create_driver(wake_count.clone().into());
    assert!(client.send(b"short").unwrap() && client.flush().unwrap());
    assert_eq!(wake_count.0.load(SeqCst), 0);
    while client.send(&[0; 1 << 16]).unwrap() {}
    assert_eq!((client.flush(), wake_count.0.load(SeqCst)), (Ok(false), 1));
}
