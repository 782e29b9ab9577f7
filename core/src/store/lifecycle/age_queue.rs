//! The order in which a shard evicts rows or counts.

use crate::Result;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes};
use crate::store::slab::Slab;
use crate::table::{Activity, AgeKey};

/// The number of ids that are looked up together.
pub(super) const BLOCK_LEN: usize = if cfg!(target_pointer_width = "64") { 128 } else { 8 };
/// The children of a node fill one cache line.
const ARITY: usize = 4;
/// The number of outdated keys that never causes a rebuild.
const MIN_OUTDATED_KEYS: usize = 1 << 10;
/// The number of sorted keys whose memory is always kept for the next step.
const MAX_RETAINED_KEYS: usize = 1 << 18;

/// The ids that an [`AgeQueue`] orders. No method hides an expired id.
pub(super) trait AgedIds {
    fn len(&self) -> usize;

    /// Sets `activities` to those of up to [`BLOCK_LEN`] `ids`.
    fn read_activities(&self, ids: &[u64], activities: &mut [Activity]) -> Result<()>;

    /// Calls `visit` with the key of every id.
    fn visit_keys(&self, visit: &mut dyn FnMut(AgeKey));

    /// Removes up to [`BLOCK_LEN`] `ids`, which may repeat.
    fn evict(&mut self, ids: &[u64]) -> Result<()>;
}

/// A priority queue of ids, oldest first.
///
/// Every id has a key in the queue that is at most its current one. An update or removal of an id therefore needs no
/// work here: an outdated key is corrected or dropped when it reaches the front.
pub(super) struct AgeQueue<'m> {
    /// A min-heap. Node `index` is at position `index + ARITY - 1`, so that siblings share a row of the slab.
    heap: Slab<'m, AgeKey>,
    heap_len: usize,
    /// The lowest keys, sorted, which are not in the heap. They were current when they were listed.
    oldest: Buffer<'m, AgeKey>,
    max_len: usize,
    /// Whether the queue is empty, and must be rebuilt from the ids before its next use.
    needs_rebuild: bool,
}

const fn count_heap_rows(key_count: usize) -> usize {
    key_count.div_ceil(ARITY) + 1
}

impl<'m> AgeQueue<'m> {
    /// A queue for up to `max_ids` ids, which allocates them at once unless it `is_growable`.
    pub(super) fn new(max_ids: usize, is_growable: bool, memory: &mut Memory<'m>) -> Result<Self> {
        let max_len = Self::compute_max_len(max_ids);
        let heap = Slab::new(ARITY, (!is_growable).then_some(count_heap_rows(max_len)), memory)?;
        Ok(Self { heap, heap_len: 0, oldest: memory.buffer(max_ids)?, max_len, needs_rebuild: false })
    }

    pub(super) const fn storage_bytes(max_ids: usize) -> usize {
        let heap_bytes = bytes_for::<[AgeKey; ARITY]>(count_heap_rows(Self::compute_max_len(max_ids)));
        sum_sizes([heap_bytes, bytes_for::<AgeKey>(max_ids)])
    }

    const fn compute_max_len(max_ids: usize) -> usize {
        max_ids.saturating_add(max_ids / 4)
    }

    /// Adds the `key` of a new id, after which there are `id_count` ids.
    #[inline]
    pub(super) fn insert(&mut self, key: AgeKey, id_count: usize, memory: &mut Memory<'m>) -> Result<()> {
        let key_count = self.heap_len + self.oldest.len();
        self.heap.reserve(count_heap_rows(id_count.max(key_count + 1).min(self.max_len)), memory)?;
        if key_count >= self.max_len.min(id_count.saturating_mul(2).saturating_add(MIN_OUTDATED_KEYS)) {
            self.invalidate();
        }
        if !self.needs_rebuild {
            self.push_key(key);
        }
        Ok(())
    }

    /// Drops all keys. It is required when the key of an id decreases.
    pub(super) fn invalidate(&mut self) {
        self.oldest.clear();
        (self.heap_len, self.needs_rebuild) = (0, true);
    }

    /// Undoes [`Self::list_oldest`]. It is required when ids change, unless [`Self::evict_below`] follows.
    pub(super) fn discard_listing(&mut self) {
        while let Some(key) = self.oldest.pop() {
            self.push_key(key);
        }
    }

    /// The current keys of `ids` from `start` on, sorted: `max_keys` of them, or all if there are fewer.
    pub(super) fn list_oldest(&mut self, ids: &dyn AgedIds, start: AgeKey, max_keys: usize) -> Result<&[AgeKey]> {
        let block = &mut [AgeKey::default(); BLOCK_LEN];
        loop {
            let first = self.oldest.partition_point(|&key| key < start);
            let missing_count = max_keys.saturating_sub(self.oldest.len() - first);
            if missing_count > 0 {
                self.rebuild_if_needed(ids);
            }
            if missing_count == 0 || self.heap_len == 0 {
                return Ok(&self.oldest[first..self.oldest.len().min(first.saturating_add(max_keys))]);
            }
            let keys = &mut block[..missing_count.min(self.heap_len).min(BLOCK_LEN)];
            keys.fill_with(|| self.pop_key());
            for &key in self.retain_current_keys(ids, keys)? {
                if self.peek_key().is_some_and(|lowest| lowest < key) {
                    self.push_key(key);
                } else if self.oldest.last() != Some(&key) {
                    // An id that was removed and inserted again has two keys, of which this keeps one.
                    self.oldest.push(key).inspect_err(|_| self.invalidate())?;
                }
            }
        }
    }

    /// Evicts those of `ids` whose current key is below `cutoff`.
    pub(super) fn evict_below(&mut self, ids: &mut dyn AgedIds, cutoff: AgeKey) -> Result<()> {
        let (keys, evicted_ids) = (&mut [AgeKey::default(); BLOCK_LEN], &mut [0; BLOCK_LEN]);
        let is_listing_large = self.oldest.len() > MAX_RETAINED_KEYS;
        if cutoff > AgeKey::default() {
            self.rebuild_if_needed(ids);
        }
        loop {
            let mut key_count = 0;
            while key_count < BLOCK_LEN {
                keys[key_count] = match self.oldest.pop() {
                    Some(key) if key >= cutoff => {
                        self.push_key(key);
                        continue;
                    }
                    Some(key) => key,
                    None if self.peek_key().is_some_and(|lowest| lowest < cutoff) => self.pop_key(),
                    None => break,
                };
                key_count += 1;
            }
            if key_count == 0 {
                break;
            }
            let current_keys = self.retain_current_keys(ids, &mut keys[..key_count])?;
            evicted_ids.iter_mut().zip(current_keys).for_each(|(id, key)| *id = key.compute_id());
            ids.evict(&evicted_ids[..current_keys.len()])?;
        }
        if is_listing_large {
            self.oldest.release_memory();
        }
        Ok(())
    }

    /// Returns those of `keys` that are current, in order. The others are corrected and requeued, or dropped.
    fn retain_current_keys<'a>(&mut self, ids: &dyn AgedIds, keys: &'a mut [AgeKey]) -> Result<&'a [AgeKey]> {
        let (key_ids, activities) = (&mut [0; BLOCK_LEN], &mut [Activity::ABSENT; BLOCK_LEN][..keys.len()]);
        key_ids.iter_mut().zip(&*keys).for_each(|(id, key)| *id = key.compute_id());
        ids.read_activities(&key_ids[..keys.len()], activities).inspect_err(|_| self.invalidate())?;
        let mut current_count = 0;
        for (index, activity) in activities.iter().enumerate().filter(|(_, activity)| !activity.is_absent()) {
            if activity.step() == keys[index].step {
                keys[current_count] = keys[index];
                current_count += 1;
            } else {
                self.push_key(AgeKey { step: activity.step(), ..keys[index] });
            }
        }
        Ok(&keys[..current_count])
    }

    fn rebuild_if_needed(&mut self, ids: &dyn AgedIds) {
        if core::mem::take(&mut self.needs_rebuild) {
            ids.visit_keys(&mut |key| self.push_key(key));
        }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn get_node_mut(&mut self, index: usize) -> &mut AgeKey {
        let position = index + ARITY - 1;
        &mut self.heap.get_sized_row_mut((position / ARITY) as u32, ARITY)[position % ARITY]
    }

    fn peek_key(&self) -> Option<AgeKey> {
        (self.heap_len > 0).then(|| self.heap.get_sized_row(0, ARITY)[ARITY - 1])
    }

    /// Adds `key` to the heap, whose capacity [`Self::insert`] has reserved.
    fn push_key(&mut self, key: AgeKey) {
        let mut index = self.heap_len;
        self.heap_len += 1;
        while index > 0 {
            let parent_index = (index - 1) / ARITY;
            let parent = *self.get_node_mut(parent_index);
            if parent <= key {
                break;
            }
            (*self.get_node_mut(index), index) = (parent, parent_index);
        }
        *self.get_node_mut(index) = key;
    }

    /// Removes the lowest key from the heap, which must not be empty.
    fn pop_key(&mut self) -> AgeKey {
        let to_integer = |key: AgeKey| u128::from(key.step) << 64 | u128::from(key.hash);
        self.heap_len -= 1;
        let (lowest, last, mut index) = (*self.get_node_mut(0), *self.get_node_mut(self.heap_len), 0);
        while ARITY * index + 1 < self.heap_len {
            let first_child = ARITY * index + 1;
            let children = self.heap.get_sized_row(index as u32 + 1, ARITY);
            // The order of siblings is random, so a branch would be mispredicted.
            let offset = (1..ARITY.min(self.heap_len - first_child)).fold(0, |best, offset| {
                core::hint::select_unpredictable(
                    to_integer(children[offset]) < to_integer(children[best]),
                    offset,
                    best,
                )
            });
            let child = children[offset];
            if last <= child {
                break;
            }
            (*self.get_node_mut(index), index) = (child, first_child + offset);
        }
        *self.get_node_mut(index) = last;
        lowest
    }
}
