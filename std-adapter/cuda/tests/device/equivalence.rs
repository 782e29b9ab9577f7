//! Lookups and steps on the device give the bits of a job in host memory.

use embersync::cuda::{DeviceBuffer, DevicePull, DevicePush, DeviceRows, Stream};
use embersync::{Init, LazyAdam, Pooling, Sgd, TableSpec};

use crate::pair::{Batch, DeviceBatch, JobPair, Random, assert_same_bits};
use crate::{ADAM, list_optimizers, open_device};

const NORMAL: Init = Init::Normal { mean: 0.0, std: 1.0 };

/// Runs random steps on one table for each optimizer, all in the same launch sequences, between calls from the host.
fn check_random_calls(seed: u64, widths: &[usize]) {
    const ROW_COUNT: usize = 24;
    let specs = list_optimizers().into_iter().zip(seed as usize..).map(|(optimizer, index)| {
        let dim = widths[index % widths.len()];
        let spec = if index % 2 == 0 { TableSpec::hashed(dim) } else { TableSpec::ranged(ROW_COUNT as u64, dim) };
        spec.init([NORMAL, Init::Uniform { low: -1.0, high: 2.0 }, Init::Constant(0.5)][index % 3])
            .optimizer(optimizer, 0.1)
    });
    let (pair, mut random) = (JobPair::new(open_device(), specs), Random(seed));
    let all_ids = Vec::from_iter(0..ROW_COUNT as u64);
    for step in 0..140 {
        let mut batches = Vec::new();
        for (index, tables) in pair.tables.iter().enumerate() {
            let lr = random.sample_below(8) as f32 / 64.0;
            tables.iter().for_each(|table| table.set_lr(lr).unwrap());
            for _ in 0..[1, 1, 1, 1, 1, 2, 3, 0][random.sample_below(8)] {
                let id_count = random.sample_below(12);
                // Most rows are idle in the middle steps, until after their drift is finalized.
                let ids = random.sample_ids(id_count, if (30..120).contains(&step) { 4 } else { ROW_COUNT });
                batches.push(pair.sample_batch(&mut random, index, ids));
            }
        }
        let (index, ids) = (random.sample_below(pair.tables.len()), random.sample_ids(4, ROW_COUNT));
        let rows = random.sample_floats(ids.len() * pair.tables[index][0].dim());
        match random.sample_below(12) {
            0 => pair.tables[index].iter().for_each(|table| table.assign_pretrained(&ids, &rows).unwrap()),
            1 => pair.tables[index].iter().for_each(|table| table.remove(&ids).unwrap()),
            2 => (0..2).for_each(|side| pair.step_from_host(side, &batches)),
            3 => pair.check_tables(&all_ids),
            4 => pair.check_lookups(&Vec::from_fn(pair.tables.len(), |index| {
                pair.sample_batch(&mut random, index, all_ids.clone())
            })),
            _ => {}
        }
        pair.train(&batches);
    }
    pair.check_tables(&all_ids);
    pair.device_job.finish().unwrap();
}

#[test]
fn random_calls_match_at_odd_widths() {
    check_random_calls(0, &[1, 3, 19, 5, 2]);
}

#[test]
fn random_calls_match_at_vector_widths() {
    check_random_calls(1, &[4, 8, 20, 36, 4]);
}

#[test]
fn rows_wider_than_a_block_match() {
    let specs = list_optimizers().into_iter().zip([259, 1028].into_iter().cycle());
    let pair = JobPair::new(
        open_device(),
        specs.map(|(optimizer, dim)| TableSpec::hashed(dim).init(NORMAL).optimizer(optimizer, 0.1)),
    );
    let mut random = Random(2);
    for ids in [[0, 1, 0], [2, 2, 3], [1, 0, 4]] {
        pair.train(&Vec::from_fn(pair.tables.len(), |index| pair.sample_batch(&mut random, index, ids.to_vec())));
    }
    pair.check_tables(&[0, 1, 2, 3, 4, 5]);
}

#[test]
fn one_id_that_repeats_100_000_times_is_summed_in_input_order() {
    let pair = JobPair::new(open_device(), [TableSpec::hashed(4).optimizer(Sgd::default(), 1.0)]);
    let mut random = Random(3);
    // The batch is longer than the bitmap that sorts a long segment.
    let ids =
        Vec::from_fn(130_000, |position| if position % 13 < 10 { u64::MAX } else { random.sample_below(500) as u64 });
    pair.train(&[pair.create_batch(&mut random, 0, ids)]);
    pair.check_tables(&Vec::from_iter((0..500).chain([u64::MAX])));
}

#[test]
fn segments_of_lengths_around_each_threshold_match() {
    let specs = [1, 36, 33].map(|dim| TableSpec::ranged(16, dim).optimizer(Sgd::default(), 1.0));
    let (pair, mut random) = (JobPair::new(open_device(), specs), Random(4));
    let lengths = [1, 2, 4, 5, 8, 9, 12, 13, 255, 256, 257, 512, 513];
    let mut ids = Vec::from_iter(lengths.into_iter().zip(0..).flat_map(|(len, id)| std::iter::repeat_n(id, len)));
    (1..ids.len()).for_each(|index| ids.swap(index, random.sample_below(index + 1)));
    pair.train(&Vec::from_fn(3, |index| pair.create_batch(&mut random, index, ids.clone())));
    pair.train(&Vec::from_fn(6, |index| pair.sample_batch(&mut random, index % 3, ids.clone())));
    pair.check_tables(&Vec::from_iter(0..16));
}

#[test]
fn a_hashed_table_grows_and_reuses_the_slots_of_removed_rows() {
    let specs = [ADAM.into(), LazyAdam(ADAM).into()]
        .map(|optimizer| TableSpec::hashed(4).init(NORMAL).with_optimizer(optimizer, 0.1));
    let (pair, mut random) = (JobPair::new(open_device(), specs), Random(5));
    let list_ids = |range: std::ops::Range<u64>| Vec::from_iter(range.map(|index| index << 32));
    for step in 0..24 {
        let ids = list_ids(step * 150..step * 150 + 200);
        pair.train(&Vec::from_fn(2, |index| pair.create_batch(&mut random, index, ids.clone())));
        if step >= 8 && step % 2 == 0 {
            pair.tables.iter().flatten().for_each(|table| table.remove(&list_ids(0..(step - 6) * 150)).unwrap());
        }
    }
    pair.check_tables(&list_ids(0..3700));
    pair.tables.iter().for_each(|[expected, actual]| assert_eq!(actual.digest().unwrap(), expected.digest().unwrap()));
}

#[test]
fn strided_and_unaligned_rows_match_and_a_padding_id_gets_no_gradient() {
    let pair = JobPair::new(open_device(), [TableSpec::ranged(8, 4).init(NORMAL).optimizer(ADAM, 0.1)]);
    let (mut random, table) = (Random(6), &pair.tables[0][1]);
    let ids = DeviceBuffer::new(&pair.device, &[3, 7, 5, 3, 7]).unwrap();
    for (start, stride) in [(4, 12), (1, 8), (0, 7), (0, 0)] {
        let values = random.sample_floats(64);
        let select_rows = |values: &[f32], rows: &[usize]| {
            Vec::from_iter(rows.iter().flat_map(|row| values[start + row * stride..][..4].to_vec()))
        };
        let buffer = DeviceBuffer::new(&pair.device, &values).unwrap();
        let rows = DeviceRows::strided(buffer.as_slice().slice(start..64).unwrap(), stride);
        let push = DevicePush { ids: ids.as_slice(), bags: None, gradients: rows, padding_id: Some(7) };
        pair.device_job.step_on_device(Stream::DEFAULT, &[(table, push)]).unwrap();
        pair.step_from_host(
            0,
            &[Batch { ids: vec![3, 5, 3], gradients: select_rows(&values, &[0, 2, 3]), ..Batch::default() }],
        );
        if stride > 0 {
            let pull = DevicePull::new(ids.as_slice(), rows);
            pair.device_job.pull_on_device(Stream::DEFAULT, &[(table, pull)]).unwrap();
            let mut expected = [0.0; 20];
            pair.tables[0][0].pull(&[3, 7, 5, 3, 7], &mut expected).unwrap();
            assert_same_bits(&select_rows(&buffer.to_vec().unwrap(), &[0, 1, 2, 3, 4]), &expected, table);
        }
    }
    pair.check_tables(&[3, 5, 7]);
}

#[test]
fn padding_is_excluded_from_bags_and_missing_rows_can_read_as_zeros() {
    let pair = JobPair::new(open_device(), [TableSpec::hashed(4).init(NORMAL).optimizer(LazyAdam(ADAM), 0.1)]);
    let (mut random, [host_table, table]) = (Random(7), &pair.tables[0]);
    pair.train(&[pair.create_batch(&mut random, 0, vec![0, 1, 2, 3])]);
    let batch = Batch { pooling: Pooling::Mean, gradients: random.sample_floats(12), ..Batch::default() };
    let padded = Batch { ids: vec![1, 0, 2, 3, 0, 0, 0, 9], offsets: Some(vec![0, 5, 6, 8]), ..batch.clone() };
    let unpadded = Batch { ids: vec![1, 2, 3, 9], offsets: Some(vec![0, 3, 3, 4]), ..batch };
    let [input, output] = [(); 2].map(|()| DeviceBatch::new(&pair.device, &padded));
    let pull = DevicePull { padding_id: Some(0), missing_as_zeros: true, ..output.as_pull() };
    pair.device_job.pull_on_device(Stream::DEFAULT, &[(table, pull)]).unwrap();
    let mut expected = pair.pull_on_device(std::slice::from_ref(&unpadded)).unwrap().remove(0);
    expected[8..].fill(0.0);
    assert_same_bits(&output.rows.to_vec().unwrap(), &expected, host_table);
    let push = DevicePush { padding_id: Some(0), ..input.as_push() };
    pair.device_job.step_on_device(Stream::DEFAULT, &[(table, push)]).unwrap();
    pair.step_from_host(0, &[unpadded]);
    pair.check_tables(&[0, 1, 2, 3, 9]);
}
