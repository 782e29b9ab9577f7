"""The arguments of a module's lookup, and their conversion for the extension."""

import functools
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .. import InvalidError, OutOfRangeError
from .._arrays import Ids, to_integer_array
from .._native import JaggedLookup, TableLookup
from ._gradient import LookupTarget

Mode = Literal["sum", "mean"]


class LookupCall(NamedTuple):
    """The arguments of one lookup. With `mode=None` it returns a row for each id, and otherwise one for each bag."""

    binding: LookupTarget
    input: Tensor | ArrayLike
    offsets: Tensor | ArrayLike | None = None
    weights: Tensor | None = None
    mode: Mode | None = None
    include_last_offset: bool = False
    #: The number of rows of each field, if the last dimension of `input` is the field.
    field_sizes: tuple[int, ...] | None = None
    #: Whether an id without a row reads as zeros, instead of its initial values.
    missing_as_zeros: bool = False

    def create_table_lookup(self) -> TableLookup:
        """Copies and validates the arguments."""
        binding, input, offsets, weights, mode, include_last_offset, field_sizes, missing_as_zeros = self
        ids = to_array(input, "ids") if field_sizes is None else to_field_table_ids(input, field_sizes)
        if mode is None:
            return TableLookup.for_rows(binding.get_table(), ids, binding.padding_idx, missing_as_zeros)
        factors = None if weights is None else check_weights(weights, np.shape(ids), mode).numpy(force=True)
        bags = (None if offsets is None else to_array(offsets, "offsets"), factors, mode, include_last_offset)
        return TableLookup.for_bags(binding.get_table(), ids, binding.padding_idx, missing_as_zeros, bags)


def reject_transform(transform: str) -> NoReturn:
    """Raises `NotImplementedError` for a `transform` that cannot represent a table."""
    raise NotImplementedError(
        f"{transform} cannot access a table's rows: replace each embedding module with module.to_torch() first"
    )


def to_array(integers: Tensor | ArrayLike, name: str) -> ArrayLike:
    """Returns `integers` in host memory, without a copy if they are there. `name` is used in error messages."""
    if isinstance(integers, Tensor):
        if integers.dtype is not torch.int64 and integers.is_floating_point():
            raise TypeError(f"{name} must be integers, not {integers.dtype}")
        return integers.numpy(force=True)
    if isinstance(integers, torch.fx.Proxy):
        reject_transform("torch.fx")
    return integers


def copy_integers(integers: Tensor | ArrayLike, name: str) -> Ids:
    """Returns `integers` as a new int64 array. `name` is used in error messages."""
    return to_integer_array(to_array(integers, name), name).astype(np.int64)


def check_weights(weights: Tensor, id_shape: tuple[int, ...], mode: Mode | None) -> Tensor:
    """Returns the `per_sample_weights` of ids of `id_shape` as float32. Raises if they do not fit the ids or `mode`."""
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights need mode='sum', got mode={mode!r}")
    weights = torch.as_tensor(weights, dtype=torch.float32)
    if weights.shape != id_shape:
        raise InvalidError(f"per_sample_weights must have the ids' shape {tuple(id_shape)}, not {tuple(weights.shape)}")
    return weights


@functools.lru_cache
def _compute_field_ranges(field_sizes: tuple[int, ...]) -> tuple[Ids, NDArray[np.uint64]]:
    """Returns the first row and the row count of each field."""
    return np.cumsum([0, *field_sizes[:-1]], dtype=np.int64), np.array(field_sizes, np.uint64)


def to_field_table_ids(field_ids: Tensor | ArrayLike, field_sizes: tuple[int, ...]) -> Ids:
    """Converts `field_ids`, whose last dimension is the field, to ids in the concatenation of the fields."""
    ids, (first_rows, row_counts) = copy_integers(field_ids, "ids"), _compute_field_ranges(field_sizes)
    if ids.shape[-1:] != row_counts.shape:
        raise InvalidError(f"the ids' last dimension must be the {len(field_sizes)} fields, got shape {ids.shape}")
    # The table would interpret such an id as a row of another field.
    if (is_outside := ids.view(np.uint64) >= row_counts).any():
        position = tuple(np.argwhere(is_outside)[0])
        raise OutOfRangeError(
            f"id {ids[position]} is outside the {field_sizes[position[-1]]} rows of field {position[-1]}"
        )
    ids += first_rows
    return ids


def allocate_pinned_output(lookup: TableLookup | JaggedLookup, input: Any) -> Tensor | None:
    """Returns pinned memory for the output of `lookup` if `input` is a CUDA tensor."""
    if not (isinstance(input, Tensor) and input.is_cuda):
        return None
    return torch.empty(lookup.shape, dtype=torch.float32, device="cpu", pin_memory=True)


def move_to_device_of(rows: Tensor, input: Any) -> Tensor:
    """Returns `rows` on the device of `input`."""
    if not isinstance(input, Tensor) or input.is_cpu:
        return rows
    # Torch does not reuse a pinned block until the copies from it have completed.
    return rows.to(input.device, non_blocking=input.is_cuda)


def pull_rows(lookup: TableLookup | JaggedLookup, input: Any) -> Tensor:
    """Returns the output of `lookup` on the device of `input`."""
    if not isinstance(input, Tensor) or input.is_cpu:
        return torch.from_numpy(lookup.pull())
    if (rows := allocate_pinned_output(lookup, input)) is None:
        rows = torch.from_numpy(lookup.pull())
    else:
        lookup.pull(rows.numpy())
    return move_to_device_of(rows, input)
