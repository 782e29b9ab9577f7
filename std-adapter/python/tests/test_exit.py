"""How a rank's exit ends the job. These tests need no torch, so they also run on the latest Python."""

import os
import subprocess
import sys
import textwrap
import threading

import pytest
from subprocesses import build_launch_command, build_python_command, run_command

import embersync


def build_two_rank_command(rank_1_exit_action):
    """Rank 1 runs `rank_1_exit_action` in `main` after one step, and rank 0 takes three steps."""
    return build_python_command(f"""
        import contextlib, os, sys, threading, embersync

        def run_in_thread(exit_action):
            def run():
                table.pull([0])
                exit_action()
            thread = threading.Thread(target=run, name="trainer")
            thread.start()
            thread.join()

        def main():
            for _ in range(1 if job.rank else 3):
                table.push([0], [[1]])
                job.step()
            if job.rank:
                {rank_1_exit_action}
            else:
                print("trained", table.pull(0))

        job = embersync.connect()
        table = job.table("t", 1, optimizer=embersync.Sgd(lr=2))
        try:
            sys.exit(main())
        finally:
            sys.stdout.flush()
    """)


@pytest.mark.parametrize(
    "exit_action",
    [
        "pass",
        "sys.exit(0)",
        "with contextlib.suppress(SystemExit): sys.exit(3)",
        "os.wait() if os.fork() else sys.exit(3)",
        "run_in_thread(sys.exit)",
        "threading.excepthook = id; threading.Thread(target=lambda: 1 / 0).start()",
    ],
)
def test_status_zero_finishes_the_job(exit_action):
    command = [*build_launch_command(2), *build_two_rank_command(exit_action)]
    # Since 3.12, Python warns of a fork in a process with threads.
    assert run_command(*command, PYTHONWARNINGS="ignore::DeprecationWarning") == "trained [-4.]\n"


def run_two_ranks(command):
    """Runs `command` as both ranks of a failing job, without a launcher that would see their statuses.

    Returns their outputs and statuses.
    """
    with pytest.raises(embersync.PeerLostError), embersync.Scheduler(workers=2, servers=2) as scheduler:
        environment = {**os.environ, "EMBERSYNC_SECRET": scheduler.secret, "EMBERSYNC_SCHEDULER": scheduler.address}
        options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes = [
            subprocess.Popen(
                [word.replace("connect()", f"connect(rank={rank}, hosts_shard=True, timeout=60)") for word in command],
                env=environment,
                **options,
            )
            for rank in range(2)
        ]
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    return outputs, [process.returncode for process in processes]


@pytest.mark.parametrize(
    ("exit_action", "expected_status", "expected_cause"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("return 4", 4, "its process exited with status 4"),
        ("sys.exit(3)", 3, "its process exited with status 3"),
        ("exit(5)", 5, "its process exited with status 5"),
        ("raise SystemExit('no')", 1, "its process exited with status 1"),
        ("with job: sys.exit('')", 1, "SystemExit('')"),
        ("run_in_thread(lambda: 1 / 0)", 1, "ZeroDivisionError('division by zero') in thread trainer"),
        ("threading.excepthook = id; run_in_thread(lambda: sys.exit(2))", 1, "SystemExit(2) in thread trainer"),
    ],
)
def test_any_other_exit_fails_the_job(exit_action, expected_status, expected_cause):
    outputs, statuses = run_two_ranks(build_two_rank_command(exit_action))
    assert f"worker 1 failed: {expected_cause}" in outputs[0] and "trained" not in outputs[0]
    assert statuses == [1, expected_status]


def test_a_shard_is_served_after_status_zero():
    with embersync.Scheduler(workers=2, servers=2) as scheduler:
        command = build_python_command(f"""
            import embersync
            embersync.connect({scheduler.address!r}, hosts_shard=True)
        """)
        process = subprocess.Popen(command, env={**os.environ, "EMBERSYNC_SECRET": scheduler.secret})
        with embersync.connect(scheduler.address, secret=scheduler.secret, hosts_shard=True, timeout=60) as job:
            table = job.table("t", 1, rows=8, optimizer=embersync.Sgd(lr=2))
            table.push(range(8), [[1]] * 8)
            job.step()
            # The step is applied only once the other rank has finished, in its exit handler.
            assert table.pull(range(8)).flatten().tolist() == [-1] * 8
    assert process.wait(60) == 0


def test_a_late_error_reaches_the_exit_status():
    with pytest.raises(embersync.PeerLostError), embersync.Scheduler(workers=2, servers=2) as scheduler:
        command = build_python_command(f"""
            import embersync
            embersync.connect({scheduler.address!r}, hosts_shard=True)
            print("leaving", flush=True)
        """)
        environment = {**os.environ, "EMBERSYNC_SECRET": scheduler.secret}
        process = subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        job = embersync.connect(scheduler.address, secret=scheduler.secret, hosts_shard=True, timeout=60)
        assert process.stdout.readline() == "leaving\n"
        job.fail("too late")
    assert "failed: too late" in process.communicate(timeout=60)[1] and process.returncode == 1


MULTIPROCESSING_SCRIPT = """
    import multiprocessing, sys, threading, embersync

    def train(job, exit_action):
        table = job.table("t", 1, rows=2, optimizer=embersync.Sgd(1.0))
        for step in range(4):
            if (job.rank, step) == (1, 2) and exit_action == "crash":
                raise RuntimeError("rank 1 crashed")
            table.push([0, 1], [[1.0], [1.0]])
            job.step()
        if job.rank == 0:
            print("trained", table.pull([0, 1]).sum(), flush=True)

    def run_rank(rank, address, secret, exit_action):
        job = embersync.connect(address, secret=secret, rank=rank, hosts_shard=True, timeout=60)
        if exit_action == "thread":
            threading.Timer(0.2, train, [job, exit_action]).start()
        else:
            train(job, exit_action)

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        with embersync.Scheduler(workers=2, servers=2) as scheduler:
            arguments = (scheduler.address, scheduler.secret, sys.argv[2])
            processes = [context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(2)]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            print("statuses", [process.exitcode for process in processes], flush=True)
"""


@pytest.mark.parametrize("exit_action", ["return", "thread", "crash"])
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_children_end_the_job(tmp_path, start_method, exit_action):
    script = tmp_path / "ranks.py"
    script.write_text(textwrap.dedent(MULTIPROCESSING_SCRIPT))
    output = run_command(sys.executable, script, start_method, exit_action, expected_status=int(exit_action == "crash"))
    if exit_action == "crash":
        assert "statuses [1, 1]" in output and "RuntimeError: rank 1 crashed" in output and "trained" not in output
    else:
        assert "statuses [0, 0]" in output and "trained -8.0" in output


def test_an_exit_with_unknown_status_fails_the_job_if_another_rank_steps_again():
    command = build_two_rank_command("job._native = WithoutExitStatus(job._native)")
    command[-1] = (
        textwrap.dedent("""
        class WithoutExitStatus:
            def __init__(self, native):
                self.finish_provisionally = native.finish_provisionally

            def end_with_exit_status(self):
                return False
    """)
        + command[-1]
    )
    outputs, statuses = run_two_ranks(command)
    assert "worker 1 exited after 1 steps without calling finish, and worker 0 stepped again" in outputs[0]
    assert statuses == [1, 1]


def test_an_uncaught_exception_fails_only_the_jobs_that_its_thread_used(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", reported.append)
    (used_job,), (unused_job,) = embersync.local_jobs(), embersync.local_jobs()
    thread = threading.Thread(target=lambda: used_job.table("t", 1) and 1 / 0)
    thread.start()
    thread.join()
    assert [arguments.exc_type for arguments in reported] == [ZeroDivisionError]
    unused_job.finish()
    with pytest.raises(embersync.PeerLostError, match="ZeroDivisionError"):
        used_job.finish()
