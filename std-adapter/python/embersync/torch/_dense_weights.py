"""All of a table's weights as one dense tensor, for torch functions and for `state_dict`."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import InvalidError
from ._binding import Binding
from ._gradient import accumulate_gradients, create_gradient
from ._placeholder import WriteBack, WriteThroughTensor


def read_weights(binding: Binding, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a copy of the weights. It has a version counter, which a tensor of inference mode would lack."""
    with torch.inference_mode(False):
        return binding.pull_all().to(device, dtype)


def attach_write_back(
    binding: Binding, weights: Tensor, write_weights: Callable[[Binding, Tensor], None]
) -> WriteThroughTensor:
    """Returns an alias of the dense copy `weights`. An in-place change of the alias calls `write_weights`."""
    binding_reference, weights_version = weakref.ref(binding), binding.weights_version

    def write_unless_stale(values: Tensor) -> None:
        nonlocal weights_version
        if (binding := binding_reference()) is None or (binding.is_connected and binding.job._has_ended):
            return
        if binding.weights_version != weights_version:
            raise InvalidError(
                f"this tensor is a copy of the weights of table {binding.name}, which have changed since it was made:"
                " read them again to modify the table, or call clone() to modify only the copy"
            )
        write_weights(binding, values)
        weights_version = binding.weights_version

    return WriteThroughTensor.wrap(weights, WriteBack(weights, write_unless_stale))


def write_changed_weights(binding: Binding, weights: Tensor) -> None:
    """Writes the elements of `weights` that differ from the table's at the precision of their dtype. Collective."""
    if weights.dtype != torch.float32:
        rows, weights = binding.pull_all(), weights.cpu()
        weights = torch.where(weights == rows.to(weights.dtype), rows, weights.float())
    binding.assign_all(weights, is_pretrained=False)


class AttachWeights(torch.autograd.Function):
    """Connects a dense copy of a table's weights to its parameter. Every row receives a gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, copy: tuple[Binding, Tensor]) -> Tensor:
        # Autograd does not treat a tensor in a tuple as an input, so it becomes the output and not a view of it.
        ctx.binding, weights = copy
        return weights

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[None, None]:
        accumulate_gradients([ctx.binding], [create_gradient(np.arange(len(rows)), rows.float())])
        return None, None
