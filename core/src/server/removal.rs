//! Removing rows and tables.

use super::Server;
use super::peer::{Peer, Phase};
use crate::{Result, ensure, error};

impl Server<'_> {
    /// Makes every peer resolve its remembered and staged ids of `table` again, because rows were removed.
    pub(super) fn invalidate_slots(&mut self, table: usize) {
        for inbox in self.peers.iter_mut().filter_map(|peer| peer.inboxes.get_mut(table)?.as_mut()) {
            inbox.pulled.invalidate_slots();
            inbox.staged.invalidate_slots();
        }
    }

    /// Ends the declaration of the table `name` by the worker `rank`, which has exclusive access. The last worker to do
    /// so removes the table, so no worker is left with the number of a removed table.
    pub(super) fn drop_table(&mut self, rank: usize, name: &str) -> Result<()> {
        let Some(table) = self.find_table(name) else { return Ok(()) };
        self.shards[table].check_not_leased()?;
        let worker = &mut self.peers[rank];
        ensure!(worker.pushed_tables.is_empty(), Corrupt, "a table was dropped during a step");
        worker.inboxes.get_mut(table).into_iter().for_each(|inbox| *inbox = None);
        let has_table = |worker: &Peer<'_>| worker.phase != Phase::Finished && worker.find_inbox(table).is_some();
        match self.workers().iter().position(has_table) {
            None => self.remove_table(table),
            Some(other_rank) if other_rank > rank => Ok(()),
            Some(other_rank) => Err(error!(
                Mismatch("workers dropped different tables"),
                "worker {rank} dropped table {name} where worker {other_rank} dropped another table"
            )),
        }
    }

    /// Removes `table` and frees its memory. Its number stays reserved while a reader has it open, so that the reader's
    /// requests are rejected and never reach another table.
    pub(super) fn remove_table(&mut self, table: usize) -> Result<()> {
        let worker_count = self.config.workers;
        for (index, peer) in self.peers.iter_mut().enumerate() {
            if let (true, Some(inbox)) = (index < worker_count || peer.is_closed, peer.inboxes.get_mut(table)) {
                *inbox = None;
            }
        }
        #[cfg(feature = "alloc")]
        if self.memory.heap().is_some() {
            self.replace_with_placeholder(table)?;
        }
        self.shards[table].is_removed = true;
        let table_count = (0..self.shards.len()).rposition(|table| !self.is_number_free(table));
        self.shards.truncate(table_count.map_or(0, |last| last + 1));
        self.merges.truncate(self.shards.len());
        Ok(())
    }

    fn is_number_free(&self, table: usize) -> bool {
        self.shards[table].is_removed && self.peers.iter().all(|peer| peer.find_inbox(table).is_none())
    }

    /// Frees the buffers of `table`. Later tables keep their numbers, so an empty table replaces it.
    #[cfg(feature = "alloc")]
    fn replace_with_placeholder(&mut self, table: usize) -> Result<()> {
        use super::hosted_shard::{HostedShard, ShardStore};
        use super::merge::GradientMerge;
        use crate::memory::Accounting;
        use crate::store::HostStore;
        use crate::table::{TableContext, TableSpec};

        let (name, spec) = (self.shards[table].table.name.clone(), TableSpec::ranged(1, 1));
        let context = TableContext::new(name, &spec, self.config.compute_placement(&spec), self.config.level);
        self.shards[table] = self.memory.with_accounting(Accounting::Uncounted, |memory| {
            let store = ShardStore::Host(HostStore::new(&context, memory)?);
            HostedShard::new(context, store, memory)
        })?;
        if let Some(merge) = self.merges.get_mut(table) {
            *merge = GradientMerge::new(&self.config, spec.dim, &mut self.memory)?;
        }
        Ok(())
    }

    /// Moves the new table, which is the last, to the number of a removed one if there is any. Returns its number.
    pub(super) fn reuse_table_number(&mut self) -> usize {
        let last = self.shards.len() - 1;
        // Caller-provided memory is never reclaimed, so it runs out before the numbers do.
        let free_number = (0..last).find(|&table| cfg!(feature = "alloc") && self.is_number_free(table));
        let Some(table) = free_number else { return last };
        self.shards.swap(table, last);
        self.shards.truncate(last);
        if self.is_multi_worker() {
            self.merges.swap(table, last);
            self.merges.truncate(last);
        }
        table
    }

    /// Fails with `Closed` if `table` was dropped. Only a reader can still refer to such a table.
    pub(super) fn check_not_dropped(&self, table: usize) -> Result<()> {
        let shard = &self.shards[table];
        ensure!(!shard.is_removed, Closed("the table was dropped"), "table {} was dropped", shard.table.name);
        Ok(())
    }
}
