"""`FieldEmbedding` compared with a `torch.nn.Embedding` for each field."""

import copy

import pytest
import torch
from support import take_step
from torch import nn

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")

SIZES = [3, 50, 1, 7]


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Adam"])
def test_training_matches_separate_modules(optimizer):
    reference = nn.ModuleList(nn.Embedding(size, 4) for size in SIZES)
    module = et.FieldEmbedding.from_pretrained([field.weight for field in reference], freeze=False)
    reference_optimizer = getattr(torch.optim, optimizer)(reference.parameters(), lr=0.05)
    table_optimizer = getattr(et, optimizer)(module, lr=0.05)
    for _ in range(20):
        ids = torch.stack([torch.randint(size, (2, 5)) for size in SIZES], dim=-1)
        original_ids = ids.clone()
        expected = torch.stack([field(ids[..., index]) for index, field in enumerate(reference)], dim=-2)
        output = module(ids)
        assert torch.equal(ids, original_ids)
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)
        take_step(expected.sin().sum(), reference_optimizer)
        take_step(output.sin().sum(), table_optimizer)
    torch.testing.assert_close(module.to_torch().state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def test_pull_and_deepcopy_apply_the_field_offsets():
    module, ids = et.FieldEmbedding(SIZES, 4), torch.zeros(6, 4, dtype=torch.int32).T.contiguous().T
    expected = module.state_dict()["weight"][[0, 3, 53, 54]].expand(6, 4, 4)
    for rows in et.pull((module, ids), (copy.deepcopy(module), ids.tolist())):
        assert torch.equal(rows, expected)
    assert module(ids[:0]).shape == (0, 4, 4)


@pytest.mark.parametrize("id_", [1, -1])
def test_an_id_outside_its_field_is_rejected(id_):
    with pytest.raises(IndexError, match=f"id {id_} is outside the 1 rows of field 2"):
        et.FieldEmbedding(SIZES, 4)([[0, 0, 0, 0], [2, 49, id_, 6]])


@pytest.mark.parametrize("ids", [0, [0], [[0]] * 4])
def test_ids_need_a_column_for_each_field(ids):
    with pytest.raises(embersync.InvalidError, match="the 4 fields"):
        et.FieldEmbedding(SIZES, 4)(ids)


def test_invalid_fields_are_rejected():
    for sizes in ([], [3, 0]):
        with pytest.raises(embersync.InvalidError, match="at least one field"):
            et.FieldEmbedding(sizes, 4)
    for matrices in ([], torch.eye(3), [torch.eye(2), torch.eye(3)]):
        with pytest.raises(embersync.InvalidError, match="matrices of one width"):
            et.FieldEmbedding.from_pretrained(matrices)
    with pytest.raises(NotImplementedError, match="int64"):
        et.FieldEmbedding.from_pretrained(torch.eye(2).long() for _ in range(2))


def test_rows_load_only_into_fields_of_the_same_sizes():
    saved, same, other = (et.FieldEmbedding(sizes, 2) for sizes in ([3, 7], [3, 7], [7, 3]))
    before = other.state_dict()
    same.load_state_dict(saved.state_dict())
    with pytest.raises(embersync.MismatchError, match=r"fields of \(7, 3\) rows, not of \(3, 7\)"):
        other.load_state_dict(saved.state_dict())
    torch.testing.assert_close([same.state_dict(), other.state_dict()], [saved.state_dict(), before])


def test_the_cache_applies_the_field_offsets(job):
    module = et.FieldEmbedding(SIZES, 4)
    cache = job.cache([module], rows=8)
    for ids in cache.ahead([torch.zeros(1, 4, dtype=torch.int64)], lambda ids: {module: ids}):
        module(ids)
    with pytest.raises(embersync.OutOfRangeError, match="field 2"):
        next(cache.ahead([[[0, 0, 1, 0]]], lambda ids: {module: ids}))
    assert cache.stats().misses == 4
