"""A module whose table has reached the memory limit."""

from pathlib import Path

import pytest
import torch

import embersync
import embersync.torch as et

BATCH_SIZE = 512


def test_a_full_table_can_be_read_and_saved(tmp_path: Path) -> None:
    ids = torch.arange(4 * BATCH_SIZE)
    with embersync.connect(max_memory=4 << 20) as job:
        module = et.Embedding(None, 32, job=job)
        optimizer = et.Adam([module])
        with pytest.raises(MemoryError, match="out of memory"):
            for step in range(100):
                optimizer.zero_grad()
                expected = module(ids).detach().clone()
                module(torch.arange(BATCH_SIZE) + BATCH_SIZE * step).sum().backward()
                optimizer.step()
        assert torch.equal(module(ids), expected)
        assert module.state_dict()
        job.save(tmp_path)

    with embersync.connect() as job:
        module = et.Embedding(None, 32, job=job)
        module(ids)
        job.load(tmp_path)
        assert torch.equal(module(ids), expected)
