//! A linear-probing hash table from ids to `u32` indices. It stores only the indices; the caller stores the ids.

use core::ops::{Deref, DerefMut};

use crate::hash::{hash_for_dedup, hash_for_index};

/// The index that a lookup returns for an id that is not in the table.
pub(crate) const NO_INDEX: u32 = u32::MAX;

/// The hash function and bucket encoding of a [`ProbeTable`].
pub(crate) trait ProbeScheme: Copy {
    /// The value that is added to an index, wrapping, before it is stored in a bucket.
    const BIAS: u32;

    fn new(bucket_count: usize) -> Self;

    fn compute_first_bucket(self, id: u64) -> usize;

    fn next_bucket(self, bucket: usize) -> usize;
}

/// For a table of rows: it has any number of buckets, and zeroed memory is empty, so unused pages stay untouched.
#[derive(Clone, Copy)]
pub(crate) struct RowScheme {
    bucket_count: usize,
}

impl ProbeScheme for RowScheme {
    const BIAS: u32 = 1;

    #[inline(always)]
    fn new(bucket_count: usize) -> Self {
        Self { bucket_count }
    }

    #[inline(always)]
    fn compute_first_bucket(self, id: u64) -> usize {
        (((hash_for_index(id) >> 32) * self.bucket_count as u64) >> 32) as usize
    }

    #[inline(always)]
    fn next_bucket(self, bucket: usize) -> usize {
        if bucket + 1 == self.bucket_count { 0 } else { bucket + 1 }
    }
}

/// For the ids of one batch: the bucket count is a power of two, and the hash is independent of the order in which a
/// table of rows lists its ids.
#[derive(Clone, Copy)]
pub(crate) struct BatchScheme {
    shift: u32,
    mask: usize,
}

impl ProbeScheme for BatchScheme {
    const BIAS: u32 = 0;

    #[inline(always)]
    fn new(bucket_count: usize) -> Self {
        Self { shift: 64 - bucket_count.ilog2(), mask: bucket_count - 1 }
    }

    #[inline(always)]
    fn compute_first_bucket(self, id: u64) -> usize {
        (hash_for_dedup(id) >> self.shift) as usize
    }

    #[inline(always)]
    fn next_bucket(self, bucket: usize) -> usize {
        (bucket + 1) & self.mask
    }
}

/// A table over the buckets `B`, of which at least one must always be empty.
///
/// Methods that compare ids take `get_id`, which maps a stored index to its id.
pub(crate) struct ProbeTable<B, S> {
    buckets: B,
    scheme: S,
}

impl<B: Deref<Target = [u32]>, S: ProbeScheme> ProbeTable<B, S> {
    /// A table over `buckets`, which keep their contents.
    #[inline(always)]
    pub(crate) fn new(buckets: B) -> Self {
        Self { scheme: S::new(buckets.len()), buckets }
    }

    /// The index in `bucket`, or [`NO_INDEX`] if it is empty.
    #[inline(always)]
    pub(crate) fn get_index(&self, bucket: usize) -> u32 {
        self.buckets[bucket].wrapping_sub(S::BIAS)
    }

    /// The first bucket in the probe sequence of `id` whose index satisfies `is_match`, and that index.
    #[inline(always)]
    pub(crate) fn probe(&self, id: u64, is_match: impl Fn(u32) -> bool) -> (usize, u32) {
        let mut bucket = self.scheme.compute_first_bucket(id);
        loop {
            let index = self.get_index(bucket);
            if is_match(index) {
                return (bucket, index);
            }
            bucket = self.scheme.next_bucket(bucket);
        }
    }

    /// The bucket and index of `id`. If `id` is absent, they are the empty bucket for it and [`NO_INDEX`].
    #[inline(always)]
    pub(crate) fn find_entry(&self, id: u64, get_id: impl Fn(u32) -> u64) -> (usize, u32) {
        self.probe(
            id,
            #[inline(always)]
            |index| index == NO_INDEX || get_id(index) == id,
        )
    }

    /// Starts loading the first bucket that a lookup of `id` reads.
    #[cfg(feature = "cache")]
    #[inline(always)]
    pub(crate) fn prefetch_bucket(&self, id: u64) {
        crate::simd::prefetch_line(&raw const self.buckets[self.scheme.compute_first_bucket(id)]);
    }
}

impl<B: DerefMut<Target = [u32]>, S: ProbeScheme> ProbeTable<B, S> {
    /// Stores `index` in `bucket`, which a lookup returned.
    #[inline(always)]
    pub(crate) fn set_index(&mut self, bucket: usize, index: u32) {
        self.buckets[bucket] = index.wrapping_add(S::BIAS);
    }

    /// Removes `id` and returns its index, or [`NO_INDEX`] if it was absent.
    pub(crate) fn remove(&mut self, id: u64, get_id: impl Fn(u32) -> u64) -> u32 {
        let (mut hole, removed_index) = self.find_entry(id, &get_id);
        if removed_index == NO_INDEX {
            return NO_INDEX;
        }
        // Backward-shift deletion: a later entry of the cluster moves to `hole` unless its first bucket follows `hole`.
        let mut bucket = self.scheme.next_bucket(hole);
        while self.get_index(bucket) != NO_INDEX {
            let index = self.get_index(bucket);
            let first = self.scheme.compute_first_bucket(get_id(index));
            let must_stay =
                if hole < bucket { hole < first && first <= bucket } else { hole < first || first <= bucket };
            if !must_stay {
                self.set_index(hole, index);
                hole = bucket;
            }
            bucket = self.scheme.next_bucket(bucket);
        }
        self.set_index(hole, NO_INDEX);
        removed_index
    }

    /// Empties every bucket.
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.buckets.fill(NO_INDEX.wrapping_add(S::BIAS));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::vec;

    use super::*;
    use crate::hash::mix;

    fn compare_with_set<S: ProbeScheme>(bucket_count: usize) {
        // An id is its own index, and one bucket stays empty.
        let (mut table, mut expected) = (ProbeTable::<_, S>::new(vec![0; bucket_count]), BTreeSet::new());
        let id_count = bucket_count as u64 - 1;
        table.clear();
        for random in (0..2000).map(mix) {
            let id = random % id_count;
            if random >> 62 == 0 {
                assert_eq!(table.remove(id, u64::from) != NO_INDEX, expected.remove(&id));
            } else {
                table.set_index(table.find_entry(id, u64::from).0, id as u32);
                expected.insert(id);
            }
            let actual = (0..id_count).filter(|&id| table.find_entry(id, u64::from).1 == id as u32);
            assert!(actual.eq(expected.iter().copied()));
        }
    }

    #[test]
    fn insertions_and_removals_match_a_set() {
        compare_with_set::<RowScheme>(23);
        compare_with_set::<BatchScheme>(16);
    }

    #[test]
    fn ids_that_are_adjacent_in_a_table_or_on_a_shard_do_not_cluster_in_a_batch() {
        for hash in [hash_for_index, mix, |id: u64| id.reverse_bits(), |id: u64| id] {
            let adjacent_ids = (0..).filter(|&id| hash(id) >> 56 == 0).take(1000);
            let buckets: BTreeSet<usize> =
                adjacent_ids.map(|id| BatchScheme::new(4096).compute_first_bucket(id)).collect();
            assert!(buckets.len() > 800, "{}", buckets.len());
        }
    }
}
