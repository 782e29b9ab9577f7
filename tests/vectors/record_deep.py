#!/usr/bin/env python3
"""Records one step of Wide&Deep and of DeepFM in PyTorch, in the table layout of `embersync train`.

    record_deep.py > deep.json

PyTorch has no FTRL, so the wide part's first update is computed with the FTRL formula from PyTorch's gradient.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor, nn

FIELD_COUNT, DIM, HIDDEN_WIDTHS, TOKENS_PER_FIELD = 3, 2, (4, 3), 3
LR, WIDE_LR, BASE_LOG_ODDS = 0.05, 0.1, -0.5
# Constants that must match those of `embersync train`.
DENSE_EPS, WIDE_ACCUMULATOR, MOMENTUM = 0.03, 1.0, 0.1

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
IDS = torch.randint(TOKENS_PER_FIELD, (8, FIELD_COUNT)) + TOKENS_PER_FIELD * torch.arange(FIELD_COUNT)
LABELS = torch.tensor([1.0, 0, 0, 1, 0, 1, 1, 0])


class Model(nn.Module):
    """Wide&Deep, or with `has_pairs` DeepFM."""

    def __init__(self, has_pairs: bool, batch_norm: bool) -> None:
        super().__init__()
        torch.manual_seed(2)
        self.has_pairs = has_pairs
        self.wide, self.embeddings = (nn.Embedding(FIELD_COUNT * TOKENS_PER_FIELD, dim) for dim in (1, DIM))
        self.layers = nn.Sequential()
        for number, (input_width, output_width) in enumerate(
            zip((FIELD_COUNT * DIM, *HIDDEN_WIDTHS), HIDDEN_WIDTHS, strict=False), 1
        ):
            self.layers.add_module(f"hidden{number}", nn.Linear(input_width, output_width, bias=not batch_norm))
            if batch_norm:
                self.layers.add_module(f"hidden{number}_norm", nn.BatchNorm1d(output_width, momentum=1.0))
            self.layers.add_module(f"relu{number}", nn.ReLU())
        self.layers.add_module("output", nn.Linear(HIDDEN_WIDTHS[-1], 1))
        for parameter in self.parameters():
            parameter.data = (0.6 * torch.randn_like(parameter) + 0.2).round(decimals=2)

    def forward(self) -> Tensor:
        fields = self.embeddings(IDS)
        scores = self.wide(IDS).sum((1, 2)) + self.layers(fields.flatten(1)).squeeze(1)
        pairs = (fields @ fields.mT).triu(1).sum((1, 2))
        return scores + pairs if self.has_pairs else scores

    def to_tables(self, is_trained: bool) -> dict[str, list[float]]:
        """Returns the weights in the table layout of `embersync train`."""
        tables: dict[str, list[Tensor]] = {"wide": [self.wide.weight], "embeddings": [self.embeddings.weight]}
        for key, layer in self.layers.named_children():
            name = key.replace("_", ".")
            if isinstance(layer, nn.Linear):
                tables[f"{name}.weights"] = [layer.weight.T]
                if layer.bias is not None:
                    tables[f"{name}.bias"] = [layer.bias]
            elif isinstance(layer, nn.BatchNorm1d):
                tables[f"{name}.weights"] = [layer.weight - 1, layer.bias]
                if is_trained:
                    mean, variance = layer.get_buffer("running_mean"), layer.get_buffer("running_var")
                    tables[f"{name}.running"] = [MOMENTUM * len(IDS) * x for x in (mean**0, mean, variance)]
        return {name: to_rounded_list(torch.cat([part.flatten() for part in parts])) for name, parts in tables.items()}


def to_rounded_list(values: Tensor) -> list[float]:
    """Returns `values` rounded to seven decimals."""
    return [round(value, 7) for value in values.tolist()]


def train_step(model: Model, uses_adam: bool) -> dict[str, Any]:
    """Trains on the summed loss, and returns the tables and the scores in evaluation mode."""
    eps, lr, l2 = (0.03, LR / 3, 0.02) if model.has_pairs else (0.009, LR, 0.0)
    loss = nn.functional.binary_cross_entropy_with_logits(model() + BASE_LOG_ODDS, LABELS, reduction="sum")
    (loss + l2 / 2 * model.embeddings(IDS).square().sum()).backward()
    # PyTorch adds its eps after correcting for bias.
    correction = math.sqrt(1 - 0.999)
    groups: list[dict[str, Any]] = [
        {"params": model.layers.parameters(), "eps": DENSE_EPS / correction},
        {"params": model.embeddings.parameters(), "eps": eps / correction, "lr": lr},
    ]
    (torch.optim.Adam if uses_adam else torch.optim.SGD)(groups, LR).step()

    weights, gradient = model.wide.weight.data, model.wide.weight.grad
    assert gradient is not None
    root = (WIDE_ACCUMULATOR + gradient**2).sqrt()
    z = gradient - (root - math.sqrt(WIDE_ACCUMULATOR)) / WIDE_LR * weights
    weights[IDS] = (-z * WIDE_LR / root)[IDS]
    for layer in model.layers:
        if isinstance(layer, nn.BatchNorm1d):
            # `embersync train` stores the variance that it normalized by, without Bessel's correction.
            layer.get_buffer("running_var").mul_(1 - 1 / len(IDS))
    return {"tables": model.to_tables(is_trained=True), "scores": to_rounded_list(model.eval()())}


def record_case(name: str, batch_norm: bool) -> dict[str, Any]:
    """Records the model `name` before training, and after one step of each optimizer."""
    untrained, sgd_model, adam_model = (Model(name == "deepfm", batch_norm) for _ in range(3))
    return {
        "model": name,
        "batch_norm": batch_norm,
        "before": untrained.to_tables(is_trained=False),
        "scores": to_rounded_list(untrained()),
        "after_sgd": train_step(sgd_model, uses_adam=False),
        "after_adam": train_step(adam_model, uses_adam=True),
    }


if __name__ == "__main__":
    settings = {"fields": FIELD_COUNT, "dim": DIM, "hidden": HIDDEN_WIDTHS, "lr": LR, "wide_lr": WIDE_LR}
    batch = {"base_log_odds": BASE_LOG_ODDS, "ids": IDS.flatten().tolist(), "labels": LABELS.tolist()}
    cases = [record_case("wide-deep", False), record_case("wide-deep", True), record_case("deepfm", False)]
    print(json.dumps({"torch": torch.__version__, **settings, **batch, "cases": cases}))
