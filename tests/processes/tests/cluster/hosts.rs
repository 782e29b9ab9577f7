//! Jobs across hosts, which are network namespaces with a private hosts file and no route to any other network.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use embersync_process_tests::Training;

use crate::commands::{parse_digest, prepare_train_command};
use crate::launchers::collect_digests;
use crate::process::{Process, SECRET, TestEnvironment, wait_until};

/// Mounts the hosts file `$1`, disables DNS, and runs the remaining arguments. `ip netns exec` has unshared the mounts.
const ENTER_SCRIPT: &str = r#"set -e
mount --bind "$1" /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
shift
exec "$@""#;

/// Two network namespaces at 10.77.0.1 and 10.77.0.2, joined by a veth pair. Dropping it deletes them.
struct Hosts<'a> {
    environment: &'a TestEnvironment,
    namespaces: [String; 2],
}

impl<'a> Hosts<'a> {
    fn new(environment: &'a TestEnvironment) -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let namespaces =
            [(); 2].map(|()| format!("embersync-{}-{}", std::process::id(), NEXT_ID.fetch_add(1, Relaxed)));
        let hosts = Self { environment, namespaces };
        let run_ip = |arguments: String| environment.spawn(&format!("ip {arguments}")).expect_success();
        let [first, second] = &hosts.namespaces;
        hosts.namespaces.iter().for_each(|name| drop(run_ip(format!("netns add {name}"))));
        run_ip(format!("-n {first} link add veth type veth peer name veth netns {second}"));
        for (index, name) in hosts.namespaces.iter().enumerate() {
            run_ip(format!("-n {name} address add 10.77.0.{}/24 dev veth", index + 1));
            run_ip(format!("-n {name} link set veth up"));
            run_ip(format!("-n {name} link set lo up"));
            hosts.write_hosts_file(index, "");
        }
        fs::write(environment.directory.path().join("enter"), ENTER_SCRIPT).unwrap();
        fs::write(environment.directory.path().join("nsswitch.conf"), "hosts: files\n").unwrap();
        hosts
    }

    fn write_hosts_file(&self, host_index: usize, entry: &str) {
        let path = self.environment.directory.path().join(format!("hosts-{host_index}"));
        fs::write(path, format!("127.0.0.1 localhost\n{entry}\n")).unwrap();
    }

    fn spawn_on_host(&self, host_index: usize, variables: &str, command: &str) -> Process {
        let namespace = &self.namespaces[host_index];
        self.environment.spawn(&format!("{variables} ip netns exec {namespace} sh enter hosts-{host_index} {command}"))
    }
}

impl Drop for Hosts<'_> {
    fn drop(&mut self) {
        for name in &self.namespaces {
            let _ = std::process::Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

fn create_environment() -> TestEnvironment {
    TestEnvironment::new().with_variable("EMBERSYNC_SECRET", SECRET).with_variable("EMBERSYNC_WAIT_TIMEOUT", 30)
}

/// Checks that `ranks`, each of which runs `member work 3`, form one job.
#[track_caller]
fn assert_one_job(ranks: &mut [Process]) {
    assert_eq!(collect_digests(ranks), Training::compute_expected_digests(&vec![3; ranks.len()]).unwrap());
}

#[test]
#[ignore = "needs root and iproute2, to create network namespaces"]
fn train_runs_across_hosts_with_tls() {
    let environment = create_environment();
    let (hosts, train) = (Hosts::new(&environment), prepare_train_command(&environment));
    let expected = parse_digest(&environment.spawn(&format!("{train} --workers 2")).expect_success());
    let launch = "TORCHELASTIC_RUN_ID=a MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1";
    let [mut first, mut second] = [0, 1].map(|rank| hosts.spawn_on_host(rank, &format!("{launch} RANK={rank}"), train));
    assert_eq!((parse_digest(&first.expect_success()), second.expect_success()), (expected, String::new()));

    // Links between hosts use TLS unless both ends pass `--plaintext`.
    for (server_flag, client_flag, expected) in
        [("", "", "tls"), ("", "--plaintext", "tls"), ("--plaintext", "--plaintext", "tcp")]
    {
        let server = hosts.spawn_on_host(0, "", &format!("member serve --bind 10.77.0.1 {server_flag}"));
        let address = server.wait_for_line("server at ");
        let status =
            hosts.spawn_on_host(1, "", &format!("member status {address} --json {client_flag}")).expect_success();
        assert!(status.contains(&format!(r#""medium":"{expected}""#)), "{status}");
    }
}

#[test]
#[ignore = "needs root and iproute2, to create network namespaces"]
fn hosts_may_use_different_names_for_the_master_address() {
    let environment = create_environment();
    let hosts = Hosts::new(&environment);
    hosts.write_hosts_file(0, "127.0.1.1 node0");
    hosts.write_hosts_file(1, "10.77.0.1 node0.cluster");
    for launcher in ["TORCHELASTIC_RUN_ID=none LOCAL_WORLD_SIZE=2", ""] {
        for host_names in [["10.77.0.1", "node0.cluster"], ["localhost", "10.77.0.1"], ["node0", "node0.cluster"]] {
            assert_one_job(&mut [0, 1, 2, 3].map(|rank| {
                let master = format!("MASTER_ADDR={} MASTER_PORT=29500", host_names[rank / 2]);
                hosts.spawn_on_host(rank / 2, &format!("{launcher} {master} WORLD_SIZE=4 RANK={rank}"), "member work 3")
            }));
        }
    }
}

#[test]
#[ignore = "needs root and iproute2, to create network namespaces"]
fn slurm_rank_0_may_run_on_any_node() {
    let environment = create_environment();
    let hosts = Hosts::new(&environment);
    (0..2).for_each(|host_index| hosts.write_hosts_file(host_index, "10.77.0.1 node0"));
    let step = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=3";
    assert_one_job(&mut [(0, 1, 0), (1, 0, 0), (2, 0, 1)].map(|(rank, node, local_id)| {
        let task = format!("SLURM_PROCID={rank} SLURMD_NODENAME=node{node} SLURM_LOCALID={local_id}");
        hosts.spawn_on_host(node, &format!("{step} SLURM_STEP_NODELIST=node[0-1] {task}"), "member work 3")
    }));
}

#[test]
#[ignore = "needs root and iproute2, to create network namespaces"]
fn the_scheduler_name_may_resolve_later() {
    let environment = create_environment();
    let hosts = Hosts::new(&environment);
    let mut processes = [
        hosts.spawn_on_host(0, "", "member scheduler --workers 1 --servers 1 --bind head:7700"),
        hosts.spawn_on_host(1, "", "member serve --scheduler head:7700"),
    ];
    let mut worker = [hosts.spawn_on_host(1, "EMBERSYNC_SCHEDULER=head:7700", "member work 3")];
    let mut ranks = [0, 1]
        .map(|rank| hosts.spawn_on_host(rank, &format!("MASTER_ADDR=head WORLD_SIZE=2 RANK={rank}"), "member work 3"));
    for process in &processes {
        wait_until(|| process.read_output(), || process.read_output().contains("to resolve").then_some(()));
    }
    (0..2).for_each(|host_index| hosts.write_hosts_file(host_index, "10.77.0.1 head"));
    assert_one_job(&mut worker);
    assert_one_job(&mut ranks);
    processes.iter_mut().for_each(|process| drop(process.expect_success()));
}

#[test]
#[ignore = "needs root and iproute2, to create network namespaces"]
fn a_secret_set_after_reading_the_environment_is_used() {
    let environment = TestEnvironment::new().with_variable("EMBERSYNC_WAIT_TIMEOUT", 30);
    let (hosts, train) = (Hosts::new(&environment), prepare_train_command(&environment));
    let expected = parse_digest(&environment.spawn(&format!("{train} --workers 2")).expect_success());
    fs::write(environment.directory.path().join("secret"), SECRET).unwrap();
    let launch = "TORCHELASTIC_RUN_ID=a MASTER_ADDR=10.77.0.1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1";
    hosts.spawn_on_host(0, &format!("{launch} RANK=0"), train).expect_failure("export EMBERSYNC_SECRET=");
    let [mut first, mut second] = [0, 1].map(|rank| {
        hosts.spawn_on_host(rank, &format!("{launch} RANK={rank}"), &format!("{train} --secret-file secret"))
    });
    assert_eq!((parse_digest(&first.expect_success()), second.expect_success()), (expected, String::new()));
}
