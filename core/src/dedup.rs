//! Deduplicating ids and summing their gradients: over pushes on a worker, and over workers on a server.

use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::probe::{BatchScheme, ProbeTable};
use crate::{Result, ensure};

/// Numbers ids in the order of their first appearance.
pub(crate) struct IdMap<'m> {
    buckets: Buffer<'m, u32>,
}

impl<'m> IdMap<'m> {
    pub(crate) fn new(max_ids: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self { buckets: memory.buffer(Self::count_max_buckets(max_ids))? })
    }

    pub(crate) const fn storage_bytes(max_ids: usize) -> usize {
        bytes_for::<u32>(Self::count_max_buckets(max_ids))
    }

    const fn count_max_buckets(max_ids: usize) -> usize {
        match max_ids.saturating_mul(2).checked_next_power_of_two() {
            Some(bucket_count @ 2..) => bucket_count,
            _ => 2,
        }
    }

    /// Removes all ids and sizes the map for `id_count` of them.
    pub(crate) fn reset(&mut self, id_count: usize) -> Result<()> {
        // A collision costs a mispredicted branch, so the load factor is lower while the map still fits in cache.
        let required_len = id_count.saturating_mul(if id_count <= 1 << 14 { 4 } else { 2 }).min(self.buckets.limit());
        self.buckets.resize_for_overwrite(required_len.next_power_of_two().max(2))?;
        ProbeTable::<_, BatchScheme>::new(&mut *self.buckets).clear();
        Ok(())
    }

    /// Returns a function that maps `(distinct_ids, distinct_count, id)` to the index of `id` in
    /// `distinct_ids[..distinct_count]`. For a new id it returns `distinct_count`, and stores the id at that index.
    #[inline(always)]
    pub(crate) fn create_indexer(&mut self) -> impl FnMut(&mut [u64], u32, u64) -> u32 {
        let mut table = ProbeTable::<_, BatchScheme>::new(&mut *self.buckets);
        #[inline(always)]
        move |distinct_ids, distinct_count, id| {
            // With `id` stored as the sentinel of empty buckets, new and existing ids take the same branches.
            distinct_ids[distinct_count as usize] = id;
            let (bucket, index) = table.probe(
                id,
                #[inline(always)]
                |index| distinct_ids[index.min(distinct_count) as usize] == id,
            );
            table.set_index(bucket, index.min(distinct_count));
            index.min(distinct_count)
        }
    }
}

/// Distinct ids, each with a row of summed gradients.
pub(crate) struct GradientSums<'m> {
    pub(crate) ids: Buffer<'m, u64>,
    pub(crate) rows: Buffer<'m, f32>,
    dim: usize,
    map: IdMap<'m>,
    /// Whether `map` contains exactly `ids`.
    is_map_current: bool,
}

impl<'m> GradientSums<'m> {
    pub(crate) fn new(max_ids: usize, dim: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            ids: memory.buffer(max_ids.saturating_add(1))?,
            rows: memory.buffer(max_ids.saturating_mul(dim))?,
            dim,
            map: IdMap::new(max_ids, memory)?,
            is_map_current: false,
        })
    }

    pub(crate) const fn storage_bytes(max_ids: usize, dim: usize) -> usize {
        let (id_count, float_count) = (max_ids.saturating_add(1), max_ids.saturating_mul(dim));
        sum_sizes([bytes_for::<u64>(id_count), bytes_for::<f32>(float_count), IdMap::storage_bytes(max_ids)])
    }

    /// Keeps only the first `len` ids.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.ids.truncate(len);
        self.rows.truncate(len * self.dim);
        self.is_map_current = false;
    }

    /// Replaces the contents with the distinct `ids`, whose rows the caller must write.
    pub(crate) fn replace_ids(&mut self, ids: &[u64]) -> Result<()> {
        self.truncate(0);
        self.ids.extend_from_slice(ids)?;
        self.rows.resize_for_overwrite(ids.len().saturating_mul(self.dim))
    }

    /// Sets `targets` to the row index of each of `ids`, and appends a row of zeros for each new id. After an error
    /// the caller must truncate to the previous length.
    pub(crate) fn insert_ids(&mut self, ids: &[u64], targets: &mut Buffer<'_, u32>) -> Result<()> {
        let (old_len, max_ids) = (self.ids.len(), self.ids.limit() - 1);
        let capacity = (old_len + ids.len()).min(max_ids);
        targets.resize_for_overwrite(ids.len())?;
        self.ids.resize_for_overwrite(capacity + 1)?;
        if !self.is_map_current || self.map.buckets.len() < 2 * capacity {
            self.map.reset(capacity)?;
            let mut index_id = self.map.create_indexer();
            for index in 0..old_len {
                let id = self.ids[index];
                index_id(&mut self.ids, index as u32, id);
            }
            self.is_map_current = true;
        }
        let (mut index_id, mut distinct_count) = (self.map.create_indexer(), old_len as u32);
        for (&id, target) in ids.iter().zip(targets.iter_mut()) {
            *target = index_id(&mut self.ids, distinct_count, id);
            distinct_count += u32::from(*target == distinct_count);
            ensure!(
                distinct_count as usize <= max_ids,
                Full("a step has too many distinct ids"),
                "a step has more than {max_ids} distinct ids of one table"
            );
        }
        self.ids.truncate(distinct_count as usize);
        self.rows.resize_for_overwrite((distinct_count as usize).saturating_mul(self.dim))?;
        self.rows[old_len * self.dim..].fill(0.0);
        Ok(())
    }
}
