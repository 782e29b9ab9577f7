"""The gradients of lookups, from the backward pass that computes them to the step that pushes them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .. import InvalidError, _native
from .._arrays import Floats, Ids
from .._native import Table, TableLookup
from ._private import (
    call_after_backward,
    find_accumulating_leaves,
    get_version,
    is_backward_unrestricted,
    is_partial_view,
    is_storage_shared,
)
from ._storage import DeviceStorage

__all__ = ["Gradient", "LookupTarget", "create_gradient", "scale_gradients", "sum_gradients", "to_host"]

# Up to this many elements, copying a gradient is faster than checking whether its storage is shared.
_COPY_THRESHOLD = 1 << 15


class ForeignGradient(Protocol):
    """A gradient that is not in host memory."""

    def scale(self, factor: float) -> "ForeignGradient": ...

    def to_host(self) -> _native.Gradient: ...


#: The result of one backward pass through one lookup.
Gradient = _native.Gradient | ForeignGradient


class LookupTarget(Protocol):
    """The part of a module's `Binding` that lookups use."""

    dim: int
    padding_idx: int | None
    output_dtype: torch.dtype
    #: Whether the table is to be on a GPU, and once it is declared, how lookups can run there.
    is_on_device: bool
    device_storage: DeviceStorage | None
    #: The result of `register_binding`.
    handle: Tensor

    @property
    def name(self) -> str: ...

    @property
    def parameter(self) -> Tensor:
        """The autograd leaf that represents the table. It has no elements."""

    def get_table(self) -> Table: ...

    def accumulate_gradient(self, gradient: Gradient) -> None: ...


def to_host(tensor: Tensor) -> Floats:
    """Returns the values of `tensor` in host memory, without a copy if they are there already."""
    if tensor.is_cuda:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor.detach())
    return tensor.numpy(force=True)


def create_gradient(ids: Ids, rows: Tensor) -> Gradient:
    """Returns a gradient with a copy of `rows`, which has a row for each of `ids`."""
    return _native.Gradient(ids, to_host(rows))


def convert_to_host(gradients: Sequence[Gradient]) -> list[_native.Gradient]:
    """Returns `gradients`, with a copy in host memory for each that is on a GPU."""
    return [gradient if isinstance(gradient, _native.Gradient) else gradient.to_host() for gradient in gradients]


def scale_gradients(gradients: Sequence[Gradient], factor: float) -> list[Gradient]:
    """Returns each of `gradients` multiplied by `factor`."""
    return [gradient.scale(factor) for gradient in gradients]


def sum_gradients(gradients: Sequence[Gradient], dim: int) -> tuple[Ids, Tensor]:
    """Returns the distinct ids of `gradients` in ascending order, and the sum of the rows of each, in host memory."""
    ids, sums = _native.sum_gradients(convert_to_host(gradients), dim)
    return ids, torch.from_numpy(sums)


def copy_gradient(lookup: TableLookup, rows: Tensor) -> _native.Gradient:
    """Returns the gradient of `lookup` with a copy of `rows`, the gradient of its output."""
    if rows.is_cuda:
        return lookup.defer_gradient(_CudaRows(rows).wait_for_rows)
    return lookup.copy_gradient(rows.numpy(force=True))


def capture_gradient(binding: LookupTarget, lookup: TableLookup, rows: Tensor) -> Gradient:
    """As `copy_gradient`, but it keeps a reference to large `rows` in host memory. It runs in a backward pass."""
    if rows.is_cpu:
        array = rows.numpy(force=True)
        if array.size <= _COPY_THRESHOLD or not rows.is_contiguous() or is_partial_view(rows):
            return lookup.copy_gradient(array)
        return lookup.defer_gradient(ReferencedRows(binding.name, rows).get_rows)
    return copy_gradient(lookup, rows)


def accumulate_gradients(bindings: Sequence[LookupTarget], gradients: Sequence[Gradient | None]) -> None:
    """Stores each of `gradients` in its binding. It runs in a backward pass.

    As in torch, nothing accumulates if the pass's `inputs` exclude the table, or if it was frozen after the forward.
    """
    parameters = [binding.parameter for binding in bindings]
    leaf_ids = None if is_backward_unrestricted() else find_accumulating_leaves(parameters)
    for binding, parameter, gradient in zip(bindings, parameters, gradients, strict=True):
        if gradient is not None and parameter.requires_grad and (leaf_ids is None or id(parameter) in leaf_ids):
            binding.accumulate_gradient(gradient)


class _CudaRows:
    """An asynchronous copy to the host, on the stream that computed the rows. The step may run on another stream."""

    def __init__(self, rows: Tensor) -> None:
        self._host_rows = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
        self._host_rows.copy_(rows.detach(), non_blocking=True)
        self._copy_event = torch.cuda.current_stream(rows.device).record_event()

    def wait_for_rows(self) -> Floats:
        self._copy_event.synchronize()
        return self._host_rows.numpy()


class ReferencedRows:
    """A tensor that is not copied, and its version counter, which detects an in-place change."""

    def __init__(self, table_name: str, rows: Tensor) -> None:
        self._table_name, self._rows, self._version = table_name, rows, get_version(rows)
        call_after_backward(self._copy_if_shared)

    def _copy_if_shared(self) -> None:
        # A dense parameter's `grad` may share the storage, and `GradScaler` modifies it without a new version.
        if is_storage_shared(self._rows) and get_version(self._rows) == self._version:
            self._rows = self._rows.detach().clone()
            self._version = get_version(self._rows)

    def get_rows(self) -> Floats:
        return self.get_tensor().numpy(force=True)

    def get_tensor(self) -> Tensor:
        if get_version(self._rows) != self._version:
            raise InvalidError(
                f"a gradient of table {self._table_name} was changed in place after backward():"
                " pass a copy, as with output.register_hook(torch.clone)"
            )
        return self._rows
