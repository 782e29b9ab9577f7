//! Membership and termination of a job of several processes.
//!
//! Each process has one link to the [`Scheduler`], on which it runs a [`Member`]. The scheduler assigns ranks,
//! distributes addresses and announces when all workers have finished. It also arbitrates failures: members report
//! their errors, and all receive the first one, so that a peer that exited because of a failure is never reported as
//! its cause.

mod greeting;
mod identity;
mod member;
mod message;
mod named;
#[cfg(all(test, feature = "alloc"))]
mod tests;

pub use greeting::Greeting;
pub use identity::{Address, Identity, Ranks, Role, Size};
pub use member::{Event, Member};
pub use message::{JoinRequest, JoinResponse};
pub use named::NamedLink;

use core::fmt;

use self::message::Message;
use crate::config::Mode;
use crate::debug::impl_debug;
use crate::link::Link;
use crate::memory::{Buffer, Memory, bytes_for};
use crate::time::{Now, Timeouts, WaitStatus, WaitTimer};
use crate::{Error, Result, ensure, error};

/// The maximum number of messages that one call reads from a link. A member sends at most three in total.
const MAX_MESSAGES_PER_CALL: usize = 4;

/// The scheduler of one job.
///
/// Keep a [`Session`] for each accepted link. Whenever any link is ready, or at [`deadline`](Self::deadline), call
/// [`tick`](Self::tick), then [`receive`](Self::receive) for every link, then [`send`](Self::send) for every link. If
/// either fails, pass the error to [`handle_link_loss`](Self::handle_link_loss) and drop the link. Stop when there is
/// an [`outcome`](Self::outcome) and no session [`is_outcome_pending`](Session::is_outcome_pending).
pub struct Scheduler<'m> {
    job: u64,
    launch: u64,
    size: Size,
    /// The mode of the first worker that joined.
    mode: Option<Mode>,
    /// The workers by rank, then the servers.
    members: Buffer<'m, Option<MemberEntry>>,
    missing_count: usize,
    unfinished_count: u32,
    workers_host_shards: bool,
    timeouts: Timeouts,
    join_timer: WaitTimer,
    outcome: Option<Result<()>>,
}

impl_debug!([] Scheduler<'_> { job, size, mode, outcome });

#[derive(Clone)]
struct MemberEntry {
    address: Address,
    finished: bool,
    shard_count: u16,
}

/// The scheduler's state for one link.
#[derive(Debug, Default)]
pub struct Session {
    /// `None` until the peer has joined, and always for an observer.
    membership: Option<Membership>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug)]
struct Membership {
    role: Role,
    rank: u32,
    hosts_shard: bool,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Unknown,
    Rejected(Error),
    /// The entries from this index on, and the join response, are not sent yet.
    Listing(usize),
    Running,
    Terminated,
}

impl Session {
    /// Whether the peer is a member that has not yet been sent its outcome.
    pub fn is_outcome_pending(&self) -> bool {
        self.membership.is_some() && !matches!(self.stage, Stage::Terminated)
    }
}

impl<'m> Scheduler<'m> {
    /// The caller-provided bytes that [`new`](Self::new) needs for a job of `size`.
    pub const fn bytes_needed(size: Size) -> usize {
        bytes_for::<Option<MemberEntry>>(size.workers as usize + size.servers as usize)
    }

    /// A scheduler whose members must all join within `timeouts.fail` of the first [`tick`](Self::tick).
    /// `job` should be random.
    pub fn new(job: u64, size: Size, timeouts: Timeouts, memory: &mut Memory<'m>) -> Result<Self> {
        let missing_count = (size.check()?.workers + size.servers) as usize;
        let members = memory.filled(missing_count, None)?;
        Ok(Self {
            job,
            launch: 0,
            size,
            mode: None,
            members,
            missing_count,
            unfinished_count: size.workers,
            workers_host_shards: false,
            timeouts,
            join_timer: WaitTimer::default(),
            outcome: None,
        })
    }

    /// Makes the scheduler reject members whose [`JoinRequest::launch`] is neither 0 nor `launch`.
    pub fn set_launch_id(&mut self, launch: u64) {
        self.launch = launch;
    }

    /// Makes every worker the server of its rank, whether or not it requests that.
    pub fn assign_shards_to_workers(&mut self) {
        self.workers_host_shards = true;
    }

    /// The job's result, once it has ended.
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.as_ref()
    }

    /// When [`tick`](Self::tick) must next be called.
    pub fn deadline(&self) -> Option<Now> {
        (self.missing_count > 0 && self.outcome.is_none()).then(|| self.join_timer.deadline(&self.timeouts))
    }

    /// Fails the job if members are missing after `timeouts.fail`. After `timeouts.warn` it returns one warning to log.
    pub fn tick(&mut self, now: Now) -> Option<Error> {
        self.deadline()?;
        match self.join_timer.poll(now, &self.timeouts) {
            WaitStatus::Waiting => None,
            WaitStatus::Warning => Some(error!(
                TimedOut("still waiting for members to join"),
                "still waiting for {} to join",
                self.display_missing_members()
            )),
            WaitStatus::Expired => {
                let cause = error!(
                    TimedOut("members did not join in time"),
                    "{} did not join in time",
                    self.display_missing_members()
                );
                self.fail(cause);
                None
            }
        }
    }

    /// Formats the ranks that have not joined.
    pub fn display_missing_members(&self) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let mut separator = "";
            for role in [Role::Worker, Role::Server] {
                let ranks = (0..self.size.get_count(role)).filter(move |&rank| self.is_free(role, rank));
                if ranks.clone().next().is_some() {
                    write!(f, "{separator}{}", Ranks(role, ranks.map(|rank| rank as usize)))?;
                    separator = " and ";
                }
            }
            Ok(())
        })
    }

    /// Fails the job with `cause`, unless it has already ended.
    pub fn fail(&mut self, cause: Error) {
        self.outcome.get_or_insert(Err(cause));
    }

    /// Processes the messages that the peer of `session` has sent on `link`.
    ///
    /// # Errors
    /// An error of `link`, or `Corrupt` for a malformed or unexpected message.
    pub fn receive(&mut self, session: &mut Session, link: &mut (impl Link + ?Sized)) -> Result<()> {
        for _ in 0..MAX_MESSAGES_PER_CALL {
            let Some(message) = Message::receive(link)? else { break };
            match (message, &session.stage, session.membership) {
                (Message::Observe, Stage::Unknown, _) => session.stage = Stage::Listing(0),
                (Message::Join(request), Stage::Unknown, _) => match self.register_member(request) {
                    Ok(membership) => *session = Session { membership: Some(membership), stage: Stage::Listing(0) },
                    Err(rejection) => session.stage = Stage::Rejected(rejection),
                },
                (Message::Finished, Stage::Running, Some(Membership { role: Role::Worker, rank, .. })) => {
                    self.mark_finished(rank)
                }
                (Message::Failed(cause), Stage::Listing(_) | Stage::Running, Some(membership)) => match membership.role
                {
                    Role::Reader => session.stage = Stage::Rejected(cause),
                    _ => self.fail(cause),
                },
                // The peer sent this before it received the scheduler's final message.
                (Message::Finished | Message::Failed(_), Stage::Rejected(_) | Stage::Terminated, _) => {}
                _ => return Err(error!(Corrupt, "the scheduler received an unexpected message")),
            }
        }
        Ok(())
    }

    /// Sends the pending messages of `session`, as far as `link` has capacity.
    ///
    /// # Errors
    /// An error of `link`.
    pub fn send(&self, session: &mut Session, link: &mut (impl Link + ?Sized)) -> Result<()> {
        while let Some((message, stage)) = self.build_next_message(session) {
            if !message.send(link)? {
                break;
            }
            session.stage = stage;
        }
        link.flush().map(drop)
    }

    /// Records that the link of `session` has ended with `cause`. This fails the job if it still needs that peer.
    pub fn handle_link_loss(&mut self, session: &Session, cause: &Error) {
        if let Some(membership @ Membership { role: role @ (Role::Worker | Role::Server), rank, .. }) =
            session.membership
            && !self.may_exit(membership)
            && let Some((member, _)) = self.get_member(self.member_index(role, rank))
        {
            self.fail(member.to_lost_error(cause));
        }
    }

    /// Records that the process launched as `role` and `rank` has exited with `cause`. This fails the job unless that
    /// member had finished.
    pub fn handle_process_exit(&mut self, role: Role, rank: u32, cause: &Error) {
        let entry =
            (rank < self.size.get_count(role)).then(|| self.get_member(self.member_index(role, rank))).flatten();
        if let (member, false) = entry.unwrap_or((Identity { role, rank, address: Address::default() }, false)) {
            self.fail(member.to_lost_error(cause));
        }
    }

    fn register_member(&mut self, request: JoinRequest) -> Result<Membership> {
        let JoinRequest { role, rank, hosts_shard, shard_count, size, mode, address, launch } = request;
        let is_same_launch = launch == 0 || self.launch == 0 || launch == self.launch;
        ensure!(is_same_launch, Mismatch, "the scheduler at this address belongs to another job");
        if let Some(outcome) = &self.outcome {
            return Err(outcome.clone().err().unwrap_or_else(|| error!(Closed, "the job has finished")));
        }
        ensure!(role != Role::Scheduler, Invalid, "the job already has a scheduler");
        ensure!(
            !hosts_shard || role == Role::Worker,
            Invalid("only a worker can host a shard"),
            "a {role} cannot host a shard"
        );
        if role == Role::Reader {
            return Ok(Membership { role, rank: 0, hosts_shard });
        }
        let hosts_shard = hosts_shard || (self.workers_host_shards && role == Role::Worker);
        let roles: &[Role] = if hosts_shard { &[Role::Worker, Role::Server] } else { &[role] };
        let rank = self.assign_rank(roles, rank)?;
        let member = Identity { role, rank, address };
        // A misconfigured member can never join, so the job fails now instead of timing out.
        self.check_job_settings(&member, size, mode).inspect_err(|mismatch| self.fail(mismatch.clone()))?;
        for &role in roles {
            let index = self.member_index(role, rank);
            let shard_count = if role == Role::Server { shard_count } else { 1 };
            self.members[index] = Some(MemberEntry { address: member.address.clone(), finished: false, shard_count });
            self.missing_count -= 1;
        }
        Ok(Membership { role, rank, hosts_shard })
    }

    fn assign_rank(&self, roles: &[Role], requested_rank: Option<u32>) -> Result<u32> {
        let Some(rank) = requested_rank else {
            let member_count = self.size.get_count(roles[0]);
            let free_rank = (0..member_count).find(|&rank| roles.iter().all(|&role| self.is_free(role, rank)));
            return free_rank.ok_or_else(|| {
                error!(Mismatch("the job has no free rank"), "the job has no free rank for another {}", roles[0])
            });
        };
        for &role in roles {
            let member_count = self.size.get_count(role);
            ensure!(
                rank < member_count,
                Mismatch("the requested rank is out of range"),
                "there is no {role} {rank}: the last is {role} {}",
                member_count - 1
            );
            if let Some((existing_member, _)) = self.get_member(self.member_index(role, rank)) {
                return Err(error!(
                    Mismatch("the requested rank has joined already"),
                    "{existing_member} has joined already, and a rank cannot be reassigned"
                ));
            }
        }
        Ok(rank)
    }

    fn check_job_settings(&mut self, member: &Identity, size: Size, mode: Mode) -> Result<()> {
        for role in [Role::Worker, Role::Server] {
            let (expected_count, actual_count) = (size.get_count(role), self.size.get_count(role));
            ensure!(
                expected_count == 0 || expected_count == actual_count,
                Mismatch("a member expects another job size"),
                "{member} expects {expected_count} {role}s, and the job has {actual_count}"
            );
        }
        if member.role == Role::Worker {
            let job_mode = *self.mode.get_or_insert(mode);
            ensure!(
                mode == job_mode,
                Mismatch("workers request different modes"),
                "{member} requests mode {mode:?}, but another worker requested {job_mode:?}"
            );
        }
        Ok(())
    }

    fn mark_finished(&mut self, rank: u32) {
        if let Some(entry) = self.members[rank as usize].as_mut().filter(|entry| !entry.finished) {
            entry.finished = true;
            self.unfinished_count -= 1;
        }
        if self.unfinished_count == 0 {
            self.outcome.get_or_insert(Ok(()));
        }
    }

    /// Whether `membership` is a worker that has finished and hosts no shard.
    fn may_exit(&self, membership: Membership) -> bool {
        let has_finished = || self.members[membership.rank as usize].as_ref().is_some_and(|entry| entry.finished);
        membership.role == Role::Worker && !membership.hosts_shard && has_finished()
    }

    /// Returns the next message for `session`, and the session's stage once it is sent.
    fn build_next_message(&self, session: &Session) -> Option<(Message, Stage)> {
        let build_final_message = |message| Some((message, Stage::Terminated));
        match (&session.stage, &self.outcome, session.membership) {
            (Stage::Unknown | Stage::Terminated, ..) => None,
            (Stage::Rejected(cause), ..) | (_, Some(Err(cause)), _) => {
                build_final_message(Message::Failed(cause.clone()))
            }
            (Stage::Listing(_), _, Some(_)) if self.missing_count > 0 => None,
            (&Stage::Listing(start_index), _, membership) => {
                if let Some((index, (member, finished))) =
                    (start_index..self.members.len()).find_map(|index| Some((index, self.get_member(index)?)))
                {
                    let shard_count = self.members[index].as_ref().map_or(1, |entry| entry.shard_count);
                    return Some((Message::Entry { member, finished, shard_count }, Stage::Listing(index + 1)));
                }
                let (rank, mode) =
                    (membership.map_or(0, |membership| membership.rank), self.mode.unwrap_or(Mode::Synchronous));
                let response = Message::JoinResponse(JoinResponse { job: self.job, rank, size: self.size, mode });
                if membership.is_some() { Some((response, Stage::Running)) } else { build_final_message(response) }
            }
            (Stage::Running, Some(Ok(())), _) => build_final_message(Message::Finished),
            (Stage::Running, None, membership) => membership
                .filter(|&membership| self.may_exit(membership))
                .and_then(|_| build_final_message(Message::Finished)),
        }
    }

    fn member_index(&self, role: Role, rank: u32) -> usize {
        (if role == Role::Server { self.size.workers + rank } else { rank }) as usize
    }

    fn is_free(&self, role: Role, rank: u32) -> bool {
        rank < self.size.get_count(role) && self.members[self.member_index(role, rank)].is_none()
    }

    /// Returns the member at `index`, and whether it has finished.
    fn get_member(&self, index: usize) -> Option<(Identity, bool)> {
        let MemberEntry { address, finished, .. } = self.members[index].clone()?;
        let (role, rank) = match (index as u32).checked_sub(self.size.workers) {
            None => (Role::Worker, index as u32),
            Some(rank) => (Role::Server, rank),
        };
        Some((Identity { role, rank, address }, finished))
    }
}
