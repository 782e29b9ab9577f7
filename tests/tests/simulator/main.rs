//! Complete jobs on virtual time: the real scheduler, workers, servers and stream links, with seeded faults.
//!
//! A failure prints its plan. The same seed yields the same schedule.

mod invariants;
mod plan;
mod process;
mod roles;
mod world;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use embersync::{Lifecycle, Mode};
use embersync_core::scheduler::Role;
use embersync_tests::random::Random;

use crate::plan::Plan;
use crate::process::Process;
use crate::roles::Observations;
use crate::world::{Fault, Program, World};

/// Exceeds the duration of any plan plus all timeouts.
const TIME_LIMIT: Duration = Duration::from_secs(900);

/// Runs and checks one schedule. Returns its poll count, and whether the job completed.
fn simulate_job(plan: &Rc<Plan>, faults: &[(u64, Fault)]) -> (u64, bool) {
    let run_and_check = || {
        let world = World::new(plan.seed, plan.process_count(), plan.network);
        let servers = (0..plan.size.servers).map(|_| None).collect();
        let observations = Rc::new(RefCell::new(Observations {
            commits: vec![0; plan.step_counts.len()],
            servers,
            join_times: Vec::new(),
        }));
        let create_program = |index| -> Program {
            let process = Process::new(&world, plan, index);
            match plan.get_identity(index).role {
                Role::Worker => Box::pin(roles::run_worker(process, observations.clone())),
                Role::Server => Box::pin(roles::run_server(process, observations.clone())),
                _ => Box::pin(roles::run_scheduler(process)),
            }
        };
        let poll_count = world.run((0..plan.process_count()).map(create_program).collect(), faults, TIME_LIMIT);
        (poll_count, invariants::check_invariants(plan, &world, &mut observations.borrow_mut()))
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run_and_check))
        .unwrap_or_else(|_| panic!("in {plan:?} with {faults:?}"))
}

/// Simulates `plan` four times: without faults, with connection resets, and twice with resets and a fatal fault.
/// Returns the number of jobs that failed.
fn simulate_with_faults(plan: Plan) -> usize {
    let (mut random, plan) = (Random(!plan.seed), Rc::new(plan));
    let (poll_count, _) = simulate_job(&plan, &[]);
    let resets: Vec<_> = (0..=random.next_below(4 * plan.process_count() as u64))
        .map(|_| (random.next_below(poll_count), Fault::Reset))
        .collect();
    let (poll_count, _) = simulate_job(&plan, &resets);
    let mut fails_with_fatal_fault = |_: &i32| {
        let target = random.next_below(plan.process_count() as u64) as usize;
        let fault = [Fault::Kill(target), Fault::Freeze(target), Fault::Partition][random.next_below(3) as usize];
        !simulate_job(&plan, &[&resets[..], &[(random.next_below(poll_count), fault)]].concat()).1
    };
    (0..2).filter(&mut fails_with_fatal_fault).count()
}

fn simulate_small_jobs(seeds: Range<u64>) {
    let sample_plan = |seed| Plan::sample(seed, 1 + seed as u32 % 5, 1 + seed as u32 / 5 % 3, 5);
    let failure_count: usize = seeds.clone().map(sample_plan).map(simulate_with_faults).sum();
    assert!(failure_count > seeds.count(), "expected most faults to fail a running job, got {failure_count} failures");
}

/// Uses short steps and unsplit frames, because heartbeats and splits on thousands of links are slow and add no
/// coverage.
fn simulate_large_job(seed: u64, workers: u32, servers: u32, mode: Mode) {
    let mut plan =
        Plan { mode, max_step_duration: Duration::from_millis(1), ..Plan::sample(seed, workers, servers, 3) };
    if mode != Mode::Synchronous {
        (plan.oversized_step, plan.removal_step, plan.weights.lifecycle) = (None, None, Lifecycle::NONE);
    }
    plan.network = world::NetworkConditions { max_delay: Duration::from_micros(300), max_chunk_len: 300 };
    simulate_with_faults(plan);
}

#[test]
fn small_jobs_keep_invariants_in_2000_schedules() {
    simulate_small_jobs(0..500);
}

#[test]
fn jobs_of_24_and_32_workers_keep_invariants() {
    simulate_large_job(1, 32, 8, Mode::Synchronous);
    simulate_large_job(2, 24, 5, Mode::Stale(1));
}

#[test]
#[ignore = "takes half a minute"]
fn small_jobs_keep_invariants_in_20000_schedules() {
    simulate_small_jobs(500..5500);
}

#[test]
#[ignore = "takes half a minute"]
fn jobs_of_256_workers_and_64_servers_keep_invariants() {
    simulate_large_job(3, 256, 64, Mode::Synchronous);
    simulate_large_job(4, 256, 64, Mode::Stale(1));
}
