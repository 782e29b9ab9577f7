//! The addresses that a process listens at and advertises.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use embersync_core::scheduler::Address;

use super::settings::Cluster;
use crate::deadline::RetryDeadline;
use crate::interrupt::Interrupt;
use crate::launcher::Topology;
use crate::transport::{Listener, Network, Options, Secret, find_local_ip, resolve_address};
use crate::{Result, Timeouts};

/// A free port on the loopback interface.
pub(super) const LOOPBACK: &str = "127.0.0.1:0";

impl Cluster {
    pub(super) fn create_network(&self, secret: &Secret) -> Result<Network> {
        Network::new(secret, Options { heartbeat: self.timeouts.heartbeat, ..self.links })
    }

    /// Waits until the host name in `address` resolves. Kubernetes, for example, adds a name after its pod has started.
    pub(super) fn wait_for_name(&self, address: &str, interrupt: Option<&Interrupt>) -> Result<()> {
        // The name may instead be misspelled, so the warning is immediate.
        RetryDeadline::new(Timeouts { warn: Duration::ZERO, ..self.timeouts }, interrupt)
            .retry_while_unreachable(format_args!("{address} to resolve"), |_| resolve_address(address).map(drop))
    }

    /// Creates the listener of a member whose scheduler is at `scheduler_address`. Also returns the
    /// address to advertise.
    pub(super) fn bind_member_listener(
        &self,
        network: &Network,
        scheduler_address: &str,
    ) -> Result<(Listener, Address)> {
        let local_ip = find_local_ip(scheduler_address)?;
        // A process that reaches the scheduler over loopback does not know by which address other hosts reach it.
        // It advertises the unspecified address, which each peer replaces in `resolve_member_address`.
        let is_multi_host = self.launch.as_ref().is_some_and(|launch| launch.topology == Topology::MultiHost);
        let default_ip = if is_multi_host && local_ip.is_loopback() { to_unspecified(local_ip) } else { local_ip };
        let listener = network.listen(&add_default_port(self.bind.as_ref().unwrap_or(&default_ip.to_string()), 0))?;
        let bound_address = listener.address();
        let reachable_ip = if bound_address.ip().is_unspecified() { default_ip } else { bound_address.ip() };
        let host = self.advertise.clone().unwrap_or_else(|| reachable_ip.to_string());
        if host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()) && has_host_name(scheduler_address) {
            tracing::warn!(
                "other hosts cannot reach this process at {host}, its source address towards {scheduler_address}: set \
                 EMBERSYNC_BIND to this host's address"
            );
        }
        Ok((listener, Address::new(&add_default_port(&host, bound_address.port()))?))
    }
}

/// Replaces an unspecified IP address in `address` with the host of `scheduler_address`.
pub(super) fn resolve_member_address(address: &Address, scheduler_address: &str) -> Result<Address> {
    match (address.as_str().parse::<SocketAddr>(), scheduler_address.rsplit_once(':')) {
        (Ok(socket), Some((host, _))) if socket.ip().is_unspecified() => {
            Address::new(&format!("{host}:{}", socket.port()))
        }
        _ => Ok(address.clone()),
    }
}

/// Returns a non-zero id that distinguishes jobs. It is not secret.
pub(super) fn generate_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id()).max(1)
}

pub(super) fn resolve_first(address: &str) -> Result<SocketAddr> {
    Ok(resolve_address(address)?[0])
}

/// Whether `address` belongs to this host. The route to such an address starts at that address, or on loopback.
pub(super) fn is_local(address: &str) -> Result<bool> {
    let local_ip = find_local_ip(address)?;
    Ok(local_ip.is_loopback()
        || resolve_address(address)?.iter().any(|candidate| candidate.ip().to_canonical() == local_ip))
}

/// Returns the address that listens on all interfaces at the port of `address`.
pub(super) fn to_all_interfaces(address: &str) -> Result<SocketAddr> {
    Ok(SocketAddr::new(to_unspecified(find_local_ip(address)?), resolve_first(address)?.port()))
}

/// Whether the `HOST:PORT` in `address` has a host name that other hosts may also resolve.
pub(super) fn has_host_name(address: &str) -> bool {
    address.parse::<SocketAddr>().is_err() && !address.starts_with("localhost:")
}

fn to_unspecified(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Returns `address` as `HOST:PORT`, with `port` if it has no port.
pub(super) fn add_default_port(address: &str, port: u16) -> String {
    match address.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) if address.contains(':') && !address.ends_with(']') => address.into(),
        Err(_) => format!("{address}:{port}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_port_is_added_only_if_missing() {
        let actual = ["gpu1", "gpu1:9", "10.0.0.1", "::1", "[::1]", "[::1]:9"].map(|host| add_default_port(host, 5));
        assert_eq!(actual, ["gpu1:5", "gpu1:9", "10.0.0.1:5", "[::1]:5", "[::1]:5", "[::1]:9"]);
    }

    #[test]
    fn explicit_loopback_addresses_have_no_host_name() {
        assert_eq!(["head:7", "localhost:7", "127.0.0.1:7", "[::1]:7"].map(has_host_name), [true, false, false, false]);
    }

    #[test]
    fn an_unspecified_member_address_means_the_scheduler_host() {
        let actual = ["0.0.0.0:5", "[::]:5", "10.0.0.2:5", "gpu2:5"]
            .map(|address| resolve_member_address(&Address::new(address).unwrap(), "head:7").unwrap().to_string());
        assert_eq!(actual, ["head:5", "head:5", "10.0.0.2:5", "gpu2:5"]);
    }
}
