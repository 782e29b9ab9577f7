//! Declaring tables, and retracting declarations that another server rejected.

use super::Server;
use super::hosted_shard::{HostedShard, ShardStore};
use super::leases::build_attach_error;
use super::merge::GradientMerge;
use super::peer::Inbox;
use crate::config::Mode;
use crate::log::log;
use crate::memory::Accounting;
use crate::store::{HostStore, RowStore};
use crate::table::{TableContext, TableSpec};
use crate::{Error, Name, Result, ensure, error};

impl<'m> Server<'m> {
    /// Creates or joins the table `name` for `peer`, and returns its index. Without a `spec`, it only joins.
    pub(super) fn declare_table(
        &mut self,
        peer: usize,
        is_worker: bool,
        name: &str,
        spec: Option<&TableSpec>,
    ) -> Result<usize> {
        let add_context = |cause: Error| cause.context(format_args!("table {name}"));
        spec.map_or(Ok(()), TableSpec::check).map_err(add_context)?;
        let existing_index = self.find_table(name);
        let mut table = existing_index.unwrap_or(self.shards.len());
        match (existing_index, spec) {
            (Some(_), None) => {}
            (Some(_), Some(spec)) => {
                let (config, shard) = (&self.config, &mut self.shards[table]);
                if let Some(setting) = shard.table.spec.find_difference(spec) {
                    return Err(error!(
                        Mismatch("the table has other settings"),
                        "table {name} was already declared with another {setting}"
                    ));
                }
                if let (true, None, Some(optimizer)) = (is_worker, shard.table.spec.optimizer, spec.optimizer) {
                    shard.check_not_leased().map_err(|_| build_attach_error(name))?;
                    if matches!(shard.store, ShardStore::Host(_)) {
                        let count_added_bytes =
                            || config.compute_store_bytes(spec) - config.compute_store_bytes(&shard.table.spec);
                        self.memory.check_capacity(count_added_bytes).map_err(add_context)?;
                    }
                    shard.attach_optimizer(optimizer, &self.optimizers, &mut self.memory).map_err(add_context)?;
                }
            }
            (None, Some(spec)) if is_worker => {
                let max_tables = self.config.limits.tables;
                ensure!(
                    table < max_tables,
                    Full("the server has its maximum number of tables"),
                    "table {name} exceeds the server's limit of {max_tables} tables"
                );
                if let Err(cause) = self.add_table(name, spec) {
                    self.shards.truncate(table);
                    return Err(add_context(cause));
                }
                table = self.reuse_table_number();
                log!(info, "table {=str} has rows of {=usize} weights", name, spec.dim);
            }
            (None, _) => return Err(error!(Invalid("the job has no such table"), "the job has no table {name}")),
        }
        let inboxes = &mut self.peers[peer].inboxes;
        (inboxes.len()..=table).try_for_each(|_| inboxes.push(None))?;
        if inboxes[table].is_none() {
            let (max_ids, dim) = (self.config.limits.ids, self.shards[table].table.spec.dim);
            // A full shard must still serve reads, and a reader must not take memory from rows.
            let (accounting, max_staged) =
                if is_worker { (Accounting::Overcommit, max_ids) } else { (Accounting::Uncounted, 0) };
            let inbox = self.memory.with_accounting(accounting, |memory| Inbox::new(max_ids, max_staged, dim, memory));
            inboxes[table] = Some(inbox.map_err(add_context)?);
        }
        self.peers[peer].get_inbox(table)?.has_declared_optimizer |= spec.is_some_and(|spec| spec.optimizer.is_some());
        Ok(table)
    }

    /// The index of the table `name`.
    pub fn find_table(&self, name: &str) -> Option<usize> {
        self.shards.iter().position(|shard| !shard.is_removed && shard.table.name() == name)
    }

    /// Appends a table. After an error the caller must remove its shard.
    fn add_table(&mut self, name: &str, spec: &TableSpec) -> Result<()> {
        let table = self.shards.len();
        ensure!(
            !spec.lifecycle.is_enabled() || !self.is_multi_worker() || self.config.mode == Mode::Synchronous,
            Invalid,
            "min_count, ttl_steps and max_rows need the synchronous mode in a job of several workers"
        );
        self.add_shard_without_optimizer(name, spec)?;
        self.shards[table].track_lifecycle(&mut self.memory)?;
        if let Some(optimizer) = spec.optimizer {
            self.shards[table].attach_optimizer(optimizer, &self.optimizers, &mut self.memory)?;
        }
        if self.is_multi_worker() {
            self.merges.push(GradientMerge::new(&self.config, spec.dim, &mut self.memory)?)?;
        }
        Ok(())
    }

    // Moving a shard uses much of a microcontroller's stack, which this frees before the optimizer is attached.
    #[inline(never)]
    fn add_shard_without_optimizer(&mut self, name: &str, spec: &TableSpec) -> Result<()> {
        let table = TableContext::new(Name::new(name)?, spec, self.config.compute_placement(spec), self.config.level);
        let store = self.create_store(&table, spec)?;
        self.shards.push(HostedShard::new(table, store, &mut self.memory)?)
    }

    #[inline(always)]
    fn create_store(&mut self, table: &TableContext<'_>, spec: &TableSpec) -> Result<ShardStore<'m>> {
        #[cfg(feature = "alloc")]
        if let Some(factory) = &mut self.store_factory
            && let Some(store) = factory(table)?
        {
            return Ok(ShardStore::Boxed(store));
        }
        let (config, max_ids) = (&self.config, self.config.limits.ids);
        self.memory.check_capacity(|| {
            config.compute_store_bytes(spec).saturating_add(Inbox::storage_bytes(max_ids, max_ids, spec.dim))
        })?;
        HostStore::new(table, &mut self.memory).map(ShardStore::Host)
    }

    /// Reverses the declaration of `table` by `peer`; with `keeps_table`, only that of its optimizer. The table or the
    /// optimizer is removed once no peer has it declared, unless it has been used.
    pub(super) fn retract_declaration(&mut self, peer: usize, table: usize, keeps_table: bool) -> Result<()> {
        let is_in_use = |inbox: &Inbox<'_>| inbox.lr.is_some() || inbox.lease.is_some();
        let inbox = self.peers[peer].get_inbox(table)?;
        ensure!(!is_in_use(inbox), Corrupt, "a retracted table is in use");
        inbox.has_declared_optimizer = false;
        if !keeps_table {
            self.peers[peer].inboxes[table] = None;
        }
        let mut inboxes = self.peers.iter().filter(|peer| !peer.is_closed).filter_map(|peer| peer.find_inbox(table));
        let shard = &mut self.shards[table];
        if shard.table.step > 0 || shard.is_removed {
            return Ok(());
        }
        if inboxes.clone().next().is_none() && shard.store.row_count() == 0 {
            return self.remove_table(table);
        }
        let is_optimizer_used = inboxes.any(|inbox| inbox.has_declared_optimizer || is_in_use(inbox));
        if is_optimizer_used { Ok(()) } else { shard.detach_optimizer(&mut self.memory) }
    }
}
