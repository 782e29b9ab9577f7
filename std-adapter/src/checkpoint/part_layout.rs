//! The byte layout of a part in format version 2: its tensors, its id index and its block checksums.

use crc32fast::Hasher;
use safetensors::Dtype;

use super::allocation::allocate_zeroed;
use super::tensors::TensorSpec;
use crate::Result;

/// The bytes that one checksum covers. A lookup verifies no more than the pages that it reads anyway.
pub(super) const BLOCK_BYTES: u64 = 4096;
/// Enough for the safetensors header of any part.
const MIN_HEADER_BYTES: u64 = 512;
const BUCKET_LEN: usize = 8;
/// At this load, about one bucket in twenty is full, so that a search continues in the next.
const MEAN_IDS_PER_BUCKET: u32 = 4;

/// Entries of the index, of which the used ones come first. An entry is 0, or a tag from the id's hash in the high bits
/// and one more than the id's position in the low bits.
pub(super) type Bucket = [u32; BUCKET_LEN];

/// The offsets in a part: the header, `ids`, `index`, `rows` from the start of a block, and `checksums`.
#[derive(Clone, Copy)]
pub(super) struct PartLayout {
    pub(super) row_count: u32,
    /// The ids of the rows, followed by the tombstones.
    pub(super) id_count: u32,
    /// The floats in a record.
    pub(super) width: usize,
    pub(super) bucket_count: u32,
    position_mask: u32,
    pub(super) ids_offset: u64,
    pub(super) index_offset: u64,
    pub(super) rows_offset: u64,
    pub(super) checksums_offset: u64,
}

impl PartLayout {
    /// Returns `None` unless there are from 1 to `u32::MAX` ids.
    pub(super) fn new(row_count: u64, tombstone_count: u64, width: usize) -> Option<Self> {
        let id_count = u32::try_from(row_count.checked_add(tombstone_count)?).ok().filter(|&id_count| id_count > 0)?;
        let bucket_count = id_count.div_ceil(MEAN_IDS_PER_BUCKET);
        let (ids_bytes, index_bytes) = (8 * u64::from(id_count), size_of::<Bucket>() as u64 * u64::from(bucket_count));
        let rows_offset = (MIN_HEADER_BYTES + ids_bytes + index_bytes).next_multiple_of(BLOCK_BYTES);
        Some(Self {
            row_count: row_count as u32,
            id_count,
            width,
            bucket_count,
            position_mask: u32::MAX >> id_count.leading_zeros(),
            ids_offset: rows_offset - index_bytes - ids_bytes,
            index_offset: rows_offset - index_bytes,
            rows_offset,
            checksums_offset: rows_offset + row_count * 4 * width as u64,
        })
    }

    pub(super) fn block_count(&self) -> u64 {
        self.checksums_offset.div_ceil(BLOCK_BYTES)
    }

    pub(super) fn file_size(&self) -> u64 {
        self.checksums_offset + 4 * self.block_count()
    }

    /// Returns the tensors in file order.
    pub(super) fn list_tensors(&self) -> Vec<TensorSpec> {
        vec![
            ("ids".into(), Dtype::U64, vec![self.id_count as usize]),
            ("index".into(), Dtype::U32, vec![self.bucket_count as usize, BUCKET_LEN]),
            ("rows".into(), Dtype::F32, vec![self.row_count as usize, self.width]),
            ("checksums".into(), Dtype::U32, vec![self.block_count() as usize]),
        ]
    }

    /// Returns the bucket at which the search for an id with `hash` starts.
    #[inline(always)]
    pub(super) fn select_bucket(&self, hash: u64) -> u32 {
        (((hash >> 32) * u64::from(self.bucket_count)) >> 32) as u32
    }

    /// Returns the bucket that a search visits after the full `bucket`.
    #[inline(always)]
    pub(super) fn select_next_bucket(&self, bucket: u32) -> u32 {
        if bucket + 1 == self.bucket_count { 0 } else { bucket + 1 }
    }

    /// Returns one more than the position in `entry` if it has the tag of `hash`, and otherwise 0. It has no branch, so
    /// that a loop over a bucket is vectorized.
    #[inline(always)]
    pub(super) fn match_entry(&self, entry: u32, hash: u64) -> u32 {
        let difference = entry ^ (hash as u32 & !self.position_mask);
        if difference & !self.position_mask == 0 { difference } else { 0 }
    }

    /// Builds the index of `ids`, which are distinct and `id_count` in number.
    pub(super) fn build_index(&self, ids: &[u64]) -> Result<Vec<Bucket>> {
        const PREFETCH_DISTANCE: usize = 16;
        let mut buckets: Vec<Bucket> = allocate_zeroed(self.bucket_count as usize)?;
        for (position, &id) in ids.iter().enumerate() {
            if let Some(&later_id) = ids.get(position + PREFETCH_DISTANCE) {
                embersync_core::checkpoint::prefetch(&buckets[self.select_bucket(hash_id(later_id)) as usize]);
            }
            let hash = hash_id(id);
            let mut bucket = self.select_bucket(hash);
            while is_full(&buckets[bucket as usize]) {
                bucket = self.select_next_bucket(bucket);
            }
            let entries = &mut buckets[bucket as usize];
            let used_count = entries.iter().filter(|&&entry| entry != 0).count();
            entries[used_count] = (hash as u32 & !self.position_mask) | (position as u32 + 1);
        }
        Ok(buckets)
    }
}

#[inline(always)]
pub(super) fn is_full(bucket: &Bucket) -> bool {
    bucket[BUCKET_LEN - 1] != 0
}

/// The hash of the index. It is part of the format, and independent of the hash that assigns ids to shards.
#[inline(always)]
pub(super) fn hash_id(id: u64) -> u64 {
    const MULTIPLIER: u64 = 0xd1b5_4a32_d192_ed03;
    let product = (id ^ (id >> 32)).wrapping_mul(MULTIPLIER);
    (product ^ (product >> 32)).wrapping_mul(MULTIPLIER)
}

/// Computes the checksums of consecutive blocks. Each starts from the part's salt, so that no block of another file is
/// accepted.
pub(super) struct BlockHasher {
    salt: u32,
    hasher: Hasher,
    /// The bytes of the current block that `hasher` covers.
    block_len: usize,
}

impl BlockHasher {
    pub(super) fn new(salt: u32) -> Self {
        Self { salt, hasher: Hasher::new_with_initial(salt), block_len: 0 }
    }

    /// Returns the checksum of one `block`.
    pub(super) fn hash_block(salt: u32, block: &[u8]) -> u32 {
        let mut hasher = Hasher::new_with_initial(salt);
        hasher.update(block);
        hasher.finalize()
    }

    /// Adds `bytes`, and passes the checksum of each block that they complete to `visit_checksum`.
    pub(super) fn add_bytes(&mut self, mut bytes: &[u8], mut visit_checksum: impl FnMut(u32)) {
        while !bytes.is_empty() {
            let (head, tail) = bytes.split_at(bytes.len().min(BLOCK_BYTES as usize - self.block_len));
            self.hasher.update(head);
            (self.block_len, bytes) = (self.block_len + head.len(), tail);
            if self.block_len == BLOCK_BYTES as usize {
                visit_checksum(std::mem::replace(self, Self::new(self.salt)).hasher.finalize());
            }
        }
    }

    /// Returns the checksum of the last block, if that is shorter than the others.
    pub(super) fn finish(self) -> Option<u32> {
        (self.block_len > 0).then(|| self.hasher.finalize())
    }
}
