//! Seeded random numbers for tests and benchmarks.

/// The SplitMix64 generator. The field is its state, initially the seed.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    /// Returns a uniformly distributed `u64`.
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    /// Returns a uniformly distributed number in `0..end`.
    pub fn next_below(&mut self, end: u64) -> u64 {
        ((u128::from(self.next_u64()) * u128::from(end)) >> 64) as u64
    }

    /// Samples `id_count` ids in `0..end` from a distribution that is skewed toward 0.
    pub fn sample_skewed_ids(&mut self, id_count: usize, end: u64) -> Vec<u64> {
        (0..id_count).map(|_| (0..3).fold(end - 1, |max_id, _| self.next_below(max_id + 1))).collect()
    }

    /// Samples `id_count` ids from Zipf(1.05) and permutes them over `0..row_count`, like `peers/floor.c`.
    pub fn sample_zipf_ids(&mut self, id_count: usize, row_count: u64) -> Vec<u64> {
        let accumulate_weight = |sum: &mut f64, rank: u64| {
            *sum += (rank as f64).powf(-1.05);
            Some(*sum)
        };
        let cumulative_weights: Vec<_> = (1..=row_count).scan(0.0, accumulate_weight).collect();
        let sample_id = |_| {
            let threshold = self.next_u64() as f64 / u64::MAX as f64 * cumulative_weights[cumulative_weights.len() - 1];
            cumulative_weights.partition_point(|&sum| sum < threshold) as u64 * 2_654_435_761 % row_count
        };
        (0..id_count).map(sample_id).collect()
    }

    /// Samples `value_count` floats uniformly from `-scale..scale`.
    pub fn sample_floats(&mut self, value_count: usize, scale: f32) -> Vec<f32> {
        (0..value_count).map(|_| (self.next_below(1 << 24) as f32 / (1 << 23) as f32 - 1.0) * scale).collect()
    }
}
