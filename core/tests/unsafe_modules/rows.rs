//! Pulls, in which several shards write to one output array and prefetch rows.

use std::thread;

use embersync_core::Result;
use embersync_core::server::{Limits, Server, ServerConfig};
use embersync_core::table::{Content, TableSpec};
use embersync_core::worker::{Call, Direct, Ports, Pull, Session, SessionVisitor, Worker, WorkerConfig};

use crate::new_memory;

const SERVER_COUNT: usize = 3;

/// Calls each server on its own thread.
struct ParallelPorts(Vec<Server<'static>>);

impl Ports for ParallelPorts {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        thread::scope(|scope| {
            for (session, server) in sessions.iter_mut().zip(&mut self.0) {
                scope.spawn(move || visit(session, &mut Direct { server, peer: 0 }));
            }
        });
    }
}

#[test]
fn shards_fill_one_array_at_any_width() -> Result<()> {
    let create_config = |server| ServerConfig { server, servers: SERVER_COUNT, ..ServerConfig::new(Limits::DEFAULT) };
    let servers = (0..SERVER_COUNT).map(|server| Server::new(create_config(server), new_memory()));
    let ports = &mut ParallelPorts(servers.collect::<Result<_>>()?);
    let mut worker =
        Worker::new(WorkerConfig { servers: SERVER_COUNT, ..WorkerConfig::new(Limits::DEFAULT) }, new_memory())?;
    let idle = |_: &mut ParallelPorts| Ok(());
    for dim in [1, 7, 16, 33, 128] {
        let get_rows = |ids: &[u64]| Vec::from_iter(ids.iter().flat_map(|&id| vec![id as f32; dim]));
        let table = worker.declare(&format!("dim {dim}"), &TableSpec::hashed(dim))?.wait(ports, idle)?;
        let distinct_ids = Vec::from_iter(0..50);
        worker.assign(table, Content::Weights, &distinct_ids, &get_rows(&distinct_ids))?.wait(ports, idle)?;
        for id_count in [0, 1, 50, 300] {
            let ids = Vec::from_iter((0..id_count).map(|index| index * 7 % 50));
            let mut output = vec![f32::NAN; ids.len() * dim];
            worker.pull(&mut [Pull::new(table, &ids, &mut output)])?.wait(ports, idle)?;
            assert_eq!(output, get_rows(&ids));
        }
    }
    Ok(())
}
