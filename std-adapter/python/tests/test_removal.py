"""Removing rows, dropping tables, and the values of ids without a row."""

import sys
from pathlib import Path

import numpy as np
import pytest

import embersync
from embersync import Bags


def test_removed_ids_are_missing():
    with embersync.local_jobs(servers=3)[0] as job:
        table = job.table("items", dim=1, init=embersync.Constant(100.0))
        table.assign([1, 2, -3], [[1], [2], [4]])
        table.remove([2, 9])
        assert table.contains([[1, 2], [-3, 9]]).tolist() == [[True, False], [True, False]]
        assert table.pull([1, 2]).tolist() == [[1], [100]]
        assert table.pull([1, 2], missing="zeros").tolist() == [[1], [0]]
        assert table.pull([1, 2, -3], Bags([0, 3]), missing="zeros").tolist() == [[5]]
        assert job.pull((table, [2]), missing="zeros")[0].tolist() == [[0]]
        with pytest.raises(embersync.InvalidError, match="missing must be 'init' or 'zeros', not 'zero'"):
            table.pull([1], missing="zero")


def test_a_dropped_name_can_be_declared_again():
    with embersync.local_jobs()[0] as job:
        old_table = job.table("items", dim=1)
        job.drop_table(old_table)
        with pytest.raises(embersync.ClosedError, match="table items was dropped"):
            old_table.pull([1])
        new_table = job.table("items", dim=2, rows=3)
        with pytest.raises(embersync.ClosedError, match="was dropped"):
            job.drop_table(old_table)
        assert new_table.pull([1]).shape == (1, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_drop_table_and_finish_free_memory_while_handles_exist():
    def read_resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20

    job = embersync.local_jobs()[0]
    tables = [job.table(name, dim=1024, rows=16384) for name in "ab"]
    for table in tables:
        table.assign(np.arange(16384), np.ones((16384, 1024), np.float32))
    for free_table in [lambda: job.drop_table("a"), job.finish]:
        resident_megabytes = read_resident_megabytes()
        free_table()
        assert resident_megabytes - read_resident_megabytes() >= 60
