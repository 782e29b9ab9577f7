"""Lookups under `torch.compile` and other tracers, and the gradients that they keep."""

import pytest
import torch
from support import assert_same_weights, create_module_pair, take_step
from torch import nn

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")

IDS = torch.tensor([[1, 3, 3], [0, 7, 1], [3, 3, 3], [19, 2, 1]])
OFFSETS = torch.tensor([0, 0, 5, 12])


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()


class EveryLookup(nn.Module):
    """Looks up tables in a loop, twice with equal arguments, and with every kind of bag."""

    def __init__(self, library):
        super().__init__()
        self.columns = nn.ModuleList(library.Embedding(20, 4, padding_idx=3) for _ in range(3))
        self.means = library.EmbeddingBag(20, 4, padding_idx=3)
        self.sums = library.EmbeddingBag(20, 4, mode="sum", include_last_offset=True)
        self.frozen = library.Embedding(20, 4).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, ids):
        flat_ids, offsets = ids.flatten(), torch.arange(len(ids) + 1) * 3
        outputs = [column(ids[:, index]) for index, column in enumerate(self.columns)]
        outputs += [self.means(ids) + self.means(ids), self.frozen(ids[:, 0])]
        outputs += [self.sums(flat_ids, offsets, flat_ids / 9), self.sums(flat_ids, offsets, flat_ids * self.scale / 9)]
        return torch.cat(outputs, dim=1).tanh()


def test_a_model_compiles_to_one_graph_and_matches_torch():
    reference, model = EveryLookup(nn), EveryLookup(et)
    model.load_state_dict(reference.state_dict())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    reference_optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    optimizers = [et.SGD([model.columns, model.means, model.sums], lr=0.1), torch.optim.SGD([model.scale], lr=0.1)]
    for ids in (IDS, IDS[:2].flip(1)):
        expected, output = reference(ids), compiled(ids)
        torch.testing.assert_close(output, expected)
        take_step(expected.square().sum(), reference_optimizer)
        take_step(output.square().sum(), *optimizers)
    assert_same_weights(reference, model, 1e-5)


def test_a_compiled_function_serves_any_table_and_respects_backward_inputs():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def compute_loss(module, scale):
        return (module(IDS[:, :2] % 4) * scale).sum()

    first, second = (et.FieldEmbedding([4, 4], 1, init=embersync.Constant(value)) for value in (1, 2))
    scale, optimizer = torch.ones((), requires_grad=True), et.SGD([first, second], lr=1)
    assert compute_loss(first, scale) == 8
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.autograd.grad(compute_loss(second, scale), scale)[0] == 16
        compute_loss(first, scale).backward(inputs=list(first.parameters()))
    optimizer.step()
    assert (first.table.steps, second.table.steps) == (1, 0)
    assert first.table.pull(range(8)).flatten().tolist() == [0, 0, 1, -1, 1, 1, 0, -2]


@pytest.mark.parametrize(
    "transform",
    [
        lambda module: torch.export.export(module, (IDS,)),
        lambda module: torch.vmap(module)(IDS),
        lambda module: torch.func.grad(lambda scale: (module(IDS) * scale).sum())(torch.ones(())),
        torch.fx.symbolic_trace,
    ],
    ids=["export", "vmap", "grad", "fx"],
)
def test_a_transform_that_cannot_access_a_table_names_to_torch(transform):
    with pytest.raises(NotImplementedError, match=r"to_torch\(\)"):
        transform(nn.Sequential(et.Embedding(20, 4), nn.Tanh()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_outputs_have_the_dtype_of_the_module(dtype):
    _, rows = create_module_pair()
    _, bags = create_module_pair("EmbeddingBag", mode="sum")
    weights = (IDS / 4).to(dtype)
    calls = [(rows, IDS), (bags, IDS), (bags, IDS, None, weights), (bags, IDS, None, weights.clone().requires_grad_())]
    expected = [output.to(dtype) for output in et.pull(*calls)]
    optimizer = et.SGD(nn.ModuleList([rows, bags]).to(dtype), lr=1e-4)
    torch.testing.assert_close(et.pull(*calls), expected, rtol=0, atol=0)
    torch.testing.assert_close([module(*arguments) for module, *arguments in calls], expected, rtol=0, atol=0)
    # The update is far smaller than the resolution of `dtype`.
    previous_row = rows.table.pull([7])
    take_step(rows(IDS).sum(), optimizer)
    assert abs(previous_row - rows.table.pull([7]) - 1e-4).max() < 1e-6


def test_the_gradients_of_empty_bags_and_of_padding_are_ignored():
    for modules, arguments, ignored_index in [
        (create_module_pair("EmbeddingBag", mode="sum"), (IDS.flatten(), OFFSETS), 0),
        (create_module_pair(padding_idx=3), (IDS[:, 0],), 2),
    ]:
        gradient = torch.randn(4, 4)
        gradient[ignored_index] = torch.nan
        for module, library in zip(modules, (torch.optim, et), strict=True):
            optimizer = library.SGD(module.parameters(), lr=1)
            module(*arguments).backward(gradient)
            optimizer.step()
        assert_same_weights(*modules)


def test_a_rejected_gradient_leaves_every_table_unchanged():
    modules = [et.Embedding(20, 4) for _ in range(2)]
    optimizer = et.SGD(modules, lr=1)
    with pytest.raises(embersync.NotFiniteError):
        take_step(modules[0](IDS).sum() + (modules[1](IDS) * torch.inf).sum(), optimizer)
    take_step(modules[1](IDS).sum(), optimizer)
    assert [module.table.steps for module in modules] == [0, 1]


def test_nesterov_momentum_matches_torch_while_rows_are_idle(job):
    weight = nn.Parameter(torch.zeros(20, 4))
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.9, nesterov=True)
    settings = embersync.Sgd(0.1, 0.9, nesterov=True)
    table = job.table("items", 4, 20, optimizer=settings)
    assert table.optimizer == settings
    # Row 19 stays idle for longer than the horizon of 219 steps.
    for step in range(300):
        ids, gradients = torch.tensor([step % 7, 19 if step % 250 == 0 else 7]), torch.randn(2, 4)
        table.lr = optimizer.param_groups[0]["lr"] = 0.01 * (1 + step % 3)
        weight.grad = torch.zeros(20, 4).index_add_(0, ids, gradients)
        optimizer.step()
        table.push(ids, gradients)
        job.step()
    torch.testing.assert_close(torch.from_numpy(table.pull(range(20))), weight.detach(), atol=1e-5, rtol=1e-5)
    with pytest.raises(embersync.InvalidError, match="momentum must be greater than 0"):
        job.table("other", 4, optimizer=embersync.Sgd(0.1, nesterov=True))


# The compiler reads that attribute of every tensor, and hides the warning.
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compiled_code_sees_the_weight_of_the_table():
    def compute_logits(module):
        return module(IDS) @ module.weight.T / module.weight.size(0) + module.weight.shape[1]

    reference, module = create_module_pair()
    expected, logits = compute_logits(reference), torch.compile(compute_logits, backend="aot_eager")(module)
    torch.testing.assert_close(logits, expected)
    take_step(expected.sum(), torch.optim.SGD(reference.parameters(), lr=1))
    take_step(logits.sum(), et.SGD(module, lr=1))
    assert_same_weights(reference, module, 1e-5)
