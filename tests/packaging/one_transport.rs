//! A downstream program that runs one step on a remote server, over the transport whose feature is enabled.

use embersync::cluster::{Cluster, Scheduler, Size};
use embersync::{Job, Result, Sgd, TableSpec};

fn main() -> Result<()> {
    let mut config = Cluster::default();
    config.size = Size { workers: 1, servers: 1 };
    let scheduler = Scheduler::bind(&config)?;
    let server = Job::builder().cluster(scheduler.cluster()).server()?.spawn()?;

    let job = Job::builder().cluster(scheduler.cluster()).connect()?;
    let items = job.table("items", TableSpec::hashed(2).optimizer(Sgd::default(), 0.5))?;
    let mut row = [0.0; 2];
    items.push(&[7], &[1.0, -4.0])?;
    job.step()?;
    items.pull(&[7], &mut row)?;
    assert_eq!(row, [-0.5, 2.0]);

    job.finish()?;
    server.wait()?;
    scheduler.wait()
}
