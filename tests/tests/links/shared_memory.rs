//! Access control for shared memory, and allocation failures.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use embersync::ErrorKind;
use embersync::net::{Options, TransportKind};

use crate::support::{connect_client, make_options, start_listener};

#[test]
#[ignore = "needs root, to become another user"]
fn another_user_cannot_use_shared_memory_even_with_the_secret() {
    let listener = start_listener(Options::default());
    let address = listener.address();
    let connect_as_nobody = move || {
        // On Linux this changes the user id of this thread and of the threads that it spawns.
        rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(65534)).unwrap();
        assert_eq!(connect_client(address, Options::default()).unwrap().transport_kind(), TransportKind::Tcp);

        let name = SocketAddr::from_abstract_name(format!("embersync-127.0.0.1-{}", address.port())).unwrap();
        let mut socket = UnixStream::connect_addr(&name).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    };
    thread::spawn(connect_as_nobody).join().unwrap();
}

#[test]
fn connect_reports_a_failed_allocation() {
    const CHILD_VARIABLE: &str = "EMBERSYNC_TEST_MEMORY_LIMITED";
    if env::var_os(CHILD_VARIABLE).is_none() {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -v 500000 && exec "$@""#, "sh"]).arg(env::current_exe().unwrap());
        command.args(["--exact", "shared_memory::connect_reports_a_failed_allocation"]);
        let output = command.env(CHILD_VARIABLE, "1").stderr(Stdio::inherit()).output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        return assert!(stdout.contains("1 passed"), "{stdout}");
    }
    let large_window_options = Options { window: 256 << 20, ..make_options(TransportKind::Shm) };
    let listener = start_listener(large_window_options);
    let rejection = connect_client(listener.address(), large_window_options).unwrap_err();
    assert!(rejection.kind() == ErrorKind::Full && rejection.message().contains("of shared memory"), "{rejection}");
    connect_client(listener.address(), make_options(TransportKind::Shm)).unwrap();
}
