//! Exclusive operations, in which no worker steps. The servers serve one worker at a time, in rank order, except in a
//! save.

use super::call::Call;
use super::client::build_unexpected_reply_error;
use super::session::Response;
use super::state::Worker;
use crate::message::{ExclusiveOp, Request};
use crate::{Name, Result, ensure};

/// A request with no effect, whose reply shows that the server has processed all earlier ones.
pub(super) const BARRIER_REQUEST: Request<'static> = Request::Name { table: u32::MAX };

impl Worker<'_> {
    /// Enters the exclusive `operation`. This worker's next call waits until all workers have entered, with their steps
    /// applied, and, except in a save, all lower ranks have exited. Until it exits, [`assign`](Self::assign) is not
    /// collective.
    ///
    /// # Errors
    /// `Invalid` if the worker is already in an exclusive operation.
    pub fn enter_exclusive_op(&mut self, operation: ExclusiveOp) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        ensure!(!self.in_exclusive_op, Invalid, "the worker is already in an exclusive operation");
        self.in_exclusive_op = true;
        self.revoke_grants();
        Ok(self.start_broadcast(move |_| Request::Enter(operation)))
    }

    /// Exits the exclusive operation, and waits until all workers have exited.
    ///
    /// # Errors
    /// `Invalid` if the worker is not in an exclusive operation.
    pub fn exit_exclusive_op(&mut self) -> Result<impl Call<Output = ()>> {
        self.check_can_write()?;
        ensure!(self.in_exclusive_op, Invalid, "the worker is not in an exclusive operation");
        self.in_exclusive_op = false;
        Ok(self.start_requests(|_, _, index| [Request::Exit, BARRIER_REQUEST].get(index).copied(), |_| Ok(())))
    }

    /// Returns the name of the job's table at `index`, whichever worker declared it, or `None` past the last table.
    /// In an exclusive operation this also restarts the other workers' timeouts.
    pub fn get_table_name(&mut self, index: usize) -> Result<impl Call<Output = Option<Name>>> {
        self.check_usable()?;
        let table = index.try_into().unwrap_or(u32::MAX);
        Ok(self.start_requests(
            move |_, _, request_index| (request_index == 0).then_some(Request::Name { table }),
            |worker| match worker.sessions[0].progress.response {
                Response::Named => Ok(worker.sessions[0].table_name.take()),
                _ => Err(build_unexpected_reply_error()),
            },
        ))
    }
}
