//! The store on a device behind calls that pass host memory.

use embersync::{Init, Job, Optimizer, Result, TableSpec};
use embersync_core::memory::{Heap, Memory};
use embersync_core::store::conformance;
use embersync_cuda::CudaStore;

use crate::pair::{JobPair, Random};
use crate::{ADAM, open_device};

#[test]
fn the_store_passes_the_conformance_suite_and_rejects_custom_optimizers() {
    let (device, mut case_counts) = (open_device(), [0, 0]);
    for case in conformance::list_cases() {
        let result = case.check_store(Memory::growable(Heap::new(1 << 24)), |table, _| CudaStore::new(&device, table));
        let is_custom = matches!(case.spec().optimizer, Some(Optimizer::Custom(_)));
        match is_custom {
            true => assert!(result.unwrap_err().message().contains("cannot use a custom optimizer")),
            false => result.unwrap(),
        }
        case_counts[usize::from(is_custom)] += 1;
    }
    assert!(case_counts[0] >= 16 && case_counts[1] == 2, "{case_counts:?}");
}

#[test]
fn two_workers_with_three_shards_on_one_device_match_host_memory() {
    let device = open_device();
    let [expected, actual] = [None, Some(&device)].map(|device| {
        Job::builder().workers(2).servers(3).run(|job| -> Result<Vec<u64>> {
            let (mut random, mut tables) = (Random(job.rank() as u64), Vec::new());
            for (name, spec) in [("ranged", TableSpec::ranged(50, 5)), ("hashed", TableSpec::hashed(5))] {
                job.set_table_device(name, device)?;
                tables.push(job.table(name, spec.init(Init::Normal { mean: 0.0, std: 1.0 }).optimizer(ADAM, 0.1))?);
            }
            for _ in 0..10 {
                for table in &tables {
                    let (ids, mut rows) = (random.sample_ids(20, 50), [0.0; 100]);
                    table.pull(&ids, &mut rows).and_then(|()| table.push(&ids, &rows))?;
                }
                job.step()?;
            }
            tables.iter().map(|table| table.digest()).collect()
        })
    });
    assert_eq!(actual.unwrap(), expected.unwrap());
}

#[test]
fn checkpoints_move_between_host_memory_and_the_device() {
    let specs = [TableSpec::ranged(40, 4), TableSpec::hashed(3)]
        .map(|spec| spec.init(Init::Uniform { low: 0.0, high: 1.0 }).optimizer(ADAM, 0.1));
    let (pair, mut random) = (JobPair::new(open_device(), specs), Random(0));
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for _ in 0..3 {
        // The second save of each round is incremental, if the format allows it.
        for _ in 0..2 {
            for _ in 0..5 {
                let ids = random.sample_ids(8, 40);
                pair.train(&Vec::from_fn(2, |index| pair.create_batch(&mut random, index, ids.clone())));
            }
            pair.host_job.save(directories[0].path(), b"").unwrap();
            pair.device_job.save(directories[1].path(), b"").unwrap();
        }
        pair.host_job.load(directories[1].path()).unwrap();
        pair.check_tables(&Vec::from_iter(0..40));
        pair.device_job.load(directories[0].path()).unwrap();
        pair.check_tables(&Vec::from_iter(0..40));
    }
}

#[test]
fn admission_expiry_and_eviction_match_host_memory() {
    let spec = TableSpec::hashed(3).init(Init::Constant(1.0)).optimizer(ADAM, 0.1);
    let pair = JobPair::new(open_device(), [spec.min_count(2).ttl_steps(6), spec.max_rows(10)]);
    let mut random = Random(1);
    for _ in 0..40 {
        let ids = random.sample_ids(12, 60);
        let batches = Vec::from_fn(2, |index| pair.create_batch(&mut random, index, ids.clone()));
        (0..2).for_each(|side| pair.step_from_host(side, &batches));
    }
    pair.check_tables(&Vec::from_iter(0..60));
    assert!(pair.tables.iter().all(|[_, table]| (1..30).contains(&table.len().unwrap())));
    assert!(pair.tables.iter().all(|[_, table]| !pair.device_job.supports_device_calls(table)));
}
