//! The Rust examples that use only core, and emulated firmware built from them.

use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use embersync_core::cache::{Cache, CacheConfig};
use embersync_core::link::{Link, Settings, Side, StreamLink};
use embersync_core::memory::{Arena, Buffer, Heap, Memory};
use embersync_core::network::{self, Network, Node, Pass, Update};
use embersync_core::optim::{Adam, Optimizer};
use embersync_core::scheduler::Greeting;
use embersync_core::server::{Limits, Server, ServerConfig};
use embersync_core::table::TableSpec;
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, Worker, WorkerConfig};
use embersync_core::{ErrorKind, Result, error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::library::Sum;

/// A socket that emulates a UART.
struct Uart(UnixStream);

impl Uart {
    fn is_ready(&self, flags: PollFlags) -> io::Result<bool> {
        Ok(poll(&mut [PollFd::new(&self.0, flags)], Some(&Timespec::default()))? > 0)
    }
}

impl embedded_io::ErrorType for Uart {
    type Error = io::Error;
}

impl embedded_io::Read for Uart {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl embedded_io::Write for Uart {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl embedded_io::ReadReady for Uart {
    fn read_ready(&mut self) -> io::Result<bool> {
        self.is_ready(PollFlags::IN)
    }
}

impl embedded_io::WriteReady for Uart {
    fn write_ready(&mut self) -> io::Result<bool> {
        self.is_ready(PollFlags::OUT)
    }
}

type UartLink = StreamLink<Uart, Buffer<'static, u64>>;

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(1 << 24))
}

/// Returns a clock that panics after 60 seconds.
fn create_clock() -> impl Fn() -> Duration + Copy {
    let start = Instant::now();
    move || Some(start.elapsed()).filter(|time| time.as_secs() < 60).expect("the test timed out after 60 s")
}

fn sleep() {
    thread::sleep(Duration::from_millis(1));
}

/// Opens a link over `socket`, runs `job` on it, and closes it.
fn with_link(socket: UnixStream, side: Side, job: impl FnOnce(&mut UartLink, &dyn Fn() -> Duration) -> Result<()>) {
    let (link, now) =
        (&mut StreamLink::new(Uart(socket), Settings::new(side, 0), &mut create_memory()).unwrap(), create_clock());
    while !link.is_open() {
        sleep();
        link.poll(now()).unwrap();
    }
    job(link, &now).unwrap();
    link.close(&error!(Closed, "the firmware has finished"));
    while !link.is_finished() {
        sleep();
        let _ = link.poll(now());
    }
}

/// Emulates a microcontroller that serves one job.
pub(crate) fn run_server_firmware(socket: UnixStream) {
    with_link(socket, Side::Calling, |mut link, now| {
        while Greeting::receive(link)?.is_none() {
            sleep();
            link.poll(now())?;
        }
        let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?;
        include!(example!("embedding-1.rs"));
        Ok(())
    });
}

/// Emulates a microcontroller that declares a table as the worker of a job, and finishes.
pub(crate) fn run_worker_firmware(socket: UnixStream) {
    with_link(socket, Side::Calling, |link, now| {
        assert!(Greeting::LONE_WORKER.send(link)?);
        let (mut worker, ports) =
            (Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory())?, &mut [LinkPort(link)]);
        let idle = |[port]: &mut [LinkPort<&mut UartLink>; 1]| port.0.poll(now()).map(|_| sleep());
        worker.declare("items", &TableSpec::hashed(2))?.wait(ports, idle)?;
        worker.finish()?.wait(ports, idle)
    });
}

#[test]
#[allow(unused_variables, reason = "the example omits the loop body")]
fn stream_link_example_reports_close() {
    let (client_socket, server_socket) = UnixStream::pair().unwrap();
    let peer = thread::spawn(|| with_link(server_socket, Side::Answering, |_, _| Ok(())));
    let (uart, boot_count, mut memory, now) = (Uart(client_socket), 1, create_memory(), create_clock());
    let run_example = move || -> Result<()> { include!(example!("links-1.rs")) };
    assert_eq!(run_example().map_err(|cause| cause.kind()), Err(ErrorKind::Closed));
    peer.join().unwrap();
}

#[test]
#[allow(unused_variables, reason = "the example does not use its server")]
fn storage_example_fits_its_arena() -> Result<()> {
    include!(example!("embedding-2.rs"));
    Ok(())
}

#[test]
fn cache_example_declares_its_table() -> Result<()> {
    let (link, mut server_link) = embersync_core::link::MemoryLink::pair(256, 4);
    let server = thread::spawn(move || {
        let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), create_memory()).unwrap();
        // The loop ends when the example drops its link.
        while serve(&mut server, 0, &mut server_link).is_ok() {
            sleep();
        }
        Vec::from_iter(server.tables().map(|(name, ..)| name.to_owned()))
    });
    let limits = Limits { tables: 1, ids: 32, rows: 0, quota: 4096, readers: 0 };
    let (bytes, spec) = (&mut vec![MaybeUninit::uninit(); 1 << 16], TableSpec::hashed(4).optimizer(Adam::DEFAULT, 0.1));
    let (mut worker, data_step, coming_ids) = (Worker::new(WorkerConfig::new(limits), create_memory())?, 0, [7, 9]);
    include!(example!("cache-4.rs"));
    assert_eq!(server.join().unwrap(), ["items"]);
    Ok(())
}

#[test]
fn network_example_sums_gradients() -> Result<()> {
    let settings = network::Settings { devices: 2, micro_batches: 1, max_rows: 3 };
    let nodes = [
        Node::input("x", 1),
        Node::parameter("w", 1),
        Node::layer("first", 0, &["x"], &["w"], Sum),
        Node::layer("second", 1, &["first"], &["w"], Sum),
    ];
    let mut network = Network::new(&mut create_memory(), settings, nodes)?;
    let (mut host, devices) = network.split();
    let (mut devices, mut gradients) = (Vec::from_iter(devices), Vec::new());
    let mut update = |update: Update<'_>| {
        gradients.extend_from_slice(update.gradient);
        Ok(())
    };
    host.set_rows(3)?;
    include!(example!("network-2.rs"));
    assert_eq!(gradients, [6.0]);
    Ok(())
}
