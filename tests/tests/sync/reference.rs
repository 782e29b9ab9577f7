//! Reference results of the collectives, shared by the tests of all transports.

use embersync::{Group, Reduce, Result};

/// Array lengths near the boundaries at which arrays are split into blocks, frames and parts.
pub(crate) const LENGTHS: [usize; 7] = [0, 1, 15, 61, 1025, 20_011, 70_001];
pub(crate) const REDUCE_OPS: [Reduce; 3] = [Reduce::Sum, Reduce::Mean, Reduce::Max];

/// Generates the input of `rank`. The magnitudes vary so widely that a different summation order changes the result.
pub(crate) fn generate_values(rank: usize, len: usize) -> Vec<f32> {
    let generate_value = |index: usize| {
        let hash = ((index * 64 + rank + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (hash >> 32) as i32 as f32 / (1u32 << (hash >> 20 & 15)) as f32
    };
    (0..len).map(generate_value).collect()
}

pub(crate) fn compute_expected_reduction(size: usize, len: usize, op: Reduce) -> Vec<f32> {
    let mut total = generate_values(0, len);
    for rank in 1..size {
        for (total, value) in total.iter_mut().zip(generate_values(rank, len)) {
            *total = if op == Reduce::Max { total.max(value) } else { *total + value };
        }
    }
    total.iter().map(|total| if op == Reduce::Mean { total / size as f32 } else { *total }).collect()
}

pub(crate) fn check_all_collectives(group: &mut Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    for len in LENGTHS {
        for op in REDUCE_OPS {
            let mut array = generate_values(rank, len);
            group.all_reduce(&mut array, op)?;
            assert!(array == compute_expected_reduction(size, len, op), "{op:?} of {len} values over {size} members");
        }
        let (mut array, root) = (generate_values(rank, len), len % size);
        group.broadcast(&mut array, root)?;
        assert!(array == generate_values(root, len));
        group.barrier()?;
        group.contribute(&generate_values(rank, rank * len))?;
        for _ in 0..2 {
            assert!(
                group.collect::<f32>()?.eq((0..size).map(|other_rank| generate_values(other_rank, other_rank * len)))
            );
        }
        group.reset()?;
    }
    let (mut doubles, mut counts) = ([1.0 + 1e-12 * rank as f64], [u64::MAX, rank as u64]);
    group.all_reduce(&mut doubles, Reduce::Sum)?;
    group.all_reduce(&mut counts, Reduce::Sum)?;
    assert_eq!(doubles[0], (0..size).map(|rank| 1.0 + 1e-12 * rank as f64).sum::<f64>());
    assert_eq!(counts, [(size as u64).wrapping_neg(), (size * (size - 1) / 2) as u64]);

    let mut special_values = if rank == size / 2 { [f32::NAN, 0.0] } else { [1.0, -0.0] };
    group.all_reduce(&mut special_values, Reduce::Max)?;
    assert!(special_values[0].is_nan() && special_values[1].is_sign_positive());

    // A member that calls `reset` without `collect` still participates.
    group.contribute(&[rank as u8; 3])?;
    if rank == 0 {
        assert!(group.collect::<u8>()?.eq((0..size as u8).map(|rank| [rank; 3])));
    }
    group.reset()
}
