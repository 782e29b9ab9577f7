//! Adapts a blocking byte stream to the non-blocking traits that a link polls.

use std::io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
use std::io::{Read, Write};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use embedded_io::ErrorKind;

use crate::Result;
use crate::transport::Waker;

const CHUNK_BYTES: usize = 4096;
const MAX_CHUNKS: usize = 64;

pub(super) struct SerialStream {
    chunks: Receiver<Vec<u8>>,
    /// The unread bytes of the oldest chunk.
    unread: Vec<u8>,
    output: Box<dyn Write + Send>,
}

fn is_transient(cause: &std::io::Error) -> bool {
    matches!(cause.kind(), Interrupted | TimedOut | WouldBlock)
}

impl SerialStream {
    /// Starts the thread that reads `input`. It wakes `waker` for each chunk and at the end of the stream.
    pub(super) fn new(
        mut input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
        waker: Waker,
    ) -> Result<Self> {
        let (sender, chunks) = sync_channel(MAX_CHUNKS);
        crate::threads::spawn_thread("embersync-serial", move || {
            let mut bytes = [0; CHUNK_BYTES];
            loop {
                let byte_count = match input.read(&mut bytes) {
                    Ok(byte_count @ 1..) => byte_count,
                    // Sending an empty chunk detects a dropped receiver.
                    Err(cause) if is_transient(&cause) => 0,
                    _ => break,
                };
                if sender.send(bytes[..byte_count].to_vec()).is_err() {
                    return;
                }
                waker.wake();
            }
            drop(sender);
            waker.wake();
        })?;
        Ok(Self { chunks, unread: Vec::new(), output: Box::new(output) })
    }
}

impl embedded_io::ErrorType for SerialStream {
    type Error = ErrorKind;
}

impl embedded_io::ReadReady for SerialStream {
    fn read_ready(&mut self) -> Result<bool, ErrorKind> {
        while self.unread.is_empty() {
            match self.chunks.try_recv() {
                Ok(chunk) => self.unread = chunk,
                Err(TryRecvError::Empty) => return Ok(false),
                Err(TryRecvError::Disconnected) => return Err(ErrorKind::BrokenPipe),
            }
        }
        Ok(true)
    }
}

impl embedded_io::Read for SerialStream {
    fn read(&mut self, bytes: &mut [u8]) -> Result<usize, ErrorKind> {
        let byte_count = bytes.len().min(self.unread.len());
        bytes[..byte_count].copy_from_slice(self.unread.drain(..byte_count).as_slice());
        if byte_count == 0 { Err(ErrorKind::Interrupted) } else { Ok(byte_count) }
    }
}

impl embedded_io::WriteReady for SerialStream {
    fn write_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(true)
    }
}

impl embedded_io::Write for SerialStream {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        self.output
            .write(bytes)
            .map_err(|cause| if is_transient(&cause) { ErrorKind::Interrupted } else { ErrorKind::Other })
    }

    fn flush(&mut self) -> Result<(), ErrorKind> {
        Ok(())
    }
}
