"""Loading the state that a torch optimizer saved for a `torch.nn` embedding into a table."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import MismatchError, _settings
from ._binding import Binding
from ._gradient import to_host
from ._update_rule import UpdateRule

# The keys of torch's state, in the order in which a table stores them after a row's weights.
_STATE_KEYS: dict[object, tuple[str, ...]] = {
    _settings.Sgd: ("momentum_buffer",),
    _settings.Adagrad: ("sum",),
    _settings.Adam: ("exp_avg", "exp_avg_sq"),
    _settings.LazyAdam: ("exp_avg", "exp_avg_sq"),
}


def has_dense_state(entry: dict[str, Any]) -> bool:
    """Whether `entry`, a parameter's value in an optimizer's `state_dict`, has the state of at least one step."""
    return any(value is not None for value in entry.values()) and float(entry.get("step", 1)) != 0


def check_dense_state(binding: Binding, rule: UpdateRule, entry: dict[str, Any]) -> None:
    """Raises `MismatchError` unless `entry` has the state of `rule` in the table's shape."""
    binding.check_fits_dense_tensor("loading a torch.nn module's optimizer state", "load only the model's weights")
    shapes = {key: tuple(value.shape) for key, value in entry.items() if key != "step" and isinstance(value, Tensor)}
    expected_shapes = dict.fromkeys(_STATE_KEYS.get(rule.settings_type, ()), (binding.rows, binding.dim))
    if shapes != expected_shapes or not rule.has_state:
        raise MismatchError(
            f"the state_dict has the state {shapes} for table {binding.name}, expected {expected_shapes}:"
            " load only the model's weights, and keep this optimizer's initial state"
        )


def assign_dense_state(binding: Binding, rule: UpdateRule, entry: dict[str, Any]) -> None:
    """Assigns rank 0's `entry` to a table that has the optimizer of `rule` and has not stepped. Collective."""
    job, table = binding.job, binding.get_table()
    # Only a step changes a table's step count. These have no gradient and a learning rate of 0.
    for _ in range(int(job.broadcast(min(int(entry.get("step", 1)), _count_distinct_steps(rule))))):
        job._native.push_and_step([(table, 0.0, [])])
    ids = np.arange((binding.rows or 0) if job.rank == 0 else 0)
    state = [to_host(entry[key].to_dense()[: len(ids)].to(torch.float32)) for key in _STATE_KEYS[rule.settings_type]]
    table.assign_with_state(ids, np.concatenate([binding.pull_in_chunks(ids), *state], axis=1))
    job.barrier()


def _count_distinct_steps(rule: UpdateRule) -> float:
    """Returns the step count beyond which the updates of `rule` no longer depend on it, in float32."""
    settings = rule.create_settings(0.0)
    if isinstance(settings, _settings.Adam | _settings.LazyAdam):
        # The bias correction is 1 - beta ** step.
        return math.ceil(math.log(2**-25, max(settings.beta1, settings.beta2, 0.5)))
    return math.inf if rule.lr_decay else 1
