"""A rank of test_launchers.py: `ddp_training.py DIRECTORY STEP` kills rank 1 in that step of the first attempt."""

import os
import signal
import sys
from pathlib import Path

import torch
from subprocesses import EXAMPLES
from support import Model, generate_batch, take_step

import embersync
import embersync.torch as et

sys.path.append(str(EXAMPLES))
import dlrm

STEPS = 300


def train(
    model,
    library,
    get_batch,
    resume=lambda components: 0,
    after_step=lambda step, components: None,
    wrap_model=lambda model: model,
):
    table_optimizer, dense_optimizer = (
        library.Adam(model.tables(), lr=0.01),
        torch.optim.Adam(model.dense.parameters(), lr=3e-3),
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(table_optimizer, STEPS)
    components = [model, table_optimizer, dense_optimizer, scheduler]
    completed_steps, wrapped_model = resume(components), wrap_model(model)
    print(f"starts after step {completed_steps}", flush=True)
    for step in range(completed_steps + 1, STEPS + 1):
        take_step(wrapped_model(*get_batch(step)), table_optimizer, dense_optimizer)
        scheduler.step()
        after_step(step, components)


def main(directory, kill_step):
    job, checkpoint = embersync.connect(), directory / "checkpoint"
    dlrm.start_process_group()

    def after_step(step, components):
        if step % 100 == 0:
            dlrm.save_checkpoint(job, checkpoint, step, components)
        if (step, job.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (kill_step, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)

    def wrap_model(model):
        options = {"gradient_as_bucket_view": True, "find_unused_parameters": True} if kill_step else {}
        return torch.nn.parallel.DistributedDataParallel(model, **options)

    model = Model(et)
    model.load_state_dict(torch.load(directory / "initial.pt"))
    train(
        model,
        et,
        lambda step: generate_batch(2 * step + job.rank),
        lambda components: dlrm.resume_checkpoint(job, checkpoint, components),
        after_step,
        wrap_model,
    )
    if job.rank == 0:
        torch.save(model.state_dict(), directory / "final.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
