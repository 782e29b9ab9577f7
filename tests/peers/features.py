#!/usr/bin/env python3
"""Compares the AUC of `embersync train --label y` with that of scikit-learn's logistic regression.

    features.py EMBERSYNC [SEED]   EMBERSYNC is the path of the command

Both train on the same file and are evaluated on the same test file. scikit-learn is told which columns are numbers,
which it standardizes, and which are categories, which it one-hot encodes. The data sets are five splits of
scikit-learn's breast-cancer set and ten generated ones. The exit status is 1 if an AUC is more than 0.01 lower.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

MAX_AUC_LOSS = 0.01
TRAINING_ROW_COUNTS = [500, 800, 1000, 1500, 2000, 3000, 4000, 6000, 10_000, 20_000]
TEST_ROW_COUNT = 4000
CATEGORICAL_KINDS = ["id", "code", "text"]
NUMERIC_KINDS = ["count", "price", "measure", "age"]


@dataclass
class Problem:
    name: str
    training_rows: pd.DataFrame
    test_rows: pd.DataFrame
    categorical_columns: list[str]


def generate_column(kind: str, row_count: int, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Returns the values of a column of `kind`, and their standardized effects on the log-odds."""
    values: NDArray[Any]
    if kind in CATEGORICAL_KINDS:
        cardinality = int(rng.integers(30, 300) if kind == "id" else rng.integers(3, 25))
        weights = np.arange(1.0, cardinality + 1) ** -rng.uniform(0, 1)
        indexes = rng.choice(cardinality, row_count, p=weights / weights.sum())
        values = rng.choice(cardinality * int(rng.choice([1, 100])), cardinality, replace=False)[indexes]
        effects = rng.normal(size=cardinality)[indexes]
        return (np.char.add("t", values.astype(str)) if kind == "text" else values), effects
    if kind == "count":
        values = rng.negative_binomial(rng.uniform(1, 5), rng.uniform(0.02, 0.5), row_count)
    elif kind == "price":
        values = rng.lognormal(rng.uniform(1, 8), rng.uniform(0.3, 1.2), row_count).round(2)
    elif kind == "measure":
        values = rng.normal(rng.uniform(-100, 100), rng.uniform(0.1, 10), row_count).round(3)
    else:
        values = rng.integers(18, 80, row_count)
    # Most effects are linear, which is scikit-learn's best case.
    effects = np.log1p(values) if kind != "measure" and rng.random() < 0.25 else values.astype(np.float64)
    return values, (effects - effects.mean()) / effects.std()


def generate_problem(training_row_count: int, rng: np.random.Generator) -> Problem:
    """Generates 6 to 14 columns with uninformative names. A quarter of them have no effect."""
    row_count = training_row_count + TEST_ROW_COUNT
    kinds = ["id", "code", "count", "price", *rng.choice(CATEGORICAL_KINDS + NUMERIC_KINDS, rng.integers(2, 11))]
    columns, log_odds = {}, np.full(row_count, rng.uniform(-2, 0))
    for index, kind in enumerate(kinds):
        columns[f"c{index}"], effects = generate_column(kind, row_count, rng)
        log_odds += effects * rng.uniform(0.2, 1.2) * rng.choice([-1, 0, 1], p=[0.375, 0.25, 0.375])
    rows = pd.DataFrame(columns).assign(y=(rng.logistic(size=row_count) < log_odds).astype(int))
    categorical_columns = [f"c{index}" for index, kind in enumerate(kinds) if kind in CATEGORICAL_KINDS]
    name = f"generated, {training_row_count} rows, {len(kinds)} columns"
    return Problem(name, rows[:training_row_count], rows[training_row_count:], categorical_columns)


def iterate_problems(seed: int) -> Iterator[Problem]:
    rows = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    for split in range(5 * seed, 5 * seed + 5):
        training_rows, test_rows = train_test_split(rows, test_size=0.2, random_state=split)
        yield Problem(f"breast cancer, split {split}", training_rows, test_rows, [])
    rng = np.random.default_rng(seed)
    for row_count in TRAINING_ROW_COUNTS:
        yield generate_problem(row_count, rng)


def compute_reference_auc(problem: Problem) -> float:
    encoder = OneHotEncoder(handle_unknown="ignore")
    transformer = make_column_transformer((encoder, problem.categorical_columns), remainder=StandardScaler())
    model = make_pipeline(transformer, LogisticRegression(max_iter=1000))
    model.fit(problem.training_rows.drop(columns="y"), problem.training_rows["y"])
    return float(roc_auc_score(problem.test_rows["y"], model.decision_function(problem.test_rows.drop(columns="y"))))


def compute_embersync_auc(problem: Problem, program: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        training_path, test_path = Path(directory, "train.csv"), Path(directory, "test.csv")
        problem.training_rows.to_csv(training_path, index=False)
        problem.test_rows.to_csv(test_path, index=False)
        arguments = [program, "train", str(training_path), "--test", str(test_path), "--label", "y", "--json"]
        return float(json.loads(subprocess.check_output(arguments))["test"]["auc"])


def main(program: str, seed: str = "0") -> int:
    print("| Data | embersync | scikit-learn | Difference |\n|---|---|---|---|")
    differences = []
    for problem in iterate_problems(int(seed)):
        auc, reference_auc = compute_embersync_auc(problem, program), compute_reference_auc(problem)
        differences.append(auc - reference_auc)
        print(f"| {problem.name} | {auc:.4f} | {reference_auc:.4f} | {differences[-1]:+.4f} |")
    return int(min(differences) < -MAX_AUC_LOSS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
