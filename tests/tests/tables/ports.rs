//! Safe but incorrect `Ports` implementations, which must not make two sessions write the same row of a pull.

use std::task::Poll;

use embersync::{ErrorKind, Limits, Result, Sgd, TableSpec};
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::worker::{Call, Direct, Ports, Pull, Session, SessionVisitor, TableId, Worker, WorkerConfig};

use crate::calls::assert_error;

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(usize::MAX))
}

/// A worker with two servers and one table.
struct TestJob {
    worker: Worker<'static>,
    servers: Vec<Server<'static>>,
    table: TableId,
}

fn create_ports<'a>(servers: &'a mut [Server<'static>]) -> Vec<Direct<'a, 'static>> {
    servers.iter_mut().map(|server| Direct { server, peer: 0 }).collect()
}

fn create_job() -> Result<TestJob> {
    let create_config = |server| ServerConfig { server, servers: 2, ..ServerConfig::new(Limits::DEFAULT) };
    let mut servers =
        (0..2).map(|server| Server::new(create_config(server), create_memory())).collect::<Result<Vec<_>>>()?;
    let mut worker = Worker::new(WorkerConfig { servers: 2, ..WorkerConfig::new(Limits::DEFAULT) }, create_memory())?;
    let spec = TableSpec::ranged(8, 1).optimizer(Sgd::default(), 1.0);
    let table = worker.declare("items", &spec)?.wait(&mut create_ports(&mut servers), |_| Ok(()))?;
    Ok(TestJob { worker, servers, table })
}

/// Implements `Ports::visit_sessions` with a closure.
struct ClosurePorts<F>(F);

impl<F: FnMut(&mut [Session<'_>], &SessionVisitor<'_>)> Ports for ClosurePorts<F> {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        self.0(sessions, visit);
    }
}

#[test]
fn a_push_that_skips_a_session_fails_the_worker() -> Result<()> {
    let TestJob { mut worker, mut servers, table } = create_job()?;
    let mut ports = create_ports(&mut servers);
    worker.pull(&mut [Pull::new(table, &[0, 1], &mut [0.0; 2])])?.wait(&mut ports, |_| Ok(()))?;
    // The second session would keep position 1, which the first now has too.
    let result = worker.push(table, &[1, 0], None, &[1.0; 2], &mut Vec::from_iter(ports.drain(..1)));
    assert_error(result, ErrorKind::Invalid, "must visit all 2 sessions");
    assert!(worker.failure().is_some());
    Ok(())
}

#[test]
fn a_pull_ignores_the_sessions_of_another_worker() -> Result<()> {
    let (mut job, mut other) = (create_job()?, create_job()?);
    let mut rows = [f32::NAN; 2];
    let visit_foreign_sessions = |_: &mut [Session<'_>], visit: &SessionVisitor<'_>| {
        let mut ports = create_ports(&mut other.servers);
        let mut forward = ClosurePorts(|sessions: &mut [Session<'_>], _: &SessionVisitor<'_>| {
            ports.visit_sessions(sessions, 0, visit)
        });
        // A push passes the other worker's sessions to `forward`. It fails, because its visitor is never called.
        let _ = other.worker.push(other.table, &[], None, &[], &mut forward);
    };
    let result = job
        .worker
        .pull(&mut [Pull::new(job.table, &[0, 1], &mut rows)])?
        .poll(&mut ClosurePorts(visit_foreign_sessions));
    assert!(matches!(result, Poll::Ready(Err(_))) && rows.iter().all(|weight| weight.is_nan()), "{result:?} {rows:?}");
    Ok(())
}
