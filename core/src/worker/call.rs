//! Executing one operation on all servers concurrently.

use core::task::Poll;

use super::client::build_unexpected_reply_error;
use super::context::WorkerContext;
use super::port::Port;
use super::ports::{Ports, visit_each_session};
use super::session::{Progress, Response, Session};
use super::state::Worker;
use crate::message::{Reply, Request, Responder};
use crate::optim::Rates;
use crate::table::RowsMut;
use crate::{Error, Name, Result, ensure, error};

/// A call in progress. Poll it until it is ready: dropping it earlier leaves the worker unusable.
#[must_use = "a call does nothing until it is polled"]
pub trait Call {
    /// The call's result.
    type Output;

    /// Makes all progress that `ports` allow without blocking. Poll again when a port may have become ready.
    fn poll(&mut self, ports: &mut dyn Ports) -> Poll<Result<Self::Output>>;

    /// Polls until the call is ready, and calls `idle` between polls. An error from `idle` fails the job.
    fn wait<P: Ports>(self, ports: &mut P, idle: impl FnMut(&mut P) -> Result<()>) -> Result<Self::Output>;
}

/// The requests of one kind of call, and the handling of its rows. It runs once per server and round.
pub(super) trait Operation: Sync {
    /// Estimates the floats that a round accesses.
    fn estimate_work(&self, _context: &WorkerContext<'_>) -> usize {
        0
    }

    /// Runs before a round sends anything. An error rejects the call.
    fn start_round(&self, _context: &WorkerContext<'_>, _session: &mut Session<'_>) -> Result<()> {
        Ok(())
    }

    /// Sends the requests that `port` accepts now. Returns `true` once all are sent.
    fn send_requests(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool>;

    /// Receives `row_count` rows of `width` floats, by passing their destination to `fill`.
    fn receive_rows(
        &self,
        _context: &WorkerContext<'_>,
        _session: &mut Session<'_>,
        _row_count: usize,
        _width: usize,
        _fill: FillRows<'_>,
    ) -> Result<()> {
        Err(build_unexpected_reply_error())
    }
}

pub(super) type FillRows<'a> = &'a mut dyn FnMut(RowsMut<'_>);

/// The part of an operation that runs after all servers have responded.
pub(super) trait OperationOutput: Operation {
    type Output;

    /// Runs after each round, with a server's `rejection`, if any. Returns whether another round follows; an error ends
    /// the call.
    fn end_round(&mut self, _worker: &mut Worker<'_>, rejection: Option<Error>) -> Result<bool> {
        rejection.map_or(Ok(false), Err)
    }

    /// Runs after the last round.
    fn build_output(&mut self, worker: &mut Worker<'_>) -> Result<Self::Output>;
}

/// An operation that sends each server a short sequence of requests.
struct RequestOp<R, O> {
    build_request: R,
    build_output: O,
}

impl<R, O: Sync> Operation for RequestOp<R, O>
where
    R: Fn(&WorkerContext<'_>, &Session<'_>, usize) -> Option<Request<'static>> + Sync,
{
    fn send_requests(
        &self,
        context: &WorkerContext<'_>,
        session: &mut Session<'_>,
        port: &mut dyn Port,
    ) -> Result<bool> {
        while let Some(request) = (self.build_request)(context, session, session.progress.sent.item) {
            if !session.client.send(port, &request)? {
                return Ok(false);
            }
            session.progress.sent.advance_item();
        }
        Ok(true)
    }
}

impl<R, O, T> OperationOutput for RequestOp<R, O>
where
    Self: Operation,
    O: FnMut(&mut Worker<'_>) -> Result<T>,
{
    type Output = T;

    fn build_output(&mut self, worker: &mut Worker<'_>) -> Result<T> {
        (self.build_output)(worker)
    }
}

struct RunningCall<'w, 'm, O> {
    worker: &'w mut Worker<'m>,
    operation: O,
    has_started_round: bool,
}

impl<'m> Worker<'m> {
    pub(super) fn start_call<O: OperationOutput>(&mut self, operation: O) -> impl Call<Output = O::Output> {
        self.reset_progress();
        RunningCall { worker: self, operation, has_started_round: false }
    }

    /// Starts a call that sends each server the requests that `build_request` returns for index 0, 1 and so on.
    pub(super) fn start_requests<T>(
        &mut self,
        build_request: impl Fn(&WorkerContext<'_>, &Session<'_>, usize) -> Option<Request<'static>> + Sync,
        build_output: impl FnMut(&mut Worker<'_>) -> Result<T> + Sync,
    ) -> impl Call<Output = T> {
        self.start_call(RequestOp { build_request, build_output })
    }

    /// Starts a call that sends each server the one request that `build_request` returns, and has no result.
    pub(super) fn start_broadcast(
        &mut self,
        build_request: impl Fn(&Session<'_>) -> Request<'static> + Sync,
    ) -> impl Call<Output = ()> {
        self.start_requests(move |_, session, index| (index == 0).then(|| build_request(session)), |_| Ok(()))
    }

    fn reset_progress(&mut self) {
        self.sessions.iter_mut().for_each(|session| session.progress = Progress::default());
        self.in_call = true;
    }

    /// Advances the current round on every server. Returns whether it is complete.
    fn poll_round(&mut self, operation: &dyn Operation, work: usize, ports: &mut dyn Ports) -> Result<bool> {
        self.context.collective_count = ports.collectives_entered();
        let context = &self.context;
        let visited = visit_each_session(ports, &mut self.sessions, work, &|session, port| {
            if session.is_pending()
                && let Err(cause) = (Exchange { operation, context, session }).poll(port)
            {
                session.progress.failure.get_or_insert(cause);
            }
        });
        let is_complete = |session: &Session<'_>| !session.is_pending() && session.progress.failure.is_none();
        if visited.is_ok() && self.sessions.iter().all(is_complete) {
            self.in_call = false;
            return Ok(true);
        }
        let failure = self.sessions.iter_mut().find_map(|session| session.progress.failure.take());
        let result = failure.map_or(visited, Err).and_then(|()| self.check_no_deadlock(ports.collectives_entered()));
        result.map_err(|cause| self.fail(cause, ports))?;
        Ok(false)
    }

    /// Returns a `Mismatch` error if the call waits for a worker that is blocked in a collective beyond the
    /// `collective_count` that this worker has entered.
    fn check_no_deadlock(&self, collective_count: u64) -> Result<()> {
        let rank = self.context.config.rank.unwrap_or(0);
        for session in self.sessions.iter().filter(|session| session.is_pending() && session.progress.needs_server) {
            let (other_rank, other_collective_count) = session.blocking_collective;
            ensure!(
                other_collective_count <= collective_count,
                Mismatch("deadlock between a barrier and a step"),
                "deadlock: worker {other_rank} waits at a barrier for worker {rank}, which waits for its step"
            );
        }
        Ok(())
    }
}

impl<O: OperationOutput> Call for RunningCall<'_, '_, O> {
    type Output = O::Output;

    fn poll(&mut self, ports: &mut dyn Ports) -> Poll<Result<O::Output>> {
        let Self { worker, operation, has_started_round } = self;
        if worker.failure.is_some() || !worker.in_call {
            return Poll::Ready(
                worker.check_usable().and(Err(error!(Invalid, "a call was polled after it completed"))),
            );
        }
        loop {
            // Later polls of a round rarely have work, so they are not worth waking threads for.
            let is_first_poll = !core::mem::replace(has_started_round, true);
            let work = if is_first_poll { operation.estimate_work(&worker.context) } else { 0 };
            if !worker.poll_round(operation, work, ports)? {
                return Poll::Pending;
            }
            let rejection = Worker::take_rejection(&mut worker.sessions);
            if !operation.end_round(worker, rejection)? {
                return Poll::Ready(operation.build_output(worker));
            }
            worker.reset_progress();
            *has_started_round = false;
        }
    }

    fn wait<P: Ports>(mut self, ports: &mut P, mut idle: impl FnMut(&mut P) -> Result<()>) -> Result<O::Output> {
        loop {
            if let Poll::Ready(result) = self.poll(ports) {
                return result;
            }
            idle(ports).map_err(|cause| self.worker.fail(cause, ports))?;
        }
    }
}

/// One round's requests to one server, and the responder for its replies.
struct Exchange<'a, 'c, 's> {
    operation: &'a dyn Operation,
    context: &'a WorkerContext<'c>,
    session: &'a mut Session<'s>,
}

impl Exchange<'_, '_, '_> {
    fn poll(&mut self, port: &mut dyn Port) -> Result<()> {
        if !core::mem::replace(&mut self.session.progress.has_started, true) {
            let rejection = self.operation.start_round(self.context, self.session).err();
            (self.session.progress.has_sent_all, self.session.client.rejection) = (rejection.is_some(), rejection);
        }
        loop {
            if !self.session.progress.has_sent_all {
                self.session.progress.has_sent_all = self.operation.send_requests(self.context, self.session, port)?;
            }
            let is_flushed = port.flush()?;
            let mut has_received = false;
            loop {
                let Session { progress, client, .. } = self.session;
                progress.is_done = progress.has_sent_all && is_flushed && client.is_idle();
                progress.needs_server = !client.is_idle() || port.max_payload().is_none();
                if progress.is_done {
                    return Ok(());
                }
                // This also runs with no reply pending: a failed server stops reading, and sends the cause.
                if !port.receive(self)? {
                    break;
                }
                has_received = true;
            }
            if !has_received {
                return Ok(());
            }
        }
    }
}

impl Responder for Exchange<'_, '_, '_> {
    fn max_payload(&self) -> usize {
        usize::MAX
    }

    fn send_reply(&mut self, reply: &Reply<'_>) -> Result<bool> {
        let session = &mut *self.session;
        // The error is stored here, so that it reaches the caller without the context that a port adds.
        session.client.handle_reply(reply).map_err(|cause| session.progress.failure.insert(cause).clone())?;
        match *reply {
            Reply::Rows { width, rows } => {
                let (width, level) = (width as usize, self.context.config.level);
                let row_count = rows.len().checked_div(width).ok_or_else(build_unexpected_reply_error)?;
                return self.send_rows(row_count, width, &mut |output| output.copy_from(level, width, rows));
            }
            Reply::Stats(stats) => session.progress.response = Response::Stats(stats),
            Reply::Lifecycle(state) => session.progress.response = Response::Lifecycle(state),
            Reply::Oldest { id_count, keys } => {
                session.progress.response = Response::Oldest { id_count };
                session.ids.clear();
                session.ids.extend_from_slice(bytemuck::cast_slice(keys))?;
            }
            Reply::Marked(mark) => session.progress.response = Response::Marked(mark),
            Reply::Listed { ids, next_cursor } => {
                session.progress.response = Response::Listed { next_cursor };
                session.ids.clear();
                session.ids.extend_from_slice(ids)?;
            }
            Reply::Timeline(Rates { timeline, rates, .. }) => {
                session.progress.response = Response::Timeline(timeline);
                session.staged_indices.clear();
                session.staged_indices.extend_from_slice(bytemuck::cast_slice(rates))?;
            }
            Reply::Named(name) => {
                session.progress.response = Response::Named;
                session.table_name = name.map(Name::new).transpose()?;
            }
            Reply::BlockedByCollective { rank, entered } => session.blocking_collective = (rank, entered),
            Reply::Granted { step_count } => session.granted_until = step_count,
            Reply::StepRejected { epoch, cause } => session.step_rejection = Some((epoch, cause.to_error())),
            Reply::OverBudget(_) => return Err(build_unexpected_reply_error()),
            Reply::Declared(_) | Reply::Done | Reply::Refused(_) | Reply::RowsRefused { .. } | Reply::Failed(_) => {}
        }
        Ok(true)
    }

    fn send_rows(&mut self, row_count: usize, width: usize, fill: FillRows<'_>) -> Result<bool> {
        self.session.client.handle_rows(row_count)?;
        // The rows that follow rejected rows would be written at the wrong offsets, so they are dropped.
        if self.session.client.rejection.is_some() {
            return Ok(true);
        }
        self.operation.receive_rows(self.context, self.session, row_count, width, fill).map(|()| true)
    }
}
