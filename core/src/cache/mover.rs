//! Transferring rows between a cache and its servers.
//!
//! A server receives, in this order: the transfers planned at one step, the steps applied since, and the transfers
//! planned next. It is therefore at the cache's step whenever it reads or writes a record.

use core::fmt;

use super::control::ControlState;
use super::upstream::{UpstreamQueues, UpstreamServer, Upstreams};
use crate::cache_state::{CacheConfig, MAX_LAG_STEPS};
use crate::memory::{Buffer, Memory};
use crate::message::{Reply, Responder};
use crate::server::{CacheParts, Server};
use crate::simd::PREFETCH_DISTANCE;
use crate::table::{Content, Partition, RowsMut};
use crate::worker::Port;
use crate::worker::client::build_unexpected_reply_error;
use crate::{Result, ensure};

/// The half of a cache that is a client of the servers. The other half is a [`Server`], which the workers call.
pub struct Mover<'m> {
    upstreams: Upstreams<'m>,
    control: ControlState,
    /// The job's step count when all applied steps had last been sent to the servers.
    sent_step: u64,
}

impl<'m> Mover<'m> {
    /// Creates both halves of a cache whose tables are on `servers` servers. The fast tier's rows are allocated from
    /// `fast_memory`, if it is `Some`, and everything else from `memory`.
    ///
    /// # Errors
    /// `Invalid` if `config` is out of range or `servers` is 0; `Full` if `memory` is too small.
    pub fn new(
        config: CacheConfig<'m>,
        servers: usize,
        mut memory: Memory<'m>,
        fast_memory: Option<Memory<'m>>,
    ) -> Result<(Self, Server<'m>)> {
        config.check()?;
        ensure!(servers > 0, Invalid, "servers must be >= 1, got 0");
        let upstreams = Upstreams::new(&config.server.limits, servers, &mut memory)?;
        let mover = Self { upstreams, control: ControlState::default(), sent_step: 0 };
        Ok((mover, Server::new_cache(config, memory, fast_memory)?))
    }

    /// Does a bounded amount of non-blocking work for the cache half `server`, with one of `ports` for each upstream
    /// server. Returns whether it made progress; if so, retry the requests that `server` holds. An error fails
    /// `server`.
    pub fn poll(&mut self, server: &mut Server<'m>, ports: &mut [impl Port]) -> Result<bool> {
        let previous_steps = server.totals().steps;
        server.advance()?;
        let has_progressed = self.poll_upstreams(server, ports).map_err(|cause| server.fail(cause))?;
        Ok(has_progressed || server.totals().steps > previous_steps)
    }

    /// Whether all leases are released and every server has acknowledged `Finish`, so that the links may close.
    pub fn has_left(&self) -> bool {
        self.control.has_finished
    }

    fn poll_upstreams(&mut self, server: &mut Server<'m>, ports: &mut [impl Port]) -> Result<bool> {
        let (port_count, server_count) = (ports.len(), self.upstreams.servers.len());
        ensure!(
            port_count == server_count,
            Invalid("ports must have one entry per server"),
            "ports must have length {server_count}, got {port_count}"
        );
        let (mut cache, mut has_progressed) = (server.get_cache_parts()?, false);
        if self.has_left() {
            return Ok(false);
        }
        for (index, port) in ports.iter_mut().enumerate() {
            if !self.control.has_left(&self.upstreams.servers[index]) {
                has_progressed |= port.receive(&mut UpstreamResponder { mover: self, cache: &mut cache, index })?;
            }
        }
        has_progressed |= self.send_transfers(ports)?;
        let servers = &mut self.upstreams.servers;
        if !servers.iter().any(UpstreamServer::has_queued_transfers) {
            for (server, port) in servers.iter_mut().zip(&mut *ports) {
                has_progressed |= server.send_steps(cache.state, port)?;
            }
            if servers.iter().all(|server| server.sent_step_count == cache.state.steps.len()) {
                servers.iter_mut().for_each(|server| server.sent_step_count = 0);
                cache.state.steps.clear();
                self.sent_step = cache.step;
                has_progressed |=
                    self.control.poll(&mut self.upstreams, &mut cache, ports)? || self.plan_transfers(&mut cache)?;
                self.send_transfers(ports)?;
            }
        }
        let oldest_fetches = self.upstreams.servers.iter().filter_map(|server| server.pending_fetches().first());
        let max_fetch_age = oldest_fetches.map(|fetch| (cache.step as u32).wrapping_sub(fetch.step)).max().unwrap_or(0);
        let step_limit = self.sent_step.min(cache.step - u64::from(max_fetch_age)) + MAX_LAG_STEPS;
        let was_at_limit = core::mem::replace(&mut cache.state.step_limit, step_limit) == cache.step;
        ports.iter_mut().try_for_each(|port| port.flush().map(drop))?;
        Ok(has_progressed || (was_at_limit && step_limit > cache.step))
    }

    fn send_transfers(&mut self, ports: &mut [impl Port]) -> Result<bool> {
        let mut connections = self.upstreams.servers.iter_mut().zip(ports);
        connections.try_fold(false, |has_sent, (server, port)| Ok(server.send_transfers(port)? || has_sent))
    }

    /// Queues the next transfers: those of a flush, or else those of the most urgent pin request that can proceed.
    /// Returns whether it made progress.
    fn plan_transfers(&mut self, cache: &mut CacheParts<'_, 'm>) -> Result<bool> {
        let (server_count, step) = (self.upstreams.servers.len(), cache.step as u32);
        let fetch_capacity = self.upstreams.servers.iter().map(UpstreamServer::fetch_capacity).min().unwrap_or(0);
        loop {
            let flushing_table =
                cache.iter_stores().position(|store| store.is_flush_requested && store.has_dirty_rows());
            let stores = cache.iter_stores().enumerate().filter(|(_, store)| store.may_plan && fetch_capacity > 0);
            let requests = stores.filter_map(|(table, store)| {
                let request = store.select_request();
                store.may_plan = request.is_some();
                request.map(|(priority, request)| (priority, table, Some(request)))
            });
            let next = flushing_table
                .map(|table| (table, None))
                .or_else(|| requests.min().map(|(_, table, request)| (table, request)));
            let Some((table, request)) = next else { return Ok(false) };
            let (context, store) = cache.shards[table].get_cache_mut()?;
            let has_lifecycle = context.spec.lifecycle.is_enabled();
            let max_rows =
                self.upstreams.compute_max_transfer_rows(context.layout.width(Content::select_record(has_lifecycle)));
            let (partition, stats) = (Partition::new(context.spec.keys, server_count), &mut cache.state.traffic);
            let queues = &mut UpstreamQueues {
                servers: &mut self.upstreams.servers,
                partition,
                table,
                has_lifecycle,
                step,
                stats,
            };
            let Some(request) = request else { return store.write_back_rows(context, queues, max_rows).map(|()| true) };
            if store.plan_request(context, request, queues, max_rows.min(fetch_capacity))? {
                return Ok(true);
            }
            store.may_plan = false;
        }
    }
}

impl fmt::Debug for Mover<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mover").field("servers", &self.upstreams.servers.len()).finish_non_exhaustive()
    }
}

/// Receives the replies of the upstream server at `index`.
struct UpstreamResponder<'a, 'c, 'm> {
    mover: &'a mut Mover<'m>,
    cache: &'a mut CacheParts<'c, 'm>,
    index: usize,
}

impl UpstreamResponder<'_, '_, '_> {
    /// Stores fetched `rows` of `width` floats in their slots.
    fn store_rows(&mut self, width: usize, rows: &[f32]) -> Result<()> {
        let (server, cache) = (&mut self.mover.upstreams.servers[self.index], &mut *self.cache);
        let row_count =
            rows.len().checked_div(width).filter(|&count| count > 0).ok_or_else(build_unexpected_reply_error)?;
        server.client.handle_rows(row_count)?;
        let fetches = server.pending_fetches();
        for (index, (fetch, row)) in fetches.iter().zip(rows.chunks_exact(width)).enumerate() {
            let (table, store) = cache.shards[fetch.table as usize].get_cache_mut()?;
            let expected_width = table.layout.width(Content::select_fetched(table.spec.lifecycle.is_enabled()));
            ensure!(
                width == expected_width,
                Corrupt("received rows have the wrong width"),
                "rows of table {} have width {width}, expected {expected_width}",
                table.name
            );
            if let Some(later_fetch) = fetches.get(index + PREFETCH_DISTANCE).filter(|later| later.table == fetch.table)
            {
                store.prefetch_slot(later_fetch.slot);
            }
            store.receive_row(table, fetch.slot, row)?;
        }
        cache.state.traffic.bytes_fetched += (row_count * (8 + 4 * width)) as u64;
        server.complete_fetches(row_count);
        Ok(())
    }
}

impl Responder for UpstreamResponder<'_, '_, '_> {
    fn max_payload(&self) -> usize {
        4 * self.mover.upstreams.receive_buffer.limit()
    }

    fn send_reply(&mut self, reply: &Reply<'_>) -> Result<bool> {
        self.mover.upstreams.servers[self.index].client.handle_reply(reply)?;
        match *reply {
            Reply::Rows { width, rows } => self.store_rows(width as usize, rows)?,
            Reply::OverBudget(error) => self.cache.state.upstream_error = Some(error.to_error()),
            _ => self.mover.control.handle_reply(self.cache, reply)?,
        }
        Ok(true)
    }

    fn send_rows(&mut self, row_count: usize, width: usize, fill: &mut dyn FnMut(RowsMut<'_>)) -> Result<bool> {
        let mut rows = core::mem::replace(&mut self.mover.upstreams.receive_buffer, Buffer::empty());
        rows.resize_for_overwrite(row_count * width).map_err(|_| build_unexpected_reply_error())?;
        fill(RowsMut::packed(&mut rows));
        let result = self.store_rows(width, &rows);
        self.mover.upstreams.receive_buffer = rows;
        result.map(|()| true)
    }
}
