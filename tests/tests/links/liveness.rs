//! Peers that are busy, stopped, killed or disconnected.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{env, thread};

use embersync::ErrorKind;
use embersync::net::{Connection, Link, Network, Options, TransportKind, Waiter};

use crate::proxy::Proxy;
use crate::support::{
    TIMEOUT, TRANSPORT_KINDS, accept_link, connect_client, connect_pair, make_frame, make_options, make_secret,
    receive_frame, start_listener, wait_until,
};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The scheduling delay that a loaded machine may add to a deadline. The exact bound is tested on virtual time.
const SCHEDULING_MARGIN: Duration = Duration::from_secs(2);

fn make_short_timeout_options(kind: TransportKind) -> Options {
    Options { heartbeat: HEARTBEAT_TIMEOUT, ..make_options(kind) }
}

fn run_in_parallel<T: Send>(cases: impl IntoIterator<Item = T>, run_case: impl Fn(T) + Sync) {
    thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(|| run_case(case)))));
}

#[test]
fn idle_links_stay_open_with_a_borrowed_frame_and_a_full_window() {
    run_in_parallel(TRANSPORT_KINDS, |kind| {
        let (mut client, mut server) = connect_pair(make_short_timeout_options(kind));
        let sent_count =
            (0..).take_while(|frame_index| client.send(&make_frame(*frame_index, 50_000)).unwrap()).count();
        wait_until(|| server.peek().unwrap().map(drop));
        let (peeked, reserved) = (server.peek().unwrap().unwrap(), client.reserve(0));
        thread::sleep(2 * HEARTBEAT_TIMEOUT);
        assert!(peeked == make_frame(0, 50_000) && reserved.is_ok());
        (0..sent_count)
            .for_each(|frame_index| assert!(receive_frame(&mut server).unwrap() == make_frame(frame_index, 50_000)));
        assert_eq!((client.check_open(), server.check_open()), (Ok(()), Ok(())));
    });
}

#[test]
fn frames_beyond_the_socket_buffer_are_sent_in_the_background() {
    run_in_parallel([TransportKind::Tcp, TransportKind::Tls], |kind| {
        let (mut client, mut server) =
            connect_pair(Options { window: 32 << 20, heartbeat: 100 * TIMEOUT, ..make_options(kind) });
        let frame = make_frame(0, client.max_frame());
        let sent_count = (0..).take_while(|_| client.send(&frame).unwrap()).count();
        assert!(!client.flush().unwrap());
        (0..sent_count).for_each(|_| assert!(receive_frame(&mut server).unwrap() == frame));

        // Without another `flush`, the completed write ends exactly one wait.
        let mut waiter = Waiter::new().unwrap();
        wait_until(|| client.reserve(0).unwrap().map(drop));
        assert!(waiter.wait([&client], TIMEOUT) && !waiter.wait([&client], Duration::ZERO));
    });
}

#[test]
fn dropped_link_delivers_its_committed_frames() {
    run_in_parallel(TRANSPORT_KINDS, |kind| {
        let (mut client, mut server) = connect_pair(Options { window: 16 << 20, ..make_options(kind) });
        let sent_count = (0..).take_while(|frame_index| client.send(&[*frame_index as u8; 60_000]).unwrap()).count();
        drop(client);
        (0..sent_count)
            .for_each(|frame_index| assert!(receive_frame(&mut server).unwrap() == [frame_index as u8; 60_000]));
        assert_eq!(receive_frame(&mut server).unwrap_err().kind(), ErrorKind::Closed);
    });
}

/// Sends `frame_count` frames on `link` while it receives as many.
fn exchange_frames(link: &mut Connection, frame_count: usize) {
    let make_numbered_frame = |frame_index: usize| make_frame(frame_index, frame_index * 7919 % 9000);
    let (mut waiter, mut sent_count, mut received_count) = (Waiter::new().unwrap(), 0, 0);
    loop {
        while sent_count < frame_count && link.send(&make_numbered_frame(sent_count)).unwrap() {
            sent_count += 1;
        }
        link.flush().unwrap();
        while received_count < frame_count
            && link
                .peek()
                .unwrap()
                .inspect(|frame_bytes| assert!(*frame_bytes == make_numbered_frame(received_count)))
                .is_some()
        {
            link.release();
            received_count += 1;
        }
        if (sent_count, received_count) == (frame_count, frame_count) {
            return;
        }
        assert!(waiter.wait([&*link], TIMEOUT));
    }
}

#[test]
fn repeated_disconnects_lose_and_duplicate_no_frame() {
    run_in_parallel([TransportKind::Tcp, TransportKind::Tls], |kind| {
        let listener = start_listener(make_options(kind));
        let proxy = Proxy::new(listener.address(), 100_003);
        let links = [connect_client(proxy.address, make_options(kind)).unwrap(), accept_link(&listener)];
        // Existing links outlive their listener.
        drop(listener);
        run_in_parallel(links, |mut link| exchange_frames(&mut link, 600));
        assert!(proxy.state.connection_count.load(SeqCst) > 20);
    });
}

#[test]
fn client_reconnects_a_stalled_connection() {
    let listener = start_listener(make_short_timeout_options(TransportKind::Tcp));
    let proxy = Proxy::new(listener.address(), usize::MAX);
    let links = [
        connect_client(proxy.address, make_short_timeout_options(TransportKind::Tcp)).unwrap(),
        accept_link(&listener),
    ];
    proxy.state.stalled_below.store(1, SeqCst);
    run_in_parallel(links, |mut link| exchange_frames(&mut link, 10));
    assert!(proxy.state.connection_count.load(SeqCst) > 1);
}

#[test]
fn link_does_not_resume_with_a_restarted_listener() {
    let [old_listener, new_listener] = [(); 2].map(|()| start_listener(make_short_timeout_options(TransportKind::Tcp)));
    let proxy = Proxy::new(old_listener.address(), 1000);
    let mut client = connect_client(proxy.address, make_options(TransportKind::Tcp)).unwrap();
    *proxy.state.target.lock().unwrap() = new_listener.address();
    let _ = (client.send(&[0; 2000]), client.flush());
    let cause = receive_frame(&mut client).unwrap_err();
    assert!(cause.kind() == ErrorKind::PeerLost && cause.message().contains("restarted"), "{cause}");
    assert!(new_listener.accept().is_none());
}

const CHILD_ARGUMENTS_VARIABLE: &str = "EMBERSYNC_TEST_PEER";

/// A child process that connects to a listener, and sends it the address of a listener in the child.
struct PeerProcess(Child);

impl PeerProcess {
    fn spawn(test_name: &str, arguments: String) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        Self(
            command
                .args(["--exact", test_name])
                .env(CHILD_ARGUMENTS_VARIABLE, arguments)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    fn run_child(arguments: &str) {
        let network =
            Network::new(&make_secret(), Options { heartbeat: HEARTBEAT_TIMEOUT, ..Options::default() }).unwrap();
        let (listener, (kind_index, address)) =
            (network.listen("127.0.0.1:0").unwrap(), arguments.split_once(' ').unwrap());
        let mut link =
            connect_client(address, make_short_timeout_options(TRANSPORT_KINDS[kind_index.parse::<usize>().unwrap()]))
                .unwrap();
        assert!(link.send(listener.address().to_string().as_bytes()).unwrap() && link.flush().unwrap());
        // Blocks until the parent process exits.
        let _ = std::io::stdin().read_line(&mut String::new());
    }

    fn send_signal(&self, name: &str) {
        let kill = Command::new("sh").args(["-c", "kill -s $0 $1", name, &self.0.id().to_string()]).status();
        assert!(kill.unwrap().success());
    }
}

impl Drop for PeerProcess {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn killed_or_stopped_process_is_detected_by_client_and_server() {
    if let Ok(arguments) = env::var(CHILD_ARGUMENTS_VARIABLE) {
        return PeerProcess::run_child(&arguments);
    }
    run_in_parallel(
        (0..TRANSPORT_KINDS.len()).flat_map(|index| [(index, "KILL"), (index, "STOP")]),
        |(kind_index, signal)| {
            let listener = start_listener(make_short_timeout_options(TRANSPORT_KINDS[kind_index]));
            let test_name = "liveness::killed_or_stopped_process_is_detected_by_client_and_server";
            let peer = PeerProcess::spawn(test_name, format!("{kind_index} {}", listener.address()));
            let mut server = accept_link(&listener);
            // An unreleased frame must not prevent detecting the peer's failure.
            let address = wait_until(|| server.peek().unwrap().map(|frame| String::from_utf8(frame.into()).unwrap()));
            let client = connect_client(address, make_short_timeout_options(TRANSPORT_KINDS[kind_index])).unwrap();
            peer.send_signal(signal);
            let start = Instant::now();
            for mut link in [server, client] {
                assert!(Waiter::new().unwrap().wait([&link], TIMEOUT));
                assert_eq!(link.peek().unwrap_err().kind(), ErrorKind::PeerLost);
            }
            assert!(start.elapsed() < HEARTBEAT_TIMEOUT + SCHEDULING_MARGIN, "{signal} took {:?}", start.elapsed());
        },
    );
}
