"""Helpers that start processes. They need no torch."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import embersync

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "std-adapter/python/examples"
COMMAND = [sys.executable, "-m", "embersync"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def run_command(*command, expected_status=0, cwd=None, timeout=300, **variables):
    """Runs `command` with the environment `variables`, checks its exit status, and returns stdout and stderr."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(list(map(str, command)), env=environment, cwd=cwd, timeout=timeout, **options)
    assert result.returncode == expected_status, result.stdout
    return result.stdout


def build_python_command(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def build_launch_command(worker_count):
    return [*COMMAND, "launch", "--workers", worker_count, "--servers", 1, "--"]


def parse_losses(output):
    """Returns the losses in an example's `output`."""
    return [float(line.split("loss ")[1].split()[0]) for line in output.splitlines() if ": loss " in line]


@contextmanager
def start_server(expected_status=0):
    """Yields the scheduler of a job of one worker, and the process of its only server."""
    with embersync.Scheduler(workers=1, servers=1) as scheduler:
        environment = {**os.environ, "EMBERSYNC_SECRET": scheduler.secret}
        process = subprocess.Popen([*COMMAND, "serve", "--scheduler", scheduler.address], env=environment)
        try:
            yield scheduler, process
            assert process.wait(30) == expected_status
        finally:
            process.kill()
            process.wait()
