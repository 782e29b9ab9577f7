//! Relays one link between a microcontroller on a serial port and a peer on a host.

use std::io::{Read, Write};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use embersync_core::link::{Link, Settings, Side, StreamLink};
use embersync_core::memory::{Buffer, Heap, Memory};
use embersync_core::message::{Reply, Request};
use embersync_core::scheduler::{Address, Greeting, Identity, Role};
use embersync_core::wire::{decode_reply, decode_request};

use super::addresses::generate_id;
use super::node::{connect_with_retry, send_greeting};
use super::serial::SerialStream;
use super::settings::Cluster;
use crate::deadline::{Deadline, RetryDeadline};
use crate::interrupt::{INTERRUPT_INTERVAL, Interrupt};
use crate::transport::{Connection, Listener, Waiter};
use crate::{Error, ErrorKind, Result, ensure, error};

/// Relays the frames of a microcontroller, which is the only worker or the only server of a job without a scheduler.
///
/// The bridge authenticates and encrypts, so the microcontroller needs only a byte stream. That stream has checksums
/// but no authentication: any process that can write to it can impersonate the microcontroller.
pub struct Bridge {
    name: String,
    serial_link: StreamLink<SerialStream, Buffer<'static, u64>>,
    cluster: Cluster,
    waiter: Waiter,
    start: Instant,
}

impl Bridge {
    /// Opens the link to a microcontroller over `input` and `output`. Error messages refer to its port as `name`.
    ///
    /// Set a short timeout on both streams. A thread reads `input` until the first read that returns after the bridge
    /// is dropped.
    ///
    /// # Errors
    ///
    /// Fails if no valid hello arrives within `cluster.timeouts.fail`.
    pub fn open(
        name: &str,
        input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
        cluster: Cluster,
    ) -> Result<Self> {
        let waiter = Waiter::new()?;
        let (max_frame, window, timeouts) = (cluster.links.max_frame, cluster.links.window, cluster.timeouts);
        let settings = Settings { max_frame, window, timeouts, ..Settings::new(Side::Answering, generate_id()) };
        let memory = &mut Memory::growable(Heap::new(usize::MAX));
        let serial_link = StreamLink::new(SerialStream::new(input, output, waiter.waker())?, settings, memory)?;
        let mut bridge = Self {
            name: format!("the microcontroller at {name}"),
            serial_link,
            cluster,
            waiter,
            start: Instant::now(),
        };
        let mut deadline = RetryDeadline::new(timeouts, None);
        while !bridge.serial_link.is_open() {
            deadline.check(format_args!("a hello from {}", bridge.name))?;
            bridge.poll_links(None)?;
        }
        // Frames are forwarded unchanged, so the peer must use the microcontroller's frame size.
        bridge.cluster.links.max_frame = bridge.serial_link.max_frame();
        Ok(bridge)
    }

    /// Relays a microcontroller that is a worker to the server at `address` until either closes the link, and returns
    /// the job's result.
    pub fn connect(mut self, address: &str) -> Result<()> {
        let connected = self.wait_for_greeting().and_then(|()| self.connect_to_server(address));
        let outcome = connected.and_then(|(mut link, server)| self.relay_frames(&mut link, &server, None));
        self.close_serial_link(outcome)
    }

    /// Relays a microcontroller that is a server to the first worker that connects to `address` until either closes
    /// the link, and returns the job's result. `on_listening` receives the bound address.
    pub fn listen(mut self, address: &str, on_listening: impl FnOnce(&str)) -> Result<()> {
        let outcome = self.cluster.bind_bootstrap(address, None).and_then(|bootstrap| {
            on_listening(bootstrap.address.as_str());
            let mut link = self.wait_for_worker(&bootstrap.listener)?;
            let worker = Identity { role: Role::Worker, rank: 0, address: Address::new(link.peer())? };
            self.relay_frames(&mut link, &worker, Some(&bootstrap.listener))
        });
        self.close_serial_link(outcome)
    }

    /// A worker sends a greeting as soon as its link is open, and a server does not.
    fn wait_for_greeting(&mut self) -> Result<()> {
        let mut deadline = Deadline::new(Instant::now(), self.cluster.timeouts.heartbeat);
        while !self.serial_link.has_frame() {
            let has_time_remaining = deadline.poll_timeout().is_some();
            ensure!(
                has_time_remaining,
                Mismatch,
                "{} sent no worker's greeting: bind an address if it is a server",
                self.name
            );
            self.poll_links(None)?;
        }
        Ok(())
    }

    /// Connects on another thread, because this one must send the serial link's heartbeats.
    fn connect_to_server(&mut self, address: &str) -> Result<(Connection, Identity)> {
        let server = Identity { role: Role::Server, rank: 0, address: Address::new(address)? };
        let (cluster, peer, serial_error) = (self.cluster.clone(), server.clone(), Arc::new(OnceLock::<Error>::new()));
        let interrupt: Interrupt = Arc::new({
            let serial_error = serial_error.clone();
            move || serial_error.get().cloned().map_or(Ok(()), Err)
        });
        let connect_thread = crate::threads::spawn_thread("embersync-connect", move || {
            cluster.wait_for_name(peer.address.as_str(), Some(&interrupt))?;
            let network = cluster.create_network(&cluster.find_secret(peer.address.as_str())?)?;
            connect_with_retry(&network, &peer, cluster.timeouts, Some(&interrupt))
        })?;
        while !connect_thread.is_finished() {
            self.poll_links(None).map_err(|cause| serial_error.get_or_init(|| cause).clone())?;
        }
        Ok((connect_thread.join().unwrap_or_else(|_| Err(error!(Io, "the connecting thread panicked")))?, server))
    }

    fn wait_for_worker(&mut self, listener: &Listener) -> Result<Connection> {
        listener.wake_on_accept(self.waiter.waker());
        let (mut deadline, mut pending_links) = (RetryDeadline::new(self.cluster.timeouts, None), Vec::new());
        loop {
            ensure!(!self.serial_link.has_frame(), Mismatch, "{} is a worker: connect it to a server", self.name);
            pending_links.extend(std::iter::from_fn(|| listener.accept()));
            for mut link in std::mem::take(&mut pending_links) {
                match Greeting::receive(&mut link) {
                    Ok(Some(Greeting::LONE_WORKER)) => {
                        return send_greeting(&mut self.serial_link, Greeting::LONE_WORKER).map(|_| link);
                    }
                    Ok(None) => pending_links.push(link),
                    _ => link.close(&self.create_rejection()),
                }
            }
            deadline.check(format_args!("a worker to join {}", self.name))?;
            self.poll_links(None)?;
        }
    }

    fn create_rejection(&self) -> Error {
        error!(Mismatch, "{} serves one worker over one link, and no reader, cache or status", self.name)
    }

    /// Forwards frames in both directions until a link ends, closes `peer_link` with the cause, and returns the job's
    /// result.
    fn relay_frames(&mut self, peer_link: &mut Connection, peer: &Identity, listener: Option<&Listener>) -> Result<()> {
        let mut progress = JobProgress::default();
        let cause = loop {
            let forwarded_from_serial = forward_frames(&mut self.serial_link, peer_link, &mut progress)
                .map_err(|cause| self.add_error_context(&cause));
            let forwarded = forwarded_from_serial.and_then(|()| {
                forward_frames(peer_link, &mut self.serial_link, &mut progress)
                    .map_err(|cause| cause.context(format_args!("lost {peer}")))
            });
            while let Some(mut extra_link) = listener.and_then(Listener::accept) {
                extra_link.close(&self.create_rejection());
            }
            if let Err(cause) = forwarded.and_then(|()| self.poll_links(Some(peer_link))) {
                break cause;
            }
        };
        peer_link.close(&cause);
        match progress.failure {
            Some(failure) => Err(failure.context("the job failed")),
            None if cause.kind() != ErrorKind::Closed => Err(cause),
            None if progress.has_finished => Ok(()),
            None => Err(error!(PeerLost, "the job did not finish: {cause}")),
        }
    }

    /// Waits for either link, and runs the serial link's timers.
    fn poll_links(&mut self, peer_link: Option<&Connection>) -> Result<()> {
        // A pending write has already blocked for the stream's timeout.
        let has_pending_write = self.serial_link.has_pending_writes();
        let poll_interval = INTERRUPT_INTERVAL.min(self.serial_link.link_parameters().heartbeat / 20);
        self.waiter.wait(peer_link, if has_pending_write { Duration::ZERO } else { poll_interval });
        self.serial_link.poll(self.start.elapsed()).map(drop).map_err(|cause| self.add_error_context(&cause))
    }

    fn add_error_context(&self, cause: &Error) -> Error {
        cause.context(&self.name)
    }

    /// Closes the serial link with `outcome`, and waits until the close is delivered or times out.
    fn close_serial_link(mut self, outcome: Result<()>) -> Result<()> {
        self.serial_link.close(outcome.as_ref().err().unwrap_or(&error!(Closed, "the host has closed the link")));
        while !self.serial_link.is_finished() {
            // The error only reports that the link is closed.
            let _ = self.poll_links(None);
        }
        outcome
    }
}

impl std::fmt::Debug for Bridge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bridge").field("name", &self.name).finish_non_exhaustive()
    }
}

/// The job's state according to the forwarded frames. A link can close cleanly even if the job has failed.
#[derive(Default)]
struct JobProgress {
    has_finished: bool,
    failure: Option<Error>,
}

impl JobProgress {
    fn record_frame(&mut self, frame: &[u8]) {
        match (decode_request(frame), decode_reply(frame)) {
            (Ok(Request::Finish), _) => self.has_finished = true,
            (Ok(Request::Fail(error)), _) | (_, Ok(Reply::Failed(error))) => {
                self.failure.get_or_insert_with(|| error.to_error());
            }
            _ => {}
        }
    }
}

/// Forwards the frames for which `destination` has capacity. Only a failure of `source` is an error, so that the last
/// frames received by a failed `destination` are still forwarded in the other direction.
fn forward_frames(source: &mut dyn Link, destination: &mut dyn Link, progress: &mut JobProgress) -> Result<()> {
    while let Some(frame) = source.peek()? {
        progress.record_frame(frame);
        if destination.send(frame) != Ok(true) {
            break;
        }
        source.release();
    }
    let _ = destination.flush();
    Ok(())
}
