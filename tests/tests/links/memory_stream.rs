//! An in-memory byte stream that a test can delay, fragment, corrupt and disconnect.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use embedded_io::{ErrorKind, ErrorType, Read, ReadReady, Write, WriteReady};
use embersync_core::link::{Settings, StreamLink};
use embersync_core::memory::{Buffer, Heap, Memory};

pub(crate) type SimulatedLink = StreamLink<SimulatedStream, Buffer<'static, u64>>;

pub(crate) struct SimulatedConnection {
    /// The bytes that each endpoint has written and the other has not read.
    pub(crate) bytes: [VecDeque<u8>; 2],
    pub(crate) capacity: usize,
    /// The maximum number of bytes that one read or write transfers.
    pub(crate) max_chunk_len: usize,
    pub(crate) is_disconnected: bool,
}

pub(crate) struct SimulatedStream {
    connection: Rc<RefCell<SimulatedConnection>>,
    side: usize,
}

pub(crate) fn create_connection(
    capacity: usize,
    max_chunk_len: usize,
) -> (Rc<RefCell<SimulatedConnection>>, [SimulatedStream; 2]) {
    let connection = Rc::new(RefCell::new(SimulatedConnection {
        bytes: Default::default(),
        capacity,
        max_chunk_len,
        is_disconnected: false,
    }));
    (connection.clone(), [0, 1].map(|side| SimulatedStream { connection: connection.clone(), side }))
}

pub(crate) fn create_link(stream: SimulatedStream, settings: Settings) -> SimulatedLink {
    StreamLink::new(stream, settings, &mut Memory::growable(Heap::new(usize::MAX))).unwrap()
}

impl ErrorType for SimulatedStream {
    type Error = ErrorKind;
}

impl ReadReady for SimulatedStream {
    fn read_ready(&mut self) -> Result<bool, ErrorKind> {
        let connection = self.connection.borrow();
        Ok(connection.is_disconnected || !connection.bytes[1 - self.side].is_empty())
    }
}

impl Read for SimulatedStream {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ErrorKind> {
        assert!(self.read_ready()? && !buffer.is_empty(), "this read would block");
        let connection = &mut *self.connection.borrow_mut();
        let len = buffer.len().min(connection.max_chunk_len);
        Ok(std::io::Read::read(&mut connection.bytes[1 - self.side], &mut buffer[..len]).unwrap())
    }
}

impl WriteReady for SimulatedStream {
    fn write_ready(&mut self) -> Result<bool, ErrorKind> {
        let connection = self.connection.borrow();
        Ok(connection.is_disconnected || connection.bytes[self.side].len() < connection.capacity)
    }
}

impl Write for SimulatedStream {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        assert!(self.write_ready()? && !bytes.is_empty(), "this write would block");
        let connection = &mut *self.connection.borrow_mut();
        if connection.is_disconnected {
            return Err(ErrorKind::BrokenPipe);
        }
        let len =
            bytes.len().min(connection.max_chunk_len).min(connection.capacity - connection.bytes[self.side].len());
        connection.bytes[self.side].extend(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> Result<(), ErrorKind> {
        panic!("a flush would block");
    }
}
