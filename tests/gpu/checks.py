"""Checks that modules with `storage="cuda"` are bit-identical to modules in host memory. Usage: checks.py [CHECK...]

Each check takes the torch device of the tables. The package's tests run `PORTABLE_CHECKS` on the emulator.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import embersync
import embersync.torch as et
from embersync.torch._table_module import TableModule

OptimizerFactory = Callable[[Any], torch.optim.Optimizer]
OPTIMIZERS: dict[str, OptimizerFactory] = {
    "sgd": lambda model: et.SGD(model, lr=0.1),
    "momentum": lambda model: et.SGD(model, lr=0.1, momentum=0.5, nesterov=True),
    "adagrad": lambda model: et.Adagrad(model, lr=0.1),
    "rowwise adagrad": lambda model: et.RowwiseAdagrad(model, lr=0.1),
    "adam": lambda model: et.Adam(model, lr=0.1),
    "lazy adam": lambda model: et.SparseAdam(model, lr=0.1),
    "ftrl": lambda model: et.Ftrl(model, lr=0.1),
    "torch's AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=0.1),
}


class Model(nn.Module):
    """Every kind of module and lookup. The ids are below 50."""

    def __init__(self, storage: str, job: embersync.Job) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.rows = et.Embedding(50, 8, padding_idx=3, storage=storage, job=job)
        self.hashed = et.Embedding(None, 5, storage=storage, job=job)
        self.means = et.EmbeddingBag(50, 36, padding_idx=0, storage=storage, job=job)
        self.sums = et.EmbeddingBag(None, 4, mode="sum", storage=storage, job=job)
        self.fields = et.FieldEmbedding([50, 60], 1, storage=storage, job=job)
        self.host = et.Embedding(50, 2, job=job)

    def forward(self, ids: Tensor, weights: Tensor) -> Tensor:
        """`ids` and `weights` have two columns."""
        offsets = torch.arange(len(ids), device=ids.device) * 3 // 2
        means, sums = et.pull((self.means, ids), (self.sums, -ids.flatten(), offsets, weights.flatten()))
        rows = [self.rows(ids[:, 0]), self.rows(ids[:, 1].int()), self.hashed(ids << 40), self.fields(ids)]
        return torch.cat([means, sums, *(part.flatten(1) for part in rows), self.host(ids[:, 0])], dim=1)


class Replica:
    """A model and its optimizer, in a job of their own."""

    def __init__(self, storage: str, device: torch.device, create_optimizer: OptimizerFactory) -> None:
        self.job, self.device = embersync.local_jobs()[0], device
        self.model = Model(storage, self.job).to(device)
        self.optimizer = create_optimizer(self.model)

    def compute_loss(self, step: int, batch_size: int = 12) -> tuple[Tensor, Tensor]:
        """Returns the output for the batch of `step`, and a loss whose gradient is the same on every device."""
        generator = torch.Generator().manual_seed(step)
        ids = (torch.rand(batch_size, 2, generator=generator) ** 4 * 50).long().to(self.device, copy=True)
        output = self.model(ids, torch.rand(batch_size, 2, generator=generator).to(self.device))
        # The lookups must have copied the ids.
        ids.fill_(7)
        return output.detach(), (output * torch.randn(output.shape, generator=generator).to(self.device)).sum()

    def train(self, steps: range, batch_size: int = 12) -> Tensor:
        """Returns the outputs of all `steps`."""
        outputs = []
        for step in steps:
            self.optimizer.zero_grad()
            output, loss = self.compute_loss(step, batch_size)
            loss.backward()
            self.optimizer.step()
            outputs.append(output)
        return torch.cat(outputs)


def create_replicas(device: torch.device, create_optimizer: OptimizerFactory) -> tuple[Replica, Replica]:
    """Returns a replica on `device` and one in host memory."""
    return Replica("cuda", device, create_optimizer), Replica("cpu", torch.device("cpu"), create_optimizer)


def assert_same_bits(actual: Tensor, expected: Tensor, subject: str = "") -> None:
    assert torch.equal(actual.cpu().view(torch.int32), expected.view(torch.int32)), subject


def assert_same_tables(actual: Replica, expected: Replica) -> None:
    for (name, module), reference in zip(actual.model.named_children(), expected.model.children(), strict=True):
        assert isinstance(module, TableModule) and isinstance(reference, TableModule)
        table, expected_table = module.table, reference.table
        assert (table.steps, table.digest()) == (expected_table.steps, expected_table.digest()), name
        assert table.steps > 0 and (module._binding.device_storage is None) == (name == "host"), name
    actual.job.finish()
    expected.job.finish()


@contextmanager
def expect_error(error_type: type[Exception], text: str) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"expected {error_type.__name__}: {text}")


def check_optimizers(device: torch.device) -> None:
    for name, create_optimizer in OPTIMIZERS.items():
        actual, expected = create_replicas(device, create_optimizer)
        assert_same_bits(actual.train(range(4)), expected.train(range(4)), name)
        actual.model.eval()
        expected.model.eval()
        assert_same_bits(actual.compute_loss(4)[0], expected.compute_loss(4)[0], name)
        assert_same_tables(actual, expected)


def check_repeated_ids(device: torch.device) -> None:
    actual, expected = create_replicas(device, OPTIMIZERS["lazy adam"])
    assert_same_bits(actual.train(range(2), 1000), expected.train(range(2), 1000))
    assert_same_tables(actual, expected)


def check_scaling_and_clipping(device: torch.device) -> None:
    replicas = create_replicas(device, OPTIMIZERS["adam"])
    for replica in replicas:
        scaler = torch.amp.GradScaler(replica.device.type, init_scale=1024.0)
        for step in range(6):
            replica.optimizer.zero_grad()
            with torch.autocast(replica.device.type):
                _, loss = replica.compute_loss(step)
            scaler.scale(loss * (float("inf") if step == 2 else 1.0)).backward()
            if step == 4:
                scaler.unscale_(replica.optimizer)
                et.clip_grad_norm_(replica.model.means, 0.5, norm_type=float("inf"))
            scaler.step(replica.optimizer)
            scaler.update()
        assert scaler.get_scale() == 512 and replica.model.rows.table.steps == 5
    assert_same_tables(*replicas)


def check_rejected_steps(device: torch.device) -> None:
    actual, expected = create_replicas(device, OPTIMIZERS["adam"])
    assert_same_bits(actual.train(range(2)), expected.train(range(2)))
    for bad_id, factor, error_type, text in [
        (1, float("nan"), embersync.NotFiniteError, "a gradient is not finite"),
        (50, 1.0, embersync.OutOfRangeError, "id 50 is outside table rows"),
    ]:
        actual.optimizer.zero_grad()
        (actual.model.rows(torch.tensor([2, bad_id], device=device)) * factor).sum().backward()
        actual.optimizer.step()
        with expect_error(error_type, text):
            actual.train(range(1))
        assert_same_bits(actual.train(range(2, 4)), expected.train(range(2, 4)))
    assert_same_tables(actual, expected)


def check_checkpoints(device: torch.device) -> None:
    actual, expected = create_replicas(device, OPTIMIZERS["adam"])
    with tempfile.TemporaryDirectory() as directory:
        for index, (source, target) in enumerate([(actual, expected), (expected, actual)]):
            source.train(range(3))
            source.job.save(f"{directory}/{index}")
            target.job.load(f"{directory}/{index}")
            assert_same_bits(actual.train(range(3, 5)), expected.train(range(3, 5)))
        assert_same_tables(actual, expected)


def check_convert(device: torch.device) -> None:
    dense = nn.Embedding(10, 4).to(device)
    weights, ids = dense.weight.detach().cpu().clone(), torch.tensor([9, 0], device=device)
    module = et.convert(dense, storage="cuda", job=(job := embersync.local_jobs()[0]))
    assert_same_bits(module(ids).detach(), weights[[9, 0]])
    # Ids in host memory work too.
    assert_same_bits(module(np.array([9, 0])).detach(), weights[[9, 0]])
    assert isinstance(module, TableModule) and module._binding.device_storage is not None
    job.finish()


def check_side_streams(device: torch.device) -> None:
    """The backward pass runs on one stream, behind a long kernel, and the step on another.

    The model also has a table in host memory, whose gradient is copied from the first stream.
    """
    actual, expected = create_replicas(device, OPTIMIZERS["adam"])
    streams = torch.cuda.Stream(device), torch.cuda.Stream(device)
    for step in range(5):
        actual.optimizer.zero_grad()
        with torch.cuda.stream(streams[step % 2]):
            _, loss = actual.compute_loss(step)
            torch.cuda._sleep(50_000_000)
            loss.backward()
        with torch.cuda.stream(streams[1 - step % 2]):
            actual.optimizer.step()
    expected.train(range(5))
    assert_same_tables(actual, expected)


def check_no_waiting(device: torch.device) -> None:
    """A steady step returns while the stream is still busy with earlier work."""
    job = embersync.local_jobs()[0]
    modules = nn.ModuleList(et.Embedding(rows, 64, storage="cuda", job=job) for rows in [100_000, None] * 5)
    optimizer, ids = et.Adam(modules), torch.randint(100_000, (10_000,), device=device)
    for step in range(305):
        if step == 304:
            torch.cuda.synchronize()
            torch.cuda._sleep(1_000_000_000)
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.stack([module(ids).sum() for module in modules]).sum().backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    assert not torch.cuda.current_stream().query() and seconds < 0.1, seconds
    job.finish()


def check_ranks(device: torch.device) -> None:
    """Under torchrun, each rank stores its shard of one table on `device`, and of another in host memory."""
    job = embersync.connect()
    assert job.size > 1
    modules = [et.Embedding(None, 12, init=embersync.Constant(0.5), storage=storage) for storage in ("cuda", "cpu")]
    optimizer = et.Adam(modules, lr=0.1)
    torch.manual_seed(job.rank)
    for _ in range(10):
        ids, gradient = torch.randint(100, (64,), device=device), torch.randn(64, 12, device=device)
        optimizer.zero_grad()
        actual, expected = (module(ids) for module in modules)
        assert_same_bits(actual.detach(), expected.detach().cpu())
        torch.autograd.backward([actual, expected], [gradient, gradient.clone()])
        optimizer.step()
    assert modules[0].table.digest() == modules[1].table.digest()
    job.finish()


PORTABLE_CHECKS = [
    check_optimizers,
    check_repeated_ids,
    check_scaling_and_clipping,
    check_rejected_steps,
    check_checkpoints,
    check_convert,
]

if __name__ == "__main__":
    for check in [globals()[name] for name in sys.argv[1:]] or [*PORTABLE_CHECKS, check_side_streams, check_no_waiting]:
        check(torch.device("cuda", 0))
        print(f"{check.__name__}: passed on {torch.cuda.get_device_name(0)}", flush=True)
