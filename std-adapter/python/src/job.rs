//! A job, for `embersync/_job.py` to wrap.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use embersync::cache::CacheSettings;
use embersync::{Group, Reduce, TableSpec};
use numpy::prelude::*;
use numpy::{PyArray1, PyArrayDyn, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arrays::{self, Lookup};
use crate::cache::Cache;
use crate::calls::{ForkGuard, create_invalid_error};
use crate::exit::register_exit_handler;
use crate::gradient::{self, TableUpdate};
use crate::handle::{JobHandle, fail_job};
use crate::output_pool::OutputPool;
use crate::settings;
use crate::table::Table;

/// A table, ids, bags or None, and an output or None.
type PullArguments<'py> = (Bound<'py, Table>, Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>);

/// One worker's handle to a job.
#[pyclass(frozen, module = "embersync._native")]
pub(crate) struct Job {
    gather_group: ForkGuard<Mutex<Option<Group>>>,
    pub(crate) job: JobHandle,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    workers: usize,
}

impl Job {
    pub(crate) fn new(job: embersync::Job, is_reader: bool) -> Self {
        let gather_group = ForkGuard::new(Mutex::default());
        Self { gather_group, rank: job.rank(), workers: job.workers(), job: JobHandle::new(job, is_reader) }
    }

    fn wrap_table(&self, table: embersync::Table) -> Table {
        Table { job: self.job.clone(), table, output_pool: OutputPool::default() }
    }
}

#[pymethods]
impl Job {
    #[expect(clippy::too_many_arguments, reason = "they are the arguments of `Job.table`")]
    fn table(
        &self,
        name: &str,
        dim: usize,
        rows: Option<u64>,
        init: &Bound<'_, PyAny>,
        seed: u64,
        optimizer: Option<&Bound<'_, PyAny>>,
        lifecycle: (u32, Option<u64>, Option<u64>),
    ) -> PyResult<Table> {
        let keys = rows.map_or(TableSpec::hashed(dim), |rows| TableSpec::ranged(rows, dim));
        let mut spec = keys.init(settings::extract_init(init)?).seed(seed);
        let (min_count, ttl_steps, max_rows) = lifecycle;
        spec.lifecycle = embersync::Lifecycle { min_count, ttl_steps, max_rows };
        if let Some((optimizer, lr)) = optimizer.map(settings::extract_optimizer).transpose()? {
            spec = spec.optimizer(optimizer, lr);
        }
        Ok(self.wrap_table(self.job.call(init.py(), |job| job.table(name, spec))?))
    }

    fn open_table(&self, py: Python<'_>, name: &str) -> PyResult<Table> {
        Ok(self.wrap_table(self.job.call(py, |job| job.open_table(name))?))
    }

    fn drop_table(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.job.call(py, |job| job.drop_table(name))
    }

    #[pyo3(signature = (parts, missing = "init"))]
    fn pull<'py>(
        &self,
        py: Python<'py>,
        parts: Vec<PullArguments<'py>>,
        missing: &str,
    ) -> PyResult<Vec<Bound<'py, PyArrayDyn<f32>>>> {
        let content = arrays::parse_missing(py, missing)?;
        let lookups = parts.iter().map(|(_, ids, bags, _)| Lookup::new(ids, bags.as_ref()));
        let lookups = lookups.collect::<PyResult<Vec<_>>>()?;
        let outputs = parts.iter().zip(&lookups).map(|((table, .., out), lookup)| {
            let table = table.get();
            arrays::prepare_output(py, &lookup.shape(table.table.dim()), out.as_ref(), &table.output_pool)
        });
        let mut outputs = outputs.collect::<PyResult<Vec<_>>>()?;
        let mut slices = Vec::with_capacity(parts.len());
        for (((table, ..), lookup), out) in parts.iter().zip(&lookups).zip(&mut outputs) {
            slices.push((table.get(), lookup.ids.values()?, lookup.bags()?, out.as_slice_mut()?));
        }
        self.job.call(py, |job| {
            let pulls = slices
                .iter_mut()
                .map(|(table, ids, bags, out)| table.create_pull(ids.bits, *bags, out).content(content));
            let result = job.pull(&mut pulls.collect::<Vec<_>>());
            result.map_err(|cause| slices.iter().fold(cause, |cause, (_, ids, ..)| ids.add_signed_id(cause)))
        })?;
        Ok(outputs.iter().map(|out| (***out).clone()).collect())
    }

    /// Sets the learning rates and stages the gradients of `updates`, then commits the step, which is empty on an error.
    fn push_and_step(&self, py: Python<'_>, updates: Vec<TableUpdate<'_>>) -> PyResult<()> {
        gradient::push_and_step(py, &self.job, &updates)
    }

    fn step(&self, py: Python<'_>) -> PyResult<()> {
        self.job.call(py, embersync::Job::step)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.job.call(py, embersync::Job::finish)
    }

    fn fail(&self, py: Python<'_>, cause: &str) -> PyResult<()> {
        self.job.call(py, |job| {
            fail_job(job, cause);
            Ok(())
        })
    }

    /// As `finish`, but the job fails if another worker commits more steps than this one.
    fn finish_provisionally(&self, py: Python<'_>) -> PyResult<()> {
        self.job.call(py, embersync::Job::finish_provisionally)
    }

    /// Finishes or fails the job by the process's exit status. Returns false where the system cannot report that.
    fn end_with_exit_status(&self) -> bool {
        register_exit_handler(self.job.clone())
    }

    fn cache(
        &self,
        py: Python<'_>,
        tables: Vec<Bound<'_, Table>>,
        rows: usize,
        lookahead: usize,
        host_rows: usize,
    ) -> PyResult<Cache> {
        let tables: Vec<_> = tables.iter().map(|table| &table.get().table).collect();
        let cache = self
            .job
            .call(py, |job| job.cache(&tables, CacheSettings::new(rows).lookahead(lookahead).host_rows(host_rows)))?;
        Ok(Cache { job: self.job.clone(), cache })
    }

    fn table_names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.job.call(py, |job| Ok(job.tables()?.iter().map(|table| table.name().into()).collect()))
    }

    fn save(&self, py: Python<'_>, directory: PathBuf, rank_data: &[u8]) -> PyResult<()> {
        self.job.call(py, |job| job.save(directory, rank_data))
    }

    fn set_max_checkpoints(&self, py: Python<'_>, count: usize) -> PyResult<()> {
        self.job.call(py, |job| job.set_max_checkpoints(count))
    }

    /// Locks `directory`, and returns whether it has a checkpoint.
    fn claim(&self, py: Python<'_>, directory: PathBuf) -> PyResult<bool> {
        self.job.call(py, |job| Ok(job.claim(directory)?.is_some()))
    }

    fn load(&self, py: Python<'_>, directory: PathBuf, strict: bool) -> PyResult<Vec<Vec<u8>>> {
        self.job.call(py, |job| if strict { job.load(directory) } else { job.load_matching(directory) })
    }

    fn load_weights(&self, py: Python<'_>, directory: PathBuf) -> PyResult<()> {
        self.job.call(py, |job| job.load_weights(directory))
    }

    fn snapshot<'py>(&self, py: Python<'py>, table: &Table) -> PyResult<Bound<'py, PyArray1<u8>>> {
        Ok(PyArray1::from_vec(py, self.job.call(py, |job| job.snapshot(&table.table))?))
    }

    fn restore(&self, table: &Table, snapshot: PyReadonlyArray1<'_, u8>, weights_only: bool) -> PyResult<()> {
        let restore = if weights_only { embersync::Job::restore_weights } else { embersync::Job::restore };
        let bytes = snapshot.as_slice()?;
        self.job.call(snapshot.py(), |job| restore(job, &table.table, bytes))
    }

    /// Raises in a forked child.
    fn check_process(&self, py: Python<'_>) -> PyResult<()> {
        self.job.get(py).map(drop)
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.job.call(py, embersync::Job::barrier)
    }

    fn all_reduce(&self, values: &Bound<'_, PyAny>, op: &str) -> PyResult<()> {
        let op = match op {
            "sum" => Reduce::Sum,
            "mean" => Reduce::Mean,
            "max" => Reduce::Max,
            _ => {
                return Err(create_invalid_error(
                    values.py(),
                    format_args!("op must be 'sum', 'mean' or 'max', not '{op}'"),
                ));
            }
        };
        macro_rules! reduce_as {
            ($($element:ty),+) => {$(
                if let Some(array) = arrays::try_cast_contiguous::<$element>(values) {
                    let mut array = array.try_readwrite()?;
                    let slice = array.as_slice_mut()?;
                    return self.job.call(values.py(), |job| job.all_reduce(slice, op));
                }
            )+};
        }
        reduce_as!(f32, f64, i32, i64, u32, u64);
        let dtype = values.getattr("dtype")?;
        Err(PyTypeError::new_err(format!("values must be floats or integers of 32 or 64 bits, not {dtype}")))
    }

    fn broadcast(&self, mut bytes: PyReadwriteArray1<'_, u8>, root: usize) -> PyResult<()> {
        let (py, bytes) = (bytes.py(), bytes.as_slice_mut()?);
        self.job.call(py, |job| job.broadcast(bytes, root))
    }

    fn all_gather<'py>(&self, bytes: PyReadonlyArray1<'py, u8>) -> PyResult<Vec<Bound<'py, PyArray1<u8>>>> {
        let (py, bytes) = (bytes.py(), bytes.as_slice()?);
        let gather_group = self.gather_group.get(py)?;
        let parts: Vec<Vec<u8>> = self.job.call(py, |job| {
            let mut group_slot = gather_group.lock().unwrap_or_else(PoisonError::into_inner);
            let group = group_slot.take().map_or_else(|| job.group("all_gather"), Ok)?;
            let group = group_slot.insert(group);
            group.contribute(bytes)?;
            let parts = group.collect()?.map(<[u8]>::to_vec).collect();
            group.reset().map(|()| parts)
        })?;
        Ok(parts.into_iter().map(|part| PyArray1::from_vec(py, part)).collect())
    }
}
