//! The embedding cache, for `embersync/_cache.py` to wrap.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use embersync::{Result, cache};
use pyo3::prelude::*;

use crate::arrays::Integers;
use crate::calls::ForkGuard;
use crate::handle::JobHandle;
use crate::table::Table;

/// One worker's handle to its job's cache.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct Cache {
    pub(crate) job: JobHandle,
    pub(crate) cache: cache::Cache,
}

impl Cache {
    fn call<T: Send>(&self, py: Python<'_>, operation: impl FnOnce(&cache::Cache) -> Result<T> + Send) -> PyResult<T> {
        self.job.call(py, |_| operation(&self.cache))
    }
}

#[pymethods]
impl Cache {
    fn announce<'py>(
        &self,
        py: Python<'py>,
        batch: Vec<(Bound<'py, Table>, Bound<'py, PyAny>)>,
    ) -> PyResult<PrefetchGuard> {
        let arrays = batch.iter().map(|(_, ids)| Integers::new(ids, "ids")).collect::<PyResult<Vec<_>>>()?;
        let ids = arrays.iter().map(Integers::values).collect::<PyResult<Vec<_>>>()?;
        let parts: Vec<_> = batch.iter().zip(&ids).map(|((table, _), ids)| (&table.get().table, ids.bits)).collect();
        let add_signed_id = |cause| ids.iter().fold(cause, |cause, ids| ids.add_signed_id(cause));
        let guard = self.call(py, |cache| cache.announce(&parts).map_err(add_signed_id))?;
        Ok(PrefetchGuard(ForkGuard::new(Mutex::new(Some(guard)))))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, cache::Cache::flush)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, cache::Cache::finish)
    }

    /// Returns the counters by name, the hit rate, and the wait time in seconds.
    fn stats(&self, py: Python<'_>) -> PyResult<(HashMap<&'static str, u64>, f64, f64)> {
        let stats = self.call(py, |cache| Ok(cache.stats()))?;
        macro_rules! collect_counters {
            ($($field:ident),+) => { HashMap::from([$((stringify!($field), stats.$field)),+]) };
        }
        let counters =
            collect_counters!(fast_hits, host_hits, misses, evictions, bytes_fetched, bytes_written, pinned_slots);
        Ok((counters, stats.hit_rate(), self.cache.waited().as_secs_f64()))
    }
}

/// Keeps the rows of an announced batch pinned.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct PrefetchGuard(ForkGuard<Mutex<Option<cache::PrefetchGuard>>>);

#[pymethods]
impl PrefetchGuard {
    /// Unpins the batch's rows. Does nothing in a forked child.
    fn release(&self, py: Python<'_>) {
        if let Ok(guard) = self.0.get(py) {
            guard.lock().unwrap_or_else(PoisonError::into_inner).take();
        }
    }
}
