//! The host store conforms to `RowStore`, the suite detects violations, and a server can use another store.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use embersync::{Adam, ErrorKind, Level, Limits, Result, TableSpec, error};
use embersync_core::memory::{Heap, Memory};
use embersync_core::optim::Update;
use embersync_core::server::{Server, ServerConfig};
use embersync_core::standalone::{Table, TableConfig};
use embersync_core::store::{ABSENT, HostStore, RowStore, ScanFilter, ScanPage, conformance};
use embersync_core::table::{Content, RowsMut, TableContext};
use embersync_core::worker::{Call, Direct, Pull, Worker, WorkerConfig};

use crate::{assert_error, to_bits};

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(1 << 26))
}

#[test]
fn the_host_store_conforms_in_both_kinds_of_memory() -> Result<()> {
    let mut bytes = vec![MaybeUninit::uninit(); conformance::MEMORY_BYTES];
    conformance::list_cases().try_for_each(|case| {
        case.check_store(Memory::lent(&mut bytes), HostStore::new)?;
        case.with_level(Level::new()).check_store(create_memory(), HostStore::new)
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    IgnoresRemove,
    IgnoresClearDirty,
    SkipsLastGradient,
    SkipsScanPage,
    GatherFails,
}

/// A host store with its own heap, an injected fault, and a counter of `update` calls.
struct TestStore {
    inner: HostStore<'static>,
    memory: Memory<'static>,
    fault: Fault,
    update_count: Arc<AtomicUsize>,
}

impl TestStore {
    fn new(table: &TableContext<'_>, fault: Fault) -> Result<Self> {
        let mut memory = create_memory();
        Ok(Self { inner: HostStore::new(table, &mut memory)?, memory, fault, update_count: Arc::default() })
    }
}

impl RowStore<'_> for TestStore {
    fn configure(&mut self, table: &TableContext<'_>, _: &mut Memory<'_>) -> Result<()> {
        self.inner.configure(table, &mut self.memory)
    }

    fn row_count(&self) -> usize {
        self.inner.row_count()
    }

    fn slot_count(&self) -> usize {
        self.inner.slot_count()
    }

    fn reserve(&mut self, table: &TableContext<'_>, additional: usize, _: &mut Memory<'_>) -> Result<()> {
        self.inner.reserve(table, additional, &mut self.memory)
    }

    fn resolve(&self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        self.inner.resolve(table, ids, slots)
    }

    fn insert(&mut self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32], _: &mut Memory<'_>) -> Result<()> {
        self.inner.insert(table, ids, slots, &mut self.memory)
    }

    fn remove(&mut self, table: &TableContext<'_>, ids: &[u64]) -> Result<()> {
        self.inner.remove(table, if self.fault == Fault::IgnoresRemove { &[] } else { ids })
    }

    fn clear(&mut self) -> Result<()> {
        self.inner.clear()
    }

    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        output: RowsMut<'_>,
    ) -> Result<()> {
        if self.fault == Fault::GatherFails {
            return Err(error!(Io, "the device was lost"));
        }
        self.inner.gather(table, content, ids, slots, output)
    }

    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        self.update_count.fetch_add(1, Ordering::Relaxed);
        let len = slots.len().saturating_sub(usize::from(self.fault == Fault::SkipsLastGradient));
        self.inner.update(table, update, &slots[..len], gradients)
    }

    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        _: &mut Memory<'_>,
    ) -> Result<()> {
        self.inner.assign(table, content, ids, rows, &mut self.memory)
    }

    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        self.inner.finalize_drift(table, slots)
    }

    fn scan(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        let page = self.inner.scan(filter, cursor, ids)?;
        Ok(if self.fault == Fault::SkipsScanPage && cursor == 0 { ScanPage { id_count: 0, ..page } } else { page })
    }

    fn clear_dirty(&mut self, _: &mut Memory<'_>) -> Result<()> {
        if self.fault == Fault::IgnoresClearDirty { Ok(()) } else { self.inner.clear_dirty(&mut self.memory) }
    }
}

#[test]
fn the_suite_names_the_method_that_violates_the_contract() -> Result<()> {
    let case = conformance::list_cases().next().unwrap();
    let check_fault = |fault| case.check_store(create_memory(), |table, _| TestStore::new(table, fault));
    assert_error(check_fault(Fault::IgnoresRemove), ErrorKind::Mismatch, "remove: ");
    assert_error(check_fault(Fault::IgnoresClearDirty), ErrorKind::Mismatch, "does not match Dirty");
    assert_error(check_fault(Fault::SkipsLastGradient), ErrorKind::Mismatch, "gather: ");
    assert_error(check_fault(Fault::SkipsScanPage), ErrorKind::Mismatch, "listed 0 times");
    check_fault(Fault::None)
}

#[test]
fn a_host_store_reuses_slots_and_memory_after_removals() -> Result<()> {
    const BATCH_LEN: u64 = 4000;
    let (heap, owner) =
        (Heap::new(1 << 26), Table::new("items", TableConfig::new(TableSpec::hashed(2), 1 << 20, 1), create_memory())?);
    let (table, memory) = (owner.context(), &mut Memory::growable(heap.clone()));
    let (mut store, mut used_bytes) = (HostStore::new(table, memory)?, Vec::new());
    store.configure(table, memory)?;
    for start in (0..40).map(|batch_index| batch_index * BATCH_LEN) {
        let ids = Vec::from_iter(start..start + BATCH_LEN);
        store.insert(table, &ids, &mut vec![ABSENT; ids.len()], memory)?;
        assert_eq!((store.row_count(), store.slot_count()), (ids.len(), ids.len()));
        store.remove(table, &ids)?;
        used_bytes.push(heap.used());
    }
    // A segment of the index grows once if tombstones fill it, and is then rehashed in place.
    assert!(used_bytes[39] < 4 * used_bytes[0], "{used_bytes:?}");
    drop(store);
    assert_eq!(heap.used(), 0);
    Ok(())
}

/// Trains 5 steps on a server with a store that has `fault`, or with a host store. Returns the weights.
fn train_on_server(fault: Option<Fault>, update_count: &Arc<AtomicUsize>) -> Result<Vec<u32>> {
    let (server, update_count) =
        (&mut Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?, Arc::clone(update_count));
    server.set_store_factory(Box::new(move |table| {
        let Some(fault) = fault else { return Ok(None) };
        Ok(Some(Box::new(TestStore { update_count: Arc::clone(&update_count), ..TestStore::new(table, fault)? })))
    }));
    let (ports, mut worker) =
        (&mut [Direct { server, peer: 0 }], Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory())?);
    let table = worker
        .declare("items", &TableSpec::hashed(1).optimizer(Adam::DEFAULT, 0.1))?
        .wait(ports, |_| unreachable!())?;
    let (ids, mut rows) = (Vec::from_iter(0..1000), vec![0.0; 1000]);
    for step_index in 0..5 {
        worker.push(table, &ids[step_index * 100..], None, &vec![0.5; 1000 - step_index * 100], ports)?;
        worker.step()?.wait(ports, |_| unreachable!())?;
    }
    worker.pull(&mut [Pull::new(table, &ids, &mut rows)])?.wait(ports, |_| unreachable!())?;
    Ok(to_bits(&rows))
}

#[test]
fn a_server_calls_a_user_defined_store_once_per_batch() -> Result<()> {
    let update_count = Arc::default();
    assert_eq!(train_on_server(Some(Fault::None), &update_count)?, train_on_server(None, &update_count)?);
    assert_eq!(update_count.load(Ordering::Relaxed), 5);
    assert_error(train_on_server(Some(Fault::GatherFails), &update_count), ErrorKind::Io, "the device was lost");
    Ok(())
}
