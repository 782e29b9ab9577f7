//! Committing or aborting a step, and leaving the job.
//!
//! A step is committed only once every server has capacity for it. Grants normally show that; otherwise a `Prepare`
//! round precedes the commit. If a server rejects it, the worker sends `Abort` to all, so none applies the step.

use super::call::{Call, Operation, OperationOutput};
use super::context::{WorkerContext, estimate_work};
use super::eviction::EvictionSelection;
use super::port::Port;
use super::session::{Outbox, Session};
use super::state::Worker;
use crate::message::{Push, Pushes, Request, compute_granted_ids};
use crate::table::Keys;
use crate::{Error, Result, error};

impl Worker<'_> {
    /// Commits the staged gradients with the current learning rates. It does not wait for the step to be applied, so
    /// a server's error may be returned by a later call.
    ///
    /// # Errors
    /// `Full` if a shard has no capacity for the step's new rows. No shard applies the step, its gradients are
    /// dropped, and the worker stays usable. In synchronous mode the step is rejected for all workers: one that had
    /// committed it gets the error from a later `pull` of weights, `step` or `finish`, and the steps that it committed
    /// in between are dropped too.
    pub fn step(&mut self) -> Result<impl Call<Output = ()>> {
        self.check_can_step()?;
        let stage = EvictionSelection::new(&self.context).map_or_else(|| self.select_step_stage(), StepStage::Select);
        Ok(self.start_call(StepOp { stage, commits: true }))
    }

    /// Runs only the first part of [`step`](Self::step), which reserves capacity, and returns the same errors. After
    /// `Ok`, call `step` or [`abort_step`](Self::abort_step). This makes one step atomic across two `Worker`s.
    pub fn prepare_step(&mut self) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        let stage = match self.select_step_stage() {
            StepStage::Commit => StepStage::Prepare,
            stage => stage,
        };
        Ok(self.start_call(StepOp { stage, commits: false }))
    }

    /// Rejects the current step because of `cause`, as a full shard would. The call returns `cause`.
    pub fn abort_step(&mut self, cause: Error) -> Result<impl Call<Output = ()>> {
        self.check_can_step()?;
        Ok(self.start_call(StepOp { stage: StepStage::Abort(cause), commits: false }))
    }

    /// The number of rejected steps that this worker's calls have reported.
    pub fn rejected_steps(&self) -> u32 {
        self.context.epoch
    }

    /// The number of rejected steps that this worker knows of, including one that it has not reported yet.
    pub fn known_rejected_steps(&self) -> u32 {
        self.context.epoch.saturating_add(self.find_unreported_rejection().is_some().into())
    }

    /// Leaves the job once all of this worker's steps are applied, and drops uncommitted gradients. If the call reports
    /// a rejected step, the worker has still left.
    pub fn finish(&mut self) -> Result<impl Call<Output = ()>> {
        self.check_usable()?;
        Ok(self.start_requests(
            |context, _, index| {
                let requests = [Request::Collectives { entered: context.collective_count }, Request::Finish];
                requests.get(index + usize::from(context.collective_count == 0)).copied()
            },
            |worker| {
                worker.failure = Some(error!(Closed, "this worker has finished the job"));
                let result = worker.report_rejection();
                (0..worker.context.tables.len()).for_each(|index| worker.release_buffers(index));
                result
            },
        ))
    }

    /// Makes the job fail if another worker commits, or has committed, more steps than this one. Call it directly
    /// before [`finish`](Self::finish).
    pub fn limit_steps(&mut self) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        Ok(self.start_broadcast(|_| Request::LimitSteps))
    }

    /// Records that the request about to be sent makes the servers revoke their grants.
    pub(super) fn revoke_grants(&mut self) {
        self.sessions.iter_mut().for_each(|session| session.granted_until = 0);
    }

    /// Returns the cause of another worker's abort, once, and drops the staged gradients with it.
    pub(super) fn report_rejection(&mut self) -> Result<()> {
        let Some(cause) = self.find_unreported_rejection().cloned() else { return Ok(()) };
        self.context.epoch += 1;
        self.discard_staged();
        Err(cause)
    }

    fn find_unreported_rejection(&self) -> Option<&Error> {
        let mut rejections = self.sessions.iter().filter_map(|session| session.step_rejection.as_ref());
        rejections.find(|(epoch, _)| *epoch > self.context.epoch).map(|(_, cause)| cause)
    }

    fn select_step_stage(&self) -> StepStage {
        if self.is_step_prepared {
            return StepStage::Commit;
        }
        match self.find_unreported_rejection() {
            Some(cause) => StepStage::Abort(cause.clone()),
            None if self.sessions.iter().all(|session| session.has_grant(&self.context)) => StepStage::Commit,
            None => StepStage::Prepare,
        }
    }
}

impl Session<'_> {
    /// Whether the server has granted capacity for the staged ids, assuming that all are new.
    fn has_grant(&self, context: &WorkerContext<'_>) -> bool {
        let is_valid = context.step_count < self.granted_until;
        context.iter_pushed_hashed_tables().all(|table| {
            let outbox = &self.outboxes[table];
            outbox.staged.ids.len() <= if is_valid { outbox.granted_ids } else { 0 }
        })
    }

    /// Sends the staged gradients over a link. Returns `true` once all are sent.
    fn send_pushes(&mut self, context: &WorkerContext<'_>, port: &mut dyn Port, max_payload: usize) -> Result<bool> {
        let (staged, sent) = (StagedPushes { context, outboxes: &self.outboxes }, &mut self.progress.sent);
        while let Some(push) = staged.get(sent.item) {
            let dim = context.tables[context.pushed_tables[sent.item]].spec.dim;
            let row_count = push.gradients.len() / dim;
            // An empty push is sent too, so that the table advances on every server.
            let end = row_count.min(sent.row + max_payload / (4 * dim + push.ids.map_or(0, |_| 8)));
            let (ids, gradients) =
                (push.ids.map(|ids| &ids[sent.row..end]), &push.gradients[sent.row * dim..end * dim]);
            if !self.client.send(port, &Request::Push(Push { ids, gradients, ..push }))? {
                return Ok(false);
            }
            if end == row_count { sent.advance_item() } else { sent.row = end }
        }
        Ok(true)
    }
}

impl WorkerContext<'_> {
    /// The indexes of the tables for which the staged step may need row capacity.
    fn iter_pushed_hashed_tables(&self) -> impl Iterator<Item = usize> {
        self.pushed_tables.iter().copied().filter(|&table| self.tables[table].spec.keys == Keys::Hashed)
    }
}

/// One server's part of the staged gradients.
struct StagedPushes<'a, 'c, 's> {
    context: &'a WorkerContext<'c>,
    outboxes: &'a [Outbox<'s>],
}

impl Pushes for StagedPushes<'_, '_, '_> {
    fn get(&self, index: usize) -> Option<Push<'_>> {
        let table = *self.context.pushed_tables.get(index)?;
        let Outbox { table: table_number, staged, is_staged_remembered, .. } = &self.outboxes[table];
        let ids = (!is_staged_remembered).then_some(&*staged.ids);
        Some(Push { table: *table_number, lr: self.context.tables[table].spec.lr, ids, gradients: &staged.rows })
    }
}

/// The requests of the current round of a step.
enum StepStage {
    /// A request of the selection of the ids that the step evicts.
    Select(EvictionSelection),
    /// The pushes and `Prepare`, to the servers whose grants do not cover the step.
    Prepare,
    /// The remaining pushes and `Commit`.
    Commit,
    Abort(Error),
}

struct StepOp {
    stage: StepStage,
    /// Whether a successful `Prepare` round continues with `Commit`.
    commits: bool,
}

impl Operation for StepOp {
    fn estimate_work(&self, context: &WorkerContext<'_>) -> usize {
        let tables = context.pushed_tables.iter().map(|&table| &context.tables[table]);
        tables.map(|table| estimate_work(table.routes.ids.len(), table.spec.dim)).sum()
    }

    fn start_round(&self, context: &WorkerContext<'_>, session: &mut Session<'_>) -> Result<()> {
        if matches!(self.stage, StepStage::Prepare) && !session.has_grant(context) {
            (session.is_prepared, session.granted_until) = (true, 0);
            for table in context.iter_pushed_hashed_tables() {
                let outbox = &mut session.outboxes[table];
                outbox.granted_ids = compute_granted_ids(outbox.granted_ids, outbox.staged.ids.len());
            }
        }
        Ok(())
    }

    fn send_requests(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool> {
        let (epoch, pushes) = (context.epoch, &StagedPushes { context, outboxes: &session.outboxes });
        match (&self.stage, port.max_payload()) {
            (StepStage::Select(selection), _) => {
                Ok(cfg!(not(feature = "lifecycle")) || selection.send_request(context, session, port)?)
            }
            (StepStage::Prepare, _) if !session.is_prepared => Ok(true),
            (StepStage::Prepare, None) => session.client.send(port, &Request::Prepare(Some(pushes))),
            (StepStage::Prepare, Some(max_payload)) => Ok(session.send_pushes(context, port, max_payload)?
                && session.client.send(port, &Request::Prepare(None))?),
            (StepStage::Commit, None) => session.client.send(port, &Request::Step { pushes, epoch }),
            (StepStage::Commit, Some(max_payload)) => {
                let has_pushes = session.is_prepared || session.send_pushes(context, port, max_payload)?;
                Ok(has_pushes && session.client.send(port, &Request::Commit { epoch })?)
            }
            (StepStage::Abort(cause), _) => session.client.send(port, &Request::Abort { epoch, cause: cause.to_ref() }),
        }
    }
}

impl OperationOutput for StepOp {
    type Output = ();

    fn end_round(&mut self, worker: &mut Worker<'_>, rejection: Option<Error>) -> Result<bool> {
        if let (true, &StepStage::Select(selection)) = (cfg!(feature = "lifecycle"), &self.stage) {
            self.stage = match rejection.map_or_else(|| selection.end_round(worker), Err) {
                Ok(Some(next)) => StepStage::Select(next),
                Ok(None) => worker.select_step_stage(),
                Err(cause) => StepStage::Abort(cause),
            };
            return Ok(true);
        }
        if !matches!(self.stage, StepStage::Prepare) {
            return Ok(false);
        }
        match worker.find_unreported_rejection().cloned().or(rejection) {
            Some(cause) => self.stage = StepStage::Abort(cause),
            None if self.commits => self.stage = StepStage::Commit,
            None => return Ok(false),
        }
        Ok(true)
    }

    fn build_output(&mut self, worker: &mut Worker<'_>) -> Result<()> {
        worker.is_step_prepared = matches!(self.stage, StepStage::Prepare);
        if worker.is_step_prepared {
            return Ok(());
        }
        worker.discard_staged();
        worker.sessions.iter_mut().for_each(|session| session.is_prepared = false);
        worker.context.step_count += 1;
        let StepStage::Abort(cause) = &self.stage else { return Ok(()) };
        worker.context.epoch = worker.context.epoch.saturating_add(1);
        Err(cause.clone())
    }
}
