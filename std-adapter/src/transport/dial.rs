//! Opens a link to an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use super::Network;
use super::connection::{AnyLink, Connection, RegisteredLink, dispatch_transport};
use super::options::Transport;
use super::poller::Poller;
use crate::deadline::RetryDeadline;
use crate::{ErrorKind, Result, ensure, error};

/// The connect timeout for each address of a host that has several.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(10);
/// An overloaded listener disconnects clients that are slow to authenticate, so a disconnect is retried.
const ATTEMPTS_PER_ADDRESS: usize = 4;

enum AnyConnecting {
    #[cfg(feature = "tcp")]
    Tcp(embersync_tcp::Connecting),
    #[cfg(feature = "shm")]
    Shm(embersync_shm::Connecting),
}

impl Network {
    /// Opens a link to the listener at `address`, which is `HOST:PORT`. While the connection is refused or the host
    /// does not resolve, it retries for up to `timeout`.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, `Invalid` if `address` is malformed, `Denied` if the secrets differ, `Full` if the
    /// listener is at its `max_links`, and `Incompatible` if the peer's protocol version or TLS support differs.
    pub fn connect(&self, address: &str, timeout: Duration) -> Result<Connection> {
        RetryDeadline::with_timeout(timeout)
            .retry_while_unreachable(address, |timeout| self.try_connect(address, timeout))
    }

    /// Opens a link to `address` within `timeout`, without waiting for its listener to start.
    ///
    /// # Errors
    /// `PeerLost` if the connection is refused or the host does not resolve, and those of [`connect`](Self::connect).
    pub fn try_connect(&self, address: &str, timeout: Duration) -> Result<Connection> {
        self.try_connect_with_window(address, timeout, false)
    }

    /// [`try_connect`](Self::try_connect), which over TCP requests `wide_window` if `use_wide_window`.
    pub(crate) fn try_connect_with_window(
        &self,
        address: &str,
        timeout: Duration,
        use_wide_window: bool,
    ) -> Result<Connection> {
        let (start, candidates) = (Instant::now(), resolve_address(address)?);
        let mut result = Err(error!(PeerLost, "connection refused"));
        for (index, candidate) in candidates.iter().enumerate() {
            if result
                .as_ref()
                .is_err_and(|cause| matches!(cause.kind(), ErrorKind::PeerLost | ErrorKind::TimedOut | ErrorKind::Io))
            {
                let timeout_share = timeout.saturating_sub(start.elapsed()) / (candidates.len() - index) as u32;
                let address_timeout =
                    if candidates.len() > 1 { timeout_share.min(ADDRESS_TIMEOUT) } else { timeout_share };
                result = self.connect_to_socket_address(*candidate, use_wide_window, address_timeout);
            }
        }
        let link = result.map_err(|cause| cause.context(format_args!("cannot connect to {address}")))?;
        Ok(Connection::new(RegisteredLink::new(link, &self.0.reactor, None), self.clone()))
    }

    fn connect_to_socket_address(
        &self,
        address: SocketAddr,
        use_wide_window: bool,
        timeout: Duration,
    ) -> Result<AnyLink> {
        let start = Instant::now();
        let attempt_connect =
            || finish_connect(self.start_connect(address, use_wide_window)?, timeout.saturating_sub(start.elapsed()));
        let mut result = attempt_connect();
        for _ in 1..ATTEMPTS_PER_ADDRESS {
            if result.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::PeerLost) && start.elapsed() < timeout {
                result = attempt_connect();
            }
        }
        result
    }

    #[cfg_attr(not(feature = "tcp"), allow(unused_variables))]
    fn start_connect(&self, address: SocketAddr, use_wide_window: bool) -> Result<AnyConnecting> {
        let (transport, link_parameters) = (self.0.options.transport, self.0.link_parameters);
        #[cfg(feature = "shm")]
        if transport != Transport::Tcp {
            for bind_address in list_local_bind_addresses(address) {
                let (name, key) = self.derive_shm_endpoint(bind_address);
                if let Ok(connecting) = embersync_shm::Connecting::new(&name, key, link_parameters) {
                    return Ok(AnyConnecting::Shm(connecting));
                }
            }
        }
        #[cfg(feature = "tcp")]
        if transport != Transport::Shm {
            let link_parameters =
                if use_wide_window { self.0.options.apply_wide_window(link_parameters) } else { link_parameters };
            return embersync_tcp::Connecting::new(address, link_parameters, self.0.credentials.clone())
                .map(AnyConnecting::Tcp);
        }
        Err(error!(PeerLost, "no process of this user on this host has a shared-memory listener for {address}"))
    }
}

fn finish_connect(mut connecting: AnyConnecting, timeout: Duration) -> Result<AnyLink> {
    let (start, mut poller) = (Instant::now(), Poller::default());
    loop {
        let link = match &mut connecting {
            #[cfg(feature = "tcp")]
            AnyConnecting::Tcp(connecting) => connecting.poll_link()?.map(AnyLink::Tcp),
            #[cfg(feature = "shm")]
            AnyConnecting::Shm(connecting) => connecting.poll_link()?.map(AnyLink::Shm),
        };
        if let Some(link) = link {
            return Ok(link);
        }
        let remaining = timeout
            .checked_sub(start.elapsed())
            .ok_or_else(|| error!(TimedOut, "the handshake timed out after {timeout:.1?}"))?;
        poller.poll_sockets(
            dispatch_transport!(AnyConnecting, &connecting, connecting => connecting.poll_interest()).iter(),
            remaining,
        );
    }
}

/// Lists the bind addresses with which a listener on this host would accept a TCP connection to `address`.
#[cfg(feature = "shm")]
fn list_local_bind_addresses(address: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let ip = address.ip().to_canonical();
    // The source address of a route to one of this host's addresses is that same address.
    let is_local =
        ip.is_loopback() || ip.is_unspecified() || find_source_ip(address).is_ok_and(|source_ip| source_ip == ip);
    let bind_addresses =
        [Some(ip), ip.is_ipv4().then_some(Ipv4Addr::UNSPECIFIED.into()), Some(Ipv6Addr::UNSPECIFIED.into())];
    bind_addresses.into_iter().flatten().filter(move |_| is_local).map(move |ip| SocketAddr::new(ip, address.port()))
}

/// Returns the source IP address of this host's route to `address`, without sending a packet. Other hosts of the job
/// can most likely reach it, so it is the default to listen on and to advertise.
///
/// # Errors
/// `Invalid` if `address` is malformed, `PeerLost` if its host does not resolve, and `Io` if there is no route.
pub fn find_local_ip(address: &str) -> Result<IpAddr> {
    let routes = resolve_address(address)?.into_iter().map(find_source_ip);
    let route = routes.reduce(|best, next| best.or(next)).unwrap_or_else(|| Err(std::io::ErrorKind::NotFound.into()));
    route.map_err(|cause| error!(Io, "this host has no route to {address}: {cause}"))
}

fn find_source_ip(mut address: SocketAddr) -> std::io::Result<IpAddr> {
    let unspecified_ip: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((unspecified_ip, 0))?;
    // Not every system finds a route to port 0.
    address.set_port(address.port().max(1));
    socket.connect(address)?;
    Ok(socket.local_addr()?.ip().to_canonical())
}

/// Resolves `address` to at least one socket address. An unknown host is the retryable `PeerLost`, because a cluster's
/// DNS may add it later.
pub(crate) fn resolve_address(address: &str) -> Result<Vec<SocketAddr>> {
    let candidates = address.to_socket_addrs().map_err(|cause| match cause.kind() {
        std::io::ErrorKind::InvalidInput => {
            error!(Invalid, "invalid address `{address}`: expected HOST:PORT or [IPV6]:PORT")
        }
        _ => error!(PeerLost, "cannot resolve the host of {address}: {cause}"),
    })?;
    let candidates: Vec<_> = candidates.collect();
    ensure!(!candidates.is_empty(), PeerLost, "cannot resolve the host of {address}");
    Ok(candidates)
}
