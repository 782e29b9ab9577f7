"""Modules compared with their counterparts in `torch.nn`."""

import copy
import gc
import weakref

import pytest
import torch
from support import assert_same_weights, create_module_pair, get_positional_parameters, take_step
from torch import nn
from torch.func import functional_call

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")


def assert_same_step(modules, *arguments):
    """Asserts that both `modules` return the same output for `arguments`, and have the same weights after a step."""
    reference, module = modules
    expected, output = reference(*arguments), module(*arguments)
    torch.testing.assert_close(output, expected)
    factors = torch.randn(output.shape)
    take_step((expected * factors).sum(), torch.optim.SGD(reference.parameters(), lr=1))
    take_step((output * factors).sum(), et.SGD(module, lr=1))
    assert_same_weights(reference, module, 1e-5)


GRID = torch.arange(24).reshape(2, 3, 4) % 5


@pytest.mark.parametrize("padding", [None, 3, -20])
@pytest.mark.parametrize("ids", [GRID, GRID.int().mT, GRID[:0], torch.tensor(3), torch.full((2, 2), 3)])
def test_embedding(ids, padding):
    assert_same_step(create_module_pair(padding_idx=padding), ids)


def test_ids_need_not_be_a_tensor_of_int64():
    _, module = create_module_pair()
    for ids in (GRID.tolist(), GRID.numpy(), GRID.to(torch.uint8), GRID.short(), GRID.to(torch.uint64)):
        assert torch.equal(module(ids), module(GRID))


BAGS = [([1, 3, 3, 2, 1], [0, 0, 2, 3, 5]), ([3, 3], [0, 1]), ([], [0, 0])]


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("has_last_offset", [False, True])
@pytest.mark.parametrize(("ids", "offsets"), BAGS)
def test_bags(ids, offsets, has_last_offset, padding, mode):
    modules = create_module_pair("EmbeddingBag", mode=mode, padding_idx=padding, include_last_offset=has_last_offset)
    assert_same_step(
        modules, torch.tensor(ids, dtype=torch.int64), torch.tensor(offsets + [len(ids)] * has_last_offset)
    )
    # With 2-D ids this option has no meaning, but makes PyTorch 2.8 drop the last bag.
    modules[0].include_last_offset = False
    assert_same_step(modules, GRID[0].T)


def test_a_batch_can_have_no_bags():
    _, module = create_module_pair("EmbeddingBag")
    for output in (module([], []), module(GRID[0, :0])):
        assert output.shape == (0, 4)
        take_step(output.sum(), et.SGD(module))


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("learned", [False, True])
def test_per_sample_weights(learned, padding):
    modules = create_module_pair("EmbeddingBag", mode="sum", padding_idx=padding)
    weights = torch.randn(3, 4, requires_grad=learned)
    assert_same_step(modules, GRID[0], None, weights)
    if learned:
        expected, actual = (torch.autograd.grad(bag(GRID[0], None, weights).square().sum(), weights) for bag in modules)
        torch.testing.assert_close(actual, expected)


def test_initial_values_follow_torchs_distribution_and_seed():
    def get_initial_rows(seed):
        torch.manual_seed(seed)
        with embersync.local_jobs()[0] as job:
            return [et.Embedding(1000, 50, padding_idx=7, job=job).state_dict()["weight"] for _ in range(2)]

    (first, second), (repeated, _), (other, _) = get_initial_rows(1), get_initial_rows(1), get_initial_rows(2)
    assert abs(first.mean()) < 0.02 and abs(first.std() - 1) < 0.02 and not first[7].any()
    assert torch.equal(first, repeated) and not torch.equal(first, other) and not torch.equal(first, second)


def test_torch_initializers_set_the_initial_values():
    narrow, xavier, zeros = (et.Embedding(500, 100) for _ in range(3))
    nn.init.normal_(narrow.weight, mean=3, std=0.1)
    nn.init.xavier_uniform_(xavier.weight)
    zeros.weight.data.zero_()
    ids = torch.arange(500)
    assert abs(narrow(ids).mean() - 3) < 0.01 and abs(narrow(ids).std() - 0.1) < 0.01
    assert 0.099 < xavier(ids).max() <= 0.1 and not zeros(ids).any()
    (hashed := et.Embedding(None, 2))([1])
    with pytest.raises(ValueError, match="only before its first lookup"):
        nn.init.ones_(hashed.weight)
    zeros.weight.data.copy_(torch.ones(500, 100))
    assert zeros(ids).all()
    zeros.weight.data.copy_(narrow.weight.data)
    assert torch.equal(zeros(ids), narrow(ids))


def test_a_hashed_table_accepts_any_int64():
    module, ids = et.Embedding(None, 3, padding_idx=-1), torch.tensor([-(2**63), -1, 0, 2**63 - 1])
    before = module(ids).detach()
    take_step(module(ids).sum(), et.SGD(module, lr=1))
    torch.testing.assert_close(before - module(ids), torch.tensor([[1.0], [0], [1], [1]]).expand(4, 3))
    assert not before[1].any()


@pytest.mark.parametrize("kind", [et.Embedding, et.EmbeddingBag])
def test_weights_convert_from_and_to_torch(kind):
    weights = torch.randn(6, 3)
    frozen, trainable = kind.from_pretrained(weights, padding_idx=2), kind.from_pretrained(weights, freeze=False)
    assert not frozen(GRID[0]).requires_grad and trainable(GRID[0]).requires_grad
    converted = frozen.to_torch()
    assert torch.equal(converted.weight, weights) and torch.allclose(converted(GRID[0]), frozen(GRID[0]))


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("method", ["__init__", "from_pretrained"])
def test_signatures_match_torch(kind, method):
    assert get_positional_parameters(getattr(getattr(et, kind), method)) == get_positional_parameters(
        getattr(getattr(nn, kind), method)
    )


def test_modules_never_share_rows_implicitly():
    named = et.Embedding(5, 2, name="embedding-1")
    model = nn.Sequential(et.Embedding(5, 2))
    model_copy = copy.deepcopy(model)
    assert_same_weights(model, model_copy, 0)
    take_step(model_copy(GRID).sum(), et.SGD(model_copy, lr=1))
    assert (model(GRID) > model_copy(GRID)).all()
    with pytest.raises(ValueError, match="already has the table embedding-1"):
        et.Embedding(5, 2, name="embedding-1")
    assert named.table.name == "embedding-1"


def test_all_tables_are_pulled_together():
    (_, items), (_, tags), (_, unused) = create_module_pair(), create_module_pair("EmbeddingBag"), create_module_pair()
    frozen = et.Embedding(5, 2).requires_grad_(False)
    assert [rows.requires_grad for rows in et.pull((frozen, GRID), (items, GRID))] == [False, True]
    calls = [(items, GRID), (tags, GRID[0, 0], [0, 1]), (items, GRID[0]), (unused, GRID)]
    outputs = et.pull(*calls)
    torch.testing.assert_close(outputs, [module(*arguments) for module, *arguments in calls])
    take_step(sum(output.sum() for output in outputs[:3]), et.SGD([items, tags, unused]))
    assert [module.table.steps for module in (items, tags, unused)] == [1, 1, 0]


def test_pull_rejects_overridden_forward_and_hooks():
    class Scaled(et.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    for module in (Scaled(5, 2), nn.Embedding(5, 2)):
        with pytest.raises(TypeError, match="unmodified forward"):
            et.pull((module, GRID))
    hooked = et.Embedding(5, 2)
    with hooked.register_forward_hook(lambda *_: None), pytest.raises(NotImplementedError, match="hooks"):
        et.pull((hooked, GRID))


def test_the_output_and_the_ids_can_be_modified_in_place():
    reference, module = create_module_pair()
    take_step(reference(GRID).mul_(2).sum(), torch.optim.SGD(reference.parameters(), lr=1))
    optimizer, ids = et.SGD(module, lr=1), GRID.clone()
    module(ids).mul_(2).sum().backward()
    ids.fill_(9)
    optimizer.step()
    assert_same_weights(reference, module)


def test_a_compiled_model_trains():
    reference, module = create_module_pair()
    for layer, library in (reference, torch.optim), (module, et):
        optimizer = library.SGD(layer.parameters(), lr=1)
        compiled = torch.compile(nn.Sequential(layer, nn.Tanh()), backend="aot_eager")
        for ids in (GRID, GRID + 1):
            take_step(compiled(ids).sum(), optimizer)
    assert_same_weights(reference, module, 1e-5)


def test_a_whole_step_can_be_compiled():
    models = [nn.Sequential(module, nn.Tanh()) for module in create_module_pair()]
    for model, library, clip in zip(models, (torch.optim, et), (nn.utils, et), strict=True):

        @torch.compile(backend="aot_eager")
        def step(model, optimizer, clip, ids):
            model.zero_grad()
            model(ids).sum().backward()
            clip.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        optimizer = library.SGD(model.parameters(), lr=1)
        for ids in (GRID, GRID + 1):
            step(model, optimizer, clip, ids)
    assert_same_weights(*models, 1e-5)


def test_a_module_from_the_meta_device_trains():
    module = nn.utils.skip_init(et.Embedding, 5, 2, init=embersync.Constant(3))
    module.reset_parameters()
    take_step(module([1]).sum(), et.SGD(module, lr=1))
    assert module([0, 1]).tolist() == [[3, 3], [2, 2]]


def test_a_forward_with_no_backward_leaks_nothing():
    module = et.Embedding(None, 4)
    optimizer = et.Adam(module)
    gc.disable()
    try:
        output = module(GRID)
        weak_references = [weakref.ref(output), weakref.ref(output.grad_fn)]
        del output
        assert all(reference() is None for reference in weak_references)
    finally:
        gc.enable()
    optimizer.step()
    assert (len(module.table), module.table.steps) == (0, 0)


REJECTED_CALLS = [
    (lambda: et.Embedding(5, 2, max_norm=1.0), NotImplementedError, "max_norm"),
    (lambda: et.Embedding(5, 2, scale_grad_by_freq=True), NotImplementedError, "scale_grad_by_freq"),
    (lambda: et.Embedding(5, 2, dtype=torch.int32), NotImplementedError, "dtype"),
    (lambda: et.Embedding(5, 2, padding_idx=5), ValueError, "padding_idx 5"),
    (lambda: et.Embedding(5, 2, min_count=2), ValueError, "need num_embeddings=None"),
    (lambda: et.Embedding(None, 2, padding_idx=0, ttl_steps=2), ValueError, "permanent row"),
    (lambda: et.Embedding(5, 0), ValueError, "width 0"),
    (lambda: et.EmbeddingBag(5, 2, mode="max"), NotImplementedError, "mode='max'"),
    (lambda: et.Embedding(None, 2).weight.T, NotImplementedError, "is hashed"),
    (lambda: copy.deepcopy(et.SGD(et.Embedding(5, 2))), TypeError, "state_dict"),
    (lambda: setattr(et.Embedding(5, 2), "weight", nn.Parameter()), NotImplementedError, "copy_"),
    (lambda: setattr(et.Embedding(5, 2), "max_norm", 2), NotImplementedError, "max_norm=2"),
    # PyTorch 2.16 no longer exports this function, which users of earlier versions call.
    (lambda: torch.jit._trace.trace(et.Embedding(5, 2), GRID), NotImplementedError, "to_torch"),
    (lambda: functional_call(et.Embedding(5, 2), {"weight": torch.ones(5, 2)}, GRID), NotImplementedError, "replaced"),
    (lambda: et.Embedding(5, 2)(torch.tensor([-1])), IndexError, "id -1 is outside"),
    (lambda: et.Embedding(5, 2)(torch.ones(1)), TypeError, "integers, not torch.float32"),
    (lambda: et.Embedding(5, 2)(torch.tensor([True])), TypeError, "integers, not bool"),
    (lambda: et.EmbeddingBag(5, 2)([1, 2]), ValueError, "offsets"),
    (lambda: et.EmbeddingBag(5, 2)([[1, 2]], [0]), ValueError, "no offsets"),
    (lambda: et.EmbeddingBag(5, 2)([1, 2], [1]), ValueError, "start at 0"),
    (lambda: et.EmbeddingBag(5, 2)([1, 2], [0, 3]), ValueError, "not decrease"),
    (lambda: et.EmbeddingBag(5, 2, padding_idx=0)([1, 2], [0, 3]), ValueError, "not decrease"),
    (lambda: et.EmbeddingBag(5, 2)([1], [0], torch.ones(1)), NotImplementedError, "mode='sum'"),
    (lambda: et.EmbeddingBag(5, 2, mode="sum")([1], [0], torch.ones(2)), ValueError, "ids' shape"),
]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(("call", "kind", "message"), REJECTED_CALLS, ids=[message for _, _, message in REJECTED_CALLS])
def test_rejected_calls_leave_the_job_usable(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
    assert_same_step(create_module_pair(), GRID)


def test_a_rejected_module_releases_its_name_and_saving_still_works(job, tmp_path):
    with pytest.raises(embersync.NotFiniteError):
        et.Embedding.from_pretrained(torch.full((2, 2), torch.nan), name="x")
    rejected = et.Embedding(5, 2, init=embersync.Normal(-1), name="x")
    with pytest.raises(embersync.InvalidError, match="finite std"):
        rejected([0])
    accepted = et.Embedding(5, 2, name="x")
    job.save(tmp_path)
    assert accepted.table.name == "x"
    with pytest.raises(embersync.InvalidError, match="already has the table x"):
        rejected([0])
