"""Checkpoint retention, the directory lock, and saves without memory."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import embersync

SAVE_SCRIPT = "import embersync, sys; embersync.connect().save(sys.argv[1])"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks and memory limits")


def run_script(source: str, directory: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", textwrap.dedent(source), str(directory)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_save_keeps_and_logs_another_runs_checkpoint(job: embersync.Job, tmp_path: Path) -> None:
    job.table("items", 2).assign(np.arange(5000), np.ones((5000, 2), np.float32))
    job.save(tmp_path)
    job.finish()
    script = """
        import embersync, sys
        job = embersync.connect()
        job.table("items", 2).assign([1], [[2.0, 2.0]])
        job.set_max_checkpoints(3)
        for _ in range(5):
            job.save(sys.argv[1])
    """
    result = run_script(script, tmp_path)
    paths = embersync.list_checkpoints(tmp_path)
    assert [len(embersync.open(path).table("items")) for path in paths] == [1, 1, 1, 5000], result.stderr
    assert len({embersync.open(path).run_id for path in paths}) == 2
    assert result.stderr.count(str(paths[-1])) == 1
    with embersync.connect() as resumed_job:
        resumed_job.load(paths[-1])
        assert len(resumed_job.open_table("items")) == 5000
        with pytest.raises(embersync.InvalidError, match="max_checkpoints"):
            resumed_job.set_max_checkpoints(0)


@linux_only
def test_forked_child_does_not_keep_the_lock_of_a_killed_parent(job: embersync.Job, tmp_path: Path) -> None:
    script = """
        import embersync, os, sys
        embersync.connect().save(sys.argv[1], b"parent")
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), str(tmp_path)]
    # Leaving the block closes standard input, which ends the child.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout is not None and parent.stdout.readline() == "forked\n"
        with pytest.raises(embersync.IoError, match="another job is writing"):
            job.resume(tmp_path)
        os.kill(parent.pid, signal.SIGKILL)
        assert job.resume(tmp_path) == [b"parent"]
        assert "another job is writing" in run_script(SAVE_SCRIPT, tmp_path).stderr


def test_copying_the_directory_keeps_the_lock(job: embersync.Job, tmp_path: Path) -> None:
    job.save(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    assert "another job is writing" in run_script(SAVE_SCRIPT, tmp_path / "run").stderr
    assert run_script(SAVE_SCRIPT, tmp_path / "backup").returncode == 0
    job.save(tmp_path / "run")


@linux_only
def test_save_without_address_space_raises_and_can_be_retried(tmp_path: Path) -> None:
    script = """
        import embersync, numpy as np, resource, sys
        job = embersync.connect()
        table = job.table("items", 64, optimizer=embersync.Adam(0.1))
        table.assign(np.arange(10_000), np.ones((10_000, 64), np.float32))
        rank_data, failure_count = bytes(8 << 20), 0
        initial_limits = resource.getrlimit(resource.RLIMIT_AS)
        for free_bytes in range(1 << 18, 64 << 20, 1 << 19):
            used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used_bytes + free_bytes, initial_limits[1]))
            try:
                job.save(sys.argv[1], rank_data)
                break
            except embersync.FullError:
                failure_count += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, initial_limits)
        print(failure_count)
    """
    result = run_script(script, tmp_path)
    assert result.returncode == 0 and int(result.stdout) > 0, result.stderr
    assert len(embersync.open(tmp_path).table("items")) == 10_000
