//! The scheduler, server and worker programs of a simulated job, built on core's state machines.

use std::cell::RefCell;
use std::rc::Rc;

use embersync::{ErrorKind, Mode, Pull, Result};
use embersync_core::link::Link;
use embersync_core::scheduler::{Greeting, Scheduler, Session};
use embersync_core::server::Server;
use embersync_core::time::Now;
use embersync_core::wire;
use embersync_core::worker::Worker;

use crate::plan::{Plan, TIMEOUTS};
use crate::process::{Process, create_memory};

/// The job's state as the test observes it.
pub(crate) struct Observations {
    /// The number of commits that each worker has started.
    pub(crate) commits: Vec<u64>,
    /// The servers on which the job finished.
    pub(crate) servers: Vec<Option<Server<'static>>>,
    /// The times at which members' join requests were accepted.
    pub(crate) join_times: Vec<Now>,
}

pub(crate) async fn run_scheduler(mut process: Process) -> Result<()> {
    let mut scheduler = Scheduler::new(1, process.plan.size, TIMEOUTS, &mut create_memory())?;
    let mut sessions = Vec::new();
    loop {
        process.accept();
        sessions.resize_with(process.links.len(), || Some(Session::default()));
        scheduler.tick(process.world.now());
        // The second send pass notifies the other members of a link that the first pass found broken.
        for is_sending in [false, true, true] {
            for (slot, endpoint) in sessions.iter_mut().zip(&mut process.links) {
                let (Some(session), link) = (slot.as_mut(), &mut endpoint.port.0.link) else { continue };
                if let Err(cause) =
                    if is_sending { scheduler.send(session, link) } else { scheduler.receive(session, link) }
                {
                    scheduler.handle_link_loss(session, &cause);
                    *slot = None;
                }
            }
        }
        if let (Some(outcome), false) =
            (scheduler.outcome(), sessions.iter().flatten().any(Session::is_outcome_pending))
        {
            process.exit().await;
            return outcome.clone();
        }
        process.wait_for_event(scheduler.deadline()).await;
    }
}

pub(crate) async fn run_server(mut process: Process, observations: Rc<RefCell<Observations>>) -> Result<()> {
    let result = serve_until_outcome(&mut process, &observations).await;
    process.report_and_exit(result).await
}

async fn serve_until_outcome(process: &mut Process, observations: &RefCell<Observations>) -> Result<()> {
    let (response, _) = process.join().await?;
    observations.borrow_mut().join_times.push(process.world.now());
    let config = process.plan.build_server_config(response.rank as usize, response.size.servers as usize);
    let (mut server, mut ranks) = (Server::new(config, create_memory())?, Vec::new());
    while process.check_outcome().is_ok() && process.outcome.is_none() {
        process.accept();
        ranks.resize(process.links.len(), None);
        let mut has_progressed = false;
        for (rank, endpoint) in ranks.iter_mut().zip(&mut process.links) {
            let link = &mut endpoint.port.0;
            if rank.is_none() {
                *rank = Greeting::receive(link).ok().flatten().map(|greeting| greeting.rank as usize);
            }
            if let Some(rank) = rank.filter(|&rank| !server.has_left(rank)) {
                has_progressed |= wire::serve(&mut server, rank, link)?;
            }
        }
        server.advance()?;
        if !has_progressed {
            let deadline = server.watch(process.world.now())?.deadline;
            process.wait_for_event(deadline).await;
        }
    }
    process.check_outcome()?;
    assert!(server.is_finished(), "the job ended before server {} had seen every worker finish", response.rank);
    observations.borrow_mut().servers[response.rank as usize] = Some(server);
    Ok(())
}

pub(crate) async fn run_worker(mut process: Process, observations: Rc<RefCell<Observations>>) -> Result<()> {
    let result = train_worker(&mut process, &observations).await;
    process.report_and_exit(result).await
}

async fn train_worker(process: &mut Process, observations: &RefCell<Observations>) -> Result<()> {
    let ((response, servers), plan) = (process.join().await?, process.plan.clone());
    observations.borrow_mut().join_times.push(process.world.now());
    let rank = response.rank as usize;
    process.links = servers.iter().map(|server| process.connect(&server.address)).collect();
    for server in 0..servers.len() {
        while !(Greeting { rank: response.rank, job: response.job, ..Greeting::LONE_WORKER })
            .send(&mut process.links[server].port.0)?
        {
            process.links[server].port.0.flush()?;
            process.check_outcome()?;
            process.wait_for_event(None).await;
        }
    }
    let mut worker = Worker::new(plan.build_worker_config(Some(rank), servers.len()), create_memory())?;
    let weights = process.run(worker.declare("weights", &plan.weights)).await?;
    let clocks = process.run(worker.declare("clocks", &plan.build_clock_spec())).await?;
    let (mut step, mut oversized_step) = (0, plan.oversized_step);
    loop {
        let observed_ranks = [rank, process.world.sample_below(plan.size.workers.into()) as usize];
        let (ids, clock_ids) =
            (plan.sample_ids(rank, step), observed_ranks.map(|rank| Vec::from_iter(plan.clock_ids(rank))));
        let (mut rows, mut clock_values) = (vec![0.0; ids.len() * plan.weights.dim], vec![0.0; 2 * servers.len()]);
        let all_clock_ids = clock_ids.concat();
        let mut pulls = [Pull::new(weights, &ids, &mut rows), Pull::new(clocks, &all_clock_ids, &mut clock_values)];
        match process.run(worker.pull(&mut pulls)).await {
            // Another worker aborted the previous step, so this one repeats it.
            Err(cause) if cause.kind() == ErrorKind::Full && worker.failure().is_none() => {
                assert_eq!(plan.oversized_step.map(|(_, step)| step + 1), Some(step), "{cause}");
                step -= 1;
                continue;
            }
            result => result?,
        }
        for (other_rank, clock_values) in observed_ranks.into_iter().zip(clock_values.chunks(servers.len())) {
            let allowed =
                compute_visible_commits(&plan, (rank, step), other_rank, observations.borrow().commits[other_rank]);
            let is_allowed = |commit_count: &f32| allowed.contains(&(*commit_count as u64));
            assert!(
                clock_values.iter().all(is_allowed),
                "worker {rank} at step {step} saw {clock_values:?} commits of worker {other_rank}"
            );
        }
        if step == plan.step_counts[rank] {
            break;
        }
        process.sleep(process.world.sample_duration(plan.max_step_duration)).await?;
        if plan.removal_step == Some(step) {
            process.run(worker.remove(weights, &plan.list_removed_ids(rank, step))).await?;
        }
        if oversized_step.take_if(|planned| *planned == (rank, step)).is_some() {
            let ids = plan.list_oversized_ids();
            worker.push(weights, &ids, None, &vec![1.0; ids.len() * plan.weights.dim], process)?;
            match process.run(worker.step()).await.expect_err("an oversized step was accepted") {
                cause if cause.kind() == ErrorKind::Full => continue,
                cause => return Err(cause),
            }
        }
        worker.push(weights, &ids, None, &Plan::compute_gradients(rank, &rows), process)?;
        worker.push(clocks, &clock_ids[0], None, &vec![-(plan.size.workers as f32); servers.len()], process)?;
        observations.borrow_mut().commits[rank] += 1;
        process.run(worker.step()).await?;
        step += 1;
    }
    process.run(worker.finish()).await
}

/// The range of commit counts of worker `other_rank`, which has started `started_count`, that worker `rank` may
/// observe after `step` steps.
fn compute_visible_commits(
    plan: &Plan,
    (rank, step): (usize, u64),
    other_rank: usize,
    started_count: u64,
) -> std::ops::RangeInclusive<u64> {
    let clamp_step = |step: u64| step.min(plan.step_counts[other_rank]);
    match plan.mode {
        Mode::Stale(lag) if other_rank != rank => clamp_step(step.saturating_sub(lag))..=started_count,
        Mode::Asynchronous if other_rank != rank => 0..=started_count,
        _ => clamp_step(step)..=clamp_step(step),
    }
}
