#!/usr/bin/env python3
"""Times `embersync train` on the click log of `train.py` as text and as Parquet, and prints a Markdown table.

    formats.py EMBERSYNC DIR [ROWS]

`EMBERSYNC` is the path of the command. The files are written to `DIR` unless it has them. Each time is the median of
alternating runs. Memory is the peak resident size, also for the log repeated four times, which has no additional ids.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

REPETITIONS, LARGE_FILE_COPIES = 3, 4
FILES = ["clicks.tsv", "clicks.tsv.zst", "clicks.parquet", "clicks-zstd.parquet", "clicks-integers.parquet"]
LARGE_FILES = {"clicks.tsv": "large.tsv", "clicks.parquet": "large.parquet"}


def write_files(directory: Path, row_count: int = 1_000_000) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet
    from train import FIELD_COUNT, write_click_log

    if not (directory / "clicks.tsv").exists():
        write_click_log(directory, row_count)
    text = (directory / "clicks.tsv").read_bytes()
    (directory / "large.tsv").write_bytes(text * LARGE_FILE_COPIES)
    with pa.output_stream(directory / "clicks.tsv.zst") as stream:
        stream.write(text)
    types = {"click": pa.int8()} | {f"c{field}": pa.string() for field in range(FIELD_COUNT)}
    table = csv.read_csv(
        directory / "clicks.tsv",
        csv.ReadOptions(column_names=list(types)),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types),
    )
    parquet.write_table(table, directory / "clicks.parquet")
    parquet.write_table(table, directory / "clicks-zstd.parquet", compression="zstd")
    arrays = np.load(directory / "clicks.npz")
    integers = pa.table([arrays["labels"], *arrays["ids"].T], names=list(types))
    parquet.write_table(integers, directory / "clicks-integers.parquet")
    parquet.write_table(pa.concat_tables([table] * LARGE_FILE_COPIES), directory / "large.parquet")


def run_training(command: str, path: Path, epoch_count: int) -> tuple[float, float]:
    """Returns the rows per second and the peak resident megabytes of one run."""
    arguments = [command, "train", str(path), "--epochs", str(epoch_count), "--holdout", "0", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{arguments} failed"
    return json.loads(output)["rows_per_s"], usage.ru_maxrss / 1024


def print_table(command: str, directory: Path) -> None:
    runs: dict[tuple[str, int], list[tuple[float, float]]] = {(name, epochs): [] for epochs in (1, 4) for name in FILES}
    for _ in range(REPETITIONS):
        for (name, epoch_count), results in runs.items():
            results.append(run_training(command, directory / name, epoch_count))
    rates = {key: statistics.median(rate for rate, _ in results) for key, results in runs.items()}
    print("| File | Rows a second, 1 epoch | 4 epochs | Peak MB | With 4 times the rows |\n|---|---|---|---|---|")
    for name in FILES:
        cells = [f"{rates[name, n]:,.0f} ({rates[name, n] / rates[FILES[0], n]:.2f}x)" for n in (1, 4)]
        cells.append(f"{max(megabytes for _, megabytes in runs[name, 1]):.0f}")
        large_name = LARGE_FILES.get(name)
        cells.append(f"{run_training(command, directory / large_name, 1)[1]:.0f}" if large_name else "")
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    directory = Path(sys.argv[2])
    if sys.argv[1] == "--write-files":
        write_files(directory, *map(int, sys.argv[3:]))
    else:
        # A child's peak resident size starts at its parent's, so this process must not load the files.
        if not (directory / "large.parquet").exists():
            subprocess.run([sys.executable, __file__, "--write-files", *sys.argv[2:]], check=True)
        print_table(sys.argv[1], directory)
