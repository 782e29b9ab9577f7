"""From the settings of an optimizer's parameter group to those of a table's optimizer."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _settings

Group = dict[str, Any]


class UpdateRule(NamedTuple):
    """A group's settings but its learning rate. It is a tuple, because every step builds and compares it."""

    settings_type: Callable[..., _settings.Optimizer]
    #: The arguments of `settings_type` after the learning rate.
    arguments: tuple[Any, ...]
    # The table's optimizer does not have the remaining settings, which change the gradient or the learning rate.
    maximize: bool = False
    coupled_weight_decay: float = 0.0
    dampening: float = 0.0
    lr_decay: float = 0.0

    def create_settings(self, lr: float) -> _settings.Optimizer:
        return self.settings_type(lr, *self.arguments)

    @property
    def is_direct(self) -> bool:
        """Whether the table's optimizer needs nothing but the gradients and the group's learning rate."""
        return not any(self[2:])

    @property
    def has_state(self) -> bool:
        return self.settings_type is not _settings.Sgd or self.arguments[0] != 0


RuleFactory = Callable[[Group], UpdateRule]


def _reject_setting(group: Group, name: str) -> None:
    if group.get(name):
        raise NotImplementedError(
            f"{name}={group[name]!r} is not supported for a table: omit it from the table's group"
        )


def create_sgd_rule(group: Group) -> UpdateRule:
    _reject_setting(group, "differentiable")
    momentum = float(group["momentum"])
    arguments, dampening = (momentum, bool(group["nesterov"] and momentum)), group["dampening"] if momentum else 0.0
    return UpdateRule(_settings.Sgd, arguments, group["maximize"], float(group["weight_decay"]), dampening)


def create_adagrad_rule(group: Group) -> UpdateRule:
    _reject_setting(group, "differentiable")
    arguments = (group["eps"], group["initial_accumulator_value"])
    return UpdateRule(_settings.Adagrad, arguments, group["maximize"], group["weight_decay"], 0.0, group["lr_decay"])


def create_rowwise_adagrad_rule(group: Group) -> UpdateRule:
    return create_adagrad_rule(group)._replace(settings_type=_settings.RowwiseAdagrad)


def create_adam_rule(group: Group) -> UpdateRule:
    _reject_setting(group, "amsgrad")
    _reject_setting(group, "differentiable")
    (beta1, beta2), weight_decay = group["betas"], group["weight_decay"]
    decoupled_decay, coupled_decay = (weight_decay, 0.0) if group.get("decoupled_weight_decay") else (0.0, weight_decay)
    arguments = (float(beta1), float(beta2), group["eps"], decoupled_decay, False, True)
    return UpdateRule(_settings.Adam, arguments, group["maximize"], coupled_decay)


def create_sparse_adam_rule(group: Group) -> UpdateRule:
    beta1, beta2 = group["betas"]
    return UpdateRule(_settings.LazyAdam, (float(beta1), float(beta2), group["eps"]), group["maximize"])


def create_ftrl_rule(group: Group) -> UpdateRule:
    _reject_setting(group, "weight_decay")
    return UpdateRule(_settings.Ftrl, (group["l1"], group["l2"], group["lr_power"], group["initial_accumulator_value"]))


_TORCH_RULES: dict[type[torch.optim.Optimizer], RuleFactory] = {
    torch.optim.SGD: create_sgd_rule,
    torch.optim.Adagrad: create_adagrad_rule,
    torch.optim.Adam: create_adam_rule,
    torch.optim.AdamW: create_adam_rule,
    torch.optim.SparseAdam: create_sparse_adam_rule,
}
SUPPORTED_OPTIMIZERS = "torch.optim.SGD, Adagrad, Adam, AdamW and SparseAdam, and the optimizers of embersync.torch"


def find_rule_factory(optimizer_type: type[torch.optim.Optimizer]) -> RuleFactory | None:
    """Returns the rule of a supported class of `torch.optim`, or of a subclass that does not override `step`."""
    # Torch wraps the `step` of each class that is instantiated.
    step = inspect.unwrap(optimizer_type.step)
    for base in optimizer_type.__mro__:
        if base in _TORCH_RULES:
            return _TORCH_RULES[base] if step is inspect.unwrap(base.step) else None
    return None


def have_same_settings(first: _settings.Optimizer, second: _settings.Optimizer) -> bool:
    """Whether a table stores `first` and `second` as the same optimizer, whatever their learning rates."""
    first_values, second_values = (np.float32(dataclasses.astuple(settings)[1:]) for settings in (first, second))  # type: ignore[arg-type]
    return first.kind == second.kind and np.array_equal(first_values, second_values)
