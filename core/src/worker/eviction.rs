//! Selecting the ids that a step evicts from tables with `max_rows` on several shards.
//!
//! The worker merges the shards' oldest keys until it has the table's excess, and sends the next key to every shard as
//! the step's cutoff. The table cannot change until this worker commits, so all workers that push find the same one.

use super::client::build_unexpected_reply_error;
use super::context::WorkerContext;
use super::port::Port;
use super::session::{Response, Session};
use super::state::Worker;
use crate::message::{LifecycleRequest, Request};
use crate::table::{AgeKey, Population};
use crate::{Result, ensure};

/// The maximum keys in one reply of a server in this process.
const MAX_PAGE_LEN: usize = 1 << 16;

/// The progress of the selection, which handles each population of each pushed table in turn.
#[derive(Clone, Copy)]
pub(super) struct EvictionSelection {
    /// The position in `pushed_tables`.
    position: usize,
    population: Population,
    /// The lowest key that is not selected yet.
    cutoff: AgeKey,
    /// The number of keys left to select; `None` until the shards have sent their sizes.
    missing_count: Option<u64>,
}

impl EvictionSelection {
    /// The start of the selection for the staged step; `None` if it needs none.
    #[inline]
    pub(super) fn new(context: &WorkerContext<'_>) -> Option<Self> {
        if cfg!(feature = "lifecycle") && context.config.servers > 1 { Self::find_table(context, 0) } else { None }
    }

    /// The start of the first table from `position` on that has `max_rows`.
    fn find_table(context: &WorkerContext<'_>, position: usize) -> Option<Self> {
        let has_max_rows =
            |&position: &usize| context.tables[context.pushed_tables[position]].spec.lifecycle.max_rows.is_some();
        let position = (position..context.pushed_tables.len()).find(has_max_rows)?;
        Some(Self { position, population: Population::Rows, cutoff: AgeKey::default(), missing_count: None })
    }

    fn find_next_population(self, context: &WorkerContext<'_>) -> Option<Self> {
        let has_counts = context.tables[context.pushed_tables[self.position]].spec.lifecycle.min_count > 1;
        if has_counts && self.population == Population::Rows {
            return Some(Self {
                population: Population::Counts,
                cutoff: AgeKey::default(),
                missing_count: None,
                ..self
            });
        }
        Self::find_table(context, self.position + 1)
    }

    /// The number of keys that this round requests from `session`: enough that one round usually suffices.
    fn compute_page_len(&self, context: &WorkerContext<'_>, session: &Session<'_>) -> usize {
        let table = &context.tables[context.pushed_tables[self.position]];
        let expected_count = self.missing_count.unwrap_or(table.last_excess[self.population as usize].into());
        let share = expected_count.min(u32::MAX.into()) as usize / context.config.servers;
        let page_len = if expected_count == 0 { 0 } else { share.saturating_add(share / 4 + 16) };
        let max_len = (session.client.max_payload.saturating_sub(8) / size_of::<AgeKey>()).min(session.ids.limit() / 2);
        page_len.min(max_len).min(MAX_PAGE_LEN)
    }

    /// Sends this round's request to the server of `session`. Returns `false` if `port` is full.
    pub(super) fn send_request(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool> {
        let Self { population, cutoff, .. } = *self;
        let request = match self.missing_count {
            Some(0) => LifecycleRequest::Evict { population, cutoff },
            _ => {
                let max_keys = self.compute_page_len(context, session) as u32;
                LifecycleRequest::ListOldest { population, start: cutoff, max_keys }
            }
        };
        let table = session.outboxes[context.pushed_tables[self.position]].table;
        session.client.send(port, &Request::Lifecycle { table, request })
    }

    /// Consumes the replies of a round, and returns the next round; `None` once all cutoffs are sent.
    pub(super) fn end_round(self, worker: &mut Worker<'_>) -> Result<Option<Self>> {
        let Worker { context, sessions, .. } = worker;
        if self.missing_count == Some(0) {
            return Ok(self.find_next_population(context));
        }
        let id_count = sessions.iter().try_fold(0u64, |sum, session| match session.progress.response {
            Response::Oldest { id_count } => Ok(sum.saturating_add(id_count)),
            _ => Err(build_unexpected_reply_error()),
        })?;
        let table = context.pushed_tables[self.position];
        let excess = id_count.saturating_sub(context.tables[table].spec.lifecycle.max_rows.unwrap_or(u64::MAX));
        let next = self.merge_pages(context, sessions, self.missing_count.unwrap_or(excess));
        context.tables[table].last_excess[self.population as usize] = excess.try_into().unwrap_or(u32::MAX);
        if excess == 0 {
            // The lowest key is sent as the cutoff, because a shard may still have the cutoff of an aborted step.
            return Ok(Some(Self { cutoff: AgeKey::default(), missing_count: Some(0), ..self }));
        }
        ensure!(sessions[0].ids.limit() >= 2, Invalid, "max_rows on several shards needs limits.ids >= 2, got 1");
        let has_progressed = self.missing_count.is_none() || next.cutoff > self.cutoff;
        if has_progressed { Ok(Some(next)) } else { Err(build_unexpected_reply_error()) }
    }

    /// Selects up to `missing_count` of the received keys in order, until a shard may have a lower one than the next.
    fn merge_pages(self, context: &WorkerContext<'_>, sessions: &mut [Session<'_>], mut missing_count: u64) -> Self {
        let get_next_key = |session: &Session<'_>| {
            let &[step, hash] = session.ids.as_chunks().0.get(session.progress.received.row)?;
            Some(AgeKey { step, hash })
        };
        let is_page_used_up = |session: &Session<'_>| {
            get_next_key(session).is_none() && session.ids.len() / 2 == self.compute_page_len(context, session)
        };
        let (mut cutoff, mut needs_page) = (self.cutoff, sessions.iter().any(is_page_used_up));
        while missing_count > 0 && !needs_page {
            let keys = sessions.iter().enumerate().filter_map(|(index, session)| Some((get_next_key(session)?, index)));
            let Some((key, index)) = keys.min() else { break };
            sessions[index].progress.received.row += 1;
            (cutoff, missing_count, needs_page) =
                (key.compute_successor(), missing_count - 1, is_page_used_up(&sessions[index]));
        }
        Self { cutoff, missing_count: Some(missing_count), ..self }
    }
}
