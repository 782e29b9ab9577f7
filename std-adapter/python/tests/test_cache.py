"""The look-ahead cache."""

import numpy as np
import pytest
import torch
from support import Model, generate_batch, run_on_ranks, take_step
from torch import nn

import embersync
import embersync.torch as et


@pytest.mark.parametrize("worker_count", [1, 2])
def test_cached_results_are_bit_identical(worker_count):
    initial_state = Model(nn).state_dict()

    def train(job, is_cached):
        model = Model(et, job=job)
        model.load_state_dict(initial_state)
        optimizer, batches = (
            et.Adam(model.tables(), lr=0.01),
            (generate_batch(100 * job.rank + step) for step in range(30)),
        )
        if is_cached:
            cache = job.cache([model.items, model.tags], rows=64, lookahead=3)
            batches = cache.ahead(batches, lambda batch: {model.items: batch[0], model.tags: batch[1]})
        for step, inputs in enumerate(batches):
            take_step(model(*inputs), optimizer)
            if step == 10:
                states = model.state_dict(), optimizer.state_dict()
            if step == 20:
                model.load_state_dict(states[0])
                optimizer.load_state_dict(states[1])
        if is_cached:
            assert cache.stats().fast_hits and cache.stats().misses
        return model.state_dict()

    uncached = run_on_ranks(worker_count, lambda job: train(job, is_cached=False))
    cached = run_on_ranks(worker_count, lambda job: train(job, is_cached=True))
    torch.testing.assert_close(cached, uncached, atol=0, rtol=0)


def test_batches_are_prefetched_and_a_break_unpins_them(job):
    table = job.table("t", 2, 100, optimizer=embersync.Sgd(lr=1))
    cache, source = job.cache([table], rows=50, lookahead=2), iter(np.arange(40).reshape(10, 4))
    for ids in cache.ahead(source, lambda ids: {table: ids}):
        table.pull(ids)
        assert cache.stats().pinned_slots >= 4
        break
    assert next(source)[0] == 12
    job.step()
    assert cache.stats().pinned_slots == 0
    with pytest.raises(IndexError, match="id -1 is outside"):
        list(cache.ahead([[1], [-1]], lambda ids: {table: ids}))
    cache.flush()
    cache.finish()
    assert table.pull([1]).tolist() == [[0, 0]]
