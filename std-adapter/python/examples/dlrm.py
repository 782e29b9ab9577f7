"""A click model in the style of DLRM, on generated data: hashed tables of bags, and dense layers around them.

    python dlrm.py
    torchrun --nproc-per-node 2 --max-restarts 3 dlrm.py --checkpoint DIR

With a checkpoint, running it again resumes. dlrm_on_ray.py runs it under Ray.
"""

import argparse
import io
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import embersync
import embersync.torch

FIELD_COUNT, DENSE_FEATURE_COUNT, BAG_SIZE, DIM, BATCH_SIZE, SAVE_INTERVAL = 4, 8, 3, 16, 256, 50


class Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fields = nn.ModuleList(
            embersync.torch.EmbeddingBag(None, DIM, mode="sum", name=f"field-{field}", init=embersync.Normal(0.05))
            for field in range(FIELD_COUNT)
        )
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURE_COUNT, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + FIELD_COUNT * (FIELD_COUNT + 1) // 2, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense_features: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(dense_features)
        pooled = embersync.torch.pull(*zip(self.fields, ids, strict=True))
        vectors = torch.stack([dense, *pooled], dim=1)
        first, second = torch.triu_indices(FIELD_COUNT + 1, FIELD_COUNT + 1, offset=1)
        products = (vectors @ vectors.mT)[:, first, second]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


def generate_batch(seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dense features, a bag of ids for each field, and clicks that depend on both."""
    generator = torch.Generator().manual_seed(seed)
    dense_features = torch.randn(BATCH_SIZE, DENSE_FEATURE_COUNT, generator=generator)
    values = torch.randint(100, (FIELD_COUNT, BATCH_SIZE, BAG_SIZE), generator=generator)
    logits = dense_features[:, 0] + (2 * (values % 2) - 1).sum(dim=(0, 2))
    # Any int64 is an id, so features can be hashed without regard to a table's size.
    return dense_features, values * 0x5851F42D4C957F2D, torch.bernoulli(logits.sigmoid(), generator=generator)


def start_process_group() -> None:
    """Torchrun's store keeps the keys of earlier attempts, so each attempt uses its own key prefix."""
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group("gloo", store=dist.PrefixStore(f"attempt-{attempt}", store), rank=rank, world_size=size)


def save_checkpoint(job: embersync.Job, directory: str, step: int, components: list[Any]) -> None:
    """Saves the tables to `directory`, with `step` and the state of `components` as rank 0's data."""
    rank_data = io.BytesIO()
    if job.rank == 0:
        with embersync.torch.tables_left_out():
            torch.save((step, [component.state_dict() for component in components]), rank_data)
    job.save(directory, rank_data.getvalue())


def resume_checkpoint(job: embersync.Job, directory: str, components: list[Any]) -> int:
    """Loads the checkpoint in `directory` if there is one, and returns the number of completed steps."""
    saved = job.resume(directory)
    if saved is None:
        return 0
    step, states = torch.load(io.BytesIO(saved[0]))
    with embersync.torch.tables_left_out():
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)
    return step


def train(steps: int, checkpoint: str | None = None) -> None:
    with embersync.connect() as job:
        torch.manual_seed(0)
        model: nn.Module = Dlrm()
        optimizers = [
            torch.optim.Adam(embersync.torch.dense_parameters(model), lr=3e-3),
            embersync.torch.RowwiseAdagrad(model, lr=0.1),
        ]
        components = [model, *optimizers]
        completed_steps = resume_checkpoint(job, checkpoint, components) if checkpoint else 0
        if job.size > 1:
            start_process_group()
            model = nn.parallel.DistributedDataParallel(model)

        for step in range(completed_steps + 1, steps + 1):
            dense_features, ids, clicks = generate_batch(step * job.size + job.rank)
            loss = nn.functional.binary_cross_entropy_with_logits(model(dense_features, ids), clicks)
            model.zero_grad()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            if step % SAVE_INTERVAL == 0:
                if checkpoint:
                    save_checkpoint(job, checkpoint, step, components)
                if job.rank == 0:
                    print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if job.size > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", help="a directory to save to and resume from")
    arguments = parser.parse_args()
    train(arguments.steps, arguments.checkpoint)
