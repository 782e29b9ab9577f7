"""Steps for settings that a table's optimizer lacks. Most take time proportional to the table."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .. import NotFiniteError, Table, _settings
from .._arrays import Ids
from ._binding import Binding
from ._gradient import Gradient, create_gradient, scale_gradients
from ._mean_gradient import compute_mean_gradient, expand_gradient
from ._update_rule import UpdateRule, have_same_settings

#: A table, its learning rate and its gradients.
Push = tuple[Table, float, list[Gradient]]

_CHANGED_SETTINGS_HINT = "change only lr, and pass cycle_momentum=False to OneCycleLR or CyclicLR"


def check_rule_is_supported(binding: Binding, rule: UpdateRule) -> None:
    if rule.coupled_weight_decay:
        binding.check_fits_dense_tensor("coupled weight_decay", "use AdamW, or weight_decay=0 in the table's group")


def prepare_indirect_step(binding: Binding, rule: UpdateRule, lr: float) -> tuple[Push, Callable[[], None] | None]:
    """Returns the push for a step under `rule`, and a function to call once the step is committed. Collective."""
    table, gradients = binding.get_table(), binding.gradients or []
    step_count = table.steps
    if rule.maximize:
        gradients = scale_gradients(gradients, -1.0)
    if rule.coupled_weight_decay:
        # The job divides the sum over ranks by their number, so each rank adds its part of the rows that many times.
        ids = np.arange(binding.job.rank, binding.rows or 0, binding.job.size)
        decay = torch.from_numpy(binding.pull_in_chunks(ids)).mul_(rule.coupled_weight_decay * binding.job.size)
        gradients = [*gradients, create_gradient(ids, decay)]
    if rule.dampening and step_count:
        gradients = scale_gradients(gradients, 1 - rule.dampening)
    lr /= 1 + step_count * rule.lr_decay
    settings, table_settings = rule.create_settings(lr), table.optimizer
    assert table_settings is not None
    if have_same_settings(settings, table_settings):
        return (table, lr, gradients), None
    # Torch computes the new rows. An empty step advances the table's step count, and then the rows are assigned.
    ids, records = _compute_step(binding, settings, gradients, step_count)
    return (table, lr, []), functools.partial(table.assign_with_state, ids, records.numpy())


def _compute_step(
    binding: Binding, settings: _settings.Optimizer, gradients: list[Gradient], step_count: int
) -> tuple[Ids, Tensor]:
    """Returns this rank's part of the rows that the step changes, with their weights and state after it."""
    if not isinstance(settings, _settings.Sgd | _settings.Adam | _settings.LazyAdam):
        raise NotImplementedError(f"table {binding.name} has state, and {settings.kind} can then change only its lr")
    job, is_lazy = binding.job, isinstance(settings, _settings.LazyAdam)
    if not is_lazy:
        binding.check_fits_dense_tensor("changing a setting other than lr", _CHANGED_SETTINGS_HINT)
    ids, rows = compute_mean_gradient(binding, gradients)
    if not is_lazy:
        ids, rows = np.arange(binding.rows or 0), expand_gradient(binding, ids, rows)
    if not rows.isfinite().all():
        raise NotFiniteError(f"table {binding.name}: a gradient is not finite")
    ids, rows = ids[job.rank :: job.size].copy(), rows[job.rank :: job.size]
    chunks = np.array_split(ids, len(ids) // job._max_ids_per_pull + 1)
    records = torch.cat([torch.from_numpy(binding.get_table().pull_with_state(chunk)) for chunk in chunks])
    weights, *state = records.split(binding.dim, dim=1)
    if isinstance(settings, _settings.Sgd):
        sgd(
            params=[weights],
            d_p_list=[rows],
            momentum_buffer_list=[state[0]],
            foreach=False,
            weight_decay=0.0,
            momentum=settings.momentum,
            lr=settings.lr,
            dampening=0.0,
            nesterov=settings.nesterov,
            maximize=False,
        )
        return ids, records
    # `SparseAdam` adds `eps` before the bias correction.
    eps = settings.eps / math.sqrt(1 - settings.beta2 ** (step_count + 1)) if is_lazy else settings.eps
    adam(
        params=[weights],
        grads=[rows],
        exp_avgs=[state[0]],
        exp_avg_sqs=[state[1]],
        max_exp_avg_sqs=[],
        state_steps=[torch.tensor(float(step_count), dtype=torch.float64, device="cpu")],
        foreach=False,
        decoupled_weight_decay=True,
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        eps=eps,
        maximize=False,
    )
    return ids, records
