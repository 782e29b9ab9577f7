//! Building the launch sequence of a step.

use embersync_core::server::Server;
use embersync_core::{ErrorKind, Result, ensure, error};

use super::arguments::MAX_IDS;
use super::session::{PendingTable, Session};
use crate::device::Queue;
use crate::kernels::array::{Array, Matrix};
use crate::kernels::bags::BagArrays;
use crate::kernels::fault::FaultFlag;
use crate::kernels::group::{Grouping, Push};
use crate::kernels::row_lists::{INITIAL_COUNTERS, RowLists};
use crate::kernels::update::{HistoryChange, Insertion, Report, Step, Sweep};
use crate::launch::Plan;
use crate::sequences::{add_grouping, add_insertions, add_sweeps, add_updates, is_vectorizable};
use crate::store::{RecordedStep, SharedStore};

/// A push whose lengths are valid.
pub(super) struct CheckedPush {
    pub(super) table_index: usize,
    pub(super) store: SharedStore,
    /// Tables with the same key run the same kernels.
    pub(super) sort_key: (bool, &'static str),
    /// The position among the step's pushes.
    pub(super) position: usize,
    pub(super) lr: f32,
    pub(super) ids: Array<u64>,
    pub(super) bags: BagArrays,
    pub(super) gradients: Matrix,
}

/// One table's part of a step.
struct TableStep {
    recorded: RecordedStep,
    /// The number of ids of a ranged table.
    id_limit: Option<u64>,
    max_new_rows: usize,
    flag: FaultFlag,
}

/// The lists from which a step is built. They are kept, so that a steady step allocates nothing.
#[derive(Default)]
pub(super) struct StepBuilder {
    pub(super) pushes: Vec<CheckedPush>,
    tables: Vec<TableStep>,
    arguments: StepArguments,
}

#[derive(Default)]
struct StepArguments {
    pushes: Vec<Push>,
    groupings: Vec<Grouping>,
    insertions: Vec<Insertion>,
    steps: Vec<Step>,
    sweeps: Vec<Sweep>,
}

fn iter_tables(pushes: &[CheckedPush]) -> impl Iterator<Item = &[CheckedPush]> {
    pushes.chunk_by(|first, second| first.table_index == second.table_index)
}

fn count_ids(pushes: &[CheckedPush]) -> usize {
    pushes.iter().map(|push| push.ids.len()).sum()
}

impl StepBuilder {
    /// Advances the tables of the pushes on the host, and queues their step. After an error, the caller must undo the
    /// step of the session's pending tables.
    pub(super) fn queue_step(&mut self, server: &mut Server<'_>, session: &mut Session, queue: &Queue) -> Result<()> {
        self.pushes.sort_unstable_by_key(|push| (push.sort_key, push.table_index, push.position));
        session.reserve_reports(iter_tables(&self.pushes).count())?;
        self.tables.clear();
        for pushes in iter_tables(&self.pushes) {
            self.tables.push(advance_table(server, session, queue, pushes)?);
        }
        let (Self { pushes, tables, arguments }, reports) = (self, session.reports.array);
        session.workspace.run_plan(queue, |plan| {
            arguments.clear();
            for (position, (pushes, table)) in iter_tables(pushes).zip(&*tables).enumerate() {
                arguments.add_table(plan, pushes, table, reports.slice(position, 1));
            }
            add_grouping(plan, &arguments.pushes, &arguments.groupings);
            add_insertions(plan, &arguments.insertions);
            add_updates(plan, &arguments.steps);
            add_sweeps(plan, &arguments.sweeps);
        })?;
        session.step_event.record(queue)
    }
}

/// Reserves rows for the `pushes` of one table, advances its step count and history, and makes it pending.
fn advance_table(server: &mut Server<'_>, session: &mut Session, queue: &Queue, pushes: &[CheckedPush]) -> Result<TableStep> {
    let CheckedPush { table_index: index, ref store, lr, .. } = pushes[0];
    let (table, id_count) = (server.get_external_table(index)?, count_ids(pushes));
    let name = table.name();
    ensure!(id_count <= MAX_IDS, Full, "table {name}: a step has {id_count} ids, and the limit is {MAX_IDS}");
    if let Some(push) = pushes.iter().find(|push| push.lr.to_bits() != lr.to_bits()) {
        return Err(error!(Invalid, "table {name}: a step has the learning rates {lr} and {}", push.lr));
    }
    let (id_limit, mut state) = (table.spec().keys.rows(), store.lock());
    // The count of new ids is in device memory only, so the device rejects the step if they do not fit.
    let mut additional = id_count.min(table.max_rows() - state.slabs.row_count);
    while let Err(cause) = state.slabs.reserve(queue, table, additional) {
        if cause.kind() != ErrorKind::Full {
            return Err(cause);
        }
        additional /= 2;
    }
    let max_new_rows = state.slabs.count_available_rows(table);
    state.recording_queue = Some(queue.clone());
    drop(state);
    let undo = server.apply_empty_step(index, lr);
    let mut state = store.lock();
    state.recording_queue = None;
    session.pending_tables.push(PendingTable { index, store: store.clone(), undo: undo? });
    let recorded = state.recorded_step.take().ok_or_else(|| error!(Invalid, "the table has another store"))?;
    Ok(TableStep { recorded, id_limit, max_new_rows, flag: session.create_flag(index) })
}

impl StepArguments {
    fn clear(&mut self) {
        self.pushes.clear();
        self.groupings.clear();
        self.insertions.clear();
        self.steps.clear();
        self.sweeps.clear();
    }

    fn add_table(&mut self, plan: &mut Plan<'_, '_>, pushes: &[CheckedPush], step: &TableStep, report: Array<Report>) {
        let &TableStep { ref recorded, id_limit, max_new_rows, flag } = step;
        let (table, id_count, state) = (recorded.table, count_ids(pushes), pushes[0].store.lock());
        // An id that occurs once in a first push without bags needs no segment.
        let copied_count = if pushes[0].bags.offsets.is_empty() { pushes[0].ids.len() } else { 0 };
        let max_segments = id_count - copied_count.div_ceil(2);
        let lists = RowLists {
            counters: plan.take_array(INITIAL_COUNTERS.len()),
            rows: plan.take_array(id_count),
            new_rows: plan.take_array(id_count),
        };
        let is_vectorized = pushes.iter().all(|push| is_vectorizable(table.dim, push.gradients));
        let grouping = Grouping {
            table,
            lists,
            ids: plan.take_array(id_count),
            sources: plan.take_array(id_count),
            buckets: plan.take_array(2 * id_count),
            members: plan.take_array(id_count),
            unsorted_entries: plan.take_array(id_count),
            entries: plan.take_array(id_count),
            segments: plan.take_array(max_segments),
            sums: plan.take_array(max_segments * table.dim),
            free_slots: state.slabs.get_free_slots(),
            slot_count: state.slabs.slot_count,
            max_new_rows,
            is_vectorized,
            flag,
        };
        let mut start = 0;
        for (position, push) in pushes.iter().enumerate() {
            let len = push.ids.len();
            self.pushes.push(Push {
                input_ids: push.ids,
                gradients: push.gradients,
                bags: push.bags,
                id_limit: id_limit.unwrap_or(0),
                is_ranged: id_limit.is_some(),
                is_first: position == 0,
                ids: grouping.ids.slice(start, len),
                sources: grouping.sources.slice(start, len),
                buckets: grouping.buckets.slice(2 * start, 2 * len),
                counters: lists.counters,
                flag,
            });
            start += len;
        }
        self.groupings.push(grouping);
        if max_new_rows > 0 {
            self.insertions.push(Insertion { table, lists, flag });
        }
        let history_change = recorded.history.map_or(HistoryChange::NONE, |(parameters, first_index)| HistoryChange {
            parameters: plan.stage_values(&[parameters]),
            entries: plan.stage_values(&state.changed_entries),
            first_index,
        });
        let RecordedStep { optimizer, coefficients, step, ref swept_slots, .. } = *recorded;
        let step_sizes = plan.take_array(id_count);
        self.steps.push(Step { table, lists, optimizer, coefficients, step, is_vectorized, step_sizes, history_change, report, flag });
        if !swept_slots.is_empty() {
            self.sweeps.push(Sweep { table, first_slot: swept_slots.start as usize, slot_count: swept_slots.len(), flag });
        }
    }
}
