//! Detection of the launcher that started this process, from its environment variables.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use embersync_core::{Result, ensure, error};

/// Slurm's ids of the batch step, the interactive step and similar start here (`SLURM_MAX_NORMAL_STEP_ID`).
const SLURM_FIRST_SPECIAL_STEP_ID: u32 = 0xffff_fff0;
/// The range of derived scheduler ports. It is below torchrun's default ports and the ephemeral ports.
const SCHEDULER_PORTS: std::ops::Range<u16> = 20_000..29_000;

/// A source of environment variables. An empty variable is treated as unset.
#[derive(Clone, Copy)]
pub(crate) struct Variables<'a>(pub(crate) &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// The environment of this process.
    pub(crate) const PROCESS: Variables<'static> = Variables(&|name| std::env::var(name).ok());

    pub(crate) fn get(self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub(crate) fn contains(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(crate) fn parse<T: FromStr<Err: Display>>(self, name: &str) -> Result<Option<T>> {
        let parse_value =
            |value: String| value.parse().map_err(|cause| error!(Invalid, "{name} is {value:?}: {cause}"));
        self.get(name).map(parse_value).transpose()
    }

    fn parse_required(self, name: &str, launcher: &str) -> Result<u32> {
        self.parse(name)?.ok_or_else(|| error!(Invalid, "this process runs under {launcher}, but {name} is not set"))
    }

    fn join_values(self, names: &[&str]) -> String {
        names.iter().map(|name| self.get(name).unwrap_or_default() + "\n").collect()
    }
}

/// Where the ranks of a launch run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topology {
    SingleHost,
    MultiHost,
    /// The launcher does not state how many ranks are on this host.
    Unknown,
}

impl Topology {
    fn from_sizes(local_size: Option<u32>, size: u32) -> Self {
        local_size
            .map_or(Self::Unknown, |local_size| if local_size == size { Self::SingleHost } else { Self::MultiHost })
    }
}

/// The set of ranks that a launcher started, as seen by one of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    /// The launcher's name, for error messages.
    pub(crate) launcher: &'static str,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) topology: Topology,
    /// The host that runs the scheduler of a multi-host launch, if the launcher names one.
    master_host: Option<String>,
    /// Whether this is the first rank on `master_host`, if rank 0 may run on another host.
    pub(crate) is_first_on_master_host: Option<bool>,
    /// A non-zero id that is equal in all ranks and distinguishes concurrent launches.
    pub(crate) key: u64,
}

impl Launch {
    /// Returns the launch of the innermost launcher: torchrun and mpirun often run inside a Slurm step.
    ///
    /// Fails if a variable is malformed, or if the variables indicate several ranks but not this rank and their count.
    pub(crate) fn detect(variables: Variables<'_>) -> Result<Option<Self>> {
        let launch = if variables.contains("TORCHELASTIC_RUN_ID") {
            Some(Self::parse_torchrun(variables)?)
        } else {
            let outer_launch = Self::detect_mpi_or_slurm(variables)?;
            let outer_size = outer_launch.as_ref().map_or(1, |launch| launch.size);
            let has_rank = variables.contains("RANK") || variables.contains("LOCAL_RANK");
            match variables.parse("WORLD_SIZE")? {
                // With equal sizes, a wrapper script has only translated the outer launcher's variables.
                Some(size @ 2..) if size != outer_size && (has_rank || outer_size == 1) => {
                    Some(Self::parse_torch_variables(variables, size)?)
                }
                _ => outer_launch,
            }
        };
        let Some(Self { launcher, rank, size, .. }) = launch else {
            return check_no_other_ranks(variables).map(|()| None);
        };
        ensure!(rank < size, Invalid, "{launcher} set rank {rank}, which must be less than the size {size}");
        Ok(launch)
    }

    /// Returns the `HOST:PORT` of a multi-host launch's scheduler. All ranks derive the same port.
    pub(crate) fn derive_scheduler_address(&self) -> Option<String> {
        let port = SCHEDULER_PORTS.start + (self.key % SCHEDULER_PORTS.len() as u64) as u16;
        let host = self.master_host.as_ref()?;
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        Some(if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    fn new(
        variables: Variables<'_>,
        launcher: &'static str,
        rank: u32,
        size: u32,
        topology: Topology,
        id: &str,
    ) -> Self {
        let (master_host, key) = (variables.get("MASTER_ADDR"), hash_text(id));
        Self { launcher, rank, size, topology, master_host, is_first_on_master_host: None, key }
    }

    fn detect_mpi_or_slurm(variables: Variables<'_>) -> Result<Option<Self>> {
        let launch = if variables.contains("OMPI_COMM_WORLD_SIZE") {
            Self::parse_open_mpi(variables)?
        } else if variables.contains("MPI_LOCALNRANKS") {
            Self::parse_pmi(variables)?
        } else if is_slurm_task(variables)? {
            Self::parse_slurm(variables)?
        } else if variables.contains("PMI_SIZE") && !variables.contains("SLURM_STEP_ID") {
            Self::parse_pmi(variables)?
        } else {
            return Ok(None);
        };
        Ok(Some(launch))
    }

    fn parse_torchrun(variables: Variables<'_>) -> Result<Self> {
        let launcher = "torchrun";
        let size = variables.parse_required("WORLD_SIZE", launcher)?;
        let topology = Topology::from_sizes(Some(variables.parse_required("LOCAL_WORLD_SIZE", launcher)?), size);
        let mut id = variables.join_values(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]);
        // The spelling of MASTER_ADDR, the restart count and the log directory can differ between hosts. Multi-host
        // attempts cannot overlap, because every host stops its old processes before any host starts new ones.
        if topology == Topology::SingleHost {
            id += &variables.join_values(&["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"]);
            // RUN_DIRECTORY/attempt_N/RANK/error.json
            let error_file = variables.get("TORCHELASTIC_ERROR_FILE").unwrap_or_default();
            id.extend(Path::new(&error_file).ancestors().nth(2).and_then(Path::to_str));
        }
        Ok(Self::new(variables, launcher, variables.parse_required("RANK", launcher)?, size, topology, &id))
    }

    /// Parses the variables of `torch.distributed` as Kubeflow, DeepSpeed and Lightning set them.
    fn parse_torch_variables(variables: Variables<'_>, size: u32) -> Result<Self> {
        // DeepSpeed sets LOCAL_SIZE.
        let local_size: Option<u32> = variables.parse("LOCAL_WORLD_SIZE")?.or(variables.parse("LOCAL_SIZE")?);
        let (launcher, rank) = match (variables.parse("RANK")?, variables.parse("LOCAL_RANK")?) {
            (Some(rank), _) => ("the launcher", rank),
            (None, Some(local_rank)) => ("Lightning", compute_lightning_rank(variables, local_rank, local_size)?),
            (None, None) => {
                return Err(error!(
                    Invalid,
                    "WORLD_SIZE is {size}, but RANK is not set: connect after the launcher has started all ranks, \
                     or unset WORLD_SIZE to run one process"
                ));
            }
        };
        let id = variables.join_values(&["MASTER_PORT"]);
        Ok(Self::new(variables, launcher, rank, size, Topology::from_sizes(local_size, size), &id))
    }

    fn parse_open_mpi(variables: Variables<'_>) -> Result<Self> {
        let launcher = "Open MPI";
        let rank = variables.parse_required("OMPI_COMM_WORLD_RANK", launcher)?;
        let size = variables.parse_required("OMPI_COMM_WORLD_SIZE", launcher)?;
        let local_size = variables.parse_required("OMPI_COMM_WORLD_LOCAL_SIZE", launcher)?;
        // The namespace of Open MPI 4 has only 16 variable bits. The second variable has 128 random bits.
        let id = variables.join_values(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
        Ok(Self::new(variables, launcher, rank, size, Topology::from_sizes(Some(local_size), size), &id))
    }

    /// Parses the variables of the Process Management Interface, which MPICH's Hydra and its derivatives set.
    fn parse_pmi(variables: Variables<'_>) -> Result<Self> {
        let launcher = "mpirun";
        let size = variables.parse_required("PMI_SIZE", launcher)?;
        let topology = Topology::from_sizes(variables.parse("MPI_LOCALNRANKS")?, size);
        let mut id = variables.join_values(&["MASTER_PORT", "SLURM_JOB_ID"]);
        // No variable identifies the job, but the ranks on one host descend from one proxy process.
        if topology == Topology::SingleHost {
            id += &process::find_hydra_proxy().to_string();
        }
        Ok(Self::new(variables, launcher, variables.parse_required("PMI_RANK", launcher)?, size, topology, &id))
    }

    fn parse_slurm(variables: Variables<'_>) -> Result<Self> {
        let launcher = "srun";
        let rank = variables.parse_required("SLURM_PROCID", launcher)?;
        let size = variables.parse_required("SLURM_STEP_NUM_TASKS", launcher)?;
        let node_count = variables.parse_required("SLURM_STEP_NUM_NODES", launcher)?;
        let topology = if node_count == 1 { Topology::SingleHost } else { Topology::MultiHost };
        let id = variables.join_values(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]);
        let master_host = variables.get("SLURM_STEP_NODELIST").map(|list| parse_first_node(&list));
        // With `--distribution=arbitrary`, rank 0 can be on any node.
        let node_and_local_rank = variables.get("SLURMD_NODENAME").zip(variables.parse::<u32>("SLURM_LOCALID")?);
        let is_first_on_master_host =
            node_and_local_rank.map(|(node, local_rank)| local_rank == 0 && Some(node) == master_host);
        Ok(Self { master_host, is_first_on_master_host, ..Self::new(variables, launcher, rank, size, topology, &id) })
    }
}

/// Fails if a rank variable is positive although no launch was detected, as under Lightning's `ddp_spawn`.
fn check_no_other_ranks(variables: Variables<'_>) -> Result<()> {
    // Unrelated programs also use the name RANK, so it counts only together with MASTER_ADDR.
    let torch_names = variables.contains("MASTER_ADDR").then_some(("RANK", "WORLD_SIZE"));
    let launcher_names = [
        ("LOCAL_RANK", "WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("PMIX_RANK", "WORLD_SIZE"),
        ("MV2_COMM_WORLD_RANK", "WORLD_SIZE"),
    ];
    for (rank_name, size_name) in launcher_names.into_iter().chain(torch_names) {
        if let (Ok(Some(rank @ 1u32..)), false) = (variables.parse(rank_name), variables.contains(size_name)) {
            return Err(error!(
                Invalid,
                "{rank_name} is {rank}, so there are several ranks, but {size_name} is not set: set RANK, WORLD_SIZE \
                 and MASTER_ADDR in every rank, or connect to the address of a scheduler"
            ));
        }
    }
    Ok(())
}

/// Computes the global rank under Lightning's subprocess launcher, which sets `LOCAL_RANK` and `NODE_RANK` only.
fn compute_lightning_rank(variables: Variables<'_>, local_rank: u32, local_size: Option<u32>) -> Result<u32> {
    // Rank 0 is the parent of the other ranks, and runs the script up to `Trainer.fit` before it sets any variable.
    // A job in rank 0's own parent is unrelated.
    let standalone_process_id = variables.parse("EMBERSYNC_STANDALONE_PID")?;
    ensure!(
        local_rank == 0 || standalone_process_id != Some(process::get_parent_id()),
        Invalid,
        "rank 0 started a job of its own before Lightning launched the other ranks: call embersync.connect and use \
         tables only after the launch (in `setup` or `configure_model`), or start the script with torchrun"
    );
    match (variables.parse::<u32>("NODE_RANK")?.unwrap_or(0), local_size) {
        (0, _) => Ok(local_rank),
        (node_rank, Some(local_size)) => Ok(node_rank.saturating_mul(local_size).saturating_add(local_rank)),
        (node_rank, None) => Err(error!(
            Invalid,
            "NODE_RANK is {node_rank}, but LOCAL_WORLD_SIZE is not set: set it to the number of ranks on each node"
        )),
    }
}

/// Whether this process is a task of a Slurm step, as opposed to a batch script or a command typed in a shell.
fn is_slurm_task(variables: Variables<'_>) -> Result<bool> {
    if variables.parse::<u32>("SLURM_STEP_ID")?.is_none_or(|step_id| step_id >= SLURM_FIRST_SPECIAL_STEP_ID) {
        return Ok(false);
    }
    // `srun --pty SHELL` allocates a terminal for task 0, and the other tasks exit at once. SLURM_PTY_PORT alone does
    // not identify that shell, because the tasks of an `srun` inside it, or inside `salloc`, inherit the variable.
    let may_be_shell = variables.contains("SLURM_PTY_PORT") && variables.parse::<u32>("SLURM_PROCID")? == Some(0);
    Ok(!(may_be_shell && process::is_interactive_command(variables.parse("SLURM_TASK_PID")?)))
}

/// Returns the first name of a Slurm host list such as `rack[2-3]n[07,09],login`.
fn parse_first_node(list: &str) -> String {
    let mut name = String::new();
    let mut characters = list.chars();
    while let Some(character) = characters.next().filter(|&character| character != ',') {
        if character == '[' {
            let ranges: String = characters.by_ref().take_while(|&character| character != ']').collect();
            name.extend(ranges.chars().take_while(char::is_ascii_digit));
        } else {
            name.push(character);
        }
    }
    name
}

/// Returns a non-zero FNV-1a hash of `text`, which is equal in all builds and processes.
pub(crate) fn hash_text(text: &str) -> u64 {
    let hash_byte = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, hash_byte).max(1)
}

/// Queries of the process tree, for what the variables do not state.
#[cfg(unix)]
mod process {
    pub(super) use std::os::unix::process::parent_id as get_parent_id;

    use rustix::process::{Pid, getpgid, getpgrp};

    /// Returns the id of the nearest ancestor that is Hydra's proxy, or the parent's id if there is none in `/proc`.
    pub(super) fn find_hydra_proxy() -> u32 {
        // The format is `PID (NAME) STATE PARENT_PID ...`.
        let read_stat = |id: u32| std::fs::read_to_string(format!("/proc/{id}/stat")).ok().map(|stat| (id, stat));
        let mut ancestors = std::iter::successors(read_stat(get_parent_id()), |(_, stat)| {
            read_stat(stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?)
        });
        ancestors.find(|(_, stat)| stat.contains("pmi_proxy) ")).map_or_else(get_parent_id, |(id, _)| id)
    }

    /// Whether this process has a controlling terminal and is outside the process group of `shell_id`, as the
    /// commands of a shell with job control are.
    pub(super) fn is_interactive_command(shell_id: Option<u32>) -> bool {
        let shell_id = shell_id.and_then(|id| Pid::from_raw(id.try_into().ok()?));
        std::fs::File::open("/dev/tty").is_ok() && shell_id.is_none_or(|id| getpgid(Some(id)) != Ok(getpgrp()))
    }
}

/// Hydra and Slurm run only on Unix.
#[cfg(not(unix))]
mod process {
    pub(super) fn get_parent_id() -> u32 {
        0
    }

    pub(super) fn find_hydra_proxy() -> u32 {
        0
    }

    pub(super) fn is_interactive_command(_shell_id: Option<u32>) -> bool {
        false
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none MASTER_ADDR=gpu1 MASTER_PORT=29500 WORLD_SIZE=4";
    pub(crate) const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=0 PMIX_NAMESPACE=7";
    const SRUN: &str = "SLURM_JOB_ID=5 SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2";

    /// Calls `read` with the variables that `assignments` lists as `NAME=VALUE`. The first assignment of a
    /// name takes precedence.
    pub(crate) fn with_variables<T>(assignments: &str, read: impl FnOnce(Variables<'_>) -> T) -> T {
        let find_value = |name: &str| {
            assignments.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(String::from)
        };
        read(Variables(&find_value))
    }

    fn detect_launch(assignments: &str) -> Option<Launch> {
        with_variables(assignments, Launch::detect).unwrap()
    }

    #[test]
    fn the_innermost_launcher_takes_precedence() {
        let step = format!("{SRUN} SLURM_STEP_ID=0 SLURM_STEP_NODELIST=r[2-3]n[07,09],login");
        assert!(detect_launch(&step).unwrap().derive_scheduler_address().unwrap().starts_with("r2n07:2"));
        for (inner_variables, expected) in [
            ("", ("srun", 9, 16, Topology::MultiHost)),
            // `srun --mpi=pmi2`, a batch script that exports a size, and a wrapper script that translates
            // the variables.
            ("PMI_SIZE=16 PMI_RANK=9", ("srun", 9, 16, Topology::MultiHost)),
            ("WORLD_SIZE=64", ("srun", 9, 16, Topology::MultiHost)),
            ("WORLD_SIZE=16 RANK=9", ("srun", 9, 16, Topology::MultiHost)),
            ("WORLD_SIZE=64 RANK=37", ("the launcher", 37, 64, Topology::Unknown)),
            ("WORLD_SIZE=64 NODE_RANK=9 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", ("Lightning", 37, 64, Topology::MultiHost)),
            ("PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2", ("mpirun", 1, 2, Topology::SingleHost)),
            (&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=3"), ("Open MPI", 0, 3, Topology::SingleHost)),
            (&format!("{TORCHRUN} RANK=3 LOCAL_WORLD_SIZE=2"), ("torchrun", 3, 4, Topology::MultiHost)),
        ] {
            let Launch { launcher, rank, size, topology, .. } =
                detect_launch(&format!("{step} {inner_variables}")).unwrap();
            assert_eq!((launcher, rank, size, topology), expected, "{inner_variables}");
        }
    }

    #[test]
    fn single_process_environments_are_not_launches() {
        for assignments in [
            SRUN,
            &format!("{SRUN} SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=4000"),
            "WORLD_SIZE=1 RANK=0",
            "LOCAL_RANK=-1",
            "RANK=8",
        ] {
            assert_eq!(detect_launch(assignments), None, "{assignments}");
        }
    }

    #[test]
    fn the_task_process_of_srun_pty_is_a_rank() {
        let task = format!("SLURM_PROCID=0 SLURM_TASK_PID={}", std::process::id());
        assert_eq!(detect_launch(&format!("{task} {SRUN} SLURM_STEP_ID=0 SLURM_PTY_PORT=4000")).unwrap().size, 16);
    }

    #[test]
    fn the_key_is_equal_across_ranks_and_differs_across_attempts() {
        let compute_key = |local_size: u32, rank: u32, run: &str, attempt: u32| {
            let file = format!("TORCHELASTIC_ERROR_FILE=/tmp/{run}/attempt_{attempt}/{rank}/error.json");
            let counts = format!("LOCAL_WORLD_SIZE={local_size} RANK={rank} TORCHELASTIC_RESTART_COUNT={attempt}");
            detect_launch(&format!("MASTER_ADDR={run} {TORCHRUN} {counts} {file}")).unwrap().key
        };
        assert_eq!(compute_key(4, 0, "a", 0), compute_key(4, 3, "a", 0));
        assert_ne!(compute_key(4, 0, "a", 0), compute_key(4, 0, "a", 1));
        assert_ne!(compute_key(4, 0, "a", 0), compute_key(4, 0, "b", 0));
        assert_eq!(compute_key(2, 0, "a", 1), compute_key(2, 3, "b", 0), "per-host values must not affect the key");
    }

    #[test]
    fn a_malformed_variable_is_named() {
        let cause = with_variables(&format!("{TORCHRUN} LOCAL_WORLD_SIZE=4 RANK=one"), Launch::detect).unwrap_err();
        assert!(cause.message().starts_with("RANK is \"one\""), "{cause}");
    }
}
