//! Tests that an integer mean is exact when the sum of its inputs overflows the element type.

use embersync::{Job, Reduce, Result};
use embersync_core::barrier::Element;
use embersync_tests::random::Random;

use crate::jobs::{assert_succeeds, create_builder};

/// Checks the mean of `len` values per worker. The first value is `min`, the second is `max`, and the rest are random.
fn check_mean<T>(job: &Job, len: usize, [min, max]: [T; 2], from_bits: fn(u64) -> T) -> Result<()>
where
    T: Element + Into<i128>,
{
    let generate_input = |rank: usize| {
        let mut random = Random(rank as u64);
        Vec::from_iter([min, max].into_iter().chain(std::iter::repeat_with(|| from_bits(random.next_u64()))).take(len))
    };
    let inputs = Vec::from_iter((0..job.workers()).map(generate_input));
    let mut means = inputs[job.rank()].clone();
    job.all_reduce(&mut means, Reduce::Mean)?;
    for (index, mean) in means.into_iter().enumerate() {
        let expected = inputs.iter().map(|input| input[index].into()).sum::<i128>() / inputs.len() as i128;
        assert_eq!(mean.into(), expected, "index {index} of {len} {}", std::any::type_name::<T>());
    }
    Ok(())
}

#[test]
fn integer_mean_does_not_overflow() {
    for worker_count in [1, 2, 3] {
        assert_succeeds(worker_count, create_builder(), &|job| {
            // With three workers, the longest array is split into parts that different members reduce.
            [2, 67, 10_001].into_iter().try_for_each(|len| {
                check_mean(job, len, [i32::MIN, i32::MAX], |bits| bits as i32)?;
                check_mean(job, len, [u32::MIN, u32::MAX], |bits| bits as u32)?;
                check_mean(job, len, [i64::MIN, i64::MAX], |bits| bits as i64)?;
                check_mean(job, len, [u64::MIN, u64::MAX], |bits| bits)
            })
        });
    }
}
