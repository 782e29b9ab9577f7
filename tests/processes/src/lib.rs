//! A small training run whose result depends on every pull, for comparing deployments.

use embersync::{Adam, Init, Job, Result, Table, TableSpec};

const DIM: usize = 8;

/// One worker's part of the training run.
#[derive(Debug)]
pub struct Training<'a> {
    job: &'a Job,
    /// The trained table.
    pub table: Table,
}

impl<'a> Training<'a> {
    /// Declares the table `items` in `job`.
    pub fn new(job: &'a Job) -> Result<Self> {
        let spec = TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 0.1 }).optimizer(Adam::default(), 0.01);
        Ok(Self { job, table: job.table("items", spec)? })
    }

    /// Pulls, pushes and commits the batch of this rank and `step`.
    pub fn step(&self, step: u64) -> Result<()> {
        // Squares modulo 1000 repeat within a batch and across ranks.
        let first_root = 131 * step + 17 * self.job.rank() as u64;
        let ids: Vec<_> = (first_root..first_root + 200).map(|root| (root % 1000).pow(2) % 1000).collect();
        let mut rows = vec![0.0; ids.len() * DIM];
        self.table.pull(&ids, &mut rows)?;
        rows.iter_mut().for_each(|weight| *weight -= 0.5);
        self.table.push(&ids, &rows)?;
        self.job.step()
    }

    /// Runs `steps` steps on `job`, and returns the table's digest.
    pub fn run(job: &Job, steps: u64) -> Result<u64> {
        let training = Training::new(job)?;
        (0..steps).try_for_each(|step| training.step(step))?;
        training.table.digest()
    }

    /// Returns each worker's digest, by rank, from a single-process job in which rank `i` runs `step_counts[i]` steps.
    pub fn compute_expected_digests(step_counts: &[u64]) -> Result<Vec<u64>> {
        Job::builder().workers(step_counts.len()).run(|job| Training::run(job, step_counts[job.rank()]))
    }
}
