"""Lookups as custom operators, which `torch.compile` keeps in its graphs. Eager lookups do not use them.

An operator's arguments cannot include a Python object, so a tensor with a registry key identifies the table. Another
argument, the anchor, connects the output to the table's proxy parameter in the autograd graph.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._gradient import LookupTarget, accumulate_gradients, copy_gradient
from ._lookup_call import LookupCall, pull_rows
from ._private import disable_torch_function, register_side_effect

_bindings: "weakref.WeakValueDictionary[int, LookupTarget]" = weakref.WeakValueDictionary()
_registry_keys = itertools.count()


def register_binding(binding: LookupTarget) -> Tensor:
    """Returns a handle that identifies `binding` to the operators for as long as it exists."""
    key = next(_registry_keys)
    _bindings[key] = binding
    with torch.inference_mode(False):
        return torch.tensor([key], dtype=torch.int64, device="cpu")


def get_binding(handle: Tensor) -> LookupTarget:
    return _bindings[int(handle)]


class _AnchorFunction(torch.autograd.Function):
    """Depends on a proxy parameter without using it: an operator on the parameter itself would read the whole table."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return torch.empty(1, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


def create_anchor(binding: LookupTarget) -> Tensor:
    """Returns an ordinary tensor that requires a gradient if the table of `binding` does."""
    with disable_torch_function():
        return _AnchorFunction.apply(binding.parameter)


def call_operator(call: LookupCall) -> Tensor:
    """Returns the float32 output of `call`, through an operator. Its weights receive no gradient."""
    binding, ids, offsets, weights, mode, include_last_offset, field_sizes, missing_as_zeros = call
    tensors = (
        torch.as_tensor(ids),
        None if offsets is None else torch.as_tensor(offsets),
        None if weights is None else weights.detach(),
    )
    settings = (mode, include_last_offset, field_sizes, missing_as_zeros)
    return torch.ops.embersync.look_up(create_anchor(binding), binding.dim, binding.handle, *tensors, *settings)


def _create_call(handle: Tensor, *arguments: Any) -> LookupCall:
    call = LookupCall(get_binding(handle), *arguments)
    return call if call.field_sizes is None else call._replace(field_sizes=tuple(call.field_sizes))


_CALL_SCHEMA = (
    "Tensor handle, Tensor ids, Tensor? offsets, Tensor? weights,"
    " str? mode, bool include_last_offset, int[]? field_sizes, bool missing_as_zeros"
)
#: The tags of operators that run on the host, which a CUDA graph would not replay.
HOST_TAGS: Sequence[torch.Tag] = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op(
    "embersync::look_up",
    mutates_args=(),
    schema=f"(Tensor anchor, int dim, {_CALL_SCHEMA}) -> Tensor",
    tags=HOST_TAGS,
)
def _look_up(anchor: Tensor, dim: int, *arguments: Any) -> Tensor:
    call = _create_call(*arguments)
    return pull_rows(call.create_table_lookup(), call.input)


@_look_up.register_fake
def _allocate_output(
    anchor: Tensor,
    dim: int,
    handle: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str | None,
    include_last_offset: bool,
    *settings: Any,
) -> Tensor:
    if mode is None:
        return ids.new_empty((*ids.shape, dim), dtype=torch.float32)
    bag_count = ids.size(0) if offsets is None else offsets.numel() - int(include_last_offset)
    return ids.new_empty((bag_count, dim), dtype=torch.float32)


@torch.library.custom_op(
    "embersync::accumulate_gradient", mutates_args=(), schema=f"(Tensor rows, {_CALL_SCHEMA}) -> ()", tags=HOST_TAGS
)
def _accumulate_gradient(rows: Tensor, *arguments: Any) -> None:
    call = _create_call(*arguments)
    # The compiled graph reuses the memory of `rows`.
    accumulate_gradients([call.binding], [copy_gradient(call.create_table_lookup(), rows)])


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, handle, ids, offsets, weights, *ctx.settings = inputs
    ctx.save_for_backward(handle, ids, offsets, weights)


def _run_backward(ctx: Any, rows: Tensor) -> tuple[None, ...]:
    _accumulate_gradient(rows, *ctx.saved_tensors, *ctx.settings)
    return (None,) * len(ctx.needs_input_grad)


_accumulate_gradient.register_fake(lambda *arguments: None)
register_side_effect(torch.ops.embersync.accumulate_gradient.default)
_look_up.register_autograd(_run_backward, setup_context=_save_arguments)
