"""The command reads the files that pyarrow and Python's standard library write."""

import csv
import datetime
import decimal
import io
import json
import lzma
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from subprocesses import COMMAND, run_command

ROW_COUNT = 2500


@pytest.fixture(scope="module")
def clicks():
    rng = np.random.default_rng(0)
    users = rng.integers(40, size=ROW_COUNT)
    tags = [[f"t{tag}" for tag in rng.permutation(9)[:count]] for count in rng.integers(4, size=ROW_COUNT)]
    return pa.table(
        {
            "click": (users % 3 == 0) ^ (rng.random(ROW_COUNT) < 0.2),
            "user": [f"u{user}" for user in users],
            "price": pa.array(rng.random(ROW_COUNT), mask=rng.random(ROW_COUNT) < 0.1),
            "tags": [None if row % 50 == 0 else cell for row, cell in enumerate(tags)],
            "day": np.arange(ROW_COUNT) // 1000,
        }
    )


def train_model(path, *options):
    return json.loads(run_command(*COMMAND, "train", path, "--epochs", 1, "--json", *options))


@pytest.fixture(scope="module")
def csv_run(clicks, tmp_path_factory):
    """The directory with `clicks.csv` and the checkpoint `run`, the digest of that model, and its predictions."""
    directory = tmp_path_factory.mktemp("csv")
    with open(directory / "clicks.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, clicks.column_names)
        writer.writeheader()
        writer.writerows({**row, "tags": "|".join(row["tags"] or [])} for row in clicks.to_pylist())
    digest = train_model(directory / "clicks.csv", "--checkpoint", directory / "run")["digest"]
    predictions = run_command(*COMMAND, "predict", "--checkpoint", directory / "run", directory / "clicks.csv")
    return directory, digest, predictions


def test_parquet_file_equals_csv(clicks, csv_run, tmp_path):
    directory, digest, predictions = csv_run
    path = tmp_path / "clicks.parquet"
    codecs = {"click": "none", "user": "snappy", "price": "gzip", "day": "lz4", "tags.list.element": "zstd"}
    pq.write_table(clicks, path, compression=codecs, row_group_size=1100, data_page_size=512, write_batch_size=100)
    assert train_model(path)["digest"] == digest
    unlabeled = clicks.select(["day", "tags", "price", "user"])
    pq.write_table(unlabeled, path, data_page_version="2.0", use_dictionary=False)
    assert run_command(*COMMAND, "predict", "--checkpoint", directory / "run", path) == predictions


def test_partitioned_directory_equals_csv(clicks, csv_run, tmp_path):
    pq.write_to_dataset(clicks, tmp_path, partition_cols=["day"], use_threads=False)
    (tmp_path / "_SUCCESS").touch()
    (last_part,) = (tmp_path / "day=2").iterdir()
    pq.write_table(clicks[2000:].select(["tags", "click", "price", "user"]), last_part)
    pq.write_table(clicks[:0].drop_columns("day"), last_part.with_name("empty.parquet"))
    assert train_model(tmp_path)["digest"] == csv_run[1]

    pq.write_table(clicks.select(["click", "user"]), last_part)
    assert "has the columns `click`, `user`, `day`, and" in run_command(*COMMAND, "train", tmp_path, expected_status=1)


def test_xz_equals_csv(csv_run, tmp_path):
    text = (csv_run[0] / "clicks.csv").read_bytes()
    (tmp_path / "clicks.xz").write_bytes(lzma.compress(text[:999], preset=0) + lzma.compress(text[999:], preset=0))
    assert train_model(tmp_path / "clicks.xz")["digest"] == csv_run[1]


def test_parquet_types_are_converted_to_text(clicks, csv_run, tmp_path):
    time = datetime.datetime(1969, 12, 31, 23, 59, 58, 500000)
    values_and_cells = {
        "int8": (pa.array([-3], pa.int8()), "-3"),
        "uint32": (pa.array([2**32 - 1], pa.uint32()), str(2**32 - 1)),
        "uint64": (pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        "float16": (pa.array(np.float16([1.5])), "1.5"),
        "float32": (pa.array([0.1], pa.float32()), "0.1"),
        "nan": (pa.array([np.nan]), ""),
        "null": (pa.nulls(1), ""),
        "decimal": (pa.array([decimal.Decimal("-0.05")], pa.decimal256(50, 2)), "-0.05"),
        "date": (pa.array([time.date()]), "1969-12-31"),
        "time": (pa.array([time], pa.timestamp("ns")), "1969-12-31 23:59:58.500"),
        "uuid": (pa.array([uuid.UUID(int=255).bytes], pa.uuid()), str(uuid.UUID(int=255))),
        "text": (pa.array(['a\t"b"\nc']), 'a\t"b"\nc'),
        "category": (pa.array(["x"]).dictionary_encode(), "x"),
        "nested": (pa.array([[[1, None], [], [2]]]), "1|2"),
        "bars": (pa.array([["a|b", "c"]]), "a¦b|c"),
        "item.size": (pa.array([{"size": 7}]), "7"),
        "items.id": (pa.array([[{"id": 1}, {"id": 2}]]), "1|2"),
        "counts.key": (pa.array([[("a", 1), ("b", 2)]], pa.map_(pa.string(), pa.int8())), "a|b"),
    }
    table = clicks[:1]
    for name, (values, _) in values_and_cells.items():
        table = table.append_column(name.partition(".")[0], values)
    pq.write_table(table, tmp_path / "row.parquet")
    options = ["--checkpoint", csv_run[0] / "run", "--keep", ",".join(values_and_cells)]
    (row,) = csv.reader(io.StringIO(run_command(*COMMAND, "predict", tmp_path / "row.parquet", *options)))
    assert row[:-1] == [cell for _, cell in values_and_cells.values()]


def test_invalid_parquet_files_are_rejected(clicks, tmp_path):
    path = tmp_path / "clicks.parquet"

    def get_error(*options):
        return run_command(*COMMAND, "train", path, *options, expected_status=1)

    pq.write_table(clicks, path, compression="brotli")
    assert "column `click`: Brotli compression is not supported" in get_error()
    pq.write_table(clicks, path, compression="none", write_page_checksum=True)
    assert "clicks.parquet, row 2001: the label `2`" in get_error("--label", "day")
    content = path.read_bytes()
    path.write_bytes(content.replace(b"u17", b"u71", 1))
    assert "column `user`: Parquet error: Page CRC checksum mismatch" in get_error()
    path.write_bytes(content[:-100])
    assert "clicks.parquet: Parquet error" in get_error()
