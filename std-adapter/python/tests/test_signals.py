"""Signals that arrive while a call waits."""

import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
from subprocesses import COMMAND, start_server

import embersync


def wait_for_step(job):
    table = job.table("t", 1, optimizer=embersync.Sgd(lr=1))
    job.step()
    table.pull([0])


@pytest.mark.parametrize("wait", [wait_for_step, embersync.Job.barrier, lambda job: job.all_reduce([1.0])])
def test_ctrl_c_aborts_a_wait_for_an_absent_worker(wait):
    job, absent_job = embersync.local_jobs(2, timeout=30)
    # A Python thread can send the signal only if the wait has released the GIL.
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        wait(job)
    with pytest.raises(embersync.Error, match="a signal interrupted"):
        absent_job.table("t", 1)


def test_ctrl_c_aborts_joining():
    with pytest.raises(KeyboardInterrupt), embersync.Scheduler(workers=2, servers=2) as scheduler:
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        embersync.connect(scheduler.address, secret=scheduler.secret, hosts_shard=True, timeout=30)


@contextmanager
def install_handler(signal_number, handler):
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


def test_a_signal_handler_cannot_use_the_waiting_job():
    job, _absent_job = embersync.local_jobs(2, timeout=30)
    with install_handler(signal.SIGUSR1, lambda *_: job.step()):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(RuntimeError, match="set a flag"):
            wait_for_step(job)


@contextmanager
def interrupt_during_wait(server_process, resume_delay=0.0, signal_count=1):
    """Suspends the server so that the block must wait, and expects `KeyboardInterrupt` from it.

    The server resumes `resume_delay` seconds after the last of `signal_count` handlers has raised.
    """
    handled = threading.Semaphore(0)

    def raise_interrupt(*_):
        handled.release()
        raise KeyboardInterrupt

    def send_signals():
        for _ in range(signal_count):
            time.sleep(0.2)
            signal.raise_signal(signal.SIGINT)
            handled.acquire(timeout=30)
        time.sleep(resume_delay)
        server_process.send_signal(signal.SIGCONT)

    server_process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server_process.pid, os.WSTOPPED)
    thread = threading.Thread(target=send_signals)
    with install_handler(signal.SIGINT, raise_interrupt), pytest.raises(KeyboardInterrupt):
        thread.start()
        yield
    thread.join()


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_job_can_be_saved_after_ctrl_c_in_any_call(tmp_path, is_cached):
    with start_server() as (scheduler, server), embersync.connect(scheduler.address, secret=scheduler.secret) as job:
        table = job.table("t", 1, optimizer=embersync.Sgd(lr=1))
        if is_cached:
            job.cache([table], rows=64)
        calls = [
            lambda: table.pull([1]),
            lambda: len(table),
            lambda: table.assign([2], [[5]]) or len(table),
            table.written,
            lambda: job.table("other", 1),
            lambda: job.save(tmp_path),
            lambda: job.load(tmp_path),
        ]
        for step, call in enumerate(calls):
            table.push([0], [[1]])
            job.step()
            if step == len(calls) - 1:
                job.save(tmp_path)
            # The first wait outlasts the period after which a wait for other workers is aborted.
            with interrupt_during_wait(server, resume_delay=0.0 if step else 2.5):
                call()
            job.save(tmp_path)
            assert embersync.open(tmp_path).table("t").pull([0]).item() == -1 - step


def test_a_second_ctrl_c_aborts_a_wait_for_a_server():
    with (
        pytest.raises(embersync.Error, match="a signal interrupted"),
        start_server(expected_status=1) as (scheduler, server),
    ):
        table = embersync.connect(scheduler.address, secret=scheduler.secret).table("t", 1)
        with interrupt_during_wait(server, resume_delay=4, signal_count=2):
            table.pull([0])
        embersync.connect().fail("already failed")


def test_ctrl_c_stops_the_command():
    command = [*COMMAND, "serve", "--bind", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert b"127.0.0.1" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) != 0
        finally:
            process.kill()
