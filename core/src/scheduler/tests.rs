use core::mem::MaybeUninit;
use core::time::Duration;
use std::string::{String, ToString};
use std::vec::Vec;
use std::{format, vec};

use proptest::prelude::*;

use super::*;
use crate::ErrorKind;
use crate::link::MemoryLink;

const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

struct Process {
    member: Member,
    link: Option<MemoryLink>,
    events: Vec<Event>,
}

/// A scheduler on caller-provided memory, with its members on links that buffer one frame.
struct TestCluster {
    scheduler: Scheduler<'static>,
    sessions: Vec<(Session, MemoryLink)>,
    processes: Vec<Process>,
}

fn new_join_request(role: Role, rank: Option<u32>) -> JoinRequest {
    let address = Address::new("member:1").unwrap();
    JoinRequest {
        role,
        rank,
        hosts_shard: false,
        shard_count: 1,
        size: Size::default(),
        mode: Mode::Stale(2),
        address,
        launch: 0,
    }
}

impl TestCluster {
    fn new(workers: u32, servers: u32) -> Self {
        let size = Size { workers, servers };
        let bytes = vec![MaybeUninit::uninit(); Scheduler::bytes_needed(size) + crate::memory::ALIGN].leak();
        let scheduler =
            Scheduler::new(77, size, Timeouts { fail: JOIN_TIMEOUT, ..Timeouts::DEFAULT }, &mut Memory::lent(bytes))
                .unwrap();
        Self { scheduler, sessions: Vec::new(), processes: Vec::new() }
    }

    /// Processes 0 and 1 are the workers, and 2 is the server.
    fn new_running() -> Self {
        let mut cluster = Self::new(2, 1);
        for role in [Role::Worker, Role::Worker, Role::Server] {
            cluster.join(new_join_request(role, None));
        }
        cluster
    }

    fn join(&mut self, request: JoinRequest) -> usize {
        let (client, server_end) = MemoryLink::pair(256, 1);
        self.sessions.push((Session::default(), server_end));
        let member = Member::new(Identity::scheduler(Address::new("scheduler:9").unwrap()), request);
        self.processes.push(Process { member, link: Some(client), events: Vec::new() });
        self.pump_links();
        self.processes.len() - 1
    }

    fn pump_links(&mut self) {
        let Self { scheduler, sessions, processes } = self;
        for _ in 0..30 {
            for Process { member, link, events } in &mut *processes {
                events.extend(link.as_mut().and_then(|link| member.poll(link)));
            }
            sessions.retain_mut(|(session, link)| {
                let result = scheduler.receive(session, link).and_then(|()| scheduler.send(session, link));
                result.inspect_err(|cause| scheduler.handle_link_loss(session, cause)).is_ok()
            });
        }
    }

    fn get_outcome(&self, process: usize) -> Option<Result<(), String>> {
        match self.processes[process].events.last() {
            Some(Event::Ended(outcome)) => Some(outcome.clone().map_err(|cause| cause.to_string())),
            _ => None,
        }
    }

    fn get_error_message(&self, process: usize) -> String {
        self.get_outcome(process).unwrap().unwrap_err()
    }
}

#[test]
fn members_receive_their_ranks_the_addresses_and_the_workers_mode() {
    let mut cluster = TestCluster::new(2, 1);
    let first = cluster.join(new_join_request(Role::Worker, Some(0)));
    let server = cluster.join(JoinRequest { mode: Mode::Synchronous, ..new_join_request(Role::Server, None) });
    assert_eq!(cluster.processes[first].events, []);
    let second = cluster.join(new_join_request(Role::Worker, None));
    for (process, rank) in [(first, 0), (second, 1), (server, 0)] {
        let (last, entries) = cluster.processes[process].events.split_last().unwrap();
        let size = Size { workers: 2, servers: 1 };
        assert_eq!(*last, Event::JoinResponse(JoinResponse { job: 77, rank, size, mode: Mode::Stale(2) }));
        let member = Identity { role: Role::Server, rank: 0, address: Address::new("member:1").unwrap() };
        assert_eq!(entries[2..], [Event::Entry { member, finished: false, shard_count: 1 }]);
    }
}

#[test]
fn the_join_timeout_lists_the_missing_ranks() {
    let mut cluster = TestCluster::new(8, 2);
    cluster.join(new_join_request(Role::Worker, Some(2)));
    cluster.join(JoinRequest { hosts_shard: true, ..new_join_request(Role::Worker, None) });
    let mut last_tick = Now::ZERO;
    while let Some(deadline) = cluster.scheduler.deadline() {
        cluster.scheduler.tick(deadline);
        last_tick = deadline;
    }
    assert_eq!(last_tick, JOIN_TIMEOUT);
    cluster.pump_links();
    assert_eq!(cluster.get_error_message(0), "workers 1, 3-7 and server 1 did not join in time");
}

#[test]
fn a_worker_that_hosts_a_shard_stays_until_all_have_finished() {
    let mut cluster = TestCluster::new(3, 1);
    for hosts_shard in [true, false, false] {
        cluster.join(JoinRequest { hosts_shard, ..new_join_request(Role::Worker, None) });
    }
    cluster.processes[..2].iter_mut().for_each(|process| process.member.finish());
    cluster.pump_links();
    assert_eq!([0, 1, 2].map(|process| cluster.get_outcome(process)), [None, Some(Ok(())), None]);
    cluster.processes[1].link = None;
    cluster.pump_links();
    cluster.processes[2].member.finish();
    cluster.pump_links();
    assert_eq!([cluster.get_outcome(0), cluster.get_outcome(2)], [Some(Ok(())), Some(Ok(()))]);
    assert!(!cluster.sessions.iter().any(|(session, _)| session.is_outcome_pending()));
}

#[test]
fn all_members_receive_the_first_error() {
    let mut cluster = TestCluster::new_running();
    cluster.processes[1].link = None;
    cluster.pump_links();
    cluster.processes[2].member.fail(error!(PeerLost, "lost worker 0"));
    cluster.pump_links();
    assert!(cluster.get_error_message(0).starts_with("lost worker 1 at member:1: "));
    assert_eq!(cluster.get_error_message(0), cluster.get_error_message(2));
}

#[test]
fn a_lost_scheduler_takes_precedence_over_a_lost_peer() {
    let mut cluster = TestCluster::new_running();
    cluster.processes[0].member.fail(error!(PeerLost, "lost server 0"));
    cluster.processes[1].member.fail(error!(Full, "out of memory"));
    cluster.sessions.clear();
    cluster.pump_links();
    assert!(cluster.get_error_message(0).starts_with("lost the scheduler at scheduler:9: "));
    assert_eq!(cluster.get_error_message(1), "out of memory");
}

#[test]
fn a_long_error_is_truncated_at_a_character_boundary_except_for_its_sender() {
    let mut cluster = TestCluster::new_running();
    let long_message = format!("x{}", "é".repeat(300));
    cluster.processes[0].member.fail(error!(Invalid, "{long_message}"));
    cluster.pump_links();
    assert_eq!(
        (cluster.get_error_message(0), cluster.get_error_message(1)),
        (long_message.clone(), long_message[..223].to_string())
    );
}

#[test]
fn rejected_members_and_readers_do_not_fail_the_job() {
    let mut cluster = TestCluster::new_running();
    cluster.scheduler.set_launch_id(5);
    for (invalid_request, expected_error) in [
        (new_join_request(Role::Server, Some(0)), "server 0 at member:1 has joined already"),
        (new_join_request(Role::Server, None), "the job has no free rank for another server"),
        (new_join_request(Role::Worker, Some(2)), "there is no worker 2"),
        (
            JoinRequest { launch: 6, ..new_join_request(Role::Reader, None) },
            "the scheduler at this address belongs to another",
        ),
    ] {
        let process = cluster.join(invalid_request);
        assert!(
            cluster.get_error_message(process).starts_with(expected_error),
            "{}",
            cluster.get_error_message(process)
        );
    }
    let readers = [(); 2].map(|()| cluster.join(new_join_request(Role::Reader, None)));
    assert!(matches!(cluster.processes[readers[0]].events.last(), Some(Event::JoinResponse(_))));
    cluster.processes[readers[0]].link = None;
    cluster.processes[readers[1]].member.fail(error!(Io, "reader failed"));
    cluster.pump_links();
    assert_eq!(cluster.scheduler.outcome(), None);
}

#[test]
fn workers_with_different_settings_fail_the_job() {
    let worker = new_join_request(Role::Worker, None);
    for mismatched_request in [
        JoinRequest { mode: Mode::Asynchronous, ..worker.clone() },
        JoinRequest { size: Size { workers: 3, servers: 0 }, ..worker.clone() },
    ] {
        let mut cluster = TestCluster::new(2, 1);
        cluster.join(worker.clone());
        cluster.join(mismatched_request);
        assert!(cluster.get_error_message(0).starts_with("worker 1 at member:1 "));
        assert_eq!(cluster.get_error_message(0), cluster.get_error_message(1));
    }
}

#[test]
fn a_connection_to_the_wrong_role_reports_a_mismatch() {
    let (mut client, mut server_end) = MemoryLink::pair(256, 4);
    assert!(Greeting::LONE_WORKER.send(&mut client).unwrap() && Greeting::LONE_WORKER.send(&mut client).unwrap());
    assert_eq!(Greeting::receive(&mut server_end), Ok(Some(Greeting::LONE_WORKER)));
    assert_eq!(Message::receive(&mut server_end).unwrap_err().kind(), ErrorKind::Mismatch);
    assert!(Message::Observe.send(&mut client).unwrap());
    assert_eq!(Greeting::receive(&mut server_end).unwrap_err().kind(), ErrorKind::Mismatch);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn every_decodable_message_round_trips(
        mut frame in prop::collection::vec(0u8..3, 0..48),
        tag in 0u8..9,
        character: char
    ) {
        frame.truncate(32);
        frame.iter_mut().take(1).for_each(|first| *first = tag);
        frame.extend(character.to_string().bytes());
        if let Ok(message) = Message::decode(&frame) {
            let (mut client, mut server_end) = MemoryLink::pair(256, 1);
            prop_assert_eq!(message.send(&mut client), Ok(true));
            prop_assert_eq!(Message::receive(&mut server_end), Ok(Some(message)));
        }
    }
}
