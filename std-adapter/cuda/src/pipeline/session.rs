//! A pipeline's resources on its device, and the outcome of its last step.

use embersync_core::server::Server;
use embersync_core::store::StepUndo;
use embersync_core::{Error, Result, ensure, error};

use crate::backend::{MemoryKind, Stream};
use crate::buffer::Allocation;
use crate::device::{Device, Event, Queue};
use crate::kernels::fault::{Fault, FaultFlag, FaultKind};
use crate::kernels::update::Report;
use crate::launch::Workspace;
use crate::store::SharedStore;

/// A table whose step count and history include a step that the device may yet reject.
pub(super) struct PendingTable {
    pub(super) index: usize,
    pub(super) store: SharedStore,
    pub(super) undo: StepUndo,
}

pub(super) struct Session {
    device: Device,
    pub(super) workspace: Workspace,
    fault: Allocation<Fault>,
    /// One for each of `pending_tables`.
    pub(super) reports: Allocation<Report>,
    pub(super) pending_tables: Vec<PendingTable>,
    /// The end of the last call. It orders calls on different streams, which share the workspace.
    call_event: Event,
    pub(super) step_event: Event,
}

impl Session {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let session = Self {
            device: device.clone(),
            workspace: Workspace::default(),
            fault: Allocation::new(device, 1)?,
            reports: Allocation::default(),
            pending_tables: Vec::new(),
            call_event: Event::new(device)?,
            step_event: Event::new(device)?,
        };
        session.clear_fault().map(|()| session)
    }

    /// Fails unless the table `name`, which is on `device`, can be used in this session.
    pub(super) fn check_device(&self, name: &str, device: &Device) -> Result<()> {
        let expected = &self.device;
        ensure!(expected.is_same(device), Invalid, "table {name} is on {device:?}, and earlier tables on {expected:?}");
        Ok(())
    }

    /// Calls `operation` with the queue of `stream`, whose work runs after that of earlier calls.
    pub(super) fn run_call(
        &mut self,
        stream: Stream,
        operation: impl FnOnce(&mut Self, &Queue) -> Result<()>,
    ) -> Result<()> {
        let queue = self.device.create_queue(stream);
        self.call_event.wait(Some(&queue))?;
        operation(self, &queue).and(self.call_event.record(&queue))
    }

    /// Makes the calling thread wait for the work of all calls.
    pub(super) fn wait_for_calls(&self) -> Result<()> {
        self.call_event.wait(None)
    }

    pub(super) fn create_flag(&self, table_index: usize) -> FaultFlag {
        FaultFlag { fault: self.fault.array, table: table_index as u32 }
    }

    pub(super) fn reserve_reports(&mut self, table_count: usize) -> Result<()> {
        if table_count > self.reports.array.len() {
            self.reports = Allocation::with_kind(&self.device, MemoryKind::Pinned, table_count.next_power_of_two())?;
        }
        Ok(())
    }

    fn clear_fault(&self) -> Result<()> {
        let queue = self.device.create_private_queue();
        self.wait_for_calls()?;
        queue.fill(self.fault.array, 0).and_then(|()| queue.synchronize())
    }

    /// Waits for all calls, and returns and clears the error that one of their lookups has raised.
    pub(super) fn take_fault(&self, server: &Server<'_>) -> Result<()> {
        let mut fault = [Fault::default()];
        self.wait_for_calls()?;
        self.device.create_private_queue().download(&mut fault, self.fault.array)?;
        if fault[0].kind == 0 { Ok(()) } else { self.clear_fault().and(Err(describe_fault(server, fault[0]))) }
    }

    /// Reverses the step of the pending tables.
    pub(super) fn undo_step(&mut self, server: &mut Server<'_>) {
        for PendingTable { index, store, undo } in self.pending_tables.drain(..) {
            server.undo_step(index, undo);
            store.lock().slabs.history.step = None;
        }
    }

    /// Waits for the pending step, if there is one, and reverses it if the device has rejected it. A failure of the
    /// device and a row that is no longer finite also fail `server`.
    pub(super) fn confirm_step(&mut self, server: &mut Server<'_>) -> Result<()> {
        if self.pending_tables.is_empty() {
            return Ok(());
        }
        if let Err(cause) = self.step_event.wait(None) {
            self.pending_tables.clear();
            return Err(server.fail(cause));
        }
        let fault = self.reports.read_pinned(0).fault;
        if fault.kind != 0 {
            self.undo_step(server);
            self.clear_fault()?;
            return Err(describe_fault(server, fault).context("the last step on the device was not applied"));
        }
        for (position, PendingTable { index, store, .. }) in self.pending_tables.drain(..).enumerate() {
            let (report, mut state) = (self.reports.read_pinned(position), store.lock());
            state.slabs.record_insertions(report.new_row_count as usize);
            if report.non_finite_slot != u32::MAX {
                let table = server.get_external_table(index)?;
                let (id, name, step) = (state.read_id(table, report.non_finite_slot as usize)?, table.name(), table.step());
                let cause = error!(NotFinite, "row {id} of table {name} is not finite after step {step}");
                drop(state);
                return Err(server.fail(cause));
            }
        }
        Ok(())
    }
}

fn describe_fault(server: &Server<'_>, Fault { kind, table, value }: Fault) -> Error {
    let table = server.get_external_table(table as usize).ok();
    let (name, row_count) = table.map_or(("that was dropped", 0), |table| (table.name(), table.max_rows()));
    match kind {
        _ if kind == FaultKind::IdOutOfRange as u32 => {
            error!(OutOfRange, "id {value} is outside table {name}, which has {row_count} rows")
        }
        _ if kind == FaultKind::InvalidOffset as u32 => error!(
            Invalid,
            "table {name}: offsets must start at 0, must not decrease, and must end at the number of ids; \
             the one at index {value} does not"
        ),
        _ if kind == FaultKind::TableFull as u32 => error!(
            Full,
            "table {name}: {value} new rows exceed the device's memory or the limit of {row_count} rows"
        ),
        _ => error!(NotFinite, "table {name}: a gradient is not finite, or too large to square"),
    }
}
