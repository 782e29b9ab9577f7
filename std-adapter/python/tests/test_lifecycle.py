"""Admission, expiry and eviction in the NumPy API."""

import numpy as np
import pytest

import embersync


def train_step(job: embersync.Job, table: embersync.Table, ids: list[int]) -> None:
    table.push(ids, np.full((len(ids), 1), -1, np.float32))
    job.step()


def test_rows_are_admitted_expired_and_evicted() -> None:
    [job] = embersync.local_jobs(1)
    with job:
        optimizer, init = embersync.Sgd(1.0), embersync.Constant(10.0)
        table = job.table("items", 1, optimizer=optimizer, init=init, min_count=2, ttl_steps=4, max_rows=2)
        assert (table.min_count, table.ttl_steps, table.max_rows) == (2, 4, 2)
        for ids in ([1], [1, 2], [2, 3], [3]):
            train_step(job, table, ids)
        assert table.pull([1, 2, 3, 4]).ravel().tolist() == [11, 11, 11, 0]
        for expected in ([False, True, True], [False, True, True], [False, False, True]):
            train_step(job, table, [])
            assert table.contains([1, 2, 3]).tolist() == expected
        assert table.read_lifecycle_counters() == {"admitted": 3, "expired": 1, "evicted": 1}


def test_invalid_settings_are_rejected() -> None:
    [job] = embersync.local_jobs(1)
    with job:
        for parameter, value in (("min_count", 0), ("min_count", 2**16), ("ttl_steps", -1), ("max_rows", 0)):
            with pytest.raises(embersync.InvalidError, match=f"{parameter} must be in range.*got {value}"):
                job.table("items", 1, **{parameter: value})
        with pytest.raises(embersync.InvalidError, match="need a hashed table"):
            job.table("items", 1, rows=10, ttl_steps=5)
