//! The memory use of steps and rows.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::MaybeUninit;

use embersync::{Adam, Bags, ErrorKind, Init, Job, Limits, Pooling, Result, Sgd, TableSpec};
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::table::Content;
use embersync_core::worker::{Call, Direct, Pull, Worker, WorkerConfig};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::calls::assert_error;
use crate::{list_key_space_specs, to_bits};

/// This thread's allocation counters.
#[derive(Clone, Copy, Default)]
struct AllocatorUsage {
    allocations: usize,
    live_bytes: isize,
    max_freed_bytes: usize,
}

thread_local! {
    static USAGE: Cell<AllocatorUsage> =
        const { Cell::new(AllocatorUsage { allocations: 0, live_bytes: 0, max_freed_bytes: 0 }) };
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[allow(unsafe_code)]
// SAFETY: every call is forwarded to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let usage = USAGE.get();
        USAGE.set(AllocatorUsage {
            allocations: usage.allocations + 1,
            live_bytes: usage.live_bytes + layout.size() as isize,
            ..usage
        });
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (usage, size) = (USAGE.get(), layout.size());
        USAGE.set(AllocatorUsage {
            live_bytes: usage.live_bytes - size as isize,
            max_freed_bytes: usage.max_freed_bytes.max(size),
            ..usage
        });
        // SAFETY: the caller upholds the contract of `GlobalAlloc::dealloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that this thread has allocated and not freed.
pub(crate) fn get_live_bytes() -> isize {
    USAGE.get().live_bytes
}

fn panic_on_wait<P>(_: &mut P) -> Result<()> {
    panic!("a single worker's direct call returned Pending")
}

#[test]
fn a_steady_step_allocates_nothing() {
    let mut random = Random(3);
    let batches: Vec<_> = (0..700).map(|_| random.sample_skewed_ids(300, 2000)).collect();
    let (gradients, mut rows) = (random.sample_floats(300 * 4, 1.0), vec![0.0; 300 * 4]);
    let bags = Bags { offsets: &[0, 100, 300], weights: None, pooling: Pooling::Mean };
    for (optimizer, case_index) in list_optimizers().into_iter().zip(0..) {
        let jobs = Job::builder().workers(1 + case_index % 2).servers(1 + case_index % 3).local_workers().unwrap();
        let spec = list_key_space_specs(2000, 4)[case_index / 2 % 2].optimizer(optimizer, 0.01);
        let tables: Vec<_> = jobs.iter().map(|job| job.table("t", spec).unwrap()).collect();
        let mut run_step = |ids: &[u64]| {
            for (job, table) in jobs.iter().zip(&tables) {
                table.pull(ids, &mut rows).and(table.push(ids, &gradients)).unwrap();
                table.pull_bags(ids, bags, &mut rows[..8]).and(table.push_bags(ids, bags, &gradients[..8])).unwrap();
                job.step().unwrap();
            }
        };
        (0..7).for_each(|part| run_step(&Vec::from_iter((0..300).map(|index| (part * 300 + index) % 2000))));
        (0..12).for_each(|id| run_step(&[id; 300]));
        batches[..100].iter().for_each(|ids| run_step(ids));
        let previous_allocations = USAGE.get().allocations;
        batches[100..].iter().for_each(|ids| run_step(ids));
        assert_eq!(USAGE.get().allocations - previous_allocations, 0, "{optimizer:?}");
    }
}

#[test]
fn a_hashed_row_has_at_most_32_bytes_of_overhead_and_is_never_moved() {
    USAGE.set(AllocatorUsage::default());
    let create_memory = || Memory::growable(Heap::new(usize::MAX));
    let mut server = Server::new(ServerConfig::new(Limits::DEFAULT), create_memory()).unwrap();
    let mut worker = Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory()).unwrap();
    let ports = &mut [Direct { server: &mut server, peer: 0 }];
    let spec = TableSpec::hashed(1).optimizer(Adam::default(), 0.1);
    let table = worker.declare("t", &spec).unwrap().wait(ports, panic_on_wait).unwrap();
    let (mut random, mut costs) = (Random(4), Vec::new());
    for rows in (1..=600).map(|step| step * 10_000) {
        let ids = Vec::from_iter((0..10_000).map(|_| random.next_u64()));
        worker.push(table, &ids, None, &[1.0; 10_000], ports).unwrap();
        worker.step().unwrap().wait(ports, panic_on_wait).unwrap();
        // The unused end of each slab's last chunk is never written, so it is not resident. A grant can allocate a
        // chunk a few steps early, so steps near the end of a chunk are not measured.
        let untouched = [4, 8, 8].map(|bytes: i32| (-rows * bytes - 4096).rem_euclid(8 << 20));
        let cost = (USAGE.get().live_bytes as f64 - f64::from(untouched.iter().sum::<i32>())) / f64::from(rows) - 12.0;
        costs.push(if untouched.iter().all(|&bytes| bytes > 8 * 40_000) { cost } else { 0.0 });
    }
    // While the row count doubles, the index passes through every load factor.
    let max_cost = costs[300..].iter().fold(0.0, |max_cost, &cost| cost.max(max_cost));
    println!("at most {max_cost:.1} bytes beyond a row's floats");
    assert!((20.0..=32.0).contains(&max_cost), "{max_cost}");
    assert!(USAGE.get().max_freed_bytes < 1 << 21, "{}", USAGE.get().max_freed_bytes);
}

#[test]
fn caller_provided_memory_is_bit_identical_to_a_heap_and_reports_full() {
    let limits = Limits { tables: 1, ids: 16, rows: 40, quota: 1000, readers: 0 };
    let train_table = |spec: TableSpec, server: Memory<'_>, worker: Memory<'_>, id_count: u64| -> Result<[f32; 144]> {
        let mut server = Server::new(ServerConfig::new(limits), server)?;
        let mut worker = Worker::new(WorkerConfig::new(limits), worker)?;
        let ports = &mut [Direct { server: &mut server, peer: 0 }];
        let table = worker.declare("t", &spec)?.wait(ports, panic_on_wait)?;
        let (mut random, mut rows) = (Random(5), [0.0; 144]);
        for _ in 0..1200 {
            let ids = [(); 4].map(|()| random.next_below(id_count).pow(3) / id_count.pow(2));
            worker.pull(&mut [Pull::new(table, &ids, &mut rows[..12])])?.wait(ports, panic_on_wait)?;
            worker.push(table, &ids, None, &rows[..12], ports)?;
            worker.step()?.wait(ports, panic_on_wait)?;
        }
        let (ids, width) = (
            std::array::from_fn::<_, 12, _>(|index| 3 * index as u64),
            worker.layout(table)?.width(Content::WithState),
        );
        worker
            .pull(&mut [Pull::new(table, &ids, &mut rows[..12 * width]).content(Content::WithState)])?
            .wait(ports, panic_on_wait)?;
        Ok(rows)
    };
    let (server, worker) = (&mut [MaybeUninit::uninit(); 32 << 10], &mut [MaybeUninit::uninit(); 8 << 10]);
    let create_heap_memory = || Memory::growable(Heap::new(usize::MAX));
    for optimizer in list_optimizers() {
        for spec in list_key_space_specs(40, 3)
            .map(|spec| spec.init(Init::Normal { mean: 0.0, std: 1.0 }).optimizer(optimizer, 0.01))
        {
            let previous_allocations = USAGE.get().allocations;
            let static_rows = train_table(spec, Memory::lent(server), Memory::lent(worker), 40).unwrap();
            assert_eq!(USAGE.get().allocations, previous_allocations);
            assert_eq!(
                to_bits(&static_rows),
                to_bits(&train_table(spec, create_heap_memory(), create_heap_memory(), 40).unwrap())
            );
        }
    }
    let spec = TableSpec::hashed(3).optimizer(Sgd::default(), 0.1);
    assert_error(
        train_table(spec, Memory::lent(server), Memory::lent(worker), 100),
        ErrorKind::Full,
        "full at 40 rows",
    );
    assert_error(
        train_table(spec, Memory::lent(&mut server[..2000]), create_heap_memory(), 40),
        ErrorKind::Full,
        "bytes needed",
    );
}

#[test]
fn a_table_or_step_past_the_memory_limit_is_rejected() {
    let job = Job::builder().max_memory(1 << 20).local().unwrap();
    assert_error(job.table("large", TableSpec::ranged(1 << 20, 4)), ErrorKind::Full, "limit of 1048576");
    let table = job.table("small", TableSpec::hashed(256).optimizer(Sgd::default(), 1.0)).unwrap();
    table.push(&Vec::from_iter(0..2000), &vec![1.0; 2000 * 256]).unwrap();
    assert_error(job.step(), ErrorKind::Full, "table small on server 0: out of memory");
}
