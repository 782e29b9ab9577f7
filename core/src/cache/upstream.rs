//! The mover's state for the servers that hold a cache's tables.

use crate::cache_state::{CacheState, CacheStats, TransferQueue, min};
use crate::config::Limits;
use crate::memory::{Buffer, Memory, bytes_for, sum_sizes, sum_sizes_over};
use crate::message::{LeaseEvent, Request};
use crate::table::{Content, Partition, TableSpec};
use crate::worker::Port;
use crate::worker::client::Client;
use crate::{Result, error};

/// The maximum rows and floats that one poll transfers in each direction. They bound the time that it delays a pull.
const MAX_TRANSFER_ROWS: usize = 256;
const MAX_TRANSFER_FLOATS: usize = 1 << 15;

/// A row that was requested from a server.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    pub(super) table: u32,
    pub(super) slot: u32,
    /// The low 32 bits of the job's step count at the time of the request.
    pub(super) step: u32,
}

pub(super) struct UpstreamServer<'m> {
    pub(super) client: Client,
    /// The server's number for each cached table.
    pub(super) table_numbers: Buffer<'m, u32>,
    /// Whether the current control operation's request was sent to it.
    pub(super) is_control_sent: bool,
    /// The number of queued steps that were sent to it.
    pub(super) sent_step_count: usize,
    /// The index of the table of all queued transfers. Write-backs are sent before fetches.
    queued_table: usize,
    queued_table_has_lifecycle: bool,
    write_back_ids: Buffer<'m, u64>,
    write_back_records: Buffer<'m, f32>,
    sent_write_back_count: usize,
    fetch_ids: Buffer<'m, u64>,
    sent_fetch_count: usize,
    /// Rows arrive in request order, and the first `received_count` have arrived.
    fetches: Buffer<'m, Fetch>,
    received_count: usize,
}

impl<'m> UpstreamServer<'m> {
    fn new(limits: &Limits, max_rows: usize, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            client: Client::new(),
            table_numbers: memory.buffer(limits.tables)?,
            is_control_sent: false,
            sent_step_count: 0,
            queued_table: 0,
            queued_table_has_lifecycle: false,
            write_back_ids: memory.buffer(max_rows)?,
            write_back_records: Buffer::empty(),
            sent_write_back_count: 0,
            fetch_ids: memory.buffer(max_rows)?,
            sent_fetch_count: 0,
            fetches: memory.buffer(2 * limits.ids)?,
            received_count: 0,
        })
    }

    const fn storage_bytes(limits: &Limits, max_rows: usize) -> usize {
        let (id_bytes, fetch_bytes) = (bytes_for::<u64>(max_rows), bytes_for::<Fetch>(limits.ids.saturating_mul(2)));
        sum_sizes([bytes_for::<u32>(limits.tables), id_bytes, id_bytes, fetch_bytes])
    }

    /// Whether it has replied to the current control operation.
    pub(super) fn is_control_complete(&self) -> bool {
        self.is_control_sent && !self.client.has_pending_replies()
    }

    pub(super) fn has_queued_transfers(&self) -> bool {
        self.write_back_ids.len() + self.fetch_ids.len() > 0
    }

    /// The rows that have not arrived yet, oldest first.
    pub(super) fn pending_fetches(&self) -> &[Fetch] {
        &self.fetches[self.received_count..]
    }

    /// The number of additional rows that can be requested.
    pub(super) fn fetch_capacity(&self) -> usize {
        self.fetches.limit() - self.fetches.len()
    }

    /// Removes the oldest `row_count` pending fetches.
    pub(super) fn complete_fetches(&mut self, row_count: usize) {
        self.received_count += row_count;
        let pending_count = self.pending_fetches().len();
        if pending_count <= self.received_count {
            self.fetches.copy_within(self.received_count.., 0);
            self.fetches.truncate(pending_count);
            self.received_count = 0;
        }
    }

    /// Sends the queued transfers that `port` accepts. Returns whether it sent any.
    pub(super) fn send_transfers(&mut self, port: &mut dyn Port) -> Result<bool> {
        if !self.has_queued_transfers() {
            return Ok(false);
        }
        let (table, previous_count) =
            (self.table_numbers[self.queued_table], self.sent_write_back_count + self.sent_fetch_count);
        let has_lifecycle = self.queued_table_has_lifecycle;
        let Self {
            client, write_back_ids, write_back_records, sent_write_back_count, fetch_ids, sent_fetch_count, ..
        } = self;
        let is_complete = client.send_assign(
            port,
            (table, Content::select_record(has_lifecycle)),
            write_back_ids,
            write_back_records,
            sent_write_back_count,
        )? && client.send_pull(
            port,
            (table, Content::select_fetched(has_lifecycle)),
            fetch_ids,
            false,
            sent_fetch_count,
        )?;
        if !is_complete {
            return Ok(*sent_write_back_count + *sent_fetch_count > previous_count);
        }
        write_back_ids.clear();
        write_back_records.clear();
        fetch_ids.clear();
        (*sent_write_back_count, *sent_fetch_count) = (0, 0);
        Ok(true)
    }

    /// Sends the applied steps in `state` that `port` accepts. Returns whether it sent any.
    pub(super) fn send_steps(&mut self, state: &CacheState<'_>, port: &mut dyn Port) -> Result<bool> {
        let previous_count = self.sent_step_count;
        while let Some(&(table, lr)) = state.steps.get(self.sent_step_count) {
            let request =
                Request::Lease { table: self.table_numbers[table as usize], event: LeaseEvent::Advance { lr } };
            if !self.client.send(port, &request)? {
                break;
            }
            self.sent_step_count += 1;
        }
        Ok(self.sent_step_count > previous_count)
    }
}

/// All upstream servers, and the buffer that they share.
pub(super) struct Upstreams<'m> {
    pub(super) servers: Buffer<'m, UpstreamServer<'m>>,
    /// Receives the rows of a server that is called directly.
    pub(super) receive_buffer: Buffer<'m, f32>,
    max_rows: usize,
}

impl<'m> Upstreams<'m> {
    pub(super) fn new(limits: &Limits, server_count: usize, memory: &mut Memory<'m>) -> Result<Self> {
        let (mut servers, max_rows) = (memory.buffer(server_count)?, MAX_TRANSFER_ROWS.min(limits.ids));
        (0..server_count).try_for_each(|_| servers.push(UpstreamServer::new(limits, max_rows, memory)?))?;
        Ok(Self { servers, receive_buffer: Buffer::empty(), max_rows })
    }

    pub(super) const fn storage_bytes(limits: &Limits, server_count: usize, tables: &[TableSpec]) -> usize {
        let max_rows = min(MAX_TRANSFER_ROWS, limits.ids);
        // As in `reserve_buffers`, a table allocates only if it needs more than all earlier tables.
        let (mut record_capacity, mut receive_capacity) = (0, 0);
        let row_bytes = sum_sizes_over!(tables, |spec| {
            let width = spec.layout().width(Content::select_record(spec.lifecycle.is_enabled()));
            let row_count = compute_transfer_rows(max_rows, width);
            let record_bytes = grow_capacity(&mut record_capacity, row_count * width).saturating_mul(server_count);
            sum_sizes([record_bytes, grow_capacity(&mut receive_capacity, row_count * (width + 1))])
        });
        let server_bytes = UpstreamServer::storage_bytes(limits, max_rows).saturating_mul(server_count);
        sum_sizes([bytes_for::<UpstreamServer<'_>>(server_count), server_bytes, row_bytes])
    }

    /// The number of records of `width` floats that one poll transfers in each direction.
    pub(super) fn compute_max_transfer_rows(&self, width: usize) -> usize {
        compute_transfer_rows(self.max_rows, width)
    }

    /// Allocates the buffers for records of `width` floats. No transfer may be queued.
    pub(super) fn reserve_buffers(
        &mut self,
        width: usize,
        has_direct_port: bool,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        let row_count = self.compute_max_transfer_rows(width);
        if has_direct_port && self.receive_buffer.limit() < row_count * (width + 1) {
            self.receive_buffer = memory.buffer(row_count * (width + 1))?;
        }
        for server in self.servers.iter_mut().filter(|server| server.write_back_records.limit() < row_count * width) {
            server.write_back_records = memory.buffer(row_count * width)?;
        }
        Ok(())
    }
}

const fn compute_transfer_rows(max_rows: usize, width: usize) -> usize {
    if width == 0 { 0 } else { min(max_rows, MAX_TRANSFER_FLOATS.div_ceil(width)) }
}

/// Raises `capacity` to `float_count`, and returns the bytes of the replacement buffer, or 0 if none is needed.
const fn grow_capacity(capacity: &mut usize, float_count: usize) -> usize {
    if float_count <= *capacity {
        return 0;
    }
    *capacity = float_count;
    bytes_for::<f32>(float_count)
}

/// Queues each transfer of one table for the server that holds its row.
pub(super) struct UpstreamQueues<'a, 'm> {
    pub(super) servers: &'a mut [UpstreamServer<'m>],
    pub(super) partition: Partition,
    pub(super) table: usize,
    pub(super) has_lifecycle: bool,
    pub(super) step: u32,
    pub(super) stats: &'a mut CacheStats,
}

impl<'m> UpstreamQueues<'_, 'm> {
    fn select_server(&mut self, id: u64) -> Result<&mut UpstreamServer<'m>> {
        let server = self.servers.get_mut(self.partition.find_server(id));
        let server =
            server.ok_or_else(|| error!(OutOfRange("an id maps to no server"), "id {id} maps to no server"))?;
        (server.queued_table, server.queued_table_has_lifecycle) = (self.table, self.has_lifecycle);
        Ok(server)
    }
}

impl TransferQueue for UpstreamQueues<'_, '_> {
    fn queue_write_back(&mut self, id: u64, width: usize) -> Result<&mut [f32]> {
        self.stats.bytes_written += 8 + 4 * width as u64;
        let server = self.select_server(id)?;
        let offset = server.write_back_records.len();
        server.write_back_records.resize_for_overwrite(offset + width)?;
        server.write_back_ids.push(id).map(|()| &mut server.write_back_records[offset..])
    }

    fn queue_fetch(&mut self, id: u64, slot: u32) -> Result<()> {
        let fetch = Fetch { table: self.table as u32, slot, step: self.step };
        let server = self.select_server(id)?;
        server.fetch_ids.push(id).and_then(|()| server.fetches.push(fetch))
    }
}
