//! Compares barriers and all-reduce with `std::sync::Barrier` and Open MPI. It requires `mpicc` and `mpirun`.
//!
//! An argument, such as `threads` or `TCP`, selects the tables whose titles contain it.

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::net::{Secret, Transport};
use embersync::{Group, Groups, Job, Reduce};
use embersync_tests::timing::{bind_to_core, compute_median};

const ROUNDS: usize = 15;
/// The array size in bytes of an all-reduce, or 0 for a barrier, and the number of calls per round.
const CASES: [(usize, usize); 5] = [(0, 1000), (1 << 10, 500), (64 << 10, 200), (1 << 20, 30), (16 << 20, 2)];

/// Returns the median seconds per `call` of a barrier.
fn time_barrier(call_count: usize, mut call: impl FnMut()) -> f64 {
    let time_round = |_| {
        call();
        let start = Instant::now();
        (0..call_count).for_each(|_| call());
        start.elapsed().as_secs_f64() / call_count as f64
    };
    compute_median((0..ROUNDS).map(time_round))
}

/// Returns the median seconds per all-reduce of `bytes`. As in training, each member has just written its whole array.
fn time_all_reduce(group: &mut Group, bytes: usize, call_count: usize) -> f64 {
    let mut values = vec![0.0f32; bytes / 4];
    let mut time_call = |_| {
        values.fill(1.5);
        group.barrier().unwrap();
        let start = Instant::now();
        group.all_reduce(&mut values, Reduce::Sum).unwrap();
        let seconds = start.elapsed().as_secs_f64();
        assert_eq!(values.last(), Some(&3.0));
        seconds
    };
    compute_median((0..ROUNDS).map(|_| (0..call_count).map(&mut time_call).sum::<f64>() / call_count as f64))
}

fn time_cases(group: &mut Group) -> Vec<f64> {
    let time_case = |(bytes, call_count)| match bytes {
        0 => time_barrier(call_count, || group.barrier().unwrap()),
        _ => time_all_reduce(group, bytes, call_count),
    };
    CASES.map(time_case).into()
}

/// Runs `member_fn` on `size` threads on two cores, and returns the result of rank 0.
fn run_on_threads<T: Send>(size: usize, member_fn: impl Fn(Group) -> T + Sync) -> T {
    let groups = Groups::new();
    let run_member = |rank| {
        bind_to_core(rank % 2);
        member_fn(groups.register("bench", size, rank).unwrap())
    };
    thread::scope(|scope| {
        (1..size).for_each(|rank| drop(scope.spawn(move || run_member(rank))));
        scope.spawn(|| run_member(0)).join().unwrap()
    })
}

/// Returns the times of a job of two worker processes, which run this program with the argument `work`.
fn time_on_processes(transport: &str) -> Vec<f64> {
    let (mut config, secret) = (Cluster::default(), Secret::generate().unwrap());
    (config.size, config.secret) = (Size { workers: 2, servers: 2 }, Some(secret.clone()));
    let scheduler = Scheduler::bind(&config).unwrap();
    let cluster = scheduler.cluster();
    let run_worker_process = |rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["work", cluster.address().unwrap(), transport, rank]).env("EMBERSYNC_SECRET", secret.expose());
        collect_times(&mut command)
    };
    thread::scope(|scope| {
        scope.spawn(|| run_worker_process("1"));
        run_worker_process("0")
    })
}

fn run_worker(address: &str, transport: &str, rank: u32) {
    let mut cluster = Cluster::at(address);
    (cluster.rank, cluster.hosts_shard, cluster.secret) = (Some(rank), true, Secret::from_env().unwrap());
    cluster.links.transport = if transport == "tcp" { Transport::Tcp } else { Transport::Auto };
    let job = Job::builder().cluster(cluster).connect().unwrap();
    bind_to_core(rank as usize);
    time_cases(&mut job.group("bench").unwrap()).iter().for_each(|seconds| println!("{seconds}"));
    job.finish().unwrap();
}

fn collect_times(command: &mut Command) -> Vec<f64> {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().map(|line| line.parse().unwrap()).collect()
}

/// Returns the times of Open MPI between two processes, over its byte transfer layer `btl`.
fn time_open_mpi(program: &Path, btl: &str) -> Vec<f64> {
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", &format!("self,{btl}")]);
    command.args(["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]);
    let cases = CASES.into_iter().flat_map(|(bytes, call_count)| [bytes, call_count]);
    collect_times(command.arg(program).args([ROUNDS].into_iter().chain(cases).map(|number| number.to_string())))
}

type BenchmarkFn<'a> = &'a dyn Fn() -> Vec<f64>;

/// Runs `embersync` and `baseline` alternately, three times each, and prints the medians.
fn print_comparison(title: &str, names: &[String], embersync: BenchmarkFn<'_>, baseline: BenchmarkFn<'_>) {
    let runs = [(); 3].map(|()| [embersync(), baseline()]);
    println!("\n{title:<50} {:>10} {:>10} {:>7}", "ours, µs", "peer, µs", "ratio");
    for (case, name) in names.iter().enumerate() {
        let [embersync, baseline] = [0, 1].map(|index| 1e6 * compute_median(runs.iter().map(|run| run[index][case])));
        println!("  {name:<48} {embersync:>10.2} {baseline:>10.2} {:>7.2}", baseline / embersync);
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [_work, address, transport, rank] = &arguments[..] {
        return run_worker(address, transport, rank.parse().unwrap());
    }
    let print_comparison = |title: &str, names: &[String], embersync: BenchmarkFn<'_>, baseline: BenchmarkFn<'_>| {
        if arguments.iter().all(|filter| title.contains(filter)) {
            print_comparison(title, names, embersync, baseline);
        }
    };
    let sizes = [2, 8];
    let time_group = |size| run_on_threads(size, |mut group| time_barrier(300, || group.barrier().unwrap()));
    let time_std_barrier = |size| {
        let barrier = Barrier::new(size);
        run_on_threads(size, |_| time_barrier(300, || _ = barrier.wait()))
    };
    let names = sizes.map(|size| format!("barrier, {size} threads"));
    print_comparison("beside std::sync::Barrier", &names, &|| sizes.map(time_group).into(), &|| {
        sizes.map(time_std_barrier).into()
    });

    let directory = tempfile::tempdir().unwrap();
    let (source, program) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/peers/collectives.c"), directory.path().join("peer"));
    collect_times(Command::new("mpicc").args(["-O3", source, "-o"]).arg(&program));
    let names =
        CASES.map(|(bytes, _)| if bytes == 0 { "barrier".into() } else { format!("all-reduce, {} KiB", bytes >> 10) });
    let time_on_threads = || run_on_threads(2, |mut group| time_cases(&mut group));
    print_comparison("2 threads, beside Open MPI over shared memory", &names, &time_on_threads, &|| {
        time_open_mpi(&program, "vader")
    });
    for (transport_name, transport, btl) in [("shared memory", "shm", "vader"), ("TCP", "tcp", "tcp")] {
        let title = format!("2 processes, beside Open MPI over {transport_name}");
        print_comparison(&title, &names, &|| time_on_processes(transport), &|| time_open_mpi(&program, btl));
    }
}
