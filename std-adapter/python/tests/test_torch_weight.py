"""A module's `weight` and its `grad` used as tensors, compared with torch's."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_weights, create_module_pair, take_step
from torch import nn

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")
IDS = torch.tensor([1, 2, 2, 5])

INITIALIZERS = {
    "constant_": (0.5,),
    "sparse_": (0.5,),
    **dict.fromkeys(["eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_"], ()),
    **dict.fromkeys(["trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_"], ()),
}


@pytest.mark.parametrize("name", INITIALIZERS)
@pytest.mark.parametrize("get_target", [lambda weight: weight, lambda weight: weight.data], ids=["weight", "data"])
def test_every_initializer_works(name, get_target):
    reference, module = create_module_pair(rows=200, dim=30)
    unused_module = et.Embedding(200, 30)
    for layer in (reference, module, unused_module):
        torch.manual_seed(3)
        getattr(nn.init, name)(get_target(layer.weight), *INITIALIZERS[name])
    assert_same_weights(reference, module, 0)
    # A table without rows draws them from the same distribution when they are first read.
    expected, actual = (torch.std_mean(layer(torch.arange(200))) for layer in (reference, unused_module))
    torch.testing.assert_close(actual, expected, atol=float(expected[0].detach()) / 10, rtol=0)


LOSSES = {
    "penalty": lambda module: module.weight.square().sum() + module.weight.norm(),
    "softmax head": lambda module: (module(IDS) @ module.weight.T).logsumexp(dim=1).sum(),
    "concatenation": lambda module: torch.cat([module.weight, module.weight[3:]]).sin().sum(),
    "indexing": lambda module: module.weight[IDS].sin().sum(),
    "functional": lambda module: (F.embedding(IDS, module.weight, 2) * F.embedding(IDS, module.weight)).sum(),
    "detached": lambda module: (module.weight.detach()[IDS] * module(IDS)).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_match_torch(name):
    reference, module = create_module_pair(padding_idx=2)
    expected, loss = LOSSES[name](reference), LOSSES[name](module)
    for layer, value in (reference, expected), (module, loss):
        take_step(value, torch.optim.SGD(layer.parameters(), lr=0.1))
    torch.testing.assert_close((loss, module.weight.grad), (expected, reference.weight.grad))
    assert_same_weights(reference, module)


def replace_data(weight):
    weight.data = F.normalize(weight.data)
    weight.data *= 2


def descend_manually(weight):
    weight.grad[5].zero_()
    weight.grad.add_(1)
    weight -= 0.1 * weight.grad


WRITES = {
    "item": lambda weight: weight.data.__setitem__(0, 0),
    "view": lambda weight: weight[3].fill_(2),
    "data of a view": lambda weight: weight[3:].data.view(-1).add_(1),
    "foreach": lambda weight: torch._foreach_mul_([weight.detach()], 0.5),
    "out": lambda weight: torch.add(weight, 1, out=weight.data),
    "scalar copy": lambda weight: weight.copy_(torch.tensor(3.0)),
    "replacement": replace_data,
    "manual descent": descend_manually,
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_writes_reach_the_table(name, context):
    modules = create_module_pair()
    for module in modules:
        module(IDS).sum().backward()
        with context():
            WRITES[name](module.weight)
    assert_same_weights(*modules)


def test_metadata_needs_no_rows():
    module = et.Embedding(2**31, 64)
    weight = module.weight
    assert (weight.shape, len(weight), weight.numel(), weight.dim()) == ((2**31, 64), 2**31, 2**37, 2)
    assert weight is next(module.parameters()) and weight.to("cpu") is weight and "weight of table" in repr(weight)
    assert torch.optim.Adagrad(module.parameters()).state_dict()["state"][0]["snapshot"].numel() == 0
    with pytest.raises(embersync.FullError, match=r"sum on a weight is limited to tables of 4294967296 bytes"):
        weight.sum()


def test_a_write_that_cannot_reach_the_table_raises():
    module = et.Embedding(9, 2)
    row, saved_weights = module.weight.data[1], module.state_dict()["weight"]
    for array in (np.asarray(module.weight.detach()), saved_weights.numpy()):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    take_step(module(IDS).sum(), et.SGD(module, lr=1))
    expected = module(IDS)
    for stale_tensor in (row, saved_weights):
        with pytest.raises(embersync.InvalidError, match="have changed since it was made"):
            stale_tensor.zero_()
    hashed_module = et.Embedding(None, 2)
    with pytest.raises(ValueError, match="snapshot"):
        hashed_module.state_dict()["snapshot"].zero_()
    assert torch.equal(module(IDS), expected)


def test_averages_of_weights_match_torch():
    results = []
    for module in create_module_pair():
        moving_average, average = copy.deepcopy(module), torch.optim.swa_utils.AveragedModel(module)
        optimizer, average_state = torch.optim.SGD(module.parameters(), lr=0.1), moving_average.state_dict()
        for _ in range(3):
            take_step(module(IDS).sum(), optimizer)
            average.update_parameters(module)
            average_state["weight"].mul_(0.5).add_(module.state_dict()["weight"], alpha=0.5)
        results.append((moving_average(IDS), average(IDS)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_sets_the_output_type_and_keeps_the_rows(dtype):
    reference, module = create_module_pair()
    module.to(dtype).weight.data[0] = 0
    assert module(IDS).dtype == module.weight.dtype == (module.weight + 1).dtype == dtype
    assert torch.equal(module.float()(IDS), reference(IDS)) and not module([0]).any()


def test_one_seed_gives_the_same_weights_twice():
    def build_model():
        torch.manual_seed(0)
        return nn.Sequential(et.Embedding(9, 2), et.Embedding(9, 2))

    first, second = build_model(), build_model()
    assert_same_weights(first, second, 0)
    assert not torch.equal(first[0](IDS), first[1](IDS))


def test_a_hashed_module_reads_unseen_ids_as_zeros_in_eval_mode():
    for module, ids in (et.Embedding(None, 2), [1, 2**40]), (et.EmbeddingBag(None, 2), [[1], [2**40]]):
        take_step(module(ids[:1]).sum(), torch.optim.SGD(module.parameters()))
        training_rows, rows = module(ids), module.eval()(ids)
        assert training_rows.all() and torch.equal(rows[0], training_rows[0]) and not rows[1].any()


def test_data_that_is_kept_survives_an_assignment_of_data():
    """A moving average swaps its weights in for evaluation, and restores the trained ones, in this way."""
    results = []
    for module in create_module_pair():
        optimizer, average = torch.optim.Adam(module.parameters(), lr=0.1), module.weight.data.clone()
        for _ in range(3):
            take_step(module(IDS).sin().sum(), optimizer)
            average = average.lerp(module.weight.data, 0.5)
            backup, module.weight.data = module.weight.data, average
            results.append(module(IDS).detach())
            module.weight.data = backup
        results.append(module(IDS).detach())
    torch.testing.assert_close(results[:4], results[4:])


@pytest.mark.parametrize("library", [torch.optim, et])
def test_a_grad_that_is_kept_survives_zero_grad(library):
    modules = create_module_pair()
    for module, optimizers in zip(modules, (torch.optim, library), strict=True):
        optimizer, gradients = optimizers.SGD(module.parameters(), lr=0.1), []
        for ids in (IDS, IDS + 1):
            module(ids).sin().sum().backward()
            gradients.append(module.weight.grad)
            optimizer.zero_grad()
        for gradient in (gradients[0], gradients[0] - 3 * gradients[1]):
            module.weight.grad = gradient
            optimizer.step()
    assert_same_weights(*modules)


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_raises_before_and_after_conversion(method):
    reference, module = create_module_pair()
    getattr(reference.weight, method)(print)
    with pytest.raises(NotImplementedError, match="its weight has a gradient hook"):
        et.convert(reference)
    with pytest.raises(NotImplementedError, match=f"{method} does not support table"):
        getattr(module.weight, method)(print)


def test_gradients_that_are_never_cleared_have_bounded_memory():
    """The second optimizer of a fine-tuning run omits the table, and the table is not frozen."""
    modules, head = create_module_pair(), nn.Parameter(torch.ones(4))
    for module in modules:
        take_step(module(IDS).sum(), torch.optim.SGD(module.parameters()))
        optimizer = torch.optim.SGD([head], lr=0)
        for step in range(300):
            take_step((module(IDS + step % 3) * head).sum(), optimizer)
    assert len(modules[1]._binding.gradients) <= 129
    assert torch.equal(modules[0].weight.grad, modules[1].weight.grad)


def test_tables_outside_a_model_have_the_initial_values_of_the_first_release():
    """That release named them `embedding-N`, and the values of a named table have not changed."""

    def read_last_table(name, job):
        torch.manual_seed(1)
        modules = [et.Embedding(9, 2, job=job), et.Embedding(9, 2, job=job), et.Embedding(9, 2, name=name, job=job)]
        return modules[-1](IDS).detach()

    expected = read_last_table("embedding-2", None)
    with embersync.local_jobs()[0] as job:
        torch.manual_seed(2)
        earlier_module = et.Embedding(9, 2, job=job)
        assert all(torch.equal(read_last_table(None, job), expected) for _ in range(2))
        assert not torch.equal(earlier_module(IDS), expected)
