//! A rank's exclusive access to the servers during a save or a load.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use embersync_core::Name;
use embersync_core::checkpoint::Transfer;
use embersync_core::message::ExclusiveOp;
use embersync_core::worker::{TableId, Worker};

use crate::route::driver::Driver;
use crate::{Result, ensure};

/// The minimum time between the requests that restart the waiting ranks' timeouts.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(10);

/// The worker and driver of a rank in an exclusive operation, during which no rank can step.
pub(super) struct ExclusiveAccess<'a> {
    pub(super) worker: &'a mut Worker<'static>,
    pub(super) driver: &'a mut Driver,
    last_keep_alive: Instant,
}

impl<'a> ExclusiveAccess<'a> {
    pub(super) fn new(worker: &'a mut Worker<'static>, driver: &'a mut Driver) -> Self {
        Self { worker, driver, last_keep_alive: Instant::now() }
    }

    /// Runs `task` within `operation`, which every worker must enter. An error is a failure of the job.
    pub(super) fn run_operation<T>(&mut self, operation: ExclusiveOp, task: impl FnOnce(&mut Self) -> T) -> Result<T> {
        self.driver.run(self.worker.enter_exclusive_op(operation))?;
        let output = task(self);
        self.driver.run(self.worker.exit_exclusive_op()).map(|()| output)
    }

    pub(super) fn create_transfer(&mut self, table: TableId) -> Transfer<'_, 'static, Driver> {
        Transfer { worker: self.worker, runner: self.driver, table }
    }

    /// Checks for an interrupt, and sends a request to each server so that the waiting ranks do not time out.
    pub(super) fn keep_alive(&mut self) -> Result<()> {
        self.driver.check_interrupt().map_err(|cause| self.worker.fail(cause, self.driver))?;
        if self.worker.config().workers == 1 || self.last_keep_alive.elapsed() < KEEP_ALIVE_INTERVAL {
            return Ok(());
        }
        self.last_keep_alive = Instant::now();
        self.driver.run(self.worker.get_table_name(0)).map(drop)
    }

    /// Opens every table of the job, including those that only other workers declared.
    pub(super) fn open_all_tables(&mut self) -> Result<BTreeMap<Name, TableId>> {
        let mut tables = BTreeMap::new();
        while let Some(name) = self.driver.run(self.worker.get_table_name(tables.len()))? {
            let table = self.driver.run(self.worker.open(&name))?;
            ensure!(tables.insert(name.clone(), table).is_none(), Corrupt, "a server has two tables named {name}");
        }
        Ok(tables)
    }
}
