//! Serves a link without holding the shard's lock during TCP or TLS I/O.
//!
//! Core's [`wire::serve`] interleaves calls of the server with calls of the link, which may read or write a socket and
//! run TLS. Here it gets a [`StagedLink`] instead, which holds one frame or one send buffer that was borrowed from the
//! real link before locking. The release or commit that it records is applied after unlocking.

use embersync_core::link::Link;
use embersync_core::scheduler::NamedLink;
use embersync_core::wire;

use crate::local_server::LocalServer;
use crate::transport::{Connection, TransportKind};
use crate::{Error, Result};

/// The maximum number of requests that one call of [`serve_staged`] handles, so that no peer starves the others.
const MAX_REQUESTS_PER_CALL: usize = 64;

/// The result of serving a link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkProgress {
    /// Whether a request was handled or a reply was sent.
    pub(crate) has_progress: bool,
    /// Whether the peer has finished and has been sent its last reply.
    pub(crate) has_peer_left: bool,
}

/// Moves requests from `link` to `server`, and replies back, for `peer`. Errors are those of [`wire::serve`].
#[inline]
pub(crate) fn serve_link(server: &LocalServer, peer: usize, link: &mut NamedLink<Connection>) -> Result<LinkProgress> {
    if link.link.transport_kind() != TransportKind::Shm {
        return serve_staged(server, peer, link);
    }
    // Shared memory transfers frames without I/O. Staging would only add locking to a step of a few microseconds.
    let mut server = server.lock();
    let has_progress = wire::serve(&mut server, peer, link)?;
    Ok(LinkProgress { has_progress, has_peer_left: server.has_left(peer) })
}

/// Serves `link`, and calls it only while `server` is unlocked.
fn serve_staged(server: &LocalServer, peer: usize, link: &mut impl Link) -> Result<LinkProgress> {
    let max_frame = link.max_frame();
    let mut session = LinkSession { server, peer, max_frame, required_len: None, progress: LinkProgress::default() };
    let result = session.exchange_frames(link);
    if result.is_err() && server.lock().failure().is_some() {
        // The pending reply is now the job's failure. Sending it is best effort, because the link may be the cause.
        let _ = session.serve_input(StagedInput::Empty);
        let _ = (session.send_replies(link), link.flush());
    }
    result.map(|()| session.progress)
}

/// The state of one call of [`serve_staged`].
struct LinkSession<'a> {
    server: &'a LocalServer,
    peer: usize,
    max_frame: usize,
    /// The length of the reply frame for which the server last had no buffer.
    required_len: Option<usize>,
    progress: LinkProgress,
}

impl LinkSession<'_> {
    fn exchange_frames(&mut self, link: &mut impl Link) -> Result<()> {
        self.serve_input(StagedInput::Empty).result?;
        for _ in 0..MAX_REQUESTS_PER_CALL {
            self.send_replies(link)?;
            if self.progress.has_peer_left {
                break;
            }
            let Some(frame) = link.peek().transpose() else { break };
            let output = self.serve_input(frame.map_or_else(StagedInput::Error, StagedInput::Frame));
            if output.is_released {
                link.release();
            }
            output.result?;
            if !output.is_released {
                break;
            }
        }
        // A peer's last reply may be pending after the last iteration; `has_progress` then causes another call.
        link.flush().map(drop).or_else(|cause| self.serve_input(StagedInput::Error(cause)).result)
    }

    /// Sends reply frames until none is pending or `link` is full.
    fn send_replies(&mut self, link: &mut impl Link) -> Result<()> {
        while let Some(buffer) = self.required_len.and_then(|len| link.reserve(len).transpose()) {
            let output = self.serve_input(buffer.map_or_else(StagedInput::Error, StagedInput::Buffer));
            if let Some(len) = output.committed_len {
                link.commit(len);
            }
            output.result?;
        }
        Ok(())
    }

    /// Runs the server on `input`, with the lock held.
    fn serve_input(&mut self, input: StagedInput<'_>) -> StagedOutput {
        let output = StagedOutput { result: Ok(()), is_released: false, committed_len: None };
        let mut link = StagedLink { input, output, max_frame: self.max_frame, required_len: None };
        let mut server = self.server.lock();
        let result = wire::serve(&mut server, self.peer, &mut link);
        self.progress.has_peer_left = server.has_left(self.peer);
        drop(server);
        self.required_len = link.required_len;
        StagedOutput { result: result.map(|has_progress| self.progress.has_progress |= has_progress), ..link.output }
    }
}

/// The frame, buffer or error obtained from the real link before locking.
enum StagedInput<'a> {
    Empty,
    Frame(&'a [u8]),
    Buffer(&'a mut [u8]),
    Error(Error),
}

/// The server's result, and the release or commit to apply to the real link after unlocking.
struct StagedOutput {
    result: Result<()>,
    is_released: bool,
    committed_len: Option<usize>,
}

/// A link that performs no I/O, and transfers at most one frame.
struct StagedLink<'a> {
    input: StagedInput<'a>,
    output: StagedOutput,
    max_frame: usize,
    /// The length of the last reservation, if it failed.
    required_len: Option<usize>,
}

impl StagedLink<'_> {
    fn check_error(&self) -> Result<()> {
        if let StagedInput::Error(cause) = &self.input { Err(cause.clone()) } else { Ok(()) }
    }
}

impl Link for StagedLink<'_> {
    fn max_frame(&self) -> usize {
        self.max_frame
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.check_error()?;
        let buffer = if let StagedInput::Buffer(buffer) = &mut self.input { buffer.get_mut(..len) } else { None };
        self.required_len = buffer.is_none().then_some(len);
        Ok(buffer)
    }

    fn commit(&mut self, len: usize) {
        if matches!(self.input, StagedInput::Buffer(_)) {
            (self.input, self.output.committed_len) = (StagedInput::Empty, Some(len));
        }
    }

    fn flush(&mut self) -> Result<bool> {
        self.check_error().map(|()| true)
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        self.check_error()?;
        Ok(if let StagedInput::Frame(frame) = self.input { Some(frame) } else { None })
    }

    fn release(&mut self) {
        if matches!(self.input, StagedInput::Frame(_)) {
            (self.input, self.output.is_released) = (StagedInput::Empty, true);
        }
    }
}

#[cfg(test)]
mod tests {
    use embersync_core::link::MemoryLink;
    use embersync_core::memory::{Heap, Memory};
    use embersync_core::server::{Server, ServerConfig};
    use embersync_core::wire::LinkPort;
    use embersync_core::worker::{Call, Pull, Worker};

    use super::*;
    use crate::config::JobConfig;
    use crate::{Init, Limits, TableSpec};

    /// A link that panics if it is used while `server` is locked.
    struct LockCheckingLink<'a> {
        link: MemoryLink,
        server: &'a LocalServer,
    }

    impl LockCheckingLink<'_> {
        fn get_checked_link(&mut self) -> &mut MemoryLink {
            assert!(!self.server.is_locked(), "link I/O while the shard is locked");
            &mut self.link
        }
    }

    impl Link for LockCheckingLink<'_> {
        fn max_frame(&self) -> usize {
            self.link.max_frame()
        }

        fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
            self.get_checked_link().reserve(len)
        }

        fn commit(&mut self, len: usize) {
            self.get_checked_link().commit(len);
        }

        fn flush(&mut self) -> Result<bool> {
            self.get_checked_link().flush()
        }

        fn peek(&mut self) -> Result<Option<&[u8]>> {
            self.get_checked_link().peek()
        }

        fn release(&mut self) {
            self.get_checked_link().release();
        }
    }

    #[test]
    fn replies_and_failures_are_sent_without_the_lock() -> Result<()> {
        let create_memory = || Memory::growable(Heap::new(usize::MAX));
        let server = LocalServer::new(Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?, || {});
        let mut worker = Worker::new(JobConfig::default().build_worker_config(Some(0), 1, 1), create_memory())?;
        // The pulled rows take many more frames than the link holds.
        let (client_link, server_link) = MemoryLink::pair(256, 2);
        let (mut ports, mut link) = ([LinkPort(client_link)], LockCheckingLink { link: server_link, server: &server });
        let mut poll_count = 0;
        let mut poll_server = |_: &mut [LinkPort<MemoryLink>; 1]| {
            poll_count += 1;
            assert!(poll_count < 10_000, "no progress");
            let _ = serve_staged(&server, 0, &mut link);
            Ok(())
        };

        let spec = TableSpec::hashed(8).init(Init::Constant(0.5));
        let table = worker.declare("items", &spec)?.wait(&mut ports, &mut poll_server)?;
        let (ids, mut rows) = (Vec::from_iter(0..300), vec![0.0; 300 * 8]);
        worker.pull(&mut [Pull::new(table, &ids, &mut rows)])?.wait(&mut ports, &mut poll_server)?;
        assert_eq!(rows, vec![0.5; 300 * 8]);

        server.lock().fail(crate::error!(Io, "injected failure"));
        let cause = worker.declare("users", &spec)?.wait(&mut ports, &mut poll_server).unwrap_err();
        assert!(cause.message().contains("injected failure"), "{cause}");
        Ok(())
    }
}
