"""Lookups and gradients that stay on the GPU of their table, on torch's current stream."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from ._gradient import ReferencedRows, copy_gradient
from ._lookup_call import LookupCall, check_weights
from ._private import get_raw_stream
from ._storage import DeviceStorage

_INTEGER_TYPES = (torch.int64, torch.int32)


class DeviceLookup(NamedTuple):
    """A lookup whose arguments are contiguous tensors on the GPU that nothing else modifies."""

    storage: DeviceStorage
    #: It has no fields, and any offsets end with the number of ids.
    call: LookupCall
    selection: _native.DeviceSelection
    shape: tuple[int, ...]


def can_run_on_device(call: LookupCall) -> bool:
    """Whether the table and all arguments of `call` are on one GPU. Invalid arguments are left to the host's checks."""
    call.binding.get_table()
    storage, ids, offsets = call.binding.device_storage, call.input, call.offsets
    if storage is None or not _has_integers_on(ids, storage.device):
        return False
    assert isinstance(ids, Tensor)
    if call.mode is None:
        return call.field_sizes is None or ids.shape[-1:] == (len(call.field_sizes),)
    if call.weights is not None and not (isinstance(call.weights, Tensor) and call.weights.device == storage.device):
        return False
    if offsets is None:
        return ids.ndim == 2
    return ids.ndim == 1 and _has_integers_on(offsets, storage.device) and offsets.ndim == 1  # type: ignore[union-attr]


def _has_integers_on(value: object, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.dtype in _INTEGER_TYPES and value.device == device


@functools.lru_cache
def _create_field_ranges(field_sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the first row and the row count of each field."""
    with torch.inference_mode(False):
        first_rows = [0, *itertools.accumulate(field_sizes[:-1])]
        return torch.tensor(first_rows, device=device), torch.tensor(field_sizes, device=device)


def _copy_contiguous(tensor: Tensor, dtype: torch.dtype, needs_copy: bool) -> Tensor:
    if needs_copy or tensor.dtype is not dtype:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return tensor.contiguous()


def create_device_lookup(call: LookupCall) -> DeviceLookup:
    """Prepares `call`, for which `can_run_on_device` holds. The caller may overwrite its tensors before the step."""
    binding, ids, offsets, weights, mode, include_last_offset, field_sizes, missing_as_zeros = call
    storage = binding.device_storage
    assert storage is not None and isinstance(ids, Tensor)
    needs_copy = torch.is_grad_enabled() and binding.parameter.requires_grad
    if field_sizes is None:
        ids = _copy_contiguous(ids, torch.int64, needs_copy)
    else:
        # An id outside its field becomes one outside the table.
        first_rows, row_counts = _create_field_ranges(field_sizes, ids.device)
        ids = torch.where((ids >= 0) & (ids < row_counts), ids + first_rows, -1).contiguous()
    shape, bags = (*ids.shape, binding.dim), None
    if mode is not None:
        if not isinstance(offsets, Tensor):
            offsets = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
        elif include_last_offset:
            offsets = _copy_contiguous(offsets, torch.int64, needs_copy)
        else:
            offsets = torch.nn.functional.pad(offsets.long(), (0, 1), value=ids.numel())
        if weights is not None:
            weights = _copy_contiguous(check_weights(weights.detach(), ids.shape, mode), torch.float32, needs_copy)
        shape = (max(len(offsets) - 1, 0), binding.dim)
        bags = ((offsets.data_ptr(), len(offsets)), None if weights is None else weights.data_ptr(), mode == "mean")
    raw_ids = (ids.data_ptr(), ids.numel())
    selection = _native.DeviceSelection(storage.table, raw_ids, bags, binding.padding_idx, missing_as_zeros)
    flat_ids = ids if mode is None else ids.view(-1)
    flat_weights = None if weights is None else weights.view(-1)
    return DeviceLookup(storage, LookupCall(binding, flat_ids, offsets, flat_weights, mode, True), selection, shape)


def pull_on_device(lookups: Sequence[DeviceLookup]) -> list[Tensor]:
    """Returns the outputs of `lookups`, which belong to one job, from one launch sequence."""
    device, _, job = lookups[0].storage
    outputs = [torch.empty(lookup.shape, dtype=torch.float32, device=device) for lookup in lookups]
    parts = [
        (lookup.selection, (output.data_ptr(), output.numel(), lookup.shape[-1]))
        for lookup, output in zip(lookups, outputs, strict=True)
    ]
    _native.pull_on_device(job, get_raw_stream(device), parts)
    return outputs


class DeviceGradient:
    """The gradient of a `DeviceLookup`. It refers to the tensor that autograd computed."""

    def __init__(self, lookup: DeviceLookup, rows: Tensor, is_shared: bool = True) -> None:
        """If `is_shared`, it must be created in a backward pass, and detects a later change of `rows`."""
        self.lookup, self._stream = lookup, get_raw_stream(rows.device)
        # A part of a concatenation's gradient needs no copy.
        if not rows.is_contiguous() and not (rows.ndim == 2 and rows.stride(1) == 1):
            rows, is_shared = rows.contiguous(), False
        self._rows: ReferencedRows | Tensor = ReferencedRows(lookup.call.binding.name, rows) if is_shared else rows

    def get_rows(self) -> Tensor:
        """Returns the rows, and makes them and the lookup's tensors safe to use on the current stream."""
        rows = self._rows if isinstance(self._rows, Tensor) else self._rows.get_tensor()
        if self._stream != get_raw_stream(rows.device):
            stream, device = torch.cuda.current_stream(rows.device), rows.device
            source = (
                torch.cuda.ExternalStream(self._stream, device) if self._stream else torch.cuda.default_stream(device)
            )
            stream.wait_stream(source)
            for tensor in (rows, *self.lookup.call[1:4]):
                if isinstance(tensor, Tensor):
                    tensor.record_stream(stream)
        return rows

    def describe_rows(self) -> tuple[int, int, int]:
        """Returns the address of the rows, the number of floats that they span, and their stride."""
        rows = self.get_rows()
        dim = rows.shape[-1]
        if rows.is_contiguous():
            return rows.data_ptr(), rows.numel(), dim
        return rows.data_ptr(), (len(rows) - 1) * rows.stride(0) + dim, rows.stride(0)

    def scale(self, factor: float) -> "DeviceGradient":
        """Returns this gradient multiplied by `factor`."""
        return DeviceGradient(self.lookup, self.get_rows().detach() * factor, is_shared=False)

    def to_host(self) -> _native.Gradient:
        """Returns a copy in host memory."""
        rows = self.get_rows()
        return copy_gradient(self.lookup.call.create_table_lookup(), rows.contiguous())
