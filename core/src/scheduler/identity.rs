//! The identities of a job's members: roles, ranks and addresses.

use core::fmt;

use crate::{Error, ErrorKind, Result, ensure, error};

/// A process's role in a job. The discriminants are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Role {
    /// Pulls, pushes and steps.
    Worker = 0,
    /// Holds a shard of every table.
    Server = 1,
    /// Only pulls. It has no rank, and never blocks or fails the job.
    Reader = 2,
    /// Assigns ranks and distributes addresses.
    Scheduler = 3,
}

impl Role {
    /// Every role, ordered by discriminant.
    pub const ALL: [Self; 4] = [Self::Worker, Self::Server, Self::Reader, Self::Scheduler];

    /// The role's name in messages and in the environment.
    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Server => "server",
            Self::Reader => "reader",
            Self::Scheduler => "scheduler",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A member's address, which the scheduler forwards without parsing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address(heapless::String<{ Self::MAX_BYTES }, u8>);

impl Address {
    /// The maximum length of an address, in bytes of UTF-8. With it every message fits a frame of 256 bytes.
    pub const MAX_BYTES: usize = 224;

    /// Copies `text` into an address.
    ///
    /// # Errors
    /// `Invalid` if `text` contains a control character or is longer than [`MAX_BYTES`](Self::MAX_BYTES).
    pub fn new(text: &str) -> Result<Self> {
        ensure!(
            !text.contains(char::is_control),
            Invalid("an address contains a control character"),
            "the address {text:?} contains a control character"
        );
        let build_too_long_error = |_| {
            error!(
                Invalid("an address is too long"),
                "an address must have at most {} bytes, got {}",
                Self::MAX_BYTES,
                text.len()
            )
        };
        text.try_into().map(Self).map_err(build_too_long_error)
    }

    /// The address as a string.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One member of a job. It is displayed as `server 1 at 10.0.0.7:4100`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its role.
    pub role: Role,
    /// Its index among the workers or among the servers, and 0 for other roles.
    pub rank: u32,
    /// The address at which it listens.
    pub address: Address,
}

impl Identity {
    /// The scheduler at `address`.
    pub fn scheduler(address: Address) -> Self {
        Self { role: Role::Scheduler, rank: 0, address }
    }

    /// Returns the error for the loss of this member's link with `cause`. Its kind is `PeerLost` for a transport error,
    /// and otherwise the kind that the member reported.
    pub fn to_lost_error(&self, cause: &Error) -> Error {
        let is_transport_error = matches!(cause.kind(), ErrorKind::Closed | ErrorKind::Io | ErrorKind::TimedOut);
        cause.wrap(
            if is_transport_error { ErrorKind::PeerLost } else { cause.kind() },
            format_args!("lost {self}: {cause}"),
        )
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role {
            Role::Worker | Role::Server => write!(f, "{} {}", self.role, self.rank)?,
            Role::Reader => f.write_str("a reader")?,
            Role::Scheduler => f.write_str("the scheduler")?,
        }
        if self.address.as_str().is_empty() { Ok(()) } else { write!(f, " at {}", self.address) }
    }
}

/// The numbers of workers and servers of a job. A worker that hosts a shard counts as both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// The number of workers.
    pub workers: u32,
    /// The number of shards.
    pub servers: u32,
}

impl Size {
    /// The maximum size of a job.
    pub const MAX: Self = Self { workers: 4096, servers: 1024 };

    /// Validates the size and returns it.
    ///
    /// # Errors
    /// `Invalid` if a count is 0 or exceeds that of [`Size::MAX`].
    pub fn check(self) -> Result<Self> {
        for role in [Role::Worker, Role::Server] {
            let (count, max_count) = (self.get_count(role), Self::MAX.get_count(role));
            ensure!(
                (1..=max_count).contains(&count),
                Invalid("the number of workers or servers is out of range"),
                "{role}s must be 1 to {max_count}, got {count}"
            );
        }
        Ok(self)
    }

    /// The number of ranks in `role`.
    pub fn get_count(self, role: Role) -> u32 {
        match role {
            Role::Worker => self.workers,
            Role::Server => self.servers,
            Role::Reader | Role::Scheduler => 0,
        }
    }
}

/// Displays a noun and ascending ranks, with consecutive ranks as ranges: `workers 1, 3-7`.
#[derive(Debug)]
pub struct Ranks<N, I>(pub N, pub I);

impl<N: fmt::Display, I: Iterator<Item = usize> + Clone> fmt::Display for Ranks<N, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0, if self.1.clone().nth(1).is_some() { "s" } else { "" })?;
        let mut ranks = self.1.clone().peekable();
        let mut separator = " ";
        while let Some(first) = ranks.next() {
            write!(f, "{separator}{first}")?;
            let mut last = first;
            while let Some(next) = ranks.next_if_eq(&(last + 1)) {
                last = next;
            }
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ", ";
        }
        Ok(())
    }
}
