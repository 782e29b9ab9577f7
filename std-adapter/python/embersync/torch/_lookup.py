"""Lookups: from tensors of ids to differentiable tensors of rows.

A model may have hundreds of modules, so the eager path of one lookup has few Python calls.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._native import TableLookup, pull_lookups
from ._device_lookup import DeviceGradient, can_run_on_device, create_device_lookup, pull_on_device
from ._gradient import Gradient, LookupTarget, accumulate_gradients, capture_gradient
from ._lookup_call import (
    LookupCall,
    Mode,
    allocate_pinned_output,
    check_weights,
    copy_integers,
    move_to_device_of,
    pull_rows,
    reject_transform,
    to_array,
    to_field_table_ids,
)
from ._operators import call_operator
from ._private import is_backward_unrestricted, is_exporting, is_function_transform_active, is_jit_tracing

__all__ = [
    "LookupCall",
    "copy_integers",
    "look_up_bags",
    "look_up_fields",
    "look_up_rows",
    "look_up_together",
    "to_field_table_ids",
]


def look_up_rows(binding: LookupTarget, input: Tensor | ArrayLike, missing_as_zeros: bool = False) -> Tensor:
    """Returns the output of `torch.nn.Embedding` for the table of `binding`."""
    if binding.is_on_device or is_traced():
        return look_up_together([LookupCall(binding, input, missing_as_zeros=missing_as_zeros)])[0]
    lookup = TableLookup.for_rows(binding.get_table(), to_array(input, "ids"), binding.padding_idx, missing_as_zeros)
    return _run_lookup(binding, lookup, input)


def look_up_fields(binding: LookupTarget, input: Tensor | ArrayLike, field_sizes: tuple[int, ...]) -> Tensor:
    """As `look_up_rows`, for a table that concatenates fields. The last dimension of `input` is the field."""
    call = LookupCall(binding, input, field_sizes=field_sizes)
    if binding.is_on_device or is_traced():
        return look_up_together([call])[0]
    return _run_lookup(binding, call.create_table_lookup(), input)


def look_up_bags(
    binding: LookupTarget,
    input: Tensor | ArrayLike,
    offsets: Tensor | ArrayLike | None,
    weights: Tensor | None,
    mode: Mode,
    include_last_offset: bool,
    missing_as_zeros: bool = False,
) -> Tensor:
    """Returns the output of `torch.nn.EmbeddingBag` for the table of `binding`."""
    if weights is not None or binding.is_on_device or is_traced():
        call = LookupCall(binding, input, offsets, weights, mode, include_last_offset, None, missing_as_zeros)
        return look_up_together([call])[0]
    bags = (None if offsets is None else to_array(offsets, "offsets"), None, mode, include_last_offset)
    ids = to_array(input, "ids")
    lookup = TableLookup.for_bags(binding.get_table(), ids, binding.padding_idx, missing_as_zeros, bags)
    return _run_lookup(binding, lookup, input)


def look_up_together(calls: Sequence[LookupCall]) -> list[Tensor]:
    """Returns the output of each of `calls`, in one round trip. Calls of the same table need separate round trips."""
    if is_traced():
        return [_trace_lookup(call) for call in calls]
    are_on_device = [call.binding.is_on_device and can_run_on_device(call) for call in calls]
    if not any(are_on_device):
        return _look_up_on_host(calls)
    device_outputs = iter(_look_up_on_device(list(itertools.compress(calls, are_on_device))))
    host_calls = [call for call, is_on_device in zip(calls, are_on_device, strict=True) if not is_on_device]
    host_outputs = iter(_look_up_on_host(host_calls) if host_calls else ())
    return [next(device_outputs if is_on_device else host_outputs) for is_on_device in are_on_device]


def _look_up_on_device(calls: Sequence[LookupCall]) -> list[Tensor]:
    lookups = [create_device_lookup(_remove_pooling(call) if _learns_weights(call) else call) for call in calls]

    def capture_gradients(gradients: Sequence[Tensor | None]) -> list[Gradient | None]:
        pairs = zip(lookups, gradients, strict=True)
        return [None if rows is None else DeviceGradient(lookup, rows) for lookup, rows in pairs]

    outputs = attach_outputs([call.binding for call in calls], pull_on_device(lookups), capture_gradients)
    results = []
    for call, output in zip(calls, outputs, strict=True):
        output = output if call.binding.parameter.requires_grad else output.detach()
        output = _pool_with_learned_weights(call, output) if _learns_weights(call) else output
        results.append(output if call.binding.output_dtype is torch.float32 else output.to(call.binding.output_dtype))
    return results


def _look_up_on_host(calls: Sequence[LookupCall]) -> list[Tensor]:
    lookups = [call.create_table_lookup() for call in calls]
    weighted_indices = [index for index, call in enumerate(calls) if _learns_weights(call)]
    for index in weighted_indices:
        lookups[index] = _remove_pooling(calls[index]).create_table_lookup()
    outputs = _pull_together(calls, lookups)

    if torch.is_grad_enabled():
        indices = [index for index, call in enumerate(calls) if call.binding.parameter.requires_grad]
        bindings = [calls[index].binding for index in indices]
        trainable_lookups = [lookups[index] for index in indices]

        def capture_gradients(gradients: Sequence[Tensor | None]) -> list[Gradient | None]:
            return [
                None if rows is None else capture_gradient(binding, lookup, rows)
                for binding, lookup, rows in zip(bindings, trainable_lookups, gradients, strict=True)
            ]

        trainable_outputs = attach_outputs(bindings, [outputs[index] for index in indices], capture_gradients)
        for index, output in zip(indices, trainable_outputs, strict=True):
            outputs[index] = output
    for index in weighted_indices:
        outputs[index] = _pool_with_learned_weights(calls[index], outputs[index])
    return [
        output if call.binding.output_dtype is torch.float32 else output.to(call.binding.output_dtype)
        for call, output in zip(calls, outputs, strict=True)
    ]


def is_traced() -> bool:
    """Whether `torch.compile` is tracing this call. Raises `NotImplementedError` under any other tracer."""
    if is_function_transform_active():
        reject_transform("vmap or another transform of torch.func")
    if is_compiling():
        if is_exporting():
            reject_transform("torch.export")
        return True
    if is_jit_tracing():
        reject_transform("torch.jit.trace")
    return False


def _run_lookup(binding: LookupTarget, lookup: TableLookup, input: Tensor | ArrayLike) -> Tensor:
    # Autograd records no node if the parameter is frozen or gradients are disabled.
    rows = _LookupFunction.apply(binding.parameter, (binding, lookup, pull_rows(lookup, input)))
    return rows if binding.output_dtype is torch.float32 else rows.to(binding.output_dtype)


def _trace_lookup(call: LookupCall) -> Tensor:
    if _learns_weights(call):
        rows = _pool_with_learned_weights(call, call_operator(_remove_pooling(call)))
    else:
        rows = call_operator(call)
    return rows.to(call.binding.output_dtype)


def _pull_together(calls: Sequence[LookupCall], lookups: Sequence[TableLookup]) -> list[Tensor]:
    """Returns the rows of each of `lookups` on the device of its call's input."""
    rows_by_index: dict[int, Tensor] = {}
    while len(rows_by_index) < len(calls):
        indices = {id(call.binding): index for index, call in enumerate(calls) if index not in rows_by_index}.values()
        pinned_outputs = {index: allocate_pinned_output(lookups[index], calls[index].input) for index in indices}
        parts = [(lookups[index], None if out is None else out.numpy()) for index, out in pinned_outputs.items()]
        for (index, out), array in zip(pinned_outputs.items(), pull_lookups(parts), strict=True):
            rows_by_index[index] = torch.from_numpy(array) if out is None else out
    return [move_to_device_of(rows_by_index[index], call.input) for index, call in enumerate(calls)]


def _learns_weights(call: LookupCall) -> bool:
    return isinstance(call.weights, Tensor) and call.weights.requires_grad and torch.is_grad_enabled()


def _remove_pooling(call: LookupCall) -> LookupCall:
    return LookupCall(call.binding, call.input, missing_as_zeros=call.missing_as_zeros)


def _pool_with_learned_weights(call: LookupCall, rows: Tensor) -> Tensor:
    """Pools the `rows` of the ids of `call` in torch, because the gradient of its weights needs them."""
    assert call.weights is not None
    ids = torch.as_tensor(call.input, device=rows.device)
    weights = check_weights(call.weights, ids.shape, call.mode)
    if call.binding.padding_idx is not None:
        weights = weights.masked_fill(ids == call.binding.padding_idx, 0)
    offsets = None if call.offsets is None else torch.as_tensor(call.offsets, dtype=torch.int64, device=rows.device)
    return nn.functional.embedding_bag(
        torch.arange(ids.numel(), device=rows.device).view(ids.shape),
        rows.view(ids.numel(), call.binding.dim),
        offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=call.include_last_offset and offsets is not None,
    )


def attach_outputs(
    bindings: Sequence[LookupTarget],
    outputs: Sequence[Tensor],
    capture_gradients: Callable[[Sequence[Any]], Sequence[Gradient | None]],
) -> Sequence[Tensor]:
    """Returns `outputs` with one autograd node, which depends on the parameters of `bindings`.

    `capture_gradients` converts the gradients of the outputs to a gradient for each binding.
    """
    if not bindings:
        return outputs
    parameters = [binding.parameter for binding in bindings]
    return _SharedLookupFunction.apply(*parameters, (bindings, outputs, capture_gradients))


class _LookupFunction(torch.autograd.Function):
    """The autograd node of one lookup."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, result: tuple[LookupTarget, TableLookup, Tensor]) -> Tensor:
        # Autograd does not treat a tensor in a tuple as an input, so it becomes the output and not a view of it.
        ctx.binding, ctx.lookup, rows = result
        ctx.set_materialize_grads(False)
        return rows

    @staticmethod
    def backward(ctx: Any, rows: Tensor | None) -> tuple[None, None]:
        if rows is not None:
            binding = ctx.binding
            gradient = capture_gradient(binding, ctx.lookup, rows)
            if is_backward_unrestricted() and binding.parameter.requires_grad:
                binding.accumulate_gradient(gradient)
            else:
                accumulate_gradients([binding], [gradient])
        return None, None


class _SharedLookupFunction(torch.autograd.Function):
    """The autograd node of several tables. The arguments are their parameters, then those of `attach_outputs`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.bindings, outputs, ctx.capture_gradients = arguments[-1]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[None, ...]:
        if any(rows is not None for rows in output_gradients):
            accumulate_gradients(ctx.bindings, ctx.capture_gradients(output_gradients))
        return (None,) * (len(ctx.bindings) + 1)
