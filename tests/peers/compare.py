#!/usr/bin/env python3
"""Benchmarks embersync against other libraries (its peers), and writes the results into docs/performance.md.

    compare.py [SECTION]...

Without arguments it runs all sections. The peers are installed on first use, into target/peers or the directory that
EMBERSYNC_PEERS names. It requires `cc`, Open MPI, 20 GB of memory and an otherwise idle machine.
"""

import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from math import log10
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
ROOT = SCRIPT_DIRECTORY.parent.parent
PEERS_DIRECTORY = Path(os.environ.get("EMBERSYNC_PEERS", ROOT / "target/peers"))
COMMAND = ROOT / "target/release/embersync"
PACKAGES = {
    "torch": ["torch==2.14.1", "fbgemm-gpu-cpu==1.9.0", "numpy", "scikit-learn", "vowpalwabbit", "maturin"],
    "mindspore": ["mindspore"],
    "tensorflow": ["tensorflow-cpu"],
}
PEER_NAMES = {"fbgemm": "FBGEMM", "torch": "PyTorch", "mindspore": "MindSpore", "tensorflow": "TensorFlow"}
OPTIMIZERS = ["sgd", "adagrad", "rowwise-adagrad", "lazy-adam", "ftrl", "adam"]
SHAPES = ["", "--ids uniform", "--dim 16", "--dim 16 --ids uniform"]
SWEEP = [
    *(f"--dim {dim}" for dim in (1, 3, 17, 100)),
    "--dim 512 --rows 250000",
    "--dim 16 --batch 1",
    "--dim 16 --batch 64",
    "--dim 16 --batch 1000000 --warmup 3 --steps 9",
    "--dim 16 --rows 1000 --batch 1000",
    "--dim 8 --rows 50000000",
    "--dim 16 --rows 50000 --batch 1024 --tables 26",
    "--dim 16 --rows 10000 --batch 128 --tables 200",
    "--dim 16 --keys hashed",
    *(f"--dim 16 --ids new --keys {keys} --warmup 20 --steps 100" for keys in ("ranged", "hashed")),
    *(f"--dim 32 --ids {pattern}" for pattern in ("equal", "sequential", "strided")),
    *(f"--dim 32 --bag {bag}" for bag in (1, 20, 200)),
]


def capture_stdout(*command: object, env: dict[str, str] | None = None) -> str:
    arguments = [str(word) for word in command]
    return subprocess.run(arguments, cwd=ROOT, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


@cache
def prepare_interpreter(environment: str) -> Path:
    interpreter = PEERS_DIRECTORY / environment / "bin/python"
    if not interpreter.exists():
        capture_stdout(sys.executable, "-m", "venv", PEERS_DIRECTORY / environment)
    capture_stdout(interpreter, "-m", "pip", "install", "--quiet", *PACKAGES[environment])
    return interpreter


@cache
def install_package() -> None:
    capture_stdout(prepare_interpreter("torch"), "-m", "pip", "install", "--quiet", ROOT)


class Runners:
    """One `step.py` process per environment, suspended between cases because some libraries busy-wait when idle."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.processes: dict[str, subprocess.Popen[str]] = {}

    def measure_ms(self, runner: str, optimizer: str, flags: str) -> float | None:
        environment = runner if runner in PACKAGES else "torch"
        if environment == "torch":
            install_package()
        if environment not in self.processes:
            command = [str(prepare_interpreter(environment)), str(SCRIPT_DIRECTORY / "step.py"), "-"]
            new_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self.processes[environment] = self.stack.enter_context(new_process)
            self.stack.callback(new_process.kill)
        process = self.processes[environment]
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        print(runner, optimizer, flags, file=process.stdin, flush=True)
        # Skip the log lines that the libraries print.
        result_line = next((line for line in process.stdout if line.startswith('{"runner"')), None)
        if result_line is None:
            sys.exit(f"{runner} failed on {optimizer} {flags}")
        process.send_signal(signal.SIGSTOP)
        ms: float | None = json.loads(result_line)["ms"]
        return ms

    def find_fastest_peer(self, optimizer: str, flags: str) -> tuple[float, str]:
        times = ((self.measure_ms(peer, optimizer, flags), name) for peer, name in PEER_NAMES.items())
        return min((ms, name) for ms, name in times if ms is not None)


def run_bench(optimizer: str, flags: str, metric: str = "ms") -> float:
    return float(
        json.loads(capture_stdout(COMMAND, "bench", "--json", "--optimizer", optimizer, *flags.split()))[metric]
    )


def format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def format_number(number: float) -> str:
    return f"{float(f'{number:.3g}'):g}"


def compare_with_peers(runners: Runners, cases: list[tuple[str, str]]) -> tuple[str, list[float]]:
    """Returns a table that compares each interface with the fastest peer, and the speedups of the Rust interface."""
    rows, ratios = [], []
    for optimizer, flags in cases:
        peer_ms, peer = runners.find_fastest_peer(optimizer, flags)
        rust_ms = run_bench(optimizer, flags)
        embersync_times = [
            rust_ms,
            *(runners.measure_ms(f"embersync-{interface}", optimizer, flags) for interface in ("numpy", "torch")),
        ]
        cells = [f"{format_number(ms)} ({peer_ms / ms:.1f}x)" if ms else "" for ms in embersync_times]
        if "--tables" in flags and (ms := runners.measure_ms("embersync-fields", optimizer, flags)):
            cells[-1] += f"; as one `FieldEmbedding` {format_number(ms)} ({peer_ms / ms:.1f}x)"
        shape = re.sub(r" --warmup.*", "", flags)
        rows.append([optimizer, f"`{shape}`" if shape else "reference", f"{format_number(peer_ms)} {peer}", *cells])
        ratios.append(peer_ms / rust_ms)
        print(*rows[-1], sep="\t", file=sys.stderr)
    return format_table(["Optimizer", "Shape", "Best peer, ms", "Rust", "NumPy", "PyTorch"], rows), ratios


def render_chart(ratios: dict[str, float]) -> str:
    left, per_decade, height = 130, 200, 28 * len(ratios) + 60
    parts = [f'<rect width="720" height="{height}" fill="white"/>']
    parts.append('<text x="10" y="20">Times as fast as the best peer: reference workload, one thread</text>')
    for decade in range(3):
        x = left + decade * per_decade
        parts.append(f'<path d="M{x} 32V{height - 24}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{10**decade}x</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, width = 36 + 28 * row, max(1, round(per_decade * log10(ratio)))
        parts.append(f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="20" fill="#d9581e"/>')
        parts.append(f'<text x="{left + width + 6}" y="{y + 15}">{ratio:.1f}x</text>')
    size = f'width="720" height="{height}" font-family="sans-serif" font-size="14"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def measure_steps(runners: Runners) -> str:
    text, ratios = compare_with_peers(runners, [(optimizer, shape) for shape in SHAPES for optimizer in OPTIMIZERS])
    (ROOT / "docs/performance.svg").write_text(render_chart(dict(zip(OPTIMIZERS, ratios, strict=False))))
    return text


def measure_sweep(runners: Runners) -> str:
    return compare_with_peers(runners, [(optimizer, shape) for optimizer in ("sgd", "lazy-adam") for shape in SWEEP])[0]


def measure_variations(_: Runners) -> str:
    """Runs each case alternately with its baseline, and returns a table of the medians."""
    lower_bound_program = ROOT / "target/floor"
    capture_stdout(
        "cc", "-O3", "-march=native", "-fno-math-errno", SCRIPT_DIRECTORY / "floor.c", "-lm", "-o", lower_bound_program
    )
    long_warmup = "--warmup 2000"
    small_step = "--dim 16 --batch 64 --steps 5000"
    growing_table = "--dim 16 --ids new --keys hashed"

    def create_bench_case(optimizer: str, flags: str = "", metric: str = "ms") -> Callable[[], float]:
        return lambda: run_bench(optimizer, flags, metric)

    def create_lower_bound_case(metric: str) -> Callable[[], float]:
        return lambda: float(json.loads(capture_stdout(lower_bound_program, 64, "zipf"))[metric])

    lazy, adam = create_bench_case("lazy-adam"), create_bench_case("adam", long_warmup)
    cases: list[tuple[str, Callable[[], float], Callable[[], float], int]] = [
        ("SGD, against the memory floor", create_bench_case("sgd"), create_lower_bound_case("sgd_ms"), 3),
        ("Lazy Adam, against the memory floor", lazy, create_lower_bound_case("lazy_adam_ms"), 3),
        ("Adam after 2,000 steps, against lazy Adam", adam, lazy, 1),
        (
            "Adam after 2,000 steps: gradients of 1e-7, against 0.1",
            create_bench_case("adam", f"{long_warmup} --gradient 1e-7"),
            adam,
            1,
        ),
        (
            "Adam after 2,000 steps: ten times the rows",
            create_bench_case("adam", f"{long_warmup} --rows 20000000"),
            adam,
            1,
        ),
        ("Lazy Adam: ten times the rows", create_bench_case("lazy-adam", "--rows 20000000"), lazy, 1),
        (
            "Lazy Adam: ten times the ids",
            create_bench_case("lazy-adam", "--batch 163840 --warmup 5 --steps 40"),
            lazy,
            1,
        ),
        ("SGD: hashed, against ranged", create_bench_case("sgd", "--keys hashed"), create_bench_case("sgd"), 3),
        ("Lazy Adam: hashed, against ranged", create_bench_case("lazy-adam", "--keys hashed"), lazy, 3),
        ("Lazy Adam: AVX2, against the best level", create_bench_case("lazy-adam", "--avx2"), lazy, 1),
        ("Adam: AVX2, against the best level", create_bench_case("adam", "--avx2"), create_bench_case("adam"), 1),
        ("Lazy Adam: two threads, against one", create_bench_case("lazy-adam", "--threads 2"), lazy, 3),
        (
            "The same, 64 ids of width 16",
            create_bench_case("lazy-adam", f"{small_step} --threads 2"),
            create_bench_case("lazy-adam", small_step),
            3,
        ),
        (
            "SGD, growing to 20,000,000 rows of width 16: slowest step, against the median",
            create_bench_case("sgd", f"{growing_table} --rows 20000000 --warmup 5 --steps 1200", "slowest_ms"),
            create_bench_case("sgd", f"{growing_table} --rows 20000000 --warmup 5 --steps 1200"),
            1,
        ),
    ]
    rows = []
    for name, case, baseline, rounds in cases:
        ms, baseline_ms = map(statistics.median, zip(*[(case(), baseline()) for _ in range(rounds)], strict=True))
        rows.append([name, format_number(ms), format_number(baseline_ms), f"{ms / baseline_ms:.2f}"])
        print(*rows[-1], sep="\t", file=sys.stderr)
    return format_table(["Case", "ms", "Baseline, ms", "Time over baseline"], rows)


@cache
def prepare_click_log() -> Path:
    directory = PEERS_DIRECTORY / "clicks"
    if not (directory / "clicks.vw").exists():
        capture_stdout(prepare_interpreter("torch"), SCRIPT_DIRECTORY / "train.py", "make", directory)
    return directory


def measure_training(_: Runners) -> str:
    """Runs `embersync train` and its peer alternately, and returns a table of the medians."""
    deep = "--model wide-deep --dim 16 --hidden 64,32 --batch 1024 --holdout 0.1"
    rows = []
    for flags, peer, name in [("--model lr --holdout 0", "vw", "Vowpal Wabbit"), (deep, "torch", "PyTorch")]:
        embersync_command = [
            COMMAND,
            "train",
            prepare_click_log() / "clicks.tsv",
            "--epochs",
            1,
            "--json",
            *flags.split(),
        ]
        peer_command = [prepare_interpreter("torch"), SCRIPT_DIRECTORY / "train.py", peer, prepare_click_log()]
        runs = [
            [json.loads(capture_stdout(*command)) for command in (embersync_command, peer_command)] for _ in range(5)
        ]
        rate, peer_rate = (statistics.median(run[index]["rows_per_s"] for run in runs) for index in (0, 1))
        report, peer_report = runs[0]
        if peer == "vw":
            quality = f"progressive log loss {report['training_loss'][0]:.4f}, against {peer_report['log_loss']:.4f}"
        else:
            quality = f"AUC {report['test']['auc']:.4f}, against {peer_report['auc']:.4f}"
        rows.append([f"`{flags}`", f"{rate:,.0f}", f"{peer_rate:,.0f} {name}", f"{rate / peer_rate:.1f}x", quality])
    return format_table(["`train --epochs 1`", "Rows a second", "Peer", "Ratio", "Quality"], rows)


def measure_command(*arguments: object) -> str:
    """Runs `embersync` with `arguments`, and returns its formatted run time and peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"embersync {arguments[0]} failed")
    return f"{time.perf_counter() - start:.2f} s, {usage.ru_maxrss / 1000:.0f} MB"


def measure_scaling(_: Runners) -> str:
    """Measures each job at sizes 1x and 10x. The larger file repeats the smaller, so the model size is equal."""
    with tempfile.TemporaryDirectory() as name:
        directory, sizes = Path(name), (1, 10)
        for size in sizes:
            with open(directory / f"{size}.tsv", "wb") as output_file:
                for _copy in range(size):
                    with open(prepare_click_log() / "clicks.tsv", "rb") as log:
                        shutil.copyfileobj(log, output_file)

        def measure_on_files(command: str, *flags: object) -> list[str]:
            return [
                measure_command(command, directory / f"{size}.tsv", "--checkpoint", directory / f"model-{size}", *flags)
                for size in sizes
            ]

        def measure_bench(flag: str, base_value: int) -> list[str]:
            return [
                measure_command("bench", "--dim", 16, "--warmup", 0, "--steps", 50, flag, base_value * size)
                for size in sizes
            ]

        rows = [
            [
                "`train --model lr --epochs 1`, 1,000,000 rows",
                *measure_on_files("train", "--model", "lr", "--epochs", 1),
            ],
            ["`predict` on the same", *measure_on_files("predict")],
            ["`bench --dim 16`: writing 2,000,000 rows, and 50 steps", *measure_bench("--rows", 2_000_000)],
            ["The same, with 100,000 ids a step", *measure_bench("--batch", 100_000)],
        ]
    return format_table(["Job", "Time and peak memory", "At ten times that number"], rows)


def format_benchmark_output(*command: object) -> str:
    """Runs `command` with the peers' Python on PATH, and returns its output as a Markdown code block."""
    path = f"{prepare_interpreter('torch').parent}{os.pathsep}{os.environ['PATH']}"
    return f"```text\n{capture_stdout(*command, env={**os.environ, 'PATH': path}).strip()}\n```"


def list_sections() -> dict[str, Callable[[Runners], str]]:
    def create_cargo_section(name: str) -> Callable[[Runners], str]:
        return lambda _: format_benchmark_output("cargo", "bench", "--quiet", "--bench", name)

    benches = {path.stem: create_cargo_section(path.stem) for path in sorted((ROOT / "tests/benches").glob("*.rs"))}
    return {
        "steps": measure_steps,
        "variations": measure_variations,
        "sweep": measure_sweep,
        "training": measure_training,
        "scaling": measure_scaling,
        **benches,
    }


def main(names: list[str]) -> None:
    available_sections, page = list_sections(), ROOT / "docs/performance.md"
    if unknown := set(names) - set(available_sections):
        sys.exit(f"unknown section {', '.join(sorted(unknown))}; expected one of {', '.join(available_sections)}")
    capture_stdout("cargo", "build", "--quiet", "--release", "--bin", "embersync")
    for name in names or available_sections:
        with ExitStack() as stack:
            result = available_sections[name](Runners(stack))
        before, rest = page.read_text().split(f"<!-- {name} -->")
        after = rest.split("<!-- end -->", 1)[1]
        page.write_text(f"{before}<!-- {name} -->\n{result}\n<!-- end -->{after}")


if __name__ == "__main__":
    main(sys.argv[1:])
