"""Times steps of two builds of the `embersync` command alternately, to find regressions between commits.

    compare_builds.py BASELINE CANDIDATE [--rounds N] [--filter TEXT]

For each workload it prints each build's fastest round, in median milliseconds per step, and the median of the per-round
ratios with their range.
"""

import argparse
import json
import statistics
import subprocess

OPTIMIZERS = ["sgd", "adagrad", "rowwise-adagrad", "lazy-adam", "ftrl", "adam"]
SMALL_STEP = "--dim 16 --batch 64 --rows 100000 --steps 20000"
WORKLOADS = [
    *(f"--optimizer {optimizer}" for optimizer in OPTIMIZERS),
    "--optimizer sgd --dim 16 --ids uniform",
    "--optimizer sgd --dim 16 --keys hashed",
    "--optimizer sgd --dim 16 --keys hashed --ids new",
    "--optimizer sgd --dim 32 --bag 20",
    "--optimizer sgd --dim 16 --rows 10000 --batch 128 --tables 200",
    "--optimizer lazy-adam --dim 16 --threads 2",
    *(f"--optimizer sgd --transport {transport}" for transport in ["shm", "tcp"]),
    *(f"--optimizer sgd {SMALL_STEP} --transport {transport}" for transport in ["local", "shm", "tcp"]),
    f"--optimizer adam {SMALL_STEP}",
]


def measure_step_ms(executable: str, workload: str) -> float:
    """Returns the median step time of `executable bench` with the flags in `workload`."""
    output = subprocess.run([executable, "bench", "--json", *workload.split()], check=True, stdout=subprocess.PIPE)
    return float(json.loads(output.stdout)["ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", help="path of the baseline's executable")
    parser.add_argument("candidate", help="path of the candidate's executable")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each build per workload")
    parser.add_argument("--filter", default="", help="run only the workloads whose flags contain this text")
    arguments = parser.parse_args()
    executables = [arguments.baseline, arguments.candidate]
    for workload in (workload for workload in WORKLOADS if arguments.filter in workload):
        times: tuple[list[float], list[float]] = ([], [])
        for round_index in range(arguments.rounds):
            for index in (0, 1) if round_index % 2 == 0 else (1, 0):
                times[index].append(measure_step_ms(executables[index], workload))
        ratios = [candidate / baseline for baseline, candidate in zip(*times, strict=True)]
        summary = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{min(times[0]):9.4g} {min(times[1]):9.4g}  {summary}  {workload}", flush=True)


if __name__ == "__main__":
    main()
