//! The first frame on a link to a server or a worker.

use super::Role;
use crate::link::Link;
use crate::{Result, ensure, error};

/// No scheduler message starts with this byte.
pub(super) const TAG: u8 = 7;

/// Identifies a client and the purpose of its link, so that the listener can route the link. It has no reply: a
/// listener rejects it by closing the link with the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// [`ROWS`](Self::ROWS), [`STATUS`](Self::STATUS), [`LEASES`](Self::LEASES), or any other number on which two
    /// workers agree.
    pub purpose: u64,
    /// [`JoinResponse::job`](super::JoinResponse::job), or 0 in a job without a scheduler.
    pub job: u64,
    /// The client's role.
    pub role: Role,
    /// The client's rank.
    pub rank: u32,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Frame {
    tag: u8,
    role: u8,
    unused: u16,
    rank: u32,
    job: u64,
    purpose: u64,
}

impl Greeting {
    /// The purpose of a link that pulls and pushes.
    pub const ROWS: u64 = 0;
    /// The purpose of a link that requests a server's metrics.
    pub const STATUS: u64 = 1;
    /// The purpose of a link on which a worker's cache fetches and writes back rows.
    pub const LEASES: u64 = u64::from_le_bytes(*b"loans   ");
    /// The greeting of the worker of a job without a scheduler.
    pub const LONE_WORKER: Self = Self { purpose: Self::ROWS, job: 0, role: Role::Worker, rank: 0 };

    /// Commits the greeting to `link`. Returns false if the link is full.
    pub fn send(self, link: &mut (impl Link + ?Sized)) -> Result<bool> {
        let Self { purpose, job, role, rank } = self;
        link.send(bytemuck::bytes_of(&Frame { tag: TAG, role: role as u8, unused: 0, rank, job, purpose }))
    }

    /// Receives the greeting from `link`, if it has arrived.
    ///
    /// # Errors
    /// An error of `link`, `Mismatch` if the peer sent a scheduler message, and `Corrupt` if the frame is malformed.
    pub fn receive(link: &mut (impl Link + ?Sized)) -> Result<Option<Self>> {
        let Some(bytes) = link.peek()? else { return Ok(None) };
        ensure!(bytes.first() == Some(&TAG), Mismatch, "this is not the address of a scheduler");
        let frame = bytemuck::try_pod_read_unaligned::<Frame>(bytes).ok();
        link.release();
        let greeting = frame.and_then(|Frame { role, rank, job, purpose, .. }| {
            Some(Self { purpose, job, role: *Role::ALL.get(usize::from(role))?, rank })
        });
        greeting.map(Some).ok_or_else(|| error!(Corrupt, "a greeting is malformed"))
    }
}
