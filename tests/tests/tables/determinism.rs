//! The same pushes produce bit-identical results on any deployment.

use embersync::{Bags, Init, Job, JobBuilder, Keys, Level, Optimizer, Pooling, Result, Split, TableSpec};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::{pull_rows_with_state, pull_weights, to_bits};

/// More rows than one step's sweep covers, so that the sharding affects when a row's drift is finalized.
const ROW_COUNT: u64 = 1500;

/// Trains with unpooled, repeated and pooled pushes, and returns the bits of all rows as each worker reads them.
fn train_table(
    builder: JobBuilder,
    keys: Keys,
    optimizer: Optimizer,
    dim: usize,
    batch_len: usize,
    adds_reads: bool,
) -> Vec<Vec<u32>> {
    let spec = TableSpec { keys, ..TableSpec::hashed(dim) }.init(Init::Normal { mean: 0.0, std: 0.1 });
    let run_worker = |job: &Job| -> Result<_> {
        let table = job.table("items", spec.optimizer(optimizer, 0.01))?;
        let mut random = Random(job.rank() as u64);
        for step_index in 0..if batch_len > 100 { 5 } else { 320 } {
            let ids = random.sample_skewed_ids(batch_len, ROW_COUNT);
            table.set_lr(0.01 / (1 + step_index % 7) as f32)?;
            if adds_reads {
                pull_weights(&table, &ids);
            }
            if step_index % 3 != 0 {
                let scale = if step_index % 2 == 0 { 1.0 } else { 1e-8 };
                table.push(&ids, &random.sample_floats(batch_len * dim, scale))?;
            }
            if step_index % 3 != 1 {
                let weights = random.sample_floats(batch_len - 1, 2.0);
                let bags = Bags { offsets: &[0, 3, 3, batch_len - 1], weights: Some(&weights), pooling: Pooling::Mean };
                let mut pooled = vec![0.0; 3 * dim];
                table.pull_bags(&ids[1..], bags, &mut pooled)?;
                table.push_bags(&ids[1..], bags, &pooled)?;
            }
            job.step()?;
        }
        let mut row_bits = to_bits(&pull_rows_with_state(&table, &Vec::from_iter(0..ROW_COUNT)));
        row_bits.push(table.digest()? as u32);
        Ok(row_bits)
    };
    builder.run(run_worker).unwrap()
}

#[test]
fn results_are_independent_of_sharding_key_space_and_extra_reads() {
    let create_ranged_keys = |split| Keys::Ranged { rows: ROW_COUNT, split };
    for optimizer in list_optimizers() {
        for workers in [1, 3] {
            let create_builder = || Job::builder().workers(workers);
            let expected = train_table(create_builder(), Keys::Hashed, optimizer, 5, 8, false);
            assert!(expected.iter().all(|row_bits| *row_bits == expected[0]));
            for (servers, keys) in [
                (2, create_ranged_keys(Split::Interleaved)),
                (3, create_ranged_keys(Split::Contiguous)),
                (5, Keys::Hashed),
            ] {
                let row_bits = train_table(create_builder().servers(servers), keys, optimizer, 5, 8, true);
                assert!(row_bits == expected, "{optimizer:?}, {workers} workers, {servers} servers");
            }
        }
    }
}

#[test]
fn results_are_independent_of_the_thread_count() {
    let train_with =
        |threads| train_table(Job::builder().threads(threads), Keys::Hashed, list_optimizers()[4], 64, 3000, true);
    assert!(train_with(1) == train_with(3));
}

#[test]
fn results_are_independent_of_the_vector_width() {
    let best_level = Level::new();
    let mut levels = vec![best_level, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(best_level.as_avx2().map(Level::Avx2));
    println!("levels: {levels:?}");
    for optimizer in list_optimizers() {
        for dim in [1, 16, 39] {
            let train_with = |level| train_table(Job::builder().level(level), Keys::Hashed, optimizer, dim, 8, false);
            let expected = train_with(levels[0]);
            assert!(levels[1..].iter().all(|&level| train_with(level) == expected), "{optimizer:?}, width {dim}");
        }
    }
}
