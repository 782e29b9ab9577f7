"""The `grad` of a table's parameter. Clearing, scaling and clipping it take time proportional to the batch."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import InvalidError
from ._binding import Binding
from ._device_step import has_overflowed
from ._gradient import create_gradient, sum_gradients
from ._mean_gradient import compute_gradient_norm, compute_mean_gradient, expand_gradient
from ._placeholder import Arguments, PlaceholderTensor, WriteBack, WriteThroughTensor
from ._private import UNSCALE_OPERATION, unscale_dense_gradients

_DENSE_ACCESS_HINT = "loop over embersync.torch.dense_parameters(model)"
_NORM_OPERATIONS = {"linalg_vector_norm": "ord", "norm": "p"}
_CLAMP_BOUNDS = {"clamp_": ("min", "max"), "clamp_min_": ("min",), "clamp_max_": ("max",)}


class ProxyGradient(PlaceholderTensor):
    """The gradients that await a table's step."""

    description = "gradient"

    def get_dtype(self) -> torch.dtype:
        return torch.float32

    def read_values(self, operation: str) -> WriteThroughTensor:
        binding = self.owner
        binding.check_fits_dense_tensor(f"{operation} on a gradient", _DENSE_ACCESS_HINT)
        if binding.is_distributed:
            raise NotImplementedError(
                f"{operation} needs the gradient of table {binding.name}, which the job averages over its"
                f" {binding.job.size} ranks only in the step: {_DENSE_ACCESS_HINT}"
            )
        with torch.inference_mode(False):
            values = expand_gradient(binding, *sum_gradients(binding.gradients or [], binding.dim)).to(self.device)
        return WriteThroughTensor.wrap(values, WriteBack(values, functools.partial(replace_gradient, binding)))

    def intercept(self, operation: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if operation == UNSCALE_OPERATION:
            return _unscale_gradients(*args)
        if operation.startswith("_foreach_"):
            return _apply_to_each(operation.removeprefix("_foreach_"), args, kwargs)
        if not args or args[0] is not self:
            return NotImplemented
        binding, args = self.owner, args[1:]
        if operation in _NORM_OPERATIONS:
            return self._compute_norm(_NORM_OPERATIONS[operation], args, kwargs)
        if operation == "set data":
            replace_gradient(binding, args[0])
            return None
        if operation == "zero_":
            binding.clear_gradients()
        elif operation in ("mul_", "div_") and len(args) == 1 and _is_scalar(args[0]) and not kwargs:
            factor = np.float64(float(args[0]))
            with np.errstate(divide="ignore"):
                binding.scale_gradients(float(factor if operation == "mul_" else 1 / factor))
        elif operation in _CLAMP_BOUNDS:
            return self._clamp({**dict(zip(_CLAMP_BOUNDS[operation], args, strict=False)), **kwargs})
        elif operation not in ("data", "detach"):
            return NotImplemented
        return self

    def _compute_norm(self, order_name: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        order = args[0] if args else kwargs.get(order_name, 2)
        order = 2.0 if order in ("fro", None) else order
        if len(args) > 1 or kwargs.get("dim") is not None or kwargs.get("keepdim") or order == "nuc" or not order > 0:
            return NotImplemented
        norm = compute_gradient_norm(self.owner, float(order))
        return torch.tensor(norm, dtype=kwargs.get("dtype") or torch.float32, device=self.device)

    def _clamp(self, bounds: dict[str, Any]) -> Any:
        low, high = bounds.get("min"), bounds.get("max")
        if not (_is_scalar(low or 0) and _is_scalar(high or 0) and (low or 0) <= 0 <= (high or 0)):
            return NotImplemented
        ids, rows = compute_mean_gradient(self.owner, self.owner.gradients or [])
        if len(ids):
            self.owner.gradients = [create_gradient(ids, rows.clamp_(low, high))]
        return self


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _apply_to_each(operation: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Implements the `_foreach_` function for `operation` with scalar arguments, one tensor at a time."""
    tensors, *scalars = args
    if not all(map(_is_scalar, scalars)):
        return NotImplemented
    if operation == "norm":
        return [torch.linalg.vector_norm(tensor, *scalars, **kwargs) for tensor in tensors]
    if operation not in ("zero_", "mul_", "div_", *_CLAMP_BOUNDS):
        return NotImplemented
    return [getattr(tensor, operation)(*scalars, **kwargs) for tensor in tensors]


def _unscale_gradients(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Implements the unscaling of `GradScaler`. An overflow of a table on any rank is reported on all. Collective."""
    bindings = [gradient.owner for gradient in gradients if isinstance(gradient, ProxyGradient)]
    if dense_gradients := [gradient for gradient in gradients if not isinstance(gradient, ProxyGradient)]:
        unscale_dense_gradients(dense_gradients, found_inf, inverse_scale)
    if torch.cuda.is_initialized():
        # The scaler copies `found_inf` and `inverse_scale` to the host asynchronously.
        torch.cuda.synchronize()
    has_overflow, factor = False, float(inverse_scale)
    for binding in bindings:
        if not binding.is_unscaled and factor != 1:
            binding.scale_gradients(factor)
            binding.is_unscaled = True
        has_overflow |= has_overflowed(binding.gradients or [], binding.dim)
    if bindings[0].job.all_reduce(int(has_overflow), "max"):
        found_inf.fill_(1.0)
        for binding in bindings:
            binding.mark_gradients_consumed()


def replace_gradient(binding: Binding, gradient: Tensor) -> None:
    """Replaces the gradients of `binding` with the tensor `gradient`, which has the table's shape."""
    if isinstance(gradient, ProxyGradient) and gradient.owner is binding:
        return
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    expected_shape = (1 if binding.rows is None else binding.rows, binding.dim)
    if gradient.shape != expected_shape:
        raise InvalidError(f"table {binding.name} has the shape {expected_shape}, not {tuple(gradient.shape)}")
    if isinstance(gradient, ProxyGradient) and gradient.owner.handle is binding.handle:
        # It is an earlier `grad` of this table.
        binding.gradients = list(gradient.owner.gradients or ())
        return
    # An expanded tensor repeats its first row.
    if not (gradient if gradient.stride(0) else gradient[:1]).any():
        binding.gradients = []
        return
    binding.check_fits_dense_tensor("assigning a gradient", "scale it in place, or scale the loss")
    ids = gradient.any(dim=1).nonzero().flatten()
    binding.gradients = [create_gradient(ids.numpy(force=True), gradient[ids].float())]
