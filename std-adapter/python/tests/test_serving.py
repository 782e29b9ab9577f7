"""Frozen tables and `embersync serve --checkpoint`, through the examples of docs/serving.md."""

import re
import subprocess
import time

import numpy as np
import pytest
from subprocesses import COMMAND, ROOT, run_command

import embersync

PAGE = (ROOT / "docs/serving.md").read_text()
FROZEN_EXAMPLE, READER_EXAMPLE = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """A function that trains `items` on some ids, saves to `run`, and returns the table."""
    monkeypatch.chdir(tmp_path)
    with embersync.local_jobs()[0] as job:
        table = job.table("items", dim=3, init=embersync.Normal(0, 1), optimizer=embersync.Adam(lr=0.1))

        def train_and_save(ids):
            table.push(ids, np.ones((len(ids), 3)))
            job.step()
            job.save("run")
            return table

        yield train_and_save


def test_frozen_table(trainer):
    table, example = trainer([7, -1]), {}
    exec(FROZEN_EXAMPLE, example)
    assert np.array_equal(example["rows"], table.pull([7, 8, 9], missing="zeros"))
    assert np.array_equal(example["pooled"], table.pull([7, 8, 9], embersync.Bags([0, 2, 3])))
    assert example["is_known"].tolist() == [True, False, False]

    frozen_table = example["items"]
    trainer([8])
    assert (frozen_table.steps, frozen_table.refresh(), frozen_table.refresh()) == (1, True, False)
    assert (sorted(frozen_table.ids()), len(frozen_table), frozen_table.rows) == ([-1, 7, 8], 3, None)
    bags = embersync.Bags([0, 3], pooling="mean")
    assert np.array_equal(*(source.pull([7, 8, 9], bags, missing="zeros") for source in (frozen_table, table)))


def test_checkpoint_server(trainer):
    arguments = re.search(r"^```sh\nembersync (.*)", PAGE, re.MULTILINE)[1].replace(":7700", ":0").split()
    assert "run holds no checkpoint" in run_command(*COMMAND, *arguments, expected_status=1)
    table = trainer([7])
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            address, example = server.stdout.readline().split()[-1], {"embersync": embersync}
            exec(READER_EXAMPLE.replace("127.0.0.1:7700", address), example)
            assert np.array_equal(example["served_rows"], table.pull([7, 8, 9], missing="zeros"))
            with embersync.connect(server=address, reader=True) as reader:
                served_table, deadline = reader.open_table("items"), time.monotonic() + 30
                trainer([8])
                while served_table.steps < 2 and time.monotonic() < deadline:
                    time.sleep(0.01)
                assert served_table.digest() == table.digest()
        finally:
            server.kill()
