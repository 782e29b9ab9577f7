"""Checks that the ranks of a job, and those of torch, agree."""

import json

import torch.distributed as dist

from .. import Job, MismatchError


def check_same_on_all_ranks(job: Job, subject: str, description: object) -> None:
    """Raises `MismatchError` about `subject` on every rank unless all pass the same `description`. Collective."""
    if job._should_skip_collective():
        return
    texts = [str(part) for part in job.all_gather(json.dumps(description))]
    for rank, text in enumerate(texts):
        if text != texts[0]:
            raise MismatchError(
                f"ranks disagree on {subject}: rank 0 has {texts[0]} and rank {rank} has {text}."
                " Build modules and optimizers in the same order on every rank"
            )


def check_job_is_distributed(job: Job) -> None:
    """Raises `MismatchError` if torch has several ranks and `job`, unintentionally, has one."""
    if job.size > 1 or job._is_private or not (dist.is_available() and dist.is_initialized()):
        return
    if (size := dist.get_world_size()) > 1:
        raise MismatchError(
            f"torch.distributed has {size} ranks, but this process's job has 1, so each rank would train separate"
            " tables. Start them with torchrun, or pass embersync.connect the address of an embersync.Scheduler."
            " For tables that stay in one process, pass the modules job=embersync.local_jobs()[0]"
        )
