//! The cache connections of a job whose workers and servers are all in this process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embersync_core::cache::Mover;
use embersync_core::server::Server;
use embersync_core::worker::{Ports, Session, SessionVisitor};

use super::driver::{CacheConnections, Route};
use super::owner::{MoverIo, Owner};
use crate::local_server::{LocalServer, LocalServerPort};
use crate::threads::lock_mutex;
use crate::wait::Signal;
use crate::{Error, Result};

/// The cache owners of a job's workers, by rank.
#[derive(Default)]
pub(crate) struct OwnerRegistry {
    owners: Mutex<BTreeMap<usize, Arc<Owner>>>,
    /// Wakes the mover threads.
    mover_signal: Signal,
}

/// Connects the cache owner `server` to the `upstreams`, and adds it to `registry`. Workers wait on `worker_signal`.
pub(super) fn connect_owner<'a>(
    server: Server<'static>,
    upstreams: impl Iterator<Item = &'a Arc<LocalServer>>,
    registry: &Arc<OwnerRegistry>,
    worker_signal: &Arc<Signal>,
) -> Result<CacheConnections> {
    let open_port =
        |shard: &Arc<LocalServer>| Ok(LocalServerPort { peer: shard.lock().open_owner()?, server: Arc::clone(shard) });
    let upstreams = upstreams.map(open_port).collect::<Result<_>>()?;
    let (rank, signal, weak_registry) = (server.config().server, Arc::clone(worker_signal), Arc::downgrade(registry));
    let wake_mover = move || weak_registry.upgrade().iter().for_each(|registry| registry.mover_signal.notify());
    let owner = Owner::new(LocalServer::new(server, move || signal.notify()), wake_mover);
    lock_mutex(&registry.owners).insert(rank, Arc::clone(&owner));
    let route = Box::new(OwnerRoute {
        rank,
        owners: Vec::new(),
        registry: Arc::clone(registry),
        worker_signal: Arc::clone(worker_signal),
        last_epoch: worker_signal.epoch(),
    });
    let mover_io = Box::new(LocalMoverIo {
        upstreams,
        registry: Arc::clone(registry),
        worker_signal: Arc::clone(worker_signal),
        last_epoch: registry.mover_signal.epoch(),
    });
    Ok(CacheConnections { owner, route, mover_io })
}

/// The route from the worker with `rank` to all cache owners.
struct OwnerRoute {
    rank: usize,
    /// Copied from `registry` at the first call.
    owners: Vec<Arc<Owner>>,
    registry: Arc<OwnerRegistry>,
    worker_signal: Arc<Signal>,
    /// The epoch of `worker_signal` after the previous wait.
    last_epoch: u64,
}

impl Ports for OwnerRoute {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        if self.owners.len() < sessions.len() {
            self.owners = lock_mutex(&self.registry.owners).values().cloned().collect();
        }
        let first_index = self.rank.min(self.owners.len());
        for index in (first_index..self.owners.len()).chain(0..first_index) {
            self.owners[index].visit_session(self.rank, &mut sessions[index], visit);
        }
    }
}

impl Route for OwnerRoute {
    fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.worker_signal.wait(self.last_epoch, timeout);
        self.last_epoch = self.worker_signal.epoch();
        Ok(())
    }

    fn finish(&mut self, _: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        lock_mutex(&self.registry.owners).remove(&self.rank);
        Ok(())
    }
}

struct LocalMoverIo {
    upstreams: Vec<LocalServerPort>,
    registry: Arc<OwnerRegistry>,
    worker_signal: Arc<Signal>,
    /// The epoch of the registry's `mover_signal` after the previous wait.
    last_epoch: u64,
}

impl MoverIo for LocalMoverIo {
    fn exchange_messages(&mut self, mover: &mut Mover<'static>, server: &LocalServer) -> Result<bool> {
        mover.poll(&mut server.lock(), &mut self.upstreams)
    }

    fn wake_waiters(&self) {
        self.worker_signal.notify();
        // A server may hold another mover's request until this mover has reported a step.
        self.registry.mover_signal.notify();
    }

    fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.registry.mover_signal.wait(self.last_epoch, timeout);
        self.last_epoch = self.registry.mover_signal.epoch();
        Ok(())
    }

    fn fail(&mut self, cause: Error) -> Error {
        self.upstreams.iter().fold(cause, |cause, port| port.server.lock().fail(cause))
    }
}

impl Drop for LocalMoverIo {
    fn drop(&mut self) {
        self.upstreams.iter().for_each(|port| port.server.lock().close_reader(port.peer));
    }
}
