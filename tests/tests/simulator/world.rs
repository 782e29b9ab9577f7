//! Virtual time, processes, and connections that delay data, split it and reset.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use embedded_io::{ErrorKind, ErrorType, Read, ReadReady, Write, WriteReady};
use embersync::Result;
use embersync_core::time::Now;
use embersync_tests::random::Random;

/// Processes wake at multiples of this, so that events close in time are handled together.
const TICK_NANOS: u64 = 100_000;

/// The latency and fragmentation of all connections.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NetworkConditions {
    pub(crate) max_delay: Duration,
    /// The maximum bytes that one read or write transfers.
    pub(crate) max_chunk_len: u64,
}

/// A fault to inject into a job.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// A connection is reset and loses its in-flight data. The client can reconnect.
    Reset,
    /// A connection drops all data permanently.
    Partition,
    Kill(usize),
    Freeze(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    Running,
    Killed,
    Frozen,
    Exited(Result<()>),
}

pub(crate) type Program = Pin<Box<dyn Future<Output = Result<()>>>>;

pub(crate) struct World {
    now: Cell<Now>,
    random: RefCell<Random>,
    network: NetworkConditions,
    wakeups: RefCell<BinaryHeap<Reverse<(Now, usize)>>>,
    pub(crate) states: RefCell<Vec<State>>,
    /// For each process, the incoming connections that it has not accepted.
    backlogs: RefCell<Vec<Vec<Rc<SimulatedConnection>>>>,
    connections: RefCell<Vec<Rc<SimulatedConnection>>>,
    /// The time of the first fault other than a reset, and the processes that it affected.
    pub(crate) first_fault: RefCell<Option<(Now, Vec<usize>)>>,
}

/// A logical connection between a client and a server process. Each reconnect creates a new stream.
pub(crate) struct SimulatedConnection {
    pub(crate) endpoints: [usize; 2],
    pub(crate) is_partitioned: Cell<bool>,
    stream: RefCell<Rc<Stream>>,
    /// The server's socket of the newest stream, until that process accepts it.
    pub(crate) unaccepted_socket: Cell<Option<Socket>>,
}

/// Bytes and their arrival time. An empty chunk marks the end of the stream.
type Chunk = (Now, VecDeque<u8>);

#[derive(Default)]
struct Stream {
    /// Indexed by the endpoint that reads them.
    chunks: [RefCell<VecDeque<Chunk>>; 2],
    is_broken: Cell<bool>,
    drops_data: Cell<bool>,
}

pub(crate) struct Socket {
    world: Rc<World>,
    stream: Rc<Stream>,
    endpoint: usize,
    peer: usize,
}

impl World {
    pub(crate) fn new(seed: u64, process_count: usize, network: NetworkConditions) -> Rc<Self> {
        Rc::new(Self {
            now: Cell::default(),
            random: RefCell::new(Random(seed)),
            network,
            wakeups: RefCell::new((0..process_count).map(|process| Reverse((Now::ZERO, process))).collect()),
            states: RefCell::new(vec![State::Running; process_count]),
            backlogs: RefCell::new(vec![Vec::new(); process_count]),
            connections: RefCell::default(),
            first_fault: RefCell::default(),
        })
    }

    pub(crate) fn now(&self) -> Now {
        self.now.get()
    }

    pub(crate) fn sample_below(&self, bound: u64) -> u64 {
        self.random.borrow_mut().next_below(bound)
    }

    pub(crate) fn sample_duration(&self, max_duration: Duration) -> Duration {
        Duration::from_nanos(self.sample_below(max_duration.as_nanos() as u64 + 1))
    }

    pub(crate) fn wake(&self, process: usize, time: Now) {
        let tick = (time.max(self.now()).as_nanos() as u64 + 1).next_multiple_of(TICK_NANOS);
        self.wakeups.borrow_mut().push(Reverse((Duration::from_nanos(tick), process)));
    }

    /// Lets other processes run until this one is woken.
    pub(crate) async fn yield_now() {
        let mut has_yielded = false;
        std::future::poll_fn(
            |_| if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
    }

    pub(crate) fn create_connection(
        self: &Rc<Self>,
        client: usize,
        server: usize,
    ) -> (Rc<SimulatedConnection>, Socket) {
        let connection = SimulatedConnection {
            endpoints: [client, server],
            is_partitioned: Cell::new(false),
            stream: RefCell::default(),
            unaccepted_socket: Cell::new(None),
        };
        let connection = Rc::new(connection);
        self.connections.borrow_mut().push(connection.clone());
        self.backlogs.borrow_mut()[server].push(connection.clone());
        (connection.clone(), self.connect(&connection))
    }

    /// Opens a new stream on `connection`, and returns the client's socket.
    pub(crate) fn connect(self: &Rc<Self>, connection: &SimulatedConnection) -> Socket {
        let stream = Rc::new(Stream { drops_data: connection.is_partitioned.clone(), ..Stream::default() });
        let create_socket = |endpoint: usize| Socket {
            world: self.clone(),
            stream: stream.clone(),
            endpoint,
            peer: connection.endpoints[1 - endpoint],
        };
        connection.stream.replace(stream.clone());
        connection.unaccepted_socket.set(Some(create_socket(1)));
        self.wake(connection.endpoints[1], self.now());
        create_socket(0)
    }

    pub(crate) fn accept(&self, process: usize) -> Vec<Rc<SimulatedConnection>> {
        std::mem::take(&mut self.backlogs.borrow_mut()[process])
    }

    /// Whether `process` would refuse a connection.
    pub(crate) fn has_terminated(&self, process: usize) -> bool {
        matches!(self.states.borrow()[process], State::Killed | State::Exited(_))
    }

    /// Runs until no process is running, and injects each of `faults` before the poll with its index. Returns the poll
    /// count.
    pub(crate) fn run(&self, programs: Vec<Program>, faults: &[(u64, Fault)], limit: Now) -> u64 {
        let mut programs: Vec<_> = programs.into_iter().map(Some).collect();
        let (mut poll_count, mut last_wakeup) = (0, None);
        while self.states.borrow().contains(&State::Running) {
            let Reverse(wakeup @ (now, process)) =
                self.wakeups.borrow_mut().pop().expect("every process is blocked with no wakeup scheduled");
            assert!(now < limit, "the job hangs: {:?}", self.states);
            if last_wakeup.replace(wakeup) == Some(wakeup) {
                continue;
            }
            self.now.set(now);
            faults
                .iter()
                .filter(|(poll_index, _)| *poll_index == poll_count)
                .for_each(|&(_, fault)| self.inject_fault(fault, &mut programs));
            poll_count += 1;
            let is_running = self.states.borrow()[process] == State::Running;
            if let (true, Some(program)) = (is_running, &mut programs[process])
                && let Poll::Ready(outcome) = program.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                (self.states.borrow_mut()[process], programs[process]) = (State::Exited(outcome), None);
            }
        }
        // Breaks the reference cycle from the world through an unaccepted socket back to the world.
        self.connections.take().iter().for_each(|connection| connection.unaccepted_socket.set(None));
        poll_count
    }

    fn inject_fault(&self, fault: Fault, programs: &mut [Option<Program>]) {
        let connections = self.connections.borrow();
        let connection = connections.get(self.sample_below(connections.len() as u64) as usize);
        let targets = match (fault, connection) {
            (Fault::Reset, Some(connection)) => {
                connection.stream.borrow().is_broken.set(true);
                return connection.endpoints.iter().for_each(|&endpoint| {
                    self.wake(endpoint, self.now() + self.sample_duration(self.network.max_delay))
                });
            }
            (Fault::Partition, Some(connection)) => {
                connection.is_partitioned.set(true);
                connection.stream.borrow().drops_data.set(true);
                connection.endpoints.to_vec()
            }
            (Fault::Kill(target), _) if !self.has_terminated(target) => {
                (self.states.borrow_mut()[target], programs[target]) = (State::Killed, None);
                vec![target]
            }
            (Fault::Freeze(target), _) if !self.has_terminated(target) => {
                self.states.borrow_mut()[target] = State::Frozen;
                vec![target]
            }
            _ => return,
        };
        self.first_fault.borrow_mut().get_or_insert((self.now(), targets));
    }
}

impl Socket {
    /// Whether a read would not block.
    pub(crate) fn is_readable(&self) -> bool {
        let next = self.stream.chunks[self.endpoint].borrow().front().map(|(arrival, _)| *arrival);
        self.stream.is_broken.get() || next.is_some_and(|arrival| arrival <= self.world.now())
    }

    fn enqueue(&self, bytes: &[u8]) {
        if self.stream.drops_data.get() {
            return;
        }
        let mut chunks = self.stream.chunks[1 - self.endpoint].borrow_mut();
        let arrival = self.world.now() + self.world.sample_duration(self.world.network.max_delay);
        match chunks.back_mut() {
            // A stream preserves order, so these bytes arrive with the earlier, slower ones.
            Some((previous_arrival, chunk)) if *previous_arrival >= arrival && !bytes.is_empty() => chunk.extend(bytes),
            last => {
                let arrival = last.map_or(arrival, |(previous_arrival, _)| arrival.max(*previous_arrival));
                chunks.push_back((arrival, bytes.iter().copied().collect()));
                self.world.wake(self.peer, arrival);
            }
        }
    }

    fn sample_chunk_len(&self, max_len: usize) -> Result<usize, ErrorKind> {
        let chunk_len = max_len.min(1 + self.world.sample_below(self.world.network.max_chunk_len) as usize);
        if self.stream.is_broken.get() { Err(ErrorKind::ConnectionReset) } else { Ok(chunk_len) }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.enqueue(&[]);
    }
}

impl ErrorType for Socket {
    type Error = ErrorKind;
}

impl ReadReady for Socket {
    fn read_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(self.is_readable())
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ErrorKind> {
        let (max_len, mut chunks) =
            (self.sample_chunk_len(buffer.len())?, self.stream.chunks[self.endpoint].borrow_mut());
        let (_, chunk) = chunks.front_mut().expect("a read must follow `read_ready`");
        let byte_count = std::io::Read::read(chunk, &mut buffer[..max_len]).unwrap();
        if chunk.is_empty() && byte_count > 0 {
            chunks.pop_front();
        }
        Ok(byte_count)
    }
}

impl WriteReady for Socket {
    fn write_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(true)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        self.sample_chunk_len(bytes.len()).inspect(|&count| self.enqueue(&bytes[..count]))
    }

    fn flush(&mut self) -> Result<(), ErrorKind> {
        Ok(())
    }
}
