"""How ranks find their job: from a launcher's variables, and from an address or a secret passed to `connect`."""

import os
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from subprocesses import build_python_command, run_command

import embersync

LIGHTNING_SCRIPT = """
    import os, lightning, torch, embersync, embersync.torch as et

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.embedding = et.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False)
            self.bias = torch.nn.Parameter(torch.zeros(1))

        def configure_optimizers(self):
            self.table_optimizer = et.SGD(self.embedding, lr=1.0)
            return torch.optim.SGD([self.bias])

        def training_step(self, ids):
            self.manual_backward((self.embedding(ids) + self.bias).sum() * (1 + self.global_rank))
            self.table_optimizer.step()
            job = embersync.connect()
            print(f"rank {job.rank} of {job.size} has {self.embedding(ids).item()}\\n", end="", flush=True)

    if "CONNECT_EARLY" in os.environ:
        embersync.connect()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options)
    trainer.fit(Module(), [torch.tensor([0])])
"""

TRAINING_SOURCE = """
    import os, embersync
    with embersync.connect(os.environ["ADDRESS"], secret=os.environ["SECRET"], hosts_shard={hosts_shard}) as job:
        table = job.table("t", 1, rows=1, optimizer=embersync.Sgd(1.0))
        table.push([0], [[1.0 + job.rank]])
        job.step()
        print(job.rank, job.size, table.pull([0])[0, 0])
"""


@pytest.fixture
def lightning_script(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(textwrap.dedent(LIGHTNING_SCRIPT))
    return path


def test_lightning_ddp_forms_one_job_from_a_model_built_before_the_launch(lightning_script):
    output = run_command(sys.executable, lightning_script, cwd=lightning_script.parent)
    assert "rank 0 of 2 has -1.5" in output and "rank 1 of 2 has -1.5" in output


def test_lightning_ddp_rejects_a_job_started_before_the_launch(lightning_script):
    # Lightning kills the parent process when a child fails.
    options = {"cwd": lightning_script.parent, "expected_status": -9}
    output = run_command(sys.executable, lightning_script, **options, CONNECT_EARLY="1")
    assert "before Lightning launched the other ranks" in output


def assert_ranks_form_one_job(address, secret, hosts_shard):
    """Runs two ranks with the variables of a multi-host Open MPI launch, which include no address and no secret."""

    def run_rank(rank):
        return run_command(
            *build_python_command(TRAINING_SOURCE.format(hosts_shard=hosts_shard)),
            ADDRESS=address,
            SECRET=secret,
            EMBERSYNC_TRANSPORT="shm",
            OMPI_COMM_WORLD_RANK=str(rank),
            OMPI_COMM_WORLD_SIZE="2",
            OMPI_COMM_WORLD_LOCAL_SIZE="1",
        )

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(run_rank, range(2))) == ["0 2 -1.5\n", "1 2 -1.5\n"]


def test_ranks_join_the_running_scheduler_passed_to_connect():
    with embersync.Scheduler(workers=2, servers=2) as scheduler:
        assert_ranks_form_one_job(scheduler.address, scheduler.secret, hosts_shard=True)


def test_rank_0_runs_the_scheduler_at_a_free_address_passed_to_connect():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    assert_ranks_form_one_job(address, "7c1f0b5e9d2a48e6b3a90f74c5d81e26", hosts_shard=False)


LAUNCHER_VARIABLES = {
    "torch.distributed": "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={job_id}",
    "MPICH": "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALNRANKS=2 MASTER_PORT={job_id}",
    "srun inside salloc": "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_STEP_ID=0"
    " SLURM_JOB_ID={job_id} SLURM_PTY_PORT=4000",
}


@pytest.mark.parametrize("launcher", LAUNCHER_VARIABLES)
def test_ranks_form_one_job_from_the_launchers_variables(launcher):
    command = build_python_command("""
        import embersync
        job = embersync.connect(timeout=120)
        table = job.table("t", 1, rows=1, optimizer=embersync.Sgd(1.0))
        table.push([0], [[1.0 + job.rank]])
        job.step()
        print(job.rank, job.size, table.pull([0])[0, 0])
    """)

    def run_rank(rank):
        assignments = LAUNCHER_VARIABLES[launcher].format(rank=rank, job_id=os.getpid() % 65536).split()
        return run_command(*command, **dict(assignment.split("=") for assignment in assignments))

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(run_rank, range(2))) == ["0 2 -1.5\n", "1 2 -1.5\n"]
