"""`state_dict`, checkpoints and serving."""

import copy
import io

import numpy as np
import pytest
import torch
from support import run_on_ranks, take_step
from torch import nn

import embersync
import embersync.torch as et

SEEN, UNSEEN = torch.arange(30), torch.arange(30, 40)
OPTIMIZERS = {
    "Adam": et.Adam,
    "AdamW": et.AdamW,
    "SparseAdam": et.SparseAdam,
    "momentum": lambda module, lr: et.SGD(module, lr, momentum=0.9),
    "RowwiseAdagrad": et.RowwiseAdagrad,
}
parametrize_key_spaces = pytest.mark.parametrize("rows", [40, None])


def build_model(rows, optimizer=et.AdamW, job=None):
    model = nn.Sequential(et.Embedding(rows, 3, job=job))
    return model, optimizer(model, lr=0.05)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.param_groups[0]["lr"] *= 0.9
        take_step(model(SEEN[step :: 3 + step]).sin().sum(), optimizer)
    return model(torch.cat([SEEN, UNSEEN])).detach()


def round_trip_through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@parametrize_key_spaces
@pytest.mark.parametrize("order", [1, -1], ids=["module first", "optimizer first"])
@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_dicts_resume_training(job, name, has_trained, order, rows):
    first, second = build_model(rows, OPTIMIZERS[name]), build_model(rows, OPTIMIZERS[name])
    train(*first, range(6))
    states = round_trip_through_file([component.state_dict() for component in first])
    if has_trained:
        take_step(second[0](UNSEEN).sum(), second[1])
    for component, state in list(zip(second, states, strict=True))[::order]:
        component.load_state_dict(state)
    torch.testing.assert_close(train(*second, range(6, 12)), train(*first, range(6, 12)), atol=1e-6, rtol=0)


@parametrize_key_spaces
def test_an_optimizers_state_keeps_the_weights(job, rows):
    model, optimizer = build_model(rows, et.Adam)
    train(model, optimizer, range(3))
    state = optimizer.state_dict()
    weights = train(model, optimizer, range(3))
    optimizer.load_state_dict(state)
    assert torch.equal(train(model, optimizer, []), weights) and model[0].table.steps == 3


@parametrize_key_spaces
def test_a_new_optimizer_resets_the_state(job, rows):
    (model, optimizer), (reference_model, new_optimizer) = build_model(rows), build_model(rows)
    train(model, optimizer, range(4))
    reference_model.load_state_dict(model.state_dict())
    torch.testing.assert_close(
        train(model, et.AdamW(model, lr=0.05), range(4)), train(reference_model, new_optimizer, range(4))
    )


@parametrize_key_spaces
def test_one_rank_takes_a_snapshot_and_all_load_it(rows):
    def run_rank(job):
        first, second = build_model(rows, job=job), build_model(rows, job=job)
        train(*first, range(4))
        if job.rank == 1:
            states.extend(component.state_dict() for component in first)
        job.barrier()
        for component, state in zip(second, states, strict=True):
            component.load_state_dict(state)
        torch.testing.assert_close(train(*second, range(4)), train(*first, range(4)))

    states = []
    run_on_ranks(2, run_rank)


def test_all_ranks_reject_invalid_weights_of_rank_0_and_continue():
    def run_rank(job):
        module, valid_weights = et.Embedding(2, 1, job=job), torch.ones(2, 1)
        for invalid_weights, message in (valid_weights / 0, "not finite"), (torch.ones(3, 1), r"not \(3, 1\)"):
            with pytest.raises(RuntimeError, match=message):
                module.load_state_dict({"weight": valid_weights if job.rank else invalid_weights})
        module.load_state_dict({"weight": valid_weights + job.rank})
        return module([0, 1]).tolist()

    assert run_on_ranks(2, run_rank) == [[[1], [1]]] * 2


def test_missing_table_state_raises(job):
    (ranged, optimizer), (hashed, _) = build_model(40), build_model(None)
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"0.snapshot".*Unexpected key.*"0.weight"'):
        hashed.load_state_dict(ranged.state_dict())
    with pytest.raises(RuntimeError, match=r"has the shape \(40, 3\), not \(41, 3\)"):
        ranged.load_state_dict({"0.weight": torch.ones(41, 3)})
    with pytest.raises(RuntimeError, match="snapshot"):
        hashed.load_state_dict({"0.snapshot": hashed.state_dict()["0.snapshot"][:-1]})
    assert list(et.Embedding(2**24 + 1, 64).state_dict()) == ["snapshot"]
    with et.tables_left_out():
        weights, state = ranged.state_dict(), optimizer.state_dict()
        ranged.load_state_dict(weights)
        optimizer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="Missing key"):
        ranged.load_state_dict(weights)
    with pytest.raises(embersync.MismatchError, match="no state for table 0"):
        optimizer.load_state_dict(state)


@parametrize_key_spaces
@pytest.mark.parametrize("builds_first", [True, False])
def test_a_checkpoint_resumes_bit_identically_under_another_seed(tmp_path, builds_first, rows):
    with embersync.connect() as job:
        (model, optimizer), unused = build_model(rows), et.Embedding(rows, 2)
        assert job.resume(tmp_path) is None
        train(model, optimizer, range(5))
        job.save(tmp_path, b"rank data")
        lr = optimizer.param_groups[0]["lr"]
        expected = train(model, optimizer, range(5, 9)), unused(SEEN)
    with embersync.connect(servers=3) as job:
        if not builds_first:
            job.load(tmp_path)
        (model, optimizer), unused = build_model(rows), et.Embedding(rows, 2)
        if builds_first:
            assert job.resume(str(tmp_path)) == [b"rank data"]
        optimizer.param_groups[0]["lr"] = lr
        torch.testing.assert_close((train(model, optimizer, range(5, 9)), unused(SEEN)), expected, atol=0, rtol=0)


def test_a_checkpoint_supports_serving_and_warm_starts(job, tmp_path):
    table = job.table("items", 4, optimizer=embersync.Adam(lr=0.1), init=embersync.Normal())
    table.push([-5], np.ones((1, 4)))
    job.step()
    job.save(tmp_path)
    checkpoint, ids = embersync.open(tmp_path), [[-5, 6]]
    frozen_table = checkpoint.table("items")
    assert (checkpoint.tables, checkpoint.ranks(), len(frozen_table), frozen_table.dim) == (["items"], [b""], 1, 4)
    np.testing.assert_array_equal(frozen_table.pull(ids), table.pull(ids))
    with embersync.local_jobs()[0] as other:
        warm_start_table = other.table("items", 4, optimizer=embersync.Sgd(lr=1))
        other.load_weights(tmp_path)
        np.testing.assert_array_equal(warm_start_table.pull(ids), table.pull(ids))
    with pytest.raises(embersync.InvalidError, match="nowhere"):
        embersync.open(tmp_path / "nowhere")


@pytest.mark.parametrize("source", ["from_pretrained", "copy_", "load_state_dict", "deepcopy"])
def test_ftrl_keeps_pretrained_weights_under_a_zero_gradient(job, source):
    weights = torch.full((2, 3), 0.7)
    module = et.Embedding.from_pretrained(weights, freeze=False)
    if source == "deepcopy":
        module = copy.deepcopy(module)
    elif source != "from_pretrained":
        module = et.Embedding(2, 3)
        module.weight.copy_(weights) if source == "copy_" else module.load_state_dict({"weight": weights})
    take_step(0 * module([0, 1]).sum(), et.Ftrl(module, lr=0.1))
    torch.testing.assert_close(module([0, 1]), weights)


def test_a_full_table_can_be_read_and_saved(tmp_path):
    with embersync.connect(max_memory=8 << 20) as job:
        module = et.Embedding(None, 32)
        optimizer, step_count = et.Adam(module), 0
        with pytest.raises(embersync.FullError):
            for ids in torch.arange(64 * 2048).reshape(64, 2048):
                take_step(module(ids).sum(), optimizer)
                step_count += 1
        assert step_count > 0 and (module.table.steps, len(module.table)) == (step_count, 2048 * step_count)
        ids, state = torch.arange(4096), module.state_dict()
        expected = module(ids).detach()
        job.save(tmp_path)
    np.testing.assert_array_equal(embersync.open(tmp_path).table("embedding-0").pull(ids), expected)
    with embersync.connect():
        module = et.Embedding(None, 32)
        module.load_state_dict(state)
        assert torch.equal(module(ids), expected)
