#!/usr/bin/env python3
"""Compares `embersync train --model mf --implicit` with the `implicit` package's ALS and BPR at their defaults.

    ranking.py EMBERSYNC TRAIN TEST   EMBERSYNC is the path of the command; the files are CSV with a header, and have
                                      the user and the item in their first two columns, as MovieLens does

This script computes every recall@10 and NDCG@10 from the recommended items. A peer's time is that of `fit` on a matrix
in memory. embersync's is that of its whole process, which reads the file, for the fewest epochs that reach the better
peer's NDCG@10. The exit status is 1 if its default run has a lower NDCG@10 than that peer.
"""

import csv
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from implicit.als import AlternatingLeastSquares
from implicit.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

TOP_COUNT = 10
MAX_EPOCHS = 20

ItemsByUser = dict[str, list[str]]


def group_items(rows: Iterable[list[str]]) -> ItemsByUser:
    items_by_user = defaultdict(list)
    for user, item, *_ in rows:
        items_by_user[user].append(item)
    return dict(items_by_user)


def read_items(path: str) -> ItemsByUser:
    return group_items(csv.reader(Path(path).read_text().splitlines()[1:]))


def compute_metrics(recommendations: ItemsByUser, test_items: ItemsByUser) -> tuple[float, float]:
    """Returns the mean recall and the mean NDCG of the users in `test_items`."""
    gains = [1 / math.log2(position + 2) for position in range(TOP_COUNT)]
    recall_sum = ndcg_sum = 0.0
    for user, items in test_items.items():
        hit_gains = [gain for gain, item in zip(gains, recommendations.get(user, []), strict=False) if item in items]
        recall_sum += len(hit_gains) / len(items)
        ndcg_sum += sum(hit_gains) / sum(gains[: len(items)])
    return recall_sum / len(test_items), ndcg_sum / len(test_items)


def run_peer(model_name: str, training_items: ItemsByUser) -> tuple[ItemsByUser, float]:
    """Returns the recommendations of the model `ALS` or `BPR`, and its training time in seconds."""
    item_names = sorted({item for items in training_items.values() for item in items})
    item_indexes = {item: index for index, item in enumerate(item_names)}
    pairs = [(user, item_indexes[item]) for user, items in enumerate(training_items.values()) for item in items]
    matrix = csr_matrix((np.ones(len(pairs), np.float32), tuple(zip(*pairs, strict=True))))
    # The package recommends single-threaded BLAS, because it runs its own threads.
    with threadpool_limits(1, "blas"):
        model = {"ALS": AlternatingLeastSquares, "BPR": BayesianPersonalizedRanking}[model_name](random_state=0)
        start = time.perf_counter()
        model.fit(matrix, show_progress=False)
        seconds = time.perf_counter() - start
    top_items, _ = model.recommend(np.arange(matrix.shape[0]), matrix, N=TOP_COUNT)
    return {user: [item_names[i] for i in row] for user, row in zip(training_items, top_items, strict=True)}, seconds


def run_embersync(program: str, training_path: str, options: list[str]) -> tuple[ItemsByUser, float]:
    """Returns the recommendations of a run with `options`, and the time in seconds of that run without a checkpoint."""
    arguments = [program, "train", training_path, "--model", "mf", "--implicit", "--holdout", "0", "--json", *options]
    start = time.perf_counter()
    digest = json.loads(subprocess.check_output(arguments))["digest"]
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as directory:
        assert json.loads(subprocess.check_output([*arguments, "--checkpoint", directory]))["digest"] == digest
        output = subprocess.check_output([program, "recommend", "--checkpoint", directory], text=True)
    return group_items(csv.reader(output.splitlines())), seconds


def main(program: str, training_path: str, test_path: str) -> int:
    training_items, test_items = read_items(training_path), read_items(test_path)

    def print_result(name: str, recommendations: ItemsByUser, seconds: float) -> float:
        recall, ndcg = compute_metrics(recommendations, test_items)
        print(f"| {name} | {recall:.4f} | {ndcg:.4f} | {seconds:.2f} |")
        return ndcg

    print("| Model | Recall@10 | NDCG@10 | Seconds |\n|---|---|---|---|")
    peer_ndcg = max(print_result(name, *run_peer(name, training_items)) for name in ["ALS", "BPR"])
    for epochs in range(1, MAX_EPOCHS + 1):
        options = ["--epochs", str(epochs)]
        if print_result(f"embersync --epochs {epochs}", *run_embersync(program, training_path, options)) >= peer_ndcg:
            break
    return int(print_result("embersync", *run_embersync(program, training_path, [])) < peer_ndcg)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
