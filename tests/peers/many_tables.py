#!/usr/bin/env python3
"""Times a training step with autograd over many tables, before and after `embersync.torch.convert`.

    many_tables.py [--optimizer sgd] [--bag 1] [--rounds 15] [--shapes 26x50000x1024 ...] [--models ...]

A shape is TABLESxROWSxIDS, with the ids of one table in a step. Each model returns its tables' rows in one tensor,
which receives a fixed gradient. The models alternate, on one thread. It prints a Markdown table of median step times,
with each converted model's speed relative to its original and to FBGEMM's batched operator. It needs torchrec and
fbgemm-gpu-cpu.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from step import generate_ids
from torch import Tensor, nn

import embersync
import embersync.torch

LR = 0.001
BATCH_COUNT = 32
Step = Callable[[int], object]
#: A module, and the function that computes its output for the batch with an index.
Model = tuple[nn.Module, Callable[[int], Tensor]]


@dataclass
class Workload:
    table_count: int
    row_count: int
    dim: int
    bag_size: int
    optimizer: str
    #: Of shape (batches, tables, ids).
    ids: Tensor

    @property
    def bag_count(self) -> int:
        return self.ids.size(2) // self.bag_size

    @property
    def table_names(self) -> list[str]:
        return [f"table_{index}" for index in range(self.table_count)]

    def create_features(self, batch_index: int) -> Any:
        """Returns a new jagged tensor, as a data loader does: one that is reused has cached its offsets."""
        lengths = torch.full((self.table_count * self.bag_count,), self.bag_size, dtype=torch.int32)
        return torchrec.KeyedJaggedTensor(self.table_names, self.ids[batch_index].view(-1), lengths=lengths)


def create_bag_collection(workload: Workload) -> Model:
    configs = [torchrec.EmbeddingBagConfig(workload.row_count, workload.dim, name) for name in workload.table_names]
    collection = torchrec.EmbeddingBagCollection(configs)
    return collection, lambda index: collection(workload.create_features(index)).values()


def create_row_collection(workload: Workload) -> Model:
    configs = [torchrec.EmbeddingConfig(workload.row_count, workload.dim, name) for name in workload.table_names]
    collection = torchrec.EmbeddingCollection(configs)
    return collection, lambda index: torch.cat(
        [rows.values() for rows in collection(workload.create_features(index)).values()], dim=1
    )


def create_module_list(workload: Workload, create_module: Callable[[], nn.Module], *offsets: Tensor) -> Model:
    modules = nn.ModuleList(create_module() for _ in range(workload.table_count))
    batches = [batch.unbind() for batch in workload.ids]
    return modules, lambda index: torch.cat(
        [module(ids, *offsets) for module, ids in zip(modules, batches[index], strict=True)], dim=1
    )


def create_bag_list(workload: Workload) -> Model:
    return create_module_list(
        workload,
        lambda: nn.EmbeddingBag(workload.row_count, workload.dim, mode="sum", sparse=True),
        torch.arange(workload.bag_count) * workload.bag_size,
    )


def create_row_list(workload: Workload) -> Model:
    return create_module_list(workload, lambda: nn.Embedding(workload.row_count, workload.dim, sparse=True))


MODELS = {
    "EmbeddingBagCollection": create_bag_collection,
    "EmbeddingCollection": create_row_collection,
    "EmbeddingBag": create_bag_list,
    "Embedding": create_row_list,
}


def create_model_step(workload: Workload, model: Model) -> Step:
    module, compute_output = model
    optimizer = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[workload.optimizer](module.parameters(), LR)
    gradient = torch.randn(compute_output(0).shape)

    def run_step(batch_index: int) -> None:
        optimizer.zero_grad()
        compute_output(batch_index).backward(gradient)
        optimizer.step()

    return run_step


def create_fbgemm_step(workload: Workload) -> Step:
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.row_count, workload.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * workload.table_count,
        optimizer={"sgd": EmbOptimType.EXACT_SGD, "adagrad": EmbOptimType.EXACT_ADAGRAD}[workload.optimizer],
        learning_rate=LR,
        stochastic_rounding=False,
    )
    batches = workload.ids.flatten(1).unbind()
    offsets = torch.arange(workload.table_count * workload.bag_count + 1) * workload.bag_size
    gradient = torch.randn(workload.bag_count, workload.table_count * workload.dim)
    return lambda index: tables(batches[index], offsets).backward(gradient)


def measure_median_ms(steps: list[Step], round_count: int, clock: Callable[[], float]) -> list[float]:
    """Returns the median time of each of `steps`. In each round, each runs all batches, or as many as fit in 0.1 s."""
    durations: list[list[float]] = [[] for _ in steps]
    for _ in range(round_count):
        for step, step_durations in zip(steps, durations, strict=True):
            round_start = clock()
            for batch_index in range(BATCH_COUNT):
                start = clock()
                step((len(step_durations) + 1) % BATCH_COUNT)
                step_durations.append(clock() - start)
                if batch_index > 0 and clock() - round_start > 0.1:
                    break
    return [statistics.median(step_durations) * 1e3 for step_durations in durations]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["26x50000x1024", "200x10000x128", "1x100000x64"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimizer", choices=["sgd", "adagrad"], default="sgd")
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--bag", type=int, default=1, help="ids in a bag; it must divide IDS")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="measure the process's CPU time, on a loaded machine")
    options = parser.parse_args()
    torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter

    print("| Tables x rows x ids | Model | FBGEMM, ms | Original, ms | Converted, ms | x FBGEMM | x original |")
    print("|---|---|---|---|---|---|---|")
    for shape in options.shapes:
        table_count, row_count, id_count = map(int, shape.split("x"))
        ids = torch.from_numpy(generate_ids("zipf", row_count, (BATCH_COUNT, table_count, id_count)))
        workload = Workload(table_count, row_count, options.dim, options.bag, options.optimizer, ids)
        fbgemm_step = create_fbgemm_step(workload)
        for name in options.models:
            with embersync.connect():
                original_model, converted_model = MODELS[name](workload), MODELS[name](workload)
                embersync.torch.convert(converted_model[0])
                model_steps = [create_model_step(workload, model) for model in (original_model, converted_model)]
                fbgemm, original, converted = measure_median_ms([fbgemm_step, *model_steps], options.rounds, clock)
            print(
                f"| {shape} | `{name}` | {fbgemm:.3g} | {original:.3g} | {converted:.3g}"
                f" | {fbgemm / converted:.1f} | {original / converted:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
