//! Each fault of a microcontroller or its serial connection results in a clear error on the host.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use embersync::{Adam, ErrorKind, Ftrl, Result, TableSpec};
use embersync_training::TABLES;

use crate::emulator::{Emulator, UART};
use crate::process::TestEnvironment;
use crate::{connect_worker, new_environment, start_server, train_and_compare};

/// The socket at which the bridge connects to the fault-injecting proxy.
const PROXY: &str = "proxy";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    FlipToHost,
    FlipFromHost,
    /// All further bytes are dropped.
    DropBytes,
    /// The device is disconnected.
    Disconnect,
    Reset,
}

impl Fault {
    /// Substrings of which the host's error must contain one. A reset can interrupt a frame.
    fn expected_causes(self) -> &'static [&'static str] {
        match self {
            Self::FlipToHost | Self::FlipFromHost => &["a frame was damaged on the link"],
            Self::DropBytes => &["no heartbeat"],
            Self::Disconnect => &["the connection broke"],
            Self::Reset => &["one end of the link was restarted", "a frame was damaged on the link"],
        }
    }

    /// Starts a proxy between [`UART`] and [`PROXY`] that injects this fault at the byte offset `fault_offset`.
    fn start_proxy(self, environment: &TestEnvironment, fault_offset: usize) {
        let directory = environment.directory.path().to_owned();
        let listener = UnixListener::bind(directory.join(PROXY)).unwrap();
        thread::spawn(move || {
            let (bridge, emulator) = (listener.accept().unwrap().0, UnixStream::connect(directory.join(UART)).unwrap());
            let is_dropping = AtomicBool::new(false);
            let [to_host_offset, from_host_offset] =
                if self == Self::FlipToHost { [fault_offset, usize::MAX] } else { [usize::MAX, fault_offset] };
            thread::scope(|scope| {
                scope.spawn(|| self.forward_bytes(&emulator, &bridge, to_host_offset, &is_dropping, &directory));
                self.forward_bytes(&bridge, &emulator, from_host_offset, &is_dropping, &directory);
            });
        });
    }

    fn forward_bytes(
        self,
        mut from: &UnixStream,
        mut to: &UnixStream,
        fault_offset: usize,
        is_dropping: &AtomicBool,
        directory: &Path,
    ) {
        let (mut bytes, mut forwarded_len, mut _monitor) = ([0; 512], 0, None);
        while let Ok(count @ 1..) = from.read(&mut bytes) {
            if (forwarded_len..forwarded_len + count).contains(&fault_offset) {
                match self {
                    Self::FlipToHost | Self::FlipFromHost => {
                        bytes[fault_offset - forwarded_len] ^= 1 << (fault_offset % 8)
                    }
                    Self::DropBytes => is_dropping.store(true, Relaxed),
                    Self::Disconnect => return from.shutdown(Shutdown::Both).unwrap(),
                    Self::Reset => _monitor = Some(Emulator::reset(directory)),
                }
            }
            forwarded_len += count;
            if !is_dropping.load(Relaxed) && to.write_all(&bytes[..count]).is_err() {
                return;
            }
        }
    }

    #[track_caller]
    fn assert_reported(self, message: &str) {
        println!("{self:?}: {}", message.lines().last().unwrap());
        let is_clear = message.contains("the microcontroller at proxy")
            && self.expected_causes().iter().any(|cause| message.contains(cause));
        assert!(is_clear && !message.contains("panicked"), "{self:?}: {message}");
    }
}

/// Bits are flipped at several offsets, to hit headers, ids and rows.
fn list_faults() -> impl Iterator<Item = (Fault, usize)> {
    let flips = [1500, 1531, 1562, 1593]
        .into_iter()
        .flat_map(|fault_offset| [(Fault::FlipToHost, fault_offset), (Fault::FlipFromHost, fault_offset)]);
    flips.chain([Fault::DropBytes, Fault::Disconnect, Fault::Reset].map(|fault| (fault, 2000)))
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn a_host_worker_reports_each_fault_and_pulls_no_incorrect_value() -> Result<()> {
    for (fault, fault_offset) in list_faults() {
        let environment = new_environment();
        let emulator = Emulator::start(&environment, "small-server");
        fault.start_proxy(&environment, fault_offset);
        let (mut bridge, job) = connect_worker(&environment, PROXY)?;
        let cause = train_and_compare(&job, &job.table("t", TABLES[4])?).unwrap_err();
        fault.assert_reported(cause.message());
        assert_eq!(job.finish().unwrap_err(), cause);
        bridge.expect_failure("the microcontroller at proxy");
        assert!(!emulator.read_log().0.contains(&"panicked".into()));
    }
    Ok(())
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn a_host_server_reports_each_fault() {
    for (fault, fault_offset) in list_faults() {
        let environment = new_environment();
        let emulator = Emulator::start(&environment, "worker");
        fault.start_proxy(&environment, fault_offset);
        let (mut server, mut bridge) = start_server(&environment, PROXY, "--transport tcp");
        server.expect_failure("worker 0");
        fault.assert_reported(&server.read_output());
        bridge.expect_failure("the microcontroller at proxy");
        assert!(!emulator.read_log().0.contains(&"panicked".into()));
    }
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn a_full_shard_is_reported() -> Result<()> {
    fill_shard("small-server", "the shard is full")?;
    fill_shard("server", "table t on server 0: the shard is full at 256 rows")
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn the_small_server_rejects_ftrl_and_detects_a_dropped_job() -> Result<()> {
    let environment = new_environment();
    let mut emulator = Emulator::start(&environment, "small-server");
    let (mut bridge, job) = connect_worker(&environment, UART)?;
    let rejection = job.table("t", TableSpec::hashed(1).optimizer(Ftrl::default(), 0.1)).map(drop).unwrap_err();
    assert_eq!(rejection.message(), "Ftrl needs the feature ftrl");
    drop(job);
    bridge.expect_failure("worker 0 dropped its job");
    emulator.wait_for_exit_code(1);
    Ok(())
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn a_bridge_with_the_wrong_role_reports_the_mismatch() {
    let cases = [
        ("worker", "--bind 127.0.0.1", "is a worker"),
        ("server", "--connect 127.0.0.1:0", "sent no worker's greeting"),
    ];
    for (image, flag, cause) in cases {
        let environment = new_environment();
        let mut emulator = Emulator::start(&environment, image);
        environment.spawn(&format!("member bridge {UART} {flag}")).expect_failure(cause);
        emulator.wait_for_exit_code(1);
    }
    new_environment().spawn("member bridge . --bind 127.0.0.1").expect_failure("neither a serial device nor a socket");
}

fn fill_shard(image: &str, message: &str) -> Result<()> {
    let environment = new_environment();
    let mut emulator = Emulator::start(&environment, image);
    let (mut bridge, job) = connect_worker(&environment, UART)?;
    let rejection = job.table("wide", TableSpec::hashed(100)).map(drop).unwrap_err();
    assert!(rejection.message().contains("needs frames of 424 bytes"), "{rejection}");

    // A rejected request must consume no memory, because the table needs all of it.
    let rejection = job.table("t", TableSpec::hashed(9).optimizer(Adam::default(), 0.1)).map(drop).unwrap_err();
    assert!(rejection.message().contains("out of memory"), "{rejection}");
    let table = job.table("t", TableSpec::hashed(8))?;
    let rejection = table.set_optimizer(Adam { beta1: 0.99, ..Adam::default() }, 0.1).unwrap_err();
    assert!(rejection.message().contains("out of memory"), "{rejection}");
    table.set_optimizer(Adam::default(), 0.1)?;

    let write_rows = |first_id: u64| {
        table.push(&Vec::from_iter(first_id..first_id + 32), &[1.0; 32 * 8])?;
        job.step()?;
        table.len()
    };
    assert_eq!((0..8).try_fold(0, |_, step| write_rows(32 * step)), Ok(256));
    let cause = write_rows(225).unwrap_err();
    println!("Full: {cause}");
    assert!(cause.kind() == ErrorKind::Full && cause.message().ends_with(message), "{cause}");
    assert_eq!((table.len(), table.steps()), (Ok(256), Ok(8)));
    job.fail(cause);
    bridge.expect_failure("the shard is full");
    emulator.wait_for_exit_code(1);
    Ok(())
}
