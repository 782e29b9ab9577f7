//! A parameter server for models with large embedding tables.
//!
//! A [`Job`] is one worker's handle to a training job, and a [`Table`] holds rows of weights by id, sharded over the
//! job's servers with their optimizer. A step is [`Table::pull`], [`Table::push`] and [`Job::step`]:
//!
//! ```
//! use embersync::{Adam, Job, TableSpec};
//!
//! let job = Job::connect()?;
//! let items = job.table("items", TableSpec::hashed(4).optimizer(Adam::default(), 1e-3))?;
//! let (ids, mut rows) = ([7, 1 << 40], [0.0; 8]);
//! items.pull(&ids, &mut rows)?;
//! items.push(&ids, &rows.map(|weight| weight - 1.0))?;
//! job.step()?;
//! job.finish()?;
//! # Ok::<(), embersync::Error>(())
//! ```
//!
//! [`channel`] passes batches to a trainer, [`cache`] prefetches their rows, [`Group`] provides barriers and
//! collectives, [`network`] runs layers on threads, and [`checkpoint`] saves, loads and serves tables.
//!
//! With no Cargo feature, a job runs on the threads of one process. The features `tcp`, `shm` and `tls` add the module
//! `cluster`, for jobs across processes and hosts. The feature `cuda` adds the module `cuda`, for tables on a GPU.

// The modules in layers, lowest first. A module imports only from lower layers.
mod deadline;
#[allow(unsafe_code)]
mod huge_pages;
mod id_hash;
mod interrupt;
#[cfg_attr(not(any(feature = "tcp", feature = "shm")), allow(dead_code, reason = "only the job's size is read"))]
mod launcher;
mod memory_budget;
mod threads;
mod wait;

pub mod channel;
pub mod checkpoint;
mod config;
mod local_server;
pub mod network;
#[allow(unsafe_code)]
mod thread_pool;
#[cfg(any(feature = "tcp", feature = "shm"))]
mod transport;

#[cfg(any(feature = "tcp", feature = "shm"))]
pub mod cluster;

mod group;

mod route;

mod worker_state;

mod table;

mod job;

pub mod cache;

#[cfg(feature = "cuda")]
pub mod cuda {
    //! Tables in GPU memory. Start with [`Job::set_table_device`](crate::Job::set_table_device).

    pub use embersync_cuda::{
        Device, DeviceBags, DeviceBuffer, DevicePull, DevicePush, DeviceRows, DeviceSlice, Stream,
    };
}

#[cfg(any(feature = "tcp", feature = "shm"))]
pub mod net {
    //! Links between processes, over TCP, TLS and shared memory. This layer is independent of tables.
    //!
    //! A [`Network`] creates [`Listener`]s and [`Connection`]s. The thread that uses a connection reads and writes its
    //! frames, and blocks in a [`Waiter`]. One background thread per network accepts connections, sends heartbeats,
    //! completes pending writes and reconnects.
    //!
    //! ```
    //! use embersync::net::{Link, Network, Options, Secret, Waiter};
    //! use std::time::Duration;
    //!
    //! let network = Network::new(&Secret::generate()?, Options::default())?;
    //! let listener = network.listen("127.0.0.1:0")?;
    //! let mut waiter = Waiter::new()?;
    //! listener.wake_on_accept(waiter.waker());
    //!
    //! let mut client = network.connect(&listener.address().to_string(), Duration::from_secs(10))?;
    //! client.send(b"hello")?;
    //! client.flush()?;
    //!
    //! waiter.wait([], Duration::from_secs(10));
    //! let mut server = listener.accept().expect("the client has connected");
    //! waiter.wait([&server], Duration::from_secs(10));
    //! assert_eq!(server.peek()?, Some(&b"hello"[..]));
    //! # Ok::<(), embersync::Error>(())
    //! ```

    pub use embersync_core::link::Link;

    pub use crate::transport::{
        Connection, Encryption, Listener, Network, Options, Secret, Transport, TransportKind, Waiter, Waker,
        find_local_ip,
    };
}

pub use checkpoint::Checkpoint;
pub use embersync_core::barrier::{Element, Reduce};
pub use embersync_core::optim::{
    Adagrad, Adam, CustomOptimizer, Ftrl, LazyAdam, NesterovSgd, Optimizer, RowwiseAdagrad, Sgd,
};
pub use embersync_core::server::{Limits, Mode};
pub use embersync_core::table::{Content, Init, Keys, Lifecycle, LifecycleCounters, Split, TableSpec};
pub use embersync_core::time::Timeouts;
pub use embersync_core::worker::{Bags, Pooling, Pull};
pub use embersync_core::{Error, ErrorKind, ErrorTag, Level, Result, ensure, error};
pub use group::handle::Group;
pub use group::threads::Groups;
pub use id_hash::{IdHasher, hash_ids};
pub use job::builder::JobBuilder;
pub use job::handle::Job;
pub use table::Table;
