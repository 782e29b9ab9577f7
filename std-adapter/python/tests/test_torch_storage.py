"""`storage="cuda"`. Without a GPU, the kernels run on the emulator, whose memory is that of CPU tensors."""

import runpy

import pytest
import torch
from subprocesses import ROOT

import embersync
import embersync.torch as et
from embersync.torch import _storage

CHECKS = runpy.run_path(str(ROOT / "tests/gpu/checks.py"))["PORTABLE_CHECKS"]


@pytest.fixture
def device(monkeypatch):
    devices = torch.device("cpu"), embersync._native.Device.emulate(1 << 28)
    monkeypatch.setattr(_storage, "open_device", lambda index: devices)
    return devices[0]


@pytest.mark.parametrize("check", CHECKS)
def test_results_match_host_memory(check, device):
    check(device)


def test_learned_weights_and_frozen_tables(device):
    results = []
    for storage in ("cpu", "cuda"):
        torch.manual_seed(0)
        job = embersync.local_jobs()[0]
        bags = et.EmbeddingBag(9, 4, mode="sum", include_last_offset=True, storage=storage, job=job)
        frozen = et.Embedding.from_pretrained(torch.randn(9, 4), storage=storage, job=job)
        ids, weights = torch.tensor([1, 8, 1]), torch.rand(3, requires_grad=True)
        pooled, rows = et.pull((bags, ids, torch.tensor([0, 2, 3]), weights), (frozen, ids))
        optimizer = et.SGD(bags, lr=1.0)
        pooled.square().sum().backward()
        optimizer.step()
        assert not rows.requires_grad
        results.append((rows.tolist(), weights.grad.tolist(), bags.table.digest()))
        job.finish()
    assert results[0] == results[1]


def test_a_table_that_was_loaded_into_host_memory_is_rejected(device, job, tmp_path):
    job.table("items", 4, 9)
    job.save(tmp_path)
    job.load(tmp_path)
    with pytest.raises(embersync.InvalidError, match="was loaded into host memory"):
        et.Embedding(9, 4, name="items", storage="cuda")([0])


def test_invalid_or_unavailable_storage_is_an_error(job):
    with pytest.raises(embersync.InvalidError, match="storage must be 'cpu', 'cuda' or 'cuda:N', got 'gpu'"):
        et.Embedding(9, 4, storage="gpu")
    with pytest.raises(embersync.Error, match=r"CUDA is unavailable|there is no CUDA device 99"):
        et.Embedding(9, 4, storage="cuda:99")([0])
    assert et.Embedding(9, 4)([0]).shape == (1, 4)
