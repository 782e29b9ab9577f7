//! The invariants at the end of a simulated job.

use std::task::Poll;
use std::time::Duration;

use embersync::{Mode, Pull, Result};
use embersync_core::scheduler::Role;
use embersync_core::server::Server;
use embersync_core::worker::{Call, Direct, Ports, Worker};

use crate::plan::{ID_COUNT, Plan, TIMEOUTS};
use crate::process::{CLOSE_TIMEOUT, create_memory};
use crate::roles::Observations;
use crate::world::{State, World};

/// Asserts the job's invariants, and returns whether it completed.
pub(crate) fn check_invariants(plan: &Plan, world: &World, observations: &mut Observations) -> bool {
    let states = world.states.borrow();
    let causes: Vec<_> = states
        .iter()
        .filter_map(|state| if let State::Exited(Err(cause)) = state { Some(cause) } else { None })
        .collect();
    if let Some((time, targets)) = &*world.first_fault.borrow() {
        let names: Vec<_> = targets.iter().map(|&target| plan.get_identity(target)).collect();
        for cause in &causes {
            let is_named = |name: &embersync_core::scheduler::Identity| {
                let join_timeout_message = format!("{} {} did not join in time", name.role, name.rank);
                cause.message().contains(&format!("lost {name}")) || cause.message() == join_timeout_message
            };
            // Members cannot distinguish a scheduler that has not responded yet from one that has exited.
            let is_late = observations.join_times.is_empty() && cause.message().contains("lost the scheduler");
            assert!(names.iter().any(is_named) || is_late, "the fault hit {names:?}, but the cause is: {cause}");
        }
        let had_all_joined = observations.join_times.len() == plan.process_count() - 1
            && observations.join_times.iter().all(|join_time| join_time < time);
        let margin = CLOSE_TIMEOUT + Duration::from_millis(200);
        let is_detected_in_time = world.now() <= *time + TIMEOUTS.heartbeat + margin;
        assert!(
            causes.is_empty() || !had_all_joined || targets.len() > 1 || is_detected_in_time,
            "the fault occurred at {time:?}, but the job ended at {:?}",
            world.now()
        );
    } else {
        assert_eq!(causes, [] as [&embersync::Error; 0]);
    }
    let Some(mut servers) = observations.servers.iter_mut().map(Option::take).collect::<Option<Vec<_>>>() else {
        let is_lost_server =
            |process| plan.get_identity(process).role == Role::Server && !matches!(states[process], State::Exited(_));
        assert!(!causes.is_empty() || (0..states.len()).any(is_lost_server), "the job stopped without an error");
        return false;
    };
    let (steps, commits) = (plan.step_counts.iter().max().copied().unwrap(), plan.step_counts.iter().sum());
    for server in &servers {
        assert_eq!(server.totals().steps, if plan.mode == Mode::Synchronous { steps } else { commits });
    }
    let clocks = plan
        .step_counts
        .iter()
        .flat_map(|&step_count| vec![(step_count as f32).to_bits(); servers.len()])
        .collect::<Vec<_>>();
    assert_eq!(
        read_bits(plan, &mut servers, "clocks", clocks.len() as u64).unwrap(),
        clocks,
        "a commit was lost or repeated"
    );
    if plan.mode == Mode::Synchronous {
        let expected = read_bits(plan, &mut [train_in_one_process(plan).unwrap()], "weights", ID_COUNT);
        assert!(
            read_bits(plan, &mut servers, "weights", ID_COUNT).unwrap() == expected.unwrap(),
            "the weights are not bit-identical"
        );
    }
    true
}

fn run_immediately<T>(call: Result<impl Call<Output = T>>, ports: &mut dyn Ports) -> Result<T> {
    let Poll::Ready(result) = call?.poll(ports) else { panic!("a direct call returned Pending") };
    result
}

/// Reads the bits of the first `id_count` rows of `table` as a reader.
fn read_bits(plan: &Plan, servers: &mut [Server<'static>], table: &str, id_count: u64) -> Result<Vec<u32>> {
    let mut reader = Worker::new(plan.build_worker_config(None, servers.len()), create_memory())?;
    let mut ports: Vec<_> =
        servers.iter_mut().map(|server| Direct { peer: server.open_reader().unwrap(), server }).collect();
    let table = run_immediately(reader.open(table), &mut ports)?;
    let (ids, mut rows) = (Vec::from_iter(0..id_count), vec![0.0; id_count as usize * reader.spec(table)?.dim]);
    run_immediately(reader.pull(&mut [Pull::new(table, &ids, &mut rows)]), &mut ports)?;
    Ok(rows.into_iter().map(f32::to_bits).collect())
}

/// Runs the same training without links, with the workers calling one server in rank order.
fn train_in_one_process(plan: &Plan) -> Result<Server<'static>> {
    let mut server = Server::new(plan.build_server_config(0, 1), create_memory())?;
    let mut workers = (0..plan.step_counts.len())
        .map(|rank| Worker::new(plan.build_worker_config(Some(rank), 1), create_memory()))
        .collect::<Result<Vec<_>>>()?;
    for step in 0..=plan.step_counts.iter().max().copied().unwrap() {
        let mut active_workers = Vec::new();
        for (peer, worker) in workers.iter_mut().enumerate().filter(|(rank, _)| step <= plan.step_counts[*rank]) {
            let ports = &mut [Direct { server: &mut server, peer }];
            let table = run_immediately(worker.declare("weights", &plan.weights), ports)?;
            if step == plan.step_counts[peer] {
                run_immediately(worker.finish(), ports)?;
                continue;
            }
            let ids = plan.sample_ids(peer, step);
            let mut rows = vec![0.0; ids.len() * plan.weights.dim];
            run_immediately(worker.pull(&mut [Pull::new(table, &ids, &mut rows)]), ports)?;
            active_workers.push((peer, worker, table, (ids, rows), plan.list_removed_ids(peer, step)));
        }
        let mut removals = Vec::new();
        for (peer, worker, table, _, removed_ids) in
            active_workers.iter_mut().filter(|_| plan.removal_step == Some(step))
        {
            removals.push((*peer, worker.remove(*table, removed_ids)?));
        }
        // A removal is collective, so the calls are polled round-robin.
        while !removals.is_empty() {
            removals.retain_mut(|(peer, call)| {
                call.poll(&mut [Direct { server: &mut server, peer: *peer }]).map(Result::unwrap).is_pending()
            });
        }
        drop(removals);
        for (peer, worker, table, (ids, rows), _) in active_workers {
            let ports = &mut [Direct { server: &mut server, peer }];
            worker.push(table, &ids, None, &Plan::compute_gradients(peer, &rows), ports)?;
            run_immediately(worker.step(), ports)?;
        }
    }
    Ok(server)
}
