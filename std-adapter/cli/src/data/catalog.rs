//! The users and items of an `mf` run, with their names and the items that each user has.

use std::collections::HashMap;

use embersync::{Result, ensure, error};
use simd_csv::ByteRecord;

use super::dataset::Dataset;
use super::id::FieldHasher;
use super::schema::Schema;
use super::split::Subset;

/// The distinct values of one field, indexed in order of first occurrence.
#[derive(Default)]
pub(crate) struct Vocabulary {
    ids: Vec<u64>,
    /// The first cell that hashed to each id.
    names: ByteRecord,
    indexes: HashMap<u64, u32>,
}

impl Vocabulary {
    pub(crate) fn ids(&self) -> &[u64] {
        &self.ids
    }

    pub(crate) fn get_name(&self, index: usize) -> &[u8] {
        &self.names[index]
    }

    pub(crate) fn find_index(&self, id: u64) -> Option<usize> {
        self.indexes.get(&id).map(|&index| index as usize)
    }

    /// Returns the index of `id`, which is added with `name` if it is new.
    fn intern_value(&mut self, id: u64, name: &[u8]) -> u32 {
        *self.indexes.entry(id).or_insert_with(|| {
            self.ids.push(id);
            self.names.push_field(name);
            self.ids.len() as u32 - 1
        })
    }
}

/// An item that a user has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Interaction {
    pub(crate) user_index: u32,
    pub(crate) item_index: u32,
    pub(crate) subset: Subset,
}

/// The rows of a dataset of users and items, in memory.
#[derive(Default)]
pub(crate) struct Catalog {
    pub(crate) users: Vocabulary,
    pub(crate) items: Vocabulary,
    /// One for each row, sorted.
    interactions: Vec<Interaction>,
}

impl Catalog {
    /// Reads all rows of `data`, whose fields must be the user and the item.
    pub(crate) fn from_dataset(data: &Dataset) -> Result<Self> {
        let (mut catalog, schema, row_count) = (Self::default(), data.schema(), data.row_count());
        ensure!(
            row_count <= u32::MAX.into(),
            Full,
            "implicit feedback has {row_count} rows, and the limit is {}",
            u32::MAX
        );
        catalog.interactions.reserve_exact(row_count as usize);
        data.for_each_record(|layout, record, subset| {
            let mut indexes = [0; 2];
            let vocabularies = [&mut catalog.users, &mut catalog.items];
            for ((field, vocabulary), index) in layout.fields.iter().zip(vocabularies).zip(&mut indexes) {
                let cell = layout.get_cell(record, field.column)?;
                *index = vocabulary.intern_value(schema.hash_token(field.hasher, &cell), &cell);
            }
            catalog.interactions.push(Interaction { user_index: indexes[0], item_index: indexes[1], subset });
            Ok(())
        })?;
        catalog.interactions.sort_unstable();
        Ok(catalog)
    }

    /// Returns the rows of the user with `user_id`, sorted by item and subset.
    pub(crate) fn get_history(&self, user_id: u64) -> &[Interaction] {
        let Some(user_index) = self.users.find_index(user_id) else { return &[] };
        let start = self.interactions.partition_point(|row| (row.user_index as usize) < user_index);
        let later_rows = &self.interactions[start..];
        &later_rows[..later_rows.partition_point(|row| row.user_index as usize == user_index)]
    }

    /// Counts the rows of each user and of each item in the subsets before `subset`.
    pub(crate) fn count_rows_before(&self, subset: Subset) -> [Vec<u32>; 2] {
        let (mut user_counts, mut item_counts) = (vec![0; self.users.ids.len()], vec![0; self.items.ids.len()]);
        for row in self.interactions.iter().filter(|row| row.subset < subset) {
            user_counts[row.user_index as usize] += 1;
            item_counts[row.item_index as usize] += 1;
        }
        [user_counts, item_counts]
    }

    /// Serializes the catalog, without the subsets. Numbers are little-endian `u32`s, and a name is its length and its
    /// bytes. First come the item count and each item's name. Then each user has its name, its number of distinct items
    /// and their indexes.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let write_number = |bytes: &mut Vec<u8>, number: usize| bytes.extend((number as u32).to_le_bytes());
        let write_name = |bytes: &mut Vec<u8>, name: &[u8]| {
            write_number(bytes, name.len());
            bytes.extend(name);
        };
        let mut bytes = Vec::new();
        write_number(&mut bytes, self.items.ids.len());
        self.items.names.iter().for_each(|name| write_name(&mut bytes, name));
        for (name, history) in
            self.users.names.iter().zip(self.interactions.chunk_by(|a, b| a.user_index == b.user_index))
        {
            let items = history.chunk_by(|a, b| a.item_index == b.item_index);
            write_name(&mut bytes, name);
            write_number(&mut bytes, items.clone().count());
            items.for_each(|rows| write_number(&mut bytes, rows[0].item_index as usize));
        }
        bytes
    }

    /// Parses the output of [`Self::to_bytes`], and hashes the names with `schema`. All rows are training rows.
    pub(crate) fn from_bytes(bytes: &[u8], schema: &Schema) -> Result<Self> {
        let length = bytes.len();
        Self::parse_bytes(bytes, schema).ok_or_else(|| error!(Corrupt, "cannot parse the catalog of {length} bytes"))
    }

    fn parse_bytes(mut bytes: &[u8], schema: &Schema) -> Option<Self> {
        let read_number = |bytes: &mut &[u8]| Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?));
        let read_value = |bytes: &mut &[u8], vocabulary: &mut Vocabulary, field_index| {
            let name_length = read_number(bytes)? as usize;
            let name = bytes.split_off(..name_length)?;
            Some(vocabulary.intern_value(schema.hash_token(FieldHasher::new(field_index), name), name))
        };
        let mut catalog = Self::default();
        for _ in 0..read_number(&mut bytes)? {
            read_value(&mut bytes, &mut catalog.items, 1)?;
        }
        while !bytes.is_empty() {
            let user_index = read_value(&mut bytes, &mut catalog.users, 0)?;
            for _ in 0..read_number(&mut bytes)? {
                let item_index = read_number(&mut bytes).filter(|&index| (index as usize) < catalog.items.ids.len())?;
                catalog.interactions.push(Interaction { user_index, item_index, subset: Subset::Training });
            }
        }
        Some(catalog)
    }
}
