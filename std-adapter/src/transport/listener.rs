//! Accepts links of every transport at one address.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use embersync_core::time::Now;

use super::Network;
use super::connection::{AnyLink, Connection, RegisteredLink};
use super::dial::resolve_address;
use super::options::Transport;
use super::poller::SocketInterest;
use super::reactor::{Reactor, ReactorTask, TaskWaker};
use super::wake_socket::Waker;
use crate::threads::lock_mutex;
use crate::{Result, error};

/// The range from which a random port is chosen for port 0, if no TCP socket is bound.
const RANDOM_PORTS: std::ops::Range<u16> = 61000..65535;
const MAX_BIND_RETRIES: usize = 64;

/// Accepts links at one address. Once it is dropped, new links are rejected and existing ones stay open.
pub struct Listener {
    address: SocketAddr,
    accept_queue: Arc<Mutex<AcceptQueue>>,
    task_waker: Arc<TaskWaker>,
    network: Network,
}

/// The links that are open and have not been returned by [`Listener::accept`] yet.
#[derive(Default)]
struct AcceptQueue {
    links: VecDeque<RegisteredLink>,
    waker: Option<Waker>,
    is_closed: bool,
}

impl Network {
    /// Listens on `address`, which is `HOST:PORT`. Port 0 selects a free port.
    ///
    /// # Errors
    /// `Invalid` if `address` is malformed, `PeerLost` if its host does not resolve, and `Io` if it cannot be bound.
    pub fn listen(&self, address: &str) -> Result<Listener> {
        let candidates = resolve_address(address)?;
        let mut result = self.bind_with_retries(candidates[0]);
        for candidate in &candidates[1..] {
            if result.as_ref().is_err_and(|cause| cause.kind() != io::ErrorKind::AddrInUse) {
                result = self.bind_with_retries(*candidate);
            }
        }
        let listeners = result.map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => error!(Io, "cannot listen on {address}: the port is in use"),
            _ => error!(Io, "cannot listen on {address}: {cause}"),
        })?;
        let (address, accept_queue) = (listeners.address, Arc::<Mutex<AcceptQueue>>::default());
        let task_waker = self.0.reactor.add_task(|task_waker| ListenerTask {
            listeners,
            accept_queue: accept_queue.clone(),
            reactor: self.0.reactor.clone(),
            link_counter: Arc::new(()),
            task_waker: task_waker.clone(),
            max_links: self.0.options.max_links,
        });
        Ok(Listener { address, accept_queue, task_waker, network: self.clone() })
    }

    /// Binds `address`. A port that is free for TCP may be in use for shared memory, so port 0 is retried.
    fn bind_with_retries(&self, address: SocketAddr) -> io::Result<TransportListeners> {
        let mut result = self.bind_transports(address);
        for _ in 0..MAX_BIND_RETRIES {
            if address.port() == 0 && result.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse) {
                result = self.bind_transports(address);
            }
        }
        result
    }

    fn bind_transports(&self, mut address: SocketAddr) -> io::Result<TransportListeners> {
        let (transport, link_parameters) = (self.0.options.transport, self.0.link_parameters);
        #[cfg(feature = "tcp")]
        let tcp = (transport != Transport::Shm)
            .then(|| {
                embersync_tcp::TcpListener::bind(
                    address,
                    self.0.options.apply_wide_window(link_parameters),
                    self.0.credentials.clone(),
                )
            })
            .transpose()?
            .inspect(|tcp| address = tcp.address());
        if address.port() == 0 {
            let random_value = u16::from_le_bytes(super::secret::generate_random_bytes().map_err(io::Error::other)?);
            address.set_port(RANDOM_PORTS.start + random_value % RANDOM_PORTS.len() as u16);
        }
        Ok(TransportListeners {
            address,
            #[cfg(feature = "tcp")]
            tcp,
            #[cfg(feature = "shm")]
            shm: (transport != Transport::Tcp)
                .then(|| self.derive_shm_endpoint(address))
                .map(|(name, key)| embersync_shm::ShmListener::bind(&name, key, link_parameters))
                .transpose()?,
        })
    }
}

impl Listener {
    /// The bound address, with the selected port. Peers may use any address that routes to it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the next authenticated link, or `None` if there is none. It never blocks.
    pub fn accept(&self) -> Option<Connection> {
        let registered = lock_mutex(&self.accept_queue).links.pop_front()?;
        Some(Connection::new(registered, self.network.clone()))
    }

    /// Wakes `waker` whenever a link is ready for [`accept`](Self::accept). It replaces the previous waker.
    pub fn wake_on_accept(&self, waker: Waker) {
        let mut accept_queue = lock_mutex(&self.accept_queue);
        if !accept_queue.links.is_empty() {
            waker.wake();
        }
        accept_queue.waker = Some(waker);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        *lock_mutex(&self.accept_queue) = AcceptQueue { is_closed: true, ..AcceptQueue::default() };
        self.task_waker.wake_task();
        // After this wait the address can be bound again, unless a TCP link still needs it for reconnects.
        self.network.0.reactor.wait_for_woken_tasks();
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

struct TransportListeners {
    address: SocketAddr,
    #[cfg(feature = "tcp")]
    tcp: Option<embersync_tcp::TcpListener>,
    #[cfg(feature = "shm")]
    shm: Option<embersync_shm::ShmListener>,
}

/// The reactor task that runs a listener's handshakes.
struct ListenerTask {
    listeners: TransportListeners,
    accept_queue: Arc<Mutex<AcceptQueue>>,
    reactor: Arc<Reactor>,
    /// Each open link holds a clone, so the number of links is derived from the reference count.
    link_counter: Arc<()>,
    task_waker: Arc<TaskWaker>,
    max_links: usize,
}

/// Counts one link against `max_links`. Dropping it wakes the listener's task.
struct ConnectionPermit {
    link_counter: Option<Arc<()>>,
    listener_waker: Arc<TaskWaker>,
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.link_counter.take();
        self.listener_waker.wake_task();
    }
}

impl ReactorTask for ListenerTask {
    fn drive(&mut self, now: Now) -> Option<Now> {
        let is_closed = lock_mutex(&self.accept_queue).is_closed;
        let count_free_slots = || (self.max_links + 1).saturating_sub(Arc::strong_count(&self.link_counter));
        let enqueue_link = |link| {
            let permit = ConnectionPermit {
                link_counter: Some(self.link_counter.clone()),
                listener_waker: self.task_waker.clone(),
            };
            let registered = RegisteredLink::new(link, &self.reactor, Some(Arc::new(permit)));
            let mut accept_queue = lock_mutex(&self.accept_queue);
            if !accept_queue.is_closed {
                accept_queue.links.push_back(registered);
                accept_queue.waker.as_ref().inspect(|waker| waker.wake());
            }
        };
        let mut deadline = None;
        let mut add_deadline = |next_deadline: Option<Now>| {
            deadline = Some(deadline.unwrap_or(Now::MAX).min(next_deadline.unwrap_or(Now::MAX)))
        };
        #[cfg(feature = "shm")]
        if let Some(shm) = &mut self.listeners.shm {
            match is_closed {
                true => self.listeners.shm = None,
                false => {
                    add_deadline(shm.poll_links(now, count_free_slots(), &mut |link| enqueue_link(AnyLink::Shm(link))))
                }
            }
        }
        // A closed listener still accepts reconnects of its links.
        #[cfg(feature = "tcp")]
        if let Some(tcp) = self.listeners.tcp.as_mut().filter(|tcp| !is_closed || tcp.has_links()) {
            add_deadline(
                tcp.poll_links(now, (!is_closed).then(count_free_slots), &mut |link| enqueue_link(AnyLink::Tcp(link))),
            );
        }
        deadline
    }

    fn poll_interests(&self, interests: &mut Vec<SocketInterest>) {
        #[cfg(feature = "tcp")]
        self.listeners.tcp.iter().for_each(|tcp| tcp.poll_interests(interests));
        #[cfg(feature = "shm")]
        self.listeners.shm.iter().for_each(|shm| shm.poll_interests(interests));
    }
}
