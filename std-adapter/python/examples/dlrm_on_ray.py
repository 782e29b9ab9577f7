"""Runs dlrm.py, unchanged, as Ray tasks.

    python dlrm_on_ray.py --workers 2

Ray assigns no ranks, so the driver runs the scheduler and passes each task its rank and the secret. On a
cluster, pass the driver's own address as --host, so that the tasks can reach it.
"""

import argparse
import os
from pathlib import Path

import ray
import torch.distributed as dist

import embersync


@ray.remote(max_retries=0)
def run_rank(rank: int, worker_count: int, scheduler: str, secret: str, store: tuple[str, int], steps: int) -> None:
    import dlrm

    # The variables that torchrun would set for DistributedDataParallel.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(worker_count), MASTER_ADDR=store[0], MASTER_PORT=str(store[1]))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    embersync.connect(scheduler, secret=secret, rank=rank, hosts_shard=True)
    dlrm.train(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--host", default="127.0.0.1", help="the address at which workers connect to this process")
    arguments = parser.parse_args()
    worker_count, host = arguments.workers, arguments.host

    ray.init(runtime_env={"working_dir": str(Path(__file__).parent)})
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    with embersync.Scheduler(workers=worker_count, servers=worker_count, bind=f"{host}:0") as scheduler:
        task_arguments = worker_count, scheduler.address, scheduler.secret, (host, store.port), arguments.steps
        ray.get([run_rank.remote(rank, *task_arguments) for rank in range(worker_count)])


if __name__ == "__main__":
    main()
