"""Child processes of a worker: forks, DataLoader workers and readers."""

import sys
import textwrap

import numpy as np
import pytest
import torch
from subprocesses import build_launch_command, build_python_command, run_command, start_server
from support import take_step

import embersync
import embersync.torch as et


class TableAccessDataset(torch.utils.data.Dataset):
    """Returns each index, with the number of calls on the parent's job that raised `ClosedError`."""

    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 4

    def __getitem__(self, index):
        error_count = 0
        for call in (lambda: self.module([index]), embersync.connect, lambda: len(self.module.table)):
            try:
                call()
            except embersync.ClosedError as cause:
                error_count += "a forked child cannot use it" in str(cause)
        return index, error_count


def test_forked_loader_workers_leave_the_job_intact():
    with start_server() as (scheduler, _), embersync.connect(scheduler.address, secret=scheduler.secret):
        module = et.Embedding(4, 1, init=embersync.Constant())
        optimizer = et.SGD(module, lr=1)
        dataset = TableAccessDataset(module)
        loader = torch.utils.data.DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork")
        for _ in range(2):
            for ids, error_counts in loader:
                assert error_counts.tolist() == [3, 3]
                take_step(module(ids).sum(), optimizer)
        assert module(range(4)).flatten().tolist() == [-2] * 4


def test_a_forked_child_inherits_frozen_tables_and_no_training_tables(tmp_path):
    source = f"""
        import gc, os, sys, numpy as np, embersync

        def read_anonymous_mib():
            with open("/proc/self/smaps_rollup") as lines:
                return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous:")) >> 10

        job = embersync.connect()
        small_table = job.table("small", 256, rows=8192)
        small_table.assign(range(8192), np.ones((8192, 256), np.float32))
        job.save({str(tmp_path)!r})
        frozen_table = embersync.open({str(tmp_path)!r}).table("small")
        table = job.table("large", 256, rows=128 << 10)
        for ids in np.arange(table.rows).reshape(-1, 1024):
            table.assign(ids, np.ones((1024, 256), np.float32))
        parent_mib = read_anonymous_mib()
        if os.fork() == 0:
            assert parent_mib - read_anonymous_mib() >= 120, (parent_mib, read_anonymous_mib())
            assert frozen_table.pull(range(8192)).min() == 1
            for call in (lambda: table.pull([0]), table.written, table.digest, job.step, job.finish):
                try:
                    call()
                except embersync.ClosedError as cause:
                    print(cause)
            del job, table, small_table
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0 and table.pull(range(0, table.rows, 64)).min() == 1
    """
    assert run_command(*build_python_command(source)).count("a forked child cannot use it") == 5


TOP_LEVEL_SCRIPT = """
    import sys, torch, embersync, embersync.torch as et

    job = embersync.connect(timeout=120)
    module = et.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False)
    fields = et.FieldEmbedding([2, 3], 1)
    optimizer = et.SGD([module, fields], lr=1)
    rank = job.rank

    class Dataset(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            error_count = 0
            for call in (lambda: module([index]), optimizer.step, job.barrier, lambda: len(module.table)):
                try:
                    call()
                except embersync.ClosedError as cause:
                    error_count += "belongs to the parent process" in str(cause)
            return index, rank, error_count

    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(Dataset(), 2, num_workers=1, multiprocessing_context=sys.argv[1])
        for ids, ranks, error_counts in loader:
            assert ranks.tolist() == [rank] * 2 and error_counts.tolist() == [4] * 2, (ranks, error_counts)
            optimizer.zero_grad()
            module(ids).sum().backward()
            optimizer.step()
        print("trained", module(range(4)).sum().item())
"""


@pytest.mark.parametrize(("start_method", "worker_count"), [("spawn", 2), ("forkserver", 1)])
def test_loader_workers_can_import_a_script_that_builds_modules(tmp_path, start_method, worker_count):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(TOP_LEVEL_SCRIPT))
    output = run_command(*build_launch_command(worker_count), sys.executable, script, start_method)
    assert output.count("trained -4.0") == worker_count


def test_modules_that_are_built_before_lightning_launches_join_the_later_job():
    source = """
        import sys, types, pytest, torch, embersync, embersync.torch as et
        sys.modules["lightning"] = types.ModuleType("lightning")
        weights = torch.eye(3)
        pretrained, fields = et.Embedding.from_pretrained(weights), et.FieldEmbedding([2, 3], 1)
        weights.zero_()
        torch.nn.init.constant_(fields.weight, 7)
        with pytest.raises(embersync.InvalidError, match="already has the table"):
            et.Embedding(1, 1, name="embedding-0")
        # Settings are accepted only while this process has no job.
        job = embersync.connect(servers=2)
        assert torch.equal(pretrained(range(3)), torch.eye(3)) and fields([1, 2]).sum() == 14
        assert [module.table.name for module in (pretrained, fields)] == ["embedding-0", "embedding-1"]
        job.finish()
        assert torch.equal(et.Embedding.from_pretrained(torch.eye(2), padding_idx=0)(range(2)), torch.eye(2))
    """
    run_command(*build_python_command(source))


def test_a_reader_pulls_from_a_running_job():
    with start_server() as (scheduler, _), embersync.connect(scheduler.address, secret=scheduler.secret) as job:
        reader_source = f"""
            import embersync
            with embersync.connect({scheduler.address!r}, reader=True) as job:
                print(job.open_table("t").pull(7))
        """
        job.table("t", 2).assign([7], np.ones((1, 2)))
        assert run_command(*build_python_command(reader_source), EMBERSYNC_SECRET=scheduler.secret) == "[1. 1.]\n"
