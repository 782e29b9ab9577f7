//! Random operations on a table with a lifecycle, and their results according to a dictionary.

use std::collections::BTreeMap;

use embersync::{Job, Lifecycle, LifecycleCounters, Result, Table, TableSpec};
use embersync_core::table::AgeKey;
use embersync_tests::random::Random;

use crate::{pull_rows_with_state, to_bits};

/// One worker's part of a step.
#[derive(Clone, Debug)]
pub(super) struct WorkerStep {
    pub(super) ids: Vec<u64>,
    /// Whether it pulls `ids` first. If not, they are those of its last pull, whose slots may be stale.
    pub(super) is_pulled: bool,
    pub(super) gradients: Option<Vec<f32>>,
}

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Step(Vec<WorkerStep>),
    Assign(Vec<u64>, Vec<f32>),
    Remove(Vec<u64>),
    Check(Observation),
}

/// The observable state of a table.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Observation {
    pub(super) present_ids: Vec<u64>,
    pub(super) counters: LifecycleCounters,
    /// The weights and state of every id.
    pub(super) row_bits: Vec<u32>,
}

/// The lifecycle rules over two dictionaries. A table without a lifecycle holds the values of the admitted rows.
pub(super) struct Model {
    lifecycle: Lifecycle,
    id_count: u64,
    step: u64,
    /// The last-update step of each row.
    rows: BTreeMap<u64, u64>,
    /// The last-update step and count of each id that is not admitted.
    counts: BTreeMap<u64, (u64, u32)>,
    counters: LifecycleCounters,
    job: Job,
    values: Table,
    random: Random,
    last_pulled_ids: Vec<Vec<u64>>,
}

impl Model {
    /// A model of the table `items` with `spec`, to which `workers` workers push ids below `id_count`.
    pub(super) fn new(spec: TableSpec, workers: usize, id_count: u64, seed: u64) -> Result<Self> {
        let job = Job::local()?;
        Ok(Self {
            lifecycle: spec.lifecycle,
            id_count,
            step: 0,
            rows: BTreeMap::new(),
            counts: BTreeMap::new(),
            counters: LifecycleCounters::default(),
            values: job.table("items", TableSpec { lifecycle: Lifecycle::NONE, ..spec })?,
            job,
            random: Random(seed),
            last_pulled_ids: vec![Vec::new(); workers],
        })
    }

    /// Samples and applies `operation_count` operations, of which the last is a check.
    pub(super) fn sample_operations(&mut self, operation_count: usize) -> Result<Vec<Operation>> {
        let sample_operation = |index| match self.random.next_below(20) {
            _ if index + 1 == operation_count => self.observe_table().map(Operation::Check),
            0..3 => self.observe_table().map(Operation::Check),
            3 => {
                let ids = self.sample_ids();
                self.assign_rows(ids)
            }
            4 => {
                let ids = self.sample_ids();
                self.remove_ids(&ids).map(|()| Operation::Remove(ids))
            }
            _ => self.sample_step(),
        };
        (0..operation_count).map(sample_operation).collect()
    }

    fn sample_ids(&mut self) -> Vec<u64> {
        let id_count = self.random.next_below(self.id_count / 6) as usize;
        self.random.sample_skewed_ids(id_count, self.id_count)
    }

    /// Multiples of 1/64, whose sums are exact in any order.
    fn sample_rows(&mut self, row_count: usize) -> Vec<f32> {
        (0..row_count * self.values.dim()).map(|_| (self.random.next_below(129) as f32 - 64.0) / 64.0).collect()
    }

    /// Assigns random weights to `ids`.
    pub(super) fn assign_rows(&mut self, ids: Vec<u64>) -> Result<Operation> {
        let rows = self.sample_rows(ids.len());
        for &id in &ids {
            self.counts.remove(&id);
            self.rows.insert(id, self.step);
        }
        self.values.assign(&ids, &rows).map(|()| Operation::Assign(ids, rows))
    }

    fn remove_ids(&mut self, ids: &[u64]) -> Result<()> {
        for id in ids {
            self.counts.remove(id);
            self.rows.remove(id);
        }
        self.values.remove(ids)
    }

    fn sample_step(&mut self) -> Result<Operation> {
        let ranks = 0..self.last_pulled_ids.len();
        let sample_worker = |rank: usize| {
            let (is_pulled, is_pushed) = (self.random.next_below(4) > 0, self.random.next_below(4) > 0);
            if is_pulled {
                self.last_pulled_ids[rank] = self.sample_ids();
            }
            let ids = self.last_pulled_ids[rank].clone();
            WorkerStep { is_pulled, gradients: is_pushed.then(|| self.sample_rows(ids.len())), ids }
        };
        let workers: Vec<_> = ranks.map(sample_worker).collect();
        let (dim, mut sums) = (self.values.dim(), BTreeMap::new());
        for WorkerStep { ids, gradients, .. } in &workers {
            for (&id, gradient) in ids.iter().zip(gradients.as_deref().unwrap_or_default().chunks(dim)) {
                let sum = sums.entry(id).or_insert_with(|| vec![0.0; dim]);
                sum.iter_mut().zip(gradient).for_each(|(sum, value)| *sum += value);
            }
        }
        if workers.iter().any(|worker| worker.gradients.is_some()) {
            self.apply_step(&sums)?;
        }
        Ok(Operation::Step(workers))
    }

    fn apply_step(&mut self, gradient_sums: &BTreeMap<u64, Vec<f32>>) -> Result<()> {
        let select_victims = |mut keys: Vec<(AgeKey, u64)>| {
            keys.sort();
            keys.truncate(keys.len().saturating_sub(self.lifecycle.max_rows.unwrap_or(u64::MAX) as usize));
            Vec::from_iter(keys.into_iter().map(|(_, id)| id).filter(|id| !gradient_sums.contains_key(id)))
        };
        let evicted_rows = select_victims(self.rows.iter().map(|(&id, &step)| (AgeKey::new(id, step), id)).collect());
        let evicted_counts =
            select_victims(self.counts.iter().map(|(&id, &(step, _))| (AgeKey::new(id, step), id)).collect());
        self.step += 1;
        self.values.push(&[], &[])?;
        for (&id, sum) in gradient_sums {
            if !self.rows.contains_key(&id) {
                let count = self.counts.remove(&id).map_or(1, |(_, count)| count + 1);
                if count < self.lifecycle.min_count {
                    self.counts.insert(id, (self.step, count));
                    continue;
                }
                self.counters.admitted += 1;
            }
            self.rows.insert(id, self.step);
            self.values.push(&[id], &Vec::from_iter(sum.iter().map(|sum| sum / self.last_pulled_ids.len() as f32)))?;
        }
        self.job.step()?;

        let (step, ttl_steps) = (self.step, self.lifecycle.ttl_steps.unwrap_or(u64::MAX));
        self.counts.retain(|_, (last_step, _)| step - *last_step < ttl_steps);
        let expired_rows =
            Vec::from_iter(self.rows.iter().filter(|(_, last)| step - **last >= ttl_steps).map(|(id, _)| *id));
        self.remove_ids(&expired_rows)?;
        self.counters.expired += expired_rows.len() as u64;
        self.counters.evicted += evicted_rows.iter().filter(|id| self.rows.contains_key(id)).count() as u64;
        self.remove_ids(&[evicted_rows, evicted_counts].concat())
    }

    fn observe_table(&self) -> Result<Observation> {
        let mut rows = pull_rows_with_state(&self.values, &Vec::from_iter(0..self.id_count));
        let (dim, width) = (self.values.dim(), rows.len() / self.id_count as usize);
        for (id, row) in (0..).zip(rows.chunks_mut(width)) {
            if self.lifecycle.min_count > 1 && !self.rows.contains_key(&id) {
                row[..dim].fill(0.0);
            }
        }
        Ok(Observation {
            present_ids: self.rows.keys().copied().collect(),
            counters: self.counters,
            row_bits: to_bits(&rows),
        })
    }
}
