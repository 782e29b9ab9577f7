//! Compares a step between processes with the lower bounds from `peers/floor.c`, and with Torch RPC.
//!
//! The arguments select cases, by default all: `large`, `small`, `adam`, `idle` and `crowd` (2 and 8 workers). It
//! requires `cc` and, for `adam`, a `python3` with PyTorch. Servers and workers are child processes of this program.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::{Adam, Init, Job, LazyAdam, Optimizer, Sgd, Table, TableSpec};
use embersync_tests::random::Random;
use embersync_tests::timing::compute_median;
use serde_json::Value;

const ROW_COUNT: u64 = 2_000_000;
const ROUNDS: usize = 3;
const TRANSPORTS: [&str; 2] = ["tcp", "shm"];

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    dim: usize,
    batch: usize,
    steps: usize,
}

const LARGE: Workload = Workload { name: "large", dim: 64, batch: 16_384, steps: 120 };
const ADAM: Workload = Workload { name: "adam", ..LARGE };
const SMALL: Workload = Workload { name: "small", dim: 16, batch: 64, steps: 4000 };

/// Declares the table of `workload`, and assigns all its rows.
fn create_filled_table(job: &Job, workload: Workload) -> Table {
    let optimizer: Optimizer =
        if workload.name == ADAM.name { LazyAdam(Adam::default()).into() } else { Sgd::default().into() };
    let spec = TableSpec::ranged(ROW_COUNT, workload.dim).init(Init::Constant(0.1)).optimizer(optimizer, 1e-3);
    let (table, chunk_rows) = (job.table("items", spec).unwrap(), 50_000);
    let rows = vec![0.1; chunk_rows * workload.dim];
    for first_id in (0..ROW_COUNT).step_by(chunk_rows) {
        let row_count = if job.rank() == 0 { chunk_rows } else { 0 };
        table
            .assign(&Vec::from_iter(first_id..first_id + row_count as u64), &rows[..row_count * workload.dim])
            .unwrap();
    }
    table
}

/// The main function of a worker process. Rank 0 prints the median and the mean step time, excluding the warm-up.
fn run_worker(workload: Workload) {
    let job = Job::connect().unwrap();
    let (ids, table) = (
        Random(job.rank() as u64).sample_zipf_ids(workload.steps * workload.batch, ROW_COUNT),
        create_filled_table(&job, workload),
    );
    let gradients = Random(1).sample_floats(workload.batch * workload.dim, 0.1);
    let mut rows = vec![0.0; gradients.len()];
    let mut time_step = |ids: &[u64]| {
        let start = Instant::now();
        table.pull(ids, &mut rows).unwrap();
        table.push(ids, &gradients).unwrap();
        job.step().unwrap();
        start.elapsed().as_secs_f64() * 1e3
    };
    let warmup_id_count = workload.steps / 6 * workload.batch;
    ids[..warmup_id_count].chunks(workload.batch).for_each(|ids| _ = time_step(ids));
    let times: Vec<_> = ids[warmup_id_count..].chunks(workload.batch).map(time_step).collect();
    job.finish().unwrap();
    if job.rank() == 0 {
        println!(
            r#"{{"mean_ms": {}, "median_ms": {}}}"#,
            times.iter().sum::<f64>() / times.len() as f64,
            compute_median(times)
        );
    }
}

/// The scheduler and the child processes of one job.
struct JobProcesses {
    scheduler: Scheduler,
    server: Child,
    workers: Vec<Child>,
}

impl JobProcesses {
    fn spawn_job(transport: &str, workers: u32, role: &str) -> Self {
        let mut config = Cluster::default();
        config.size = Size { workers, servers: 1 };
        let scheduler = Scheduler::bind(&config).unwrap();
        let spawn_role = |role: &str| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .env("EMBERSYNC_SCHEDULER", scheduler.address())
                .env("EMBERSYNC_SECRET", scheduler.secret().expose());
            command.env("EMBERSYNC_TRANSPORT", transport).args(["--as", role]).stdout(Stdio::piped()).spawn().unwrap()
        };
        Self { server: spawn_role("server"), workers: (0..workers).map(|_| spawn_role(role)).collect(), scheduler }
    }

    /// Waits for the job to finish, and returns the standard output of the workers.
    fn wait_for_output(mut self) -> Vec<u8> {
        let stdout_bytes =
            self.workers.into_iter().flat_map(|worker| worker.wait_with_output().unwrap().stdout).collect();
        self.scheduler.wait().unwrap();
        assert!(self.server.wait().unwrap().success());
        stdout_bytes
    }
}

fn parse_metric(json: &[u8], name: &str) -> f64 {
    serde_json::from_slice::<Value>(json).unwrap()[name].as_f64().unwrap()
}

fn measure_step_ms(transport: &str, workload: Workload) -> f64 {
    parse_metric(&JobProcesses::spawn_job(transport, 1, workload.name).wait_for_output(), "median_ms")
}

fn capture_stdout(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Calls `measure_round` `ROUNDS` times, and returns the median of each metric.
fn measure_medians<const N: usize>(measure_round: impl Fn() -> [f64; N]) -> [f64; N] {
    let rounds = [(); ROUNDS].map(|()| measure_round());
    std::array::from_fn(|index| compute_median(rounds.iter().map(|round| round[index])))
}

fn compare_with_lower_bounds(workload: Workload) {
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (concat!(env!("CARGO_MANIFEST_DIR"), "/peers/floor.c"), directory.path().join("floor"));
    let defines = [format!("-DBATCH={}", workload.batch), format!("-DSTEPS={}", workload.steps)];
    capture_stdout(
        Command::new("cc")
            .args(["-O3", "-march=native", "-fno-math-errno", source, "-lm"])
            .args(defines)
            .arg("-o")
            .arg(&program),
    );
    let [socket_ms, memory_ms, tcp_ms, shm_ms] = measure_medians(|| {
        let lower_bounds = capture_stdout(Command::new(&program).arg(workload.dim.to_string()).arg("zipf"));
        [
            parse_metric(&lower_bounds, "socket_ms"),
            parse_metric(&lower_bounds, "sgd_ms"),
            measure_step_ms("tcp", workload),
            measure_step_ms("shm", workload),
        ]
    });
    println!(
        "SGD, {} ids of width {}: floors of {socket_ms:.4} ms (socket) and {memory_ms:.4} ms (memory)",
        workload.batch, workload.dim
    );
    for (transport, ms) in TRANSPORTS.into_iter().zip([tcp_ms, shm_ms]) {
        println!(
            "  {transport}: {ms:.4} ms, {:.3} of the socket floor, {:.2} of the memory floor",
            ms / socket_ms,
            ms / memory_ms
        );
    }
}

fn compare_with_torch_rpc() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/torch_rpc.py");
    let [torch_rpc_ms, tcp_ms] = measure_medians(|| {
        [parse_metric(&capture_stdout(Command::new("python3").arg(script)), "step_ms"), measure_step_ms("tcp", ADAM)]
    });
    println!(
        "lazy Adam: Torch RPC {torch_rpc_ms:.2} ms, tcp {tcp_ms:.3} ms, {:.1} times as fast",
        torch_rpc_ms / tcp_ms
    );
}

const IDLE_TIME: Duration = Duration::from_secs(3);

/// The main function of a worker that joins the job, prints one line, and sleeps.
fn run_idle_worker() {
    let job = Job::connect().unwrap();
    job.table("items", TableSpec::hashed(4)).unwrap();
    println!("joined");
    std::thread::sleep(IDLE_TIME + IDLE_TIME / 10);
    job.finish().unwrap();
}

fn measure_idle_server() {
    for transport in TRANSPORTS {
        let mut job = JobProcesses::spawn_job(transport, 2, "idle");
        BufReader::new(job.workers[0].stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let read_cpu_ns = || -> f64 {
            let threads =
                std::fs::read_dir(format!("/proc/{}/task", job.server.id())).expect("/proc should be readable");
            let times =
                threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
            times.map(|times| times.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
        };
        let initial_cpu_ns = read_cpu_ns();
        std::thread::sleep(IDLE_TIME);
        println!(
            "idle server, {transport}: {:.3}% of a core",
            100.0 * (read_cpu_ns() - initial_cpu_ns) / IDLE_TIME.as_nanos() as f64
        );
        job.wait_for_output();
    }
}

fn measure_worker_scaling() {
    for (workload, transport) in
        [LARGE, SMALL].into_iter().flat_map(|workload| TRANSPORTS.map(|transport| (workload, transport)))
    {
        let measure_throughput = |workers| {
            1e3 * f64::from(workers)
                / parse_metric(&JobProcesses::spawn_job(transport, workers, workload.name).wait_for_output(), "mean_ms")
        };
        let [two_worker_rate, eight_worker_rate] = measure_medians(|| [2, 8].map(measure_throughput));
        let (batch, percent) = (workload.batch, 100.0 * eight_worker_rate / two_worker_rate);
        println!(
            "{batch} ids, {transport}: {two_worker_rate:.0} batches a second from 2 workers, \
             {eight_worker_rate:.0} from 8: {percent:.0}%"
        );
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--as", "server"] => Job::builder().server().unwrap().run().unwrap(),
        ["--as", "idle"] => run_idle_worker(),
        ["--as", name] => run_worker([LARGE, ADAM, SMALL].into_iter().find(|workload| workload.name == name).unwrap()),
        ref cases => {
            for &case in if cases.is_empty() { &["large", "small", "adam", "idle", "crowd"] } else { cases } {
                match case {
                    "large" => compare_with_lower_bounds(LARGE),
                    "small" => compare_with_lower_bounds(SMALL),
                    "adam" => compare_with_torch_rpc(),
                    "idle" => measure_idle_server(),
                    "crowd" => measure_worker_scaling(),
                    _ => panic!("unknown benchmark case {case:?}"),
                }
            }
        }
    }
}
