"""Converted models compared with their originals, and the lifetime of their tables."""

import copy
import gc
import io

import public_models
import pytest
import torch
from support import Model, assert_same_weights, generate_batch, run_on_ranks, take_step
from torch import nn

import embersync
import embersync.torch as et

pytestmark = pytest.mark.usefixtures("job")
IDS = torch.tensor([1, 2, 2, 5])


def create_model_pair(**options):
    reference = Model(nn, **options)
    return reference, et.convert(copy.deepcopy(reference))


def list_table_names(job):
    return sorted(job._native.table_names())


@pytest.mark.parametrize("name", ["Dlrm", "SasRec", "FactorizationMachine", "DeepCtr", "LightGcn", "LanguageModel"])
def test_models_match_torch_after_only_the_convert_line(name):
    def train(convert):
        torch.manual_seed(1)
        model = convert(getattr(public_models, name)())
        (optimizer, scheduler), losses = model.prepare_training(), []
        for _ in range(60):
            take_step(loss := model.compute_loss(), optimizer)
            losses.append(loss.item())
            if scheduler is not None:
                scheduler.step()
        return model, losses

    (reference, expected_losses), (model, losses) = train(lambda model: model), train(et.convert)
    tables = [module.table for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    assert {table.steps for table in tables} == {60} and list(model.state_dict()) == list(reference.state_dict())
    assert losses == pytest.approx(expected_losses, abs=1e-4)
    assert_same_weights(reference, model, 1e-4)


def use_one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=30)


@pytest.mark.parametrize("library", [torch.optim, et])
@pytest.mark.parametrize(
    ("name", "settings", "create_scheduler"),
    [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, None),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}, None),
        ("SGD", {}, use_one_cycle),
        ("Adagrad", {"lr": 0.05, "lr_decay": 0.1, "weight_decay": 0.01}, None),
        ("Adam", {"lr": 0.01, "maximize": True, "foreach": True}, None),
        ("Adam", {"weight_decay": 0.01}, use_one_cycle),
        ("AdamW", {"lr": 0.01, "fused": True}, None),
    ],
)
def test_one_optimizer_trains_the_whole_model(library, name, settings, create_scheduler):
    reference, model = create_model_pair()
    for network, optimizers in (reference, torch.optim), (model, library):
        optimizer = getattr(optimizers, name)(network.parameters(), **settings)
        scheduler = create_scheduler and create_scheduler(optimizer)
        for step in range(25):
            optimizer.zero_grad()
            network(*generate_batch(step)).backward()
            if step % 2:
                nn.utils.clip_grad_norm_(network.parameters(), 0.3, foreach=step % 4 == 1)
            else:
                nn.utils.clip_grad_value_(network.parameters(), 0.01)
            optimizer.step()
            if scheduler:
                scheduler.step()
    assert_same_weights(reference, model, 1e-4)


def test_sparse_adam_and_groups_use_their_own_settings():
    models = create_model_pair(sparse=True)
    for model in models:
        groups = [{"params": [model.items.weight]}, {"params": [model.tags.weight], "eps": 1e-3}]
        optimizer = torch.optim.SparseAdam(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.05], total_steps=20)
        for step in range(15):
            take_step(model(*generate_batch(step)), optimizer)
            scheduler.step()
    assert_same_weights(*models, 1e-5)


@pytest.mark.parametrize("is_fused", [False, True])
def test_grad_scaler_with_one_optimizer(is_fused):
    models = create_model_pair()
    for model in models:
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.5, fused=is_fused), torch.amp.GradScaler("cpu")
        for step, factor in enumerate([1, torch.inf, 1]):
            optimizer.zero_grad()
            scaler.scale(model(*generate_batch(step)) + model.items(IDS).sum() * factor / 10).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_weights(*models, 1e-5)


def test_two_ranks_match_torch_with_weight_decay_one_cycle_and_clipping():
    def train(model, compute_loss):
        optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.1)
        scheduler = use_one_cycle(optimizer)
        for step in range(6):
            optimizer.zero_grad()
            compute_loss(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            nn.utils.clip_grad_value_(model.parameters(), 0.2)
            optimizer.step()
            scheduler.step()
        return model

    def compute_rank_loss(model, step, rank):
        # In odd steps rank 1 does not use the table.
        return torch.ones((), requires_grad=True) if rank and step % 2 else model(IDS + rank + step).sin().sum()

    def run_rank(job):
        model = et.convert(copy.deepcopy(initial_model), job=job)
        assert_same_weights(reference, train(model, lambda model, step: compute_rank_loss(model, step, job.rank)), 1e-5)

    initial_model = nn.Embedding(15, 3)
    reference = copy.deepcopy(initial_model)
    train(reference, lambda model, step: (compute_rank_loss(model, step, 0) + compute_rank_loss(model, step, 1)) / 2)
    run_on_ranks(2, run_rank)


def test_convert_keeps_sharing_and_freezing_and_names_tables_by_path(job):
    def build_model():
        model = nn.ModuleDict({"a": nn.Embedding(9, 2), "b": nn.EmbeddingBag(9, 2), "c": nn.Embedding(9, 2)})
        model["b"].weight, model["alias"] = model["a"].weight, model["a"]
        model["c"].requires_grad_(False)
        return nn.Sequential(model)

    model = build_model()
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    assert et.convert(model) is model and torch.equal(torch.get_rng_state(), random_state)
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and not model[0]["c"](IDS).requires_grad
    assert model[0]["a"].table is model[0]["b"].table and isinstance(model[0]["b"], et.EmbeddingBag)
    others = [et.convert(build_model()), et.convert(build_model(), prefix="teacher"), copy.deepcopy(model)]
    assert [other[0]["a"].table.name for other in (model, *others)] == ["0.a", "0.a#2", "teacher.0.a", "0.a#3"]
    assert len(list_table_names(job)) == 8


def test_convert_rejects_unsupported_modules_and_changes_nothing():
    trained = nn.Embedding(9, 2)
    take_step(trained(IDS).sum(), optimizer := torch.optim.Adam(trained.parameters()))
    for module, message in [
        (nn.Embedding(9, 2, max_norm=1), "max_norm=1"),
        (nn.EmbeddingBag(9, 2, mode="max"), "mode='max'"),
        (nn.utils.parametrizations.weight_norm(nn.Embedding(9, 2)), "parametrized"),
        (trained, f"{type(optimizer).__name__} has state"),
    ]:
        model = nn.Sequential(nn.Embedding(9, 2), module)
        with pytest.raises(NotImplementedError, match=f"cannot convert 1: .*{message}"):
            et.convert(model)
        assert type(model[0]) is nn.Embedding


def test_a_table_that_is_never_stepped_raises():
    def run_loop(model, optimizer, step_count):
        for step in range(step_count):
            model.zero_grad()
            model(*generate_batch(step)).backward()
            optimizer.step()

    model = Model(et)
    with pytest.raises(NotImplementedError, match=r"RMSprop cannot train table items.*AdamW and SparseAdam"):
        run_loop(model, torch.optim.RMSprop(model.parameters()), 1)
    model = Model(et)
    with pytest.raises(embersync.InvalidError, match="no optimizer holds it"):
        run_loop(model, torch.optim.Adam(et.dense_parameters(model)), 2)
    for get_parameters, step_count in (nn.Module.parameters, 2), (et.dense_parameters, 130):
        model = Model(et)
        table_optimizer = et.Adam(model)
        with pytest.raises(embersync.InvalidError, match="its own optimizer has never stepped"):
            run_loop(model, torch.optim.SGD(get_parameters(model)), step_count)
    model = Model(et)
    table_optimizer = et.Adam(model)
    with pytest.raises(embersync.InvalidError, match=r"no optimizer holds the parameter dense\.0\.weight"):
        run_loop(model, table_optimizer, 2)


def test_a_subclass_that_overrides_step_cannot_train_a_table():
    class SGD(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    # At module level, the method would have the qualified name of torch's.
    SGD.step.__qualname__ = "SGD.step"
    module = et.Embedding(9, 2)
    with pytest.raises(NotImplementedError, match="SGD cannot train table"):
        take_step(module(IDS).sum(), SGD(module.parameters()))


def test_a_later_optimizer_of_another_kind_starts_from_the_weights():
    models = create_model_pair()
    for model in models:
        for name in ("Adam", "SGD", "Adagrad", "Adagrad"):
            optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
            for step in range(3):
                take_step(model(*generate_batch(step)), optimizer)
    assert_same_weights(*models, 1e-5)


def test_clearing_a_tables_state_entry_resets_it():
    models = create_model_pair()
    for model in models:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for step in range(4):
            take_step(model(*generate_batch(step)), optimizer)
            if step == 1:
                optimizer.state[model.items.weight].clear()
    assert_same_weights(*models, 1e-5)


def test_changing_padding_idx_raises():
    module = et.convert(nn.Embedding(9, 2, padding_idx=0))
    module.padding_idx = 0
    with pytest.raises(NotImplementedError, match="is 0, and cannot change to 2"):
        module.padding_idx = 2


def test_the_cache_takes_the_settings_of_torchs_optimizer(job):
    reference, model = create_model_pair()
    optimizers = [torch.optim.Adam(network.parameters()) for network in (reference, model)]
    job.cache([model.items], rows=200)
    for network, optimizer in zip((reference, model), optimizers, strict=True):
        take_step(network(*generate_batch(0)), optimizer)
    assert_same_weights(reference, model, 1e-5)


@pytest.mark.parametrize("name", ["LanguageModel", "SasRec"])
def test_a_model_can_be_pickled_and_copied(name):
    model, file = et.convert(getattr(public_models, name)()), io.BytesIO()
    model.hashed = et.Embedding(None, 2)
    model.hashed.table.assign([2**40], [[1, 2]])
    torch.save(model, file)
    expected = copy.deepcopy(model.state_dict())
    for duplicate in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(duplicate.hashed([2**40, 3]), model.hashed([2**40, 3]))
        assert len(list(duplicate.parameters())) == len(list(model.parameters()))
        losses = [torch.manual_seed(0) and network.compute_loss() for network in (model, duplicate)]
        assert losses[0] == losses[1]
        take_step(losses[1], torch.optim.SGD(duplicate.parameters(), lr=1))
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_a_model_that_holds_its_optimizer_can_be_pickled_and_copied():
    def train(model):
        torch.manual_seed(0)
        for _ in range(3):
            take_step(model.compute_loss(), model.optimizer)
        return model

    model, file = train(et.convert(public_models.DeepCtr())), io.BytesIO()
    torch.save(model, file)
    duplicates = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert duplicates[0].optimizer.state_dict()["state"][0]["snapshot"].numel()
    train(model)
    for duplicate in duplicates:
        assert_same_weights(model, train(duplicate), 0)


def test_a_frozen_table_can_be_in_a_group_with_any_settings():
    model = et.convert(nn.Sequential(nn.Embedding.from_pretrained(torch.eye(9)), nn.Linear(9, 1)))
    take_step(model(IDS).sum(), optimizer := torch.optim.Adam(model.parameters(), amsgrad=True))
    optimizer.load_state_dict(optimizer.state_dict())
    assert model[0].table.optimizer is None


def test_tables_are_freed_with_their_module_without_garbage_collection(job):
    def train():
        model = et.convert(Model(nn))
        model.named = et.Embedding(None, 2, name="named")
        optimizer = torch.optim.Adam(model.parameters())
        take_step(model(*generate_batch(0)) + model.named(IDS).sum(), optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return model.state_dict(), optimizer.state_dict()

    # The first step imports modules, which leaves frames in cycles.
    train()
    gc.collect()
    gc.disable()
    try:
        states = [train() for _ in range(3)]
        assert list_table_names(job) == [] and len(states) == 3
    finally:
        gc.enable()


def test_fifty_models_fit_in_the_memory_of_three():
    with embersync.local_jobs(max_memory=24 << 20)[0] as job:
        for _ in range(50):
            model = et.convert(nn.Sequential(nn.Embedding(1 << 15, 16)), job=job)
            take_step(model(IDS).sum(), torch.optim.Adam(model.parameters()))
            # Trainers keep a model in a reference cycle.
            vars(model)["trainer"] = [model]
        assert len(list_table_names(job)) <= 3


def test_several_ranks_drop_a_table_collectively():
    def run_rank(job):
        for rows in (5, 7):
            module = et.Embedding(rows, 2, name="items", job=job)
            take_step(module([1]).sum(), torch.optim.SGD(module.parameters()))
            job.drop_table(module)
            with pytest.raises(embersync.ClosedError, match="items was dropped"):
                module([1])

    run_on_ranks(2, run_rank)
