//! The public calls of a pipeline.

use std::fmt;

use embersync_core::server::Server;
use embersync_core::table::RowInitializer;
use embersync_core::{Error, ErrorKind, Result};

use super::arguments::{DevicePull, DevicePush, convert_arrays};
use super::session::Session;
use super::step::{CheckedPush, StepBuilder};
use crate::backend::Stream;
use crate::kernels::array::Array;
use crate::kernels::lookup::Lookup;
use crate::placement::Placement;
use crate::sequences::{add_resolution, select_read_kernel};
use crate::store::SharedStore;

/// Runs lookups and steps on the tables that one server stores on one device, in a job of one worker and one shard.
///
/// Each call queues one launch sequence for all its tables on the caller's stream, and calls run in order even on
/// different streams. The host checks only lengths. The device checks ids, offsets and gradients, and if one is invalid
/// it applies nothing of the next step. That error is returned, once, by the following [`step`](Self::step) or by
/// [`synchronize`](Self::synchronize), and the tables remain usable.
///
/// Call [`pause`](Self::pause) before the server handles a request.
pub struct Pipeline {
    placement: Placement,
    session: Option<Session>,
    /// The error of a step that `pause` has reversed.
    deferred_error: Option<Error>,
    /// Whether a call has queued work since the last `pause`.
    is_active: bool,
    lookups: Vec<Lookup>,
    step_builder: StepBuilder,
}

impl Pipeline {
    /// A pipeline for the server whose store factory is that of `placement`.
    pub fn new(placement: Placement) -> Self {
        let (lookups, step_builder) = Default::default();
        Self { placement, session: None, deferred_error: None, is_active: false, lookups, step_builder }
    }

    /// The index and the store of the table `name`. The first table determines the session's device.
    fn open_table(&mut self, server: &Server<'_>, name: &str) -> Result<(usize, SharedStore, &mut Session)> {
        let (index, store) = self.placement.find_store(server, name)?;
        let device = store.lock().device().clone();
        let session = match &mut self.session {
            Some(session) => session,
            empty => empty.insert(Session::new(&device)?),
        };
        self.is_active = true;
        session.check_device(name, &device).map(|()| (index, store, session))
    }

    /// Fails unless the table `name` can be used in this pipeline's calls.
    pub fn check_table(&mut self, server: &Server<'_>, name: &str) -> Result<()> {
        let (index, ..) = self.open_table(server, name)?;
        server.get_external_table(index).map(drop)
    }

    /// Queues `pulls`, each in the table of the given name, on `stream`. It does not wait for the device. The row of an
    /// id that is out of range is NaN.
    ///
    /// # Errors
    /// `Invalid` if a table is not on the device or a length is wrong, and `Full` if the device's memory is exhausted.
    pub fn pull<'a>(
        &mut self,
        server: &Server<'_>,
        stream: Stream,
        pulls: impl IntoIterator<Item = (&'a str, DevicePull<'a>)>,
    ) -> Result<()> {
        let mut pulls = pulls.into_iter().peekable();
        let Some(&(first_name, _)) = pulls.peek() else { return Ok(()) };
        self.open_table(server, first_name)?;
        let Self { placement, session: Some(session), lookups, .. } = self else { return Ok(()) };
        session.run_call(stream, |session, queue| {
            lookups.clear();
            for (name, DevicePull { ids, bags, padding_id, missing_as_zeros, output }) in pulls {
                let (index, store) = placement.find_store(server, name)?;
                let (table, mut state) = (server.get_external_table(index)?, store.lock());
                session.check_device(name, state.device())?;
                let (bags, output) = convert_arrays((state.device(), table.layout().dim), ids, bags, padding_id, output)
                    .map_err(|cause| cause.context(format_args!("table {name}")))?;
                let (mut table, flag) = (state.slabs.prepare_view(queue, table)?, session.create_flag(index));
                if missing_as_zeros {
                    table.initializer = RowInitializer::ZEROS;
                }
                lookups.push(Lookup { table, ids: ids.array, slots: Array::EMPTY, bags, output, flag });
            }
            lookups.sort_unstable_by_key(|lookup| select_read_kernel(lookup).0.0.name);
            session.workspace.run_plan(queue, |plan| {
                lookups.iter_mut().for_each(|lookup| lookup.slots = plan.take_array(lookup.ids.len()));
                let lookups = plan.stage_arguments(lookups);
                add_resolution(plan, &lookups);
                plan.add_launches(&lookups, select_read_kernel);
            })
        })
    }

    /// Queues one step on `stream` for every table that `pushes` name, each with a learning rate. The gradients of one
    /// id are summed in input order, over all pushes. The step is applied to all tables or to none.
    ///
    /// It waits for the previous step, so the host can be one step ahead of the device. It waits for the whole device
    /// only if memory must grow.
    ///
    /// # Errors
    /// The error of the previous step, if the device rejected that. `Invalid` if a table is not on the device or has no
    /// optimizer, or a length or learning rate is wrong, and `Full` if the device's memory is exhausted. After any
    /// error, this step is not applied.
    pub fn step<'a>(
        &mut self,
        server: &mut Server<'_>,
        stream: Stream,
        pushes: impl IntoIterator<Item = (&'a str, f32, DevicePush<'a>)>,
    ) -> Result<()> {
        self.confirm_step(server)?;
        let result = self.check_pushes(server, pushes).and_then(|()| match &mut self.session {
            Some(session) if !self.step_builder.pushes.is_empty() => session
                .run_call(stream, |session, queue| self.step_builder.queue_step(server, session, queue))
                .inspect_err(|_| session.undo_step(server)),
            _ => Ok(()),
        });
        self.step_builder.pushes.clear();
        // A failure of the driver may have interrupted the launch sequence.
        result.map_err(|cause| if cause.kind() == ErrorKind::Io { server.fail(cause) } else { cause })
    }

    fn check_pushes<'a>(
        &mut self,
        server: &Server<'_>,
        pushes: impl IntoIterator<Item = (&'a str, f32, DevicePush<'a>)>,
    ) -> Result<()> {
        for (position, (name, lr, DevicePush { ids, bags, gradients, padding_id })) in pushes.into_iter().enumerate() {
            let (table_index, store, _) = self.open_table(server, name)?;
            let spec = server.get_external_table(table_index)?.spec();
            let (bags, gradients) = convert_arrays((store.lock().device(), spec.dim), ids, bags, padding_id, gradients)
                .map_err(|cause| cause.context(format_args!("table {name}")))?;
            let sort_key = (spec.dim.is_multiple_of(4), spec.optimizer.map_or("", |optimizer| optimizer.name()));
            let ids = ids.array;
            let push = CheckedPush { table_index, store, sort_key, position, lr, ids, bags, gradients };
            self.step_builder.pushes.push(push);
        }
        Ok(())
    }

    fn confirm_step(&mut self, server: &mut Server<'_>) -> Result<()> {
        self.deferred_error.take().map_or(Ok(()), Err)?;
        self.session.as_mut().map_or(Ok(()), |session| session.confirm_step(server))
    }

    /// Waits for all queued calls, and returns the error that the device has found in them, if any.
    pub fn synchronize(&mut self, server: &mut Server<'_>) -> Result<()> {
        self.confirm_step(server)?;
        self.session.as_ref().map_or(Ok(()), |session| session.take_fault(server))
    }

    /// Waits for all queued calls, so that `server` can use the tables. The error of a rejected step is kept for the
    /// next [`step`](Self::step) or [`synchronize`](Self::synchronize).
    pub fn pause(&mut self, server: &mut Server<'_>) {
        if let (true, Some(session)) = (std::mem::take(&mut self.is_active), &mut self.session)
            && let Err(cause) = session.confirm_step(server).and(session.wait_for_calls())
        {
            self.deferred_error.get_or_insert(cause);
        }
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline").field("placement", &self.placement).finish_non_exhaustive()
    }
}
