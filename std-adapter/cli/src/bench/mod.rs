//! `embersync bench`: measures the step time on this machine.

mod device;
mod ids;
mod workload;

use std::ffi::OsString;
use std::io::{self, Write};

use embersync::cuda::Device;
use embersync::{Adagrad, Adam, Ftrl, Job, LazyAdam, Level, Optimizer, Result, RowwiseAdagrad, Sgd, ensure, error};
use serde::Serialize;

use self::workload::{Timing, Workload};
use crate::cluster::{DeployFlags, Deployment, run_as_member};
use crate::model::OptimizerName;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum DeviceName {
    Cpu,
    /// The first visible GPU
    Cuda,
}

#[derive(clap::Args, Serialize)]
pub(crate) struct Bench {
    /// The optimizer of the tables, with its default hyperparameters
    #[arg(long, default_value = "lazy-adam")]
    optimizer: OptimizerName,
    #[command(flatten)]
    #[serde(flatten)]
    workload: Workload,
    /// Shards that run in parallel: threads or, with --transport shm or tcp, server processes
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// The device that holds the tables, ids, rows and gradients
    #[arg(long, default_value = "cpu")]
    device: DeviceName,
    /// Use AVX2 even if the CPU supports AVX-512 (with --transport local)
    #[arg(long)]
    avx2: bool,
    /// Print one JSON object, in which `ms` is the median step time
    #[arg(long)]
    #[serde(skip)]
    json: bool,
    #[command(flatten)]
    #[serde(skip)]
    deploy: DeployFlags,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    bench: &'a Bench,
    #[serde(flatten)]
    timing: &'a Timing,
}

impl Bench {
    /// Runs the benchmark. `arguments` is the command line that `self` was parsed from, which child processes receive.
    pub(crate) fn run(&self, arguments: &[OsString]) -> Result<()> {
        self.workload.validate_options()?;
        let deployment = self.deploy.select_deployment(1, self.threads, arguments)?;
        ensure!(
            !self.avx2 || matches!(deployment, Deployment::Threads(_)),
            Invalid,
            "--avx2 requires --transport local"
        );
        let is_cuda = self.device == DeviceName::Cuda;
        let is_one_shard = self.threads == 1 && matches!(deployment, Deployment::Threads(_));
        ensure!(!is_cuda || is_one_shard, Invalid, "--device cuda requires --transport local and --threads 1");
        let device = is_cuda.then(|| Device::open(0)).transpose()?;
        let run_worker = |job: &Job| -> Result<_> {
            let timing = self.workload.measure_steps(job, self.build_optimizer(), device.as_ref())?;
            Ok((job.rank() == 0).then_some(timing))
        };
        let timings = match deployment {
            Deployment::Launcher(launch) => return launch.run(),
            Deployment::Threads(builder) => {
                builder.threads(self.threads.into()).level(self.select_simd_level()?).run(run_worker)?
            }
            Deployment::Member(cluster) => run_as_member(cluster, run_worker)?,
        };
        let result = timings.iter().flatten().try_for_each(|timing| self.print_timing(timing));
        result.map_err(|cause| error!(Io, "cannot write the report: {cause}"))
    }

    fn build_optimizer(&self) -> Optimizer {
        match self.optimizer {
            OptimizerName::Sgd => Sgd::default().into(),
            OptimizerName::Adagrad => Adagrad::default().into(),
            OptimizerName::RowwiseAdagrad => RowwiseAdagrad::default().into(),
            OptimizerName::Adam => Adam::default().into(),
            OptimizerName::LazyAdam => LazyAdam::default().into(),
            OptimizerName::Ftrl => Ftrl::default().into(),
        }
    }

    fn select_simd_level(&self) -> Result<Level> {
        let detected_level = Level::new();
        #[cfg(target_arch = "x86_64")]
        if let (true, Some(avx2)) = (self.avx2, detected_level.as_avx2()) {
            return Ok(Level::Avx2(avx2));
        }
        ensure!(!self.avx2, Invalid, "--avx2 requires a CPU that supports AVX2");
        Ok(detected_level)
    }

    fn print_timing(&self, timing: &Timing) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        if self.json {
            serde_json::to_writer(&mut stdout, &Report { bench: self, timing })?;
            return writeln!(stdout);
        }
        let Timing { ms, slowest_ms, distinct_ids, ids_per_s, .. } = timing;
        writeln!(
            stdout,
            "{} on {}, about {distinct_ids} of them distinct",
            self.build_optimizer().name(),
            self.workload
        )?;
        let millions = ids_per_s / 1e6;
        writeln!(
            stdout,
            "pull, push and step: median {ms:.4} ms, slowest {slowest_ms:.4} ms, {millions:.1} million ids/s"
        )
    }
}
