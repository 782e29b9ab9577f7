//! A process's end of its link to the scheduler.

use super::message::Message;
use super::{Identity, JoinRequest, JoinResponse};
use crate::link::Link;
use crate::{Error, ErrorKind, Result, error};

/// An event that a [`Member`] receives from the scheduler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// One of the job's members: first the workers, then the servers, each by rank.
    Entry {
        /// The member's role, rank and address.
        member: Identity,
        /// Whether it is a worker that has finished.
        finished: bool,
        /// The number of shards that it hosts, if it is a server.
        shard_count: u16,
    },
    /// The list of members is complete, and the job can start.
    JoinResponse(JoinResponse),
    /// The job has ended for this member. This is the last event.
    Ended(Result<()>),
}

/// Joins a job, and receives its outcome.
///
/// Call [`poll`](Self::poll) until it returns `None` whenever the link is ready, and after [`finish`](Self::finish) or
/// [`fail`](Self::fail). Keep all other links open until [`Event::Ended`], so that no peer reports this member as the
/// cause of a failure. A member needs no timer: either the scheduler replies, or its link fails.
#[derive(Debug)]
pub struct Member {
    scheduler: Identity,
    /// The first message, until it is sent.
    first_message: Option<Message>,
    /// The latest report, until it is sent.
    report: Option<Message>,
    failure: Option<Error>,
    is_observer: bool,
    has_ended: bool,
}

impl Member {
    /// Creates a member that sends `request` to `scheduler`. If the scheduler runs in a worker's process, pass that
    /// worker's identity, so that errors name it.
    pub fn new(scheduler: Identity, request: JoinRequest) -> Self {
        Self { first_message: Some(Message::Join(request)), is_observer: false, ..Self::new_observer(scheduler) }
    }

    /// Creates an observer, which does not join. It receives the entries of the current members and then a join
    /// response, which is its last event.
    pub fn new_observer(scheduler: Identity) -> Self {
        Self {
            scheduler,
            first_message: Some(Message::Observe),
            report: None,
            failure: None,
            is_observer: true,
            has_ended: false,
        }
    }

    /// Reports that this worker has finished and all its servers have acknowledged that.
    pub fn finish(&mut self) {
        if self.failure.is_none() {
            self.report = Some(Message::Finished);
        }
    }

    /// Reports that the job has failed. `cause` should name the member at fault. Only the first cause is kept.
    pub fn fail(&mut self, cause: Error) {
        if self.failure.is_none() {
            self.report = Some(Message::Failed(cause.clone()));
            self.failure = Some(cause);
        }
    }

    /// Sends pending messages on `link`, and returns the next event.
    pub fn poll(&mut self, link: &mut (impl Link + ?Sized)) -> Option<Event> {
        if self.has_ended {
            return None;
        }
        let event = self.exchange_messages(link).unwrap_or_else(|cause| {
            // Peers exit when they lose the scheduler, so that error takes precedence over a local `PeerLost`.
            let local_error = self.failure.take().filter(|failure| failure.kind() != ErrorKind::PeerLost);
            Some(Event::Ended(Err(local_error.unwrap_or_else(|| self.scheduler.to_lost_error(&cause)))))
        })?;
        self.has_ended =
            matches!(event, Event::Ended(_)) || (self.is_observer && matches!(event, Event::JoinResponse(_)));
        Some(event)
    }

    fn exchange_messages(&mut self, link: &mut (impl Link + ?Sized)) -> Result<Option<Event>> {
        // Reading comes first, because the scheduler's final message is valid even if it has since closed the link.
        match Message::receive(link)? {
            Some(Message::Entry { member, finished, shard_count }) => {
                return Ok(Some(Event::Entry { member, finished, shard_count }));
            }
            Some(Message::JoinResponse(response)) => return Ok(Some(Event::JoinResponse(response))),
            Some(Message::Finished) => return Ok(Some(Event::Ended(Ok(())))),
            Some(Message::Failed(cause)) => return Ok(Some(Event::Ended(Err(self.restore_truncated_error(cause))))),
            Some(Message::Join(_) | Message::Observe) => {
                return Err(error!(Corrupt, "received Join or Observe from the scheduler"));
            }
            None => {}
        }
        for pending in [&mut self.first_message, &mut self.report] {
            if let Some(message) = pending
                && !message.send(link)?
            {
                break;
            }
            *pending = None;
        }
        link.flush().map(|_| None)
    }

    /// Returns the local error if `cause` is a copy of it that was truncated to fit a frame.
    fn restore_truncated_error(&mut self, cause: Error) -> Error {
        self.failure
            .take()
            .filter(|local_error| {
                local_error.to_ref().encode(cause.message().len()) == cause.to_ref().encode(usize::MAX)
            })
            .unwrap_or(cause)
    }
}
