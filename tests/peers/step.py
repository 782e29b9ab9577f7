#!/usr/bin/env python3
"""Times one training step (lookup, then update) of a Python library, and prints one JSON line.

    step.py RUNNER OPTIMIZER [--dim 64] [--ids zipf] ...
    step.py -      reads one argument list per line from standard input, so that each library is imported once

The flags are those of `embersync bench`. `ms` is the median step time, or null where the library cannot run the
case. A library is imported only when it is selected, so each can be installed in a separate environment.
"""

import argparse
import functools
import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Case = argparse.Namespace
Ids = NDArray[np.int64]  # [steps, tables, batch]
Floats = NDArray[np.float32]
Step = Callable[[int], object]
LR = 0.001


def generate_ids(kind: str, rows: int, shape: tuple[int, ...], seed: int = 0) -> Ids:
    """Returns ids in `range(rows)` with the distribution `kind`, as `embersync bench --ids` defines it."""
    rng = np.random.default_rng(seed)
    if kind == "uniform":
        return rng.integers(0, rows, shape)
    if kind == "zipf":
        cumulative_weights = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -1.05)
        return np.searchsorted(cumulative_weights, rng.random(shape) * cumulative_weights[-1]) * 2654435761 % rows
    if kind == "new":
        return np.arange(np.prod(shape)).reshape(shape) * 2654435761 % rows
    stride = {"equal": 0, "sequential": 1, "strided": 1024}[kind]
    return (rng.integers(0, rows, (*shape[:-1], 1)) + stride * np.arange(shape[-1])) % rows


def look_up_separately(*calls: tuple[Any, ...]) -> list[Any]:
    return [table(*arguments) for table, *arguments in calls]


def create_autograd_step(
    case: Case,
    ids: Ids,
    grad: Floats,
    tables: list[Any],
    optimizer: Any,
    look_up: Callable[..., Any] = look_up_separately,
) -> Step:
    import torch

    # `clone` copies into memory that torch aligns to a cache line, like a real gradient and like FBGEMM's.
    grads = [torch.from_numpy(grad).clone()] * case.tables
    offsets = [torch.arange(0, case.batch, case.bag)] if case.bag else []
    calls = [[(*pair, *offsets) for pair in zip(tables, step, strict=True)] for step in torch.from_numpy(ids)]

    def run_step(step_index: int) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(look_up(*calls[step_index]), grads)
        optimizer.step()

    return run_step


def create_torch_step(case: Case, ids: Ids, grad: Floats) -> Step | None:
    import torch

    torch.set_num_threads(case.threads)
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "sgd": torch.optim.SGD,
        "adagrad": torch.optim.Adagrad,
        "lazy-adam": torch.optim.SparseAdam,
        "adam": lambda weights, lr: torch.optim.Adam(weights, lr, fused=True),
    }
    if case.optimizer not in optimizers:
        return None

    def create_table() -> torch.nn.Module:
        weights, sparse = torch.full((case.rows, case.dim), 0.1), case.optimizer != "adam"
        if case.bag:
            return torch.nn.EmbeddingBag(case.rows, case.dim, mode="sum", sparse=sparse, _weight=weights)
        return torch.nn.Embedding(case.rows, case.dim, sparse=sparse, _weight=weights)

    tables = [create_table() for _ in range(case.tables)]
    return create_autograd_step(case, ids, grad, tables, optimizers[case.optimizer]([t.weight for t in tables], LR))


def create_job_and_tables(case: Case, declare: Callable[[Any, str, int | None], Any]) -> tuple[Any, list[Any]]:
    """Creates a job, and calls `declare` with it and with the name and row count of each table."""
    import embersync

    (job,) = embersync.local_jobs(threads=case.threads)
    return job, [
        declare(job, f"table-{index}", case.rows if case.keys == "ranged" else None) for index in range(case.tables)
    ]


def write_all_rows(case: Case, job: Any, tables: list[Any], gradient: Floats) -> None:
    """Allocates every row of `tables`, as the other libraries do at construction."""
    for start in range(0, 0 if case.ids == "new" else case.rows, 1 << 16):
        ids = np.arange(start, min(start + (1 << 16), case.rows))
        for table in tables:
            table.push(ids, np.resize(gradient, (len(ids), case.dim)))
        job.step()


def create_numpy_step(case: Case, ids: Ids, grad: Floats) -> Step:
    import embersync

    optimizer_classes: list[Any] = [
        embersync.Sgd,
        embersync.Adagrad,
        embersync.RowwiseAdagrad,
        embersync.Adam,
        embersync.LazyAdam,
    ]
    optimizers_by_name: dict[str, Any] = {
        optimizer_class.kind: optimizer_class(LR) for optimizer_class in optimizer_classes
    } | {"ftrl": embersync.Ftrl(LR, 1e-4, 1e-4)}
    settings = {"optimizer": optimizers_by_name[case.optimizer], "init": embersync.Normal(0.01)}
    job, tables = create_job_and_tables(case, lambda job, name, rows: job.table(name, case.dim, rows, **settings))
    write_all_rows(case, job, tables, grad)
    bags = embersync.Bags(np.append(np.arange(0, case.batch, case.bag), case.batch)) if case.bag else None
    pulls = [[(table, table_ids, bags) for table, table_ids in zip(tables, step, strict=True)] for step in ids]

    def run_step(step_index: int) -> None:
        if case.tables == 1:
            tables[0].pull(pulls[step_index][0][1], bags)
        else:
            job.pull(*pulls[step_index])
        for table, table_ids, _ in pulls[step_index]:
            table.push(table_ids, grad, bags)
        job.step()

    return run_step


def create_embersync_torch_step(case: Case, ids: Ids, grad: Floats, as_fields: bool = False) -> Step:
    import torch

    import embersync.torch as embersync_torch

    torch.set_num_threads(case.threads)
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "sgd": embersync_torch.SGD,
        "adagrad": embersync_torch.Adagrad,
        "rowwise-adagrad": embersync_torch.RowwiseAdagrad,
        "lazy-adam": embersync_torch.SparseAdam,
        "adam": embersync_torch.Adam,
        "ftrl": functools.partial(embersync_torch.Ftrl, l1=1e-4, l2=1e-4),
    }
    create_module: Callable[..., Any] = (
        functools.partial(embersync_torch.EmbeddingBag, mode="sum") if case.bag else embersync_torch.Embedding
    )
    if as_fields:
        ids, grad = ids.transpose(0, 2, 1)[:, None].copy(), np.repeat(grad[:, None], case.tables, axis=1)
        sizes = [case.rows] * case.tables
        case = Case(**{**vars(case), "tables": 1, "rows": sum(sizes)})
        job, modules = create_job_and_tables(
            case, lambda job, name, _: embersync_torch.FieldEmbedding(sizes, case.dim, name=name, job=job)
        )
    else:
        job, modules = create_job_and_tables(
            case, lambda job, name, rows: create_module(rows, case.dim, name=name, job=job)
        )
    optimizer = optimizers[case.optimizer](modules, LR)
    write_all_rows(case, job, [module.table for module in modules], grad)
    return create_autograd_step(
        case, ids, grad, modules, optimizer, embersync_torch.pull if case.tables > 1 else look_up_separately
    )


def create_fbgemm_step(case: Case, ids: Ids, grad: Floats) -> Step | None:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    torch.set_num_threads(case.threads)
    kinds = {
        "sgd": EmbOptimType.EXACT_SGD,
        "adagrad": EmbOptimType.EXACT_ADAGRAD,
        "rowwise-adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    }
    if case.optimizer not in kinds or case.dim % 4:
        return None
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(case.rows, case.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * case.tables,
        optimizer=kinds[case.optimizer],
        learning_rate=LR,
        stochastic_rounding=False,
    )
    id_batches = list(torch.from_numpy(ids).flatten(1))
    starts = torch.arange(0, case.batch, case.bag or 1) + case.batch * torch.arange(case.tables)[:, None]
    offsets = torch.cat([starts.flatten(), torch.tensor([case.batch * case.tables])])
    grads = torch.from_numpy(grad).repeat(1, case.tables)
    return lambda step_index: tables(id_batches[step_index], offsets).backward(grads)


def create_tensorflow_step(case: Case, ids: Ids, grad: Floats) -> Step | None:
    if case.optimizer not in ("adagrad", "ftrl") or case.tables > 1 or case.bag:
        return None
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(case.threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    w, accum, linear = (tf.Variable(tf.fill((case.rows, case.dim), 0.1)) for _ in range(3))
    id_batches, gradients = [tf.constant(step[0]) for step in ids], tf.constant(grad)

    @tf.function
    def run_step(batch: Any, gradients: Any) -> Any:
        rows = tf.gather(w, batch)
        unique, inverse_indexes = tf.unique(batch)
        summed = tf.math.unsorted_segment_sum(gradients, inverse_indexes, tf.size(unique))
        apply_arguments = {"var": w.handle, "accum": accum.handle, "lr": LR, "grad": summed, "indices": unique}
        if case.optimizer == "adagrad":
            tf.raw_ops.ResourceSparseApplyAdagradV2(epsilon=1e-10, **apply_arguments)
        else:
            tf.raw_ops.ResourceSparseApplyFtrl(linear=linear.handle, l1=1e-4, l2=1e-4, lr_power=-0.5, **apply_arguments)
        return rows

    return lambda step_index: run_step(id_batches[step_index], gradients)


def create_mindspore_step(case: Case, ids: Ids, grad: Floats) -> Step | None:
    # MindSpore's sparse kernels require that the batch size is at most the row count.
    if case.optimizer not in ("adam", "lazy-adam", "ftrl") or case.tables > 1 or case.bag or case.batch > case.rows:
        return None
    is_first_import = "mindspore" not in sys.modules
    import mindspore as ms

    if is_first_import:
        ms.set_context(mode=ms.GRAPH_MODE)
        ms.set_device("CPU")
        ms.device_context.cpu.op_tuning.threads_num(case.threads)
    is_ftrl = case.optimizer == "ftrl"

    class Net(ms.nn.Cell):
        def __init__(self) -> None:
            super().__init__()
            initial_values = np.full((case.rows, case.dim), 0.1, np.float32)
            self.w, self.m, self.v = (ms.Parameter(ms.Tensor(initial_values), name=name) for name in "wmv")
            self.apply_rows = {
                "adam": ms.ops.FusedSparseAdam,
                "lazy-adam": ms.ops.FusedSparseLazyAdam,
                "ftrl": lambda: ms.ops.FusedSparseFtrl(LR, 1e-4, 1e-4, -0.5),
            }[case.optimizer]()

        def construct(self, batch: Any, gradients: Any) -> Any:
            rows = ms.ops.gather(self.w, batch, 0)
            if is_ftrl:
                self.apply_rows(self.w, self.m, self.v, gradients, batch)
            else:
                self.apply_rows(self.w, self.m, self.v, 0.9, 0.999, LR, 0.9, 0.999, 1e-8, gradients, batch)
            return rows

    net, gradients = Net(), ms.Tensor(grad)
    id_batches = [ms.Tensor(step[0].astype(np.int32)) for step in ids]
    return lambda step_index: net(id_batches[step_index], gradients).asnumpy()


RUNNERS: dict[str, Callable[[Case, Ids, Floats], Step | None]] = {
    "embersync-numpy": create_numpy_step,
    "embersync-torch": create_embersync_torch_step,
    "embersync-fields": functools.partial(create_embersync_torch_step, as_fields=True),
    "torch": create_torch_step,
    "fbgemm": create_fbgemm_step,
    "tensorflow": create_tensorflow_step,
    "mindspore": create_mindspore_step,
}


def measure_median_ms(case: Case) -> float | None:
    ids = generate_ids(case.ids, case.rows, (case.warmup + case.steps, case.tables, case.batch))
    output_rows = -(-case.batch // (case.bag or 1))
    grad = np.random.default_rng(1).standard_normal((output_rows, case.dim), np.float32) * np.float32(case.gradient)
    step = RUNNERS[case.runner](case, ids, grad)
    if step is None:
        return None
    step(0)
    times = [0.0]
    for step_index in range(1, len(ids)):
        start = time.perf_counter()
        step(step_index)
        times.append(time.perf_counter() - start)
        if step_index >= 8 and step_index % 4 == 0 and sum(times[-64:]) > case.seconds:
            break
    return float(np.median(times[len(times) * case.warmup // len(ids) + 1 :])) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runner", choices=RUNNERS)
    parser.add_argument("optimizer")
    integer_flags = {
        "rows": 2_000_000,
        "dim": 64,
        "batch": 16_384,
        "tables": 1,
        "warmup": 50,
        "steps": 200,
        "threads": 1,
    }
    for flag, default in integer_flags.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--bag", type=int)
    parser.add_argument("--ids", choices=["zipf", "uniform", "equal", "sequential", "strided", "new"], default="zipf")
    parser.add_argument("--keys", choices=["ranged", "hashed"], default="ranged", help="applies only to embersync")
    parser.add_argument("--gradient", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=0.7, help="stop early once 64 steps or fewer took this long")
    for arguments in map(str.split, sys.stdin) if sys.argv[1:] == ["-"] else [sys.argv[1:]]:
        case = parser.parse_args(arguments)
        print(json.dumps({**vars(case), "ms": measure_median_ms(case)}), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
