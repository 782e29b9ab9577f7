//! The mover's control operations, which transfer no rows: declaring and leasing a table, confirming a flush, and
//! releasing the tables. One runs at a time.

use super::upstream::{UpstreamServer, Upstreams};
use crate::message::{LeaseEvent, MAX_RATES, Reply, Request};
use crate::optim::OptimizerSignature;
use crate::server::CacheParts;
use crate::table::Content;
use crate::worker::Port;
use crate::worker::client::{build_unexpected_reply_error, merge_declarations};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ControlOp {
    Declare,
    /// Retracts a declaration from the servers that accepted it, after another rejected it.
    Retract,
    AcquireLease {
        table: usize,
    },
    /// Reads the table's step count, and its recent learning rates from index `skip`, from server 0.
    ReadTimeline {
        table: usize,
        skip: u32,
    },
    /// Confirms that the servers have this `version` of the table, and with `releases_lease` ends the lease.
    Flush {
        table: usize,
        version: u64,
        releases_lease: bool,
    },
    Finish,
}

#[derive(Default)]
pub(super) struct ControlState {
    operation: Option<ControlOp>,
    /// The error of the declaration that is being retracted.
    rejection: Option<Error>,
    released_table_count: usize,
    /// Whether every server has acknowledged `Finish`.
    pub(super) has_finished: bool,
}

impl ControlState {
    /// Whether `server` has acknowledged `Finish`, after which it may close its link.
    pub(super) fn has_left(&self, server: &UpstreamServer<'_>) -> bool {
        self.operation == Some(ControlOp::Finish) && server.is_control_complete()
    }

    /// Advances the current operation, or starts the next. Returns whether it made progress.
    pub(super) fn poll<'m>(
        &mut self,
        upstreams: &mut Upstreams<'m>,
        cache: &mut CacheParts<'_, 'm>,
        ports: &mut [impl Port],
    ) -> Result<bool> {
        let Some(operation) = self.operation else {
            let next = self.select_operation(cache);
            self.start_operation(next, upstreams);
            return Ok(next.is_some());
        };
        if upstreams.servers.iter().all(UpstreamServer::is_control_complete) {
            let next = self.complete_operation(operation, upstreams, cache, ports)?;
            self.start_operation(next, upstreams);
            return Ok(true);
        }
        let mut has_sent = false;
        for (server, port) in upstreams.servers.iter_mut().zip(ports).filter(|(server, _)| !server.is_control_sent) {
            server.is_control_sent = send_request(operation, server, cache, port)?;
            has_sent |= server.is_control_sent;
        }
        Ok(has_sent)
    }

    fn start_operation(&mut self, operation: Option<ControlOp>, upstreams: &mut Upstreams<'_>) {
        self.operation = operation;
        for (index, server) in upstreams.servers.iter_mut().enumerate() {
            server.is_control_sent = index > 0 && matches!(operation, Some(ControlOp::ReadTimeline { .. }));
        }
    }

    fn select_operation(&self, cache: &mut CacheParts<'_, '_>) -> Option<ControlOp> {
        if cache.state.declaration.as_ref().is_some_and(|declaration| declaration.rejection.is_none()) {
            return Some(ControlOp::Declare);
        }
        if cache.all_have_finished {
            let table = self.released_table_count;
            let Some(store) = cache.iter_stores().nth(table) else { return Some(ControlOp::Finish) };
            store.is_flush_requested = true;
            let flush = ControlOp::Flush { table, version: store.version, releases_lease: true };
            return (!store.has_dirty_rows()).then_some(flush);
        }
        let (table, store) =
            cache.iter_stores().enumerate().find(|(_, store)| store.is_flush_requested && !store.has_dirty_rows())?;
        Some(ControlOp::Flush { table, version: store.version, releases_lease: false })
    }

    /// Completes `operation`, to which every server has replied, and returns the operation that must follow it.
    fn complete_operation<'m>(
        &mut self,
        operation: ControlOp,
        upstreams: &mut Upstreams<'m>,
        cache: &mut CacheParts<'_, 'm>,
        ports: &[impl Port],
    ) -> Result<Option<ControlOp>> {
        match operation {
            ControlOp::Declare => {
                let rejections = upstreams.servers.iter_mut().filter_map(|server| server.client.rejection.take());
                self.rejection = rejections.reduce(|first, _| first);
                if self.rejection.is_some() {
                    return Ok(Some(ControlOp::Retract));
                }
                let table = cache.shards.len();
                let Err(cause) = add_table(upstreams, cache, ports) else {
                    return Ok(Some(ControlOp::AcquireLease { table }));
                };
                upstreams.servers.iter_mut().for_each(|server| server.table_numbers.truncate(table));
                reject_declaration(cache, Some(cause));
            }
            ControlOp::Retract => reject_declaration(cache, self.rejection.take()),
            ControlOp::AcquireLease { table } => return Ok(Some(ControlOp::ReadTimeline { table, skip: 0 })),
            ControlOp::ReadTimeline { table, skip } => {
                let skip = skip + MAX_RATES as u32;
                if skip < cache.shards[table].read_timeline(0, &mut []).timeline.rates {
                    return Ok(Some(ControlOp::ReadTimeline { table, skip }));
                }
                cache.state.declaration = None;
            }
            ControlOp::Flush { table, version, releases_lease } => {
                let (_, store) = cache.shards[table].get_cache_mut()?;
                (store.flushed_version, store.is_flush_requested) = (version, store.version != version);
                self.released_table_count += usize::from(releases_lease);
            }
            ControlOp::Finish => (self.has_finished, cache.state.is_closed) = (true, true),
        }
        Ok(None)
    }

    /// Consumes a server's `reply` to the current operation. Only a declaration may be rejected.
    pub(super) fn handle_reply(&self, cache: &mut CacheParts<'_, '_>, reply: &Reply<'_>) -> Result<()> {
        match (self.operation, *reply) {
            (Some(ControlOp::Declare), Reply::Declared(_) | Reply::Refused(_))
            | (Some(ControlOp::AcquireLease { .. } | ControlOp::Flush { .. }), Reply::Stats(_))
            | (Some(ControlOp::Retract | ControlOp::Finish), Reply::Done) => Ok(()),
            (Some(ControlOp::ReadTimeline { table, skip }), Reply::Timeline(rates)) if rates.skip == skip => {
                cache.shards[table].restore_timeline(&rates)
            }
            (_, Reply::Refused(error) | Reply::RowsRefused { error, .. }) => Err(error.to_error()),
            _ => Err(build_unexpected_reply_error()),
        }
    }
}

/// Sends the request of `operation` to `server`. Returns `false` if `port` is full.
fn send_request(
    operation: ControlOp,
    UpstreamServer { client, table_numbers, .. }: &mut UpstreamServer<'_>,
    cache: &CacheParts<'_, '_>,
    port: &mut dyn Port,
) -> Result<bool> {
    let build_lease_request = |table: usize, event| Request::Lease { table: table_numbers[table], event };
    let request = match operation {
        ControlOp::Declare => {
            let Some(declaration) = &cache.state.declaration else { return Ok(false) };
            return client.send_declare(port, &declaration.name, declaration.spec);
        }
        ControlOp::Retract => return client.send_retract(port, false),
        ControlOp::AcquireLease { table } => build_lease_request(table, LeaseEvent::Acquire),
        ControlOp::ReadTimeline { table, skip } => {
            Request::Timeline { table: table_numbers[table], skip, max_rates: MAX_RATES as u32 }
        }
        ControlOp::Flush { table, releases_lease: true, .. } => build_lease_request(table, LeaseEvent::Release),
        ControlOp::Flush { table, .. } => build_lease_request(table, LeaseEvent::Flush),
        ControlOp::Finish => Request::Finish,
    };
    client.send(port, &request)
}

/// Creates the cache's storage for the table that all servers have just declared.
fn add_table<'m>(upstreams: &mut Upstreams<'m>, cache: &mut CacheParts<'_, 'm>, ports: &[impl Port]) -> Result<()> {
    let name = &cache.state.declaration.as_ref().ok_or_else(build_unexpected_reply_error)?.name;
    let (declared, _) = merge_declarations(name, upstreams.servers.iter().map(|server| &server.client))?;
    for server in upstreams.servers.iter_mut() {
        server.table_numbers.push(server.client.declared.ok_or_else(build_unexpected_reply_error)?.table)?;
    }
    let shard = cache.create_shard(&declared.spec)?;
    let signatures = [declared.optimizer_signature, shard.table.compute_optimizer_signature()?];
    OptimizerSignature::check_equal(&shard.table.name, signatures, [&"the server", &"the cache"])?;
    let has_direct_port = ports.iter().any(|port| port.max_payload().is_none());
    let record_width = shard.table.layout.width(Content::select_record(declared.spec.lifecycle.is_enabled()));
    upstreams.reserve_buffers(record_width, has_direct_port, cache.memory)?;
    cache.add_shard(shard)
}

/// Passes `cause` to the worker whose declaration is held.
fn reject_declaration(cache: &mut CacheParts<'_, '_>, cause: Option<Error>) {
    if let Some(declaration) = &mut cache.state.declaration {
        declaration.rejection = cause;
    }
}
