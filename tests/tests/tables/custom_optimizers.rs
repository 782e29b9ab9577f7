//! Servers, caches and checkpoints must agree on the name and parameters of a custom optimizer.

use std::fmt::{self, Write};
use std::sync::Arc;

use embersync::{CustomOptimizer, ErrorKind, Job, Limits, Optimizer, Result, TableSpec};
use embersync_core::cache::{Cache, CacheConfig};
use embersync_core::link::MemoryLink;
use embersync_core::memory::{Heap, Memory};
use embersync_core::optim::OptimizerSignature;
use embersync_core::server::{Server, ServerConfig};
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, Direct, Worker, WorkerConfig};

use crate::assert_error;

const CODE: u32 = 7;
const SPEC: TableSpec = TableSpec::hashed(1).with_optimizer(Optimizer::Custom(CODE), 0.5);

struct RmsProp {
    decay: f32,
}

impl CustomOptimizer for RmsProp {
    fn code(&self) -> u32 {
        CODE
    }

    fn write_parameters(&self, output: &mut dyn Write) -> fmt::Result {
        write!(output, "decay={}", self.decay)
    }

    fn state_len(&self, dim: usize) -> usize {
        dim
    }

    fn update(&self, _step: u64, lr: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        for ((weight, mean_square), gradient) in weights.iter_mut().zip(state).zip(gradient) {
            *mean_square = self.decay * *mean_square + (1.0 - self.decay) * gradient * gradient;
            *weight -= lr * gradient / mean_square.sqrt();
        }
    }
}

/// Has the code and state length of [`RmsProp`], and uses the default name and parameters.
struct Lion<T = ()>(T);

impl<T: Sync> CustomOptimizer for Lion<T> {
    fn code(&self) -> u32 {
        CODE
    }

    fn state_len(&self, dim: usize) -> usize {
        dim
    }

    fn update(&self, _step: u64, lr: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        state[0] += gradient[0];
        weights[0] -= lr * state[0].signum();
    }
}

fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(1 << 24))
}

fn create_server(server: usize, servers: usize, decay: f32) -> Result<Server<'static>> {
    let config = ServerConfig { server, servers, ..ServerConfig::new(Limits::DEFAULT) };
    let mut server = Server::new(config, create_memory())?;
    server.add_custom_optimizers(&[Arc::new(RmsProp { decay })])?;
    Ok(server)
}

#[test]
fn servers_with_different_parameters_reject_the_table() -> Result<()> {
    let declare_table = |decays: [f32; 2]| {
        let mut servers = [create_server(0, 2, decays[0])?, create_server(1, 2, decays[1])?];
        let ports = &mut servers.each_mut().map(|server| Direct { server, peer: 0 });
        let mut worker =
            Worker::new(WorkerConfig { servers: 2, ..WorkerConfig::new(Limits::DEFAULT) }, create_memory())?;
        worker.declare("items", &SPEC)?.wait(ports, |_| unreachable!())
    };
    declare_table([0.9, 0.9])?;
    for expected in ["server 0 has custom optimizer RmsProp(decay=0.9)", "server 1 has RmsProp(decay=0.99)"] {
        assert_error(declare_table([0.9, 0.99]), ErrorKind::Mismatch, expected);
    }
    Ok(())
}

#[test]
fn the_signature_crosses_a_link() -> Result<()> {
    let (client_link, mut server_link) = MemoryLink::pair(256, 8);
    let (ports, mut server) = (&mut [LinkPort(client_link)], create_server(0, 1, 0.9)?);
    let mut worker = Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory())?;
    let table = worker.declare("items", &SPEC)?.wait(ports, |_| serve(&mut server, 0, &mut server_link).map(drop))?;
    let signature = worker.optimizer_signature(table)?.unwrap();
    assert_eq!(signature, OptimizerSignature::new(&RmsProp { decay: 0.9 })?);
    assert_eq!(signature.text(), "RmsProp(decay=0.9)");
    Ok(())
}

#[test]
fn a_cache_with_different_parameters_rejects_the_table() -> Result<()> {
    let server = &mut create_server(0, 1, 0.9)?;
    let mut config = CacheConfig::new(Limits { ids: 8, tables: 1, ..Limits::DEFAULT }, 8);
    config.server.custom_optimizers = &[&RmsProp { decay: 0.5 }];
    let cache = &mut Cache::new(config, create_memory(), [Direct { server, peer: 0 }])?;
    let mut worker = Worker::new(WorkerConfig::new(config.server.limits), create_memory())?;
    let result = worker.declare("items", &SPEC)?.wait(cache, |cache| cache.poll().map(drop));
    assert_error(result, ErrorKind::Mismatch, "the cache has RmsProp(decay=0.5)");
    Ok(())
}

#[test]
fn a_checkpoint_resumes_only_under_the_same_optimizer() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let job = Job::builder().custom_optimizer(RmsProp { decay: 0.9 }).local()?;
    let table = job.table("items", SPEC)?;
    table.push(&[1], &[2.0])?;
    job.step()?;
    job.save(&directory, &[])?;
    let snapshot = job.snapshot(&table)?;

    let other_rule = Job::builder().custom_optimizers(&[&Lion(())]).local()?;
    let other_decay = Job::builder().custom_optimizer(RmsProp { decay: 0.5 }).local()?;
    for (job, expected) in [(other_rule, "the job has Lion()"), (other_decay, "the job has RmsProp(decay=0.5)")] {
        let target = job.table("items", SPEC)?;
        target.assign(&[5], &[1.0])?;
        let digest = target.digest()?;
        assert_error(job.load(&directory), ErrorKind::Mismatch, "checkpoint has custom optimizer RmsProp(decay=0.9)");
        assert_error(job.restore(&target, &snapshot), ErrorKind::Mismatch, expected);
        assert_eq!(target.digest()?, digest);
        job.load_weights(&directory)?;
        assert_eq!(target.digest()?, table.digest()?);
    }
    let resumed = Job::builder().custom_optimizer(RmsProp { decay: 0.9 }).local()?;
    resumed.load(&directory)?;
    resumed.restore(&resumed.open_table("items")?, &snapshot)?;
    assert_eq!(resumed.open_table("items")?.digest()?, table.digest()?);
    Ok(())
}

#[test]
fn duplicate_codes_are_rejected() {
    let borrowed = Job::builder().custom_optimizers(&[&RmsProp { decay: 0.9 }, &Lion(())]);
    let mixed = Job::builder().custom_optimizers(&[&RmsProp { decay: 0.9 }]).custom_optimizer(Lion(()));
    for builder in [borrowed, mixed] {
        assert_error(builder.local(), ErrorKind::Invalid, "RmsProp and Lion both have code 7");
    }
}

#[test]
fn an_owned_optimizer_runs_in_a_cache_and_is_dropped_with_the_job() -> Result<()> {
    let reference_counter = Arc::new(());
    {
        let job = Job::builder().custom_optimizer(Lion(Arc::clone(&reference_counter))).local()?;
        let table = job.table("items", SPEC)?;
        let _cache = job.cache(&[&table], embersync::cache::CacheSettings::new(4))?;
        table.push(&[1], &[2.0])?;
        job.step()?;
        assert_eq!(crate::pull_weights(&table, &[1]), [-0.5]);
    }
    assert_eq!(Arc::strong_count(&reference_counter), 1);
    Ok(())
}

#[test]
fn parameters_beyond_the_stored_text_are_compared() -> Result<()> {
    struct LongParameters(u32);
    impl CustomOptimizer for LongParameters {
        fn code(&self) -> u32 {
            CODE
        }
        fn write_parameters(&self, output: &mut dyn Write) -> fmt::Result {
            write!(output, "{:é>200}", self.0)
        }
        fn state_len(&self, _dim: usize) -> usize {
            0
        }
        fn update(&self, _step: u64, _lr: f32, _weights: &mut [f32], _state: &mut [f32], _gradient: &[f32]) {}
    }
    let (first, second) = (OptimizerSignature::new(&LongParameters(1))?, OptimizerSignature::new(&LongParameters(2))?);
    assert!(first.text().starts_with("LongParameters(éé") && first.text() == second.text());
    assert_ne!(first, second);
    Ok(())
}
