"""Converted models in Lightning, Hugging Face's `Trainer`, Accelerate and FSDP2. trainer_runs.py has the assertions."""

import sys
from pathlib import Path

from subprocesses import TORCHRUN, run_command

SCRIPT = Path(__file__).with_name("trainer_runs.py")
# The trainers must not contact a model hub or a metrics service.
VARIABLES = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def test_trainers_match_torch_on_one_rank(tmp_path):
    assert run_command(sys.executable, SCRIPT, tmp_path, **VARIABLES).count("matches on 1 ranks") == 3


def test_trainers_match_torch_on_two_ranks(tmp_path):
    output = run_command(*TORCHRUN, "--nproc-per-node=2", SCRIPT, tmp_path, **VARIABLES)
    assert output.count("matches on 2 ranks") == 2 * 4
