//! Staging gradients. The worker sums them by id, and validates a push before any of it is staged.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::bags::Bags;
use super::context::{Table, TableId, estimate_work};
use super::grouping::Grouping;
use super::ports::{Ports, visit_each_session};
use super::session::Session;
use super::state::Worker;
use crate::message::compute_staged_bytes;
use crate::optim::MAX_GRADIENT;
use crate::simd::{PREFETCH_DISTANCE, all_spans, dispatch, each_span, find_max_abs, for_width, prefetch};
use crate::{Error, Result, ensure, error};

impl Worker<'_> {
    /// Stages `gradients` for `table` until the next step: one row for each of `ids`, or with `bags` one for each bag.
    /// Nothing is sent; `ports` only runs the sessions.
    ///
    /// # Errors
    /// `Invalid` for a wrong shape or a table without an optimizer, `OutOfRange` for an id outside a ranged table,
    /// `NotFinite` for a gradient whose square is not finite, and `Full` if the step exceeds a limit. Nothing is staged
    /// then.
    pub fn push(
        &mut self,
        table: TableId,
        ids: &[u64],
        bags: Option<Bags<'_>>,
        gradients: &[f32],
        ports: &mut dyn Ports,
    ) -> Result<()> {
        self.check_can_write()?;
        let (level, context) = (self.context.config.level, &mut self.context);
        let entry = context.get_table(table)?;
        let (dim, is_first) = (entry.spec.dim, !entry.is_pushed);
        entry.get_optimizer()?;
        let row_count = bags
            .map_or(Ok(ids.len()), |bags| bags.count_bags(level, ids.len()))
            .map_err(|cause| entry.add_error_context(&cause))?;
        entry.check_shape(gradients.len(), row_count, dim)?;
        // A first push without bags can be rolled back, so it is validated in the pass that sums it.
        if !is_first || bags.is_some() {
            let weight =
                bags.and_then(|bags| bags.weights).map_or(1.0, |weights| find_max_abs(level, weights).max(1.0));
            check_magnitude(find_max_abs(level, gradients) * weight < MAX_GRADIENT, entry, dim, gradients)?;
        }
        context.route_ids(table, ids)?;
        context.pushed_tables.reserve(context.pushed_tables.len() + usize::from(is_first))?;
        if let Some(bags) = bags {
            context.position_map.resize_for_overwrite(ids.len())?;
            bags.map_positions(&mut context.position_map);
        }

        let batch = PushBatch {
            level,
            index: table.index,
            table: &context.tables[table.index],
            gradients,
            bag_map: bags.map(|_| &*context.position_map),
        };
        let work = estimate_work(ids.len(), dim);
        for session in self.sessions.iter_mut() {
            session.progress.sent.row = session.outboxes[table.index].staged.ids.len();
        }
        let mut visited = visit_each_session(ports, &mut self.sessions, work, &|session, _| {
            session.client.rejection = batch.stage_ids(session).err();
        });
        let rejection = Self::take_rejection(&mut self.sessions);
        if visited.is_ok() && rejection.is_none() && !is_first {
            visited = visit_each_session(ports, &mut self.sessions, work, &|session, _| batch.add_to_staged(session));
        }
        if let Err(cause) = visited {
            return Err(self.fail(cause, ports));
        }
        for session in self.sessions.iter_mut() {
            let (outbox, previous_len) = (&mut session.outboxes[table.index], session.progress.sent.row);
            if rejection.is_some() {
                outbox.staged.truncate(previous_len);
                continue;
            }
            let added_count = outbox.staged.ids.len() - previous_len;
            session.staged_bytes += added_count as u64 * compute_staged_bytes(dim);
            outbox.is_staged_remembered =
                if is_first { outbox.is_grouping_remembered } else { outbox.is_staged_remembered && added_count == 0 };
        }
        rejection.map_or(Ok(()), Err)?;
        let entry = &mut context.tables[table.index];
        (entry.routes.is_grouped, entry.is_pushed) = (true, true);
        if is_first { context.pushed_tables.push(table.index) } else { Ok(()) }
    }

    /// Whether `table` was pushed to since the last step.
    pub fn is_pushed(&self, table: TableId) -> Result<bool> {
        Ok(self.context.get_table(table)?.is_pushed)
    }

    /// Drops the gradients that were pushed to `table` since the last step.
    pub fn discard(&mut self, table: TableId) -> Result<()> {
        self.check_can_write()?;
        self.take_staged(table, |_, _| {})
    }

    /// Removes the staged gradients of `table`, and passes each server's ids and gradients to `consume`. This moves
    /// them into or out of a cache with their table.
    pub fn take_staged(&mut self, table: TableId, mut consume: impl FnMut(&[u64], &[f32])) -> Result<()> {
        self.check_not_prepared()?;
        let dim = self.context.get_table(table)?.spec.dim;
        for session in self.sessions.iter_mut() {
            let staged = &mut session.outboxes[table.index].staged;
            consume(&staged.ids, &staged.rows);
            session.staged_bytes -= staged.ids.len() as u64 * compute_staged_bytes(dim);
            staged.truncate(0);
        }
        self.context.tables[table.index].is_pushed = false;
        if let Some(index) = self.context.pushed_tables.iter().position(|&pushed| pushed == table.index) {
            self.context.pushed_tables[index..].rotate_left(1);
            self.context.pushed_tables.pop();
        }
        Ok(())
    }

    /// Drops the staged gradients of all tables, unless the step is prepared.
    pub fn discard_staged(&mut self) {
        if self.is_step_prepared {
            return;
        }
        while let Some(table) = self.context.pushed_tables.pop() {
            self.context.tables[table].is_pushed = false;
            self.sessions.iter_mut().for_each(|session| session.outboxes[table].staged.truncate(0));
        }
        self.sessions.iter_mut().for_each(|session| session.staged_bytes = 0);
    }
}

fn check_magnitude(is_in_range: bool, table: &Table<'_>, dim: usize, gradients: &[f32]) -> Result<(), Error> {
    if is_in_range {
        return Ok(());
    }
    let name = &table.name;
    Err(match gradients.iter().position(|value| !(value * value).is_finite()) {
        Some(index) if !gradients[index].is_finite() => {
            error!(
                NotFinite("a gradient is not finite"),
                "table {name}: row {} of the gradients is not finite",
                index / dim
            )
        }
        Some(index) => error!(
            NotFinite("a gradient is too large to square"),
            "table {name}: row {} of the gradients is too large to square",
            index / dim
        ),
        None => error!(
            NotFinite("a gradient is too large to square"),
            "table {name}: the gradients times their weights are too large to square"
        ),
    })
}

struct PushBatch<'a, 'm> {
    level: Level,
    index: usize,
    table: &'a Table<'m>,
    gradients: &'a [f32],
    /// For each position: its bag index, and the bits of its `f32` factor.
    bag_map: Option<&'a [[u32; 2]]>,
}

impl PushBatch<'_, '_> {
    /// Runs every part of the push that can fail. For a first push, that includes summing the gradients.
    fn stage_ids(&self, session: &mut Session<'_>) -> Result<()> {
        let (table, outbox, server) = (self.table, &mut session.outboxes[self.index], session.server);
        let (dim, previous_len) = (table.spec.dim, outbox.staged.ids.len());
        let add_context = |cause: Error| table.add_error_context(&cause);
        if !table.routes.is_grouped {
            outbox.is_grouping_remembered = false;
            outbox.grouping.group_ids(&table.routes, server, &mut session.id_map).map_err(add_context)?;
        }
        let check_limits = |id_count: usize| -> Result<()> {
            let (name, max_ids, quota) = (&table.name, session.client.max_ids, session.client.quota);
            ensure!(
                id_count <= max_ids,
                Full("a step has too many distinct ids"),
                "table {name}: a step has {id_count} distinct ids for server {server}, whose limit is {max_ids}"
            );
            let bytes = session.staged_bytes + (id_count - previous_len) as u64 * compute_staged_bytes(dim);
            ensure!(
                bytes <= quota,
                Full("a step exceeds the quota"),
                "table {name}: a step has {bytes} bytes for server {server}, and the quota is {quota}"
            );
            Ok(())
        };
        if table.is_pushed {
            outbox.staged.insert_ids(&outbox.grouping.ids, &mut session.staged_indices).map_err(add_context)?;
            return check_limits(outbox.staged.ids.len());
        }
        check_limits(outbox.grouping.ids.len())?;
        outbox.staged.replace_ids(&outbox.grouping.ids).map_err(add_context)?;
        let (grouping, sums) = (&outbox.grouping, &mut *outbox.staged.rows);
        if self.bag_map.is_some() {
            self.accumulate_gradients(grouping, None, sums);
            return Ok(());
        }
        let is_in_range = dispatch!(self.level, simd => for_width!(dim, |dim| {
            sum_gradients_checked(simd, dim, grouping, self.gradients, sums)
        }));
        check_magnitude(is_in_range, table, dim, self.gradients)
    }

    fn add_to_staged(&self, session: &mut Session<'_>) {
        let (outbox, staged_indices) = (&mut session.outboxes[self.index], &*session.staged_indices);
        self.accumulate_gradients(&outbox.grouping, Some(staged_indices), &mut outbox.staged.rows);
    }

    /// Adds each position's gradient to its id's row of `sums`. `staged_indices` holds those row indexes; without it,
    /// the rows are in the order of `grouping`, and start from zero.
    fn accumulate_gradients(&self, grouping: &Grouping<'_>, staged_indices: Option<&[u32]>, sums: &mut [f32]) {
        let (first_positions, repeats) = (&*grouping.first_positions, &*grouping.repeats);
        let Self { gradients, bag_map, .. } = *self;
        let get_source =
            move |position: u32| bag_map.map_or([position, 1f32.to_bits()], |bag_map| bag_map[position as usize]);
        let get_target =
            move |index: u32| staged_indices.map_or(index, |staged_indices| staged_indices[index as usize]) as usize;
        dispatch!(self.level, simd => for_width!(self.table.spec.dim, |dim| {
            for (index, &position) in (0..).zip(first_positions) {
                let ([row, factor], sum) = (get_source(position), &mut sums[get_target(index) * dim..][..dim]);
                let gradient = &gradients[row as usize * dim..][..dim];
                accumulate_row(simd, sum, staged_indices.is_none(), gradient, f32::from_bits(factor));
            }
            for &[position, index] in repeats {
                let ([row, factor], sum) = (get_source(position), &mut sums[get_target(index) * dim..][..dim]);
                accumulate_row(simd, sum, false, &gradients[row as usize * dim..][..dim], f32::from_bits(factor));
            }
        }));
    }
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn accumulate_row<S: Simd>(simd: S, sum: &mut [f32], is_first: bool, gradient: &[f32], factor: f32) {
    each_span!(simd: S, gradient.len(), |span| {
        let previous_sum = if is_first { span.splat(0.0) } else { span.load(sum) };
        span.store(sum, previous_sum + span.load(gradient) * factor)
    });
}

/// Overwrites `sums` with `gradients` summed by id. Returns `false` if a gradient's magnitude reaches `MAX_GRADIENT`.
#[inline(always)]
fn sum_gradients_checked<S: Simd>(
    simd: S,
    dim: usize,
    grouping: &Grouping<'_>,
    gradients: &[f32],
    sums: &mut [f32],
) -> bool {
    let (first_positions, repeats) = (&*grouping.first_positions, &*grouping.repeats);
    let get_row = |position: u32| &gradients[position as usize * dim..][..dim];
    let mut is_in_range = true;
    for (index, (&position, sum)) in first_positions.iter().zip(sums.chunks_exact_mut(dim)).enumerate() {
        if let (16.., Some(&upcoming)) = (dim, first_positions.get(index + PREFETCH_DISTANCE)) {
            prefetch(get_row(upcoming));
        }
        let gradient = get_row(position);
        is_in_range &= all_spans!(simd: S, dim, |span| {
            let is_in_range = span.load(gradient).abs().simd_lt(span.splat(MAX_GRADIENT));
            span.store(sum, span.load(gradient));
            is_in_range
        });
    }
    for (repeat_index, &[position, index]) in repeats.iter().enumerate() {
        if let (16.., Some(&[position, index])) = (dim, repeats.get(repeat_index + PREFETCH_DISTANCE)) {
            prefetch(get_row(position));
            prefetch(&sums[index as usize * dim..][..dim]);
        }
        let (gradient, sum) = (get_row(position), &mut sums[index as usize * dim..][..dim]);
        is_in_range &= all_spans!(simd: S, dim, |span| {
            let is_in_range = span.load(gradient).abs().simd_lt(span.splat(MAX_GRADIENT));
            span.store(sum, span.load(sum) + span.load(gradient));
            is_in_range
        });
    }
    is_in_range
}
