//! The listener at a job's well-known address, and how its clients obtain the job's secret.

use std::time::Duration;

use embersync_core::scheduler::Address;

use super::addresses::{add_default_port, generate_id, has_host_name, resolve_first};
use super::rendezvous::{RendezvousDirectory, RendezvousFile, RendezvousRecord};
use super::settings::Cluster;
use crate::deadline::RetryDeadline;
use crate::interrupt::Interrupt;
use crate::transport::{Listener, Network, Secret, resolve_address};
use crate::{ErrorKind, Result, Timeouts, ensure, error};

const SECRET_HINT: &str = "set the same EMBERSYNC_SECRET in every process (generate one with `openssl rand -hex 32`)";

/// A listener that clients find by its address alone: that of a scheduler, or of a standalone server.
pub(super) struct BootstrapListener {
    pub(super) network: Network,
    pub(super) listener: Listener,
    pub(super) secret: Secret,
    /// The advertised address.
    pub(super) address: Address,
    pub(super) rendezvous_file: Option<RendezvousFile>,
}

impl Cluster {
    /// Listens at `bind_address`, and publishes the bound address under `rendezvous_key`, if given.
    ///
    /// Without a secret, `bind_address` must be on loopback. A secret is then generated and published too.
    pub(super) fn bind_bootstrap(&self, bind_address: &str, rendezvous_key: Option<u64>) -> Result<BootstrapListener> {
        let bind_address = add_default_port(bind_address, 0);
        let secret = match &self.secret {
            Some(secret) => secret.clone(),
            None => {
                let is_loopback = resolve_first(&bind_address)?.ip().is_loopback();
                ensure!(is_loopback, Invalid, "other hosts can reach {bind_address}: {SECRET_HINT}");
                Secret::generate()?
            }
        };
        let network = self.create_network(&secret)?;
        let listener = network.listen(&bind_address)?;
        let bound_address = listener.address();
        if bound_address.ip().is_loopback() && has_host_name(&bind_address) {
            tracing::warn!(
                "other hosts cannot reach {bind_address}, which resolves to {bound_address}: bind 0.0.0.0 or this \
                 host's address"
            );
        }
        let rendezvous_file = rendezvous_key.or(self.secret.is_none().then(generate_id)).map(|key| {
            let generated_secret = self.secret.is_none().then(|| secret.expose().into());
            let record = RendezvousRecord { address: bound_address.to_string(), secret: generated_secret };
            RendezvousDirectory::open()?.publish_record(key, &record)
        });
        let address = match &self.advertise {
            Some(host) => Address::new(&add_default_port(host, bound_address.port()))?,
            None => Address::new(&bound_address.to_string())?,
        };
        Ok(BootstrapListener { network, listener, secret, address, rendezvous_file: rendezvous_file.transpose()? })
    }

    /// Returns the secret of the job at `address`: the configured one, or else the one in its rendezvous file.
    pub(super) fn find_secret(&self, address: &str) -> Result<Secret> {
        // The job may be starting, but a missing EMBERSYNC_SECRET is more likely, so the timeout is short.
        self.wait_for_secret(address, self.timeouts.heartbeat, None)
    }

    /// Like [`find_secret`](Self::find_secret), but waits up to `timeout` for the rendezvous file.
    pub(super) fn wait_for_secret(
        &self,
        address: &str,
        timeout: Duration,
        interrupt: Option<&Interrupt>,
    ) -> Result<Secret> {
        if let Some(secret) = &self.secret {
            return Ok(secret.clone());
        }
        let candidates = resolve_address(address)?;
        ensure!(candidates[0].ip().is_loopback(), Invalid, "the job at {address} needs its secret: {SECRET_HINT}");
        let has_address = |record: &RendezvousRecord| record.address.parse().is_ok_and(|ip| candidates.contains(&ip));
        let directory = RendezvousDirectory::open()?;
        let record = RetryDeadline::new(Timeouts { fail: timeout, ..self.timeouts }, interrupt)
            .retry_until_some(format_args!("the secret of {address}"), || {
                Ok(directory.list_records()?.into_iter().find(has_address))
            })
            .map_err(|cause| match cause.kind() {
                ErrorKind::TimedOut => {
                    error!(
                        Denied,
                        "no job of this user shares a secret for {address}: start it first, or {SECRET_HINT}"
                    )
                }
                _ => cause,
            })?;
        let secret = self.select_secret(&record)?;
        secret.ok_or_else(|| error!(Denied, "the job at {address} was given a secret: set EMBERSYNC_SECRET to it"))
    }

    /// Returns the generated secret in `record`, or else the configured secret, if there is one.
    pub(super) fn select_secret(&self, record: &RendezvousRecord) -> Result<Option<Secret>> {
        Ok(record.secret.as_deref().map(Secret::new).transpose()?.or_else(|| self.secret.clone()))
    }
}
