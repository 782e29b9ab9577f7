"""Times a step through autograd (lookup, backward pass and update) on a GPU, beside `torch.nn.Embedding`.

Usage: benchmark.py [large] [reference]
"""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import embersync
import embersync.torch as et

sys.path.insert(0, str(Path(__file__).parents[1] / "peers"))
from step import generate_ids  # type: ignore[import-not-found]


class Shape(NamedTuple):
    table_count: int
    row_count: int
    dim: int
    batch_size: int


SHAPES = {"large": Shape(10, 1_677_721, 128, 104_857), "reference": Shape(1, 2_000_000, 64, 16_384)}
BATCH_COUNT, ROUND_COUNT, STEPS_PER_ROUND = 20, 5, 40
LR = 1e-3
#: For each optimizer: ours, torch's, and whether torch's takes sparse gradients.
OPTIMIZERS: dict[str, tuple[Any, Callable[..., Any], bool]] = {
    "sgd": (et.SGD, torch.optim.SGD, True),
    "adagrad": (et.Adagrad, torch.optim.Adagrad, True),
    "lazy adam": (et.SparseAdam, torch.optim.SparseAdam, True),
    "adam": (et.Adam, lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=True), False),
}


def measure_step_ms(shape: Shape, ids: Tensor, modules: nn.ModuleList, optimizer: torch.optim.Optimizer) -> float:
    """Returns the median over several rounds of the mean step time, after every row has been written once."""
    gradients = [0.1 * torch.randn(shape.batch_size, shape.dim, device="cuda") for _ in modules]
    has_tables = isinstance(modules[0], et.Embedding)

    def run_step(calls: list[tuple[Any, Tensor]]) -> None:
        optimizer.zero_grad()
        outputs = et.pull(*calls) if has_tables else [module(batch) for module, batch in calls]
        torch.autograd.backward(outputs, gradients)
        optimizer.step()

    for start in range(0, shape.row_count if has_tables else 0, shape.batch_size):
        batch = torch.arange(start, start + shape.batch_size, device="cuda") % shape.row_count
        run_step([(module, batch) for module in modules])
    steps, times = [list(zip(modules, batches, strict=True)) for batches in ids], []
    for _ in range(ROUND_COUNT + 1):
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        for index in range(STEPS_PER_ROUND):
            run_step(steps[index % BATCH_COUNT])
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start_time) / STEPS_PER_ROUND * 1e3)
    return float(np.median(times[1:]))


def measure_optimizer(shape: Shape, ids: Tensor, name: str) -> list[float]:
    """Returns the step time of ranged tables, of hashed tables, and of torch."""
    table_optimizer, torch_optimizer, is_sparse = OPTIMIZERS[name]
    times = []
    for row_count in (shape.row_count, None):
        job = embersync.local_jobs()[0]
        modules = nn.ModuleList(et.Embedding(row_count, shape.dim, storage="cuda", job=job) for _ in ids[0])
        times.append(measure_step_ms(shape, ids, modules, table_optimizer(modules, lr=LR)))
        job.finish()
    modules = nn.ModuleList(nn.Embedding(shape.row_count, shape.dim, sparse=is_sparse, device="cuda") for _ in ids[0])
    return [*times, measure_step_ms(shape, ids, modules, torch_optimizer(modules.parameters(), lr=LR))]


if __name__ == "__main__":
    for shape_name in sys.argv[1:] or SHAPES:
        shape = SHAPES[shape_name]
        ids = generate_ids("zipf", shape.row_count, (BATCH_COUNT, shape.table_count, shape.batch_size))
        print(f"{shape}, on {torch.cuda.get_device_name()} with torch {torch.__version__}, in ms a step")
        for optimizer_name in OPTIMIZERS:
            ranged, hashed, dense = measure_optimizer(shape, torch.from_numpy(ids).cuda(), optimizer_name)
            print(f"{optimizer_name:10} ranged {ranged:.3f}  hashed {hashed:.3f}  torch {dense:.3f}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
