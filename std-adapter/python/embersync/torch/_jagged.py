"""The lookup of a jagged tensor in several tables, with one native call and one autograd node."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import JaggedLookup
from ._gradient import LookupTarget, accumulate_gradients, to_host
from ._lookup import attach_outputs, is_traced
from ._lookup_call import pull_rows, to_array
from ._operators import HOST_TAGS, create_anchor, get_binding
from ._private import register_side_effect


class JaggedCall(NamedTuple):
    """The arguments of a lookup in distinct tables. Each sequence has an entry for each table."""

    bindings: Sequence[LookupTarget]
    #: The indices of the keys that the table looks up.
    key_indices: Sequence[Sequence[int]]
    #: The pooling of the table's bags, or None for a row for each id. Either all are None, or none is.
    modes: Sequence[str | None]
    missing_as_zeros: Sequence[bool]
    #: Key `k` has the `batch_size` bags of `values` that start at `offsets[k * batch_size]`.
    values: Tensor
    offsets: Tensor
    weights: Tensor | None
    batch_size: int

    def create_jagged_lookup(self) -> JaggedLookup:
        tables = [binding.get_table() for binding in self.bindings]
        return JaggedLookup(
            list(zip(tables, self.key_indices, self.modes, self.missing_as_zeros, strict=True)),
            to_array(self.values, "values"),
            to_array(self.offsets, "offsets"),
            None if self.weights is None else self.weights.float().numpy(force=True),
            self.batch_size,
        )


def look_up_jagged(call: JaggedCall) -> Tensor:
    """Returns the float32 rows of `call`, by table and then by key. Its weights receive no gradient.

    Pooled rows are concatenated into one row for each example. Only a pooled call can be compiled.
    """
    if is_traced():
        return _call_operator(call)
    lookup = call.create_jagged_lookup()
    output = pull_rows(lookup, call.values)
    return attach_outputs(call.bindings, [output], lambda gradients: lookup.split_gradient(to_host(gradients[0])))[0]


def _call_operator(call: JaggedCall) -> Tensor:
    # An operator's schema has no nested lists and no list of strings.
    layout = [
        number
        for keys, mode, missing_as_zeros in zip(call.key_indices, call.modes, call.missing_as_zeros, strict=True)
        for number in (int(mode == "mean"), int(missing_as_zeros), len(keys), *keys)
    ]
    width = sum([binding.dim * len(keys) for binding, keys in zip(call.bindings, call.key_indices, strict=True)])
    handles = [binding.handle for binding in call.bindings]
    tensors = (call.values, call.offsets, None if call.weights is None else call.weights.detach())
    anchors = [create_anchor(binding) for binding in call.bindings]
    return torch.ops.embersync.look_up_jagged(anchors, width, handles, *tensors, call.batch_size, layout)


def _create_call(
    handles: list[Tensor], values: Tensor, offsets: Tensor, weights: Tensor | None, batch_size: int, layout: list[int]
) -> JaggedCall:
    key_indices, modes, missing_as_zeros, numbers = [], [], [], iter(layout)
    for _ in handles:
        modes.append("mean" if next(numbers) else "sum")
        missing_as_zeros.append(bool(next(numbers)))
        key_indices.append(list(itertools.islice(numbers, next(numbers))))
    bindings = [get_binding(handle) for handle in handles]
    return JaggedCall(bindings, key_indices, modes, missing_as_zeros, values, offsets, weights, batch_size)


_CALL_SCHEMA = "Tensor[] handles, Tensor values, Tensor offsets, Tensor? weights, SymInt batch_size, int[] layout"


@torch.library.custom_op(
    "embersync::look_up_jagged",
    mutates_args=(),
    schema=f"(Tensor[] anchors, int width, {_CALL_SCHEMA}) -> Tensor",
    tags=HOST_TAGS,
)
def _look_up(anchors: list[Tensor], width: int, *arguments: Any) -> Tensor:
    call = _create_call(*arguments)
    return pull_rows(call.create_jagged_lookup(), call.values)


@_look_up.register_fake
def _allocate_output(anchors: list[Tensor], width: int, *arguments: Any) -> Tensor:
    _, values, _, _, batch_size, _ = arguments
    return values.new_empty((batch_size, width), dtype=torch.float32)


@torch.library.custom_op(
    "embersync::accumulate_jagged_gradient",
    mutates_args=(),
    schema=f"(Tensor rows, {_CALL_SCHEMA}) -> ()",
    tags=HOST_TAGS,
)
def _accumulate_gradient(rows: Tensor, *arguments: Any) -> None:
    call = _create_call(*arguments)
    accumulate_gradients(call.bindings, call.create_jagged_lookup().split_gradient(to_host(rows)))


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, handles, values, offsets, weights, *ctx.settings = inputs
    ctx.save_for_backward(values, offsets, weights, *handles)


def _run_backward(ctx: Any, rows: Tensor) -> tuple[Any, ...]:
    values, offsets, weights, *handles = ctx.saved_tensors
    _accumulate_gradient(rows, handles, values, offsets, weights, *ctx.settings)
    return [None] * len(handles), None, [None] * len(handles), None, None, None, None, None


_accumulate_gradient.register_fake(lambda *arguments: None)
register_side_effect(torch.ops.embersync.accumulate_jagged_gradient.default)
_look_up.register_autograd(_run_backward, setup_context=_save_arguments)
