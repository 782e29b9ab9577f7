//! A row store from outside the crate, with no allocator: an array of rows that is searched linearly.
//!
//! `cargo test -p embersync-core --example custom_store`

#![no_std]

use core::ops::Range;
use core::task::Poll;

use embersync_core::memory::{Arena, Memory};
use embersync_core::optim::Update;
use embersync_core::store::{ABSENT, RowStore, ScanFilter, ScanPage, conformance};
use embersync_core::table::{Content, Row, RowLayout, RowMut, RowsMut, TableContext};
use embersync_core::{Result, ensure, error};

const MAX_ROWS: usize = 64;
const MAX_FLOATS: usize = 60;

/// One row, with its weights and state in one array.
#[derive(Clone, Copy, Debug)]
struct Entry {
    id: u64,
    floats: [f32; MAX_FLOATS],
    stamp: [u64; 2],
    is_dirty: bool,
}

impl Entry {
    fn as_row(&self, RowLayout { dim, state, stamp }: RowLayout) -> Row<'_> {
        Row { weights: &self.floats[..dim], state: &self.floats[dim..][..state], stamp: &self.stamp[..stamp] }
    }

    fn as_row_mut(&mut self, layout: RowLayout) -> RowMut<'_> {
        let (weights, rest) = self.floats.split_at_mut(layout.dim);
        RowMut { weights, state: &mut rest[..layout.state], stamp: &mut self.stamp[..layout.stamp] }
    }
}

/// Up to 64 rows, each with up to 60 floats of weights and state. A row's slot is its index in the array.
#[derive(Debug)]
pub struct ArrayStore {
    entries: [Option<Entry>; MAX_ROWS],
    max_rows: usize,
}

impl ArrayStore {
    /// An empty store for `table`.
    pub fn new(table: &TableContext<'_>, _memory: &mut Memory<'_>) -> Result<Self> {
        Ok(Self { entries: [None; _], max_rows: table.max_rows().min(MAX_ROWS) })
    }

    fn find_slot(&self, id: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.as_ref().is_some_and(|entry| entry.id == id))
    }

    fn find_or_insert(&mut self, table: &TableContext<'_>, id: u64) -> Result<(usize, &mut Entry)> {
        let slot = self.find_slot(id).or_else(|| self.entries[..self.max_rows].iter().position(Option::is_none));
        let slot = slot.ok_or_else(|| error!(Full, "the store is full at {} rows", self.max_rows))?;
        let entry = self.entries[slot].get_or_insert_with(|| {
            let mut entry = Entry { id, floats: [0.0; _], stamp: [0; 2], is_dirty: true };
            table.initialize_row(id, entry.as_row_mut(table.layout()));
            entry
        });
        Ok((slot, entry))
    }
}

impl RowStore<'_> for ArrayStore {
    fn configure(&mut self, table: &TableContext<'_>, _memory: &mut Memory<'_>) -> Result<()> {
        let float_count = table.layout().width(Content::WithState);
        ensure!(float_count <= MAX_FLOATS, Full, "a row has {float_count} floats, and the limit is {MAX_FLOATS}");
        self.entries.iter_mut().flatten().for_each(|entry| table.reset_state(entry.as_row_mut(table.layout())));
        Ok(())
    }

    fn row_count(&self) -> usize {
        self.entries.iter().flatten().count()
    }

    fn slot_count(&self) -> usize {
        self.max_rows
    }

    fn reserve(&mut self, _table: &TableContext<'_>, additional: usize, _memory: &mut Memory<'_>) -> Result<()> {
        ensure!(additional <= self.max_rows - self.row_count(), Full, "the store is full at {} rows", self.max_rows);
        Ok(())
    }

    fn resolve(&self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        Poll::Ready(ids.iter().zip(slots).try_for_each(|(&id, slot)| {
            table.check_id(id).map(|()| *slot = self.find_slot(id).map_or(ABSENT, |slot| slot as u32))
        }))
    }

    fn insert(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &mut [u32],
        _memory: &mut Memory<'_>,
    ) -> Result<()> {
        for (&id, slot) in ids.iter().zip(slots).filter(|(_, slot)| **slot == ABSENT) {
            *slot = self.find_or_insert(table, id)?.0 as u32;
        }
        Ok(())
    }

    fn remove(&mut self, _table: &TableContext<'_>, ids: &[u64]) -> Result<()> {
        self.entries.iter_mut().for_each(|entry| _ = entry.take_if(|entry| ids.contains(&entry.id)));
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        self.entries.fill(None);
        Ok(())
    }

    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        mut output: RowsMut<'_>,
    ) -> Result<()> {
        for (index, (&id, &slot)) in ids.iter().zip(slots).enumerate() {
            let row =
                self.entries.get(slot as usize).and_then(Option::as_ref).map(|entry| entry.as_row(table.layout()));
            table.read_row(content, id, row, output.get_row(index, table.layout().width(content)));
        }
        Ok(())
    }

    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        let mut non_finite_index = None;
        for (index, (&slot, gradient)) in slots.iter().zip(gradients.chunks_exact(update.dim())).enumerate() {
            let entry = self.entries[slot as usize].as_mut().ok_or_else(|| error!(Invalid, "slot {slot} is empty"))?;
            entry.is_dirty = true;
            if !table.update_row(update, entry.as_row_mut(table.layout()), gradient) {
                non_finite_index.get_or_insert(index);
            }
        }
        Ok(non_finite_index)
    }

    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        _memory: &mut Memory<'_>,
    ) -> Result<()> {
        for (&id, values) in ids.iter().zip(rows.chunks_exact(table.layout().width(content))) {
            let (_, entry) = self.find_or_insert(table, id)?;
            entry.is_dirty = true;
            table.assign_row(content, entry.as_row_mut(table.layout()), values)?;
        }
        Ok(())
    }

    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        let entries = self.entries[slots.start as usize..slots.end as usize].iter_mut().flatten();
        entries.for_each(|entry| table.finalize_drift(entry.as_row_mut(table.layout())));
        Ok(())
    }

    fn scan(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        let entries = self.entries.iter().zip(0..).skip(cursor as usize);
        let mut matches = entries.filter_map(|(entry, slot)| {
            entry.as_ref().filter(|entry| filter == ScanFilter::All || entry.is_dirty).map(|entry| (entry.id, slot))
        });
        let id_count = ids.iter_mut().zip(&mut matches).map(|(output, (id, _))| *output = id).count();
        Ok(ScanPage { id_count, next_cursor: matches.next().map(|(_, slot)| slot) })
    }

    fn clear_dirty(&mut self, _memory: &mut Memory<'_>) -> Result<()> {
        self.entries.iter_mut().flatten().for_each(|entry| entry.is_dirty = false);
        Ok(())
    }
}

/// Runs the conformance suite on [`ArrayStore`].
pub fn check_conformance() -> Result<()> {
    let mut arena = Arena::<{ conformance::MEMORY_BYTES }>::EMPTY;
    conformance::list_cases().try_for_each(|case| case.check_store(arena.memory(), ArrayStore::new))
}

#[test]
fn the_store_passes_the_conformance_suite() -> Result<()> {
    check_conformance()
}

#[test]
fn a_standalone_table_trains_in_the_store() -> Result<()> {
    use embersync_core::standalone::{Sgd, Table, TableConfig, TableSpec};

    let (mut arena, mut row) = (Arena::<4096>::EMPTY, [0.0; 2]);
    let config = TableConfig::new(TableSpec::hashed(2).optimizer(Sgd::default(), 0.5), MAX_ROWS, 8);
    let mut table = Table::with_store("items", config, arena.memory(), ArrayStore::new)?;
    table.push(&[7], &[1.0, -2.0])?;
    table.step()?;
    table.pull(&[7], &mut row)?;
    assert_eq!((row, table.store().row_count()), ([-0.5, 1.0], 1));
    Ok(())
}
