#!/usr/bin/env python3
"""Times a step of the reference workload over Torch RPC: lookup, then lazy Adam, on a table in another process.

Prints the median as one JSON line.
"""

import json
import os
import socket
import statistics
import time

import torch
from step import LR, generate_ids
from torch.distributed import rpc
from torch.multiprocessing.spawn import spawn

ROW_COUNT, DIM, BATCH_SIZE, STEP_COUNT = 2_000_000, 64, 16_384, 60


class Shard:
    """The server's state. It is stored on a class because RPC can call only importable names."""

    rows: torch.nn.Parameter
    optimizer: torch.optim.Optimizer


def create_shard() -> None:
    Shard.rows = torch.nn.Parameter(torch.randn(ROW_COUNT, DIM))
    Shard.optimizer = torch.optim.SparseAdam([Shard.rows], LR)


def pull_rows(ids: torch.Tensor) -> torch.Tensor:
    return Shard.rows.data.index_select(0, ids)


def push_gradients(ids: torch.Tensor, gradients: torch.Tensor) -> None:
    Shard.rows.grad = torch.sparse_coo_tensor(ids[None], gradients, Shard.rows.shape, check_invariants=False)
    Shard.optimizer.step()


def time_steps() -> None:
    batches = torch.tensor(generate_ids("zipf", ROW_COUNT, (STEP_COUNT, BATCH_SIZE)))
    gradients = torch.randn(BATCH_SIZE, DIM)
    rpc.rpc_sync("server", create_shard)
    times = []
    for ids in (batch.clone() for batch in batches):
        start = time.perf_counter()
        rpc.rpc_sync("server", pull_rows, (ids,))
        rpc.rpc_sync("server", push_gradients, (ids, gradients))
        times.append(time.perf_counter() - start)
    print(json.dumps({"step_ms": statistics.median(times[STEP_COUNT // 4 :]) * 1e3}))


def run_process(rank: int) -> None:
    torch.set_num_threads(1)
    rpc.init_rpc(("worker", "server")[rank], rank=rank, world_size=2)
    if rank == 0:
        time_steps()
    rpc.shutdown()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    spawn(run_process, nprocs=2)
