"""Starting or joining this process's job."""

import math
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from . import _native
from ._errors import InvalidError
from ._exit import ExitHandler
from ._job import Job
from ._placeholder import PlaceholderJob, is_importing_parent_script


@dataclass(frozen=True)
class JobOptions:
    """The settings of a job. None selects the default."""

    threads: int | None = None
    servers: int | None = None
    staleness: float | None = None
    max_memory: int | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value >= 0:
                raise InvalidError(f"{name} must be >= 0, got {value}")
        if self.staleness not in (None, math.inf) and self.staleness != int(self.staleness or 0):
            raise InvalidError(f"staleness must be a whole number of steps, got {self.staleness}")


@dataclass(frozen=True)
class ClusterOptions:
    """The address of a job of several processes, and this process's role in it."""

    address: str | None = None
    server: str | None = None
    secret: str | None = field(default=None, repr=False)
    rank: int | None = None
    hosts_shard: bool = False
    reader: bool = False


class _Process:
    """Holds the job that `connect` returned until the interpreter exits."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.job: Job | None = None
        # The calls that modules deferred until the job starts, in order, and those modules' table names.
        self.deferred_calls: list[Callable[[Job], None]] = []
        self.deferred_table_names: set[str] = set()
        self._exit_handler: ExitHandler | None = None

    def start_job(self, cluster_options: ClusterOptions, options: JobOptions) -> Job:
        membership = _native.find_membership(cluster_options) if is_importing_parent_script() else None
        if membership is not None:
            self.job = PlaceholderJob(*membership)
            return self.job
        is_local = not cluster_options.reader and _native.find_membership(cluster_options) is None
        self.job = Job(_native.connect(cluster_options, options), is_local=is_local)
        if self.job.size == 1:
            # Ranks that Lightning starts from this process can never join this job. They read this variable and fail.
            os.environ["EMBERSYNC_STANDALONE_PID"] = str(os.getpid())
        if self._exit_handler is not None:
            self._exit_handler.unregister()
        self._exit_handler = ExitHandler(self.job)
        calls, self.deferred_calls, self.deferred_table_names = self.deferred_calls, [], set()
        try:
            for call in calls:
                call(self.job)
        except BaseException as cause:
            # The remaining modules would have no table or no pretrained weights.
            self.job.fail(repr(cause))
            raise
        return self.job


_process = _Process()


def connect(
    address: str | None = None,
    *,
    server: str | None = None,
    secret: str | None = None,
    rank: int | None = None,
    hosts_shard: bool = False,
    reader: bool = False,
    threads: int | None = None,
    servers: int | None = None,
    staleness: float | None = None,
    max_memory: int | None = None,
    timeout: float | None = None,
) -> Job:
    """Returns this process's job, and starts or joins one if it has none.

    It joins the job at `address`, or else the launcher's, or else starts one in this process. Exit status 0 finishes
    the job, and any other status fails it.

    Args:
        address: The scheduler's `HOST:PORT`.
        server: Instead of `address`, the address of a server without a scheduler.
        secret: The shared secret that authenticates members; by default `EMBERSYNC_SECRET`.
        rank: The rank to request; by default the launcher's, or the lowest free rank.
        hosts_shard: Whether this worker is also the server of its rank, as it is under a launcher.
        reader: Joins a running job only to pull. A reader never blocks or fails the job.
        threads: The number of threads that process the shards of a large call.
        servers: The number of shards of a job in this process; by default `threads`.
        staleness: None for synchronous steps; else how many steps a worker may lead the slowest, up to `math.inf`.
        max_memory: The memory limit of this process's shards, in bytes.
        timeout: The number of seconds to wait for live peers.

    Raises:
        InvalidError: A setting is invalid, or is given while this process has a job.
    """
    cluster_options = ClusterOptions(address, server, secret, rank, hosts_shard, reader)
    options = JobOptions(threads, servers, staleness, max_memory, timeout)
    has_settings = cluster_options != ClusterOptions() or options != JobOptions()
    with _process.lock:
        job = _process.job
        if job is None or job._has_ended or (has_settings and isinstance(job, PlaceholderJob)):
            return _process.start_job(cluster_options, options)
    job._native.check_process()
    if has_settings:
        raise InvalidError("this process already has a job: finish it, or pass the settings to the first connect")
    return job


def connect_unless_launch_is_pending() -> Job | None:
    """Returns `connect()`, or None if the other ranks may not have been started yet.

    Lightning's built-in launcher starts them in `Trainer.fit`, after the first process has built its model.
    """
    uses_lightning = any(name in sys.modules for name in ("lightning", "lightning_fabric", "pytorch_lightning"))
    has_job = _process.job is not None and not _process.job._has_ended
    if uses_lightning and not has_job and not is_importing_parent_script():
        # That launcher sets NODE_RANK and LOCAL_RANK, where others set RANK.
        is_lightning_launcher = "NODE_RANK" in os.environ and "RANK" not in os.environ
        if is_lightning_launcher or _native.find_membership(ClusterOptions()) is None:
            return None
    return connect()


def call_when_connected(job: Job | None, call: Callable[[Job], None]) -> None:
    """Calls `call(job)` now or, if `job` is None, when `connect` starts this process's job."""
    if job is None:
        _process.deferred_calls.append(call)
    else:
        call(job)


def get_deferred_table_names() -> set[str]:
    """Returns the mutable set of table names that modules have reserved before this process's job has started."""
    return _process.deferred_table_names


def local_jobs(
    workers: int = 1,
    *,
    threads: int | None = None,
    servers: int | None = None,
    staleness: float | None = None,
    max_memory: int | None = None,
    timeout: float | None = None,
) -> list[Job]:
    """Starts a job of `workers` workers in this process, ignoring any launcher, and returns a handle for each thread.

    The other arguments are those of `connect`. Each handle must be finished.
    """
    options = JobOptions(threads, servers, staleness, max_memory, timeout)
    return [Job(job, is_private=True, is_local=workers == 1) for job in _native.local_jobs(workers, options)]
