//! The choice of a device for each table of a process.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use embersync_core::server::{Server, StoreFactory};
use embersync_core::{Result, error};

use crate::device::Device;
use crate::store::{CudaStore, SharedStore, StoreState};

/// The tables that servers store on a device, by name. Clones share the same choices.
#[derive(Clone, Default)]
pub struct Placement(Arc<Mutex<HashMap<String, PlacedTable>>>);

struct PlacedTable {
    device: Device,
    /// The store that was created last. It is the table's only one if the process has one server.
    store: Weak<Mutex<StoreState>>,
    /// The table's index on that server, once it has been looked up.
    index: Option<usize>,
}

impl Placement {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, PlacedTable>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stores the table `name` on `device`, or with `None` in host memory, if it is declared from now on.
    pub fn set_device(&self, name: &str, device: Option<&Device>) {
        let mut tables = self.lock();
        let Some(device) = device.cloned() else { return drop(tables.remove(name)) };
        let create_entry = || PlacedTable { device: device.clone(), store: Weak::new(), index: None };
        tables.entry(name.into()).or_insert_with(create_entry).device = device.clone();
    }

    /// The argument of [`Server::set_store_factory`] that applies these choices.
    pub fn create_store_factory(&self) -> StoreFactory {
        let placement = self.clone();
        Box::new(move |context| {
            let mut tables = placement.lock();
            let Some(table) = tables.get_mut(context.name()) else { return Ok(None) };
            let store = CudaStore::new(&table.device, context)?;
            (table.store, table.index) = (store.shared.downgrade(), None);
            Ok(Some(Box::new(store)))
        })
    }

    /// The index and the store of the table `name` on `server`, which must be the only one with this placement.
    pub(crate) fn find_store(&self, server: &Server<'_>, name: &str) -> Result<(usize, SharedStore)> {
        let mut tables = self.lock();
        let location = tables.get_mut(name).and_then(|table| {
            table.index = table.index.or_else(|| server.find_table(name));
            table.index.zip(SharedStore::upgrade(&table.store))
        });
        location.ok_or_else(|| error!(Invalid, "table {name} is not stored on a device"))
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.lock().iter().map(|(name, table)| (name, &table.device))).finish()
    }
}
