//! The builder's methods that start a worker, reader, server or scheduler of a multi-process job.

use std::fmt::Display;

use super::builder::JobBuilder;
use super::handle::Job;
use crate::cluster::joining::PendingNode;
use crate::cluster::{Cluster, Role, Scheduler, Server};
use crate::group::collective_state::GroupBackend;
use crate::group::links::LinkGroups;
use crate::route::remote::RemoteRoute;
use crate::{Error, Result, ensure, error};

impl JobBuilder {
    /// Sets the `cluster` settings with which this process locates its job. The default is [`Cluster::from_env`].
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Joins the job as a worker, or as a reader if that is this process's role, and waits for all members to join.
    /// If no address or launcher is configured, it starts a job in this process, as [`local`](Self::local) does.
    pub fn connect(mut self) -> Result<Job> {
        let cluster = self.merge_cluster_config()?;
        let role = cluster.role;
        ensure!(matches!(role, Role::Worker | Role::Reader), Invalid, "this process is a {role}: call `run_role`");
        if cluster.is_standalone() && role == Role::Worker { self.local() } else { self.join_job(&cluster, role) }
    }

    /// Joins a running job as a reader, which can open tables and pull. It never blocks or fails the job.
    pub fn connect_reader(mut self) -> Result<Job> {
        let cluster = self.merge_cluster_config()?;
        self.join_job(&cluster, Role::Reader)
    }

    /// Binds a server's listener. Without a scheduler, it is the only server of the first worker that connects.
    pub fn server(mut self) -> Result<Server> {
        let pending_node =
            PendingNode::new(&self.merge_cluster_config()?, Role::Server, self.config.interrupt.as_ref())?;
        Ok(Server::new(self.config, pending_node))
    }

    /// Runs this process's configured role: a scheduler, a server, or a worker or reader that calls `work` and then
    /// finishes. If no address or launcher is configured, a worker is equivalent to [`run`](Self::run).
    ///
    /// Returns the result of `work` for each worker or reader in this process; empty for a scheduler or a server.
    pub fn run_role<T: Send, E>(mut self, work: impl Fn(&Job) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
    where
        E: From<Error> + Display + Send,
    {
        let cluster = self.merge_cluster_config()?;
        match cluster.role {
            Role::Scheduler => Scheduler::bind(&cluster)?.wait()?,
            Role::Server => self.cluster(cluster).server()?.run()?,
            Role::Worker if cluster.is_standalone() => return self.run(work),
            role => {
                let job = self.join_job(&cluster, role)?;
                let fail_job = |cause: &E| drop(job.fail(error!(PeerLost, "worker {} failed: {cause}", job.rank())));
                let value = work(&job).inspect_err(fail_job)?;
                job.finish()?;
                return Ok(vec![value]);
            }
        }
        Ok(Vec::new())
    }

    /// Merges `timeouts`, `max_memory` and `shards` between this builder and its cluster, and returns the cluster.
    /// Values set on the builder take precedence.
    fn merge_cluster_config(&mut self) -> Result<Cluster> {
        let mut cluster = self.cluster.take().map_or_else(Cluster::from_env, Ok)?;
        cluster.merge_timeouts(self.config.timeouts);
        (self.config.timeouts, self.config.max_memory) =
            (cluster.timeouts, self.config.max_memory.or(cluster.max_memory));
        cluster.shards = *self.config.shards.get_or_insert(cluster.shards);
        Ok(cluster)
    }

    #[cfg_attr(not(feature = "cuda"), allow(unused_mut))]
    fn join_job(mut self, cluster: &Cluster, role: Role) -> Result<Job> {
        #[cfg(feature = "cuda")]
        drop(std::mem::take(&mut self.config.placement));
        let pending_node = PendingNode::new(cluster, role, self.config.interrupt.as_ref())?;
        let node = pending_node.join(self.config.mode)?;
        let route = RemoteRoute::new(&self.config, &node, node.hosts_shard())
            .map_err(|cause| node.fail(cause.context(node.identity())))?;
        let rank = (role == Role::Worker).then_some(node.rank() as usize);
        let mut config = self.config.build_worker_config(rank, route.shard_count(), node.size().workers as usize);
        config.mode = node.roster.join_response.mode;
        Job::new(&self.config, config, Box::new(route), GroupBackend::Links(LinkGroups::new(&node)))
    }
}
