//! Jobs of several processes, on one host or many.
//!
//! Under a launcher such as `embersync launch`, torchrun, mpirun or srun, a worker only calls
//! [`Job::connect`](crate::Job::connect). This module starts the roles explicitly:
//!
//! ```
//! use embersync::cluster::{Cluster, Scheduler, Size};
//! use embersync::{Job, TableSpec};
//!
//! let mut cluster_config = Cluster::default();
//! cluster_config.size = Size { workers: 1, servers: 1 };
//! let scheduler = Scheduler::bind(&cluster_config)?;
//!
//! let server = Job::builder().cluster(scheduler.cluster()).server()?.spawn()?;
//! let job = Job::builder().cluster(scheduler.cluster()).connect()?;
//! job.table("items", TableSpec::hashed(4))?.pull(&[7], &mut [0.0; 4])?;
//! job.finish()?;
//!
//! server.wait()?;
//! scheduler.wait()?;
//! # Ok::<(), embersync::Error>(())
//! ```

mod acceptor;
mod addresses;
mod bootstrap;
mod bridge;
mod bytes;
mod checkpoint_server;
mod discovery;
pub(crate) mod joining;
pub(crate) mod node;
mod queries;
mod reader_session;
mod rendezvous;
mod scheduler;
mod serial;
mod served_save;
mod server;
pub(crate) mod serving;
mod settings;
pub(crate) mod shard_map;
mod shard_round;
mod shard_service;
pub(crate) mod staged_link;
mod status;

pub use bridge::Bridge;
pub use bytes::parse_bytes;
pub use checkpoint_server::{CheckpointServer, ServingSettings};
pub use embersync_core::scheduler::{Identity, Role, Size};
pub use scheduler::Scheduler;
pub use server::{RunningServer, Server};
pub use settings::Cluster;
pub use status::{Monitor, ServerStatus, Status, TableStatus};
