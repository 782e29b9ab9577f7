"""Optimizers compared with their counterparts in `torch.optim`."""

import math

import pytest
import torch
from support import (
    Model,
    assert_same_weights,
    concatenate_batches,
    create_module_pair,
    generate_batch,
    get_positional_parameters,
    run_on_ranks,
    take_step,
)
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")
IDS = torch.tensor([1, 2, 2, 5])


def create_run_pair(name="Adam", **settings):
    """Returns a model, its table optimizer and its dense optimizer, for torch and for embersync, with equal weights."""
    reference, module = Model(nn, sparse=name == "SparseAdam"), Model(et)
    module.load_state_dict(reference.state_dict())
    return [
        (model, getattr(library, name)(model.tables(), **settings), torch.optim.Adam(model.dense.parameters(), 3e-3))
        for model, library in [(reference, torch.optim), (module, et)]
    ]


@pytest.mark.parametrize(
    ("name", "settings", "seed"),
    [
        *(("Adam", {"lr": 0.01}, seed) for seed in range(4)),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6}, 4),
        ("AdamW", {"lr": 0.01, "weight_decay": 0.1}, 5),
        ("SparseAdam", {"lr": 0.01}, 6),
        ("SGD", {"lr": 0.5}, 7),
        ("SGD", {"lr": 0.1, "momentum": 0.9}, 8),
        ("Adagrad", {"lr": 0.1}, 9),
        ("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.01}, 10),
    ],
)
def test_300_steps_under_a_scheduler_match_torch(name, settings, seed):
    torch.manual_seed(seed)
    runs = create_run_pair(name, **settings)
    for model, table_optimizer, dense_optimizer in runs:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(table_optimizer, settings["lr"], 300, cycle_momentum=False)
        for step in range(300):
            take_step(model(*generate_batch(1000 * seed + step)), table_optimizer, dense_optimizer)
            scheduler.step()
    expected, actual = (model.state_dict() for model, _, _ in runs)
    difference = max(float((expected[key] - actual[key]).abs().max()) for key in expected)
    print(f"{name}: largest difference {difference:.1e}")
    assert difference < 1e-4


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "SparseAdam"])
def test_defaults_match_torch(name):
    optimizer = getattr(et, name)([et.Embedding(5, 2)])
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.defaults == getattr(torch.optim, name)([nn.Parameter()]).defaults
    parameters = get_positional_parameters(type(optimizer))
    assert len(parameters) >= 6 - (name == "SparseAdam")
    assert parameters == get_positional_parameters(getattr(torch.optim, name))[: len(parameters)]


@pytest.mark.parametrize(
    ("create_optimizer", "settings"),
    [
        (lambda module: et.RowwiseAdagrad(module, 0.1, eps=0.5), embersync.RowwiseAdagrad(0.1, eps=0.5)),
        (lambda module: et.Ftrl(module, 0.1, l1=0.3, l2=0.2), embersync.Ftrl(0.1, l1=0.3, l2=0.2)),
    ],
)
def test_optimizers_that_torch_lacks_match_the_numpy_interface(job, create_optimizer, settings):
    module, table = et.Embedding(9, 3, init=embersync.Constant()), job.table("plain", 3, 9, optimizer=settings)
    optimizer, gradients = create_optimizer(module), torch.randn(4, 3)
    for _ in range(3):
        table.push(IDS, gradients)
        take_step((module(IDS) * gradients).sum(), optimizer)
    assert module.table.digest() == table.digest() and table.steps == 3


def accumulate_gradients(model, table_optimizer, dense_optimizer):
    for seed in range(3):
        model(*generate_batch(seed)).backward()
    for parameter in model.parameters():
        parameter.grad /= 3
        parameter.grad.data.mul_(0.5)
    table_optimizer.step()
    table_optimizer.step()
    model(*generate_batch(3)).backward()
    table_optimizer.step()


def zero_gradients(model, table_optimizer, dense_optimizer):
    for owner in (model, table_optimizer, model.items):
        for set_to_none in (True, False):
            model(*generate_batch(1)).backward()
            owner.zero_grad(set_to_none)
            table_optimizer.step()
            model(*generate_batch(2)).backward()
            table_optimizer.step()


def freeze_modules(model, table_optimizer, dense_optimizer):
    for seed, frozen in enumerate([model.tags, model.items.weight, model.dense]):
        frozen.requires_grad_(False)
        take_step(model(*generate_batch(seed)), table_optimizer, dense_optimizer)
        model.requires_grad_(True)
    model.requires_grad_(False).dense.requires_grad_(True)
    take_step(model(*generate_batch(9)), table_optimizer, dense_optimizer)


def leave_tables_unused(model, table_optimizer, dense_optimizer):
    take_step(model(*generate_batch(0)), table_optimizer, dense_optimizer)
    take_step(model.items(IDS).sum(), table_optimizer)
    with torch.no_grad():
        assert not model.items(IDS).requires_grad
    torch.autograd.grad(model(*generate_batch(1)), list(model.dense.parameters()))
    model.to("cpu").float()
    table_optimizer.step()


def restrict_backward_inputs(model, table_optimizer, dense_optimizer):
    rows = model.items(IDS)
    rows.square().sum().backward(inputs=[rows])
    model(*generate_batch(0)).backward(inputs=list(model.tags.parameters()))
    loss = model(*generate_batch(1))
    model.items.requires_grad_(False)
    loss.backward()
    table_optimizer.step()


def share_gradient_storage(model, table_optimizer, dense_optimizer):
    """The gradients of a table and of a dense parameter are parts of one tensor."""
    for _ in range(2):
        torch.cat([model.dense[0].bias.view(2, 8), model.items(IDS)]).square().sum().backward()
    table_optimizer.step()


def step_with_closure(model, table_optimizer, dense_optimizer):
    def closure():
        table_optimizer.zero_grad()
        (loss := model(*generate_batch(0))).backward()
        return loss

    with torch.no_grad():
        assert table_optimizer.step(closure) > table_optimizer.step(closure)


@pytest.mark.parametrize(("name", "settings"), [("Adam", {}), ("SGD", {"momentum": 0.5})])
@pytest.mark.parametrize(
    "program",
    [
        accumulate_gradients,
        zero_gradients,
        freeze_modules,
        leave_tables_unused,
        restrict_backward_inputs,
        share_gradient_storage,
        step_with_closure,
    ],
)
def test_gradients_behave_as_in_torch(program, name, settings):
    runs = create_run_pair(name, lr=0.01, **settings)
    for run in runs:
        program(*run)
    assert_same_weights(runs[0][0], runs[1][0], 1e-5)


@pytest.mark.parametrize("get_params", [lambda module: [module.weight], nn.Module.named_parameters])
def test_optimizers_accept_weights_and_named_parameters(get_params):
    reference, module = create_module_pair()
    for layer, library, clip in (reference, torch.optim, nn.utils), (module, et, et):
        optimizer = library.SGD(get_params(layer), lr=1)
        layer(IDS).sum().backward()
        clip.clip_grad_norm_(layer.weight, 1.0)
        optimizer.step()
    assert_same_weights(reference, module)


def test_two_optimizers_never_share_state():
    module = et.Embedding(9, 1, init=embersync.Constant())
    stateless_optimizers = [et.SGD(module, lr=1), et.SGD(module, lr=2)]
    take_step(module([3]).sum(), *stateless_optimizers)
    assert module([3]).item() == -3

    module = et.Embedding(9, 1)
    first, second = et.Adam(module), et.Adam(module)
    take_step(module(IDS).sum(), second)
    for operation in (first.step, first.state_dict, lambda: first.load_state_dict(second.state_dict())):
        with pytest.raises(ValueError, match="a later optimizer has replaced it"):
            operation()
    take_step(module(IDS).sum(), second)
    # As in torch, emptying `state` resets the optimizer.
    second.state.clear()
    second.step()
    assert module.table.steps == 1


def test_a_step_runs_hooks_and_is_profiled():
    optimizer, hook_calls = et.SGD(et.Embedding(9, 1)), []
    hook_registrars = [optimizer.register_step_pre_hook, optimizer.register_step_post_hook]
    for register in (*hook_registrars, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda hooked_optimizer, *_: hook_calls.append(hooked_optimizer)):
            optimizer.step()
    assert hook_calls == [optimizer] * 4
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


@torch.no_grad()
def average_weights(parameter, model):
    torch.optim.swa_utils.AveragedModel(model).update_parameters(model)


UNSUPPORTED_OPERATIONS = {
    "a penalty": lambda p, _: p.square().sum(),
    "a moving average": lambda p, _: p.detach().clone().mul_(0.9),
    "averaging": average_weights,
    "a hook": lambda p, _: p.register_hook(lambda gradient: gradient),
    "autograd.grad": lambda p, model: torch.autograd.grad(model(IDS).sum(), [p], allow_unused=True),
    "a norm, computed manually": lambda p, _: p.grad.square().sum(),
    "a finiteness check": lambda p, _: torch.isfinite(p.grad),
    "noise": lambda p, _: p.grad.add_(1),
    "a manual all-reduce": lambda p, _: torch.distributed.all_reduce(p.grad),
}


@pytest.mark.parametrize("operation", UNSUPPORTED_OPERATIONS)
def test_dense_operations_on_a_hashed_table_raise_and_change_nothing(operation):
    module = et.Embedding(None, 1, init=embersync.Constant())
    optimizer = et.SGD(module, lr=1)
    module(IDS).sum().backward()
    with pytest.raises(NotImplementedError, match="dense_parameters"):
        UNSUPPORTED_OPERATIONS[operation](*module.parameters(), module)
    optimizer.step()
    assert module(IDS).flatten().tolist() == [-1, -2, -2, -1]


def test_optimizers_and_groups_update_only_their_tables():
    module_groups = list(zip(create_module_pair(), create_module_pair(), create_module_pair(), strict=True))
    for (first, second, third), library in zip(module_groups, (torch.optim, et), strict=True):
        frequent_optimizer = library.Adam(
            [{"params": first.parameters()}, {"params": second.parameters(), "lr": 0.3}], lr=0.1
        )
        infrequent_optimizer = library.SGD(third.parameters(), lr=0.1)
        for step in range(6):
            take_step((first(IDS) * second(IDS) * third(IDS)).sum(), frequent_optimizer)
            if step % 3 == 2:
                infrequent_optimizer.step()
                infrequent_optimizer.zero_grad()
    assert_same_weights(*map(nn.ModuleList, module_groups), 1e-4)


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}])
def test_torchs_optimizer_can_be_given_all_parameters(settings):
    reference, (model, table_optimizer, _) = create_run_pair(lr=3e-3)
    dense_optimizer = torch.optim.Adam(model.parameters(), 3e-3, **settings)
    for seed in range(3):
        take_step(reference[0](*generate_batch(seed)), *reference[1:])
        take_step(model(*generate_batch(seed)), dense_optimizer, table_optimizer)
    assert_same_weights(reference[0], model, 1e-5)


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Adagrad", "AdamW", "ASGD", "NAdam", "RMSprop", "SGD"])
def test_torchs_optimizers_skip_tables(name):
    reference, (model, table_optimizer, _) = create_run_pair()
    dense_optimizer = getattr(torch.optim, name)(model.parameters())
    dense_optimizer.load_state_dict(dense_optimizer.state_dict())
    expected = getattr(torch.optim, name)(reference[0].dense.parameters())
    for seed in range(3):
        take_step(reference[0](*generate_batch(seed)), reference[1], expected)
        take_step(model(*generate_batch(seed)), dense_optimizer, table_optimizer)
    assert_same_weights(reference[0], model, 1e-5)


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_step_raises_if_torchs_optimizer_cleared_the_gradients(name, settings):
    _, (model, table_optimizer, _) = create_run_pair()
    dense_optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    model(*generate_batch(0)).backward()
    dense_optimizer.step()
    dense_optimizer.zero_grad()
    with pytest.raises(ValueError, match="dense_parameters"):
        table_optimizer.step()


@pytest.mark.parametrize("should_clip", [False, True])
def test_grad_scaler(should_clip):
    runs = create_run_pair("SGD", lr=0.5)
    for (model, *optimizers), library in zip(runs, (nn.utils, et), strict=True):
        scaler = torch.amp.GradScaler("cpu")
        for step, factor in enumerate([1, math.inf, 1]):
            model.zero_grad()
            scaler.scale(model(*generate_batch(step)) * factor).backward()
            if should_clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                library.clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same_weights(runs[0][0], runs[1][0], 1e-5)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def run_rank(job):
        module = et.Embedding(9, 1, init=embersync.Constant(), job=job)
        optimizer, scaler, other = et.SGD(module, lr=3), torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
        for factor in (math.inf if job.rank == 1 else 1, 1):
            optimizer.zero_grad()
            scaler.scale((other if job.rank == 2 else module([4])).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return module([4]).item(), module.table.steps, scaler.get_scale()

    assert run_on_ranks(3, run_rank) == [(-2, 1, 2**15)] * 3


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_clipping_follows_the_average_over_ranks(order):
    reference = Model(nn)
    initial_state = {key: value.clone() for key, value in reference.state_dict().items()}
    reference(*concatenate_batches([generate_batch(0), generate_batch(1)])).backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01, order)
    torch.optim.SGD(reference.tables(), lr=10).step()

    def run_rank(job):
        model = Model(et, job=job)
        model.load_state_dict(initial_state)
        optimizer = et.SGD(model.tables(), lr=10)
        model(*generate_batch(job.rank)).backward()
        for parameter in model.dense.parameters():
            parameter.grad = torch.from_numpy(job.all_reduce(parameter.grad, "mean"))
        torch.testing.assert_close(et.clip_grad_norm_(model, 0.01, order), norm)
        torch.testing.assert_close(model.dense[0].weight.grad, reference.dense[0].weight.grad)
        optimizer.step()
        assert_same_weights(reference, model)

    run_on_ranks(2, run_rank)


def test_ranks_share_one_seed_and_must_build_the_same_tables():
    def run_rank(job):
        modules = [et.Embedding(5, 2, job=job) for _ in range(2)]
        with pytest.raises(embersync.MismatchError, match=r'rank 1 has \["embedding-2", 6'):
            et.Embedding(5 + job.rank, 2, job=job)
        with pytest.raises(embersync.MismatchError, match="same order"):
            et.SGD(nn.ModuleDict(zip("ab" if job.rank else "ba", modules, strict=True)))
        return modules[0]([3]).tolist()

    first, second = run_on_ranks(2, run_rank)
    assert first == second


def test_non_finite_gradients_stage_nothing_and_keep_ranks_synchronized():
    def run_rank(job):
        finite_module, nan_module = (et.Embedding(9, 1, init=embersync.Constant(), job=job) for _ in range(2))
        optimizer = et.SGD([finite_module, nan_module], lr=2)
        if job.rank == 0:
            with pytest.raises(embersync.NotFiniteError, match="embedding-1: row 0"):
                take_step(finite_module([1]).sum() + nan_module([1]).sum() * math.nan, optimizer)
        else:
            take_step(finite_module([2]).sum(), optimizer)
        take_step(finite_module([3]).sum(), optimizer)
        return finite_module([1, 2, 3]).flatten().tolist()

    assert run_on_ranks(2, run_rank) == [[0, -1, -2]] * 2


def test_errors_for_unsupported_features_include_a_hint():
    module = et.Embedding(None, 2)
    for name in ("SGD", "Adagrad", "Adam"):
        with pytest.raises(NotImplementedError, match="use AdamW"):
            getattr(et, name)(module, weight_decay=0.1)
    with pytest.raises(NotImplementedError, match="amsgrad=True"):
        et.Adam([{"params": module, "amsgrad": True}])
    with pytest.raises(NotImplementedError, match="weight_decay"):
        et.Ftrl([{"params": module, "weight_decay": 0.1}])
    with pytest.raises(TypeError, match="momentum"):
        et.Adam(module, momentum=0.9)
    with pytest.raises(ValueError, match=r"pass its parameters\(\)"):
        et.Adam([module, nn.Linear(2, 2)])
    with pytest.raises(ValueError, match=r"optimizer of torch\.optim"):
        et.Ftrl(nn.Sequential(module, nn.Linear(2, 2)).parameters())

    optimizer, gradient = et.Adam(module), torch.ones(20_000, 2)
    module(IDS.repeat(5000)).backward(gradient)
    gradient.zero_()
    with pytest.raises(ValueError, match="changed in place"):
        optimizer.step()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    take_step(module(IDS).sum(), optimizer)
    scheduler.step()
    with pytest.raises(NotImplementedError, match=r"other than lr .* cycle_momentum=False"):
        take_step(module(IDS).sum(), optimizer)
    assert module.table.steps == 1


@pytest.mark.parametrize("count", [3, 10_000])
@pytest.mark.parametrize("pass_count", [1, 2])
def test_a_gradient_that_a_dense_parameter_shares_is_not_changed_with_it(count, pass_count):
    results = []
    for modules, optim in ((nn, torch.optim), (et, et)):
        module = modules.Embedding.from_pretrained(torch.ones(count, 4), freeze=False)
        position_embeddings = nn.Parameter(torch.zeros(count, 4))
        optimizers = [torch.optim.SGD([position_embeddings], lr=0.1), optim.SGD(module.parameters(), lr=0.1)]
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(pass_count):
            scaler.scale((module(torch.arange(count)[None]) + position_embeddings[None]).square().sum()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        results.append(module.state_dict())
    torch.testing.assert_close(*results)


def test_a_rejected_optimizer_or_state_leaves_the_previous_one_unchanged():
    module, other, larger_module = et.Embedding(9, 2), et.Embedding(10, 2), et.Embedding(10, 2)
    optimizer, larger_table_optimizer = et.Adam(module, lr=0.5), et.Adam(larger_module, lr=0.1)
    take_step(module(IDS).sum(), optimizer)
    before, adagrad = module.table.pull_with_state(IDS.numpy()), et.Adagrad(other)
    take_step(larger_module(IDS).sum(), larger_table_optimizer)
    with pytest.raises(NotImplementedError, match="amsgrad"):
        et.Adam([{"params": module}, {"params": other, "amsgrad": True}])
    for other_optimizer in (adagrad, torch.optim.Adam(nn.Embedding(9, 2).parameters())):
        with pytest.raises(embersync.MismatchError, match="load only the modules' weights"):
            optimizer.load_state_dict(other_optimizer.state_dict())
    with pytest.raises(embersync.MismatchError, match="key space"):
        optimizer.load_state_dict(larger_table_optimizer.state_dict())
    assert (module.table.pull_with_state(IDS.numpy()) == before).all() and optimizer.param_groups[0]["lr"] == 0.5
    take_step(module(IDS).sum(), optimizer)
    assert module.table.steps == 2
