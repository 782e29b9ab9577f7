//! The counts of the ids that have no row yet.
//!
//! Most ids of a stream stay here, so the table is dense: linear probing over 16-byte entries, at a load factor of 0.70
//! to 0.86. On a heap it has many segments that grow separately, so that no step rehashes many ids.

use bytemuck::{Pod, Zeroable};

use super::age_queue::AgedIds;
use crate::hash::{GOLDEN_RATIO, hash_for_dedup, hash_for_index, select_segment};
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::simd::prefetch_line;
use crate::store::row_store::ScanPage;
use crate::store::slab::allocate_zeroed;
use crate::table::{Activity, AgeKey};
use crate::{Result, ensure};

const GROWABLE_SEGMENT_COUNT: usize = 256;
const MIN_BUCKET_COUNT: usize = 8;
/// The load factors, in percent: after growth; above which a segment grows once its expired entries are removed; and at
/// which it removes them.
const GROWN_LOAD: u64 = 70;
const MAX_LIVE_LOAD: u64 = 78;
const MAX_LOAD: u64 = 86;

/// An id and its activity. A zeroed entry is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) activity: Activity,
}

struct Segment<'m> {
    /// There is at least one unused bucket.
    buckets: Buffer<'m, Entry>,
    len: usize,
}

impl<'m> Segment<'m> {
    fn new(bucket_count: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self { buckets: allocate_zeroed(bucket_count, memory)?, len: 0 })
    }

    /// The hash depends on the size, because ids that are inserted in another table's order would form long clusters.
    #[inline(always)]
    fn compute_first_bucket(&self, id: u64) -> usize {
        let bucket_count = self.buckets.len() as u64;
        (((hash_for_dedup(id ^ bucket_count.wrapping_mul(GOLDEN_RATIO)) >> 32) * bucket_count) >> 32) as usize
    }

    #[inline(always)]
    fn next_bucket(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    /// The bucket of `id`. If it has none, that is the unused bucket that ends its probe sequence.
    #[inline(always)]
    fn find_bucket(&self, id: u64) -> usize {
        let mut bucket = self.compute_first_bucket(id);
        while self.buckets[bucket].id != id && !self.buckets[bucket].activity.is_absent() {
            bucket = self.next_bucket(bucket);
        }
        bucket
    }

    fn has_load(&self, percent: u64) -> bool {
        (self.len as u64 + 1) * 100 > self.buckets.len() as u64 * percent
    }

    /// Adds `entry`, whose id is not in the segment.
    #[inline]
    fn insert(&mut self, entry: Entry) {
        let bucket = self.find_bucket(entry.id);
        self.buckets[bucket] = entry;
        self.len += 1;
    }

    /// Removes the entry in the bucket `hole`, and moves later entries of its cluster back.
    fn remove(&mut self, mut hole: usize) {
        let mut bucket = self.next_bucket(hole);
        while !self.buckets[bucket].activity.is_absent() {
            let first = self.compute_first_bucket(self.buckets[bucket].id);
            let must_stay =
                if hole < bucket { hole < first && first <= bucket } else { hole < first || first <= bucket };
            if !must_stay {
                (self.buckets[hole], hole) = (self.buckets[bucket], bucket);
            }
            bucket = self.next_bucket(bucket);
        }
        self.buckets[hole] = Entry::zeroed();
        self.len -= 1;
    }

    /// Removes the entries that were last updated before `first_live_step`, in one pass from the start of a cluster.
    fn remove_expired(&mut self, first_live_step: u64) {
        let start = self.buckets.iter().position(|entry| entry.activity.is_absent()).unwrap_or(0);
        let mut cluster_has_hole = false;
        for bucket in (start..self.buckets.len()).chain(0..start) {
            let entry = self.buckets[bucket];
            let has_expired = entry.activity.has_expired(first_live_step);
            cluster_has_hole = has_expired || (cluster_has_hole && !entry.activity.is_absent());
            if cluster_has_hole {
                self.buckets[bucket] = Entry::zeroed();
                self.len -= 1;
                if !has_expired {
                    self.insert(entry);
                }
            }
        }
    }

    fn grow(&mut self, memory: &mut Memory<'m>) -> Result<()> {
        let mut grown = Self::new(((self.len as u64 + 2) * 100 / GROWN_LOAD) as usize, memory)?;
        self.buckets.iter().filter(|entry| !entry.activity.is_absent()).for_each(|&entry| grown.insert(entry));
        *self = grown;
        Ok(())
    }
}

/// A map from id to activity. An expired entry stays until its bucket is needed.
pub(super) struct CountTable<'m> {
    /// Empty if the capacity is 0.
    segments: Buffer<'m, Segment<'m>>,
    len: usize,
    capacity: usize,
    /// The lowest last-update step that has not expired.
    pub(super) first_live_step: u64,
}

const fn count_fixed_buckets(capacity: usize) -> usize {
    capacity.saturating_add(capacity / 3 + 1)
}

impl<'m> CountTable<'m> {
    /// A table for up to `capacity` ids, which allocates them at once unless it `is_growable`.
    pub(super) fn new(capacity: usize, is_growable: bool, memory: &mut Memory<'m>) -> Result<Self> {
        let (segment_count, bucket_count) = match (capacity, is_growable) {
            (0, _) => (0, 0),
            (_, true) => (GROWABLE_SEGMENT_COUNT, MIN_BUCKET_COUNT),
            (_, false) => (1, count_fixed_buckets(capacity)),
        };
        let mut segments = memory.buffer(segment_count)?;
        (0..segment_count).try_for_each(|_| segments.push(Segment::new(bucket_count, memory)?))?;
        Ok(Self { segments, len: 0, capacity, first_live_step: 0 })
    }

    pub(super) const fn storage_bytes(capacity: usize) -> usize {
        match capacity {
            0 => 0,
            _ => sum_sizes([bytes_for::<Segment<'_>>(1), bytes_for::<Entry>(count_fixed_buckets(capacity))]),
        }
    }

    #[inline(always)]
    fn compute_segment_index(&self, id: u64) -> usize {
        select_segment(hash_for_index(id), self.segments.len())
    }

    /// Starts loading the buckets that a lookup of `id` is likely to read.
    #[inline(always)]
    pub(super) fn prefetch_id(&self, id: u64) {
        if let Some(segment) = self.segments.get(self.compute_segment_index(id)) {
            let first_entry = segment.buckets.as_ptr().wrapping_add(segment.compute_first_bucket(id));
            [0, 4, 8].into_iter().for_each(|offset| prefetch_line(first_entry.wrapping_add(offset)));
        }
    }

    /// The activity of `id`, even if it has expired.
    pub(super) fn find_activity(&self, id: u64) -> Activity {
        let segment = self.segments.get(self.compute_segment_index(id));
        segment.map_or(Activity::ABSENT, |segment| segment.buckets[segment.find_bucket(id)].activity)
    }

    /// Removes the count of `id`, if there is one.
    pub(super) fn remove(&mut self, id: u64) {
        let index = self.compute_segment_index(id);
        let Some(segment) = self.segments.get_mut(index) else { return };
        let bucket = segment.find_bucket(id);
        if !segment.buckets[bucket].activity.is_absent() {
            segment.remove(bucket);
            self.len -= 1;
        }
    }

    /// Replaces the unexpired activity of `id` with `map` of it, and returns both. A row's activity is not stored.
    #[inline]
    pub(super) fn update(
        &mut self,
        id: u64,
        map: impl FnOnce(Activity) -> Activity,
        memory: &mut Memory<'m>,
    ) -> Result<(Activity, Activity)> {
        let (index, first_live_step) = (self.compute_segment_index(id), self.first_live_step);
        let is_growable = cfg!(feature = "alloc") && self.segments.len() > 1;
        let Some(segment) = self.segments.get_mut(index) else { return Ok((Activity::ABSENT, map(Activity::ABSENT))) };
        let bucket = segment.find_bucket(id);
        let stored = segment.buckets[bucket].activity;
        let previous = stored.apply_expiry(first_live_step);
        let entry = Entry { id, activity: map(previous) };
        match (stored.is_absent(), entry.activity.is_row() || entry.activity.is_absent()) {
            (true, true) => {}
            (false, true) => {
                segment.remove(bucket);
                self.len -= 1;
            }
            (false, false) => segment.buckets[bucket] = entry,
            (true, false) => {
                // An expired entry in the probe sequence can be overwritten, which keeps the load from rising.
                let mut target = if first_live_step == 0 { bucket } else { segment.compute_first_bucket(id) };
                while target != bucket && segment.buckets[target].activity.step() >= first_live_step {
                    target = segment.next_bucket(target);
                }
                if target == bucket && (self.len == self.capacity || (is_growable && segment.has_load(MAX_LOAD))) {
                    self.insert_into_full_segment(index, entry, memory)?;
                } else {
                    segment.buckets[target] = entry;
                    segment.len += usize::from(target == bucket);
                    self.len += usize::from(target == bucket);
                }
            }
        }
        Ok((previous, entry.activity))
    }

    #[cold]
    fn insert_into_full_segment(&mut self, index: usize, entry: Entry, memory: &mut Memory<'m>) -> Result<()> {
        let indices = if self.len == self.capacity { 0..self.segments.len() } else { index..index + 1 };
        for segment in self.segments[indices].iter_mut().filter(|_| self.first_live_step > 0) {
            self.len -= segment.len;
            segment.remove_expired(self.first_live_step);
            self.len += segment.len;
        }
        self.check_capacity(1)?;
        if cfg!(feature = "alloc") && self.segments.len() > 1 && self.segments[index].has_load(MAX_LIVE_LOAD) {
            self.segments[index].grow(memory)?;
        }
        self.segments[index].insert(entry);
        self.len += 1;
        Ok(())
    }

    /// Fails with `Full` if a table that stores counts cannot hold `additional` more.
    pub(super) fn check_capacity(&self, additional: usize) -> Result<()> {
        let capacity = self.capacity;
        let fits = |len: usize| capacity == 0 || len.saturating_add(additional) <= capacity;
        ensure!(
            fits(self.len) || fits(self.iter_entries().filter(|entry| self.is_live(entry)).count()),
            Full("the shard is full of counts"),
            "the shard is full at {capacity} counts of ids below min_count"
        );
        Ok(())
    }

    fn is_live(&self, entry: &Entry) -> bool {
        !entry.activity.apply_expiry(self.first_live_step).is_absent()
    }

    fn iter_entries(&self) -> impl Iterator<Item = &Entry> {
        self.segments.iter().flat_map(|segment| &*segment.buckets).filter(|entry| !entry.activity.is_absent())
    }

    /// Writes the next ids with an unexpired count to the start of `ids`. A change between calls can move any id.
    pub(super) fn scan(&self, cursor: u64, ids: &mut [u64]) -> ScanPage {
        let (mut first_bucket, mut id_count) = (cursor as u32 as usize, 0);
        for (index, segment) in self.segments.iter().enumerate().skip((cursor >> 32) as usize) {
            let buckets = segment.buckets.iter().enumerate().skip(core::mem::take(&mut first_bucket));
            for (bucket, entry) in buckets.filter(|(_, entry)| self.is_live(entry)) {
                let Some(id) = ids.get_mut(id_count) else {
                    return ScanPage { id_count, next_cursor: Some((index as u64) << 32 | bucket as u64) };
                };
                (*id, id_count) = (entry.id, id_count + 1);
            }
        }
        ScanPage { id_count, next_cursor: None }
    }

    pub(super) fn clear(&mut self) {
        for segment in self.segments.iter_mut().filter(|segment| segment.len > 0) {
            segment.buckets.fill(Entry::zeroed());
            segment.len = 0;
        }
        self.len = 0;
    }
}

impl AgedIds for CountTable<'_> {
    fn len(&self) -> usize {
        self.len
    }

    fn read_activities(&self, ids: &[u64], activities: &mut [Activity]) -> Result<()> {
        ids.iter().for_each(|&id| self.prefetch_id(id));
        ids.iter().zip(activities).for_each(|(&id, activity)| *activity = self.find_activity(id));
        Ok(())
    }

    fn visit_keys(&self, visit: &mut dyn FnMut(AgeKey)) {
        self.iter_entries().for_each(|entry| visit(AgeKey::new(entry.id, entry.activity.step())));
    }

    fn evict(&mut self, ids: &[u64]) -> Result<()> {
        ids.iter().for_each(|&id| self.remove(id));
        Ok(())
    }
}
