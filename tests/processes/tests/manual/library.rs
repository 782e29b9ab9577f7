//! The Rust examples of the adapter.

use std::thread;
use std::time::Duration;

use embersync::cache::CacheSettings;
use embersync::channel::Channel;
use embersync::network::{Backward, Forward, Layer};
use embersync::{Checkpoint, Groups, Init, Job, Reduce, Result, Sgd, Table, TableSpec};

/// Declares an SGD table whose initial weights are 1.
fn declare_table(job: &Job, name: &str, dim: usize) -> Result<Table> {
    job.table(name, TableSpec::hashed(dim).init(Init::Constant(1.0)).optimizer(Sgd::default(), 1.0))
}

#[test]
fn readme_example_runs() -> Result<()> {
    include!(example!("README-1.rs"))
}

#[test]
fn table_examples_run() -> Result<()> {
    include!(example!("tables-1.rs"))?;
    include!(example!("tables-2.rs"))
}

#[test]
fn cluster_example_runs() -> Result<()> {
    include!(example!("clusters-1.rs"));
    Ok(())
}

#[test]
fn channel_example_delivers_every_id() -> Result<()> {
    let (all_ids, mut received_ids) = (Vec::from_iter(0..3000), Vec::new());
    let (ids, mut train_on) = (all_ids.clone(), |batch: &[u64]| received_ids.extend_from_slice(batch));
    include!(example!("channel-1.rs"));
    assert_eq!(received_ids, all_ids.repeat(3));
    Ok(())
}

#[derive(Default)]
struct Batch {
    users: Vec<u64>,
    items: Vec<u64>,
}

#[test]
fn cache_feed_example_pulls_rows() -> Result<()> {
    let (job, timeout) = (Job::local()?, Duration::from_secs(60));
    let (users, items) = (declare_table(&job, "users", 1)?, declare_table(&job, "items", 1)?);
    items.assign(&[9], &[3.0])?;
    let (loader, trainer) = Channel::open("train", 5, 10, Batch::default)?;
    thread::spawn(move || {
        loader.run(|loader| {
            (0..10).try_for_each(|id| {
                let mut batch = loader.reserve(timeout)?;
                *batch = Batch { users: vec![id], items: vec![id] };
                batch.offer();
                Ok(())
            })
        })
    });
    let (mut user_rows, mut item_rows) = ([0.0], [0.0]);
    include!(example!("cache-1.rs"));
    assert_eq!((user_rows, item_rows), ([1.0], [3.0]));
    Ok(())
}

#[test]
#[allow(unused_variables, reason = "the example omits the gather")]
fn cache_announce_and_slot_examples_run() -> Result<()> {
    let job = Job::local()?;
    let (users, items) = (declare_table(&job, "users", 1)?, declare_table(&job, "items", 1)?);
    items.assign(&[9], &[3.0])?;
    let cache = job.cache(&[&users, &items], CacheSettings::new(10))?;
    let (coming, ids, mut slots) = (Batch { users: vec![1], items: vec![2] }, [8, 9], [0; 2]);
    include!(example!("cache-2.rs"));
    include!(example!("cache-3.rs"));
    assert_eq!(cache.with_window(&items, |weights| slots.map(|slot| weights[slot as usize]))?, [1.0, 3.0]);
    job.finish()
}

#[test]
#[allow(unused_variables, reason = "the example does not use the rank data")]
fn checkpoint_example_resumes() -> Result<()> {
    // No other test here depends on the working directory.
    let directory = tempfile::tempdir().unwrap();
    std::env::set_current_dir(&directory).unwrap();
    // The second job resumes from the first.
    for weight in [3.0, 4.0] {
        let (job, my_position, ids, mut rows) = (Job::local()?, [7], [9], [0.0]);
        declare_table(&job, "items", 1)?.assign(&ids, &[weight])?;
        include!(example!("checkpoints-1.rs"));
        assert_eq!(rows, [3.0]);
        job.finish()?;
    }
    Ok(())
}

#[test]
#[allow(unused_variables, unused_mut, reason = "the example does not use its groups")]
fn collective_example_reduces_and_broadcasts() -> Result<()> {
    let results = Job::builder().workers(2).run(|job| -> Result<_> {
        let rank = job.rank();
        let (mut losses, mut settings) = ([rank as f32], [rank + 7]);
        include!(example!("collectives-1.rs"));
        Ok((losses, settings))
    })?;
    assert_eq!(results, [([0.5], [7]); 2]);
    Ok(())
}

/// Sums each row of all its inputs, and adds its first weight if it has any.
pub(crate) struct Sum;

impl Layer for Sum {
    fn width(&self, _: &[usize], _: &[usize]) -> Result<usize> {
        Ok(1)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        call.output.fill(call.parameters.first().map_or(0.0, |weights| weights[0]));
        for input in call.inputs {
            let rows = input.chunks(input.len() / call.rows.len());
            call.output.iter_mut().zip(rows).for_each(|(sum, row)| *sum += row.iter().sum::<f32>());
        }
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        for input in call.input_gradients.iter_mut().flatten() {
            let width = input.len() / call.rows.len();
            input.chunks_mut(width).zip(call.output_gradient).for_each(|(row, gradient)| row.fill(*gradient));
        }
        if let Some(weights) = call.parameter_gradients.first_mut() {
            weights[0] += call.output_gradient.iter().sum::<f32>();
        }
        Ok(())
    }
}

#[test]
fn network_example_updates_tables() -> Result<()> {
    use {Sum as Loss, Sum as Tower};
    let job = Job::local()?;
    let (users, items, weights) =
        (declare_table(&job, "users", 64)?, declare_table(&job, "items", 64)?, declare_table(&job, "weights", 32)?);
    let (user_ids, item_ids, weight_ids) = ([1, 2], [5, 5], Vec::from_iter(0..64));
    include!(example!("network-1.rs"));
    for (table, id, expected) in [(users, 1, 0.0), (items, 5, -1.0), (weights, 0, -3.0)] {
        let mut row = vec![0.0; table.dim()];
        table.pull(&[id], &mut row)?;
        assert_eq!(row[0], expected, "{}", table.name());
    }
    job.finish()
}
