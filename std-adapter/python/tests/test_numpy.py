"""The NumPy interface: results, accepted inputs and rejected inputs."""

import json
import math

import numpy as np
import pytest
from subprocesses import ROOT
from support import run_on_ranks

import embersync
from embersync import Bags


@pytest.fixture
def table(job):
    """Row i is [i, -i]."""
    table = job.table("t", dim=2, rows=100, optimizer=embersync.Sgd(lr=1.0))
    table.assign(range(100), np.arange(100)[:, None] * [1, -1])
    return table


@pytest.mark.parametrize("source", ["torch", "mindspore", "tensorflow"])
def test_optimizers_match_recorded_vectors(job, source):
    vectors = json.loads((ROOT / f"tests/vectors/{source}.json").read_text())
    for case_index, case in enumerate(vectors["cases"]):
        settings = dict(case["optimizer"])
        table = job.table(str(case_index), 5, 12, optimizer=getattr(embersync, settings.pop("kind"))(lr=0, **settings))
        table.assign(range(12), vectors["initial"])
        for step_count, step in enumerate(vectors["steps"], 1):
            table.lr = step["lr"]
            table.push(step["ids"], step["grads"])
            job.step()
            if str(step_count) in case["after"]:
                np.testing.assert_allclose(table.pull(range(12)), case["after"][str(step_count)], atol=1e-5)


GRID = np.arange(24).reshape(2, 3, 4)
IDS = [
    *(GRID.astype(dtype) for dtype in ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i8", object]),
    *(GRID.T, GRID[:, ::-1, ::2], np.broadcast_to(7, (3, 2)), GRID.tolist(), (3, 1), range(3), 5, np.int32(5)),
    *([], [[], []], np.empty((3, 0), np.uint8), np.frombuffer(bytes(17), np.int64, offset=1)),
]


@pytest.mark.parametrize("ids", IDS, ids=range(len(IDS)))
def test_ids_can_have_any_integer_type_and_layout(job, table, ids):
    int64_ids = np.asarray(ids).astype(np.int64)
    rows = table.pull(ids)
    assert rows.dtype == np.float32
    np.testing.assert_array_equal(rows, int64_ids[..., None] * [1, -1])
    table.push(ids, np.asfortranarray(np.ones((*int64_ids.shape, 2)) * [1, 0]))
    job.step()
    expected = np.arange(100) - np.bincount(int64_ids.ravel(), minlength=100)
    np.testing.assert_array_equal(table.pull(range(100)).T, [expected, -np.arange(100)])


def test_a_negative_id_equals_the_unsigned_id_with_the_same_bits(job):
    table = job.table("t", dim=1, init=embersync.Uniform(1, 2))
    table.assign([-1, 2**63], [[5], [6]])
    assert table.pull(np.array([2**64 - 1, 2**63], np.uint64)).tolist() == [[5], [6]]
    assert table.pull(np.array([-1], np.int8)).tolist() == [[5]]
    assert 1 < table.pull(3)[0] < 2
    assert (len(table), table.rows, sorted(table.written()[0])) == (2, None, [-(2**63), -1])


def test_bags_are_pooled(job, table):
    ids, offsets = [1, 3, 8], [0, 2, 2, 3]
    assert table.pull(ids, Bags(offsets))[:, 0].tolist() == [4, 0, 8]
    assert table.pull(ids, Bags(offsets, pooling="mean"))[:, 0].tolist() == [2, 0, 8]
    assert table.pull([], Bags([0])).shape == (0, 2)
    table.push(ids, [[1, 0], [9, 9], [2, 0]], Bags(offsets, weights=[1, 2, 3]))
    job.step()
    assert table.pull(ids)[:, 0].tolist() == [0, 1, 2]


def test_several_tables_are_pulled_together(job, table):
    ones = job.table("ones", dim=3, init=embersync.Constant(1))
    rows, pooled = job.pull((table, [[2]]), (ones, [5, 6], Bags([0, 2])))
    assert (rows.tolist(), pooled.tolist()) == ([[[2, -2]]], [[2, 2, 2]])
    with pytest.raises(IndexError, match="id -4 is outside"):
        job.pull((ones, [-9]), (table, [-4]))


def test_large_outputs_are_aligned_or_written_to_out(table):
    ids, out = np.arange(20_000) % 100, np.empty((20_000, 2), np.float32)
    rows = table.pull(ids)
    assert table.pull(ids, out=out) is out and rows.ctypes.data % 64 == 0
    assert (rows[:, 0] == ids).all() and (out == rows).all()


def test_an_output_buffer_is_reused_only_when_unreferenced(table):
    rows = table.pull([1, 2])
    address, view = rows.ctypes.data, rows[1]
    del rows
    assert table.pull([3, 4]).ctypes.data != address and view.tolist() == [2, -2]
    del view
    assert table.pull([5, 6]).ctypes.data == address


def test_the_learning_rate_round_trips(table):
    table.lr = 1e-4
    assert table.lr == 1e-4


def pull_into_ids(table):
    ids = np.zeros(4, np.int64)
    table.pull(ids, out=ids.view(np.float32).reshape(4, 2))


REJECTED_CALLS = [
    (lambda t: t.pull([100]), IndexError, "id 100 is outside table t, which has 100 rows"),
    (lambda t: t.push([-3], [[1, 1]]), IndexError, "id -3 is outside"),
    (lambda t: t.pull([2**64]), IndexError, "must fit in 64 bits"),
    (lambda t: t.pull(np.ones(2)), TypeError, "ids must be integers, not float64"),
    (lambda t: t.pull([1.0]), TypeError, "not float"),
    (lambda t: t.pull([True]), TypeError, "not bool"),
    (lambda t: t.pull("7"), TypeError, "not str"),
    (lambda t: t.pull(None), TypeError, "not NoneType"),
    (lambda t: t.pull([[1], [2, 3]]), ValueError, "inhomogeneous"),
    (lambda t: t.pull(np.zeros((1,) * 64, int)), ValueError, "dimension"),
    (lambda t: t.pull(np.broadcast_to(1, 2**55)), MemoryError, "allocate"),
    (lambda t: t.push([1, 2], np.ones(4)), ValueError, r"gradients must have the shape \[2, 2\], not \[4\]"),
    (lambda t: t.push([1], []), ValueError, "shape"),
    (lambda t: t.push([1], [[1j, 0]]), TypeError, "real numbers"),
    (lambda t: t.push([1, 2], [[1, 1], [math.nan, 1]]), embersync.NotFiniteError, "row 1 of the gradients"),
    (lambda t: t.push([1], [[1e300, 1]]), embersync.NotFiniteError, "not finite"),
    (lambda t: t.assign([1], [[math.inf, 1]]), embersync.NotFiniteError, "assigned value"),
    (lambda t: t.pull([1, 2], Bags([0, 1])), ValueError, "end at the number of ids, 2"),
    (lambda t: t.pull([1, 2], Bags([0, -1, 2])), ValueError, "must not decrease"),
    (lambda t: t.pull([1, 2], Bags([])), ValueError, "start at 0"),
    (lambda t: t.pull([[1, 2]], Bags([0, 2])), ValueError, "one dimension"),
    (lambda t: t.pull([1, 2], Bags([0, 2], [1])), ValueError, "weights must have length 2"),
    (lambda t: t.pull([1, 2], Bags([0, 2], pooling="max")), ValueError, "not 'max'"),
    (lambda t: t.pull([1, 2], [0, 2]), TypeError, "embersync.Bags"),
    (lambda t: t.pull([1], out=np.empty((1, 2))), TypeError, "float32"),
    (lambda t: t.pull([1], out=np.empty((2, 1), np.float32)), ValueError, "out must have the shape"),
    (lambda t: t.pull([1], out=np.frombuffer(bytes(8), np.float32).reshape(1, 2)), ValueError, "cannot be written"),
    (pull_into_ids, ValueError, "cannot be written"),
    (lambda t: setattr(t, "lr", -1), ValueError, "learning rate"),
    (lambda t: t.set_optimizer("adam"), TypeError, "expected an optimizer"),
    (lambda t: t.set_optimizer(embersync.Adam(lr=1)), embersync.MismatchError, "optimizer"),
]


@pytest.mark.parametrize(
    ("call", "error_type", "message"), REJECTED_CALLS, ids=[message for _, _, message in REJECTED_CALLS]
)
def test_a_rejected_call_changes_nothing(job, table, call, error_type, message):
    table.push([1], [[1, 1]])
    with pytest.raises(error_type, match=message):
        call(table)
    job.step()
    assert table.pull([1, 2]).tolist() == [[0, -2], [2, -2]]


@pytest.mark.parametrize(
    "settings", [{"dim": 0}, {"dim": -1}, {"dim": 2**40}, {"rows": -1}, {"name": ""}, {"init": embersync.Normal(-1)}]
)
def test_invalid_table_settings_are_rejected(job, settings):
    with pytest.raises(embersync.InvalidError):
        job.table(**{"name": "t", "dim": 2, **settings})


def test_a_job_is_shared_until_it_is_finished(job, table):
    assert embersync.connect() is job and (job.rank, job.size) == (0, 1)
    with pytest.raises(ValueError, match="already has a job"):
        embersync.connect(threads=2)
    with pytest.raises(ValueError, match="whole number"):
        embersync.local_jobs(staleness=1.5)
    job.finish()
    with pytest.raises(embersync.ClosedError):
        table.pull([1])
    with embersync.connect(threads=2) as new_job:
        assert new_job is not job


def test_collectives():
    def run_rank(job):
        job.barrier()
        sums, mean = job.all_reduce(np.float32([[1, job.rank]])), job.all_reduce(job.rank, "mean")
        parts = job.all_gather(np.full((job.rank, 2), job.rank, np.int16))
        return sums.tolist(), mean, job.broadcast(job.rank, root=2), [part.tolist() for part in parts]

    assert run_on_ranks(3, run_rank) == [([[3, 3]], 1, 2, [[], [[1, 1]], [[2, 2], [2, 2]]])] * 3


def test_collectives_keep_each_workers_type_and_shape():
    values = [np.asfortranarray([[0.5, 1], [2, 3]]), 7, "text", np.empty((3, 0), np.int8), "", np.ones((1,) * 32, bool)]

    def run_rank(job):
        local_value = values[job.rank]
        return [*job.all_gather(local_value), *(job.broadcast(local_value, root) for root in range(job.size))]

    for actual in run_on_ranks(len(values), run_rank):
        for array, expected in zip(actual, values * 2, strict=True):
            np.testing.assert_array_equal(array, np.asarray(expected), strict=True)


def test_an_exception_in_a_with_block_fails_the_other_workers():
    first, second = embersync.local_jobs(2)
    with pytest.raises(KeyError), first:
        raise KeyError("lost")
    with pytest.raises(embersync.PeerLostError, match=r"worker 0 failed: KeyError\('lost'\)"):
        second.table("t", dim=1)
