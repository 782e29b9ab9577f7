"""`embersync export --dtype`, against torch's conversions."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from subprocesses import COMMAND, run_command

DIM = 13


def export_tensors(directory, dtype):
    run_command(*COMMAND, "export", directory / "run", directory / "model.safetensors", "--dtype", dtype)
    return {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}


@pytest.fixture
def weights(job, tmp_path):
    """Saves the tables `bias` and `items`, and returns the rows of `items` by id."""
    rows = torch.randn(300, DIM) * torch.logspace(-9, 4, 300)[:, None]
    rows[0], rows[1] = 0, -2.5
    job.table("items", dim=DIM).assign(np.arange(300), rows.numpy())
    job.table("bias", dim=1).assign([5], [[0.1]])
    job.save(tmp_path / "run")
    return rows


def test_half_precision_equals_torch(weights, tmp_path):
    for name, dtype in [("f16", torch.float16), ("bf16", torch.bfloat16)]:
        tensors = export_tensors(tmp_path, name)
        torch.testing.assert_close(tensors["items.weights"], weights[tensors["items.ids"]].to(dtype), rtol=0, atol=0)


def test_torch_reads_int8_rows(weights, tmp_path):
    tensors = export_tensors(tmp_path, "int8")
    packed, expected = tensors["items.weights"], weights[tensors["items.ids"]]
    assert torch.equal(packed, torch.ops.quantized.embedding_bag_byte_prepack(expected))
    indexes = torch.arange(len(packed))
    rows = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(packed, indexes, indexes)
    steps = (expected.amax(1, keepdim=True) - expected.amin(1, keepdim=True)) / 255
    assert ((rows - expected).abs() <= 0.501 * steps + 1e-8).all()
    assert torch.ops.quantized.embedding_bag_byte_unpack(tensors["bias.weights"]).item() == np.float32(0.1)


def test_overflow_is_an_error_and_keeps_the_earlier_export(job, tmp_path):
    table = job.table("items", dim=2)
    table.assign([7], [[3e38, -3e38]])
    job.save(tmp_path / "run")
    expected = export_tensors(tmp_path, "bf16")["items.weights"]
    for dtype in ("f16", "int8"):
        arguments = ["export", "run", "model.safetensors", "--dtype", dtype]
        assert "table items, id 7: the weight" in run_command(*COMMAND, *arguments, cwd=tmp_path, expected_status=1)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["items.weights"], expected)


def test_export_of_train_has_the_schema(tmp_path):
    (tmp_path / "rows.csv").write_text("click,site\n" + "1,a\n0,b\n" * 10)
    run_command(*COMMAND, "train", "rows.csv", "--epochs", 1, "--holdout", 0, "--checkpoint", "run", cwd=tmp_path)
    export_tensors(tmp_path, "f32")
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        schema = json.loads(file.metadata()["embersync.train"])
    assert (schema["version"], schema["names"]) == ("V2", ["click", "site"])
