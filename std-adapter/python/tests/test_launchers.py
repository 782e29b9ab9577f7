"""Jobs under torchrun and Ray, and the examples."""

import re
import sys
import tempfile
from pathlib import Path

import ddp_training
import pytest
import torch
from subprocesses import EXAMPLES, ROOT, TORCHRUN, build_launch_command, build_python_command, parse_losses, run_command
from support import Model, concatenate_batches, generate_batch
from torch import nn


@pytest.mark.parametrize("kill_step", [0, 150], ids=["no failure", "a rank is killed"])
def test_two_ranks_match_one_process_that_has_both_batches(tmp_path, kill_step):
    torch.manual_seed(kill_step)
    model = Model(nn)
    torch.save(model.state_dict(), tmp_path / "initial.pt")
    ddp_training.train(
        model, torch.optim, lambda step: concatenate_batches([generate_batch(2 * step), generate_batch(2 * step + 1)])
    )

    restarts = f"--max-restarts={int(kill_step > 0)}"
    output = run_command(*TORCHRUN, "--nproc-per-node=2", restarts, ddp_training.__file__, tmp_path, kill_step)
    assert output.count("starts after step 100") == (2 if kill_step else 0)
    torch.testing.assert_close(torch.load(tmp_path / "final.pt"), model.state_dict(), atol=1e-4, rtol=0)


def test_torch_ranks_without_a_shared_job_raise(tmp_path):
    program = f"""
        import os, pytest, torch, embersync, embersync.torch as et
        rank = int(os.fork() == 0)
        private = embersync.local_jobs()[0]
        default_optimizer, private_optimizer = et.SGD(et.Embedding(5, 2)), et.SGD(et.Embedding(5, 2, job=private))
        torch.distributed.init_process_group("gloo", "{(tmp_path / "store").as_uri()}", rank=rank, world_size=2)
        private_optimizer.step()
        with pytest.raises(embersync.MismatchError, match=r"has 2 ranks.*torchrun"):
            default_optimizer.step()
        torch.distributed.barrier()
        os._exit(0 if rank else os.wait()[1] != 0)
    """
    run_command(*build_python_command(program))


def test_numpy_factorisation_learns():
    assert (
        parse_losses(run_command(*build_launch_command(2), sys.executable, EXAMPLES / "numpy_factorisation.py"))[-1]
        < 0.02
    )


def test_matrix_factorisation_learns():
    assert parse_losses(run_command(*TORCHRUN, "--nproc-per-node=2", EXAMPLES / "matrix_factorisation.py"))[-1] < 0.02


def test_dlrm_learns_and_resumes(tmp_path):
    documented_command = re.search(
        r"^torchrun (.*) (\S+) --checkpoint DIR$", (ROOT / "docs/python.md").read_text(), re.MULTILINE
    )
    command = [
        *TORCHRUN,
        *documented_command[1].split(),
        ROOT / documented_command[2],
        "--checkpoint",
        tmp_path,
        "--steps",
    ]
    first, second = parse_losses(run_command(*command, 100)), parse_losses(run_command(*command, 150))
    assert (len(first), len(second)) == (2, 1) and second[0] < 0.4


def test_dlrm_losses_are_equal_under_torchrun_and_ray():
    expected = parse_losses(run_command(*TORCHRUN, "--nproc-per-node=2", EXAMPLES / "dlrm.py", "--steps=100"))
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as directory:
        # These keep Ray on loopback. Without the file it queries cloud metadata services.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        loopback_variables = {
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        output = run_command(
            sys.executable,
            EXAMPLES / "dlrm_on_ray.py",
            "--steps=100",
            HOME=directory,
            RAY_TMPDIR=directory,
            # By default Ray lowers its workers' priority, so that they starve on a busy machine.
            RAY_worker_niceness="0",
            **loopback_variables,
        )
    assert parse_losses(output) == expected and expected[-1] < 0.4
