//! Compares the transfer time of a step's bytes on raw links between two processes with a blocking socket.
//!
//! `cargo bench --bench links` measures the default options, an idle server and a server with 8 workers.
//! `cargo bench --bench links -- 64:512 128:1024` measures other frame and window sizes, in KiB.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use embersync::net::{Connection, Encryption, Link, Network, Options, Secret, Transport, TransportKind, Waiter};
use embersync_tests::timing::compute_median;

const TRANSPORT_KINDS: [TransportKind; 3] = [TransportKind::Shm, TransportKind::Tcp, TransportKind::Tls];
const TIMEOUT: Duration = Duration::from_secs(10);

/// The number of distinct ids in a step, and the size of one row.
#[derive(Clone, Copy)]
struct StepSize {
    id_count: usize,
    row_bytes: usize,
}

const REFERENCE: StepSize = StepSize { id_count: 7150, row_bytes: 64 * 4 };
const SMALL: StepSize = StepSize { id_count: 64, row_bytes: 16 * 4 };

impl StepSize {
    fn reply_bytes(self) -> usize {
        self.id_count * self.row_bytes
    }

    /// A request contains the gradients of one step and the ids of the next.
    fn request_bytes(self) -> usize {
        self.reply_bytes() + self.id_count * 8
    }
}

/// Sends and receives messages, copying each byte once. The last frame of a message starts with the length of the
/// expected reply, and all other frames start with 0.
struct Peer {
    link: Connection,
    unsent_bytes: usize,
    received_bytes: usize,
}

impl Peer {
    fn new(link: Connection) -> Self {
        Self { link, unsent_bytes: 0, received_bytes: 0 }
    }

    fn send_message(&mut self, source: &[u8], reply_len: usize) -> embersync::Result<()> {
        while self.unsent_bytes > 0 {
            let len = self.unsent_bytes.min(self.link.max_frame() - 8);
            let Some(buffer) = self.link.reserve(8 + len)? else { break };
            self.unsent_bytes -= len;
            buffer[..8].copy_from_slice(&(if self.unsent_bytes == 0 { reply_len as u64 } else { 0 }).to_le_bytes());
            buffer[8..].copy_from_slice(&source[self.unsent_bytes..][..len]);
            self.link.commit(8 + len);
        }
        self.link.flush().map(drop)
    }

    fn receive_message(&mut self, sink: &mut [u8]) -> embersync::Result<Option<usize>> {
        while let Some((header, bytes)) = self.link.peek()?.and_then(<[u8]>::split_first_chunk) {
            let reply_len = u64::from_le_bytes(*header) as usize;
            sink[self.received_bytes..][..bytes.len()].copy_from_slice(bytes);
            self.received_bytes = if reply_len == 0 { self.received_bytes + bytes.len() } else { 0 };
            self.link.release();
            if reply_len != 0 {
                return Ok(Some(reply_len));
            }
        }
        Ok(None)
    }
}

fn run_server() -> ! {
    let options = Options { max_frame: 1 << 20, window: 16 << 20, ..Options::default() };
    let listener = Network::new(&Secret::from_env().unwrap().unwrap(), options).unwrap().listen("127.0.0.1:0").unwrap();
    println!("{}", listener.address());
    thread::spawn(|| std::process::exit(std::io::stdin().read(&mut [0]).map_or(1, |_| 0)));
    let (mut waiter, mut peers) = (Waiter::new().unwrap(), Vec::<Peer>::new());
    let (source, mut sink) = (vec![1; REFERENCE.request_bytes()], vec![1; REFERENCE.request_bytes()]);
    listener.wake_on_accept(waiter.waker());
    loop {
        waiter.wait(peers.iter().map(|peer| &peer.link), TIMEOUT);
        peers.extend(std::iter::from_fn(|| listener.accept()).map(Peer::new));
        peers.retain_mut(|peer| {
            let request = peer.receive_message(&mut sink).map(|reply_len| peer.unsent_bytes += reply_len.unwrap_or(0));
            request.and_then(|()| peer.send_message(&source, 1)).is_ok()
        });
    }
}

struct Server {
    process: Child,
    address: String,
    secret: Secret,
}

impl Server {
    fn spawn_process() -> Self {
        let secret = Secret::generate().unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg("serve").env(Secret::VARIABLE, secret.expose()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let address = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address, secret }
    }

    fn create_network(&self, kind: TransportKind, sizes: Options) -> Network {
        let transport = if kind == TransportKind::Shm { Transport::Shm } else { Transport::Tcp };
        let encryption = if kind == TransportKind::Tls { Encryption::Always } else { Encryption::Never };
        Network::new(&self.secret, Options { transport, encryption, ..sizes }).unwrap()
    }

    /// Connects to the server, and returns a closure that runs one step.
    fn create_step(&self, kind: TransportKind, sizes: Options, step_size: StepSize) -> impl FnMut() + use<> {
        let mut peer = Peer::new(self.create_network(kind, sizes).connect(&self.address, TIMEOUT).unwrap());
        let (mut waiter, source, mut sink) =
            (Waiter::new().unwrap(), vec![1; step_size.request_bytes()], vec![1; step_size.reply_bytes()]);
        move || {
            peer.unsent_bytes = step_size.request_bytes();
            loop {
                peer.send_message(&source, step_size.reply_bytes()).unwrap();
                assert!(waiter.wait([&peer.link], TIMEOUT));
                if peer.receive_message(&mut sink).unwrap().is_some() {
                    return;
                }
            }
        }
    }

    /// Reads the total CPU time of the server's threads from Linux's `/proc`.
    fn read_cpu_time(&self) -> Duration {
        let read_cpu_nanos = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("schedstat"))
                .unwrap()
                .split(' ')
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        let tasks = fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        Duration::from_nanos(tasks.map(|task| read_cpu_nanos(task.unwrap())).sum())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // `wait` first closes the server's standard input, which makes it exit.
        self.process.wait().unwrap();
    }
}

/// Returns a closure that sends ids, receives rows, sends gradients and receives an acknowledgement on a blocking
/// socket.
fn create_blocking_step(step_size: StepSize) -> impl FnMut() {
    let exchange_messages = move |mut socket: &TcpStream, bytes: &mut [u8], sends_first: bool| {
        for (index, len) in
            [step_size.id_count * 8, step_size.reply_bytes(), step_size.request_bytes(), 8].into_iter().enumerate()
        {
            match (index % 2 == 0) == sends_first {
                true => socket.write_all(&bytes[..len])?,
                false => socket.read_exact(&mut bytes[..len])?,
            }
        }
        std::io::Result::Ok(())
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (client, (server, _)) =
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap());
    [&client, &server].map(|socket| socket.set_nodelay(true)).into_iter().for_each(Result::unwrap);
    let [mut client_buffer, mut server_buffer] = [(); 2].map(|()| vec![1; step_size.request_bytes()]);
    thread::spawn(move || while exchange_messages(&server, &mut server_buffer, false).is_ok() {});
    move || exchange_messages(&client, &mut client_buffer, true).unwrap()
}

/// Calls `step` repeatedly for `duration`, and returns the time of each call.
fn time_steps(duration: Duration, mut step: impl FnMut()) -> Vec<Duration> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < duration {
        let step_start = Instant::now();
        step();
        times.push(step_start.elapsed());
    }
    times
}

fn measure_median_micros(step: impl FnMut()) -> f64 {
    compute_median(time_steps(Duration::from_millis(60), step).iter().map(|time| time.as_secs_f64() * 1e6))
}

/// Returns the median of each metric over several rounds, because background load can last for a whole round.
fn measure_medians(mut measure_round: impl FnMut() -> Vec<f64>) -> Vec<f64> {
    let rounds: Vec<_> = (0..5).map(|_| measure_round()).collect();
    (0..rounds[0].len()).map(|index| compute_median(rounds.iter().map(|round| round[index]))).collect()
}

fn measure_step_rate(server: &Server, kind: TransportKind, sizes: Options, workers: usize) -> f64 {
    let duration = Duration::from_millis(80);
    let step_fns: Vec<_> = (0..workers).map(|_| server.create_step(kind, sizes, REFERENCE)).collect();
    let threads: Vec<_> =
        step_fns.into_iter().map(|step| thread::spawn(move || time_steps(duration, step).len())).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>() as f64 / duration.as_secs_f64()
}

fn measure_idle_cpu_percent(kind: TransportKind, links: usize) -> f64 {
    let (server, duration) = (Server::spawn_process(), Duration::from_secs(2));
    // Like separate processes, each link has its own `Network` and a different start time.
    let connect_link = |_| {
        thread::sleep(Duration::from_secs(1) / links.max(100) as u32);
        server.create_network(kind, Options::default()).connect(&server.address, TIMEOUT).unwrap()
    };
    let _links: Vec<_> = (0..links).map(connect_link).collect();
    thread::sleep(Duration::from_millis(100));
    let initial_cpu_time = server.read_cpu_time();
    thread::sleep(duration);
    100.0 * (server.read_cpu_time() - initial_cpu_time).div_duration_f64(duration)
}

fn main() {
    let arguments: Vec<String> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if arguments == ["serve"] {
        run_server();
    }
    let parse_kib = |text: &str| text.parse::<usize>().expect("sizes are FRAME:WINDOW, in KiB") << 10;
    let sizes = arguments.iter().map(|argument| argument.split_once(':').unwrap_or_default());
    let sizes = sizes.map(|(frame, window)| Options {
        max_frame: parse_kib(frame),
        window: parse_kib(window),
        ..Options::default()
    });

    let sizes: Vec<_> = sizes.chain(arguments.is_empty().then(Options::default)).collect();

    let server = Server::spawn_process();
    let measure_options = |sizes: &Options| {
        let mut metrics = Vec::new();
        for step_size in [REFERENCE, SMALL] {
            metrics
                .extend(TRANSPORT_KINDS.map(|kind| measure_median_micros(server.create_step(kind, *sizes, step_size))));
            metrics.push(measure_median_micros(create_blocking_step(step_size)));
        }
        for kind in [TransportKind::Shm, TransportKind::Tcp] {
            metrics.extend([2, 8].map(|workers| measure_step_rate(&server, kind, *sizes, workers)));
        }
        metrics
    };
    let metrics = measure_medians(|| sizes.iter().flat_map(measure_options).collect());
    println!("{:12}{:>32}{:>32}{:>32}", "", "reference step, µs", "64 ids, µs", "steps/s with 2 and 8 workers");
    let columns = [["shm", "tcp", "tls", "block"]; 2].into_iter().flatten().chain(["shm 2", "shm 8", "tcp 2", "tcp 8"]);
    println!("frame:window{}", columns.map(|name| format!("{name:>8}")).collect::<String>());
    for (sizes, metrics) in sizes.iter().zip(metrics.chunks(12)) {
        let metrics: String = metrics.iter().map(|metric| format!("{metric:8.1}")).collect();
        println!("{:5}:{:<6}{metrics}", sizes.max_frame >> 10, sizes.window >> 10);
    }
    for kind in [TransportKind::Shm, TransportKind::Tcp].into_iter().filter(|_| arguments.is_empty()) {
        let [one_link_percent, many_links_percent] = [1, 256].map(|links| measure_idle_cpu_percent(kind, links));
        println!(
            "{kind}, idle server: {one_link_percent:.3}% of a core with 1 link, {many_links_percent:.2}% with 256"
        );
    }
}
