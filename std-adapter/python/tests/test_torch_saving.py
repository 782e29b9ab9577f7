"""Saving and loading whole models and torch's optimizers."""

import copy
import io
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from subprocesses import run_command
from support import assert_same_weights, run_on_ranks, take_step
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import embersync
import embersync.torch as et

IDS = torch.arange(30)
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.05),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.05),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
    "embersync's Adam": lambda parameters: et.Adam(parameters, lr=0.05),
}


class Network(nn.Module):
    """Has a converted table, and a hashed one whose ids a float32 cannot represent."""

    def __init__(self):
        super().__init__()
        self.ranged, self.hashed, self.dense = nn.Embedding(30, 3), et.Embedding(None, 3), nn.Linear(3, 1)
        et.convert(self)

    def forward(self, ids):
        return self.dense(self.ranged(ids) * self.hashed(2**53 + ids))


def build_run(name):
    model = Network()
    return model, OPTIMIZERS[name](model.parameters())


def train(model, optimizer, steps):
    for step in steps:
        take_step(model(IDS[step :: 3 + step]).sin().sum(), optimizer)
    return model(IDS).detach()


def resume_saved_runs(path):
    """Runs in a new process."""
    for name, (states, expected) in torch.load(path, weights_only=True).items():
        for order in (1, -1):
            run = build_run(name)
            for component, state in list(zip(run, states, strict=True))[::order]:
                component.load_state_dict(copy.deepcopy(state))
            assert torch.equal(train(*run, range(6, 12)), expected), (name, order)
        print("resumed", name)


def test_a_new_process_continues_bit_identically(job, tmp_path):
    saved_runs = {}
    for name in OPTIMIZERS:
        run, file = build_run(name), io.BytesIO()
        train(*run, range(6))
        torch.save([component.state_dict() for component in run], file)
        saved_runs[name] = torch.load(io.BytesIO(file.getvalue())), train(*run, range(6, 12))
    torch.save(saved_runs, tmp_path / "runs.pt")
    assert run_command(sys.executable, __file__, tmp_path / "runs.pt").count("resumed") == len(OPTIMIZERS)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("name", ["AdamW", "embersync's Adam"])
def test_distributed_checkpoint(job, tmp_path, name):
    run, resumed_run, (model, _) = build_run(name), build_run(name), build_run(name)
    saved_output = train(*run, range(6))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True)), checkpoint_id=tmp_path)
    # Loading into the tensors of a `state_dict` is enough, as for dense parameters.
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path)
    torch.testing.assert_close(model(IDS), saved_output)
    model_state, optimizer_state = get_state_dict(*resumed_run)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=tmp_path)
    set_state_dict(*resumed_run, model_state_dict=model_state, optim_state_dict=optimizer_state)
    assert torch.equal(train(*resumed_run, range(6, 12)), train(*run, range(6, 12)))


@pytest.mark.parametrize("library", [torch.optim, et])
@pytest.mark.parametrize("uses_job_checkpoint", [False, True])
def test_one_cycle_resumes(tmp_path, library, uses_job_checkpoint):
    def run_steps(should_resume):
        with embersync.connect() as job, et.tables_left_out() if uses_job_checkpoint else torch.enable_grad():
            model = et.convert(nn.Sequential(nn.Embedding(30, 3)))
            optimizer = library.Adam(model.parameters())
            components = model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
            if should_resume:
                job.load(tmp_path) if uses_job_checkpoint else None
                for component, state in zip(components, torch.load(tmp_path / "state.pt"), strict=True):
                    component.load_state_dict(state)
            for step in range(4 * should_resume, 8):
                if step == 4 and not should_resume:
                    job.save(tmp_path)
                    torch.save([component.state_dict() for component in components], tmp_path / "state.pt")
                output = train(model, optimizer, [step])
                components[2].step()
            return output

    assert torch.equal(run_steps(False), run_steps(True))


@pytest.mark.parametrize(
    ("name", "settings", "saved_step"),
    [
        ("AdamW", {"weight_decay": 0.3}, None),
        ("Adam", {"betas": (0.8, 0.99)}, 10**9),
        ("SparseAdam", {}, None),
        ("Adagrad", {"lr_decay": 0.1}, None),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}, None),
    ],
)
def test_the_checkpoint_of_an_unconverted_model_resumes(name, settings, saved_step):
    def resume(job, order):
        model = et.convert(nn.Embedding(30, 3), job=job)
        optimizer = getattr(torch.optim, name)(model.parameters())
        if order == -1:
            train(model, optimizer, [0])
        for component, state in list(zip((model, optimizer), states, strict=True))[::order]:
            component.load_state_dict(state)
        train(model, optimizer, range(4, 8))
        assert_same_weights(reference, model, 1e-5)

    reference = nn.Embedding(30, 3, sparse=name == "SparseAdam")
    optimizer = getattr(torch.optim, name)(reference.parameters(), lr=0.05, **settings)
    train(reference, optimizer, range(4))
    if saved_step is not None:
        optimizer.state[reference.weight]["step"].fill_(saved_step)
    states = copy.deepcopy([reference.state_dict(), optimizer.state_dict()])
    train(reference, optimizer, range(4, 8))
    run_on_ranks(1, lambda job: resume(job, -1))
    run_on_ranks(2, lambda job: resume(job, 1))


def test_an_unconverted_state_of_another_shape_or_kind_is_rejected(job):
    reference = nn.Embedding(30, 3)
    train(reference, optimizer := torch.optim.Adam(reference.parameters()), [0])
    for optimizer_type, rows in (torch.optim.Adam, 31), (torch.optim.Adagrad, 30):
        with pytest.raises(embersync.MismatchError, match="load only the model's weights"):
            optimizer_type(et.Embedding(rows, 3).parameters()).load_state_dict(optimizer.state_dict())


def test_an_optimizer_state_of_the_first_release_loads(job):
    modules, resumed_modules = ([et.Embedding(30, 3) for _ in range(2)] for _ in range(2))
    optimizer, resumed_optimizer = (et.AdamW([{"params": a}, {"params": b}]) for a, b in (modules, resumed_modules))
    take_step(modules[1](IDS).sum(), optimizer)
    state = optimizer.state_dict()
    for group, keys in zip(state["param_groups"], ([0, 1], [2]), strict=True):
        group.update(params=keys, lr=0.5)
        del group["decoupled_weight_decay"]
    resumed_optimizer.load_state_dict(state)
    assert [module.table.steps for module in resumed_modules] == [0, 1]
    assert resumed_optimizer.param_groups[1]["lr"] == 0.5


def build_towers(names, create_module=lambda: et.Embedding(30, 2)):
    return nn.Sequential(nn.ModuleDict({name: create_module() for name in names}))


def read_rows(model):
    return {name: module(IDS).detach() for name, module in model[0].items()}


def test_a_saved_table_returns_to_the_module_with_its_path(tmp_path):
    with embersync.connect() as job:
        expected = read_rows(model := build_towers(["user", "item"]))
        job.save(tmp_path)
    assert sorted(embersync.open(tmp_path).tables) == ["0.item", "0.user"]
    with embersync.connect() as job:
        model = build_towers(["item", "user"])
        job.load(tmp_path)
        torch.testing.assert_close(read_rows(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("is_pretrained", "order"), [(False, 1), (False, -1), (True, 1)])
def test_a_state_dict_without_tables_names_them(tmp_path, is_pretrained, order):
    """An earlier model has the plain names, or the tables were used before they had a path."""

    def create_module():
        return et.Embedding.from_pretrained(torch.randn(30, 2)) if is_pretrained else et.Embedding(30, 2)

    with embersync.connect() as job, et.tables_left_out():
        models = [build_towers(["user", "item"], create_module) for _ in range(1 if is_pretrained else 2)]
        expected, state = list(map(read_rows, models))[-1], models[-1].state_dict()
        job.save(tmp_path)
    with embersync.connect() as job, et.tables_left_out():
        model = build_towers(["item", "user"], create_module)
        for load, source in [(job.load, tmp_path), (model.load_state_dict, state)][::order]:
            load(source)
        torch.testing.assert_close(read_rows(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize("builds_first", [True, False])
def test_tables_that_were_saved_under_numbered_names_load_in_order(tmp_path, builds_first):
    with embersync.connect() as job:
        modules = [et.Embedding(30, 2) for _ in range(2)]
        take_step(modules[0](IDS).sum(), et.Adam(modules))
        expected = {"user": modules[0](IDS), "item": modules[1](IDS)}
        job.save(tmp_path)
    with embersync.connect() as job:
        if not builds_first:
            job.load(tmp_path)
        optimizer = et.Adam(model := build_towers(["user", "item"]))
        if builds_first:
            job.load(tmp_path)
        torch.testing.assert_close(read_rows(model), expected, atol=0, rtol=0)
        take_step(model[0]["user"](IDS).sum(), optimizer)
        assert model[0]["user"].table.steps == 2


def test_load_weights_reports_the_tables_that_it_did_not_fill(tmp_path):
    with embersync.connect() as job:
        expected = read_rows(model := build_towers(["user", "city"]))
        job.save(tmp_path)
    with embersync.connect() as job:
        initial_rows = read_rows(model := build_towers(["user", "town"]))
        with pytest.raises(embersync.MismatchError, match=r"tables \['0.town'\].*\['0.city'\].*strict=False"):
            job.load_weights(tmp_path)
        torch.testing.assert_close(read_rows(model), initial_rows)
        assert job.load_weights(tmp_path, strict=False) == (["0.town"], ["0.city"])
        torch.testing.assert_close(read_rows(model), {"user": expected["user"], "town": initial_rows["town"]})


def test_adding_dropping_and_growing_a_table_keeps_the_state_of_the_others(tmp_path):
    def build_model(row_counts):
        model = nn.ModuleDict({name: et.Embedding(rows, 2) for name, rows in row_counts.items()})
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    def step_model(model, optimizer):
        take_step(sum(module(IDS).sin().sum() for module in model.values()), optimizer)
        return model["kept"](IDS)

    with embersync.connect() as job:
        model, optimizer = build_model({"kept": 30, "grown": 30, "dropped": 30})
        step_model(model, optimizer)
        job.save(tmp_path)
        grown_rows, expected = model["grown"](IDS), step_model(model, optimizer)
    with embersync.connect() as job:
        model, optimizer = build_model({"added": 30, "grown": 40, "kept": 30})
        job.resume(tmp_path, strict=False)
        assert torch.equal(model["grown"](IDS), grown_rows) and torch.equal(step_model(model, optimizer), expected)
        job.save(tmp_path)
    assert sorted(embersync.open(tmp_path).tables) == ["added", "grown", "kept"]


@pytest.mark.parametrize("order", [1, -1], ids=["module first", "optimizer first"])
def test_counts_and_ages_of_rows_are_saved(job, order):
    def build_lifecycle_run():
        module = et.Embedding(None, 2, min_count=2, ttl_steps=3, max_rows=100)
        return module, torch.optim.SGD(module.parameters())

    run, (module, optimizer) = build_lifecycle_run(), build_lifecycle_run()
    for ids in ([1], [1], [2]):
        take_step(run[0](ids).sum(), run[1])
    for component, source in list(zip((module, optimizer), run, strict=True))[::order]:
        component.load_state_dict(source.state_dict())
    assert module.table.contains([1, 2]).tolist() == [True, False] and not module([2]).any()
    for ids in ([2], [3]):
        take_step(module(ids).sum(), optimizer)
    assert module.table.contains([1, 2]).tolist() == [False, True] and module.table.max_rows == 100


def test_every_load_compares_field_sizes(tmp_path):
    with embersync.connect() as job:
        expected = (fields := et.FieldEmbedding([3, 7], 2))([2, 6])
        job.save(tmp_path)
        job.load(tmp_path)
        assert job.load_weights(tmp_path) == ([], []) and torch.equal(fields([2, 6]), expected)
    with embersync.connect() as job:
        fields = et.FieldEmbedding([7, 3], 2)
        for load in (job.load, job.load_weights):
            with pytest.raises(embersync.MismatchError, match=r"fields of \(7, 3\) rows, not of \(3, 7\)"):
                load(tmp_path)
    with embersync.connect() as job, pytest.raises(embersync.MismatchError, match="has fields of"):
        job.load(tmp_path)
        et.FieldEmbedding([7, 3], 2)([0, 0])


if __name__ == "__main__":
    resume_saved_runs(sys.argv[1])
