"""Optimizers. They send gradients and learning rates to the tables, whose shards compute the update."""

from typing import Any

import torch

from . import _update_rule
from ._table_optimizer import Params, TableOptimizer


class SGD(TableOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`. With `momentum` a step updates every row, in time proportional to the pushed rows.

    Args:
        params: Parameters, modules, or groups of either. A module stands only for the tables within it.
        lr: The learning rate.
        momentum: The momentum factor, at most 0.9999.
        dampening: The dampening of the momentum.
        weight_decay: The L2 penalty. It takes time proportional to the table, which must have `num_embeddings`.
        nesterov: Whether to use Nesterov momentum.
        **options: The keyword arguments of `torch.optim.SGD`.

    Raises:
        NotImplementedError: `weight_decay` is set for a hashed table, or `differentiable` is set.

    Example:
        >>> optimizer = embersync.torch.SGD(model.parameters(), lr=0.1, momentum=0.9)
    """

    _create_rule, _dense_type = _update_rule.create_sgd_rule, torch.optim.SGD

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **options)


class Adagrad(TableOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`. A step updates only the rows that have a gradient.

    Args:
        params: Parameters, modules, or groups of either. A module stands only for the tables within it.
        lr: The learning rate.
        lr_decay: The decay of the learning rate in each step.
        weight_decay: The L2 penalty. It takes time proportional to the table, which must have `num_embeddings`.
        initial_accumulator_value: The initial sum of squared gradients.
        eps: The term that is added to the denominator.
        **options: The keyword arguments of `torch.optim.Adagrad`.

    Raises:
        NotImplementedError: `weight_decay` is set for a hashed table, or `differentiable` is set.

    Example:
        >>> optimizer = embersync.torch.Adagrad(model.parameters(), lr=0.1)
    """

    _create_rule, _dense_type = _update_rule.create_adagrad_rule, torch.optim.Adagrad

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, **options)


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row of a table, as in FBGEMM. Dense parameters get plain Adagrad.

    The arguments and errors are those of `Adagrad`.

    Example:
        >>> optimizer = embersync.torch.RowwiseAdagrad(model.parameters(), lr=0.1)
    """

    _create_rule = _update_rule.create_rowwise_adagrad_rule


class Adam(TableOptimizer, torch.optim.Adam):
    """Dense `torch.optim.Adam`: each step updates every row, in time proportional to the rows with gradients.

    Args:
        params: Parameters, modules, or groups of either. A module stands only for the tables within it.
        lr: The learning rate.
        betas: The decay rates of the two moments. The first is at most 0.9999.
        eps: The term that is added to the denominator.
        weight_decay: The L2 penalty. It takes time proportional to the table, which must have `num_embeddings`.
        amsgrad: Supported only in groups without a table.
        **options: The keyword arguments of `torch.optim.Adam`.

    Raises:
        NotImplementedError: `weight_decay` is set for a hashed table, or `amsgrad` or `differentiable` for any table.

    Example:
        >>> optimizer = embersync.torch.Adam(model.parameters(), lr=1e-3)
    """

    _create_rule, _dense_type = _update_rule.create_adam_rule, torch.optim.Adam

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, amsgrad, **options)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`. The decay applies to every row, in time proportional to the rows with gradients.

    The arguments are those of `Adam`, but `weight_decay` is decoupled, and hashed tables support it.

    Example:
        >>> optimizer = embersync.torch.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class SparseAdam(TableOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`: a step updates only the rows that have a gradient.

    Args:
        params: Parameters, modules, or groups of either. A module stands only for the tables within it. As in torch,
            a parameter that is no table must have sparse gradients.
        lr: The learning rate.
        betas: The decay rates of the two moments. The first is at most 0.9999.
        eps: The term that is added to the denominator.
        maximize: Whether to maximize the objective.

    Example:
        >>> optimizer = embersync.torch.SparseAdam([model.users, model.items], lr=1e-3)
    """

    _create_rule, _dense_type = _update_rule.create_sparse_adam_rule, torch.optim.SparseAdam

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, tuple(betas), eps, maximize)


class Ftrl(TableOptimizer):
    """FTRL-Proximal, as in TensorFlow. A step updates only the rows that have a gradient.

    Args:
        params: Tables' parameters, modules, or groups of either. A module stands only for the tables within it.
        lr: The learning rate.
        l1: The L1 penalty, which sets small weights to 0.
        l2: The L2 penalty.
        lr_power: The exponent of the accumulator in the learning rate, at most 0.
        initial_accumulator_value: The initial sum of squared gradients.

    Raises:
        InvalidError: `params` has a dense parameter.

    Example:
        >>> optimizer = embersync.torch.Ftrl([model.wide], lr=0.1, l1=1e-3)
    """

    _create_rule, _dense_type = _update_rule.create_ftrl_rule, None

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
    ) -> None:
        settings = {"l1": l1, "l2": l2, "lr_power": lr_power, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, {"lr": lr, **settings})
