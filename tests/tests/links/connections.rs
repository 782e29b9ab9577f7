//! Opening links: addresses, secrets, limits, encryption and waits.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use embersync::ErrorKind;
use embersync::net::{Connection, Encryption, Link, Network, Options, Secret, TransportKind, Waiter, find_local_ip};

use crate::proxy::Proxy;
use crate::support::{
    TIMEOUT, TRANSPORT_KINDS, accept_link, connect_client, connect_pair, make_options, make_secret, receive_frame,
    start_listener, wait_until,
};

const SHORT_DELAY: Duration = Duration::from_millis(20);

#[test]
fn listener_accepts_every_transport_and_shared_memory_is_preferred() {
    let listener = start_listener(Options::default());
    let named_address = format!("localhost:{}", listener.address().port());
    let client_options = [Options::default(), make_options(TransportKind::Tcp), make_options(TransportKind::Tls)];
    for (options, kind) in client_options.into_iter().zip([TransportKind::Shm, TransportKind::Tcp, TransportKind::Tls])
    {
        let client = connect_client(&named_address, Options { max_frame: 300, ..options }).unwrap();
        let server = accept_link(&listener);
        assert_eq!((client.transport_kind(), server.transport_kind(), server.max_frame()), (kind, kind, 300));
    }
    assert!(find_local_ip(&named_address).unwrap().is_loopback());
}

#[test]
#[ignore = "needs IPv6 on loopback"]
fn addresses_may_be_ipv6() {
    let listener = Network::new(&make_secret(), Options::default()).unwrap().listen("[::1]:0").unwrap();
    for kind in TRANSPORT_KINDS {
        assert_eq!(connect_client(listener.address(), make_options(kind)).unwrap().transport_kind(), kind);
    }
}

#[test]
fn port_in_use_is_reported_and_is_freed_when_its_listener_is_dropped() {
    for kind in [TransportKind::Tcp, TransportKind::Shm] {
        let network = Network::new(&make_secret(), make_options(kind)).unwrap();
        let first = network.listen("127.0.0.1:0").unwrap();
        let address = first.address().to_string();
        assert_eq!(
            network.listen(&address).unwrap_err().message(),
            format!("cannot listen on {address}: the port is in use")
        );
        drop(first);
        network.listen(&address).unwrap();
        assert_eq!(network.listen("no port").unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[test]
fn client_retries_a_dropped_handshake_up_to_three_times() {
    let listener = start_listener(make_options(TransportKind::Tcp));
    let network = Network::new(&make_secret(), make_options(TransportKind::Tcp)).unwrap();
    for (dropped_count, result, expected_attempts) in
        [(2, Ok(TransportKind::Tcp), 3), (usize::MAX, Err(ErrorKind::PeerLost), 4)]
    {
        let proxy = Proxy::new(listener.address(), usize::MAX);
        proxy.state.dropped_below.store(dropped_count, SeqCst);
        let link = network.try_connect(&proxy.address.to_string(), TIMEOUT);
        assert_eq!(link.as_ref().map(Connection::transport_kind).map_err(|cause| cause.kind()), result);
        assert_eq!(proxy.state.connection_count.load(SeqCst), expected_attempts);
    }
}

#[test]
fn connect_waits_for_a_listener_until_its_timeout() {
    let network = Network::new(&make_secret(), make_options(TransportKind::Shm)).unwrap();
    let address = network.listen("127.0.0.1:0").unwrap().address().to_string();
    assert_eq!(network.try_connect(&address, TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(network.connect(&address, SHORT_DELAY).unwrap_err().kind(), ErrorKind::TimedOut);
    thread::scope(|scope| {
        let client_thread = scope.spawn(|| network.connect(&address, TIMEOUT));
        thread::sleep(SHORT_DELAY);
        let _listener = network.listen(&address).unwrap();
        client_thread.join().unwrap().unwrap();
    });
}

#[test]
fn wrong_secret_is_reported_and_opens_no_link() {
    let listener = start_listener(Options::default());
    for kind in TRANSPORT_KINDS {
        let other_network = Network::new(&Secret::generate().unwrap(), make_options(kind)).unwrap();
        let rejection = other_network.connect(&listener.address().to_string(), TIMEOUT).unwrap_err();
        assert!(rejection.kind() == ErrorKind::Denied && rejection.message().contains("wrong secret"), "{rejection}");
    }
    assert!(listener.accept().is_none());
}

#[test]
fn weak_secrets_are_rejected_and_debug_output_is_redacted() {
    for weak_secret in [
        "",
        "hunter2",
        &"a".repeat(64),
        &"password".repeat(8),
        &"0123456789abcdef".repeat(4),
        "abababbbbaaabbbaababababbbbaaaabababbb",
    ] {
        assert!(Secret::new(weak_secret).unwrap_err().message().contains("too weak"), "{weak_secret}");
    }
    let (secret, file) = (Secret::generate().unwrap(), tempfile::NamedTempFile::new().unwrap());
    writeln!(&file, "{}", secret.expose()).unwrap();
    assert_eq!(Secret::from_file(file.path()).unwrap().expose(), secret.expose());
    assert_eq!(format!("{secret:?}"), "Secret(..)");
}

#[test]
fn replayed_handshake_is_rejected() {
    let listener = start_listener(make_options(TransportKind::Tcp));
    let proxy = Proxy::new(listener.address(), usize::MAX);
    drop((connect_client(proxy.address, make_options(TransportKind::Tcp)).unwrap(), accept_link(&listener)));
    let mut replay = TcpStream::connect(listener.address()).unwrap();
    replay.set_read_timeout(Some(TIMEOUT)).unwrap();
    replay.write_all(&proxy.state.client_bytes.lock().unwrap()[..56 + 32]).unwrap();
    let mut reply = Vec::new();
    replay.read_to_end(&mut reply).unwrap();
    // The challenge, then the status "wrong secret" with an all-zero MAC.
    assert_eq!(reply[56..], [&[1][..], &[0; 39]].concat());
    assert!(listener.accept().is_none());
}

#[test]
fn client_rejects_a_listener_without_the_secret() {
    let fake_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = fake_listener.local_addr().unwrap();
    let echo_thread = thread::spawn(move || {
        let (mut socket, mut request, mut mac) = (fake_listener.accept().unwrap().0, [0; 56], [0; 32]);
        socket.read_exact(&mut request).and_then(|()| socket.write_all(&request)).unwrap();
        socket.read_exact(&mut mac).and_then(|()| socket.write_all(&[&[0; 8][..], &mac].concat())).unwrap();
    });
    assert_eq!(connect_client(address, make_options(TransportKind::Tcp)).unwrap_err().kind(), ErrorKind::Denied);
    echo_thread.join().unwrap();
}

#[test]
fn frames_are_encrypted_if_either_endpoint_requires_tls() {
    use Encryption::{Always, Never, OffLoopback};
    for (client_encryption, server_encryption, is_plaintext) in
        [(Never, Always, false), (Always, Never, false), (OffLoopback, OffLoopback, true)]
    {
        let listener = start_listener(Options { encryption: server_encryption, ..make_options(TransportKind::Tcp) });
        let proxy = Proxy::new(listener.address(), usize::MAX);
        let mut client = connect_client(
            proxy.address,
            Options { encryption: client_encryption, ..make_options(TransportKind::Tcp) },
        )
        .unwrap();
        assert!(client.send(b"a row of the model").unwrap() && client.flush().unwrap());
        assert_eq!(receive_frame(&mut accept_link(&listener)).unwrap(), b"a row of the model");
        let client_bytes = String::from_utf8_lossy(&proxy.state.client_bytes.lock().unwrap()).into_owned();
        assert_eq!(
            (client_bytes.contains("a row of the model"), client_bytes.contains(make_secret().expose())),
            (is_plaintext, false)
        );
    }
}

#[test]
fn idle_and_malformed_connections_do_not_block_a_valid_client() {
    let listener = start_listener(make_options(TransportKind::Tcp));
    let mut idle_sockets: Vec<_> = (0..150).map(|_| TcpStream::connect(listener.address()).unwrap()).collect();
    idle_sockets[149].write_all(&[b'?'; 56]).unwrap();
    connect_client(listener.address(), make_options(TransportKind::Tcp)).unwrap();
    for index in [0, 149] {
        idle_sockets[index].set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        assert_eq!(idle_sockets[index].read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn links_beyond_max_links_are_rejected_until_one_closes() {
    let listener = start_listener(Options { max_links: 2, ..Options::default() });
    let mut open_links = vec![TransportKind::Shm, TransportKind::Tcp]
        .into_iter()
        .map(|kind| connect_client(listener.address(), make_options(kind)).unwrap())
        .collect::<Vec<_>>();
    for kind in TRANSPORT_KINDS {
        assert_eq!(connect_client(listener.address(), make_options(kind)).unwrap_err().kind(), ErrorKind::Full);
    }
    open_links.pop();
    wait_until(|| connect_client(listener.address(), make_options(TransportKind::Shm)).ok());
}

#[test]
fn malformed_frame_closes_only_its_link() {
    let listener = start_listener(make_options(TransportKind::Tcp));
    let proxy = Proxy::new(listener.address(), usize::MAX);
    let (mut corrupt_client, mut corrupt_server) =
        (connect_client(proxy.address, make_options(TransportKind::Tcp)).unwrap(), accept_link(&listener));
    let (mut intact_client, mut intact_server) =
        (connect_client(listener.address(), make_options(TransportKind::Tcp)).unwrap(), accept_link(&listener));
    proxy.state.corrupt_next_read.store(true, SeqCst);
    let _ = (corrupt_client.send(b"lost"), corrupt_client.flush());
    assert_eq!(
        [receive_frame(&mut corrupt_server), receive_frame(&mut corrupt_client)]
            .map(|result| result.unwrap_err().kind()),
        [ErrorKind::Corrupt; 2]
    );
    assert!(intact_client.send(b"kept").unwrap() && intact_client.flush().unwrap());
    assert_eq!(receive_frame(&mut intact_server).unwrap(), b"kept");
}

/// Asserts that a wait on `link` blocks until another thread runs `trigger`.
fn assert_woken_by(waiter: &mut Waiter, link: &Connection, trigger: impl FnOnce() + Send) {
    assert!(!waiter.wait([link], SHORT_DELAY));
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(SHORT_DELAY);
            trigger();
        });
        assert!(waiter.wait([link], TIMEOUT));
    });
}

#[test]
fn wait_returns_only_on_a_frame_capacity_a_wakeup_or_a_close() {
    for kind in TRANSPORT_KINDS {
        // The heartbeat interval is too long to mask a lost wakeup.
        let (mut client, mut server) =
            connect_pair(Options { max_frame: 256, window: 1024, heartbeat: 100 * TIMEOUT, ..make_options(kind) });
        let mut waiter = Waiter::new().unwrap();
        let waker = waiter.waker();
        assert_woken_by(&mut waiter, &client, || waker.wake());
        assert_woken_by(&mut waiter, &client, || {
            assert!(server.send(b"unreleased").unwrap() && server.flush().unwrap())
        });
        assert!(waiter.wait([&client], Duration::ZERO) && client.peek().unwrap().is_some());

        let sent_count = (0..).take_while(|_| client.send(&[0; 256]).unwrap()).count();
        assert_woken_by(&mut waiter, &client, || {
            (0..sent_count).for_each(|_| drop(receive_frame(&mut server).unwrap()))
        });
        assert!(client.send(&[0; 256]).unwrap());

        assert_woken_by(&mut waiter, &client, || drop(server));
        assert_eq!(
            (client.check_open().unwrap_err().kind(), client.peek()),
            (ErrorKind::Closed, Ok(Some(&b"unreleased"[..])))
        );
    }
}

#[test]
fn one_thread_serves_links_of_every_transport_without_a_lost_wakeup() {
    let (listener, mut waiter) =
        (start_listener(Options { heartbeat: 100 * TIMEOUT, ..Options::default() }), Waiter::new().unwrap());
    let (address, mut links, mut reply_count) = (listener.address(), Vec::<Connection>::new(), 0);
    listener.wake_on_accept(waiter.waker());
    thread::scope(|scope| {
        for kind in TRANSPORT_KINDS.into_iter().cycle().take(9) {
            scope.spawn(move || {
                let mut link =
                    connect_client(address, Options { heartbeat: 100 * TIMEOUT, ..make_options(kind) }).unwrap();
                for round in 0..200u8 {
                    assert!(link.send(&[round]).unwrap() && link.flush().unwrap());
                    assert_eq!(receive_frame(&mut link).unwrap(), [round]);
                }
            });
        }
        while reply_count < 9 * 200 {
            assert!(waiter.wait(&links, TIMEOUT));
            links.extend(std::iter::from_fn(|| listener.accept()));
            links.retain_mut(|link| match link.peek().map(|frame| frame.map(Vec::from)) {
                Ok(Some(frame)) => {
                    link.release();
                    reply_count += 1;
                    link.send(&frame).unwrap() && link.flush().is_ok()
                }
                result => result.is_ok(),
            });
        }
    });
}

#[test]
fn link_dropped_during_a_panic_reports_the_panic_to_its_peer() {
    for kind in TRANSPORT_KINDS {
        let ((client, server), mut waiter) = (connect_pair(make_options(kind)), Waiter::new().unwrap());
        let panicking_thread = thread::spawn(move || {
            let _server = server;
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(waiter.wait([&client], TIMEOUT) && panicking_thread.join().is_err());
        assert_eq!(client.check_open(), Err(embersync::error!(PeerLost, "the peer panicked")));
    }
}
