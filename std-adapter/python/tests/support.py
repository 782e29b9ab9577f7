"""Helpers for the tests that use torch."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import embersync
import embersync.torch


def run_on_ranks(worker_count, function):
    """Returns `function(job)` for each of `worker_count` ranks of a job, which run on one thread each."""

    def run_worker(job):
        with job:
            return function(job)

    with ThreadPoolExecutor(worker_count) as threads:
        return list(threads.map(run_worker, embersync.local_jobs(worker_count, servers=2, timeout=60)))


def get_positional_parameters(function):
    """Returns the names and defaults of the positional parameters of `function`."""
    arguments = inspect.signature(function).parameters.values()
    return [
        (parameter.name, parameter.default)
        for parameter in arguments
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]


def create_module_pair(kind="Embedding", rows=20, dim=4, **settings):
    """Returns a `torch.nn` module, and an `embersync.torch` module with the same weights."""
    reference = getattr(nn, kind)(rows, dim, **settings)
    module = getattr(embersync.torch, kind)(rows, dim, **settings)
    module.load_state_dict(reference.state_dict())
    return reference, module


def assert_same_weights(reference, module, tolerance=1e-6):
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)


class Model(nn.Module):
    """Uses one table twice, and pools another. It uses tanh, because ReLU amplifies rounding differences."""

    def __init__(self, library, sparse=False, **table_options):
        super().__init__()
        self.items = library.Embedding(200, 8, padding_idx=0, sparse=sparse, **table_options)
        self.tags = library.EmbeddingBag(50, 8, sparse=sparse, **table_options)
        self.dense = nn.Sequential(nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, items, tags, targets):
        rows = torch.cat([self.items(items[:, 0]), self.items(items[:, 1]), self.tags(tags)], dim=1)
        return nn.functional.mse_loss(self.dense(rows).squeeze(1), targets)

    def tables(self):
        return [*self.items.parameters(), *self.tags.parameters()]


def generate_batch(seed, size=16):
    """Returns skewed ids, so that some rows have no gradient for many steps."""
    generator = torch.Generator().manual_seed(seed)
    items = (torch.rand(size, 2, generator=generator) ** 3 * 200).long()
    tags = torch.randint(50, (size, 3), generator=generator)
    return items, tags, torch.sin(items.sum(dim=1) + tags[:, 0])


def concatenate_batches(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def take_step(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
