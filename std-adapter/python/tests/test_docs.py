"""Runs the manual's Python examples. Those of one top-level section share a namespace."""

import json
import re

import numpy as np
import pytest
from safetensors import safe_open
from subprocesses import COMMAND, ROOT, run_command

import embersync


def extract_examples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


SECTIONS = {
    section.partition("\n")[0]: blocks
    for section in (ROOT / "docs/python.md").read_text().split("\n## ")
    if (blocks := extract_examples(section))
}


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("title", SECTIONS)
def test_examples(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in SECTIONS[title]:
        exec(compile(block, f"docs/python.md: {title}", "exec"), namespace)


def run_page(page):
    """Runs all of a page's examples, and returns their namespace."""
    namespace = {}
    for block in extract_examples((ROOT / page).read_text()):
        exec(compile(block, page, "exec"), namespace)
    return namespace


@pytest.mark.usefixtures("job")
def test_readme():
    assert run_page("README.md")["model"][0].table.steps == 1


@pytest.mark.parametrize("init", [embersync.Constant(0.5), embersync.Uniform(-1, 2), embersync.Normal(1, 3)])
def test_checkpoint_format(job, init, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = job.table("best.factors", dim=1000, init=init, seed=2**63 + 5)
    table.assign([7], np.ones((1, 1000), np.float32))
    job.save("run")
    run_command(*COMMAND, "export", "run", "model.safetensors")
    page = run_page("docs/checkpoints.md")
    assert list(page["rows"]) == [7] and page["rows"][7].sum() == 1000

    with safe_open("model.safetensors", "numpy") as file:
        settings = json.loads(file.metadata()["embersync"])["tables"]["best.factors"]
    for row_id in [0, 8, 2**40, -1]:
        assert (
            page["compute_initial_values"]("best.factors", settings, row_id).tobytes() == table.pull([row_id]).tobytes()
        )
