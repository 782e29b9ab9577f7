"""Clipping the gradients of tables and dense parameters by their joint norm."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .. import InvalidError, NotFiniteError
from ._eager import disable_compile


@disable_compile
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[nn.Module | Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, which includes tables, for modules as well as parameters. Collective.

    Args:
        parameters: Modules or parameters. A parameter that occurs twice counts once.
        max_norm: The maximum norm of all gradients together. A table's gradient is its mean over ranks.
        norm_type: The order of the norm, greater than 0.
        error_if_nonfinite: Whether to raise `NotFiniteError` for a norm that is infinite or NaN.
        foreach: As in torch.

    Returns:
        The norm before clipping.

    Example:
        >>> loss.backward()
        >>> embersync.torch.clip_grad_norm_(model, max_norm=1.0)
    """
    if not float(norm_type) > 0:
        raise InvalidError(f"norm_type must be > 0, got {norm_type}")
    items = [parameters] if isinstance(parameters, nn.Module | Tensor) else parameters
    tensors = [tensor for item in items for tensor in (item.parameters() if isinstance(item, nn.Module) else [item])]
    tensors = list(dict.fromkeys(tensors))
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    total_norm = nn.utils.get_total_norm(gradients, norm_type, foreach=foreach)
    if error_if_nonfinite and not torch.isfinite(total_norm):
        raise NotFiniteError(f"the gradients' norm is {float(total_norm)}, so they cannot be clipped")
    nn.utils.clip_grads_with_norm_(tensors, max_norm, total_norm, foreach)
    return total_norm
