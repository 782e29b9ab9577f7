//! A counter-based random number generator. It determines the batch order, which must not change with the version of
//! a dependency.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A stream of random numbers with sequential and indexed access.
#[derive(Clone, Copy, Debug)]
pub(super) struct Random {
    key: u64,
    counter: u64,
}

impl Random {
    /// Creates the stream that `seed` and `stream_name` identify.
    pub(super) fn new(seed: u64, stream_name: &str) -> Self {
        Self { key: xxh3_64_with_seed(stream_name.as_bytes(), xxh3_64(&seed.to_le_bytes())), counter: 0 }
    }

    /// Returns an independent stream for each `index`.
    pub(super) fn derive_stream(self, index: u64) -> Self {
        Self { key: self.get_u64(index), counter: 0 }
    }

    #[inline]
    fn get_u64(self, index: u64) -> u64 {
        xxh3_64_with_seed(&index.to_le_bytes(), self.key)
    }

    /// Returns the number at `index`, which is uniform in `0..1`.
    #[inline]
    pub(super) fn get_f64(self, index: u64) -> f64 {
        (self.get_u64(index) >> 11) as f64 / (1u64 << 53) as f64
    }

    #[inline]
    pub(super) fn next_f64(&mut self) -> f64 {
        self.counter += 1;
        self.get_f64(self.counter)
    }

    /// Permutes `items` with the Fisher-Yates algorithm.
    pub(super) fn shuffle_slice<T>(mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, (self.next_f64() * (last + 1) as f64) as usize);
        }
    }
}
