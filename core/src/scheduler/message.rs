//! The frames between the scheduler and a member. `docs/protocol.md` has their layout.

use super::{Address, Identity, Role, Size, greeting};
use crate::config::Mode;
use crate::link::{Link, MIN_FRAME};
use crate::{Error, ErrorRef, Result, ensure, error};

/// The maximum length of a message. A cause is truncated to it or to the link's `max_frame`; every other message fits
/// `MIN_FRAME`.
const MAX_BYTES: usize = 4096;
const ANY_RANK: u32 = u32::MAX;

/// A process's request to join a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinRequest {
    /// The process's role.
    pub role: Role,
    /// The requested rank, or `None` for the lowest free one.
    pub rank: Option<u32>,
    /// Whether this worker is also the server of the same rank.
    pub hosts_shard: bool,
    /// The number of shards that it hosts as a server; at least 1.
    pub shard_count: u16,
    /// The expected size of the job. A count of 0 accepts any.
    pub size: Size,
    /// The job's mode. It must be the same for all workers, and is ignored for other roles.
    pub mode: Mode,
    /// The address at which the process listens.
    pub address: Address,
    /// The id that the launcher assigned to all processes of this launch, or 0.
    pub launch: u64,
}

/// The scheduler's response to each member, once all have joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JoinResponse {
    /// An id that is unique to this attempt of this job.
    pub job: u64,
    /// The member's rank.
    pub rank: u32,
    /// The job's size.
    pub size: Size,
    /// The job's mode.
    pub mode: Mode,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Join(JoinRequest),
    /// Requests the current members, without joining.
    Observe,
    Entry {
        member: Identity,
        finished: bool,
        shard_count: u16,
    },
    /// Follows the last entry.
    JoinResponse(JoinResponse),
    /// From a worker, that it has finished; from the scheduler, that the member may exit.
    Finished,
    /// From a member, its error; from the scheduler, the job's first error or a rejection.
    Failed(Error),
}

impl Message {
    /// Commits the message to `link`. Returns false if the link is full.
    pub(super) fn send(&self, link: &mut (impl Link + ?Sized)) -> Result<bool> {
        let (header, text) = self.encode(link.max_frame().min(MAX_BYTES) - size_of::<Header>());
        let len = size_of::<Header>() + text.len();
        let Some(frame) = link.reserve(len)? else { return Ok(false) };
        let (header_bytes, text_bytes) = frame.split_at_mut(size_of::<Header>());
        header_bytes.copy_from_slice(bytemuck::bytes_of(&header));
        text_bytes.copy_from_slice(text);
        link.commit(len);
        Ok(true)
    }

    /// Receives the next message from `link`.
    pub(super) fn receive(link: &mut (impl Link + ?Sized)) -> Result<Option<Self>> {
        let Some(frame) = link.peek()? else { return Ok(None) };
        let message = Self::decode(frame);
        link.release();
        message.map(Some)
    }

    fn encode(&self, max_text_len: usize) -> (Header, &[u8]) {
        let header = match self {
            Self::Join(request) => Header {
                tag: 1,
                role: request.role as u8,
                flag: request.hosts_shard.into(),
                rank: request.rank.unwrap_or(ANY_RANK),
                job: request.launch,
                extra_shards: request.shard_count.saturating_sub(1),
                ..Header::for_job(request.size, request.mode)
            },
            Self::Observe => Header { tag: 2, ..Header::default() },
            Self::Entry { member, finished, shard_count } => Header {
                tag: 3,
                role: member.role as u8,
                flag: (*finished).into(),
                rank: member.rank,
                extra_shards: shard_count.saturating_sub(1),
                ..Header::default()
            },
            Self::JoinResponse(response) => Header {
                tag: 4,
                rank: response.rank,
                job: response.job,
                ..Header::for_job(response.size, response.mode)
            },
            Self::Finished => Header { tag: 5, ..Header::default() },
            Self::Failed(cause) => {
                let (code, message) = cause.to_ref().encode(max_text_len);
                return (Header { tag: 6, flag: code, ..Header::default() }, message);
            }
        };
        let text = match self {
            Self::Join(JoinRequest { address, .. }) | Self::Entry { member: Identity { address, .. }, .. } => {
                address.as_str()
            }
            _ => "",
        };
        (header, text.as_bytes())
    }

    pub(super) fn decode(frame: &[u8]) -> Result<Self> {
        ensure!(frame.first() != Some(&greeting::TAG), Mismatch, "this is the address of a scheduler, not of a server");
        let build_malformed_error = || {
            error!(Corrupt("a scheduler frame is malformed"), "a scheduler frame of {} bytes is malformed", frame.len())
        };
        let (header, text) = frame.split_at_checked(size_of::<Header>()).ok_or_else(build_malformed_error)?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let text = str::from_utf8(text).map_err(|_| build_malformed_error())?;
        let role = *Role::ALL.get(usize::from(header.role)).ok_or_else(build_malformed_error)?;
        let size = Size { workers: header.workers, servers: header.servers.into() };
        let shard_count = header.extra_shards.checked_add(1).ok_or_else(build_malformed_error)?;
        let mode = match header.mode {
            0 => Mode::Synchronous,
            1 => Mode::Stale(header.staleness),
            2 => Mode::Asynchronous,
            _ => return Err(build_malformed_error()),
        };
        let Header { rank, job, flag, .. } = header;
        if frame.len() > MAX_BYTES {
            return Err(build_malformed_error());
        }
        Ok(match header.tag {
            1 => {
                let (rank, address) = ((rank != ANY_RANK).then_some(rank), Address::new(text)?);
                Self::Join(JoinRequest {
                    role,
                    rank,
                    hosts_shard: flag != 0,
                    shard_count,
                    size,
                    mode,
                    address,
                    launch: job,
                })
            }
            2 => Self::Observe,
            3 => Self::Entry {
                member: Identity { role, rank, address: Address::new(text)? },
                finished: flag != 0,
                shard_count,
            },
            4 => Self::JoinResponse(JoinResponse { job, rank, size: size.check()?, mode }),
            5 => Self::Finished,
            6 => Self::Failed(ErrorRef::decode(flag, text.as_bytes()).ok_or_else(build_malformed_error)?.to_error()),
            _ => return Err(build_malformed_error()),
        })
    }
}

/// The header of every message, which text follows. Unused fields are 0.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    tag: u8,
    role: u8,
    flag: u8,
    mode: u8,
    rank: u32,
    workers: u32,
    servers: u16,
    /// A server's shard count minus 1.
    extra_shards: u16,
    staleness: u64,
    job: u64,
}

const _: () = assert!(size_of::<Header>() + Address::MAX_BYTES <= MIN_FRAME);

impl Header {
    fn for_job(size: Size, mode: Mode) -> Self {
        let (mode, staleness) = match mode {
            Mode::Synchronous => (0, 0),
            Mode::Stale(steps) => (1, steps),
            Mode::Asynchronous => (2, 0),
        };
        Self {
            workers: size.workers,
            servers: size.servers.try_into().unwrap_or(u16::MAX),
            mode,
            staleness,
            ..Self::default()
        }
    }
}
