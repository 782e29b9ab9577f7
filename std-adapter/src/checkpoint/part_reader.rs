//! Reading a part of format version 2 through a memory map. Each block is verified before its first use.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use embersync_core::checkpoint::prefetch;
use memmap2::{Mmap, MmapOptions};

use super::allocation::allocate_vec;
use super::files::{CHECKSUM_MISMATCH, MANIFEST_FILE, check_file_size, locate_file, make_corrupt_error, map_io_error};
use super::manifest::PartEntry;
use super::part_layout::{BLOCK_BYTES, BlockHasher, Bucket, PartLayout, is_full};
use super::parts::{PageCachePolicy, evict_pages};
use crate::{Error, Result};

/// How the records of a part are going to be read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RecordAccess {
    /// Through the map, with [`MappedPart::get_record`].
    Random,
    /// With a [`RecordReader`] or not at all, so they are not mapped.
    Sequential,
}

/// A part whose file exists with the expected size.
pub(crate) struct PartFile {
    path: PathBuf,
    layout: PartLayout,
    salt: u32,
    /// The table's step when the part was written.
    pub(super) step: u64,
}

impl PartFile {
    /// Locates the file of `entry` in `directory`. Its records have `width` floats.
    pub(crate) fn locate(entry: &PartEntry, directory: &Path, width: usize) -> Result<Self> {
        let PartEntry { ref file, rows, tombstones, step, salt, .. } = *entry;
        let layout = PartLayout::new(rows, tombstones, width).ok_or_else(|| {
            let cause = format_args!("{file:?} cannot have {rows} rows and {tombstones} tombstones");
            make_corrupt_error(&directory.join(MANIFEST_FILE), cause)
        })?;
        Ok(Self { path: locate_file(directory, file, layout.file_size())?, layout, salt, step })
    }

    /// Maps the file, without reading it.
    pub(crate) fn map(&self, access: RecordAccess) -> Result<MappedPart> {
        let (layout, map_error) = (self.layout, map_io_error("read", &self.path));
        let file = File::open(&self.path).map_err(map_error)?;
        check_file_size(&self.path, file.metadata().map_err(map_error)?.len(), layout.file_size())?;
        let map_range = |range: Range<u64>| {
            let len = usize::try_from(range.end - range.start).unwrap_or(usize::MAX);
            // SAFETY: the range is inside the file, and a part is never modified once it is written: saves only link
            // and unlink it.
            let map = unsafe { MmapOptions::new().offset(range.start).len(len).map(&file) };
            map.map_err(map_io_error("map", &self.path))
        };
        let data_len = if access == RecordAccess::Random { layout.checksums_offset } else { layout.rows_offset };
        let (data, checksums) = (map_range(0..data_len)?, map_range(layout.checksums_offset..layout.file_size())?);
        // Read-ahead would fill the memory with rows that were not requested.
        #[cfg(unix)]
        if access == RecordAccess::Random {
            let _ = data.advise(memmap2::Advice::Random);
        }
        let word_count = data_len.div_ceil(64 * BLOCK_BYTES) as usize;
        let mut verified_blocks = allocate_vec(word_count)?;
        verified_blocks.resize_with(word_count, AtomicU64::default);
        Ok(MappedPart { path: self.path.clone(), layout, salt: self.salt, data, checksums, verified_blocks })
    }
}

/// A memory-mapped part. Any number of threads can read it concurrently.
pub(crate) struct MappedPart {
    pub(super) path: PathBuf,
    pub(super) layout: PartLayout,
    salt: u32,
    /// The file up to its checksums, or up to its records for [`RecordAccess::Sequential`].
    data: Mmap,
    checksums: Mmap,
    /// One bit for each block of `data`.
    verified_blocks: Vec<AtomicU64>,
}

impl MappedPart {
    /// Returns the `len` values at the byte `offset`, after verifying their blocks. `len` is at least 1.
    #[inline(always)]
    fn get_values<T: Pod>(&self, offset: u64, len: usize) -> Result<&[T]> {
        let bytes = &self.data[offset as usize..][..len * size_of::<T>()];
        let last_block = (offset as usize + bytes.len() - 1) / BLOCK_BYTES as usize;
        for block in offset as usize / BLOCK_BYTES as usize..last_block + 1 {
            if self.verified_blocks[block / 64].load(Relaxed) & (1 << (block % 64)) == 0 {
                self.verify_block(block)?;
            }
        }
        Ok(cast_slice(bytes))
    }

    #[cold]
    fn verify_block(&self, block: usize) -> Result<()> {
        let bytes = &self.data[block * BLOCK_BYTES as usize..];
        self.check_checksum(
            block,
            BlockHasher::hash_block(self.salt, &bytes[..bytes.len().min(BLOCK_BYTES as usize)]),
        )?;
        self.verified_blocks[block / 64].fetch_or(1 << (block % 64), Relaxed);
        Ok(())
    }

    fn check_checksum(&self, block: usize, checksum: u32) -> Result<()> {
        if cast_slice::<u8, u32>(&self.checksums)[block] == checksum {
            return Ok(());
        }
        let offset = block as u64 * BLOCK_BYTES;
        Err(make_corrupt_error(&self.path, format_args!("{CHECKSUM_MISMATCH} in the block at byte {offset}")))
    }

    /// Returns the ids of the rows, followed by the tombstones.
    pub(crate) fn get_ids(&self) -> Result<&[u64]> {
        self.get_values(self.layout.ids_offset, self.layout.id_count as usize)
    }

    /// Returns the id at `position`, which is from the index.
    #[inline(always)]
    pub(super) fn get_id(&self, position: u32) -> Result<u64> {
        if position >= self.layout.id_count {
            return Err(self.make_position_error(position));
        }
        Ok(self.get_values(self.layout.ids_offset + 8 * u64::from(position), 1)?[0])
    }

    #[cold]
    fn make_position_error(&self, position: u32) -> Error {
        make_corrupt_error(&self.path, format_args!("its index has position {position} of {}", self.layout.id_count))
    }

    /// Returns the record of the id at `position`, or `None` if that is a tombstone.
    #[inline(always)]
    pub(super) fn get_record(&self, position: u32) -> Result<Option<&[f32]>> {
        let PartLayout { row_count, width, rows_offset, .. } = self.layout;
        let get_floats = || self.get_values(rows_offset + u64::from(position) * 4 * width as u64, width);
        (position < row_count).then(get_floats).transpose()
    }

    #[inline(always)]
    fn compute_bucket_offset(&self, bucket: u32) -> u64 {
        self.layout.index_offset + u64::from(bucket) * size_of::<Bucket>() as u64
    }

    #[inline(always)]
    pub(super) fn prefetch_bucket(&self, hash: u64) {
        prefetch(&self.data[self.compute_bucket_offset(self.layout.select_bucket(hash)) as usize..][..1]);
    }

    #[inline(always)]
    pub(super) fn prefetch_id(&self, position: u32) {
        let offset = (self.layout.ids_offset + 8 * u64::from(position)) as usize;
        prefetch(self.data.get(offset..=offset).unwrap_or_default());
    }

    /// Passes the buckets that may hold an id with `hash` to `search_bucket`, until that returns a position.
    #[inline(always)]
    fn search_index(
        &self,
        hash: u64,
        mut search_bucket: impl FnMut(&Bucket) -> Result<Option<u32>>,
    ) -> Result<Option<u32>> {
        let mut bucket = self.layout.select_bucket(hash);
        for _ in 0..self.layout.bucket_count {
            let entries: &Bucket = &self.get_values(self.compute_bucket_offset(bucket), 1)?[0];
            let position = search_bucket(entries)?;
            if position.is_some() || !is_full(entries) {
                return Ok(position);
            }
            bucket = self.layout.select_next_bucket(bucket);
        }
        Ok(None)
    }

    /// Returns a position that probably has the id with `hash`, or `None` if the part does not have that id. It reads
    /// only the index.
    #[inline(always)]
    pub(super) fn find_candidate(&self, hash: u64) -> Result<Option<u32>> {
        // Several matches combine to a wrong position, which is limited to the valid ones.
        self.search_index(hash, |entries| {
            let matches = entries.iter().fold(0, |matches, &entry| matches | self.layout.match_entry(entry, hash));
            Ok(matches.min(self.layout.id_count).checked_sub(1))
        })
    }

    /// Returns the position of `id`, which has `hash`.
    pub(super) fn find_id(&self, id: u64, hash: u64) -> Result<Option<u32>> {
        self.search_index(hash, |entries| {
            for position in entries.iter().filter_map(|&entry| self.layout.match_entry(entry, hash).checked_sub(1)) {
                if self.get_id(position)? == id {
                    return Ok(Some(position));
                }
            }
            Ok(None)
        })
    }
}

/// Reads all records of a part in order, and verifies the whole file.
pub(super) struct RecordReader<'a> {
    part: &'a MappedPart,
    file: File,
    hasher: BlockHasher,
    next_block: usize,
    cache_policy: PageCachePolicy,
}

impl<'a> RecordReader<'a> {
    pub(super) fn open(part: &'a MappedPart, cache_policy: PageCachePolicy) -> Result<Self> {
        let (rows_offset, map_error) = (part.layout.rows_offset, map_io_error("read", &part.path));
        part.get_values::<u8>(0, rows_offset as usize)?;
        let mut file = File::open(&part.path).map_err(map_error)?;
        file.seek(SeekFrom::Start(rows_offset)).map_err(map_error)?;
        let next_block = (rows_offset / BLOCK_BYTES) as usize;
        Ok(Self { part, file, hasher: BlockHasher::new(part.salt), next_block, cache_policy })
    }

    /// Fills `records`. Those in a block that is not read to its end are verified by the next call.
    pub(super) fn read_records(&mut self, records: &mut [f32]) -> Result<()> {
        let (part, bytes, mut result) = (self.part, cast_slice_mut(records), Ok(()));
        self.file.read_exact(bytes).map_err(map_io_error("read", &part.path))?;
        self.hasher.add_bytes(bytes, |checksum| {
            if result.is_ok() {
                result = part.check_checksum(self.next_block, checksum);
            }
            self.next_block += 1;
        });
        if self.cache_policy == PageCachePolicy::Evict {
            evict_pages(&self.file, part.layout.rows_offset..self.next_block as u64 * BLOCK_BYTES);
        }
        result
    }

    /// Verifies the last block, after all records were read.
    pub(super) fn finish(self) -> Result<()> {
        self.hasher.finish().map_or(Ok(()), |checksum| self.part.check_checksum(self.next_block, checksum))
    }
}
